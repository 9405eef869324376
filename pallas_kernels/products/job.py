"""One product of a launch: its operands, how it is spread over the card, and what a block needs to find its share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.products.segments import segment_columns
from pallas_kernels.rows import TILE
from pallas_kernels.weights import TILE_ROWS, Layout
from pallas_kernels.weights.decoder import Strip

_STATIC = {"static": True}


class BySegment(NamedTuple):
    """For few rows: a block's warps share out the segments of its strips."""

    warps: int
    strips: int  # of a block
    row_tiles: int = 1  # that share the decoding of the weights
    loads_ahead: bool = False  # a warp loads its next segment before it multiplies this one
    hoards: bool = False  # it loads a segment's activations at once, which costs registers; otherwise as it goes


class ByStrip(NamedTuple):
    """For many rows, or many strips: each warp takes its own strips through all their columns."""

    warps: int
    strips: int  # of a warp
    row_tiles: int
    in_order: bool = True  # of the segments. Otherwise a strip is one chain, which needs half the registers.
    staged: bool = True  # the activations come through shared memory
    loads_ahead: Literal["activations", "weights", "nothing"] = "activations"  # either takes registers


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product:
    """`x @ W.T`, or with two layouts `silu(x @ gate.T) * (x @ up.T)` in float16.

    A grouped product takes its weights from the row of `data` that `expert` names, and computes the output rows in
    `pairs`; output row p reads row `p // fan_out` of `x`. Both lists are padded with -1.
    """

    x: Any  # float16[rows, columns]
    data: tuple[Any, ...]  # per layout; a grouped product has the one array of all experts
    layouts: tuple[Layout, ...] = field(metadata=_STATIC)
    tiling: BySegment | ByStrip = field(metadata=_STATIC)
    starts: tuple[int, ...] = field(default=(0, 0), metadata=_STATIC)
    parts: int = field(default=1, metadata=_STATIC)  # equal shares of the segments, which the caller adds
    expert: Any = None  # int32[lists, groups]
    pairs: Any = None  # int32[lists, groups, rows of a group]
    fan_out: int = field(default=1, metadata=_STATIC)
    groups_at_once: int = field(default=1, metadata=_STATIC)  # that have blocks; those loop over any more
    tables: tuple[Any, ...] = ()

    @property
    def segment(self) -> int:
        return segment_columns(self.layouts)

    @property
    def segments(self) -> int:
        """Of one part."""
        return self.layouts[0].columns // self.segment // self.parts

    @property
    def strip_count(self) -> int:
        return self.layouts[0].grid[0]

    def strips_per_block(self, warps: int) -> int:
        return self.tiling.strips * (warps if isinstance(self.tiling, ByStrip) else 1)

    def block_counts(self, warps: int) -> tuple[int, int, int]:
        """Blocks across the lists of groups, across the strips and parts, and across the rows or the groups."""
        across = math.ceil(self.strip_count / self.strips_per_block(warps)) * self.parts
        if self.pairs is None:
            return 1, across, math.ceil(self.x.shape[0] / (TILE * self.tiling.row_tiles))
        return self.pairs.shape[0], across, self.groups_at_once

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        shape = (self.parts, self.x.shape[0] * self.fan_out, self.strip_count * TILE_ROWS)
        return jax.ShapeDtypeStruct(shape, jnp.float16 if len(self.layouts) == 2 else jnp.float32)


class Share(NamedTuple):
    """Inside the kernel: one block's work for one group of rows."""

    job: Product
    out: simt.Buffer
    warps: int
    first_strip: Any
    part: Any
    expert: Any  # None in a dense product
    row_at: Callable[[Any], Array]  # the output row at a place in the group, or -1

    def strips(self, number: Any) -> list[Strip]:
        """That strip of each matrix."""
        job = self.job
        if self.expert is None:
            return [
                Strip(layout, data, number, 0, table)
                for layout, data, table in zip(job.layouts, job.data, job.tables, strict=True)
            ]
        return [
            Strip(layout, job.data[0], self.expert, start + number * layout.shape[1], table)
            for layout, start, table in zip(job.layouts, job.starts, job.tables, strict=False)
        ]

    def source_row(self, place: Any) -> Array:
        """The row of `x` for a place in the group. In place of none it is row 0, whose sums are dropped."""
        return simt.divide(jnp.maximum(self.row_at(place), 0), self.job.fan_out)[0]

    def store(self, row: Array, column: Array, sums: Sequence[Sequence[Array]], mask: Any = True) -> None:
        """Two neighbouring outputs of a row, from their sums for each matrix."""
        values, *gated = sums
        if gated:
            values = [gate * simt.sigmoid(gate) * up for gate, up in zip(values, gated[0], strict=True)]
        simt.store_floats(self.out, self.part, row, column, values=values, mask=(row >= 0) & mask)
