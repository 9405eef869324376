"""The tokens that grammars rule out in a window's rows.

A step needs them only when it samples. So they have a mailbox of their own, and the host makes them while the layers
run. A message is the step's number, a word for each slot that says whether its rows are there, and the rows' bits.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import mailbox
from pallas_kernels.mailbox import Port

_PATIENCE_MS = 100


class Masks(NamedTuple):
    arrived: Array  # bool[slots]
    banned: Array  # uint32[rows, ceil(vocab / 32)], a bit for each token; zeros in a row without a grammar


class SlotMasks(NamedTuple):
    first_row: int
    allowed: np.ndarray  # uint32[some rows, ceil(vocab / 32)]


class MaskFormat(NamedTuple):
    slots: int
    rows: int
    vocab: int

    @property
    def _row_words(self) -> int:
        return math.ceil(self.vocab / 32)

    def _size(self, rows: int) -> int:
        return mailbox.padded_size(1 + self.slots + rows * self._row_words)

    @property
    def size(self) -> int:
        return self._size(self.rows)

    def _banned[T: (Array, np.ndarray)](self, words: T) -> T:
        return words[1 + self.slots :][: self.rows * self._row_words].reshape(self.rows, -1)

    def write(self, number: int, by_slot: Mapping[int, SlotMasks]) -> np.ndarray:
        """On the host. The message ends after the last row that has a mask."""
        words, used_rows = np.zeros(self.size, np.int32), 0
        words[0] = number
        for slot, (first_row, allowed) in by_slot.items():
            words[1 + slot] = 1
            self._banned(words)[first_row : first_row + len(allowed)] = ~allowed.view(np.int32)
            used_rows = max(used_rows, first_row + len(allowed))
        return words[: self._size(used_rows)]

    def receive(self, port: Port, number: Array, wanted: Array) -> Masks:
        """In a program. A message that came too late for an earlier step counts as none."""
        words, _ = mailbox.receive(port, number.reshape(1), wanted, size=self.size, milliseconds=_PATIENCE_MS)
        own = words[0] == number
        banned = lax.bitcast_convert_type(jnp.where(own, self._banned(words), 0), jnp.uint32)
        return Masks(arrived=own & (words[1 : 1 + self.slots] == 1), banned=banned)
