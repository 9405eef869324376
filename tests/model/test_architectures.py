"""The architectures and settings whose oracles are tiny folders and their conversions (tests/golden/README.md)."""

import ast
import itertools
from pathlib import Path

import chex
import numpy as np
import pytest

import strata_jax
from strata_jax import Engine, load_model
from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.architectures import ARCHITECTURES
from tests.checkpoint.files import GOLDEN, load_gguf, save_gguf, values_of
from tests.model.support import FLOAT32, assert_close, logits_of, variant

SAMPLED = {"max_new_tokens": 24, "ignore_eos": True, "temperature": 1.0, "seed": 7}


@pytest.fixture(scope="module", params=["qwen3", "qwen3moe", "qwen3next", "qwen4", "qwen4moe"])
def loaded(request):
    with Engine.load(GOLDEN / f"hf-{request.param}", **FLOAT32) as engine:
        yield engine, np.load(GOLDEN / f"hf-{request.param}.npz")


def test_logits_equal_transformers(loaded):
    engine, golden = loaded
    assert_close(engine.logits(golden["ids"]), golden["logits"])


@pytest.mark.slow
def test_drafts_and_neighbours_change_no_bit(loaded):
    engine, golden = loaded
    prompt = golden["ids"][:30].tolist()
    plain = engine.generate(prompt, drafter=lambda _: [], **SAMPLED)
    assert plain.rounds == 24 and len(set(plain.tokens)) > 12

    first_wrong = itertools.cycle([1, 3, 0, 2])

    def sometimes_right(history):
        drafts, wrong = (prompt + plain.tokens)[len(history) :][:3], next(first_wrong)
        return [token ^ (index == wrong) for index, token in enumerate(drafts)]

    drafted = engine.generate(prompt, drafter=sometimes_right, **SAMPLED)
    assert 0 < drafted.drafts_accepted < drafted.drafts_offered
    _, batched = engine.generate_batch([prompt[3:8], prompt], **SAMPLED)
    for result in (drafted, batched, engine.generate(prompt, **SAMPLED)):
        assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)


@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "yarn"])
def test_a_converted_file_equals_llama_cpp(name):
    """`model(ids)` compiles far less than an engine, whose arithmetic the folders of these files have tested."""
    golden = np.load(GOLDEN / f"converted-{name}.npz")
    assert_close(logits_of(load_model(GOLDEN / f"converted-{name}.gguf"), golden["ids"]), golden["logits"])


def test_a_converted_file_with_a_draft_head_equals_llama_cpp():
    golden = np.load(GOLDEN / "converted-qwen3next.npz")
    with Engine.load(GOLDEN / "converted-qwen3next.gguf", **FLOAT32) as engine:
        assert_close(engine.logits(golden["ids"]), golden["logits"])
        assert_close(engine.draft_logits(golden["ids"]), golden["draft_logits"])


@pytest.mark.parametrize("name", ["qwen3", "qwen3moe", "qwen3next"])
def test_a_converted_file_equals_its_folder(name, caplog):
    converted, folder = open_checkpoint(GOLDEN / f"converted-{name}.gguf"), open_checkpoint(GOLDEN / f"hf-{name}")
    assert (converted.config, converted.fingerprint) == (folder.config, folder.fingerprint)
    chex.assert_trees_all_close(values_of(converted.tensors), values_of(folder.tensors), rtol=1e-6)
    if name == "qwen3next":
        chex.assert_trees_all_equal(values_of(converted.draft.tensors), values_of(folder.draft.tensors))
    assert not caplog.records  # the converter writes no key that we do not know


@pytest.mark.parametrize("name", ["yarn-tuned", "yarn-attention-factor", "yarn-indexer", "unnormalised-experts"])
def test_other_settings_equal_transformers(tmp_path, name):
    golden, folder = variant(name, tmp_path)
    assert np.abs(golden["logits"] - np.load(GOLDEN / f"hf-{golden['base']}.npz")["logits"]).max() > 0.01
    if name in ("yarn-tuned", "yarn-attention-factor"):  # other angles, on a path that yarn-indexer takes in the engine
        assert_close(logits_of(load_model(folder), golden["ids"]), golden["logits"])
        return
    with Engine.load(folder, **FLOAT32) as engine:
        assert_close(engine.logits(golden["ids"]), golden["logits"])


def test_yarn_reads_alike_from_both_formats_and_extends_the_context(tmp_path):
    metadata, arrays = load_gguf(GOLDEN / "converted-yarn.gguf")
    tuning = {"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0, "yarn_truncate": False}
    metadata |= {f"qwen3.rope.scaling.{key}": value for key, value in tuning.items()} | {"qwen3.context_length": 128}
    config = open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata, arrays)).config
    assert config == open_checkpoint(variant("yarn-tuned", tmp_path / "hf")[1]).config
    assert config.context_length == 4 * 128


def test_the_call_format_is_the_templates_or_else_the_architectures(tmp_path):
    metadata, arrays = load_gguf(GOLDEN / "converted-qwen3moe.gguf")
    coder = save_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": "<tool_call><function="}, arrays)
    models = (GOLDEN / "hf-qwen3moe", coder, GOLDEN / "hf-qwen4", GOLDEN / "hf-llama")
    assert [open_checkpoint(each).call_format for each in models] == ["json", "tags", "tags", None]


def test_only_an_architectures_own_file_spells_its_name():
    names = {name for each in ARCHITECTURES.values() for name in (each.name, each.transformers.model_type)}
    names = names - {"llama"} | {"qwen"}  # GGUF also calls SentencePiece "llama"
    package = Path(strata_jax.__file__).parent
    spelled = {
        path.relative_to(package).parent.as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and node.value in names
        if path.name not in ("formats.py", "synth_presets.py")  # they name split rules, and presets
    }
    assert spelled == {"checkpoint/architectures"}
