"""A product with few rows, where the time goes into waiting for memory.

An item is one segment of one strip. A block deals its items to its warps, each of which issues all of an item's loads
at once. The segments' sums meet in shared memory, and are added there in their order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.products.job import BySegment, Product, Share
from pallas_kernels.products.segments import RUN, ZEROS, Activations, add_columns, load_columns
from pallas_kernels.rows import TILE
from pallas_kernels.weights import TILE_ROWS
from pallas_kernels.weights.decoder import Tile, Words, bit_patterns

_PAIRS = TILE * TILE_ROWS // 2  # of neighbouring outputs, in a tile of rows by a strip


def quads_held(job: Product) -> int:
    """Shared memory, in sums of a strip and a tile of rows."""
    return job.tiling.strips * job.segments * len(job.layouts) * job.tiling.row_tiles


def _multiply_items(share: Share, partial: simt.Buffer, strips: Any) -> None:
    job, (warp, lane) = share.job, simt.divide(simt.thread_index(), simt.WARP)
    tiling = job.tiling
    assert isinstance(tiling, BySegment)
    items, row_tiles, runs = strips * job.segments, job.tiling.row_tiles, job.segment // RUN
    patterns = bit_patterns(job.layouts)
    sources = [share.source_row(tile * TILE + (lane >> 2)) for tile in range(row_tiles)]
    loops = job.tiling.strips * job.segments > share.warps

    def segment_of(item: Array) -> Array:
        return share.part * job.segments + simt.divide(item, job.segments)[1]

    def load_weights(item: Array) -> list[list[Words]]:
        own = share.strips(share.first_strip + simt.divide(item, job.segments)[0])
        return load_columns(own, segment_of(item), job.segment, lane)

    def activations_at(item: Array) -> Callable[[int], Activations]:
        column = segment_of(item) * job.segment + 8 * (lane & 3)

        def load(run: int) -> Activations:
            return [simt.load(job.x, row, column, words=4, offset=RUN * run) for row in sources]

        return list(map(load, range(runs))).__getitem__ if tiling.hoards else load

    def multiply(item: Array, weights: list[list[Words]], activations: Callable[[int], Activations]) -> None:
        tiles = [
            [Tile.of(layout, words, table, patterns) for words in own]
            for layout, table, own in zip(job.layouts, job.tables, weights, strict=True)
        ]
        sums = add_columns(tiles, activations, [[ZEROS] * row_tiles for _ in tiles])
        quads = [quad for matrix in sums for quad in matrix]
        for i, (upper_left, upper_right, lower_left, lower_right) in enumerate(quads):
            simt.store(
                partial, item * len(quads) + i, 4 * lane, values=[upper_left, lower_left, upper_right, lower_right]
            )

    @simt.when(warp < items)
    def _() -> None:
        if not loops:
            multiply(warp, load_weights(warp), activations_at(warp))
            return
        ahead = load_weights(warp) if tiling.loads_ahead else None
        kept = activations_at(warp) if share.warps % job.segments == 0 else None  # the warp's segment stays the same

        def one_item(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            item, ahead = carry
            weights, activations = ahead or load_weights(item), kept or activations_at(item)
            following = item + share.warps
            if ahead:
                ahead = lax.cond(following < items, lambda: load_weights(following), lambda: weights)
            multiply(item, weights, activations)
            return following, ahead

        lax.while_loop(lambda carry: carry[0] < items, one_item, (warp, ahead))


def multiply(share: Share, partial: simt.Buffer) -> None:
    job, thread = share.job, simt.thread_index()
    matrices, row_tiles = len(job.layouts), job.tiling.row_tiles
    strips = jnp.minimum(job.tiling.strips, job.strip_count - share.first_strip)

    # Thread p of 64 adds up the pair that lane p // 2 has for one of its two rows.
    first, pair = simt.divide(thread, _PAIRS)
    rows = [share.row_at(tile * TILE + (pair & TILE - 1)) for tile in range(row_tiles)]
    _multiply_items(share, partial, strips)
    simt.barrier()

    def add_up(strip: Array) -> None:
        def total(quad: int) -> list[Array]:
            terms = [
                simt.load(partial, (strip * job.segments + segment) * matrices * row_tiles + quad, 2 * pair, words=2)
                for segment in range(job.segments)
            ]
            return [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]

        column = (share.first_strip + strip) * TILE_ROWS + 2 * (pair >> 3)
        for tile, row in enumerate(rows):
            share.store(row, column, [total(matrix * row_tiles + tile) for matrix in range(matrices)])

    # The assembler unrolls a loop here to several times the rest of the code. But without one, a grouped product keeps
    # more in registers from group to group, and fewer of its blocks run at once.
    at_once = share.warps * simt.WARP // _PAIRS
    if job.pairs is None:
        for strip in (first + earlier for earlier in range(0, job.tiling.strips, at_once)):
            simt.when(strip < strips)(functools.partial(add_up, strip))
        return

    def add_up_and_go_on(strip: Array) -> Array:
        add_up(strip)
        return strip + at_once

    lax.while_loop(lambda strip: strip < strips, add_up_and_go_on, first)
