"""A Hugging Face config.json -> ModelConfig."""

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

_ARCHITECTURES = {
    "qwen4_exp": "qwen4exp",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5": "qwen35",
    "llama": "llama",
    "granitemoe": "granitemoe",
}


def text_settings(settings: Fields) -> Fields:
    """A model that also reads pictures keeps the language model's settings one level down."""
    inner = {key: value for key, value in settings.child("text_config").values.items() if value is not None}
    return Fields({**settings.values, **inner})


def architecture_of(keys: Fields) -> str:
    model_type = keys.text("model_type").removesuffix("_text")
    if model_type not in _ARCHITECTURES:
        raise StrataError(f"unknown architecture {model_type!r}; supported are {', '.join(_ARCHITECTURES)}")
    if "quantization_config" in keys:
        raise StrataError("quantised safetensors (quantization_config) are not supported; use a GGUF")
    return _ARCHITECTURES[model_type]


def config_from_hf(keys: Fields, stored: Mapping[str, Tensor]) -> ModelConfig:
    architecture = architecture_of(keys)
    qwen, hyper = architecture.startswith("qwen"), architecture == "qwen4exp"
    keys.only("hidden_act", "silu", "swish")
    keys.only("norm_topk_prob", True)
    for key in ("attention_bias", "mlp_bias", "sliding_window", "mlp_only_layers"):
        keys.only(key, False, [])
    layers = keys.integer("num_hidden_layers", high=MAX_LAYERS)
    recurrent = _recurrent_layers(keys, layers) if qwen else (False,) * layers
    moe, indexer = _moe(keys, architecture), _indexer(keys) if hyper and "indexer_n_heads" in keys else None
    config = ModelConfig(
        architecture=architecture,
        vocab=keys.integer("vocab_size"),
        width=keys.integer("hidden_size"),
        context_length=keys.integer("max_position_embeddings", high=1 << 31),
        eps=keys.number("rms_norm_eps", 1e-6),
        recurrent=recurrent,
        sparse=tuple(indexer is not None and not skip for skip in recurrent),
        attention=_attention(keys, architecture),
        ffn_width=0 if moe else keys.integer("intermediate_size"),
        delta=_delta(keys, hyper) if qwen else None,
        moe=moe,
        hyper=HyperConfig(keys.integer("hc_count", 4), keys.integer("hc_lowrank", 320)) if hyper else None,
        indexer=indexer,
        ngram=_ngram(keys, stored) if hyper and keys.get("ple_layer_ids") else None,
        embedding_scale=keys.number("embedding_multiplier", 1.0),
        residual_scale=keys.number("residual_multiplier", 1.0),
        logit_scale=1 / keys.number("logits_scaling", 1.0),
    )
    return layout.check_config(config)


def token_ids(keys: Fields, key: str) -> list[int]:
    """Such a setting is one id, a list of them, or absent."""
    return [keys.get(key)] if type(keys.get(key)) is int else keys.items(key, int, default=[])


def _recurrent_layers(keys: Fields, layers: int) -> tuple[bool, ...]:
    if "layer_types" not in keys:
        interval = keys.integer("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(layers))
    kinds = keys.items("layer_types", str)
    if len(kinds) != layers or set(kinds) - {"linear_attention", "full_attention", "indexed_attention"}:
        raise StrataError(f"layer_types has {len(kinds)} entries of {sorted(set(kinds))} for {layers} layers")
    return tuple(kind == "linear_attention" for kind in kinds)


def _attention(keys: Fields, architecture: str) -> AttentionConfig:
    qwen, heads = architecture.startswith("qwen"), keys.integer("num_attention_heads")
    head_dim = keys.integer("head_dim", 256 if qwen else max(1, keys.integer("hidden_size") // heads))
    # Older files keep RoPE's settings at the top level and in rope_scaling.
    rope = Fields({**keys.values, **keys.child("rope_parameters").values, **keys.child("rope_scaling").values})
    share = rope.number("partial_rotary_factor", 0.25 if architecture.startswith("qwen35") else 1.0)
    rope_dims, base = int(head_dim * min(share, 2)), rope.number("rope_theta", 10000.0)
    return AttentionConfig(
        heads=heads,
        kv_heads=keys.integer("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=keys.number("attention_multiplier", 1.0) if architecture == "granitemoe" else head_dim**-0.5,
        rope_dims=rope_dims,
        rope_base=base,
        rope_divisors=_rope_divisors(rope, rope_dims, base),
        gated=qwen,
        qk_norm=qwen,
    )


def _rope_divisors(rope: Fields, dims: int, base: float) -> tuple[float, ...] | None:
    key = "rope_type" if "rope_type" in rope else "type"
    rope.only(key, "default", "mrope", "linear", "llama3")
    if rope.get(key) == "linear":
        return (rope.number("factor"),) * (dims // 2)
    if rope.get(key) != "llama3":
        return None
    # Pairs that turn often within the original context keep their frequency; slow ones are slowed by `factor`.
    turns = rope.number("original_max_position_embeddings") * base ** (-np.arange(0, dims, 2) / dims) / (2 * np.pi)
    kept = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [0, 1])
    return tuple((1 / (kept + (1 - kept) / rope.number("factor"))).tolist())


def _delta(keys: Fields, chooses_gate: bool) -> DeltaConfig:
    keys.only("output_gate_type", "sigmoid", "silu", "swish")
    return DeltaConfig(
        key_heads=keys.integer("linear_num_key_heads"),
        value_heads=keys.integer("linear_num_value_heads"),
        key_dim=keys.integer("linear_key_head_dim"),
        value_dim=keys.integer("linear_value_head_dim"),
        conv_taps=keys.integer("linear_conv_kernel_dim"),
        sigmoid_gate=chooses_gate and keys.get("output_gate_type") == "sigmoid",
    )


def _moe(keys: Fields, architecture: str) -> MoeConfig | None:
    if architecture in ("llama", "qwen35"):
        return None
    used = keys.integer("num_experts_per_tok")
    if architecture == "granitemoe":
        return MoeConfig(keys.integer("num_local_experts"), used, keys.integer("intermediate_size"), 0)
    widths = keys.integer("moe_intermediate_size"), keys.integer("shared_expert_intermediate_size")
    return MoeConfig(keys.integer("num_experts"), used, *widths)


def _indexer(keys: Fields) -> IndexerConfig:
    keys = keys.under("indexer_")
    keys.only("kv_heads", 1)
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
