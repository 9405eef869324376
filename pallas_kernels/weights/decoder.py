"""Turns a tile into float16 inside a kernel. One decoder serves every type, driven by its `Format`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import simt
from pallas_kernels.weights.formats import codebook
from pallas_kernels.weights.tiles import Layout, Plane

_BOTH = 0x00010001
_MANTISSA_BITS = 10


def both_halves(value: float) -> np.uint32:
    return np.uint32(int(np.float16(value).view(np.uint16)) * _BOTH)


def codebook_words(layout: Layout) -> Array | None:
    """The look-up table that `Tile` needs for this layout, if any, as uint8[codes, 4 or 8] of value + 128."""
    name = layout.format.codebook
    return jnp.asarray(codebook(name).view(np.uint8) ^ 128) if name else None


def _moved(word: Array, distance: int) -> Array:
    return word << distance if distance > 0 else word >> -distance if distance else word


def bytes_to_halves(word: Array, first: int, second: int) -> Array:
    """Two bytes of a word, each stored as value + 128, as float16: under the exponent of 1024 a byte is an integer."""
    return simt.half_sub(simt.permute_bytes(word, 0x64646464, 0x4040 | first | second << 8), both_halves(1024 + 128))


class Tile:
    """One lane's share of one tile. Creating it issues the loads; `weights` decodes 32 columns at a time."""

    def __init__(
        self, layout: Layout, data: simt.Buffer, row: Any, start: Any, lane: Array, table: simt.Buffer | None, mask: Any
    ) -> None:
        """The tile begins at word `start` of `data[row]`. Where `mask` is false it reads as zeros."""
        self._kind, self._table = layout.format, table
        self._planes: dict[str, list[tuple[Plane, list[Array]]]] = {}
        for plane in layout.planes:
            first = start + _moved(lane, plane.owners.bit_length() - 6) * plane.vector
            words = []
            for vector in range(plane.words // plane.vector):
                offset = plane.start + vector * plane.owners * plane.vector
                words += simt.load(data, row, first, words=plane.vector, offset=offset, mask=mask, once=True)
            self._planes.setdefault(plane.field, []).append((plane, words))

    def _bits(self, name: str, pair: int, position: int, fill: int = 0) -> Array:
        """A pair of a field's items at bit `position` of each half, among the bits of `fill`."""
        total: Any = np.uint32(fill * _BOTH) if fill else None
        for plane, words in self._planes[name]:
            word, place = divmod(pair, plane.pairs_per_word)
            part = _moved(words[word], position + plane.shift - place * plane.bits)
            if plane.bits < 16:
                part &= np.uint32(((1 << plane.bits) - 1 << position + plane.shift) * _BOTH)
            total = part if total is None else part | total
        return total

    def _number(self, name: str, pair: int, zero: float) -> Array:
        """A pair of integer items less `zero`, as float16.

        Under the exponent of 2^(10 - p), bit p of the mantissa counts 1, so most items need no shift of their own.
        """
        planes = [plane for plane, _ in self._planes[name]]
        position = pair % planes[0].pairs_per_word * planes[0].bits % 8
        if position + sum(plane.bits for plane in planes) > _MANTISSA_BITS:
            position = 0
        base = 1 << _MANTISSA_BITS - position
        fill = int(np.float16(base).view(np.uint16))
        return simt.half_sub(self._bits(name, pair, position, fill), both_halves(base + zero))

    def _item(self, name: str, run: int) -> int:
        return run * 32 // max(32, self._kind.fields[name].every)

    def _factors(self, run: int) -> tuple[Array, Array | None]:
        """What multiplies the values of this run of 32 columns and what is added, each for the lane's two rows."""
        kind = self._kind
        scale = self._bits("scale", self._item("scale", run), 0)
        if "step" in kind.fields:
            step = self._number("step", self._item("step", run), kind.step_zero)
            scale = simt.half_mul(
                scale, simt.half_mul(step, both_halves(kind.step_unit)) if kind.step_unit != 1 else step
            )
        offset = self._bits("offset", self._item("offset", run), 0) if "offset" in kind.fields else None
        if "floor" in kind.fields:
            offset = simt.half_mul(offset, self._number("floor", self._item("floor", run), 0))
        return scale, offset

    def _floats(self, pair: int) -> Array:
        low, *high = (words[pair] for _, words in self._planes["code"])
        if self._kind.float_type == "float16":
            return low
        if high:
            both = [simt.permute_bytes(low, high[0], selector) for selector in (0x5410, 0x7632)]
        else:
            both = [low << 16, low & np.uint32(0xFFFF0000)]
        return simt.pack_halves(*map(simt.as_float, both))

    def _levels(self, levels: Sequence[int], word: Array) -> list[Array]:
        """Look eight nibbles up among 16 bytes held in registers, four at a time."""
        table = [int(each) for each in (np.array(levels) + 128).astype(np.uint8).view(np.uint32)]
        within, upper = word & 0x77777777, word >> 1 & 0x44444444 | 0x32103210
        firsts, seconds = (
            simt.permute_bytes(simt.permute_bytes(*table[:2], index), simt.permute_bytes(*table[2:], index), choice)
            for index, choice in ((within, upper), (within >> 16, upper >> 16))
        )
        mixed = [simt.permute_bytes(firsts, seconds, selector) for selector in (0x5140, 0x7362)]
        return [bytes_to_halves(each, first, first + 1) for each in mixed for first in (0, 2)]

    def _values(self, run: int) -> list[list[Array]]:
        kind = self._kind
        if self._table is not None:
            per_row = 8 // kind.fields["code"].every
            codes = [self._bits("code", run * per_row + i, 0) for i in range(per_row)]
            by_row = [code & 0xFFFF for code in codes], [code >> 16 for code in codes]
            words = [[w for code in row for w in simt.load(self._table, code, words=2 // per_row)] for row in by_row]
            return [[bytes_to_halves(word, first, first + 1) for word in row for first in (0, 2)] for row in words]
        if kind.levels:
            return [self._levels(kind.levels, self._planes["code"][0][1][2 * run + row]) for row in range(2)]
        pairs = [[8 * run + 4 * row + i for i in range(4)] for row in range(2)]
        if kind.float_type:
            return [[self._floats(pair) for pair in row] for row in pairs]
        return [[self._number("code", pair, kind.zero) for pair in row] for row in pairs]

    def weights(self, run: int) -> list[list[Array]]:
        """[row of the lane's two][pair of its eight columns] within columns 32 * run onwards, as halves."""
        values = self._values(run)
        if self._kind.float_type:
            return values
        scales, offsets = self._factors(run)
        for row, selector in enumerate((0x1010, 0x3232)):
            scale = simt.permute_bytes(scales, 0, selector)
            offset = None if offsets is None else simt.permute_bytes(offsets, 0, selector)
            for i, value in enumerate(values[row]):
                if "sign" in self._planes:
                    value ^= self._bits("sign", 8 * run + 4 * row + i, 15)
                values[row][i] = simt.half_mul(value, scale) if offset is None else simt.half_fma(value, scale, offset)
        return values
