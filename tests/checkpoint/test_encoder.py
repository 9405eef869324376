"""Finding and checking the picture encoder. tests/model/test_pictures.py has what it computes."""

import json
import shutil

import chex
import numpy as np
import pytest

from strata_jax import StrataError
from strata_jax.checkpoint import EncoderConfig, describe, format_description, open_checkpoint
from strata_jax.checkpoint.companions import encoders_for
from tests.checkpoint.files import GOLDEN, as_ollama_writes, load_gguf, save_gguf, values_of

MODEL, MMPROJ = GOLDEN / "converted-sees-qwen35.gguf", GOLDEN / "mmproj-converted-sees-qwen35.gguf"


@pytest.fixture
def model(tmp_path):
    return shutil.copy(MODEL, tmp_path / "Seer-2B-Q4_K_M.gguf")


def changed(path, keys, tensors):
    metadata, arrays = load_gguf(MMPROJ)
    arrays = {name: array for name, array in (arrays | tensors).items() if array is not None}
    return save_gguf(path, metadata | keys, arrays)


def test_a_folder_its_conversion_and_ollamas_file_hold_the_same_encoder(tmp_path, caplog):
    folder = open_checkpoint(GOLDEN / "sees-qwen35")
    assert folder.encoder.config == EncoderConfig(blocks=2, width=16, heads=2, ffn_width=24, out_width=32, table_side=7)
    for other in map(open_checkpoint, (MODEL, as_ollama_writes("qwen35", tmp_path / "sha256-0a"))):
        assert (other.config, other.encoder.config, other.encoder.tokens) == (
            folder.config,
            folder.encoder.config,
            (1, 2, 3),
        )
        chex.assert_trees_all_equal(values_of(other.encoder.tensors), values_of(folder.encoder.tensors))
    assert not caplog.records


def test_the_full_size_encoder_has_as_many_weights_as_transformers_default(hollow_model):
    described = describe(hollow_model("flash-next", layers=1, ple_size=0, encoder="full", encoder_type="Q8_0"))
    assert described["encoder"]["parameters"] == 448_931_056
    assert "blocks 27, width 1152, heads 16, ffn width 4304" in format_description(described)


@pytest.mark.parametrize(
    ("model", "names", "best"),
    [
        ("UD-Q4_K_XL/Seer-2B-UD-Q4_K_XL-00001-of-00002", ["mmproj-F32", "mmproj-BF16", "mmproj-F16"], "mmproj-F16"),
        ("Org_Seer-2B-Q4_K_M", ["mmproj-model-f16", "mmproj-Org_Seer-2B-bf16"], "mmproj-Org_Seer-2B-bf16"),
        ("Seer-2B.i1-Q4_K_M", ["Seer-2B.mmproj-Q8_0", "Seer-27B.mmproj-f16"], "Seer-2B.mmproj-Q8_0"),
        ("Seer-2B-Q8_0", ["mmproj-Seer-2B-F16", "mmproj-Seer-2B-Q8_0"], "mmproj-Seer-2B-Q8_0"),
        ("b/Seer-2B-Q8_0", ["a/mmproj-F16", "b/mmproj-F32"], "b/mmproj-F32"),
        ("Seer3.6-2B-Q8_0", ["mmproj-Seer3.5-2B-F16", "mmproj-Seer3-F16.6B"], None),
    ],
)
def test_the_name_that_suits_best(model, names, best):
    ranked = encoders_for(f"{model}.gguf", [f"{name}.gguf" for name in names])
    assert ranked[:1] == ([[f"{best}.gguf"]] if best else [])


def test_it_is_found_above_a_folder_that_is_named_for_the_quantisation(model, tmp_path):
    shutil.copy(MMPROJ, tmp_path / "mmproj-F16.gguf")
    for folder, found in (("UD-Q4_K_M", True), ("others", False)):
        (tmp_path / folder).mkdir()
        assert (open_checkpoint(shutil.copy(model, tmp_path / folder)).encoder is not None) == found


def test_of_equal_candidates_none_is_taken_until_one_is_named(model, tmp_path, caplog):
    names = [shutil.copy(MMPROJ, tmp_path / name) for name in ("mmproj-F16.gguf", "mmproj-model-f16.gguf")]
    found = open_checkpoint(model)
    assert found.encoder is None and found.why_no_encoder in caplog.text
    assert "any of mmproj-F16.gguf, mmproj-model-f16.gguf); --mmproj" in found.why_no_encoder
    assert open_checkpoint(model, mmproj=names[1]).encoder.source == str(names[1])

    changed(names[0], {"clip.projector_type": "gemma3"}, {})
    assert open_checkpoint(model).encoder.source == str(names[1])


def test_a_saved_encoder_is_found_only_by_the_model_that_it_was_saved_with(model, tmp_path):
    original = shutil.copy(MMPROJ, tmp_path / "mmproj-F16.gguf")
    saved = changed(tmp_path / "mmproj-Seer-2B.gguf", {"general.saved_by": "strata-jax"}, {})
    assert open_checkpoint(model).encoder.source == str(original)
    assert open_checkpoint(shutil.copy(model, tmp_path / "Seer-2B.gguf")).encoder.source == str(saved)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({}, {"mm.2.weight": np.ones((48, 64))}, "another model: it gives rows of 48 values, and this model takes 32"),
        ({}, {"v.deepstack.1.fc1.weight": np.ones((64, 64))}, r"deepstack weights, such as v\.deepstack\.1\.fc1"),
        ({"clip.projector_type": "gemma3"}, {}, "another family of models: its projector is 'gemma3'"),
        ({"general.architecture": "qwen35"}, {}, "not a picture encoder"),
        ({"clip.vision.spatial_merge_size": 3}, {}, "spatial_merge_size = 3 is not supported"),
        ({"clip.vision.attention.head_count": 3}, {}, "does not make 3 heads"),
        ({"clip.vision.block_count": 3}, {}, r"v\.blk\.2\.ln1 is missing"),
        ({"clip.vision.image_std": [0.5, 0.0, 0.5]}, {}, "image_std should each be three numbers"),
        ({}, {"v.patch_embd.weight": np.ones((16, 3, 14, 14))}, "patches of 16 pixels"),
        ({}, {"v.pre_ln.weight": np.ones(16)}, r"v\.pre_ln is not supported"),
        ({}, {"mm.0.bias": None}, r"mm\.0\.bias is missing"),
    ],
)
def test_an_unsuitable_file_is_an_error_if_named_and_a_warning_if_found(model, caplog, keys, tensors, message):
    path = changed(model.with_name("mmproj-F16.gguf"), keys, tensors)
    with pytest.raises(StrataError, match=f"mmproj-F16.gguf: .*{message}") as named:
        open_checkpoint(model, mmproj=path)
    assert open_checkpoint(model).encoder is None
    assert str(named.value).removeprefix(f"{path.parent}/") in caplog.text


@pytest.mark.parametrize(
    ("model", "mmproj", "message"),
    [
        (GOLDEN / "converted-qwen3.gguf", MMPROJ, "qwen3 models read only text"),
        (MMPROJ, None, "picture encoder, not a language model; pass it with --mmproj"),
        (MODEL, GOLDEN / "sees-qwen35", "this is a folder"),
        (MODEL, GOLDEN / "mmproj-lost.gguf", "mmproj-lost.gguf: no such file"),
    ],
)
def test_files_in_the_wrong_places(model, mmproj, message):
    with pytest.raises(StrataError, match=message):
        open_checkpoint(model, mmproj=mmproj)


def test_a_model_without_the_tokens_of_pictures_takes_no_encoder(small):
    mmproj = small("tiny-qwen35", encoder="tiny").with_name("mmproj-tiny-qwen35.gguf")
    with pytest.raises(StrataError, match=r"vocabulary has no <\|vision_start\|>"):
        open_checkpoint(small("tiny-qwen35"), mmproj=mmproj)


def test_a_folder_whose_encoder_computes_otherwise_reads_only_text(tmp_path, caplog):
    folder = shutil.copytree(GOLDEN / "sees-qwen35", tmp_path / "m")
    settings = json.loads((folder / "config.json").read_text())
    settings["vision_config"]["hidden_act"] = "silu"
    (folder / "config.json").write_text(json.dumps(settings))
    assert open_checkpoint(folder).encoder is None
    assert "hidden_act = 'silu' is not supported" in caplog.text
