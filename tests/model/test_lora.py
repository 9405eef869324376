"""Adapters: against PEFT (tests/golden/README.md), through files, and in the engine."""

import json
import shutil

import chex
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from strata_jax import Engine, StrataError, load_model
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.adapter import CONFIG, WEIGHTS
from strata_jax.model.lora import adapters_of
from tests.model.support import GOLDEN, assert_close, golden, logits_of

FACTOR = "base_model.model.model.layers.1.self_attn.q_proj.lora_{}.weight"


def updates(adapter):
    return {name: each.scale * each.a @ each.b for name, each in adapter.items()}


@pytest.mark.parametrize(
    ("name", "file"), [("qwen35", "hf-qwen35"), ("qwen3next", "converted-qwen3next.gguf"), ("qwen4", "hf-qwen4")]
)
def test_pefts_adapter_gives_pefts_logits_and_is_saved_as_it_came(name, file, tmp_path):
    model, base = load_model(GOLDEN / file, lora=GOLDEN / f"peft-{name}"), golden(f"hf-{name}")
    wanted = golden(f"peft-{name}")["logits"]
    assert np.abs(wanted - base["logits"]).max() > 0.1
    assert_close(logits_of(model, base["ids"]), wanted)

    model.save_lora(tmp_path)
    ours, theirs = (safetensors.numpy.load_file(each / WEIGHTS) for each in (tmp_path, GOLDEN / f"peft-{name}"))
    chex.assert_trees_all_equal(ours, theirs)
    again = open_checkpoint(GOLDEN / file, lora=tmp_path).adapter
    chex.assert_trees_all_close(updates(again), updates(adapters_of(model)), rtol=1e-6)


def test_parts_of_one_of_transformers_matrices_are_saved_as_one_adapter(tmp_path):
    model, rng = load_model(GOLDEN / "hf-qwen3next"), np.random.default_rng(0)
    assert model.add_lora("in_proj_qkv", rank=2, alpha=6) == ["layers.0.mixer.in_proj_qkv"]
    model.add_lora(["in_proj_[zb]", "head.output"], rank=3)
    mixer = model.layers[1].mixer
    mixer.k_proj = nnx.LoRA(64, 4, 64, base_module=mixer.k_proj, rngs=nnx.Rngs(0))
    for _, factor in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        factor.set_value(rng.standard_normal(factor.shape, np.float32))
    model.save_lora(tmp_path)

    assert json.loads((tmp_path / CONFIG).read_text())["rank_pattern"]["model.layers.0.linear_attn.in_proj_qkvz"] == 5
    read = updates(open_checkpoint(GOLDEN / "hf-qwen3next", lora=tmp_path / WEIGHTS).adapter)
    assert not read.pop("blk.0.ssm_alpha").any()
    chex.assert_trees_all_close(read, updates(adapters_of(model)), atol=1e-5)


def test_a_refused_call_adds_no_adapter(tmp_path):
    model = load_model(GOLDEN / "hf-qwen3")
    with pytest.raises(StrataError, match="no adapters"):
        model.save_lora(tmp_path)
    model.add_lora("layers.1.*.q_proj")
    for targets, options, message in [
        (["k_proj", "proj"], {}, "no dense matrix is called 'proj'; this model has down_proj"),
        ("q_proj", {}, "layers.1.mixer.q_proj has an adapter already"),
        ("k_proj", {"rank": 0}, "rank"),
        ("k_proj", {"alpha": -1}, "alpha"),
    ]:
        with pytest.raises(StrataError, match=message):
            model.add_lora(targets, **options)
    assert list(adapters_of(model)) == ["blk.1.attn_q"]


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"alpha_pattern": {"(": 1}}, {}, "not a regular expression"),
        ({}, {"base_model.model.lm_head.weight": np.zeros(2)}, "lm_head.weight is not a LoRA factor"),
        ({}, {FACTOR.format("A").replace(".1.", ".7."): np.zeros(2)}, "layers.7.self_attn.q_proj, which is not"),
        ({}, {FACTOR.format("A"): np.zeros((2, 32))}, "made for another model"),
        ({}, {FACTOR.format("A"): np.full((2, 64), np.nan)}, "not numbers"),
        ({}, {FACTOR.format("B"): None}, "only one of"),
    ],
)
def test_an_adapter_that_would_be_misread_is_refused(tmp_path, settings, tensors, message):
    shutil.copytree(GOLDEN / "peft-qwen3next", tmp_path, dirs_exist_ok=True)
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((tmp_path / CONFIG).read_text()) | settings))
    tensors = safetensors.numpy.load_file(tmp_path / WEIGHTS) | tensors
    kept = {name: each.astype(np.float32) for name, each in tensors.items() if each is not None}
    safetensors.numpy.save_file(kept, tmp_path / WEIGHTS)
    with pytest.raises(StrataError, match=message):
        Engine.load(GOLDEN / "hf-qwen3next", lora=tmp_path)
