"""From what the user names to a checked Checkpoint. Headers are read; weights stay where they are."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from strata_jax.checkpoint import quants
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer
from strata_jax.checkpoint.draft import attach_draft, checked_token_ids, read_token_ids
from strata_jax.checkpoint.gguf_model import open_gguf
from strata_jax.checkpoint.hf_model import open_folder
from strata_jax.checkpoint.hub import hub_folder, is_hub_id
from strata_jax.checkpoint.sidecar import packaged_head, read_sidecar
from strata_jax.errors import StrataError

type PathLike = str | os.PathLike[str]

_QUANTIZE = {"q8_0": "Q8_0", "q4_0": "Q4_0", "none": None}


def open_checkpoint(
    model: PathLike,
    *,
    quantize: str = "none",
    mtp: PathLike | None = None,
    draft_vocab: PathLike | None = None,
    draft_head_type: str | None = None,
) -> Checkpoint:
    """Open a GGUF (any shard), a Hugging Face folder or a hub id.

    Args:
        quantize: q8_0, q4_0 or none; what safetensors matrices become as they are read.
        mtp: a draft head's file or folder, or "none". By default the model's own, else a packaged one made for it.
        draft_vocab: a file of the token ids that the head may draft.
        draft_head_type: the type that the draft head's output rows are requantised to.
    """
    if quantize.lower() not in _QUANTIZE:
        raise StrataError(f"--quantize is {quantize!r}; the choices are {', '.join(_QUANTIZE)}")
    type = _QUANTIZE[quantize.lower()]
    head_type = quants.writable_type(draft_head_type) if draft_head_type else None
    with _blaming(model):
        checkpoint, layer = _open_model(model, type)
    if mtp == "none":
        layer = None
    elif mtp is not None:
        with _blaming(mtp):
            layer = read_sidecar(_existing(mtp), checkpoint, type)
    elif layer is None:
        layer = packaged_head(checkpoint)
    if layer is None:
        if draft_vocab is not None or head_type:
            raise StrataError("--draft-vocab and --draft-head-type need a draft head, and there is none")
        return checkpoint
    token_ids = None
    if draft_vocab is not None:
        with _blaming(draft_vocab):
            token_ids = read_token_ids(_existing(draft_vocab))
            checked_token_ids(token_ids, checkpoint.config.vocab)
    with _blaming(layer.source):
        return dataclasses.replace(checkpoint, draft=attach_draft(checkpoint, layer, token_ids, head_type))


def _open_model(model: PathLike, type: str | None) -> tuple[Checkpoint, DraftLayer | None]:
    if isinstance(model, str) and not os.path.exists(model) and is_hub_id(model):
        return open_folder(hub_folder(model), model, type)
    path = _existing(model)
    if path.is_dir():
        return open_folder(path, path.resolve().name, type)
    if path.suffix in (".safetensors", ".json"):
        raise StrataError("not a GGUF file; to run a Hugging Face model, name its folder")
    if type:
        raise StrataError("--quantize applies to Hugging Face models; a GGUF keeps the types that it has")
    return open_gguf(path)


def _existing(name: PathLike) -> Path:
    """Links stay unresolved: a shard's siblings are found by the name that it was given."""
    path = os.path.expanduser(name)
    if not os.path.exists(path):
        raise StrataError("no such file or folder")
    return Path(path)


@contextlib.contextmanager
def _blaming(name: PathLike) -> Iterator[None]:
    """Put the name of the file in front of whatever is wrong with it."""
    try:
        yield
    except StrataError as error:
        raise StrataError(f"{name}: {error}") from error
    except OSError as error:
        raise StrataError(f"cannot read {error.filename or name}: {error.strerror or error}") from error
