"""How slots give way between steps: to pages of K/V, and to a prompt's workspace."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import ExpertCache, Pool
from pallas_kernels.expert_cache.copies import copy_experts, copy_to_arena
from pallas_kernels.expert_cache.layout import Slots
from pallas_kernels.expert_cache.ram_level import RamLevel
from pallas_kernels.expert_cache.ranking import EMPTY, MOST_URGENT, UNDER_PAGE
from pallas_kernels.simt import Implementation, Mapped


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


class _Pairs(NamedTuple):
    """Slots whose experts must leave, the most valuable first, each beside a slot that could take its expert."""

    leaving: Array
    staying: Array
    moved: Array  # bool: whether that expert is worth more than the one in its way. These pairs come first.

    @classmethod
    def of(cls, leaving_urgency: Array, leaving: slice, staying_urgency: Array, staying: slice) -> "_Pairs":
        count = min(staying.stop - staying.start, leaving.stop - leaving.start)
        best = leaving.start + jnp.argsort(leaving_urgency[leaving])[:count]
        worst = staying.start + jnp.argsort(-staying_urgency[staying])[:count]
        return cls(best, worst, leaving_urgency[best] < staying_urgency[worst])

    def moves(self, sources: Array, targets: Array) -> Array:
        """From the pairs' rows, as `copy_experts` takes them."""
        rows = jnp.where(self.moved[:, None], jnp.stack([sources, targets], 1), -1)
        return jnp.pad(rows, ((0, 1), (0, 0)), constant_values=-1)


def _pairs_for_loan(pool: Pool, arrays: int) -> Iterator[tuple[Slots, slice, _Pairs]]:
    """For each size: its slots in the array that follows the first so many, and where their experts could go."""
    urgency = pool.cache.ranking.urgency
    for slots in pool.layout.classes:
        staying = slots.within(arrays)
        leaving = slice(staying.stop, slots.within(arrays + 1).stop)
        if leaving.stop > leaving.start:
            yield slots, leaving, _Pairs.of(urgency, leaving, urgency, staying)


def lend(pool: Pool, last_array: Array, *, implementation: Implementation) -> Pool:
    """`pool` has lost its `last_array`. An expert there that is worth more than one that stays takes its slot."""
    owner, urgency, memory = pool.cache.directory.owner, pool.cache.ranking.urgency, pool.memory
    for slots, leaving, pairs in _pairs_for_loan(pool, len(memory.parts)):
        moves = pairs.moves(slots.row_of(pairs.leaving) - memory.shape[0], slots.row_of(pairs.staying))
        memory = copy_experts(last_array, memory, moves, slots.size.words, implementation=implementation)
        target = jnp.where(pairs.moved, pairs.staying, len(owner))
        owner = owner.at[target].set(owner[pairs.leaving], mode="drop").at[leaving].set(EMPTY)
        urgency = urgency.at[target].set(urgency[pairs.leaving], mode="drop").at[leaving].set(MOST_URGENT)
    return Pool(memory, pool.layout, _with_owners(pool.cache, owner, urgency))


def lost_by_loan(pool: Pool) -> Array:
    """bool[slots]: those whose experts will leave the device if `pool` lends its last array."""
    lost = jnp.zeros(pool.layout.slots, bool)
    for _, leaving, pairs in _pairs_for_loan(pool, len(pool.memory.parts) - 1):
        lost = lost.at[leaving].set(True).at[pairs.leaving].set(~pairs.moved).at[pairs.staying].set(pairs.moved)
    return lost


def write_back(pool: Pool, arena: Mapped, lost: Array, *, implementation: Implementation) -> tuple[RamLevel, Array]:
    """Copy to RAM the experts of the slots that bool[slots] marks, each in place of one that is worth less.

    The device must then drop them. The second result only keeps XLA from dropping the copies.
    """
    owner, level, token = pool.cache.directory.owner, pool.cache.ram, jnp.int32(0)
    urgency = jnp.where(lost & (owner >= 0), pool.cache.ranking.urgency, MOST_URGENT)
    for slots in pool.layout.classes:
        below = level.slots_below(slots)
        pairs = _Pairs.of(urgency, slots.within(len(pool.memory.parts)), level.urgency, below.within(1))
        moves = pairs.moves(slots.row_of(pairs.leaving), below.row_of(pairs.staying)) + token
        token = copy_to_arena(pool.memory, arena, moves, slots.size.words, implementation=implementation)
        taken = jnp.where(pairs.moved, pairs.staying, -1)
        level = level.with_new_owners(taken, owner[pairs.leaving], urgency[pairs.leaving])
    return level, token
