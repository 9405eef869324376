"""The memory that a kernel body addresses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

Space = Literal["input", "global", "shared"]  # an input is read-only for the whole launch


class Stacked(NamedTuple):
    """Two arrays that a kernel addresses as one, with the second's rows after the first's.

    The row that an access names decides between them, so what runs on past a row's end must stay in that array.
    """

    first: Any
    second: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.first.shape[0] + self.second.shape[0], *self.first.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.first.dtype


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array in GPU memory, read and written in 32-bit words."""

    shape: tuple[int, ...]
    dtype: np.dtype
    space: Space
    ref: Any = None  # the Pallas reference, or outside Pallas the buffer's number
    second: "Buffer | None" = None  # the last rows, if they are an array of their own

    @property
    def word_type(self) -> np.dtype:
        """Narrower elements travel packed in uint32."""
        return self.dtype if self.dtype.itemsize == 4 else np.dtype(np.uint32)

    def address(self, index: Sequence[Any], offset: int) -> tuple[int, list[int], list[Any]]:
        """Split a byte address into its constant part and the (stride, traced index) terms."""
        if len(index) > len(self.shape):
            raise IndexError(f"{len(index)} indices for shape {self.shape}")
        constant, strides, traced = offset * self.dtype.itemsize, [], []
        for axis, value in enumerate(index):
            stride = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            if isinstance(value, int):
                constant += value * stride
            else:
                strides.append(stride)
                traced.append(value)
        return constant, strides, traced
