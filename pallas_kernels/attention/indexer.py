"""The cache of sparse attention's indexer: one key for each complete block of four tokens."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.attention.heads import own_head, shape_head, shape_heads
from pallas_kernels.attention.pages import INDEX_BLOCK, PAGE, Pages
from pallas_kernels.rows import TILE, Rows, look_back, remember
from pallas_kernels.simt import Implementation

_RING = 2 * TILE


def empty_ring(slots: int, dim: int) -> Array:
    """For each slot's latest keys, which are not yet pooled."""
    return jnp.zeros((slots, _RING, dim), jnp.float32)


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
        page = memory.pages.load_page_at(slot, length - 1, mask=length > 0)
        total: list[Any] = [0.0] * 8
        for back in reversed(range(INDEX_BLOCK)):
            key = simt.load(memory.keys, row - back, column, words=8, mask=offset >= back)
            kept = simt.load(memory.ring, slot, length - 1 - back & _RING - 1, column, words=8, mask=offset < back)
            total = [so_far + (a + b) for so_far, a, b in zip(total, key, kept, strict=True)]
        live = distinct & (length > 0)
        if not chunk:  # a chunk is longer than the ring, so its rows would race
            simt.store(memory.ring, slot, length - 1 & _RING - 1, column, values=key, mask=live)
        pooled = shape_head(
            [x * (1 / INDEX_BLOCK) for x in total], column, dim, memory.norms[1], memory.turns[1], row, eps
        )
        closes = live & (length & INDEX_BLOCK - 1 == 0) & (page >= 0)
        index, entry = memory.pages.format.index_keys.view(memory.pool), (length - 1 & PAGE - 1) >> 2
        simt.store_floats(index, page, 0, entry, column, values=pooled, mask=closes)


@functools.partial(jax.jit, static_argnames=("eps", "implementation"))
def index_append(
    projected: Array,
    keys: Array,
    norms: tuple[Array, Array],
    turns: tuple[Array, Array],
    ring: Array,
    pages: Pages,
    rows: Rows,
    eps: float,
    *,
    implementation: Implementation,
) -> tuple[Array, Array, Pages]:
    """Shape the index queries [rows, heads, dim], and pool `keys` [rows, dim] where a row completes a block.

    `turns` is RoPE at each row's position, and at three before it, where such a block begins. Also returns the
    ring and the pages.
    """
    if implementation == "reference":
        terms = look_back(ring, keys, rows, INDEX_BLOCK)
        key = shape_heads(sum(terms[1:], terms[0])[:, None] / INDEX_BLOCK, norms[1], turns[1], eps)
        closes = rows.live & (rows.length % INDEX_BLOCK == 0)
        where = pages.page_at(rows.slot, rows.position, closes), rows.position % PAGE // INDEX_BLOCK
        assert pages.format.index_keys is not None
        pages = pages.within(pages.format.index_keys.write(pages.memory, *where, key))
        return shape_heads(projected, norms[0], turns[0], eps), remember(ring, keys, rows), pages
    done = simt.launch(
        functools.partial(_append, eps=eps, chunk=rows.chunk),
        "index_append",
        implementation,
        blocks=len(keys) * (projected.shape[1] + 1) // 4,
        threads=128,
        inputs={"projected": projected, "keys": keys, "norms": norms, "turns": turns}
        | {"places": (rows.slot, rows.length, rows.offset), "pages": pages.within(None)},
        state={"ring": ring, "pool": pages.memory},
        outputs={"queries": jax.ShapeDtypeStruct(projected.shape, jnp.float16)},
    )
    return done.queries, remember(done.ring, keys, rows) if rows.chunk else done.ring, pages.within(done.pool)
