"""llama.cpp opens what `model.save` writes, and agrees with our logits. Its programs must be on the PATH."""

import json
import shutil
import subprocess

import chex
import numpy as np
import pytest
import tokenizers

from strata_jax import load_model
from tests.checkpoint.files import load_folder, save_folder
from tests.model.support import GOLDEN, logits_of

pytestmark = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's llama-debug")

PROMPT = "abracadabra,said-the-9-cats"


def assert_llama_cpp_agrees(model, folder):
    """On the tokens of the prompt, and on the logits after its last."""
    ids = model.tokenizer.encode(PROMPT)
    unedited = logits_of(model, np.array(ids))[-1]
    edit(model)
    wanted = logits_of(model, np.array(ids))[-1]
    assert np.abs(wanted - unedited).max() > 0.1
    model.save(folder / "saved.gguf")

    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "1", "-c", "64"]
    words = ["-m", folder / "saved.gguf", "-p", PROMPT, "--save-logits", "--logits-output-dir", folder, *exact]
    done = subprocess.run(["llama-debug", *words], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    assert np.fromfile(folder / "llamacpp-saved-tokens.bin", np.int32).tolist() == ids
    chex.assert_trees_all_close(np.fromfile(folder / "llamacpp-saved.bin", np.float32), wanted, atol=1e-4, rtol=0)


def edit(model):
    for layer in model.layers:
        layer.ffn_entry.norm[...] *= 1.5
        if layer.ffn.experts is not None:
            layer.ffn.experts.zero(0)
            layer.ffn.experts.set_values(1, layer.ffn.experts.values(2))
    attention = model.layers[-1].mixer
    attention.q_proj.set_values(attention.q_proj.values()[::-1])


def test_an_edited_gguf(tiny_model, tmp_path):
    path = tiny_model("tiny-qwen3moe", f32=True, mtp="none", layers=2, experts=4, used=2, vocab=320)
    assert_llama_cpp_agrees(load_model(path), tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "qwen3next", "qwen35moe", "granitemoe"])
def test_an_edited_folder(name, tmp_path):
    settings, arrays = (
        as_granite(*load_folder(GOLDEN / "hf-qwen3moe")) if name == "granitemoe" else load_folder(GOLDEN / f"hf-{name}")
    )
    arrays = {key: array for key, array in arrays.items() if not key.startswith("mtp.")}
    folder = save_folder(tmp_path / "folder", settings, arrays)  # as float32, or llama.cpp would round activations

    spellings = [*map(chr, range(33, 127)), "ab", "ra"]
    bpe = tokenizers.models.BPE({each: id for id, each in enumerate(spellings)}, [("a", "b"), ("r", "a")])
    described = json.loads(tokenizers.Tokenizer(bpe).to_str())
    described["pre_tokenizer"] = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    (folder / "tokenizer.json").write_text(json.dumps(described))
    assert_llama_cpp_agrees(load_model(folder), tmp_path)


def as_granite(settings, arrays):
    """Qwen3's random weights in Granite's architecture, whose four factors all differ from 1."""
    factors = {"attention_multiplier": 0.1, "embedding_multiplier": 3, "residual_multiplier": 0.5, "logits_scaling": 2}
    settings |= factors | {"model_type": "granitemoe", "intermediate_size": settings["moe_intermediate_size"]}
    renamed = {key: array for key, array in arrays.items() if ".mlp." not in key and "_norm." not in key}
    for layer in range(settings["num_hidden_layers"]):
        old, new = f"model.layers.{layer}.mlp", f"model.layers.{layer}.block_sparse_moe"
        gate, up, down = (
            np.stack([arrays[f"{old}.experts.{n}.{part}_proj.weight"] for n in range(4)])
            for part in ("gate", "up", "down")
        )
        renamed[f"{new}.router.layer.weight"] = arrays[f"{old}.gate.weight"]
        renamed[f"{new}.input_linear.weight"] = np.concatenate([gate, up], 1)
        renamed[f"{new}.output_linear.weight"] = down
    return settings, renamed
