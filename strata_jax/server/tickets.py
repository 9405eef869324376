"""Each request's places among the slots and the queue, and its line from the engine's thread to the event loop."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from strata_jax import Engine, Finished, Handle, Result, Token
from strata_jax.engine.results import Progress
from strata_jax.errors import StrataError
from strata_jax.placement.ram import return_free_memory
from strata_jax.server.errors import ApiError
from strata_jax.server.meter import Meter

type Submit = Callable[..., Handle[Any]]  # as `Engine.submit`, with all but `on_event` and `on_progress` given

IDLE_SECONDS = 1


class Numbered(NamedTuple):
    number: int  # among the requests that were submitted together
    event: Token | Finished


class _Posted(NamedTuple):
    number: int
    event: Progress | Token | Finished
    at: float


class Ticket:
    def __init__(self, office: "TicketOffice") -> None:
        self.places = 0
        self.meter = Meter()
        self.on_progress: Callable[[], Awaitable[None]] | None = None  # awaited by `events`, after the meter has it
        self._office, self._loop = office, asyncio.get_running_loop()
        self._events: asyncio.Queue[_Posted | ApiError] = asyncio.Queue()
        self._handles: dict[int, Handle[Any]] = {}  # of the last `submit`
        self._running = 0  # of those, the ones whose end `events` has not given
        self._cancelled = False

    def post(self, event: _Posted | ApiError) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._receive, event)

    def _receive(self, item: _Posted | ApiError) -> None:
        if isinstance(item, _Posted) and isinstance(item.event, Finished) and isinstance(item.event.result, Result):
            self.places -= 1  # now, as the client may be slow to read the reply
        self._events.put_nowait(item)

    def hold(self, places: int) -> None:
        office = self._office
        if sum(each.places for each in office.tickets) - self.places + places > office.capacity:
            message = f"the slots and the queue are full, with {office.capacity} places; try again later"
            raise ApiError(429, message, code="queue_full")
        self.places = places

    def _on_event(self, number: int, event: Progress | Token | Finished) -> None:
        if isinstance(event, Finished) and isinstance(event.result, Result):
            self._office.on_result(event.result)
        self.post(_Posted(number, event, time.perf_counter()))

    async def submit(self, requests: Sequence[Submit]) -> None:
        self._handles = {}
        await self._submit(dict(enumerate(requests)))

    async def submit_again(self, number: int, request: Submit) -> None:
        """The sequel of a request that has ended. It is not turned away, even if the queue has filled meanwhile."""
        self.places += 1
        self.meter.begin(number, time.perf_counter())
        await self._submit({number: request})

    async def _submit(self, requests: dict[int, Submit]) -> None:
        """Checking a prompt or compiling a schema takes a while, so it is done on another thread."""

        def submit_all() -> None:
            for number, submit in requests.items():
                listener = functools.partial(self._on_event, number)
                handle = submit(on_event=listener, on_progress=listener)
                self._handles[number] = handle
                if self._cancelled:  # the client has left meanwhile
                    handle.cancel()
                    return self.cancel()

        self._running += len(requests)
        try:
            await asyncio.to_thread(submit_all)
        except StrataError:
            self._office.check_engine()  # then it was no mistake of the client's
            raise

    async def events(self) -> AsyncIterator[Numbered]:
        """Of what was last submitted, until all of it has ended."""
        while self._running:
            item = await self._events.get()
            if isinstance(item, ApiError):
                raise item
            self.meter.note(item.number, item.event, item.at)
            if isinstance(item.event, Progress):
                if self.on_progress:
                    await self.on_progress()
                continue
            if isinstance(item.event, Finished):
                self._running -= 1
                if item.event.error:
                    self._office.check_engine()
                    raise ApiError.of(item.event.error, mistake=503)
            yield Numbered(item.number, item.event)

    def cancel_one(self, number: int) -> None:
        self._handles[number].cancel()

    def cancel(self) -> None:
        self._cancelled = True
        handles, self._handles = self._handles, {}  # dropped too, since their listeners refer back to this ticket
        for handle in list(handles.values()):
            handle.cancel()


class TicketOffice:
    def __init__(self, engine: Engine, capacity: int, on_result: Callable[[Result], None]) -> None:
        self._engine, self.capacity, self.on_result = engine, capacity, on_result
        self.tickets: set[Ticket] = set()
        self._idle_timer: asyncio.TimerHandle | None = None

    def check_engine(self) -> None:
        if failure := self._engine.stats().failure:
            raise ApiError(503, f"the engine has stopped: {failure}")

    def end_all(self, error: ApiError) -> None:
        """Each request answers with this error, and so cancels its work."""
        for ticket in self.tickets:
            ticket.post(error)

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """However the block ends, the request's work stops by the next step or chunk."""
        self.check_engine()
        ticket = Ticket(self)
        ticket.hold(1)
        self.tickets.add(ticket)
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            ticket.cancel()
            if not self.tickets:
                self._idle_timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, return_free_memory)
