"""`model(ids)` and its gradients, against transformers (tests/golden/README.md) and finite differences."""

import functools
import json
from collections import defaultdict

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from strata_jax import load_model
from strata_jax.checkpoint import Tensor
from strata_jax.checkpoint.hf_tensors import trunk_from_hf
from strata_jax.engine.load_model import pending_model
from strata_jax.model import FLOAT_PARAMS, Layer
from tests.model.support import GOLDEN, assert_close, golden, next_token_loss, quick_jit

LABEL_STEP = 2**-8


def by_tensor(model, gradients):
    """The gradients of a model's leaves, under the names of the checkpoint's tensors."""
    checkpoint = model.origin.checkpoint
    names = {id(tensor): name for name, tensor in checkpoint.tensors.items()}
    for pending, gradient in zip(*map(jax.tree.leaves, (pending_model("", checkpoint), gradients)), strict=True):
        edges = np.cumsum([np.prod(each.shape[1:], dtype=int) for each in pending.tensors])[:-1]
        parts = np.split(np.asarray(gradient, np.float64), edges, axis=-1)
        yield from (
            (names[id(each)], part.reshape(each.shape)) for each, part in zip(pending.tensors, parts, strict=True)
        )


def norms_and_projections(model, gradients, shapes):
    """Each of transformers' weights is filled with its number and its signs, and then read as a checkpoint is."""

    def read(fill):
        arrays = {name: fill(number, shape).astype(np.float32) for number, (name, shape) in enumerate(shapes.items())}
        stored = {name: Tensor.from_raw(array, array.shape, "F32") for name, array in arrays.items()}
        return {name: each.values() for name, each in trunk_from_hf(stored, model.config).items()}

    offsets = read(lambda _, shape: np.zeros(shape))
    labels = read(
        lambda number, shape: (number + 1) * LABEL_STEP * np.random.RandomState(number).choice([-1, 1], shape)
    )
    sums = defaultdict(float)
    for name, gradient in by_tensor(model, gradients):
        label = labels[name] - offsets[name]
        if name.endswith("ssm_a"):  # ours is -exp(A_log)
            label, gradient = np.log(-labels[name]), gradient * model.origin.checkpoint.tensors[name].values()
        numbers = np.round(np.abs(label) / LABEL_STEP).astype(int).ravel() - 1
        sums["squares"] += np.bincount(numbers, gradient.ravel() ** 2, len(shapes))
        sums["projections"] += np.bincount(numbers, (gradient * np.sign(label)).ravel(), len(shapes))
    return np.sqrt(sums["squares"]), sums["projections"]


def assert_as_transformers(name, model, gradients, logits):
    assert_close(logits, golden(f"hf-{name}")["logits"])
    wanted = golden(f"gradients-{name}")
    shapes = json.loads(str(wanted["shapes"]))
    norms, projections = norms_and_projections(model, gradients, shapes)
    trained = np.array(["ngram_embedding" not in each for each in shapes])  # the table stays in its file
    scale = np.maximum(wanted["norms"], 1e-6)
    chex.assert_trees_all_close((norms / scale)[trained], (wanted["norms"] / scale)[trained], atol=1e-4, rtol=0)
    chex.assert_trees_all_close(
        (projections / scale)[trained], (wanted["projections"] / scale)[trained], atol=5e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["llama", "qwen35", "qwen4moe"])
def test_logits_and_gradients_equal_transformers(name):
    model, ids = load_model(GOLDEN / f"hf-{name}"), golden(f"hf-{name}")["ids"]

    def loss(model):
        logits = model(np.stack([ids[::-1], ids]))[1]  # a neighbour in the batch must not leak in
        return next_token_loss(logits, ids), logits

    assert_as_transformers(name, model, *quick_jit(jax.grad(loss, has_aux=True))(model))


def test_vmap_and_nnx_grad_equal_transformers():
    model, ids = load_model(GOLDEN / "hf-qwen3moe"), golden("hf-qwen3moe")["ids"]

    def loss(model, ids):
        logits = model(ids)
        return next_token_loss(logits, ids), logits

    by_example = quick_jit(jax.vmap(nnx.grad(loss, has_aux=True), in_axes=(None, 0)))
    results = jax.device_get(by_example(model, np.stack([ids[::-1], ids])))
    gradients, logits = jax.tree.map(lambda each: each[1], results)
    nnx.update(as_a_model := nnx.clone(model), gradients)
    assert_as_transformers("qwen3moe", model, as_a_model, logits)


def test_quantised_weights_give_the_logits_of_their_exact_values(tiny_model):
    wanted = golden("tiny-qwen35moe")  # longer than one of DeltaNet's chunks
    in_a_loop = quick_jit(lambda model, ids: model(ids))  # which selects each layer's quantised weights
    assert_close(in_a_loop(load_model(tiny_model("tiny-qwen35moe")), wanted["ids"]), wanted["exact_logits"])


def test_gradients_through_quantised_weights_equal_finite_differences():
    """Of the float parameters and of an activation. The step is so small that no token changes its experts."""
    model = load_model(GOLDEN / "hf-qwen3moe", quantize="q8_0")
    ids = np.random.default_rng(0).integers(128, size=24)
    graph, floats, quantised = nnx.split(model, FLOAT_PARAMS, ...)
    assert {model.layers[0].ffn.experts.weight.dtype.name, model.head.output.weight.dtype.name} == {"uint32"}

    @quick_jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def evaluate(inputs, quantised):
        floats, shift = inputs
        logits = nnx.merge(graph, floats, quantised)(ids, hooks={"layers.0.residual": lambda x: x + shift})
        return next_token_loss(logits, ids), logits

    start = jax.device_get(floats), np.zeros((len(ids), model.config.width), np.float32)
    _, gradient = jax.device_get(evaluate(start, quantised))

    def loss_at(direction, distance):
        moved = jax.tree.map(lambda x, d: np.asarray(x) + np.float32(distance) * d, start, direction)
        logits = np.asarray(evaluate(moved, quantised)[0][1], np.float64)[:-1]
        return np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), ids[1:]])

    nothing = jax.tree.map(np.zeros_like, gradient)
    for direction in ((gradient[0], nothing[1]), (nothing[0], gradient[1])):
        slope = sum(np.square(each, dtype=np.float64).sum() for each in jax.tree.leaves(direction))
        distance = 1e-4 / slope
        difference = (loss_at(direction, distance) - loss_at(direction, -distance)) / (2 * distance)
        chex.assert_trees_all_close(difference, slope, rtol=0.01)


def test_the_backward_pass_of_a_full_size_model_keeps_one_residual_for_each_layer(hollow_model):
    model, tokens = pending_model("", hollow_model("35b", layers=8)), 1024
    model.add_lora("q_proj")
    calls = []

    class Counted(Layer):
        def __call__(self, *arguments):
            calls.append(None)
            return super().__call__(*arguments)

    for layer in model.layers:
        layer.__class__ = Counted
    graph, *states = nnx.split(model, nnx.LoRAParam, ...)
    states = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), states)

    def kept(adapters, frozen):
        ids = jnp.zeros((1, tokens), jnp.int32)
        return jax.vjp(lambda adapters: nnx.merge(graph, adapters, frozen)(ids), adapters)[1]

    traced = jax.make_jaxpr(kept)(*states)
    floats = [each for each in traced.out_avals if each.dtype == jnp.float32]
    layer_inputs = 9 * tokens * model.config.width
    assert layer_inputs <= sum(each.size for each in floats) < 2 * layer_inputs
    assert len(calls) == 2  # one for each kind of layer
