"""A tensor that stays in its file, in its stored type, until somebody reads it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.storage import LocalFile, StoredFile


@dataclass(frozen=True, eq=False)
class Tensor:
    """Rows of quantisation blocks. The two functions number the rows across all axes but the last."""

    shape: tuple[int, ...]  # in NumPy order
    type: str  # as GGUF names it
    read_rows: Callable[[int, int], np.ndarray] = field(repr=False)  # start, stop -> uint8[stop - start, row_bytes]
    take_rows: Callable[[np.ndarray], np.ndarray] = field(repr=False)  # int64[n] -> uint8[n, row_bytes]
    files: tuple[StoredFile, ...] = field(default=(), repr=False)  # from which its values follow, if that is known
    offset: int | None = None  # in its one file, if the rows lie there as they are

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return quants.row_bytes(self.shape[-1], self.type)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def read(self, start: int = 0, stop: int | None = None, room: np.ndarray | None = None) -> np.ndarray:
        """The bytes of `tensor[start:stop]`; all of them for a vector. Thread-safe.

        They are in a fresh array, or else at the start of `room` (uint8[any]), if they fit and can be read there as is.
        """
        if len(self.shape) == 1:
            return self.read_rows(0, 1)[0]
        span, inner = range(self.shape[0])[start:stop], math.prod(self.shape[1:-1])
        shape = (len(span), *self.shape[1:-1], self.row_bytes)
        if not span:
            return np.empty(shape, np.uint8)
        size = math.prod(shape)
        if room is None or size > len(room) or self.offset is None or not (file := self.files[0].local):
            return self.read_rows(span.start * inner, span.stop * inner).reshape(shape)
        file.read_into(self.offset + span.start * inner * self.row_bytes, room[:size])
        return room[:size].reshape(shape)

    def take(self, rows: np.ndarray) -> np.ndarray:
        """The bytes of scattered rows of a matrix; only their pages are touched."""
        rows = np.asarray(rows, np.int64)
        if rows.size and not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"rows {rows.min()} to {rows.max()} of a tensor with {self.rows}")
        return self.take_rows(rows.ravel()).reshape(*rows.shape, self.row_bytes)

    def values(self) -> np.ndarray:
        """The whole tensor as float32."""
        return quants.dequantize(self.read(), self.type)

    @classmethod
    def from_raw(cls, raw: np.ndarray, shape: Sequence[int], type: str) -> "Tensor":
        """Wrap bytes that are already in memory."""
        rows = np.ascontiguousarray(raw).view(np.uint8)
        rows = rows.reshape(math.prod(shape[:-1]), quants.row_bytes(shape[-1], type))
        return cls(tuple(shape), type, lambda start, stop: rows[start:stop].copy(), rows.__getitem__)

    @classmethod
    def from_file(cls, path: Path | StoredFile, offset: int, shape: Sequence[int], type: str) -> "Tensor":
        """The rows that begin at `offset`. A path is opened now, and stays open for as long as the tensor lives."""
        file = LocalFile(path) if isinstance(path, Path) else path
        size = quants.row_bytes(shape[-1], type)

        def read_rows(start: int, stop: int) -> np.ndarray:
            return file.read(offset + start * size, (stop - start) * size).reshape(-1, size)

        def take_rows(rows: np.ndarray) -> np.ndarray:
            return file.gather(offset + rows * size, size)

        return cls(tuple(shape), type, read_rows, take_rows, (file,), offset)
