"""Each version of each stored format still opens whole. README.md says what the files are."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

from strata_jax import Engine, StrataError, load_model
from strata_jax.checkpoint import open_checkpoint, write_draft_head
from tests.checkpoint.files import GOLDEN, load_folder, load_gguf, save_folder, save_gguf
from tests.model.support import assert_close, logits_of

HEAD = Path(__file__).with_name("draft-head-v1.gguf")
PROFILE = Path(__file__).with_name("expert-profile-v1.json")
ADAPTER = Path(__file__).with_name("lora-adapter-v1")

LAYERS, EXPERTS, VOCAB = 2, 16, 320
SIZES = {"layers": LAYERS, "experts": EXPERTS, "used": 2, "vocab": VOCAB}
SIZES |= {"width": 64, "ffn": 32, "heads": 2, "kv_heads": 1, "head": 32, "rope": 16, "state": 16}
LOAD = {"max_context": 304, "prefill": 32, "kv": "f32", "expert_cache": 24, "suffix_draft": 0, "reuse": False}
PROMPT = [1, 2, 3, 4]
DRAFT_VOCAB = list(range(0, VOCAB, 3))


@pytest.fixture(scope="module")
def model(tiny_model):
    """The model that the draft head and the expert profile were made for."""
    return tiny_model("tiny-qwen35moe", f32=True, **SIZES)


def test_a_draft_head_opens_whole(model):
    draft = open_checkpoint(model, mtp=HEAD).draft
    stored = {
        tensor.name.removeprefix(f"blk.{LAYERS}.").removesuffix(".weight"): tensor
        for tensor in gguf.GGUFReader(HEAD).tensors
    }
    assert draft.tensors.keys() == stored.keys()
    for name, tensor in stored.items():
        np.testing.assert_allclose(draft.tensors[name].values(), gguf.dequantize(tensor.data, tensor.tensor_type))
    assert draft.token_map.tolist() == DRAFT_VOCAB


@pytest.mark.slow
def test_a_draft_head_drafts_like_a_models_own_layer_with_its_weights(model, tmp_path):
    metadata, arrays = load_gguf(model)
    for tensor in gguf.GGUFReader(HEAD).tensors:
        arrays[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(arrays[tensor.name].shape)
    save_gguf(tmp_path / "inside.gguf", metadata, arrays)
    ids = list(range(1, 17))
    with Engine.load(tmp_path / "inside.gguf", **LOAD) as inside:
        own = inside.draft_logits(ids)[:, DRAFT_VOCAB]
    with Engine.load(model, **LOAD, mtp=HEAD) as with_head:
        logits = with_head.draft_logits(ids)
    assert np.isneginf(np.delete(logits, DRAFT_VOCAB, axis=1)).all()
    assert np.linalg.norm(logits[:, DRAFT_VOCAB] - own) < 0.01 * np.linalg.norm(own)  # float16 activations


def test_a_draft_head_is_refused_for_another_model(tiny_model):
    with pytest.raises(StrataError, match="another model"):
        open_checkpoint(tiny_model("tiny-qwen35moe", f32=True, seed=1, **SIZES), mtp=HEAD)


def test_a_draft_head_can_be_written_again(model, tmp_path):
    checkpoint = open_checkpoint(model, mtp=HEAD)
    tensors = {name: tensor.values() for name, tensor in checkpoint.draft.tensors.items()}
    write_draft_head(tmp_path / "head.gguf", checkpoint, tensors, np.array(DRAFT_VOCAB), "a copy")
    copy = open_checkpoint(model, mtp=tmp_path / "head.gguf").draft
    assert copy.token_map.tolist() == DRAFT_VOCAB
    for name, values in tensors.items():
        np.testing.assert_allclose(copy.tensors[name].values(), values, rtol=1e-3)


def test_an_expert_profile_opens_whole(model, tmp_path):
    with Engine.load(model, **LOAD, spec=1, expert_profile=PROFILE) as engine:
        engine.save_expert_profile(tmp_path / "copy.json")
        result = engine.generate(PROMPT, max_new_tokens=1)
    stored, copy = json.loads(PROFILE.read_text()), json.loads((tmp_path / "copy.json").read_text())
    assert (copy["format"], copy["layers"], copy["experts"]) == ("strata-jax expert profile", LAYERS, EXPERTS)
    assert copy["order"] == stored["order"]
    assert result.expert_hits > 0  # an empty cache has none in its first round


def test_an_adapter_gives_the_logits_of_a_model_that_has_it_added_to_its_weights(tmp_path):
    settings, arrays = load_folder(GOLDEN / "hf-qwen3")
    factors = safetensors.numpy.load_file(ADAPTER / "adapter_model.safetensors")
    scales = {"layers.0.self_attn.q_proj": 2.0, "layers.1.self_attn.q_proj": 2.0, "layers.1.mlp.down_proj": 0.5}
    for module, scale in scales.items():
        a, b = (factors.pop(f"base_model.model.model.{module}.lora_{side}.weight") for side in "AB")
        arrays[f"model.{module}.weight"] += scale * b @ a
    assert not factors

    golden = np.load(GOLDEN / "hf-qwen3.npz")
    wanted = logits_of(load_model(save_folder(tmp_path, settings, arrays)), golden["ids"])
    assert np.abs(wanted - golden["logits"]).max() > 0.1
    assert_close(logits_of(load_model(GOLDEN / "hf-qwen3", lora=ADAPTER), golden["ids"]), wanted)
