"""GGUF metadata -> ModelConfig."""

import logging
from collections.abc import Mapping

import numpy as np

from strata_jax.checkpoint import layout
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

ARCHITECTURES = ("qwen4exp", "qwen35moe", "qwen35", "llama", "granitemoe")


def config_from_gguf(metadata: Fields, tensors: Mapping[str, Tensor]) -> ModelConfig:
    architecture = metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise StrataError(f"unknown architecture {architecture[:80]!r}; supported are {', '.join(ARCHITECTURES)}")
    if "token_embd.weight" not in tensors:
        raise StrataError("tensor token_embd is missing")
    keys, qwen = metadata.under(f"{architecture}."), architecture.startswith("qwen")
    for key in ("attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"):
        keys.only(key, 0)
    blocks = keys.integer("block_count", high=MAX_LAYERS)
    layers = blocks - keys.integer("nextn_predict_layers", 0, low=0, high=blocks - 1)
    recurrent = _recurrent_layers(keys, layers) if qwen else (False,) * layers
    hyper, indexer, sparse = None, None, (False,) * layers
    if architecture == "qwen4exp":
        hyper = HyperConfig(keys.integer("hyper_connection.count"), keys.integer("hyper_connection.low_rank"))
        indexer, sparse = _indexer(keys, recurrent)
    moe = _moe(keys, qwen)
    config = ModelConfig(
        architecture=architecture,
        vocab=tensors["token_embd.weight"].shape[0],
        width=keys.integer("embedding_length"),
        context_length=keys.integer("context_length", high=1 << 31),
        eps=keys.number("attention.layer_norm_rms_epsilon"),
        recurrent=recurrent,
        sparse=sparse,
        attention=_attention(keys, qwen, tensors.get("rope_freqs.weight")),
        ffn_width=0 if moe else keys.integer("feed_forward_length"),
        delta=_delta(keys.under("ssm."), sigmoid_gate=architecture == "qwen4exp") if qwen else None,
        moe=moe,
        hyper=hyper,
        indexer=indexer,
        ngram=_ngram(keys) if hyper and keys.get("ple.layers") else None,
        embedding_scale=keys.number("embedding_scale", 1.0),
        residual_scale=keys.number("residual_scale", 1.0),
        logit_scale=1 / keys.number("logit_scale", 1.0),
    )
    return layout.check_config(config)


def _per_layer(keys: Fields, key: str, layers: int) -> list[int]:
    """Such a list may go on to describe the MTP block."""
    values = keys.items(key, int, bool)
    if len(values) < layers:
        raise StrataError(f"{keys.prefix}{key} has {len(values)} entries for {layers} layers")
    return values[:layers]


def _recurrent_layers(keys: Fields, layers: int) -> tuple[bool, ...]:
    if "attention.recurrent_layers" in keys:
        return tuple(map(bool, _per_layer(keys, "attention.recurrent_layers", layers)))
    interval = keys.integer("full_attention_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _attention(keys: Fields, qwen: bool, rope_freqs: Tensor | None) -> AttentionConfig:
    heads = keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", max(1, keys.integer("embedding_length") // heads))
    keys.only("attention.value_length", head_dim)
    keys.only("rope.scaling.type", "none", "linear")
    keys.only("rope.scaling.attn_factor", 1)
    if keys.prefix == "granitemoe.":
        keys.only("rope.scaling.finetuned", True)  # Granite's switch for RoPE itself
    rope_dims = keys.integer("rope.dimension_count", head_dim)
    divisors = np.ones(rope_dims // 2)
    if rope_freqs:
        layout.check_shape("rope_freqs", rope_freqs, divisors.shape)
        divisors *= rope_freqs.values()
        if not (np.isfinite(divisors) & (divisors > 0)).all():
            raise StrataError("tensor rope_freqs holds values that are not positive numbers")
    if keys.get("rope.scaling.type") != "none":
        divisors *= keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    return AttentionConfig(
        heads=heads,
        kv_heads=keys.integer("attention.head_count_kv", heads),
        head_dim=head_dim,
        scale=keys.number("attention.scale", head_dim**-0.5),
        rope_dims=rope_dims,
        rope_base=keys.number("rope.freq_base", 10000.0),
        rope_divisors=tuple(divisors.tolist()) if (divisors != 1).any() else None,
        gated=qwen,
        qk_norm=qwen,
    )


def _delta(keys: Fields, sigmoid_gate: bool) -> DeltaConfig:
    value_heads = keys.integer("time_step_rank")  # despite the name
    return DeltaConfig(
        key_heads=keys.integer("group_count"),
        value_heads=value_heads,
        key_dim=keys.integer("state_size"),
        value_dim=keys.integer("inner_size", low=value_heads) // value_heads,
        conv_taps=keys.integer("conv_kernel"),
        sigmoid_gate=sigmoid_gate,
    )


def _moe(keys: Fields, qwen: bool) -> MoeConfig | None:
    experts = keys.integer("expert_count", 0, low=0)
    if not experts:
        return None
    keys.only("expert_weights_scale", 0, 1)
    keys.only("expert_weights_norm", True)
    keys.only("expert_gating_func", 1)  # softmax
    if not qwen:
        keys.only("expert_shared_feed_forward_length", 0)  # Granite's shared expert has no gate
    width = keys.integer("expert_feed_forward_length" if qwen else "feed_forward_length")
    shared_width = keys.integer("expert_shared_feed_forward_length") if qwen else 0
    return MoeConfig(experts, keys.integer("expert_used_count"), width, shared_width)


def _indexer(keys: Fields, recurrent: tuple[bool, ...]) -> tuple[IndexerConfig | None, tuple[bool, ...]]:
    ratios = _per_layer(keys, "attention.compress_ratios", len(recurrent))
    sparse = tuple(ratio > 0 and not skip for ratio, skip in zip(ratios, recurrent, strict=True))
    if sum(sparse) < recurrent.count(False):
        logger.warning("attention.compress_ratios is 0 for some attention layers: they will attend densely")
    blocks = {ratio for ratio, used in zip(ratios, sparse, strict=True) if used}
    if len(blocks) > 1:
        raise StrataError(f"attention.compress_ratios mixes the block sizes {sorted(blocks)}, which is not supported")
    if not blocks:
        return None, sparse
    keys = keys.under("attention.indexer.")
    heads, dim, budget = keys.integer("head_count"), keys.integer("key_length"), keys.integer("top_k")
    return IndexerConfig(heads, dim, blocks.pop(), budget), sparse


def _ngram(keys: Fields) -> NgramConfig:
    ple = keys.under("ple.")
    layers = ple.items("layers", int)
    ple.only("layers", layers[:1])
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
    )
