"""Reads a large prompt chunk so that each layer's program also copies the next layer's experts from host RAM.

The copy depends on nothing in the layer, and XLA runs the independent kernels of one CUDA graph side by side. Two
arrays take turns: one is read while the other is filled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import Pool
from pallas_kernels.expert_cache.copies import gather_experts
from strata_jax.decoding import stage
from strata_jax.model import Decoder, Layer, LayerState, Residual, Step
from strata_jax.model.transfer import zeros_on
from strata_jax.runtime.programs import Device, bind, program


class Operands(NamedTuple):
    """Of one layer's program, beside its weights and its state."""

    residual: Residual
    staged: Array  # this layer's experts
    context: Step
    next_sources: Array  # `expert_cache.sources` of the next layer


def layer_and_next_experts(
    weights: tuple[Layer, Array], state: LayerState, pool: Pool, spare: Array, given: Operands
) -> tuple[Residual, LayerState, Pool, Array | None, Array]:
    """`weights` are the layer and the next one's experts in host RAM, which are written over `spare`."""
    layer, next_host = weights
    gather = functools.partial(
        gather_experts, sources=given.next_sources, words=next_host.shape[1], implementation=layer.implementation
    )
    spare = gather(None, next_host, into=spare)
    residual, state, after, routed = stage.layer(
        layer, given.residual, state, pool.with_cache(staged=given.staged), given.context
    )
    assert after is not None
    spare = gather(after.memory, None, into=spare)  # the cached ones come last, as the layer writes its K/V to the pool
    # A pending update is ten times the size of the residual's stream, and the second array needs that room.
    return layer.ffn_entry.settle(residual), state, after.with_cache(staged=None), routed, spare


def all_sources(pool: Pool, words: tuple[int, ...], first_layer: int, experts: int) -> list[Array]:
    """For each layer, and then for none."""
    everyone = jnp.ones(experts, bool)
    listed = [expert_cache.sources(pool, size, layer, everyone) for layer, size in enumerate(words, first_layer)]
    return [*listed, expert_cache.sources(pool, words[0], first_layer, ~everyone)]


class ExpertsAhead:
    def __init__(self, decoder: Decoder, device: Device) -> None:
        self._device, self._first = device, decoder.layers[0]
        self._hosts = [layer.ffn.experts.data for layer in decoder.layers]
        following = [*self._hosts[1:], self._hosts[0]]
        self._programs = [
            bind(layer_and_next_experts, weights, donate=(1, 2, 3), one_graph=True)
            for weights in zip(decoder.layers, following, strict=True)
        ]
        assert self._first.config.moe is not None
        self._sizes = {
            "words": tuple(host.shape[1] for host in self._hosts),
            "first_layer": int(self._first.ffn.cache_layer),
            "experts": self._first.config.moe.experts,
        }

    def layers(self, pool: Pool) -> list[Callable[..., Any]]:
        """For one chunk, in place of `Pieces.layers`. The two arrays are freed with them."""
        sources = program(all_sources, static=tuple(self._sizes))(pool, **self._sizes)
        shape = jax.ShapeDtypeStruct((len(sources[0]), max(host.shape[1] for host in self._hosts)), jnp.uint32)
        staged, spare = zeros_on(self._device, [shape, shape])
        gather = program(gather_experts, donate=(4,), static=("words", "implementation"))
        host = self._hosts[0]
        staged = gather(pool.memory, host, sources[0], host.shape[1], staged, implementation=self._first.implementation)

        def run(number: int, residual: Residual, state: LayerState, pool: Pool, context: Step) -> tuple[Any, ...]:
            nonlocal staged, spare
            *results, filled = self._programs[number](
                state, pool, spare, Operands(residual, staged, context, sources[number + 1])
            )
            staged, spare = filled, staged
            return tuple(results)

        return [functools.partial(run, number) for number in range(len(self._programs))]
