"""Times a disk, for figures that are stated relative to its speed."""

import os
import time
from collections.abc import Sequence
from pathlib import Path


def _drop_from_page_cache(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def seconds_to_read(files: Sequence[Path]) -> float:
    """From the disk itself, one after another."""
    _drop_from_page_cache(files)
    began = time.perf_counter()
    for path in files:
        path.read_bytes()
    seconds = time.perf_counter() - began
    _drop_from_page_cache(files)
    return seconds
