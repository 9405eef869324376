"""Requests share the engine: they interleave, cancel and fail without touching each other."""

import logging
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from strata_jax import Finished, StrataError, Token
from strata_jax.checkpoint import open_checkpoint
from strata_jax.runtime.resources import Resources
from tests.engine.support import PROMPT, SAMPLED, bits, eventually, load, random_ids, runner_of, scheduler_of, stop_at

REPLY = SAMPLED | {"max_new_tokens": 40}


@pytest.fixture
def neighbour(engine, reply):
    """A request that is under way during the test, and must come out as it does alone."""
    stream = engine.stream(PROMPT, **REPLY)
    next(stream)
    yield stream
    list(stream)
    assert bits(stream.result) == bits(reply)
    assert not scheduler_of(engine).requests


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
    assert not scheduler_of(engine).requests


@pytest.mark.parametrize("started", [False, True])
def test_closing_a_stream_frees_its_slot_by_the_next_round(engine, neighbour, started):
    stream = engine.stream([1, 2, 3], **SAMPLED)
    if started:
        next(stream)
    made = len(stream.result.tokens)
    stream.close()
    list(stream)
    assert (stream.result.finish_reason, len(stream.result.tokens)) == ("cancelled", made)
    assert engine.stats().running == 1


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

    monkeypatch.setattr(runner_of(engine).prompts, "read", exhausted)
    with pytest.raises(StrataError, match=r"ran out of memory; lower --vram-limit or --prefill"):
        engine.generate(random_ids(50), **REPLY)


def test_a_failure_that_takes_shared_state_ends_all_requests_and_the_engine_lives(engine, reply, monkeypatch):
    runner = runner_of(engine)

    old_pool, is_held = [], []

    def fail_after_donation(*_, **__):
        caches = runner.memory.state.caches
        old_pool.append(weakref.ref(caches.pools[0].value.paged_memory))
        jax.tree.leaves(caches)[0].delete()
        raise jax.errors.JaxRuntimeError("INTERNAL: lost")

    def empty_pool(resources, real=Resources.empty_pool):
        is_held.append(old_pool[0]() is not None)  # a full card has no room for two
        return real(resources)

    running = engine.stream(PROMPT, **REPLY)
    next(running)
    with monkeypatch.context() as patched:
        patched.setattr(runner.prompts, "read", fail_after_donation)
        patched.setattr(Resources, "empty_pool", empty_pool)
        for request in (lambda: engine.generate(random_ids(50), **REPLY), lambda: list(running)):
            with pytest.raises(RuntimeError, match="lost"):
                request()
    assert bits(engine.generate(PROMPT, **REPLY)) == bits(reply) and is_held == [False]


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


def test_a_submitted_request_runs_unwatched_and_its_events_end_with_the_reason(engine, reply):
    heard = []
    handle = engine.submit(PROMPT, on_event=heard.append, **REPLY)
    eventually(lambda: heard and isinstance(heard[-1], Finished))
    *tokens, end = handle
    assert [*tokens, end] == heard and all(isinstance(each, Token) for each in tokens)
    assert [(each.id, each.text, each.logprob) for each in tokens] == list(
        zip(reply.tokens, reply.pieces, reply.logprobs, strict=True)
    )
    assert (end.reason, end.result, list(handle)) == ("length", handle.result, [])
    assert list(engine.submit(PROMPT, stop=stop_at(reply, 12), **REPLY))[-1].reason == "stop_string"


def test_a_cancelled_request_and_a_failed_one_end_under_their_own_names(engine, neighbour):
    heard = []
    with pytest.raises(ZeroDivisionError):
        list(engine.submit([1, 2, 3], drafter=lambda _: 1 / 0, on_event=heard.append, **REPLY))
    eventually(lambda: isinstance(heard[-1], Finished))
    assert (heard[-1].reason, heard[-1].result.finish_reason) == ("error", "error")
    handle = engine.submit([1, 2, 3], max_new_tokens=200, **SAMPLED)
    handle.cancel()
    assert (list(handle)[-1].reason, handle.result.finish_reason) == ("cancelled", "cancelled")


def test_stats_count_requests_with_and_without_a_slot(engine):
    streams = [engine.stream([1, 2, 3], **REPLY) for _ in range(10)]
    next(streams[0])
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.slots, stats.failure) == (8, 2, 8, None)
    for stream in streams:
        stream.close()
    list(streams[-1])


def test_ctrl_c_ends_the_call_that_it_interrupts_and_no_other_stream(engine, neighbour):
    def interrupt(history):
        if len(history) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts by ignoring it
    stream = engine.stream([1, 2, 3], drafter=interrupt, **SAMPLED)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    list(stream)
    assert stream.result.finish_reason == "cancelled"


def test_a_drafter_that_does_not_return_holds_up_only_its_own_request(engine, reply):
    release = threading.Event()
    stuck = engine.submit(PROMPT, drafter=lambda _: [] if release.wait() else None, **REPLY)
    try:
        next(stuck)
        assert bits(engine.generate(PROMPT, **REPLY)) == bits(reply)
        assert engine.stats().running == 1
    finally:
        release.set()
    assert bits(stuck.result) == bits(reply)


def test_closing_cancels_other_threads_calls_and_later_ones_raise(flash):
    engine = load(flash, suffix_draft=0)

    def keep_calling():
        reasons = []
        with pytest.raises(StrataError, match="closed"):
            while True:
                reasons.append(engine.generate([1, 2, 3], max_new_tokens=200, **SAMPLED).finish_reason)
        return reasons[-1]

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(keep_calling) for _ in range(3)]
        eventually(lambda: engine.stats().running == 3)
        engine.close()
    assert [each.result() for each in callers] == ["cancelled"] * 3


def test_a_failed_snapshot_at_the_end_of_a_reply_fails_no_request(flash, reply, monkeypatch, caplog):
    with load(flash, suffix_draft=0, reuse=True) as engine, caplog.at_level(logging.WARNING):
        streams = [engine.stream(PROMPT, **REPLY | {"max_new_tokens": count}) for count in (30, 40)]
        for stream in streams:
            next(stream)
        monkeypatch.setattr(runner_of(engine).memory, "save", lambda *_: 1 / 0)
        for stream, count in zip(streams, (30, 40), strict=True):
            list(stream)
            assert (stream.result.logprobs, stream.result.finish_reason) == (reply.logprobs[:count], "length")
        assert engine.generate(PROMPT + reply.tokens, max_new_tokens=1).reused_tokens == len(PROMPT) - 8
    assert "not saved for reuse: division by zero" in caplog.text


def test_a_long_prompt_is_overtaken_by_no_more_tokens_than_it_has(engine):
    """Three clients each send their next short prompt as soon as the last is answered."""
    answered, done = [], threading.Event()

    def send_short(event=None):
        if isinstance(event, Finished):
            answered.append(event)
        if not isinstance(event, Token) and not done.is_set() and len(answered) < 60:
            engine.submit(random_ids(20), max_new_tokens=1, on_event=send_short)

    long = engine.stream(random_ids(200), max_new_tokens=1)
    for _ in range(3):
        send_short()
    list(long)
    count = len(answered)
    done.set()
    eventually(lambda: not scheduler_of(engine).requests)
    # Ten overtake it. Then the others get their steps between its six chunks, but no new prompt goes before it.
    assert 3 <= count <= 200 // 20 + 2 * 3


def test_a_turn_that_is_nearly_all_cached_goes_before_a_cold_prompt(flash):
    with load(flash, suffix_draft=0, reuse=True) as engine:
        history = random_ids(190)
        history += engine.generate(history, max_new_tokens=12, **SAMPLED).tokens
        cold = engine.stream(random_ids(150, seed=1), max_new_tokens=1)
        turn = engine.generate([*history, 1, 2, 3], max_new_tokens=1)
        assert (turn.reused_tokens, cold.result.tokens) == (201, [])
