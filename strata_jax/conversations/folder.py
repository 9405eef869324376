"""The files under `--reuse-dir`. Other processes may add and remove them at any time.

An entry is an uncompressed ZIP archive, so each of its parts has a checksum. Its comment repeats its name.
"""

import contextlib
import logging
import os
import re
import shutil
import tempfile
import time
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from strata_jax.errors import StrataError
from strata_jax.files import PathLike, user_path

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SUBFOLDER = "strata-jax-conversations"  # so that a folder which holds other files can keep its mode

_OUR_NAME = re.compile(r"[0-9a-f]{64}\.(page|digest|\d+\.snapshot)(\.\w+\.partial)?")
_MOST_BY_DEFAULT = 32 << 30
_SECONDS_TO_WRITE = 600  # a partial file that is older has lost its writer
_BYTES_AROUND_A_PART = 512  # at most, for ZIP's headers and the names


class _File(NamedTuple):
    last_used: float
    name: str
    size: int


def _make_private(given: Path) -> Path:
    given.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(given.iterdir()) and given.stat().st_uid == os.geteuid():
        given.chmod(0o700)
    path = given / SUBFOLDER
    path.mkdir(mode=0o700, exist_ok=True)
    if path.lstat().st_uid != os.geteuid():
        raise StrataError(f"--reuse-dir: {path} belongs to another user; name a folder of your own")
    path.chmod(0o700)
    if path.stat().st_mode & 0o077:
        raise StrataError(f"--reuse-dir: the file system of {path} cannot keep it from other users; name another")
    return path.resolve()


def bytes_to_store(part_sizes: Iterable[int]) -> int:
    return sum(size + _BYTES_AROUND_A_PART for size in part_sizes)


class Folder:
    """A cache of named entries, which evicts the one that was used longest ago. Any thread may use it."""

    def __init__(self, path: PathLike, limit: int | str) -> None:
        """`limit` is in bytes, or auto."""
        try:
            self.path = _make_private(user_path(path))
            room = shutil.disk_usage(self.path).free + sum(file.size for file in self._files())
        except OSError as error:
            raise StrataError(f"--reuse-dir {path}: {error.strerror}") from error
        self.limit = limit if isinstance(limit, int) else min(_MOST_BY_DEFAULT, room // 2)
        self.can_write = True
        self.names: set[str] = set()  # as far as this process knows
        self.write({})  # the limit may be lower than at the last start
        self.refresh()

    def refresh(self) -> None:
        try:
            self.names = set(filter(_OUR_NAME.fullmatch, os.listdir(self.path)))
        except OSError:  # the next write reports it
            self.names = set()

    def read(self, name: str, sizes: Mapping[str, int]) -> dict[str, bytes] | None:
        """The entry's parts, which must have these sizes. None if it is gone or damaged."""
        try:
            with zipfile.ZipFile(self.path / name) as archive:
                listed = {part.filename: part.file_size for part in archive.infolist()}
                if archive.comment != name.encode() or listed != sizes:
                    raise zipfile.BadZipFile("it is not what its name says")
                return {part: archive.read(part) for part in sizes}
        except FileNotFoundError:
            self.names.discard(name)
        except Exception as error:  # zipfile has many kinds of error for a damaged header
            logger.warning("dropped %s, which is damaged: %s", self.path / name, str(error))
            self._remove(name)
        return None

    def write(self, entries: Mapping[str, Mapping[str, bytes | memoryview]]) -> None:
        """The first failure turns writing off."""
        if not self.can_write:
            return
        try:
            self._make_room(bytes_to_store(len(part) for parts in entries.values() for part in parts.values()))
            for name, parts in entries.items():
                self._write_one(name, parts)
        except OSError as error:
            self.can_write = False
            logger.warning("conversations are no longer saved, as %s cannot be written: %s", self.path, error.strerror)

    def _write_one(self, name: str, parts: Mapping[str, bytes | memoryview]) -> None:
        """Without fsync: what a power cut tears fails its checksum."""
        descriptor, partial = tempfile.mkstemp(".partial", f"{name}.", self.path)  # with mode 0600
        try:
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                archive.comment = name.encode()
                for part, data in parts.items():
                    archive.writestr(part, data)
            os.replace(partial, self.path / name)
            self.names.add(name)
        finally:
            Path(partial).unlink(missing_ok=True)

    def mark(self, name: str, *, last_used: float) -> None:
        with contextlib.suppress(OSError):  # it is not written yet, or has been evicted
            os.utime(self.path / name, (last_used, last_used))

    # Evicting

    def _files(self) -> list[_File]:
        files = []
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                if _OUR_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    files.append(_File(entry.stat().st_mtime, entry.name, entry.stat().st_size))
        return files

    def _remove(self, name: str) -> None:
        self.names.discard(name)
        with contextlib.suppress(OSError):
            (self.path / name).unlink()

    def _make_room(self, needed: int) -> None:
        """Digests of weights stay, as they are tiny and slow to make."""
        files = sorted(self._files())
        excess = sum(file.size for file in files) + needed - self.limit
        for file in files:
            if file.name.endswith(".partial"):
                evicted = file.last_used < time.time() - _SECONDS_TO_WRITE
            else:
                evicted = excess > 0 and not file.name.endswith(".digest")
            if evicted:
                self._remove(file.name)
                excess -= file.size
