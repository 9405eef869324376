"""Where a model's bytes lie: a file that stays open, and the folder that holds its siblings."""

import contextlib
import contextvars
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from strata_jax.errors import StrataError
from strata_jax.memory_file import memory_file

_pwritev = ctypes.CDLL(None).pwritev
_pwritev.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]
_pwritev.restype = ctypes.c_ssize_t
_ROWS_IN_A_CALL = os.sysconf("SC_IOV_MAX")
_LISTED: contextvars.ContextVar[list["LocalFile"]] = contextvars.ContextVar("files opened")


class StoredFile(Protocol):
    size: int

    @property
    def local(self) -> "LocalFile | None":
        """None until it has been downloaded."""

    def read(self, offset: int, count: int) -> np.ndarray:
        """uint8[count]."""

    def gather(self, offsets: np.ndarray, count: int) -> np.ndarray:
        """uint8[len(offsets), count]: the bytes from each offset on."""


class Folder(Protocol):
    """Names are relative, and may lead into subfolders."""

    def names(self) -> list[str]: ...

    def holds(self, name: str) -> bool: ...

    def open(self, name: str) -> StoredFile: ...

    def only_looking(self) -> contextlib.AbstractContextManager[None]:
        """Files that are opened meanwhile are not downloaded for that."""


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def holds(self, name: str) -> bool:
        return (self.path / name).exists()

    def open(self, name: str) -> StoredFile:
        return LocalFile(self.path / name)

    def only_looking(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class LocalFile:
    """The file as it was when opened. Replacing or deleting it changes nothing; writing into it is an error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = os.fstat(self._descriptor)
        self.size = self._opened.st_size
        _LISTED.get([]).append(self)

    @property
    def local(self) -> "LocalFile":
        return self

    @property
    def version(self) -> tuple[int, ...]:
        """It changes with the contents. Unlike `stamp`, it outlasts a new link, mode or mount."""
        return self._opened.st_ino, self._opened.st_size, self._opened.st_mtime_ns

    @property
    def stamp(self) -> tuple[int, ...]:
        """While this is the same, so are the contents. The device's number is left out, as a reboot can change it."""
        status = self._opened
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def read(self, offset: int, count: int) -> np.ndarray:
        out = np.empty(count, np.uint8)
        self.read_into(offset, out)
        return out

    def read_into(self, offset: int, out: np.ndarray) -> None:
        """`out` is uint8[any]. Plain reads: the pages of a memory map would count as this process's memory."""
        done = 0
        try:
            while done < len(out) and (got := os.preadv(self._descriptor, [out[done:].data], offset + done)):
                done += got
        except OSError as error:
            raise StrataError(f"cannot read {self.path}: {error.strerror}") from error
        self._check(complete=done == len(out))

    def gather(self, offsets: np.ndarray, count: int) -> np.ndarray:
        out = np.empty((len(offsets), count), np.uint8)
        mapped = self._mapped  # held, since two threads that come first each make a map, and only one is kept
        addresses = offsets + mapped.ctypes.data
        done = 0
        for first in range(0, len(offsets), _ROWS_IN_A_CALL):
            batch = slice(first, first + _ROWS_IN_A_CALL)
            done += _copier.copy(addresses[batch], out[batch])
        self._check(complete=done == out.size)
        return out

    @functools.cached_property
    def _mapped(self) -> np.ndarray:
        self._check()
        try:
            pages = mmap.mmap(self._descriptor, self.size, access=mmap.ACCESS_READ)
        except (OSError, ValueError) as error:
            raise StrataError(f"cannot map {self.path}: {error}") from error
        pages.madvise(mmap.MADV_RANDOM)  # read-ahead would fetch 128 kB for a 90-byte row
        return np.frombuffer(pages, np.uint8)

    def _check(self, complete: bool = True) -> None:
        now = os.fstat(self._descriptor)
        if now.st_size < self.size:
            raise StrataError(f"{self.path} was cut off after it was opened; load the model again")
        if now.st_mtime_ns != self._opened.st_mtime_ns:
            raise StrataError(f"{self.path} was changed after it was opened; load the model again")
        if not complete:
            raise StrataError(f"cannot read {self.path}: some of its bytes did not arrive")


@contextlib.contextmanager
def listing_files() -> Iterator[list[LocalFile]]:
    """The files that this thread opens within the block, in their order."""
    files: list[LocalFile] = []
    token = _LISTED.set(files)
    try:
        yield files
    finally:
        _LISTED.reset(token)


class _RowCopier(threading.local):
    """Has Linux copy rows out of a memory map, by writing them to a file in memory and reading that back.

    A page that has left the mapped file then fails the system call. Read directly, it would kill the process with
    SIGBUS; and a `pread` for each row takes ten times as long.
    """

    def __init__(self) -> None:
        self._vectors = np.empty((_ROWS_IN_A_CALL, 2), np.int64)  # struct iovec
        self._vectors_address = self._vectors.ctypes.data
        self._scratch = memory_file()
        weakref.finalize(self._vectors, os.close, self._scratch)  # when this thread ends

    def copy(self, addresses: np.ndarray, out: np.ndarray) -> int:
        """Returns the number of bytes copied, or -1."""
        rows, row_bytes = out.shape
        self._vectors[:rows, 0] = addresses
        self._vectors[:rows, 1] = row_bytes
        written = _pwritev(self._scratch, self._vectors_address, rows, 0)
        os.preadv(self._scratch, [out.data], 0)
        return written


_copier = _RowCopier()
