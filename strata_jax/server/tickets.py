"""Each request's places among the slots and the queue, and its line from the engine's thread to the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from strata_jax import Finished, Handle, Result, Token
from strata_jax.server.errors import ApiError
from strata_jax.server.memory import return_free_memory

type Submit = Callable[..., Handle[Any]]  # `Engine.submit` or `submit_score`, with all but `on_event` given

IDLE_SECONDS = 1


class Numbered(NamedTuple):
    number: int  # among the requests that were submitted together
    event: Token | Finished


class Ticket:
    def __init__(self, office: "TicketOffice") -> None:
        self.places = 0
        self._office, self._loop = office, asyncio.get_running_loop()
        self._events: asyncio.Queue[Numbered | ApiError] = asyncio.Queue()
        self._handles: dict[int, Handle[Any]] = {}  # of the last `submit`
        self._running = 0  # of those, the ones whose end `events` has not given
        self._cancelled = False

    def post(self, event: Numbered | ApiError) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._receive, event)

    def _receive(self, item: Numbered | ApiError) -> None:
        if isinstance(item, Numbered) and isinstance(item.event, Finished) and isinstance(item.event.result, Result):
            self.places -= 1  # now, as the client may be slow to read the reply
        self._events.put_nowait(item)

    def hold(self, places: int) -> None:
        office = self._office
        if sum(each.places for each in office.tickets) - self.places + places > office.capacity:
            message = f"the slots and the queue are full, with {office.capacity} places; try again later"
            raise ApiError(429, message, code="queue_full")
        self.places = places

    def _on_event(self, number: int, event: Token | Finished) -> None:
        if isinstance(event, Finished) and isinstance(event.result, Result):
            self._office.on_result(event.result)
        self.post(Numbered(number, event))

    async def submit(self, requests: Sequence[Submit]) -> None:
        self._handles = {}
        await self._submit(dict(enumerate(requests)))

    async def submit_again(self, number: int, request: Submit) -> None:
        """The sequel of a request that has ended. It is not turned away, even if the queue has filled meanwhile."""
        self.places += 1
        await self._submit({number: request})

    async def _submit(self, requests: dict[int, Submit]) -> None:
        """Checking a prompt or compiling a schema takes a while, so it is done on another thread."""

        def submit_all() -> None:
            for number, submit in requests.items():
                handle = submit(on_event=functools.partial(self._on_event, number))
                self._handles[number] = handle
                if self._cancelled:  # the client has left meanwhile
                    handle.cancel()
                    return self.cancel()

        self._running += len(requests)
        await asyncio.to_thread(submit_all)

    async def events(self) -> AsyncIterator[Numbered]:
        """Of what was last submitted, until all of it has ended."""
        while self._running:
            item = await self._events.get()
            if isinstance(item, ApiError):
                raise item
            if isinstance(item.event, Finished):
                self._running -= 1
                if item.event.error:
                    raise ApiError.of(item.event.error, mistake=503)
            yield item

    def cancel_one(self, number: int) -> None:
        self._handles[number].cancel()

    def cancel(self) -> None:
        self._cancelled = True
        handles, self._handles = self._handles, {}  # dropped too, since their listeners refer back to this ticket
        for handle in list(handles.values()):
            handle.cancel()


class TicketOffice:
    def __init__(self, capacity: int, on_result: Callable[[Result], None]) -> None:
        self.capacity, self.on_result = capacity, on_result
        self.tickets: set[Ticket] = set()
        self._idle_timer: asyncio.TimerHandle | None = None

    def end_all(self, error: ApiError) -> None:
        """Each request answers with this error, and so cancels its work."""
        for ticket in self.tickets:
            ticket.post(error)

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """However the block ends, the request's work stops by the next step or chunk."""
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
