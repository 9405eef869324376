"""Adapters that also hold factors of the picture encoder."""

import shutil

import chex
import numpy as np
import pytest
import safetensors.numpy

from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.adapter import WEIGHTS
from tests.checkpoint.files import GOLDEN

MODEL, ADAPTER = GOLDEN / "hf-qwen35", GOLDEN / "peft-qwen35"


@pytest.mark.parametrize("encoder", ["base_model.model.model.visual", "base_model.model.visual"])
def test_the_picture_encoders_factors_are_left_out_and_named(tmp_path, caplog, encoder):
    shutil.copytree(ADAPTER, tmp_path, dirs_exist_ok=True)
    pictures = {f"{encoder}.blocks.0.attn.qkv.lora_{factor}.weight": np.ones((2, 2), np.float32) for factor in "AB"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(ADAPTER / WEIGHTS) | pictures, tmp_path / WEIGHTS)
    mixed, text_only = (open_checkpoint(MODEL, lora=folder).adapter for folder in (tmp_path, ADAPTER))
    chex.assert_trees_all_equal(mixed, text_only)
    assert f"2 visual.* tensors are left out, such as {encoder}.blocks.0.attn.qkv" in caplog.text

    safetensors.numpy.save_file(pictures, tmp_path / WEIGHTS)
    with pytest.raises(StrataError, match="no tensors but the picture encoder's"):
        open_checkpoint(MODEL, lora=tmp_path)


def test_an_encoder_that_the_adapter_changes_in_other_ways_is_not_used(tmp_path, caplog):
    model, mmproj = GOLDEN / "sees-qwen35", GOLDEN / "mmproj-converted-sees-qwen35.gguf"
    shutil.copytree(GOLDEN / "peft-sees-qwen35", tmp_path, dirs_exist_ok=True)
    whole = {"base_model.model.model.visual.merger.norm.weight": np.ones(16, np.float32)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(tmp_path / WEIGHTS) | whole, tmp_path / WEIGHTS)
    for_text = open_checkpoint(model, lora=tmp_path)
    assert (for_text.encoder, list(for_text.adapter)) == (None, ["blk.1.attn_q"])
    assert "will read only text" in caplog.text
    with pytest.raises(StrataError, match=r"merger\.norm\.weight is not a LoRA factor"):
        open_checkpoint(model, lora=tmp_path, mmproj=mmproj)
