import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata_jax.text import Content, Reasoning, ReplyParser, ToolCall
from tests.text.vocabularies import TAGS, seeded

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"code": {"enum": ["1", "2"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
XML = '<function name="a">\n<parameter name="b">\n</parameter>\n</function>\n<parameter>\n</parameter>'


def call(**arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def parse(pieces, in_reasoning=False, tools=TOOLS):
    """The parts, with neighbouring texts of one kind joined."""
    parser, joined = ReplyParser(in_reasoning=in_reasoning, tools=tools), []
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.finish():
        if joined and type(joined[-1]) is type(part) is not ToolCall:
            part = type(part)(joined.pop().text + part.text)
        joined.append(part)
    return joined


def test_reasoning_content_and_calls():
    text = f"Let me see.\n</think>\n\nOn it.\n\n{call(count=1)}\n{call()}\n"
    expected = [Reasoning("Let me see."), Content("On it."), ToolCall("f", {"count": 1}), ToolCall("f", {})]
    assert parse([text], in_reasoning=True) == parse(["<think>\n" + text]) == expected


def test_text_is_not_held_back():
    parser = ReplyParser(in_reasoning=True, tools=TOOLS)
    assert [parser.push(text) for text in ("a <", "b</think>c", call())] == [
        [Reasoning("a")],
        [Reasoning(" <b"), Content("c")],
        [ToolCall("f", {})],
    ]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "7", "7"),
        ("text", '"quoted"', '"quoted"'),
        ("text", "\n  a </parameter> b\n", "\n  a </parameter> b\n"),
        ("text", "end with </tool_call> here", "end with </tool_call> here"),
        ("text", "last comes </tool_call>", "last comes </tool_call>"),
        ("text", XML, XML),
        ("text", "cat\n<<END\n<", "cat\n<<END\n<"),
        ("text", "", ""),
        ("count", "7", 7),
        ("count", "many", "many"),
        ("count", "1e999", "1e999"),
        ("flag", "True", True),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        ("maybe", "null", None),
        ("maybe", "7", "7"),
        ("code", "1", "1"),
        ("loop", "1", 1),
        ("unlisted", "1.5", 1.5),
    ],
)
def test_types_come_from_the_schema(key, written, value):
    [parsed] = parse([call(**{key: written})])
    assert repr(parsed) == repr(ToolCall("f", {key: value}))


@pytest.mark.parametrize("arguments", ['{"count": 1}', '"{\\"count\\": 1}"'])
def test_the_json_format(arguments):
    text = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    assert parse([text]) == [ToolCall("f", {"count": 1})]


@pytest.mark.parametrize(
    "body",
    ["{", "[]", '{"name": 1}', '{"name": "f", "args": {}}', "[" * 100_000, "<function=f>stray</function>"],
    ids=len,
)
def test_a_malformed_call_is_content_and_spares_the_next(body):
    text = f"Hm. <tool_call>{body}</tool_call>"
    assert parse([text + call()]) == [Content(text), ToolCall("f", {})]


BARE = "<function=f>\n<parameter=count>\n1\n</parameter>\n</function>"
LISTED = '{"name": "f", "arguments": {"count": 1}}'
ONE = ToolCall("f", {"count": 1})


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (BARE, [ONE]),
        (f"On `it`.\n{BARE}\n{BARE}\nDone.", [Content("On `it`."), ONE, ONE, Content("Done.")]),
        (f"```\n{BARE}\n```", None),
        (BARE.replace("=f", "=g"), None),
        (f"<tool_call>[{LISTED}]", [ONE]),
        (f"<tool_call>\n[\n  {LISTED},\n  {LISTED}\n]\n</tool_call>", [ONE, ONE]),
        (f'<tool_call>[{LISTED}, {{"name": 1}}]', [ONE, Content(', {"name": 1}]')]),
        (call(count=1).replace("</function>", "<parameter=count>\n1\n</parameter>\n</function>"), [ONE]),
        (call(count=1).replace("</function>", "<parameter=count>\n2\n</parameter>\n</function>"), None),
    ],
)
def test_calls_in_looser_forms(text, parts):
    assert parse([text]) == parse(text) == (parts or [Content(text)])


@pytest.mark.parametrize("run", [" " * 3000, "\n</tool_call>" * 40 + "x", "<function=" + "a" * 3000], ids=len)
def test_long_runs_stay_as_they_are(run):
    assert parse(f"a{run}b") == [Content(f"a{run}b")]
    assert parse(call(text=f"a{run}b")) == [ToolCall("f", {"text": f"a{run}b"})]


def test_a_reply_that_repeats_a_bad_call_loses_no_text():
    text = "<tool_call>\n<function=f>\n<parameter=text>\nand again\n" * 100
    assert parse([text]) == [Content(text)]


def test_a_call_cut_off_before_its_functions_end_is_content():
    text = "Hm.\n" + call(text="x")
    for cut in range(1, len(text)):
        whole = "</function>" in text[:cut]
        assert parse(text[:cut]) == ([Content("Hm."), ToolCall("f", {"text": "x"})] if whole else [Content(text[:cut])])


@pytest.mark.parametrize("ending", ["", "\n</think>", "\n</think>\n\n"])
def test_a_call_ends_the_reasoning(ending):
    assert parse(f"List.\n{call()}{ending}", in_reasoning=True) == [Reasoning("List."), ToolCall("f", {})]


def test_reasoning_may_mention_the_tag():
    assert parse("Use <tool_call> now.</think>Hi", in_reasoning=True) == [
        Reasoning("Use <tool_call> now."),
        Content("Hi"),
    ]


def test_without_tools_nothing_is_touched():
    text = f" \n{call()} a <think> b </think>\n"
    assert parse(text, tools=None) == [Content(text)]


FRAGMENTS = [
    *TAGS,
    call(count=1),
    '{"name": "f"}',
    *"[],`",
    "<",
    "</",
    "<tool",
    "<function=f>",
    "</function>",
    "</parameter>",
    "\n",
    " ",
    "word",
]


@seeded
@given(
    text=st.lists(st.sampled_from(FRAGMENTS)).map("".join),
    cuts=st.lists(st.integers(0, 150)).map(sorted),
    in_reasoning=st.booleans(),
    tools=st.sampled_from([TOOLS, None]),
)
def test_any_chunking_gives_the_same_parts(text, cuts, in_reasoning, tools):
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = parse([text], in_reasoning, tools)
    assert parse(chunks, in_reasoning, tools) == parse(text, in_reasoning, tools) == whole
    assert sum(part.text.count("word") for part in whole if not isinstance(part, ToolCall)) == text.count("word")
