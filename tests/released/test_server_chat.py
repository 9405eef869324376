"""Messages, reasoning, function calls and the API key, on a server whose model follows a script."""

import json

import pytest

from tests.released.models import CHAT, CONTENT, REASONING, WEATHER
from tests.released.serving import serving

CHATS = "/v1/chat/completions"
ASK = {"model": "any", "messages": CHAT}
WITHOUT_CALLS = ASK | {"stop": "<tool_call>"}
WITH_TOOLS = ASK | {"tools": [WEATHER]}


@pytest.fixture(scope="module")
def server(scripted_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with serving(
        scripted_model, log, "--model-name=scripted", "--temperature=0", "--max-new=9", key="sesame"
    ) as server:
        yield server


def prompt_tokens(server, body):
    return server.answer(CHATS, body)["usage"]["prompt_tokens"]


def test_the_key_comes_from_the_environment(server):
    for path, body in [(CHATS, ASK), ("/v1/completions", {"prompt": "A"}), ("/v1/models", None), ("/metrics", None)]:
        assert server.answer(path, body, headers={}, status=401)["error"]["code"] == "invalid_api_key"
    server.answer("/v1/models", headers={"Authorization": "Bearer other"}, status=401)
    server.answer("/health", headers={}, status=200)


def test_a_reply(server):
    reply = server.answer(CHATS, WITHOUT_CALLS)
    assert (reply["object"], reply["model"]) == ("chat.completion", "scripted")
    [choice] = reply["choices"]
    assert (
        choice["message"].items() >= {"role": "assistant", "content": CONTENT, "reasoning_content": REASONING}.items()
    )
    assert choice["finish_reason"] == "stop"


def test_flags_set_the_defaults_of_a_request(server):
    assert server.answer(CHATS, ASK | {"ignore_eos": True})["usage"]["completion_tokens"] == 9


def test_a_repeated_prompt_counts_cached_tokens(server):
    body = ASK | {"messages": [{"role": "user", "content": "A" * 50}]}
    server.answer(CHATS, body)
    assert server.answer(CHATS, body)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_every_role(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 3}'}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": [{"type": "text", "text": "C"}]},
        {"role": "assistant", "content": "D", "tool_calls": [call]},
        {"role": "tool", "content": "E", "tool_call_id": "call_1"},
    ]
    assert server.answer(CHATS, WITHOUT_CALLS | {"messages": messages})["choices"][0]["message"]["content"] == CONTENT


@pytest.mark.parametrize(
    "off",
    [{"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}],
)
def test_reasoning_can_be_turned_off(server, off):
    message = server.answer(CHATS, WITHOUT_CALLS | off)["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (CONTENT, None)


def test_the_template_gets_the_effort_and_the_tools(server):
    plain = prompt_tokens(server, ASK)
    assert prompt_tokens(server, ASK | {"reasoning_effort": "high"}) > plain
    assert prompt_tokens(server, WITH_TOOLS | {"tool_choice": "auto"}) > plain
    assert prompt_tokens(server, WITH_TOOLS | {"tool_choice": "none"}) == plain


@pytest.mark.parametrize(("parallel", "days"), [(True, [3, 5]), (False, [3])])
def test_calls_in_both_formats(server, parallel, days):
    [choice] = server.answer(CHATS, WITH_TOOLS | {"parallel_tool_calls": parallel})["choices"]
    calls = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls"
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"days": each} for each in days]
    assert all(call["id"] and (call["type"], call["function"]["name"]) == ("function", "weather") for call in calls)


def test_a_stream(server):
    chunks = server.events(CHATS, WITH_TOOLS)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert {chunk["object"] for chunk in chunks} == {"chat.completion.chunk"}
    assert deltas[0]["role"] == "assistant"
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == REASONING
    assert "".join(delta.get("content", "") for delta in deltas) == CONTENT
    assert [call["index"] for delta in deltas for call in delta.get("tool_calls", [])] == [0, 1]
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_the_openai_client(server):
    openai = pytest.importorskip("openai")
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=server.key) as client:
        reply = client.chat.completions.create(**WITHOUT_CALLS)
    assert reply.choices[0].message.content == CONTENT
    assert reply.usage.prompt_tokens > 0
