"""Times a disk, for figures that are stated relative to its speed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

_PIECE_BYTES = 64 << 20


def _drop_from_page_cache(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(files: Sequence[Path]) -> float:
    """From the disk itself, one after another."""
    _drop_from_page_cache(files)
    piece, began = bytearray(_PIECE_BYTES), time.perf_counter()
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(piece):
                pass
    seconds = time.perf_counter() - began
    _drop_from_page_cache(files)
    return seconds
