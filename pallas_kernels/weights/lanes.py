"""Weights in a CPU's memory: a lossless rearrangement of GGUF blocks in which each lane of a vector owns one row.

A strip is 16 rows. It holds each bit plane of each field in turn, as [words of a row, 16 rows]. A word has consecutive
items of its row, the first in its lowest bits. So the same mask yields one column of all 16 rows. The high bits of a
code are as far apart as its low bits, so that a few operations join those of many columns.

Where a run of 32 columns takes several words, all runs' first words come first, and so on. A product then reads several
streams at once, which the processor prefetches better: up to 2.5 times as fast from RAM as one stream.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.weights.blocks import Fields
from pallas_kernels.weights.formats import Format

LANES = 16
WORD_BITS = 32
RUN = 32  # columns that a product decodes in one pass of its loop


class Plane(NamedTuple):
    """Where some bits of one field lie in a strip."""

    field: str
    every: int  # weights that share one item
    bits: int
    shift: int  # of these bits within an item
    start: int  # in words of a row
    items: int  # of a row
    stride: int  # bits from one item to the next

    @property
    def items_per_word(self) -> int:
        return WORD_BITS // self.bits

    def place(self, item: int) -> int:
        """An item's lowest bit in its word. Items that would pass the word's end fill the gaps between earlier ones."""
        lap, within = divmod(item % self.items_per_word, WORD_BITS // self.stride)
        return within * self.stride + lap * self.bits

    @property
    def words_per_run(self) -> int:
        """1 also if several runs share a word."""
        return math.ceil(RUN / self.every / self.items_per_word)

    @property
    def end(self) -> int:
        return self.start + math.ceil(self.items / self.items_per_word)

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1


def planes(kind: Format, columns: int) -> list[Plane]:
    listed: list[Plane] = []
    for name, field in kind.fields.items():
        for i, bits in enumerate(field.planes):
            start = listed[-1].end if listed else 0
            shift, stride = sum(field.planes[:i]), field.planes[0] if field.every == 1 else bits
            listed.append(Plane(name, field.every, bits, shift, start, columns // field.every, stride))
    return listed


def strip_words(kind: Format, columns: int) -> int:
    return planes(kind, columns)[-1].end * LANES


def _places(plane: Plane) -> np.ndarray:
    return np.array([plane.place(item) for item in range(plane.items_per_word)], np.uint32)


def pack_fields(fields: Fields, kind: Format, columns: int) -> Array:
    """Fields [rows, items] to uint32[rows / 16, words of a strip]."""
    parts = []
    for plane in planes(kind, columns):
        items = fields[plane.field] >> plane.shift & plane.mask
        items = jnp.pad(items, ((0, 0), (0, -plane.items % plane.items_per_word)))
        by_run = items.reshape(len(items), -1, plane.words_per_run, plane.items_per_word)
        words = (by_run << _places(plane)).sum(-1, dtype=jnp.uint32)
        parts.append(words.swapaxes(1, 2).reshape(len(items), -1))
    by_row = jnp.concatenate(parts, 1)
    strips = len(by_row) // LANES
    return by_row.reshape(strips, LANES, -1).swapaxes(1, 2).reshape(strips, -1)


def unpack_fields(data: Array, kind: Format, columns: int) -> Fields:
    rows = len(data) * LANES
    by_row = data.reshape(len(data), -1, LANES).swapaxes(1, 2).reshape(rows, -1)
    fields: Fields = {}
    for plane in planes(kind, columns):
        words = by_row[:, plane.start : plane.end].reshape(rows, plane.words_per_run, -1).swapaxes(1, 2)
        items = (words[..., None] >> _places(plane) & plane.mask).reshape(rows, -1)[:, : plane.items]
        fields[plane.field] = fields[plane.field] | items << plane.shift if plane.shift else items
    return fields
