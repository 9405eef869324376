"""Small idioms built from the instructions. Every reduction has a fixed order."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.simt import instructions as op
from pallas_kernels.simt.instructions import Scalar
from pallas_kernels.simt.memory import Buffer

WARP = 32


def divide(index: Array, *sizes: int) -> list[Any]:
    """Unravel a non-negative index over [anything, *sizes]."""
    digits: list[Any] = []
    for size in reversed(sizes):
        digits.append(lax.rem(index, np.int32(size)) if size > 1 else 0)
        index = lax.div(index, np.int32(size)) if size > 1 else index
    return [index, *reversed(digits)]


def when(condition: Scalar) -> Callable[[Callable[[], None]], None]:
    """Run the decorated function at once, in the warps where `condition` holds."""
    return lambda body: body() if condition is True else lax.cond(condition, body, lambda: None)


def sigmoid(value: Array) -> Array:
    return op.reciprocal(1.0 + op.exp2(value * -math.log2(math.e)))


def lane_reduce[T](values: T, lanes: int = WARP, combine: Callable[[Array, Array], Array] = operator.add) -> T:
    """Combine over each aligned run of `lanes` lanes; all of them get the same bits.

    The values of a pytree cross the lanes side by side, so that their waits overlap.
    """
    for step in range(lanes.bit_length() - 1):
        others = jax.tree.map(functools.partial(op.shuffle_xor, bits=1 << step), values)
        values = jax.tree.map(combine, values, others)
    return values


def _per_warp(value: Array, scratch: Buffer) -> Array:
    """Lane i receives what the last lane of warp i gave, or zero past the last warp."""
    warp, lane = divide(op.thread_index(), WARP)
    op.store(scratch, warp, values=[value], mask=lane == WARP - 1)
    op.barrier()
    return op.load_one(scratch, lane, mask=lane < scratch.shape[0])


def block_sum(value: Array, scratch: Buffer) -> Array:
    """Sum over the block. `scratch` has a word per warp, and needs a barrier before its next use."""
    return lane_reduce(_per_warp(lane_reduce(value), scratch))


def _running_sum(value: Array, lanes: int = WARP) -> Array:
    """Of an int32 over the lanes up to this one. Only the first `lanes` lanes get theirs."""
    lane = op.thread_index() & WARP - 1
    for step in range((lanes - 1).bit_length()):
        value += jnp.where(lane >= 1 << step, op.shuffle(value, lane - (1 << step)), 0)
    return value


def block_scan(value: Array, scratch: Buffer) -> tuple[Array, Array]:
    """The sum of an int32 over the earlier threads of the block, and over all. `scratch` has a word per warp."""
    warp, warps = divide(op.thread_index(), WARP)[0], scratch.shape[0]
    within = _running_sum(value)
    totals = _per_warp(within, scratch)
    op.barrier()
    across = _running_sum(totals, warps)
    return within - value + op.shuffle(across - totals, warp), op.shuffle(across, warps - 1)


def store_floats(buffer: Buffer, *index: Scalar, values: Sequence[Array], mask: Scalar = True) -> None:
    """Store an even number of floats in the buffer's own type: float32, float16 or bfloat16."""
    if buffer.dtype != np.float32:
        values = [op.pack_halves(a, b, buffer.dtype) for a, b in zip(values[::2], values[1::2], strict=True)]
    op.store(buffer, *index, values=values, mask=mask)
