"""The host's part in the RAM level: it reads from disk the experts that a program asks for, into the rows it names."""

import itertools
import math
import threading
import time
from collections.abc import Sequence
from concurrent import futures

import numpy as np

from pallas_kernels.expert_cache.desk import Desk, Read
from pallas_kernels.expert_cache.layout import ROW_BYTES
from strata_jax.errors import StrataError
from strata_jax.placement.prepared_experts import PARTS, PreparedLayer

STALL_SECONDS = 30  # in which no read has ended
_READS_AT_ONCE = 8
_BUSY_POLL_SECONDS, _IDLE_POLL_SECONDS = 2e-5, 5e-3
_BUSY_FOR_SECONDS = 2  # after a request


def _shares_of_a_record(reads: int) -> list[range]:
    """A step usually waits for one expert or two, and then several threads read each."""
    size = max(1, math.ceil(PARTS * reads / _READS_AT_ONCE))
    return [range(first, min(PARTS, first + size)) for first in range(0, PARTS, size)]


class ExpertReader:
    """After a failure it reads no more, as a read that stalled could still land in a row with another expert."""

    def __init__(self, arena: np.ndarray, desk: Desk) -> None:
        self._bytes, self._desk = arena.reshape(-1).view(np.uint8), desk
        self.layers: dict[int, PreparedLayer] = {}
        self.failure: StrataError | None = None
        self._readers = futures.ThreadPoolExecutor(_READS_AT_ONCE, thread_name_prefix="strata-jax disk")
        self._thread = threading.Thread(target=self._serve, name="strata-jax experts", daemon=True)
        self._thread.start()

    def read(self, reads: Sequence[Read]) -> None:
        """No program may be using those rows."""
        pending: dict[futures.Future[None], Read] = {}
        for read, parts in itertools.product(reads, _shares_of_a_record(len(reads))):
            memory = self._bytes[read.row * ROW_BYTES :]
            pending[self._readers.submit(self.layers[read.layer].read, read.expert, memory, parts)] = read
        try:
            for future, read in pending.items():
                if not futures.wait([future], STALL_SECONDS).done:
                    path = self.layers[read.layer].path
                    raise StrataError(f"a read of {path} has not ended after {STALL_SECONDS} s; load the model again")
                future.result()
        finally:
            for future in pending:
                future.cancel()

    def _serve(self) -> None:
        busy_until = 0.0
        try:
            while not self._desk.is_closed:
                if reads := self._desk.request():
                    self.read(reads)
                    self._desk.answer(len(reads))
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
        self._readers.shutdown(wait=False, cancel_futures=True)
