"""A cache of experts in a device's pool that a step keeps up by itself, with no help from the host.

This package is the mechanism: slots, their directory, and copies. Which expert goes is a `Policy`'s choice.
Below it, host RAM holds all experts of a layer in an array, or some of them in an `Arena` (`ram_level.py`).
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import asking
from pallas_kernels.expert_cache.arrival import Arrival, copy_alone
from pallas_kernels.expert_cache.assigning import Level
from pallas_kernels.expert_cache.copies import gather_experts
from pallas_kernels.expert_cache.directory import Assignment, Directory, assign_slots, wanted_mask
from pallas_kernels.expert_cache.exchange import exchange
from pallas_kernels.expert_cache.layout import PoolLayout, SizeClass
from pallas_kernels.expert_cache.ram_level import Arena, RamLevel
from pallas_kernels.expert_cache.ranking import LaterUrgency, Policy, Ranking, rank_again, urgency_of_slots
from pallas_kernels.simt import Implementation, Mapped, Stacked

__all__ = ["Arena", "Directory", "ExpertCache", "Policy", "Pool", "PoolLayout", "RamLevel", "SizeClass", "wanted_mask"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertCache:
    """Which experts the pool's slots hold, and which are to go first."""

    directory: Directory
    ranking: Ranking
    policy: Policy = field(metadata={"static": True})
    ram: RamLevel | None = None  # if host RAM holds only some experts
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

    def only_pages(self) -> "Pool":
        return Pool(Stacked((self.paged_memory,)), self.layout)

    def with_cache(self, **changes: Any) -> "Pool":
        return replace(self, cache=replace(self.cache, **changes))


def _after(pool: Pool, assigned: Assignment) -> Pool:
    return pool.with_cache(directory=assigned.directory, ranking=pool.cache.ranking._replace(urgency=assigned.urgency))


def look_up(
    pool: Pool, words: int, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[Pool, Assignment]:
    """Give slots to a window's experts, of so many words each. An offline replay needs no more."""
    directory, ranking, slots = pool.cache.directory, pool.cache.ranking, pool.layout.slots_for(words)
    candidates = slots.within(len(pool.memory.parts))
    assigned = assign_slots(
        directory, ranking.urgency, ranking.later, layer, experts, slots, candidates, implementation=implementation
    )
    return _after(pool, assigned), assigned


def _look_up_in_ram(
    pool: Pool, words: int, layer: Array, experts: Array, later: LaterUrgency, *, implementation: Implementation
) -> tuple[Pool, Array, Array]:
    """Give slots in the arena to those of `experts` that neither level holds.

    Also returns the reads from disk that will fill them, and the arena's row for each expert of the layer.
    """
    level, on_device = pool.cache.ram, pool.cache.directory.slot_of[layer][experts] >= 0
    slots, wanted = level.slots_below(pool.layout.slots_for(words)), jnp.where(on_device, -1, experts)
    assigned = assign_slots(
        level.directory, level.urgency, later, layer, wanted, slots, slots.within(1), implementation=implementation
    )
    level = replace(level, directory=assigned.directory, urgency=assigned.urgency)
    return pool.with_cache(ram=level), assigned.moves, slots.row_of(level.directory.slot_of[layer])


class Exchange(NamedTuple):
    pool: Pool
    assigned: Assignment  # on the device
    reads: Array  # from disk, as `asking.post` takes them. They come first.
    swaps: Array  # between the arena and the pool, as `copy_experts` takes them


def look_up_in_both(pool: Pool, words: int, layer: Array, experts: Array) -> Exchange:
    """`look_up`, with a RAM level: each expert that the device evicts takes the place there of the one that it gets."""
    before, later = pool.cache, pool.cache.ranking.later
    pool, reads, rows = _look_up_in_ram(pool, words, layer, experts, later, implementation="reference")
    pool, assigned = look_up(pool, words, layer, experts, implementation="reference")
    missed, targets = assigned.moves.T
    taken, level = assigned.directory.slot_of[layer, missed], pool.cache.ram
    vacated = jnp.where(missed >= 0, level.directory.slot_of[layer, missed], -1)
    evicted = before.directory.owner[taken]
    has_had_its_turn = evicted // later.if_unused.shape[1] == layer
    urgency = jnp.where(has_had_its_turn, later.if_unused.reshape(-1)[evicted], before.ranking.urgency[taken])
    swaps = jnp.stack([jnp.where(missed >= 0, rows[missed], -1), targets], 1)
    return Exchange(pool.with_cache(ram=level.with_new_owners(vacated, evicted, urgency)), assigned, reads, swaps)


def begin_fetch(
    pool: Pool, host: Array | Arena, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[Pool, Assignment, Arrival]:
    """All of `fetch` but its copies."""
    words = host.shape[1]
    if not isinstance(host, Arena):
        pool, assigned = look_up(pool, words, layer, experts, implementation=implementation)
        return pool, assigned, Arrival(host, pool.memory, assigned.moves, range(words))
    cache, slots = pool.cache, pool.layout.slots_for(words)
    if implementation == "reference":
        pool, assigned, reads, swaps = look_up_in_both(pool, words, layer, experts)
        swaps, awaited = swaps + asking.ask_reference(host, layer, reads, of_step=True), None
    else:
        device, candidates = Level(cache.directory, cache.ranking.urgency), slots.within(len(pool.memory.parts))
        request = cache.ranking.later, layer, experts
        assigned, ram, awaited = exchange(
            device, cache.ram, host, *request, slots, candidates, implementation=implementation
        )
        pool, swaps = _after(pool, assigned).with_cache(ram=ram), assigned.moves
    whole_slot = slots.size.words  # the evicted expert may be larger than this layer's
    return pool, assigned, Arrival(host.memory, pool.memory, swaps, range(whole_slot), swap=True, awaited=awaited)


def end_window(cache: ExpertCache) -> ExpertCache:
    """Let the policy see the window whose layers have all fetched."""
    ranking, ram = rank_again(cache.policy, cache.ranking, cache.directory.uses, cache.directory.owner), cache.ram
    if ram:
        ram = replace(ram, urgency=urgency_of_slots(cache.policy, ranking.history, ram.directory.owner))
    return replace(cache, ranking=ranking, ram=ram)


@functools.partial(jax.jit, static_argnames="implementation")
def fetch(
    pool: Pool, host: Array | Arena, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[Pool, Array]:
    """Bring a window's experts (int32 of any shape, -1 for none) in from `host` [experts, words].

    Returns their first rows in the pool. It must have room for all of them at once: none of them is then a victim.
    """
    pool, assigned, due = begin_fetch(pool, host, layer, experts, implementation=implementation)
    memory = copy_alone(due, implementation=implementation)
    return replace(pool, memory=memory), assigned.rows


class Located(NamedTuple):
    """Where the experts are that a prompt chunk wants of one layer."""

    host: Array | Arena
    sources: Array  # as `gather_experts` takes them, of those in the pool or in RAM
    late_rows: Array | None = None  # the arena's, of those that the disk is still reading; -1 for the others

    @property
    def memory(self) -> Array | Mapped:
        return self.host.memory if isinstance(self.host, Arena) else self.host

    def gather_late(self, pool: Pool, pool_rows: Array, into: Array, *, implementation: Implementation) -> Array:
        """Wait for the disk. Then copy in the experts that it has read, and any that have `pool_rows`."""
        assert isinstance(self.host, Arena) and self.late_rows is not None
        late_rows = self.late_rows + asking.wait_after(self.host, into, implementation=implementation)
        sources, words = jnp.stack([pool_rows, late_rows], 1), self.host.shape[1]
        return gather_experts(pool.memory, self.memory, sources, words, into, implementation=implementation)

    def gather(self, pool: Pool, into: Array | None = None, *, implementation: Implementation) -> Array:
        """All of them. The others cross the link while the disk reads."""
        words = self.host.shape[1]
        staged = gather_experts(pool.memory, self.memory, self.sources, words, into, implementation=implementation)
        if self.late_rows is None:
            return staged
        return self.gather_late(pool, jnp.full_like(self.late_rows, -1), staged, implementation=implementation)


def locate(
    pool: Pool, host: Array | Arena, layer: Array, wanted: Array, *, implementation: Implementation
) -> tuple[Pool, Located]:
    """For a prompt chunk. The disk begins to read the experts that are `wanted` and that neither level holds."""
    numbers = jnp.arange(len(wanted), dtype=jnp.int32)
    slot_of = pool.cache.directory.slot_of[layer, : len(wanted)]
    in_pool = pool.layout.slots_for(host.shape[1]).row_of(jnp.where(wanted, slot_of, -1))
    if not isinstance(host, Arena):
        return pool, Located(host, jnp.stack([in_pool, jnp.where(wanted & (slot_of < 0), numbers, -1)], 1))

    # A prompt's use counts for nothing. So each layer's reads replace the last one's, and not what decoding uses.
    unused = pool.cache.ranking.later.if_unused
    experts, later = jnp.where(wanted, numbers, -1), LaterUrgency(unused, unused)
    pool, reads, rows = _look_up_in_ram(pool, host.shape[1], layer, experts, later, implementation=implementation)
    asked = asking.ask(host, layer, reads, implementation=implementation)
    rows = jnp.where(wanted & (slot_of < 0), rows[: len(wanted)] + asked, -1)
    if implementation == "reference":  # it has waited
        return pool, Located(host, jnp.stack([in_pool, rows], 1))
    is_late = wanted_mask(reads[:, 0], len(wanted))
    return pool, Located(host, jnp.stack([in_pool, jnp.where(is_late, -1, rows)], 1), jnp.where(is_late, rows, -1))


@functools.partial(jax.jit, static_argnames="implementation")
def stage(
    pool: Pool, host: Array | Arena, layer: Array, wanted: Array, *, implementation: Implementation
) -> tuple[Pool, Array]:
    """The experts that a prompt chunk has `wanted`, in an array [experts, words or more]. Other rows are undefined."""
    if pool.cache.staged is not None:
        return pool, pool.cache.staged
    if implementation == "reference" and not isinstance(host, Arena):
        return pool, jnp.asarray(host)  # XLA reads host memory in place
    pool, located = locate(pool, host, layer, wanted, implementation=implementation)
    return pool, located.gather(pool, implementation=implementation)
