"""What an opened model consists of, whatever files it came from."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.config import EncoderConfig, ModelConfig
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.gguf_file import GgufFile
from strata_jax.checkpoint.quants import quantize
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.checkpoint.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class DraftCheckpoint:
    """One MTP layer. `embedding` and `head` are the trunk's own objects when they are shared."""

    tensors: Mapping[str, Tensor] = field(repr=False)  # names without "blk.L."
    sparse: bool  # whether its attention uses the indexer
    embedding: Tensor
    head: Tensor
    token_map: np.ndarray | None = field(repr=False)  # int32: the token of each row of `head`, if it is a subset
    source: str


class PictureTokens(NamedTuple):
    """A picture is written as `start`, then `pad` once for each of its tokens, and `end`."""

    start: int
    pad: int
    end: int


@dataclass(frozen=True, eq=False)
class EncoderCheckpoint:
    """The picture encoder."""

    config: EncoderConfig
    tensors: Mapping[str, Tensor] = field(repr=False)  # llama.cpp's names without ".weight"; see encoder_layout.py
    tokens: PictureTokens
    source: str


class LowRank(NamedTuple):
    """A LoRA adapter of one matrix, which adds `scale * x @ a @ b` to its product."""

    a: Any  # float32[in, rank]
    b: Any  # float32[rank, out]
    scale: float


class StoredFolder(NamedTuple):
    """What saving a Hugging Face model needs besides its trunk."""

    settings: Fields  # from config.json
    draft: Mapping[str, Tensor]  # its own MTP layer, if any; names without "blk.L."


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    config: ModelConfig
    tensors: Mapping[str, Tensor] = field(repr=False)  # GGUF names without ".weight"; see layout.py
    vocabulary: Vocabulary
    draft: DraftCheckpoint | None = None
    sampling: dict[str, float] = field(default_factory=dict)  # the publisher's, as options of `Engine.generate`
    adapter: Mapping[str, LowRank] = field(default_factory=dict, repr=False)  # by the names in `all_tensors`
    stored: GgufFile | StoredFolder | None = field(default=None, repr=False)  # as the files have it, for saving
    encoder: EncoderCheckpoint | None = None
    why_no_encoder: str = "this architecture reads only text"  # for whoever gives the model a picture

    @property
    def all_tensors(self) -> dict[str, Tensor]:
        """The trunk's and the encoder's, whose names differ."""
        return {**self.tensors, **(self.encoder.tensors if self.encoder else {})}

    @property
    def call_format(self) -> str | None:
        """What the model writes inside <tool_call>: "tags" or "json". Models of one architecture differ in that."""
        template = self.vocabulary.tool_template or self.vocabulary.chat_template or ""
        if "<tool_call>" in template:
            return "tags" if "<function=" in template else "json"
        return ARCHITECTURES[self.config.architecture].reply.calls

    @cached_property
    def fingerprint(self) -> str:
        """Geometry and norm weights: no format quantises those, and training changes them."""
        config = self.config
        digest = hashlib.sha256(f"{config.architecture} {config.vocab} {config.width} {config.layers}".encode())
        for name in sorted(self.tensors):
            if name.endswith("_norm"):
                digest.update(quantize(self.tensors[name].values(), "BF16").tobytes())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class DraftLayer:
    """An MTP layer as a file holds it, before it is checked against the model."""

    tensors: dict[str, Tensor]  # names without "blk.L."
    source: str
    dense: bool = False  # the file says not to use the indexer
    token_ids: list[int] | None = None
