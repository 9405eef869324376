"""Causal attention over the K/V cache, dense or over chosen blocks, without ever building the score matrix."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention.by_chunk import attend_by_chunk
from pallas_kernels.attention.by_row import attend_by_row
from pallas_kernels.attention.cache import read
from pallas_kernels.attention.pages import INDEX_BLOCK, PAGE, Pages
from pallas_kernels.attention.softmax import FLOOR
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation


def _reference(queries: Array, pages: Pages, slot: Array, length: Array, blocks: Array | None, scale: float) -> Array:
    """Rows of one slot."""
    (size, heads, dim), kv_heads = queries.shape, pages.format.keys.data.heads
    grouped = queries.astype(jnp.float32).reshape(size, kv_heads, -1, dim)
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)

    def one_page(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = carry
        page = pages.table[slot, number]
        keys, values = (read(each, pages.memory, page) for each in (pages.format.keys, pages.format.values))
        position = number * PAGE + jnp.arange(PAGE)
        visible = position < length[:, None]
        if blocks is not None:
            own_blocks = number * (PAGE // INDEX_BLOCK) + jnp.arange(PAGE // INDEX_BLOCK)
            is_chosen = (blocks[:, :, None] == own_blocks).any(1)
            visible &= jnp.repeat(is_chosen, INDEX_BLOCK, 1)
        scores = jnp.where(visible[:, None], einsum("rhgd,hkd->hrgk", grouped, keys) * scale, -jnp.inf)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        values = jnp.where(position[:, None] < length.max(), values, 0)  # the rest of a page may hold anything
        return (
            higher,
            total * fade + shares.sum(-1, keepdims=True),
            sums * fade + einsum("hrgk,hkd->hrgd", shares, values),
        )

    zeros = jnp.zeros((kv_heads, size, heads // kv_heads, dim), jnp.float32)
    runs = lax.div(length.max() + PAGE - 1, PAGE)  # `//` would also compile a correction for negative numbers
    _, total, sums = lax.fori_loop(0, runs, one_page, (zeros[..., :1] + FLOOR, zeros[..., :1], zeros))
    return (sums / jnp.maximum(total, 1e-30)).swapaxes(0, 1).reshape(size, heads, dim)


@functools.partial(jax.jit, static_argnames=("scale", "by_slot", "implementation"))
def attend(
    queries: Array,
    pages: Pages,
    rows: Rows,
    scale: float,
    blocks: Array | None = None,
    gates: Array | None = None,
    *,
    by_slot: bool = False,
    implementation: Implementation,
) -> Array:
    """queries[rows, heads, dim] to [rows, heads * dim], in float16 from the kernel. A dead row's result is undefined.

    `blocks` comes from `select_blocks`. With `gates` [rows, heads, 2 * dim], a head is multiplied by the sigmoid of the
    second half. With `by_slot`, the reference reads a page once for all of a slot's rows in a window, not for each.
    """
    size, _, dim = queries.shape
    if implementation == "reference":

        def one_row(row: tuple[Any, ...]) -> Array:
            query, slot, length, own = row
            return _reference(query[None], pages, slot, length[None], None if own is None else own[None], scale)[0]

        def one_slot(slot: Array, out: Array) -> Array:
            lengths = jnp.where(rows.slot == slot, rows.length, 0)
            own = _reference(queries, pages, slot, lengths, blocks, scale)
            return jnp.where(lengths[:, None, None] > 0, own, out)

        if rows.chunk:
            out = _reference(queries, pages, rows.slot[0], rows.length, blocks, scale)
        elif by_slot:
            out = lax.fori_loop(0, len(rows.count), one_slot, jnp.zeros(queries.shape, jnp.float32))
        else:
            out = lax.map(one_row, (queries, rows.slot, rows.length, blocks))
        return (out if gates is None else out * jax.nn.sigmoid(gates[..., dim:])).reshape(size, -1)
    scale *= math.log2(math.e)
    if rows.chunk and blocks is None:
        return attend_by_chunk(queries, pages, rows, scale, gates, implementation).reshape(size, -1)
    return attend_by_row(queries, pages, rows, scale, blocks, gates, implementation).reshape(size, -1)
