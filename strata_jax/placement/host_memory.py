"""Arrays that stay in host RAM and that a device's programs read in place."""

import contextlib
import mmap
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.expert_cache import Arena
from pallas_kernels.host_rows import HostRows, rows_of_a_group
from pallas_kernels.simt import Mapped
from strata_jax.errors import StrataError
from strata_jax.model import Decoder, DraftHead, Linear
from strata_jax.model.weights import Pending, Pieces
from strata_jax.placement import cuda
from strata_jax.sizes import format_size

_LEAST_WORTH_PINNING = 64 << 20
_OPEN: weakref.WeakSet["HostMemory"] = weakref.WeakSet()


class PinningRefused(StrataError):
    """The driver limits what a process may pin, as WSL2's does."""

    def __init__(self, reason: str, possible_bytes: int) -> None:
        super().__init__(reason, possible_bytes)  # so that it can come from a worker
        self.reason, self.possible_bytes = reason, possible_bytes

    def __str__(self) -> str:
        return f"the driver pins only about {format_size(self.possible_bytes)} of RAM ({self.reason})"


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Array:
    """Over memory that a GPU can read, and that must outlive it."""
    interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "strides": None, "version": 2}
    array = jax.device_put(jnp.asarray(SimpleNamespace(__cuda_array_interface__=interface)), device)
    if array.unsafe_buffer_pointer() != address:
        raise StrataError(f"this version of JAX copied host memory to {device} instead of reading it in place")
    return array


def anonymous_memory(size: int) -> np.ndarray:
    """Bytes that begin at a page, and take no RAM until they are used."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)  # filling and pinning take time for each page
    return np.frombuffer(pages, np.uint8)


def _most_that_can_be_pinned(values: np.ndarray, device: Any) -> int:
    """Of memory that was refused whole, to within a tenth."""
    size = values.nbytes
    while (size := size * 9 // 10) >= _LEAST_WORTH_PINNING:
        with contextlib.suppress(StrataError):
            cuda.register(device.local_hardware_id, values.ctypes.data, size)
            cuda.unregister(device.local_hardware_id, values.ctypes.data)
            return size
    return 0


def _release(registered: list[tuple[int, np.ndarray]], arrays: list[Array]) -> None:
    for array in arrays:  # a kept traceback may refer to one, and reading it would then be a fault of the card
        array.delete()
    while registered:
        ordinal, values = registered.pop()
        cuda.unregister(ordinal, values.ctypes.data)


class HostMemory:
    """Owns the buffers, so it must outlive every use of its arrays.

    JAX's own pinned memory would take over twice the size. Registering our buffer with the driver takes nothing more.
    """

    def __init__(self) -> None:
        self._registered: list[tuple[int, np.ndarray]] = []
        self._addresses: set[int] = set()
        self._arrays: list[Array] = []
        self.close = weakref.finalize(self, _release, self._registered, self._arrays)
        self.close.atexit = False
        _OPEN.add(self)

    def array(self, pending: Pending, pieces_for: Callable[[np.ndarray], Pieces], device: Any) -> Array:
        """`pieces_for` is given the memory that its pieces will fill."""
        row_bytes = pending.nbytes // pending.shape[0]
        spare = -pending.shape[0] % rows_of_a_group(row_bytes) * row_bytes  # that `HostRows` may read
        memory = anonymous_memory(pending.nbytes + spare)
        memory[:: mmap.PAGESIZE] = 0  # threads can take their pages side by side, but the driver pins for one at a time
        values = memory[: pending.nbytes].view(pending.dtype).reshape(pending.shape)
        # Pinned first, so that the card writes its pieces there directly. JAX would copy each twice more.
        pinned = self.expose(values, device, spare) if device.platform == "gpu" else None
        for first, piece in pieces_for(values):
            rows = values[first : first + len(piece)]
            if pinned is not None and isinstance(piece, Array) and piece.devices() == {device}:
                assert (piece.shape, piece.dtype) == (rows.shape, rows.dtype)
                source = piece.block_until_ready().unsafe_buffer_pointer()
                cuda.copy_to_host(device.local_hardware_id, rows.ctypes.data, source, rows.nbytes)
            else:
                rows[:] = piece
        return self.expose(values, device) if pinned is None else pinned

    def expose(self, values: np.ndarray, device: Any, spare: int = 0) -> Array:
        """`values` must begin at a page. The device may also read `spare` bytes after them."""
        if device.platform != "gpu":
            return jax.device_put(values, device, may_alias=True)
        self._arrays.append(array_at(self._pin(values, device, spare), values.shape, values.dtype, device))
        return self._arrays[-1]

    def mapped(self, values: np.ndarray, device: Any, *, kernels: bool) -> Mapped:
        """For programs that write there too. Without `kernels` they call back, and the caller keeps `values` alive."""
        if not kernels:
            return jax.device_put(Mapped.numbered(values), device)
        first = array_at(self._pin(values, device), (1, *values.shape[1:]), values.dtype, device)
        self._arrays.append(first)
        return Mapped(first, values.shape, values.dtype)

    def _pin(self, values: np.ndarray, device: Any, spare: int = 0) -> int:
        try:
            address = cuda.register(device.local_hardware_id, values.ctypes.data, values.nbytes + spare)
        except StrataError as error:
            pinned = sum(memory.pinned_bytes for memory in _OPEN)
            raise PinningRefused(str(error), pinned + _most_that_can_be_pinned(values, device)) from error
        self._registered.append((device.local_hardware_id, values))
        self._addresses.add(address)
        return address

    @property
    def pinned_bytes(self) -> int:
        return sum(values.nbytes for _, values in self._registered)

    def holds(self, array: Array) -> bool:
        """Whether a GPU's array is really in host RAM."""
        return array.unsafe_buffer_pointer() in self._addresses


def first_row(array: Array) -> Array:
    """Of an array in host RAM, for kernels, which take only its address. `pallas_kernels.host_rows` says why."""
    return array_at(array.unsafe_buffer_pointer(), (1, *array.shape[1:]), array.dtype, array.device)


def by_address(module: Decoder | DraftHead, is_on_host: Callable[[Any], bool], cut: Callable[[Any], Any]) -> None:
    """Replace the module's arrays in host RAM by what `cut` makes of them: their first rows."""
    tokens: Any
    if isinstance(module, DraftHead):
        layers, embedding, tokens = [module.layer], None, module.embedding
    else:
        layers, embedding = list(module.layers), module.embedding
        tokens = embedding and embedding.tokens
    for layer in layers:
        if layer.ffn.cache_layer is not None and not isinstance(layer.ffn.experts.data, Arena):
            layer.ffn.experts.weight.set_value(cut(layer.ffn.experts.data))
    if type(tokens) is Linear and is_on_host(tokens.data):
        rows: Any = HostRows(cut(tokens.data), "cuda")  # it stands in for an array
        tokens.weight.set_value(rows)
    if embedding and embedding.table is not None and is_on_host(embedding.table):
        embedding.table = HostRows(cut(embedding.table), "cuda")
