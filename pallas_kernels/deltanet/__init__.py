"""Gated DeltaNet between its input and output projections: convolution, recurrence and gated norm."""

import functools

import jax
from jax import Array

from pallas_kernels.deltanet import kernels, reference, rowwise
from pallas_kernels.deltanet.reference import DeltaInputs, DeltaState, DeltaWeights
from pallas_kernels.deltanet.rowwise import KERNEL_DIM, KERNEL_TAPS
from pallas_kernels.rows import Rows, by_tile_if, remember
from pallas_kernels.simt import Implementation

__all__ = ["KERNEL_DIM", "KERNEL_TAPS", "DeltaInputs", "DeltaState", "DeltaWeights", "gated_delta"]


@functools.partial(jax.jit, static_argnames=("eps", "sigmoid_gate", "grouped", "for_cpu", "implementation"))
def gated_delta(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    state: DeltaState,
    rows: Rows,
    eps: float,
    sigmoid_gate: bool,
    *,
    grouped: bool = False,
    for_cpu: bool = False,
    implementation: Implementation,
) -> tuple[Array, DeltaState]:
    """Returns [rows, value heads * value dim], in float16 from the kernels, and the new state.

    The state first takes in the accepted rows of the last window, from `rows.settled` to `rows.start`. A window's own
    rows are only noted, since some may be rejected; a chunk's rows are taken in at once.

    Value head h reads key head h mod key heads. With `grouped`, neighbouring value heads share a key head instead.
    With `for_cpu`, the reference gives a chunk the bits of windows.
    """
    if implementation == "reference":
        steps, state = reference.prepare(inputs, weights, state, rows, for_cpu=for_cpu)
        read, state = reference.recur(steps, state, rows, grouped, for_cpu=for_cpu)
        gate = functools.partial(reference.gate, norm=weights.norm, eps=eps, sigmoid_gate=sigmoid_gate)
        return by_tile_if(for_cpu, gate, read, inputs.gate), state
    if (*state.memory.shape[2:], weights.conv.shape[1]) != (KERNEL_DIM, KERNEL_DIM, KERNEL_TAPS):
        raise ValueError(f"the kernel needs heads of {KERNEL_DIM} and {KERNEL_TAPS} taps, not {state.memory.shape[2:]}")
    if not rows.chunk:
        return kernels.window(inputs, weights, state, rows, eps, sigmoid_gate, grouped, implementation)
    prepared = rowwise.prepare_chunk(inputs, weights, state, rows, implementation)
    read, state = kernels.recur_chunk(prepared, state, rows, grouped, implementation)
    gated = rowwise.gate_chunk(read, inputs.gate, weights.norm, eps, sigmoid_gate, implementation)
    return gated, state._replace(inputs=remember(state.inputs, inputs.qkv, rows))
