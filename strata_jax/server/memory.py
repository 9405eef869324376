"""Keeps the server's resident memory level. glibc would keep what each of its threads once needed."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def limit_spare_memory() -> None:
    """The free end of a thread's heap is out of `malloc_trim`'s reach, and by default grows to 64 MiB."""
    _LIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 20)
    _LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # where glibc would take it, had the other not stopped it adapting


def return_free_memory() -> None:
    """That between the allocations, which after a long prompt is tens of megabytes."""
    _LIBC.malloc_trim(0)
