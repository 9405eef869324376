"""What a caller holds while its request runs."""

import collections
from collections.abc import Callable, Iterator
from typing import NoReturn

from strata_jax.engine.loop import EngineLoop
from strata_jax.engine.request import Request
from strata_jax.engine.results import Event, Finished, Result, Token
from strata_jax.errors import StrataError


def _raise(error: BaseException) -> NoReturn:
    if isinstance(error, StopIteration | StopAsyncIteration):  # a loop would take it for its own end
        raise RuntimeError(f"a drafter or a listener raised {type(error).__name__}") from error
    raise error


class Handle[R](Iterator[Event]):
    """A request that runs in the background. Iterating gives a `Token` for each token, and then `Finished`.

    If the request fails, iterating raises its error in place of that last event, and so does `result`.
    """

    def __init__(self, loop: EngineLoop, request: Request, on_event: Callable[[Event], None] | None = None) -> None:
        self._loop, self._request = loop, request
        self._exhausted = False
        self._events: collections.deque[Event] = collections.deque()
        events = self._events  # the request must not refer to its handle, or a dropped stream would live on

        def receive(event: Event) -> None:
            events.append(event)
            if on_event:
                on_event(event)

        request.on_event = receive

    def cancel(self) -> None:
        """From any thread. The slot is free by the next step or chunk."""
        self._request.cancelled = True

    def _wait(self, satisfied: Callable[[], object]) -> None:
        try:
            self._loop.wait(satisfied)
        except KeyboardInterrupt:
            self.cancel()
            raise

    @property
    def result(self) -> R:
        """Waits for the end."""
        self._wait(lambda: self._request.done)
        assert self._request.finished is not None
        if self._request.finished.error:
            _raise(self._request.finished.error)
        if self._request.result is None:
            raise StrataError("the request was cancelled, or the engine closed, before it had a result")
        return self._request.result

    def __next__(self) -> Event:
        if self._exhausted:
            raise StopIteration
        self._wait(lambda: self._events)
        event = self._events.popleft()
        if isinstance(event, Finished):
            self._exhausted = True
            if event.error:
                _raise(event.error)
        return event


class Stream(Iterator[str]):
    """A reply's text, piece by piece. `result` is complete once it ends. Closing or dropping it cancels the request."""

    def __init__(self, handle: Handle[Result], result: Result) -> None:
        self._handle, self.result = handle, result

    def __next__(self) -> str:
        for event in self._handle:
            if isinstance(event, Token) and event.text:
                return event.text
        raise StopIteration

    def close(self) -> None:
        self._handle.cancel()

    __del__ = close
