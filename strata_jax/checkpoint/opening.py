"""From what the user names to a checked Checkpoint. Headers are read; weights stay where they are."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.adapter import read_adapter
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer, EncoderCheckpoint
from strata_jax.checkpoint.draft import attach_draft, checked_token_ids, read_token_ids
from strata_jax.checkpoint.encoder_files import encoder_from_mmproj
from strata_jax.checkpoint.encoder_search import without_encoder
from strata_jax.checkpoint.gguf_file import read_gguf
from strata_jax.checkpoint.gguf_model import open_gguf
from strata_jax.checkpoint.hf_model import open_folder
from strata_jax.checkpoint.hub_names import HubName
from strata_jax.checkpoint.sidecar import packaged_head, read_sidecar
from strata_jax.checkpoint.storage import LocalFolder
from strata_jax.errors import StrataError
from strata_jax.files import user_path

if TYPE_CHECKING:
    from strata_jax.checkpoint.hub_model import HubSession

type PathLike = str | os.PathLike[str]

_QUANTIZE = {"q8_0": "Q8_0", "q4_0": "Q4_0", "none": None}


def open_checkpoint(
    model: PathLike,
    *,
    quantize: str = "none",
    mtp: PathLike | None = None,
    draft_vocab: PathLike | None = None,
    draft_head_type: str | None = None,
    download: bool = True,
    lora: PathLike | None = None,
    mmproj: PathLike | None = None,
    before_download: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Open a GGUF (any shard), a Hugging Face folder, or owner/repo, owner/repo:TAG or owner/repo/FILE.gguf on the hub.

    Args:
        quantize: q8_0, q4_0 or none; what safetensors matrices become as they are read.
        mtp: a draft head's file or folder, or "none". By default the model's own, else a packaged one made for it.
        draft_vocab: a file of the token ids that the head may draft.
        draft_head_type: the type that the draft head's output rows are requantised to.
        download: without it, weights stay on the hub, which is enough to describe a model and to plan its memory.
        lora: the folder of an adapter in PEFT's layout.
        mmproj: a picture encoder's GGUF, or "none". By default the model's own, or the one that lies beside it.
        before_download: is shown a checkpoint from the hub, and may raise to refuse it.
    """
    if quantize.lower() not in _QUANTIZE:
        raise StrataError(f"--quantize is {quantize!r}; the choices are {', '.join(_QUANTIZE)}")
    head_type = quants.writable_type(draft_head_type) if draft_head_type else None
    opener = _Opener(model, _QUANTIZE[quantize.lower()], mtp, draft_vocab, head_type, mmproj)
    checkpoint = opener.open()  # whatever the headers can refuse is refused before the download
    if lora is not None:
        checkpoint = _with_adapter(checkpoint, lora, needs_encoder=mmproj is not None)
    if download and opener.uses_hub:
        if before_download:
            before_download(checkpoint)
        with _blaming(model):
            opener.hub.download()
    return checkpoint


def _with_adapter(checkpoint: Checkpoint, lora: PathLike, *, needs_encoder: bool) -> Checkpoint:
    """If only its changes to the encoder cannot be followed, the adapter still serves for text."""
    try:
        return dataclasses.replace(checkpoint, adapter=read_adapter(lora, checkpoint))
    except StrataError as error:
        if checkpoint.encoder is None or needs_encoder:
            raise
        adapter = read_adapter(lora, dataclasses.replace(checkpoint, encoder=None))
        return dataclasses.replace(without_encoder(checkpoint, error), adapter=adapter)


@dataclasses.dataclass
class _Opener:
    model: PathLike
    type: str | None
    mtp: PathLike | None
    draft_vocab: PathLike | None
    head_type: str | None
    mmproj: PathLike | None

    @property
    def uses_hub(self) -> bool:
        return any(map(HubName.parse, (self.model, self.mtp, self.mmproj)))

    @functools.cached_property
    def hub(self) -> "HubSession":
        from strata_jax.checkpoint.hub_model import HubSession  # slow to import, and most runs do not need it

        return HubSession()

    def open(self) -> Checkpoint:
        with _blaming(self.model):
            checkpoint, layer = self._model()
        if self.mmproj == "none":
            checkpoint = dataclasses.replace(checkpoint, why_no_encoder="it was loaded with --mmproj none")
        elif self.mmproj is not None:
            with _blaming(self.mmproj):
                checkpoint = dataclasses.replace(checkpoint, encoder=self._encoder(self.mmproj, checkpoint))
        if self.mtp == "none":
            layer = None
        elif self.mtp is not None:
            with _blaming(self.mtp):
                layer = self._sidecar(self.mtp, checkpoint)
        elif layer is None:
            layer = packaged_head(checkpoint)
        if layer is None:
            if self.draft_vocab is not None or self.head_type:
                raise StrataError("--draft-vocab and --draft-head-type need a draft head, and there is none")
            return checkpoint
        token_ids = None
        if self.draft_vocab is not None:
            with _blaming(self.draft_vocab):
                token_ids = read_token_ids(_existing(self.draft_vocab))
                checked_token_ids(token_ids, checkpoint.config.vocab)
        with _blaming(layer.source):
            return dataclasses.replace(checkpoint, draft=attach_draft(checkpoint, layer, token_ids, self.head_type))

    def _model(self) -> tuple[Checkpoint, DraftLayer | None]:
        find_encoder = self.mmproj is None
        if name := HubName.parse(self.model):
            return self.hub.open_model(name, self.type, with_sidecar=self.mtp is None, find_encoder=find_encoder)
        path = _existing(self.model)
        if path.is_dir():
            return open_folder(path, LocalFolder(path), path.resolve().name, self.type, find_encoder=find_encoder)
        if path.suffix in (".safetensors", ".json"):
            raise StrataError("not a GGUF file; to run a Hugging Face model, name its folder")
        return open_gguf(LocalFolder(path.parent), path.name, str(path), self.type, find_encoder=find_encoder)

    def _encoder(self, mmproj: PathLike, target: Checkpoint) -> EncoderCheckpoint:
        if name := HubName.parse(mmproj):
            return self.hub.open_encoder(name, target)
        path = _existing(mmproj)
        if path.is_dir():
            raise StrataError("this is a folder; --mmproj takes a picture encoder's GGUF")
        return encoder_from_mmproj(read_gguf(path), target, str(path))

    def _sidecar(self, mtp: PathLike, target: Checkpoint) -> DraftLayer:
        if name := HubName.parse(mtp):
            return self.hub.open_draft(name, target)
        return read_sidecar(_existing(mtp), target, self.type)


def _existing(name: PathLike) -> Path:
    """Links stay unresolved: a shard's siblings are found by the name that it was given."""
    if not os.fspath(name) or not os.path.exists(user_path(name)):
        raise StrataError("no such file or folder")
    return user_path(name)


@contextlib.contextmanager
def _blaming(name: PathLike) -> Iterator[None]:
    """Put the name of the file in front of whatever is wrong with it."""
    try:
        yield
    except StrataError as error:
        raise StrataError(f"{name}: {error}") from error
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror or error}") from error
