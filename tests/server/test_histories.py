"""What a long session leaves in a history, in each protocol."""

import dataclasses
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from experiments.scripted_server import TEMPLATE, ScriptedEngine
from experiments.soak import CHAT, MESSAGES, RESPONSES
from strata_jax.checkpoint.vocabulary import CONTROL
from strata_jax.server.history import LEFT_OUT
from tests.server.support import HELLO, named_events, serving

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
EVERY_PROTOCOL = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])

# As Mistral's and Gemma's do, this also insists on turns.
ALTERNATING = (
    "{% for m in messages %}{% set last = loop.previtem.role if not loop.first else 'system' %}"
    "{% if (m.role == 'assistant' and last in ('system', 'assistant')) or (m.role == last == 'user')"
    " or (m.role == 'tool' and last != 'tool' and not (not loop.first and loop.previtem.tool_calls)) %}"
    "{{ raise_exception('the roles must alternate') }}{% endif %}{% endfor %}" + TEMPLATE
)


def said(role, text):
    return {"role": role, "content": text}


def calls(*ids, text=""):
    made = [
        {"id": id, "type": "function", "function": {"name": "f", "arguments": json.dumps({"id": id})}} for id in ids
    ]
    return {"role": "assistant", "content": text, "tool_calls": made}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def as_blocks(message):
    if message["role"] == "tool":
        block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        return said("user", [block])
    uses = [
        {"type": "tool_use", "id": call["id"], "name": "f", "input": {"id": call["id"]}}
        for call in message.get("tool_calls", ())
    ]
    return said(message["role"], [{"type": "text", "text": message["content"]}] * bool(message["content"]) + uses)


def as_items(message):
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
    made = [
        {"type": "function_call", "call_id": each["id"], **each["function"]} for each in message.get("tool_calls", ())
    ]
    return [said(message["role"], message["content"])] * bool(message["content"]) + made


def body_for(path, messages):
    if path == CHAT:
        return {"messages": messages, "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
    if path == MESSAGES:
        return {"messages": list(map(as_blocks, messages)), "tools": [{"name": "f", "input_schema": SCHEMA}]}
    items = [item for message in messages for item in as_items(message)]
    return {"input": items, "tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}


def prompt_for(stage, path, body):
    status, reply = stage.fetch(path, body)
    assert status == 200, reply
    return stage.engine.prompts[-1]


@pytest.fixture(params=[TEMPLATE, ALTERNATING], ids=["Qwen's rules", "strict turns"])
def each_template(request, stage, monkeypatch):
    monkeypatch.setattr(stage.engine, "template", stage.engine.template.with_source(request.param))


@st.composite
def histories(draw):
    """Valid ones, in which each text is different."""
    messages, texts = [], (f"text{number}." for number in range(999))
    if draw(st.booleans()):
        messages.append(said("system", next(texts)))
    for _ in range(draw(st.integers(1, 3))):
        messages.append(said("user", next(texts)))
        for _ in range(draw(st.integers(0, 2))):
            ids = [f"call{len(messages)}-{number}" for number in range(draw(st.integers(1, 3)))]
            messages.append(calls(*ids, text=next(texts) * draw(st.booleans())))
            messages += [result(id, next(texts)) for id in draw(st.permutations(ids))]
        if draw(st.booleans()):
            messages.append(said("assistant", next(texts)))
        if draw(st.integers(0, 4)) == 0:
            messages.append(said("system", next(texts)))
    return messages


@EVERY_PROTOCOL
@settings(derandomize=True, database=None, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck))
@given(history=histories())
def test_a_history_cut_at_the_front_is_answered_and_loses_nothing(stage, each_template, path, history):
    whole = body_for(path, history)
    key = "input" if path == RESPONSES else "messages"
    for cut in range(len(whole[key])):
        prompt = prompt_for(stage, path, whole | {key: whole[key][cut:]})
        texts = re.findall(r"text\d+\.", json.dumps(whole[key][cut:]))
        assert sorted(re.findall(r"text\d+\.", prompt)) == sorted(texts)


@EVERY_PROTOCOL
def test_a_result_without_its_call_comes_after_a_note(stage, path):
    prompt = prompt_for(stage, path, body_for(path, [result("a", "apples")]))
    assert f"user\n{LEFT_OUT}\n\nThe result of an earlier call:\napples<|im_end|>" in prompt


@EVERY_PROTOCOL
def test_results_reach_the_template_in_the_order_of_their_calls(stage, path):
    history = [*HELLO, calls("a", "b"), result("b", "bricks"), result("a", "apples")]
    prompt = prompt_for(stage, path, body_for(path, history))
    assert re.findall(r"<tool_response>\n(\w+)", prompt) == ["apples", "bricks"]


@pytest.mark.parametrize(
    ("path", "part", "shown"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "data:,"}}, "returned a picture"),
        (MESSAGES, {"type": "image", "data": "as MCP has it"}, "returned a picture"),
        (MESSAGES, {"type": "document", "source": {}}, "returned a document"),
        (MESSAGES, {"type": "tool_reference", "tool_name": "f"}, "The tool f can now be called."),
        (RESPONSES, {"type": "input_image", "image_url": "data:,"}, "returned a picture"),
    ],
)
def test_what_a_tool_returns_beside_text(stage, path, part, shown):
    history = [*HELLO, calls("a"), result("a", [{"type": "text", "text": "Done."}, part])]
    prompt = prompt_for(stage, path, body_for(path, history))
    assert "Done." in prompt and shown in prompt


@EVERY_PROTOCOL
def test_tool_choice_none_keeps_the_prompt_and_masks_calls(stage, path):
    body, none = body_for(path, HELLO), {"tool_choice": {"type": "none"} if path == MESSAGES else "none"}
    assert prompt_for(stage, path, body | none) == prompt_for(stage, path, body)
    stage.engine.reply = "<tool_call>"
    status, reply = stage.fetch(path, body | none)  # unlike a model, a puppet does not heed the mask
    assert (status, "cannot be followed" in reply["error"]["message"]) == (503, True)


@pytest.mark.parametrize(
    ("last", "more", "ending"),
    [
        ({}, {}, "assistant\n<think>\n\n</think>\n\nOnce"),
        ({}, {"continue_final_message": True, "add_generation_prompt": False}, "</think>\n\nOnce"),
        ({"reasoning_content": "A tale."}, {}, "assistant\n<think>\nA tale.\n</think>\n\nOnce"),
        ({}, {"continue_final_message": False}, "Once<|im_end|>\n<|im_start|>assistant\n<think>\n"),
        ({}, {"add_generation_prompt": True}, "Once<|im_end|>\n<|im_start|>assistant\n<think>\n"),
    ],
)
def test_chat_continues_a_last_message_of_the_assistants(stage, last, more, ending):
    stage.engine.reply = " upon a time"
    reply = stage.chat([*HELLO, said("assistant", "Once") | last], extra=more)
    assert stage.engine.prompts[-1].endswith(ending)
    assert reply.choices[0].message.content == " upon a time"


def test_a_continued_message_counts_towards_its_grammar(stage):
    def status(start):
        asked = {"continue_final_message": True, "response_format": {"type": "json_object"}}
        return stage.fetch(CHAT, {"messages": [*HELLO, said("assistant", start)]} | asked)[0]

    stage.engine.reply = "1}"
    assert (status('{"a": '), status("Sure: ")) == (200, 400)


def test_a_reference_to_a_stored_item_means_that_item(stage):
    answer = stage.fetch(RESPONSES, {"input": "a"})[1]["output"][-1]
    inline = prompt_for(stage, RESPONSES, {"input": [*HELLO, answer, *HELLO]})
    for reference in ({"type": "item_reference", "id": answer["id"]}, {"id": answer["id"]}):
        assert prompt_for(stage, RESPONSES, {"input": [*HELLO, reference, *HELLO]}) == inline
    status, reply = stage.fetch(RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]})
    assert (status, reply["error"]["code"]) == (404, "item_not_found")


PATCH = '*** Begin\n+ "7"\n*** End'
PATCH_CALL = f"<tool_call>\n<function=patch>\n<parameter=input>\n{PATCH}\n</parameter>\n</function>\n</tool_call>"
LARK = {"syntax": "lark", "definition": 'start: "*** Begin" LF (/\\+.*/ LF)+ "*** End"\n%import common.LF'}


@pytest.mark.parametrize("format", [{"type": "text"}, {"type": "grammar", **LARK}], ids=["text", "lark"])
def test_a_free_form_tool_in_responses(stage, format):
    stage.engine.reply, tools = PATCH_CALL, [{"type": "custom", "name": "patch", "format": format}]
    with stage.client.responses.stream(model="any", input="a", tools=tools) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        call = stream.get_final_response().output[-1]
    assert (call.type, call.name, call.input, deltas) == ("custom_tool_call", "patch", PATCH, [PATCH])
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    stage.client.responses.create(model="any", input=[*HELLO, call, output], tools=tools)
    assert f"{PATCH_CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nDone." in stage.engine.prompts[-1]
    stage.engine.reply = PATCH_CALL.replace("Begin", "Start")
    assert stage.fetch(RESPONSES, {"input": "a", "tools": tools})[0] == (503 if format["type"] == "grammar" else 200)


def test_a_free_form_tool_in_chat(stage):
    format = {"type": "grammar", "grammar": LARK}
    stage.engine.reply, tools = PATCH_CALL, [{"type": "custom", "custom": {"name": "patch", "format": format}}]
    asked = {"tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "patch"}}, "max_tokens": 999}
    message = stage.chat(**asked).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", PATCH)
    [streamed] = [
        each for chunk in stage.chat(**asked, stream=True) for each in chunk.choices[0].delta.tool_calls or ()
    ]
    assert streamed.to_dict(warnings=False)["custom"] == {"name": "patch", "input": PATCH}
    stage.chat([*HELLO, message, result(call.id, "Done.")], **asked)
    assert PATCH_CALL in stage.engine.prompts[-1]


def test_granites_control_token_opens_its_list_of_calls(vocabulary):
    words = dataclasses.replace(
        vocabulary, tokens=[*vocabulary.tokens, "<|tool_call|>"], token_types=[*vocabulary.token_types, CONTROL]
    )
    engine = ScriptedEngine(words, lambda _: '<|tool_call|>[{"name": "f", "arguments": {}}]', max_context=999)
    engine.template.encode_reply = engine.tokenizer.encode  # which makes control tokens
    with serving(engine) as site:
        choice = site.fetch(CHAT, body_for(CHAT, HELLO) | {"enable_thinking": False})[1]["choices"][0]
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_each_protocols_words_for_a_prompt_past_the_context(stage):
    long = [said("user", "~" * 5000)]
    errors = {path: stage.fetch(path, body_for(path, long))[1]["error"] for path in (CHAT, MESSAGES, RESPONSES)}
    assert re.fullmatch(r"prompt is too long: 5\d\d\d tokens > 4000 maximum", errors[MESSAGES]["message"])
    for path in (CHAT, RESPONSES):
        assert "maximum context length is 4000 tokens" in errors[path]["message"]
        assert errors[path]["code"] == "context_length_exceeded"
    *_, error, failed = named_events(stage, RESPONSES, {"input": long})
    assert (error["type"], failed["response"]["error"]["code"]) == ("error", "context_length_exceeded")


def test_a_reply_that_fills_the_context(stage):
    stage.engine.reply = "~" * 5000
    reasons = [stage.fetch(MESSAGES, {"messages": HELLO, "max_tokens": most})[1]["stop_reason"] for most in (9, 9999)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]
