"""The keywords of Engine.load and of the generating methods, and the environment that a load reads."""

import contextlib
import json
import logging

import pytest

from strata_jax import Engine, StrataError
from tests.released.models import FILTERS_THAT_LEAVE_ONE, LOAD, PENALTIES_THAT_FORBID_REPEATS, PROMPT, SAMPLED, VOCAB
from tests.released.options import GENERATING, LOADING, defaults


def memory_uses(engine):
    """The plan's table without the totals, which name the memory that is free just now."""
    return [line.split() for line in str(engine.plan).splitlines() if "total" not in line]


def test_load_defaults(model):
    with Engine.load(model, **defaults(LOADING)) as spelled_out, contextlib.closing(Engine(str(model))) as implied:
        assert memory_uses(spelled_out) == memory_uses(implied)
        assert len(implied.encode([1] * 4096)) == 4096
        with pytest.raises(StrataError):
            implied.encode([1] * 4097)


@pytest.mark.parametrize(
    "keywords",
    [
        {"kv": "int8", "kernels": "reference", "mtp": "none", "batch": 8, "reuse_memory": 1 << 20},
        {"draft_head_type": "q4_0", "spec": 8, "spec_min_p": 0.5, "draft_chain_batch": False, "batch_mtp": True},
        {"cpu_devices": 3, "main_device": "cpu:1", "draft_device": "cpu:2", "draft_prefill_parallel": True},
        {"auto_roles": True, "vram_limit": "12GiB", "ngram_table": "host"},
        {"layer_split": [1], "split_device": [0]},
    ],
)
def test_load_takes_other_values(model, engine, keywords):
    with Engine.load(model, **LOAD | keywords, reuse=False) as other:
        assert memory_uses(other) != memory_uses(engine)


def test_draft_vocab_and_debug_mtp(model, tmp_path, monkeypatch, caplog):
    (tmp_path / "ids.txt").write_text("5, 6, 7")
    monkeypatch.setenv("STRATA_DEBUG_MTP", "1")
    with caplog.at_level(logging.INFO, "strata_jax"):
        Engine.load(model, **LOAD, draft_vocab=tmp_path / "ids.txt").close()
    assert "vocabulary of 3 tokens" in caplog.text
    assert "top two tokens" in caplog.text


@pytest.mark.parametrize(("setting", "way"), [("0", "window by window"), ("1", "one pass"), ("", "one pass")])
def test_split_mtp_batch(model, monkeypatch, caplog, setting, way):
    monkeypatch.setenv("STRATA_SPLIT_MTP_BATCH", setting)
    with caplog.at_level(logging.INFO, "strata_jax"):
        Engine.load(model, layer_split=1, split_device=0).close()
    assert way in caplog.text


def test_generate_defaults(engine, greedy):
    spelled_out = engine.generate(PROMPT, **defaults(GENERATING) | {"ignore_eos": True})
    implied = engine.generate(PROMPT, ignore_eos=True)
    assert len(implied.tokens) == 256
    assert spelled_out.tokens == implied.tokens
    assert (implied.record, implied.experts, any(implied.top_logprobs)) == ([], None, False)


def sampled(engine, **keywords):
    return engine.generate(PROMPT, **{"max_new_tokens": 12, "ignore_eos": True, "logprobs": 2} | SAMPLED | keywords)


def test_temperature_and_seed(engine, greedy):
    first, again, other = (sampled(engine, seed=seed).tokens for seed in (0, None, 1))
    assert first == again
    assert len({tuple(first), tuple(other), tuple(greedy.tokens)}) == 3


@pytest.mark.parametrize(("name", "value"), FILTERS_THAT_LEAVE_ONE.items())
def test_filters_and_logprobs(engine, greedy, name, value):
    result = sampled(engine, **{name: value})
    assert result.tokens == greedy.tokens
    assert result.logprobs == pytest.approx(greedy.logprobs, abs=1e-4)
    assert [best for (best, _), _second in result.top_logprobs] == greedy.tokens


@pytest.mark.parametrize(("name", "value"), PENALTIES_THAT_FORBID_REPEATS.items())
def test_penalties(engine, name, value):
    length = VOCAB // 8
    assert len(set(sampled(engine, max_new_tokens=length, top_k=1).tokens)) < length
    assert len(set(sampled(engine, max_new_tokens=length, top_k=1, **{name: value}).tokens)) == length


def test_stop(engine, greedy):
    word = next(piece for piece in greedy.pieces[3:] if piece.isascii() and piece)
    for stop in (word, ["never written", word]):
        result = engine.generate(PROMPT, max_new_tokens=12, ignore_eos=True, stop=stop)
        assert (result.text, result.finish_reason) == (greedy.text.partition(word)[0], "stop")


def test_json_schema(engine):
    assert json.loads(engine.generate(PROMPT, json_schema={"enum": ["yes", "no"]}).text) in ("yes", "no")
