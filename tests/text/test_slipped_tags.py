"""Every single tag of a call dropped, doubled or cut: the intended call where that is plain, and never another."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata_jax.text import Content, ToolCall
from strata_jax.text.reply import CallAbandoned, CallArguments, CallStart, EventParser
from tests.text.vocabularies import seeded

TYPES = {"path": "string", "lines": "integer", "text": "string"}
TAG = re.compile(r"^</?(?:tool_call|function|parameter)[^>\n]*>$", re.MULTILINE)
CLOCK = "<tool_call>\n<function=clock>\n</function>\n</tool_call>"


def tool(name, required, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {"name": name, "parameters": {"type": "object", "properties": properties, "required": required}}


PLAIN = [tool("save", list(TYPES), **TYPES), tool("clock", [])]
AMBIGUOUS = [tool("save", [], **TYPES, title="string"), tool("send", [], **TYPES), tool("clock", [])]


def tagged(arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>"


def as_json(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'save', 'arguments': arguments})}\n</tool_call>"


def slips(text):
    for tag in TAG.finditer(text):
        before, after = text[: tag.start()], text[tag.end() :]
        yield before + after.removeprefix("\n")
        yield f"{before}{tag[0]}\n{tag[0]}{after}"
        yield from (before + tag[0][:cut] + after for cut in range(1, len(tag[0])))


def events_of(text, tools, size):
    parser = EventParser(in_reasoning=False, tools=tools)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    return [event for piece in pieces for event in parser.push(piece)] + parser.finish()


def calls_and_content(text, tools, size):
    """It also checks that each call's streamed pieces say the same as the call."""
    calls, content = [], ""
    for event in events_of(text, tools, size):
        match event:
            case CallStart(name):
                streamed = ""
            case CallArguments(piece):
                streamed += piece
            case CallAbandoned():
                with pytest.raises(json.JSONDecodeError):
                    json.loads(streamed)
            case ToolCall():
                assert event == ToolCall(name, json.loads(streamed))
                calls.append(event)
            case Content(piece):
                content += piece
    return calls, content


WORDS = ["a", "b c", "\n", "  ", '"', "\\", "<b>", "x < y", "é", "see </tool_call> there", "or </parameter> so", "{"]
VALUES = st.lists(st.sampled_from(WORDS), max_size=5).map(lambda words: "v" + "".join(words))
ARGUMENTS = st.fixed_dictionaries({"path": VALUES, "lines": st.integers(0, 99), "text": VALUES})


@pytest.mark.parametrize("written", [tagged, as_json])
@settings(seeded, max_examples=6)
@given(arguments=ARGUMENTS, size=st.sampled_from([2, 7, 999]))
def test_the_intended_call_is_recovered(written, arguments, size):
    call = ToolCall("save", arguments)
    for text in slips(written(arguments)):
        assert calls_and_content(f"On it.\n{text}", PLAIN, size) == ([call], "On it."), text
        assert calls_and_content(f"{text}\n{CLOCK}", PLAIN, size) == ([call, ToolCall("clock", {})], ""), text


@settings(seeded, max_examples=4)
@given(arguments=ARGUMENTS, size=st.sampled_from([5, 999]))
def test_a_call_that_is_not_plain_stays_text(arguments, size):
    kept_as_text = 0
    for text in slips(tagged(arguments)):
        outcome = calls_and_content(text, AMBIGUOUS, size)
        assert outcome in (([ToolCall("save", arguments)], ""), ([], text)), text
        kept_as_text += not outcome[0]
    assert kept_as_text


def test_a_closing_tag_on_its_own_line_is_a_value_if_no_argument_is_missing():
    arguments = {"path": "a", "lines": 1, "text": "one\n</parameter>\ntwo"}
    assert calls_and_content(tagged(arguments), PLAIN, 1) == ([ToolCall("save", arguments)], "")


@pytest.mark.parametrize("text", ['Send {"name": "save", "arguments": {}} to it.', "Write <function=save> and so on."])
def test_prose_about_a_call_is_prose(text):
    assert calls_and_content(text, PLAIN, 1) == ([], text)


@pytest.mark.parametrize("written", [tagged, as_json])
def test_a_long_string_arrives_while_it_is_written(written):
    text = written({"text": "one two three"})
    start, arguments = EventParser(in_reasoning=False, tools=PLAIN).push(text[: text.index(" three")])
    assert (start, arguments) == (CallStart("save"), CallArguments('{"text": "one two'))
