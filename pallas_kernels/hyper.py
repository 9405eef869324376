"""The hyper-connection mixer: a low-rank gate that folds the residual's streams into one input."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.matmul import dense_product, matmul, to_half
from pallas_kernels.products import accumulate, launch_products
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import TILE_ROWS, Layout, Matrix
from pallas_kernels.weights.decoder import Strip, codebook_words

KERNEL_STREAMS = 4  # a warp each
_PARTS = 4  # the down matrix has too few rows to fill a card, so blocks share them


def _gate_and_mix(memory: SimpleNamespace, layout: Layout) -> None:
    """A block makes 16 columns of one tile of rows."""
    thread, (parts, size, rank), width = simt.thread_index(), memory.low.shape, memory.mixed.shape[1]
    strip, tile = simt.divide(simt.block_index(), size // TILE)
    stream, lane = simt.divide(thread, simt.WARP)
    g, t = simt.divide(lane, 4)
    column, threads = strip * TILE_ROWS + 2 * g, KERNEL_STREAMS * simt.WARP

    def activate() -> None:
        places = [simt.divide(first + thread, rank // 4) for first in range(0, TILE * rank // 4, threads)]
        partials = [
            [simt.load(memory.low, part, tile * TILE + row, 4 * quad, words=4) for part in range(parts)]
            for row, quad in places
        ]
        simt.issue_loads()
        for (row, quad), partial in zip(places, partials, strict=True):
            sums = [functools.reduce(jnp.add, each) * (1 / KERNEL_STREAMS) for each in zip(*partial, strict=True)]
            simt.store_floats(memory.hidden, row, 4 * quad, values=[x * simt.sigmoid(x) for x in sums])
        simt.barrier()

    def fetch(start: Any, offset: int, mask: Any) -> list[Array]:
        return simt.load(memory.hidden, g, start, words=4, offset=offset, mask=mask)

    normed = [simt.load_one(memory.normed, tile * TILE + 2 * t + i, stream * width + column) for i in range(2)]
    weights = Strip(layout, memory.up, stream * (width // TILE_ROWS) + strip, 0, memory.table)
    ((gates,),) = accumulate([weights], [fetch], lane, 0, 1, layout.grid[1], prepare=activate)
    by_row = [simt.unpack_halves(word) for word in normed]
    simt.store(
        memory.gated, stream, lane, values=[simt.sigmoid(x) * by_row[i % 2][i // 2] for i, x in enumerate(gates)]
    )
    simt.barrier()

    @simt.when(stream == 0)
    def _() -> None:
        gated = [simt.load(memory.gated, each, lane, words=4) for each in range(KERNEL_STREAMS)]
        means = [functools.reduce(jnp.add, each) * (1 / KERNEL_STREAMS) for each in zip(*gated, strict=True)]
        for i in range(2):
            simt.store_floats(memory.mixed, tile * TILE + 2 * t + i, column, values=means[i::2])


@functools.partial(jax.jit, static_argnames=("streams", "implementation"))
def mix_streams(
    normed: Array, down: Matrix, up: Matrix, inject: Matrix | None, streams: int, *, implementation: Implementation
) -> tuple[Array, Array | None]:
    """The mean over streams of `sigmoid(up silu(down n / streams)) * n`: n[rows, streams * width] to [rows, width].

    Also returns `inject n` as `residual.Update` takes it.
    """
    size, width = len(normed), normed.shape[1] // streams
    firsts = [down] if inject is None else [down, inject]
    if implementation == "reference" or size > MOST_WINDOW_ROWS:
        low, *injected = matmul(normed, *firsts, implementation=implementation)
        (gates,) = matmul(jax.nn.silu(low / streams), up, implementation=implementation)
        gated = jax.nn.sigmoid(gates) * normed
        mixed = functools.reduce(jnp.add, jnp.split(gated, streams, axis=1)) / streams
        return mixed if implementation == "reference" else to_half(mixed), injected[0][None] if injected else None
    if streams != KERNEL_STREAMS or up.layout.columns % 64:
        raise ValueError(
            f"the kernel mixes {KERNEL_STREAMS} streams at a rank in 64s, not {streams} at {up.layout.columns}"
        )
    low, *injected = launch_products(
        [dense_product(normed, each, crowded=False, parts=_PARTS) for each in firsts], "mix_down", implementation
    )
    done = simt.launch(
        functools.partial(_gate_and_mix, layout=up.layout),
        "mix_up",
        implementation,
        blocks=width // TILE_ROWS * (size // TILE),
        threads=streams * simt.WARP,
        inputs={"low": low, "normed": to_half(normed), "up": up.data, "table": codebook_words(up.layout)},
        outputs={"mixed": jax.ShapeDtypeStruct((size, width), jnp.float16)},
        shared={
            "hidden": jax.ShapeDtypeStruct((TILE, up.layout.columns + 32), jnp.float16),  # padded across the banks
            "gated": jax.ShapeDtypeStruct((streams, simt.WARP, 4), jnp.float32),
        },
    )
    return done.mixed, injected[0] if injected else None
