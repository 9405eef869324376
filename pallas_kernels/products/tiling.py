"""Chooses how products are spread over the card. No choice here changes a bit of a window's results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.products.job import BySegment, ByStrip
from pallas_kernels.products.segments import segment_columns, words_per_lane
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.weights import Layout

_MOST_QUADS = 88  # of a block in shared memory, which is 44 KB
_MOST_WARPS = 24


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
    def most_strips(self) -> int:
        """Of a block."""
        return max(1, _MOST_QUADS // (self.segments * len(self.layouts)))


def _warps(segments: int) -> int:
    """If it can be, a multiple of the segments, so that a warp keeps its activations from one strip to the next."""
    aligned = math.lcm(segments, 4)
    return max(aligned, 8) if aligned <= 20 else 12 if segments % 12 == 0 else 16


def for_dense(shapes: Sequence[Shape], rows: int) -> list[BySegment | ByStrip]:
    """For the products of one launch."""
    strips = sum(shape.strips for shape in shapes)
    if rows > MOST_WINDOW_ROWS:
        return [ByStrip(4, 2 // len(shape.layouts), 4) for shape in shapes]
    if strips > 32 * simt.multiprocessors():
        return [ByStrip(4, 2 // len(shape.layouts), min(4, rows // TILE)) for shape in shapes]
    warps = _warps(max(shapes, key=lambda shape: shape.strips).segments)
    wanted = round(strips * rows / TILE / simt.multiprocessors())
    chosen = []
    for shape in shapes:
        own = max(1, min(wanted, shape.most_strips)) if shape.strips > wanted * 8 else 1
        chosen.append(BySegment(warps, own, loads_ahead=shape.words <= 24 and own > 1))
    return list(chosen)


def for_window_experts(shape: Shape, used: int) -> BySegment:
    warps = _warps(shape.segments)
    wanted = math.ceil(shape.strips * used / (2 * simt.multiprocessors()))
    at_once = max(1, warps // shape.segments)
    return BySegment(warps, min(shape.most_strips, math.ceil(wanted / at_once) * at_once))


def groups_at_once(used: int) -> int:
    """In a window: the experts of this many rows."""
    return 4 * used


def for_chunk_experts(shape: Shape, group_rows: int) -> ByStrip:
    strips = (2 if invariant.value else 4) // len(shape.layouts)
    return ByStrip(4, strips, group_rows // TILE, in_order=invariant.value)
