"""Fitting an MTP layer to its model: shapes, the shared embedding and head, and the draft vocabulary."""

import contextlib
import re
from collections import Counter
from pathlib import Path

import numpy as np

from strata_jax.checkpoint import layout, views
from strata_jax.checkpoint.contents import Checkpoint, DraftCheckpoint, DraftLayer
from strata_jax.errors import StrataError
from strata_jax.files import decode_text


def attach_draft(
    target: Checkpoint, layer: DraftLayer, token_ids: list[int] | None = None, head_type: str | None = None
) -> DraftCheckpoint:
    """`token_ids` replaces the layer's own draft vocabulary; `head_type` requantises the head's rows."""
    config, trunk, tensors = target.config, target.tensors, dict(layer.tensors)
    embedding = tensors.pop("nextn.embed_tokens", trunk["token_embd"])
    head = tensors.pop("nextn.shared_head_head", trunk.get("output", trunk["token_embd"]))
    if "output_norm" in trunk:
        tensors.setdefault("nextn.shared_head_norm", trunk["output_norm"])
    sparse = config.indexer is not None and "indexer.q_proj" in tensors and not layer.dense
    own_subset = layer.token_ids is not None and head.shape[0] == len(layer.token_ids) != config.vocab
    try:
        tensors = layout.checked_draft(tensors, config, sparse)
        layout.check_shape("nextn.embed_tokens", embedding, (config.vocab, config.width))
        layout.check_shape(
            "nextn.shared_head_head", head, (head.shape[0] if own_subset else config.vocab, config.width)
        )
    except StrataError as error:
        raise StrataError(f"the draft head is incomplete or was made for another model: {error}") from error
    if own_subset and token_ids is not None:
        raise StrataError("this draft head has output rows of its own, so --draft-vocab cannot choose others")
    ids = layer.token_ids if token_ids is None else token_ids
    token_map = None if ids is None else checked_token_ids(ids, config.vocab)
    if token_map is not None and not own_subset:
        head = views.subset_rows(head, token_map)
    if head_type:
        head = views.convert(head, head_type)
    return DraftCheckpoint(tensors, sparse, embedding, head, token_map, layer.source)


def read_token_ids(path: Path) -> list[int]:
    """A draft vocabulary: ids as text, or bare little-endian int32."""
    data = path.read_bytes()
    with contextlib.suppress(ValueError):
        words = re.findall(r"[^\s,\[\]]+", decode_text(data))
        if all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
            return [int(word) for word in words]
    if len(data) % 4 or 0 not in data:  # the top byte of any token id is 0
        raise StrataError("the draft vocabulary is neither a text list of token ids nor an array of int32")
    return np.frombuffer(data, "<i4").tolist()


def checked_token_ids(ids: list[int], vocab: int) -> np.ndarray:
    if not ids:
        raise StrataError("the draft vocabulary is empty")
    if outside := [i for i in ids if not 0 <= i < vocab]:
        raise StrataError(f"the draft vocabulary has the id {outside[0]}, out of range for a model of {vocab} tokens")
    token, count = Counter(ids).most_common(1)[0]
    if count > 1:
        raise StrataError(f"the draft vocabulary repeats the id {token}")
    return np.array(ids, np.int32)
