"""`model.save`: what the gguf package finds in the file, and what it gives when it is opened again."""

import dataclasses
import json
import shutil

import chex
import gguf
import numpy as np
import pytest
from flax import nnx

from strata_jax import StrataError, load_model
from strata_jax.checkpoint import gguf_writer, open_checkpoint
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.model import Layer
from strata_jax.text import Tokenizer
from tests import hub
from tests.checkpoint.files import load_folder, save_folder, values_of
from tests.model.support import GOLDEN, assert_close, golden, logits_of, variant
from tests.text.vocabularies import GOLDEN as TEXT_GOLDEN

SMALL = {"layers": 1, "experts": 4, "used": 2, "vocab": 320}


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved.gguf"


def contents(path):
    """The keys with their types, and the tensors with their types and bytes."""
    reader = gguf.GGUFReader(path)
    keys = {key: (field.types, field.contents()) for key, field in reader.fields.items() if "GGUF." not in key}
    return keys, {each.name: (each.tensor_type.name, each.data.tobytes()) for each in reader.tensors}


def changed_types(path, original):
    (_, now), (_, before) = contents(path), contents(original)
    return {name: kind for name, (kind, data) in now.items() if before.get(name) != (kind, data)}


@pytest.mark.parametrize("widen", [False, True])
def test_only_edited_tensors_change_and_zeroed_experts_keep_their_type(tiny_model, saved, widen):
    path = tiny_model("tiny-qwen35moe", **SMALL)
    model, stored = load_model(path, widen=widen), open_checkpoint(path).tensors
    model.save(saved)
    (keys, tensors), (original_keys, original_tensors) = contents(saved), contents(path)
    assert keys.pop("general.saved_by")[1] == "strata-jax"
    assert (keys, tensors) == (original_keys, original_tensors)

    layer, wanted = model.layers[0], values_of(stored)
    layer.ffn.experts.zero(2)
    layer.ffn_entry.norm[...] *= 2
    layer.mixer.out_proj.set_values(wanted["blk.0.ssm_out"] + 0.01)
    model.save(saved)  # over the earlier one
    stacks = [f"blk.0.ffn_{part}_exps" for part in ("gate", "up", "down")]
    types = {name: stored[name].type for name in stacks} | {"blk.0.post_attention_norm": "F32", "blk.0.ssm_out": "F32"}
    assert changed_types(saved, path) == {f"{name}.weight": kind for name, kind in types.items()}
    for name in stacks:
        wanted[name][2] = 0
    wanted["blk.0.post_attention_norm"] *= 2
    wanted["blk.0.ssm_out"] += 0.01
    chex.assert_trees_all_equal(values_of(open_checkpoint(saved).tensors), wanted)


def test_a_replaced_expert_changes_one_stack_to_q8_0(tiny_model, saved):
    path = tiny_model("tiny-qwen35moe", **SMALL)
    model, wanted = load_model(path), open_checkpoint(path).tensors["blk.0.ffn_up_exps"].values()
    wanted[1] *= 1.1
    experts = model.layers[0].ffn.experts
    experts.set_values(1, experts.values(1)._replace(up=wanted[1]))
    model.save(saved, quantize="q8_0")
    assert changed_types(saved, path) == {"blk.0.ffn_up_exps.weight": "Q8_0"}
    assert (
        contents(saved)[1]["blk.0.ffn_up_exps.weight"][1]
        == gguf.quantize(wanted, gguf.GGMLQuantizationType.Q8_0).tobytes()
    )


def test_adapters_are_merged_into_matrices_that_the_file_holds_fused(saved):
    model = load_model(GOLDEN / "converted-qwen3next.gguf", lora=GOLDEN / "peft-qwen3next")
    model.save(saved)
    assert contents(saved)[1].keys() == contents(GOLDEN / "converted-qwen3next.gguf")[1].keys()
    again = load_model(saved)
    assert_close(logits_of(again, golden("hf-qwen3next")["ids"]), golden("peft-qwen3next")["logits"])

    assert "layers.1.mixer.q_proj" in model.merge_lora()
    assert model.merge_lora() == []
    chex.assert_trees_all_equal(nnx.state(model), nnx.state(again))


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe", "qwen4exp"])
def test_a_folder_becomes_a_gguf_of_the_same_model(name, saved, monkeypatch, caplog):
    monkeypatch.setattr(gguf_writer, "_BYTES_AT_ONCE", 3000)
    load_model(GOLDEN / f"hf-{name}").save(saved)
    folder, file = open_checkpoint(GOLDEN / f"hf-{name}"), open_checkpoint(saved)
    assert_same_config(file.config, folder.config)
    chex.assert_trees_all_equal(values_of(file.tensors), values_of(folder.tensors))
    assert {key: each.type for key, each in file.tensors.items()} == {
        key: each.type for key, each in folder.tensors.items()
    }
    if folder.draft:
        chex.assert_trees_all_equal(values_of(file.draft.tensors), values_of(folder.draft.tensors))
    assert file.vocabulary.end_ids == folder.vocabulary.end_ids
    assert not caplog.records


def assert_same_config(found, wanted):
    """A GGUF holds float32."""
    for field in ("rope_divisors", "rope_magnitude"):
        np.testing.assert_allclose(*(getattr(each.attention, field) or 1 for each in (found, wanted)), rtol=1e-6)
    rope = {"rope_divisors": wanted.attention.rope_divisors, "rope_magnitude": wanted.attention.rope_magnitude}
    assert dataclasses.replace(found, attention=dataclasses.replace(found.attention, **rope)) == wanted


@pytest.mark.parametrize("name", ["yarn", "yarn-tuned", "yarn-attention-factor"])
def test_yarn_is_kept(name, saved, tmp_path):
    _, folder = variant(name, tmp_path / "folder")
    load_model(folder).save(saved)
    assert_same_config(open_checkpoint(saved).config, open_checkpoint(folder).config)


def test_a_folder_is_saved_as_llama_cpps_converter_writes_it(saved, tmp_path):
    load_model(save_folder(tmp_path / "f32", *load_folder(GOLDEN / "hf-qwen3next"))).save(saved)
    (keys, tensors), (their_keys, theirs) = contents(saved), contents(GOLDEN / "converted-qwen3next.gguf")
    unused = ("general.", "qwen3next.feed_forward_length", "qwen3next.full_attention_interval")
    assert [key for key, value in their_keys.items() if keys.get(key) != value and not key.startswith(unused)] == []
    for name, (_, data) in theirs.items():
        if "gate_up" not in name:  # the golden was made with the option that fuses those
            np.testing.assert_allclose(np.frombuffer(tensors[name][1], "f4"), np.frombuffer(data, "f4"), rtol=1e-6)


def folder_with_tokenizer(folder, described):
    shutil.copytree(GOLDEN / "hf-llama", folder)
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder


@pytest.mark.parametrize(
    "repo", [pytest.param(repo, marks=pytest.mark.hub(repo, "tokenizer.json")) for repo in (hub.SMOLLM, hub.GRANITE)]
)
def test_a_real_tokenizer_encodes_alike_in_a_ggufs_fields(repo):
    tokenizer = Tokenizer(open_checkpoint(repo, download=False).vocabulary)
    converted = tokenizer.gguf_vocabulary()
    text = "It's 12345  caf\N{LATIN SMALL LETTER E WITH ACUTE}s <|endoftext|>\n\n  x=3.14 1st"
    assert converted.tokenizer_json is None
    assert Tokenizer(converted).encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(("name", "pattern"), TEXT_GOLDEN["patterns"].items())
def test_transformers_split_patterns_get_their_gguf_names(name, pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    steps = [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    model = {"type": "BPE", "vocab": {"a": 0}, "merges": [], "ignore_merges": name == "llama-bpe"}
    described = {"model": model, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    assert Tokenizer(Vocabulary(tokenizer_json=json.dumps(described))).gguf_vocabulary().pre == name


class Subclass(Layer):
    pass


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: setattr(model.layers[1], "__class__", Subclass), r"model.layers\[1\]: it is a .*Subclass"),
        (lambda model: model.layers.pop(), "1 layers where the architecture has 2 layers"),
        (
            lambda model: setattr(model.layers[0].mixer, "o_proj", nnx.Sequential()),
            "mixer.o_proj: it is a .*Sequential",
        ),
        (lambda model: setattr(model.head, "output", model.embedding.tokens), "the architecture has nothing"),
        (lambda model: model.head.entry.norm.set_value(np.ones(3)), r"a weight of shape \[3\]"),
    ],
)
def test_code_and_new_shapes_cannot_be_saved(edit, message, saved):
    model = load_model(GOLDEN / "hf-qwen3")
    edit(model)
    with pytest.raises(StrataError, match=message):
        model.save(saved)
    assert not list(saved.parent.iterdir())


def test_what_a_gguf_cannot_describe_is_refused(saved, tmp_path):
    words = {"model": {"type": "WordLevel", "vocab": {"a": 0}}}
    for source, message in [
        (GOLDEN / "hf-qwen4", "no form for qwen4"),
        (variant("unnormalised-experts", tmp_path / "folder")[1], "moe.renormalized = False"),
        (folder_with_tokenizer(tmp_path / "words", words), "not byte-level BPE"),
    ]:
        with pytest.raises(StrataError, match=message):
            load_model(source).save(saved)


def test_the_models_own_file_and_an_earlier_save_survive(saved, tmp_path, monkeypatch):
    source = shutil.copy(GOLDEN / "converted-qwen3.gguf", tmp_path / "source.gguf")
    model = load_model(source)
    with pytest.raises(StrataError, match="will not replace"):
        model.save(source)
    with pytest.raises(StrataError, match="none, q8_0"):
        model.save(saved, quantize="q4_k")
    model.save(saved)
    before = saved.read_bytes()

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_padding", full_disk)
    with pytest.raises(StrataError, match="No space left"):
        model.save(saved)
    assert (saved.read_bytes(), set(tmp_path.iterdir())) == (before, {saved, source})
