"""OpenAI's /v1/responses."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from strata_jax.server.errors import ApiError
from strata_jax.server.history import History
from strata_jax.server.replies import Json, Reply, Served
from strata_jax.server.response_store import ResponseStore
from strata_jax.server.responses_requests import ResponsesRequest, add_items, functions_of, turn_request
from strata_jax.server.tickets import Ticket
from strata_jax.server.turns import Block, BlockDelta, BlockEvent, BlockStart, prepare_turns, updates

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMED = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMED[block.kind], "text": text, **extras}


class ResponsesReply(Reply):
    def __init__(self, body: Json, served: Served, store: ResponseStore) -> None:
        request, self._store = ResponsesRequest.of(body), store
        previous = request.previous_response_id
        self._history = History(store.get(previous) if previous is not None else None)
        add_items(self._history, request.input)
        functions = functions_of(request)
        self._names = {name.flat: name for name in functions}
        [self._turn] = prepare_turns(turn_request(request, self._history.messages, list(functions.values())), served)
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
        super().__init__(stream=request.stream, places=1, first_work=[self._turn.submit])

    def _item(self, block: Block, *, empty: bool = False) -> Json:
        status = "in_progress" if empty else "incomplete" if block.abandoned else "completed"
        item, content = {"id": _item_id(block), "status": status}, [] if empty else [_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": content}
        item |= {"type": "function_call", "call_id": f"call_{block.id}", "arguments": "" if empty else block.text}
        name = self._names.get(block.name)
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
            yield self._event(f"{_STREAMED[block.kind]}.delta", **place, delta=event.text, **logprobs)
        else:
            item = self._item(block)
            if is_call:
                yield self._event("function_call_arguments.done", **place, name=item["name"], arguments=block.text)
            else:
                yield self._event(f"{_STREAMED[block.kind]}.done", **place, text=block.text, **logprobs)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _response(self, status: str, **fields: object) -> Json:
        blank: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return self._heading | blank | {"status": status, **fields}

    def _remember(self, output: list[Json]) -> None:
        add_items(self._history, output)
        self._store.put(self._heading["id"], self._history.messages)

    async def events(self, ticket: Ticket) -> AsyncIterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        async for update in updates([self._turn], ticket):
            for event in update.events:
                for each in self._block_events(event):
                    yield each
        response = self.whole()
        if response["store"]:
            await asyncio.to_thread(self._remember, response["output"])
        yield self._event(response["status"], response=response)

    def whole(self) -> Json:
        turn = self._turn
        usage = {
            "input_tokens": turn.prompt_tokens,
            "input_tokens_details": {"cached_tokens": turn.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": turn.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
            "total_tokens": turn.prompt_tokens + turn.generated_tokens,
        }
        fields = {"output": list(map(self._item, turn.blocks)), "usage": usage}
        if turn.stop_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **fields)
        return self._response("completed", **fields)

    def error_event(self, error: ApiError) -> Json:
        return self._event(
            "failed", response=self._response("failed", error={"code": "server_error", "message": str(error)})
        )
