"""The memory that a kernel body addresses."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

# An input is read-only for the whole launch. Every access to mapped memory is volatile.
Space = Literal["input", "global", "shared", "mapped"]


class Stacked(NamedTuple):
    """Arrays that a kernel addresses as one, with each one's rows after those of the one before.

    The row that an access names decides between them, so what runs on past a row's end must stay in that array.
    """

    parts: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.parts[0].dtype

    @property
    def first_rows(self) -> list[int]:
        return list(itertools.accumulate((part.shape[0] for part in self.parts[:-1]), initial=0))


@dataclass(frozen=True)
class Buffer:
    """An array in GPU memory, read and written in 32-bit words."""

    shape: tuple[int, ...]
    dtype: np.dtype
    space: Space
    number: int  # among those of its launch
    stacked: Stacked | None = None  # the buffers that it is made of
    viewed: "Buffer | None" = None  # of a `view`
    first_row: int = 0  # likewise

    def view(self, shape: tuple[int, ...], dtype: np.dtype, first_row: int) -> "Buffer":
        """Arrays of that shape, one for each row of this buffer: the one of row r begins at row `r + first_row`."""
        return Buffer((self.shape[0], *shape), dtype, self.space, self.number, viewed=self, first_row=first_row)

    def _stride(self, axis: int) -> int:
        whole = self.viewed if self.viewed and axis == 0 else self
        return math.prod(whole.shape[axis + 1 :]) * whole.dtype.itemsize

    @property
    def word_type(self) -> np.dtype:
        """Narrower elements travel packed in uint32."""
        return self.dtype if self.dtype.itemsize == 4 else np.dtype(np.uint32)

    def address(self, index: Sequence[Any], offset: int) -> tuple[int, list[int], list[Any]]:
        """Split a byte address into its constant part and the (stride, traced index) terms."""
        if len(index) > len(self.shape):
            raise IndexError(f"{len(index)} indices for shape {self.shape}")
        constant, strides, traced = offset * self.dtype.itemsize + self.first_row * self._stride(0), [], []
        for axis, value in enumerate(index):
            stride = self._stride(axis)
            if isinstance(value, int):
                constant += value * stride
            else:
                strides.append(stride)
                traced.append(value)
        return constant, strides, traced
