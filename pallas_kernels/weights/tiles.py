"""Weights in memory: a lossless rearrangement of GGUF blocks into tiles that one warp reads with plain vector loads.

A tile is 16 rows by 64 or 256 columns. In every 32 columns, lane (g, t) of the warp owns columns 8t to 8t + 7 of rows
2g and 2g + 1. Each bit plane of each field is stored as [vector, owner, words of the vector], where the owners are the
32 lanes, or the 16 or 8 groups of lanes that share an item. Items come in pairs, one in each half of a word, so that a
shift and a mask yield two of them at once: neighbouring columns for a field with an item per weight, the two rows
for any other. Ternary codes are then squeezed further, by `trits`.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.simt.memory import Stacked
from pallas_kernels.weights import lanes, trits
from pallas_kernels.weights.blocks import Fields
from pallas_kernels.weights.formats import FORMATS, Format, evaluate, split_rows

TILE_ROWS = 16
PLAIN = "plain"  # the layout of ordinary row-major float32


class Plane(NamedTuple):
    """Where some bits of one field lie in a tile."""

    field: str
    every: int
    bits: int
    shift: int  # of these bits within an item
    start: int  # in words
    owners: int
    pairs: int  # per owner
    stride: int  # bits of the field's lowest plane
    squeezed: bool  # by `trits.squeeze`

    @property
    def pairs_per_word(self) -> int:
        return 16 // self.bits

    def place(self, pair: int) -> int:
        """A pair's lowest bit. Neighbours are as far apart in every plane of a field, so one shift aligns several."""
        lap, within = divmod(pair % self.pairs_per_word, 16 // self.stride)
        return within * self.stride + lap * self.bits

    @property
    def words(self) -> int:
        """That each owner stores."""
        return trits.STORED_WORDS if self.squeezed else math.ceil(self.pairs / self.pairs_per_word)

    @property
    def vector(self) -> int:
        return math.gcd(self.words, 4)


@dataclass(frozen=True)
class Layout:
    """The GGUF type (or `PLAIN`) and the shape of one matrix."""

    type: str
    rows: int
    columns: int
    in_lanes: bool = False  # each row of tiles is arranged for a CPU instead, as `lanes` describes

    @property
    def format(self) -> Format:
        return FORMATS[self.type]

    @property
    def span(self) -> int:
        """Columns in one tile."""
        return max(64, self.format.block)

    @property
    def grid(self) -> tuple[int, int]:
        """Tiles down and across; the last ones are padded with zeros."""
        return math.ceil(self.rows / TILE_ROWS), math.ceil(self.columns / self.span)

    @property
    def padded_columns(self) -> int:
        return self.grid[1] * self.span

    @functools.cached_property
    def planes(self) -> tuple[Plane, ...]:
        planes: list[Plane] = []
        for name, described in self.format.fields.items():
            owners = 32 if described.every <= 8 else 16 if described.every == 16 else 8
            pairs = TILE_ROWS * self.span // described.every // owners // 2
            for i, bits in enumerate(described.planes):
                start = sum(plane.words * plane.owners for plane in planes)
                shift, stride = sum(described.planes[:i]), described.planes[0]
                squeezed = name == "code" and self.format.trits
                planes.append(Plane(name, described.every, bits, shift, start, owners, pairs, stride, squeezed))
        return tuple(planes)

    @property
    def tile_words(self) -> int:
        return sum(plane.words * plane.owners for plane in self.planes)

    @property
    def shape(self) -> tuple[int, int]:
        """Of the array that holds the matrix: float32 if plain, else uint32 with a row per row of tiles."""
        if self.type == PLAIN:
            return self.rows, self.columns
        if self.in_lanes:
            return self.grid[0], lanes.strip_words(self.format, self.padded_columns)
        return self.grid[0], self.grid[1] * self.tile_words

    @property
    def words(self) -> int:
        return math.prod(self.shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Matrix:
    """A weight matrix [rows, columns], applied as `x @ matrix.T`."""

    data: Array
    layout: Layout = field(metadata={"static": True})

    @classmethod
    def from_blocks(cls, raw: Array, type_name: str) -> "Matrix":
        """From rows as a GGUF stores them, uint8[rows, row bytes]."""
        kind = FORMATS[type_name]
        layout = Layout(type_name, len(raw), raw.shape[1] // kind.block_bytes * kind.block)
        return cls(pack(raw, layout), layout)

    def take(self, rows: Array) -> Array:
        """The given rows as float32: an embedding look-up."""
        if self.layout.type == PLAIN:
            return self.data[rows]
        tiles = unpack(self.data[rows // TILE_ROWS], self.layout).reshape(len(rows), TILE_ROWS, -1)
        return jnp.take_along_axis(tiles, (rows % TILE_ROWS)[:, None, None], axis=1)[:, 0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """A row of `data` per expert: its gate, up and down matrices one after another, and then any padding.

    In an expert cache, an expert may also take several whole rows.
    """

    data: Any
    layouts: tuple[Layout, Layout, Layout] = field(metadata={"static": True})

    def start(self, matrix: int) -> int:
        return sum(layout.words for layout in self.layouts[:matrix])


def read_expert(data: Any, row: Array, words: int, start: int = 0) -> Array:
    """So many words of the expert that begins at a row of `data`, from word `start` on."""
    if isinstance(data, Stacked):
        found = read_expert(data.parts[0], row, words, start)
        for part, first_row in zip(data.parts[1:], data.first_rows[1:], strict=True):
            if part.size >= start + words:  # or it holds only smaller experts
                found = jnp.where(
                    row < first_row, found, read_expert(part, jnp.maximum(row - first_row, 0), words, start)
                )
        return found
    if start + words <= data.shape[1]:
        return lax.dynamic_slice(data, (row, start), (1, words))[0]
    skipped, start = divmod(start, data.shape[1])
    rows = math.ceil((start + words) / data.shape[1])
    return lax.dynamic_slice_in_dim(data, row + skipped, rows).reshape(-1)[start : start + words]


def _arrangement(plane: Plane, layout: Layout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How to view a field [rows, items], and the order of those axes that gives [tile, owner, pair, half]."""
    outer = (-1, 8, 2, layout.grid[1])  # tile row, g, row of the pair, tile column
    if plane.every == 1 and layout.format.levels:  # looked up a half word at a time, so a half holds four neighbours
        return (*outer, layout.span // 32, 4, 2, 4), (0, 3, 1, 5, 4, 2, 7, 6)
    if plane.every == 1:
        return (*outer, layout.span // 32, 4, 4, 2), (0, 3, 1, 5, 4, 2, 6, 7)
    run = max(32, plane.every)
    return (*outer, layout.span // run, plane.owners // 8, max(1, 8 // plane.every)), (0, 3, 1, 5, 4, 6, 2)


def _shifts(plane: Plane) -> Array:
    places = [plane.place(pair) for pair in range(min(plane.pairs, plane.pairs_per_word))]
    return jnp.array([[place, place + 16] for place in places], jnp.uint32)


@functools.partial(jax.jit, static_argnames="layout")
def pack(raw: Array, layout: Layout) -> Array:
    """Any number of GGUF rows, uint8[rows, row bytes], to rows of tiles: uint32[ceil(rows / 16), words]."""
    kind = layout.format
    row_bytes = layout.padded_columns // kind.block * kind.block_bytes
    padded = jnp.pad(raw, ((0, -len(raw) % TILE_ROWS), (0, row_bytes - raw.shape[1])))
    return _pack_fields(split_rows(padded, kind), layout)


def _pack_fields(fields: Fields, layout: Layout) -> Array:
    if layout.in_lanes:
        return lanes.pack_fields(fields, layout.format, layout.padded_columns)
    parts = []
    for plane in layout.planes:
        view, order = _arrangement(plane, layout)
        shifts = _shifts(plane)
        items = (fields[plane.field] >> plane.shift & (1 << plane.bits) - 1).reshape(view).transpose(order)
        items = items.reshape(-1, plane.owners, plane.pairs // len(shifts), *shifts.shape)
        words = (items << shifts).sum((-2, -1), dtype=jnp.uint32)
        if plane.squeezed:
            words = jnp.stack(trits.squeeze(jnp.unstack(words, axis=2)), 2)
        words = words.reshape(len(words), plane.owners, -1, plane.vector)
        parts.append(words.swapaxes(1, 2).reshape(len(words), -1))
    return jnp.concatenate(parts, 1).reshape(-1, layout.shape[1])


def unpack(data: Array, layout: Layout) -> Array:
    """Any number of rows of a matrix's array to float32[rows, columns], padding rows included."""
    if layout.type == PLAIN:
        return data
    return evaluate(layout.format, _unpack_fields(data, layout))[:, : layout.columns]


def rearrange(data: Array, old: Layout, new: Layout) -> Array:
    """The same quantised matrix, from tiles to lanes or back."""
    return _pack_fields(_unpack_fields(data, old), new)


def _unpack_fields(data: Array, layout: Layout) -> Fields:
    if layout.in_lanes:
        return lanes.unpack_fields(data, layout.format, layout.padded_columns)
    tiles = data.reshape(-1, layout.tile_words)
    fields: dict[str, Array] = {}
    for plane in layout.planes:
        view, order = _arrangement(plane, layout)
        words = tiles[:, plane.start : plane.start + plane.words * plane.owners]
        words = words.reshape(len(tiles), -1, plane.owners, plane.vector).swapaxes(1, 2)
        if plane.squeezed:
            words = jnp.stack(trits.expand(jnp.unstack(words, axis=2)), 2)
        items = (words[..., None, None] >> _shifts(plane) & (1 << plane.bits) - 1).reshape(
            [view[axis] for axis in order]
        )
        items = items.transpose([order.index(axis) for axis in range(len(order))]).reshape(len(data) * TILE_ROWS, -1)
        fields[plane.field] = fields[plane.field] | items << plane.shift if plane.shift else items
    return fields
