"""What DeltaNet does to a row before and after the recurrence, with a warp for a head and four channels for a lane.

A window's kernel calls these functions itself. A chunk has a launch for each side.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.deltanet.reference import L2_EPS, RING, DeltaInputs, DeltaState, DeltaWeights
from pallas_kernels.rows import TILE, Rows
from pallas_kernels.simt import Implementation

KERNEL_DIM, KERNEL_TAPS = 128, 4
QUERY_SCALE = KERNEL_DIM**-0.5
STAGED = 16  # rows that a chunk's recurrence copies ahead
_LOG2_E = math.log2(math.e)


def dot(a: list[Array], b: list[Array], lanes: int) -> Array:
    totals: list[Any] = [0.0, 0.0]  # two chains, to halve the latency
    for i, (x, y) in enumerate(zip(a, b, strict=True)):
        totals[i % 2] = simt.fma(x, y, totals[i % 2])
    return simt.lane_reduce(totals[0] + totals[1], lanes)


def convolve(
    memory: SimpleNamespace, slot: Any, row: Array, offset: Array, position: Array, channels: list[Array], owner: Any
) -> list[list[Array]]:
    """Four channels of one row, from each of `channels`. Of the heads that share them, the `owner` notes the input."""

    def earlier(channel: Array, back: int) -> list[list[Array]]:
        """From the window and from the ring. One of the two is zeros."""
        recent = simt.load(memory.inputs.qkv, row - back, channel, words=4, mask=offset >= back)
        if not back:
            return [recent]
        older = (offset < back) & (position >= back)
        return [recent, simt.load(memory.state.inputs, slot, position - back & RING - 1, channel, words=4, mask=older)]

    def convolved(channel: Array, taps: list[Array], inputs: list[list[list[Array]]]) -> list[Array]:
        totals: list[Any] = [0.0] * 4
        for tap, sources in enumerate(inputs):
            values = [functools.reduce(jnp.add, each) for each in zip(*sources, strict=True)]
            totals = [simt.fma(*each) for each in zip(values, taps[tap::KERNEL_TAPS], totals, strict=True)]
        if owner is not None:
            simt.store(memory.state.inputs, slot, position & RING - 1, channel, values=values, mask=owner)
        return [x * simt.sigmoid(x) for x in totals]

    taps = [simt.load(memory.weights.conv, each, words=4 * KERNEL_TAPS) for each in channels]
    inputs = [[earlier(each, back) for back in reversed(range(KERNEL_TAPS))] for each in channels]
    return [convolved(*each) for each in zip(channels, taps, inputs, strict=True)]


def unit_length(values: list[Array], scale: Any = 1.0) -> list[Array]:
    inverse = lax.rsqrt(dot(values, values, simt.WARP) + L2_EPS) * scale
    return [x * inverse for x in values]


def beta_and_decay(memory: SimpleNamespace, row: Array, head: Array) -> list[Array]:
    x = simt.load_one(memory.inputs.alpha, row, head) + simt.load_one(memory.weights.bias, head)
    beta, rate = simt.load_one(memory.inputs.beta, row, head), simt.load_one(memory.weights.rate, head)
    softplus = simt.fma(simt.log2(1.0 + simt.exp2(-jnp.abs(x) * _LOG2_E)), math.log(2), jnp.maximum(x, 0.0))
    return [simt.sigmoid(beta), simt.exp2(rate * softplus * _LOG2_E)]


def gated_norm(
    read: list[Array], gains: list[Array], gates: list[Array], eps: float, sigmoid_gate: bool
) -> list[Array]:
    inverse = lax.rsqrt(simt.fma(dot(read, read, simt.WARP), 1 / KERNEL_DIM, eps))
    opened = [simt.sigmoid(x) if sigmoid_gate else x * simt.sigmoid(x) for x in gates]
    return [x * inverse * gain * gate for x, gain, gate in zip(read, gains, opened, strict=True)]


class Prepared(NamedTuple):
    """What a chunk's recurrence reads."""

    heads: Any  # float32[rows, heads, dim]: the key heads' queries, their keys, and the value heads' values
    rates: Any  # float32[value heads, rows padded to `STAGED`, 2]: beta and decay


def _own_head(heads: int) -> tuple[Array, Array, Array]:
    """The row, the head and the lane. A block has a tile of rows of one head, which share their inputs."""
    tile, head = simt.divide(simt.block_index(), heads)
    warp, lane = simt.divide(simt.thread_index(), simt.WARP)
    return tile * TILE + warp, head, lane


def _prepare(memory: SimpleNamespace) -> None:
    out, (row, head, lane) = memory.out, _own_head(memory.out.heads.shape[1])
    key_heads = (out.heads.shape[1] - out.rates.shape[0]) // 2
    slot, position = simt.load_one(memory.slot), simt.load_one(memory.length, row) - 1
    (values,) = convolve(memory, slot, row, row, position, [head * KERNEL_DIM + 4 * lane], None)

    @simt.when(head < 2 * key_heads)
    def _query_or_key() -> None:
        scale = jnp.where(head < key_heads, QUERY_SCALE, 1.0)
        simt.store(out.heads, row, head, 4 * lane, values=unit_length(values, scale))

    @simt.when(head >= 2 * key_heads)
    def _value() -> None:
        own = head - 2 * key_heads
        simt.store(out.heads, row, head, 4 * lane, values=values)
        simt.store(out.rates, own, row, values=beta_and_decay(memory, row, own), mask=lane == 0)


def prepare_chunk(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, rows: Rows, implementation: Implementation
) -> Prepared:
    size, heads = len(inputs.qkv), inputs.qkv.shape[1] // KERNEL_DIM
    shapes = (size, heads, KERNEL_DIM), (state.memory.shape[1], size + -size % STAGED, 2)
    return simt.launch(
        _prepare,
        "delta_prepare",
        implementation,
        blocks=size // TILE * heads,
        threads=TILE * simt.WARP,
        inputs={
            "inputs": inputs._replace(gate=None),  # type: ignore[arg-type]
            "weights": weights,
            "state": DeltaState(None, state.inputs, None),  # type: ignore[arg-type]
            "slot": rows.slot,
            "length": rows.length,
        },
        outputs={"out": Prepared(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))},
    ).out


def gate_chunk(
    read: Array, gates: Array, norm: Array, eps: float, sigmoid_gate: bool, implementation: Implementation
) -> Array:
    def body(memory: SimpleNamespace) -> None:
        row, head, lane = _own_head(read.shape[1])
        column = head * KERNEL_DIM + 4 * lane
        own, opening = (
            simt.load(memory.read, row, head, 4 * lane, words=4),
            simt.load(memory.gates, row, column, words=4),
        )
        values = gated_norm(own, simt.load(memory.norm, 4 * lane, words=4), opening, eps, sigmoid_gate)
        simt.store_floats(memory.out, row, column, values=values)

    return simt.launch(
        body,
        "delta_gate",
        implementation,
        blocks=len(read) // TILE * read.shape[1],
        threads=TILE * simt.WARP,
        inputs={"read": read, "gates": gates, "norm": norm},
        outputs={"out": jax.ShapeDtypeStruct(gates.shape, jnp.float16)},
    ).out
