"""The experts' prepared copy: a file for each layer, from which a read lands in RAM as the kernels want it.

A file has a record for each expert, padded to whole blocks of the disk, and then a 64-bit checksum of each part
of each record. Its name holds a hash of all that its contents follow from, so one that was made from another pack is
never opened.
"""

import contextlib
import errno
import fcntl
import hashlib
import logging
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from strata_jax.checkpoint import Checkpoint, Tensor
from strata_jax.errors import StrataError
from strata_jax.files import OWN_FILE, atomic_path, cache_folder, user_path
from strata_jax.model.weights import InMemory, Pending
from strata_jax.sizes import format_size

logger = logging.getLogger(__name__)

VERSION = 2  # of this format, and of the layout of tiles
BLOCK = 4096  # bytes. A read that passes the page cache must begin and end at a multiple, in the file and in RAM.
PARTS = 4  # of a record, which threads can read and check side by side
_CHECKSUM = np.dtype("<u8")

type Pieces = Iterable[tuple[int, Any]]  # runs of a layer's experts, each with the number of its first


def record_bytes(words: int) -> int:
    return BLOCK * math.ceil(4 * words / BLOCK)


def file_bytes(experts: int, words: int) -> int:
    return experts * (record_bytes(words) + PARTS * _CHECKSUM.itemsize)


def choose_folder(checkpoint: Checkpoint, given: str | os.PathLike[str] | None) -> Path:
    """By default beside the pack, whose disk is likely the large one. The hub's cache is not ours to write in."""
    name = checkpoint.name.replace(os.sep, "-") + ".experts"
    if given is not None:
        return user_path(given).absolute() / name
    packs = (file.local.path.absolute().parent for file in checkpoint.tensors["token_embd"].files if file.local)
    for folder in packs:
        if os.access(folder, os.W_OK) and not any(part.startswith("models--") for part in folder.parts):
            return folder / name
    return cache_folder() / name


class LayerSource(NamedTuple):
    """What one file is made from."""

    number: int  # of the layer. The draft head's follows the model's.
    experts: Pending
    beside: Mapping[str, Tensor]  # all tensors of its model or draft head, as another's scales may be folded in

    @property
    def nbytes(self) -> int:
        return file_bytes(*self.experts.shape)

    @property
    def name(self) -> str | None:
        """None for experts that come from no file, as an edited model's do."""
        if isinstance(self.experts, InMemory) or not all(tensor.files for tensor in self.experts.tensors):
            return None
        files = {file.local for tensor in self.beside.values() for file in tensor.files}
        types = [tensor.type for tensor in self.experts.tensors]
        origin = VERSION, sorted(file.version for file in files if file), types, self.experts.layouts
        return f"layer-{self.number}-{hashlib.sha256(repr(origin).encode()).hexdigest()[:16]}.experts"


def _part_starts(words: int) -> list[int]:
    """In bytes, and then the record's end. A small record's last parts are empty."""
    size = record_bytes(words)
    part_bytes = BLOCK * math.ceil(size / BLOCK / PARTS)
    return [min(size, part * part_bytes) for part in range(PARTS + 1)]


def _checksums(values: memoryview, starts: list[int], name: str, expert: int, parts: range) -> list[int]:
    """`values` are an expert's bytes. The seed makes a record wrong in any other place."""
    seed = xxhash.xxh3_64_intdigest(f"{name} {expert}".encode())
    return [xxhash.xxh3_64_intdigest(values[starts[part] : starts[part + 1]], seed=seed) for part in parts]


def _write(file: BinaryIO, name: str, shape: tuple[int, ...], pieces: Pieces) -> None:
    count, words = shape
    checksums, starts = np.zeros((count, PARTS), _CHECKSUM), _part_starts(words)
    for first, piece in pieces:
        for expert, values in enumerate(np.ascontiguousarray(piece), first):
            checksums[expert] = _checksums(values.view(np.uint8).data, starts, name, expert, range(PARTS))
            file.seek(expert * record_bytes(words))
            file.write(values.data)
    file.seek(count * record_bytes(words))
    file.write(checksums.data)
    file.flush()
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # RAM is short, or there would be no such file


class PreparedLayer:
    """An open file. Removing or replacing it changes nothing; writing into it is noticed at the next read there."""

    def __init__(self, file: BinaryIO, path: Path, shape: tuple[int, ...]) -> None:
        self.path, (count, self._words) = path, shape
        self._name, self._starts = path.name, _part_starts(self._words)
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        listed = os.pread(self._descriptor, count * PARTS * _CHECKSUM.itemsize, count * record_bytes(self._words))
        self._checksums = np.frombuffer(listed, _CHECKSUM).reshape(count, PARTS).tolist()
        self.is_direct = self._pass_page_cache()

    def _pass_page_cache(self) -> bool:
        """Some file systems refuse the flag, and others only a read with it."""
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.preadv(self._descriptor, [mmap.mmap(-1, BLOCK)], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
            return False
        return True

    def read(self, expert: int, memory: memoryview, parts: range = range(PARTS)) -> None:
        """`memory` is bytes from a multiple of `BLOCK` on, where the record is to begin. Thread-safe.

        A step waits for this, and threads take turns to run its Python. So it makes no NumPy calls.
        """
        done, end, record_start = self._starts[parts.start], self._starts[parts.stop], expert * self._starts[PARTS]
        try:
            while done < end:
                arrived = os.preadv(self._descriptor, [memory[done:end]], record_start + done)
                if arrived < BLOCK:
                    raise self._damaged("was cut off")
                done += arrived - arrived % BLOCK
        except OSError as error:
            raise StrataError(f"cannot read {self.path}: {error.strerror}; load the model again") from error
        found = _checksums(memory[: 4 * self._words], self._starts, self._name, expert, parts)
        if found != self._checksums[expert][parts.start : parts.stop]:
            raise self._damaged("is damaged")

    def _damaged(self, how: str) -> StrataError:
        try:
            self.path.unlink(missing_ok=True)
        except OSError:
            return StrataError(f"{self.path} {how}; remove it and load the model again, which makes a new one")
        return StrataError(f"{self.path} {how}, and has been removed; load the model again, which makes a new one")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Another process that wants the same files waits, and then finds them."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _is_there(folder: Path, source: LayerSource) -> bool:
    return bool(source.name and (folder / source.name).is_file()) and (
        (folder / str(source.name)).stat().st_size == source.nbytes
    )


def _make_room(folder: Path, missing: list[LayerSource]) -> None:
    for source in (each for each in missing if each.name):
        for pattern in (f"layer-{source.number}-*.experts", f".layer-{source.number}-*.experts"):
            for stale in folder.glob(pattern):  # from an earlier pack, cut off, or half written
                stale.unlink()
    needed, free = sum(source.nbytes for source in missing), shutil.disk_usage(folder).free
    if needed > free:
        raise StrataError(
            f"RAM cannot hold all experts, and their prepared copy needs {format_size(needed)} more in {folder}, "
            f"where {format_size(free)} are free; make room, or name another folder with --expert-dir"
        )
    logger.warning(
        "RAM cannot hold all experts, so %s of them are being prepared in %s. You may delete that folder at any time",
        format_size(needed),
        folder,
    )


def prepare(
    folder: Path, sources: list[LayerSource], convert: Callable[[list[Pending]], Iterable[Pieces]]
) -> dict[int, PreparedLayer]:
    """Open each layer's file, after making those that are missing. `convert` reads those layers from the pack."""
    layers: dict[int, PreparedLayer] = {}
    try:
        with _locked(folder):
            missing = [source for source in sources if not _is_there(folder, source)]
            if missing:
                _make_room(folder, missing)
            for source, pieces in zip(missing, convert([each.experts for each in missing]), strict=True):
                if name := source.name:
                    with atomic_path(folder / name, OWN_FILE) as temporary, temporary.open("wb") as file:
                        _write(file, name, source.experts.shape, pieces)
                    continue
                path = folder / f"layer-{source.number} (unnamed)"
                with tempfile.TemporaryFile(dir=folder) as file:  # it goes when the engine does
                    _write(file, path.name, source.experts.shape, pieces)
                    layers[source.number] = PreparedLayer(file, path, source.experts.shape)
            for source in sources:
                if name := source.name:
                    with (folder / name).open("rb") as file:
                        layers[source.number] = PreparedLayer(file, folder / name, source.experts.shape)
    except OSError as error:
        where = error.filename or folder
        raise StrataError(f"cannot prepare experts in {where}: {error.strerror}; --expert-dir names another") from error
    if not all(layer.is_direct for layer in layers.values()):
        logger.info("the file system of %s has no direct reads, so experts pass through the page cache", folder)
    return layers
