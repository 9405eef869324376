"""A Hugging Face config.json -> ModelConfig."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from strata_jax.checkpoint import architectures, layout, rope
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

# Settings that would change the answers, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "indexer_kv_heads": (1,),
    "output_gate_type": ("sigmoid", "silu", "swish"),
}


def text_settings(settings: Fields) -> Fields:
    """A model that also reads pictures keeps the language model's settings one level down."""
    inner = {key: value for key, value in settings.child("text_config").values.items() if value is not None}
    return Fields({**settings.values, **inner})


def architecture_of(keys: Fields) -> Architecture:
    architecture = architectures.by_model_type(keys.text("model_type"))
    if "quantization_config" in keys:
        raise StrataError("quantised safetensors (quantization_config) are not supported; use a GGUF")
    return architecture


def config_from_hf(settings: Fields, stored: Mapping[str, Tensor]) -> ModelConfig:
    architecture = architecture_of(settings)
    kinds = architecture.layers
    given = {key: value for key, value in settings.values.items() if value is not None}
    keys = Fields({**architecture.transformers.defaults, **given})
    for key, neutral in _NEUTRAL.items():
        keys.only(key, *neutral)
    if "use_sliding_window" not in keys:
        keys.only("sliding_window", 0)
    recurrent = _recurrent_layers(keys, hybrid=kinds.delta_gate is not None)
    moe = _moe(keys, architecture)
    indexer = _indexer(keys) if kinds.index_block and "indexer_n_heads" in keys else None
    attention, scaled_context = _attention(keys, architecture)
    config = ModelConfig(
        architecture=architecture.name,
        vocab=keys.integer("vocab_size"),
        width=keys.integer("hidden_size"),
        context_length=max(keys.integer("max_position_embeddings", high=1 << 31), scaled_context),
        eps=keys.number("rms_norm_eps", 1e-6),
        recurrent=recurrent,
        sparse=tuple(indexer is not None and not skip for skip in recurrent),
        attention=attention,
        ffn_width=0 if moe else keys.integer("intermediate_size"),
        delta=_delta(keys, architecture) if kinds.delta_gate else None,
        moe=moe,
        hyper=HyperConfig(keys.integer("hc_count"), keys.integer("hc_lowrank")) if kinds.hyper_connections else None,
        indexer=indexer,
        ngram=_ngram(keys, stored) if kinds.ngram_table and keys.get("ple_layer_ids") else None,
        embedding_scale=keys.number("embedding_multiplier", 1.0),
        residual_scale=keys.number("residual_multiplier", 1.0),
        logit_scale=1 / keys.number("logits_scaling", 1.0),
    )
    return layout.check_config(config)


def token_ids(keys: Fields, key: str) -> list[int]:
    """Such a setting is one id, a list of them, or absent."""
    return [keys.get(key)] if type(keys.get(key)) is int else keys.items(key, int, default=[])


def _recurrent_layers(keys: Fields, hybrid: bool) -> tuple[bool, ...]:
    layers = keys.integer("num_hidden_layers", high=MAX_LAYERS)
    if "layer_types" not in keys:
        interval = keys.integer("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    kinds = keys.items("layer_types", str)
    known = {"linear_attention", "full_attention", "indexed_attention"} if hybrid else {"full_attention"}
    if len(kinds) != layers or set(kinds) - known:
        raise StrataError(f"layer_types has {len(kinds)} entries of {sorted(set(kinds))} for {layers} layers")
    return tuple(kind == "linear_attention" for kind in kinds)


def rope_settings(keys: Fields) -> Fields:
    """Older files keep them at the top level and in rope_scaling, where the method may be called "type"."""
    older = dict(keys.child("rope_scaling").values)
    if "type" in older:
        older.setdefault("rope_type", older["type"])
    return Fields({**keys.values, **keys.child("rope_parameters").values, **older})


def _attention(keys: Fields, architecture: Architecture) -> tuple[AttentionConfig, int]:
    """Also returns the context that RoPE's scaling reaches."""
    heads = keys.integer("num_attention_heads")
    head_dim = keys.integer("head_dim", max(1, keys.integer("hidden_size") // heads))
    rope_keys = rope_settings(keys)
    rope_dims = int(head_dim * min(rope_keys.number("partial_rotary_factor", 1.0), 2))
    base = rope_keys.number("rope_theta", 10000.0)
    scaling = _rope_scaling(rope_keys, rope_dims, base)
    attention = AttentionConfig(
        heads=heads,
        kv_heads=keys.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=keys.number("attention_multiplier", head_dim**-0.5),
        rope_dims=rope_dims,
        rope_base=base,
        rope_divisors=scaling.static_divisors,
        gated=architecture.layers.gated_attention,
        qk_norm=architecture.layers.qk_norm,
        rope_magnitude=scaling.magnitude,
    )
    if architecture.layers.picture_encoder:
        attention = dataclasses.replace(attention, rope_sections=rope.sections(rope_keys, "mrope_section"))
    return attention, scaling.context_length


def _rope_scaling(keys: Fields, dims: int, base: float) -> rope.Scaling:
    method_key = "rope_type" if "rope_type" in keys else "type"
    keys.only(method_key, "default", "mrope", "linear", "llama3", "yarn")
    method = keys.get(method_key)
    if method not in ("llama3", "yarn"):
        return rope.linear(dims, keys.number("factor") if method == "linear" else 1.0)
    context = keys.integer("max_position_embeddings", high=1 << 31)
    original = keys.integer("original_max_position_embeddings", context, high=1 << 31)
    if method == "llama3":
        low, high = keys.number("low_freq_factor"), keys.number("high_freq_factor")
        return rope.llama3(dims, base, keys.number("factor"), original, low, high)
    keys.only("attn_factor", 1)  # vLLM follows these two, and transformers does not
    keys.only("extrapolation_factor", 1)
    factor = keys.number("factor", context / original)
    magnitude = rope.yarn_magnitude(factor)
    if keys.get("mscale") and keys.get("mscale_all_dim"):
        own, shared = (rope.yarn_magnitude(factor, keys.number(key)) for key in ("mscale", "mscale_all_dim"))
        magnitude = own / shared
    return rope.yarn(
        dims,
        base,
        factor,
        original,
        beta_fast=keys.number("beta_fast", 32.0),
        beta_slow=keys.number("beta_slow", 1.0),
        truncate=keys.switch("truncate", True),
        magnitude=keys.number("attention_factor", magnitude),
    )


def _delta(keys: Fields, architecture: Architecture) -> DeltaConfig:
    chooses_gate = "output_gate_type" in architecture.transformers.defaults
    gate = keys.get("output_gate_type") if chooses_gate else architecture.layers.delta_gate
    return DeltaConfig(
        key_heads=keys.integer("linear_num_key_heads"),
        value_heads=keys.integer("linear_num_value_heads"),
        key_dim=keys.integer("linear_key_head_dim"),
        value_dim=keys.integer("linear_value_head_dim"),
        conv_taps=keys.integer("linear_conv_kernel_dim"),
        sigmoid_gate=gate == "sigmoid",
        grouped=architecture.layers.grouped_value_heads,
    )


def _moe(keys: Fields, architecture: Architecture) -> MoeConfig | None:
    kind = architecture.layers.feed_forward
    if kind == "dense":
        return None
    return MoeConfig(
        experts=keys.integer("num_local_experts" if "num_local_experts" in keys else "num_experts"),
        used=keys.integer("num_experts_per_tok"),
        width=keys.integer(architecture.transformers.expert_width_key),
        shared_width=keys.integer("shared_expert_intermediate_size") if kind == "experts and shared" else 0,
        renormalized=keys.switch("norm_topk_prob", True),
    )


def _indexer(keys: Fields) -> IndexerConfig:
    keys = keys.under("indexer_")
    return IndexerConfig(*(keys.integer(key) for key in ("n_heads", "head_dim", "compress_ratio", "budget")))


def _ngram(keys: Fields, stored: Mapping[str, Tensor]) -> NgramConfig:
    layers, ends = keys.items("ple_layer_ids", int), token_ids(keys, "eos_token_id")
    keys.only("ple_layer_ids", layers[:1])
    if not ends:
        raise StrataError("the setting eos_token_id, which resets the n-grams, is missing")

    def buffer(name: str) -> tuple[int, ...]:
        found = [tensor for full, tensor in stored.items() if full.endswith(f"ple_embedding.{name}")]
        if not found or found[0].type != "I64":
            raise StrataError(f"the int64 tensor ple_embedding.{name} is missing")
        return tuple(found[0].read().view(np.int64).ravel().tolist())

    size, heads = keys.integer("ngram_size", 3, low=2), keys.integer("heads_per_ngram", 8)
    return NgramConfig(
        layer=layers[0] - 1,  # the file counts from 1
        size=size,
        heads_per_ngram=heads,
        row_width=keys.integer("ple_embed_dim", keys.integer("hidden_size")) // ((size - 1) * heads),
        conv_taps=keys.integer("ple_conv_kernel_size", 4),
        reset_token=ends[0],
        multipliers=buffer("layer_multipliers"),
        head_sizes=buffer("ngram_heads_vocab_sizes"),
        head_offsets=buffer("ngram_heads_offsets"),
    )
