"""Every executor runs the same step: with drafts, batches, an expert cache, a table on disk, stop strings and reuse."""

import functools
import itertools
import threading
import time
from types import SimpleNamespace
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Grammar
from tests.engine.support import (
    EVERYTHING,
    HAS_GPU,
    PLAIN,
    PROMPT,
    SAMPLED,
    SECOND,
    SPLIT,
    as_on_a_gpu,
    assert_varied,
    bits,
    caches_of,
    forget_conversations,
    load,
    oracle,
    random_ids,
    runner_of,
    stop_at,
)

PLACEMENTS = {
    "fused": {},
    "fused, table on the device": {"ngram_table": "device"},  # only then are many steps queued at once
    "staged": SPLIT,
    # An expert cache is a stage's, and would mean nothing new to this drafter.
    "drafter in a worker": {"draft_device": SECOND, "device_processes": "always", "expert_cache": "auto"},
    "stage in a worker": SPLIT | {"device_processes": "always"},
}
REPLY = SAMPLED | {"max_new_tokens": 20}


class Baseline:
    """Plain decoding, which makes each reply once."""

    def __init__(self, engine):
        self.engine, self._replies = engine, {}

    def generate(self, prompt, **options):
        request = repr((prompt, options))
        if request not in self._replies:
            forget_conversations(self.engine)
            self._replies[request] = self.engine.generate(prompt, **options)
        return self._replies[request]

    @functools.cached_property
    def turns(self):
        forget_conversations(self.engine)
        return converse(self.engine)


def converse(engine):
    options, history = REPLY | {"max_new_tokens": 8}, random_ids(40, seed=40)
    history += engine.generate(history, **options).tokens
    # The second finds the conversation's last page taken, and so starts from a copy.
    return engine.generate_batch([history + random_ids(12, seed) for seed in (13, 14)], **options)


@pytest.fixture(scope="module")
def baselines(flash):
    """XLA rounds the reference differently inside a loop, so on a CPU the fused loop has its own."""

    @functools.cache
    def baseline(fused):
        engine = load(flash, **PLAIN, reuse=True, ngram_table="device")
        return Baseline(as_on_a_gpu(engine, fused=True) if fused else engine)

    return lambda fused: baseline(fused and not HAS_GPU)


@pytest.fixture(
    scope="module",
    params=[each if each in ("fused", "staged") else pytest.param(each, marks=pytest.mark.slow) for each in PLACEMENTS],
)
def engines(request, flash, baselines):
    fused = request.param.startswith("fused")
    with load(flash, **EVERYTHING | PLACEMENTS[request.param]) as engine:
        if fused:
            as_on_a_gpu(engine, fused=True)
        runner_of(engine).steps.fuses = fused
        yield engine, baselines(fused)


@pytest.fixture
def fresh(engines):
    """fresh(length): a prompt that the engine has not seen in another test."""
    engine, _ = engines
    forget_conversations(engine)
    return lambda length: random_ids(length, seed=length)


def test_the_heads_drafts(engines, fresh, reply):
    engine, plain = engines
    result = engine.generate(PROMPT, **REPLY)
    assert bits(result) == bits(plain.generate(PROMPT, **REPLY))
    assert_varied(result)
    assert result.drafts_accepted
    assert result.expert_misses or caches_of(engine).pools[0].value.cache is None
    assert result.tokens == reply.tokens[:20]
    chex.assert_trees_all_close(np.float32(result.logprobs), np.float32(reply.logprobs[:20]), atol=1e-4, rtol=0)


def test_the_fused_loop_has_its_next_step_before_a_token_is_recorded(engines, fresh):
    engine, _ = engines
    runner, queued = runner_of(engine), []
    if not runner.steps.fuses:
        pytest.skip("a staged step is sent once the last is recorded")
    reply = engine.submit(fresh(5), on_event=lambda _: queued.append(runner.lookahead.requests_in_flight), **REPLY)
    assert len(reply.result.tokens) == 20 and all(queued[1:10])


def test_warming_up_compiles_each_loop_once_and_beside_the_prompts(tiny_model):
    """No other test has this shape, so that nothing is compiled yet."""
    compiled_on = []

    def note(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "decode_loop" in fun_name:
            compiled_on.append(threading.current_thread().name)

    with load(tiny_model("tiny-qwen35", layers=1), batch=2, max_context=100) as engine:
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            as_on_a_gpu(engine, fused=True).warm_up(time_drafts=False)
            engine.generate_batch([PROMPT, PROMPT[:9]], **REPLY)
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
    assert len(compiled_on) == 2 and all("compiler" in name for name in compiled_on)  # with drafts, and without


def test_a_batch_of_requests_with_every_kind_of_need(engines, fresh):
    engine, plain = engines
    requests = [
        (fresh(3), REPLY | {"top_p": 0.9, "logprobs": 3, "frequency_penalty": 0.5}),
        (fresh(9), REPLY | {"temperature": 0, "presence_penalty": 3, "max_new_tokens": 9}),
        (fresh(12), REPLY | {"ignore_eos": False, "json_schema": {"type": "array", "minItems": 9}}),
        (fresh(41), REPLY),
    ]
    alone = [plain.generate(prompt, **options) for prompt, options in requests]
    prompt, options = requests[-1]
    requests[-1] = prompt, options | {"drafter": oracle(prompt, alone[-1].tokens)}
    together = [engine.submit(prompt, **options) for prompt, options in requests]
    assert [bits(each.result) for each in together] == list(map(bits, alone))
    assert together[-1].result.acceptance == 1


def test_a_stop_string_and_then_the_same_prompt_again(engines, fresh, reply):
    options = REPLY | {"stop": stop_at(reply, 12)}
    stopped, wanted = (each.generate(PROMPT, **options) for each in engines)
    assert (bits(stopped), stopped.finish_reason, len(stopped.tokens)) == (bits(wanted), "stop", 13)
    again, wanted = (each.generate(PROMPT, **REPLY) for each in engines)
    assert (bits(again), again.reused_tokens) == (bits(wanted), len(PROMPT) - 8)


def test_a_conversation_that_two_requests_take_up_again(engines, fresh):
    engine, plain = engines
    turns = converse(engine)
    assert [each.reused_tokens for each in turns] == [47, 47]
    assert list(map(bits, turns)) == list(map(bits, plain.turns))


def test_a_host_that_is_slower_than_the_devices_patience_changes_no_token(engines, fresh):
    engine, plain = engines
    prompt, options = fresh(5), REPLY | {"max_new_tokens": 4}
    slowed = engine.submit(prompt, on_event=lambda _: time.sleep(0.15), **options)
    assert bits(slowed.result) == bits(plain.generate(prompt, **options))


def test_masks_that_come_late_cost_a_step_and_change_no_token(engines, fresh, monkeypatch):
    engine, plain = engines
    prompt, calls = fresh(12), itertools.count()
    options = REPLY | {"max_new_tokens": 9, "ignore_eos": False, "json_schema": {"type": "array", "minItems": 9}}
    wanted = plain.generate(prompt, **options)

    def sometimes_slow(grammar, drafts, real=Grammar.look_ahead):
        time.sleep(0.2 * (next(calls) % 3 == 0))
        return real(grammar, drafts)

    monkeypatch.setattr(Grammar, "look_ahead", sometimes_slow)
    result = engine.generate(prompt, **options)
    assert bits(result) == bits(wanted)
    assert result.drafts_offered
    assert (result.rounds + result.drafts_accepted > 9) == runner_of(engine).steps.queues_ahead


def test_a_worker_captures_but_takes_no_function(engines):
    engine, _ = engines
    if not engine.plan.stages[-1].in_worker:
        pytest.skip("no stage is in a worker")
    options = REPLY | {"capture": ["layers.2.router"], "record": True, "max_new_tokens": 6}
    result, wanted = (each.generate(PROMPT[:40], **options) for each in engines)
    chex.assert_trees_all_equal((result.captured, result.prompt_experts), (wanted.captured, wanted.prompt_experts))
    with pytest.raises(StrataError, match="the hook in layer 2 would run in the worker process"):
        engine.submit(PROMPT, hooks={"layers.2.router": abs})
    with pytest.raises(StrataError, match=r"a drafter with start and propose.* would run in the worker process"):
        engine.submit(PROMPT, drafter=SimpleNamespace(start=tuple, propose=None))


def test_a_lone_request_with_a_grammar_has_its_steps_queued_before_their_masks(engines, fresh):
    engine, plain = engines
    prompt, runner = fresh(12), runner_of(engine)
    options = REPLY | {"max_new_tokens": 12, "ignore_eos": False, "json_schema": {"type": "array", "minItems": 12}}
    with mock.patch.object(runner.steps, "supply_masks", wraps=runner.steps.supply_masks) as supplied:
        result = engine.generate(prompt, **options)
    assert bits(result) == bits(plain.generate(prompt, **options))
    assert bool(supplied.call_count) == (runner.steps.lookahead > 2)

    forget_conversations(engine)
    stopped = engine.generate(prompt, stop=stop_at(result, 6), **options)  # while a step waits for its masks
    assert stopped.tokens == result.tokens[:7]
    assert not runner.steps._queue.masks.expired


@pytest.mark.skipif(not HAS_GPU, reason="only a GPU has CUDA graphs")
@pytest.mark.parametrize("placement", [{}, {"expert_cache": 16}], ids=["resident", "cached"])
def test_an_engine_survives_both_ends_of_a_trace(tiny_model, tmp_path, placement):
    """The first trace compiles, so graphs are recorded in it. The second meets graphs that were recorded before it."""
    prompts = [random_ids(length, length) for length in (800, *range(128, 135))]
    options = {"max_context": 1024, "prefill": 256, "batch_mtp": True, "suffix_draft": 0}
    with load(tiny_model("tiny-qwen4exp"), **options, **placement) as engine:

        def replies():
            alone = engine.generate(prompts[0], **REPLY)
            return list(map(bits, [alone, *engine.generate_batch(prompts, **REPLY)]))

        before = replies()
        for _ in range(2):
            with engine.profile(tmp_path):
                assert replies() == before
            assert replies() == before
