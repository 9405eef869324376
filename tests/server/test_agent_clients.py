"""A two-turn tool loop through each client library, with its default settings."""

import asyncio
import json
import os
from typing import Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.server.models import ANSWER, ARGUMENTS, CONTEXT, REASONING
from tests.server.support import anthropic_client

agents.set_tracing_disabled(True)  # pydantic-ai sends nothing unless it is instrumented
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

QUESTION = [{"role": "user", "content": "Rain?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}


def chat(client, stream, **asked):
    if not stream:
        return client.chat.completions.create(model="any", **asked)
    with client.chat.completions.stream(model="any", **asked) as events:
        return events.get_final_completion()


def respond(client, stream, **asked):
    if not stream:
        return client.responses.create(model="any", **asked)
    with client.responses.stream(model="any", **asked) as events:
        return events.get_final_response()


def message(client, stream, **asked):
    if not stream:
        return client.messages.create(model="any", max_tokens=CONTEXT, **asked)
    with client.messages.stream(model="any", max_tokens=CONTEXT, **asked) as events:
        return events.get_final_message()


@streamed_and_not
def test_openai_chat(agent_site, stream):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    [first] = chat(agent_site.client, stream, messages=QUESTION, tools=tools).choices
    [call] = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == ARGUMENTS
    result = {"role": "tool", "tool_call_id": call.id, "content": "wet"}
    [second] = chat(agent_site.client, stream, messages=[*QUESTION, first.message, result], tools=tools).choices
    assert (second.finish_reason, second.message.content) == ("stop", ANSWER)


@streamed_and_not
def test_openai_responses(agent_site, stream):
    client, tools = agent_site.client, [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    first = respond(client, stream, input="Rain?", tools=tools)
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == (REASONING, "weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    resent = respond(client, stream, input=[*QUESTION, *first.output, result], tools=tools)
    continued = respond(client, stream, input=[result], previous_response_id=first.id, tools=tools)
    assert resent.output_text == continued.output_text == ANSWER
    assert resent.usage.input_tokens == continued.usage.input_tokens > first.usage.input_tokens
    assert resent.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 8


@streamed_and_not
def test_anthropic(agent_site, stream):
    asked = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    with anthropic_client(agent_site.port) as client:
        first = message(client, stream, messages=QUESTION, **asked)
        thinking, call = first.content
        assert (first.stop_reason, thinking.thinking, call.name, call.input) == (
            "tool_use",
            REASONING,
            "weather",
            ARGUMENTS,
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
        history = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = message(client, stream, messages=history, **asked)
        counted = client.messages.count_tokens(model="any", messages=history, **asked).input_tokens
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", ANSWER)
    assert second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted


def async_openai(port):
    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    return openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", http_client=direct)


def recording_tool(calls):
    def weather(city: str, days: int) -> str:
        calls.append({"city": city, "days": days})
        return "wet"

    return weather


@streamed_and_not
@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(agent_site, kind, stream):
    async def run():
        if kind is AnthropicModel:
            direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
            url = f"http://127.0.0.1:{agent_site.port}"
            client = anthropic.AsyncAnthropic(base_url=url, api_key="unused", http_client=direct)
            provider = AnthropicProvider(anthropic_client=client)
        else:
            client = async_openai(agent_site.port)
            provider = OpenAIProvider(openai_client=client)
        agent = pydantic_ai.Agent(kind("any", provider=provider), tools=[recording_tool(calls)])
        async with client:
            if not stream:
                return (await agent.run("Rain?")).output
            async with agent.run_stream("Rain?") as result:
                return await result.get_output()

    calls = []
    assert (asyncio.run(run()), calls) == (ANSWER, [ARGUMENTS])


@streamed_and_not
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents(agent_site, kind, stream):
    async def run():
        async with async_openai(agent_site.port) as client:
            agent = agents.Agent("it", model=kind("any", client), tools=[agents.function_tool(recording_tool(calls))])
            if not stream:
                return (await agents.Runner.run(agent, "Rain?")).final_output
            result = agents.Runner.run_streamed(agent, "Rain?")
            async for _ in result.stream_events():
                pass
            return result.final_output

    calls = []
    assert (asyncio.run(run()), calls) == (ANSWER, [ARGUMENTS])


class Order(pydantic.BaseModel, extra="forbid"):
    size: Literal["S", "M"]
    count: int = pydantic.Field(ge=1, le=9)
    note: str = pydantic.Field(max_length=3)


def test_forced_calls_of_random_weights_fit_their_schema(site):
    """Each call takes a hundred steps, so a protocol is either streamed or whole."""
    function = {"name": "order", "parameters": Order.model_json_schema()}
    [choice] = chat(
        site.client,
        stream=True,
        messages=QUESTION,
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        parallel_tool_calls=False,
        seed=1,
        extra_body={"reasoning_budget": 3},
    ).choices
    response = respond(
        site.client,
        stream=False,
        input="Rain?",
        tools=[{"type": "function", **function}],
        tool_choice={"type": "function", "name": "order"},
        reasoning={"effort": "none"},
        extra_body={"seed": 2},
    )
    with anthropic_client(site.port) as client:
        tools = [{"name": "order", "input_schema": function["parameters"]}]
        forced = {"tool_choice": {"type": "tool", "name": "order"}, "extra_body": {"seed": 5}}
        reply = message(client, stream=True, messages=QUESTION, tools=tools, **forced)
    assert (choice.finish_reason, response.status, reply.stop_reason) == ("tool_calls", "completed", "tool_use")
    Order.model_validate_json(choice.message.tool_calls[0].function.arguments)
    Order.model_validate_json(response.output[0].arguments)
    Order.model_validate(reply.content[0].input)
