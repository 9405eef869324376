"""A GGUF's tensors under one spelling for every architecture and converter."""

import logging
import re
from collections.abc import Mapping

import numpy as np

from strata_jax.checkpoint import layout, quants, views
from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.config import AttentionConfig, ModelConfig
from strata_jax.checkpoint.encoder_layout import ENCODER_PREFIXES
from strata_jax.checkpoint.fused import unfused
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)

_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_IN_THE_CONFIG = ("rope_freqs.weight", f"{layout.TABLE}.scale")


def layer_of(name: str) -> int:
    """-1 for a tensor outside the blocks."""
    block = _BLOCK.match(name)
    return int(block[1]) if block else -1


def normalise(stored: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Scaled, unfused, and with RoPE pairs half a head apart."""
    form = ARCHITECTURES[config.architecture].gguf
    assert form
    wanted = {name: each for name, each in stored.items() if name not in _IN_THE_CONFIG}
    out: dict[str, Tensor] = {}
    for full_name, tensor in _with_scales(wanted).items():
        if full_name.startswith(ENCODER_PREFIXES):  # Ollama keeps the picture encoder in the model's file
            continue
        layer = layer_of(full_name)
        prefix = f"blk.{layer}." if layer >= 0 else ""
        name = full_name.removeprefix(prefix).removesuffix(".weight")
        recurrent = 0 <= layer < config.layers and config.recurrent[layer]
        for part_name, part in unfused(form.renames.get(name, name), tensor, config, recurrent).items():
            if prefix + part_name in out:
                raise StrataError(f"tensor {prefix}{part_name} is stored twice, once as {full_name}")
            if form.adjacent_rope_pairs and part_name in ("attn_q", "attn_k"):
                part = _separate_rope_pairs(part, config.attention)
            out[prefix + part_name] = part
    return out


def _with_scales(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """NVFP4 and FP8 matrices come with a scale, one for each expert.

    Their `input_scale` is the range to which other engines quantise activations. We keep activations as floats.
    """
    out = dict(stored)
    widened = 0
    for name, tensor in stored.items():
        if not name.endswith(".weight") or name == f"{layout.TABLE}.weight":
            continue
        stem = name.removesuffix(".weight")
        out.pop(f"{stem}.input_scale", None)
        if scale := out.pop(f"{stem}.scale", None):
            out[name] = views.scaled(tensor, _scales(f"{stem}.scale", scale, tensor))
        elif tensor.type == quants.FP8:
            out[name] = views.convert(tensor, "F16")
        widened += out[name].type == "F16" != tensor.type
    if widened:
        logger.info("%d matrices that are FP8 or have a scale are held as F16", widened)
    return out


def _scales(name: str, scale: Tensor, weights: Tensor) -> np.ndarray:
    if scale.shape != (1,):
        layout.check_shape(name, scale, weights.shape[:-2] or (1,))
    values = scale.values()
    if not np.isfinite(values).all():
        raise StrataError(f"tensor {name} holds values that are not numbers")
    return values


def _separate_rope_pairs(tensor: Tensor, attention: AttentionConfig) -> Tensor:
    head_dim, rope_dims = attention.head_dim, attention.rope_dims

    def source(rows: np.ndarray) -> np.ndarray:
        order = np.r_[0:rope_dims:2, 1:rope_dims:2, rope_dims:head_dim]
        return rows - rows % head_dim + order[rows % head_dim]

    return views.pick_rows(tensor, tensor.shape[:-1], source)
