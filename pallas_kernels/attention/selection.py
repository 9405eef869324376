"""Scores a row's blocks of tokens with the indexer and keeps the best."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.attention.cache import load_operands
from pallas_kernels.attention.pages import INDEX_BLOCK, PAGE, Pages, Stored
from pallas_kernels.rows import TILE, Rows
from pallas_kernels.simt import Implementation
from pallas_kernels.top_k import launch_selection

SCORES_AT_ONCE = 1 << 25  # bounds a prompt chunk's memory, whatever the context
_PAGE_BLOCKS = PAGE // INDEX_BLOCK
_WINDOW_SHARES = 64  # blocks that score one row of a window


def read_index(pages: Pages, slot: Array) -> Array:
    """[blocks, dim]. Those that the slot has not completed may hold anything."""
    index = pages.format.index_keys
    assert index is not None
    return jax.vmap(functools.partial(index.read, pages.memory))(pages.table[slot].clip(0)).reshape(-1, index.dim)


def _reference_row(query: Array, keys: Array, length: Array, budget: int) -> Array:
    complete = length // INDEX_BLOCK
    dots = jnp.einsum("hd,bd->hb", query.astype(jnp.float32), keys.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    scores = jnp.where(jnp.arange(len(keys)) < complete, jax.nn.relu(dots).sum(0), -1)
    best = jnp.minimum(jnp.sort(lax.top_k(scores, min(budget, len(keys)))[1]), complete)
    return jnp.concatenate([best, jnp.full(budget + 1 - len(best), complete)])


def _score(memory: SimpleNamespace, budget: int, shares: int) -> None:
    """A warp multiplies 16 blocks' keys with 8 query heads at a time. A common factor would change no order."""
    _, heads, dim = memory.queries.shape
    row, share = simt.divide(simt.block_index(), shares)
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    g, t = simt.divide(lane, 4)
    slot, complete = simt.load_one(memory.slot, row), simt.load_one(memory.length, row) >> 2
    index, runs = Stored(memory.pages.format.index_keys.view(memory.pages.memory)), range(0, dim, 32)
    own_heads = [g, *(g + first for first in range(8, heads, 8))]
    queries = [
        [simt.load(memory.queries, row, head, 8 * t, words=4, offset=run, mask=head < heads) for run in runs]
        for head in own_heads
    ]

    def sixteen(first: Array) -> Array:
        blocks, page = [first + g, first + g + 8], memory.pages.load_page_at(slot, INDEX_BLOCK * first)
        upper, lower = (
            [
                load_operands(index, page, 0, each & _PAGE_BLOCKS - 1, column=8 * t, offset=run, mask=each < complete)
                for run in runs
            ]
            for each in blocks
        )

        def dots_with(query: list[list[Array]]) -> list[Any]:
            dots: list[Any] = [np.float32(0)] * 4
            for a, b, x in zip(upper, lower, query, strict=True):
                for i in (0, 2):
                    dots = simt.mma(dots, [a[i], b[i], a[i + 1], b[i + 1]], x[i : i + 2])
            return dots

        by_eight = list(map(dots_with, queries))
        for block, place in zip(blocks, (0, 2), strict=True):
            terms = [jnp.maximum(dot, 0.0) for dots in by_eight for dot in dots[place : place + 2]]
            score = simt.lane_reduce(functools.reduce(jnp.add, terms), 4)
            simt.store(memory.scores, row, block, values=[jnp.abs(score)], mask=(t == 0) & (block < complete))
        return first + 64 * shares

    end = jnp.where(complete > budget, complete, 0)
    lax.while_loop(lambda first: first < end, sixteen, 16 * (4 * share + warp))


@functools.partial(jax.jit, static_argnames=("budget", "implementation"))
def select_blocks(queries: Array, pages: Pages, rows: Rows, budget: int, *, implementation: Implementation) -> Array:
    """int32[rows, budget + 1]: the best `budget` complete blocks in rising order, then the open block to fill the row.

    A block's score is the sum over heads of relu(query . key). Of equal scores the earlier block wins.
    """
    size, capacity = len(queries), pages.table.shape[1] * _PAGE_BLOCKS
    if implementation == "reference":

        def one_row(row: tuple[Array, Array, Array]) -> Array:
            query, slot, length = row
            return _reference_row(query, read_index(pages, rows.slot[0] if rows.chunk else slot), length, budget)

        return lax.map(one_row, (queries, rows.slot, rows.length), batch_size=TILE if rows.chunk else None)
    shares = 2 if rows.chunk else _WINDOW_SHARES
    integers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)

    def some_rows(part: tuple[Array, Array, Array]) -> Array:
        queries, slot, length = part
        scored = simt.launch(
            functools.partial(_score, budget=budget, shares=shares),
            "index_score",
            implementation,
            blocks=len(slot) * shares,
            threads=128,
            inputs={"queries": queries, "pages": pages, "slot": slot, "length": length},
            outputs={"scores": integers((len(slot), capacity))},
        )
        shift = INDEX_BLOCK.bit_length() - 1
        return launch_selection(
            scored.scores, length, budget, "index_select", shift=shift, implementation=implementation
        )

    whole = (queries, rows.slot, rows.length)
    if size * capacity <= SCORES_AT_ONCE:
        return some_rows(whole)
    piece = math.gcd(size, 1 << (SCORES_AT_ONCE // capacity).bit_length() - 1)
    pieces = jax.tree.map(lambda each: each.reshape(-1, piece, *each.shape[1:]), whole)
    return lax.map(some_rows, pieces).reshape(size, -1)
