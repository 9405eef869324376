"""Where the arrays really are, on two and three CPU devices."""

import gc
import logging

import jax
import pytest

from tests.engine.support import PLAIN, PROMPT, SAMPLED, bits, load

REQUEST = SAMPLED | {"max_new_tokens": 24}
ON_CPU = {"main_device": "cpu:0", "suffix_draft": 0}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("tiny-qwen35moe")


@pytest.fixture(scope="module")
def wanted(model):
    with load(model, **ON_CPU | PLAIN) as engine:
        return bits(engine.generate(PROMPT, **REQUEST))


def places(tree):
    return {f"{device.platform}:{device.id}" for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


def held_bytes():
    gc.collect()
    held = {f"cpu:{device.id}": 0 for device in jax.devices("cpu")}
    for array in {each.unsafe_buffer_pointer(): each for each in jax.live_arrays("cpu")}.values():
        held[places(array).pop()] += array.nbytes
    return held


@pytest.mark.parametrize(
    ("options", "stages", "drafter"),
    [
        ({"draft_device": "cpu:2"}, ["cpu:0"], "cpu:2"),
        ({"main_device": "cpu:2", "draft_device": "cpu:0"}, ["cpu:2"], "cpu:0"),
        ({"layer_split": 2, "split_device": "cpu:2"}, ["cpu:0", "cpu:2"], "cpu:2"),
        ({"layer_split": "1,2"}, ["cpu:0", "cpu:1", "cpu:2"], "cpu:2"),
    ],
    ids=["roles", "roles-reversed", "two-stages", "three-stages"],
)
def test_each_device_holds_what_the_plan_says_and_the_tokens_stay(model, wanted, options, stages, drafter):
    before = held_bytes()
    with load(model, **ON_CPU | options) as engine:
        result, pipeline = engine.generate(PROMPT, **REQUEST), engine._scheduler.pipeline
        assert bits(result) == wanted and result.drafts_accepted
        assert [places((each.decoder, each.states)) for each in pipeline.stages] == [{each} for each in stages]
        assert places((pipeline.drafter.head, pipeline.drafter.states)) == {drafter}
        for place, held in held_bytes().items():
            planned = sum(use.bytes for use in engine.plan.uses if use.place == place and "workspace" not in use.what)
            assert held - before[place] == pytest.approx(planned, abs=1 << 15)


def test_a_drafter_beside_the_model_shares_its_head_and_embedding(model):
    with load(model, **ON_CPU) as engine:
        pipeline = engine._scheduler.pipeline
        trunk, head = pipeline.stages[0].decoder, pipeline.drafter.head
        assert head.head.output.data is trunk.head.output.data
        assert head.embedding.data is trunk.embedding.tokens.data


def test_the_batched_draft_pass_takes_fewer_steps_and_gives_the_same_tokens(model, wanted, monkeypatch, caplog):
    steps, accepted = {}, {}
    for setting, logged in (("1", "batched, one pass per chunk"), ("0", "window by window")):
        monkeypatch.setenv("STRATA_SPLIT_MTP_BATCH", setting)
        with caplog.at_level(logging.INFO), load(model, layer_split=2, split_device="cpu:0", **ON_CPU) as engine:
            result = engine.generate(PROMPT, **REQUEST)
            steps[setting], accepted[setting] = engine._scheduler.pipeline.drafter.fill_steps, result.from_draft
        assert bits(result) == wanted
        assert caplog.text.count(logged) == 1
    assert steps == {"1": 3, "0": 9}  # 67 tokens: in chunks of 32, or in windows of 8
    assert accepted["1"] == accepted["0"]
