"""Keys and values: reading them from their pages, and writing new rows there in place."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.attention.heads import own_head, shape_head, shape_heads
from pallas_kernels.attention.pages import PAGE, SCALE_GROUP, Pages, Stored
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation
from pallas_kernels.weights.decoder import bytes_to_halves


def read(stored: Stored, memory: Array, page: Array) -> Array:
    """float32[kv heads, PAGE, dim]."""
    values = stored.data.read(memory, page).astype(jnp.float32)
    if stored.scales is None:
        return values
    return (values - 128) * jnp.repeat(stored.scales.read(memory, page), stored.data.dim // stored.scales.dim, axis=2)


def write(pages: Pages, keys: Array, values: Array, rows: Rows) -> Pages:
    """Store the live rows of float32[rows, kv heads, dim] at their positions."""
    memory, where = pages.memory, (pages.page_at(rows.slot, rows.position, rows.live), rows.position % PAGE)
    for stored, floats in ((pages.format.keys, keys), (pages.format.values, values)):
        if stored.scales is None:
            memory = stored.data.write(memory, *where, floats)
            continue
        grouped = floats.reshape(*floats.shape[:2], stored.scales.dim, -1)
        scales = jnp.abs(grouped).max(-1) / 127
        codes = jnp.round(grouped / jnp.maximum(scales, 1e-30)[..., None]) + 128
        memory = stored.scales.write(stored.data.write(memory, *where, codes.reshape(floats.shape)), *where, scales)
    return pages.within(memory)


def views(pages: Pages) -> tuple[Stored, Stored]:
    """In a kernel: the keys and the values."""
    return pages.format.keys.view(pages.memory), pages.format.values.view(pages.memory)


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
    scale = simt.lane_reduce(functools.reduce(jnp.maximum, map(jnp.abs, values)), SCALE_GROUP // 8, jnp.maximum) / 127
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low byte.
    codes = [simt.as_word(x / jnp.maximum(scale, 1e-30) + (1.5 * 2**23 + 128)) for x in values]
    pairs = [simt.permute_bytes(codes[i], codes[i + 1], 0x40) for i in range(0, 8, 2)]
    words = [simt.permute_bytes(pairs[i], pairs[i + 1], 0x5410) for i in (0, 2)]
    simt.store(stored.data, *index, column, values=words, mask=mask)
    simt.store(stored.scales, *index, column >> 6, values=[scale], mask=mask & (column & SCALE_GROUP - 1 == 0))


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
        pages = memory.pages.within(memory.pool)
        page = pages.load_page_at(slot, length - 1, mask=length > 0)
        key, value = (simt.load(each, row, head - heads, column, words=8) for each in (memory.keys, memory.values))
        key = shape_head(key, column, dim, memory.norms[1], memory.turns, row, eps)
        for stored, values in zip(views(pages), (key, value), strict=True):
            place = page, head - heads, length - 1 & PAGE - 1
            _store(stored, place, column, values, distinct & (length > 0) & (page >= 0))


@functools.partial(jax.jit, static_argnames=("eps", "implementation"))
def append(
    projected: Array,
    keys: Array,
    values: Array,
    norms: tuple[Array | None, Array | None],
    turns: Array,
    pages: Pages,
    rows: Rows,
    eps: float,
    *,
    implementation: Implementation,
) -> tuple[Array, Pages]:
    """Normalise and turn the queries and keys, and store the live rows' keys and values at their positions.

    `keys` and `values` are float32[rows, kv heads, dim]. The queries are the first `dim` of `projected`
    [rows, heads, dim or more], and come back as [rows, heads, dim].
    """
    (size, heads, _), (_, kv_heads, dim) = projected.shape, keys.shape
    if implementation == "reference":
        pages = write(pages, shape_heads(keys, norms[1], turns, eps), values, rows)
        return shape_heads(projected[..., :dim], norms[0], turns, eps), pages
    done = simt.launch(
        functools.partial(_append, eps=eps),
        "kv_append",
        implementation,
        blocks=size * (heads + kv_heads) // 4,
        threads=128,
        inputs={"projected": projected, "keys": keys, "values": values, "norms": norms, "turns": turns}
        | {"slot": rows.slot, "length": rows.length, "pages": pages.within(None)},
        state={"pool": pages.memory},
        outputs={"queries": jax.ShapeDtypeStruct((size, heads, dim), operand_type(pages.format.keys.data))},
    )
    return done.queries, pages.within(done.pool)
