"""Write a GGUF with a published model's shapes and types but random weights.

    python -m strata_jax.runners.synth_gguf PRESET PATH [--mtp inside|none|only] [--set layers=8,up=IQ3_S]

The full-size presets are for timing; the tiny ones are for comparing two engines' logits. Random weights route almost
uniformly and make drafts that are almost never accepted. With --set encoder=full or encoder=tiny the model sees: a
picture encoder is written beside it, as mmproj-NAME.gguf.
"""

import dataclasses
import itertools
import math
import os
import string
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from absl import flags

from strata_jax.checkpoint import companions
from strata_jax.checkpoint.architectures import ARCHITECTURES
from strata_jax.checkpoint.architectures.terms import Layers
from strata_jax.checkpoint.encoder_files import PICTURE_TOKENS, mmproj_keys
from strata_jax.checkpoint.quants import BLOCKS, FLOAT_TYPES, READABLE_TYPES, TYPE_IDS
from strata_jax.errors import StrataError
from strata_jax.files import FileKind, atomic_path, check_output, user_path
from strata_jax.runners.command_line import Command, named_values
from strata_jax.runners.synth_encoder import ENCODERS, encoder_config, encoder_entries

_NAME = "random weights"
RANDOM_MODEL = FileKind("a model with random weights", rb"GGUF.*general\.name.{12}" + _NAME.encode())
type Entry = tuple[str, tuple[int, ...], str | float]  # name, NumPy shape, type or the mean of a small F32 vector


@dataclasses.dataclass(frozen=True)
class Preset:
    """Sizes, and the type of each kind of matrix. The defaults are the tiny sizes and a Q4_K_M pack's types.

    A type within the layers may be several, with spaces between. The layers then take them in turn.
    """

    architecture: str
    vocab: int = 1024
    width: int = 256
    layers: int = 4
    heads: int = 4
    kv_heads: int = 2
    head: int = 128
    rope: int = 32
    k_heads: int = 2
    v_heads: int = 6
    state: int = 128
    experts: int = 16
    used: int = 4
    ffn: int = 256
    rank: int = 64
    index_heads: int = 4
    index_head: int = 128
    budget: int = 32
    ple_row: int = 32
    ple_size: int = 1009  # 0 for no n-gram table
    embd: str = "Q8_0"
    out: str = "Q6_K"
    qkv: str = "Q8_0"
    gate: str = "Q8_0"
    o: str = "Q8_0"
    shared: str = "Q8_0"
    shared_down: str = "Q8_0"
    up: str = "Q4_K"
    down: str = "Q5_K"
    hc: str = "Q8_0"
    small: str = "F32"
    table: str = "IQ4_NL"
    encoder: str = "none"  # or a key of `ENCODERS`
    encoder_type: str = "F16"

    @property
    def kinds(self) -> Layers:
        return ARCHITECTURES[self.architecture].layers

    @property
    def has_table(self) -> bool:
        return self.kinds.ngram_table and self.ple_size > 0

    def at(self, layer: int) -> "Preset":
        """With one type for each kind of matrix."""
        listed = {name: getattr(self, name).split() for name in _TYPES_BY_LAYER}
        return dataclasses.replace(self, **{name: types[layer % len(types)] for name, types in listed.items()})

    def spelling(self, name: str) -> str:
        """What llama.cpp's converter calls a norm of ours."""
        form = ARCHITECTURES[self.architecture].gguf
        assert form
        return {ours: theirs for theirs, ours in form.renames.items()}.get(name, name)


def _names_types(value: object) -> bool:
    names = str(value).split()
    return bool(names) and set(names) <= set(READABLE_TYPES)


def _in_layers(usual: str, other: str, *layers: int) -> str:
    return " ".join(other if layer in layers else usual for layer in range(48))


def _spread(**counts: int) -> str:
    """So many layers of each type, evenly mixed."""
    places = sorted(((n + 0.5) / count, type) for type, count in counts.items() for n in range(count))
    return " ".join(type for _, type in places)


# fmt: off
_TYPES_BY_LAYER = ("qkv", "gate", "o", "shared", "shared_down", "up", "down")
# The experts' types and their counts are those of ISTA's IQ3_S pack. Their order, and the others' choice, is ours.
_MIXED: dict[str, Any] = {"up": _spread(IQ2_S=20, IQ3_XXS=17, IQ3_S=10, IQ4_XS=1), "down": _spread(IQ4_NL=39, Q2_0=9),
                          "qkv": "IQ4_XS Q4_K Q5_K IQ3_S Q6_K", "gate": "Q3_K IQ4_XS Q4_K", "o": "Q4_K Q5_K Q6_K",
                          "shared": "Q4_K IQ4_XS Q6_K Q5_K Q3_K IQ3_S Q4_K",
                          "shared_down": "IQ4_NL Q8_0 Q5_0 Q4_0 Q8_0"}
# Those of Unsloth's UD-Q4_K_XL.
_Q4_XL: dict[str, Any] = {"up": _in_layers("Q4_K", "Q5_K", 2), "down": _in_layers("Q5_1", "Q8_0", 2, 4, 30, 46, 47),
                          "small": "F32", **dict.fromkeys(["embd", "out", "qkv", "gate", "o", "hc"], "Q8_0"),
                          "shared": "Q8_0", "shared_down": "Q8_0"}
_FULL: dict[str, Any] = {"vocab": 248320, "head": 256, "rope": 64, "k_heads": 16, "rank": 320, "budget": 2048,
                         "ple_row": 160, "ple_size": 200_003}  # only the n-gram table is shrunk: 0.3 GB for 28.8 GB
_Q2_PACK: dict[str, Any] = {"embd": "Q3_K", "out": "Q5_K", "qkv": "IQ4_XS", "gate": "Q3_K", "o": "Q4_K", "up": "Q2_0",
                            "down": "Q2_0", "shared": "Q4_K", "shared_down": "IQ4_NL", "hc": "BF16", "small": "BF16"}
_QWEN3: dict[str, Any] = {"vocab": 151936, "rope": 128}
_NEXT: dict[str, Any] = _FULL | {"vocab": 151936}
_QWEN4: dict[str, Any] = _FULL | {"width": 2048, "layers": 40, "heads": 16, "v_heads": 32, "index_head": 256,
                                  "ple_size": 0}
_FLASH_NEXT = Preset("qwen4exp", width=2560, layers=48, heads=24, v_heads=48, experts=512, used=10, ffn=640,
                     **_FULL, **_Q2_PACK)
PRESETS = {
    "flash-next": _FLASH_NEXT,
    "iq3": dataclasses.replace(_FLASH_NEXT, up="IQ3_S", down="IQ4_NL"),  # like the packs that people use most
    "mixed": dataclasses.replace(_FLASH_NEXT, **_MIXED),
    "q4-xl": dataclasses.replace(_FLASH_NEXT, **_Q4_XL),
    "35b": Preset("qwen35moe", width=2048, layers=40, heads=16, v_heads=32, experts=256, used=8, ffn=512, **_FULL),
    "8b": Preset("qwen3", width=4096, layers=36, heads=32, kv_heads=8, experts=0, ffn=12288, **_QWEN3),
    "30b": Preset("qwen3moe", width=2048, layers=48, heads=32, kv_heads=4, experts=128, used=8, ffn=768, **_QWEN3),
    "next-80b": Preset("qwen3next", width=2048, layers=48, heads=16, v_heads=32, experts=512, used=10, ffn=512,
                       **_NEXT),
    # Qwen4 has no GGUF form and no published sizes. These have transformers' default sizes, under Flash-Next's name.
    "qwen4": Preset("qwen4exp", experts=0, ffn=12288, index_heads=16, **_QWEN4),
    "qwen4-moe": Preset("qwen4exp", experts=512, used=10, ffn=512, index_heads=4, **_QWEN4),
    # With 4 index heads 1 block in 16 scores exactly 0, and engines break those ties differently.
    "tiny-qwen4exp": Preset("qwen4exp", ple_row=16, index_heads=8, table="F16", **_Q2_PACK),
    "tiny-qwen35moe": Preset("qwen35moe"),
    "tiny-qwen35": Preset("qwen35", experts=0),
    "tiny-qwen3next": Preset("qwen3next"),
    "tiny-qwen3moe": Preset("qwen3moe", rope=128),
    "tiny-qwen3": Preset("qwen3", rope=128, experts=0),
}
# By type: ({offset of a float16 scale: its relative size}, the rms of a block of random bytes at scale 1)
_SCALES: dict[str, tuple[dict[int, float], float]] = {
    "Q2_0": ({0: 1}, 1.22), "Q4_0": ({0: 1}, 4.6), "Q4_1": ({0: 1, 2: -7.5}, 4.6), "Q5_0": ({0: 1}, 9.2),
    "Q5_1": ({0: 1, 2: -15.5}, 9.2), "Q8_0": ({0: 1}, 73.9), "TQ1_0": ({52: 1}, 0.82), "TQ2_0": ({64: 1}, 1.22),
    "Q2_K": ({80: 1, 82: 1.5}, 13.9), "Q3_K": ({108: 1}, 43.3), "Q4_K": ({0: 1, 2: 7.5}, 257.5),
    "Q5_K": ({0: 1, 2: 15.5}, 528.5), "Q6_K": ({208: 1}, 1364.4), "MXFP4": ({}, 5.85), "NVFP4": ({}, 5.85),
    "IQ1_S": ({0: 1}, 7.3), "IQ1_M": ({}, 7.3), "IQ2_XXS": ({0: 1}, 53.5), "IQ2_XS": ({0: 1}, 56.0),
    "IQ2_S": ({0: 1}, 56.5), "IQ3_XXS": ({0: 1}, 142.4), "IQ3_S": ({0: 1}, 140.2), "IQ4_NL": ({0: 1}, 67.5),
    "IQ4_XS": ({0: 1}, 1244.0), "NVFP4_F16": ({0: 1, 2: 0.5, 4: 1.25, 6: -1}, 5.85),
}
# fmt: on
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<think>", "</think>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def generate(
    preset: str,
    path: str | os.PathLike[str],
    *,
    seed: int = 0,
    mtp: str = "inside",
    f32: bool = False,
    shards: int = 1,
    overrides: Mapping[str, int | str] | None = None,
    hollow: bool = False,
) -> Path:
    """Write the model and return its path; of several shards, the first, which holds metadata alone.

    A `hollow` file has real headers over a hole, and takes no disk. That is enough to plan or to compile.
    """
    path = user_path(path)
    if preset not in PRESETS or mtp not in ("inside", "none", "only") or shards < 1:
        raise StrataError(f"presets are {', '.join(PRESETS)}; mtp is inside, none or only; shards is at least 1")
    fields = dataclasses.asdict(PRESETS[preset])
    fields |= {key: "F32" for key, value in fields.items() if f32 and _names_types(value)}
    for key, value in (overrides or {}).items():
        usual = fields.get(key)
        if key in _TYPES_BY_LAYER:
            allowed = _names_types(value)
        else:
            allowed = value in READABLE_TYPES if usual in READABLE_TYPES else type(usual) is type(value)
        if not allowed:
            raise StrataError(f"cannot set {key}={value}; the sizes and types are {', '.join(list(fields)[1:])}")
        fields[key] = value
    model = Preset(**fields)
    if not model.kinds.delta_gate:  # of these architectures, only the hybrid ones have an MTP layer
        if mtp == "only":
            raise StrataError(f"{preset} has no MTP layer")
        mtp = "none"
    if model.encoder != "none":
        _write_encoder(model, path, None if hollow else seed)
    keys, entries = _metadata(model, mtp != "none"), list(_entries(model, mtp))
    if shards == 1:
        write_gguf(path, keys, entries, None if hollow else seed)
        return path
    paths = [Path(f"{str(path).removesuffix('.gguf')}-{i + 1:05}-of-{shards:05}.gguf") for i in range(shards)]
    for shard in paths:
        check_output(shard, RANDOM_MODEL)
    for i, shard in enumerate(paths):
        split = {"split.no": np.uint16(i), "split.count": np.uint16(shards), "general.name": _NAME}
        split_keys = split | {"split.tensors.count": np.int32(len(entries))}
        own = entries[i - 1 :: shards - 1] if i else []
        write_gguf(shard, split_keys if i else keys | split_keys, own, None if hollow else seed)
    return paths[0]


def _write_encoder(model: Preset, model_path: Path, seed: int | None) -> None:
    if not model.kinds.picture_encoder:
        raise StrataError(f"{model.architecture} models have no picture encoder")
    if model.encoder not in ENCODERS:
        raise StrataError(f"cannot set encoder={model.encoder}; the choices are none, {', '.join(ENCODERS)}")
    check_output(model_path, RANDOM_MODEL)
    config = encoder_config(model.encoder, model.width)
    keys, entries = {"general.name": _NAME} | mmproj_keys(config), list(encoder_entries(config, model.encoder_type))
    write_gguf(model_path.with_name(companions.encoder_name(model_path.name)), keys, entries, seed)


def random_blocks(rng: np.random.Generator, type: str, count: int, rms: float) -> np.ndarray:
    """uint8[count, block bytes]: random codes under finite scales, so that the weights have about this rms."""
    size = BLOCKS[type][1]
    if type in FLOAT_TYPES:
        values = rng.standard_normal(count, np.float32) * np.float32(rms)
        if type == "BF16":
            return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8).reshape(count, size)
        return values.astype(f"f{size}").view(np.uint8).reshape(count, size)
    scales, unit = _SCALES[type]
    blocks = rng.integers(0, 256, (count, size), np.uint8)
    step = rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-1, 1], (count, 1)) * rms / unit
    for offset, relative in scales.items():
        blocks[:, offset : offset + 2] = (step * relative).astype(np.float16).view(np.uint8)
    if type == "IQ1_M":  # the float16 scale lies in the top nibbles of the last four 16-bit words
        nibbles = (step.astype(np.float16).view(np.uint16) >> np.array([0, 4, 8, 12])) & 15
        blocks[:, 49::2] = (blocks[:, 49::2] & 15) | (nibbles << 4)
    elif type == "MXFP4":  # one power of two
        blocks[:, :1] = np.round(np.log2(abs(step))) + 128
    elif type == "NVFP4":  # four 8-bit floats, none of them rounded to 0
        wanted = 2 * abs(step) * rng.uniform(0.75, 1.25, (count, 4))
        blocks[:, :4] = np.maximum(gguf.quants.NVFP4.fp32_to_ue4m3(wanted), 1)
    return blocks


def write_gguf(
    path: str | os.PathLike[str], keys: Mapping[str, Any], entries: Sequence[Entry], seed: int | None
) -> None:
    """Each tensor's values depend on its name and the seed alone. Without a seed they are a hole in the file."""
    header = [b"GGUF", struct.pack("<IQQ", 3, len(entries), len(keys))]
    header += [_string(key) + _value(value) for key, value in keys.items()]
    offset = 0
    for name, shape, kind in entries:
        type = kind if isinstance(kind, str) else "F32"
        weights, size = BLOCKS[type]
        if shape[-1] % weights:
            raise StrataError(f"the rows of {name}, {shape[-1]} values, do not fit {type} blocks")
        header += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], TYPE_IDS[type], offset)]
        offset += math.prod(shape) // weights * size
        offset += -offset % 32
    pools: dict[tuple[str, float], np.ndarray] = {}
    with atomic_path(path, RANDOM_MODEL) as temporary, temporary.open("wb") as out:
        out.write(b"".join(header))
        if seed is None:
            out.truncate(out.tell() + -out.tell() % 32 + offset)
            return
        for entry in entries:
            out.write(bytes(-out.tell() % 32))
            _write_tensor(out, entry, seed, pools)
        out.write(bytes(-out.tell() % 32))


def _write_tensor(out: BinaryIO, entry: Entry, seed: int, pools: dict[tuple[str, float], np.ndarray]) -> None:
    name, shape, kind = entry
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if not isinstance(kind, str):
        out.write((kind * rng.uniform(0.7, 1.3, shape)).astype(np.float32).data)
        return
    weights, size = BLOCKS[kind]
    count, rms = math.prod(shape) // weights, 1.0 if "embd" in name else shape[-1] ** -0.5
    if "patch_embd" in name:  # a convolution, and no table
        rms = math.prod(shape[1:]) ** -0.5
    if math.prod(shape) <= 1 << 21:
        out.write(random_blocks(rng, kind, count, rms).data)
        return
    piece = (1 << 22) // size  # large tensors are cut from a pool at random offsets, at disk speed
    if (kind, rms) not in pools:
        pools[kind, rms] = random_blocks(np.random.default_rng([seed, TYPE_IDS[kind], shape[-1]]), kind, 4 * piece, rms)
    for done in range(0, count, piece):
        start = rng.integers(3 * piece)
        out.write(pools[kind, rms][start : start + min(piece, count - done)].data)


def _string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: Any) -> bytes:
    if isinstance(value, np.ndarray):  # of uint64
        return struct.pack("<IIQ", 9, 10, len(value)) + value.tobytes()
    if isinstance(value, list) and isinstance(value[0], str):
        return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(_string, value))
    if isinstance(value, list) and isinstance(value[0], float):
        return struct.pack(f"<IIQ{len(value)}f", 9, 6, len(value), *value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + _string(value)
    codes = {bool: (7, "?"), int: (4, "I"), float: (6, "f"), np.uint16: (2, "H"), np.int32: (5, "i")}
    code, layout = codes[type(value)]
    return struct.pack("<I" + layout, code, value)


def _mixer(m: Preset, prefix: str) -> list[Entry]:
    wide = 4 * m.width
    return [
        (f"{prefix}_norm", (wide,), 1.0),
        (f"{prefix}_down", (m.rank, wide), m.hc),
        (f"{prefix}_up", (wide, m.rank), m.hc),
    ]


def _entries(m: Preset, mtp: str) -> Iterator[Entry]:
    top: list[Entry] = [("token_embd", (m.vocab, m.width), m.embd), ("output", (m.vocab, m.width), m.out)]
    if not m.kinds.hyper_connections:
        top += [("output_norm", (m.width,), 1.0)]
    elif mtp != "only":
        top += _mixer(m, "output_hc")
        if m.has_table:
            top += [("per_layer_token_embd", (16 * (m.ple_size + 30), m.ple_row), m.table)]
    yield from ((f"{name}.weight", shape, kind) for name, shape, kind in top)
    for i in range(m.layers if mtp == "only" else 0, m.layers + (mtp != "none")):
        attends = i == m.layers or i % 4 == 3 or not m.kinds.delta_gate
        if not attends:
            yield f"blk.{i}.ssm_a", (m.v_heads,), -0.3
            yield f"blk.{i}.ssm_dt.bias", (m.v_heads,), -1.0
        yield from ((f"blk.{i}.{name}.weight", shape, kind) for name, shape, kind in _block(m.at(i), i, attends))


def _block(m: Preset, i: int, attends: bool) -> Iterator[Entry]:
    h, f, e, wide, hyper = m.width, m.ffn, m.experts, 4 * m.width, m.kinds.hyper_connections
    if hyper:
        for side in ("hc_attn", "hc_ffn"):
            yield from _mixer(m, side)
            yield f"{side}_inject", (4, wide), m.small
    else:
        yield from [("attn_norm", (h,), 1.0), (m.spelling("post_attention_norm"), (h,), 1.0)]
    if attends:
        q, kv = m.heads * m.head, m.kv_heads * m.head
        yield "attn_q", (2 * q if m.kinds.gated_attention else q, h), m.qkv
        yield from [("attn_k", (kv, h), m.qkv), ("attn_v", (kv, h), m.o)]
        yield "attn_output", (h, q), m.o
        yield from [("attn_q_norm", (m.head,), 1.0), ("attn_k_norm", (m.head,), 1.0)]
        if m.kinds.index_block:
            yield "indexer.q_proj", (m.index_head * m.index_heads, h), m.small
            yield "indexer.k_proj", (m.index_head, h), m.small
            yield from [("indexer.q_norm", (m.index_head,), 1.0), ("indexer.k_norm", (m.index_head,), 1.0)]
    else:
        values, channels = m.v_heads * m.state, (2 * m.k_heads + m.v_heads) * m.state
        yield from [("attn_qkv", (channels, h), m.qkv), ("attn_gate", (values, h), m.gate)]
        yield "ssm_out", (h, values), m.o
        if m.kinds.grouped_value_heads:
            yield "ssm_ba", (2 * m.v_heads, h), m.small
        else:
            yield from [("ssm_alpha", (m.v_heads, h), m.small), ("ssm_beta", (m.v_heads, h), m.small)]
        yield "ssm_conv1d", (channels, 4), "F32"
        yield "ssm_norm", (m.state,), 1.0
    if e:
        shared = m.kinds.feed_forward == "experts and shared"
        yield "ffn_gate_inp", (e, h), m.small
        if shared:
            yield "ffn_gate_inp_shexp", (h,), "F32"
        yield from [("ffn_gate_exps", (e, f, h), m.up), ("ffn_up_exps", (e, f, h), m.up)]
        yield "ffn_down_exps", (e, h, f), m.down
        if shared:
            yield from [("ffn_gate_shexp", (f, h), m.shared), ("ffn_up_shexp", (f, h), m.shared)]
            yield "ffn_down_shexp", (h, f), m.shared_down
    else:
        yield from [("ffn_gate", (f, h), m.up), ("ffn_up", (f, h), m.up), ("ffn_down", (h, f), m.down)]
    if m.has_table and i == 1:
        yield from [("ple_key", (wide, h), m.up), ("ple_value", (h, h), m.hc), ("ple_conv1d", (wide, 4), "F32")]
        yield from [(f"ple_norm_{part}", (wide,), 1.0) for part in ("key", "query", "conv")]
    if i == m.layers:
        yield "nextn.eh_proj", (h, 2 * h), m.o
        yield "nextn.enorm", (h,), 1.0
        yield "nextn.hnorm", (wide if hyper else h,), 1.0
        yield from _mixer(m, "nextn.hc_head") if hyper else [("nextn.shared_head_norm", (h,), 1.0)]


def _metadata(m: Preset, mtp: bool) -> dict[str, Any]:
    blocks, first_special, third = m.layers + mtp, m.vocab - len(_SPECIAL), m.rope // 6 + 1
    # fmt: off
    keys: dict[str, Any] = {
        "block_count": blocks, "context_length": 262144, "embedding_length": m.width, "full_attention_interval": 4,
        "attention.head_count": m.heads, "attention.head_count_kv": m.kv_heads, "attention.key_length": m.head,
        "attention.value_length": m.head, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e7,
        "rope.dimension_count": m.rope, "rope.dimension_sections": [third, third, m.rope // 2 - 2 * third, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": m.state, "ssm.group_count": m.k_heads,
        "ssm.time_step_rank": m.v_heads, "ssm.inner_size": m.v_heads * m.state,
    }
    if not m.kinds.delta_gate:
        hybrid = ("ssm.", "full_attention_interval", "rope.dimension_sections")
        keys = {key: value for key, value in keys.items() if not key.startswith(hybrid)}
    if mtp:
        keys["nextn_predict_layers"] = 1
    if m.experts:
        keys |= {"expert_count": m.experts, "expert_used_count": m.used, "expert_feed_forward_length": m.ffn}
        if m.kinds.feed_forward == "experts and shared":
            keys["expert_shared_feed_forward_length"] = m.ffn
    else:
        keys["feed_forward_length"] = m.ffn
    if m.kinds.hyper_connections:
        keys |= {
            "hyper_connection.count": 4, "hyper_connection.low_rank": m.rank,
            "attention.indexer.head_count": m.index_heads, "attention.indexer.key_length": m.index_head,
            "attention.indexer.top_k": m.budget,
            "attention.compress_ratios": [4 * (i % 4 == 3 or i == m.layers) for i in range(blocks)],
        }
    if m.has_table and m.encoder != "none":  # llama.cpp's n-grams would take a picture for end tokens
        keys["ple.image_token_id"] = first_special - len(PICTURE_TOKENS) + PICTURE_TOKENS.index("<|image_pad|>")
    if m.has_table:
        sizes = np.uint64(m.ple_size) + 2 * np.arange(16, dtype=np.uint64)
        keys |= {
            "ple.layers": [1], "ple.ngram_size": 3, "ple.heads_per_ngram": 8, "ple.conv_kernel": 4,
            "ple.eos_token_id": first_special, "embedding_length_per_layer_input": m.ple_row,
            "ple.head_vocab_sizes": sizes, "ple.head_offsets": np.cumsum(sizes) - sizes,
            "ple.layer_multipliers": np.array([23703573157769, 20109073645365, 8052911324071], np.uint64),
        }
    # fmt: on
    general = {"general.architecture": m.architecture, "general.name": _NAME}
    tokenizer = _tokenizer(first_special, [] if m.encoder == "none" else list(PICTURE_TOKENS))
    return general | {f"{m.architecture}.{key}": value for key, value in keys.items()} | tokenizer


def _tokenizer(first_special: int, for_pictures: list[str]) -> dict[str, Any]:
    """Byte-level BPE: the 256 bytes, lower-case words in order of length, any `for_pictures`, and the special ones."""
    ordinary = first_special - len(for_pictures)
    shifted = itertools.count(256)
    alphabet = [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(shifted)) for b in range(256)]
    spellings = (w for n in itertools.count(2) for w in itertools.product(string.ascii_lowercase, repeat=n))
    words = ["".join(letters) for letters in itertools.islice(spellings, ordinary - 256)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": alphabet + words + for_pictures + _SPECIAL,
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "tokenizer.ggml.token_type": [1] * ordinary + [3] * (len(for_pictures) + 3) + [4] * 4,
        "tokenizer.ggml.bos_token_id": first_special,
        "tokenizer.ggml.eos_token_id": first_special + 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _TEMPLATE,
    }


def main(arguments: Sequence[str]) -> None:
    if len(arguments) != 2:
        raise StrataError(f"give a preset ({', '.join(PRESETS)}) and a path")
    options = flags.FLAGS
    chosen = {"seed": options.seed, "mtp": options.mtp, "f32": options.f32, "shards": options.shards}
    print(generate(arguments[0], arguments[1], overrides=named_values(options.set), **chosen))


def define_flags() -> None:
    flags.DEFINE_integer("seed", 0, "Seed of the weights.", lower_bound=0)
    flags.DEFINE_enum("mtp", "inside", ["inside", "none", "only"], "Where the MTP layer goes; 'only' writes a sidecar.")
    flags.DEFINE_bool("f32", False, "Store every tensor as F32.")
    flags.DEFINE_integer("shards", 1, "Number of files; the first of several holds metadata alone.", lower_bound=1)
    flags.DEFINE_list("set", [], "Sizes or types to change, such as layers=8,up=IQ3_S.")


COMMAND = Command(__doc__, main, define_flags, takes_arguments=True)

if __name__ == "__main__":
    COMMAND.run_as_script()
