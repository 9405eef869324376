"""Attention a row at a time: for windows, and wherever each row has its own blocks.

A row's sums depend on its position alone, not on its pages or the other rows: `softmax` has their order.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.attention.cache import load_operands, views
from pallas_kernels.attention.pages import INDEX_BLOCK, PAGE, Pages
from pallas_kernels.attention.softmax import FLOOR, RUN, SHARES, Joining, Running, absorb, finish
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Implementation

KERNEL_GROUP = 16  # query heads per K/V head, at most
_THREADS = 128


def _key_count(length: Array, budget: int | None) -> Array:
    if budget is None:
        return length
    return jnp.minimum(length & -INDEX_BLOCK, INDEX_BLOCK * budget) + (length & INDEX_BLOCK - 1)


def _attend(memory: SimpleNamespace, shares: int, scale: float, budget: int | None) -> None:
    """Each of four warps scores 16 keys of a run, and then sums 64 columns of all its values."""
    whole_rows = memory.out is not None  # otherwise a block has one share
    (_, heads, dim), (keys, values), dtype = memory.queries.shape, views(memory.pages), memory.queries.dtype
    group = heads // keys.data.shape[1]
    row, kv_head, share = simt.divide(simt.block_index(), keys.data.shape[1], 1 if whole_rows else shares)
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    g, t = simt.divide(lane, 4)
    columns, runs = 64 * (warp & dim // 64 - 1), range(0, dim, 32)
    own_heads = [(kv_head * group + g + i, g + i < group) for i in (0, 8)]
    slot, count = simt.load_one(memory.slot, row), _key_count(simt.load_one(memory.length, row), budget)

    def locate(start: Array, places: list[Array]) -> list[tuple[Array, Array, Array]]:
        """The page and the entry of each of these keys of a run, and its place."""
        if budget is None:
            page = memory.pages.load_page_at(slot, start)
            return [(page, place & PAGE - 1, place) for place in places]
        firsts = [INDEX_BLOCK * simt.load_one(memory.blocks, row, place >> 2, mask=place < count) for place in places]
        return [
            (memory.pages.load_page_at(slot, first), (first & PAGE - 1) + (place & 3), place)
            for first, place in zip(firsts, places, strict=True)
        ]

    def stage_queries() -> None:
        """A run's keys and values fill the registers, so queries from global memory would be waited for one by one."""
        for first in range(0, group * dim // 8, _THREADS):
            member, vector = simt.divide(first + simt.thread_index(), dim // 8)
            source = row, kv_head * group + member, 8 * vector
            simt.copy_async(memory.staged, (member, 8 * vector), memory.queries, source, member < group)

    def score(start: Array, side: Array, own_keys: list[list[list[Array]]]) -> None:
        dots: list[list[Any]] = [[np.float32(0)] * 4] * 2
        for j, run in enumerate(runs):
            a, b = (simt.load(memory.staged, g + i, 8 * t, words=4, offset=run, mask=g + i < group) for i in (0, 8))
            for i in (0, 2):
                operand = [a[i], b[i], a[i + 1], b[i + 1]]
                dots = [simt.mma(x, operand, own[j][i : i + 2], dtype) for x, own in zip(dots, own_keys, strict=True)]
        for half, dot in enumerate(dots):
            place = 16 * warp + 8 * half + 2 * t
            for i in range(2):
                scores = [jnp.where(start + place + j < count, dot[2 * i + j] * scale, -jnp.inf) for j in range(2)]
                simt.store(memory.scores, side, 8 * i + g, 16 * warp + 4 * t + 2 * half, values=scores)

    def one_run(carry: tuple[Array, Array, Running]) -> tuple[Array, Array, Running]:
        start, side, running = carry
        places = [start + 16 * warp + g + i for i in (0, 8)] + [start + 2 * t + i for i in range(0, RUN, 8)]
        located = locate(start, places)
        own_keys = [
            [load_operands(keys, page, kv_head, at, column=8 * t, offset=run, mask=place < count) for run in runs]
            for page, at, place in located[:2]
        ]
        own_values = [
            [
                load_operands(values, page, kv_head, at + i, column=columns + 8 * g, mask=place + i < count)
                for page, at, place in located[first : first + 2]
                for i in range(2)
            ]
            for first in range(2, len(located), 2)
        ]
        simt.wait_for_copies()  # of the queries
        simt.barrier()
        simt.issue_loads()
        score(start, side, own_keys)
        simt.barrier()
        transposed = [
            [
                [simt.permute_bytes(four[i][e // 2], four[i + 1][e // 2], 0x7632 if e % 2 else 0x5410) for i in (0, 2)]
                for e in range(8)
            ]
            for four in own_values
        ]
        scores = [
            [x for i in range(4) for x in simt.load(memory.scores, side, query, 4 * t, words=4, offset=16 * i)]
            for query in (g, g + 8)
        ]
        for half in range(2):
            running = absorb(running, [own[8 * half :][:8] for own in scores], transposed[2 * half :][:2], dtype)
        return start + RUN * shares, side ^ 1, running

    def one_share(share: Any, side: Array) -> tuple[Array, Running]:
        first = (jnp.int32(share * RUN), side, Running.empty(64))
        _, side, running = lax.while_loop(lambda carry: carry[0] < count, one_run, first)
        return side, running.closed()

    def add_share(carry: tuple[Array, Array, Running]) -> tuple[Array, Array, Running]:
        share, side, earlier = carry
        side, new = one_share(share, side)
        joining = Joining.of(earlier, new)
        sums = list(map(joining.add, earlier.sums, new.sums))
        return share + 1, side, Running(joining.peaks, joining.add(earlier.totals, new.totals), sums)

    @simt.when(share * RUN < count)
    def _has_keys() -> None:
        stage_queries()
        if whole_rows and shares > 1:
            first, end = (jnp.int32(0), jnp.int32(0), Running.empty(64)), jnp.minimum(count, shares * RUN)
            *_, running = lax.while_loop(lambda carry: carry[0] * RUN < end, add_share, first)
        else:
            _, running = one_share(share, jnp.int32(0))
        for i, (head, real) in enumerate(own_heads):
            sums = [each[2 * i + j] for j in range(2) for each in running.sums]
            total, column, mask = running.totals[i], columns + 16 * t, real & (warp < dim // 64)
            if whole_rows:
                finish(memory, row, head, column, sums, total, mask)
                continue
            simt.store(memory.sums, row, head, share, column, values=sums, mask=mask)
            simt.store(memory.stats, row, head, share, values=[running.peaks[i], total], mask=mask & (column == 0))


def _merge(memory: SimpleNamespace, budget: int | None) -> None:
    """A block per (row, head) adds the shares of a window, with a thread for two columns."""
    _, heads, shares, dim = memory.sums.shape
    row, head = simt.divide(simt.block_index(), heads)
    thread, count = simt.thread_index(), _key_count(simt.load_one(memory.length, row), budget)
    lane, column = thread & simt.WARP - 1, 2 * thread

    @simt.when((count > 0) & (column < dim))
    def _is_live() -> None:
        used = jnp.minimum((count + RUN - 1) >> 6, shares)
        own = [lane + first for first in range(0, shares, simt.WARP)]  # the shares whose factors this lane works out
        stats = [simt.load(memory.stats, row, head, share, words=2, mask=share < used) for share in own]
        parts = [
            simt.load(memory.sums, row, head, share, column, words=2, mask=share < used) for share in range(shares)
        ]
        simt.issue_loads()
        peaks = [jnp.where(share < used, peak, FLOOR) for share, (peak, _) in zip(own, stats, strict=True)]
        highest = simt.lane_reduce(functools.reduce(jnp.maximum, peaks), combine=jnp.maximum)
        fades = [simt.exp2(peak - highest) for peak in peaks]
        totals: list[Any] = [0.0] * 3
        for share, part in enumerate(parts):
            lap, holder = divmod(share, simt.WARP)
            fade, terms = simt.shuffle(fades[lap], holder), [simt.shuffle(stats[lap][1], holder), *part]
            totals = [simt.fma(x, fade, so_far) for x, so_far in zip(terms, totals, strict=True)]
        finish(memory, row, head, column, totals[1:], totals[0], True)


def attend_by_row(
    queries: Array,
    pages: Pages,
    rows: Rows,
    scale: float,
    blocks: Array | None,
    gates: Array | None,
    implementation: Implementation,
) -> Array:
    (size, heads, dim), budget = queries.shape, None if blocks is None else blocks.shape[1] - 1
    runs = SHARES if budget is None else math.ceil(((budget + 1) * INDEX_BLOCK - 1) / RUN)
    shares = 1 if rows.chunk and not invariant.value else min(SHARES, runs)
    floats = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    out = {"out": jax.ShapeDtypeStruct(queries.shape, jnp.float16)}
    parts = {"out": None, "sums": floats((size, heads, shares, dim)), "stats": floats((size, heads, shares, 2))}
    done = simt.launch(
        functools.partial(_attend, shares=shares, scale=scale, budget=budget),
        "attend",
        implementation,
        blocks=size * pages.format.keys.data.heads * (1 if rows.chunk else shares),
        threads=_THREADS,
        inputs={"queries": queries, "pages": pages, "blocks": blocks, "slot": rows.slot, "length": rows.length}
        | {"gates": gates if rows.chunk else None},
        outputs=out if rows.chunk else parts,
        shared={  # both padded across the banks
            "scores": floats((2, KERNEL_GROUP, RUN + 16)),
            "staged": jax.ShapeDtypeStruct((KERNEL_GROUP, dim + 32), queries.dtype),
        },
    )
    if rows.chunk:
        return done.out
    return simt.launch(
        functools.partial(_merge, budget=budget),
        "attend_merge",
        implementation,
        blocks=size * heads,
        threads=_THREADS,
        inputs={"sums": done.sums, "stats": done.stats, "length": rows.length, "gates": gates},
        outputs=out,
    ).out
