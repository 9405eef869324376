"""GGUF, safetensors and MTP files -> one configuration and one set of named, lazily read tensors. NumPy only."""

from strata_jax.checkpoint.config import (
    AttentionConfig,
    DeltaConfig,
    EncoderConfig,
    HyperConfig,
    IndexerConfig,
    ModelConfig,
    MoeConfig,
    NgramConfig,
)
from strata_jax.checkpoint.contents import Checkpoint, DraftCheckpoint, EncoderCheckpoint, PictureTokens
from strata_jax.checkpoint.description import describe, format_description
from strata_jax.checkpoint.opening import open_checkpoint
from strata_jax.checkpoint.quants import dequantize, quantize
from strata_jax.checkpoint.sidecar import write_draft_head
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.checkpoint.vocabulary import Vocabulary

__all__ = [
    "AttentionConfig",
    "Checkpoint",
    "DeltaConfig",
    "DraftCheckpoint",
    "EncoderCheckpoint",
    "EncoderConfig",
    "HyperConfig",
    "IndexerConfig",
    "ModelConfig",
    "MoeConfig",
    "NgramConfig",
    "PictureTokens",
    "Tensor",
    "Vocabulary",
    "dequantize",
    "describe",
    "format_description",
    "open_checkpoint",
    "quantize",
    "write_draft_head",
]
