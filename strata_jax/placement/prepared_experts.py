"""The experts' prepared copy: a folder with a file for each layer, whose form is in `prepared_layer.py`.

A file's name holds a hash of all that its contents follow from, so one that was made from another pack is never opened.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from strata_jax.checkpoint import Checkpoint, Tensor
from strata_jax.errors import StrataError
from strata_jax.files import OWN_FILE, atomic_path, cache_folder, user_path
from strata_jax.model.weights import InMemory, Pending, Pieces
from strata_jax.placement.prepared_layer import PreparedLayer, file_bytes, write_layer
from strata_jax.sizes import format_size

logger = logging.getLogger(__name__)

VERSION = 2  # of the files' form, and of the layout of tiles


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


def _write(file: BinaryIO, name: str, shape: tuple[int, ...], pieces: Pieces) -> None:
    runs = (enumerate(np.ascontiguousarray(piece).view(np.uint8), first) for first, piece in pieces)
    write_layer(file, name, shape, ((expert, values.data) for run in runs for expert, values in run))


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
