"""Turns a tile into float16 inside a kernel. One decoder serves every type, driven by its `Format`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import simt
from pallas_kernels.weights import trits
from pallas_kernels.weights.formats import Format, codebook
from pallas_kernels.weights.tiles import TILE_ROWS, Layout, Plane

_BOTH = 0x00010001
_MANTISSA_BITS = 10
SUBNORMAL = 2.0**-24  # what the lowest bit of a half counts under an exponent of zero
_BYTE_EXPONENT = 0x64646464  # of 1024, under which a half's low byte is an integer


def both_halves(value: float) -> np.uint32:
    return np.uint32(int(np.float16(value).view(np.uint16)) * _BOTH)


def _byte_zero(kind: Format) -> int:
    """The byte that stands for 0. Where signs are stored apart, a codebook holds plain magnitudes."""
    return 0 if "sign" in kind.fields else 128


def codebook_words(layout: Layout) -> Array | None:
    """The look-up table that `Tile` needs for this layout, if any, as uint8[codes, 4 or 8] of value + `_byte_zero`."""
    name = layout.format.codebook
    return jnp.asarray(codebook(name).view(np.uint8) ^ _byte_zero(layout.format)) if name else None


def _moved(word: Array, distance: int) -> Array:
    return word << distance if distance > 0 else word >> -distance if distance else word


def _exponent(position: int) -> int:
    """Under these exponent bits, in both halves, bit `position` of the mantissa counts 1."""
    return int(both_halves(1 << _MANTISSA_BITS - position))


def _magnitudes(levels: Sequence[int]) -> list[int]:
    return np.abs(levels).astype(np.uint8).view(np.uint32).tolist()


def bit_patterns(layouts: Iterable[Layout]) -> dict[int, Array]:
    """The constants that decoding uses over and over, each in a register. The compiler drops the unused ones."""
    tables = [word for layout in layouts for word in _magnitudes(layout.format.levels or ())]
    return {bits: simt.in_register(bits) for bits in {*map(_exponent, range(8)), _BYTE_EXPONENT, *tables}}


def bytes_to_halves(word: Array, exponent: Any = _BYTE_EXPONENT, zero: int = 128) -> list[Array]:
    """Four bytes, each stored as value + `zero`, as two words of float16."""
    pairs = (simt.permute_bytes(word, exponent, selector) for selector in (0x4140, 0x4342))
    return [simt.half_sub(pair, both_halves(1024 + zero)) for pair in pairs]


class Strip(NamedTuple):
    """A row of tiles, which begins at word `start` of `data[row]`."""

    layout: Layout
    data: simt.Buffer
    row: Any
    start: Any
    table: simt.Buffer | None


type Words = list[list[Array]]  # one lane's share of one tile, for each plane


def load_tile(strip: Strip, first: Any, ahead: int, lane: Array, mask: Any = True) -> Words:
    """Tile `first + ahead` of the strip. Where `mask` is false it reads as zeros."""
    layout, data, row, start, _ = strip
    start += first * layout.tile_words
    planes = []
    for plane in layout.planes:
        own = start + _moved(lane, plane.owners.bit_length() - 6) * plane.vector
        words = []
        for vector in range(plane.words // plane.vector):
            offset = ahead * layout.tile_words + plane.start + vector * plane.owners * plane.vector
            words += simt.load(data, row, own, words=plane.vector, offset=offset, mask=mask, once=True)
        planes.append(words)
    return planes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tile:
    """Decodes one lane's share of one tile, 32 columns at a time."""

    words: Words
    patterns: Mapping[int, Array]
    layout: Layout = field(metadata={"static": True})  # of the tile alone, so that all of one type share their traces
    table: simt.Buffer | None = field(metadata={"static": True})

    @classmethod
    def of(cls, layout: Layout, words: Words, table: simt.Buffer | None, patterns: Mapping[int, Array]) -> Self:
        """From the words that `load_tile` gives."""
        words = [trits.expand(own) if plane.squeezed else own for plane, own in zip(layout.planes, words, strict=True)]
        return cls(words, patterns, Layout(layout.type, TILE_ROWS, layout.span), table)

    @property
    def kind(self) -> Format:
        return self.layout.format

    @property
    def runs(self) -> int:
        return self.layout.span // 32

    def _planes(self, name: str) -> list[tuple[Plane, list[Array]]]:
        return [(plane, own) for plane, own in zip(self.layout.planes, self.words, strict=True) if plane.field == name]

    def _bits(self, name: str, pair: int, position: int, fill: Array | None = None) -> Array:
        """A pair of a field's items at bit `position` of each half, among the bits of `fill`."""
        total: Any = fill
        for plane, words in self._planes(name):
            part = _moved(words[pair // plane.pairs_per_word], position + plane.shift - plane.place(pair))
            mask = np.uint32(((1 << plane.bits) - 1 << position + plane.shift) * _BOTH)
            total = part & mask if total is None else simt.mask_into(part, mask, total)
        return total

    def _number(self, name: str, pair: int, zero: float) -> Array:
        """A pair of integer items less `zero`, as float16. Most are read where they lie, with no shift."""
        planes = [plane for plane, _ in self._planes(name)]
        position = pair % planes[0].pairs_per_word * planes[0].bits % 8
        if position + sum(plane.bits for plane in planes) > _MANTISSA_BITS:
            position = 0
        bits = self._bits(name, pair, position, self.patterns[_exponent(position)])
        return simt.half_sub(bits, both_halves((1 << _MANTISSA_BITS - position) + zero))

    def _item(self, name: str, run: int) -> int:
        return run * 32 // max(32, self.kind.fields[name].every)

    def _factors(self, run: int) -> tuple[Array, Array | None]:
        """What multiplies the values of this run of 32 columns and what is added, each for the lane's two rows."""
        kind = self.kind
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
        low, *high = (words[pair] for _, words in self._planes("code"))
        if self.kind.float_type == "float16":
            return low
        if high:
            both = [simt.permute_bytes(low, high[0], selector) for selector in (0x5410, 0x7632)]
        else:
            both = [low << 16, low & np.uint32(0xFFFF0000)]
        return simt.pack_halves(*map(simt.as_float, both))

    def _levels(self, levels: Sequence[int], word: Array) -> list[Array]:
        """Look eight nibbles up among 16 levels held in registers, four at a time.

        Each half of the levels has one sign and magnitudes under 128, so an index into the other half finds zero.
        """
        table = [self.patterns[each] for each in _magnitudes(levels)]
        indices = word, word ^ np.uint32(0x88888888)
        found = []
        for shift in (0, 16):
            first, second = (
                simt.permute_bytes(table[i], table[i + 1], _moved(indices[i // 2], -shift)) for i in (0, 2)
            )
            found.append((second - first if levels[0] < 0 else first - second) + np.uint32(0x80808080))
        return self._from_bytes(found)

    def _from_bytes(self, words: list[Array]) -> list[Array]:
        exponent, zero = self.patterns[_BYTE_EXPONENT], _byte_zero(self.kind)
        return [pair for word in words for pair in bytes_to_halves(word, exponent, zero)]

    def _looked_up(self, run: int) -> list[list[Array]]:
        """For each of the lane's two rows, its eight values from the codebook, as two words of bytes."""
        assert self.table is not None
        per_row = 8 // self.kind.fields["code"].every
        codes = [self._bits("code", run * per_row + i, 0) for i in range(per_row)]
        by_row = [code & 0xFFFF for code in codes], [code >> 16 for code in codes]
        return [[word for code in row for word in simt.load(self.table, code, words=2 // per_row)] for row in by_row]

    def subnormals(self, run: int) -> list[list[Array]]:
        """A codebook's values with their signs, in units of `SUBNORMAL`.

        Such a half is a byte of magnitude under a byte that holds only the sign, so it takes no arithmetic.
        """
        [(_, sign_words)] = self._planes("sign")
        word, side = divmod(run, 2)  # two runs share a word, and so its shifts
        selectors = 0x6140 + 0x1010 * side, 0x6342 + 0x1010 * side

        def signs(pair: int) -> Array:
            return _moved(sign_words[word], 7 - pair) & np.uint32(0x80808080)

        return [
            [simt.permute_bytes(magnitudes[i // 2], signs(4 * row + i), selectors[i % 2]) for i in range(4)]
            for row, magnitudes in enumerate(self._looked_up(run))
        ]

    def values(self, run: int) -> list[list[Array]]:
        """As `weights`, before signs, scales and offsets."""
        kind = self.kind
        if self.table is not None:
            return [self._from_bytes(row) for row in self._looked_up(run)]
        if kind.levels:
            return [self._levels(kind.levels, self._planes("code")[0][1][2 * run + row]) for row in range(2)]
        pairs = [[8 * run + 4 * row + i for i in range(4)] for row in range(2)]
        if kind.float_type:
            return [[self._floats(pair) for pair in row] for row in pairs]
        return [[self._number("code", pair, kind.zero) for pair in row] for row in pairs]

    def row_scales(self, run: int) -> list[Array]:
        """Of the lane's two rows in this run, as float32."""
        return simt.unpack_halves(self._factors(run)[0])

    def weights(self, run: int) -> list[list[Array]]:
        """[row of the lane's two][pair of its eight columns] within columns 32 * run onwards, as halves."""
        values = self.values(run)
        if self.kind.float_type:
            return values
        scales, offsets = self._factors(run)
        for row in range(2):
            scale = simt.repeat_half(scales, row)
            offset = None if offsets is None else simt.repeat_half(offsets, row)
            for i, value in enumerate(values[row]):
                if "sign" in self.kind.fields:
                    value ^= self._bits("sign", 8 * run + 4 * row + i, 15)
                values[row][i] = simt.half_mul(value, scale) if offset is None else simt.half_fma(value, scale, offset)
        return values
