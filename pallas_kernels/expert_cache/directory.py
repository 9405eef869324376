"""Which expert is in which slot, and the choice of slots for a window's misses."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.layout import Slots
from pallas_kernels.expert_cache.ranking import MOST_URGENT, LaterUrgency
from pallas_kernels.routing import ELSEWHERE
from pallas_kernels.simt import Implementation

_THREADS = 1024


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


def _choose_victims(memory: SimpleNamespace, candidates: slice, clock: Array, count: Array) -> None:
    """Write the `count` most urgent slots to `memory.victims`. Each thread holds every 1024th candidate."""
    thread = simt.thread_index()
    warp, lane = simt.divide(thread, simt.WARP)
    numbers = [first + thread for first in range(candidates.start, candidates.stop, _THREADS)]
    loaded = [
        [
            simt.load_one(table, number, mask=number < candidates.stop)
            for table in (memory.urgency, memory.directory.stamp)
        ]
        for number in numbers
    ]
    urgencies = [
        jnp.where((number < candidates.stop) & (stamp != clock), urgency, -1)
        for number, (urgency, stamp) in zip(numbers, loaded, strict=True)
    ]

    def own_best(urgencies: list[Array]) -> list[Array]:
        best = [urgencies[0], numbers[0]]
        for urgency, number in zip(urgencies[1:], numbers[1:], strict=True):
            best = [jnp.maximum(urgency, best[0]), jnp.where(urgency > best[0], number, best[1])]
        return best

    def in_warp(urgency: Array, number: Array) -> list[Array]:
        most = simt.warp_max(urgency)
        return [most, -simt.warp_max(jnp.where(urgency == most, -number, -MOST_URGENT))]

    def take(turn: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        urgencies, warp_best = carry
        simt.store(memory.best, turn & 1, warp, values=warp_best, mask=lane == 0)
        simt.barrier()
        _, victim = in_warp(*simt.load(memory.best, turn & 1, lane, words=2))
        simt.store(memory.victims, turn, values=[victim], mask=thread == 0)

        def without_victim() -> tuple[list[Array], list[Array]]:
            left = [jnp.where(number == victim, -1, each) for number, each in zip(numbers, urgencies, strict=True)]
            return left, in_warp(*own_best(left))

        return lax.cond(warp_best[1] == victim, without_victim, lambda: carry)

    lax.fori_loop(0, count, take, (urgencies, in_warp(*own_best(urgencies))))


def _assign_slots(memory: SimpleNamespace, slots: Slots, candidates: slice) -> None:
    """One block, with a thread for each expert and for each group. The link waits for it, so it loads early."""
    directory, thread = memory.directory, simt.thread_index()
    count, layer, clock = directory.slot_of.shape[1], simt.load_one(memory.layer), simt.load_one(directory.clock)
    listed, is_expert = thread < memory.experts.shape[0], thread < count
    own = jnp.where(listed, simt.load_one(memory.experts, thread, mask=listed), -1)

    def of_expert(table: simt.Buffer) -> Array:
        return simt.load_one(table, layer, thread, mask=is_expert)

    slot, uses = jnp.where(is_expert, of_expert(directory.slot_of), -1), of_expert(directory.uses)
    later = LaterUrgency(*map(of_expert, memory.later))
    hits_so_far, misses_so_far = simt.load(directory.traffic, layer, words=2, mask=thread == 0)
    simt.store(memory.wanted, thread, values=[0])
    simt.barrier()
    simt.atomic_increment(memory.wanted, own, own >= 0)
    simt.barrier()
    wanted = simt.load_one(memory.wanted, thread) > 0
    hit, missed = wanted & (slot >= 0), wanted & (slot < 0)
    simt.store(memory.urgency, slot, values=[jnp.where(hit, later.if_used, later.if_unused)], mask=slot >= 0)
    simt.store(directory.uses, layer, thread, values=[uses + 1], mask=wanted)
    simt.store(directory.stamp, slot, values=[clock], mask=hit)
    before, total = simt.block_scan(jnp.where(missed, 1, 0) + jnp.where(hit, 1 << 16, 0), memory.scratch)
    turn, misses = before & 0xFFFF, total & 0xFFFF

    simt.when(misses > 0)(lambda: _choose_victims(memory, candidates, clock, misses))
    simt.barrier()
    slot = jnp.where(missed, simt.load_one(memory.victims, turn, mask=missed), slot)
    evicted, row = simt.load_one(directory.owner, slot, mask=missed), slots.row_of(slot)
    simt.store(memory.moves, turn, values=[thread, row], mask=missed)
    simt.store(memory.moves, thread + 1, values=[jnp.int32(-1)] * 2, mask=listed & (thread + 1 >= misses))
    simt.store(memory.rows, thread, values=[jnp.where(missed, ELSEWHERE, row), jnp.where(missed, row, ELSEWHERE)])
    simt.barrier()
    for out, found in zip(memory.by_kind, simt.load(memory.rows, own, words=2, mask=own >= 0), strict=True):
        simt.store(out, thread, values=[jnp.where(own >= 0, found, -1)], mask=listed)

    simt.store(directory.slot_of, 0, evicted, values=[jnp.int32(-1)], mask=missed & (evicted >= 0))
    simt.store(directory.slot_of, layer, thread, values=[slot], mask=missed)
    simt.store(directory.owner, slot, values=[layer * count + thread], mask=missed)
    simt.store(directory.stamp, slot, values=[clock], mask=missed)
    simt.store(memory.urgency, slot, values=[later.if_used], mask=missed)

    @simt.when(thread == 0)
    def _() -> None:
        simt.store(directory.traffic, layer, values=[hits_so_far + (total >> 16), misses_so_far + misses])
        simt.store(directory.clock, values=[clock + 1])
        simt.store(memory.moves, values=[jnp.int32(-1)] * 2, mask=misses == 0)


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
    if max(count := directory.slot_of.shape[1], experts.size) > _THREADS:
        raise ValueError(f"the kernel takes at most {_THREADS} experts and groups, not {count} and {experts.size}")
    integers: Any = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    done = simt.launch(
        functools.partial(_assign_slots, slots=slots, candidates=candidates),
        "assign_slots",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"layer": layer.reshape(1), "experts": experts.reshape(-1), "later": later},
        state={"directory": directory, "urgency": urgency},
        outputs={"by_kind": [integers((experts.size,))] * 2, "moves": integers((experts.size + 1, 2))},
        shared={
            "wanted": integers((_THREADS,)),
            "victims": integers((_THREADS,)),
            "rows": integers((_THREADS, 2)),
            "scratch": integers((simt.WARP,)),
            "best": integers((2, simt.WARP, 2)),
        },
    )
    hit_rows, missed_rows = (each.reshape(experts.shape) for each in done.by_kind)
    return Assignment(done.directory, done.urgency, hit_rows, missed_rows, done.moves)
