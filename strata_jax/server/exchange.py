"""Runs one request from its body to the last byte of its reply, for as long as the client stays."""

import abc
import asyncio
import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from strata_jax.server.access import STALL_SECONDS
from strata_jax.server.errors import CLIENT_LEFT, ApiError
from strata_jax.server.replies import Json, Reply
from strata_jax.server.request_log import Outcome, outcome_of
from strata_jax.server.tickets import Ticket, TicketOffice
from strata_jax.text import interruption

_HEARTBEAT_SECONDS = 5  # clients and proxies drop a stream that is silent while it queues or a long prompt is read
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _dumps(value: Any) -> str:
    """In ASCII, since an error may quote a lone surrogate, and some clients split a stream at U+2028."""
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_dumps(value), status, headers, "application/json")


def shaped_error(error: ApiError, path: str) -> Json:
    return error.as_anthropic_json() if path.startswith("/v1/messages") else error.as_json()


def error_response(error: ApiError, scope: Scope) -> Response:
    outcome_of(scope).error = error
    return json_response(shaped_error(error, scope["path"]), error.status, error.headers)


class _Stalled(Exception):
    """The client has stopped reading."""


class _WhileConnected(Response, abc.ABC):
    """Watches for a disconnect the whole time; Starlette's own responses notice one only when they next write."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def answer() -> None:
            interruption.abandoned.set(ended)  # for the threads that this task starts
            try:
                response = await self._answer(outcome_of(scope), send)
            except _Stalled:
                return
            except Exception as error:
                response = error_response(ApiError.of(error), scope)
            if response:
                await response(scope, receive, send)

        ended = threading.Event()
        tasks = [asyncio.create_task(each) for each in (answer(), disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
            ended.set()

    @abc.abstractmethod
    async def _answer(self, outcome: Outcome, send: Send) -> Response | None:
        """None if it has sent a stream."""


class Computation(_WhileConnected):
    """An answer that needs a thread, but not the engine."""

    def __init__(self, compute: Callable[[], Json]) -> None:
        super().__init__()
        self._compute = compute

    async def _answer(self, outcome: Outcome, send: Send) -> Response:
        return await asyncio.to_thread(lambda: json_response(self._compute()))


class Exchange(_WhileConnected):
    """An answer that the engine generates."""

    def __init__(self, office: TicketOffice, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        self._office, self._prepare = office, prepare

    async def _answer(self, outcome: Outcome, send: Send) -> Response | None:
        with self._office.ticket() as ticket:
            reply = await asyncio.to_thread(self._prepare)
            outcome.meter = ticket.meter = reply.meter
            ticket.hold(reply.places)
            await ticket.submit(reply.first_work)
            if reply.stream:
                await _EventStream(reply, send).run(ticket, outcome)
                return None
            async for _ in reply.events(ticket):
                pass
        return await asyncio.to_thread(lambda: json_response(reply.whole()))


class _EventStream:
    def __init__(self, reply: Reply, send: Send) -> None:
        self._reply, self._send = reply, send
        self._writing = asyncio.Lock()  # keeps the events in the order in which they were numbered
        self._last_write = time.monotonic()

    async def run(self, ticket: Ticket, outcome: Outcome) -> None:
        reply, outcome.status = self._reply, CLIENT_LEFT
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if reply.reports_progress:
            ticket.on_progress = self._write_progress
        heartbeat = asyncio.create_task(self._beat())
        try:
            async for event in reply.events(ticket):
                await self._write_event({"timings": reply.meter.timings()} | event if reply.times_tokens else event)
            outcome.status = 200
        except _Stalled:
            raise
        except Exception as error:
            outcome.error = ApiError.of(error)
            outcome.status = outcome.error.status
            await self._write_event(reply.error_event(outcome.error))
        finally:
            heartbeat.cancel()
            ticket.on_progress = None
        await self._write("" if reply.NAMED_EVENTS else "data: [DONE]\n\n", more=False)

    async def _write(self, text: str, more: bool = True) -> None:
        try:
            async with asyncio.timeout(STALL_SECONDS), self._writing:
                await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            raise _Stalled from None
        self._last_write = time.monotonic()

    async def _write_event(self, event: Json) -> None:
        name = f"event: {event['type']}\n" if self._reply.NAMED_EVENTS else ""
        await self._write(f"{name}data: {_dumps(event)}\n\n")

    async def _write_progress(self) -> None:
        await self._write_event(self._reply.idle_event() | {"prompt_progress": self._reply.meter.prompt_progress()})

    async def _beat(self) -> None:
        """With events, as clients' idle timers do not count comments."""
        with contextlib.suppress(_Stalled):  # the next event finds that too
            while True:
                last_write = self._last_write
                await asyncio.sleep(last_write + _HEARTBEAT_SECONDS - time.monotonic())
                if self._writing.locked():
                    await asyncio.sleep(_HEARTBEAT_SECONDS)
                elif self._last_write == last_write:
                    await self._write_event(self._reply.idle_event())
