"""Where the arrays really are, on two and three CPU devices."""

import contextlib
import gc
import logging
import traceback
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax._src.interpreters import pxla

from strata_jax.model import weights
from strata_jax.runtime.resources import Resources
from tests.engine import seeing, shallow
from tests.engine.support import NARROW, PLAIN, PROMPT, SAMPLED, bits, load, runner_of

REQUEST = SAMPLED | {"max_new_tokens": 24}
ON_CPU = {"main_device": "cpu:0", "suffix_draft": 0}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("tiny-qwen4exp", **NARROW)


@pytest.fixture(scope="module")
def wanted(model):
    with load(model, **ON_CPU | PLAIN) as engine:
        return bits(engine.generate(PROMPT, **REQUEST))


def places(tree):
    return {f"{device.platform}:{device.id}" for leaf in jax.tree.leaves(tree) for device in leaf.devices()}


def pieces(array):
    """Earlier tests may have left arrays that lie on several devices."""
    return [array] if len(array.devices()) == 1 else [shard.data for shard in array.addressable_shards]


def held_bytes():
    gc.collect()
    held = {f"cpu:{device.id}": 0 for device in jax.devices("cpu")}
    by_address = {each.unsafe_buffer_pointer(): each for array in jax.live_arrays("cpu") for each in pieces(array)}
    for array in by_address.values():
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
@pytest.mark.slow
def test_each_device_holds_what_the_plan_says_and_the_tokens_stay(model, wanted, options, stages, drafter):
    before = held_bytes()
    with load(model, **ON_CPU | options) as engine:
        result, runner = engine.generate(PROMPT, **REQUEST), runner_of(engine)
        assert bits(result) == wanted and result.drafts_accepted
        roles, caches = runner.deployment.with_layers, runner.memory.state.caches
        assert [places((owner.target.weights, caches[role])) for role, owner in roles.items()] == [
            {each} for each in (*stages, drafter)
        ]
        for place, held in held_bytes().items():
            planned = sum(use.bytes for use in engine.plan.uses if use.place == place and "workspace" not in use.what)
            assert held - before[place] == pytest.approx(planned, abs=1 << 15)


def test_a_drafter_beside_the_model_shares_its_head_and_embedding(model):
    with load(model, **ON_CPU) as engine:
        deployment = runner_of(engine).deployment
        trunk, head = deployment.stages[0].target.weights, deployment.drafter.target.weights.head
        assert head.head.output.data is trunk.head.output.data
        assert head.embedding.data is trunk.embedding.tokens.data


def test_the_batched_draft_pass_takes_fewer_steps_and_gives_the_same_tokens(tiny_model, monkeypatch, caplog):
    """In a shape that the tests of pictures compile."""
    model, split = seeing.seeing_model(tiny_model), shallow.SPLIT | {"split_device": "cpu:0"}
    steps, accepted, replies = {}, {}, {}
    for setting, logged in (("1", "batched, one pass per chunk"), ("0", "window by window")):
        monkeypatch.setenv("STRATA_SPLIT_MTP_BATCH", setting)
        with (
            caplog.at_level(logging.INFO),
            seeing.load(model, invariant=False, **split | ON_CPU) as engine,
        ):
            drafter = runner_of(engine).deployment.drafter.target
            with mock.patch.object(drafter, "_fill", wraps=drafter._fill) as fill:
                result = engine.generate(PROMPT, **REQUEST)
            steps[setting], accepted[setting] = fill.call_count, result.from_draft
        replies[setting] = bits(result)
        assert caplog.text.count(logged) == 1
    assert steps == {"1": 3, "0": 9}  # 67 tokens: in chunks of 32, or in windows of 8
    assert accepted["1"] == accepted["0"] and replies["1"] == replies["0"]


@contextlib.contextmanager
def watching_devices():
    """The devices that a program is loaded on or an array is copied to. No array can come about otherwise."""
    touched = set()

    def loading(*arguments, load=pxla.ExecuteReplicated.__init__):
        load(*arguments)
        touched.update(device.id for device in arguments[0]._local_devices)

    def copying(aval, sharding, *rest, copy=pxla.batched_device_put, **named):
        inside_callback = any(frame.f_code.co_name == "pure_callback_impl" for frame, _ in traceback.walk_stack(None))
        if not inside_callback:  # JAX passes a callback its arguments as views on the first CPU device
            touched.update(device.id for device in sharding.device_set)
        return copy(aval, sharding, *rest, **named)

    jax.clear_caches()  # or programs that earlier tests loaded would go unseen
    with (
        mock.patch.object(pxla.ExecuteReplicated, "__init__", loading),
        mock.patch.object(pxla, "batched_device_put", copying),
    ):
        yield touched


def test_the_watch_sees_zeros_that_are_built_on_device_0():
    with watching_devices() as touched:
        jax.numpy.zeros(7, device=jax.devices("cpu")[1])
    assert 0 in touched


@pytest.mark.slow
def test_roles_on_other_devices_allocate_nothing_on_device_0(model, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_WEIGHTS", 1 << 20)  # large tensors are put together on the device
    options = {"main_device": "cpu:1", "layer_split": 2, "split_device": "cpu:2", "expert_cache": 16, "reuse": True}
    profile = Path(__file__).with_name("profile-v1.json")
    with watching_devices() as touched, load(model, suffix_draft=0, expert_profile=profile, **options) as engine:
        for _ in range(2):
            engine.generate(PROMPT, **REQUEST)
        engine.score(PROMPT)
    assert touched == {1, 2}


@pytest.mark.slow
def test_if_a_test_copy_between_two_devices_arrives_damaged_hand_offs_go_through_the_host(
    model, wanted, monkeypatch, caplog
):
    def put(site, tree, put=Resources.put):
        """As on a board whose IOMMU drops peer-to-peer copies."""
        return put(site, jax.tree.map(lambda x: np.zeros_like(x) if isinstance(x, jax.Array) else x, tree))

    monkeypatch.setattr(Resources, "put", put)
    monkeypatch.setattr("strata_jax.runtime.transfers._DirectRoute", None)
    with load(model, layer_split=2, split_device="cpu:2", **ON_CPU) as engine:
        assert bits(engine.generate(PROMPT, **REQUEST)) == wanted
    assert "from cpu:0 to cpu:2 arrived damaged" in caplog.text
