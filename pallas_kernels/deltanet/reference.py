"""Gated DeltaNet in jax.numpy, and its types."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.residual import rms
from pallas_kernels.rows import TILE, Rows, by_tile_if, look_back, remember

RING = 2 * TILE  # the last window's rows and this one's
L2_EPS = 1e-6


class DeltaInputs(NamedTuple):
    qkv: Array  # float32[rows, channels]: the key heads' queries, their keys, and the value heads' values
    gate: Array  # float32[rows, value heads * value dim]
    alpha: Array  # float32[rows, value heads]
    beta: Array


class DeltaWeights(NamedTuple):
    conv: Array  # [channels, taps]
    rate: Array  # [value heads], negative
    bias: Array  # [value heads]
    norm: Array  # [value dim]


class DeltaState(NamedTuple):
    """A state per window row would be too large, so a row is kept as the rank-one update that it makes."""

    memory: Array  # float32[slots, value heads, value dim, key dim], as of `Rows.settled`
    inputs: Array  # float32[slots, RING, channels]: what the convolution looks back at
    updates: Array  # float32[slots, RING, value heads, key dim + value dim + 4]: key, change, decay and padding

    @classmethod
    def empty(cls, slots: int, channels: int, heads: int, key_dim: int, value_dim: int) -> "DeltaState":
        shapes = (heads, value_dim, key_dim), (RING, channels), (RING, heads, key_dim + value_dim + 4)
        return cls(*(jnp.zeros((slots, *shape), jnp.float32) for shape in shapes))


class Steps(NamedTuple):
    """What the recurrence reads for each row."""

    query: Array  # [rows, key heads, key dim]
    key: Array
    value: Array  # [rows, value heads, value dim]
    beta: Array  # [rows, value heads]
    decay: Array


def prepare(
    inputs: DeltaInputs, weights: DeltaWeights, state: DeltaState, rows: Rows, *, for_cpu: bool = False
) -> tuple[Steps, DeltaState]:
    _, heads, value_dim, key_dim = state.memory.shape
    taps = weights.conv.shape[1]

    def steps_of(by_tap: list[Array], alpha: Array, beta: Array) -> Steps:
        terms = [each * weights.conv[:, j] for j, each in enumerate(by_tap)]
        mixed = lax.optimization_barrier(jax.nn.silu(sum(terms[1:], terms[0])))  # or XLA repeats it for each use
        both = mixed[:, : -heads * value_dim].reshape(len(mixed), -1, key_dim)
        query, key = jnp.split(both * lax.rsqrt((both * both).sum(-1, keepdims=True) + L2_EPS), 2, axis=1)
        value = mixed[:, -heads * value_dim :].reshape(len(mixed), heads, value_dim)
        decay = jnp.exp(weights.rate * jax.nn.softplus(alpha + weights.bias))
        return Steps(query * key_dim**-0.5, key, value, jax.nn.sigmoid(beta), decay)

    by_tap = look_back(state.inputs, inputs.qkv, rows, taps)
    steps = by_tile_if(for_cpu, steps_of, by_tap, inputs.alpha, inputs.beta)
    return steps, state._replace(inputs=remember(state.inputs, inputs.qkv, rows))


def recur(
    steps: Steps, state: DeltaState, rows: Rows, grouped: bool, *, for_cpu: bool = False
) -> tuple[Array, DeltaState]:
    """Replayed and new rows run through one loop body, so that both round alike.

    It writes with `dynamic_update_slice`, as `.at[].set` is a scatter, whose check of bounds takes longer to compile.
    """
    slots, heads, value_dim, key_dim = state.memory.shape
    key_heads = steps.key.shape[1]
    key_head = np.arange(heads) // (heads // key_heads) if grouped else np.arange(heads) % key_heads
    queries, keys = steps.query[:, key_head], steps.key[:, key_head]

    def one_slot(slot: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        read, memories, updates = carry
        start, settled, end = rows.start[slot], rows.settled[slot], rows.start[slot] + rows.count[slot]

        def one_row(position: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            memory, kept, read, updates = carry
            replayed, noted = position < start, updates[slot, position % RING]
            row = rows.first[slot] + jnp.maximum(position - start, 0)
            key = jnp.where(replayed, noted[:, :key_dim], keys[row])
            decay = jnp.where(replayed, noted[:, -4], steps.decay[row])
            memory = memory * decay[:, None, None]
            change = steps.beta[row, :, None] * (steps.value[row] - (memory * key[:, None]).sum(-1))
            change = jnp.where(replayed, noted[:, key_dim:-4], change)
            # Without this, the compiler may round the next line differently for a replayed row.
            memory, change, key, decay = lax.optimization_barrier((memory, change, key, decay))
            memory = memory + change[:, :, None] * key[:, None]
            if for_cpu:  # a window has one more use for it than a chunk, so XLA might fuse it otherwise
                memory = lax.optimization_barrier(memory)
            read = lax.dynamic_update_index_in_dim(read, (memory * queries[row, :, None]).sum(-1), row, 0)
            if rows.chunk:
                return memory, kept, read, updates
            note = jnp.concatenate([key, change, jnp.repeat(decay[:, None], 4, 1)], 1)
            updates = lax.dynamic_update_slice(updates, note[None, None], (slot, position % RING, 0, 0))
            return memory, jnp.where(replayed, memory, kept), read, updates

        active = end > start
        memory = jnp.where((settled > 0) | ~active, memories[slot], 0)
        latest, kept, read, updates = lax.fori_loop(
            settled, jnp.where(active, end, 0), one_row, (memory, memory, read, updates)
        )
        return read, lax.dynamic_update_index_in_dim(memories, latest if rows.chunk else kept, slot, 0), updates

    empty = jnp.zeros((len(steps.key), heads, value_dim), jnp.float32)
    read, memory, updates = lax.fori_loop(0, slots, one_slot, (empty, state.memory, state.updates))
    return read, DeltaState(memory, state.inputs, updates)


def gate(read: Array, logits: Array, norm: Array, eps: float, sigmoid_gate: bool) -> Array:
    return (rms(read, eps) * norm).reshape(logits.shape) * (jax.nn.sigmoid if sigmoid_gate else jax.nn.silu)(logits)
