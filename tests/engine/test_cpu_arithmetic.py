"""The arithmetic that a CPU has for all but tiny models, which the other tests therefore miss."""

import jax
import numpy as np
import pytest

from strata_jax import load_model
from strata_jax.engine.loading import open_model, plan_for
from strata_jax.model.weights import Loader
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import stage_module
from tests.engine.support import PLAIN, PROMPT, SAMPLED, assert_varied, bits, load, oracle, random_ids
from tests.pallas_kernels.support import relative_error

ON_CPU = {"main_device": "cpu:0"}
REPLY = SAMPLED | {"max_new_tokens": 12}
# These compile soonest, and test_cpu_product.py has every type.
PLAIN_TYPES = dict.fromkeys(["embd", "out", "qkv", "gate", "o", "up"], "Q8_0") | {"down": "Q4_0"}


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr("strata_jax.placement.arithmetic._WIDEN_UP_TO", 0)
    monkeypatch.setattr("strata_jax.placement.arithmetic._TINY", 0)


@pytest.mark.parametrize(
    ("vocab", "options", "for_cpu"),
    [
        (1024, {}, False),
        (140_000, {}, True),
        (140_000, {"kernels": "reference"}, False),
        (140_000, {"kv": "f32"}, False),
        (140_000, {"invariant": False}, False),
    ],
)
def test_a_small_model_is_widened_only_if_it_is_tiny_or_on_request(hollow_model, vocab, options, for_cpu):
    arithmetic = plan_for(hollow_model("tiny-qwen35moe", vocab=vocab), LoadOptions.of(**options, **ON_CPU)).arithmetic
    assert (arithmetic.widen, arithmetic.for_cpu) == (not for_cpu, for_cpu)


@pytest.mark.parametrize(("options", "rows"), [({}, 256), ({"kernels": "reference"}, 8), ({"kv": "f32"}, 8)])
def test_only_its_own_arithmetic_reads_an_exact_prompt_in_chunks(hollow_model, options, rows):
    plan = plan_for(hollow_model("tiny-qwen35moe", vocab=140_000), LoadOptions.of(**options, **ON_CPU))
    assert plan.buckets[0] == rows


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_large")
def test_a_served_model_gets_the_modules_that_the_file_gives(shallow_flash):
    path, options = shallow_flash, LoadOptions.of(spec=1, **ON_CPU)

    def loaded(source):
        checkpoint = open_model(source, options)
        plan = plan_for(checkpoint, options)
        return Loader().load(stage_module(checkpoint, plan, plan.stages[0]), jax.devices("cpu")[0])

    from_file, from_model = loaded(path), loaded(load_model(path, device="cpu:0"))
    assert from_model.layers[0].for_cpu and from_model.layers[0].ffn.experts.layouts[0].in_lanes
    assert jax.tree.all(jax.tree.map(np.array_equal, from_model, from_file))


@pytest.mark.slow
@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(
    ("preset", "chunk"),
    [("tiny-qwen3moe", 32), ("tiny-qwen4exp", 72)],
    ids=["a chunk that could be a window", "a chunk past the largest window"],
)
def test_it_agrees_with_the_reference_and_keeps_the_promise(tiny_model, shallow_flash, monkeypatch, preset, chunk):
    model = shallow_flash if preset == "tiny-qwen4exp" else tiny_model(preset, layers=2, **PLAIN_TYPES)
    text = PROMPT[:30]
    with load(model, prefill=chunk, **PLAIN, **ON_CPU) as engine:
        assert engine.plan.arithmetic.for_cpu
        reply = engine.generate(PROMPT, **REPLY)
        assert_varied(reply)
        assert engine.score(PROMPT + reply.tokens).logprobs[len(PROMPT) - 1 :].tolist() == reply.logprobs
        drafted = engine.generate(PROMPT, drafter=oracle(PROMPT, reply.tokens), **REPLY)
        assert drafted.rounds < len(reply.tokens) / 2 and bits(drafted) == bits(reply)
        *_, in_batch = engine.generate_batch([random_ids(70, seed=1), random_ids(72, seed=2), PROMPT], **REPLY)
        assert bits(in_batch) == bits(reply)
        logits = engine.logits(text)
        for window in (1, 3):
            np.testing.assert_array_equal(engine.logits(text, window=window), logits)

    monkeypatch.undo()  # so that the reference has float32 throughout
    with load(model, kernels="reference", **PLAIN, **ON_CPU) as reference:
        wanted = reference.logits(text)
    assert relative_error(logits, wanted) < 1e-4  # some 15 products in a row, each of activations with 16 bits
