"""Reads a large prompt chunk so that each layer's program also copies the next layer's experts from host RAM.
Meanwhile the disk reads those that are not there.

The copy depends on nothing in the layer, and XLA runs the independent kernels of one CUDA graph side by side. Two
arrays take turns: one is read while the other is filled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import Arena, Pool
from pallas_kernels.expert_cache.copies import gather_experts
from pallas_kernels.simt import Implementation
from strata_jax.decoding import stage
from strata_jax.model import Decoder, Layer, LayerState, Residual, Step
from strata_jax.model.transfer import send, zeros_on
from strata_jax.runtime.programs import Device, bind, compile_chain


class Operands(NamedTuple):
    """Of one layer's program, beside its weights and its state."""

    residual: Residual
    staged: Array  # this layer's experts
    context: Step
    wanted_next: Array  # bool[experts]: all of the next layer's, or after the last layer none


class LayerExperts(NamedTuple):
    host: Array | Arena
    number: Array  # in the cache

    @classmethod
    def of(cls, layer: Layer) -> "LayerExperts":
        return cls(layer.ffn.experts.data, layer.ffn.cache_layer)


def first_experts(
    experts: LayerExperts, pool: Pool, spare: Array, wanted: Array, *, implementation: Implementation
) -> tuple[Pool, Array]:
    pool, located = expert_cache.locate(pool, *experts, wanted, implementation=implementation)
    return pool, located.gather(pool, spare, implementation=implementation)


def layer_and_next_experts(
    weights: tuple[Layer, LayerExperts], state: LayerState, pool: Pool, spare: Array, given: Operands
) -> tuple[Residual, LayerState, Pool, Array | None, Array]:
    """`weights` are the layer and the next one's experts, which are written over `spare`."""
    layer, following = weights
    how = layer.implementation
    pool, located = expert_cache.locate(pool, *following, given.wanted_next, implementation=how)
    words = following.host.shape[1]
    gather = functools.partial(gather_experts, sources=located.sources, words=words, implementation=how)
    spare = gather(None, located.memory, into=spare)
    residual, state, after, routed = stage.layer(
        layer, given.residual, state, pool.with_cache(staged=given.staged), given.context
    )
    assert after is not None
    # The cached ones come last, as the layer writes its K/V to the pool.
    if located.late_rows is None:
        spare = gather(after.memory, None, into=spare)
    else:
        in_pool, _ = located.sources.T
        spare = located.gather_late(after, in_pool, spare, implementation=how)
    # A pending update is ten times the size of the residual's stream, and the second array needs that room.
    return layer.ffn_entry.settle(residual), state, after.with_cache(staged=None), routed, spare


class ExpertsAhead:
    def __init__(self, decoder: Decoder, device: Device) -> None:
        layers, self._device = list(decoder.layers), device
        experts = list(map(LayerExperts.of, layers))
        first = bind(first_experts, experts[0], donate=(1, 2), static=("implementation",))
        self._first = functools.partial(first, implementation=layers[0].implementation)
        self._programs = [
            bind(layer_and_next_experts, weights, donate=(1, 2, 3), one_graph=True)
            for weights in zip(layers, [*experts[1:], experts[0]], strict=True)
        ]
        assert layers[0].config.moe is not None
        count = layers[0].config.moe.experts
        self._staged = jax.ShapeDtypeStruct((count, max(each.host.shape[1] for each in experts)), jnp.uint32)
        self._all, self._none = send((np.ones(count, bool), np.zeros(count, bool)), device)

    def compile(self, states: list[LayerState], pool: Pool, x: stage.Activations) -> None:
        staged = self._staged.update(sharding=self._all.sharding)

        def arguments_of(number: int, residual: Residual) -> tuple[Any, ...]:
            return states[number], pool, staged, Operands(residual, staged, x.context, self._all)

        compile_chain(self._programs, arguments_of, x.residual)

    def layers(self, *, with_experts: bool) -> list[Callable[..., Any]]:
        """For one chunk, in place of `Pieces.layers`. The two arrays are freed with them.

        Without experts, zeros stand for them. That serves a warm-up, which would otherwise read all from disk.
        """
        staged, spare = zeros_on(self._device, [self._staged, self._staged])
        every = self._all if with_experts else self._none

        def run(number: int, residual: Residual, state: LayerState, pool: Pool, context: Step) -> tuple[Any, ...]:
            nonlocal staged, spare
            if number == 0:
                pool, staged = self._first(pool, staged, every)
            wanted = every if number + 1 < len(self._programs) else self._none
            *results, filled = self._programs[number](state, pool, spare, Operands(residual, staged, context, wanted))
            staged, spare = filled, staged
            return tuple(results)

        return [functools.partial(run, number) for number in range(len(self._programs))]
