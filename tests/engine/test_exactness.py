"""Only the time changes: drafts, neighbours and placement leave every token and log-probability as it is."""

import functools
import json
import random

import jax
import numpy as np
import pytest

from tests.engine.support import GREEDY, PLAIN, PRESETS, PROMPT, SAMPLED, assert_varied, bits, load, random_ids

PATTERNS = [(offered, accepted) for offered in range(8) for accepted in range(offered + 1)]
LENGTH = 1 + sum(accepted + 1 for _, accepted in PATTERNS) + 8
FLASH, MOE, DENSE = PRESETS
SLOW = pytest.mark.slow
MODES = {
    "greedy": GREEDY | {"presence_penalty": 3},  # without it, random weights soon loop
    "looping": GREEDY,
    "sampled": SAMPLED,
    "filtered": SAMPLED | {"top_k": 200, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.5, "logprobs": 5},
    "repeating": SAMPLED | {"presence_penalty": -9},  # so that suffix drafts are sometimes right
}
REQUESTS = [
    (random_ids(length, seed=length), {"max_new_tokens": 34 - 2 * i, "seed": length})
    for i, length in enumerate((3, 8, 9, 20, 31, 32, 32, 30, 70, 41))
]


def run(engine, mode, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"max_new_tokens": LENGTH} | MODES[mode] | options)


@pytest.fixture(scope="module")
def engines(tiny_model, flash):
    """engines(preset, **options): the last few stay loaded."""

    @functools.lru_cache(4)
    def engine(preset, **options):
        return load(flash if preset == FLASH else tiny_model(preset), **options)

    return engine


@pytest.fixture(scope="module")
def plain(engines):
    @functools.cache
    def decode(preset, mode, **options):
        result = run(engines(preset, **PLAIN | options), mode)
        assert (len(result.tokens), result.rounds, result.drafts_offered) == (LENGTH, LENGTH, 0)
        if mode not in ("looping", "repeating"):
            assert_varied(result)
        return result

    return decode


@pytest.fixture(scope="module")
def alone(engines):
    return functools.cache(
        lambda mode: [bits(run(engines(FLASH, **PLAIN), mode, prompt, **options)) for prompt, options in REQUESTS]
    )


def run_script(engine, mode, wanted, order):
    """Each round offers so many drafts, of which so many are right. Those after the wrong one are right again."""
    script, text = iter(order), PROMPT + wanted.tokens

    def drafter(history):
        offered, accepted = next(script, (0, 0))
        return [token ^ (i == accepted) for i, token in enumerate(text[len(history) :][:offered])]

    result = run(engine, mode, drafter=drafter, record=True)
    assert bits(result) == bits(wanted)
    assert [(len(each.drafts), each.accepted) for each in result.record[1:]][: len(order)] == order


@pytest.mark.parametrize(
    ("preset", "mode"),
    [
        (FLASH, "greedy"),
        (FLASH, "sampled"),
        (MOE, "greedy"),
        pytest.param(MOE, "sampled", marks=SLOW),
        pytest.param(DENSE, "greedy", marks=SLOW),
        pytest.param(DENSE, "sampled", marks=SLOW),
    ],
)
def test_every_pattern_of_offered_and_accepted_drafts(engines, plain, preset, mode):
    order = random.Random(preset + mode).sample(PATTERNS, len(PATTERNS))
    run_script(engines(preset, spec=8), mode, plain(preset, mode), order)


def test_filters_penalties_and_alternatives_are_those_without_drafts(engines, plain):
    wanted = plain(FLASH, "filtered")
    assert all(len(each) == 5 for each in wanted.top_logprobs)
    run_script(engines(FLASH, spec=8), "filtered", wanted, PATTERNS)


@pytest.mark.parametrize("kv", ["bf16", "int8"])
@SLOW
def test_every_pattern_with_a_narrow_cache(engines, plain, kv):
    wanted = plain(FLASH, "sampled", kv=kv)
    assert wanted.logprobs != plain(FLASH, "sampled").logprobs
    run_script(engines(FLASH, spec=8, mtp="none", kv=kv), "sampled", wanted, PATTERNS)


@pytest.mark.parametrize(
    ("preset", "mode"),
    [(FLASH, "greedy"), (MOE, "greedy"), pytest.param(DENSE, "greedy", marks=SLOW), (FLASH, "looping")],
)
def test_the_heads_greedy_drafts(engines, plain, preset, mode):
    result = run(engines(preset, suffix_draft=0), mode)
    assert bits(result) == bits(plain(preset, mode))
    assert result.drafts_offered > 2 * (result.rounds - 3)


def test_sampled_drafts_are_accepted_as_they_share_the_noise(engines, plain):
    result = run(engines(FLASH, suffix_draft=0), "sampled")
    assert bits(result) == bits(plain(FLASH, "sampled"))
    assert result.accepted_by_position[0] > 0.15 * result.offered_by_position[0]  # by chance, 0.001
    assert result.rounds + result.drafts_accepted == LENGTH


@pytest.mark.parametrize("spec", [1, 4], ids=["alone", "with-the-head"])
def test_suffix_drafts(engines, plain, spec):
    result = run(engines(FLASH, spec=spec, suffix_draft=1, spec_min_p=0.001), "repeating", record=True)
    assert bits(result) == bits(plain(FLASH, "repeating"))
    repeats = [each for each in result.record if each.drafts and np.isnan(each.probabilities).all()]
    assert 0 < sum(each.accepted for each in repeats) < sum(len(each.drafts) for each in repeats)


def test_a_grammar_keeps_the_drafts_and_gives_the_same_bits(engines):
    """The constant repeats, so that suffix drafts are right, and then stops repeating, so that they are forbidden."""
    items = [{"const": "日本日本日本日本語"}, {"type": "string", "minLength": 30, "maxLength": 30}]
    options = {
        "ignore_eos": False,
        "json_schema": {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2},
    }
    result = run(engines(FLASH, spec=1, suffix_draft=1, spec_min_p=0.001), "sampled", **options)
    assert bits(result) == bits(run(engines(FLASH, **PLAIN), "sampled", **options))
    constant, free = json.loads(result.text)
    assert (constant, len(free)) == (items[0]["const"], 30)
    assert 8 < result.drafts_accepted < result.drafts_offered


def test_biases_are_added_to_the_logits_with_drafts_too(engines):
    plain, biases = engines(FLASH, **PLAIN), {token: 1.5 * (-1) ** token for token in range(1000)}
    result = run(engines(FLASH, suffix_draft=0), "looping", max_new_tokens=12, logit_bias=biases)
    assert bits(result) == bits(run(plain, "looping", max_new_tokens=12, logit_bias=biases))
    logits = plain.logits(PROMPT + result.tokens)[len(PROMPT) - 1 : -1]
    biased = logits + np.pad(list(biases.values()), (0, logits.shape[1] - 1000))
    assert result.tokens == biased.argmax(1).tolist() != logits.argmax(1).tolist()


def test_the_min_p_cut_and_the_chain_that_waits_for_each_step(engines, plain):
    options = {"suffix_draft": 0, "spec_min_p": 0.001}
    scanned = run(engines(FLASH, **options), "sampled", record=True)
    stepped = run(engines(FLASH, **options, draft_chain_batch=False), "sampled", record=True)
    assert bits(scanned) == bits(stepped) == bits(plain(FLASH, "sampled"))
    assert {len(each.drafts) for each in scanned.record} == {0, 1, 2, 3}
    assert min(p for each in scanned.record for p in each.probabilities) >= 0.001
    assert [each.drafts for each in stepped.record] == [each.drafts for each in scanned.record]
    assert scanned.host_waits == scanned.rounds < stepped.host_waits / 2


@pytest.mark.parametrize(
    ("mode", "batch_mtp", "spec"),
    [
        pytest.param("greedy", False, 4, marks=SLOW),
        ("sampled", False, 4),
        pytest.param("greedy", True, 3, marks=SLOW),
        ("sampled", True, 4),
    ],
)
def test_each_of_eight_concurrent_requests_gives_what_it_gives_alone(engines, alone, mode, batch_mtp, spec):
    """Two more wait for a slot, so requests join and leave. On kernels, windows of 3 rows straddle the tiles."""
    engine = engines(FLASH, suffix_draft=0, batch_mtp=batch_mtp, spec=spec)
    streams, most_at_once = [engine.stream(prompt, **MODES[mode] | options) for prompt, options in REQUESTS], 0
    for stream in streams:
        for _ in stream:
            most_at_once = max(most_at_once, sum(bool(s.result.tokens) > bool(s.result.finish_reason) for s in streams))
    assert [bits(each.result) for each in streams] == alone(mode)
    assert most_at_once == 8
    assert all(each.result.drafts_offered > each.result.rounds for each in streams[:8]) == batch_mtp


def test_a_request_is_untouched_by_its_neighbours_settings(engines, plain):
    engine = engines(FLASH, suffix_draft=0, batch_mtp=True)
    modes = ("filtered", "looping", "sampled")
    streams = {mode: engine.stream(PROMPT, max_new_tokens=LENGTH, **MODES[mode]) for mode in modes}
    for mode, stream in streams.items():
        list(stream)
        assert bits(stream.result) == bits(plain(FLASH, mode))


@pytest.mark.parametrize(
    ("preset", "slots"), [(FLASH, 16), pytest.param(MOE, 44, marks=SLOW)], ids=["the-minimum", "two-thirds"]
)
def test_the_size_of_the_expert_cache(engines, plain, preset, slots):
    result = run(engines(preset, suffix_draft=0, expert_cache=slots), "sampled")
    assert bits(result) == bits(plain(preset, "sampled"))
    assert result.expert_slots == slots < result.expert_misses
    assert result.expert_hits or slots == 16


@pytest.mark.parametrize("table", ["device", "host", "disk"])
def test_the_place_of_the_ngram_table(engines, plain, table):
    engine = engines(FLASH, suffix_draft=0, ngram_table=table)
    assert bits(run(engine, "sampled")) == bits(plain(FLASH, "sampled"))


@pytest.mark.parametrize(
    ("preset", "cuts"),
    [pytest.param(FLASH, (2,), marks=SLOW), (FLASH, (1, 3)), pytest.param(MOE, (2,), marks=SLOW)],
    ids=str,
)
def test_a_split_on_one_device(engines, plain, preset, cuts):
    engine = engines(preset, suffix_draft=0, layer_split=cuts, split_device=(0,) * len(cuts))
    assert len(engine.plan.stages) == len(cuts) + 1
    assert bits(run(engine, "greedy")) == bits(plain(preset, "greedy"))


@pytest.mark.skipif(len(jax.devices("cpu")) < 2, reason="needs a second CPU device")
@pytest.mark.parametrize("overlap", [False, True])
def test_the_drafter_on_a_cpu_device(engines, plain, overlap):
    result = run(engines(FLASH, suffix_draft=0, draft_device="cpu:1", draft_prefill_parallel=overlap), "sampled")
    assert bits(result) == bits(plain(FLASH, "sampled"))
    assert result.drafts_accepted
