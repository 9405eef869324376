"""A cache of experts in device memory that a step keeps up by itself, with no help from the host.

This package is the mechanism: slots, their directory, and copies. Which expert goes is a `Policy`'s choice.
"""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache.copies import copy_experts, gather_experts
from pallas_kernels.expert_cache.directory import Assignment, Directory, Tables, assign_slots, wanted_mask
from pallas_kernels.expert_cache.layout import PoolLayout, SizeClass
from pallas_kernels.expert_cache.ranking import MOST_URGENT, Policy, Ranking, rank_again
from pallas_kernels.simt import Implementation, Stacked


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertCache:
    """With only its first two fields, a slot is a row of the pool, and the least recently used is evicted."""

    pool: Any  # [rows, words]. `Stacked` while it has the slots that prompts borrow.
    directory: Directory
    layout: PoolLayout | None = field(default=None, metadata={"static": True})
    policy: Policy | None = field(default=None, metadata={"static": True})
    ranking: Ranking | None = None
    host_row: Array | None = None  # int32[layers, experts], if host RAM holds only some; -1 for the others
    staged: Array | None = None  # the experts of the layer that a prompt chunk is in, if they were copied ahead


def _layout(cache: ExpertCache) -> PoolLayout:
    slots, words = cache.pool.shape
    return cache.layout or PoolLayout((SizeClass(words, fixed=0, kept=slots, lent=0),))


def look_up(
    cache: ExpertCache, words: int, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[ExpertCache, Assignment]:
    """All of `fetch` but its copies, for experts of so many words. An offline replay needs no more."""
    directory, ranking, slots = cache.directory, cache.ranking, _layout(cache).slots_for(words)
    candidates = slice(slots.kept.start, (slots.lent if isinstance(cache.pool, Stacked) else slots.kept).stop)
    urgency = ranking.urgency if ranking else (directory.clock - directory.stamp) & MOST_URGENT
    tables = Tables(ranking.later if ranking else None, cache.host_row)
    assigned = assign_slots(
        directory, urgency, tables, layer, experts, slots, candidates, implementation=implementation
    )
    ranking = ranking and ranking._replace(urgency=assigned.urgency)
    return dataclasses.replace(cache, directory=assigned.directory, ranking=ranking), assigned


def end_window(cache: ExpertCache) -> ExpertCache:
    """Let the policy see the window whose layers have all fetched."""
    if cache.policy is None or cache.ranking is None:
        return cache
    ranking = rank_again(cache.policy, cache.ranking, cache.directory.uses, cache.directory.owner)
    return dataclasses.replace(cache, ranking=ranking)


@functools.partial(jax.jit, static_argnames="implementation")
def fetch(
    cache: ExpertCache, host: Array, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[ExpertCache, Array]:
    """Bring a window's experts (int32 of any shape, -1 for none) in from `host` [experts, words].

    Returns their first rows in the pool. It must have room for all of them at once: none of them is then a victim.
    """
    cache, assigned = look_up(cache, host.shape[1], layer, experts, implementation=implementation)
    pool = copy_experts(host, cache.pool, assigned.moves, host.shape[1], implementation=implementation)
    return dataclasses.replace(cache, pool=pool), assigned.rows


def sources(cache: ExpertCache, words: int, layer: Array | int, wanted: Array | bool) -> Array:
    """int32[experts, 2]: each wanted expert's row in the pool, or else its row in host RAM. The rest is -1."""
    slot_of = cache.directory.slot_of[layer]
    in_pool = _layout(cache).slots_for(words).row_of(jnp.where(wanted, slot_of, -1))
    in_host = jnp.arange(len(slot_of)) if cache.host_row is None else cache.host_row[layer]
    return jnp.stack([in_pool, jnp.where(wanted & (slot_of < 0), in_host, -1)], 1)


@functools.partial(jax.jit, static_argnames="implementation")
def stage(cache: ExpertCache, host: Array, layer: Array, experts: Array, *, implementation: Implementation) -> Array:
    """A prompt chunk's experts in an array [experts, words or more], whose other rows are undefined."""
    if cache.staged is not None:
        return cache.staged
    if implementation == "reference" and cache.host_row is None:
        return jnp.asarray(host)  # XLA reads host memory in place
    wanted = wanted_mask(experts, cache.directory.slot_of.shape[1])
    return gather_experts(cache.pool, host, sources(cache, host.shape[1], layer, wanted), implementation=implementation)


def lend(cache: ExpertCache, *, implementation: Implementation) -> ExpertCache:
    """The cache without the second part of its pool. An expert there that is worth more than a kept one replaces it."""
    assert cache.ranking is not None
    directory, kept_part = cache.directory, cache.pool.first
    owner, urgency, nowhere = directory.owner, cache.ranking.urgency, directory.slot_of.size + len(directory.owner)
    for slots in _layout(cache).classes:
        if not (pairs := min(slots.size.kept, slots.size.lent)):
            continue
        best_lent = slots.lent.start + jnp.argsort(urgency[slots.lent])[:pairs]
        worst_kept = slots.kept.start + jnp.argsort(-urgency[slots.kept])[:pairs]
        moved = urgency[best_lent] < urgency[worst_kept]
        rows = jnp.stack([slots.row_of(best_lent) - len(kept_part), slots.row_of(worst_kept)], 1)
        moves = jnp.pad(jnp.where(moved[:, None], rows, -1), ((0, 1), (0, 0)), constant_values=-1)
        kept_part = copy_experts(cache.pool.second, kept_part, moves, slots.size.words, implementation=implementation)
        target = jnp.where(moved, worst_kept, nowhere)
        owner = owner.at[target].set(owner[best_lent], mode="drop").at[slots.lent].set(-1)
        urgency = urgency.at[target].set(urgency[best_lent], mode="drop").at[slots.lent].set(MOST_URGENT)
    slot_of = jnp.full(directory.slot_of.size, -1, jnp.int32)
    slot_of = slot_of.at[jnp.where(owner < 0, nowhere, owner)].set(jnp.arange(len(owner)), mode="drop")
    directory = dataclasses.replace(directory, slot_of=slot_of.reshape(directory.slot_of.shape), owner=owner)
    ranking = cache.ranking._replace(urgency=urgency)
    return dataclasses.replace(cache, pool=kept_part, directory=directory, ranking=ranking)
