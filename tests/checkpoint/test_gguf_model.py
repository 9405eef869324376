import json
import subprocess
import sys

import chex
import gguf
import numpy as np
import pytest

from strata_jax import checkpoint as ck
from strata_jax.checkpoint import describe, format_description, open_checkpoint
from strata_jax.checkpoint.quants import READABLE_TYPES
from strata_jax.errors import StrataError
from strata_jax.runners.synth_gguf import generate
from tests.checkpoint.files import GOLDEN, SMALL, load_folder, load_gguf, save_folder, save_gguf, values_of


def test_the_configuration_is_the_files(small):
    model = open_checkpoint(small())
    sizes = tuple(range(11, 43, 2))
    offsets = tuple(sum(sizes[:i]) for i in range(16))
    assert model.config == ck.ModelConfig(
        "qwen4exp",
        vocab=320,
        width=64,
        context_length=262144,
        eps=1e-6,
        recurrent=(True, True, True, False),
        sparse=(False, False, False, True),
        attention=ck.AttentionConfig(4, 2, 32, 32**-0.5, 16, 1e7, gated=True, qk_norm=True, rope_sections=(3, 3, 2)),
        delta=ck.DeltaConfig(2, 6, 16, 16, 4, sigmoid_gate=True),
        moe=ck.MoeConfig(4, 2, 128, 128),
        hyper=ck.HyperConfig(4, 8),
        indexer=ck.IndexerConfig(2, 128, 4, 32),
        ngram=ck.NgramConfig(1, 3, 8, 4, 4, 313, (23703573157769, 20109073645365, 8052911324071), sizes, offsets),
    )
    assert not open_checkpoint(small("tiny-qwen35moe")).config.delta.sigmoid_gate
    assert model.tensors["blk.0.ffn_gate_inp_shexp"].shape == (1, 64)


def test_every_tensor_has_the_bytes_that_the_gguf_package_reads(tmp_path):
    path = generate("tiny-qwen35moe", tmp_path / "m.gguf")
    model = open_checkpoint(path)
    ours = dict(model.tensors) | {f"blk.4.{name}": tensor for name, tensor in model.draft.tensors.items()}
    theirs = {tensor.name.removesuffix(".weight"): tensor for tensor in gguf.GGUFReader(path).tensors}
    assert {name: (t.type, t.read().tobytes()) for name, t in ours.items()} == {
        name: (t.tensor_type.name, t.data.tobytes()) for name, t in theirs.items()
    }


@pytest.mark.parametrize("type", READABLE_TYPES)
def test_every_type_opens(tmp_path, type):
    sizes = {"layers": 1, "vocab": 320, "state": 16, "v_heads": 16, "up": type}
    model = open_checkpoint(generate("tiny-qwen35", tmp_path / "m.gguf", mtp="none", overrides=sizes))
    assert model.tensors["blk.0.ffn_up"].type == type
    assert 0.8 < model.tensors["blk.0.ffn_up"].values().std() * 16 < 1.25


@pytest.mark.parametrize("shard", [1, 3])
def test_any_shard_opens_the_whole_model_even_through_links(tmp_path, small, shard):
    generate("tiny-qwen4exp", tmp_path / "m.gguf", f32=True, shards=3, overrides=SMALL)
    for i, path in enumerate(sorted(tmp_path.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{i}"))  # as in the hub's cache
    model = open_checkpoint(tmp_path / f"m-0000{shard}-of-00003.gguf")
    assert model.name == "m"
    chex.assert_trees_all_equal(values_of(model.tensors), values_of(open_checkpoint(small()).tensors))


def test_fused_spellings_read_as_unfused(tmp_path, small):
    metadata, arrays = load_gguf(small())
    pairs = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    pairs |= {f"{side}_down_inject": (f"{side}_down", f"{side}_inject") for side in ("hc_attn", "hc_ffn")}
    pairs |= {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps")}
    for layer in range(5):
        for fused, parts in pairs.items():
            if f"blk.{layer}.{parts[0]}.weight" in arrays:
                rows = [arrays.pop(f"blk.{layer}.{part}.weight") for part in parts]
                arrays[f"blk.{layer}.{fused}.weight"] = np.concatenate(rows, axis=-2)
    fused, plain = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)), open_checkpoint(small())
    chex.assert_trees_all_equal(values_of(fused.tensors), values_of(plain.tensors))
    chex.assert_trees_all_equal(values_of(fused.draft.tensors), values_of(plain.draft.tensors))


def test_tokenizer_sampling_and_a_tied_head(tmp_path, small):
    metadata, arrays = load_gguf(small("tiny-qwen35"))
    metadata |= {"tokenizer.ggml.eot_token_id": 9, "general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    del arrays["output.weight"]
    model = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays))
    words = model.vocabulary
    assert (words.model, words.pre, words.bos_id, words.add_bos) == ("gpt2", "qwen35", 313, False)
    assert (words.end_ids, words.tokens[315], words.token_types[315]) == ((315, 9, 313), "<|im_end|>", 3)
    assert words.merges[0] == "a a"
    assert "add_generation_prompt" in words.chat_template
    assert model.sampling == {"temperature": 0.7, "top_k": 20}
    assert "output" not in model.tensors
    assert model.draft.head is model.tensors["token_embd"]


def test_ratios_of_zero_mean_dense_attention_only_without_an_indexer(tmp_path, small, caplog):
    metadata, arrays = load_gguf(small())
    metadata["qwen4exp.attention.compress_ratios"] = [0] * 5
    model = open_checkpoint(save_gguf(tmp_path / "zero.gguf", metadata, arrays))
    assert (model.config, model.draft.sparse) == (open_checkpoint(small()).config, True)
    assert "using the architecture's ratio, 4" in caplog.text
    bare = {name: array for name, array in arrays.items() if "indexer" not in name}
    model = open_checkpoint(save_gguf(tmp_path / "dense.gguf", metadata, bare))
    assert (any(model.config.sparse), model.config.indexer, model.draft.sparse) == (False, None, False)
    assert "densely" in caplog.text


def as_llama_gguf(architecture, hf, **keys):
    """What llama.cpp's converter makes of a model with the tiny llama's sizes."""
    keys = {"block_count": 2, "context_length": 512, "embedding_length": 64, "feed_forward_length": 64} | keys
    keys |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e4}
    names, arrays = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, array in hf.items():
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, 16, 64).swapaxes(1, 2).reshape(array.shape)
        arrays[names.get_name(name, [".weight"])] = array
    return {"general.architecture": architecture} | {f"{architecture}.{key}": v for key, v in keys.items()}, arrays


def test_a_llama_gguf_equals_its_folder(tmp_path):
    metadata, arrays = as_llama_gguf("llama", load_folder(GOLDEN / "hf-llama")[1])
    arrays["rope_freqs.weight"] = 1e4 ** (-np.arange(16) / 16) / np.load(GOLDEN / "hf-llama.npz")["inv_freq"]
    model, folder = (
        open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)),
        open_checkpoint(GOLDEN / "hf-llama"),
    )
    chex.assert_trees_all_equal(values_of(model.tensors), values_of(folder.tensors))
    divisors = [np.array(each.config.attention.rope_divisors) for each in (model, folder)]
    chex.assert_trees_all_close(*divisors, rtol=1e-5)
    assert model.fingerprint == folder.fingerprint


def test_a_granite_gguf_equals_its_folder(tmp_path):
    settings, hf = load_folder(GOLDEN / "hf-llama")
    hf = {name: array for name, array in hf.items() if ".mlp." not in name}
    keys = {"expert_count": 3, "expert_used_count": 2, "embedding_scale": 12.0, "residual_scale": 0.22}
    metadata, arrays = as_llama_gguf("granitemoe", hf, **keys, **{"logit_scale": 4.0, "attention.scale": 0.02})
    for layer in range(2):
        gate, up, down = np.random.default_rng(layer).standard_normal((3, 3, 64, 64), np.float32)
        ours = {"gate_exps": gate, "up_exps": up, "down_exps": down, "gate_inp": down[:, 0]}
        theirs = {"input_linear": np.concatenate([gate, up], 1), "output_linear": down, "router.layer": down[:, 0]}
        arrays |= {f"blk.{layer}.ffn_{name}.weight": array for name, array in ours.items()}
        hf |= {f"model.layers.{layer}.block_sparse_moe.{name}.weight": array for name, array in theirs.items()}
    settings |= {"model_type": "granitemoe", "num_local_experts": 3, "num_experts_per_tok": 2, "rope_parameters": None}
    settings |= {
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "logits_scaling": 4,
        "attention_multiplier": 0.02,
    }
    model = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays))
    folder = open_checkpoint(save_folder(tmp_path / "hf", settings, hf))
    config = model.config
    assert config == folder.config
    assert (config.embedding_scale, config.residual_scale, config.logit_scale) == (12, 0.22, 0.25)
    assert (config.attention.scale, config.moe) == (0.02, ck.MoeConfig(3, 2, 64, 0))
    chex.assert_trees_all_equal(values_of(model.tensors), values_of(folder.tensors))


def test_a_gguf_is_not_requantised(small):
    with pytest.raises(StrataError, match="--quantize applies to Hugging Face models"):
        open_checkpoint(small(), quantize="q8_0")


def test_the_description_needs_no_weights(tmp_path):
    path = generate("tiny-qwen35moe", tmp_path / "m.gguf")
    trunk = [tensor for tensor in gguf.GGUFReader(path).tensors if not tensor.name.startswith("blk.4.")]
    model = open_checkpoint(path)
    path.unlink()
    description = describe(model)
    assert json.loads(json.dumps(description)) == description
    assert description["bytes"] == sum(tensor.n_bytes for tensor in trunk)
    assert description["parameters"] == sum(tensor.n_elements for tensor in trunk)
    assert description["parts"]["routed experts"]["types"] == {"Q4_K": 2 * 64 * 256 * 144, "Q5_K": 64 * 256 * 176}
    for text in ("qwen35moe", "3 DeltaNet, 1 attention", "experts 16, used 4", "Q4_K 4.50 MiB", "1024 rows of Q6_K"):
        assert text in format_description(description)


def test_the_package_does_not_import_jax():
    subprocess.run(
        [sys.executable, "-c", "import sys, strata_jax.checkpoint; sys.exit('jax' in sys.modules)"], check=True
    )
