"""Replays recorded routing through expert caches, without a model. Each policy gives the hits of every request."""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import Directory, ExpertCache, Policy, Pool, PoolLayout, RamLevel, SizeClass
from pallas_kernels.expert_cache.ranking import rank
from pallas_kernels.simt import Stacked
from strata_jax import Result

type Key = tuple[int, int]  # (layer, expert)
type Request = Sequence[Key]  # the distinct experts that one layer wants for one window


def requests_of(results: Iterable[Result]) -> list[Request]:
    """From results made with `record=True`. Rejected drafts are there too, since their experts were fetched."""
    windows = [each.experts for result in results for each in result.record if each.experts is not None]
    return [
        [(layer, expert) for expert in sorted(set(window[:, layer].ravel().tolist()))]
        for window in windows
        for layer in range(window.shape[1])
    ]


class Replayed(NamedTuple):
    """Of each request."""

    hits: list[int]  # on the device
    disk_reads: list[int]


@functools.partial(jax.jit, static_argnames=("policy", "experts", "slots", "ram_slots"))
def _replay(windows: Array, policy: Policy, experts: int, slots: int, ram_slots: int | None) -> tuple[Array, Array]:
    """From the experts wanted, int32[windows, layers, any], to the hits and the reads, each int32[windows, layers]."""
    layers = windows.shape[1]

    def one_layer(pool: Pool, request: tuple[Array, Array]) -> tuple[Pool, Array]:
        if ram_slots is None:
            return expert_cache.look_up(pool, 1, *request, implementation="reference")[0], jnp.int32(0)
        exchange = expert_cache.look_up_in_both(pool, 1, *request)
        return exchange.pool, (exchange.reads[:, 0] >= 0).sum()

    def one_window(before: Pool, wanted: Array) -> tuple[Pool, tuple[Array, Array]]:
        pool, reads = lax.scan(one_layer, before, (jnp.arange(layers), wanted))
        hits = (pool.cache.directory.traffic - before.cache.directory.traffic)[:, 0]
        return dataclasses.replace(pool, cache=expert_cache.end_window(pool.cache)), (hits, reads)

    def layout(count: int) -> PoolLayout:
        return PoolLayout((SizeClass(words=1, kept=count),))

    directory = Directory.empty(layers, experts, slots)
    ranking = rank(policy, policy.start(layers, experts), directory.uses, directory.owner)
    ram = None if ram_slots is None else RamLevel.empty(layers, experts, layout(ram_slots))
    empty = Pool(Stacked((None,)), layout(slots), ExpertCache(directory, ranking, policy, ram))
    return lax.scan(one_window, empty, windows)[1]


def replay_levels(
    policy: Policy, requests: Sequence[Request], slots: int, experts: int, ram_slots: int | None
) -> Replayed:
    """The engine's own caches, from empty, without their copies. With no `ram_slots`, RAM holds all experts.

    `requests` are whole windows, and a layer has `experts`.
    """
    layers = 1 + max(layer for request in requests for layer, _ in request)
    wanted = np.full((len(requests), max(map(len, requests))), -1, np.int32)
    for row, request in zip(wanted, requests, strict=True):
        row[: len(request)] = [expert for _, expert in request]
    if (fewest := min(slots, ram_slots or slots)) < wanted.shape[1]:
        raise ValueError(f"{fewest} slots cannot hold the {wanted.shape[1]} experts that a layer wants at once")
    hits, reads = _replay(wanted.reshape(-1, layers, wanted.shape[1]), policy, experts, slots, ram_slots)
    return Replayed(hits.ravel().tolist(), reads.ravel().tolist())


def replay(policy: Policy, requests: Sequence[Request], slots: int, experts: int) -> list[int]:
    """The hits on the device, which RAM has no say in."""
    return replay_levels(policy, requests, slots, experts, None).hits


def least_recently_used(requests: Sequence[Request], slots: int) -> list[int]:
    """`--expert-policy lru`, from an empty cache: the victim is the slot longest unused, and of equals the first."""
    slot_of: dict[Key, int] = {}
    owner: dict[int, Key] = {}
    by_age = collections.OrderedDict.fromkeys(range(slots))
    hits = []
    for request in requests:
        used = [slot_of[key] for key in request if key in slot_of]
        missed = [key for key in request if key not in slot_of]
        hits.append(len(used))
        victims = list(itertools.islice((slot for slot in by_age if slot not in used), len(missed)))
        for key, slot in zip(missed, victims, strict=True):
            if slot in owner:
                del slot_of[owner[slot]]
            slot_of[key], owner[slot] = slot, key
        for slot in sorted(used + victims):
            by_age.move_to_end(slot)
    return hits


def fixed_profile(requests: Sequence[Request], slots: int, learned_from: Sequence[Request]) -> list[int]:
    """A cache that holds the experts most used in other requests, and never changes."""
    held = dict(collections.Counter(itertools.chain.from_iterable(learned_from)).most_common(slots))
    return [sum(key in held for key in request) for request in requests]


def optimum(requests: Sequence[Request], slots: int) -> list[int]:
    """Belady's rule, which knows the future: keep the experts that are wanted soonest.

    It starts with the best contents and need not keep what it misses, so it bounds every other policy.
    """
    next_uses: dict[Key, list[float]] = collections.defaultdict(lambda: [math.inf])  # the soonest is last
    for time, request in reversed(list(enumerate(requests))):
        for key in request:
            next_uses[key].append(time)
    held: set[Key] = set()
    furthest: list[tuple[float, Key]] = []  # a heap; entries for past uses sink below every held expert's

    def offer(keys: Iterable[Key]) -> None:
        for key in keys:
            held.add(key)
            heapq.heappush(furthest, (-next_uses[key][-1], key))
        while len(held) > slots:
            held.remove(heapq.heappop(furthest)[1])

    offer(next_uses)
    hits = []
    for request in requests:
        hits.append(len(held.intersection(request)))
        for key in request:
            next_uses[key].pop()
        offer(request)
    return hits
