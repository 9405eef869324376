"""Hugging Face models against transformers' logits (tests/golden/README.md)."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.rows import Rows
from strata_jax import Engine
from strata_jax.checkpoint import open_checkpoint
from strata_jax.model import Decoder, Loader, Source, StateShape
from tests.engine.support import GOLDEN, PLAIN
from tests.model.support import through_layers

FLOAT32 = {"kv": "f32", "kernels": "reference", "main_device": "cpu:0", "max_context": 400, "prefill": 64} | PLAIN


@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe", "qwen35"])
def test_tiny_random_safetensors(architecture):
    golden = np.load(GOLDEN / f"hf-{architecture}.npz")
    with Engine.load(GOLDEN / f"hf-{architecture}", **FLOAT32) as engine:
        chex.assert_trees_all_close(engine.logits(golden["ids"]), golden["logits"], atol=1e-4, rtol=0)


def test_the_flax_modules_work_without_an_engine():
    golden, checkpoint = np.load(GOLDEN / "hf-llama.npz"), open_checkpoint(GOLDEN / "hf-llama")
    decoder = Loader().load(Decoder(checkpoint.config, Source(checkpoint.tensors, widen=True)), jax.devices()[0])

    @jax.jit
    def logits(decoder, ids):
        first, count = np.zeros(1, np.int32), np.array([len(ids)], np.int32)
        residual, step = decoder.embedding(ids[:, None], Rows.of(len(ids), first, count, first, first, chunk=True))
        residual, *_ = through_layers(decoder, residual, decoder.empty_state(StateShape(1, 256, "f32")), None, step)
        return decoder.head(residual)[1]

    chex.assert_trees_all_close(logits(decoder, golden["ids"]), golden["logits"], atol=1e-4, rtol=0)


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("name", ["smollm2", pytest.param("granite", marks=pytest.mark.slow)])
def test_a_real_model_and_its_q8_0(name):
    """One test, since a load takes long and Granite takes 5 GB."""
    golden, prose = np.load(GOLDEN / f"{name}.npz"), Path(__file__).with_name("prose.txt").read_text("utf-8")
    with Engine.load(str(golden["model"]), **FLOAT32) as engine:
        assert engine.encode(json.loads(str(golden["messages"]))) == golden["ids"].tolist()
        logits = engine.logits(golden["ids"])
        assert engine.generate(golden["ids"], max_new_tokens=16).tokens == golden["greedy_ids"].tolist()
        exact = log_softmax(engine.logits(prose))
    chex.assert_trees_all_close(
        np.take_along_axis(logits, golden["top_ids"], 1), golden["top_logits"], atol=1e-3, rtol=0
    )
    chex.assert_trees_all_close(jax.nn.logsumexp(logits, 1), golden["logsumexp"], atol=1e-3, rtol=0)
    with Engine.load(str(golden["model"]), quantize="q8_0", **FLOAT32) as engine:
        quantised = log_softmax(engine.logits(prose))
    assert len(exact) > 250
    assert 0 < (np.exp(exact) * (exact - quantised)).sum(1).mean() < 0.01
