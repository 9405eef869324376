"""Hugging Face models against transformers' logits (tests/golden/README.md)."""

import json
from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest

from strata_jax import Engine
from tests.engine.support import GOLDEN, PLAIN
from tests.hub import GRANITE

FLOAT32 = {"kv": "f32", "kernels": "reference", "main_device": "cpu:0", "max_context": 400, "prefill": 64} | PLAIN
IN_CHUNKS = FLOAT32 | {"invariant": False}  # or a real model's weights are read for every 8 tokens of the prose
PROSE = Path(__file__).with_name("prose.txt").read_text("utf-8")


@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe", "qwen35"])
def test_tiny_random_safetensors(architecture):
    golden = np.load(GOLDEN / f"hf-{architecture}.npz")
    with Engine.load(GOLDEN / f"hf-{architecture}", **FLOAT32) as engine:
        chex.assert_trees_all_close(engine.logits(golden["ids"]), golden["logits"], atol=1e-4, rtol=0)


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("smollm2", marks=pytest.mark.hub),
        pytest.param("granite", marks=[pytest.mark.slow, pytest.mark.hub(GRANITE)]),
    ],
)
def real(request):
    """A golden, and what one engine makes of it. The engine is closed at once, since Granite takes 5 GB."""
    golden = np.load(GOLDEN / f"{request.param}.npz")
    with Engine.load(str(golden["model"]), **IN_CHUNKS) as engine:
        return SimpleNamespace(
            golden=golden,
            ids=engine.encode(json.loads(str(golden["messages"]))),
            logits=engine.logits(golden["ids"], window=8),
            greedy_ids=engine.generate(golden["ids"], max_new_tokens=16).tokens,
            prose_logits=engine.logits(PROSE),
        )


def test_a_real_model(real):
    golden = real.golden
    assert (real.ids, real.greedy_ids) == (golden["ids"].tolist(), golden["greedy_ids"].tolist())
    top_logits = np.take_along_axis(real.logits, golden["top_ids"], 1)
    chex.assert_trees_all_close(top_logits, golden["top_logits"], atol=1e-3, rtol=0)
    chex.assert_trees_all_close(jax.nn.logsumexp(real.logits, 1), golden["logsumexp"], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_real_models_q8_0(real):
    with Engine.load(str(real.golden["model"]), quantize="q8_0", **IN_CHUNKS) as engine:
        exact, quantised = log_softmax(real.prose_logits), log_softmax(engine.logits(PROSE))
    assert len(exact) > 250
    assert 0 < (np.exp(exact) * (exact - quantised)).sum(1).mean() < 0.01
