"""Sets up the allocator and the garbage collector of the server's process, which runs for days."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = 2**31 - 1


def limit_spare_memory() -> None:
    """The free end of each thread's heap is out of `malloc_trim`'s reach, and by default grows to 64 MiB."""
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 20)
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # where glibc would take it, had the other not stopped it adapting


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """No full collection walks what is made within, now or later.

    Tracing fills JAX's caches with millions of objects. Each walk over them stops all threads for up to seconds.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
        gc.freeze()
    finally:
        gc.set_threshold(young, middle, old)
