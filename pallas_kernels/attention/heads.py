"""What happens to one head's vector before it is used: RMS norm and RoPE. In a kernel a lane holds 8 of its values."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.residual import rms

KERNEL_HEAD_DIMS = (64, 128, 256)


def rope_turns(position: Array, dims: int, base: float, divisors: tuple[float, ...] | None = None) -> Array:
    """float32[rows, 2, dims / 2]: the cosine and the sine by which each pair (j, j + dims / 2) turns.

    `position` is int32[rows], or int32[rows, dims / 2] where the pairs differ in it.
    """
    frequency = base ** (-np.arange(0, dims, 2) / dims) / np.array(divisors or 1)
    angle = position.reshape(len(position), -1).astype(jnp.float32) * frequency.astype(np.float32)
    return jnp.stack([jnp.cos(angle), jnp.sin(angle)], 1)


def shape_heads(x: Array, norm: Array | None, turns: Array, eps: float) -> Array:
    """float32[rows, heads, dim], normalised if there is a `norm`, then turned."""
    x = x if norm is None else rms(x, eps) * norm
    (rows, heads, dim), half = x.shape, turns.shape[2]
    cos, sin = (turns[:, i].reshape(rows, 1, 1, 1, half) for i in range(2))
    # Only the first run of two halves turns. XLA compiles that as one loop, and joined parts as four.
    runs = jnp.pad(x, ((0, 0), (0, 0), (0, -dim % (2 * half)))).reshape(rows, heads, -1, 2, half)
    turned = runs * cos + jnp.flip(runs, 3) * (sin * np.array([[-1], [1]], np.float32))
    is_first = jnp.arange(runs.shape[2])[:, None, None] == 0
    return jnp.where(is_first, turned, runs).reshape(rows, heads, -1)[..., :dim]


def own_head(dim: int, heads: int) -> tuple[Array, Array, Array, Array]:
    """For a launch with a warp per (row, head): those two, the lane's first column, and whether that is its alone."""
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    row, head = simt.divide(simt.block_index() * 4 + warp, heads)
    return row, head, 8 * (lane & dim // 8 - 1), lane < dim // 8


def shape_head(
    values: list[Array], column: Array, dim: int, norm: simt.Buffer | None, turns: simt.Buffer, row: Any, eps: float
) -> list[Array]:
    """`shape_heads` for the eight values from `column`."""
    half = turns.shape[2]
    cos, sin = (simt.load(turns, row, i, column & half - 1, words=8) for i in range(2))
    if norm is not None:
        gains = simt.load(norm, column, words=8)
        squares = functools.reduce(lambda total, x: simt.fma(x, x, total), values, jnp.float32(0))
        inverse = lax.rsqrt(simt.fma(simt.lane_reduce(squares, dim // 8), 1 / dim, eps))
        values = [x * inverse * gain for x, gain in zip(values, gains, strict=True)]
    sign = jnp.where(column < half, -1.0, 1.0)
    return [
        jnp.where(column < 2 * half, simt.fma(simt.shuffle_xor(x, half // 8) * sign, s, x * c), x)
        for x, c, s in zip(values, cos, sin, strict=True)
    ]
