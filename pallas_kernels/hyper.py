"""The hyper-connection mixer: a low-rank gate that folds the residual's streams into one input."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.matmul import dense_products, matmul, to_half
from pallas_kernels.products import launch_products
from pallas_kernels.products.segments import RUN, ZEROS, add_columns, load_columns, segment_columns
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import TILE_ROWS, Layout, Matrix
from pallas_kernels.weights.decoder import Strip, Tile, bit_patterns, codebook_words

KERNEL_STREAMS = 4
_PARTS = 5  # the down matrix has too few rows to fill a card, so blocks share them
_MOST_WARPS_PER_STREAM = 5
_STRIPS = 2  # of a block, which share the activation of the down product


def _load_low(low: simt.Buffer, row: Any, column: Any, mask: Any) -> list[list[Array]]:
    """Four columns of the down product, for each of its parts."""
    return [simt.load(low, part, row, column, words=4, mask=mask) for part in range(low.shape[0])]


def _activated(parts: list[list[Array]]) -> list[Array]:
    sums = [functools.reduce(jnp.add, each) * (1 / KERNEL_STREAMS) for each in zip(*parts, strict=True)]
    return [x * simt.sigmoid(x) for x in sums]


def _mixed(gates: Sequence[Sequence[Array]], normed: Sequence[Array]) -> list[Array]:
    """Two neighbouring columns, from each stream's two gates and its word of two normalised values."""
    totals: list[Any] = [0.0, 0.0]
    for pair, word in zip(gates, normed, strict=True):
        terms = zip(pair, simt.unpack_halves(word), totals, strict=True)
        totals = [simt.fma(simt.sigmoid(gate), x, total) for gate, x, total in terms]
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

        simt.store_floats(memory.mixed, row, column, values=_mixed(list(map(gates_of, range(KERNEL_STREAMS))), normed))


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


def _mix_chunk(low: Array, normed: Array, up: Matrix, implementation: Implementation) -> Array:
    """The window's arithmetic in three launches, of which none repeats another block's work."""

    def by_fours(body: Any, name: str, columns: int, **inputs: Array) -> Array:
        def located(memory: SimpleNamespace) -> None:
            row, quad = simt.divide(simt.block_index() * 128 + simt.thread_index(), columns // 4)
            simt.store_floats(memory.out, row, 4 * quad, values=body(memory, row, 4 * quad))

        out = {"out": jax.ShapeDtypeStruct((len(normed), columns), jnp.float16)}
        blocks = math.ceil(len(normed) * columns / 512)  # exactly, with rows in 8s and columns in 64s
        return simt.launch(located, name, implementation, blocks=blocks, threads=128, inputs=inputs, outputs=out).out

    def activate(memory: SimpleNamespace, row: Array, column: Array) -> list[Array]:
        return _activated(_load_low(memory.low, row, column, True))

    def mix(memory: SimpleNamespace, row: Array, column: Array) -> list[Array]:
        starts = range(0, up.layout.rows, width)
        gates = [simt.load(memory.gates, row, column, words=4, offset=start) for start in starts]
        words = [simt.load(memory.normed, row, column, words=2, offset=start) for start in starts]
        return [x for i in range(2) for x in _mixed([own[2 * i :][:2] for own in gates], [own[i] for own in words])]

    width = up.layout.rows // KERNEL_STREAMS
    hidden = by_fours(activate, "mix_activate", up.layout.columns, low=low)
    (gates,) = matmul(hidden, up, implementation=implementation)
    return by_fours(mix, "mix_mean", width, gates=gates, normed=normed)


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
    if streams != KERNEL_STREAMS or up.layout.columns % 64:
        raise ValueError(
            f"the kernel mixes {KERNEL_STREAMS} streams at a rank in 64s, not {streams} at {up.layout.columns}"
        )
    low, *injected = launch_products(dense_products(normed, firsts, _PARTS), "mix_down", implementation).outputs
    mixed = (_mix_window if is_window else _mix_chunk)(low, to_half(normed), up, implementation)
    return mixed, injected[0] if injected else None
