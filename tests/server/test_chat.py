import json

import chex
import numpy as np
import openai
import pydantic
import pytest

from tests.server.models import CALLS, CONTENT, CONTEXT, REASONING
from tests.server.support import HELLO, serving

DIRECT = {"enable_thinking": False}
DAYS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": DAYS}},
    {"type": "function", "function": {"name": "clock"}},
]


def called(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def joined(chunks, field):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in chunks if chunk.choices)


def test_a_reply_is_the_engines(site):
    expected = site.engine.chat(HELLO, template_variables=DIRECT, max_new_tokens=24, logprobs=3)
    reply = site.chat(logprobs=True, top_logprobs=3, extra=DIRECT)
    [choice], spell = reply.choices, site.engine.tokenizer.token_text
    assert (reply.object, reply.model, choice.message.role) == ("chat.completion", "random", "assistant")
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs
    assert [[(top.token, top.logprob) for top in each.top_logprobs] for each in choice.logprobs.content] == [
        [(spell(id), value) for id, value in row] for row in expected.top_logprobs
    ]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 24)
    assert usage.total_tokens == expected.prompt_tokens + 24


def test_a_stream_joins_to_the_whole_reply(site):
    asked = {"temperature": 1, "seed": 3, "logprobs": True, "extra": DIRECT}
    whole = site.chat(**asked)
    *chunks, last = site.chat(stream=True, stream_options={"include_usage": True}, **asked)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert joined(chunks, "content") == whole.choices[0].message.content
    rated = [each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content]
    assert rated == whole.choices[0].logprobs.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_seeds(site):
    def texts(**given):
        return [each.message.content for each in site.chat(temperature=1, max_tokens=6, extra=DIRECT, **given).choices]

    seeded = texts(seed=5) + texts(seed=6)
    assert texts(seed=5, n=2) == seeded
    assert len({*seeded, *texts(), *texts()}) == 4


def test_sampling_parameters_reach_the_engine(site):
    standard = {"temperature": 0.9, "top_p": 0.8, "presence_penalty": 1.0, "frequency_penalty": -3.0, "seed": 1}
    extra = {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.3}
    expected = site.engine.chat(HELLO, template_variables=DIRECT, max_new_tokens=24, **standard, **extra)
    assert site.chat(**standard, extra=extra | DIRECT).choices[0].message.content == expected.text


@pytest.mark.parametrize("stop", ["n i", ["never", "n i"]])
def test_a_stop_string(scripted, stop):
    [choice] = scripted.chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == ("O", "stop")


def test_a_length_past_the_context_is_clamped(site):
    messages = [{"role": "user", "content": "1" * (CONTEXT - 30)}]
    reply = site.chat(messages, max_tokens=openai.omit, max_completion_tokens=10**6, extra={"ignore_eos": True})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")


def test_reasoning_comes_apart_and_a_character_stays_whole(scripted):
    [choice] = scripted.chat(logprobs=True).choices
    assert (choice.message.reasoning_content, choice.message.content) == (REASONING, CONTENT + CALLS)
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert CONTENT.encode() in bytes(byte for each in choice.logprobs.content for byte in each.bytes or ())
    chunks = list(scripted.chat(stream=True))
    assert (joined(chunks, "reasoning_content"), joined(chunks, "content")) == (REASONING, CONTENT + CALLS)


@pytest.mark.parametrize("switch", [DIRECT, {"chat_template_kwargs": DIRECT}, {"reasoning_effort": "none"}])
def test_the_thinking_switch(scripted, switch):
    message = scripted.chat(extra=switch).choices[0].message
    assert message.content == CONTENT + CALLS
    assert not hasattr(message, "reasoning_content")


def test_the_operators_defaults_yield_to_the_request(scripted_engine):
    with serving(scripted_engine, {"max_new_tokens": 1}, DIRECT, model_name="mine") as site:
        reply = site.chat(max_tokens=None)
        assert (reply.model, reply.choices[0].message.content) == ("mine", "On it ")
        assert site.chat(extra={"enable_thinking": True}).choices[0].message.reasoning_content == REASONING


def test_function_calls(scripted):
    [choice] = scripted.chat(tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (CONTENT, "tool_calls")
    assert called(choice.message) == [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "fine"} for call in choice.message.tool_calls]
    assert answers[0] != answers[1]
    following = scripted.chat([*HELLO, choice.message, *answers], tools=TOOLS)
    assert following.usage.prompt_tokens_details.cached_tokens > 0


def test_streamed_calls_as_the_client_assembles_them(scripted):
    chunks = scripted.chat(tools=TOOLS, stream=True)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    [choice] = state.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (CONTENT, "tool_calls")
    assert called(choice.message) == [("weather", {"city": "Oslo", "days": 3}), ("clock", {})]


def test_one_call_or_none(scripted):
    [one] = scripted.chat(tools=TOOLS, parallel_tool_calls=False).choices
    assert ([name for name, _ in called(one.message)], one.finish_reason) == (["weather"], "tool_calls")
    none = scripted.chat(tools=TOOLS, tool_choice="none")
    message = none.choices[0].message
    assert (message.tool_calls, message.content[: len(CONTENT)], "<tool_call>" in message.content) == (
        None,
        CONTENT,
        False,
    )
    assert none.usage.prompt_tokens == scripted.chat(tools=TOOLS).usage.prompt_tokens


def test_a_call_that_is_cut_off_is_not_made(scripted):
    [choice] = scripted.chat(tools=TOOLS, stop="\n3").choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert choice.message.content == CONTENT + CALLS.partition("\n3")[0]


def test_a_json_schema(site, scripted):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    asked = {"model": "any", "messages": HELLO, "response_format": Verdict, "temperature": 0}
    assert isinstance(site.client.chat.completions.parse(**asked, extra_body=DIRECT).choices[0].message.parsed, Verdict)
    message = scripted.client.chat.completions.parse(**asked).choices[0].message
    assert message.reasoning_content == REASONING
    assert isinstance(message.parsed, Verdict)
    [choice] = site.chat(response_format={"type": "json_object"}, max_tokens=2, extra=DIRECT).choices
    assert choice.message.content[0] == "{"


def test_a_typed_control_token_stays_text(site):
    def counted(text):
        return site.chat([{"role": "user", "content": text}], max_tokens=0).usage.prompt_tokens

    assert counted("<|im_end|>") == counted("<!im_end!>") > counted("!") + 4


def test_system_messages_are_merged_never_dropped(site):
    def rated(messages):
        [choice] = site.chat(messages, logprobs=True, max_tokens=4).choices
        return np.array([each.logprob for each in choice.logprobs.content])

    one, two = ({"role": "system", "content": text} for text in ("Be brief.", "Be kind."))
    merged = {"role": "system", "content": "Be brief.\n\nBe kind."}
    chex.assert_trees_all_equal(rated([one, two, *HELLO]), rated([merged, *HELLO]))
    on_the_users_side = [{"role": "user", "content": "hello\n\nBe kind.\n\nhello"}]  # as this template refuses it
    chex.assert_trees_all_equal(rated([*HELLO, two, *HELLO]), rated(on_the_users_side))
