"""Cuts GGUF blocks, uint8[blocks, bytes], into the integer fields of `formats.Format`, each [blocks, items]."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Fields = dict[str, Array]
Splitter = Callable[[Array], Fields]


def _cut(blocks: Array, *sizes: int) -> list[Array]:
    return jnp.split(blocks.astype(jnp.uint32), np.cumsum(sizes).tolist(), axis=1)


def _little_endian(data: Array, size: int = 2) -> Array:
    grouped = data.reshape(len(data), -1, size)
    return sum((grouped[..., i] << 8 * i for i in range(1, size)), grouped[..., 0])


def _bits(data: Array, bits: int, run: int = 1, per_item: int | None = None) -> Array:
    """Items of `bits` bits: the lowest of `run` consecutive bytes first, then the next lowest of the same bytes."""
    shifts = jnp.arange(per_item or 8 // bits, dtype=jnp.uint32)[:, None] * bits
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _half_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values.astype(jnp.float16), jnp.uint16).astype(jnp.uint32)


def _signs(seven: Array) -> Array:
    """Seven stored signs; the eighth makes their number even."""
    return _bits(seven | (lax.population_count(seven) & 1) << 7, 1)


def floats(size: int) -> Splitter:
    return lambda blocks: {"code": _little_endian(blocks.astype(jnp.uint32), size)}


def nibbles(*, offset: bool = False, fifth_bit: bool = False) -> Splitter:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""

    def split(blocks: Array) -> Fields:
        scale, minimum, high, low = _cut(blocks, 2, 2 * offset, 4 * fifth_bit)
        code = _bits(low, 4, 16) | _bits(high, 1) << 4 if fifth_bit else _bits(low, 4, 16)
        return {"scale": _little_endian(scale), "code": code} | ({"offset": _little_endian(minimum)} if offset else {})

    return split


def q2_0(blocks: Array) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"scale": _little_endian(scale), "code": _bits(codes, 2)}


def q8_0(blocks: Array) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"scale": _little_endian(scale), "code": codes ^ 128}


def q2_k(blocks: Array) -> Fields:
    steps, codes, scale, offset = _cut(blocks, 16, 64, 2)
    fields = {"scale": _little_endian(scale), "offset": _little_endian(offset) ^ 0x8000}
    return fields | {"step": steps & 15, "floor": steps >> 4, "code": _bits(codes, 2, 32)}


def q3_k(blocks: Array) -> Fields:
    high, low, low_steps, high_steps, scale = _cut(blocks, 32, 64, 8, 4)
    step = _bits(low_steps, 4, 8) | _bits(high_steps, 2, 4) << 4
    return {"scale": _little_endian(scale), "step": step, "code": _bits(low, 2, 32) | _bits(high, 1, 32) << 2}


def q4_k(*, fifth_bit: bool) -> Splitter:
    """Q4_K and Q5_K."""

    def split(blocks: Array) -> Fields:
        scale, offset, steps, floors, rest, high, low = _cut(blocks, 2, 2, 4, 4, 4, 32 * fifth_bit)
        return {
            "scale": _little_endian(scale),
            "offset": _little_endian(offset) ^ 0x8000,  # the file's minimum is subtracted
            "step": jnp.concatenate([steps & 63, rest & 15 | steps >> 6 << 4], 1),
            "floor": jnp.concatenate([floors & 63, rest >> 4 | floors >> 6 << 4], 1),
            "code": _bits(low, 4, 32) | _bits(high, 1, 32) << 4 if fifth_bit else _bits(low, 4, 32),
        }

    return split


def q6_k(blocks: Array) -> Fields:
    low, high, steps, scale = _cut(blocks, 128, 64, 16)
    return {"scale": _little_endian(scale), "step": steps ^ 128, "code": _bits(low, 4, 64) | _bits(high, 2, 32) << 4}


def iq4_xs(blocks: Array) -> Fields:
    scale, high, low, codes = _cut(blocks, 2, 2, 4)
    return {"scale": _little_endian(scale), "step": _bits(low, 4) | _bits(high, 2) << 4, "code": _bits(codes, 4, 16)}


def _signs_and_step(data: Array) -> Fields:
    words = _little_endian(data, 4)
    return {"step": words >> 28, "sign": _signs(_bits(words, 7, per_item=4))}


def iq2_xxs(blocks: Array) -> Fields:
    scale, rest = _cut(blocks, 2)
    codes, extras = (rest.reshape(-1, 8, 2, 4)[:, :, i].reshape(-1, 32) for i in range(2))
    return {"scale": _little_endian(scale), "code": codes} | _signs_and_step(extras)


def iq2_xs(blocks: Array) -> Fields:
    scale, pairs, steps = _cut(blocks, 2, 64)
    both = _little_endian(pairs)
    return {"scale": _little_endian(scale), "step": _bits(steps, 4), "code": both & 511, "sign": _signs(both >> 9)}


def iq2_s(blocks: Array) -> Fields:
    scale, low, signs, high, steps = _cut(blocks, 2, 32, 32, 8)
    fields = {"scale": _little_endian(scale), "step": _bits(steps, 4)}
    return fields | {"code": low | _bits(high, 2) << 8, "sign": _bits(signs, 1)}


def iq3_xxs(blocks: Array) -> Fields:
    scale, codes, extras = _cut(blocks, 2, 64)
    return {"scale": _little_endian(scale), "code": codes} | _signs_and_step(extras)


def iq3_s(blocks: Array) -> Fields:
    scale, low, high, signs, steps = _cut(blocks, 2, 64, 8, 32)
    fields = {"scale": _little_endian(scale), "step": _bits(steps, 4)}
    return fields | {"code": low | _bits(high, 1) << 8, "sign": _bits(signs, 1)}


def iq1_s(blocks: Array) -> Fields:
    scale, low, rest = _cut(blocks, 2, 32)
    extras = _little_endian(rest)
    high = _bits(extras, 3, per_item=4) | jnp.repeat(extras >> 15, 4, axis=1) << 3
    return {"scale": _little_endian(scale), "step": extras >> 12 & 7, "code": low | high << 8}


def iq1_m(blocks: Array) -> Fields:
    low, high, rest = _cut(blocks, 32, 16)
    extras = _little_endian(rest)
    scale = sum((extras[:, i : i + 1] >> 12 << 4 * i for i in range(1, 4)), extras[:, :1] >> 12)
    return {"scale": scale, "step": _bits(extras, 3, per_item=4), "code": low | _bits(high, 4) << 8}


def tq1_0(blocks: Array) -> Fields:
    *runs, scale = _cut(blocks, 32, 16, 4)
    digits = [
        ((run[:, None] * 3 ** np.arange(count, dtype=np.uint32)[:, None] & 255) * 3 >> 8).reshape(len(run), -1)
        for run, count in zip(runs, (5, 5, 4), strict=True)
    ]
    return {"scale": _little_endian(scale), "code": jnp.concatenate(digits, 1)}


def tq2_0(blocks: Array) -> Fields:
    codes, scale = _cut(blocks, 64)
    return {"scale": _little_endian(scale), "code": _bits(codes, 2, 32)}


def mxfp4(blocks: Array) -> Fields:
    """The power-of-two scale becomes a float16, which is exact from 2^-24 to 2^15."""
    exponent, codes = _cut(blocks, 1)
    scale = lax.bitcast_convert_type(jnp.maximum(exponent, 1) - 1 << 23, jnp.float32)
    return {"scale": _half_bits(scale), "code": _bits(codes, 4, 16)}


def nvfp4(blocks: Array) -> Fields:
    scales, codes = _cut(blocks, 4)
    halved = lax.bitcast_convert_type((scales & 127).astype(jnp.uint8), jnp.float8_e4m3fn).astype(jnp.float32) / 2
    halved = jnp.where(scales == 127, 0, jnp.where(scales == 255, 240, halved))
    return {"scale": _half_bits(halved), "code": _bits(codes, 4, 8)}


def nvfp4_f16(blocks: Array) -> Fields:
    """NVFP4 as the loader rewrites it when the tensor has a scale of its own: four float16 scales, then the codes."""
    scales, codes = _cut(blocks, 8)
    return {"scale": _little_endian(scales), "code": _bits(codes, 4, 8)}
