"""Runs one request from its body to the last byte of its reply, for as long as the client stays."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from strata_jax import Finished
from strata_jax.server.errors import ApiError
from strata_jax.server.replies import Json, Reply
from strata_jax.server.tickets import Ticket, TicketOffice

CLIENT_LEFT = 499  # nginx's status for it
_HEARTBEAT_SECONDS = 15  # clients and proxies drop a stream that is silent while it queues or a long prompt is read
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _dumps(value: Any) -> str:
    """In ASCII, since an error may quote a lone surrogate, and some clients split a stream at U+2028."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_dumps(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.as_json(), error.status, error.headers)


async def _begin(reply: Reply, ticket: Ticket) -> None:
    """Submit the first work, so that what the engine refuses is refused before a stream begins."""
    scorings = [choice.scoring for choice in reply.choices if choice.scoring]
    await ticket.submit(scorings or [choice.generation for choice in reply.choices])


async def _parts(reply: Reply, ticket: Ticket) -> AsyncIterator[tuple[int, Json | None]]:
    choices = reply.choices
    if scored := [choice for choice in choices if choice.scoring]:
        async for number, event in ticket.events():
            assert isinstance(event, Finished)
            scored[number].score = event.result
        await ticket.submit([choice.generation for choice in choices])
    for index, choice in enumerate(choices):
        yield index, await asyncio.to_thread(choice.opening) if choice.scoring else choice.opening()
    async for index, event in ticket.events():
        choice = choices[index]
        if isinstance(event, Finished):
            choice.result = event.result
            yield index, choice.closing()
        elif not choice.satisfied:
            choice.generated += 1
            part = choice.push(event)
            if choice.satisfied:
                ticket.cancel_one(index)
            yield index, part


class Exchange(Response):
    """Watches for a disconnect the whole time; Starlette's own responses notice one only when they next write."""

    def __init__(self, office: TicketOffice, prepare: Callable[[], Reply], on_end: Callable[[int], None]) -> None:
        super().__init__()
        self._office, self._prepare, self._on_end = office, prepare, on_end
        self._status = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(each) for each in (self._answer(scope, receive, send), disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            self._on_end(self._status)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._office.ticket() as ticket:
                reply = await asyncio.to_thread(self._prepare)
                ticket.hold(len(reply.choices))
                await _begin(reply, ticket)
                if reply.request.stream:
                    return await self._stream(reply, ticket, send)
                async for _ in _parts(reply, ticket):
                    pass
            response = await asyncio.to_thread(lambda: json_response(reply.whole()))
        except Exception as error:
            response = error_response(ApiError.of(error))
        self._status = response.status_code
        await response(scope, receive, send)

    async def _stream(self, reply: Reply, ticket: Ticket, send: Send) -> None:
        async def write(line: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": f"{line}\n\n".encode(), "more_body": more})

        async def beat() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT_SECONDS)
                await write(": working")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        heartbeat = asyncio.create_task(beat())
        try:
            async for index, part in _parts(reply, ticket):
                if part is not None:
                    await write(f"data: {_dumps(reply.chunk(index, part))}")
            if reply.request.stream_options.include_usage:
                await write(f"data: {_dumps(reply.usage_chunk())}")
            self._status = 200
        except Exception as error:
            failure = ApiError.of(error)
            self._status = failure.status
            await write(f"data: {_dumps(failure.as_json())}")
        finally:
            heartbeat.cancel()
        await write("data: [DONE]", more=False)
