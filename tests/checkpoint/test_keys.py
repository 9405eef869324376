"""The table of GGUF keys says what the loader does."""

import pytest

from strata_jax.checkpoint import open_checkpoint
from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.keys import KEYS, Honoured, Refused
from strata_jax.errors import StrataError
from strata_jax.text import ChatTemplate, Tokenizer
from tests.checkpoint.files import GOLDEN, as_ollama_writes, load_gguf, save_gguf

REFUSED = [(pattern, rule) for rule, patterns in KEYS.items() if isinstance(rule, Refused) for pattern in patterns]


@pytest.fixture
def opened_with(tmp_path, small):
    metadata, arrays = load_gguf(small("tiny-qwen35", mtp="none", layers=1))
    return lambda keys: open_checkpoint(save_gguf(tmp_path / "m.gguf", metadata | keys, arrays))


def test_the_honoured_keys_are_those_that_the_loader_reads(tmp_path, small, monkeypatch):
    metadata, arrays = load_gguf(small())
    sentencepiece = save_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.ggml.model": "llama"}, arrays)
    read, contains = set(), Fields.__contains__

    def noting(fields, key):
        first, dot, rest = (fields.prefix + key).partition(".")
        read.add((first if first in ("general", "tokenizer", "split", "strata") else "ARCH") + dot + rest)
        return contains(fields, key)

    monkeypatch.setattr(Fields, "__contains__", noting)
    for path in (small(), sentencepiece, GOLDEN / "converted-yarn.gguf", as_ollama_writes("qwen35", tmp_path / "o")):
        open_checkpoint(path)
    read_elsewhere = {"split.no", "split.tensors.count", "ARCH.rope.scaling.finetuned"}  # in shards, and for Granite
    read.remove("general.sampling.penalty_last_n")  # honoured in part
    assert set(KEYS[Honoured()]) == {key for key in read if not key.startswith("strata.")} | read_elsewhere


@pytest.mark.parametrize(("pattern", "rule"), REFUSED, ids=[pattern for pattern, _ in REFUSED])
def test_a_refused_key_is_named_unless_it_changes_nothing(opened_with, caplog, pattern, rule):
    key = pattern.replace("ARCH", "qwen35").replace("*", "x")
    with pytest.raises(StrataError, match=f"{key} = 7 is not supported: it asks for {rule.feature}"):
        opened_with({key: 7})
    for neutral in rule.neutral:
        assert opened_with({key: neutral}).config == opened_with({key: [neutral] * 2}).config
    assert not caplog.records


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"qwen35.attention.causal": False}, "attention.causal"),
        ({"qwen35.pooling_type": 3}, "pooling_type"),
        ({"qwen35.attention.rope_pattern": [True, False]}, "rope_pattern"),
        ({"qwen35.rope.scaling.type": "yarn", "qwen35.rope.scaling.yarn_attn_factor": 0.88}, "yarn_attn_factor"),
        ({"tokenizer.ggml.suppress_tokens": [5]}, "suppress_tokens"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ],
)
def test_what_the_converter_writes_for_other_kinds_of_model_is_refused(opened_with, keys, named):
    with pytest.raises(StrataError, match=f"{named} = .* is not supported"):
        opened_with(keys)


def test_unknown_keys_are_logged_unless_general(opened_with, caplog):
    opened_with({"general.anything": 1, "quantize.imatrix.file": "x", "tokenizer.ggml.padding_token_id": 1})
    assert not caplog.records
    opened_with({"qwen35.attention.novelty": 1, "vendor.trick": "on"})
    assert "'qwen35.attention.novelty', 'vendor.trick'" in caplog.text


def test_sampling_is_honoured_or_declined_by_name(opened_with, caplog):
    given = {"min_p": 0.05, "penalty_repeat": 1.1, "mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.5}
    model = opened_with({f"general.sampling.{key}": value for key, value in given.items()})
    assert model.sampling == {"min_p": 0.05, "repetition_penalty": 1.1}
    assert caplog.messages == ["general.sampling.xtc_probability = 0.5 is not supported; sampling goes on without it"]
    assert opened_with({"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 0}).sampling == {}


def test_a_file_that_asks_to_clean_up_spaces_opens_as_granites_does(opened_with, caplog):
    opened_with({"tokenizer.ggml.clean_spaces": True})
    assert "clean_spaces = True is not supported; spaces before punctuation stay" in caplog.text


def test_the_tokenizers_switches(opened_with):
    def encode(text, **keys):
        return Tokenizer(opened_with({f"tokenizer.ggml.{key}": v for key, v in keys.items()}).vocabulary).encode(text)

    assert encode("!", add_eos_token=True) == [ord("!"), 315]
    decomposed = "e\N{COMBINING ACUTE ACCENT}"
    assert encode(decomposed) == list("é".encode())
    assert encode(decomposed, **{"normalizer.nfc": False}) == list(decomposed.encode())
    pieces = {"model": "llama", "tokens": ["?", "▁", "a"], "token_type": [2, 1, 1], "scores": [0.0] * 3}
    assert encode("ab", **pieces, unknown_token_id=0) == [1, 2, 0]
    assert encode("a a", **pieces, add_space_prefix=False) == [2, 1, 2]


def test_every_token_that_llama_cpp_stops_at_ends_a_reply(opened_with):
    keys = {"tokenizer.ggml.fim_pad_token_id": 7, "tokenizer.ggml.fim_pre_token_id": 8}
    assert opened_with(keys | {"tokenizer.ggml.eos_token_ids": [315, 9]}).vocabulary.end_ids == (315, 7, 9, 313)


def test_a_template_for_tools_is_used_when_there_are_tools(opened_with):
    template = "{{ tools[0].function.name }}:{{ messages[0].content }}"
    vocabulary = opened_with({"tokenizer.chat_template.tool_use": template}).vocabulary
    render, messages = ChatTemplate(vocabulary, Tokenizer(vocabulary)).render, [{"role": "user", "content": "hi"}]
    assert render(messages, tools=[{"type": "function", "function": {"name": "f"}}]) == "f:hi"
    assert render(messages).startswith("<|im_start|>user\nhi")
