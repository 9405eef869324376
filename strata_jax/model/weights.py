"""From a checkpoint's tensors to arrays on a device.

Modules are first built with `Pending` leaves, which know their size but hold nothing. That is enough to plan memory or
to lower a program; `Loader` then reads them.
"""

import dataclasses
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.simt import Implementation
from pallas_kernels.simt.launching import check_implementation
from pallas_kernels.weights import PLAIN, TILE_ROWS, Experts, Layout, Matrix, dequantize_blocks, pack
from strata_jax.checkpoint import Tensor, dequantize
from strata_jax.errors import StrataError
from strata_jax.model.transfer import send, zeros_on

_PIECE_WEIGHTS = 1 << 26  # converted at a time, which bounds what loading needs beyond the weights themselves
_FEW_WEIGHTS = 1 << 22  # NumPy widens these before XLA has compiled a program for their shape
_READERS = 12
_CONVERSIONS = 6  # at once, each with its pieces on the device

type Pieces = Iterable[tuple[int, Any]]  # runs of an array's rows, each with the number of its first
type HostArray = Callable[["Pending", Callable[[np.ndarray], Pieces], Any], Array]


@dataclass(frozen=True)
class Pending:
    """An array that is still in its file. A row of it holds a slice of each tensor's first axis, side by side."""

    shape: tuple[int, ...]
    dtype: Any
    tensors: tuple[Tensor, ...]
    layouts: tuple[Layout, ...] | None = None  # None keeps the file's bytes, or for float32 its values
    on_host: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def key(self) -> tuple[Any, ...]:
        return (*map(id, self.tensors), self.layouts, self.on_host)


@dataclass(frozen=True, kw_only=True)
class InMemory(Pending):
    """An array that exists already, in a model that the engine is to serve or in an adapter."""

    array: Any = dataclasses.field(compare=False, repr=False)
    convert: Callable[[Array], Array] | None = None  # into `layouts`
    shared: bool = False  # used where it is; otherwise it is copied

    @classmethod
    def of(cls, array: Any) -> "InMemory":
        return cls(array.shape, array.dtype, (), array=array)

    @property
    def nbytes(self) -> int:
        """That loading it takes."""
        return 0 if self.shared else super().nbytes

    @property
    def key(self) -> tuple[Any, ...]:
        return (id(self.array), *super().key)

    def values(self) -> Any:
        if self.convert:
            return self.convert(self.array)
        return self.array if self.shared else self.array.copy()


@dataclass(frozen=True)
class Source:
    """Named tensors, and the form in which modules receive them."""

    tensors: Mapping[str, Tensor]
    implementation: Implementation = "reference"
    widen: bool = False  # to plain float32; otherwise matrices stay quantised
    prefix: str = ""
    host_matrix: Tensor | None = None  # one that stays in host RAM
    differentiable: bool = False  # products keep float32 activations and have gradients; the engine's do not
    plain: tuple[str, ...] = ()  # types that become plain float32 even without `widen`
    for_cpu: bool = False  # the references make way for forms that are quicker on a CPU

    def __post_init__(self) -> None:
        try:
            check_implementation(self.implementation)
        except ValueError as error:
            raise StrataError(str(error)) from None

    def at(self, prefix: str) -> "Source":
        return dataclasses.replace(self, prefix=self.prefix + prefix)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def tensor(self, name: str | Tensor) -> Tensor:
        return self.tensors[self.prefix + name] if isinstance(name, str) else name

    def _layouts(self, *tensors: Tensor) -> tuple[Any, Any]:
        """Of matrices that share an array, and that array's type."""
        plain = self.widen or all(each.type in self.plain for each in tensors)
        in_lanes = self.for_cpu and not plain
        layouts = (Layout(PLAIN if plain else each.type, each.shape[-2], each.shape[-1], in_lanes) for each in tensors)
        return tuple(layouts), jnp.float32 if plain else jnp.uint32

    @property
    def word_type(self) -> Any:
        return jnp.float32 if self.widen else jnp.uint32

    def vector(self, name: str) -> Any:
        """A small tensor as float32."""
        tensor = self.tensors[self.prefix + name]
        return Pending(tensor.shape, jnp.float32, (tensor,))

    def matrix(self, name: str | Tensor) -> Matrix:
        tensor = self.tensor(name)
        (layout,), dtype = self._layouts(tensor)
        data: Any = Pending(layout.shape, dtype, (tensor,), (layout,), on_host=tensor is self.host_matrix)
        return Matrix(data, layout)

    def experts(self, on_host: bool) -> Experts:
        tensors = tuple(self.tensors[f"{self.prefix}ffn_{part}_exps"] for part in ("gate", "up", "down"))
        layouts, dtype = self._layouts(*tensors)
        shape = (tensors[0].shape[0], sum(layout.words for layout in layouts))
        data: Any = Pending(shape, dtype, tensors, layouts, on_host)
        return Experts(data, layouts)


def raw_rows(tensor: Tensor, on_host: bool) -> Any:
    """A table that stays as the file has it: uint8[rows, row bytes]."""
    return Pending((tensor.shape[0], tensor.nbytes // tensor.shape[0]), jnp.uint8, (tensor,), on_host=on_host)


def distinct(tree: Any) -> list[Pending]:
    """The arrays that a tree still has to load; one that appears twice, like a tied embedding, is listed once."""
    return list({leaf.key: leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Pending)}.values())


@functools.partial(jax.jit, static_argnames=("types", "layouts", "width"))
def _convert(raws: list[Array], types: tuple[str, ...], layouts: tuple[Layout, ...], width: int) -> Array:
    def one(raw: Array, type_name: str, layout: Layout) -> Array:
        if raw.ndim == 3:
            return jax.vmap(lambda matrix: one(matrix, type_name, layout))(raw).reshape(len(raw), -1)
        return dequantize_blocks(raw, type_name) if layout.type == PLAIN else pack(raw, layout)

    return jnp.concatenate([one(*each) for each in zip(raws, types, layouts, strict=True)], 1).reshape(-1, width)


def _widen_in_numpy(raws: list[np.ndarray], types: tuple[str, ...]) -> np.ndarray:
    """As `_convert` to plain layouts, with equal values."""
    return np.concatenate(
        [dequantize(raw, name).reshape(len(raw), -1) for raw, name in zip(raws, types, strict=True)], 1
    )


@functools.partial(jax.jit, donate_argnums=0)
def _place(whole: Array, piece: Array, first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(whole, piece, first, 0)


def _read_side_by_side(tensors: Iterable[Tensor], start: int, stop: int, room: np.ndarray | None) -> list[np.ndarray]:
    raws = []
    for tensor in tensors:
        raws.append(tensor.read(start, stop, room))
        room = None if room is None else room[raws[-1].nbytes :]
    return raws


def _is_vector(pending: Pending) -> bool:
    return pending.layouts is None and pending.dtype == jnp.float32


def _is_read_whole(pending: Pending) -> bool:
    return isinstance(pending, InMemory) or _is_vector(pending)


class Loader:
    """Reads pending arrays, a few at a time. Trees that share an array on one device share its buffer."""

    def __init__(
        self,
        progress: Callable[[int], Any] = lambda _: None,
        host_array: HostArray | None = None,
        *,
        compact: bool = False,
    ) -> None:
        """`progress` is told of bytes read. `host_array` is `HostMemory.array`, for those that stay in host RAM.

        A `compact` loader allocates all arrays before it converts any, so that no temporary leaves a hole between them.
        """
        self._progress, self._host_array, self._compact = progress, host_array, compact
        self._loaded: dict[tuple[Any, ...], Array] = {}
        self._shared: set[int] = set()
        self._converting = threading.Semaphore(_CONVERSIONS)

    def owns(self, array: Array) -> bool:
        """False for one that belongs to a served model, and must outlive the engine."""
        return id(array) not in self._shared

    def load[T](self, tree: T, device: Any) -> T:
        missing = [each for each in distinct(tree) if (each.key, device) not in self._loaded]
        for each in filter(_is_read_whole, missing):
            self._loaded[each.key, device] = self.read(each, device)
        missing = [each for each in missing if not _is_read_whole(each)]
        targets = zeros_on(device, [each if self._compact and not each.on_host else None for each in missing])
        pool = ThreadPoolExecutor(min(_READERS, len(os.sched_getaffinity(0)) + 2))
        try:
            arrays = pool.map(self.read, missing, itertools.repeat(device), targets)
            for each, array in zip(missing, arrays, strict=True):
                self._loaded[each.key, device] = array
        finally:
            pool.shutdown(cancel_futures=True)
        return jax.tree.map(
            lambda leaf: self._loaded[leaf.key, device] if isinstance(leaf, Pending) else jax.device_put(leaf, device),
            tree,
        )

    def read(self, pending: Pending, device: Any, whole: Array | None = None) -> Array:
        """One array, which the loader does not keep. It is written over `whole`, if that is given."""
        if isinstance(pending, InMemory) and pending.shared:
            self._shared.add(id(pending.array))
            return pending.array
        if pending.on_host and self._host_array:
            return self._host_array(pending, functools.partial(self.pieces, pending, device), device)
        if isinstance(pending, InMemory):
            return send(pending.values(), device)
        if _is_vector(pending):
            self._progress(pending.tensors[0].nbytes)
            return send(pending.tensors[0].values(), device)
        for first, piece in self.pieces(pending, device):
            if whole is None and piece.shape == pending.shape:
                return send(piece, device)
            whole = zeros_on(device, pending) if whole is None else whole
            whole = _place(whole, *send((piece, first), device)).block_until_ready()
        assert whole is not None
        return whole

    def pieces(self, pending: Pending, device: Any, home: np.ndarray | None = None) -> Pieces:
        """Of the finished array.

        If that is to be `home`, each piece's raw bytes are read into its own rows there. They then need no fresh pages,
        and from pinned memory the device takes them without another copy.
        """
        if isinstance(pending, InMemory):
            yield 0, pending.values()
            return
        shape, layouts = pending.tensors[0].shape, pending.layouts
        per_row = TILE_ROWS if layouts and len(shape) == 2 and layouts[0].type != PLAIN else 1
        weights = per_row * sum(math.prod(tensor.shape[1:]) for tensor in pending.tensors)
        step = math.ceil(pending.shape[0] / math.ceil(pending.shape[0] * weights / _PIECE_WEIGHTS))
        for first in range(0, pending.shape[0], step):
            first = min(first, pending.shape[0] - step)  # the last piece overlaps, so one program converts them all
            room = None if home is None else home[first : first + step].reshape(-1).view(np.uint8)
            raws = _read_side_by_side(pending.tensors, first * per_row, (first + step) * per_row, room)
            self._progress(sum(raw.nbytes for raw in raws))
            if layouts is None:
                yield first, raws[0]
                continue
            types = tuple(tensor.type for tensor in pending.tensors)
            if layouts[0].type == PLAIN and step * weights <= _FEW_WEIGHTS:
                yield first, _widen_in_numpy(raws, types).reshape(-1, pending.shape[1])
                continue
            with self._converting:
                piece = _convert(send(raws, device), types, layouts, pending.shape[1]).block_until_ready()
            yield first, piece
