import dataclasses
import functools
import itertools
import json
import unicodedata

import pytest
import tokenizers
from hypothesis import assume, example, given
from hypothesis import strategies as st

from strata_jax import StrataError
from strata_jax.checkpoint.vocabulary import CONTROL, UNUSED, USER_DEFINED, Vocabulary
from strata_jax.text import Tokenizer
from tests.hub import NEEDS_TOKENIZERS
from tests.text.vocabularies import GOLDEN, MODELS, seeded, tokenizer, vocabulary

pytestmark = NEEDS_TOKENIZERS

PIECES = ["the", "A", " ", "  ", "\n", "\r\n", "1", "2345", "'S", "'ll", "?!", "e\u0301", "नमस्ते", "น้ำ", "😀", "<", "|>"]
texts = st.lists(st.sampled_from([*PIECES, "<|im_end|>", "<|end_of_text|>"]) | st.text(max_size=3)).map("".join)
real = pytest.mark.parametrize(("model", "form"), list(itertools.product(MODELS, ["json", "gguf"])))


@functools.cache
def library(source):
    """The `tokenizers` library on a whole tokenizer.json, cutting out the added tokens itself."""
    loaded = tokenizers.Tokenizer.from_str(source)
    return loaded.compile() if hasattr(loaded, "compile") else loaded


@real
def test_ids_equal_transformers(model, form):
    for text, ids in GOLDEN[f"{model} texts"].items():
        assert tokenizer(model, form).encode(text) == ids


@real
@seeded
@given(text=texts)
@example(text="a" * 200_000)
@example(text=" " * 100_000 + "1")
@example(text="ก" + "\u0e49" * 50_000)
@example(text="a  1")
def test_ids_equal_the_library_on_the_original_file(model, form, text):
    assert tokenizer(model, form).encode(text) == library(vocabulary(model, "json").tokenizer_json).encode(text).ids


@seeded
@given(text=texts)
def test_plain_text_survives_a_round_trip(text):
    assume(max(text, default="") < "\U00040000")  # Granite has no token for the first byte of these
    granite = tokenizer("granite")
    assert granite.decode(granite.encode(text, special=False)) == text


def test_a_byte_without_a_token_is_reported(caplog):
    assert tokenizer("smollm").encode("\x04") == []
    assert "no token for b'\\x04'" in caplog.text


@functools.cache
def with_rule(pre):
    """Granite's tokens under another split rule: ours by its name, the library's by transformers' pattern."""
    described = json.loads(vocabulary("granite", "json").tokenizer_json)
    split = {"type": "Split", "pattern": {"Regex": GOLDEN["patterns"][pre]}, "behavior": "Isolated", "invert": False}
    steps = [split, described["pre_tokenizer"] | {"use_regex": False}]
    described["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    described["normalizer"] = {"type": "NFC"} if pre.startswith("qwen") else None
    described["model"]["ignore_merges"] = pre == "llama-bpe"
    return Tokenizer(dataclasses.replace(vocabulary("granite"), pre=pre)), library(json.dumps(described))


@pytest.mark.parametrize("pre", GOLDEN["patterns"])
@seeded
@given(text=texts)
@example(text="x" * 200_000 + " " * 50_000 + "कि" * 20_000)
def test_split_rules_equal_transformers_patterns(pre, text):
    ours, reference = with_rule(pre)
    assert ours.encode(text) == reference.encode(text).ids


def test_qwen35_counts_marks_as_letters_and_qwen2_does_not():
    tokens = ["q", "Ì", "ģ", "Ìģ", "qÌģ"]  # U+0301 is the bytes CC 81
    base = Vocabulary(model="gpt2", tokens=tokens, merges=["Ì ģ", "q Ìģ"])
    assert unicodedata.normalize("NFC", "q\u0301") == "q\u0301"
    assert Tokenizer(dataclasses.replace(base, pre="qwen35")).encode("q\u0301") == [4]
    assert Tokenizer(dataclasses.replace(base, pre="qwen2")).encode("q\u0301") == [0, 3]


def test_kinds_of_token():
    types = [1, 1, CONTROL, CONTROL, USER_DEFINED, UNUSED]
    tokens = ["Ġa", "Ã", "<|eot_id|>", "<end>", "<é Ġ>", "[PAD5]"]
    small = Tokenizer(Vocabulary(model="gpt2", tokens=tokens, token_types=types, end_ids=(3,)))
    assert [small.token_bytes(id) for id in range(-1, 7)] == [b"", b" a", b"\xc3", b"", b"", "<é Ġ>".encode(), b"", b""]
    assert [small.token_text(id) for id in range(7)] == [" a", "\\xc3", *tokens[2:], "[6]"]
    assert small.end_ids == (3, 2)


def test_special_false_keeps_only_control_spellings_as_text():
    tagged = tokenizer("tagged")
    ids = tagged.encode("<|im_end|><think>", special=False)
    assert tagged.decode(ids) == "<|im_end|><think>"
    assert ids[-1] == 49152
    assert tagged.encode("<|im_end|><think>") == [2, 49152]


def test_bos_is_added_once_when_the_file_asks():
    asking = Tokenizer(dataclasses.replace(vocabulary("smollm"), add_bos=True))
    assert asking.encode("hi") == asking.encode("<|im_start|>hi") == [1, *tokenizer("smollm").encode("hi")]


WORDS = ["▁", "a", "b", "c", "ab", "▁a", "bc", "▁ab", "abc", "▁▁", "cc", "▁abc"]
SCORES = [-20, -21, -22, -23, -3, -2, -1, -4, -6, -5, -7, -8]
SENTENCEPIECE = Vocabulary(
    model="llama",
    tokens=["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS],
    token_types=[2, CONTROL, CONTROL, *[6] * 256, *[1] * len(WORDS)],
    scores=[0] * 259 + SCORES,
    bos_id=1,
    add_bos=True,
)


@seeded
@given(text=st.text("abc é\n", min_size=1))
def test_sentencepiece_joins_the_best_scored_neighbours_first(text):
    parts, score = list("▁" + text.replace(" ", "▁")), dict(zip(WORDS, SCORES, strict=True))
    while joins := [(-score[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in score]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    expected = [[259 + WORDS.index(part)] if part in score else [3 + byte for byte in part.encode()] for part in parts]
    ours = Tokenizer(SENTENCEPIECE)
    assert ours.encode(text) == [1, *itertools.chain(*expected)]
    assert ours.decode(ours.encode(text)) == " " + text


@pytest.mark.parametrize("text", ["ab c", "<s>ab</s>ab", "ab  </s>  c<s> a", " ab"])
def test_a_tokenizer_json_keeps_its_rules_around_added_tokens(text):
    flags = {"single_word": False, "normalized": False, "special": True}
    described = {
        "version": "1.0",
        "added_tokens": [
            {"id": 1, "content": "<s>", "lstrip": False, "rstrip": False, **flags},
            {"id": 2, "content": "</s>", "lstrip": True, "rstrip": True, **flags},
        ],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(SENTENCEPIECE.tokens)},
            "merges": [["▁", "a"], ["a", "b"], ["▁a", "b"]],
            "byte_fallback": True,
        },
    }
    source = json.dumps(described)
    assert Tokenizer(Vocabulary(tokenizer_json=source)).encode(text) == library(source).encode(text).ids


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (Vocabulary(), "no tokenizer"),
        (Vocabulary(model="gpt2", pre="novel", tokens=["a"]), "'novel'"),
        (Vocabulary(model="bert", tokens=["a"]), "'bert'"),
        (Vocabulary(model="gpt2", pre="gpt-2", tokens=["a"], merges=["a b"]), "malformed"),
        (Vocabulary(model="llama", tokens=["a"]), "0 scores"),
    ],
)
def test_an_unusable_tokenizer_fails_only_on_text(broken, cause):
    lazy = Tokenizer(broken)
    assert (lazy.decode([0, 9]), lazy.end_ids) == ("".join(broken.tokens), ())
    with pytest.raises(StrataError, match=cause):
        lazy.encode("a")


@pytest.mark.parametrize("source", ["{", "[]", '{"model": {"vocab": {"a": 4000000000}}}'])
def test_a_malformed_tokenizer_json_is_named(source):
    with pytest.raises(StrataError, match=r"tokenizer\.json is malformed"):
        Tokenizer(Vocabulary(tokenizer_json=source)).encode("a")


def test_a_lone_surrogate_is_refused():
    with pytest.raises(StrataError, match="lone surrogate"):
        tokenizer("smollm").encode("ab\udbffcd")
