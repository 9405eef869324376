"""Chooses how products are spread over the card, by rules that were fitted to kernel traces on an H200.

No choice here changes a bit of the results, but for `in_order`. Small blocks in great number fill a card most evenly,
so a block is wide only where there are too few strips for that.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.products.job import BySegment, ByStrip
from pallas_kernels.products.segments import segment_columns, words_per_lane
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.weights import Layout

type Tiling = BySegment | ByStrip

# Of a block in shared memory, at 512 bytes each: alone on a multiprocessor of an RTX card, and beside other blocks.
_MOST_QUADS, _FEW_QUADS = 160, 64


class Shape(NamedTuple):
    layouts: tuple[Layout, ...]
    parts: int
    segments: int  # of a part
    words: int  # that a lane holds of a segment

    @classmethod
    def of(cls, layouts: Sequence[Layout], most_parts: int = 1) -> "Shape":
        length = segment_columns(layouts)
        segments = layouts[0].columns // length
        parts = max(each for each in range(1, most_parts + 1) if segments % each == 0)
        return cls(tuple(layouts), parts, segments // parts, words_per_lane(layouts, length))

    @property
    def strips(self) -> int:
        return self.layouts[0].grid[0] * self.parts

    @property
    def quads(self) -> int:
        """That one strip and one tile of rows need in shared memory."""
        return self.segments * len(self.layouts)


def _by_strip(shape: Shape, row_tiles: int, *, at_once: int = 2, in_order: bool = True) -> ByStrip:
    """A warp has `at_once` strips, of all matrices together."""
    return ByStrip(warps=4, strips=at_once // len(shape.layouts), row_tiles=row_tiles, in_order=in_order)


def _for_chunk(shape: Shape, row_tiles: int) -> ByStrip:
    """The sums of eight tiles of rows leave no registers for loading ahead."""
    return _by_strip(shape, row_tiles)._replace(loads_ahead="weights" if row_tiles < 8 else "nothing")


def _fitted(shape: Shape, wish: BySegment, most_quads: int) -> Tiling:
    """With fewer strips and tiles of rows where their sums would not fit."""
    if shape.quads > _MOST_QUADS:
        return _by_strip(shape, wish.row_tiles)
    room = max(1, most_quads // shape.quads)
    row_tiles = max(each for each in (1, 2, 4) if each <= min(room, wish.row_tiles))
    return wish._replace(row_tiles=row_tiles, strips=min(wish.strips, room // row_tiles))


def for_dense(shapes: Sequence[Shape], rows: int) -> list[Tiling]:
    """For the products of one launch."""
    if rows > MOST_WINDOW_ROWS:
        has_codebook = any(layout.format.codebook for shape in shapes for layout in shape.layouts)
        return [_for_chunk(shape, 4 if has_codebook else 8) for shape in shapes]  # a codebook takes shared memory too
    row_tiles = math.gcd(rows // TILE, 4)
    crowding = sum(shape.strips for shape in shapes) / simt.multiprocessors()
    largest = max(shapes, key=lambda shape: shape.strips)

    def choose(shape: Shape) -> Tiling:
        if crowding > 32:
            return _by_strip(shape, row_tiles)
        if crowding <= 1:
            wish = BySegment(16, 1, row_tiles, loads_ahead=shape.words <= 24, hoards=row_tiles == 1)
            return _fitted(shape, wish, _MOST_QUADS)
        warps = 8 if largest.segments % 8 == 0 or crowding <= 2 else 4
        strips = 2 if row_tiles == 1 and crowding > 4 and shape.strips > simt.multiprocessors() else 1
        return _fitted(shape, BySegment(warps, strips, row_tiles), _FEW_QUADS)

    return list(map(choose, shapes))


def beside_experts(shape: Shape) -> Tiling:
    """For a dense product in the launch of a window's experts, whose blocks are narrow."""
    return _fitted(shape, BySegment(warps=4, strips=2), _FEW_QUADS)


def for_single_strips(shape: Shape) -> Tiling:
    """For a grouped product whose groups each have one strip."""
    return _fitted(shape, BySegment(warps=4, strips=1), _FEW_QUADS)


def for_window_experts(shape: Shape, used: int, tiles: int) -> Tiling:
    """For a window of so many tiles of rows."""
    if shape.quads <= 2 and shape.layouts[0].format.only_scaled:  # so little work that adding up would show
        return ByStrip(warps=4, strips=2 // len(shape.layouts), row_tiles=1, staged=False)
    filling = shape.strips * used * tiles // (3 * simt.multiprocessors())  # strips a block, at three blocks a core
    most_items = 8 if tiles == 1 else 16
    strips = max(1, min(filling, most_items // shape.segments))
    hoards = shape.segments > 4 and shape.words <= 32 and not shape.layouts[0].format.codebook
    return _fitted(shape, BySegment(4, strips, hoards=hoards), _FEW_QUADS)


def groups_at_once(groups: int, used: int) -> int:
    """Of the most that a window can have. One tile seldom has more than four rows, and several share many experts."""
    return 4 * used if groups == TILE * used else 3 * groups // 4


def for_chunk_experts(shape: Shape, group_rows: int) -> Tiling:
    row_tiles = group_rows // TILE
    return _for_chunk(shape, row_tiles) if invariant.value else _by_strip(shape, row_tiles, at_once=4, in_order=False)
