import dataclasses
import functools
import itertools
import json

import jax.numpy as jnp
import numpy as np
import pytest

from experiments import cache_curve
from experiments.cache_curve import disk_reads, hit_rates, measure_curve
from experiments.cache_policies import least_recently_used, optimum, replay, requests_of
from strata_jax import Engine, StrataError
from strata_jax.placement.expert_policies import DEFAULT, POLICIES


def singles(experts):
    return [[(0, expert)] for expert in experts]


def test_rates_on_a_trace_small_enough_to_follow():
    # Of two slots, LRU starts with 0 and 2, and then hits only the first 2; the profile keeps 0 and 1.
    rates = hit_rates(singles([1, 1, 0, 0, 2]), singles([2, 1, 0, 2, 1, 0]), slots=2)
    assert rates == {"lru": 1 / 6, "fixed": 4 / 6, "optimum": 4 / 6}


@pytest.mark.parametrize("seed", range(10))
def test_the_optimum_equals_a_search_of_every_choice(seed):
    rng, slots = np.random.default_rng(seed), 2 + seed % 2
    requests = [[(0, int(each)) for each in rng.choice(6, 2, replace=False)] for _ in range(9)]

    @functools.cache
    def best(time, available):
        if time == len(requests):
            return 0
        wanted = frozenset(requests[time])
        choices = itertools.combinations(available, slots)
        return max(len(wanted.intersection(held)) + best(time + 1, wanted.union(held)) for held in choices)

    assert sum(optimum(requests, slots)) == best(0, frozenset((0, each) for each in range(6)))


@dataclasses.dataclass(frozen=True)
class LowestNumbersStay:
    def start(self, layers, experts):
        return jnp.arange(layers * experts, dtype=jnp.float32).reshape(layers, experts)

    def observe(self, history, used):
        return history

    def priority(self, history):
        return -history


@pytest.mark.parametrize("policy", [POLICIES["lru"], POLICIES["ema"], LowestNumbersStay()], ids=str)
@pytest.mark.slow
def test_the_replay_counts_what_the_engine_counts(moe, shape, policy):
    """The record lacks a draft head's experts, which would pass through the cache too."""
    with Engine.load(moe, **shape, mtp="none", expert_cache=24, expert_policy=policy) as engine:
        results = [engine.generate([first, 2, 3], max_new_tokens=16, record=True) for first in (1, 9)]
    requests = requests_of(results)
    hits = replay(policy, requests, 24, engine.config.moe.experts)
    assert 0 < sum(hits) == sum(each.expert_hits for each in results)
    assert sum(map(len, requests)) - sum(hits) == sum(each.expert_misses for each in results)
    assert (hits == least_recently_used(requests, 24)) == (policy == POLICIES["lru"])


def changing_topics(layers=6, experts=32, used=4):
    """Each topic has favourite experts of its own, and a token tends to keep the last one's."""
    rng, requests, liking = np.random.default_rng(0), [], np.zeros((layers, experts))
    for _ in range(5):
        topic = rng.standard_normal((layers, experts))
        for _ in range(120):
            liking = 0.4 * liking + rng.standard_normal((layers, experts))
            best = np.argsort(-(topic + liking))[:, :used]
            requests += [[(layer, expert) for expert in sorted(own)] for layer, own in enumerate(best.tolist())]
    return requests


@pytest.mark.parametrize("slots", [16, 32, 64])
def test_the_default_policy_misses_less_than_lru_over_changing_topics(slots):
    requests = changing_topics()
    wanted, lru = sum(map(len, requests)), sum(least_recently_used(requests, slots))
    assert wanted - sum(replay(POLICIES[DEFAULT], requests, slots, 32)) < 0.95 * (wanted - lru)


def test_lfru_keeps_a_frequent_expert_that_lru_drops():
    # When 2 comes, 0 has 5 uses at age 2 and 1 has one use at age 1.
    requests = singles([0, 0, 0, 0, 0, 1, 2, 0])
    assert (replay(POLICIES["lfru"], requests, 2, 3)[-1], least_recently_used(requests, 2)[-1]) == (1, 0)


@pytest.mark.slow
def test_the_curve_rises_to_all_hits_under_the_optimum(moe, shape, tmp_path, questions, monkeypatch):
    monkeypatch.setattr(cache_curve, "_SHARES_IN_RAM", [0.4])  # each size compiles a replay for each policy
    own = f"{__name__}:LowestNumbersStay"
    measure_curve(moe, shape, tmp_path, questions=questions, max_new=12, points=3, policy=[own])
    points = json.loads((tmp_path / "cache_curve.json").read_text())["points"]
    assert [each["slots"] for each in points] == [16, 24, 48]
    assert all(
        0 < max(each[name] for name in ("ema", "lfru", "lru", "fixed", own)) <= each["optimum"] for each in points
    )
    assert points[0]["optimum"] < points[1]["optimum"] < points[-1]["optimum"] == 1
    assert (tmp_path / "cache_curve.png").read_bytes().startswith(b"\x89PNG")


def test_one_question_leaves_nothing_to_count_on(moe, tmp_path, text):
    with pytest.raises(StrataError, match="at least two lines"):
        measure_curve(moe, {}, tmp_path, questions=text, max_new=12, points=5)


@pytest.mark.parametrize("ram_slots", [40, 115])
def test_under_lru_the_two_levels_read_what_ideal_exclusive_ones_would(ram_slots, monkeypatch):
    monkeypatch.setattr(cache_curve, "POLICIES", {"lru": POLICIES["lru"]})
    reads = disk_reads([], changing_topics(), 32, ram_slots, experts=32)
    ideal = reads["ideal exclusive LRU"]
    assert ideal > 6 * 32 and 0.95 * ideal < reads["lru"] < 1.05 * ideal
