"""Runs one request from its body to the last byte of its reply, for as long as the client stays."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from strata_jax.server.access import STALL_SECONDS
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


def error_response(error: ApiError, path: str) -> Response:
    shaped = error.as_anthropic_json() if path.startswith("/v1/messages") else error.as_json()
    return json_response(shaped, error.status, error.headers)


class _Stalled(Exception):
    """The client has stopped reading."""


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
                ticket.hold(reply.places)
                await ticket.submit(reply.first_work)
                if reply.stream:
                    return await self._stream(reply, ticket, send)
                async for _ in reply.events(ticket):
                    pass
            response = await asyncio.to_thread(lambda: json_response(reply.whole()))
        except _Stalled:
            self._status = CLIENT_LEFT
            return
        except Exception as error:
            response = error_response(ApiError.of(error), scope["path"])
        self._status = response.status_code
        await response(scope, receive, send)

    async def _stream(self, reply: Reply, ticket: Ticket, send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            except TimeoutError:
                raise _Stalled from None

        async def write_event(event: Json) -> None:
            name = f"event: {event['type']}\n" if reply.NAMED_EVENTS else ""
            await write(f"{name}data: {_dumps(event)}\n\n")

        async def beat() -> None:
            with contextlib.suppress(_Stalled):  # the next event finds that too
                while True:
                    await asyncio.sleep(_HEARTBEAT_SECONDS)
                    await write(": working\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        heartbeat = asyncio.create_task(beat())
        try:
            async for event in reply.events(ticket):
                await write_event(event)
            self._status = 200
        except _Stalled:
            raise
        except Exception as error:
            failure = ApiError.of(error)
            self._status = failure.status
            await write_event(reply.error_event(failure))
        finally:
            heartbeat.cancel()
        await write("" if reply.NAMED_EVENTS else "data: [DONE]\n\n", more=False)
