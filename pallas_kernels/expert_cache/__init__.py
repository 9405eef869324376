"""A cache of experts in a device's pool that a step keeps up by itself, with no help from the host.

This package is the mechanism: slots, their directory, and copies. Which expert goes is a `Policy`'s choice.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache.copies import copy_experts, gather_experts
from pallas_kernels.expert_cache.directory import Assignment, Directory, Tables, assign_slots, wanted_mask
from pallas_kernels.expert_cache.layout import PoolLayout, SizeClass
from pallas_kernels.expert_cache.ranking import EMPTY, MOST_URGENT, UNDER_PAGE, Policy, Ranking, rank_again
from pallas_kernels.simt import Implementation, Stacked

__all__ = ["Directory", "ExpertCache", "Policy", "Pool", "PoolLayout", "SizeClass", "wanted_mask"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertCache:
    """Which experts the pool's slots hold, and which are to go first."""

    directory: Directory
    ranking: Ranking
    policy: Policy = field(metadata={"static": True})
    host_row: Array | None = None  # int32[layers, experts], if host RAM holds only some; -1 for the others
    staged: Array | None = None  # the experts of the layer that a prompt chunk is in, if they were copied ahead
    bypassed: bool = field(default=False, metadata={"static": True})  # by a prompt that is read in windows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pool:
    """The memory of one device that K/V pages, expert slots and a prompt's workspace share."""

    memory: Stacked  # the arrays of `layout`, less those that a prompt has borrowed
    layout: PoolLayout = field(metadata={"static": True})
    cache: Any = None  # an `ExpertCache`, unless all experts are on the device

    @property
    def paged_memory(self) -> Array:
        return self.memory.parts[0]

    def with_paged_memory(self, memory: Array) -> "Pool":
        return replace(self, memory=Stacked((memory, *self.memory.parts[1:])))

    def with_cache(self, **changes: Any) -> "Pool":
        return replace(self, cache=replace(self.cache, **changes))


def look_up(
    pool: Pool, words: int, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[Pool, Assignment]:
    """All of `fetch` but its copies, for experts of so many words. An offline replay needs no more."""
    directory, ranking, slots = pool.cache.directory, pool.cache.ranking, pool.layout.slots_for(words)
    candidates, tables = slots.evictable(len(pool.memory.parts)), Tables(ranking.later, pool.cache.host_row)
    assigned = assign_slots(
        directory, ranking.urgency, tables, layer, experts, slots, candidates, implementation=implementation
    )
    return pool.with_cache(directory=assigned.directory, ranking=ranking._replace(urgency=assigned.urgency)), assigned


def end_window(cache: ExpertCache) -> ExpertCache:
    """Let the policy see the window whose layers have all fetched."""
    return replace(cache, ranking=rank_again(cache.policy, cache.ranking, cache.directory.uses, cache.directory.owner))


@functools.partial(jax.jit, static_argnames="implementation")
def fetch(
    pool: Pool, host: Array, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[Pool, Array]:
    """Bring a window's experts (int32 of any shape, -1 for none) in from `host` [experts, words].

    Returns their first rows in the pool. It must have room for all of them at once: none of them is then a victim.
    """
    pool, assigned = look_up(pool, host.shape[1], layer, experts, implementation=implementation)
    memory = copy_experts(host, pool.memory, assigned.moves, host.shape[1], implementation=implementation)
    return replace(pool, memory=memory), assigned.rows


def sources(pool: Pool, words: int, layer: Array | int, wanted: Array) -> Array:
    """int32[experts, 2]: each wanted expert's row in the pool, or else its row in host RAM. The rest is -1."""
    slot_of, host_row = pool.cache.directory.slot_of[layer, : len(wanted)], pool.cache.host_row
    in_pool = pool.layout.slots_for(words).row_of(jnp.where(wanted, slot_of, -1))
    in_host = jnp.arange(len(slot_of)) if host_row is None else host_row[layer, : len(wanted)]
    return jnp.stack([in_pool, jnp.where(wanted & (slot_of < 0), in_host, -1)], 1)


@functools.partial(jax.jit, static_argnames="implementation")
def stage(pool: Pool, host: Array, layer: Array, wanted: Array, *, implementation: Implementation) -> Array:
    """The experts that a prompt chunk has `wanted`, in an array [experts, words or more]. Other rows are undefined."""
    if pool.cache.staged is not None:
        return pool.cache.staged
    if implementation == "reference" and pool.cache.host_row is None:
        return jnp.asarray(host)  # XLA reads host memory in place
    listed = sources(pool, host.shape[1], layer, wanted)
    return gather_experts(pool.memory, host, listed, host.shape[1], implementation=implementation)


def _with_owners(cache: ExpertCache, owner: Array, urgency: Array) -> ExpertCache:
    old = cache.directory.slot_of
    slot_of = jnp.full(old.size, -1, jnp.int32)
    slot_of = slot_of.at[jnp.where(owner < 0, old.size, owner)].set(jnp.arange(len(owner)), mode="drop")
    directory = replace(cache.directory, slot_of=slot_of.reshape(old.shape), owner=owner)
    return replace(cache, directory=directory, ranking=cache.ranking._replace(urgency=urgency))


def yield_to_pages(cache: ExpertCache, under_pages: Array) -> ExpertCache:
    """The slots that bool[slots] marks lose their experts and serve no more. Those no longer marked are empty."""
    owner, freed = cache.directory.owner, cache.directory.owner == UNDER_PAGE
    owner = jnp.where(under_pages, UNDER_PAGE, jnp.where(freed, EMPTY, owner))
    urgency = jnp.where(under_pages, -1, jnp.where(freed, MOST_URGENT, cache.ranking.urgency))
    return _with_owners(cache, owner, urgency)


def lend(pool: Pool, last_array: Array, *, implementation: Implementation) -> Pool:
    """`pool` has lost its `last_array`. An expert there that is worth more than one that stays takes its slot."""
    owner, urgency, memory = pool.cache.directory.owner, pool.cache.ranking.urgency, pool.memory
    for slots in pool.layout.classes:
        staying = slots.evictable(len(memory.parts))
        leaving = slice(staying.stop, slots.evictable(len(memory.parts) + 1).stop)
        if not (pairs := min(staying.stop - staying.start, leaving.stop - leaving.start)):
            continue
        best_leaving = leaving.start + jnp.argsort(urgency[leaving])[:pairs]
        worst_staying = staying.start + jnp.argsort(-urgency[staying])[:pairs]
        moved = urgency[best_leaving] < urgency[worst_staying]
        rows = jnp.stack([slots.row_of(best_leaving) - memory.shape[0], slots.row_of(worst_staying)], 1)
        moves = jnp.pad(jnp.where(moved[:, None], rows, -1), ((0, 1), (0, 0)), constant_values=-1)
        memory = copy_experts(last_array, memory, moves, slots.size.words, implementation=implementation)
        target = jnp.where(moved, worst_staying, len(owner))
        owner = owner.at[target].set(owner[best_leaving], mode="drop").at[leaving].set(EMPTY)
        urgency = urgency.at[target].set(urgency[best_leaving], mode="drop").at[leaving].set(MOST_URGENT)
    return Pool(memory, pool.layout, _with_owners(pool.cache, owner, urgency))
