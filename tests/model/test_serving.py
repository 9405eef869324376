"""The engine serves a model as it was edited in Python, or says why it cannot."""

import gc
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

from strata_jax import Engine, StrataError, load_model
from strata_jax.engine.loading import open_model, plan_for
from strata_jax.model import Head, Layer, Loader, Model
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import stage_module
from tests.model.support import FLOAT32, GOLDEN, assert_close, golden, logits_of

IDS, LOGITS = golden("hf-qwen3moe")["ids"], golden("hf-qwen3moe")["logits"]
PLACEMENT = {"layer_split": 1, "split_device": "cpu:1", "expert_cache": 4}


class Steered(Layer):
    def __call__(self, residual, state, cache, step):
        return super().__call__(residual._replace(streams=residual.streams + self.shift[...]), state, cache, step)


def test_a_saved_adapter_reaches_a_later_stage(tmp_path):
    model = load_model(GOLDEN / "hf-qwen3moe")
    model.add_lora("layers.1.mixer.o_proj")
    model.layers[1].mixer.o_proj.lora_b[...] += 0.2
    model.save_lora(tmp_path)
    wanted = logits_of(model, IDS)
    assert np.abs(wanted - LOGITS).max() > 0.1
    with Engine.load(GOLDEN / "hf-qwen3moe", lora=tmp_path, **FLOAT32, **PLACEMENT) as engine:
        assert_close(engine.logits(IDS), wanted)


def test_an_edited_model_is_served_split_and_with_an_expert_cache():
    model = load_model(GOLDEN / "hf-qwen3moe", device=FLOAT32["main_device"])
    first, second = model.layers
    ones = nnx.initializers.constant(0.1)
    first.mixer.v_proj = nnx.LoRA(64, 2, 64, base_module=first.mixer.v_proj, b_initializer=ones, rngs=nnx.Rngs(0))
    first.ffn.experts.weight[...] *= 1.3
    second.__class__, second.shift = Steered, nnx.Param(np.linspace(-1, 1, 64, dtype=np.float32))
    model.head.entry.norm[...] *= 0.5
    wanted = logits_of(model, IDS)
    assert np.abs(wanted - 0.5 * LOGITS).max() > 0.1

    with Engine.from_model(model, **FLOAT32, **PLACEMENT) as engine:
        model.head.entry.norm[...] *= 2
        assert_close(engine.logits(IDS), wanted)
    assert_close(logits_of(model, IDS), 2 * wanted)  # closing deleted nothing of the model's


@pytest.mark.parametrize("kernels", ["interpret", "auto"])
def test_an_unedited_model_becomes_the_very_modules_that_the_file_gives(tiny_model, kernels):
    """Tiled for the kernels, with the model's own quantised arrays, or widened for a CPU."""
    path, options = tiny_model("tiny-qwen35moe", layers=1), LoadOptions.of(kernels=kernels, main_device="cpu:0", spec=1)
    model = load_model(path, device="cpu:0")

    def loaded(source):
        checkpoint, loader = open_model(source, options), Loader()
        plan = plan_for(checkpoint, options)
        return loader.load(stage_module(checkpoint, plan, plan.stages[0]), jax.devices("cpu")[0]), loader

    (from_file, _), (from_model, loader) = loaded(path), loaded(model)
    assert jax.tree.all(jax.tree.map(np.array_equal, from_model, from_file))
    experts = from_model.layers[0].ffn.experts.data
    assert (experts is model.layers[0].ffn.experts.data) == (not loader.owns(experts)) == (kernels == "interpret")


def test_a_function_patched_before_a_new_engine_takes_effect(monkeypatch):
    def doubled(self, residual, with_logits=True, original=Head.__call__):
        hidden, logits = original(self, residual, with_logits)
        return hidden, logits if logits is None else 2 * logits

    for factor in (1, 2):
        with Engine.load(GOLDEN / "hf-qwen3moe", **FLOAT32) as engine:
            assert_close(engine.logits(IDS), factor * LOGITS)
        monkeypatch.setattr(Head, "__call__", doubled)


class Renamed(Model):
    def __call__(self, ids):
        return super().__call__(ids + 1)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda model: None, {"layer_split": 1, "device_processes": "always"}, "worker process"),
        (lambda model: None, {"lora": "folder"}, "give lora and quantize to load_model"),
        (lambda model: model.layers.pop(), {}, "its 2 layers"),
        (lambda model: setattr(model, "__class__", Renamed), {}, "would ignore Renamed.__call__"),
        (lambda model: model.head.output.weight.set_value(np.zeros((3, 64))), {}, "its layout calls for"),
    ],
)
def test_what_cannot_be_served_is_refused(edit, options, message):
    model = load_model(GOLDEN / "hf-qwen3moe")
    edit(model)
    with pytest.raises(StrataError, match=message):
        Engine.from_model(model, **FLOAT32, **options)


def test_planning_for_a_model_does_not_keep_it_alive():
    options = LoadOptions.of(**FLOAT32)
    checkpoint = open_model(load_model(GOLDEN / "hf-qwen3moe", quantize="q8_0"), options)
    plan_for(checkpoint, options)
    planned = weakref.ref(checkpoint)
    del checkpoint
    gc.collect()
    assert planned() is None
