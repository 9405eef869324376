"""OpenAI's /v1/chat/completions."""

from collections.abc import AsyncIterator, Iterable

from strata_jax import Token
from strata_jax.server import custom_tools
from strata_jax.server.chat_requests import ChatRequest, custom_names, turn_request
from strata_jax.server.choices import ChoicesReply, usage
from strata_jax.server.replies import Json, Served, finite
from strata_jax.server.tickets import Ticket
from strata_jax.server.turns import Block, BlockDelta, BlockEnd, BlockEvent, BlockStart, Turn, prepare_turns, updates

_FINISH_REASONS = {
    "end": "stop",
    "stop_string": "stop",
    "calls": "tool_calls",
    "length": "length",
    "context": "length",
    None: None,
}
_TEXT_FIELDS = {"reasoning": "reasoning_content", "text": "content"}


def _call(block: Block, arguments: str) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": arguments}}


def _whole_call(block: Block, custom: set[str]) -> Json:
    if block.name not in custom:
        return _call(block, block.text)
    called = {"name": block.name, "input": custom_tools.input_of(block.text)}
    return {"id": f"call_{block.id}", "type": "custom", "custom": called}


def _delta(events: Iterable[BlockEvent], calls: list[Block], custom: set[str]) -> Json:
    """`calls` are those that the stream has begun so far. One of a `custom` tool is sent when it is whole."""
    delta: Json = {}
    entries: dict[int, Json] = {}
    for event in events:
        block = event.block
        if block.kind == "call" and block.name in custom:
            if isinstance(event, BlockEnd) and not block.abandoned:
                entries[len(calls)] = _whole_call(block, custom)
                calls.append(block)
        elif isinstance(event, BlockStart) and block.kind == "call":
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


def _message(turn: Turn, custom: set[str]) -> Json:
    message: Json = {"role": "assistant", "content": ""}
    if calls := [_whole_call(block, custom) for block in turn.blocks if block.kind == "call"]:
        message |= {"content": None, "tool_calls": calls}
    for kind, key in _TEXT_FIELDS.items():
        if text := "".join(block.text for block in turn.blocks if block.kind == kind):
            message[key] = text
    return message


def _timings(turn: Turn) -> Json:
    """Of one choice, under llama.cpp's names."""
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
        self._turns = prepare_turns(turn_request(self._request), served, served.scope(self._request))
        self._custom = custom_names(self._request)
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
            fields: Json = {"delta": _delta(events, calls[number], self._custom)}
            if token and self._request.logprobs:
                self._rated[number].append(self._rate_token(token))
                fields["logprobs"] = {"content": self._rated[number][-1:]}
            if token and self._request.report_drafts:
                fields["from_draft"] = token.drafted
            if self._turns[number].stop_reason:
                yield self.timed(self._chunk(self._choice(number, fields)))
            elif any(fields.values()):
                yield self._chunk(self._choice(number, fields))
        if self._request.stream_options.include_usage:
            yield self.timed(self._chunk()) | {"usage": self._usage()}

    def idle_event(self) -> Json:
        running = [number for number, turn in enumerate(self._turns) if not turn.stop_reason]
        return self._chunk(*(self._choice(number, {"delta": {}}) for number in running[:1]))

    def whole(self) -> Json:
        choices = []
        for number, turn in enumerate(self._turns):
            logprobs = {"content": self._rated[number]} if self._request.logprobs else None
            choices.append(self._choice(number, {"message": _message(turn, self._custom), "logprobs": logprobs}))
        return self.timed(self.envelope("chat.completion", choices)) | {"usage": self._usage()}
