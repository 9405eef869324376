"""The host's part in the RAM level: it reads from disk the experts that programs ask for.

A prompt wants many at once, which threads read straight into the arena. A step's are left to `step_readers.py`.
"""

import os
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.desk import Desk, Read, is_of_step
from pallas_kernels.expert_cache.layout import ROW_BYTES
from strata_jax.errors import StrataError
from strata_jax.placement.prepared_layer import PreparedLayer
from strata_jax.placement.shared_array import SharedArray
from strata_jax.placement.step_readers import Job, StepReaders

STALL_SECONDS = 30  # in which no read has ended
_THREADS = 8
_LEAST_POLL_SECONDS, _IDLE_POLL_SECONDS = 1e-4, 5e-3
_BUSY_FOR_SECONDS = 0.5  # after a prompt's request


class _Task(NamedTuple):
    layer: PreparedLayer
    expert: int
    memory: memoryview
    report: Callable[[Exception | None], None]


def _work(tasks: queue.SimpleQueue[_Task | None]) -> None:
    while task := tasks.get():
        try:
            task.layer.read(task.expert, task.memory)
        except Exception as error:
            task.report(error)
        else:
            task.report(None)


def _stalled(layer: PreparedLayer) -> StrataError:
    return StrataError(f"a read of {layer.path} has not ended after {STALL_SECONDS} s; load the model again")


class ExpertReader:
    """After a failure it reads no more, as a read that stalled could still land in a row with another expert."""

    def __init__(self, arena: np.ndarray, desk: SharedArray, landing: SharedArray, *, busy_poll_seconds: float) -> None:
        """`busy_poll_seconds` is as in `Job`, but only the step readers spin."""
        self._bytes, self._desk = arena.reshape(-1).view(np.uint8).data, Desk(desk.memory.data)
        self._shared = desk, landing  # which keeps their descriptors open
        slot_bytes = landing.memory[0].nbytes
        self._job = Job(desk.descriptor, landing.descriptor, slot_bytes, {}, busy_poll_seconds, os.getpid())
        self._step_readers: StepReaders | None = None
        self.failure: StrataError | None = None
        self._tasks = queue.SimpleQueue[_Task | None]()
        for _ in range(_THREADS):  # not an executor's, for which Python would wait at its exit
            threading.Thread(target=_work, args=(self._tasks,), name="strata-jax disk", daemon=True).start()
        threading.Thread(target=self._serve, name="strata-jax experts", daemon=True).start()

    def add_layers(self, layers: Mapping[int, PreparedLayer]) -> None:
        """Before any program runs."""
        if self._step_readers:
            self._step_readers.close()
        self._job = self._job._replace(layers={**self._job.layers, **layers})
        self._step_readers = StepReaders(self._job)

    def read(self, reads: Sequence[Read]) -> None:
        """Into the arena. No program may be using those rows."""
        outcomes = queue.SimpleQueue[Exception | None]()
        for layer, expert, row in reads:
            self._tasks.put(_Task(self._job.layers[layer], expert, self._bytes[row * ROW_BYTES :], outcomes.put))
        for read in reads:
            try:
                if error := outcomes.get(timeout=STALL_SECONDS):
                    raise error
            except queue.Empty:
                raise _stalled(self._job.layers[read.layer]) from None

    def _watch_step(self, number: int) -> None:
        """Until that request has its answer."""
        assert self._step_readers is not None
        deadline = time.monotonic() + STALL_SECONDS
        time.sleep(_IDLE_POLL_SECONDS)
        while self._desk.waiting == number and not self._desk.is_closed:
            self._step_readers.check()
            if time.monotonic() > deadline:
                raise _stalled(self._job.layers[self._desk.listed()[0].layer])
            time.sleep(_IDLE_POLL_SECONDS)

    def _serve(self) -> None:
        busy_until, busy_poll_seconds = 0.0, max(self._job.busy_poll_seconds, _LEAST_POLL_SECONDS)
        try:
            while not self._desk.is_closed:
                number = self._desk.waiting
                if number is None:
                    time.sleep(busy_poll_seconds if time.monotonic() < busy_until else _IDLE_POLL_SECONDS)
                elif is_of_step(number):
                    self._watch_step(number)
                    busy_until = 0.0
                else:
                    self.read(reads := self._desk.listed())
                    self._desk.answer(number, len(reads))
                    busy_until = time.monotonic() + _BUSY_FOR_SECONDS
        except Exception as error:
            self.failure = StrataError(str(error) if isinstance(error, StrataError) else f"reading experts: {error!r}")
        finally:
            self._desk.close()

    def close(self) -> None:
        """Programs that are still running go on without their experts."""
        self._desk.close()
        for _ in range(_THREADS):
            self._tasks.put(None)
        if self._step_readers:
            self._step_readers.close()
