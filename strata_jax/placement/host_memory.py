"""Arrays that stay in host RAM and that a device's programs read in place."""

import mmap
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from strata_jax.errors import StrataError
from strata_jax.model.weights import Pending
from strata_jax.placement import cuda
from strata_jax.placement.report import format_size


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
        self.close = weakref.finalize(self, _release, self._registered)
        self.close.atexit = False

    def array(self, pending: Pending, pieces: Iterable[tuple[int, Any]], device: Any) -> Array:
        values = np.frombuffer(mmap.mmap(-1, pending.nbytes, flags=mmap.MAP_PRIVATE), pending.dtype).reshape(
            pending.shape
        )
        for first, piece in pieces:
            values[first : first + len(piece)] = piece
        return self.expose(values, device)

    def expose(self, values: np.ndarray, device: Any) -> Array:
        """`values` must begin at a page."""
        if device.platform != "gpu":
            return jax.device_put(values, device, may_alias=True)
        try:
            address = cuda.register(device.local_hardware_id, values.ctypes.data, values.nbytes)
        except StrataError as error:
            pinned = format_size(sum(each.nbytes for _, each in self._registered))
            raise StrataError(
                f"the driver would pin no more than {pinned} of host memory for this card ({error}). WSL2 allows about "
                "half of its RAM; raise memory= in .wslconfig. Or give a --ram-limit, which bounds what is pinned"
            ) from error
        self._registered.append((device.local_hardware_id, values))
        interface = {
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (address, False),
            "strides": None,
            "version": 2,
        }
        array = jax.device_put(jnp.asarray(SimpleNamespace(__cuda_array_interface__=interface)), device)
        if array.unsafe_buffer_pointer() != address:
            raise StrataError(f"this version of JAX copied host memory to {device} instead of reading it in place")
        return array
