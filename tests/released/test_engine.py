"""The members of Engine and what they return, as docs/python.md gives them."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from strata_jax import Engine, Result, Score, StrataError, Stream
from tests.released.models import CACHE, CHAT, CONTENT, CONTEXT, EXPERTS, LAYERS, LOAD, PROMPT, USED, VOCAB, WEATHER
from tests.released.options import RESULT_FIELDS, ROUND_FIELDS

TWELVE = {"max_new_tokens": 12, "ignore_eos": True}


def test_the_models_own_attributes(engine):
    assert engine.name == "tiny-qwen35moe"
    assert (engine.config.layers, engine.config.vocab, engine.config.moe.experts) == (LAYERS, VOCAB, EXPERTS)
    assert engine.tokenizer.decode(engine.tokenizer.encode("Hello")) == "Hello"
    assert engine.tokenizer.token_text(ord("A")) == "A"
    assert str(CONTEXT) in str(engine.plan)


def test_a_prompt_is_text_ids_or_messages(engine):
    assert engine.encode("AB") == [ord("A"), ord("B")]
    for ids in (PROMPT, tuple(PROMPT), range(1, 5), np.array(PROMPT), jax.numpy.array(PROMPT)):
        assert engine.encode(ids) == PROMPT
    assert engine.encode(CHAT) == engine.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_result(greedy):
    assert isinstance(greedy, Result)
    assert [name for name, kind in RESULT_FIELDS.items() if not isinstance(getattr(greedy, name), kind)] == []
    assert len(greedy.tokens) == len(greedy.logprobs) == len(greedy.pieces) == len(greedy.from_draft) == 12
    assert "".join(greedy.pieces) == greedy.text
    assert (greedy.finish_reason, greedy.prompt_tokens, greedy.reused_tokens) == ("length", len(PROMPT), 0)
    assert greedy.drafts_offered == sum(greedy.offered_by_position) > 0
    assert greedy.drafts_accepted == sum(greedy.accepted_by_position)
    assert greedy.acceptance == pytest.approx(greedy.drafts_accepted / greedy.drafts_offered)
    assert greedy.expert_slots == CACHE
    assert greedy.expert_hits + greedy.expert_misses > 0
    assert "12 tokens" in greedy.summary()


def test_record_and_as_json(engine, greedy):
    result = engine.generate(PROMPT, record=True, **TWELVE)
    assert (result.experts.shape, result.experts.dtype) == ((12, LAYERS, USED), np.int32)
    assert len(result.record) == result.rounds
    assert any(each.drafts for each in result.record)
    for each in result.record:
        assert each.accepted <= len(each.drafts) == len(each.probabilities)
        assert isinstance(each.seconds, float)
        assert each.experts.shape[1:] == (LAYERS, USED)

    plain = json.loads(json.dumps(result.as_json(), allow_nan=False))
    assert plain.keys() >= RESULT_FIELDS.keys()
    assert plain["record"][0].keys() >= ROUND_FIELDS
    assert (plain["tokens"], plain["experts"]) == (greedy.tokens, result.experts.tolist())


def test_batches_and_threads_give_what_a_request_gives_alone(engine, greedy):
    prompts = [PROMPT, "Hello", PROMPT]
    alone = [greedy.tokens, engine.generate("Hello", **TWELVE).tokens, greedy.tokens]
    assert [result.tokens for result in engine.generate_batch(prompts, **TWELVE)] == alone
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda prompt: engine.generate(prompt, **TWELVE).tokens, prompts)) == alone


def test_stream(engine, greedy):
    stream = engine.stream(PROMPT, **TWELVE)
    assert isinstance(stream, Stream)
    assert next(stream) + "".join(stream) == greedy.text
    assert (stream.result.tokens, stream.result.finish_reason) == (greedy.tokens, "length")


def test_closing_a_stream_cancels_it(engine, greedy):
    streams = [engine.stream(PROMPT, max_new_tokens=CONTEXT, ignore_eos=True) for _ in range(32)]
    for stream in reversed(streams):  # the last is still in the queue, however far the first has run
        stream.close()
    assert engine.generate(PROMPT, **TWELVE).tokens == greedy.tokens
    assert streams[-1].result.finish_reason == "cancelled"


def test_logits_and_score(engine, greedy):
    ids = PROMPT + greedy.tokens
    logits = engine.logits(ids)
    assert (logits.shape, logits.dtype) == ((len(ids), VOCAB), np.float32)
    assert logits[len(PROMPT) - 1 : -1].argmax(-1).tolist() == greedy.tokens
    np.testing.assert_allclose(engine.logits(ids, window=4), logits, atol=1e-3)

    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(greedy.logprobs, expected[len(PROMPT) - 1 :], atol=1e-3)
    score = engine.score(ids, logprobs=2)
    assert isinstance(score, Score)
    assert score.tokens == ids
    np.testing.assert_allclose(score.logprobs, expected, atol=1e-3)
    assert score.perplexity == pytest.approx(np.exp(-expected.mean()), rel=1e-3)
    assert [[id for id, _ in row] for row in score.top_logprobs] == np.argsort(-logits[:-1])[:, :2].tolist()


def test_draft_logits(engine):
    logits = engine.draft_logits(PROMPT, window=4)
    assert (logits.shape, logits.dtype) == ((len(PROMPT) - 1, VOCAB), np.float32)
    np.testing.assert_allclose(engine.draft_logits(PROMPT), logits, atol=1e-3)


def test_chat_and_reuse(scripted_model):
    with Engine.load(scripted_model, **LOAD) as engine:
        result = engine.chat(CHAT, tools=[WEATHER], template_variables={"enable_thinking": False})
        ids = engine.encode(CHAT, tools=[WEATHER], enable_thinking=False)
        assert engine.tokenizer.decode(ids).startswith("tool weather")
        assert (result.prompt_tokens, result.finish_reason) == (len(ids), "stop")
        assert result.text.startswith(CONTENT)
        assert result.tokens[-1] in engine.tokenizer.end_ids
        assert "<|im_end|>" not in result.text

        past_the_end = engine.generate(ids, max_new_tokens=len(result.tokens) + 2, ignore_eos=True)
        assert (past_the_end.tokens[:-2], past_the_end.finish_reason) == (result.tokens, "length")
        assert 0 < past_the_end.reused_tokens < len(ids)
    with pytest.raises(StrataError):
        engine.generate(PROMPT)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda engine: engine.generate(""),
        lambda engine: engine.generate([VOCAB]),
        lambda engine: engine.generate([1] * (CONTEXT + 1)),
        lambda engine: engine.generate(PROMPT, temperature=-1),
        lambda engine: engine.generate(PROMPT, no_such_keyword=1),
        lambda engine: Engine.load("./absent.gguf"),
    ],
)
def test_a_mistake_raises_strata_error(engine, mistake):
    with pytest.raises(StrataError):
        mistake(engine)
