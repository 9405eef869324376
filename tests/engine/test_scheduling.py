"""Requests share the engine: they interleave, cancel and fail without touching each other."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from tests.engine.support import PROMPT, SAMPLED, bits, load, random_ids

REPLY = SAMPLED | {"max_new_tokens": 40}


@pytest.fixture
def neighbour(engine, reply):
    """A request that is under way during the test, and must come out as it does alone."""
    stream = engine.stream(PROMPT, **REPLY)
    next(stream)
    yield stream
    list(stream)
    assert bits(stream.result) == bits(reply)
    assert not engine._scheduler.busy


def test_a_long_prompt_is_read_between_the_rounds_of_others(engine, neighbour):
    before = len(neighbour.result.tokens)
    engine.generate(random_ids(100, seed=1), max_new_tokens=1, **SAMPLED)
    assert len(neighbour.result.tokens) - before >= 16  # eight rounds after each of the first two chunks


def test_threads_share_the_slots(engine, reply):
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda count: engine.generate(PROMPT, max_new_tokens=count, **SAMPLED), (9, 12, 15)))
    assert [each.logprobs for each in results] == [reply.logprobs[:count] for count in (9, 12, 15)]


def test_a_batch_with_one_bad_prompt_starts_nothing(engine):
    with pytest.raises(StrataError, match="1024 in the prompt"):
        engine.generate_batch([[1, 2], [1024]])
    assert not engine._scheduler.busy


@pytest.mark.parametrize("started", [False, True])
def test_closing_a_stream_frees_its_slot_by_the_next_round(engine, neighbour, started):
    stream = engine.stream([1, 2, 3], **SAMPLED)
    if started:
        next(stream)
    made = len(stream.result.tokens)
    stream.close()
    list(stream)
    assert (stream.result.finish_reason, len(stream.result.tokens)) == ("cancelled", made)
    assert len(engine._scheduler.active) == 1


def test_dropping_a_stream_cancels_it(engine, neighbour):
    result = engine.stream([1, 2, 3], **SAMPLED).result
    engine.generate([4], max_new_tokens=1, **SAMPLED)
    assert (result.finish_reason, result.tokens) == ("cancelled", [])


@pytest.mark.parametrize(
    ("drafter", "error", "message"),
    [
        (lambda history: 1 / 0, ZeroDivisionError, "division"),
        (lambda history: [1024], StrataError, "1024 in what the drafter returned"),
        (lambda history: "text", StrataError, "must be a list of token ids"),
    ],
)
def test_a_faulty_drafter_ends_its_request_alone(engine, neighbour, drafter, error, message):
    with pytest.raises(error, match=message):
        engine.generate([1, 2, 3], drafter=drafter, **REPLY)


def test_a_drafter_that_calls_the_engine_is_refused_instead_of_hanging(engine):
    with pytest.raises(StrataError, match="cannot use the engine that is calling it"):
        engine.generate([1, 2, 3], drafter=lambda history: engine.generate(history).tokens, **REPLY)
    assert engine.generate([1], max_new_tokens=1, **SAMPLED).finish_reason == "length"


def test_running_out_of_memory_in_a_prompt_ends_that_request_alone(engine, neighbour, monkeypatch):
    def exhausted(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 GiB")

    monkeypatch.setattr(engine._scheduler.pipeline, "read", exhausted)
    with pytest.raises(StrataError, match=r"ran out of memory; lower --vram-limit or --prefill"):
        engine.generate(random_ids(50), **REPLY)


def test_a_failure_that_takes_shared_state_ends_all_requests_and_the_engine_lives(engine, reply, monkeypatch):
    pipeline = engine._scheduler.pipeline

    def fail_after_donation(*_, **__):
        jax.tree.leaves(pipeline.stages[0].states)[0].delete()
        raise jax.errors.JaxRuntimeError("INTERNAL: lost")

    running = engine.stream(PROMPT, **REPLY)
    next(running)
    with monkeypatch.context() as patched:
        patched.setattr(pipeline, "read", fail_after_donation)
        for request in (lambda: engine.generate(random_ids(50), **REPLY), lambda: list(running)):
            with pytest.raises(RuntimeError, match="lost"):
                request()
    assert bits(engine.generate(PROMPT, **REPLY)) == bits(reply)


def test_an_interrupt_leaves_the_engine_usable(engine, reply):
    def interrupt(history):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPT, drafter=interrupt, **REPLY)
    assert bits(engine.generate(PROMPT, **REPLY)) == bits(reply)


def test_a_damaged_weight_fails_the_request_that_reads_it_and_no_later_one(flash, reply, tmp_path):
    """One token's embedding is NaN, which then fills the slot's state."""
    bad = 1016
    row = open_checkpoint(flash).tensors["token_embd"].read(bad, bad + 1).tobytes()
    (tmp_path / "damaged.gguf").write_bytes(flash.read_bytes().replace(row, b"\xff" * len(row)))
    with load(tmp_path / "damaged.gguf", spec=4, suffix_draft=0) as engine:
        healthy = engine.stream(PROMPT, **REPLY)
        doomed = [engine.stream([bad, *random_ids(length)], **REPLY) for length in (3, 100)]
        for stream in doomed:
            with pytest.raises(StrataError, match="not finite"):
                list(stream)
        list(healthy)
        for result in (healthy.result, *engine.generate_batch([PROMPT] * 3, **REPLY)):
            assert bits(result) == bits(reply)
