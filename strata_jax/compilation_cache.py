"""Repairs JAX's cache of compiled programs.

JAX writes an entry in place and never writes it again, so one that a full disk cut off would stay for good.
"""

import contextlib
import logging
import time
from pathlib import Path

from jax._src.compilation_cache import decompress_executable  # only JAX knows which compression it chose

logger = logging.getLogger(__name__)

_SECONDS_TO_WRITE = 0.5  # an entry younger than this may still be in another process's hands


def drop_damaged_entries(folder: str | Path) -> None:
    """Delete the entries that do not decompress, so that JAX compiles and stores them anew. Each is read only once."""
    stamp = Path(folder, ".checked")  # its time is that of the last check that ran to its end
    started = Path(folder, ".checking")
    checked_until = stamp.stat().st_mtime_ns if stamp.exists() else 0
    with contextlib.suppress(OSError):  # without a stamp, the next start only checks more
        started.touch()
    for entry in Path(folder).glob("*-cache"):
        try:
            if entry.stat().st_ctime_ns >= checked_until and _is_damaged(entry):
                entry.unlink()
                logger.warning("%s was cut off or damaged; compiling that program again", entry)
        except FileNotFoundError:
            continue  # another process was quicker
        except OSError as error:
            logger.warning("cannot check or replace %s: %s", entry, error.strerror)
    with contextlib.suppress(OSError):
        started.replace(stamp)


def _is_damaged(entry: Path) -> bool:
    if _decompresses(entry.read_bytes()):
        return False
    time.sleep(max(0, min(_SECONDS_TO_WRITE, entry.stat().st_mtime + _SECONDS_TO_WRITE - time.time())))
    return not _decompresses(entry.read_bytes())


def _decompresses(data: bytes) -> bool:
    try:
        return bool(decompress_executable(data))
    except Exception:  # each compression library has an error class of its own
        return False
