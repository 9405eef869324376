"""Dense attention for a prompt chunk: 128 queries share each run of keys and values, through shared memory.

Runs start at multiples of their size, and a run that a row cannot see leaves its sums as they are. So a row's result
does not depend on where the chunk begins.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.attention.cache import load_operands, views
from pallas_kernels.attention.pages import PAGE, Pages
from pallas_kernels.attention.softmax import HALF_RUN, RUN, SHARES, Joining, Running, absorb, finish
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation

_WARPS = 8  # with 16 queries each
_TILES_AT_ONCE = 4  # of the earlier shares' sums


def _stage(memory: SimpleNamespace, slot: Array, kv_head: Any, start: Array, side: Any, count: Array) -> None:
    """Begin copying half a run. Past the last key it repeats that one, since the page may hold anything there."""
    pieces = memory.queries.shape[2] // 8
    first, piece = simt.divide(simt.thread_index(), pieces)
    page = memory.pages.load_page_at(slot, jnp.minimum(start, count - 1))
    for later in range(0, HALF_RUN, _WARPS * simt.WARP // pieces):
        source = page, kv_head, jnp.minimum(start + first + later, count - 1) & PAGE - 1
        for stored, target in zip(views(memory.pages), (memory.keys, memory.values), strict=True):
            place = side, first + later, 8 * piece
            if stored.data.dtype == memory.queries.dtype:
                simt.copy_async(target, place, stored.data, (*source, 8 * piece), True)
            else:
                simt.store(target, *place, values=load_operands(stored, *source, column=8 * piece))


def _attend(memory: SimpleNamespace, rows_per_block: int, shares: int, scale: float) -> None:
    (size, heads, dim), dtype = memory.queries.shape, memory.queries.dtype
    kv_heads = memory.pages.format.keys.data.heads
    backwards, kv_head = simt.divide(simt.block_index(), kv_heads)  # the last rows have the most keys, so go first
    first_row = (math.ceil(size / rows_per_block) - 1 - backwards) * rows_per_block
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    g, t = simt.divide(lane, 4)

    def length_of(offset: Array) -> Array:
        exists = (offset < rows_per_block) & (first_row + offset < size)
        return simt.load_one(memory.length, first_row + offset, mask=exists)

    places = [simt.divide(16 * warp + g + i, heads // kv_heads) for i in (0, 8)]
    own = [(first_row + offset, kv_head * (heads // kv_heads) + head, length_of(offset)) for offset, head in places]
    lengths = [length_of(lane + first) for first in range(0, rows_per_block, simt.WARP)]
    slot, count = simt.load_one(memory.slot), simt.warp_max(functools.reduce(jnp.maximum, lengths))
    queries = [
        [simt.load(memory.queries, row, head, 8 * t, words=4, offset=run, mask=sees > 0) for row, head, sees in own]
        for run in range(0, dim, 32)
    ]

    def scores_of(start: Array, side: Array) -> list[list[Array]]:
        dots: list[list[Any]] = [[np.float32(0)] * 4] * (HALF_RUN // 8)
        for j, (a, b) in enumerate(queries):
            offsets = [8 * tile * memory.keys.shape[2] + 32 * j for tile in range(len(dots))]
            keys = [simt.load(memory.keys, side, g, 8 * t, words=4, offset=offset) for offset in offsets]
            for i in (0, 2):
                operand = [a[i], b[i], a[i + 1], b[i + 1]]
                dots = [simt.mma(dot, operand, key[i : i + 2], dtype) for dot, key in zip(dots, keys, strict=True)]
        return [
            [
                jnp.where(8 * tile + j < sees - start - 2 * t, dot[2 * i + j] * scale, -jnp.inf)
                for tile, dot in enumerate(dots)
                for j in range(2)
            ]
            for i, (_, _, sees) in enumerate(own)
        ]

    def values_of(side: Array, first_key: int) -> Iterator[list[Array]]:
        corner = side, lane & 15, 8 * (lane >> 4)
        for column in range(0, dim, 16):
            words = simt.load_transposed(memory.values, *corner, offset=first_key * memory.values.shape[2] + column)
            yield from (words[:2], words[2:])

    def one_share(share: Any, side: Array) -> tuple[Array, Running]:
        def half_run(carry: tuple[Array, Array, Running]) -> tuple[Array, Array, Running]:
            start, side, running = carry
            following = start + HALF_RUN + jnp.where(start & HALF_RUN == 0, 0, (shares - 1) * RUN)
            simt.wait_for_copies()
            simt.barrier()
            _stage(memory, slot, kv_head, jnp.where(following < count, following, (share + 1) * RUN), side ^ 1, count)
            values = [values_of(side, first) for first in range(0, HALF_RUN, 16)]
            return following, side ^ 1, absorb(running, scores_of(start, side), values, dtype)

        first = (jnp.int32(share * RUN), side, Running.empty(dim))
        _, side, running = lax.while_loop(lambda carry: carry[0] < count, half_run, first)
        return side, running.closed()

    def parked(tile: int) -> tuple[Any, ...]:
        """The earlier shares' sums wait in memory, as the registers are full."""
        return memory.parked, simt.block_index(), tile, 4 * simt.thread_index()

    def add_share(carry: tuple[Array, Array, Running]) -> tuple[Array, Array, Running]:
        share, side, earlier = carry
        side, new = one_share(share, side)
        joining = Joining.of(earlier, new)
        for tiles in itertools.batched(range(len(new.sums)), _TILES_AT_ONCE):
            for tile, old in [(tile, simt.load(*parked(tile), words=4, mask=share > 0)) for tile in tiles]:
                simt.store(*parked(tile), values=joining.add(old, new.sums[tile]))
        return share + 1, side, Running(joining.peaks, joining.add(earlier.totals, new.totals), [])

    @simt.when(count > 0)
    def _has_rows() -> None:
        _stage(memory, slot, kv_head, jnp.int32(0), 0, count)
        if shares == 1:
            _, running = one_share(0, jnp.int32(0))
        else:
            first, end = (jnp.int32(0), jnp.int32(0), Running.empty(0)), jnp.minimum(count, shares * RUN)
            *_, running = lax.while_loop(lambda carry: carry[0] * RUN < end, add_share, first)
            running = running._replace(sums=[simt.load(*parked(tile), words=4) for tile in range(dim // 8)])
        simt.wait_for_copies()
        for i, (row, head, sees) in enumerate(own):
            for tile, sums in enumerate(running.sums):
                finish(memory, row, head, 8 * tile + 2 * t, sums[2 * i : 2 * i + 2], running.totals[i], sees > 0)


def attend_by_chunk(
    queries: Array, pages: Pages, rows: Rows, scale: float, gates: Array | None, implementation: Implementation
) -> Array:
    (size, heads, dim), kv_heads = queries.shape, pages.format.keys.data.heads
    rows_per_block = 16 * _WARPS // (heads // kv_heads)
    blocks, shares = math.ceil(size / rows_per_block) * kv_heads, SHARES if invariant.value else 1
    parked = jax.ShapeDtypeStruct((blocks, dim // 8, 4 * _WARPS * simt.WARP), jnp.float32) if shares > 1 else None
    return simt.launch(
        functools.partial(_attend, rows_per_block=rows_per_block, shares=shares, scale=scale),
        "attend_chunk",
        implementation,
        blocks=blocks,
        threads=_WARPS * simt.WARP,
        inputs={"queries": queries, "pages": pages, "slot": rows.slot, "length": rows.length, "gates": gates},
        outputs={"out": jax.ShapeDtypeStruct(queries.shape, jnp.float16), "parked": parked},
        shared={  # two half runs fit the 99 KB of an RTX card. Each is padded across the banks, for the way it is read.
            "keys": jax.ShapeDtypeStruct((2, HALF_RUN, dim + 32), queries.dtype),
            "values": jax.ShapeDtypeStruct((2, HALF_RUN, dim + 8), queries.dtype),
        },
    ).out
