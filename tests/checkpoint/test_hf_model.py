import json
import shutil

import chex
import gguf
import numpy as np
import pytest

from strata_jax.checkpoint import Vocabulary, open_checkpoint
from strata_jax.errors import StrataError
from tests.checkpoint.files import GOLDEN, load_folder, save_folder, values_of

TILED = [0, 3, 1, 4, 2, 5]  # with 2 key heads and 6 value heads, GGUF's head g is this head of Hugging Face's


def by_suffix(arrays, suffix):
    (found,) = (array for name, array in arrays.items() if name.endswith(suffix))
    return found


def tiled(array):
    return array.reshape(6, -1)[TILED].reshape(array.shape)


@pytest.mark.parametrize("architecture", ["qwen4exp", "qwen35moe", "qwen35"])
def test_deltanet_heads_are_tiled_and_norms_gain_one(architecture):
    _, hf = load_folder(GOLDEN / f"hf-{architecture}")
    model = open_checkpoint(GOLDEN / f"hf-{architecture}")
    stored = {name.partition("layers.0.linear_attn.")[2].removesuffix(".weight"): a for name, a in hf.items()}
    expected = {
        "blk.0.attn_qkv": np.vstack([stored["in_proj_qkv"][:64], tiled(stored["in_proj_qkv"][64:])]),
        "blk.0.ssm_conv1d": np.vstack([stored["conv1d"][:64, 0], tiled(stored["conv1d"][64:, 0])]),
        "blk.0.attn_gate": tiled(stored["in_proj_z"]),
        "blk.0.ssm_alpha": tiled(stored["in_proj_a"]),
        "blk.0.ssm_beta": tiled(stored["in_proj_b"]),
        "blk.0.ssm_a": -np.exp(tiled(stored["A_log"])),
        "blk.0.ssm_dt.bias": tiled(stored["dt_bias"]),
        "blk.0.ssm_out": tiled(stored["out_proj"].T).T,
        "blk.0.ssm_norm": stored["norm"],
        "blk.3.attn_q": by_suffix(hf, "3.self_attn.q_proj.weight"),
        "blk.3.attn_k_norm": 1 + by_suffix(hf, "3.self_attn.k_norm.weight"),
    }
    chex.assert_trees_all_equal({name: model.tensors[name].values() for name in expected}, expected)
    assert (model.config.architecture, model.config.recurrent) == (architecture, (True, True, True, False))
    assert model.config.delta.sigmoid_gate == (architecture == "qwen4exp")
    assert ("output" in model.tensors) == (architecture != "qwen35")
    assert (model.vocabulary, model.draft) == (Vocabulary(bos_id=4, end_ids=(5,)), None)


def test_flash_next_parts():
    _, hf = load_folder(GOLDEN / "hf-qwen4exp")
    model = open_checkpoint(GOLDEN / "hf-qwen4exp")
    ngram, indexer = model.config.ngram, by_suffix(hf, "index_qk_proj.weight")
    assert (ngram.layer, ngram.reset_token, ngram.row_width, ngram.head_sizes) == (1, 5, 16, (53, 59, 61, 67))
    assert list(ngram.multipliers) == by_suffix(hf, "layer_multipliers").tolist()
    expected = {
        "per_layer_token_embd": np.vstack([by_suffix(hf, f"shard_{i}.weight") for i in range(4)]),
        "blk.3.indexer.q_proj": indexer[:256],
        "blk.3.indexer.k_proj": indexer[256:],
        "blk.1.ple_conv1d": by_suffix(hf, "ple.conv1d.weight")[:, 0],
        "blk.1.ple_norm_key": 1 + by_suffix(hf, "ple.norm_key.weight"),
        "blk.2.hc_ffn_inject": by_suffix(hf, "2.mlp_hyper_connection.block_inject_weight.weight"),
        "output_hc_norm": 1 + by_suffix(hf, "mixer.hc_norm.weight"),
    }
    chex.assert_trees_all_equal({name: model.tensors[name].values() for name in expected}, expected)


def test_the_published_layout_reads_like_a_resaved_one(tmp_path):
    """Shards, a text_config, a picture tower, fused experts, and table shards whose names sort out of order."""
    settings, hf = load_folder(GOLDEN / "hf-qwen4exp")
    arrays = {name: array for name, array in hf.items() if ".experts." not in name and ".shard_" not in name}
    for layer in range(4):
        gate, up, down = (
            np.stack([by_suffix(hf, f"{layer}.mlp.experts.{e}.{part}_proj.weight") for e in range(4)])
            for part in ("gate", "up", "down")
        )
        arrays[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        arrays[f"model.layers.{layer}.mlp.experts.down_proj"] = down
    table = np.vstack([by_suffix(hf, f"shard_{i}.weight") for i in range(4)])
    for i, part in enumerate(np.split(table, 16)):
        arrays[f"model.layers.1.ple.ple_embedding.ngram_embedding.shard_{i}.weight"] = part
    arrays = {
        name.replace("language_model.", "").replace("model.", "model.language_model."): a for name, a in arrays.items()
    }
    arrays["model.visual.blocks.0.attn.qkv.bias"] = np.zeros(3, np.float32)
    settings["layer_types"][3] = "full_attention"
    published = open_checkpoint(save_folder(tmp_path, {"model_type": "qwen4_exp", "text_config": settings}, arrays, 3))
    resaved = open_checkpoint(GOLDEN / "hf-qwen4exp")
    assert (published.config, published.fingerprint) == (resaved.config, resaved.fingerprint)
    chex.assert_trees_all_equal(values_of(published.tensors), values_of(resaved.tensors))
    rows = np.array([255, 0, 170, 17])
    chex.assert_trees_all_equal(published.tensors["per_layer_token_embd"].take(rows), table[rows].view(np.uint8))


@pytest.mark.parametrize("architecture", ["llama", "qwen4exp", "qwen35"])
def test_rope_frequencies_equal_transformers(architecture):
    rope = open_checkpoint(GOLDEN / f"hf-{architecture}").config.attention
    ours = rope.rope_base ** (-np.arange(0, rope.rope_dims, 2) / rope.rope_dims) / np.array(rope.rope_divisors or 1)
    chex.assert_trees_all_close(ours, np.load(GOLDEN / f"hf-{architecture}.npz")["inv_freq"], rtol=1e-5)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_0"])
def test_quantize_changes_large_matrices_only(type):
    plain, model = (open_checkpoint(GOLDEN / "hf-qwen4exp", quantize=choice) for choice in ("none", type.lower()))
    for name in ("token_embd", "output", "blk.0.attn_qkv", "blk.0.ssm_out", "blk.0.ffn_up_exps", "blk.3.attn_q"):
        expected = gguf.quants.quantize(plain.tensors[name].values(), gguf.GGMLQuantizationType[type])
        chex.assert_trees_all_equal(model.tensors[name].read(), expected)
    for name in (
        "ffn_gate_inp",
        "ffn_gate_inp_shexp",
        "ssm_alpha",
        "hc_ffn_inject",
        "hc_ffn_up",
        "ssm_conv1d",
        "ssm_a",
    ):
        assert model.tensors[f"blk.0.{name}"].type in ("BF16", "F32")
    assert model.fingerprint == plain.fingerprint


def test_the_tokenizer_files(tmp_path):
    folder = shutil.copytree(GOLDEN / "hf-llama", tmp_path / "m")
    start = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]}
    tokenizer = {"added_tokens": [{"id": 9, "content": "<eot>"}], "post_processor": {"processors": [{}, start]}}
    templates = [{"name": "tools", "template": "T"}, {"name": "default", "template": "D"}]
    files = {
        "tokenizer": tokenizer,
        "tokenizer_config": {"eos_token": {"content": "<eot>"}, "chat_template": templates},
        "generation_config": {"eos_token_id": [7, 9], "temperature": 0.6, "top_p": 0.9},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    model = open_checkpoint(folder)
    source = json.dumps(tokenizer)
    assert model.vocabulary == Vocabulary(source, bos_id=4, end_ids=(9, 7, 5), add_bos=True, chat_template="D")
    assert model.sampling == {"temperature": 0.6, "top_p": 0.9}
    (folder / "chat_template.jinja").write_text("J")
    assert open_checkpoint(folder).vocabulary.chat_template == "J"


@pytest.mark.parametrize(
    ("keys", "arrays", "match"),
    [
        ({"model_type": "gpt2"}, {}, "unknown architecture 'gpt2'"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised safetensors"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, {}, "dynamic.* not supported"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.9}}, {}, "attn_factor.* not supported"),
        ({"use_sliding_window": True}, {}, "use_sliding_window.* not supported"),
        ({"sliding_window": 64}, {}, "sliding_window.* not supported"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, {}, "sliding_attention"),
        ({"decoder_sparse_step": 2}, {}, "decoder_sparse_step.* not supported"),
        ({"attention_bias": True}, {}, "attention_bias.* not supported"),
        ({"hidden_act": "gelu"}, {}, "gelu.* not supported"),
        ({"hidden_size": None}, {}, "hidden_size is missing"),
        ({"vocab_size": 100}, {}, "token_embd has shape"),
        ({}, {"lm_head.weight": None}, "lm_head is missing"),
        ({}, {"model.layers.1.mlp.up_proj.weight": None}, "blk.1.ffn_up is missing"),
        ({}, {"model.layers.1.mlp.up_proj.bias": np.zeros(64, np.float32)}, "up_proj.bias is not supported"),
        ({}, {"model.norm.weight": np.zeros(64, np.int8)}, "model.norm.weight has type I8"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tmp_path, keys, arrays, match):
    settings, hf = load_folder(GOLDEN / "hf-llama")
    with pytest.raises(StrataError, match=match):
        open_checkpoint(
            save_folder(tmp_path, settings | keys, {k: a for k, a in (hf | arrays).items() if a is not None})
        )


@pytest.mark.parametrize(
    ("file", "edit", "match"),
    [
        ("model-2-of-2.safetensors", None, "model-2-of-2.safetensors is missing"),
        ("model-2-of-2.safetensors", lambda data: data[:-1], "model-2-of-2.safetensors: .*cut off"),
        ("model-2-of-2.safetensors", lambda data: data[:50], "cut off inside its header"),
        ("model-2-of-2.safetensors", lambda data: b"version https://git-lfs", "not a safetensors file"),
        ("model-2-of-2.safetensors", lambda data: data.replace(b"F32", b"F16"), "the offsets give it"),
        ("model.safetensors.index.json", lambda data: data.replace(b"model-2", b"../model-2"), "outside its folder"),
        ("config.json", lambda data: data[:-3], "config.json is not valid JSON"),
        ("config.json", None, "no config.json"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, file, edit, match):
    path = save_folder(tmp_path, *load_folder(GOLDEN / "hf-llama"), shards=2) / file
    if edit:
        path.write_bytes(edit(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(StrataError, match=match):
        open_checkpoint(tmp_path)


def test_fuzzed_settings_open_or_raise_strata_error(tmp_path):
    folder, rng = shutil.copytree(GOLDEN / "hf-qwen4exp", tmp_path / "m"), np.random.default_rng(0)
    settings = json.loads((folder / "config.json").read_text())
    odd, refusals = [None, 0, -1, 1, 3, 1 << 70, 0.5, float("nan"), "x", True, [], [0], [[1]], {"a": 1}], 0
    for key in settings:
        for choice in rng.choice(len(odd), 4, replace=False):
            (folder / "config.json").write_text(json.dumps(settings | {key: odd[choice]}))
            try:
                open_checkpoint(folder)
            except StrataError:
                refusals += 1
    assert len(settings) < refusals < 4 * len(settings)
