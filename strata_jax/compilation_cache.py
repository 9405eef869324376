"""Chooses the folder of JAX's cache of compiled programs, and repairs it.

JAX writes an entry in place and never writes it again, so one that a full disk cut off would stay for good.
"""

import contextlib
import logging
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
from jax._src.compilation_cache import compress_executable, decompress_executable  # only JAX knows how
from jax.experimental.compilation_cache import compilation_cache

from strata_jax.errors import StrataError
from strata_jax.files import cache_folder

logger = logging.getLogger(__name__)

_SECONDS_TO_WRITE = 0.5  # an entry younger than this may still be in another process's hands
_FIRST_BYTES = {b"\x78", b"\x28"}  # of zlib and of Zstandard, which JAX uses where it is installed

_repaired: set[Path] = set()  # only a process's first load lists a folder's thousands of entries


def use_compilation_cache(choice: str | os.PathLike[str]) -> None:
    """The setting is JAX's, and so the whole process's. `auto` leaves a folder that was already chosen."""
    if choice == "off":
        return _turn_off()
    already = jax.config.jax_compilation_cache_dir if choice == "auto" else None
    if already and ("://" in already or not jax.config.jax_enable_compilation_cache):  # a bucket has its own rules
        return
    folder = Path(already or cache_folder() / "programs") if choice == "auto" else Path(choice).expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fault = _fault_of(folder)
    except OSError as error:
        if choice != "auto":
            raise StrataError(f"--compilation-cache {folder}: {error.strerror}") from error
        fault = f"it cannot be made ({error.strerror})"
    if fault:
        logger.warning("not using %s for compiled programs: %s; --compilation-cache names another", folder, fault)
        return _turn_off()
    if folder not in _repaired:
        drop_damaged_entries(folder)
        _repaired.add(folder)
    if already:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if choice != "auto":
        jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


def _turn_off() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads these settings once


def _fault_of(folder: Path) -> str | None:
    """Whoever can write there can run code in this process."""
    status = folder.stat()
    shared_with_a_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.getegid()
    if status.st_mode & stat.S_IWOTH or shared_with_a_group:
        return "other users can write there (chmod go-w mends that)"
    if status.st_uid not in (0, os.geteuid()):
        return "it belongs to another user"
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"it cannot be written ({error.strerror})"
    return None


def drop_damaged_entries(folder: str | Path) -> None:
    """Delete the entries that do not decompress, so that JAX compiles and stores them anew. Each is read only once."""
    stamp = Path(folder, ".checked")  # its time is that of the last check that ran to its end
    started = Path(folder, ".checking")
    checked_until = stamp.stat().st_mtime_ns if stamp.exists() else 0
    with contextlib.suppress(OSError):  # without a stamp, the next start only checks more
        started.touch()
    with ThreadPoolExecutor() as checkers:  # a start waits for this
        list(checkers.map(_drop_if_damaged, _entries_changed_since(folder, checked_until)))
    with contextlib.suppress(OSError):
        started.replace(stamp)


def _entries_changed_since(folder: str | Path, time_ns: int) -> Iterator[Path]:
    if not os.path.isdir(folder):  # JAX makes it with the first entry
        return
    with os.scandir(folder) as entries:  # a cache has thousands, and pathlib takes several times as long over them
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith("-cache") and entry.stat().st_ctime_ns >= time_ns:
                    yield Path(entry)


def _drop_if_damaged(entry: Path) -> None:
    try:
        if _is_damaged(entry):
            entry.unlink()
            logger.warning("%s was cut off or damaged; compiling that program again", entry)
    except FileNotFoundError:
        pass  # another process was quicker
    except OSError as error:
        logger.warning("cannot check or replace %s: %s", entry, error.strerror)


def _is_damaged(entry: Path) -> bool:
    data = entry.read_bytes()
    is_of_another_environment = data[:1] in _FIRST_BYTES - {compress_executable(b"")[:1]}
    if is_of_another_environment or _decompresses(data):
        return False
    time.sleep(max(0, min(_SECONDS_TO_WRITE, entry.stat().st_mtime + _SECONDS_TO_WRITE - time.time())))
    return not _decompresses(entry.read_bytes())


def _decompresses(data: bytes) -> bool:
    try:
        return bool(decompress_executable(data))
    except Exception:  # each compression library has an error class of its own
        return False
