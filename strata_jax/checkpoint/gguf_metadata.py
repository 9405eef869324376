"""A Hugging Face folder's settings and vocabulary as GGUF keys: the inverse of gguf_config and gguf_vocabulary."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGUFValueType

from strata_jax.checkpoint import rope
from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.contents import Checkpoint, StoredFolder
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.gguf_config import config_from_gguf
from strata_jax.checkpoint.gguf_file import Metadata
from strata_jax.checkpoint.hf_config import rope_settings
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.checkpoint.vocabulary import UNUSED, Vocabulary
from strata_jax.errors import StrataError

type Keys = dict[str, Any]

_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
_WIDE_LISTS = ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets")


def metadata_of_folder(checkpoint: Checkpoint, folder: StoredFolder) -> tuple[Metadata, dict[str, Tensor]]:
    """Also returns the tensor that describes RoPE's scaling, if no keys can."""
    config = checkpoint.config
    scaling, tensors = _rope_scaling(config, rope_settings(folder.settings))
    own = _sizes(config, folder) | _experts(config) | _delta(config, folder) | _hyper(config, folder) | scaling
    keys: Keys = {"general.architecture": config.architecture, "general.type": "model", "general.name": checkpoint.name}
    keys |= _under("general.sampling.", _sampling(checkpoint.sampling))
    keys |= _under(f"{config.architecture}.", own)
    keys |= _under("tokenizer.", _tokenizer(checkpoint.vocabulary, config.vocab))
    if config.ngram and checkpoint.encoder:  # llama.cpp's n-grams would take a picture for end tokens
        keys[f"{config.architecture}.ple.image_token_id"] = checkpoint.encoder.tokens.pad
    metadata = with_types(keys)

    named = {f"{name}.weight": tensor for name, tensor in checkpoint.tensors.items()}
    read_back = config_from_gguf(ARCHITECTURES[config.architecture], metadata, named | tensors)
    if lost := next(_differences(dataclasses.asdict(config), dataclasses.asdict(read_back)), None):
        raise StrataError(f"a GGUF cannot state this model's {lost}, and would give other answers without it")
    return metadata, tensors


def with_types(keys: Keys) -> Metadata:
    return Metadata(keys, types={key: _types(key, value) for key, value in keys.items()})


def _under(prefix: str, keys: Keys) -> Keys:
    return {prefix + key: value for key, value in keys.items() if value is not None and value != []}


def _types(key: str, value: Any) -> tuple[int, ...]:
    """llama.cpp refuses a key of any other type than its converter gives it."""
    if not isinstance(value, list):
        return (GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value),)
    return GGUFValueType.ARRAY, GGUFValueType.UINT64 if key.endswith(_WIDE_LISTS) else GGUFValueType.get_type(value[0])


def _differences(wanted: Keys, found: Keys) -> Iterator[str]:
    for name, value in wanted.items():
        other = found[name]
        if isinstance(value, dict) and isinstance(other, dict):
            yield from (f"{name}.{each}" for each in _differences(value, other))
        elif value != other and not (other and value and _is_rounded(value, other)):
            yield f"{name} = {value!r:.80}"


def _is_rounded(value: Any, other: Any) -> bool:
    return np.asarray(value).dtype == float and np.allclose(value, other, rtol=1e-6, atol=0)


def _sampling(options: dict[str, float]) -> Keys:
    keys: Keys = {key: float(options[name]) for name, key in _SAMPLING.items() if name in options}
    return keys | {"top_k": int(options["top_k"]) if "top_k" in options else None}


def _sizes(config: ModelConfig, folder: StoredFolder) -> Keys:
    attention = config.attention
    keys = {
        "block_count": config.layers + bool(folder.draft),
        "nextn_predict_layers": 1 if folder.draft else None,
        "vocab_size": config.vocab,
        "context_length": config.context_length,
        "embedding_length": config.width,
        "feed_forward_length": config.ffn_width or None,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": config.eps,
        "rope.dimension_count": attention.rope_dims,
        "rope.freq_base": attention.rope_base,
    }
    if "attention_multiplier" in ARCHITECTURES[config.architecture].transformers.defaults:
        keys |= {
            "attention.scale": attention.scale,
            "embedding_scale": config.embedding_scale,
            "residual_scale": config.residual_scale,
            "logit_scale": 1 / config.logit_scale,
        }
    return keys


def _rope_scaling(config: ModelConfig, settings: Fields) -> tuple[Keys, dict[str, Tensor]]:
    attention, method = config.attention, settings.get("rope_type", settings.get("type"))
    if method == "linear":
        return {"rope.scaling.type": method, "rope.scaling.factor": settings.number("factor")}, {}
    if method == "yarn":
        context = settings.integer("max_position_embeddings", high=1 << 31)
        original = settings.integer("original_max_position_embeddings", context, high=1 << 31)
        factor = settings.number("factor", context / original)
        keys = {
            "type": method,
            "factor": factor,
            "original_context_length": original,
            "attn_factor": attention.rope_magnitude / rope.yarn_magnitude(factor),
            "yarn_beta_fast": settings.number("beta_fast", 32.0),
            "yarn_beta_slow": settings.number("beta_slow", 1.0),
            "yarn_truncate": settings.switch("truncate", True),
        }
        return _under("rope.scaling.", keys), {}
    if attention.rope_divisors is None:
        return {}, {}
    divisors = np.array(attention.rope_divisors, np.float32)
    return {}, {"rope_freqs.weight": Tensor.from_raw(divisors, divisors.shape, "F32")}


def _experts(config: ModelConfig) -> Keys:
    moe, form = config.moe, ARCHITECTURES[config.architecture].gguf
    if moe is None or form is None:
        return {}
    return {
        "expert_count": moe.experts,
        "expert_used_count": moe.used,
        form.expert_width_key: moe.width,
        "expert_shared_feed_forward_length": moe.shared_width or None,
    }


def _delta(config: ModelConfig, folder: StoredFolder) -> Keys:
    delta = config.delta
    if delta is None:
        return {}
    return {
        "attention.recurrent_layers": [*config.recurrent, *[False] * bool(folder.draft)],
        "full_attention_interval": config.recurrent.index(False) + 1 if False in config.recurrent else None,
        "rope.dimension_sections": [*config.attention.rope_sections, 0],
        "ssm.conv_kernel": delta.conv_taps,
        "ssm.state_size": delta.key_dim,
        "ssm.group_count": delta.key_heads,
        "ssm.time_step_rank": delta.value_heads,
        "ssm.inner_size": delta.value_heads * delta.value_dim,
    }


def _hyper(config: ModelConfig, folder: StoredFolder) -> Keys:
    """Hyper-connections, and what comes with them: sparse attention and the n-gram table."""
    keys: Keys = {}
    if hyper := config.hyper:
        keys |= {"hyper_connection.count": hyper.streams, "hyper_connection.low_rank": hyper.rank}
    if indexer := config.indexer:
        sparse = [*config.sparse, *["indexer.q_proj" in folder.draft] * bool(folder.draft)]
        keys |= {
            "attention.compress_ratios": [indexer.block * each for each in sparse],
            "attention.indexer.head_count": indexer.heads,
            "attention.indexer.key_length": indexer.dim,
            "attention.indexer.top_k": indexer.budget,
        }
    if ngram := config.ngram:
        keys |= {
            "embedding_length_per_layer_input": ngram.row_width,
            "ple.layers": [ngram.layer],
            "ple.ngram_size": ngram.size,
            "ple.heads_per_ngram": ngram.heads_per_ngram,
            "ple.conv_kernel": ngram.conv_taps,
            "ple.eos_token_id": ngram.reset_token,
            "ple.layer_multipliers": list(ngram.multipliers),
            "ple.head_vocab_sizes": list(ngram.head_sizes),
            "ple.head_offsets": list(ngram.head_offsets),
        }
    return keys


def _tokenizer(vocabulary: Vocabulary, rows: int) -> Keys:
    """llama.cpp wants a token for each of the embedding's `rows`, and no two alike."""
    spellings = dict(enumerate(vocabulary.tokens))
    listed = range(rows if spellings else 0)
    return {
        "ggml.model": vocabulary.model or "none",
        "ggml.pre": vocabulary.pre or None,
        "ggml.tokens": [spellings.get(id) or f"[PAD{id}]" for id in listed],
        "ggml.token_type": [vocabulary.token_types[id] if spellings.get(id) else UNUSED for id in listed],
        "ggml.merges": list(vocabulary.merges),
        "ggml.normalizer.nfc": vocabulary.nfc,
        "ggml.bos_token_id": vocabulary.bos_id,
        "ggml.eos_token_id": next(iter(vocabulary.end_ids), None),
        "ggml.eos_token_ids": list(vocabulary.end_ids),
        "ggml.add_bos_token": vocabulary.add_bos,
        "ggml.add_eos_token": vocabulary.add_eos,
        "chat_template": vocabulary.chat_template,
        "chat_template.tool_use": vocabulary.tool_template,
    }
