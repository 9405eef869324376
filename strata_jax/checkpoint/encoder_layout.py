"""The picture encoder's tensors: their shapes, and their names in llama.cpp, transformers and Ollama.

Ours are llama.cpp's without ".weight", except that the patch embedding is one matrix. As in transformers, its columns
run over colours, the two frames of a video, and a patch's rows and columns.
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from strata_jax.checkpoint import layout, views
from strata_jax.checkpoint.config import EncoderConfig
from strata_jax.checkpoint.tensor import Tensor
from strata_jax.errors import StrataError

PATCH = 16  # pixels a side
MERGE = 2  # patches a side in one token
COLOURS, FRAMES = 3, 2
PATCH_SHAPE = (COLOURS, FRAMES, PATCH, PATCH)
PATCH_EMBEDDING = "v.patch_embd"
ENCODER_PREFIXES = ("v.", "mm.")

# Ours, to transformers' under "model.visual."
_OUTER_NAMES = {
    PATCH_EMBEDDING: "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_BLOCK_NAMES = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_OUR_OUTER_NAMES = {"patch_embed": PATCH_EMBEDDING} | {theirs: ours for ours, theirs in _OUTER_NAMES.items()}
_OUR_BLOCK_NAMES = {theirs: ours for ours, theirs in _BLOCK_NAMES.items()}
_IN_TRANSFORMERS = re.compile(r"(?:model\.)?(?:language_model\.)?visual\.")
_BLOCK = re.compile(r"(?:blk|blocks)\.(\d{1,9})\.(.*)")
_SECOND_FRAME = f"{PATCH_EMBEDDING}.weight.1"


def transformers_name(name: str) -> str:
    """Of the module that holds our tensor `name`."""
    block = _BLOCK.fullmatch(name.removeprefix("v."))
    return "model.visual." + (f"blocks.{block[1]}.{_BLOCK_NAMES[block[2]]}" if block else _OUTER_NAMES[name])


def _our_name(stored: str) -> str:
    """Ollama's names are a mixture of the other two. An unknown one passes through, for the layout check to refuse."""
    stem, bias = stored.removesuffix(".weight").removesuffix(".bias"), ".bias" if stored.endswith(".bias") else ""
    inner = _IN_TRANSFORMERS.sub("", stem).removeprefix("v.")
    if block := _BLOCK.fullmatch(inner):
        return f"v.blk.{block[1]}.{_OUR_BLOCK_NAMES.get(block[2], block[2])}{bias}"
    return _OUR_OUTER_NAMES.get(inner, stem) + bias


def encoder_tensors(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The encoder's share of a GGUF's or a folder's tensors, under our names. Empty if there is none."""
    own = (name for name in stored if name.startswith(ENCODER_PREFIXES) or _IN_TRANSFORMERS.match(name))
    return {_our_name(name): stored[name] for name in own if not name.endswith("inv_freq")}


def sized_by(tensors: Mapping[str, Tensor], heads: int) -> EncoderConfig:
    """The sizes that the tensors imply. No shape tells the number of heads."""
    if deepstack := [name for name in tensors if "deepstack" in name]:
        raise StrataError(
            f"it has deepstack weights, such as {deepstack[0]}, which are not supported: "
            "they are Qwen3-VL's, and feed several layers of its language model"
        )
    for name in ("v.position_embd", "v.blk.0.ffn_up", "mm.2"):
        if name not in tensors:
            raise StrataError(f"tensor {name} is missing")
    table = tensors["v.position_embd"]
    config = EncoderConfig(
        blocks=sum(name.endswith(".ffn_up") for name in tensors),
        width=table.shape[-1],
        heads=heads,
        ffn_width=tensors["v.blk.0.ffn_up"].rows,
        out_width=tensors["mm.2"].rows,
        table_side=math.isqrt(table.rows),
    )
    if config.width % (4 * heads):  # half of a head's pairs turn by the row, and half by the column
        raise StrataError(f"its width of {config.width} does not make {heads} heads of a multiple of 4 values")
    return config


def encoder_shapes(config: EncoderConfig) -> layout.Shapes:
    width, merged = config.width, MERGE**2 * config.width
    weights: layout.Shapes = {PATCH_EMBEDDING: (width, math.prod(PATCH_SHAPE))}
    block = {"ln1": (width,), "attn_qkv": (3 * width, width), "attn_out": (width, width)}
    block |= {"ln2": (width,), "ffn_up": (config.ffn_width, width), "ffn_down": (width, config.ffn_width)}
    weights |= {f"v.blk.{number}.{name}": shape for number in range(config.blocks) for name, shape in block.items()}
    weights |= {"v.post_ln": (width,), "mm.0": (merged, merged), "mm.2": (config.out_width, merged)}
    biases = {f"{name}.bias": shape[:1] for name, shape in weights.items()}
    return weights | biases | {"v.position_embd": (config.table_side**2, width)}


def checked_encoder(tensors: Mapping[str, Tensor], config: EncoderConfig) -> dict[str, Tensor]:
    """With each matrix in one piece, however its file cuts it up."""
    joined = dict(tensors)
    if PATCH_EMBEDDING in joined:
        joined[PATCH_EMBEDDING] = _patch_matrix(joined[PATCH_EMBEDDING], joined.pop(_SECOND_FRAME, None), config)
    for number in range(config.blocks):
        for suffix in ("", ".bias"):
            names = [f"v.blk.{number}.attn_{part}{suffix}" for part in "qkv"]
            if all(name in joined for name in names):
                joined[f"v.blk.{number}.attn_qkv{suffix}"] = _stacked(names[0], [joined.pop(name) for name in names])
    return layout.checked_tensors(joined, encoder_shapes(config))


def _patch_matrix(first: Tensor, second: Tensor | None, config: EncoderConfig) -> Tensor:
    """llama.cpp has a tensor for each frame. The others have one for both."""
    frames, shape = [first] if second is None else [first, second], (config.width, math.prod(PATCH_SHAPE))
    if any(each.shape[-1] != PATCH or math.prod(each.shape) * len(frames) != math.prod(shape) for each in frames):
        raise StrataError(
            f"tensor {PATCH_EMBEDDING} has shape {list(first.shape)}; only {FRAMES} frames of {COLOURS} colours "
            f"and patches of {PATCH} pixels are supported"
        )
    by_colour = config.width, COLOURS, -1
    return views.rearranged(frames, shape, lambda *each: np.concatenate([x.reshape(by_colour) for x in each], 2))


def _stacked(name: str, parts: list[Tensor]) -> Tensor:
    if len(parts[0].shape) == 1:
        return views.rearranged(parts, (sum(part.shape[-1] for part in parts),), lambda *each: np.concatenate(each))
    if len({part.type for part in parts}) > 1:  # Ollama quantises the values less than the queries and keys
        parts = [views.convert(part, "F16") for part in parts]
    return views.join_rows(name, parts)


def as_llama_cpp_stores(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `encoder_tensors` and `checked_encoder`. llama.cpp adds only float32 vectors and positions."""
    stored = {}
    for name, tensor in tensors.items():
        is_added = len(tensor.shape) == 1 or name == "v.position_embd"
        full_name = name if name.endswith(".bias") else f"{name}.weight"
        stored[full_name] = views.convert(tensor, "F32") if is_added else tensor
    both = tensors[PATCH_EMBEDDING]
    both = both if both.type == "F16" else views.convert(both, "F32")  # the types that its convolution takes
    for frame, name in enumerate((f"{PATCH_EMBEDDING}.weight", _SECOND_FRAME)):
        shape = both.rows, COLOURS, PATCH, PATCH
        stored[name] = views.rearranged([both], shape, lambda x, frame=frame: x.reshape(-1, *PATCH_SHAPE)[:, :, frame])
    return stored
