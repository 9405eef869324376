"""Which tensors a configuration calls for, and their shapes: the contract between files and the model."""

import dataclasses
from collections.abc import Mapping

from strata_jax.checkpoint import quants, views
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

type Shapes = dict[str, tuple[int, ...]]

TABLE = "per_layer_token_embd"  # the n-gram table


def check_config(config: ModelConfig) -> ModelConfig:
    """Refuse sizes that contradict each other."""
    attention, delta, moe, indexer, ngram = config.attention, config.delta, config.moe, config.indexer, config.ngram
    faults = {
        "the attention heads are not a multiple of the key heads": attention.heads % attention.kv_heads,
        "the RoPE dimensions are odd or exceed a head": attention.rope_dims not in range(2, attention.head_dim + 1, 2),
        "the DeltaNet value heads are not a multiple of the key heads": delta and delta.value_heads % delta.key_heads,
        "a token uses more experts than there are": moe and moe.used > moe.experts,
        "the indexer's budget is not a whole number of blocks": indexer and indexer.budget % indexer.block,
        "the RoPE dimensions exceed an indexer head": indexer and attention.rope_dims > indexer.dim,
    }
    if ngram:
        heads = (ngram.size - 1) * ngram.heads_per_ngram
        counts = len(ngram.multipliers), len(ngram.head_sizes), len(ngram.head_offsets)
        faults |= {
            "the n-gram layer or reset token is out of range": not (
                0 <= ngram.layer < config.layers and 0 <= ngram.reset_token < config.vocab
            ),
            "the n-gram hash does not have one entry per head": counts != (ngram.size, heads, heads),
            "the n-gram hash has entries out of range": not (
                all(0 < multiplier * config.vocab < 1 << 64 for multiplier in ngram.multipliers)
                and all(size > 0 for size in ngram.head_sizes)
                and all(offset >= 0 for offset in ngram.head_offsets)
            ),
        }
    for fault, found in faults.items():
        if found:
            raise StrataError(f"the model's settings contradict each other: {fault}")
    return config


def checked_trunk(tensors: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    shapes: Shapes = {"token_embd": (config.vocab, config.width)}
    if "output" in tensors:
        shapes["output"] = shapes["token_embd"]
    shapes |= _mixer(config, "output_hc") if config.hyper else {"output_norm": (config.width,)}
    if ngram := config.ngram:
        used = max(offset + size for offset, size in zip(ngram.head_offsets, ngram.head_sizes, strict=True))
        table = tensors.get(TABLE)  # padded to any length
        shapes[TABLE] = (max(used, table.shape[0] if table else 0), ngram.row_width)
    for layer, (recurrent, sparse) in enumerate(zip(config.recurrent, config.sparse, strict=True)):
        block = _norms(config) | (_delta(config) if recurrent else _attention(config, sparse))
        block |= _experts(config) if config.moe else _dense(config, config.ffn_width)
        block |= _ngram(config) if ngram and ngram.layer == layer else {}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return checked_tensors(tensors, shapes)


def draft_config(tensors: Mapping[str, Tensor], config: ModelConfig) -> ModelConfig:
    """The model's, with as many experts as the head's router has. Pruning a model leaves its head whole."""
    if config.moe is None or "ffn_gate_inp" not in tensors:
        return config
    moe = dataclasses.replace(config.moe, experts=tensors["ffn_gate_inp"].shape[0])
    return check_config(dataclasses.replace(config, moe=moe))


def checked_draft(tensors: Mapping[str, Tensor], config: ModelConfig, sparse: bool) -> dict[str, Tensor]:
    config, width = draft_config(tensors, config), config.width
    if not sparse:  # a head that attends densely may still carry an indexer
        tensors = {name: tensor for name, tensor in tensors.items() if "indexer." not in name}
    shapes = _norms(config) | _attention(config, sparse)
    if config.moe and "ffn_gate" not in tensors:
        shapes |= _experts(config)
    else:
        shapes |= _dense(config, tensors["ffn_gate"].shape[0] if "ffn_gate" in tensors else config.ffn_width)
    shapes |= {"nextn.eh_proj": (width, 2 * width), "nextn.enorm": (width,), "nextn.hnorm": (config.streams * width,)}
    shapes |= _mixer(config, "nextn.hc_head") if config.hyper else {"nextn.shared_head_norm": (width,)}
    return checked_tensors(tensors, shapes)


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise StrataError(f"tensor {name} has shape {list(tensor.shape)}, but the model calls for {list(shape)}")


def checked_tensors(tensors: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    out = {}
    for name, shape in shapes.items():
        if name not in tensors:
            raise StrataError(f"tensor {name} is missing")
        tensor = tensors[name]
        if [n for n in tensor.shape[:-1] if n != 1] == [n for n in shape[:-1] if n != 1]:
            tensor = views.reshape(tensor, *shape[:-1])  # formats differ in the unit axes that they keep
        check_shape(name, tensor, shape)
        if tensor.type not in quants.MODEL_TYPES:
            raise StrataError(f"tensor {name} has type {tensor.type}, not supported")
        out[name] = tensor
    for name in tensors:
        if name not in shapes:
            raise StrataError(f"tensor {name} is not supported, and ignoring it would change the model's answers")
    return out


def _mixer(config: ModelConfig, prefix: str) -> Shapes:
    assert config.hyper
    wide, rank = config.streams * config.width, config.hyper.rank
    return {f"{prefix}_norm": (wide,), f"{prefix}_down": (rank, wide), f"{prefix}_up": (wide, rank)}


def _norms(config: ModelConfig) -> Shapes:
    if not config.hyper:
        return {"attn_norm": (config.width,), "post_attention_norm": (config.width,)}
    inject = (config.streams, config.streams * config.width)
    return _mixer(config, "hc_attn") | _mixer(config, "hc_ffn") | {"hc_attn_inject": inject, "hc_ffn_inject": inject}


def _attention(config: ModelConfig, sparse: bool) -> Shapes:
    attention, width = config.attention, config.width
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    shapes: Shapes = {
        "attn_q": (2 * queries if attention.gated else queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }
    if attention.qk_norm:
        shapes |= {"attn_q_norm": (attention.head_dim,), "attn_k_norm": (attention.head_dim,)}
    if sparse and (indexer := config.indexer):
        shapes |= {"indexer.q_proj": (indexer.heads * indexer.dim, width), "indexer.k_proj": (indexer.dim, width)}
        shapes |= {"indexer.q_norm": (indexer.dim,), "indexer.k_norm": (indexer.dim,)}
    return shapes


def _delta(config: ModelConfig) -> Shapes:
    delta, width = config.delta, config.width
    assert delta
    values = delta.value_heads * delta.value_dim
    return {
        "attn_qkv": (delta.channels, width),
        "attn_gate": (values, width),
        "ssm_alpha": (delta.value_heads, width),
        "ssm_beta": (delta.value_heads, width),
        "ssm_a": (delta.value_heads,),
        "ssm_dt.bias": (delta.value_heads,),
        "ssm_conv1d": (delta.channels, delta.conv_taps),
        "ssm_norm": (delta.value_dim,),
        "ssm_out": (width, values),
    }


def _dense(config: ModelConfig, inner: int, suffix: str = "", stack: tuple[int, ...] = ()) -> Shapes:
    up, down = (*stack, inner, config.width), (*stack, config.width, inner)
    return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}


def _experts(config: ModelConfig) -> Shapes:
    moe = config.moe
    assert moe
    shapes = _dense(config, moe.width, "_exps", (moe.experts,)) | {"ffn_gate_inp": (moe.experts, config.width)}
    if moe.shared_width:
        shapes |= _dense(config, moe.shared_width, "_shexp") | {"ffn_gate_inp_shexp": (1, config.width)}
    return shapes


def _ngram(config: ModelConfig) -> Shapes:
    ngram, wide = config.ngram, config.streams * config.width
    assert ngram
    joined = len(ngram.head_sizes) * ngram.row_width
    norms: Shapes = {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}
    return norms | {
        "ple_key": (wide, joined),
        "ple_value": (config.width, joined),
        "ple_conv1d": (wide, ngram.conv_taps),
    }
