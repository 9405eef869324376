"""The host's part in the RAM level: it reads from disk the experts that a program asks for, into the rows it names.

A step makes dozens of requests and waits for each, so what counts is how few threads must wake, one after another,
before the answer. A thread pool with futures would take longer than the reads.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from pallas_kernels.expert_cache.desk import Desk, Read
from pallas_kernels.expert_cache.layout import ROW_BYTES
from strata_jax.errors import StrataError
from strata_jax.placement.prepared_experts import PARTS, PreparedLayer

STALL_SECONDS = 30  # in which no read has ended
_READERS = 8
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 1e-5, 5e-3
_BUSY_FOR_SECONDS = 2  # after a request
_PR_SET_TIMERSLACK = 29


@functools.cache
def _shares_of_a_record(reads: int) -> list[range]:
    """A step usually waits for one expert or two, and then several threads read each."""
    size = max(1, math.ceil(PARTS * reads / _READERS))
    return [range(first, min(PARTS, first + size)) for first in range(0, PARTS, size)]


def _sleep_precisely() -> None:
    """By default Linux may wake this thread 50 µs late."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))


class _Request:
    """Reads of one layer. Any thread may take the next share, and the one that ends the last calls `on_success`."""

    def __init__(
        self, layer: PreparedLayer, reads: Sequence[Read], arena: memoryview, on_success: Callable[[], None]
    ) -> None:
        self._layer, self._arena, self._on_success = layer, arena, on_success
        self.shares = list(itertools.product(reads, _shares_of_a_record(len(reads))))
        self._untaken, self._ended = iter(self.shares), itertools.count(1)  # `next` is atomic for both
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._last_progress, self._is_given_up = time.monotonic(), False

    def work(self) -> None:
        try:
            for read, parts in self._untaken:
                if self._is_given_up:
                    return
                self._layer.read(read.expert, self._arena[read.row * ROW_BYTES :], parts)
                self._last_progress = time.monotonic()
                if next(self._ended) == len(self.shares):
                    self._on_success()
                    self._outcomes.put(None)
        except Exception as error:
            self._outcomes.put(error)

    def wait(self) -> None:
        try:
            while (patience := self._last_progress + STALL_SECONDS - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    if error := self._outcomes.get(timeout=patience):
                        raise error
                    return
            path = self._layer.path
            raise StrataError(f"a read of {path} has not ended after {STALL_SECONDS} s; load the model again")
        finally:
            self._is_given_up = True


def _work(inbox: queue.SimpleQueue[_Request | None]) -> None:
    while request := inbox.get():
        request.work()


class ExpertReader:
    """After a failure it reads no more, as a read that stalled could still land in a row with another expert."""

    def __init__(self, arena: np.ndarray, desk: Desk) -> None:
        self._bytes, self._desk = arena.reshape(-1).view(np.uint8).data, desk
        self.layers: dict[int, PreparedLayer] = {}
        self.failure: StrataError | None = None
        # One for each thread. Those at a common queue would each wake the next.
        self._inboxes = [queue.SimpleQueue[_Request | None]() for _ in range(_READERS)]
        for inbox in self._inboxes:
            threading.Thread(target=_work, args=(inbox,), name="strata-jax disk", daemon=True).start()
        threading.Thread(target=self._serve, name="strata-jax experts", daemon=True).start()

    def read(self, reads: Sequence[Read], on_success: Callable[[], None] = lambda: None) -> None:
        """All are of one layer. No program may be using those rows."""
        if reads:
            request = _Request(self.layers[reads[0].layer], reads, self._bytes, on_success)
            for inbox in self._inboxes[: len(request.shares)]:
                inbox.put(request)
            request.wait()

    def _serve(self) -> None:
        busy_until = 0.0
        try:
            _sleep_precisely()
            while not self._desk.is_closed:
                if reads := self._desk.request():
                    self.read(reads, functools.partial(self._desk.answer, len(reads)))
                    busy_until = time.monotonic() + _BUSY_FOR_SECONDS
                else:
                    time.sleep(_BUSY_POLL_SECONDS if time.monotonic() < busy_until else _IDLE_POLL_SECONDS)
        except Exception as error:
            self.failure = StrataError(str(error) if isinstance(error, StrataError) else f"reading experts: {error!r}")
        finally:
            self._desk.close()

    def close(self) -> None:
        """Programs that are still running go on without their experts."""
        self._desk.close()
        for inbox in self._inboxes:
            inbox.put(None)
