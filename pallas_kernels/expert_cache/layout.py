"""Where each expert slot and each page of K/V lies in a device's pool.

The pool is rows of 128 bytes, in a few arrays. The first holds pages and slots, as two grids over the same rows: a slot
serves while no page that is in use overlaps it. The others hold only slots. A prompt frees them, the last first.

    first array                                         second      third
    | own pages | floor | kept slots, or pages ...... | lent ...  | lent ...  |
                  and the same again for each size of expert

An arena in host RAM is laid out like a pool of one array and no pages.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

ROW_WORDS = 32
ROW_BYTES = 4 * ROW_WORDS


def rows_for(words: int) -> int:
    return math.ceil(words / ROW_WORDS)


class SizeClass(NamedTuple):
    """Slots of one size, numbered in the order of these counts."""

    words: int  # in a slot
    kept: int  # in the first array
    lent: tuple[int, ...] = ()  # in each later array
    floor: int = 0  # of the kept ones, those that no page takes

    @property
    def slots(self) -> int:
        return self.kept + sum(self.lent)


class Slots(NamedTuple):
    """A size class in its place."""

    size: SizeClass
    first: int  # slot
    first_rows: tuple[int, ...]  # of its slots in each array, counted through all arrays

    @property
    def rows(self) -> int:
        return rows_for(self.size.words)

    def within(self, arrays: int) -> slice:
        """Those in the pool's first so many arrays."""
        return slice(self.first, self.first + self.size.kept + sum(self.size.lent[: arrays - 1]))

    def row_of(self, slot: Any) -> Any:
        """The slot's first row; -1 for slot -1."""
        row = self.first_rows[0] + (slot - self.first) * self.rows
        for earlier_arrays, first_row in enumerate(self.first_rows[1:], 1):
            first = self.within(earlier_arrays).stop
            row = jnp.where(slot < first, row, first_row + (slot - first) * self.rows)
        return jnp.where(slot < 0, -1, row)


@dataclass(frozen=True)
class PoolLayout:
    sizes: tuple[SizeClass, ...] = ()  # the smallest first; none without an expert cache
    page_rows: int = 0  # 0 if no layer here attends
    own_pages: int = 0  # that overlap no slot

    @property
    def slots(self) -> int:
        return sum(size.slots for size in self.sizes)

    @property
    def _rows_by_array(self) -> list[list[int]]:
        """For each array, the rows of each size class."""
        by_size = [[rows_for(size.words) * each for each in (size.kept, *size.lent)] for size in self.sizes]
        return [list(each) for each in zip(*by_size, strict=True)] or [[]]

    @property
    def array_rows(self) -> list[int]:
        first, *later = map(sum, self._rows_by_array)
        return [max(1, self.own_pages * self.page_rows + first), *later]

    @property
    def nbytes(self) -> int:
        return ROW_BYTES * sum(self.array_rows)

    def lent_bytes(self, arrays: int = 1) -> int:
        """What is free while only the first so many arrays are there."""
        return ROW_BYTES * sum(self.array_rows[arrays:])

    @functools.cached_property
    def classes(self) -> list[Slots]:
        runs = itertools.chain.from_iterable(self._rows_by_array)
        starts = list(itertools.accumulate(runs, initial=self.own_pages * self.page_rows))[:-1]
        firsts = itertools.accumulate((size.slots for size in self.sizes), initial=0)
        return [
            Slots(size, first, tuple(starts[number :: len(self.sizes)]))
            for number, (size, first) in enumerate(zip(self.sizes, firsts, strict=False))
        ]

    def slots_for(self, words: int) -> Slots:
        """The smallest that hold an expert of so many words."""
        return next(each for each in self.classes if each.size.words >= words)

    @functools.cached_property
    def page_starts(self) -> np.ndarray:
        """The first row of each frame, the room for one page. Low frames take from all sizes of slot alike."""
        shares, rows = [np.full(self.own_pages, -1.0)], [np.arange(self.own_pages) * self.page_rows]
        for slots in self.classes if self.page_rows else ():
            first_row = slots.first_rows[0] + slots.size.floor * slots.rows
            count = (slots.size.kept - slots.size.floor) * slots.rows // self.page_rows
            shares.append((np.arange(count) + 0.5) / count)
            rows.append(first_row + np.arange(count) * self.page_rows)
        return np.concatenate(rows).astype(np.int32)[np.argsort(np.concatenate(shares), kind="stable")]

    def slots_under(self, frames: Iterable[int]) -> np.ndarray:
        """bool[slots]: those that these frames overlap."""
        under = np.zeros(self.slots, bool)
        for start in self.page_starts[list(frames)].tolist() if self.page_rows else ():
            for slots in self.classes:
                offset = start - slots.first_rows[0]
                if 0 <= offset < slots.size.kept * slots.rows:
                    first, end = offset // slots.rows, math.ceil((offset + self.page_rows) / slots.rows)
                    under[slots.first + first : slots.first + end] = True
        return under
