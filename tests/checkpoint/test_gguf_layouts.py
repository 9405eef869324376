"""The ways in which converters store one model. Each must give the model of the plain float32 file."""

import functools
import logging

import chex
import gguf
import numpy as np
import pytest

from strata_jax import Engine, StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.runners.synth_gguf import random_blocks
from tests.checkpoint.files import FP8, GOLDEN, load_gguf, save_gguf, values_of

NVFP4 = gguf.GGMLQuantizationType.NVFP4
TABLE = "per_layer_token_embd.weight"
UP_TO_THE_TABLE = {"layers": 2}  # the second layer reads it
IDS = np.random.default_rng(0).integers(300, size=64).tolist()
SHAPE = {"kv": "f32", "main_device": "cpu:0", "max_context": 96, "prefill": 64, "suffix_draft": 0, "reuse": False}


@functools.cache
def logits(path, **options):
    with Engine.load(path, mtp="none", **SHAPE, **options) as engine:
        return engine.logits(IDS)


def assert_same_model(path, plain):
    """An engine computes from the config and the tensors alone."""
    found, wanted = open_checkpoint(path), open_checkpoint(plain)
    assert found.config == wanted.config
    chex.assert_trees_all_equal(values_of(found.tensors), values_of(wanted.tensors))


def random_fp8(shape):
    """Codes, and their values by the format's definition."""
    codes = np.random.default_rng(shape).integers(256, size=shape)
    codes[codes & 127 == 127] = 0  # not a number
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    values = np.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 7), fraction * 2.0**-6)
    return (codes.astype(np.uint8), shape, FP8), np.where(codes > 127, -values, values)


def test_rotated_weights_are_refused_in_a_model_a_sidecar_and_a_folder(tmp_path, small):
    rotation = {"prism.hadamard.version": 1, "prism.hadamard.weight_names": ["blk.0.ffn_up.weight"]}
    for role in ("inside", "only"):
        metadata, arrays = load_gguf(small("tiny-qwen35", mtp=role))
        save_gguf(tmp_path / f"{role}.gguf", metadata | rotation, arrays)
    (tmp_path / "hadamard_packing.json").write_text("{}")
    for file in (GOLDEN / "hf-qwen35").iterdir():
        (tmp_path / file.name).symlink_to(file)
    for model, mtp in [
        (tmp_path / "inside.gguf", None),
        (small("tiny-qwen35"), tmp_path / "only.gguf"),
        (tmp_path, None),
    ]:
        with pytest.raises(StrataError, match=r"hadamard.* is not supported.*Hadamard-rotated"):
            open_checkpoint(model, mtp=mtp)


def test_ratios_of_zero_give_sparse_attention(tmp_path, small):
    metadata, arrays = load_gguf(small())
    path = save_gguf(tmp_path / "m.gguf", metadata | {"qwen4exp.attention.compress_ratios": [0, 0, 0, 0, 4]}, arrays)
    assert_same_model(path, small())
    assert open_checkpoint(path).config.sparse[3]


def test_a_sidecar_with_its_mixer_at_the_top_level(tmp_path, small):
    metadata, arrays = load_gguf(small(mtp="only"))
    moved = {name.replace("blk.4.nextn.hc_head_", "output_hc_"): array for name, array in arrays.items()}
    path = save_gguf(tmp_path / "h.gguf", metadata, moved)
    sidecar, own = open_checkpoint(small(mtp="none"), mtp=path).draft, open_checkpoint(small()).draft
    found, wanted = ({"embedding": each.embedding, "head": each.head, **each.tensors} for each in (sidecar, own))
    chex.assert_trees_all_equal(values_of(found), values_of(wanted))
    assert (sidecar.sparse, sidecar.token_map) == (own.sparse, None)


def test_ollamas_layout(tmp_path, small, caplog):
    plain = small("tiny-qwen35moe", mtp="none")
    metadata, arrays = load_gguf(plain)
    del metadata["qwen35moe.full_attention_interval"]
    keys = {"rope.dimension_sections": [3, 3, 2], "attention.head_count_kv": [0, 0, 0, 2], "vision.block_count": 1}
    metadata |= {f"qwen35moe.{key}": value for key, value in (keys | {"ssm.v_head_reordered": True}).items()}
    arrays = {name.replace("ssm_dt.bias", "ssm_dt"): array for name, array in arrays.items()}
    arrays |= {"v.blk.0.attn_q.weight": np.ones((8, 8)), "mtp.fc.weight": np.ones((64, 128))}
    with caplog.at_level(logging.INFO):
        assert_same_model(save_gguf(tmp_path / "sha256-0a", metadata, arrays), plain)
    assert "mtp.* tensors are not used" in caplog.text


def test_matrices_with_scales(tmp_path, small):
    """NVFP4 experts with a scale each, an NVFP4 matrix with one, and FP8 with and without."""
    metadata, floats = load_gguf(small("tiny-qwen35moe", mtp="none"))
    stored, rng = dict(floats), np.random.default_rng(0)
    for stem in ("blk.0.ffn_gate_exps", "blk.0.ffn_down_exps", "blk.1.attn_qkv", "blk.3.attn_k", "blk.2.ffn_up_exps"):
        shape = floats[f"{stem}.weight"].shape
        if stem < "blk.2":
            raw = random_blocks(rng, "NVFP4", np.prod(shape) // 64, 300).reshape(*shape[:-1], -1)
            stored[f"{stem}.weight"], values = (raw, shape, NVFP4), gguf.quants.dequantize(raw, NVFP4)
        else:
            stored[f"{stem}.weight"], values = random_fp8(shape)
        # Scales of five bits, so that their products with the blocks' own are exact in float16.
        scales = rng.integers(16, 32, shape[:-2] or 1) * 2.0**-15
        stored |= {f"{stem}.scale": scales, f"{stem}.input_scale": scales * 50}
        floats[f"{stem}.weight"] = values * scales.reshape(*shape[:-2], 1, 1)
    stored["blk.0.ssm_beta.weight"], floats["blk.0.ssm_beta.weight"] = random_fp8((6, 64))
    scaled, plain = save_gguf(tmp_path / "a.gguf", metadata, stored), save_gguf(tmp_path / "b.gguf", metadata, floats)
    chex.assert_trees_all_equal(logits(scaled), logits(plain))
    experts = open_checkpoint(scaled).tensors["blk.0.ffn_gate_exps"]
    assert experts.nbytes * 8 == 5 * np.prod(experts.shape)
    chex.assert_trees_all_equal(experts.take(np.array([130, 2])), experts.read()[[1, 0], 2])


def test_any_nvfp4_scale_costs_one_rounding_to_float16(tmp_path, small):
    metadata, arrays = load_gguf(small("tiny-qwen35", mtp="none"))
    raw = random_blocks(np.random.default_rng(0), "NVFP4", 128, 300)
    arrays |= {"blk.0.ffn_up.weight": (raw, (128, 64), NVFP4), "blk.0.ffn_up.scale": np.array([3e-4])}
    found = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)).tensors["blk.0.ffn_up"].values()
    chex.assert_trees_all_close(found, gguf.quants.dequantize(raw, NVFP4) * 3e-4, rtol=2**-11)


def test_fused_attention_projections(tmp_path, small):
    metadata, arrays = load_gguf(small())
    for layer in (3, 4):
        arrays[f"blk.{layer}.attn_qkv.weight"] = np.vstack([arrays.pop(f"blk.{layer}.attn_{x}.weight") for x in "qkv"])
    fused, plain = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)), open_checkpoint(small())
    chex.assert_trees_all_equal(values_of(fused.tensors), values_of(plain.tensors))
    chex.assert_trees_all_equal(values_of(fused.draft.tensors), values_of(plain.draft.tensors))


def test_an_fp8_table_in_a_file_of_its_own(tmp_path, small):
    metadata, arrays = load_gguf(small(**UP_TO_THE_TABLE))
    table, values = random_fp8(arrays.pop(TABLE).shape)
    plain = save_gguf(tmp_path / "plain.gguf", metadata, arrays | {TABLE: values * 0.01})
    save_gguf(tmp_path / "ple-m.gguf", metadata, {TABLE: table})
    model = save_gguf(tmp_path / "no-ple-m.gguf", metadata, arrays | {"per_layer_token_embd.scale": np.array([0.01])})
    assert open_checkpoint(model).tensors["per_layer_token_embd"].nbytes == values.size
    chex.assert_trees_all_close(logits(model, ngram_table="disk"), logits(plain), atol=1e-4, rtol=0)


def test_a_table_that_is_missing_foreign_or_one_of_two_is_refused(tmp_path, small):
    metadata, arrays = load_gguf(small())
    table = {TABLE: arrays.pop(TABLE)}
    model = save_gguf(tmp_path / "m.gguf", metadata, arrays)
    with pytest.raises(StrataError, match=r"per_layer_token_embd is missing.*ple-NAME\.gguf"):
        open_checkpoint(model)
    foreign = save_gguf(tmp_path / "ple-a.gguf", metadata | {"qwen4exp.ple.eos_token_id": 1}, table)
    with pytest.raises(StrataError, match=r"ple-a\.gguf: it was made for another model.*eos_token_id"):
        open_checkpoint(model)
    save_gguf(tmp_path / "ple-b.gguf", metadata, table)
    with pytest.raises(StrataError, match=r"any of ple-a\.gguf, ple-b\.gguf"):
        open_checkpoint(model)
    with pytest.raises(StrataError, match="an n-gram table, not a model"):
        open_checkpoint(foreign)


def test_a_table_on_disk_is_the_loaded_files_or_an_error(tmp_path, small):
    model, other = tmp_path / "m.gguf", tmp_path / "other.gguf"
    model.write_bytes(small(**UP_TO_THE_TABLE).read_bytes())
    other.write_bytes(small(seed=1, **UP_TO_THE_TABLE).read_bytes())
    with Engine.load(model, mtp="none", ngram_table="disk", **SHAPE) as engine, model.open("r+b") as loaded_file:
        other.replace(model)
        chex.assert_trees_all_close(engine.logits(IDS), logits(small(**UP_TO_THE_TABLE)), atol=1e-4, rtol=0)
        loaded_file.truncate(1000)
        with pytest.raises(StrataError, match=r"m\.gguf was cut off"):
            engine.logits(IDS)
