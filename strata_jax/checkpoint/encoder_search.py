"""Finds a model's picture encoder when the user names none.

Whoever wants only text should not be stopped by a stray file. So a failed search is a warning, and its cause is kept
for whoever gives the model a picture.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from strata_jax.checkpoint import companions
from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.contents import Checkpoint, EncoderCheckpoint
from strata_jax.checkpoint.encoder_files import encoder_from_folder, encoder_from_mmproj, encoder_inside
from strata_jax.checkpoint.encoder_layout import encoder_tensors
from strata_jax.checkpoint.gguf_file import GgufFile, read_shards
from strata_jax.checkpoint.storage import Folder, LocalFolder
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)


def with_folder_encoder(checkpoint: Checkpoint, folder: Path, stored: Mapping[str, Tensor]) -> Checkpoint:
    """`stored` has all tensors of a Hugging Face folder."""

    def find() -> EncoderCheckpoint | None:
        return encoder_from_folder(folder, stored, checkpoint) if encoder_tensors(stored) else None

    return _with_found(checkpoint, find, "its folder holds no picture encoder")


def with_gguf_encoder(checkpoint: Checkpoint, folder: Folder, name: str, source: str) -> Checkpoint:
    """The one inside the model's file `name`, or else the one beside it."""

    def find() -> EncoderCheckpoint | None:
        assert isinstance(checkpoint.stored, GgufFile)
        if encoder_tensors(checkpoint.stored.tensors):
            return encoder_inside(checkpoint.stored, checkpoint, source)
        found = _beside(checkpoint, folder, name, source.removesuffix(name))
        if found is None and isinstance(folder, LocalFolder):
            path = folder.path.absolute()
            if path.name.upper().removeprefix("UD-") == companions.quantisation(name):  # a copy of a hub repository
                return _beside(checkpoint, LocalFolder(path.parent), name, f"{path.parent}/")
        return found

    return _with_found(checkpoint, find, "no mmproj file that is named for it lies beside it")


def without_encoder(checkpoint: Checkpoint, fault: Exception) -> Checkpoint:
    cause = f"its picture encoder cannot be used ({fault}); --mmproj names an encoder, or none"
    logger.warning("%s will read only text, as %s", checkpoint.name, cause)
    return dataclasses.replace(checkpoint, encoder=None, why_no_encoder=cause)


def _with_found(checkpoint: Checkpoint, find: Callable[[], EncoderCheckpoint | None], absence: str) -> Checkpoint:
    if not ARCHITECTURES[checkpoint.config.architecture].layers.picture_encoder:
        return checkpoint
    try:
        return dataclasses.replace(checkpoint, encoder=find(), why_no_encoder=f"{absence}; --mmproj names one")
    except (StrataError, OSError) as error:
        return without_encoder(checkpoint, error)


def _beside(target: Checkpoint, folder: Folder, model: str, place: str) -> EncoderCheckpoint | None:
    """`place` is what messages put before a name in the folder."""

    def read(name: str) -> EncoderCheckpoint:
        file = read_shards(folder, name)
        if "general.saved_by" in file.metadata and Path(name).name != companions.encoder_name(model):
            raise StrataError("it was saved with another model, and may have been edited")
        return encoder_from_mmproj(file, target, place + name)

    faults = []
    for alike in companions.encoders_for(model, companions.encoders_among(folder.names())):
        suited = []
        for name in alike:
            try:
                with folder.only_looking():
                    read(name)
                suited.append(name)
            except StrataError as error:
                faults.append(f"{name}: {error}")
        if len(suited) > 1:
            raise StrataError(f"it could be any of {', '.join(suited)}")
        if suited:
            for fault in faults:
                logger.warning("taking the picture encoder %s, and not %s", suited[0], fault)
            return read(suited[0])
    if faults:
        raise StrataError(faults[0])
    return None
