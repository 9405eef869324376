"""Version 1 of the draft head and of the expert profile, as 0.1.0 wrote them."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import open_checkpoint, write_draft_head
from tests.released.models import EXPERTS, LAYERS, LOAD, PROMPT, SIZES, VOCAB, edited_copy

HEAD = Path(__file__).with_name("stored") / "draft-head-v1.gguf"
PROFILE = Path(__file__).with_name("stored") / "expert-profile-v1.json"
DRAFT_VOCAB = list(range(0, VOCAB, 3))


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


def test_a_draft_head_drafts_like_a_models_own_layer_with_its_weights(model, greedy, tmp_path):
    with edited_copy(model, tmp_path / "inside.gguf") as (_, arrays):
        for tensor in gguf.GGUFReader(HEAD).tensors:
            arrays[tensor.name].flat = gguf.dequantize(tensor.data, tensor.tensor_type)
    ids = PROMPT + greedy.tokens
    with Engine.load(tmp_path / "inside.gguf", **LOAD, reuse=False) as inside:
        own = inside.draft_logits(ids)[:, DRAFT_VOCAB]
    with Engine.load(model, **LOAD, mtp=HEAD, reuse=False) as with_head:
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


def test_an_expert_profile_opens_whole(model, greedy, tmp_path):
    with Engine.load(model, **LOAD, expert_profile=PROFILE, reuse=False) as engine:
        engine.save_expert_profile(tmp_path / "copy.json")
        result = engine.generate(PROMPT, max_new_tokens=1)
    stored, copy = json.loads(PROFILE.read_text()), json.loads((tmp_path / "copy.json").read_text())
    assert (copy["format"], copy["layers"], copy["experts"]) == ("strata-jax expert profile", LAYERS, EXPERTS)
    assert copy["order"] == stored["order"]
    assert result.tokens == greedy.tokens[:1]
    assert result.expert_hits > 0  # an empty cache has none in its first round
