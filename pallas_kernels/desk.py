"""Where a running program asks the host to read experts from disk. `expert_cache/asking.py` is the program's side.

The memory is int32[rows, 4], and starts as zeros. Row 0 has the counters. Each row after it is a `Read`, up to one
whose expert is -1. The last row is the host's own.

Small processes import this, so it needs neither JAX nor NumPy.
"""

import itertools
from collections.abc import Buffer, Iterable
from typing import Any, NamedTuple

MOST_READS = 1024  # in one request
SHARES = 4  # of a step's request, each of which has a reader of its own
_COLUMNS = 4
DESK_SHAPE = (1 + MOST_READS + 1 + 1, _COLUMNS)
ASKED, ANSWERED, CLOSED, READS = range(_COLUMNS)  # of row 0


class Read(NamedTuple):
    layer: int
    expert: int
    row: int  # of the arena, at which its slot begins


def next_request(number: Any, *, of_step: bool) -> Any:
    """A step's requests have the odd numbers. So one load tells a reader both that there is one, and whose it is."""
    return (number | 1) + 1 + of_step


def is_of_step(number: int) -> bool:
    return number % 2 == 1


class Desk:
    def __init__(self, memory: Buffer) -> None:
        self._cells = memoryview(memory).cast("B").cast("i")
        self._counters = memoryview(memory).cast("B").cast("I")  # they wrap at 2^32
        self._finished = self._counters[-SHARES:]  # the last request of which each share has been read

    @property
    def reads(self) -> int:
        """That have been answered."""
        return self._counters[READS]

    @property
    def is_closed(self) -> bool:
        """If so, programs go on without their experts, and nothing that they make may be used."""
        return bool(self._counters[CLOSED])

    def close(self) -> None:
        self._counters[CLOSED] = 1

    @property
    def waiting(self) -> int | None:
        """The number of the request that has no answer yet, if there is one."""
        asked = self._counters[ASKED]
        return None if asked == self._counters[ANSWERED] else asked

    def listed(self) -> list[Read]:
        """That request's. They are all of one layer."""
        starts = range(_COLUMNS, _COLUMNS * (1 + MOST_READS), _COLUMNS)
        rows = (Read(*self._cells[start : start + len(Read._fields)]) for start in starts)
        return list(itertools.takewhile(lambda read: read.expert >= 0, rows))

    def finish(self, number: int, share: int) -> None:
        self._finished[share] = number

    def has_finished(self, number: int, shares: Iterable[int] = range(SHARES)) -> bool:
        return all(self._finished[share] == number for share in shares)

    def answer(self, number: int, reads: int) -> None:
        self._counters[READS] = (self.reads + reads) % 2**32
        self._counters[ANSWERED] = number
