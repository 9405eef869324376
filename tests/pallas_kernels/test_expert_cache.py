import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.expert_cache import PoolLayout, SizeClass, end_window, fetch, stage
from pallas_kernels.expert_cache.giving_way import lend, yield_to_pages
from pallas_kernels.simt import Stacked
from strata_jax.placement.expert_policies import POLICIES
from tests.pallas_kernels.support import BOTH, empty_pool


def words_at(pool, row, count):
    return np.concatenate(pool.memory.parts).ravel()[32 * row :][:count]


def after_window(pool):
    return dataclasses.replace(pool, cache=jax.jit(end_window)(pool.cache))


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("slots", [6, 13, 1100])
def test_the_cache_serves_the_right_bytes_and_evicts_the_least_recent(slots, implementation):
    rng = np.random.default_rng(slots)
    hosts = [rng.integers(2**32, size=(12, words), dtype=np.uint32) for words in (4104, 64)]
    pool = empty_pool(PoolLayout((SizeClass(4104, kept=slots),)), 2, 12, POLICIES["lru"])
    last_used, traffic = {}, np.zeros((2, 2), int)
    for clock in range(24):
        layer, wanted = clock % 2, rng.integers(-1, 12, (2, 3), np.int32)
        pool, places = fetch(pool, hosts[layer], np.int32(layer), wanted, implementation=implementation)
        pool, places = after_window(pool) if layer else pool, np.asarray(places)
        for row, expert in zip(places[wanted >= 0], wanted[wanted >= 0], strict=True):
            np.testing.assert_array_equal(words_at(pool, row, hosts[layer].shape[1]), hosts[layer][expert])
        np.testing.assert_array_equal(places < 0, wanted < 0)
        keys = {layer * 12 + expert for expert in wanted.ravel() if expert >= 0}
        traffic[layer] += len(keys & set(last_used)), len(keys - set(last_used))
        last_used |= dict.fromkeys(keys, clock)
        kept = set(np.asarray(pool.cache.directory.owner).tolist()) - {-1}
        assert len(kept) == min(slots, len(last_used))
        assert max((last_used[key] for key in set(last_used) - kept), default=-1) <= min(last_used[key] for key in kept)
        last_used = {key: last_used[key] for key in kept}
    np.testing.assert_array_equal(pool.cache.directory.traffic, traffic)
    np.testing.assert_array_equal(np.asarray(pool.cache.directory.uses).sum(1), traffic.sum(1))
    _, staged = stage(pool, hosts[1], np.int32(1), np.arange(12) < 9, implementation=implementation)
    np.testing.assert_array_equal(np.asarray(staged)[:9], hosts[1][:9])


@dataclasses.dataclass(frozen=True)
class Listed:
    """Priorities that never change."""

    values: tuple[float, ...]

    def start(self, layers, experts):
        return jnp.array(self.values, jnp.float32).reshape(layers, experts)

    def observe(self, history, used):
        return history

    def priority(self, history):
        return history


WORDS, EXPERTS = (80, 4112, 80), 12  # of each layer
# Slots 0 to 7 take 3 rows and slots 8 to 13 take 129; the lent ones follow all the others.
LAYOUT = PoolLayout((SizeClass(80, kept=4, lent=(1, 3)), SizeClass(4112, kept=4, lent=(2, 0))))
ARRAY_ROWS = [4 * 3 + 4 * 129, 3 + 2 * 129, 3 * 3]


def mixed_pool(priorities):
    pool = empty_pool(LAYOUT, 3, EXPERTS, Listed(tuple(priorities)))
    assert [len(part) for part in pool.memory.parts] == ARRAY_ROWS
    return dataclasses.replace(pool, memory=Stacked((pool.paged_memory,)))


def held(pool):
    return {key for key in np.asarray(pool.cache.directory.owner).tolist() if key >= 0}


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("priorities", ["distinct", "not numbers"])
def test_slots_of_two_sizes_with_loans(implementation, priorities):
    rng = np.random.default_rng(0)
    weights = [rng.integers(2**32, size=(EXPERTS, words), dtype=np.uint32) for words in WORDS]
    worth = rng.permutation(36) - 18.0 if priorities == "distinct" else rng.choice([np.nan, np.inf, -np.inf], 36)
    pool = mixed_pool(worth)
    classes = [{key for key in range(36) if WORDS[key // EXPERTS] == words} for words in (80, 4112)]
    take_loan = jax.jit(lend, static_argnames="implementation")

    def best(keys, count):
        return set(sorted(keys, key=lambda key: -worth[key])[:count])

    for window in range(12):
        if window % 4 == 1:  # so one window in four has only the kept slots
            lent = (np.zeros((rows, 32), np.uint32) for rows in ARRAY_ROWS[1:])
            pool = dataclasses.replace(pool, memory=Stacked((pool.paged_memory, *lent)))
        for layer in range(3):
            before, wanted = held(pool), rng.integers(-1, EXPERTS, 4, np.int32)
            pool, rows = fetch(pool, weights[layer], np.int32(layer), wanted, implementation=implementation)
            for expert, row in zip(wanted[wanted >= 0], np.asarray(rows)[wanted >= 0], strict=True):
                np.testing.assert_array_equal(words_at(pool, row, WORDS[layer]), weights[layer][expert])
            own, keys = classes[layer == 1], {layer * EXPERTS + expert for expert in wanted[wanted >= 0]}
            room = ((8, 6) if window % 4 else (4, 4))[layer == 1]
            if priorities == "distinct":
                assert held(pool) == (before - own) | keys | best((before & own) - keys, room - len(keys))
        pool = after_window(pool)
        if window % 4 == 3:
            before = held(pool)
            for rooms in ((5, 6), (4, 4)):
                *staying, last = pool.memory.parts
                pool = take_loan(
                    dataclasses.replace(pool, memory=Stacked(tuple(staying))), last, implementation=implementation
                )
                if priorities == "distinct":
                    assert held(pool) == best(before & classes[0], rooms[0]) | best(before & classes[1], rooms[1])
            assert len(before) > len(held(pool)) == 4 + 4
            for layer in range(3):
                _, staged = stage(
                    pool, weights[layer], np.int32(layer), np.ones(EXPERTS, bool), implementation=implementation
                )
                np.testing.assert_array_equal(staged, weights[layer])


@pytest.mark.parametrize("implementation", BOTH)
def test_no_expert_lands_on_a_page_and_a_freed_page_is_slots_again(implementation):
    rng = np.random.default_rng(0)
    host = rng.integers(1, 2**32, size=(40, 96), dtype=np.uint32)
    # Twelve slots of three rows, after a page of seven. Four more pages fit above the floor, at rows 13, 20, 27 and 34.
    layout = PoolLayout((SizeClass(96, kept=12, floor=2),), page_rows=7, own_pages=1)
    assert layout.page_starts.tolist() == [0, 13, 20, 27, 34]
    pool = empty_pool(layout, 1, 40, POLICIES["ema"])
    for frames, serving in [((), 12), ((0, 1, 3), 6), ((0, 1, 2, 3, 4), 2), ((4,), 9)]:
        memory, page_rows = np.array(pool.paged_memory), layout.page_starts[list(frames), None] + np.arange(7)
        memory[page_rows] = 0
        pool = dataclasses.replace(
            pool.with_paged_memory(memory), cache=jax.jit(yield_to_pages)(pool.cache, layout.slots_under(frames))
        )
        for wanted in rng.permutation(40)[:24].astype(np.int32).reshape(-1, 2):
            pool, rows = fetch(pool, host, np.int32(0), wanted, implementation=implementation)
            np.testing.assert_array_equal([words_at(pool, row, 96) for row in np.asarray(rows)], host[wanted])
            pool = after_window(pool)
        assert len(held(pool)) == serving
        assert not np.asarray(pool.paged_memory)[page_rows].any()
