"""A file in RAM with no name in any folder, so that nothing is left behind, however processes end."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_LIBC = ctypes.CDLL(None, use_errno=True)


def memory_file() -> int:
    """Its descriptor. The call is libc's, as Pythons built for old systems, such as conda's, lack `os.memfd_create`."""
    descriptor = _LIBC.memfd_create(b"strata-jax", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
