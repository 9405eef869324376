"""A cache of experts in device memory that a step keeps up by itself, with no help from the host."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.simt import Implementation

_AGE = 0x7FFFFFFF  # ages wrap with the clock
_THREADS = 1024
_COPY_THREADS, _COPY_VECTORS = 256, 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Directory:
    """Which expert is in which slot. The least recently used slot is the next victim; of equals, the first."""

    slot_of: Array  # int32[layers, experts], -1 if absent
    owner: Array  # int32[slots]: layer * experts + expert, -1 if empty
    stamp: Array  # int32[slots]: the clock at the last use
    uses: Array  # int32[layers, experts]: windows that wanted each
    clock: Array  # int32[1]: ticks once for each layer of each window
    traffic: Array  # int32[layers, 2]: hits and misses


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExpertCache:
    pool: Array  # [slots, words of the largest expert]
    directory: Directory


def _wanted(experts: Array, count: int) -> Array:
    return (experts.reshape(-1, 1) == jnp.arange(count)).any(0)


def _reference(cache: ExpertCache, host: Array, layer: Array, experts: Array) -> tuple[ExpertCache, Array]:
    old, count = cache.directory, len(host)
    wanted, present = _wanted(experts, count), old.slot_of[layer] >= 0
    hit, missed = wanted & present, wanted & ~present
    stamp = old.stamp.at[jnp.where(hit, old.slot_of[layer], len(old.stamp))].set(old.clock[0], mode="drop")
    queue = jnp.argsort(~missed, stable=True)

    def bring(number: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        pool, slot_of, owner, stamp = carry
        expert, slot = queue[number], jnp.argmax((old.clock - stamp) & _AGE)
        slot_of = slot_of.at[jnp.where(owner[slot] < 0, len(slot_of), owner[slot])].set(-1, mode="drop")
        key = layer * count + expert
        pool = lax.dynamic_update_slice(pool, host[expert][None], (slot, 0))
        return pool, slot_of.at[key].set(slot), owner.at[slot].set(key), stamp.at[slot].set(old.clock[0])

    start = (cache.pool, old.slot_of.reshape(-1), old.owner, stamp)
    pool, slot_of, owner, stamp = lax.fori_loop(0, missed.sum(), bring, start)
    slot_of = slot_of.reshape(old.slot_of.shape)
    traffic = old.traffic.at[layer].add(jnp.stack([hit.sum(), missed.sum()]))
    directory = Directory(slot_of, owner, stamp, old.uses.at[layer].add(wanted), old.clock + 1, traffic)
    return ExpertCache(pool, directory), jnp.where(experts < 0, -1, slot_of[layer][experts])


def _choose_victims(memory: SimpleNamespace, clock: Array, count: Array) -> Array:
    """Thread i returns the slot that is i-th in age. Each thread stands for every 1024th slot."""
    thread, stamps = simt.thread_index(), memory.directory.stamp
    warp, lane = simt.divide(thread, simt.WARP)

    def own_oldest(limit: Any, after: Any) -> list[Array]:
        """The age and the number of this thread's first slot in line behind slot `after`, whose age is `limit`."""

        def consider(step: Array, best: list[Array]) -> list[Array]:
            slot = step * _THREADS + thread
            age = (clock - simt.load_one(stamps, slot, mask=slot < stamps.shape[0])) & _AGE
            older = (slot < stamps.shape[0]) & (age > best[0]) & ((age < limit) | (age == limit) & (slot > after))
            return [jnp.where(older, age, best[0]), jnp.where(older, slot, best[1])]

        return lax.fori_loop(0, math.ceil(stamps.shape[0] / _THREADS), consider, [jnp.int32(-1)] * 2)

    def in_warp(age: Array, slot: Array) -> list[Array]:
        most = simt.warp_max(age)
        return [most, -simt.warp_max(jnp.where(age == most, -slot, -_AGE))]

    def take(number: Array, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        own, victim = carry
        simt.store(memory.best, number & 1, warp, values=in_warp(*own), mask=lane == 0)
        simt.barrier()
        age, slot = in_warp(*simt.load(memory.best, number & 1, lane, words=2))
        own = lax.cond(own[1] == slot, lambda: own_oldest(age, slot), lambda: own)
        return own, jnp.where(thread == number, slot, victim)

    return lax.fori_loop(0, count, take, (own_oldest(_AGE, -1), jnp.int32(0)))[1]


def _assign_slots(memory: SimpleNamespace) -> None:
    """One block, with a thread for each expert and for each group."""
    directory, thread = memory.directory, simt.thread_index()
    count, layer, clock = directory.slot_of.shape[1], simt.load_one(memory.layer), simt.load_one(directory.clock)
    listed = thread < memory.experts.shape[0]
    own = jnp.where(listed, simt.load_one(memory.experts, thread, mask=listed), -1)
    simt.store(memory.wanted, thread, values=[0])
    simt.barrier()
    simt.atomic_increment(memory.wanted, own, own >= 0)
    simt.barrier()
    wanted = simt.load_one(memory.wanted, thread) > 0
    slot = simt.load_one(directory.slot_of, layer, thread, mask=wanted)
    uses = simt.load_one(directory.uses, layer, thread, mask=wanted)
    simt.store(directory.uses, layer, thread, values=[uses + 1], mask=wanted)
    hit, missed = wanted & (slot >= 0), wanted & (slot < 0)
    simt.store(directory.stamp, slot, values=[clock], mask=hit)
    before, total = simt.block_scan(jnp.where(missed, 1, 0) + jnp.where(hit, 1 << 16, 0), memory.scratch)
    misses = total & 0xFFFF
    simt.store(memory.queue, before & 0xFFFF, values=[thread], mask=missed)
    simt.barrier()

    victim, brings = _choose_victims(memory, clock, misses), thread < misses
    simt.barrier()
    expert = simt.load_one(memory.queue, thread, mask=brings)
    evicted = simt.load_one(directory.owner, victim, mask=brings)
    simt.store(directory.slot_of, 0, evicted, values=[jnp.int32(-1)], mask=brings & (evicted >= 0))
    simt.store(directory.slot_of, layer, expert, values=[victim], mask=brings)
    simt.store(directory.owner, victim, values=[layer * count + expert], mask=brings)
    simt.store(directory.stamp, victim, values=[clock], mask=brings)
    simt.store(memory.moves, thread, values=[expert, victim], mask=brings)
    simt.barrier()
    slot = simt.load_one(directory.slot_of, layer, own, mask=own >= 0)
    simt.store(memory.slots, thread, values=[jnp.where(own >= 0, slot, -1)], mask=listed)

    @simt.when(thread == 0)
    def _() -> None:
        hits_so_far, misses_so_far = simt.load(directory.traffic, layer, words=2)
        simt.store(directory.traffic, layer, values=[hits_so_far + (total >> 16), misses_so_far + misses])
        simt.store(directory.clock, values=[clock + 1])
        simt.store(memory.moves, misses, values=[jnp.int32(-1)] * 2)


def _pieces(words: int) -> int:
    return math.ceil(words / (4 * _COPY_THREADS * _COPY_VECTORS))


def _copy_piece(piece: Any, words: int, source: simt.Buffer, origin: Array, target: simt.Buffer, to: Array) -> None:
    places = [4 * ((piece * _COPY_VECTORS + i) * _COPY_THREADS + simt.thread_index()) for i in range(_COPY_VECTORS)]
    held = [simt.load(source, origin, place, words=4, mask=place < words, once=True) for place in places]
    for place, values in zip(places, held, strict=True):
        simt.store(target, to, place, values=values, mask=place < words)


def _copy_misses(memory: SimpleNamespace) -> None:
    def copy(carry: list[Array]) -> list[Array]:
        number, expert, slot = carry
        _copy_piece(simt.block_index(), memory.host.shape[1], memory.host, expert, memory.pool, slot)
        return [number + 1, *simt.load(memory.moves, number + 1, words=2)]

    lax.while_loop(lambda carry: carry[1] >= 0, copy, [jnp.int32(0), *simt.load(memory.moves, words=2)])


@functools.partial(jax.jit, static_argnames="implementation")
def fetch(
    cache: ExpertCache, host: Array, layer: Array, experts: Array, *, implementation: Implementation
) -> tuple[ExpertCache, Array]:
    """Bring a window's experts (int32 of any shape, -1 for none) in from `host` [experts, words]; returns their slots.

    The pool must have room for all of them at once: none of them is then a victim.
    """
    if implementation == "reference":
        return _reference(cache, host, layer, experts)
    if max(len(host), experts.size) > _THREADS:
        raise ValueError(f"the kernel takes at most {_THREADS} experts and groups, not {len(host)} and {experts.size}")
    integers: Callable[..., Any] = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
    plan = simt.launch(
        _assign_slots,
        "assign_slots",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"layer": layer.reshape(1), "experts": experts.reshape(-1)},
        state={"directory": cache.directory},
        outputs={"slots": integers((experts.size,)), "moves": integers((experts.size + 1, 2))},
        shared={name: integers((_THREADS,)) for name in ("wanted", "queue")}
        | {"scratch": integers((simt.WARP,)), "best": integers((2, simt.WARP, 2))},
    )
    copied = simt.launch(
        _copy_misses,
        "expert_fetch",
        implementation,
        blocks=_pieces(host.shape[1]),
        threads=_COPY_THREADS,
        inputs={"host": host, "moves": plan.moves},
        state={"pool": cache.pool},
    )
    return dataclasses.replace(cache, pool=copied.pool, directory=plan.directory), plan.slots.reshape(experts.shape)


@functools.partial(jax.jit, static_argnames="implementation")
def stage(cache: ExpertCache, host: Array, layer: Array, experts: Array, *, implementation: Implementation) -> Array:
    """A prompt chunk's experts as one device array like `host`; other rows are undefined. The cache stays as it is."""
    if implementation == "reference":
        return jnp.asarray(host)  # XLA reads host memory in place
    words = host.shape[1]

    def body(memory: SimpleNamespace) -> None:
        expert, piece = simt.divide(simt.block_index(), _pieces(words))
        slot = simt.load_one(memory.source, expert)
        simt.when(slot >= 0)(lambda: _copy_piece(piece, words, memory.pool, slot, memory.out, expert))
        simt.when(slot == -1)(lambda: _copy_piece(piece, words, memory.host, expert, memory.out, expert))

    source = jnp.where(_wanted(experts, len(host)), cache.directory.slot_of[layer], -2)
    return simt.launch(
        body,
        "expert_stage",
        implementation,
        blocks=len(host) * _pieces(words),
        threads=_COPY_THREADS,
        inputs={"host": host, "pool": cache.pool, "source": source},
        outputs={"out": jax.ShapeDtypeStruct(host.shape, host.dtype)},
    ).out
