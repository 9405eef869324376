"""Reading, editing and hooking the routed experts, against the files' own values and a plain formula."""

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.weights import FORMATS, Layout, unpack
from strata_jax import StrataError, load_model
from strata_jax.checkpoint import open_checkpoint
from strata_jax.model import Expert
from strata_jax.model.points import Points
from tests.checkpoint.files import load_folder, save_folder
from tests.model.support import GOLDEN, assert_close, golden, logits_of, quick_jit
from tests.pallas_kernels.support import silu

FOLDER = GOLDEN / "hf-qwen3moe"
IDS, LOGITS = golden("hf-qwen3moe")["ids"], golden("hf-qwen3moe")["logits"]


def stored_experts(layer, **options):
    """The three stacks, as the gguf package reads them."""
    tensors = open_checkpoint(FOLDER, **options).tensors
    return Expert(*(tensors[f"blk.{layer}.ffn_{part}_exps"].values() for part in Expert._fields))


@pytest.fixture(scope="module")
def seen():
    return jax.device_get(load_model(FOLDER)(IDS, capture=["layers.1.*"])[1])


@pytest.mark.parametrize("quantize", ["none", "q4_0"])
def test_a_replaced_or_zeroed_expert_leaves_the_others_as_they_were(quantize):
    experts = load_model(FOLDER, quantize=quantize).layers[1].ffn.experts
    wanted, held_as = stored_experts(1, quantize=quantize), experts.layouts

    def assert_as_wanted():
        for number in range(4):
            chex.assert_trees_all_equal(experts.values(number), Expert(*(stack[number] for stack in wanted)))

    assert_as_wanted()
    experts.zero(0, np.int64(3))
    for stack in wanted:
        stack[[0, 3]] = 0
    assert_as_wanted()
    assert experts.layouts == held_as

    wanted.down[1] += 1e-3
    experts.set_values(1, experts.values(1)._replace(down=wanted.down[1]))
    assert_as_wanted()


def test_zero_bytes_are_zeros_in_every_type():
    layouts = [Layout(name, 16, 256) for name in FORMATS]
    values = quick_jit(lambda words: list(map(unpack, words, layouts)))([np.zeros(x.shape, np.uint32) for x in layouts])
    assert [name for name, each in zip(FORMATS, values, strict=True) if np.any(each)] == []


def test_a_dense_matrix_has_the_same_methods():
    matrix = load_model(FOLDER, quantize="q8_0").layers[0].mixer.q_proj
    stored = open_checkpoint(FOLDER, quantize="q8_0").tensors["blk.0.attn_q"].values()
    np.testing.assert_array_equal(matrix.values(), stored)
    matrix.zero()
    assert matrix.layout.type == "Q8_0" and not matrix.values().any()
    matrix.set_values(stored + 1)
    assert_close(matrix(np.eye(64, dtype=np.float32)), stored.T + 1)


def test_a_zeroed_expert_gives_the_logits_of_a_file_without_it(tmp_path):
    settings, arrays = load_folder(FOLDER)
    [name] = [name for name in arrays if name.startswith("model.layers.0.mlp.experts.2.down_proj")]
    arrays[name][:] = 0
    wanted = logits_of(load_model(save_folder(tmp_path, settings, arrays)), IDS)
    assert np.abs(wanted - LOGITS).max() > 0.01
    model = load_model(FOLDER)
    model.layers[0].ffn.experts.zero(2)
    assert_close(logits_of(model, IDS), wanted)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda experts: experts.values(4), "no expert 4: they are 0 to 3"),
        (lambda experts: experts.zero(1, -1), "no expert -1"),
        (lambda experts: experts.zero([1, 2]), r"no expert \[1, 2\]"),
        (lambda experts: experts.set_values(0, np.zeros(3)), "three matrices"),
        (lambda experts: experts.set_values(0, experts.values(0)._replace(up=np.zeros(3))), r"up has shape .* \[3\]"),
    ],
)
def test_a_mistaken_edit_changes_nothing(edit, message):
    experts = load_model(FOLDER).layers[0].ffn.experts
    before = experts.data
    with pytest.raises(StrataError, match=message):
        edit(experts)
    assert experts.data is before


def test_the_experts_points_follow_the_formula(seen):
    x, logits, chosen = (seen[f"layers.1.{point}"] for point in ("ffn.input", "router", "experts.chosen"))
    np.testing.assert_array_equal(chosen, np.argsort(-logits)[:, :2].astype(np.int32), strict=True)
    shares = np.exp(np.take_along_axis(logits, chosen, 1))
    weights = shares / shares.sum(1, keepdims=True)
    gate, up, down = (stack[chosen] for stack in stored_experts(1))
    inner = silu(np.einsum("rk,runk->run", x, gate)) * np.einsum("rk,runk->run", x, up)
    outputs = np.einsum("ruk,runk->run", inner, down)
    assert_close(seen["layers.1.experts.weights"], weights)
    assert_close(seen["layers.1.experts.output"], outputs)
    assert_close(seen["layers.1.ffn.output"], np.einsum("ru,run->rn", weights, outputs))


def test_hooked_weights_may_be_zero_or_negative(seen):
    factors = np.float32([0, -2])
    hooks = {"layers.1.experts.weights": lambda x: x * factors, "layers.1.experts.output": lambda x: x + 1}
    _, hooked = load_model(FOLDER)(IDS, hooks=hooks, capture=["layers.1.ffn.output"])
    weights, outputs = seen["layers.1.experts.weights"] * factors, seen["layers.1.experts.output"] + 1
    assert_close(hooked["layers.1.ffn.output"], np.einsum("ru,run->rn", weights, outputs))


def test_wildcards_stand_for_the_points_that_a_model_has():
    moe, dense = open_checkpoint(FOLDER).config, open_checkpoint(GOLDEN / "hf-qwen3").config
    points = Points.of(moe, {"layers.*.router": abs}, ["layers.*.residual", "layers.1.res*", "layers.[0].ffn.*"])
    assert points.hooks == (("layers.0.router", abs), ("layers.1.router", abs))
    assert points.capture == ("layers.0.ffn.input", "layers.0.ffn.output", "layers.0.residual", "layers.1.residual")
    assert Points.of(dense, capture=["layers.0.*.output"]).capture == ("layers.0.ffn.output", "layers.0.mixer.output")
    for config, hooks, message in [
        (dense, {"layers.*.router": abs}, "this model has no experts"),
        (moe, {"layers.*.resid": abs}, "one of mixer.input"),
        (moe, {"layers.0.experts.*": abs}, "layers.0.experts.chosen can only be captured"),
        (moe, {"layers.1.router": abs, "layers.*.router": abs}, "two hooks are at layers.1.router"),
    ]:
        with pytest.raises(StrataError, match=message):
            Points.of(config, hooks)
