"""GGUF metadata -> ModelConfig."""

import dataclasses
import logging
import math
from collections.abc import Mapping

import numpy as np

from strata_jax.checkpoint import layout, rope
from strata_jax.checkpoint.architectures import Architecture
from strata_jax.checkpoint.config import (
    AttentionConfig,
    DeltaConfig,
    HyperConfig,
    IndexerConfig,
    ModelConfig,
    MoeConfig,
    NgramConfig,
)
from strata_jax.checkpoint.fields import MAX_LAYERS, Fields
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

logger = logging.getLogger(__name__)


def config_from_gguf(architecture: Architecture, metadata: Fields, tensors: Mapping[str, Tensor]) -> ModelConfig:
    assert architecture.gguf
    if "token_embd.weight" not in tensors:
        raise StrataError("tensor token_embd is missing")
    keys, kinds = metadata.under(f"{architecture.name}."), architecture.layers
    for key, value in architecture.gguf.required.items():
        keys.only(key, value)
    width = keys.integer("embedding_length")
    blocks = keys.integer("block_count", high=MAX_LAYERS)
    layers = blocks - keys.integer("nextn_predict_layers", 0, low=0, high=blocks - 1)
    recurrent = _recurrent_layers(keys, layers) if kinds.delta_gate else (False,) * layers
    hyper = None
    if kinds.hyper_connections:
        hyper = HyperConfig(keys.integer("hyper_connection.count"), keys.integer("hyper_connection.low_rank"))
    keys.only("embedding_length_out", 0, width * (hyper.streams if hyper else 1))
    indexer, sparse = None, (False,) * layers
    if kinds.index_block:
        indexer, sparse = _indexer(keys, tensors, recurrent, kinds.index_block)
    attention, scaled_context = _attention(keys, architecture, tensors.get("rope_freqs.weight"))
    moe = _moe(keys, architecture)
    config = ModelConfig(
        architecture=architecture.name,
        vocab=tensors["token_embd.weight"].shape[0],
        width=width,
        context_length=max(keys.integer("context_length", high=1 << 31), scaled_context),
        eps=keys.number("attention.layer_norm_rms_epsilon"),
        recurrent=recurrent,
        sparse=sparse,
        attention=attention,
        ffn_width=0 if moe else _size(keys, "feed_forward_length"),
        delta=_delta(keys.under("ssm."), architecture) if kinds.delta_gate else None,
        moe=moe,
        hyper=hyper,
        indexer=indexer,
        ngram=_ngram(keys, tensors) if kinds.ngram_table and keys.get("ple.layers") else None,
        embedding_scale=keys.number("embedding_scale", 1.0),
        residual_scale=keys.number("residual_scale", 1.0),
        logit_scale=1 / keys.number("logit_scale", 1.0),
    )
    return layout.check_config(config)


def _size(keys: Fields, key: str, default: int | None = None) -> int:
    """One number, or one for each layer, with 0 where a layer has no such part."""
    if not isinstance(keys.get(key), list):
        return keys.integer(key, default)
    sizes = set(keys.items(key, int)) - {0}
    if len(sizes) != 1:
        raise StrataError(f"{keys.prefix}{key} gives the layers the sizes {sorted(sizes)[:8]}; only one is supported")
    return Fields({keys.prefix + key: sizes.pop()}, keys.prefix).integer(key)


def _per_layer(keys: Fields, key: str, layers: int) -> list[int]:
    """One value for all, or a list, which may go on to describe the MTP block."""
    if isinstance(keys.get(key), int):
        return [keys.get(key)] * layers
    values = keys.items(key, int, bool)
    if len(values) < layers:
        raise StrataError(f"{keys.prefix}{key} has {len(values)} entries for {layers} layers")
    return values[:layers]


def _recurrent_layers(keys: Fields, layers: int) -> tuple[bool, ...]:
    if "attention.recurrent_layers" in keys:
        return tuple(map(bool, _per_layer(keys, "attention.recurrent_layers", layers)))
    kv_heads = keys.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and 0 in kv_heads:  # Ollama's way to say it
        return tuple(heads == 0 for heads in _per_layer(keys, "attention.head_count_kv", layers))
    interval = keys.integer("full_attention_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _attention(keys: Fields, architecture: Architecture, rope_freqs: Tensor | None) -> tuple[AttentionConfig, int]:
    """Also returns the context that RoPE's scaling reaches."""
    heads = _size(keys, "attention.head_count")
    head_dim = keys.integer("attention.key_length", max(1, keys.integer("embedding_length") // heads))
    keys.only("attention.value_length", head_dim)
    rope_dims = keys.integer("rope.dimension_count", head_dim)
    base = keys.number("rope.freq_base", 10000.0)
    scaling = _rope_scaling(keys, rope_dims, base)
    if rope_freqs:
        layout.check_shape("rope_freqs", rope_freqs, scaling.divisors.shape)
        scaling = dataclasses.replace(scaling, divisors=scaling.divisors * _positive("rope_freqs", rope_freqs))
    attention = AttentionConfig(
        heads=heads,
        kv_heads=_size(keys, "attention.head_count_kv", heads),
        head_dim=head_dim,
        scale=keys.number("attention.scale", head_dim**-0.5),
        rope_dims=rope_dims,
        rope_base=base,
        rope_divisors=scaling.static_divisors,
        gated=architecture.layers.gated_attention,
        qk_norm=architecture.layers.qk_norm,
        rope_magnitude=scaling.magnitude * keys.number("rope.scaling.attn_factor", 1.0),
    )
    if architecture.layers.picture_encoder:  # the later keys are Ollama's
        sections = rope.sections(keys, "rope.dimension_sections", "rope.mrope_section", "mrope_sections")
        attention = dataclasses.replace(attention, rope_sections=sections)
    return attention, scaling.context_length


def _rope_scaling(keys: Fields, dims: int, base: float) -> rope.Scaling:
    scaling = keys.under("rope.scaling.")
    scaling.only("type", "none", "linear", "yarn")
    factor_key = "rope.scaling.factor" if "factor" in scaling else "rope.scale_linear"
    unscaled = scaling.get("type") == "none" or keys.get(factor_key) == 0
    factor = 1.0 if unscaled else keys.number(factor_key, 1.0)
    if scaling.get("type") != "yarn":
        return rope.linear(dims, factor)
    magnitude = rope.yarn_magnitude(factor)
    # The converter writes two settings under this key: one replaces the magnitude, and the other multiplies it.
    if not math.isclose(scaling.number("yarn_attn_factor", magnitude), magnitude, rel_tol=1e-4):
        scaling.only("yarn_attn_factor")
    return rope.yarn(
        dims,
        base,
        factor,
        scaling.integer("original_context_length", keys.integer("context_length", high=1 << 31), high=1 << 31),
        beta_fast=scaling.number("yarn_beta_fast", 32.0),
        beta_slow=scaling.number("yarn_beta_slow", 1.0),
        truncate=scaling.switch("yarn_truncate", True),
        magnitude=magnitude,
    )


def _positive(name: str, tensor: Tensor) -> np.ndarray:
    values = tensor.values()
    if not (np.isfinite(values) & (values > 0)).all():
        raise StrataError(f"tensor {name} holds values that are not positive numbers")
    return values


def _delta(keys: Fields, architecture: Architecture) -> DeltaConfig:
    value_heads = keys.integer("time_step_rank")  # despite the name
    return DeltaConfig(
        key_heads=keys.integer("group_count"),
        value_heads=value_heads,
        key_dim=keys.integer("state_size"),
        value_dim=keys.integer("inner_size", low=value_heads) // value_heads,
        conv_taps=keys.integer("conv_kernel"),
        sigmoid_gate=architecture.layers.delta_gate == "sigmoid",
        grouped=not keys.switch("v_head_reordered", not architecture.layers.grouped_value_heads),
    )


def _moe(keys: Fields, architecture: Architecture) -> MoeConfig | None:
    assert architecture.gguf
    experts = keys.integer("expert_count", 0, low=0)
    if not experts:
        return None
    shared_width = 0
    if architecture.layers.feed_forward == "experts and shared":
        shared_width = _size(keys, "expert_shared_feed_forward_length")
    else:
        keys.only("expert_shared_feed_forward_length", 0)
    width = _size(keys, architecture.gguf.expert_width_key)
    return MoeConfig(experts, _size(keys, "expert_used_count"), width, shared_width)


def _indexer(
    keys: Fields, tensors: Mapping[str, Tensor], recurrent: tuple[bool, ...], usual_block: int
) -> tuple[IndexerConfig | None, tuple[bool, ...]]:
    """Also returns which layers use it: all that have its tensors, as llama.cpp's converter may give them ratio 0."""
    key, layers = "attention.compress_ratios", len(recurrent)
    ratios = _per_layer(keys, key, layers) if key in keys else [0] * layers
    attending = [layer for layer in range(layers) if not recurrent[layer]]
    sparse = [layer for layer in attending if ratios[layer] > 0 or f"blk.{layer}.indexer.q_proj.weight" in tensors]
    if len(sparse) < len(attending):
        logger.warning("%d attention layers have no indexer: they will attend densely", len(attending) - len(sparse))
    if not sparse:
        return None, (False,) * layers
    blocks = {ratios[layer] for layer in sparse if ratios[layer] > 0}
    if len(blocks) > 1:
        raise StrataError(f"{key} mixes the block sizes {sorted(blocks)}, which is not supported")
    block = blocks.pop() if blocks else usual_block
    if any(ratios[layer] != block for layer in sparse):
        logger.warning("%s is 0 for layers that have an indexer; using the architecture's ratio, %d", key, block)
    sizes = keys.under("attention.indexer.")
    indexer = IndexerConfig(sizes.integer("head_count"), sizes.integer("key_length"), block, sizes.integer("top_k"))
    return indexer, tuple(layer in sparse for layer in range(layers))


def _ngram(keys: Fields, tensors: Mapping[str, Tensor]) -> NgramConfig:
    ple = keys.under("ple.")
    layers = ple.items("layers", int)
    ple.only("layers", layers[:1])
    table_scale = 1.0
    if scale := tensors.get(f"{layout.TABLE}.scale"):
        layout.check_shape(f"{layout.TABLE}.scale", scale, (1,))
        table_scale = _positive(f"{layout.TABLE}.scale", scale).item()
    return NgramConfig(
        layer=layers[0],
        size=ple.integer("ngram_size", low=2),
        heads_per_ngram=ple.integer("heads_per_ngram"),
        row_width=keys.integer("embedding_length_per_layer_input"),
        conv_taps=ple.integer("conv_kernel"),
        reset_token=ple.integer("eos_token_id", low=0),
        multipliers=tuple(ple.items("layer_multipliers", int)),
        head_sizes=tuple(ple.items("head_vocab_sizes", int)),
        head_offsets=tuple(ple.items("head_offsets", int)),
        table_scale=table_scale,
    )
