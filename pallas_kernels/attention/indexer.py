"""The cache of sparse attention's indexer: one key for each complete block of four tokens."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.attention.heads import own_head, shape_head, shape_heads
from pallas_kernels.rows import TILE, Rows, look_back, remember
from pallas_kernels.simt import Implementation

INDEX_BLOCK = 4
_RING = 2 * TILE


class IndexCache(NamedTuple):
    raw: Any  # float32[slots, ring, dim]: the latest keys, not yet pooled
    pooled: Any  # [slots, capacity / 4, dim]

    @classmethod
    def empty(cls, slots: int, capacity: int, dim: int, kv: str) -> "IndexCache":
        pooled = jnp.zeros((slots, capacity // INDEX_BLOCK, dim), jnp.float32 if kv == "f32" else jnp.float16)
        return cls(jnp.zeros((slots, _RING, dim), jnp.float32), pooled)


def _append(memory: SimpleNamespace, eps: float, chunk: bool) -> None:
    _, heads, dim = memory.queries.shape
    row, head, column, distinct = own_head(dim, heads + 1)

    @simt.when(head < heads)
    def _query() -> None:
        query = simt.load(memory.projected, row, head, column, words=8)
        query = shape_head(query, column, dim, memory.norms[0], memory.turns[0], row, eps)
        simt.store_floats(memory.queries, row, head, column, values=query, mask=distinct)

    @simt.when(head == heads)
    def _key() -> None:
        slot, length, offset = (simt.load_one(each, row) for each in memory.places)
        total: list[Any] = [0.0] * 8
        for back in reversed(range(INDEX_BLOCK)):
            key = simt.load(memory.keys, row - back, column, words=8, mask=offset >= back)
            kept = simt.load(memory.cache.raw, slot, length - 1 - back & _RING - 1, column, words=8, mask=offset < back)
            total = [so_far + (a + b) for so_far, a, b in zip(total, key, kept, strict=True)]
        live = distinct & (length > 0)
        if not chunk:  # a chunk is longer than the ring, so its rows would race
            simt.store(memory.cache.raw, slot, length - 1 & _RING - 1, column, values=key, mask=live)
        pooled = shape_head(
            [x * (1 / INDEX_BLOCK) for x in total], column, dim, memory.norms[1], memory.turns[1], row, eps
        )
        closes = live & (length & INDEX_BLOCK - 1 == 0)
        simt.store_floats(memory.cache.pooled, slot, (length >> 2) - 1, column, values=pooled, mask=closes)


@functools.partial(jax.jit, static_argnames=("eps", "implementation"))
def index_append(
    projected: Array,
    keys: Array,
    norms: tuple[Array, Array],
    turns: tuple[Array, Array],
    cache: IndexCache,
    rows: Rows,
    eps: float,
    *,
    implementation: Implementation,
) -> tuple[Array, IndexCache]:
    """Shape the index queries [rows, heads, dim], and pool `keys` [rows, dim] where a row completes a block.

    `turns` is RoPE at each row's position, and at three before it, where such a block begins.
    """
    if implementation == "reference":
        terms = [look_back(cache.raw, keys, rows, back) for back in reversed(range(INDEX_BLOCK))]
        key = shape_heads(sum(terms[1:], terms[0])[:, None] / INDEX_BLOCK, norms[1], turns[1], eps)[:, 0]
        closes = rows.live & (rows.length % INDEX_BLOCK == 0)
        block = jnp.where(closes, rows.position // INDEX_BLOCK, cache.pooled.shape[1])
        pooled = cache.pooled.at[rows.slot, block].set(key.astype(cache.pooled.dtype), mode="drop")
        return shape_heads(projected, norms[0], turns[0], eps), IndexCache(remember(cache.raw, keys, rows), pooled)
    done = simt.launch(
        functools.partial(_append, eps=eps, chunk=rows.chunk),
        "index_append",
        implementation,
        blocks=len(keys) * (projected.shape[1] + 1) // 4,
        threads=128,
        inputs={"projected": projected, "keys": keys, "norms": norms, "turns": turns}
        | {"places": (rows.slot, rows.length, rows.offset)},
        state={"cache": cache},
        outputs={"queries": jax.ShapeDtypeStruct(projected.shape, jnp.float16)},
    )
    return done.queries, done.cache._replace(raw=remember(done.cache.raw, keys, rows)) if rows.chunk else done.cache
