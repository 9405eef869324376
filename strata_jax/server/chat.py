"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

from pydantic import Field

from strata_jax import Token
from strata_jax.server.choices import ChoicesReply, usage
from strata_jax.server.errors import ApiError
from strata_jax.server.options import RESERVED_VARIABLES
from strata_jax.server.replies import Json, Served, finite
from strata_jax.server.requests import Alternatives, Effort, Length, OpenAIRequest, StrictObject, ToolChoice
from strata_jax.server.tickets import Ticket
from strata_jax.server.turns import Block, BlockDelta, BlockEvent, BlockStart, Turn, TurnRequest, prepare_turns, updates
from strata_jax.text.messages import function_of

_FINISH_REASONS = {"end": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length", None: None}
_TEXT_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


class JsonSchema(StrictObject):
    name: str = ""
    description: str = ""
    strict: bool = True  # the schema is always enforced
    schema_: Json = Field(alias="schema")


class ResponseFormat(StrictObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema_: Json = Field(default={"type": "object"}, alias="schema")  # llama.cpp's, for json_object


class ChatRequest(OpenAIRequest):
    messages: Any
    tools: list[Any] = []
    tool_choice: ToolChoice | Json = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Length = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: Length = None
    chat_template_kwargs: Json = {}
    report_drafts: bool = False


def _schema(wanted: ResponseFormat) -> Json | None:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise ApiError(400, "json_schema and the type json_schema go together", param="response_format")
    if wanted.type != "json_object" and "schema_" in wanted.model_fields_set:
        raise ApiError(400, "schema and the type json_object go together", param="response_format")
    if wanted.type == "text":
        return None
    return wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_


def turn_request(request: ChatRequest) -> TurnRequest:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
    if taken := request.chat_template_kwargs.keys() & RESERVED_VARIABLES:
        raise ApiError(400, f"chat_template_kwargs cannot set {min(taken)}", param="chat_template_kwargs")
    choice = request.tool_choice
    length = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    return TurnRequest(
        messages=request.messages,
        tools=request.tools,
        tool_choice="required" if isinstance(choice, dict) else choice,
        tool_name=function_of(choice, "tool_choice")["name"] if isinstance(choice, dict) else None,
        parallel_calls=request.parallel_tool_calls,
        json_schema=_schema(request.response_format),
        thinking=request.enable_thinking,
        effort=request.reasoning_effort,
        reasoning_budget=request.reasoning_budget,
        template_variables=request.chat_template_kwargs,
        options=request.sampling() | {"max_new_tokens": length, "logprobs": request.top_logprobs},
        count=request.n,
    )


def _call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _delta(events: Iterable[BlockEvent], calls: list[Block]) -> Json:
    """`calls` are those that the stream has begun so far."""
    delta: Json = {}
    entries: dict[int, Json] = {}
    for event in events:
        block = event.block
        if isinstance(event, BlockStart) and block.kind == "call":
            entries[len(calls)] = _call(block, "")
            calls.append(block)
        elif isinstance(event, BlockDelta) and block.kind == "call":
            entry = entries.setdefault(len(calls) - 1, {"function": {"arguments": ""}})
            entry["function"]["arguments"] += event.text
        elif isinstance(event, BlockDelta):
            key = _TEXT_FIELDS[block.kind]
            delta[key] = delta.get(key, "") + event.text
    if entries:
        delta["tool_calls"] = [{"index": index, **entry} for index, entry in entries.items()]
    return delta


def _message(turn: Turn) -> Json:
    message: Json = {"role": "assistant", "content": ""}
    if calls := [_call(block, block.text) for block in turn.blocks if block.kind == "call"]:
        message |= {"content": None, "tool_calls": calls}
    for kind, key in _TEXT_FIELDS.items():
        if text := "".join(block.text for block in turn.blocks if block.kind == kind):
            message[key] = text
    return message


def _timings(turn: Turn) -> Json:
    """Under llama.cpp's names."""
    result = turn.result
    return {
        "predicted_per_second": result.tokens_per_second,
        "prompt_ms": 1000 * result.prompt_seconds,
        "draft_n": result.drafts_offered,
        "draft_n_accepted": result.drafts_accepted,
    }


class ChatReply(ChoicesReply):
    ID_PREFIX = "chatcmpl"

    def __init__(self, body: Json, served: Served) -> None:
        self._request, self._tokenizer = ChatRequest.of(body), served.engine.tokenizer
        self._turns = prepare_turns(turn_request(self._request), served)
        self._rated: list[list[Json]] = [[] for _ in self._turns]
        super().__init__(served.name, self._request, len(self._turns), [turn.submit for turn in self._turns])

    def _rate(self, id: int, logprob: float) -> Json:
        data = list(self._tokenizer.token_bytes(id))
        return {"token": self._tokenizer.token_text(id), "logprob": finite(logprob), "bytes": data or None}

    def _rate_token(self, token: Token) -> Json:
        alternatives = [self._rate(*each) for each in token.alternatives]
        return self._rate(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _choice(self, number: int, fields: Json) -> Json:
        turn = self._turns[number]
        if self._request.report_drafts and turn.stop_reason:
            fields = fields | {"timings": _timings(turn)}
        return {"index": number, "logprobs": None, **fields, "finish_reason": _FINISH_REASONS[turn.stop_reason]}

    def _chunk(self, *choices: Json) -> Json:
        return self.envelope("chat.completion.chunk", list(choices))

    def _usage(self) -> Json:
        first, generated = self._turns[0], sum(turn.generated_tokens for turn in self._turns)
        return usage(prompt=first.prompt_tokens, reused=first.reused_tokens, generated=generated)

    async def events(self, ticket: Ticket) -> AsyncIterator[Json]:
        calls: list[list[Block]] = [[] for _ in self._turns]
        for number in range(len(self._turns)):
            yield self._chunk(self._choice(number, {"delta": {"role": "assistant", "content": ""}}))
        async for number, events, token in updates(self._turns, ticket):
            fields: Json = {"delta": _delta(events, calls[number])}
            if token and self._request.logprobs:
                self._rated[number].append(self._rate_token(token))
                fields["logprobs"] = {"content": self._rated[number][-1:]}
            if token and self._request.report_drafts:
                fields["from_draft"] = token.drafted
            if any(fields.values()) or self._turns[number].stop_reason:
                yield self._chunk(self._choice(number, fields))
        if self._request.stream_options.include_usage:
            yield self._chunk() | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = []
        for number, turn in enumerate(self._turns):
            logprobs = {"content": self._rated[number]} if self._request.logprobs else None
            choices.append(self._choice(number, {"message": _message(turn), "logprobs": logprobs}))
        return self.envelope("chat.completion", choices) | {"usage": self._usage()}
