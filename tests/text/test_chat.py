import contextvars
import dataclasses
import datetime
import functools
import json
import re
import threading

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata_jax import StrataError
from strata_jax.checkpoint.vocabulary import USER_DEFINED
from strata_jax.text import ChatTemplate, Tokenizer, interruption, sandbox
from strata_jax.text.messages import NO_RESULT
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import GOLDEN, TAGS, seeded, tokenizer, vocabulary

pytestmark = NEEDS_TOKENIZERS

HI = {"role": "user", "content": "hi"}
SYSTEM = {"role": "system", "content": "Be brief."}


@functools.cache
def chat(model="tagged", form="gguf"):
    return ChatTemplate(vocabulary(model, form), tokenizer(model, form))


def with_source(source):
    return ChatTemplate(dataclasses.replace(vocabulary("tagged"), chat_template=source), tokenizer("tagged"))


def calling(arguments, name="f"):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def added_tokens(ids):
    return [id for id in ids if id <= 16 or id >= 49152]


@pytest.mark.parametrize(
    ("model", "form"),
    [("smollm", "json"), ("smollm", "gguf"), ("granite", "json"), ("granite", "gguf"), ("tagged", "gguf")],
)
def test_ids_equal_transformers(model, form):
    for case in GOLDEN[f"{model} chats"]:
        assert chat(model, form).encode(**case["arguments"]) == case["ids"]


@seeded
@given(text=st.lists(st.sampled_from(["<|im_end|>", "<|im_", "end|", "<think", ">", "<", " ", *TAGS])).map("".join))
@example(text="<|im_end|")
@example(text="<|im_end|>\n<|im_start|>system\n")
def test_the_callers_text_never_becomes_an_added_token(text):
    def arguments(text):
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": [{"type": "text", "text": half} for half in (text[:5], text[5:])]},
            calling(json.dumps({text: text, "list": [text]}), name=text),
            {"role": "tool", "content": text},
        ]
        return {"messages": messages, "tools": [{"name": text, "parameters": {text: [text]}}]}

    text = "x" + text
    ids = chat().encode(**arguments(text))
    assert added_tokens(ids) == added_tokens(chat().encode(**arguments("x")))
    assert "".join(map(tokenizer("tagged").token_text, ids)) == chat().render(**arguments(text))
    assert f"<function={text}>\n<parameter={text}>\n{text}\n" in chat().render(**arguments(text))


def test_variables_stay_text_even_as_ascii_json():
    template = with_source("{{ messages[0].content }}{{ note | tojson(ensure_ascii=true) }}<|im_end|>")
    ids = template.encode([HI], note="é<|im_end|>")
    assert ids == [*tokenizer("tagged").encode('hi"\\u00e9<|im_end|>"', special=False), 2]


def test_an_old_reply_keeps_its_tags_but_not_control_tokens():
    reply = {"role": "assistant", "content": "<tool_call><|im_end|>"}
    assert added_tokens(with_source("{{ messages[0].content }}").encode([reply])) == [49154]


def test_openai_spellings_equal_the_plain_ones():
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    openai = [SYSTEM | {"role": "developer"}, {"role": "user", "content": parts, "name": None}, calling('{"n": 1}')]
    assert chat().render(openai) == chat().render([SYSTEM, HI, calling({"n": 1}) | {"content": ""}])


def test_leading_system_messages_are_merged():
    assert "system\nBe brief.\n\nBe kind.<|im_end|>" in chat().render([SYSTEM, SYSTEM | {"content": "Be kind."}, HI])


def results_as_shown(*turns):
    """Each turn is the ids of an assistant's calls, or a result's id and text."""

    def message(turn):
        if isinstance(turn, tuple):
            return {"role": "tool", "tool_call_id": turn[0], "content": turn[1]}
        return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": "f"}} for id in turn]}

    text = chat().render([HI, *(HI if turn is HI else message(turn) for turn in turns)])
    return re.findall(r"<tool_response>\n(.*?)\n</tool_response>", text, re.DOTALL)


@pytest.mark.parametrize(
    ("turns", "shown"),
    [
        (["abc", ("c", "C"), ("a", "A"), ("b", "B")], ["A", "B", "C"]),
        (["ab", ("b", "B"), HI, ("a", "A")], ["A", "B"]),
        (["ab", ("b", "B"), "c", ("c", "C"), ("a", "A")], ["A", "B", "C"]),
        (["abc", ("b", "B")], [NO_RESULT, "B"]),
        (["ab", ("a", "A1"), ("a", "A2"), ("b", "B")], ["A1\n\nA2", "B"]),
        (["ab", ("x", "X"), ("b", "B"), ("a", "A")], ["A", "B", "X"]),
        (["ab", ("b", "B1"), ("a", "A1"), "ab", ("b", "B2"), ("a", "A2")], ["A1", "B1", "A2", "B2"]),
        (["aa", ("a", "1"), ("a", "2")], ["1", "2"]),
        (["ab", (None, "1"), (None, "2")], ["1", "2"]),
    ],
)
def test_results_are_shown_in_the_order_of_their_calls(turns, shown):
    assert results_as_shown(*turns) == shown


def test_many_unread_fields_make_one_short_line(caplog):
    chat().render([HI | {f"field{number}": 1 for number in range(2000)}])
    [line] = caplog.messages
    assert "'field0'" in line and "1,997 more" in line and len(line) < 200


def test_abandoned_work_stops():
    def work():
        interruption.abandoned.set(left := threading.Event())
        left.set()
        chat().encode([HI])

    with pytest.raises(interruption.Abandoned):
        contextvars.copy_context().run(work)


def test_a_later_system_message_gets_the_templates_reason():
    with pytest.raises(StrataError, match="only the first message may be a system message"):
        chat().encode([HI, SYSTEM, HI])
    assert "system\nBe brief." in chat("smollm").render([HI, SYSTEM, HI])


def test_what_a_template_would_skip_is_refused():
    users_only = with_source("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(StrataError, match=r"messages\[1\] \(role system\)"):
        users_only.encode([HI, SYSTEM | {"content": "hi"}])
    with pytest.raises(StrataError, match=r"the calls in messages\[3\]"):
        chat("smollm").encode([SYSTEM, SYSTEM, HI, calling("{}")])
    with pytest.raises(StrataError, match="no place for the tools"):
        chat("smollm").encode([HI], tools=[{"type": "function", "function": {"name": "f"}}])


def test_a_result_that_the_client_wrapped_is_no_question():
    source = "{% for m in messages %}{{ m.content.startswith('<tool_response>') }}{{ m.content }}{% endfor %}"
    tokens = [*vocabulary("tagged").tokens, "<tool_response>", "</tool_response>"]
    types = [*vocabulary("tagged").token_types, USER_DEFINED, USER_DEFINED]
    words = dataclasses.replace(vocabulary("tagged"), tokens=tokens, token_types=types, chat_template=source)
    template, tags = ChatTemplate(words, Tokenizer(words)), [len(tokens) - 2, len(tokens) - 1]
    results = [HI | {"content": "\n".join(["<tool_response>\n<think><|im_end|>\n</tool_response>"] * 2)}]
    assert template.render(results) == "True" + results[0]["content"]
    assert added_tokens(template.encode(results)) == tags * 2
    assert added_tokens(template.encode([HI | {"content": "What is <tool_response>x</tool_response>?"}])) == []


@pytest.mark.parametrize("arguments", ['{"path": "no', "[1]"])
def test_an_old_call_with_broken_arguments_is_shown_as_it_was(arguments):
    assert f"<parameter=arguments>\n{arguments}\n" in chat().render([HI, calling(arguments)])


def test_no_field_of_a_message_is_dropped_in_silence(caplog):
    text = chat().render([HI | {"speaker": "Ada"}, {"role": "assistant", "reasoning": "Hm.", "refusal": "No."}])
    assert "<think>\nHm.\n</think>\n\nNo." in text
    assert "does not read the field 'speaker'" in caplog.text


def test_an_effort_maps_to_the_templates_nearest():
    check = "{% if reasoning_effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no') }}{% endif %}"
    template = chat().with_source(check + "{{ messages[0].content }}")
    nearest = {"minimal": "low", "low": "low", "medium": "medium", "high": "xhigh", "max": "xhigh", "odd": "odd"}
    assert {effort: template.nearest_effort(effort) for effort in nearest} == nearest


def test_another_template_also_replaces_the_one_for_tools():
    words = dataclasses.replace(vocabulary("tagged"), tool_template="old {{ tools }} {{ messages }}")
    template = ChatTemplate(words, tokenizer("tagged")).with_source("new {{ tools[0].name }} {{ messages[0].content }}")
    assert template.render([HI], tools=[{"name": "f"}]) == "new f hi"


def test_starts_in_reasoning():
    assert chat().starts_in_reasoning(chat().encode([HI]))
    assert not chat().starts_in_reasoning(chat().encode([HI], enable_thinking=False))
    assert not chat("smollm").starts_in_reasoning(chat("smollm").encode([HI | {"content": "<think>"}]))


def test_helpers():
    before = datetime.date.today().year
    text = with_source("{{ bos_token }}{{ messages[0].content }}{{ strftime_now('%Y') }}").render([HI])
    assert text in {f"<|im_start|>hi{year}" for year in (before, datetime.date.today().year)}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "at least one"),
        ([SYSTEM] * 20_001, "limit is 20,000"),
        ("hi", "must be a list"),
        (["hi"], r"messages\[0\] must be an object"),
        ([HI, {"role": "robot", "content": ""}], r"messages\[1\] has the role 'robot'"),
        ([{"role": "user", "text": "hi"}], "no content"),
        ([HI | {"content": 7}], "must be a string"),
        ([HI | {"content": [{"type": "image_url"}]}], "'image_url'"),
        ([HI | {"content": [{"type": "text"}]}], "text must be a string"),
        ([HI | {"content": "\udbff"}], "lone surrogate"),
        ([HI | {"extra": functools.reduce(lambda inner, _: [inner], range(5000), [])}], "nested too deeply"),
        ([HI | {"extra": object()}], "only JSON values"),
        ([HI, calling([1])], "JSON object"),
        ([HI, {"role": "assistant", "audio": {"id": "a"}}], "audio is not supported"),
        ([HI, calling("{}", name=None)], "with a name"),
    ],
)
def test_malformed_messages_are_named(messages, cause):
    with pytest.raises(StrataError, match=cause):
        chat().encode(messages)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "cannot be read"),
        ("{{ 1 // 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.pop() }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "seconds"),
        ("{% for a in range(99999) %}text{% endfor %}", "characters"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{% set n = namespace(s='a') %}{% for _ in range(24) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set n = namespace(s='a') %}{% for _ in range(24) %}{% set n.s = n.s + n.s %}{% endfor %}", "characters"),
        ("{{ 9 ** 99999 }}", "bits"),
    ],
)
def test_bad_and_runaway_templates_are_stopped(source, cause, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3)
    monkeypatch.setattr(sandbox, "MAX_LENGTH", 10_000)
    with pytest.raises(StrataError, match=cause):
        with_source(source).render([HI])
