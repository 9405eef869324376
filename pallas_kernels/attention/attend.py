"""Causal attention over the K/V cache, dense or over chosen blocks, without ever building the score matrix.

Keys are taken 64 at a time from the start of a row's own list, and a window deals those runs out to a fixed number of
blocks. So a row's sums depend on its position alone, not on the capacity or the other rows.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.attention.cache import CAPACITY_STEP, KeyValues, load_operands
from pallas_kernels.attention.indexer import INDEX_BLOCK
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation

KERNEL_GROUP = 16  # query heads per K/V head, at most
_RUN = 64
_WINDOW_SHARES = 64
_CHUNK_QUERIES = 32  # that share one read of the keys
_MERGING_WARPS = 8
_FLOOR = -1e30  # a running maximum starts here, where its exponentials are still defined


def _reference(
    queries: Array, cache: KeyValues, slot: Array, length: Array, blocks: Array | None, scale: float
) -> Array:
    """Rows of one slot."""
    (size, heads, dim), (_, kv_heads, capacity, _) = queries.shape, cache.keys.data.shape
    grouped = queries.astype(jnp.float32).reshape(size, kv_heads, -1, dim)
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    if blocks is not None:
        chosen = (
            jnp.zeros((size, capacity // INDEX_BLOCK), bool)
            .at[jnp.arange(size)[:, None], blocks]
            .set(True, mode="drop")
        )

    def one_run(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = carry
        keys, values = (each.read(slot, number * CAPACITY_STEP, CAPACITY_STEP) for each in cache)
        position = number * CAPACITY_STEP + jnp.arange(CAPACITY_STEP)
        visible = position < length[:, None]
        if blocks is not None:
            visible &= chosen[:, position // INDEX_BLOCK]
        scores = jnp.where(visible[:, None], einsum("rhgd,hkd->hrgk", grouped, keys) * scale, -jnp.inf)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        shares, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        values = jnp.where(position[:, None] < length.max(), values, 0)  # an earlier request may have left anything
        return (
            higher,
            total * fade + shares.sum(-1, keepdims=True),
            sums * fade + einsum("hrgk,hkd->hrgd", shares, values),
        )

    zeros = jnp.zeros((kv_heads, size, heads // kv_heads, dim), jnp.float32)
    runs = (length.max() + CAPACITY_STEP - 1) // CAPACITY_STEP
    _, total, sums = lax.fori_loop(0, runs, one_run, (zeros[..., :1] + _FLOOR, zeros[..., :1], zeros))
    return (sums / jnp.maximum(total, 1e-30)).swapaxes(0, 1).reshape(size, heads, dim)


class _Query(NamedTuple):
    row: Any
    head: Any
    keys: Array  # how many it reads; 0 if there is no such query


class _Running(NamedTuple):
    """The online softmax of 16 queries. A lane has two of them, and 16 columns of each."""

    peaks: list[Any]
    totals: list[Any]  # over this lane's keys only
    sums: list[list[Any]]  # [8 column tiles][4]


def _key_count(memory: SimpleNamespace, row: Array, mask: Any = True) -> Array:
    length = simt.load_one(memory.length, row, mask=mask)
    if memory.budget is None:
        return length
    return jnp.minimum(length & -INDEX_BLOCK, INDEX_BLOCK * memory.budget) + (length & INDEX_BLOCK - 1)


def _finish(
    memory: SimpleNamespace, row: Any, head: Any, column: Any, sums: list[Array], total: Array, mask: Any
) -> None:
    inverse = 1.0 / total
    values = [x * inverse for x in sums]
    if memory.gates is not None:
        gates = simt.load(memory.gates, row, head, column, words=len(values), offset=memory.out.shape[2], mask=mask)
        values = [x * simt.sigmoid(gate) for x, gate in zip(values, gates, strict=True)]
    simt.store_floats(memory.out, row, head, column, values=values, mask=mask)


def _absorb(running: _Running, scores: list[list[Array]], values: list[list[list[Array]]], dtype: Any) -> _Running:
    """Take in one run: scores [2 queries][16 keys of this lane], values [4 steps][8 column tiles][2 words]."""
    peaks = [
        jnp.maximum(old, simt.lane_reduce(functools.reduce(jnp.maximum, own), 4, jnp.maximum))
        for old, own in zip(running.peaks, scores, strict=True)
    ]
    fades = [simt.exp2(old - new) for old, new in zip(running.peaks, peaks, strict=True)]
    shares = [[simt.exp2(x - peak) for x in own] for own, peak in zip(scores, peaks, strict=True)]
    totals = [
        simt.fma(old, fade, functools.reduce(jnp.add, own))
        for old, fade, own in zip(running.totals, fades, shares, strict=True)
    ]
    sums = [[x * fades[i // 2] for i, x in enumerate(tile)] for tile in running.sums]
    for step, operands in enumerate(values):
        weights = [simt.pack_halves(*own[4 * step + i :][:2], dtype) for i in (0, 2) for own in shares]
        sums = [simt.mma(tile, weights, operand, dtype) for tile, operand in zip(sums, operands, strict=True)]
    return _Running(peaks, totals, sums)


def _attend(memory: SimpleNamespace, rows_per_block: int, shares: int, scale: float, budget: int | None) -> None:
    """Each of four warps scores 16 keys of a run, and then sums 64 columns of all its values."""
    memory.budget = budget
    (size, heads, dim), (keys, values), dtype = memory.queries.shape, memory.cache, memory.queries.dtype
    kv_heads = keys.data.shape[1]
    group = heads // kv_heads
    backwards, kv_head, share = simt.divide(simt.block_index(), kv_heads, shares)
    # In a chunk the last rows have the most keys, so they start first.
    first_row = (math.ceil(size / rows_per_block) - 1 - backwards) * rows_per_block if rows_per_block > 1 else backwards
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    g, t = simt.divide(lane, 4)
    columns, runs = 64 * (warp & dim // 64 - 1), range(0, dim, 32)

    def query_at(place: Array) -> _Query:
        offset, head = simt.divide(place, group)
        exists = (offset < rows_per_block) & (first_row + offset < size)
        return _Query(first_row + offset, kv_head * group + head, _key_count(memory, first_row + offset, exists))

    tiles = [[query_at(first + g + i) for i in (0, 8)] for first in range(0, memory.scores.shape[1], 16)]
    slot = simt.load_one(memory.slot, first_row)
    count = simt.warp_max(functools.reduce(jnp.maximum, [query.keys for tile in tiles for query in tile]))

    def position_of(place: Array) -> Array:
        if budget is None:
            return place
        return INDEX_BLOCK * simt.load_one(memory.blocks, first_row, place >> 2, mask=place < count) + (place & 3)

    def one_run(carry: tuple[Array, Array, list[_Running]]) -> tuple[Array, Array, list[_Running]]:
        start, side, running = carry
        key_places, value_places = (
            [start + 16 * warp + g + i for i in (0, 8)],
            [start + 4 * t + 16 * i for i in range(4)],
        )
        key_positions, value_positions = [*map(position_of, key_places)], [*map(position_of, value_places)]
        own_keys = [
            [load_operands(keys, slot, kv_head, at, column=8 * t, offset=run, mask=place < count) for run in runs]
            for at, place in zip(key_positions, key_places, strict=True)
        ]
        own_values = [
            [
                load_operands(values, slot, kv_head, at + i, column=columns + 8 * g, mask=place + i < count)
                for i in range(4)
            ]
            for at, place in zip(value_positions, value_places, strict=True)
        ]
        for number, tile in enumerate(tiles):
            dots: list[list[Any]] = [[np.float32(0)] * 4] * 2
            for j, run in enumerate(runs):
                a, b = (
                    simt.load(memory.queries, q.row, q.head, 8 * t, words=4, offset=run, mask=q.keys > 0) for q in tile
                )
                for i in (0, 2):
                    operand = [a[i], b[i], a[i + 1], b[i + 1]]
                    dots = [
                        simt.mma(dot, operand, own[j][i : i + 2], dtype)
                        for dot, own in zip(dots, own_keys, strict=True)
                    ]
            for half, dot in enumerate(dots):
                for i, query in enumerate(tile):
                    place = 16 * warp + 8 * half + 2 * t
                    scores = [
                        jnp.where(start + place + j < query.keys, dot[2 * i + j] * scale, -jnp.inf) for j in range(2)
                    ]
                    simt.store(memory.scores, side, 16 * number + 8 * i + g, place, values=scores)
        simt.barrier()
        transposed = [
            [
                [simt.permute_bytes(four[i][e // 2], four[i + 1][e // 2], 0x7632 if e % 2 else 0x5410) for i in (0, 2)]
                for e in range(8)
            ]
            for four in own_values
        ]

        def scores_of(query: Array) -> list[Array]:
            return [x for i in range(4) for x in simt.load(memory.scores, side, query, 4 * t, words=4, offset=16 * i)]

        running = [
            _absorb(each, [scores_of(16 * number + i + g) for i in (0, 8)], transposed, dtype)
            for number, each in enumerate(running)
        ]
        return start + _RUN * shares, side ^ 1, running

    @simt.when(share * _RUN < count)
    def _() -> None:
        zero = np.float32(0)
        empty = [_Running([np.float32(_FLOOR)] * 2, [zero] * 2, [[zero] * 4] * 8)] * len(tiles)
        *_, results = lax.while_loop(
            lambda carry: carry[0] < count, one_run, (jnp.int32(share * _RUN), jnp.int32(0), empty)
        )
        for tile, running in zip(tiles, results, strict=True):
            for i, (row, head, reads) in enumerate(tile):
                sums = [each[2 * i + j] for j in range(2) for each in running.sums]
                total, column, mask = (
                    simt.lane_reduce(running.totals[i], 4),
                    columns + 16 * t,
                    (reads > 0) & (warp < dim // 64),
                )
                if memory.out is not None:
                    _finish(memory, row, head, column, sums, total, mask)
                    continue
                simt.store(memory.sums, row, head, share, column, values=sums, mask=mask)
                simt.store(memory.stats, row, head, share, values=[running.peaks[i], total], mask=mask & (column == 0))


def _merge(memory: SimpleNamespace, budget: int | None) -> None:
    """A block per (row, head) joins the shares of a window in a fixed order."""
    memory.budget = budget
    _, heads, shares, dim = memory.sums.shape
    row, head = simt.divide(simt.block_index(), heads)
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    count, words = _key_count(memory, row), dim // simt.WARP

    @simt.when(count > 0)
    def _() -> None:
        used = jnp.minimum((count + _RUN - 1) >> 6, shares)

        def stats(share: Array) -> tuple[Array, Array]:
            peak, total = simt.load(memory.stats, row, head, share, words=2, mask=share < used)
            return jnp.where(share < used, peak, _FLOOR), total

        own = [warp + first for first in range(0, shares, _MERGING_WARPS)]
        parts = [
            (stats(each)[0], simt.load(memory.sums, row, head, each, lane * words, words=words, mask=each < used))
            for each in own
        ]
        everyone = [stats(lane + first) for first in range(0, shares, simt.WARP)]
        peak = simt.lane_reduce(functools.reduce(jnp.maximum, [each for each, _ in everyone]), combine=jnp.maximum)
        total = simt.lane_reduce(functools.reduce(jnp.add, [mass * simt.exp2(each - peak) for each, mass in everyone]))
        sums: list[Any] = [0.0] * words
        for each, part in parts:
            fade = simt.exp2(each - peak)
            sums = [simt.fma(x, fade, so_far) for x, so_far in zip(part, sums, strict=True)]
        simt.store(memory.partial, warp, lane * words, values=sums)
        simt.barrier()

        @simt.when(warp == 0)
        def _() -> None:
            by_warp = [simt.load(memory.partial, each, lane * words, words=words) for each in range(_MERGING_WARPS)]
            merged = [functools.reduce(jnp.add, each) for each in zip(*by_warp, strict=True)]
            _finish(memory, row, head, lane * words, merged, total, True)


@functools.partial(jax.jit, static_argnames=("scale", "implementation"))
def attend(
    queries: Array,
    cache: KeyValues,
    rows: Rows,
    scale: float,
    blocks: Array | None = None,
    gates: Array | None = None,
    *,
    implementation: Implementation,
) -> Array:
    """queries[rows, heads, dim] to [rows, heads * dim], in float16 from the kernel. A dead row's result is undefined.

    `blocks` comes from `select_blocks`. With `gates` [rows, heads, 2 * dim], a head is multiplied by the sigmoid of the
    second half.
    """
    size, heads, dim = queries.shape
    if implementation == "reference":

        def one_row(row: tuple[Any, ...]) -> Array:
            query, slot, length, own = row
            return _reference(query[None], cache, slot, length[None], None if own is None else own[None], scale)[0]

        if rows.chunk:
            out = _reference(queries, cache, rows.slot[0], rows.length, blocks, scale)
        else:
            out = lax.map(one_row, (queries, rows.slot, rows.length, blocks))
        return (out if gates is None else out * jax.nn.sigmoid(gates[..., dim:])).reshape(size, -1)
    kv_heads = cache.keys.data.shape[1]
    budget = None if blocks is None else blocks.shape[1] - 1
    together = _CHUNK_QUERIES if rows.chunk and budget is None else KERNEL_GROUP
    rows_per_block = together // (heads // kv_heads) if together > KERNEL_GROUP else 1
    shares = (
        1 if rows.chunk else _WINDOW_SHARES if budget is None else min(_WINDOW_SHARES, budget * INDEX_BLOCK // _RUN + 1)
    )
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    out = {"out": jax.ShapeDtypeStruct(queries.shape, jnp.float16)}
    parts = {"out": None, "sums": floats((size, heads, shares, dim)), "stats": floats((size, heads, shares, 2))}
    done = simt.launch(
        functools.partial(
            _attend, rows_per_block=rows_per_block, shares=shares, scale=scale * math.log2(math.e), budget=budget
        ),
        "attend",
        implementation,
        blocks=math.ceil(size / rows_per_block) * kv_heads * shares,
        threads=128,
        inputs={"queries": queries, "cache": cache, "blocks": blocks, "slot": rows.slot, "length": rows.length}
        | {"gates": gates if rows.chunk else None},
        outputs=out if rows.chunk else parts,
        shared={"scores": floats((2, together, _RUN + 16))},  # padded across the banks
    )
    if not rows.chunk:
        done = simt.launch(
            functools.partial(_merge, budget=budget),
            "attend_merge",
            implementation,
            blocks=size * heads,
            threads=_MERGING_WARPS * simt.WARP,
            inputs={"sums": done.sums, "stats": done.stats, "length": rows.length, "gates": gates},
            outputs=out,
            shared={"partial": floats((_MERGING_WARPS, dim))},
        )
    return done.out.reshape(size, -1)
