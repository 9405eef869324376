"""Model files for the tests, written with the gguf and safetensors packages and not with the code under test."""

import enum
import json
import re
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

from strata_jax.checkpoint.gguf_file import read_gguf

GOLDEN = Path(__file__).parents[1] / "golden"
PRESETS = ("tiny-qwen4exp", "tiny-qwen35moe", "tiny-qwen35")
# Small enough to rewrite in every test. The n-gram rows must add up to the width.
SMALL = {"vocab": 320, "width": 64, "head": 32, "rope": 16, "state": 16, "experts": 4, "used": 2, "ffn": 128}
SMALL |= {"rank": 8, "index_heads": 2, "ple_row": 4, "ple_size": 11}
Q2_0, FP8 = enum.IntEnum("NewType", {"Q2_0": 42, "F8_E4M3": 43})


def load_gguf(path):
    """A float GGUF's metadata and arrays, to edit."""
    metadata, tensors = read_gguf(Path(path))
    return dict(metadata.values), {name: tensor.values() for name, tensor in tensors.items()}


def save_gguf(path, metadata, arrays):
    """An array is float32, or (bytes, shape, type) to store as it is."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            wide = isinstance(value, list) and type(value[0]) is int and max(value) >= 1 << 31
            writer.add_key_value(
                key, value, gguf.GGUFValueType.get_type(value), gguf.GGUFValueType.UINT64 if wide else None
            )
    for name, array in arrays.items():
        if isinstance(array, tuple):
            raw, shape, kind = array
            writer.add_tensor(name, np.ascontiguousarray(raw).view(np.int8), raw_shape=shape, raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(array, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_folder(folder, settings, arrays, shards=1):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    names = ["model.safetensors"] if shards == 1 else [f"model-{i + 1}-of-{shards}.safetensors" for i in range(shards)]
    where = {name: names[i % shards] for i, name in enumerate(arrays)}
    for file in names:
        mine = {name: np.ascontiguousarray(array) for name, array in arrays.items() if where[name] == file}
        safetensors.numpy.save_file(mine, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


def load_folder(folder):
    """A golden folder's settings, and its arrays widened to float32."""
    arrays = {}
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        if stored["dtype"] == "I64":
            flat = np.frombuffer(stored["data"], np.int64)
        else:
            flat = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        arrays[name] = flat.reshape(stored["shape"])
    return json.loads((folder / "config.json").read_text()), arrays


def as_ollama_writes(name, path):
    """The golden `sees-NAME` as one GGUF, under the names that Ollama's converter gives the encoder and its keys."""
    metadata, arrays = load_gguf(GOLDEN / f"converted-sees-{name}.gguf")
    settings, stored = load_folder(GOLDEN / f"sees-{name}")
    renames = {"model.visual": "v", "patch_embed.proj": "patch_embed", "blocks": "blk", "attn.proj": "attn_out"}
    for key in filter(re.compile(r"model\.visual\.").match, stored):
        array = stored[key]
        for old, new in renames.items():
            key = key.replace(old, new)
        if "attn.qkv" in key:
            names = (key.replace("attn.qkv", f"attn_{part}") for part in "qkv")
            arrays |= dict(zip(names, np.split(array, 3), strict=True))
        else:
            arrays[key] = array.reshape(-1, *array.shape[2:]) if array.ndim == 5 else array
    vision = settings["vision_config"]
    keys = {"vision.block_count": vision["depth"], "vision.attention.head_count": vision["num_heads"]}
    keys["mrope_sections"] = metadata.pop(f"{name}.rope.dimension_sections")[:3]
    return save_gguf(path, metadata | {f"{name}.{key}": value for key, value in keys.items()}, arrays)


def mtp_as_hf(block):
    """A draft block's arrays, under their names in DraftCheckpoint, as a Hugging Face checkpoint has them."""
    block = {name: array - 1 if "norm" in name else array for name, array in block.items()}
    top, layer = {}, {}
    if "nextn.hc_head_norm" in block:
        top["fc_embedding"], top["fc_hidden"] = np.hsplit(block.pop("nextn.eh_proj"), 2)
        layer["self_attn.indexer.index_qk_proj"] = np.vstack([block.pop(f"indexer.{x}_proj") for x in "qk"])
    experts = {}
    if "ffn_gate_exps" in block:
        experts["gate_up_proj"] = np.concatenate([block.pop("ffn_gate_exps"), block.pop("ffn_up_exps")], axis=1)
        experts["down_proj"] = block.pop("ffn_down_exps")
    for name, array in block.items():
        renamed = name
        for pattern, replacement in _MTP_RULES:
            renamed = re.sub(pattern, replacement, renamed)
        (top if name.startswith("nextn.") else layer)[renamed] = array
    return (
        {f"mtp.{name}.weight": array for name, array in top.items()}
        | {f"mtp.layers.0.{name}.weight": array for name, array in layer.items()}
        | {f"mtp.layers.0.mlp.experts.{name}": array for name, array in experts.items()}
    )


_MTP_RULES = [
    ("^nextn.eh_proj", "fc"),
    ("^nextn.enorm", "pre_fc_norm_embedding"),
    ("^nextn.hnorm", "pre_fc_norm_hidden"),
    ("^nextn.shared_head_norm", "norm"),
    ("^attn_norm", "input_layernorm"),
    ("^post_attention_norm", "post_attention_layernorm"),
    ("^attn_([qk])_norm", r"self_attn.\1_norm"),
    ("^attn_([qkvo]).*", r"self_attn.\1_proj"),
    ("^indexer.(.)_norm", r"self_attn.indexer.\1_layernorm"),
    ("^ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("^ffn_gate_inp", "mlp.gate"),
    ("^ffn_(.*)_shexp", r"mlp.shared_expert.\1_proj"),
    ("^ffn_(.*)", r"mlp.\1_proj"),
    ("^nextn.hc_head_", "hyper_connection_mixer:"),
    ("^hc_attn_", "attn_hyper_connection:"),
    ("^hc_ffn_", "mlp_hyper_connection:"),
    (":norm", ".hc_norm"),
    (":inject", ".block_inject_weight"),
    (":", ".input_mix_weight_"),
]


def values_of(tensors):
    return {name: tensor.values() for name, tensor in tensors.items()}
