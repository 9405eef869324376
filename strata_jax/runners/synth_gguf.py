"""Write a GGUF with a published model's shapes and types but random weights.

    python -m strata_jax.runners.synth_gguf PRESET PATH [--mtp inside|none|only] [--set layers=8,up=IQ3_S]

The full-size presets are for timing; the tiny ones are for comparing two engines' logits. Random weights route almost
uniformly and make drafts that are almost never accepted. With --set encoder=full or encoder=tiny the model sees: a
picture encoder is written beside it, as mmproj-NAME.gguf.
"""

import dataclasses
import math
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from absl import flags

from strata_jax.checkpoint import companions
from strata_jax.checkpoint.encoder_files import mmproj_keys
from strata_jax.checkpoint.quants import BLOCKS, FLOAT_TYPES, READABLE_TYPES, TYPE_IDS
from strata_jax.errors import StrataError
from strata_jax.files import FileKind, atomic_path, check_output, user_path
from strata_jax.runners.command_line import Command, named_values
from strata_jax.runners.synth_encoder import ENCODERS, encoder_config, encoder_entries
from strata_jax.runners.synth_model import MODEL_NAME, Entry, model_entries, model_keys
from strata_jax.runners.synth_presets import PRESETS, TYPES_BY_LAYER, Preset

RANDOM_MODEL = FileKind("a model with random weights", rb"GGUF.*general\.name.{12}" + MODEL_NAME.encode())


# fmt: off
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
    It lacks the tokenizer's merges, which are half of a header.
    """
    path = user_path(path)
    if preset not in PRESETS or mtp not in ("inside", "none", "only") or shards < 1:
        raise StrataError(f"presets are {', '.join(PRESETS)}; mtp is inside, none or only; shards is at least 1")
    fields = dataclasses.asdict(PRESETS[preset])
    fields |= {key: "F32" for key, value in fields.items() if f32 and _names_types(value)}
    for key, value in (overrides or {}).items():
        usual = fields.get(key)
        if key in TYPES_BY_LAYER:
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
    keys, entries = model_keys(model, mtp != "none"), list(model_entries(model, mtp))
    if hollow:
        del keys["tokenizer.ggml.merges"][1:]
    if shards == 1:
        write_gguf(path, keys, entries, None if hollow else seed)
        return path
    paths = [Path(f"{str(path).removesuffix('.gguf')}-{i + 1:05}-of-{shards:05}.gguf") for i in range(shards)]
    for shard in paths:
        check_output(shard, RANDOM_MODEL)
    for i, shard in enumerate(paths):
        split = {"split.no": np.uint16(i), "split.count": np.uint16(shards), "general.name": MODEL_NAME}
        split_keys = split | {"split.tensors.count": np.int32(len(entries))}
        own = entries[i - 1 :: shards - 1] if i else []
        write_gguf(shard, split_keys if i else keys | split_keys, own, None if hollow else seed)
    return paths[0]


def _names_types(value: object) -> bool:
    names = str(value).split()
    return bool(names) and set(names) <= set(READABLE_TYPES)


def _write_encoder(model: Preset, model_path: Path, seed: int | None) -> None:
    if not model.kinds.picture_encoder:
        raise StrataError(f"{model.architecture} models have no picture encoder")
    if model.encoder not in ENCODERS:
        raise StrataError(f"cannot set encoder={model.encoder}; the choices are none, {', '.join(ENCODERS)}")
    check_output(model_path, RANDOM_MODEL)
    config = encoder_config(model.encoder, model.width)
    keys, entries = (
        {"general.name": MODEL_NAME} | mmproj_keys(config),
        list(encoder_entries(config, model.encoder_type)),
    )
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
