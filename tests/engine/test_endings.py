"""Where a reply ends, above all inside a run of accepted drafts, and what is left behind."""

import json

import chex
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.text import Tokenizer
from tests.engine.support import CONTEXT, PLAIN, PROMPT, SAMPLED, as_on_a_gpu, bits, load, oracle, random_ids, stop_at

HEEDING = SAMPLED | {"ignore_eos": False}


def assert_continues_as_if_read_cold(engine, history, reused):
    prompt = history + random_ids(5, seed=1)
    warm = engine.generate(prompt, max_new_tokens=6, **SAMPLED)
    assert warm.reused_tokens == reused
    cold = engine.score(prompt + warm.tokens).logprobs[-6:]
    chex.assert_trees_all_close(np.float32(warm.logprobs), cold, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("end", "stop", "limit", "count", "reason"),
    [
        (10, None, 40, 11, "stop"),
        (None, 12, 40, 13, "stop"),
        (None, None, 12, 12, "length"),
        (10, 12, 15, 11, "stop"),
        (14, 12, 16, 13, "stop"),
        (14, 12, 11, 11, "length"),
        (10, None, 11, 11, "stop"),
    ],
)
def test_the_earliest_ending_in_an_accepted_run_counts(flash, reply, monkeypatch, end, stop, limit, count, reason):
    """The third round takes tokens 9 to 16. If token 10 is an end token, so is 14."""
    if end:
        monkeypatch.setattr(Tokenizer, "end_ids", tuple(reply.tokens[end:15:4]))
    stops = [stop_at(reply, stop)] if stop else []
    with load(flash, spec=8, reuse=True) as engine:
        result = engine.generate(
            PROMPT, max_new_tokens=limit, stop=stops, drafter=oracle(PROMPT, reply.tokens), **HEEDING
        )
        assert (result.tokens, result.logprobs) == (reply.tokens[:count], reply.logprobs[:count])
        assert (result.finish_reason, result.rounds) == (reason, 3)
        shown = count - 1 if end == count - 1 else count - 2 if stop == count - 1 else count
        assert result.text == engine.tokenizer.decode(reply.tokens[:shown])
        assert_continues_as_if_read_cold(engine, PROMPT + result.tokens, len(PROMPT) + count - 1)


@pytest.mark.parametrize("ending", ["end token", "stop string", "length"])
def test_a_round_queued_ahead_leaves_no_trace(flash, reply, monkeypatch, ending):
    """A GPU queues the next round before the host has read the last."""
    if ending == "end token":
        monkeypatch.setattr(Tokenizer, "end_ids", (reply.tokens[14],))
    options = {"stop": [stop_at(reply, 12)] * (ending == "stop string"), "max_new_tokens": 20}
    with load(flash, suffix_draft=0, reuse=True, ngram_table="device") as engine:
        as_on_a_gpu(engine, fused=False)
        result = engine.generate(PROMPT, **HEEDING | options)
        count = {"end token": 15, "stop string": 13, "length": 20}[ending]
        assert (result.tokens, result.logprobs) == (reply.tokens[:count], reply.logprobs[:count])
        reused = len(PROMPT) - 8 if ending == "stop string" else len(PROMPT) + count - 1
        assert_continues_as_if_read_cold(engine, PROMPT + result.tokens, reused)


def test_ignore_eos_goes_past_an_end_token(flash, reply, monkeypatch):
    monkeypatch.setattr(Tokenizer, "end_ids", (reply.tokens[14],))
    with load(flash, **PLAIN) as engine:
        assert engine.generate(PROMPT, max_new_tokens=20, **SAMPLED).tokens == reply.tokens[:20]


@pytest.mark.parametrize("room", [1, 2, 11])
def test_windows_shrink_at_the_end_of_the_context(flash, engine, room):
    prompt = random_ids(CONTEXT - room)
    with load(flash, **PLAIN) as plain:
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
