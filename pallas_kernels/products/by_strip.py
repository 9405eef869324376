"""A product with many rows or many strips: a warp keeps its sums in registers, and goes through all the columns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.products.job import ByStrip, Share
from pallas_kernels.products.segments import RUN, ZEROS, Activations, Sums, add_runs, load_columns, widest_tile
from pallas_kernels.rows import TILE
from pallas_kernels.weights import TILE_ROWS
from pallas_kernels.weights.decoder import Tile, bit_patterns


def _repeat(count: int, body: Callable[[Any, Sums], Sums], sums: Sums) -> Sums:
    if count == 1:
        return body(0, sums)
    return lax.fori_loop(0, simt.in_register(count).astype(jnp.int32), body, sums)  # opaque, or it is unrolled


def multiply(share: Share) -> None:
    job, (warp, lane) = share.job, simt.divide(simt.thread_index(), simt.WARP)
    tiling, (g, t) = job.tiling, simt.divide(lane, 4)
    assert isinstance(tiling, ByStrip)
    numbers = [share.first_strip + warp * tiling.strips + i for i in range(tiling.strips)]
    strips = [strip for number in numbers for strip in share.strips(jnp.minimum(number, job.strip_count - 1))]
    patterns, sources = bit_patterns(job.layouts), share.source_rows(lane)
    stretch = job.segment if tiling.whole_segments else widest_tile(job.layouts)
    stretches = job.segment // stretch
    runs_at_once = 2 if tiling.in_order and any(layout.format.only_scaled for layout in job.layouts) else 1

    def add_stretch(number: Any, sums: Sums) -> Sums:
        """The activations are loaded one turn ahead of their use."""
        weights = load_columns(strips, number, stretch, lane)
        simt.issue_loads()
        tiles = [
            [Tile(strip.layout, words, strip.table, patterns) for words in own]
            for strip, own in zip(strips, weights, strict=True)
        ]

        def load_activations(first: int) -> list[Activations]:
            runs = range(first, min(first + runs_at_once, stretch // RUN))
            column = number * stretch + 8 * t
            return [[simt.load(job.x, row, column, words=4, offset=RUN * run) for row in sources] for run in runs]

        ahead = load_activations(0)
        for run in range(0, stretch // RUN, runs_at_once):
            activations, ahead = ahead, load_activations(run + runs_at_once)
            simt.issue_loads()
            sums = [add_runs(own, run, activations, so_far) for own, so_far in zip(tiles, sums, strict=True)]
        return sums

    zeros = [[ZEROS] * tiling.row_tiles for _ in strips]
    first = share.part * job.segments * stretches

    def add_segment(segment: Any, totals: Sums) -> Sums:
        sums = _repeat(stretches, lambda i, sums: add_stretch(first + segment * stretches + i, sums), zeros)
        return jax.tree.map(jnp.add, totals, sums)

    if tiling.in_order:  # from minus zero, which leaves the first segment's bits as they are
        totals = _repeat(job.segments, add_segment, jax.tree.map(np.negative, zeros))
    else:
        totals = _repeat(job.segments * stretches, lambda i, sums: add_stretch(first + i, sums), zeros)
    for tile in range(tiling.row_tiles):
        for side in range(2):
            row = share.row_at(tile * TILE + 2 * t + side)
            for i, number in enumerate(numbers):
                own = [matrix[tile][side::2] for matrix in totals[i * len(job.layouts) :][: len(job.layouts)]]
                share.store(row, number * TILE_ROWS + 2 * g, own, number < job.strip_count)
