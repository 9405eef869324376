import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.expert_cache import Directory, ExpertCache, PoolLayout, SizeClass, end_window, fetch, lend, stage
from pallas_kernels.expert_cache.ranking import rank
from pallas_kernels.simt import Stacked
from tests.pallas_kernels.support import BOTH


def empty_cache(slots, layers, experts, words):
    def full(shape, value):
        return jnp.full(shape, value, jnp.int32)

    tables = full((layers, experts), -1), full(slots, -1), full(slots, -1), full((layers, experts), 0)
    return ExpertCache(jnp.zeros((slots, words), jnp.uint32), Directory(*tables, full(1, 0), full((layers, 2), 0)))


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("slots", [6, 13, 1100])
def test_the_cache_serves_the_right_bytes_and_evicts_the_least_recent(slots, implementation):
    rng = np.random.default_rng(slots)
    hosts = [rng.integers(2**32, size=(12, words), dtype=np.uint32) for words in (4104, 64)]
    cache, last_used, traffic = empty_cache(slots, 2, 12, 4104), {}, np.zeros((2, 2), int)
    for clock in range(24):
        layer, wanted = clock % 2, rng.integers(-1, 12, (2, 3), np.int32)
        cache, places = fetch(cache, hosts[layer], np.int32(layer), wanted, implementation=implementation)
        pool, places = np.asarray(cache.pool), np.asarray(places)
        np.testing.assert_array_equal(
            pool[places[wanted >= 0], : hosts[layer].shape[1]], hosts[layer][wanted[wanted >= 0]]
        )
        np.testing.assert_array_equal(places < 0, wanted < 0)
        keys = {layer * 12 + expert for expert in wanted.ravel() if expert >= 0}
        traffic[layer] += len(keys & set(last_used)), len(keys - set(last_used))
        last_used |= dict.fromkeys(keys, clock)
        kept = set(np.asarray(cache.directory.owner).tolist()) - {-1}
        assert len(kept) == min(slots, len(last_used))
        assert max((last_used[key] for key in set(last_used) - kept), default=-1) <= min(last_used[key] for key in kept)
        last_used = {key: last_used[key] for key in kept}
    np.testing.assert_array_equal(cache.directory.traffic, traffic)
    np.testing.assert_array_equal(cache.directory.uses.sum(1), traffic.sum(1))
    staged = stage(cache, hosts[1], np.int32(1), np.arange(-1, 9, dtype=np.int32), implementation=implementation)
    np.testing.assert_array_equal(staged[:9], hosts[1][:9])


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


WORDS, EXPERTS = (48, 4112, 48), 12  # of each layer
FIXED = 5  # the one expert of each layer that is not in host RAM
# Rows of 16 words. Slots 0 to 9 take 3 rows and slots 10 to 16 take 257; the lent ones follow all the others.
LAYOUT = PoolLayout((SizeClass(48, fixed=2, kept=4, lent=4), SizeClass(4112, fixed=1, kept=4, lent=2)))
FIXED_SLOTS, FIXED_ROWS, KEPT_ROWS, LENT_ROWS = (0, 10, 1), (0, 18, 3), 6 * 3 + 5 * 257, 4 * 3 + 2 * 257


def mixed_cache(weights, priorities):
    pool, directory = np.zeros((KEPT_ROWS, 16), np.uint32), Directory.empty(3, EXPERTS, 17)
    slot_of, owner = np.array(directory.slot_of), np.array(directory.owner)
    for layer, (slot, row) in enumerate(zip(FIXED_SLOTS, FIXED_ROWS, strict=True)):
        pool.reshape(-1)[16 * row :][: WORDS[layer]] = weights[layer][FIXED]
        slot_of[layer, FIXED], owner[slot] = slot, layer * EXPERTS + FIXED
    policy, directory = Listed(tuple(priorities)), dataclasses.replace(directory, slot_of=slot_of, owner=owner)
    ranking = rank(policy, policy.start(3, EXPERTS), directory.uses, owner)
    host_row = np.array([[*range(FIXED), -1, *range(FIXED, EXPERTS - 1)]] * 3, np.int32)
    return ExpertCache(pool, directory, LAYOUT, policy, ranking, host_row)


def held(cache):
    return set(np.asarray(cache.directory.owner).tolist()) - {-1}


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("priorities", ["distinct", "not numbers"])
def test_slots_of_two_sizes_with_fixed_experts_and_loans(implementation, priorities):
    rng = np.random.default_rng(0)
    weights = [rng.integers(2**32, size=(EXPERTS, words), dtype=np.uint32) for words in WORDS]
    hosts = [np.delete(each, FIXED, 0) for each in weights]
    worth = rng.permutation(36) - 18.0 if priorities == "distinct" else rng.choice([np.nan, np.inf, -np.inf], 36)
    cache, fixed = mixed_cache(weights, worth), {layer * EXPERTS + FIXED for layer in range(3)}
    classes = [{key for key in range(36) if WORDS[key // EXPERTS] == words} - fixed for words in (48, 4112)]
    take_loan = jax.jit(lend, static_argnames="implementation")

    def best(keys, count):
        return set(sorted(keys, key=lambda key: -worth[key])[:count])

    for window in range(12):
        if window % 4 == 1:  # so one window in four has only the kept slots
            cache = dataclasses.replace(cache, pool=Stacked(cache.pool, jnp.zeros((LENT_ROWS, 16), jnp.uint32)))
        for layer in range(3):
            before, wanted = held(cache), rng.integers(-1, EXPERTS, 4, np.int32)
            cache, rows = fetch(cache, hosts[layer], np.int32(layer), wanted, implementation=implementation)
            words = np.concatenate([np.ravel(part) for part in jax.tree.leaves(cache.pool)])
            for expert, row in zip(wanted[wanted >= 0], np.asarray(rows)[wanted >= 0], strict=True):
                np.testing.assert_array_equal(words[16 * row :][: WORDS[layer]], weights[layer][expert])
            own, keys = classes[layer == 1], {layer * EXPERTS + expert for expert in wanted[wanted >= 0]} - fixed
            room = ((8, 6) if window % 4 else (4, 4))[layer == 1]
            if priorities == "distinct":
                assert held(cache) == (before - own) | keys | best((before & own) - keys, room - len(keys))
        cache = end_window(cache)
        if window % 4 == 3:
            before, cache = held(cache), take_loan(cache, implementation=implementation)
            assert cache.pool.shape == (KEPT_ROWS, 16) and len(before) > len(held(cache)) == 3 + 4 + 4
            if priorities == "distinct":
                assert held(cache) == fixed | best(before & classes[0], 4) | best(before & classes[1], 4)
            for layer in range(3):
                staged = stage(cache, hosts[layer], np.int32(layer), np.arange(EXPERTS), implementation=implementation)
                np.testing.assert_array_equal(staged, weights[layer])
