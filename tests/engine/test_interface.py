"""The engine as a notebook sees it."""

import gc
import json
import logging

import chex
import jax
import numpy as np
import pytest

from strata_jax import Engine, Result, StrataError
from tests.engine.support import PROMPT, SAMPLED, load, log_softmax, oracle


def test_accepted_drafts_carry_the_models_own_log_probabilities(engine, reply):
    result = engine.generate(PROMPT, max_new_tokens=40, drafter=oracle(PROMPT, reply.tokens), **SAMPLED)
    logprobs = log_softmax(engine.logits(PROMPT + result.tokens)[len(PROMPT) - 1 : -1])
    assert result.drafts_accepted == sum(result.from_draft) == 29
    chex.assert_trees_all_close(np.array(result.logprobs), logprobs[range(40), result.tokens], atol=1e-4, rtol=0)


def test_the_record_tells_each_round(engine, flash):
    result = engine.generate(PROMPT, max_new_tokens=20, record=True, time_drafts=True, **SAMPLED)
    assert len(result.record) == result.rounds == result.host_waits / 3
    assert 0 < result.draft_seconds < result.prompt_seconds + result.decode_seconds
    assert sum(each.seconds for each in result.record) == pytest.approx(result.prompt_seconds + result.decode_seconds)
    made = 0
    for each in result.record:
        assert each.drafts[: each.accepted] == result.tokens[made : made + each.accepted]
        assert len(each.probabilities) == len(each.drafts) and all(0 < p < 1 for p in each.probabilities)
        made += each.accepted + 1
    assert made == 20 > result.rounds
    chex.assert_shape(result.experts, (20, 4, 4))
    undrafted = engine.generate(PROMPT, max_new_tokens=20, record=True, drafter=lambda _: [], **SAMPLED)
    chex.assert_trees_all_equal(result.experts, np.stack([each.experts[-1] for each in undrafted.record]))
    assert json.loads(json.dumps(result.as_json(), allow_nan=False))["experts"] == result.experts.tolist()


def test_a_result_marks_its_drafts_and_escapes_its_text():
    shown = Result(tokens=[1, 2], pieces=["<script>", "a & b"], from_draft=[False, True])._repr_html_()
    assert '&lt;script&gt;<mark title="accepted draft">a &amp; b</mark>' in shown
    assert "<script>" not in shown


def test_text_is_raw_and_messages_take_the_template(engine):
    messages, rendered = [{"role": "user", "content": "hi"}], "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert engine.tokenizer.decode(engine.encode("hi")) == "hi"
    assert engine.encode(messages) == engine.encode(rendered)
    options = SAMPLED | {"max_new_tokens": 3}
    assert engine.chat(messages, **options).logprobs == engine.generate(rendered, **options).logprobs


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: e.generate(""), "the prompt is empty"),
        (lambda e: e.generate([]), "the prompt is empty"),
        (lambda e: e.generate(None), "list of token ids, not NoneType"),
        (lambda e: e.generate(b"text"), "list of token ids, not bytes"),
        (lambda e: e.generate([1, -1]), "-1 in the prompt is not a token id: the model has ids 0 to 1023"),
        (lambda e: e.generate([1.0]), "1.0 in the prompt"),
        (lambda e: e.generate([[1, 2]]), r"\[1, 2\] in the prompt"),
        (lambda e: e.generate(np.ones((1, 2), int)), "list of token ids, not ndarray"),
        (lambda e: e.generate([1], max_tokens=3), "unknown option 'max_tokens'"),
        (lambda e: e.generate([1], json_schema={}, ignore_eos=True), "json_schema cannot go with"),
        (lambda e: e.generate_batch("text"), "a list of prompts"),
        (lambda e: e.chat("text"), "messages"),
        (lambda e: e.encode("text", tools=[{}]), "need a list of chat messages"),
        (lambda e: e.score([1]), "at least two tokens"),
        (lambda e: e.logits([1], window=9), "from 1 to 8 rows"),
        (lambda e: e.save_expert_profile("unwritten.json"), "--expert-cache N"),
        (lambda e: Engine.load(None), "a path or a hub id"),
    ],
)
def test_a_mistake_is_named(engine, call, message):
    with pytest.raises(StrataError, match=message):
        call(engine)


def test_draft_logits_need_a_head(flash):
    with load(flash, mtp="none") as engine, pytest.raises(StrataError, match="no draft head"):
        engine.draft_logits([1, 2])


def live_bytes():
    gc.collect()
    return sum(each.nbytes for each in jax.live_arrays())


@pytest.mark.parametrize("options", [{}, {"expert_cache": 16}], ids=["resident", "cached"])
def test_close_gives_the_memory_back_though_a_traceback_and_a_stream_remain(flash, options):
    before = live_bytes()
    engine = load(flash, suffix_draft=0, reuse=True, **options)
    stream = engine.stream(PROMPT, **SAMPLED)
    with pytest.raises(ZeroDivisionError) as kept:
        engine.generate(PROMPT, drafter=lambda _: 1 / 0, **SAMPLED)
    assert live_bytes() - before > flash.stat().st_size
    engine.close()
    engine.close()
    assert live_bytes() - before < 1 << 16, kept
    list(stream)
    assert stream.result.finish_reason == "cancelled"
    with pytest.raises(StrataError, match="closed"):
        engine.generate([1])
    with pytest.raises(StrataError, match="closed"), engine.profile(flash.parent):
        pass


def test_running_out_of_memory_while_loading_is_explained(flash, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 GiB")

    monkeypatch.setattr("strata_jax.model.Loader.load", exhausted)
    with pytest.raises(StrataError, match="ran out of memory; lower --vram-limit"):
        load(flash)


def test_debugging_shows_the_head_as_bound(tiny_model, monkeypatch, caplog):
    monkeypatch.setenv("STRATA_DEBUG_MTP", "1")
    with caplog.at_level(logging.INFO), load(tiny_model("tiny-qwen35", layers=1, out="Q5_K")) as engine:
        first, second = np.argsort(-engine.draft_logits([0, 1])[0])[:2]
    assert f"type Q5_K, vocabulary of 1024 tokens, no token map, on {engine.plan.draft_device.name}" in caplog.text
    assert f": {first} (logit" in caplog.text and f", {second} (logit" in caplog.text
    assert str(engine.plan) in caplog.text
