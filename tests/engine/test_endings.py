"""Where a reply ends, above all inside a run of accepted drafts, and what is left behind."""

import functools
import json

import chex
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Tokenizer
from tests.engine.support import (
    CONTEXT,
    PLAIN,
    PROMPT,
    SAMPLED,
    as_on_a_gpu,
    bits,
    forget_conversations,
    load,
    oracle,
    random_ids,
    stop_at,
)

HEEDING = SAMPLED | {"ignore_eos": False}


def assert_continues_as_if_read_cold(engine, history, reused):
    prompt = history + random_ids(5, seed=1)
    warm = engine.generate(prompt, max_new_tokens=6, **SAMPLED)
    assert warm.reused_tokens == reused
    cold = engine.score(prompt + warm.tokens).logprobs[-6:]
    chex.assert_trees_all_close(np.float32(warm.logprobs), cold, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def plain(flash):
    with load(flash, **PLAIN) as engine:
        yield engine


@pytest.fixture(scope="module")
def engines(flash):
    """engines(**options): loaded once. Each keeps the end tokens that it was loaded with."""
    return functools.cache(lambda **options: load(flash, suffix_draft=0, reuse=True, **options))


@pytest.fixture
def ending(engines, reply, monkeypatch):
    """ending(**options): an engine without conversations, for which tokens 12 and 14 of `reply` are end tokens."""
    monkeypatch.setattr(Tokenizer, "end_ids", (reply.tokens[12], reply.tokens[14]))

    def engine(**options):
        forget_conversations(engines(**options))
        return engines(**options)

    return engine


@pytest.mark.parametrize(
    ("ignore_eos", "stop", "limit", "count", "cause"),
    [
        (False, None, 40, 13, "end token"),
        (True, 13, 40, 14, "stop string"),
        (True, None, 16, 16, "length"),
        (False, 13, 15, 13, "end token"),
        (False, 10, 16, 11, "stop string"),
        (False, 11, 10, 10, "length"),
        (False, None, 13, 13, "end token"),
    ],
)
def test_the_earliest_ending_in_an_accepted_run_counts(ending, reply, ignore_eos, stop, limit, count, cause):
    """The third round takes tokens 9 to 16."""
    engine, stops = ending(spec=1), [stop_at(reply, stop)] if stop else []
    options = SAMPLED | {"max_new_tokens": limit, "stop": stops, "ignore_eos": ignore_eos}
    result = engine.generate(PROMPT, drafter=oracle(PROMPT, reply.tokens), **options)
    assert (result.tokens, result.logprobs) == (reply.tokens[:count], reply.logprobs[:count])
    assert (result.finish_reason, result.rounds) == ("length" if cause == "length" else "stop", 3)
    hidden = {"length": 0, "end token": 1, "stop string": 2}[cause]
    assert result.text == engine.tokenizer.decode(reply.tokens[: count - hidden])
    assert_continues_as_if_read_cold(engine, PROMPT + result.tokens, len(PROMPT) + count - 1)


@pytest.mark.parametrize(("cause", "count"), [("end token", 13), ("stop string", 14), ("length", 20)])
def test_a_round_queued_ahead_leaves_no_trace(ending, reply, cause, count):
    """A GPU queues the next round before the host has read the last."""
    engine = as_on_a_gpu(ending(ngram_table="device"), fused=False)
    options = {"stop": [stop_at(reply, 13)] * (cause == "stop string"), "ignore_eos": cause != "end token"}
    result = engine.generate(PROMPT, max_new_tokens=20, **SAMPLED | options)
    assert (result.tokens, result.logprobs) == (reply.tokens[:count], reply.logprobs[:count])
    reused = len(PROMPT) - 8 if cause == "stop string" else len(PROMPT) + count - 1
    assert_continues_as_if_read_cold(engine, PROMPT + result.tokens, reused)


def test_ignore_eos_goes_past_an_end_token(ending, reply):
    assert ending(spec=1).generate(PROMPT, max_new_tokens=20, **SAMPLED).tokens == reply.tokens[:20]


@pytest.mark.parametrize("room", [1, 2, 11])
def test_windows_shrink_at_the_end_of_the_context(plain, engine, room):
    prompt = random_ids(CONTEXT - room)
    wanted = plain.generate(prompt, **SAMPLED)
    assert (len(wanted.tokens), wanted.finish_reason) == (room, "length")
    assert bits(engine.generate(prompt, **SAMPLED)) == bits(wanted)
    drafted = engine.generate(prompt, drafter=oracle(prompt, wanted.tokens + [5] * 8), **SAMPLED)
    assert (bits(drafted), drafted.finish_reason) == (bits(wanted), "length")
    assert drafted.drafts_offered == drafted.drafts_accepted == room - drafted.rounds


@pytest.mark.parametrize(("length", "limit"), [(CONTEXT, 5), (5, 0)])
def test_no_room_for_a_token(engine, length, limit):
    result = engine.generate(random_ids(length), max_new_tokens=limit)
    assert (result.tokens, result.finish_reason, result.rounds) == ([], "length", 0)


def test_a_prompt_past_the_context_is_refused_and_others_go_on(engine, reply):
    running = engine.stream(PROMPT, max_new_tokens=40, **SAMPLED)
    next(running)
    with pytest.raises(StrataError, match=f"{CONTEXT + 1} tokens, past the context of {CONTEXT}"):
        engine.generate(random_ids(CONTEXT + 1))
    list(running)
    assert bits(running.result) == bits(reply)


def test_characters_of_several_tokens_come_whole_in_each_stream(engine):
    """The tiny vocabulary spells them byte by byte, and a grammar makes the model say them."""
    texts = ["日本語😀", "🦊नमस्ते"]
    streams = [engine.stream([1, 2, 3], json_schema={"const": text}, **HEEDING) for text in texts]
    for text, stream in zip(texts, streams, strict=True):
        pieces = list(stream)
        assert "".join(pieces) == stream.result.text == json.dumps(text, ensure_ascii=False)
        assert pieces[1:-1] == list(text)
        assert stream.result.finish_reason == "stop"


def test_a_drafted_stream_joins_to_the_decoded_tokens(engine, reply):
    pieces = list(engine.stream(PROMPT, max_new_tokens=40, **SAMPLED))
    assert "".join(pieces) == reply.text == engine.tokenizer.decode(reply.tokens)
