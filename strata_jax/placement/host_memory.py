"""Arrays that stay in host RAM and that a device's programs read in place."""

import mmap
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.host_rows import HostRows, rows_of_a_group
from strata_jax.errors import StrataError
from strata_jax.model import Decoder, DraftHead, Linear
from strata_jax.model.weights import Pending
from strata_jax.placement import cuda
from strata_jax.placement.report import format_size


def array_at(address: int, shape: tuple[int, ...], dtype: np.dtype, device: Any) -> Array:
    """Over memory that a GPU can read, and that must outlive it."""
    interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "strides": None, "version": 2}
    array = jax.device_put(jnp.asarray(SimpleNamespace(__cuda_array_interface__=interface)), device)
    if array.unsafe_buffer_pointer() != address:
        raise StrataError(f"this version of JAX copied host memory to {device} instead of reading it in place")
    return array


def _release(registered: list[tuple[int, np.ndarray]]) -> None:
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
        self.close = weakref.finalize(self, _release, self._registered)
        self.close.atexit = False

    def array(self, pending: Pending, pieces: Iterable[tuple[int, Any]], device: Any) -> Array:
        row_bytes = pending.nbytes // pending.shape[0]
        spare = -pending.shape[0] % rows_of_a_group(row_bytes) * row_bytes  # that `HostRows` may read
        memory = np.frombuffer(mmap.mmap(-1, pending.nbytes + spare, flags=mmap.MAP_PRIVATE), np.uint8)
        values = memory[: pending.nbytes].view(pending.dtype).reshape(pending.shape)
        for first, piece in pieces:
            values[first : first + len(piece)] = piece
        return self.expose(values, device, spare)

    def expose(self, values: np.ndarray, device: Any, spare: int = 0) -> Array:
        """`values` must begin at a page. The device may also read `spare` bytes after them."""
        if device.platform != "gpu":
            return jax.device_put(values, device, may_alias=True)
        try:
            address = cuda.register(device.local_hardware_id, values.ctypes.data, values.nbytes + spare)
        except StrataError as error:
            pinned = format_size(sum(each.nbytes for _, each in self._registered))
            raise StrataError(
                f"the driver would pin no more than {pinned} of host memory for this card ({error}). WSL2 allows about "
                "half of its RAM; raise memory= in .wslconfig. Or give a --ram-limit, which bounds what is pinned"
            ) from error
        self._registered.append((device.local_hardware_id, values))
        self._addresses.add(address)
        return array_at(address, values.shape, values.dtype, device)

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
        if layer.ffn.cache_layer is not None:
            layer.ffn.experts.weight.set_value(cut(layer.ffn.experts.data))
    if type(tokens) is Linear and is_on_host(tokens.data):
        rows: Any = HostRows(cut(tokens.data), "cuda")  # it stands in for an array
        tokens.weight.set_value(rows)
    if embedding and embedding.table is not None and is_on_host(embedding.table):
        embedding.table = HostRows(cut(embedding.table), "cuda")
