"""Which expert is in which slot, and the choice of slots for a window's misses."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.layout import Slots
from pallas_kernels.expert_cache.ranking import MOST_URGENT, LaterUrgency
from pallas_kernels.simt import Implementation

_THREADS = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Directory:
    slot_of: Array  # int32[layers, experts], -1 if absent
    owner: Array  # int32[slots]: layer * experts + expert, -1 if empty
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
    rows: Array  # int32, like the experts asked for: where each begins in the pool
    moves: Array  # int32[any, 2]: a row in host RAM and its place in the pool, up to a -1


class Tables(NamedTuple):
    """What the choice of slots reads about each expert, as int32[layers, experts]."""

    later: LaterUrgency | None  # None leaves the slots' urgency as it is
    host_row: Array | None  # None if host RAM holds every expert


def wanted_mask(experts: Array, count: int) -> Array:
    """bool[count], from ids of any shape."""
    return (experts.reshape(-1, 1) == jnp.arange(count)).any(0)


def _reference(
    old: Directory, urgency: Array, tables: Tables, layer: Array, experts: Array, slots: Slots, candidates: slice
) -> Assignment:
    count, nowhere = old.slot_of.shape[1], old.slot_of.size + len(old.owner)
    wanted, present = wanted_mask(experts, count), old.slot_of[layer] >= 0
    hit, missed = wanted & present, wanted & ~present
    stamp = old.stamp.at[jnp.where(hit, old.slot_of[layer], nowhere)].set(old.clock[0], mode="drop")

    def with_urgency(urgency: Array, slots: Array, values: Array) -> Array:
        return urgency.at[jnp.where(slots < 0, nowhere, slots)].set(values, mode="drop")

    if tables.later:
        urgency = with_urgency(urgency, old.slot_of[layer], tables.later.if_unused[layer])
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
    if tables.later:
        urgency = with_urgency(urgency, jnp.where(wanted, slot_of[layer], -1), tables.later.if_used[layer])
    source = expert if tables.host_row is None else tables.host_row[layer, expert]
    moves = jnp.where(brings[:, None], jnp.stack([source, slots.row_of(victim)], 1), -1)
    rows = slots.row_of(jnp.where(experts < 0, -1, slot_of[layer][experts]))
    return Assignment(directory, urgency, rows, jnp.pad(moves, ((0, 1), (0, 0)), constant_values=-1))


def _choose_victims(memory: SimpleNamespace, candidates: slice, clock: Array, count: Array) -> Array:
    """Thread i returns the slot that is i-th in urgency. Each thread stands for every 1024th candidate."""
    thread = simt.thread_index()
    warp, lane = simt.divide(thread, simt.WARP)

    def own_next(limit: Any, after: Any) -> list[Array]:
        """The urgency and the number of this thread's first slot in line behind `after`, whose urgency is `limit`."""

        def consider(step: Array, best: list[Array]) -> list[Array]:
            number = candidates.start + step * _THREADS + thread
            exists = number < candidates.stop
            urgency = simt.load_one(memory.urgency, number, mask=exists)
            free = exists & (simt.load_one(memory.directory.stamp, number, mask=exists) != clock)
            behind = (urgency < limit) | (urgency == limit) & (number > after)
            better = free & behind & (urgency > best[0])
            return [jnp.where(better, urgency, best[0]), jnp.where(better, number, best[1])]

        steps = math.ceil((candidates.stop - candidates.start) / _THREADS)
        return lax.fori_loop(0, steps, consider, [jnp.int32(-1)] * 2)

    def in_warp(urgency: Array, number: Array) -> list[Array]:
        most = simt.warp_max(urgency)
        return [most, -simt.warp_max(jnp.where(urgency == most, -number, -MOST_URGENT))]

    def take(turn: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        own, victim = carry
        simt.store(memory.best, turn & 1, warp, values=in_warp(*own), mask=lane == 0)
        simt.barrier()
        urgency, number = in_warp(*simt.load(memory.best, turn & 1, lane, words=2))
        own = lax.cond(own[1] == number, lambda: own_next(urgency, number), lambda: own)
        return own, jnp.where(thread == turn, number, victim)

    return lax.fori_loop(0, count, take, (own_next(MOST_URGENT, -1), jnp.int32(0)))[1]


def _assign_slots(memory: SimpleNamespace, slots: Slots, candidates: slice) -> None:
    """One block, with a thread for each expert and for each group."""
    directory, tables, thread = memory.directory, memory.tables, simt.thread_index()
    count, layer, clock = directory.slot_of.shape[1], simt.load_one(memory.layer), simt.load_one(directory.clock)
    listed = thread < memory.experts.shape[0]
    own = jnp.where(listed, simt.load_one(memory.experts, thread, mask=listed), -1)
    simt.store(memory.wanted, thread, values=[0])
    simt.barrier()
    simt.atomic_increment(memory.wanted, own, own >= 0)
    simt.barrier()
    wanted = simt.load_one(memory.wanted, thread) > 0
    slot = jnp.where(thread < count, simt.load_one(directory.slot_of, layer, thread, mask=thread < count), -1)
    if tables.later:
        if_unused = simt.load_one(tables.later.if_unused, layer, thread, mask=slot >= 0)
        simt.store(memory.urgency, slot, values=[if_unused], mask=slot >= 0)
    uses = simt.load_one(directory.uses, layer, thread, mask=wanted)
    simt.store(directory.uses, layer, thread, values=[uses + 1], mask=wanted)
    hit, missed = wanted & (slot >= 0), wanted & (slot < 0)
    simt.store(directory.stamp, slot, values=[clock], mask=hit)
    before, total = simt.block_scan(jnp.where(missed, 1, 0) + jnp.where(hit, 1 << 16, 0), memory.scratch)
    misses = total & 0xFFFF
    simt.store(memory.queue, before & 0xFFFF, values=[thread], mask=missed)
    simt.barrier()

    victim, brings = _choose_victims(memory, candidates, clock, misses), thread < misses
    simt.barrier()
    expert = simt.load_one(memory.queue, thread, mask=brings)
    evicted = simt.load_one(directory.owner, victim, mask=brings)
    source = expert if tables.host_row is None else simt.load_one(tables.host_row, layer, expert, mask=brings)
    simt.store(directory.slot_of, 0, evicted, values=[jnp.int32(-1)], mask=brings & (evicted >= 0))
    simt.store(directory.slot_of, layer, expert, values=[victim], mask=brings)
    simt.store(directory.owner, victim, values=[layer * count + expert], mask=brings)
    simt.store(directory.stamp, victim, values=[clock], mask=brings)
    simt.store(memory.moves, thread, values=[source, slots.row_of(victim)], mask=brings)
    simt.barrier()
    slot = simt.load_one(directory.slot_of, layer, own, mask=own >= 0)
    simt.store(memory.rows, thread, values=[slots.row_of(jnp.where(own >= 0, slot, -1))], mask=listed)
    if tables.later:
        if_used = simt.load_one(tables.later.if_used, layer, own, mask=own >= 0)
        simt.store(memory.urgency, slot, values=[if_used], mask=own >= 0)

    @simt.when(thread == 0)
    def _() -> None:
        hits_so_far, misses_so_far = simt.load(directory.traffic, layer, words=2)
        simt.store(directory.traffic, layer, values=[hits_so_far + (total >> 16), misses_so_far + misses])
        simt.store(directory.clock, values=[clock + 1])
        simt.store(memory.moves, misses, values=[jnp.int32(-1)] * 2)


def assign_slots(
    directory: Directory,
    urgency: Array,
    tables: Tables,
    layer: Array,
    experts: Array,
    slots: Slots,
    candidates: slice,
    *,
    implementation: Implementation,
) -> Assignment:
    """Give each missed expert the most urgent of the `candidates` that this layer does not need now."""
    if implementation == "reference":
        return _reference(directory, urgency, tables, layer, experts, slots, candidates)
    if max(count := directory.slot_of.shape[1], experts.size) > _THREADS:
        raise ValueError(f"the kernel takes at most {_THREADS} experts and groups, not {count} and {experts.size}")
    integers: Any = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    done = simt.launch(
        functools.partial(_assign_slots, slots=slots, candidates=candidates),
        "assign_slots",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"layer": layer.reshape(1), "experts": experts.reshape(-1), "tables": tables},
        state={"directory": directory, "urgency": urgency},
        outputs={"rows": integers((experts.size,)), "moves": integers((experts.size + 1, 2))},
        shared={name: integers((_THREADS,)) for name in ("wanted", "queue")}
        | {"scratch": integers((simt.WARP,)), "best": integers((2, simt.WARP, 2))},
    )
    return Assignment(done.directory, done.urgency, done.rows.reshape(experts.shape), done.moves)
