"""Reads a large prompt chunk so that each layer's program also copies the next layer's experts from host RAM.

The copy depends on nothing in the layer, and XLA runs the independent kernels of one CUDA graph side by side. Two
arrays take turns: one is read while the other is filled.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.expert_cache.copies import gather_experts
from strata_jax.decoding import stage
from strata_jax.model import Decoder, Layer, LayerState, Residual, Step
from strata_jax.model.transfer import zeros_on
from strata_jax.runtime.programs import bind, program


class Operands(NamedTuple):
    """Of one layer's program, beside its weights."""

    residual: Residual
    cache: ExpertCache  # with this layer's experts staged
    context: Step
    next_sources: Array  # `expert_cache.sources` of the next layer


def layer_and_next_experts(
    weights: tuple[Layer, Array], state: LayerState, spare: Array, given: Operands
) -> tuple[Residual, LayerState, Array | None, Array]:
    """`weights` are the layer and the next one's experts in host RAM, which are written over `spare`."""
    layer, next_host = weights
    how = layer.implementation
    spare = gather_experts(given.cache.pool, next_host, given.next_sources, beside_into=spare, implementation=how)
    residual, state, _, routed = stage.layer(layer, given.residual, state, given.cache, given.context)
    # A pending update is ten times the size of the residual's stream, and the second array needs that room.
    return layer.ffn_entry.settle(residual), state, routed, spare


def all_sources(cache: ExpertCache, words: tuple[int, ...]) -> list[Array]:
    """For each layer, and then for none."""
    listed = [expert_cache.sources(cache, size, layer, wanted=True) for layer, size in enumerate(words)]
    return [*listed, expert_cache.sources(cache, words[0], 0, wanted=False)]


def _first_experts(cache: ExpertCache, host: Array, sources: Array, into: Array, *, implementation: Any) -> Array:
    return gather_experts(cache.pool, host, sources, beside_into=into, implementation=implementation)


class ExpertsAhead:
    def __init__(self, decoder: Decoder, device: Any) -> None:
        self._device, self._implementation = device, decoder.layers[0].implementation
        self._hosts = [layer.ffn.experts.data for layer in decoder.layers]
        following = [*self._hosts[1:], self._hosts[0]]
        self._programs = [
            bind(layer_and_next_experts, weights, donate=(1, 2), one_graph=True)
            for weights in zip(decoder.layers, following, strict=True)
        ]

    def layers(self, cache: ExpertCache) -> list[Callable[..., Any]]:
        """For one chunk, in place of `Pieces.layers`. The two arrays are freed with them."""
        words = tuple(host.shape[1] for host in self._hosts)
        sources = program(all_sources, static=("words",))(cache, words)
        shape = jax.ShapeDtypeStruct((len(sources[0]), max(words)), cache.pool.dtype)
        staged, spare = zeros_on(self._device, [shape, shape])
        first_experts = program(_first_experts, donate=(3,), static=("implementation",))
        staged = first_experts(cache, self._hosts[0], sources[0], staged, implementation=self._implementation)

        def run(number: int, residual: Residual, state: LayerState, cache: ExpertCache, context: Step) -> Any:
            nonlocal staged, spare
            given = Operands(residual, dataclasses.replace(cache, staged=staged), context, sources[number + 1])
            residual, state, routed, filled = self._programs[number](state, spare, given)
            staged, spare = filled, staged
            return residual, state, cache, routed

        return [functools.partial(run, number) for number in range(len(self._programs))]
