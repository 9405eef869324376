"""Where each slot lies in the pool.

The pool is one array of rows, and an expert takes as many whole rows as it needs. Each size of expert has slots of its
own. The slots that prompts borrow come last, in a second array, so that it can be freed.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp


class SizeClass(NamedTuple):
    """Slots of one size, numbered in the order of these counts."""

    words: int  # in a slot
    fixed: int  # for experts that have no copy in host RAM, and so never leave
    kept: int
    lent: int  # whose memory a prompt borrows

    @property
    def slots(self) -> int:
        return self.fixed + self.kept + self.lent


class Slots(NamedTuple):
    """A size class in its place."""

    size: SizeClass
    first: int  # slot
    rows: int  # of the pool, for one slot
    first_row: int
    first_lent_row: int

    @property
    def fixed(self) -> slice:
        return slice(self.first, self.first + self.size.fixed)

    @property
    def kept(self) -> slice:
        return slice(self.fixed.stop, self.fixed.stop + self.size.kept)

    @property
    def lent(self) -> slice:
        return slice(self.kept.stop, self.kept.stop + self.size.lent)

    def row_of(self, slot: Any) -> Any:
        """The slot's first row; -1 for slot -1."""
        if_kept = self.first_row + (slot - self.first) * self.rows
        if_lent = self.first_lent_row + (slot - self.lent.start) * self.rows
        return jnp.where(slot < 0, -1, jnp.where(slot < self.lent.start, if_kept, if_lent))


@dataclass(frozen=True)
class PoolLayout:
    sizes: tuple[SizeClass, ...]  # the smallest first

    @property
    def slots(self) -> int:
        return sum(size.slots for size in self.sizes)

    @property
    def row_words(self) -> int:
        return math.gcd(*(size.words for size in self.sizes))

    @property
    def kept_rows(self) -> int:
        return sum((size.fixed + size.kept) * size.words for size in self.sizes) // self.row_words

    @property
    def lent_rows(self) -> int:
        return sum(size.lent * size.words for size in self.sizes) // self.row_words

    @property
    def nbytes(self) -> int:
        return 4 * self.row_words * (self.kept_rows + self.lent_rows)

    @property
    def lent_bytes(self) -> int:
        return 4 * self.row_words * self.lent_rows

    @property
    def classes(self) -> list[Slots]:
        placed, first, row, lent_row = [], 0, 0, self.kept_rows
        for size in self.sizes:
            rows = size.words // self.row_words
            placed.append(Slots(size, first, rows, row, lent_row))
            first += size.slots
            row += (size.fixed + size.kept) * rows
            lent_row += size.lent * rows
        return placed

    def slots_for(self, words: int) -> Slots:
        """The smallest that hold an expert of so many words."""
        return next(each for each in self.classes if each.size.words >= words)
