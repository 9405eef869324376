"""What the CUDA driver exposes and JAX does not: free memory, peer access and registered host RAM."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from strata_jax.errors import StrataError

# WSL2's driver keeps launches back until it is next called, so a host that only watches a mailbox could wait for good.
HOLDS_LAUNCHES_BACK = os.path.exists("/dev/dxg")
_PORTABLE_AND_MAPPED = 3


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise StrataError(f"cannot load the CUDA driver: {error}") from error


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise StrataError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def _handle(ordinal: int) -> ctypes.c_int:
    handle = ctypes.c_int()
    _call("cuDeviceGet", ctypes.byref(handle), ordinal)
    return handle


@contextlib.contextmanager
def _current(ordinal: int) -> Iterator[None]:
    """Whatever was current before is current again afterwards, so a query never redirects later work."""
    context = ctypes.c_void_p()
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _handle(ordinal))
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
        _call("cuDevicePrimaryCtxRelease_v2", _handle(ordinal))


def device_count() -> int:
    """It works before JAX has started."""
    count = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def memory(ordinal: int) -> tuple[int, int]:
    """Free and total bytes."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _current(ordinal):
        _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


@contextlib.contextmanager
def all_but(ordinal: int, room: int) -> Iterator[None]:
    """Hold a card's free memory, less `room` bytes."""
    with _current(ordinal):
        surplus, address = memory(ordinal)[0] - room, ctypes.c_uint64()
        if surplus <= 0:
            raise StrataError(f"gpu:{ordinal} has no more than {room} bytes free")
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(surplus))
        try:
            yield
        finally:
            _call("cuMemFree_v2", address)


def flush(ordinal: int) -> None:
    """Make the driver send what it has been given."""
    with _current(ordinal):
        _driver().cuStreamQuery(None)  # whether the stream is busy does not matter


def can_access_peer(ordinal: int, other: int) -> bool:
    answer = ctypes.c_int()
    _call("cuDeviceCanAccessPeer", ctypes.byref(answer), _handle(ordinal), _handle(other))
    return bool(answer.value)


def register(ordinal: int, address: int, size: int) -> int:
    """Pin host memory where it is. Returns the address at which kernels read it."""
    mapped = ctypes.c_uint64()
    with _current(ordinal):
        _call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
        _call("cuMemHostGetDevicePointer_v2", ctypes.byref(mapped), ctypes.c_void_p(address), 0)
    return mapped.value


def copy_to_host(ordinal: int, address: int, source: int, size: int) -> None:
    """From the card's memory at `source`, which no program may still be writing."""
    with _current(ordinal):
        _call("cuMemcpyDtoH_v2", ctypes.c_void_p(address), ctypes.c_uint64(source), ctypes.c_size_t(size))


def unregister(ordinal: int, address: int) -> None:
    with _current(ordinal):
        _call("cuCtxSynchronize")  # a queued kernel may still read it
        _call("cuMemHostUnregister", ctypes.c_void_p(address))
