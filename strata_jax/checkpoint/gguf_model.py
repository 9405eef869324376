"""A model in GGUF files: its tensors under our names, its tokenizer and its MTP layer."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from strata_jax.checkpoint import layout, views
from strata_jax.checkpoint.config import ModelConfig
from strata_jax.checkpoint.contents import Checkpoint, DraftLayer
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.gguf_config import config_from_gguf
from strata_jax.checkpoint.gguf_file import read_gguf
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.checkpoint.vocabulary import QWEN_END_TOKENS, Vocabulary
from strata_jax.errors import StrataError

_BLOCK = re.compile(r"(blk\.(\d{1,9})\.)?(.*)")


def open_gguf(path: Path) -> tuple[Checkpoint, DraftLayer | None]:
    metadata, stored = read_gguf(path)
    if any("nextn." in name or name.startswith("mtp.") for name in stored) and not any("blk.0." in n for n in stored):
        raise StrataError("this is a draft head, not a model; pass it with --mtp")
    config = config_from_gguf(metadata, stored)
    tensors = normalise(stored, config)
    trunk = {name: tensor for name, tensor in tensors.items() if _layer_of(name) < config.layers}
    checkpoint = Checkpoint(
        name=re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", path.name),
        config=config,
        tensors=layout.checked_trunk(trunk, config),
        vocabulary=_vocabulary(metadata.under("tokenizer."), config),
        sampling=metadata.under("general.sampling.").numbers(temperature="temp", top_p="top_p", top_k="top_k"),
    )
    return checkpoint, draft_layer(metadata, tensors, config, str(path))


def draft_layer(metadata: Fields, tensors: Mapping[str, Tensor], config: ModelConfig, source: str) -> DraftLayer | None:
    """The block after the trunk's last, if there is one."""
    prefix = f"blk.{config.layers}."
    block = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    ratios = metadata.items(f"{config.architecture}.attention.compress_ratios", int, default=[])
    return DraftLayer(block, source, dense=ratios[config.layers : config.layers + 1] == [0]) if block else None


def normalise(stored: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """One spelling for every architecture and converter: unfused, and with RoPE pairs half a head apart."""
    attention, fused, out = config.attention, _fused_names(config), {}
    for full_name, tensor in stored.items():
        match = _BLOCK.fullmatch(full_name.removesuffix(".weight"))
        assert match
        prefix, name = match[1] or "", match[3]
        if name in fused:
            first, second, rows = fused[name]
            out[prefix + first], out[prefix + second] = views.split_rows(full_name, tensor, rows)
        elif name in ("attn_q", "attn_k") and config.architecture in ("llama", "granitemoe"):
            out[prefix + name] = _separate_rope_pairs(tensor, attention.head_dim, attention.rope_dims)
        elif name != "rope_freqs":  # it is in the configuration
            out[prefix + ("post_attention_norm" if name == "ffn_norm" else name)] = tensor
    return out


def _layer_of(name: str) -> int:
    match = _BLOCK.fullmatch(name)
    return int(match[2]) if match and match[2] else -1


def _fused_names(config: ModelConfig) -> dict[str, tuple[str, str, int]]:
    """Fused name: its two parts, and the rows of the first."""
    fused = {}
    if config.moe:
        fused["ffn_gate_up_exps"] = ("ffn_gate_exps", "ffn_up_exps", config.moe.width)
    if config.delta:
        fused["attn_qkv_gate"] = ("attn_qkv", "attn_gate", config.delta.channels)
        fused["ssm_beta_alpha"] = ("ssm_beta", "ssm_alpha", config.delta.value_heads)
    if config.hyper:
        for side in ("hc_attn", "hc_ffn"):
            fused[f"{side}_down_inject"] = (f"{side}_down", f"{side}_inject", config.hyper.rank)
    return fused


def _separate_rope_pairs(tensor: Tensor, head_dim: int, rope_dims: int) -> Tensor:
    """These files pair rows (2j, 2j + 1) of each head."""

    def source(rows: np.ndarray) -> np.ndarray:
        order = np.r_[0:rope_dims:2, 1:rope_dims:2, rope_dims:head_dim]
        return rows - rows % head_dim + order[rows % head_dim]

    return views.pick_rows(tensor, tensor.shape[:-1], source)


def _vocabulary(tokenizer: Fields, config: ModelConfig) -> Vocabulary:
    keys = tokenizer.under("ggml.")
    tokens = keys.items("tokens", str, default=[])
    types, scores = keys.items("token_type", int, default=[]), keys.items("scores", float, default=[])
    if len(tokens) > config.vocab:
        raise StrataError(f"the tokenizer has {len(tokens)} tokens, but the embedding only {config.vocab} rows")
    if {len(types), len(scores)} - {0, len(tokens)}:
        raise StrataError(f"the tokenizer has {len(tokens)} tokens, {len(types)} types and {len(scores)} scores")

    def ids(*kinds: str) -> list[int]:
        named = [f"{kind}_token_id" for kind in kinds]
        return [keys.integer(key, low=0, high=config.vocab - 1) for key in named if key in keys]

    ends = ids("eos", "eot", "eom")
    if config.architecture.startswith("qwen"):
        ends += [tokens.index(token) for token in QWEN_END_TOKENS if token in tokens]
    model, pre = keys.text("model", ""), keys.text("pre", "")
    return Vocabulary(
        model=model,
        pre=pre,
        tokens=tokens,
        token_types=types,
        merges=keys.items("merges", str, default=[]),
        scores=scores,
        bos_id=next(iter(ids("bos")), None),
        end_ids=tuple(dict.fromkeys(ends)),
        add_bos=bool(keys.get("add_bos_token", model == "llama" or pre in ("llama3", "llama-v3", "llama-bpe"))),
        chat_template=tokenizer.text("chat_template", "") or None,
    )
