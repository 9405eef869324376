"""Hugging Face tensors -> GGUF's names and conventions, lazily."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from strata_jax.checkpoint import layout, quants, views
from strata_jax.checkpoint.architectures import ARCHITECTURES, names
from strata_jax.checkpoint.config import DeltaConfig, ModelConfig
from strata_jax.checkpoint.fused import unfused
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

_TRUNK_NAMES = {
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "norm": "output_norm",
    **names.mixer("hyper_connection_mixer", "output_hc"),
}
_DRAFT_NAMES = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    **names.mixer("hyper_connection_mixer", "nextn.hc_head"),
}
# The picture encoder is read apart, and these buffers are either in the configuration or computed from it.
_UNUSED = re.compile(r"visual\.|inv_freq$|ple_embedding\.(layer_multipliers|ngram_heads_)")
_NUMBERED = re.compile(r"(.*experts)\.(\d{1,9})(\..*)|(.*ngram_embedding)\.shard_(\d{1,9})()")
# Small matrices whose rounding would flip discrete choices or build up in a recurrent state.
# llama.cpp takes the picture encoder's two embeddings only as floats.
_KEPT_FLOAT = re.compile(r"ffn_gate_inp|conv1d|ssm_alpha|ssm_beta|_inject|indexer\.|^v\.\w+_embd")
# Dense matrices that transformers holds as one, and `unfused` cuts up.
_FUSED = {
    "ssm_in": ("attn_qkv", "attn_gate"),
    "ssm_ba": ("ssm_beta", "ssm_alpha"),
    "indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj"),
}


def trunk_from_hf(stored: Mapping[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    out: dict[str, Tensor] = {}
    for name, tensor in _joined(stored).items():
        name = re.sub(r"^(model\.)?(language_model\.)?(model\.)?", "", name)
        if name.startswith("mtp.") or _UNUSED.search(name):
            continue
        if name.endswith("ngram_embedding"):
            out[layout.TABLE] = tensor
        elif layer := re.fullmatch(r"layers\.(\d+)\.(.*)", name):
            out |= {f"blk.{layer[1]}.{ours}": part for ours, part in _renamed(layer[2], tensor, config).items()}
        else:
            out[_TRUNK_NAMES.get(name, name)] = tensor
    checked = layout.checked_trunk(out, config)  # the transforms below rely on the shapes
    return {name: _transformed(name, tensor, config) for name, tensor in checked.items()}


def draft_from_hf(stored: Mapping[str, Tensor], config: ModelConfig, *, offset: bool = True) -> dict[str, Tensor]:
    """The first layer under `mtp.`; empty if there is none. `offset` is whether the norms still lack their 1."""
    out: dict[str, Tensor] = {}
    for name, tensor in _joined(stored).items():
        if match := re.fullmatch(r"(?:model\.)?mtp\.(?:layers\.0\.|(?!layers\.))(.*)", name):
            name = match[1]
            out |= {_DRAFT_NAMES[name]: tensor} if name in _DRAFT_NAMES else _renamed(name, tensor, config)
    if "fc_embedding" in out and "fc_hidden" in out:
        out["nextn.eh_proj"] = views.join_columns("fc", out.pop("fc_embedding"), out.pop("fc_hidden"))
    return {name: _transformed(name, t, config) if offset and "norm" in name else t for name, t in out.items()}


def quantized(tensors: Mapping[str, Tensor], type: str | None) -> dict[str, Tensor]:
    """Store as `type` every large matrix whose rows fit its blocks."""

    def stored(name: str, tensor: Tensor) -> Tensor:
        if type and len(tensor.shape) > 1 and quants.fits(tensor.shape[-1], type) and not _KEPT_FLOAT.search(name):
            return views.convert(tensor, type)
        return tensor

    return {name: stored(name, tensor) for name, tensor in tensors.items()}


class Part(NamedTuple):
    """Our matrix `name` is `theirs[rows][:, columns]`."""

    name: str
    rows: np.ndarray
    columns: np.ndarray


def matrix_parts(config: ModelConfig, tensors: Mapping[str, Tensor]) -> dict[str, list[Part]]:
    """By transformers' name of each dense matrix, those of our `tensors` that it becomes."""
    known = ARCHITECTURES[config.architecture].transformers.block_names
    places = [("" if ours == "output" else "model.", "", theirs, ours) for theirs, ours in _TRUNK_NAMES.items()]
    places += [(f"model.layers.{i}.", f"blk.{i}.", *pair) for i in range(config.layers) for pair in known.items()]
    fused_away = {part for ours in known.values() for part in _FUSED.get(ours, ())}
    out = {}
    for their_prefix, prefix, theirs, ours in places:
        found = [tensors.get(prefix + name) for name in _FUSED.get(ours, (ours,))]
        shapes = [each.shape for each in found if each is not None]
        if not shapes or len(shapes[0]) != 2 or ours in fused_away or ours == "token_embd" or "conv1d" in ours:
            continue
        out[their_prefix + theirs] = _parts(prefix, ours, sum(shape[0] for shape in shapes), shapes[0][1], config)
    return out


def _parts(prefix: str, name: str, rows: int, columns: int, config: ModelConfig) -> list[Part]:
    """Found by sending the numbers of the rows and columns the way that the weights go."""

    def numbers(*shape: int) -> Tensor:
        return Tensor.from_raw(np.arange(max(shape), dtype=np.float32), shape, "F32")

    def moved(name: str, tensor: Tensor) -> np.ndarray:
        return _transformed(name, tensor, config).values().ravel().astype(int)

    if name == "ssm_out":  # the only one whose columns move
        return [Part(prefix + name, np.arange(rows), moved(name, numbers(1, columns)))]
    pieces = unfused(name, numbers(rows, 1), config, recurrent=True)
    return [Part(prefix + own, moved(own, piece), np.arange(columns)) for own, piece in pieces.items()]


def _joined(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop ".weight", stack experts that are stored one by one, and join the n-gram table's shards."""
    out = {}
    groups: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name, tensor in stored.items():
        name = name.removesuffix(".weight")
        if match := _NUMBERED.fullmatch(name):
            before, number, after = (group for group in match.groups() if group is not None)
            groups[before + after][int(number)] = tensor
        else:
            out[name] = tensor
    for name, parts in groups.items():
        if missing := set(range(len(parts))) - set(parts):
            raise StrataError(f"part {min(missing)} of tensor {name} is missing")
        out[name] = views.join_rows(name, [parts[number] for number in range(len(parts))])
        if ".experts." in name:
            if len({part.shape for part in parts.values()}) > 1:
                raise StrataError(f"the experts of tensor {name} differ in shape")
            out[name] = views.reshape(out[name], len(parts), parts[0].rows)
    return out


def _renamed(name: str, tensor: Tensor, config: ModelConfig) -> dict[str, Tensor]:
    """One tensor of a block; more if it was fused. An unknown name passes through, for the layout check to refuse."""
    known = {**names.DENSE, **ARCHITECTURES[config.architecture].transformers.block_names}  # any head may be dense
    ours = known.get(name, name)
    return unfused(ours, tensor, config, recurrent=name.startswith("linear_attn."))


def _transformed(name: str, tensor: Tensor, config: ModelConfig) -> Tensor:
    name = re.sub(r"^blk\.\d+\.", "", name)
    if config.delta and not config.delta.grouped:
        tensor = _tiled(name, tensor, config.delta)
    if name == "ssm_a":
        return views.convert(tensor, "F32", lambda logs: -np.exp(logs))
    if "norm" in name and name != "ssm_norm" and ARCHITECTURES[config.architecture].transformers.zero_centered_norms:
        return views.convert(tensor, "F32", lambda weights: 1 + weights)
    return views.convert(tensor, "F32") if len(tensor.shape) == 1 or "conv1d" in name else tensor


def _tiled(name: str, tensor: Tensor, delta: DeltaConfig) -> Tensor:
    """Reorder value heads so that head h reads key head h mod key_heads; Hugging Face groups them by key head."""
    heads = np.arange(delta.value_heads).reshape(delta.key_heads, -1).T.ravel()
    if name in ("attn_gate", "ssm_out", "attn_qkv", "ssm_conv1d"):
        order = (heads[:, None] * delta.value_dim + np.arange(delta.value_dim)).ravel()
    elif name in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"):
        order = heads
    else:
        return tensor
    if name in ("ssm_out", "ssm_a", "ssm_dt.bias"):
        return views.convert(tensor, tensor.type, lambda rows: rows[:, order])
    untouched = tensor.rows - len(order)  # queries and keys come first
    order = np.concatenate([np.arange(untouched), untouched + order])
    return views.pick_rows(tensor, tensor.shape[:-1], order.__getitem__)
