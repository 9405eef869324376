"""Hooks, captures and recorded routing in the engine, while it reads and while it decodes."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from strata_jax import StrataError, load_model
from strata_jax.model.points import LAYER_POINTS
from tests.engine.support import (
    PLAIN,
    PROMPT,
    SAMPLED,
    assert_varied,
    bits,
    caches_of,
    load,
    oracle,
    random_ids,
    scheduler_of,
    steering,
    watching_compilations,
)

REPLY = SAMPLED | {"max_new_tokens": 20}
POINT, ROUTER = "layers.1.residual", "layers.1.router"


@pytest.fixture(scope="module")
def steered(engine):
    return engine.generate(PROMPT, hooks=steering(engine), **REPLY)


def test_captured_rows_are_those_of_accepted_positions(engine, reply):
    result = engine.generate(PROMPT, capture=[POINT, ROUTER], record=True, **REPLY)
    assert (result.tokens, result.logprobs) == (reply.tokens[:20], reply.logprobs[:20])
    assert 0 < result.drafts_accepted < result.drafts_offered
    read, config = PROMPT + result.tokens[:-1], engine.config
    chex.assert_shape(result.captured[POINT], (len(read), config.streams, config.width))

    as_prompt = engine.score(read, capture=[POINT, ROUTER], record=True)
    chex.assert_trees_all_close(result.captured, as_prompt.captured, atol=1e-3)
    np.testing.assert_array_equal(result.prompt_experts, as_prompt.experts[: len(PROMPT)])
    np.testing.assert_array_equal(result.experts, as_prompt.experts[len(PROMPT) - 1 :])
    likeliest = np.argsort(-as_prompt.captured[ROUTER])[:, : config.moe.used]
    np.testing.assert_array_equal(as_prompt.experts[:, 1], likeliest)

    empty = engine.generate(PROMPT, capture=[ROUTER], max_new_tokens=0)
    chex.assert_shape(empty.captured[ROUTER], (0, config.moe.experts))


def test_with_a_hook_tokens_are_the_same_with_drafts_on_and_off(engine, steered, reply):
    assert_varied(steered)
    assert steered.tokens != reply.tokens[:20] and steered.drafts_offered > steered.drafts_accepted
    undrafted = engine.generate(PROMPT, hooks=steering(engine), drafter=lambda _: [], **REPLY)
    assert bits(undrafted) == bits(steered) and undrafted.rounds == 20
    drafted = engine.generate(PROMPT, hooks=steering(engine), drafter=oracle(PROMPT, steered.tokens), **REPLY)
    assert bits(drafted) == bits(steered) and drafted.acceptance == 1
    scored = engine.score(PROMPT + steered.tokens, hooks=steering(engine))
    chex.assert_trees_all_close(scored.logprobs[-20:], np.float32(steered.logprobs), atol=1e-3)


def test_every_point_agrees_with_the_called_model(tiny_model):
    path = tiny_model("tiny-qwen3moe", f32=True, layers=2)
    names = [f"layers.0.{point}" for point in LAYER_POINTS]
    hooks = {name: lambda x: x + jnp.sin(x) for name in names if not name.endswith("chosen")}
    hooks["layers.0.experts.weights"] = lambda weights: weights - 0.3  # of either sign
    hooks["layers.0.router"] = lambda logits: logits.at[..., :8].set(-jnp.inf)
    with load(path, **PLAIN) as engine:
        result = engine.generate(PROMPT[:20], hooks=hooks, capture=names, record=True, max_new_tokens=4)
    logits, captured = load_model(path)(np.array(PROMPT[:20] + result.tokens[:-1]), hooks=hooks, capture=names)
    chex.assert_trees_all_close(result.captured, captured, atol=1e-4)
    chex.assert_trees_all_equal_dtypes(result.captured, captured)
    assert result.tokens == logits[19:].argmax(-1).tolist() and result.prompt_experts[:, 0].min() == 8
    assert json.loads(json.dumps(result.as_json(), allow_nan=False))["captured"]["layers.0.router"][0][0] is None


def test_another_vector_takes_effect_and_compiles_nothing(engine, steered):
    with watching_compilations() as events:
        weaker = engine.generate(PROMPT, hooks=steering(engine, 0.5), **REPLY)
    assert len(events) == 1 and weaker.logprobs != steered.logprobs  # the one is the hook's own lowering


def test_a_hook_reaches_no_other_request_in_its_batch_or_its_slot(engine, steered, reply):
    def spoiling():
        spoiled = np.full(engine.config.width, np.nan, np.float32)
        return {POINT: lambda x: x - x.mean() + spoiled}

    others = [engine.submit(PROMPT, **REPLY), engine.submit(PROMPT, hooks=steering(engine), **REPLY)]
    for _ in range(2):  # beside the others, and then in the slot that the next request gets
        with pytest.raises(StrataError, match="a hook may have made them so"):
            engine.generate(random_ids(120), hooks=spoiling(), **REPLY)
        assert others[0].result.logprobs == reply.logprobs[:20] and bits(others[1].result) == bits(steered)
    assert engine.generate(PROMPT, **REPLY).logprobs == reply.logprobs[:20]
    # The references skip what lies past a sequence's end, but a kernel may multiply it by zero.
    chex.assert_tree_all_finite([each[0] for each in jax.tree.leaves(caches_of(engine).layers)])


def test_snapshots_and_a_split_model(flash, engine, steered):
    same_device = engine.plan.places[0].device.name
    with load(flash, suffix_draft=0, reuse=True, layer_split=1, split_device=same_device) as split:
        first = split.generate(PROMPT, hooks=steering(engine), **REPLY)
        assert bits(first) == bits(steered) and not scheduler_of(split).prefix_cache.held_bytes
        plain = split.generate(PROMPT, **REPLY)
        again = split.generate(PROMPT, hooks=steering(engine), **REPLY)
        recorded = split.generate(PROMPT, capture=[POINT, ROUTER], record=True, **REPLY)
        last = split.generate(PROMPT, **REPLY)
    assert [each.reused_tokens for each in (plain, again, recorded, last)] == [0, 0, 0, len(PROMPT) - 8]
    assert bits(again) == bits(steered) and bits(plain) == bits(recorded) == bits(last)
    chex.assert_shape(recorded.prompt_experts, (len(PROMPT), 4, 4))
    assert len(recorded.captured[POINT]) == len(PROMPT) + 19


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": POINT}, "capture must be a list"),
        ({"capture": ["layers.4.residual"]}, "the layers are 0 to 3"),
        ({"hooks": {POINT: lambda x: x[..., :3]}}, f"the hook at {POINT} was given shape"),
        ({"hooks": {POINT: lambda x: x + jnp.ones(3)}}, f"the hook at {POINT} failed when JAX traced it"),
        ({"hook": {}}, "the options are .* hooks, capture"),
    ],
)
def test_a_mistake_is_refused_at_once(engine, options, message):
    with pytest.raises(StrataError, match=message):
        engine.submit(PROMPT, **options)
