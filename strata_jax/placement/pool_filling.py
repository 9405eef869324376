"""A pool as it starts. Its slots have the experts that a profile ranks first."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.expert_cache import Arena, Directory, ExpertCache, Policy, Pool, PoolLayout, RamLevel
from pallas_kernels.expert_cache.copies import copy_experts
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.expert_cache.ranking import EMPTY, Ranking, rank
from pallas_kernels.simt import Implementation
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.arena import HostArena
from strata_jax.placement.expert_profile import Order

_IMAGINED_WINDOWS = 8

_copy_in_place = jax.jit(copy_experts, static_argnames=("words", "implementation"), donate_argnums=1)


class CachedLayer(NamedTuple):
    """Where one layer's experts come from."""

    host: Array | Arena
    experts: int
    implementation: Implementation


def pool_array(layout: PoolLayout, number: int, device: Any) -> Array:
    return zeros_on(device, jax.ShapeDtypeStruct((layout.array_rows[number], ROW_WORDS), np.uint32))


def _owners(layout: PoolLayout, layers: Mapping[int, CachedLayer], experts: int, order: Order) -> np.ndarray:
    """`Directory.owner`, with the lent slots empty."""
    owner = np.full(layout.slots, EMPTY, np.int32)
    for slots in layout.classes:
        own = {number for number, layer in layers.items() if layout.slots_for(layer.host.shape[1]) == slots}
        chosen = [layer * experts + expert for layer, expert in order if layer in own][: slots.size.kept]
        # Of equals the first slot is evicted first, and pages take the first slots too.
        owner[slots.within(1)][slots.size.kept - len(chosen) :] = chosen[::-1]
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


def _fill(pool: Pool, number: int, layer: CachedLayer, slot_of: np.ndarray, arena: HostArena | None) -> Pool:
    """Copy in the experts of one layer that have slots."""
    experts, words = np.flatnonzero(slot_of >= 0), layer.host.shape[1]
    slots, moves = pool.layout.slots_for(words), np.full((len(slot_of) + 1, 2), -1, np.int32)
    moves[: len(experts), 0] = arena.pass_through(number, experts.tolist(), slots.size.words) if arena else experts
    with jax.default_device(pool.paged_memory.device):
        moves[: len(experts), 1] = slots.row_of(slot_of)[experts]
    source = arena.memory if arena else layer.host
    memory = _copy_in_place(source, pool.memory, moves, words=words, implementation=layer.implementation)
    return dataclasses.replace(pool, memory=jax.block_until_ready(memory))


def with_cache(
    pool: Pool,
    layers: Mapping[int, CachedLayer],
    layer_count: int,
    policy: Policy,
    order: Order,
    arena: HostArena | None,
) -> Pool:
    """`layers` are this pool's, by their number in the whole model, which has `layer_count` with the drafter's."""
    device, experts = pool.paged_memory.device, max(layer.experts for layer in layers.values())
    owner = _owners(pool.layout, layers, experts, order)
    slot_of = np.full((layer_count, experts), -1, np.int32)
    slot_of.flat[owner[owner >= 0]] = np.flatnonzero(owner >= 0)
    jax.block_until_ready(pool)  # and so for earlier programs, which may still be using the arena
    for number, layer in layers.items():
        if (slot_of[number] >= 0).any():
            pool = _fill(pool, number, layer, slot_of[number], arena)

    held = [layer * experts + expert for layer, expert in order if slot_of[layer, expert] >= 0]
    place = np.ones(slot_of.shape, np.float32)
    place.flat[held] = np.arange(len(held)) / max(1, len(held))
    directory, ranking = _bookkeeping(*send((owner, slot_of, place), device), policy=policy)
    with jax.default_device(device):
        ram = send(RamLevel.empty(layer_count, experts, arena.layout), device) if arena else None
    return dataclasses.replace(pool, cache=ExpertCache(directory, ranking, policy, ram))
