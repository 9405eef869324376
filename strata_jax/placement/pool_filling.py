"""A pool as it starts. Its slots have the experts that never leave, and then those that a profile ranks first."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.expert_cache import Directory, ExpertCache, Policy, Pool, PoolLayout
from pallas_kernels.expert_cache.copies import copy_experts
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.expert_cache.ranking import EMPTY, Ranking, rank
from pallas_kernels.simt import Implementation, Stacked
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.expert_profile import Order

_IMAGINED_WINDOWS = 8

_copy_in_place = jax.jit(copy_experts, static_argnames=("words", "implementation"), donate_argnums=1)


class CachedLayer(NamedTuple):
    """Where one layer's experts come from."""

    host: Array  # those that are not fixed
    fixed: np.ndarray  # bool[experts]
    read_fixed: Callable[[], Array]  # from the file
    implementation: Implementation


def fixed_experts(order: Order, layer: int, experts: int, count: int) -> np.ndarray:
    """bool[experts]: the `count` of the layer that `order` ranks first. Unranked ones follow by number."""
    ranked = dict.fromkeys([*(expert for own, expert in order if own == layer), *range(experts)])
    return np.isin(np.arange(experts), list(ranked)[:count])


def pool_array(layout: PoolLayout, number: int, device: Any) -> Array:
    return zeros_on(device, jax.ShapeDtypeStruct((layout.array_rows[number], ROW_WORDS), np.uint32))


def _owners(layout: PoolLayout, layers: Mapping[int, CachedLayer], fixed: np.ndarray, ranked: list[int]) -> np.ndarray:
    """`Directory.owner`, with the lent slots empty. `ranked` has its keys, the most used first."""
    owner = np.full(layout.slots, EMPTY, np.int32)
    for slots in layout.classes:
        fits = np.zeros(fixed.shape, bool)
        fits[[number for number, layer in layers.items() if layout.slots_for(layer.host.shape[1]) == slots]] = True
        owner[slots.fixed] = np.flatnonzero(fits & fixed)
        chosen = [key for key in ranked if fits.flat[key] and not fixed.flat[key]][: slots.size.kept]
        # Of equals the first slot is evicted first, and pages take the first slots too.
        owner[slots.evictable(1)][slots.size.kept - len(chosen) :] = chosen[::-1]
    return owner


@functools.partial(jax.jit, static_argnames="policy")
def _bookkeeping(owner: Array, slot_of: Array, place: Array, policy: Policy) -> tuple[Directory, Ranking]:
    """`place` is each expert's in the profile, from 0 for the most used, to 1 for all that have no slot."""

    def imagine(window: Array, history: Any) -> Any:
        """A policy knows only windows, so it is shown some that use fewer and fewer of the profile's experts."""
        return policy.observe(history, place < 1 - window / _IMAGINED_WINDOWS)

    layers, experts = slot_of.shape
    windows = jnp.where((place < 1).any(), _IMAGINED_WINDOWS, 0)
    history = lax.fori_loop(0, windows, imagine, policy.start(layers, experts))
    directory = dataclasses.replace(Directory.empty(layers, experts, len(owner)), owner=owner, slot_of=slot_of)
    return directory, rank(policy, history, directory.uses, owner)


def with_cache(
    pool: Pool, layers: Mapping[int, CachedLayer], layer_count: int, policy: Policy, order: Order, device: Any
) -> Pool:
    """`layers` are this pool's, by their number in the whole model, which has `layer_count` with the drafter's."""
    layout, experts = pool.layout, max(len(layer.fixed) for layer in layers.values())
    fixed = np.zeros((layer_count, experts), bool)
    for number, layer in layers.items():
        fixed[number, : len(layer.fixed)] = layer.fixed
    ranked = [layer * experts + expert for layer, expert in order]
    owner = _owners(layout, layers, fixed, ranked)
    slot_of = np.full(fixed.shape, -1, np.int32)
    slot_of.flat[owner[owner >= 0]] = np.flatnonzero(owner >= 0)
    host_row = np.where(fixed, -1, np.cumsum(~fixed, 1) - 1).astype(np.int32)

    def fill(memory: Stacked, source: Array, slots: np.ndarray, implementation: Implementation) -> Stacked:
        """`slots` has one for each row of `source`, or -1."""
        rows, words = np.flatnonzero(slots >= 0), source.shape[1]
        moves = np.full((len(slots) + 1, 2), -1, np.int32)
        with jax.default_device(device):
            moves[: len(rows), 0], moves[: len(rows), 1] = rows, layout.slots_for(words).row_of(slots)[rows]
        return jax.block_until_ready(_copy_in_place(source, memory, moves, words=words, implementation=implementation))

    memory = pool.memory
    for number, layer in layers.items():
        if fixed[number].any():
            memory = fill(memory, layer.read_fixed(), slot_of[number, fixed[number]], layer.implementation)
        if (slot_of[number, ~fixed[number]] >= 0).any():
            memory = fill(memory, layer.host, slot_of[number, ~fixed[number]], layer.implementation)

    held = [key for key in ranked if slot_of.flat[key] >= 0]
    place = np.ones(fixed.shape, np.float32)
    place.flat[held] = np.arange(len(held)) / max(1, len(held))
    directory, ranking = _bookkeeping(*send((owner, slot_of, place), device), policy=policy)
    return Pool(
        memory, layout, ExpertCache(directory, ranking, policy, send(host_row, device) if fixed.any() else None)
    )
