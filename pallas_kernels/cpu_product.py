"""Products on a CPU, in plain XLA, with weights that stay packed in `lanes`.

One fused loop decodes a run of 32 columns of 16 rows, and multiplies it by up to 32 rows of activations. A second adds
the runs from left to right.

Every addition is written out, and every product that enters one is exact or is rounded first. So it does not matter
which of them the compiler fuses into multiply-adds, and a row has the same bits alone, in a tile and in a chunk.
To make products exact, activations keep only as many of float32's 24 bits as the weights' values leave: mostly 16.
"""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy._core._multiarray_umath import __cpu_features__

from pallas_kernels.rows import TILE
from pallas_kernels.weights import Layout
from pallas_kernels.weights.lane_decoder import Runs
from pallas_kernels.weights.lanes import LANES, RUN

# Lanes of the innermost loop. Only if they are one vector does LLVM decode the weights once for all rows.
_VECTOR = LANES if __cpu_features__.get("AVX512F") else LANES // 2
_CHAINS = 4  # independent sums within a run, which hide the latency of a multiply-add
_ROWS_AT_ONCE = (0, 1, 2, 4, TILE)  # a loop is compiled for each
_CHUNK_ROWS_AT_ONCE = 32
_FEW_WEIGHTS = 1 << 17  # so small a matrix always takes the whole tile, which saves compiling the other loops
_MOST_PRODUCTS_WHOLE = 1 << 27  # of rows and weights; the runs' sums then take 16 MiB, which malloc reuses
_MOST_WEIGHTS_WHOLE_FOR_ONE_ROW = 1 << 29  # for one row, copying blocks costs more than 64 MiB of sums do
_BLOCK_WEIGHTS = 1 << 20  # with their sums, they fit the cores' own caches


def _in_turn(terms: Iterable[Array]) -> Array:
    return functools.reduce(lax.add, terms)


def _rounded(product: Array) -> Array:
    """Clear the last bit. The compiler cannot fuse a multiplication with an addition across that."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(product, jnp.int32) & -2, jnp.float32)


def _shortened(x: Array, layout: Layout) -> Array:
    """Rounded so that its product with any value of this type is exact. F32 weights leave no room for that."""
    if layout.type == "F32":
        return x
    value_bits = 11 if layout.type == "F16" else 8
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23 - value_bits)


def _run_sums(by_run: Array, runs: Runs, layout: Layout) -> Array:
    """float32[1, runs, 1 or vectors, rows, columns of a run] to float32[strips, runs, vectors, rows, lanes]."""
    kind = layout.format
    inputs = in_units = jnp.split(by_run, RUN, axis=4)
    if (runs.units != 1).any():
        in_units = jnp.split(lax.optimization_barrier(by_run * (1 / runs.units)), RUN, axis=4)
    sharing_a_scale = min([RUN, *(kind.fields[name].every for name in ("scale", "step") if name in kind.fields)])

    def weighted(column: int) -> Array:
        product = runs.value(column) * in_units[column]
        return _rounded(product) if layout.type == "F32" else product

    terms = []
    for first in range(0, RUN, sharing_a_scale):
        columns = range(first, first + sharing_a_scale)
        total = _in_turn(_in_turn(map(weighted, columns[chain::_CHAINS])) for chain in range(_CHAINS))
        input_sum = _in_turn(inputs[column] for column in columns)
        if kind.zero:  # a power of two, so this product is exact too
            total -= lax.optimization_barrier(input_sum * kind.zero)
        terms.append(_rounded(total * runs.scale(first)) if "scale" in kind.fields else total)
        if "offset" in kind.fields:
            terms.append(_rounded(lax.optimization_barrier(input_sum) * runs.minimum(first)))
    return _in_turn(terms)


def _sums(x: Array, strips: Array, layout: Layout) -> Array:
    """float32[rows, padded columns] to float32[rows, 16 * strips]."""
    by_run = x.reshape(len(x), -1, RUN).swapaxes(0, 1)[None, :, None]  # in the order of use
    if len(x) == 1:  # a copy for each vector, or LLVM would spill a run's activations to share them
        by_run = jnp.repeat(by_run, LANES // _VECTOR, 2)
    # A slice that XLA fused into the loop would keep it from being vectorised.
    by_run, strips = lax.optimization_barrier((by_run, strips))
    run_sums = lax.optimization_barrier(_run_sums(by_run, Runs(strips, layout, _VECTOR), layout))
    by_strip = lax.optimization_barrier(_in_turn(jnp.unstack(run_sums, axis=1)))  # so that it reads in memory's order
    return jnp.moveaxis(by_strip, 2, 0).reshape(len(x), -1)


def _in_blocks(x: Array, data: Array, layout: Layout) -> Array:
    """`_sums`, for a large matrix some strips at a time. Each block is copied first, so that is slower."""
    weights = len(data) * LANES * layout.padded_columns
    if len(x) * weights <= (_MOST_WEIGHTS_WHOLE_FOR_ONE_ROW if len(x) == 1 else _MOST_PRODUCTS_WHOLE):
        return _sums(x, data, layout)
    size = math.ceil(len(data) * _BLOCK_WEIGHTS / weights)
    blocks = math.ceil(len(data) / size)

    def one_block(number: Array, out: Array) -> Array:
        first = jnp.minimum(number * size, len(data) - size)  # the last block overlaps
        block = _sums(x, lax.dynamic_slice_in_dim(data, first, size), layout)
        return lax.dynamic_update_slice_in_dim(out, block, first * LANES, 1)

    return lax.fori_loop(0, blocks, one_block, jnp.zeros((len(x), len(data) * LANES), jnp.float32))


def _tile_product(x: Array, data: Array, layout: Layout) -> Array:
    """The rows of zeros at the end of a tile are left out."""
    if len(data) * LANES * layout.padded_columns <= _FEW_WEIGHTS:
        return _sums(x, data, layout)

    def first_rows(count: int) -> Array:
        if count == 0:
            return jnp.zeros((TILE, len(data) * LANES), jnp.float32)
        return jnp.pad(_in_blocks(x[:count], data, layout), ((0, TILE - count), (0, 0)))

    branch_of_row = np.searchsorted(_ROWS_AT_ONCE, np.arange(1, TILE + 1)).astype(np.int32)
    branch = jnp.where((x != 0).any(1), branch_of_row, 0).max()
    return lax.switch(branch, [functools.partial(first_rows, count) for count in _ROWS_AT_ONCE])


def _chunk_product(x: Array, data: Array, layout: Layout) -> Array:
    """The rows of zeros at its end are left out here too."""
    size = _CHUNK_ROWS_AT_ONCE
    live_rows = jnp.where((x != 0).any(1), jnp.arange(1, len(x) + 1), 0).max()

    def some_rows(number: Array, out: Array) -> Array:
        product = _in_blocks(lax.dynamic_slice_in_dim(x, number * size, size), data, layout)
        return lax.dynamic_update_slice_in_dim(out, product, number * size, 0)

    zeros = jnp.zeros((len(x), len(data) * LANES), jnp.float32)
    return lax.fori_loop(0, (live_rows + size - 1) // size, some_rows, zeros)


@functools.partial(jax.jit, static_argnames="layout")
def cpu_product(x: Array, data: Array, layout: Layout) -> Array:
    """`x @ W.T`: float32[rows, columns] to float32[rows, W.rows]. Dead rows cost least if they are zeros."""
    if not layout.in_lanes:
        raise ValueError(f"this product needs weights in lanes, not {layout}")
    x = _shortened(x.astype(jnp.float32), layout)
    product, rows_at_once = (_tile_product, TILE) if len(x) <= TILE else (_chunk_product, _CHUNK_ROWS_AT_ONCE)
    padded = jnp.pad(x, ((0, -len(x) % rows_at_once), (0, layout.padded_columns - layout.columns)))
    return product(padded, data, layout)[: len(x), : layout.rows]
