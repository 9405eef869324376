"""The cache's counts against a replay of the routing, and the profiles that fill it."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.placement.expert_profile import read_profile, write_profile
from tests.checkpoint.files import SMALL
from tests.engine import small_card
from tests.engine.support import HAS_GPU, PLAIN, PROMPT, SAMPLED, SPLIT, bits, caches_of, load, narrow_flash

SLOTS = 44
LRU = {"expert_cache": SLOTS, "expert_policy": "lru", "mtp": "none", "suffix_draft": 1}
REQUEST = SAMPLED | {"max_new_tokens": 24, "record": True}
VERSION_1 = Path(__file__).with_name("profile-v1.json")


@pytest.fixture(scope="module")
def model(tiny_model):
    """On a CPU it is narrow, and has one kind of layer."""
    if HAS_GPU:
        return tiny_model("tiny-qwen35moe")
    return tiny_model("tiny-qwen3moe", f32=True, **SMALL | {"vocab": 1024, "experts": 16, "used": 4, "rope": 32})


def lookups(*results):
    """The distinct experts of each layer of each window, as (layer, expert)."""
    for window in (each.experts for result in results for each in result.record):
        for layer in range(window.shape[1]):
            yield [(layer, expert) for expert in np.unique(window[:, layer]).tolist()]


def replay(slots, *results):
    """Hits and misses by layer, if the least recently used slot is the victim; of equals, the first."""
    owners, used, hits, misses = [None] * slots, [-1] * slots, collections.Counter(), collections.Counter()
    for now, wanted in enumerate(lookups(*results)):
        for key in sorted(wanted, key=lambda key: key not in owners):
            (hits if key in owners else misses)[key[0]] += 1
            slot = owners.index(key) if key in owners else used.index(min(used))
            owners[slot], used[slot] = key, now
    return hits, misses


def test_reported_misses_equal_a_replay_and_a_prompt_does_not_flush_the_cache(model):
    with load(model, **LRU) as engine:
        results = [engine.generate(prompt, **REQUEST) for prompt in (PROMPT, PROMPT[::-1])]
    hits, misses = replay(SLOTS, *results)
    assert sum(each.expert_hits for each in results) == hits.total() > 0
    assert sum(each.expert_misses for each in results) == misses.total() > SLOTS
    assert results[0].expert_misses == replay(SLOTS, results[0])[1].total()


@pytest.mark.slow
def test_quantised_experts_of_different_sizes_share_a_cache(tiny_model, monkeypatch):
    monkeypatch.setattr("strata_jax.placement.arithmetic._WIDEN_UP_TO", 0)
    model, options = small_card.mixed_model(tiny_model), small_card.COMMON | PLAIN
    with (
        load(model, **options) as resident,
        load(model, **options, expert_cache=SLOTS, expert_policy="lru") as cached,
    ):
        wanted, result = (each.generate(PROMPT[:8], **REQUEST) for each in (resident, cached))
    assert bits(result) == bits(wanted)
    hits, misses = replay(SLOTS, result)
    assert result.expert_hits == hits.total() > 0
    sizes = [small_card.EXPERT_BYTES[each] for each in small_card.TYPES]
    assert result.expert_bytes_moved == sum(count * sizes[layer] for layer, count in misses.items())


def test_a_saved_profile_ranks_by_use_and_fills_the_next_cache(model, tmp_path):
    path = tmp_path / "profile.json"
    with load(model, **LRU) as engine:
        cold = engine.generate(PROMPT, **REQUEST)
        engine.save_expert_profile(path)
    uses = collections.Counter(key for wanted in lookups(cold) for key in wanted)
    order = read_profile(path, 4, 16)
    assert order == sorted(uses, key=lambda key: (-uses[key], key))
    with load(model, **LRU, expert_profile=path) as engine:
        slot_of = np.array(caches_of(engine).pools[0].value.cache.directory.slot_of)
        warm = engine.generate(PROMPT, **REQUEST)
    assert set(map(tuple, np.argwhere(slot_of >= 0).tolist())) == set(order[:SLOTS])
    assert bits(warm) == bits(cold)
    assert warm.expert_misses < cold.expert_misses


def test_each_stage_takes_its_own_layers_from_a_version_1_profile(tiny_model):
    model = narrow_flash(tiny_model)
    with load(
        model, layer_split=2, split_device="cpu:1", main_device="cpu:0", expert_cache=16, expert_profile=VERSION_1
    ) as engine:
        tables = [np.array(pool.value.cache.directory.slot_of) for pool in caches_of(engine).pools]
    assert [np.argwhere(each >= 0).tolist() for each in tables] == [[[0, 2], [0, 9], [1, 7]], [[2, 0], [3, 4], [3, 15]]]


def test_the_drafters_experts_pass_through_the_cache_too(tiny_model):
    with load(narrow_flash(tiny_model), suffix_draft=0, spec_adapt=False, expert_cache=16, **SPLIT) as engine:
        result = engine.generate(PROMPT, **REQUEST)
        uses = np.array(caches_of(engine).pools[-1].value.cache.directory.uses)
    assert sum(use.bytes for use in engine.plan.uses if use.what == "experts" and use.place != "host") == 0
    assert uses[4].sum() == result.rounds * 3 * 4  # three drafts, each from one row with four experts


def test_saving_keeps_the_earlier_order_of_unused_experts(tmp_path):
    write_profile(tmp_path / "p.json", np.array([[0, 5], [9, 0]]), [(1, 1), (0, 1), (0, 0)])
    assert read_profile(tmp_path / "p.json", 2, 2) == [(1, 0), (0, 1), (1, 1), (0, 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "No such file"),
        (b"\xff\x00binary", "not an expert profile"),
        (b"[" * 100_000, "not an expert profile"),
        ({"format": "other"}, "not an expert profile"),
        ({"version": 2}, "format version 2; this release reads version 1"),
        ({"layers": 48}, "made for 48 layers of 16 experts; this model has 4 of 16"),
        ({"order": [[4, 0]]}, r"\[4, 0\] in its order"),
        ({"order": [[0, 1.5]]}, r"\[0, 1.5\] in its order"),
        ({"order": None}, "null in its order"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_profile_is_refused(model, tmp_path, change, message):
    if isinstance(change, dict):
        change = json.dumps(json.loads(VERSION_1.read_text()) | change).encode()
    if change:
        (tmp_path / "p.json").write_bytes(change)
    with pytest.raises(StrataError, match=message):
        load(model, expert_cache=SLOTS, expert_profile=tmp_path / "p.json")
