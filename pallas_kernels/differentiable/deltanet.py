"""Gated DeltaNet over one whole sequence, a chunk of tokens at a time.

Token t changes the memory by `memory = decay[t] * memory + change[t] key[t]^T`, where `change[t]` is `beta[t]` times
what the decayed memory gets wrong about `value[t]`. Within a chunk the changes depend on each other linearly, so one
triangular solve gives them all. Only the memory between chunks is kept for the backward pass.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.deltanet import DeltaInputs, DeltaState, DeltaWeights, reference
from pallas_kernels.deltanet.reference import Steps
from pallas_kernels.rows import Rows

CHUNK = 64

_dot = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def _one_chunk(memory: Array, steps: Steps) -> tuple[Array, Array]:
    """For one head: `memory` is [key dim, value dim], and `steps.decay` holds logarithms."""
    query, key, value, beta, log_decay = steps
    size = len(key)
    # between[t, s] is the decay from after token s to after token t. A difference of running sums would lose digits.
    later = jnp.tri(size, k=-1, dtype=bool)
    between = jnp.tril(jnp.exp(jnp.cumsum(jnp.where(later, log_decay[:, None], 0), 0)))
    from_start = jnp.exp(jnp.cumsum(log_decay))[:, None]

    coupling = beta[:, None] * between * _dot(key, key.T)
    alone = beta[:, None] * (value - from_start * _dot(key, memory))
    change = lax.linalg.triangular_solve(coupling, alone, left_side=True, lower=True, unit_diagonal=True)

    read = from_start * _dot(query, memory) + _dot(between * _dot(query, key.T), change)
    return from_start[-1] * memory + _dot((between[-1][:, None] * key).T, change), read


@functools.partial(jax.jit, static_argnames=("key_dim", "eps", "sigmoid_gate", "grouped"))
def gated_delta(
    inputs: DeltaInputs, weights: DeltaWeights, key_dim: int, eps: float, sigmoid_gate: bool, *, grouped: bool
) -> Array:
    """`deltanet.gated_delta` from an empty state: float32[length, value heads * value dim]."""
    (length, channels), heads, value_dim = inputs.qkv.shape, len(weights.rate), len(weights.norm)
    empty = DeltaState.empty(1, channels, heads, key_dim, value_dim)
    zero = jnp.zeros(1, jnp.int32)
    steps, _ = reference.prepare(inputs, weights, empty, Rows.of(length, zero, zero + length, zero, zero, chunk=True))
    log_decay = weights.rate * jax.nn.softplus(inputs.alpha + weights.bias)  # the decay itself may underflow

    def for_value_heads(x: Array) -> Array:
        copies = heads // x.shape[1]
        return jnp.repeat(x, copies, 1) if grouped else jnp.tile(x, (1, copies, 1))

    def in_chunks(x: Array) -> Array:
        size = min(CHUNK, length)
        return jnp.pad(x, [(0, -length % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    steps = steps._replace(query=for_value_heads(steps.query), key=for_value_heads(steps.key), decay=log_decay)
    all_heads = jax.checkpoint(jax.vmap(_one_chunk, in_axes=(0, 1), out_axes=(0, 1)))
    _, read = lax.scan(all_heads, jnp.zeros((heads, key_dim, value_dim), jnp.float32), jax.tree.map(in_chunks, steps))
    return reference.gate(read.reshape(-1, heads, value_dim)[:length], inputs.gate, weights.norm, eps, sigmoid_gate)
