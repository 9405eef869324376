"""One file of the experts' prepared copy, from which a read lands in RAM as the kernels want it.

It has a record for each expert of a layer, padded to whole blocks of the disk. Then comes a 64-bit checksum of each
part of each record.

Small processes import this, so it needs neither JAX nor NumPy.
"""

import errno
import fcntl
import math
import mmap
import os
import struct
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import xxhash

from strata_jax.errors import StrataError

BLOCK = 4096  # bytes. A read that passes the page cache must begin and end at a multiple, in the file and in RAM.
PARTS = 4  # of a record, which can be read and checked side by side
_CHECKSUMS = struct.Struct(f"<{PARTS}Q")  # of a record


def record_bytes(words: int) -> int:
    return BLOCK * math.ceil(4 * words / BLOCK)


def file_bytes(experts: int, words: int) -> int:
    return experts * (record_bytes(words) + _CHECKSUMS.size)


def _part_starts(words: int) -> list[int]:
    """In bytes, and then the record's end. A small record's last parts are empty."""
    size = record_bytes(words)
    part_bytes = BLOCK * math.ceil(size / BLOCK / PARTS)
    return [min(size, part * part_bytes) for part in range(PARTS + 1)]


def _checksums(values: memoryview, starts: list[int], name: str, expert: int, parts: range) -> tuple[int, ...]:
    """`values` are an expert's bytes. The seed makes a record wrong in any other place."""
    seed = xxhash.xxh3_64_intdigest(f"{name} {expert}".encode())
    return tuple(xxhash.xxh3_64_intdigest(values[starts[part] : starts[part + 1]], seed=seed) for part in parts)


def write_layer(file: BinaryIO, name: str, shape: tuple[int, ...], experts: Iterable[tuple[int, memoryview]]) -> None:
    """`name` is the one that the file will have. `experts` are each one's number and bytes."""
    count, words = shape
    checksums, starts = bytearray(count * _CHECKSUMS.size), _part_starts(words)
    for expert, values in experts:
        own = _checksums(values, starts, name, expert, range(PARTS))
        _CHECKSUMS.pack_into(checksums, expert * _CHECKSUMS.size, *own)
        file.seek(expert * record_bytes(words))
        file.write(values)
    file.seek(count * record_bytes(words))
    file.write(checksums)
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # RAM is short, or there would be no such file


class PreparedLayer:
    """An open file. Removing or replacing it changes nothing; writing into it is noticed at the next read there.

    A pickled copy serves a process that has inherited the `descriptor`.
    """

    def __init__(self, file: BinaryIO, path: Path, shape: tuple[int, ...]) -> None:
        self.path, (count, self._words) = path, shape
        self._starts = _part_starts(self._words)
        self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self._checksums = os.pread(self.descriptor, count * _CHECKSUMS.size, count * record_bytes(self._words))
        self.is_direct = self._pass_page_cache()

    def _pass_page_cache(self) -> bool:
        """Some file systems refuse the flag, and others only a read with it."""
        flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.preadv(self.descriptor, [mmap.mmap(-1, BLOCK)], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags)
            return False
        return True

    def read(self, expert: int, memory: memoryview, parts: range = range(PARTS)) -> None:
        """`memory` is bytes from a multiple of `BLOCK` on, where the record is to begin. Thread-safe."""
        done, end, record_start = self._starts[parts.start], self._starts[parts.stop], expert * self._starts[PARTS]
        try:
            while done < end:
                arrived = os.preadv(self.descriptor, [memory[done:end]], record_start + done)
                if arrived < BLOCK:
                    raise self._damaged("was cut off")
                done += arrived - arrived % BLOCK
        except OSError as error:
            raise StrataError(f"cannot read {self.path}: {error.strerror}; load the model again") from error
        found = _checksums(memory[: 4 * self._words], self._starts, self.path.name, expert, parts)
        if found != _CHECKSUMS.unpack_from(self._checksums, expert * _CHECKSUMS.size)[parts.start : parts.stop]:
            raise self._damaged("is damaged")

    def _damaged(self, how: str) -> StrataError:
        try:
            self.path.unlink(missing_ok=True)
        except OSError:
            return StrataError(f"{self.path} {how}; remove it and load the model again, which makes a new one")
        return StrataError(f"{self.path} {how}, and has been removed; load the model again, which makes a new one")
