"""A product with many rows or many strips: a warp keeps its sums in registers, and goes through all the columns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.products.job import ByStrip, Product, Share
from pallas_kernels.products.segments import (
    RUN,
    ZEROS,
    Activations,
    Sums,
    add_columns,
    add_turn,
    fewest_runs_at_once,
    load_columns,
    turns_of,
)
from pallas_kernels.rows import TILE
from pallas_kernels.weights import TILE_ROWS
from pallas_kernels.weights.decoder import Tile, Words, bit_patterns

_LAST_RUNS = 2  # of a segment, during which the next one's weights load. Most of its own have left their registers.

type Weights = list[list[Words]]  # of one segment: [strip][tile]


def staging_shape(job: Product) -> tuple[int, int, int]:
    """Two segments of activations, which take turns. Rows are padded across the banks."""
    return 2, TILE * job.tiling.row_tiles, job.segment + RUN


class _DirectActivations:
    """Each lane loads its own from global memory."""

    def __init__(self, share: Share) -> None:
        self._job, (g, self._t) = share.job, simt.divide(simt.thread_index() & simt.WARP - 1, 4)
        self._rows = [share.source_row(tile * TILE + g) for tile in range(share.job.tiling.row_tiles)]

    def begin(self, segment: Any) -> Callable[[int], Activations]:
        x, column = self._job.x, segment * self._job.segment + 8 * self._t
        return lambda run: [simt.load(x, row, column, words=4, offset=RUN * run) for row in self._rows]


class _StagedActivations:
    """The block copies the next segment into shared memory while it multiplies this one. Eight threads copy a row."""

    def __init__(self, share: Share, staging: simt.Buffer) -> None:
        self._job, self._staging, self._end = share.job, staging, (share.part + 1) * share.job.segments
        _, self._rows, self._stride = staging_shape(share.job)
        self._places = [first + (simt.thread_index() >> 3) for first in range(0, self._rows, 4 * share.warps)]
        self._sources = [share.source_row(jnp.minimum(place, self._rows - 1)) for place in self._places]
        self._copy(share.part * share.job.segments)

    def _start_of(self, segment: Any, row: Array) -> Array:
        return ((segment & 1) * self._rows + row) * self._stride

    def _copy(self, segment: Any) -> None:
        job, own = self._job, 8 * (simt.thread_index() & 7)
        for place, source in zip(self._places, self._sources, strict=True):
            wanted = (place < self._rows) & (segment < self._end)
            for column in (first + own for first in range(0, job.segment, 64)):
                target, origin = [self._start_of(segment, place) + column], [source, segment * job.segment + column]
                simt.copy_async(self._staging, target, job.x, origin, wanted)

    def begin(self, segment: Any) -> Callable[[int], Activations]:
        simt.wait_for_copies()
        simt.barrier()
        self._copy(segment + 1)
        g, t = simt.divide(simt.thread_index() & simt.WARP - 1, 4)
        corner, tiles = self._start_of(segment, g) + 8 * t, range(0, self._rows * self._stride, TILE * self._stride)
        return lambda run: [simt.load(self._staging, corner, words=4, offset=tile + RUN * run) for tile in tiles]


def multiply(share: Share, staging: simt.Buffer) -> None:
    job, (warp, lane) = share.job, simt.divide(simt.thread_index(), simt.WARP)
    tiling, (g, t) = job.tiling, simt.divide(lane, 4)
    assert isinstance(tiling, ByStrip)
    numbers = [share.first_strip + warp * tiling.strips + i for i in range(tiling.strips)]
    strips = [strip for number in numbers for strip in share.strips(jnp.minimum(number, job.strip_count - 1))]
    activations = _StagedActivations(share, staging) if tiling.staged else _DirectActivations(share)
    patterns, zeros = bit_patterns(job.layouts), [[ZEROS] * tiling.row_tiles for _ in strips]
    runs_at_once = fewest_runs_at_once(job.layouts) if tiling.in_order else 1

    def load_weights(number: Any) -> Weights:
        return load_columns(strips, share.part * job.segments + number, job.segment, lane)

    def add_segment(number: Array, carry: tuple[Sums, Weights | None]) -> tuple[Sums, Weights | None]:
        totals, loaded = carry
        weights, following = loaded or load_weights(number), None
        activations_of = activations.begin(share.part * job.segments + number)
        tiles = [
            [Tile.of(strip.layout, words, strip.table, patterns) for words in own]
            for strip, own in zip(strips, weights, strict=True)
        ]
        sums = zeros if tiling.in_order else totals
        if tiling.loads_ahead == "activations":
            sums = add_columns(tiles, activations_of, sums, runs_at_once)
        else:
            for runs in turns_of(tiles, runs_at_once):
                if loaded and runs[0] == job.segment // RUN - _LAST_RUNS:
                    following = load_weights(jnp.minimum(number + 1, job.segments - 1))
                    simt.issue_loads()
                sums = add_turn(tiles, runs, list(map(activations_of, runs)), sums)
        return jax.tree.map(jnp.add, totals, sums) if tiling.in_order else sums, following

    count = simt.in_register(job.segments).astype(jnp.int32)  # opaque, or the loop is unrolled
    nothing = jax.tree.map(np.negative, zeros)  # -0 + x is x, even for x = -0
    first_weights = load_weights(0) if tiling.loads_ahead == "weights" else None
    totals, _ = lax.fori_loop(0, count, add_segment, (nothing, first_weights))
    for tile in range(tiling.row_tiles):
        for side in range(2):
            row = share.row_at(tile * TILE + 2 * t + side)
            for i, number in enumerate(numbers):
                own = [matrix[tile][side::2] for matrix in totals[i * len(job.layouts) :][: len(job.layouts)]]
                share.store(row, number * TILE_ROWS + 2 * g, own, number < job.strip_count)
