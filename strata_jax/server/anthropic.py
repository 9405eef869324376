"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import secrets
from collections.abc import AsyncIterator

from strata_jax.server.anthropic_requests import MessagesRequest, turn_request
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.tickets import Ticket
from strata_jax.server.turn_requests import prompt_of
from strata_jax.server.turns import Block, BlockDelta, BlockEvent, BlockStart, prepare_turns, updates

_STOP_REASONS = {
    "end": "end_turn",
    "calls": "tool_use",
    "stop_string": "stop_sequence",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
_DELTAS = {  # the type, and the field that has the text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients send back only reasoning that has a signature; this server checks none


def count_tokens(body: Json, served: Served) -> Json:
    request = MessagesRequest.of(body)
    return {"input_tokens": len(prompt_of(turn_request(request, served), served, served.scope(request)).ids)}


def _content(block: Block, *, empty: bool = False) -> Json:
    text = "" if empty else block.text
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": "" if empty else _SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": text}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": json.loads(text or "{}")}


def _block_events(event: BlockEvent) -> list[Json]:
    block = event.block

    def delta(kind: str, field: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    if isinstance(event, BlockStart):
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, empty=True)}]
    if isinstance(event, BlockDelta):
        return [delta(*_DELTAS[block.kind], event.text)]
    signature = [delta("signature_delta", "signature", _SIGNATURE)] if block.kind == "reasoning" else []
    return [*signature, {"type": "content_block_stop", "index": block.index}]


class MessagesReply(Reply):
    def __init__(self, body: Json, served: Served) -> None:
        request = MessagesRequest.of(body)
        [self._turn] = prepare_turns(turn_request(request, served), served, served.scope(request))
        self._heading = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "model": served.name}
        super().__init__(request, places=1, first_work=[self._turn.submit])

    def _ending(self) -> Json:
        return {"stop_reason": _STOP_REASONS.get(self._turn.stop_reason or ""), "stop_sequence": self._turn.stop_string}

    def _usage(self) -> Json:
        """Unlike OpenAI's, this count of the input leaves out what was cached."""
        turn = self._turn
        return {
            "input_tokens": turn.prompt_tokens - turn.reused_tokens,
            "cache_read_input_tokens": turn.reused_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": turn.generated_tokens,
        }

    async def events(self, ticket: Ticket) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self._message()}
        async for update in updates([self._turn], ticket):
            for event in update.events:
                for each in _block_events(event):
                    yield each
        yield {
            "type": "message_delta",
            "delta": self._ending(),
            "usage": self._usage(),
            "timings": self.meter.timings(),
        }
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message() | {"timings": self.meter.timings()}

    def idle_event(self) -> Json:
        return {"type": "ping"}

    def _message(self) -> Json:
        content = list(map(_content, self._turn.blocks))
        return self._heading | {"role": "assistant", "content": content, **self._ending(), "usage": self._usage()}

    def error_event(self, error: ApiError) -> Json:
        return error.as_anthropic_json()
