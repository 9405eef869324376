"""What the tool loops leave out: each protocol's events, endings and refusals, and the requests of real agents."""

import json

import anthropic
import openai
import pydantic
import pytest

from experiments.soak import CHAT, MESSAGES, RESPONSES, never_read
from strata_jax.server import exchange, response_store
from strata_jax.text.pictures import Prompt
from tests.server.models import ANSWER, ARGUMENTS, CALLS, CONTENT, CONTEXT, REASONING, SHAPE
from tests.server.support import HELLO, anthropic_client, eventually, named_events, serving

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"name": "weather", "parameters": SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
CACHED_TEXT = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
THINKING = {"thinking": {"type": "adaptive"}}


def test_arguments_stream_in_every_protocol(agent_site):
    chunks = agent_site.chat(tools=CHAT_TOOLS, stream=True)
    chat = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    events = named_events(agent_site, RESPONSES, {"input": "a", "tools": [{"type": "function", **WEATHER}]})
    responses = [each["delta"] for each in events if each["type"] == "response.function_call_arguments.delta"]
    body = {"messages": HELLO, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    messages = [each["delta"]["partial_json"] for each in named_events(agent_site, MESSAGES, body)[2:-3]]
    assert chat == responses == messages
    assert (chat[0], json.loads("".join(chat))) == ('{"city": "Os', ARGUMENTS)


def test_the_events_of_a_response_fit_the_sdks_types(scripted):
    events = named_events(
        scripted, RESPONSES, {"input": "a", "tools": [{"type": "function", **WEATHER, "strict": False}]}
    )
    for event in events:
        pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python(event)
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [item["type"] for item in done] == ["reasoning", "message", "function_call", "function_call"]


def test_the_events_of_a_message_fit_the_sdks_types(scripted):
    events = named_events(scripted, MESSAGES, {"messages": HELLO, "stop_sequences": ["never", "it"]} | THINKING)
    for event in events:
        pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python(event)
    steps = [each["type"].removeprefix("content_block_") for each in events if each["type"] != "content_block_delta"]
    assert steps == ["message_start", "start", "stop", "start", "stop", "message_delta", "message_stop"]
    assert events[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "it"}


def test_a_reply_that_is_cut_off(scripted):
    assert scripted.fetch(MESSAGES, {"messages": HELLO, "max_tokens": 1})[1]["stop_reason"] == "max_tokens"
    response = scripted.client.responses.create(model="any", input="a", max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_budget_closes_the_reasoning(site):
    thinking = {"type": "enabled", "budget_tokens": 6}
    _, reply = site.fetch(MESSAGES, {"messages": HELLO, "thinking": thinking, "max_tokens": 14, "temperature": 0})
    prompt = site.engine.encode(HELLO)
    thought = site.engine.generate(prompt, max_new_tokens=6)
    answer = site.engine.generate(prompt + thought.tokens + site.engine.encode("\n</think>\n\n"), max_new_tokens=8)
    assert [block.get("thinking") or block["text"] for block in reply["content"]] == [thought.text.strip(), answer.text]
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == ("max_tokens", 14)


def test_structured_text(site):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    asked = {"model": "any", "extra_body": {"seed": 1}}
    response = site.client.responses.parse(**asked, input="a", text_format=Verdict, reasoning={"effort": "none"})
    with anthropic_client(site.port) as client:
        reply = client.messages.parse(**asked, messages=HELLO, max_tokens=99, output_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)
    assert isinstance(reply.parsed_output, Verdict)


def test_what_claude_code_sends(scripted, prompts):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    call = {"type": "tool_use", "id": "t", "name": "ls", "input": {"n": 1}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("no")], "is_error": True}
    body = THINKING | {
        "system": [text("x-anthropic-billing-header: cc_version=1; cch=ab12;"), text("A"), text("B")],
        "messages": [
            {"role": "user", "content": [text("C"), text("D")]},
            {"role": "assistant", "content": [text("E"), call]},
            {"role": "user", "content": [result, text("F")]},
            {"role": "system", "content": "G"},
        ],
        "metadata": {"user_id": "me"},
        "max_tokens": 32000,
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert scripted.fetch(f"{MESSAGES}?beta=true", body)[0] == 200
    old_call = {"function": {"name": "ls", "arguments": {"n": 1}}}
    turns = [("system", "A\n\nB"), ("user", "C\n\nD"), ("assistant", "E"), ("tool", "Error: no"), ("user", "F\n\nG")]
    expected = [{"role": role, "content": content} for role, content in turns]
    expected[2]["tool_calls"] = [old_call]
    assert prompts == [scripted.engine.template.render(expected)]


def test_a_last_message_of_the_assistants_is_continued(scripted, prompts):
    _, reply = scripted.fetch(MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "On it "}]})
    assert prompts[0].endswith("</think>\n\nOn it ")
    assert "On it " + reply["content"][0]["text"] == CONTENT + CALLS


def test_what_codex_sends(scripted, prompts):
    def said(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    body = {
        "input": [said("developer", "A"), said("developer", "B", "C"), said("user", "D")],
        "tools": [{"type": "namespace", "name": "sky", "tools": [{"type": "function", **WEATHER, "strict": False}]}],
        "tool_choice": {"type": "function", "namespace": "sky", "name": "weather"},
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "a"},
        "temperature": 0,
    }
    body["tools"][0]["tools"][0]["parameters"] = None
    _, response = scripted.fetch(RESPONSES, body)
    assert response["output"][-1].items() >= {"name": "weather", "namespace": "sky", "arguments": "{}"}.items()
    assert "system\nA\n\nB\n\nC<|im_end|>" in prompts[0]


def test_stored_responses_are_bounded(scripted, monkeypatch):
    def respond(**asked):
        return scripted.fetch(RESPONSES, {"input": "a", "max_output_tokens": 0} | asked)[1]

    monkeypatch.setattr(response_store, "MAX_RESPONSES", 2)
    oldest, _, newest, unstored = respond(), respond(), respond(), respond(store=False)
    errors = [respond(previous_response_id=each["id"])["error"] for each in (oldest, unstored, newest)]
    assert [error and error["code"] for error in errors] == ["previous_response_not_found"] * 2 + [None]


@pytest.mark.parametrize(
    ("path", "given", "cause"),
    [
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "'document'"),
        (MESSAGES, {"messages": HELLO, "tools": [{"type": "web_search_20250305"}]}, "web_search"),
        (MESSAGES, {"messages": HELLO, "container": "a"}, "container is not supported"),
        (MESSAGES, {"messages": HELLO, "context_management": {"edits": [{"type": "compact"}]}}, "compact"),
        (MESSAGES, {"messages": [{"role": "user", "content": "1" * CONTEXT}]}, "prompt is too long"),
        (f"{MESSAGES}/count_tokens", {"messages": []}, "at least one message"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        (RESPONSES, {"input": "a", "tools": [{"type": "web_search"}]}, "'web_search'"),
        (RESPONSES, {"input": "a", "background": True}, "background is not supported"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "encrypted_content"),
        ("/tokenize", {"content": "\ud800"}, "nicode"),
        ("/detokenize", {"tokens": [1024]}, "ids 0 to 1023"),
    ],
)
def test_what_could_change_the_answer_is_refused_by_name(site, path, given, cause):
    status, reply = site.fetch(path, given)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert reply.get("type") == ("error" if path.startswith(MESSAGES) else None)
    assert cause in reply["error"]["message"]


def test_anthropics_header_for_the_key(scripted_engine):
    asked = {"model": "any", "messages": HELLO}
    with serving(scripted_engine, api_key="sesame") as site:
        with anthropic_client(site.port, "sesame") as client:
            assert client.messages.count_tokens(**asked).input_tokens > 0
        with anthropic_client(site.port) as client, pytest.raises(anthropic.AuthenticationError) as refusal:
            client.messages.create(**asked, max_tokens=1)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 5.0, "n_predict": 9}, {"repetition_penalty": 5.0, "max_tokens": 9}),
        ({"cache_prompt": True, "max_tokens": -1, "max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"reasoning_effort": "medium", "max_tokens": 5}, {"enable_thinking": True, "max_tokens": 5}),
    ],
)
def test_llama_cpps_spellings(site, theirs, ours):
    got, wanted = (site.fetch(CHAT, {"messages": HELLO, "temperature": 0} | each)[1] for each in (theirs, ours))
    assert got["choices"] == wanted["choices"]


def after_a_call(arguments, **fields):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    called = {"role": "assistant", "content": None, "tool_calls": [call], **fields}
    return {"tools": CHAT_TOOLS, "messages": [*HELLO, called, {"role": "tool", "tool_call_id": "c", "content": "wet"}]}


@pytest.mark.parametrize(
    "shape",
    [
        {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]},
        {"tools": CHAT_TOOLS, "tool_choice": "required"},
        {"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": CHAT_TOOLS, "response_format": {"type": "json_object"}},
        {"tools": CHAT_TOOLS, "reasoning_effort": "medium"},
        {"tools": CHAT_TOOLS, "repeat_penalty": 1.0, "cache_prompt": True, "max_tokens": -1},
        {"tools": CHAT_TOOLS, "messages": [{"role": "user", "content": [CACHED_TEXT]}]},
        {"tools": CHAT_TOOLS, "stop": [], "max_tokens": 32000, "store": False},
    ],
)
def test_shapes_that_agents_send_get_the_call(agent_site, shape):
    status, reply = agent_site.fetch(CHAT, {"messages": HELLO, "temperature": 0} | shape)
    assert status == 200, reply
    [call] = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == ARGUMENTS


@pytest.mark.parametrize(
    "history", [after_a_call(""), after_a_call('{"city": "Os'), after_a_call("{}", refusal=None, annotations=[])]
)
def test_untidy_histories_get_the_answer(agent_site, history):
    status, reply = agent_site.fetch(CHAT, {"temperature": 0} | history)
    assert status == 200, reply
    assert reply["choices"][0]["message"]["content"] == ANSWER


def test_a_call_inside_the_reasoning_ends_it(agent_site, monkeypatch):
    """After this opening the model's script goes on with its call, and so never writes </think>."""
    template = agent_site.engine.template
    opening = template.encode_reply("\n\n")
    prompt = template.prompt
    monkeypatch.setattr(template, "prompt", lambda *given, **named: Prompt(prompt(*given, **named).ids + opening))
    assert template.starts_in_reasoning(template.encode(HELLO))
    [choice] = agent_site.chat(tools=CHAT_TOOLS).choices
    assert choice.finish_reason == "tool_calls"
    assert json.loads(choice.message.tool_calls[0].function.arguments) == ARGUMENTS
    assert "reasoning_content" not in choice.message.model_extra


def test_strict_calls_keep_the_reply_that_already_fits(agent_site):
    tools = [{"type": "function", "function": WEATHER | {"strict": True}}]
    message = agent_site.chat(tools=tools, response_format={"type": "json_object"}).choices[0].message
    assert (message.reasoning_content, json.loads(message.tool_calls[0].function.arguments)) == (REASONING, ARGUMENTS)


def test_tokenize_and_back(site):
    text = "é<|im_end|>1"
    ids = site.fetch("/tokenize", {"content": text})[1]["tokens"]
    assert ids == [0xC3, 0xA9, site.engine.tokenizer.control_tokens["<|im_end|>"], ord("1")]
    assert site.fetch("/detokenize", {"tokens": ids})[1] == {"content": text}
    assert site.fetch("/tokenize", {"content": text, "parse_special": False})[1]["count"] > len(ids)


def test_a_client_that_never_reads_holds_no_place_and_is_dropped(scripted_engine, monkeypatch):
    capacity = SHAPE["batch"] + 4
    body = {"messages": HELLO, "n": capacity}
    # A long name makes each event large, so that the socket's buffers are soon full.
    with serving(scripted_engine, max_queue=4, model_name="m" * 10**5) as site, never_read(site.port, body):
        eventually(lambda: site.metrics().get("strata_replies_total stop") == capacity)
        assert "strata_requests_total 200" not in site.metrics()
        assert site.chat(n=capacity).choices
        assert "strata_requests_total 499" not in site.metrics()
        monkeypatch.setattr(exchange, "STALL_SECONDS", 0.05)
        with never_read(site.port, body):
            eventually(lambda: site.metrics().get("strata_requests_total 499"))
