"""The thread that steps the engine, and each request's line to it from the event loop."""

import asyncio
import contextlib
import ctypes
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from strata_jax.engine.job import Generation, Job
from strata_jax.engine.results import Result, Token
from strata_jax.engine.scheduler import Scheduler
from strata_jax.server.errors import ApiError

type Event = tuple[int, Token | None]  # a job's number, and its next token or None at its end

IDLE_SECONDS = 1


def _return_free_memory() -> None:
    """glibc keeps what each thread once needed, which for a long prompt is tens of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Ticket:
    """One request's places among the slots and the queue."""

    def __init__(self, worker: "Worker") -> None:
        self.places = 0
        self._worker, self._loop = worker, asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()
        self._jobs: list[Job] = []

    def post(self, event: Event | ApiError) -> None:
        """From any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def hold(self, places: int) -> None:
        worker = self._worker
        if sum(each.places for each in worker.tickets) - self.places + places > worker.capacity:
            message = f"the slots and the queue are full, with {worker.capacity} places; try again later"
            raise ApiError(429, message, code="queue_full")
        self.places = places

    def _listener(self, number: int, result: Result | None) -> Callable[[Token | None], None]:
        def listen(token: Token | None) -> None:
            if token is None and result is not None:
                self._worker.on_result(result)
            self.post((number, token))

        return listen

    async def run(self, jobs: Sequence[Job]) -> AsyncIterator[Event]:
        """Start the jobs, and yield their events until all have ended."""
        self._jobs += jobs
        for number, job in enumerate(jobs):
            job.listener = self._listener(number, job.result if isinstance(job, Generation) else None)
            self._worker.submit(job)
        running = len(jobs)
        while running:
            event = await self._events.get()
            if isinstance(event, ApiError):
                raise event
            if event[1] is None:
                running -= 1
                if error := jobs[event[0]].error:
                    raise ApiError.of(error, mistake=503)
            yield event

    def cancel(self) -> None:
        while self._jobs:  # dropped too, since their listeners refer back to this ticket
            self._jobs.pop().cancel()


class Worker:
    def __init__(self, scheduler: Scheduler, capacity: int, on_result: Callable[[Result], None]) -> None:
        self.capacity, self.on_result = capacity, on_result
        self.tickets: set[Ticket] = set()
        self._scheduler = scheduler
        self._wake, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._step_for_ever, name="engine", daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            self._thread.join()

    def _step_for_ever(self) -> None:
        while not self._stopping:
            if not self._wake.wait(IDLE_SECONDS):
                _return_free_memory()
                self._wake.wait()
            self._wake.clear()
            try:
                self._scheduler.run_until(lambda: self._stopping or not self._scheduler.busy)
            except Exception as error:  # the scheduler blames a job where it can, so this belongs to none
                self.end_all(ApiError.of(error, mistake=503))

    def submit(self, job: Job) -> None:
        self._scheduler.submit(job)
        self._wake.set()

    def end_all(self, error: ApiError) -> None:
        """Each request answers with this error, and so cancels its jobs."""
        for ticket in self.tickets.copy():
            ticket.post(error)

    @contextlib.contextmanager
    def ticket(self) -> Iterator[Ticket]:
        """However the block ends, the request's jobs stop by the next round or chunk."""
        ticket = Ticket(self)
        ticket.hold(1)
        self.tickets.add(ticket)
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            ticket.cancel()
            self._wake.set()
