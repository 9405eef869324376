"""Only the time changes: drafts, neighbours and placement leave every token and log-probability as it is."""

import functools
import itertools
import json
import random

import jax
import numpy as np
import pytest

from tests.engine.support import (
    GREEDY,
    HAS_GPU,
    PLAIN,
    PRESETS,
    PROMPT,
    SAMPLED,
    assert_varied,
    bits,
    load,
    random_ids,
)

PATTERNS = [(offered, accepted) for offered in range(8) for accepted in range(offered + 1)]
PATTERNS_LENGTH = 1 + sum(accepted + 1 for _, accepted in PATTERNS) + 8
LENGTH = PATTERNS_LENGTH if HAS_GPU else 32  # of the other replies; a CPU's rounds are dear
FLASH, MOE, DENSE = PRESETS
SLOW = pytest.mark.slow
# Each spec and each spec_min_p is a program of its own.
HEAD = {FLASH: {"suffix_draft": 0, "spec": 3}, MOE: {"suffix_draft": 0}}
CUT_DRAFTS = {"spec_min_p": 0.001}
# Two thirds of MOE's experts. With a cache, a GPU would by default verify only some of the drafts.
LONG_CHAIN_AND_CACHE = {"suffix_draft": 0, "spec": 8, "expert_cache": 44, "spec_adapt": False}
MODES = {
    "greedy": GREEDY | {"presence_penalty": 3},  # without it, random weights soon loop
    "looping": GREEDY,
    "sampled": SAMPLED,
    "filtered": SAMPLED | {"top_k": 200, "top_p": 0.9, "min_p": 0.01, "frequency_penalty": 0.5, "logprobs": 5},
    "repeating": SAMPLED | {"presence_penalty": -9},  # so that suffix drafts are sometimes right
}
PROMPT_LENGTHS = (3, 8, 9, 20, 31, 32, 32, 30, 70, 41)
REQUESTS = [
    (random_ids(length, seed=length), MODES[mode] | {"max_new_tokens": 34 - 2 * i, "seed": length})
    for i, (length, mode) in enumerate(zip(PROMPT_LENGTHS, itertools.cycle(["greedy", "sampled"])))
]


def run(engine, mode, prompt=PROMPT, **options):
    return engine.generate(prompt, **{"max_new_tokens": LENGTH} | MODES[mode] | options)


@pytest.fixture(scope="module")
def engines(tiny_model, shallow_flash):
    """engines(preset, **options): the last few stay loaded."""

    @functools.lru_cache(4)
    def engine(preset, **options):
        return load(shallow_flash if preset == FLASH else tiny_model(preset), **options)

    return engine


@pytest.fixture(scope="module")
def plain(engines):
    @functools.cache
    def decode(preset, mode, length=LENGTH, **options):
        result = run(engines(preset, **PLAIN | options), mode, max_new_tokens=length)
        assert (len(result.tokens), result.rounds, result.drafts_offered) == (length, length, 0)
        if mode not in ("looping", "repeating"):
            assert_varied(result)
        return result

    return decode


@pytest.fixture(scope="module")
def alone(engines):
    return [bits(engines(FLASH, **PLAIN).generate(prompt, **options)) for prompt, options in REQUESTS]


def run_script(engine, mode, wanted, order):
    """Each round offers so many drafts, of which so many are right. Those after the wrong one are right again."""
    script, text = iter(order), PROMPT + wanted.tokens

    def drafter(history):
        offered, accepted = next(script, (0, 0))
        return [token ^ (i == accepted) for i, token in enumerate(text[len(history) :][:offered])]

    result = run(engine, mode, max_new_tokens=PATTERNS_LENGTH, drafter=drafter, record=True)
    assert bits(result) == bits(wanted)
    assert [(len(each.drafts), each.accepted) for each in result.record[1:]][: len(order)] == order


@pytest.mark.parametrize(
    ("preset", "mode", "options"), [(FLASH, "greedy", PLAIN), (MOE, "sampled", LONG_CHAIN_AND_CACHE)], ids=[FLASH, MOE]
)
def test_every_pattern_of_offered_and_accepted_drafts(engines, plain, preset, mode, options):
    """With a spec of 1 there is no head, and a Python drafter has a whole window."""
    order = random.Random(preset + mode).sample(PATTERNS, len(PATTERNS))
    run_script(engines(preset, **options), mode, plain(preset, mode, PATTERNS_LENGTH), order)


def test_an_expert_cache_under_the_longest_chain_of_drafts(engines, plain):
    """test_executors.py has the smallest cache that there can be."""
    result = run(engines(MOE, **LONG_CHAIN_AND_CACHE), "sampled")
    assert bits(result) == bits(plain(MOE, "sampled"))
    assert result.expert_slots == 44 < result.expert_misses
    assert result.expert_hits and result.offered_by_position[6]


def test_filters_penalties_and_alternatives_are_those_without_drafts(engines, plain):
    wanted = plain(FLASH, "filtered", PATTERNS_LENGTH)
    assert all(len(each) == 5 for each in wanted.top_logprobs)
    run_script(engines(FLASH, **PLAIN), "filtered", wanted, PATTERNS)


@pytest.mark.parametrize("kv", ["bf16", "int8"])
@SLOW
def test_every_pattern_with_a_narrow_cache(engines, plain, kv):
    wanted = plain(FLASH, "sampled", PATTERNS_LENGTH, kv=kv)
    assert wanted.logprobs[:LENGTH] != plain(FLASH, "sampled").logprobs
    run_script(engines(FLASH, **PLAIN, kv=kv), "sampled", wanted, PATTERNS)


@pytest.mark.parametrize("mode", ["greedy", "looping"])
def test_the_heads_greedy_drafts(engines, plain, mode):
    result = run(engines(FLASH, **HEAD[FLASH]), mode)
    assert bits(result) == bits(plain(FLASH, mode))
    assert result.drafts_offered > 2 * (result.rounds - 3)


def test_sampled_drafts_are_accepted_as_they_share_the_noise(engines, plain):
    result = run(engines(FLASH, **HEAD[FLASH]), "sampled")
    assert bits(result) == bits(plain(FLASH, "sampled"))
    assert result.accepted_by_position[0] > 0.15 * result.offered_by_position[0]  # by chance, 0.001
    assert result.rounds + result.drafts_accepted == LENGTH


@pytest.mark.parametrize(
    ("preset", "spec", "length"), [(FLASH, 1, PATTERNS_LENGTH), (DENSE, 4, LENGTH)], ids=["alone", "with-the-head"]
)
def test_suffix_drafts(engines, plain, preset, spec, length):
    engine = engines(preset, spec=spec, suffix_draft=1, **CUT_DRAFTS)
    result = run(engine, "repeating", max_new_tokens=length, record=True)
    assert bits(result) == bits(plain(preset, "repeating", length))
    repeats = [each for each in result.record if each.drafts and np.isnan(each.probabilities).all()]
    assert 0 < sum(each.accepted for each in repeats) < sum(len(each.drafts) for each in repeats)


def test_a_grammar_keeps_the_drafts_and_gives_the_same_bits(engines):
    """The constant repeats, so that suffix drafts are right, and then stops repeating, so that they are forbidden."""
    items = [{"const": "日本日本日本日本語"}, {"type": "string", "minLength": 30, "maxLength": 30}]
    options = {
        "max_new_tokens": PATTERNS_LENGTH,
        "ignore_eos": False,
        "json_schema": {"type": "array", "prefixItems": items, "minItems": 2, "maxItems": 2},
    }
    result = run(engines(FLASH, spec=1, suffix_draft=1, **CUT_DRAFTS), "sampled", **options)
    assert bits(result) == bits(run(engines(FLASH, **PLAIN), "sampled", **options))
    constant, free = json.loads(result.text)
    assert (constant, len(free)) == (items[0]["const"], 30)
    assert 8 < result.drafts_accepted < result.drafts_offered


def test_biases_are_added_to_the_logits_with_drafts_too(engines):
    plain, biases = engines(FLASH, **PLAIN), {token: 1.5 * (-1) ** token for token in range(1000)}
    result = run(engines(FLASH, **HEAD[FLASH]), "looping", max_new_tokens=12, logit_bias=biases)
    assert bits(result) == bits(run(plain, "looping", max_new_tokens=12, logit_bias=biases))
    logits = plain.logits(PROMPT + result.tokens)[len(PROMPT) - 1 : -1]
    biased = logits + np.pad(list(biases.values()), (0, logits.shape[1] - 1000))
    assert result.tokens == biased.argmax(1).tolist() != logits.argmax(1).tolist()


def test_the_min_p_cut_and_the_chain_that_waits_for_each_step(engines, plain):
    options = {"suffix_draft": 0} | CUT_DRAFTS
    scanned = run(engines(DENSE, **options), "sampled", record=True)
    stepped = run(engines(DENSE, **options, draft_chain_batch=False), "sampled", record=True)
    assert bits(scanned) == bits(stepped) == bits(plain(DENSE, "sampled"))
    assert {len(each.drafts) for each in scanned.record} == {0, 1, 2, 3}
    assert min(p for each in scanned.record for p in each.probabilities) >= 0.001
    assert [each.drafts for each in stepped.record] == [each.drafts for each in scanned.record]
    assert scanned.host_waits == scanned.rounds < stepped.host_waits / 2


@pytest.mark.parametrize("batch_mtp", [False, True])
def test_each_of_eight_concurrent_requests_gives_what_it_gives_alone(engines, alone, batch_mtp):
    """Two more wait for a slot, so requests join and leave. On kernels, windows of 3 rows straddle the tiles."""
    engine = engines(FLASH, **HEAD[FLASH], batch_mtp=batch_mtp)
    streams, most_at_once = [engine.stream(prompt, **options) for prompt, options in REQUESTS], 0
    for stream in streams:
        for _ in stream:
            most_at_once = max(most_at_once, sum(bool(s.result.tokens) > bool(s.result.finish_reason) for s in streams))
    assert [bits(each.result) for each in streams] == alone
    assert most_at_once == 8
    assert all(each.result.drafts_offered > each.result.rounds for each in streams[:8]) == batch_mtp


def test_a_request_is_untouched_by_its_neighbours_settings(engines, plain):
    engine = engines(FLASH, **HEAD[FLASH], batch_mtp=True)
    modes = ("filtered", "looping", "sampled")
    streams = {mode: engine.stream(PROMPT, max_new_tokens=LENGTH, **MODES[mode]) for mode in modes}
    for mode, stream in streams.items():
        list(stream)
        assert bits(stream.result) == bits(plain(FLASH, mode))


@pytest.mark.parametrize("table", ["device", "host", "disk"])
def test_the_place_of_the_ngram_table(engines, plain, table):
    engine = engines(FLASH, **HEAD[FLASH], ngram_table=table)
    assert engine.plan.ngram_table == table
    assert bits(run(engine, "sampled")) == bits(plain(FLASH, "sampled"))


@pytest.mark.parametrize(("preset", "cuts"), [(FLASH, (1,)), (MOE, (1, 3))], ids=str)
def test_a_split_on_one_device(engines, plain, preset, cuts):
    engine = engines(preset, **HEAD[preset], layer_split=cuts, split_device=(0,) * len(cuts))
    assert len(engine.plan.stages) == len(cuts) + 1
    result = run(engine, "sampled")
    assert bits(result) == bits(plain(preset, "sampled")) and result.drafts_accepted


@pytest.mark.skipif(len(jax.devices("cpu")) < 2, reason="needs a second CPU device")
@pytest.mark.parametrize("overlap", [False, True])
def test_the_drafter_on_a_cpu_device(engines, plain, overlap):
    result = run(engines(FLASH, **HEAD[FLASH], draft_device="cpu:1", draft_prefill_parallel=overlap), "sampled")
    assert bits(result) == bits(plain(FLASH, "sampled"))
    assert result.drafts_accepted
