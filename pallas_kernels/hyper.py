"""The hyper-connection mixer: a low-rank gate that folds the residual's streams into one input."""

import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.matmul import dense_products, matmul, to_half
from pallas_kernels.products import launch_products
from pallas_kernels.products.segments import (
    RUN,
    ZEROS,
    Activations,
    Quad,
    add_columns,
    add_turn,
    fewest_runs_at_once,
    load_columns,
    segment_columns,
    turns_of,
)
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import TILE_ROWS, Layout, Matrix
from pallas_kernels.weights.decoder import Strip, Tile, Words, bit_patterns, codebook_words

KERNEL_STREAMS = 4
MOST_KERNEL_RANK = 704  # a chunk's block holds its rows of that in shared memory
_PARTS = 5  # the down matrix has too few rows to fill a card, so blocks share them
_MOST_WARPS_PER_STREAM = 5
_STRIPS = 2  # of a block, which share the activation of the down product
_CHUNK_ROWS, _CHUNK_THREADS = 64, 128  # of a block

type Pair = list[Any]  # of floats, for two neighbouring columns of a row

_NOTHING: Pair = ZEROS[:2]


def _load_low(low: simt.Buffer, row: Any, column: Any, mask: Any) -> list[list[Array]]:
    """Four columns of the down product, for each of its parts."""
    return [simt.load(low, part, row, column, words=4, mask=mask) for part in range(low.shape[0])]


def _activated(parts: list[list[Array]]) -> list[Array]:
    sums = [functools.reduce(jnp.add, each) * (1 / KERNEL_STREAMS) for each in zip(*parts, strict=True)]
    return [x * simt.sigmoid(x) for x in sums]


def _add_gated(totals: Pair, gates: Pair, normed: Array) -> Pair:
    """One stream's term. `normed` is a word of two halves."""
    terms = zip(gates, simt.unpack_halves(normed), totals, strict=True)
    return [simt.fma(simt.sigmoid(gate), x, total) for gate, x, total in terms]


def _mean(totals: Pair) -> Pair:
    return [total * (1 / KERNEL_STREAMS) for total in totals]


def _gate_and_mix(memory: SimpleNamespace, layout: Layout, members: int, strips: int) -> None:
    """A block makes some strips of 16 columns for one tile of rows. `members` warps share each stream's segments."""
    thread, (_, size, rank), width = simt.thread_index(), memory.low.shape, memory.mixed.shape[1]
    across, tile = simt.divide(simt.block_index(), size // TILE)
    stream, member, lane = simt.divide(thread, members, simt.WARP)
    g, t = simt.divide(lane, 4)
    length, threads = segment_columns([layout]), KERNEL_STREAMS * members * simt.WARP
    segments = range(rank // length)

    first_strip = stream * (width // TILE_ROWS) + across * strips
    weights = [Strip(layout, memory.up, first_strip + i, 0, memory.table) for i in range(strips)]
    own = [member + first for first in segments[::members]]
    words = [load_columns(weights, segment, length, lane) for segment in own]
    places = [simt.divide(first + thread, rank // 4) for first in range(0, TILE * rank // 4, threads)]
    whole = TILE * rank // 4 % threads == 0
    lows = [_load_low(memory.low, tile * TILE + row, 4 * quad, whole or row < TILE) for row, quad in places]
    simt.issue_loads()
    for (offset, quad), parts in zip(places, lows, strict=True):
        simt.store_floats(memory.hidden, offset, 4 * quad, values=_activated(parts), mask=whole or offset < TILE)

    # For each strip, 64 threads finish a pair of columns each, as in `products.by_segment`.
    strip, pair = simt.divide(thread, 64)
    finishes, row = strip < strips, tile * TILE + (pair & TILE - 1)
    column = (across * strips + strip) * TILE_ROWS + 2 * (pair >> 3)
    normed = [simt.load_one(memory.normed, row, i * width + column, mask=finishes) for i in range(KERNEL_STREAMS)]
    simt.barrier()

    patterns = bit_patterns([layout])
    for segment, held in zip(own, words, strict=True):

        def hidden(run: int, segment: Any = segment) -> list[list[Array]]:
            return [simt.load(memory.hidden, g, segment * length + 8 * t, words=4, offset=RUN * run)]

        tiles = [[Tile.of(layout, each, memory.table, patterns) for each in of_strip] for of_strip in held]
        for i, (quad,) in enumerate(add_columns(tiles, hidden, [[ZEROS]] * strips)):
            simt.store(memory.partial, i, stream, segment, 4 * lane, values=quad[::2] + quad[1::2])
    simt.barrier()

    @simt.when(finishes)
    def _finish() -> None:
        def gates_of(stream: int) -> list[Array]:
            terms = [simt.load(memory.partial, strip, stream, segment, 2 * pair, words=2) for segment in segments]
            return [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]

        totals = _NOTHING
        for gates, word in zip(list(map(gates_of, range(KERNEL_STREAMS))), normed, strict=True):
            totals = _add_gated(totals, gates, word)
        simt.store_floats(memory.mixed, row, column, values=_mean(totals))


def _mix_window(low: Array, normed: Array, up: Matrix, implementation: Implementation) -> Array:
    size, width, rank = len(normed), up.layout.rows // KERNEL_STREAMS, up.layout.columns
    segments, strips = rank // segment_columns([up.layout]), math.gcd(width // TILE_ROWS, _STRIPS)
    members = max(each for each in range(1, _MOST_WARPS_PER_STREAM + 1) if segments % each == 0)
    return simt.launch(
        functools.partial(_gate_and_mix, layout=up.layout, members=members, strips=strips),
        "mix_up",
        implementation,
        blocks=width // TILE_ROWS // strips * (size // TILE),
        threads=KERNEL_STREAMS * members * simt.WARP,
        inputs={"low": low, "normed": normed, "up": up.data, "table": codebook_words(up.layout)},
        outputs={"mixed": jax.ShapeDtypeStruct((size, width), jnp.float16)},
        shared={
            "hidden": jax.ShapeDtypeStruct((TILE, rank + 32), jnp.float16),  # padded across the banks
            "partial": jax.ShapeDtypeStruct((strips, KERNEL_STREAMS, segments, 4 * simt.WARP), jnp.float32),
        },
    ).mixed


def _activate_chunk(memory: SimpleNamespace) -> None:
    row, quad = simt.divide(simt.block_index() * _CHUNK_THREADS + simt.thread_index(), memory.hidden.shape[1] // 4)
    simt.store_floats(memory.hidden, row, 4 * quad, values=_activated(_load_low(memory.low, row, 4 * quad, True)))


def _stage_hidden(memory: SimpleNamespace, first_row: Array) -> None:
    """Copy the block's rows into shared memory. Eight threads copy a row."""
    (size, rank), (own_row, own_part) = memory.hidden.shape, simt.divide(simt.thread_index(), 8)
    for place in (first + own_row for first in range(0, _CHUNK_ROWS, _CHUNK_THREADS // 8)):
        row = jnp.minimum(first_row + place, size - 1)
        for column in (first + 8 * own_part for first in range(0, rank, 64)):
            simt.copy_async(memory.staged, (place, column), memory.hidden, (row, column), True)
    simt.wait_for_copies()
    simt.barrier()


def _gate_and_mix_chunk(memory: SimpleNamespace, layout: Layout) -> None:
    """A warp makes one strip of 16 columns for the block's rows, a stream at a time. The gates stay in registers."""
    (size, width), length = memory.mixed.shape, segment_columns([layout])
    warps, strips = _CHUNK_THREADS // simt.WARP, width // TILE_ROWS
    group, across = simt.divide(simt.block_index(), strips // warps)
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    g, t = simt.divide(lane, 4)
    strip, tiles = across * warps + warp, range(0, _CHUNK_ROWS, TILE)
    column = strip * TILE_ROWS + 2 * g
    rows = [group * _CHUNK_ROWS + tile + 2 * t + side for tile in tiles for side in range(2)]
    patterns = bit_patterns([layout])
    _stage_hidden(memory, group * _CHUNK_ROWS)

    def hidden(segment: int, run: int) -> Activations:
        offsets = (tile * memory.staged.shape[1] + segment * length + RUN * run for tile in tiles)
        return [simt.load(memory.staged, g, 8 * t, words=4, offset=offset) for offset in offsets]

    def segment_sums(segment: int, words: list[Words]) -> list[Quad]:
        held, sums = [[Tile.of(layout, each, memory.table, patterns) for each in words]], [[ZEROS] * len(tiles)]
        for runs in turns_of(held, fewest_runs_at_once([layout])):
            sums = add_turn(held, runs, [hidden(segment, run) for run in runs], sums)
        return sums[0]

    def add_stream(stream: Array, totals: list[Pair]) -> list[Pair]:
        weights = Strip(layout, memory.up, stream * strips + strip, 0, memory.table)
        words = [load_columns([weights], segment, length, lane)[0] for segment in range(layout.columns // length)]
        gates: list[Quad] = []
        for segment, own in enumerate(words):
            if segment == len(words) - 1:  # by now the earlier weights have left room for these
                normed = [simt.load_one(memory.normed, row, stream * width + column, mask=row < size) for row in rows]
            simt.issue_loads()
            sums = segment_sums(segment, own)
            gates = jax.tree.map(jnp.add, gates, sums) if gates else sums
        by_row = [quad[side::2] for quad in gates for side in range(2)]
        return list(map(_add_gated, totals, by_row, normed))

    streams = simt.in_register(KERNEL_STREAMS).astype(jnp.int32)  # opaque, or the loop is unrolled
    for row, totals in zip(rows, lax.fori_loop(0, streams, add_stream, [_NOTHING] * len(rows)), strict=True):
        simt.store_floats(memory.mixed, row, column, values=_mean(totals), mask=row < size)


def _mix_chunk(low: Array, normed: Array, up: Matrix, implementation: Implementation) -> Array:
    """The window's arithmetic in two launches, so that no block repeats another's activation."""
    size, width, rank = len(normed), up.layout.rows // KERNEL_STREAMS, up.layout.columns
    hidden = simt.launch(
        _activate_chunk,
        "mix_activate",
        implementation,
        blocks=size * rank // (4 * _CHUNK_THREADS),  # exactly, with rows in 8s and a rank in 64s
        threads=_CHUNK_THREADS,
        inputs={"low": low},
        outputs={"hidden": jax.ShapeDtypeStruct((size, rank), jnp.float16)},
    ).hidden
    return simt.launch(
        functools.partial(_gate_and_mix_chunk, layout=up.layout),
        "mix_up",
        implementation,
        blocks=math.ceil(size / _CHUNK_ROWS) * (width // TILE_ROWS // (_CHUNK_THREADS // simt.WARP)),
        threads=_CHUNK_THREADS,
        inputs={"hidden": hidden, "normed": normed, "up": up.data, "table": codebook_words(up.layout)},
        outputs={"mixed": jax.ShapeDtypeStruct((size, width), jnp.float16)},
        shared={"staged": jax.ShapeDtypeStruct((_CHUNK_ROWS, rank + RUN), jnp.float16)},  # padded across the banks
    ).mixed


@functools.partial(jax.jit, static_argnames=("streams", "implementation"))
def mix_streams(
    normed: Array, down: Matrix, up: Matrix, inject: Matrix | None, streams: int, *, implementation: Implementation
) -> tuple[Array, Array | None]:
    """The mean over streams of `sigmoid(up silu(down n / streams)) * n`: n[rows, streams * width] to [rows, width].

    Also returns `inject n` as `residual.Update` takes it.
    """
    firsts, is_window = [down] if inject is None else [down, inject], len(normed) <= MOST_WINDOW_ROWS
    if implementation == "reference" or not (is_window or invariant.value):
        low, *injected = matmul(normed, *firsts, implementation=implementation)
        (gates,) = matmul(jax.nn.silu(low / streams), up, implementation=implementation)
        gated = jax.nn.sigmoid(gates) * normed
        mixed = functools.reduce(jnp.add, jnp.split(gated, streams, axis=1)) / streams
        return mixed if implementation == "reference" else to_half(mixed), injected[0][None] if injected else None
    width, rank = up.layout.rows // streams, up.layout.columns
    if streams != KERNEL_STREAMS or width % 64 or rank % 64:
        raise ValueError(
            f"the kernel mixes {KERNEL_STREAMS} streams with a width and a rank in 64s, "
            f"not {streams} with {width} and {rank}"
        )
    low, *injected = launch_products(dense_products(normed, firsts, _PARTS), "mix_down", implementation).outputs
    mixed = (_mix_window if is_window else _mix_chunk)(low, to_half(normed), up, implementation)
    return mixed, injected[0] if injected else None
