"""The order of a product's sums, whatever kernel computes it.

The columns are cut into segments, whose length follows from the weights' types and width alone. A segment is summed
from zero by one chain of `mma`, and the segments' sums are then added from left to right. So segments can be dealt to
any warps of any card without changing a bit.

The weights are the 16-row operand of `mma` and 8 activation rows are the other. One row so costs what eight do, and
no row's sum depends on its neighbours.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from pallas_kernels import simt
from pallas_kernels.weights import Layout
from pallas_kernels.weights.decoder import SUBNORMAL, Strip, Tile, Words, load_tile

RUN = 32  # columns that a lane's load of activations covers
_MOST_COLUMNS = 320  # of a segment; a lane holds its activations and its weights in registers
_MOST_WORDS = 32

type Quad = list[Any]  # a lane's four floats of 16 weight rows by 8 activation rows
type Sums = list[list[Quad]]  # [strip of weights][tile of rows]
type Activations = list[list[Array]]  # of one run: [tile of rows][the lane's four words]

ZEROS: Quad = [np.float32(0)] * 4


def words_per_lane(layouts: Sequence[Layout], columns: int) -> int:
    """Of so many columns of one strip of each matrix."""
    return sum(plane.words * columns // layout.span for layout in layouts for plane in layout.planes)


def segment_columns(layouts: Sequence[Layout]) -> int:
    """The longest that divides the width and fits a lane's registers, and at least a tile."""
    span, width = max(layout.span for layout in layouts), layouts[0].columns
    lengths = [each for each in range(span, _MOST_COLUMNS + 1, span) if width % each == 0]
    return max((each for each in lengths if words_per_lane(layouts, each) <= _MOST_WORDS), default=span)


def load_columns(strips: Sequence[Strip], number: Any, columns: int, lane: Array) -> list[list[Words]]:
    """[strip][tile], of the `number`-th stretch of so many columns."""
    counts = [columns // strip.layout.span for strip in strips]
    return [
        [load_tile(strip, number * count, ahead, lane) for ahead in range(count)]
        for strip, count in zip(strips, counts, strict=True)
    ]


def _add_run(weights: list[list[Array]], activations: Activations, sums: list[Quad]) -> list[Quad]:
    upper, lower = weights
    for i in (0, 2):
        operand = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
        sums = [simt.mma(quad, operand, x[i : i + 2]) for quad, x in zip(sums, activations, strict=True)]
    return sums


def _add_scaled(terms: list[Quad], scales: Sequence[Array], sums: list[Quad]) -> list[Quad]:
    return [[simt.fma(new[i], scales[i // 2], old[i]) for i in range(4)] for new, old in zip(terms, sums, strict=True)]


@functools.partial(jax.jit, static_argnames="first")  # most of every product's instructions, so they are traced once
def _add_runs(tile: Tile, first: int, activations: Sequence[Activations], sums: list[Quad]) -> list[Quad]:
    """Continue one strip's chain by some runs of a tile, from run `first` on.

    Given two runs of a type that `scales_sums`, the four sums are scaled in place of each pair of weights.
    """
    zeros = [ZEROS] * len(sums)
    if tile.kind.only_scaled and len(activations) == 2:
        terms = _add_run(tile.values(first), activations[0], zeros)
        terms = _add_run(tile.values(first + 1), activations[1], terms)
        return _add_scaled(terms, tile.row_scales(first), sums)
    for run, each in enumerate(activations, first):
        if tile.kind.signed_runs and len(activations) == 2:
            scales = [scale * (1 / SUBNORMAL) for scale in tile.row_scales(run)]
            sums = _add_scaled(_add_run(tile.subnormals(run), each, zeros), scales, sums)
        else:
            sums = _add_run(tile.weights(run), each, sums)
    return sums


def fewest_runs_at_once(layouts: Sequence[Layout]) -> int:
    """One at a time takes fewer registers, but a type that `scales_sums` would then leave the segments' order."""
    return 2 if any(layout.format.scales_sums for layout in layouts) else 1


def turns_of(strips: Sequence[Sequence[Tile]], runs_at_once: int) -> list[tuple[int, ...]]:
    """The runs of the strips' tiles, in the groups that `add_turn` takes."""
    tiles = strips[0]
    return list(itertools.batched(range(len(tiles) * tiles[0].runs), runs_at_once))


def add_turn(
    strips: Sequence[Sequence[Tile]], runs: Sequence[int], activations: Sequence[Activations], sums: Sums
) -> Sums:
    """Continue each strip's chain by those runs."""

    def continued(tiles: Sequence[Tile], chain: list[Quad]) -> list[Quad]:
        tile, first_run = divmod(runs[0], tiles[0].runs)
        return _add_runs(tiles[tile], first_run, activations, chain)

    return [continued(tiles, chain) for tiles, chain in zip(strips, sums, strict=True)]


def add_columns(
    strips: Sequence[Sequence[Tile]], activations_of: Callable[[int], Activations], sums: Sums, runs_at_once: int = 2
) -> Sums:
    """Continue each strip's chain through all its tiles. Activations are asked for one turn before their use."""
    turns = turns_of(strips, runs_at_once)
    ahead = list(map(activations_of, turns[0]))
    for runs, following in itertools.pairwise([*turns, ()]):
        activations, ahead = ahead, list(map(activations_of, following))
        simt.issue_loads()
        sums = add_turn(strips, runs, activations, sums)
    return sums
