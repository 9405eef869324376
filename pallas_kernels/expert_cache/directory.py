"""Which expert is in which slot, and the choice of slots for a window's misses."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache import assigning
from pallas_kernels.expert_cache.assigning import Level
from pallas_kernels.expert_cache.layout import Slots
from pallas_kernels.expert_cache.ranking import LaterUrgency
from pallas_kernels.routing import ELSEWHERE
from pallas_kernels.simt import Implementation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Directory:
    slot_of: Array  # int32[layers, experts], -1 if absent
    owner: Array  # int32[slots]: layer * experts + expert, or `EMPTY` or `UNDER_PAGE`
    stamp: Array  # int32[slots]: the clock at the last use
    uses: Array  # int32[layers, experts]: windows that wanted each
    clock: Array  # int32[1]: ticks once for each layer of each window
    traffic: Array  # int32[layers, 2]: hits and misses

    @classmethod
    def empty(cls, layers: int, experts: int, slots: int) -> "Directory":
        full = functools.partial(jnp.full, dtype=jnp.int32)
        return cls(
            slot_of=full((layers, experts), -1),
            owner=full(slots, -1),
            stamp=full(slots, -1),
            uses=full((layers, experts), 0),
            clock=full(1, 0),
            traffic=full((layers, 2), 0),
        )


class Assignment(NamedTuple):
    directory: Directory
    urgency: Array
    # int32, like the experts asked for: where each begins in the pool. -1 for none, and `ELSEWHERE` in the other list.
    hit_rows: Array
    missed_rows: Array
    moves: Array  # int32[any, 2]: a missed expert and its first row in the pool; then rows of -1, at least one

    @property
    def rows(self) -> Array:
        return jnp.maximum(self.hit_rows, self.missed_rows)


def wanted_mask(experts: Array, count: int) -> Array:
    """bool[count], from ids of any shape."""
    return (experts.reshape(-1, 1) == jnp.arange(count)).any(0)


def _reference(
    old: Directory, urgency: Array, later: LaterUrgency, layer: Array, experts: Array, slots: Slots, candidates: slice
) -> Assignment:
    count, nowhere = old.slot_of.shape[1], old.slot_of.size + len(old.owner)
    wanted, present = wanted_mask(experts, count), old.slot_of[layer] >= 0
    hit, missed = wanted & present, wanted & ~present
    stamp = old.stamp.at[jnp.where(hit, old.slot_of[layer], nowhere)].set(old.clock[0], mode="drop")

    def with_urgency(urgency: Array, slots: Array, values: Array) -> Array:
        return urgency.at[jnp.where(slots < 0, nowhere, slots)].set(values, mode="drop")

    urgency = with_urgency(urgency, old.slot_of[layer], later.if_unused[layer])
    most = min(experts.size, count, candidates.stop - candidates.start)
    victim = candidates.start + lax.top_k(jnp.where(stamp == old.clock, -1, urgency)[candidates], most)[1]
    expert = jnp.argsort(~missed, stable=True)[:most]
    brings = missed[expert]

    def put(table: Array, places: Array, values: Any) -> Array:
        return table.at[jnp.where(brings & (places >= 0), places, nowhere)].set(values, mode="drop")

    key = layer * count + expert
    slot_of = put(put(old.slot_of.reshape(-1), old.owner[victim], -1), key, victim).reshape(old.slot_of.shape)
    directory = Directory(
        slot_of=slot_of,
        owner=put(old.owner, victim, key),
        stamp=put(stamp, victim, old.clock[0]),
        uses=old.uses.at[layer].add(wanted),
        clock=old.clock + 1,
        traffic=old.traffic.at[layer].add(jnp.stack([hit.sum(), missed.sum()])),
    )
    urgency = with_urgency(urgency, jnp.where(wanted, slot_of[layer], -1), later.if_used[layer])
    moves = jnp.where(brings[:, None], jnp.stack([expert, slots.row_of(victim)], 1), -1)
    rows = slots.row_of(jnp.where(experts < 0, -1, slot_of[layer][experts]))
    hit_rows, missed_rows = (jnp.where((experts >= 0) & other[experts], ELSEWHERE, rows) for other in (missed, hit))
    return Assignment(directory, urgency, hit_rows, missed_rows, jnp.pad(moves, ((0, 1), (0, 0)), constant_values=-1))


def _assign_slots(memory: SimpleNamespace, slots: Slots, candidates: slice) -> None:
    request = assigning.load_request(memory)
    entry = assigning.load_entry(memory.level, request.layer)
    taken = assigning.take_slots(memory, memory.level, entry, request, assigning.is_wanted(memory, request), candidates)
    row = slots.row_of(taken.slot)
    assigning.list_moves(memory.moves, taken, simt.thread_index(), row)
    assigning.list_rows(memory, request, taken.missed, row)


def assign_slots(
    directory: Directory,
    urgency: Array,
    later: LaterUrgency,
    layer: Array,
    experts: Array,
    slots: Slots,
    candidates: slice,
    *,
    implementation: Implementation,
) -> Assignment:
    """Give each missed expert the most urgent of the `candidates` that this layer does not need now."""
    if implementation == "reference":
        return _reference(directory, urgency, later, layer, experts, slots, candidates)
    done = assigning.launch(
        functools.partial(_assign_slots, slots=slots, candidates=candidates),
        "assign_slots",
        implementation,
        layer=layer,
        experts=experts,
        later=later,
        levels={"level": Level(directory, urgency)},
        move_lists=["moves"],
    )
    hit_rows, missed_rows = done.by_kind
    return Assignment(done.level.directory, done.level.urgency, hit_rows, missed_rows, done.moves)
