"""OpenAI's /v1/responses."""

import asyncio
import functools
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from strata_jax.server import custom_tools
from strata_jax.server.errors import ApiError, ContextExceeded
from strata_jax.server.history import History
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.response_store import ResponseStore
from strata_jax.server.responses_requests import ResponsesRequest, add_items, input_items, offered_tools, turn_request
from strata_jax.server.tickets import Ticket
from strata_jax.server.turns import Block, BlockDelta, BlockEvent, BlockStart, Turn, prepare_turns, updates

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMED[block.kind], "text": text, **extras}


class ResponsesReply(Reply):
    def __init__(self, body: Json, served: Served, store: ResponseStore) -> None:
        request, self._store, self._owner = ResponsesRequest.of(body), store, served.owner
        previous = request.previous_response_id
        self._history = History(store.messages(served.owner, previous) if previous is not None else ())
        add_items(self._history, input_items(request, functools.partial(store.item_text, served.owner)))
        self._tools = offered_tools(request)
        asked = turn_request(request, self._history.messages, [tool.function for tool in self._tools.values()])
        self._turns: list[Turn] = []
        self._refusal: ContextExceeded | None = None
        try:
            self._turns = prepare_turns(asked, served, served.scope(request))
        except ContextExceeded as refusal:
            if not request.stream:
                raise
            self._refusal = refusal  # OpenAI sends it inside the stream, and only there does Codex look for it
        self._sequence = itertools.count()
        self._heading: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "instructions": request.instructions or None,
            "text": body.get("text") or {"format": {"type": "text"}},
            "metadata": body.get("metadata") or {},
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
        }
        echoed = {"max_output_tokens", "parallel_tool_calls", "previous_response_id", "store", "tool_choice", "tools"}
        self._heading |= {name: getattr(request, name) for name in sorted(echoed | {"temperature", "top_p"})}
        super().__init__(request, places=1, first_work=[turn.submit for turn in self._turns])

    def _is_custom(self, block: Block) -> bool:
        return block.name in self._tools and self._tools[block.name].is_custom

    def _item(self, block: Block, *, empty: bool = False) -> Json:
        status = "in_progress" if empty else "incomplete" if block.abandoned else "completed"
        item, content = {"id": _item_id(block), "status": status}, [] if empty else [_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        item["call_id"] = f"call_{block.id}"
        if self._is_custom(block):
            text = "" if empty or block.abandoned else custom_tools.input_of(block.text)
            item |= {"type": "custom_tool_call", "input": text}
        else:
            item |= {"type": "function_call", "arguments": "" if empty else block.text}
        name = self._tools[block.name].name if block.name in self._tools else None
        return item | (name._asdict() if name and name.namespace else {"name": block.name})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _block_events(self, event: BlockEvent) -> Iterator[Json]:
        block, is_call = event.block, event.block.kind == "call"
        place = {"item_id": _item_id(block), "output_index": block.index} | ({} if is_call else {"content_index": 0})
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if isinstance(event, BlockStart):
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, empty=True))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, ""))
        elif isinstance(event, BlockDelta):
            if not self._is_custom(block):  # whose input is sent when it is whole
                yield self._event(f"{_STREAMED[block.kind]}.delta", **place, delta=event.text, **logprobs)
        else:
            item = self._item(block)
            if self._is_custom(block):
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            elif is_call:
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
            else:
                yield self._event(f"{_STREAMED[block.kind]}.done", **place, text=block.text, **logprobs)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _response(self, status: str, **fields: object) -> Json:
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._heading | blank | {"status": status, **fields}

    def _remember(self, response: Json) -> None:
        add_items(self._history, response["output"])
        self._store.put(self._owner, response, self._history.messages)

    async def events(self, ticket: Ticket) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        if refusal := self._refusal:
            details = refusal.as_json()  # the official clients raise what they find under its key
            yield details["error"] | details | {"type": "error", "sequence_number": next(self._sequence)}
            raise refusal
        async for update in updates(self._turns, ticket):
            for event in update.events:
                for each in self._block_events(event):
                    yield each
        response = self.whole()
        if response["store"]:
            await asyncio.to_thread(self._remember, response)
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        [turn] = self._turns
        usage = {
            "input_tokens": turn.prompt_tokens,
            "input_tokens_details": {"cached_tokens": turn.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": turn.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
            "total_tokens": turn.prompt_tokens + turn.generated_tokens,
        }
        fields = {"output": list(map(self._item, turn.blocks)), "usage": usage, "timings": self.meter.timings()}
        if turn.stop_reason in ("length", "context"):
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        return self._response("completed", **fields)

    def idle_event(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress"))

    def error_event(self, error: ApiError) -> Json:
        cause = {"code": error.code or "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed", error=cause))
