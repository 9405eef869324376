"""The K/V cache: its types, and writing new rows into it in place."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.attention.heads import own_head, shape_head, shape_heads
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation
from pallas_kernels.weights.decoder import bytes_to_halves

KV_TYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16, "int8": jnp.uint8}
CAPACITY_STEP = 256  # a cache's capacity is a multiple of this
_SCALE_GROUP = 64


class Stored(NamedTuple):
    """Keys or values. As int8, each is kept as value + 128, with a scale for every 64."""

    data: Any  # [slots, kv heads, capacity, dim]
    scales: Any = None  # float32[slots, kv heads, capacity, groups]

    def read(self, slot: Array, first: Array, count: int) -> Array:
        """float32[kv heads, count, dim]."""

        def part(whole: Array) -> Array:
            return lax.dynamic_slice(whole, (slot, 0, first, 0), (1, whole.shape[1], count, whole.shape[3]))[0]

        values = part(self.data).astype(jnp.float32)
        if self.scales is None:
            return values
        return (values - 128) * jnp.repeat(part(self.scales), values.shape[2] // self.scales.shape[3], axis=2)

    def write(self, values: Array, rows: Rows) -> "Stored":
        place = (rows.slot, slice(None), jnp.where(rows.live, rows.position, self.data.shape[2]))
        if self.scales is None:
            return Stored(self.data.at[place].set(values.astype(self.data.dtype), mode="drop"))
        grouped = values.reshape(*values.shape[:2], self.scales.shape[3], -1)
        scales = jnp.abs(grouped).max(-1) / 127
        codes = (
            (jnp.round(grouped / jnp.maximum(scales, 1e-30)[..., None]) + 128).astype(jnp.uint8).reshape(values.shape)
        )
        return Stored(self.data.at[place].set(codes, mode="drop"), self.scales.at[place].set(scales, mode="drop"))


class KeyValues(NamedTuple):
    keys: Stored
    values: Stored

    @classmethod
    def empty(cls, slots: int, heads: int, capacity: int, dim: int, kind: str) -> "KeyValues":
        def side() -> Stored:
            groups = dim // math.gcd(dim, _SCALE_GROUP)
            scales = jnp.zeros((slots, heads, capacity, groups), jnp.float32) if kind == "int8" else None
            return Stored(jnp.zeros((slots, heads, capacity, dim), KV_TYPES[kind]), scales)

        return cls(side(), side())


def operand_type(data: Any) -> Any:
    """The 16-bit type in which the tensor cores receive a cache's contents."""
    return jnp.bfloat16 if data.dtype == jnp.bfloat16 else jnp.float16


def load_operands(stored: Stored, *index: Any, column: Any, offset: int = 0, mask: Any = True) -> list[Array]:
    """In a kernel: eight values from `column + offset`, as four words of `operand_type`."""
    words = simt.load(stored.data, *index, column, words=2 * stored.data.dtype.itemsize, offset=offset, mask=mask)
    if stored.data.dtype == jnp.float32:
        return [simt.pack_halves(*words[i : i + 2]) for i in range(0, 8, 2)]
    if stored.scales is None:
        return words
    scale = simt.load_one(stored.scales, *index, (column + offset) >> 6, mask=mask)
    both = simt.pack_halves(scale, scale)
    return [simt.half_mul(pair, both) for word in words for pair in bytes_to_halves(word)]


def _store(stored: Stored, index: tuple[Any, ...], column: Array, values: list[Array], mask: Array) -> None:
    if stored.scales is None:
        simt.store_floats(stored.data, *index, column, values=values, mask=mask)
        return
    scale = simt.lane_reduce(functools.reduce(jnp.maximum, map(jnp.abs, values)), _SCALE_GROUP // 8, jnp.maximum) / 127
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low byte.
    codes = [simt.as_word(x / jnp.maximum(scale, 1e-30) + (1.5 * 2**23 + 128)) for x in values]
    pairs = [simt.permute_bytes(codes[i], codes[i + 1], 0x40) for i in range(0, 8, 2)]
    words = [simt.permute_bytes(pairs[i], pairs[i + 1], 0x5410) for i in (0, 2)]
    simt.store(stored.data, *index, column, values=words, mask=mask)
    simt.store(stored.scales, *index, column >> 6, values=[scale], mask=mask & (column & _SCALE_GROUP - 1 == 0))


def _append(memory: SimpleNamespace, eps: float) -> None:
    (_, heads, dim), kv_heads = memory.queries.shape, memory.keys.shape[1]
    row, head, column, distinct = own_head(dim, heads + kv_heads)

    @simt.when(head < heads)
    def _query() -> None:
        query = simt.load(memory.projected, row, head, column, words=8)
        query = shape_head(query, column, dim, memory.norms[0], memory.turns, row, eps)
        simt.store_floats(memory.queries, row, head, column, values=query, mask=distinct)

    @simt.when(head >= heads)
    def _key_and_value() -> None:
        slot, length = simt.load_one(memory.slot, row), simt.load_one(memory.length, row)
        key, value = (simt.load(each, row, head - heads, column, words=8) for each in (memory.keys, memory.values))
        key = shape_head(key, column, dim, memory.norms[1], memory.turns, row, eps)
        for stored, values in zip(memory.cache, (key, value), strict=True):
            _store(stored, (slot, head - heads, length - 1), column, values, distinct & (length > 0))


@functools.partial(jax.jit, static_argnames=("eps", "implementation"))
def append(
    projected: Array,
    keys: Array,
    values: Array,
    norms: tuple[Array | None, Array | None],
    turns: Array,
    cache: KeyValues,
    rows: Rows,
    eps: float,
    *,
    implementation: Implementation,
) -> tuple[Array, KeyValues]:
    """Normalise and turn the queries and keys, and store the live rows' keys and values at their positions.

    `keys` and `values` are float32[rows, kv heads, dim]. The queries are the first `dim` of `projected`
    [rows, heads, dim or more], and come back as [rows, heads, dim].
    """
    (size, heads, _), (_, kv_heads, dim) = projected.shape, keys.shape
    if implementation == "reference":
        cache = KeyValues(
            cache.keys.write(shape_heads(keys, norms[1], turns, eps), rows), cache.values.write(values, rows)
        )
        return shape_heads(projected[..., :dim], norms[0], turns, eps), cache
    done = simt.launch(
        functools.partial(_append, eps=eps),
        "kv_append",
        implementation,
        blocks=size * (heads + kv_heads) // 4,
        threads=128,
        inputs={"projected": projected, "keys": keys, "values": values, "norms": norms, "turns": turns}
        | {"slot": rows.slot, "length": rows.length},
        state={"cache": cache},
        outputs={"queries": jax.ShapeDtypeStruct((size, heads, dim), operand_type(cache.keys.data))},
    )
    return done.queries, done.cache
