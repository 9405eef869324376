"""The kernel behind every matrix product: float16 operands on the tensor cores, float32 sums.

The weights are the 16-row operand of `mma` and 8 activation rows are the other, so one row costs what eight do and no
row's sum depends on its neighbours. One launch runs several products, each in its own range of blocks.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.rows import TILE
from pallas_kernels.weights import TILE_ROWS, Layout
from pallas_kernels.weights.decoder import Strip, Tile, bit_patterns, codebook_words

Sums = list[list[list[Array]]]  # [strip of weights][tile of rows][the lane's four floats]
_ZEROS: list[Any] = [np.float32(0)] * 4


class Tuning(NamedTuple):
    """How a product is spread over the card. It follows from the weights' shape alone, as it sets the order of sums."""

    split: int  # warps of a block that share a strip of 16 weight rows, each taking some of its columns
    strips: int  # strips that one warp multiplies at once, for each matrix
    in_flight: int  # tiles of a strip that a warp loads before it uses any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Product:
    """`x @ W.T`, or with two layouts `silu(x @ gate.T) * (x @ up.T)` in float16.

    A grouped product takes its weights from the row of `data` that `expert` names, and computes the output rows in
    `pairs`; output row p reads row `p // fan_out` of `x`. Both lists are padded with -1.
    """

    x: Any  # float16[rows, columns]
    data: tuple[Any, ...]  # per layout; a grouped product has the one array of all experts
    layouts: tuple[Layout, ...] = field(metadata={"static": True})
    tuning: Tuning = field(metadata={"static": True})
    starts: tuple[int, ...] = field(default=(0, 0), metadata={"static": True})
    parts: int = field(default=1, metadata={"static": True})  # blocks that share a strip; the caller adds their outputs
    expert: Any = None  # int32[lists, groups]
    pairs: Any = None  # int32[lists, groups, rows of a group]
    fan_out: int = field(default=1, metadata={"static": True})
    groups_at_once: int = field(default=1, metadata={"static": True})
    tables: tuple[Any, ...] = ()

    @property
    def row_tiles(self) -> int:
        return 1 if self.pairs is None else self.pairs.shape[2] // TILE

    def block_counts(self, warps: int) -> tuple[int, int, int]:
        """Blocks across the lists of groups, across the strips, and across the tiles of rows or the groups."""
        across = math.ceil(self.layouts[0].grid[0] / (warps // self.tuning.split * self.tuning.strips)) * self.parts
        if self.pairs is None:
            return 1, across, self.x.shape[0] // TILE
        return self.pairs.shape[0], across, self.groups_at_once

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        shape = (self.parts, self.x.shape[0] * self.fan_out, self.layouts[0].grid[0] * TILE_ROWS)
        return jax.ShapeDtypeStruct(shape, jnp.float16 if len(self.layouts) == 2 else jnp.float32)


class _Piece(NamedTuple):
    """Runs of 32 columns whose activations are loaded together, one piece ahead of their use."""

    tiles: list[list[Tile]]  # per strip
    runs: range
    offset: int  # of the tiles' first column, within the batch
    exists: Any


def _add_piece(piece: _Piece, activations: list[list[list[Array]]], before: Sums) -> Sums:
    """Where each row has one scale throughout the piece, its 4 sums are scaled in place of its 16 pairs of weights."""
    scaled_after = [len(piece.runs) > 1 and tiles[0].kind.only_scaled for tiles in piece.tiles]
    sums = [[_ZEROS] * len(each) if after else list(each) for after, each in zip(scaled_after, before, strict=True)]
    for run, xs in zip(piece.runs, activations, strict=True):
        for tiles, totals, earlier, after in zip(piece.tiles, sums, before, scaled_after, strict=True):
            tile, within = divmod(run, tiles[0].runs)
            upper, lower = tiles[tile].values(within) if after else tiles[tile].weights(within)
            for i in (0, 2):
                operand = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                totals[:] = [simt.mma(each, operand, x[i : i + 2]) for each, x in zip(totals, xs, strict=True)]
            if after and run == piece.runs[-1]:
                scales = tiles[tile].row_scales(within)
                for j, old in enumerate(earlier):
                    totals[j] = [simt.fma(totals[j][i], scales[i // 2], old[i]) for i in range(4)]
    return sums


def accumulate(
    strips: Sequence[Strip],
    activations: Sequence[Callable[[Any, int, Any], list[Array]]],
    lane: Array,
    first: Any,
    stride: int,
    in_flight: int,
    prepare: Callable[[], None] = lambda: None,
) -> Sums:
    """Multiply every `stride`-th tile of each strip, from tile `first`, with each tile of rows.

    `activations[i](column, offset, mask)` gives the lane's eight values from `column + offset` as four words.
    `prepare` runs while the weights are on their way.
    """
    span = max(strip.layout.span for strip in strips)
    tiles = strips[0].layout.grid[1] * strips[0].layout.span // span
    steps = math.ceil(tiles / stride)
    batches = math.ceil(steps / in_flight)
    in_flight = math.ceil(steps / batches)
    patterns = bit_patterns(strip.layout for strip in strips)
    runs_at_once = 2 if len(activations) == 1 else 1

    def batch(number: Any, sums: Sums) -> Sums:
        base, pieces = first + number * in_flight * stride, []
        for ahead in range(0, in_flight * stride, stride):
            exists = ((batches - 1) * in_flight + 1) * stride + ahead <= tiles or base + ahead < tiles
            held = []
            for strip in strips:
                count = span // strip.layout.span
                held.append(
                    [Tile(strip, base * count, ahead * count + i, lane, exists, patterns) for i in range(count)]
                )
            runs = range(span // 32)
            pieces += [_Piece(held, runs[i:][:runs_at_once], ahead * span, exists) for i in runs[::runs_at_once]]
        simt.issue_loads()
        prepare()

        def fetch_for(piece: _Piece) -> list[list[list[Array]]]:
            column = base * span + (lane & 3) * 8
            return [
                [fetch(column, piece.offset + 32 * run, piece.exists) for fetch in activations] for run in piece.runs
            ]

        fetched = fetch_for(pieces[0])
        for piece, following in itertools.pairwise([*pieces, None]):
            assert piece is not None
            multiply, fetched = functools.partial(_add_piece, piece, fetched), fetch_for(following) if following else []
            simt.issue_loads()
            sums = multiply(sums) if piece.exists is True else lax.cond(piece.exists, multiply, lambda x: x, sums)
        return sums

    zeros = [[_ZEROS for _ in activations] for _ in strips]
    if batches == 1:
        return batch(0, zeros)
    return lax.fori_loop(0, simt.in_register(batches).astype(jnp.int32), batch, zeros)  # opaque, or it is unrolled


def _multiply(job: Product, out: simt.Buffer, partial: simt.Buffer, across: Any, expert: Any, rows: Any) -> None:
    """One block's share for one group. `rows(tile, place)` is the output row at a place of a tile, or -1."""
    split, count, in_flight = job.tuning
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    team, member = simt.divide(warp, split)
    across, part = simt.divide(across, job.parts)
    g, t = simt.divide(lane, 4)
    total = job.layouts[0].grid[0]
    numbers = [(across * (partial.shape[1] // split) + team) * count + i for i in range(count)]
    strips = []
    for number in numbers:
        kept = jnp.minimum(number, total - 1)
        for i, (layout, table) in enumerate(zip(job.layouts, job.tables, strict=True)):
            if expert is None:
                strips.append(Strip(layout, job.data[i], kept, 0, table))
            else:
                strips.append(Strip(layout, job.data[0], expert, job.starts[i] + kept * layout.shape[1], table))

    def fetch(source: Array, column: Any, offset: int, mask: Any) -> list[Array]:
        return simt.load(job.x, source, column, words=4, offset=offset, mask=mask)

    sources = [simt.divide(jnp.maximum(rows(tile, g), 0), job.fan_out)[0] for tile in range(job.row_tiles)]
    targets = [[rows(tile, 2 * t + i) for i in range(2)] for tile in range(job.row_tiles)]
    activations = [functools.partial(fetch, source) for source in sources]
    sums = accumulate(strips, activations, lane, part * split + member, job.parts * split, in_flight)
    quads = [quad for strip in sums for quad in strip]
    if split > 1:
        for i, quad in enumerate(quads):
            simt.store(partial, i, warp, lane, values=quad)
        simt.barrier()

    @simt.when(member == 0)
    def _() -> None:
        for i, quad in enumerate(quads):
            for other in range(1, split):
                more = simt.load(partial, i, warp + other, lane, words=4)
                quad[:] = [a + b for a, b in zip(quad, more, strict=True)]
        for i, number in enumerate(numbers):
            for tile, target in enumerate(targets):
                values, *gated = (strip[tile] for strip in sums[i * len(job.layouts) :][: len(job.layouts)])
                if gated:
                    values = [gate * simt.sigmoid(gate) * up for gate, up in zip(values, gated[0], strict=True)]
                for j, row in enumerate(target):
                    mask = (row >= 0) & (number < total)
                    simt.store_floats(out, part, row, number * TILE_ROWS + 2 * g, values=values[j::2], mask=mask)


def _share_tables(job: Product, copies: Sequence[Any], threads: int) -> Product:
    """Copy the codebooks into shared memory, where scattered look-ups are quicker than in the L1 cache."""
    for table, copy in zip(job.tables, copies, strict=True):
        for first in range(0, math.prod(copy.shape), 16 * threads) if copy else ():
            place = first + 16 * simt.thread_index()
            simt.copy_async(copy, (0, place), table, (0, place), place < math.prod(table.shape))
    simt.wait_for_copies()
    simt.barrier()
    return dataclasses.replace(job, tables=tuple(copies))


def _run(job: Product, out: simt.Buffer, partial: simt.Buffer, tables: Any, block: Array) -> None:
    if tables and any(tables):
        job = _share_tables(job, tables, partial.shape[1] * simt.WARP)
    _, across_count, row_count = job.block_counts(partial.shape[1])
    if job.pairs is None:
        across, tile = simt.divide(block, row_count)  # blocks that share weights run together
        _multiply(job, out, partial, across, None, lambda _, place: tile * TILE + place)
        return
    which, first, across = simt.divide(block, row_count, across_count)
    groups = job.expert.shape[1]

    def expert_of(group: Array) -> Array:
        return jnp.where(group < groups, simt.load_one(job.expert, which, group, mask=group < groups), -1)

    def one_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        group, expert = carry
        following = expert_of(group + row_count)

        def rows(tile: int, place: Array) -> Array:
            return simt.load(job.pairs, which, group, place, words=1, offset=tile * TILE)[0]

        _multiply(job, out, partial, across, expert, rows)
        if job.tuning.split > 1:
            simt.barrier()
        return group + row_count, following

    first = jnp.int32(first)
    lax.while_loop(lambda carry: carry[1] >= 0, one_group, (first, expert_of(first)))


@functools.partial(jax.jit, static_argnames=("name", "implementation"))
def launch_products(jobs: Sequence[Product], name: str, implementation: simt.Implementation) -> list[Array]:
    """Returns each product's [parts, rows, weight rows padded to whole tiles]."""
    jobs = [dataclasses.replace(job, tables=tuple(map(codebook_words, job.layouts))) for job in jobs]
    warps = max(4, *(job.tuning.split for job in jobs))
    quads = max(job.tuning.strips * len(job.layouts) * job.row_tiles if job.tuning.split > 1 else 1 for job in jobs)
    counts = [math.prod(job.block_counts(warps)) for job in jobs]
    order = np.argsort(counts, kind="stable").tolist()  # a small product that started last would finish alone
    edges = np.cumsum([0, *sorted(counts)]).tolist()

    def body(memory: SimpleNamespace) -> None:
        block = simt.block_index()
        for i, first, end in zip(order, edges, edges[1:], strict=False):
            run = functools.partial(
                _run, memory.jobs[i], memory.outs[i], memory.partial, memory.tables[i], block - first
            )
            simt.when(len(jobs) == 1 or (block >= first) & (block < end))(run)

    return simt.launch(
        body,
        name,
        implementation,
        blocks=edges[-1],
        threads=warps * simt.WARP,
        inputs={"jobs": jobs},
        outputs={"outs": [job.output for job in jobs]},
        shared={
            "partial": jax.ShapeDtypeStruct((quads, warps, simt.WARP, 4), jnp.float32),
            "tables": [job.tables if job.tuning.strips > 1 else None for job in jobs],  # where a block reads enough
        },
    ).outs
