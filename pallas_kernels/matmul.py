"""Products of activations with dense weight matrices."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.cpu_product import cpu_product
from pallas_kernels.invariance import invariant
from pallas_kernels.products import launch_products, tiling
from pallas_kernels.products.job import Product
from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE, fenced
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import PLAIN, TILE_ROWS, Layout, Matrix, unpack
from pallas_kernels.weights.decoder import Strip, Tile, bit_patterns, codebook_words, load_tile

Weights = Matrix | tuple[Matrix, Matrix]  # a pair is (gate, up)
Watcher = Callable[[Layout, Array], None]

_watchers: list[Watcher] = []
_REFERENCE_STRIPS = 256  # dequantised at a time


def to_half(x: Array) -> Array:
    """Round to float16; a value past its range becomes the largest."""
    return x if x.dtype == jnp.float16 else jnp.clip(x, -65504, 65504).astype(jnp.float16)


def dense_products(x: Array, weights: Sequence[Weights], parts: int = 1) -> list[Product]:
    """For one launch. Each is cut into as many parts, up to `parts`, as its segments allow."""
    matrices = [each if isinstance(each, tuple) else (each,) for each in weights]
    shapes = [tiling.Shape.of([matrix.layout for matrix in each], parts) for each in matrices]
    return [
        Product(to_half(x), tuple(matrix.data for matrix in each), shape.layouts, chosen, parts=shape.parts)
        for each, shape, chosen in zip(matrices, shapes, tiling.for_dense(shapes, len(x)), strict=True)
    ]


def dequantize(matrix: Matrix, *, implementation: Implementation) -> Array:
    """The whole matrix as float16[rows, columns]."""
    layout = matrix.layout
    if implementation == "reference":
        return unpack(matrix.data, layout)[: layout.rows].astype(jnp.float16)
    strips, tiles = layout.grid

    def body(memory: SimpleNamespace) -> None:
        warp, lane = simt.divide(simt.thread_index(), simt.WARP)
        strip, tile = simt.divide(simt.block_index() * 4 + warp, tiles)
        g, t = simt.divide(lane, 4)
        weights = Strip(layout, memory.data, strip, 0, memory.table)
        held = Tile.of(layout, load_tile(weights, tile, 0, lane, strip < strips), memory.table, bit_patterns([layout]))
        column = tile * layout.span + 8 * t
        for run in range(layout.span // 32):
            for i, words in enumerate(held.weights(run)):
                row = strip * TILE_ROWS + 2 * g + i
                simt.store(memory.out, row, column, values=words, offset=32 * run, mask=row < layout.rows)

    return simt.launch(
        body,
        "dequantize",
        implementation,
        blocks=math.ceil(strips * tiles / 4),
        threads=128,
        inputs={"data": matrix.data, "table": codebook_words(layout)},
        outputs={"out": jax.ShapeDtypeStruct((layout.rows, layout.columns), jnp.float16)},
    ).out


_dequantize_once = jax.jit(dequantize, static_argnames="implementation")


@contextlib.contextmanager
def watching_activations(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` the largest magnitude that enters each reference product, before it is rounded to float16."""
    _watchers.append(watcher)
    jax.clear_caches()  # programs are traced with the watchers that there are
    try:
        yield
        jax.effects_barrier()
    finally:
        _watchers.remove(watcher)
        jax.clear_caches()


def reference_product(x: Array, data: Array, layout: Layout) -> Array:
    """Exact weights; activations are rounded to float16 unless the weights are plain."""

    def product(strips: Array) -> Array:
        return jnp.einsum("rk,nk->rn", x, unpack(strips, layout), precision=lax.Precision.HIGHEST)

    for watcher in _watchers:
        jax.debug.callback(functools.partial(watcher, layout), jnp.nanmax(jnp.abs(x)))
    if layout.type == PLAIN:
        return product(data)
    x = to_half(x).astype(jnp.float32)
    if len(data) <= _REFERENCE_STRIPS:
        return product(data)[:, : layout.rows]
    by_strip = lax.map(lambda strip: product(strip[None]), data, batch_size=_REFERENCE_STRIPS)
    return by_strip.swapaxes(0, 1).reshape(len(x), -1)[:, : layout.rows]


def xla_product(x: Array, data: Array, layout: Layout) -> Array:
    """The product without a kernel: a CPU's own if the weights are arranged for it, and else the reference."""
    return (cpu_product if layout.in_lanes else reference_product)(x, data, layout)


def check_operands(x: Array, layout: Layout, implementation: Implementation) -> None:
    simt.launching.check_implementation(implementation)
    if x.ndim != 2 or x.shape[1] != layout.columns:
        raise ValueError(f"activations {x.shape} do not fit a matrix with {layout.columns} columns")
    is_tiled = layout.type != PLAIN and not layout.in_lanes
    if implementation != "reference" and (not is_tiled or layout.columns % 64 or len(x) % TILE):
        raise ValueError(f"the kernel needs tiled weights, columns in 64s and rows in 8s, not {layout} and {x.shape}")


def _launches(weights: Sequence[Weights], rows: int) -> list[list[int]]:
    """The places of the products that share each launch.

    A window's all do. A chunk hardly notices a launch, so there only those of one type do. In a pack of mixed types,
    layers then share their kernels, where nearly each would have its own to compile.
    """
    is_chunk = invariant.value and rows >= MOST_WINDOW_ROWS
    by_types = collections.defaultdict(list)
    for place, each in enumerate(weights):
        types = tuple(matrix.layout.type for matrix in (each if isinstance(each, tuple) else (each,)))
        by_types[types if is_chunk else ()].append(place)
    return list(by_types.values())


def matmul(x: Array, *weights: Weights, implementation: Implementation, trim: bool = True) -> list[Array]:
    """`x @ W.T` for each matrix, for a window in one launch: x[rows, columns] to float32[rows, W.rows].

    A pair (gate, up) gives `silu(x @ gate.T) * (x @ up.T)`, in float16 from a kernel. Past 64 rows, which only a prompt
    has, the matrix is dequantised once and multiplied by XLA, unless the arithmetic is `invariant`. Without `trim`, a
    result may keep the padding of its last tile, which saves a launch.
    """
    layouts = [(each[0] if isinstance(each, tuple) else each).layout for each in weights]
    for layout in layouts:
        check_operands(x, layout, implementation)
    if implementation != "reference" and (len(x) <= MOST_WINDOW_ROWS or invariant.value):
        outputs: dict[int, Array] = {}
        for places in _launches(weights, len(x)):
            jobs = dense_products(x, [weights[place] for place in places])
            outputs |= zip(places, launch_products(jobs, "matmul", implementation).outputs, strict=True)
        return [outputs[place][0, :, : layout.rows if trim else None] for place, layout in enumerate(layouts)]

    def product(each: Weights) -> Array:
        if isinstance(each, tuple) and each[0].layout.in_lanes:
            return fenced(lambda gate, up: jax.nn.silu(gate) * up, *map(product, each))
        if isinstance(each, tuple):
            hidden = jax.nn.silu(product(each[0])) * product(each[1])
            return hidden if implementation == "reference" else to_half(hidden)
        if implementation == "reference":
            return xla_product(x, each.data, each.layout)
        # The barrier keeps XLA from dequantising long before the activations exist.
        rounded, each = lax.optimization_barrier((to_half(x), each))
        wide = _dequantize_once(each, implementation=implementation)
        return jnp.einsum("rk,nk->rn", rounded, wide, preferred_element_type=jnp.float32)

    return [product(each) for each in weights]
