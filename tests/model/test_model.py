"""The module that `load_model` returns: its weights, its points and its refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from flax import nnx

from pallas_kernels.matmul import matmul
from strata_jax import StrataError, load_model
from strata_jax.checkpoint import open_checkpoint
from strata_jax.engine.load_model import pending_model
from strata_jax.model import Layer, Source
from strata_jax.model.points import LAYER_POINTS
from tests.model.support import GOLDEN, assert_close, golden, quick_jit

IDS, LOGITS = golden("hf-qwen3moe")["ids"], golden("hf-qwen3moe")["logits"]


@pytest.fixture
def model():
    return load_model(GOLDEN / "hf-qwen3moe")


def test_every_weight_is_a_param_of_about_its_size_in_the_file(hollow_model):
    checkpoint = hollow_model("35b", layers=8)
    model = pending_model("", checkpoint)
    params = jax.tree.leaves(nnx.state(model, nnx.Param))
    assert len(params) == len(jax.tree.leaves(model))
    in_file = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    assert in_file <= sum(each.nbytes for each in params) < 1.1 * in_file


def test_the_manuals_example_runs():
    page = (GOLDEN.parents[1] / "docs" / "python.md").read_text("utf-8")
    example = page.split("## The modules by themselves")[1].split("```")[1].removeprefix("python")
    example = example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', "path").replace("jnp.arange(100, 108)", "prompt")
    names = {"path": GOLDEN / "hf-qwen3moe", "prompt": IDS}
    exec(example.replace("jax.jit", "quick_jit"), names | {"quick_jit": quick_jit}, names)
    assert_close(np.asarray(names["logits"])[0], LOGITS)


def test_a_display_names_the_submodules(model):
    shown = treescope.render_to_text(model)
    assert [name for name in ("q_proj", "o_proj", "router", "experts", "Param") if name not in shown] == []


def test_the_captured_points_fit_together(model):
    names = [f"layers.{layer}.{point}" for layer in (0, 1) for point in LAYER_POINTS]
    logits, seen = jax.device_get(quick_jit(lambda model: model(IDS[None], capture=names))(model))
    assert_close(logits[0], LOGITS)
    assert {each.shape[:2] for each in seen.values()} == {(1, len(IDS))}

    def normed(x, name):
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + model.config.eps) * tensors[name].values()

    tensors = open_checkpoint(GOLDEN / "hf-qwen3moe").tensors
    before = seen["layers.0.residual"]
    between = before + seen["layers.1.mixer.output"]
    assert_close(seen["layers.1.mixer.input"], normed(before, "blk.1.attn_norm"))
    assert_close(seen["layers.1.ffn.input"], normed(between, "blk.1.post_attention_norm"))
    assert_close(seen["layers.1.router"], seen["layers.1.ffn.input"] @ tensors["blk.1.ffn_gate_inp"].values().T)
    assert_close(seen["layers.1.residual"], between + seen["layers.1.ffn.output"])
    assert_close(model.unembed(seen["layers.1.residual"])[0], LOGITS)


class Skipped(Layer):
    def __call__(self, residual, state, cache, step):
        _, state, cache, experts = super().__call__(residual, state, cache, step)
        return residual, state, cache, experts


def test_hooks_and_a_subclass_can_each_remove_a_layer(model):
    _, seen = model(IDS, capture=["layers.0.residual"])
    wanted = model.unembed(seen["layers.0.residual"])
    assert np.abs(wanted - LOGITS).max() > 0.1
    assert_close(model(IDS, hooks={"layers.1.residual": lambda _: seen["layers.0.residual"]}), wanted)
    silent = {"layers.1.mixer.output": jnp.zeros_like, "layers.1.ffn.output": jnp.zeros_like}
    assert_close(model(IDS, hooks=silent), wanted)
    model.layers[1].__class__ = Skipped
    assert_close(model(IDS), wanted)


def test_a_hook_sees_the_present_value_of_what_it_closes_over(model):
    hooks = {"layers.1.residual": lambda x: x * sign}
    for sign in (1, -1):
        assert_close(model(IDS, hooks=hooks), sign * LOGITS)


def test_state_that_a_layer_would_lose_is_refused(model):
    mixer = model.layers[0].mixer
    mixer.o_proj = nnx.Sequential(mixer.o_proj, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    with pytest.raises(StrataError, match="changed one of its variables"):
        model(IDS)


def test_a_traced_id_outside_the_vocabulary_gives_no_numbers(model):
    logits = quick_jit(lambda model, ids: model(ids))(model, np.int32([[*IDS[:-1], 128]]))
    assert np.isnan(np.asarray(logits)[0, -1]).all()


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1.0]], {}, "must be integers"),
        ([[]], {}, "must be integers"),
        ([[1], [1, 2]], {}, "differ in length"),
        ([[128]], {}, "128 is outside the vocabulary"),
        (IDS, {"capture": "layers.0.residual"}, "must be a list"),
        (IDS, {"capture": ["layers.2.residual"]}, "the layers are 0 to 1"),
        (IDS, {"capture": ["layers.0.resid"]}, "mixer.input"),
        (IDS, {"hooks": {"layers.0.router": 1}}, "must be a function"),
        (IDS, {"hooks": {"layers.0.router": lambda x: x[0]}}, r"layers.0.router was given shape \[48, 4\]"),
        (IDS, {"hooks": {"layers.0.router": lambda x: None}}, "returned None"),
    ],
)
def test_mistakes_in_a_call_are_named(model, ids, options, message):
    with pytest.raises(StrataError, match=message):
        model(ids, **options)


def test_wrong_shapes_and_implementations_are_named(model):
    projection = model.layers[0].mixer.q_proj
    with pytest.raises(StrataError, match=r"Linear.__call__: x has shape \[8, 63\], not \[rows, in=64\]"):
        projection(np.zeros((8, 63)))
    model.layers[0].mixer.o_proj = nnx.Sequential()
    with pytest.raises(StrataError, match=r"Attention.__call__: the result has shape \[48, 128\]"):
        model(IDS)
    with pytest.raises(StrataError, match="one of reference, cuda, interpret, not 'refrence'"):
        Source({}, implementation="refrence")
    with pytest.raises(ValueError, match="one of reference, cuda, interpret, not 'refrence'"):
        matmul(np.zeros((8, 64)), projection.matrix, implementation="refrence")
