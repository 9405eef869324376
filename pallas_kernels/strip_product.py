"""A product with only some strips of a matrix, which are read where they lie. A strip is 16 of its rows."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from pallas_kernels.matmul import check_operands, to_half, xla_product
from pallas_kernels.products import launch_products, tiling
from pallas_kernels.products.job import Product
from pallas_kernels.rows import TILE
from pallas_kernels.simt import Implementation
from pallas_kernels.weights import PLAIN, TILE_ROWS, Matrix


def rows_of_strips(strips: Array) -> Array:
    return (TILE_ROWS * strips[:, None] + jnp.arange(TILE_ROWS)).reshape(-1)


def strip_product(x: Array, matrix: Matrix, strips: Array, *, implementation: Implementation) -> Array:
    """`x @ W[rows_of_strips(strips)].T`, for up to 8 rows of x. Results past the end of W are undefined."""
    size, count, layout = len(x), len(strips), matrix.layout
    tile = jnp.pad(x, ((0, TILE - size), (0, 0)))
    check_operands(tile, layout, implementation)
    if implementation == "reference":
        data = jnp.asarray(matrix.data)[rows_of_strips(strips) if layout.type == PLAIN else strips]
        return xla_product(tile, data, dataclasses.replace(layout, rows=TILE_ROWS * count))[:size]
    # Each strip is an expert that all rows have picked.
    shape, row = tiling.Shape.of([dataclasses.replace(layout, rows=TILE_ROWS)]), jnp.arange(TILE)
    job = Product(
        to_half(x),
        (matrix.data,),
        shape.layouts,
        tiling.for_single_strips(shape),
        expert=strips[None],
        pairs=jnp.where(row < size, row * count + jnp.arange(count)[:, None], -1)[None],
        fan_out=count,
        groups_at_once=count,
    )
    return launch_products([job], "strip_product", implementation).outputs[0].reshape(size, -1)
