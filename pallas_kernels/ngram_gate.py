"""How much of an n-gram's value enters each stream of the residual: by how well its key agrees with that stream."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.residual import rms
from pallas_kernels.simt import Implementation

_THREADS = 256
_LEAST_AGREEMENT = 1e-6


class GateNorms(NamedTuple):
    """Each float32[streams * width]."""

    key: Any
    query: Any
    conv: Any


def _reference(streams: Array, key: Array, value: Array, norms: GateNorms, eps: float) -> tuple[Array, Array]:
    def normed(x: Array, weight: Array) -> Array:
        return rms(x.reshape(streams.shape), eps) * weight.reshape(streams.shape[1:])

    agreement = (normed(key, norms.key) * normed(streams, norms.query)).sum(-1, keepdims=True) * streams.shape[
        2
    ] ** -0.5
    logit = jnp.sign(agreement) * jnp.sqrt(jnp.maximum(jnp.abs(agreement), _LEAST_AGREEMENT))
    gated = jax.nn.sigmoid(logit) * value[:, None]
    return gated, normed(gated, norms.conv).reshape(len(streams), -1)


def _dot(first: list[Array], second: list[Array]) -> Array:
    total: Any = 0.0
    for x, y in zip(first, second, strict=True):
        total = simt.fma(x, y, total)
    return total


def _gate(memory: SimpleNamespace, eps: float) -> None:
    """A block for each row and stream."""
    _, streams, width = memory.streams.shape
    row, stream = simt.divide(simt.block_index(), streams)
    columns = [first + 4 * simt.thread_index() for first in range(0, width, 4 * _THREADS)]

    def vector(buffer: simt.Buffer, *index: Any, start: Any = 0) -> list[Array]:
        return [x for at in columns for x in simt.load(buffer, *index, start + at, words=4, mask=at < width)]

    def times(first: list[Array], second: list[Array]) -> list[Array]:
        return [x * y for x, y in zip(first, second, strict=True)]

    query, value = vector(memory.streams, row, stream), vector(memory.value, row)
    key = vector(memory.key, row, start=stream * width)
    gains = GateNorms(*(vector(each, start=stream * width) for each in memory.norms))
    pairs = [(key, key), (query, query), (value, value), (times(key, gains.key), times(query, gains.query))]
    key_squares, query_squares, value_squares, dot = (
        simt.block_sum(_dot(*pair), scratch) for pair, scratch in zip(pairs, memory.scratch, strict=True)
    )

    def inverse_rms(squares: Array) -> Array:
        return lax.rsqrt(simt.fma(squares, 1 / width, eps))

    agreement = dot * inverse_rms(key_squares) * inverse_rms(query_squares) * width**-0.5
    size = jnp.maximum(jnp.abs(agreement), _LEAST_AGREEMENT)
    root = size * lax.rsqrt(size)
    gate = simt.sigmoid(jnp.where(agreement > 0, root, jnp.where(agreement < 0, -root, 0.0)))
    gated, inverse = [gate * x for x in value], inverse_rms(gate * gate * value_squares)
    for out, values in zip(memory.outs, (gated, times([x * inverse for x in gated], gains.conv)), strict=True):
        for i, at in enumerate(columns):
            simt.store(out, row, stream, at, values=values[4 * i : 4 * i + 4], mask=at < width)


@functools.partial(jax.jit, static_argnames=("eps", "implementation"))
def gate_ngram(
    streams: Array, key: Array, value: Array, norms: GateNorms, eps: float, *, implementation: Implementation
) -> tuple[Array, Array]:
    """For float32[rows, streams, width], a key [rows, streams * width] and a value [rows, width].

    Returns the gated value for each stream, and that normalised as [rows, streams * width].
    """
    if implementation == "reference":
        return _reference(streams, key, value, norms, eps)
    gated, normed = simt.launch(
        functools.partial(_gate, eps=eps),
        "ngram_gate",
        implementation,
        blocks=math.prod(streams.shape[:2]),
        threads=_THREADS,
        inputs={"streams": streams, "key": key, "value": value, "norms": jax.tree.map(jnp.ravel, norms)},
        outputs={"outs": [jax.ShapeDtypeStruct(streams.shape, jnp.float32)] * 2},
        shared={"scratch": [jax.ShapeDtypeStruct((_THREADS // simt.WARP,), jnp.float32)] * 4},
    ).outs
    return gated, normed.reshape(len(streams), -1)
