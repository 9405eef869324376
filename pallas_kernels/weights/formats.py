"""Every GGUF type as one formula over a few integer fields:

    weight = scale * (step - step_zero) * step_unit * sign * value(code) + offset * floor

`scale` and `offset` are float16 bits. A field that a type lacks counts as 1, and a missing `offset` as 0.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import gguf.quants
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.weights import blocks


@dataclass(frozen=True)
class Field:
    every: int  # weights that share one item
    planes: tuple[int, ...]  # bits per item, lowest plane first; each a power of two up to 16


@dataclass(frozen=True)
class Format:
    block: int  # weights in one block of the file
    block_bytes: int
    split: blocks.Splitter
    fields: Mapping[str, Field]
    zero: int = 0  # value(code) = code - zero, unless one of the next three is set
    levels: tuple[int, ...] | None = None  # value(code) = levels[code]
    codebook: str | None = None  # a code names 4 or 8 values, in the grid of this GGUF type
    float_type: str | None = None  # the code is the weight's own bits
    step_zero: float = 0
    step_unit: float = 1
    trits: bool = False  # no code is 3, so a tile keeps them in less than two bits each

    @property
    def only_scaled(self) -> bool:
        """Whether a weight is just its value times a scale, which at least 64 neighbours share."""
        return self.fields.keys() == {"code", "scale"} and self.fields["scale"].every >= 64

    @property
    def signed_runs(self) -> bool:
        """Whether a weight is a magnitude from a codebook, times a sign, times a scale that 32 neighbours share."""
        return "sign" in self.fields and self.fields["step"].every == 32

    @property
    def scales_sums(self) -> bool:
        """Whether a product applies the scales to its sums, which are fewer than the weights."""
        return self.only_scaled or self.signed_runs


def _fields(code: tuple[int, ...], scale: int, *, group: int = 1, **more: tuple[int, int]) -> dict[str, Field]:
    extra = {name: Field(every, (bits,)) for name, (every, bits) in more.items()}
    return {"code": Field(group, code), **extra, "scale": Field(scale, (16,))}


def _grid(
    name: str, size: int, split: blocks.Splitter, code: tuple[int, ...], group: int, step: int, unit: float
) -> Format:
    signs = {} if name == "IQ1_S" else {"sign": (1, 1)}
    fields = _fields(code, 256, group=group, **signs, step=(step, 4))
    return Format(256, size, split, fields, codebook=name, step_zero=-0.5, step_unit=unit)


_IQ4, _FP4 = gguf.quants.IQ4_NL.kvalues, gguf.quants.MXFP4.kvalues
_MINIMA = {"step": (32, 8), "floor": (32, 8), "offset": (256, 16)}
_Q2_K = _fields((2,), 256, group=1, step=(16, 4), floor=(16, 4), offset=(256, 16))
FORMATS: Mapping[str, Format] = {
    "F32": Format(1, 4, blocks.floats(4), {"code": Field(1, (16, 16))}, float_type="float32"),
    "F16": Format(1, 2, blocks.floats(2), {"code": Field(1, (16,))}, float_type="float16"),
    "BF16": Format(1, 2, blocks.floats(2), {"code": Field(1, (16,))}, float_type="bfloat16"),
    "Q2_0": Format(64, 18, blocks.q2_0, _fields((2,), 64), zero=1),
    "Q4_0": Format(32, 18, blocks.nibbles(), _fields((4,), 32), zero=8),
    "Q4_1": Format(32, 20, blocks.nibbles(offset=True), _fields((4,), 32, offset=(32, 16))),
    "Q5_0": Format(32, 22, blocks.nibbles(fifth_bit=True), _fields((4, 1), 32), zero=16),
    "Q5_1": Format(32, 24, blocks.nibbles(offset=True, fifth_bit=True), _fields((4, 1), 32, offset=(32, 16))),
    "Q8_0": Format(32, 34, blocks.q8_0, _fields((8,), 32), zero=128),
    "Q2_K": Format(256, 84, blocks.q2_k, _Q2_K),
    "Q3_K": Format(256, 110, blocks.q3_k, _fields((2, 1), 256, step=(16, 8)), zero=4, step_zero=32),
    "Q4_K": Format(256, 144, blocks.q4_k(fifth_bit=False), _fields((4,), 256, group=1, **_MINIMA)),
    "Q5_K": Format(256, 176, blocks.q4_k(fifth_bit=True), _fields((4, 1), 256, group=1, **_MINIMA)),
    "Q6_K": Format(256, 210, blocks.q6_k, _fields((4, 2), 256, step=(16, 8)), zero=32, step_zero=128),
    "IQ4_NL": Format(32, 18, blocks.nibbles(), _fields((4,), 32), levels=_IQ4),
    "IQ4_XS": Format(256, 136, blocks.iq4_xs, _fields((4,), 256, step=(32, 8)), levels=_IQ4, step_zero=32),
    "IQ1_S": _grid("IQ1_S", 50, blocks.iq1_s, (8, 4), group=8, step=32, unit=1 / 4),
    "IQ1_M": _grid("IQ1_S", 56, blocks.iq1_m, (8, 4), group=8, step=16, unit=1 / 4),
    "IQ2_XXS": _grid("IQ2_XXS", 66, blocks.iq2_xxs, (8,), group=8, step=32, unit=1 / 4),
    "IQ2_XS": _grid("IQ2_XS", 74, blocks.iq2_xs, (8, 1), group=8, step=16, unit=1 / 4),
    "IQ2_S": _grid("IQ2_S", 82, blocks.iq2_s, (8, 2), group=8, step=16, unit=1 / 4),
    "IQ3_XXS": _grid("IQ3_XXS", 98, blocks.iq3_xxs, (8,), group=4, step=32, unit=1 / 2),
    "IQ3_S": _grid("IQ3_S", 110, blocks.iq3_s, (8, 1), group=4, step=32, unit=2),
    "TQ1_0": Format(256, 54, blocks.tq1_0, _fields((2,), 256), zero=1, trits=True),
    "TQ2_0": Format(256, 66, blocks.tq2_0, _fields((2,), 256), zero=1),
    "MXFP4": Format(32, 17, blocks.mxfp4, _fields((4,), 32), levels=_FP4),
    "NVFP4": Format(64, 36, blocks.nvfp4, _fields((4,), 16), levels=_FP4),
    "NVFP4_F16": Format(64, 40, blocks.nvfp4_f16, _fields((4,), 16), levels=_FP4),
}


@functools.cache
def codebook(name: str) -> np.ndarray:
    """int8[codes, 4 or 8]. IQ1's shift of 1/8 either way is the top bit of the code, and its values are in eighths."""
    source = getattr(gguf.quants, name)
    source.init_grid()
    grid = source.grid.reshape(source.grid_shape).astype(np.int8)
    return np.concatenate([8 * grid + 1, 8 * grid - 1]) if name == "IQ1_S" else grid


def from_bits(bits: Array, dtype: str = "float16") -> Array:
    narrowed = bits if dtype == "float32" else bits.astype(jnp.uint16)
    return lax.bitcast_convert_type(narrowed, jnp.dtype(dtype)).astype(jnp.float32)


def evaluate(kind: Format, fields: blocks.Fields) -> Array:
    """The formula at the top of this module: fields [rows, items] to float32[rows, columns]."""
    code = fields["code"]
    if kind.float_type:
        return from_bits(code, kind.float_type)

    def per_weight(name: str) -> Array:
        values = from_bits(fields[name]) if name in ("scale", "offset") else fields[name].astype(jnp.float32)
        return jnp.repeat(values, kind.fields[name].every, axis=1)

    if kind.codebook or kind.levels:
        table = codebook(kind.codebook) if kind.codebook else np.array(kind.levels)
        value = jnp.asarray(table, jnp.float32).at[code].get(mode="promise_in_bounds").reshape(len(code), -1)
    else:
        value = code.astype(jnp.float32) - kind.zero
    scale = per_weight("scale")
    if "step" in fields:
        scale *= (per_weight("step") - kind.step_zero) * kind.step_unit
    weight = scale * (value * (1 - 2 * per_weight("sign")) if "sign" in fields else value)
    if "offset" in fields:
        weight += per_weight("offset") * per_weight("floor") if "floor" in fields else per_weight("offset")
    return weight


def split_rows(raw: Array, kind: Format) -> blocks.Fields:
    """uint8[rows, row bytes] to fields [rows, items]."""
    return {name: items.reshape(len(raw), -1) for name, items in kind.split(raw.reshape(-1, kind.block_bytes)).items()}


def dequantize_blocks(raw: Array, type_name: str) -> Array:
    """Rows as a GGUF stores them, uint8[rows, row bytes], to float32[rows, columns]."""
    if type_name == "F8_E4M3":  # for tables alone, so it has no tiles
        return lax.bitcast_convert_type(raw, jnp.float8_e4m3fn).astype(jnp.float32)
    return evaluate(FORMATS[type_name], split_rows(raw, FORMATS[type_name]))
