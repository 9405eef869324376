"""The parts of the kernels that give slots to a layer's experts.

Such a kernel is one block, with a thread for each expert and for each group. The link waits for it, so it loads early.
"""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.expert_cache.ranking import MOST_URGENT, LaterUrgency
from pallas_kernels.routing import ELSEWHERE
from pallas_kernels.simt import Implementation

THREADS = 1024


class Level(NamedTuple):
    """What a cache knows of its slots."""

    directory: Any
    urgency: Any


class Request(NamedTuple):
    """A thread's part of what the layer asks for."""

    layer: Array
    group_expert: Array  # of the thread's group, or -1
    later: LaterUrgency  # of the thread's expert


class Entry(NamedTuple):
    """What a directory says of the thread's expert and of its layer."""

    slot: Array
    uses: Array
    clock: Array
    hits: Array  # this and the next in thread 0 alone
    misses: Array


class Taken(NamedTuple):
    """Where the thread's expert is to be."""

    slot: Array
    missed: Array
    turn: Array  # among those that are missed
    misses: Array  # of the whole block
    evicted: Array  # the slot's last owner, if it is missed
    evicted_urgency: Array


def _of_own_expert(table: simt.Buffer, layer: Array) -> Array:
    return simt.load_one(table, layer, simt.thread_index(), mask=simt.thread_index() < table.shape[1])


def _is_group(memory: SimpleNamespace) -> Array:
    return simt.thread_index() < memory.experts.shape[0]


def load_request(memory: SimpleNamespace) -> Request:
    layer, listed = simt.load_one(memory.layer), _is_group(memory)
    group_expert = jnp.where(listed, simt.load_one(memory.experts, simt.thread_index(), mask=listed), -1)
    return Request(layer, group_expert, LaterUrgency(*(_of_own_expert(table, layer) for table in memory.later)))


def load_entry(level: Level, layer: Array) -> Entry:
    directory, thread = level.directory, simt.thread_index()
    slot = jnp.where(thread < directory.slot_of.shape[1], _of_own_expert(directory.slot_of, layer), -1)
    hits, misses = simt.load(directory.traffic, layer, words=2, mask=thread == 0)
    return Entry(slot, _of_own_expert(directory.uses, layer), simt.load_one(directory.clock), hits, misses)


def is_wanted(memory: SimpleNamespace, request: Request) -> Array:
    """Whether any group has the thread's expert."""
    simt.store(memory.wanted, simt.thread_index(), values=[0])
    simt.barrier()
    simt.atomic_increment(memory.wanted, request.group_expert, request.group_expert >= 0)
    simt.barrier()
    return simt.load_one(memory.wanted, simt.thread_index()) > 0


def _choose_victims(memory: SimpleNamespace, level: Level, candidates: slice, clock: Array, count: Array) -> None:
    """Write the `count` most urgent slots to `memory.victims`. Each thread holds every 1024th candidate."""
    thread = simt.thread_index()
    warp, lane = simt.divide(thread, simt.WARP)
    numbers = [first + thread for first in range(candidates.start, candidates.stop, THREADS)]
    loaded = [
        [
            simt.load_one(table, number, mask=number < candidates.stop)
            for table in (level.urgency, level.directory.stamp)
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


def take_slots(
    memory: SimpleNamespace, level: Level, entry: Entry, request: Request, wanted: Array, candidates: slice
) -> Taken:
    """Give each missed expert the most urgent of the `candidates` that the layer does not need now."""
    directory, thread, layer, later = level.directory, simt.thread_index(), request.layer, request.later
    hit, missed = wanted & (entry.slot >= 0), wanted & (entry.slot < 0)
    simt.store(level.urgency, entry.slot, values=[jnp.where(hit, later.if_used, later.if_unused)], mask=entry.slot >= 0)
    simt.store(directory.uses, layer, thread, values=[entry.uses + 1], mask=wanted)
    simt.store(directory.stamp, entry.slot, values=[entry.clock], mask=hit)
    before, total = simt.block_scan(jnp.where(missed, 1, 0) + jnp.where(hit, 1 << 16, 0), memory.scratch)
    turn, misses, hits = before & 0xFFFF, total & 0xFFFF, total >> 16

    simt.when(misses > 0)(lambda: _choose_victims(memory, level, candidates, entry.clock, misses))
    simt.barrier()
    slot = jnp.where(missed, simt.load_one(memory.victims, turn, mask=missed), entry.slot)
    evicted, evicted_urgency = (simt.load_one(table, slot, mask=missed) for table in (directory.owner, level.urgency))

    simt.store(directory.slot_of, 0, evicted, values=[jnp.int32(-1)], mask=missed & (evicted >= 0))
    simt.store(directory.slot_of, layer, thread, values=[slot], mask=missed)
    simt.store(directory.owner, slot, values=[layer * directory.slot_of.shape[1] + thread], mask=missed)
    simt.store(directory.stamp, slot, values=[entry.clock], mask=missed)
    simt.store(level.urgency, slot, values=[later.if_used], mask=missed)
    simt.store(directory.traffic, layer, values=[entry.hits + hits, entry.misses + misses], mask=thread == 0)
    simt.store(directory.clock, values=[entry.clock + 1], mask=thread == 0)
    return Taken(slot, missed, turn, misses, evicted, evicted_urgency)


def list_moves(moves: simt.Buffer, taken: Taken, origin: Array, target: Array) -> None:
    """A row for each missed expert, and then rows of -1."""
    thread, nothing = simt.thread_index(), [jnp.int32(-1)] * 2
    simt.store(moves, taken.turn, values=[origin, target], mask=taken.missed)
    simt.store(moves, thread + 1, values=nothing, mask=(thread + 1 >= taken.misses) & (thread + 1 < moves.shape[0]))
    simt.store(moves, values=nothing, mask=(thread == 0) & (taken.misses == 0))


def list_rows(memory: SimpleNamespace, request: Request, missed: Array, row: Array) -> None:
    """Each group's row in the pool, among the hits or among the misses."""
    thread, expert = simt.thread_index(), request.group_expert
    simt.store(memory.rows, thread, values=[jnp.where(missed, ELSEWHERE, row), jnp.where(missed, row, ELSEWHERE)])
    simt.barrier()
    for out, found in zip(memory.by_kind, simt.load(memory.rows, expert, words=2, mask=expert >= 0), strict=True):
        simt.store(out, thread, values=[jnp.where(expert >= 0, found, -1)], mask=_is_group(memory))


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def launch(
    body: Callable[[SimpleNamespace], None],
    name: str,
    implementation: Implementation,
    *,
    layer: Array,
    experts: Array,
    later: LaterUrgency,
    levels: Mapping[str, Level],
    move_lists: Sequence[str],
    counts: Sequence[str] = (),
    **more_inputs: Any,
) -> SimpleNamespace:
    """Returns the `levels`, `move_lists` and `counts` by name, and `by_kind`: the rows of hits and of misses."""
    if max(count := later.if_used.shape[1], experts.size) > THREADS:
        raise ValueError(f"the kernel takes at most {THREADS} experts and groups, not {count} and {experts.size}")
    done = simt.launch(
        body,
        name,
        implementation,
        blocks=1,
        threads=THREADS,
        inputs={"layer": layer.reshape(1), "experts": experts.reshape(-1), "later": later, **more_inputs},
        state=levels,
        outputs={
            "by_kind": [_integers(experts.size)] * 2,
            **dict.fromkeys(move_lists, _integers(experts.size + 1, 2)),
            **dict.fromkeys(counts, _integers(1)),
        },
        shared={
            "wanted": _integers(THREADS),
            "victims": _integers(THREADS),
            "rows": _integers(THREADS, 2),
            "scratch": _integers(simt.WARP),
            "best": _integers(2, simt.WARP, 2),
        },
    )
    done.by_kind = [each.reshape(experts.shape) for each in done.by_kind]
    return done
