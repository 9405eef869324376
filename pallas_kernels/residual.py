"""Adds a sublayer's output to the float32 residual and normalises the result for the next, in one launch."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation


class Update(NamedTuple):
    """A sublayer's output, in the pieces that its kernels leave:

    (sum over j of weights[j] * routed[j] + sigmoid(dense_gate) * dense) * scale * 2 sigmoid(inject / streams)

    The last axes of `dense_gate` and `inject` may be padded.
    """

    dense: Any = None  # float32[rows, width]
    dense_gate: Any = None  # float32[rows, 1]
    routed: Any = None  # float32[rows, used, width]; ignored where the weight is 0
    weights: Any = None  # float32[rows, used]
    inject: Any = None  # float32[parts, rows, streams], to be summed over the parts


def rms(x: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def summed(update: Update) -> Array:
    """The sublayer's output as one float32[rows, width], before it is scaled."""
    terms = []
    if update.routed is not None:
        weights = update.weights[..., None]
        terms += list(jnp.where(weights > 0, weights * update.routed, 0).swapaxes(0, 1))
    if update.dense is not None:
        terms.append(update.dense * (1 if update.dense_gate is None else jax.nn.sigmoid(update.dense_gate[:, :1])))
    return sum(terms[1:], terms[0])


def _updated(residual: Array, update: Update, scale: float) -> Array:
    total, streams = summed(update)[:, None] * scale, residual.shape[1]
    if update.inject is not None:
        total *= 2 * jax.nn.sigmoid(update.inject.sum(0)[:, :streams, None] / streams)
    return residual + total


def _add_and_normalize(memory: SimpleNamespace, threads: int, eps: float, scale: float) -> None:
    _, streams, width = memory.residual.shape
    row, stream = simt.divide(simt.block_index(), streams)
    columns = [first + 4 * simt.thread_index() for first in range(0, width, 4 * threads)]

    def vector(buffer: simt.Buffer, *index: Any) -> list[Array]:
        return [x for column in columns for x in simt.load(buffer, *index, column, words=4, mask=column < width)]

    def put(buffer: simt.Buffer, values: list[Array]) -> None:
        for i, column in enumerate(columns):
            simt.store_floats(buffer, row, stream, column, values=values[4 * i : 4 * i + 4], mask=column < width)

    values, gains, update = vector(memory.residual, row, stream), vector(memory.weight, stream), memory.update
    if update is not None:
        terms: list[tuple[Any, list[Array]]] = []
        for j in range(0 if update.routed is None else update.routed.shape[1]):
            terms.append((simt.load_one(update.weights, row, j), vector(update.routed, row, j)))
        if update.dense is not None:
            gate = 1.0 if update.dense_gate is None else simt.sigmoid(simt.load_one(update.dense_gate, row))
            terms.append((gate, vector(update.dense, row)))
        factor: Any = float(scale)
        if update.inject is not None:
            logit = sum(simt.load_one(update.inject, part, row, stream) for part in range(update.inject.shape[0]))
            factor *= 2 * simt.sigmoid(logit * (1 / streams))
        totals: list[Any] = [0.0] * len(values)
        for weight, term in terms:
            totals = [simt.fma(weight, x, total) for x, total in zip(term, totals, strict=True)]
        if update.routed is not None:
            totals = [jnp.where(terms[0][0] > 0, total, 0.0) for total in totals]
        values = [simt.fma(factor, total, value) for total, value in zip(totals, values, strict=True)]
        put(memory.updated, values)
    squares = functools.reduce(lambda total, x: simt.fma(x, x, total), values, jnp.float32(0))
    inverse = lax.rsqrt(simt.fma(simt.block_sum(squares, memory.scratch), 1 / width, eps))
    put(memory.normed, [value * inverse * gain for value, gain in zip(values, gains, strict=True)])


@functools.partial(jax.jit, static_argnames=("eps", "scale", "implementation"))
def add_norm(
    residual: Array,
    update: Update | None,
    weight: Array,
    eps: float,
    scale: float = 1.0,
    *,
    implementation: Implementation,
) -> tuple[Array, Array]:
    """float32[rows, streams, width] plus `update`, and that with each stream's RMS norm times `weight`.

    The normalised values are [rows, streams * width], in float16 from the kernel.
    """
    size, streams, width = residual.shape
    weight = weight.reshape(streams, width)
    if implementation == "reference":
        residual = residual if update is None else _updated(residual, update, scale)
        return residual, (rms(residual, eps) * weight).reshape(size, -1)
    vectors = math.ceil(width / 4096)
    threads = math.ceil(width / (4 * vectors * 128)) * 128
    done = simt.launch(
        functools.partial(_add_and_normalize, threads=threads, eps=eps, scale=scale),
        "add_norm",
        implementation,
        blocks=size * streams,
        threads=threads,
        inputs={"residual": residual, "update": update, "weight": weight},
        outputs={
            "updated": None if update is None else jax.ShapeDtypeStruct(residual.shape, jnp.float32),
            "normed": jax.ShapeDtypeStruct(residual.shape, jnp.float16),
        },
        shared={"scratch": jax.ShapeDtypeStruct((threads // simt.WARP,), jnp.float32)},
    )
    return residual if update is None else done.updated, done.normed.reshape(size, -1)
