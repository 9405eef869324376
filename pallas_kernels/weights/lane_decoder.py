"""Decodes strips that are arranged in `lanes`, with element-wise operations that XLA fuses into a product's loop."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.weights import lanes
from pallas_kernels.weights.formats import codebook, from_bits
from pallas_kernels.weights.lanes import LANES, RUN, WORD_BITS, Plane
from pallas_kernels.weights.tiles import Layout


def _move_bits(word: Array, source: int, target: int) -> Array:
    if source > target:
        return word >> np.uint32(source - target)
    # Not a shift: XLA passes a constant that has many users as an operand, and then checks a shift's range at each use.
    return word * np.uint32(1 << target - source) if source < target else word


def _signed_byte(word: Array, byte: Array | int) -> Array:
    return lax.bitcast_convert_type(word << 24 - 8 * byte, jnp.int32) >> 24


def _as_float(integers: Array) -> Array:
    return integers.astype(jnp.int32).astype(jnp.float32)  # without AVX-512, only signed integers convert at once


class Runs:
    """All runs of some strips side by side, for vectors of `width` lanes.

    Each method takes a column of a run, and gives [strips, runs, vectors of a strip, 1, width].
    """

    def __init__(self, strips: Array, layout: Layout, width: int) -> None:
        self._kind = layout.format
        self._planes = lanes.planes(layout.format, layout.padded_columns)
        self._count = layout.padded_columns // RUN
        self._vectors = strips.reshape(len(strips), -1, LANES // width, 1, width)
        # Neighbouring columns share these, so each is traced once.
        self._word = functools.cache(self._read_word)
        self._item = functools.cache(self._read_item)
        self._entry = functools.cache(self._read_entry)
        self._joined = functools.cache(self._join_planes)
        self._code_planes = [plane for plane in self._planes if plane.field == "code"]
        self._is_linear = not (self._kind.float_type or self._kind.codebook or self._kind.levels)

    def _read_word(self, plane: Plane, number: int) -> Array:
        """So many words into a run's items, which begin at the lowest bit."""
        columns_per_word = plane.items_per_word * plane.every
        if columns_per_word <= RUN:
            first = plane.start + number * self._count
            return lax.slice_in_dim(self._vectors, first, first + self._count, axis=1)
        shared = jnp.repeat(self._vectors[:, plane.start : plane.end], columns_per_word // RUN, axis=1)
        first_items = jnp.arange(self._count, dtype=np.uint32) * RUN // plane.every
        return shared[:, : self._count] >> (first_items * plane.bits % WORD_BITS)[:, None, None, None]

    def _read_item(self, field: str, index: int) -> Array:
        def bits_in(plane: Plane) -> Array:
            word = self._word(plane, index // plane.items_per_word)
            return _move_bits(word, plane.place(index), plane.shift) & np.uint32(plane.mask << plane.shift)

        return functools.reduce(operator.or_, (bits_in(plane) for plane in self._planes if plane.field == field))

    def _read_entry(self, index: int, part: int) -> Array:
        """Four of the values that a code names in the codebook, as the bytes of a word."""
        assert self._kind.codebook
        words = jnp.asarray(codebook(self._kind.codebook).view(np.uint32)[:, part])
        return words.at[self._item("code", index)].get(mode="promise_in_bounds")

    def _field(self, name: str, column: int) -> Array:
        return self._item(name, column // self._kind.fields[name].every)

    def _join_planes(self, first: int) -> Array:
        """The whole codes of column `first` and of every second column after it in its word, at twice their stride."""
        low, high = self._code_planes
        every_second = sum(1 << place for place in range(0, WORD_BITS, 2 * low.stride))

        def bits_in(plane: Plane) -> Array:
            moved = _move_bits(self._word(plane, first // plane.items_per_word), plane.place(first), plane.shift)
            return moved & np.uint32(every_second * plane.mask << plane.shift)

        return bits_in(low) | bits_in(high)

    def _linear_place(self, column: int) -> int:
        """The bit at which `_linear_code` leaves a code. One that would reach the sign bit is moved to bit 0."""
        low = self._code_planes[0]
        if len(self._code_planes) == 2:
            return low.place(column - column % 2)
        return low.place(column) if low.place(column) + low.bits < WORD_BITS else 0

    def _linear_code(self, column: int) -> Array:
        low, place = self._code_planes[0], self._linear_place(column)
        number = column // low.items_per_word
        if len(self._code_planes) == 2:
            word = self._joined(number * low.items_per_word + column % 2)
        else:
            word = _move_bits(self._word(low, number), low.place(column), place)
        bits = sum(plane.bits for plane in self._code_planes)
        return word & np.uint32((1 << bits) - 1 << place)

    @property
    def units(self) -> np.ndarray:
        """For each column, the power of two by which `value` is too large. Dividing the activations saves a shift."""
        return np.array(
            [1 << self._linear_place(column) if self._is_linear else 1 for column in range(RUN)], np.float32
        )

    def value(self, column: int) -> Array:
        """`(sign * value(code) + zero) * unit`, in the terms of the formula in `formats`."""
        kind = self._kind
        if self._is_linear:
            return _as_float(self._linear_code(column))
        if kind.float_type == "bfloat16":  # the upper half of a float32
            number, place = divmod(16 * column, WORD_BITS)
            word = self._word(self._planes[0], number)
            return from_bits(word & np.uint32(0xFFFF0000) if place else _move_bits(word, 0, 16), "float32")
        if kind.codebook:
            index, within = divmod(column, kind.fields["code"].every)
            value = _signed_byte(self._entry(index, within // 4), within % 4)
            return _as_float(
                jnp.where(self._field("sign", column) > 0, -value, value) if "sign" in kind.fields else value
            )
        code = self._field("code", column)
        if kind.float_type:
            return from_bits(code, kind.float_type)
        words = np.array(kind.levels, np.int8).view(np.uint32)  # choosing among these four is quicker than a gather
        low, high = jnp.where(code < 4, words[0], words[1]), jnp.where(code < 12, words[2], words[3])
        return _as_float(_signed_byte(jnp.where(code < 8, low, high), code & 3))

    def scale(self, column: int) -> Array:
        """`scale * (step - step_zero) * step_unit`, which float32 holds exactly."""
        kind, scale = self._kind, from_bits(self._field("scale", column))
        if "step" not in kind.fields:
            return scale
        return scale * ((_as_float(self._field("step", column)) - kind.step_zero) * kind.step_unit)

    def minimum(self, column: int) -> Array:
        """`offset * floor`, which is exact too."""
        offset = from_bits(self._field("offset", column))
        return offset * _as_float(self._field("floor", column)) if "floor" in self._kind.fields else offset
