"""Hugging Face models against transformers' logits (tests/golden/README.md)."""

import json
from pathlib import Path

import chex
import numpy as np
import pytest

from strata_jax import Engine
from tests.hub import GRANITE, SMOLLM
from tests.model.support import FLOAT32, GOLDEN, assert_close, golden

# Without `invariant`, or a real model's weights are read for every 8 tokens of a prompt.
REAL = FLOAT32 | {"max_context": 400, "prefill": 64, "spec": 1, "invariant": False}
PROSE = Path(__file__).with_name("prose.txt").read_text("utf-8")


@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe", "qwen35"])
def test_tiny_random_safetensors(architecture):
    wanted = golden(f"hf-{architecture}")
    with Engine.load(GOLDEN / f"hf-{architecture}", **FLOAT32) as engine:
        assert_close(engine.logits(wanted["ids"]), wanted["logits"])


def log_sum_exp(logits):
    return np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))


def mean_divergence(logits, other_logits):
    exact, other = (each - log_sum_exp(each) for each in (logits, other_logits))
    return (np.exp(exact) * (exact - other)).sum(1).mean()


def test_a_mixture_of_experts_in_q8_0():
    wanted = golden("hf-qwen3moe")
    with Engine.load(GOLDEN / "hf-qwen3moe", quantize="q8_0", **FLOAT32) as engine:
        logits = engine.logits(wanted["ids"])
    assert np.abs(logits - wanted["logits"]).max() > 1e-3
    assert mean_divergence(wanted["logits"], logits) < 0.01


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("granite", marks=[pytest.mark.slow, pytest.mark.hub(GRANITE)]),
        pytest.param("smollm2", marks=pytest.mark.hub),
    ],
)
def test_a_real_model(name):
    """Each window reads all the weights. So only the first rows are read in windows, and the reply has drafts."""
    wanted = golden(name)
    ids, reply = wanted["ids"].tolist(), wanted["greedy_ids"].tolist()
    with Engine.load(str(wanted["model"]), **REAL) as engine:
        assert engine.encode(json.loads(str(wanted["messages"]))) == ids
        in_a_chunk, in_windows = engine.logits(ids), engine.logits(ids[:16], window=8)
        result = engine.generate(ids, max_new_tokens=16, drafter=lambda history: (ids + reply)[len(history) :])
    assert result.tokens == reply
    for logits, rows in ((in_a_chunk, len(ids)), (in_windows, 16)):
        top_logits = np.take_along_axis(logits, wanted["top_ids"][:rows], 1)
        chex.assert_trees_all_close(top_logits, wanted["top_logits"][:rows], atol=1e-3, rtol=0)
        chex.assert_trees_all_close(log_sum_exp(logits)[:, 0], wanted["logsumexp"][:rows], atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_models_q8_0():
    def prose_logits(quantize):
        with Engine.load(SMOLLM, quantize=quantize, **REAL) as engine:
            return engine.logits(PROSE)

    exact = prose_logits("none")
    assert len(exact) > 250
    assert 0 < mean_divergence(exact, prose_logits("q8_0")) < 0.01
