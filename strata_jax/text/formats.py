"""Turns a GGUF's tokenizer fields, or a tokenizer.json, into a token table and rules for the `tokenizers` library.

The rules cover ordinary text only. `Tokenizer` cuts out the added tokens itself, because only its caller knows
whether a spelling such as <|im_end|> is meant as that token.
"""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_jax.checkpoint.vocabulary import CONTROL, UNUSED, USER_DEFINED, Vocabulary
from strata_jax.errors import StrataError

ORDINARY, UNKNOWN = 1, 2  # GGUF token types
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells a space

type Json = dict[str, Any]


@dataclass(frozen=True)
class TokenTable:
    spellings: Sequence[str]
    kinds: Sequence[int]  # ORDINARY, CONTROL, USER_DEFINED or UNUSED
    byte_level: bool  # ordinary tokens are spelled in GPT-2's byte alphabet; otherwise as SentencePiece does
    strips: dict[int, tuple[bool, bool]] = field(default_factory=dict)  # added tokens that swallow whitespace beside


@dataclass(frozen=True)
class _SplitRule:
    """How text is cut into words, which merges never cross."""

    pattern: str | None = None  # None is GPT-2's own
    digits_first: bool = False
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary skips the merges


def _word_pattern(letters: str, number: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{number}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = _word_pattern(r"\p{L}", r"\p{N}{1,3}")
_SPLIT_RULES = {
    "qwen35": _SplitRule(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    "qwen2": _SplitRule(_word_pattern(r"\p{L}", r"\p{N}"), nfc=True),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _SplitRule(_LLAMA3, whole_words=True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _SplitRule(_LLAMA3)),
    **dict.fromkeys(["smollm", "starcoder"], _SplitRule(digits_first=True)),
    # Granite's files say "refact". llama.cpp cuts digits first there, but Granite 3.1's own tokenizer does not.
    **dict.fromkeys(["gpt-2", "refact"], _SplitRule()),
}


def token_table(vocabulary: Vocabulary) -> TokenTable:
    if vocabulary.tokenizer_json is not None:
        try:
            return _table_from_json(json.loads(vocabulary.tokenizer_json))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise StrataError(f"the model's tokenizer.json is malformed: {error!r}") from error
    tokens = vocabulary.tokens
    kinds = {UNKNOWN: CONTROL, CONTROL: CONTROL, USER_DEFINED: USER_DEFINED, UNUSED: UNUSED}
    types = [kinds.get(kind, ORDINARY) for kind in vocabulary.token_types] or [ORDINARY] * len(tokens)
    if len(types) != len(tokens):
        raise StrataError(f"the model's tokenizer has {len(tokens)} tokens but {len(types)} token types")
    return TokenTable(tokens, types, byte_level=vocabulary.model == "gpt2")


def encoding_rules(vocabulary: Vocabulary, table: TokenTable) -> Json:
    """The parts of a tokenizer.json that turn ordinary text into ids."""
    if vocabulary.tokenizer_json is not None:
        described = json.loads(vocabulary.tokenizer_json)
        return {key: described.get(key) for key in ("normalizer", "pre_tokenizer", "model", "decoder")}
    if not table.spellings:
        raise StrataError("the model's files hold no tokenizer, so it cannot read text; give the prompt as token ids")
    ids = dict(zip(table.spellings, range(len(table.spellings)), strict=True))
    if vocabulary.model == "gpt2":
        return _byte_level_rules(vocabulary, ids)
    if vocabulary.model == "llama":
        return _sentencepiece_rules(vocabulary, table, ids)
    raise StrataError(
        f"the tokenizer model {vocabulary.model!r} is not supported (gpt2 and llama are); give the prompt as token ids"
    )


def in_gguf_fields(vocabulary: Vocabulary) -> Vocabulary:
    """The same tokenizer without a tokenizer.json. One that a GGUF would make encode differently is refused."""
    if vocabulary.tokenizer_json is None:
        return vocabulary
    table, described = token_table(vocabulary), json.loads(vocabulary.tokenizer_json)
    model, normalizers = described["model"], [step["type"] for step in _steps(described.get("normalizer"))]
    rule = _split_rule_of(_steps(described.get("pre_tokenizer")), whole_words=bool(model.get("ignore_merges")))
    pre = next((name for name, known in _SPLIT_RULES.items() if dataclasses.replace(known, nfc=False) == rule), None)
    obstacles = {
        "it is not byte-level BPE": model.get("type") != "BPE" or not table.byte_level,
        "it rewrites text": normalizers not in ([], ["NFC"]),
        "GGUF has no name for its split rule": pre is None,
        "some of its added tokens swallow whitespace": any(map(any, table.strips.values())),
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise StrataError(f"this model's tokenizer.json cannot be put in a GGUF: {obstacle}")
    return dataclasses.replace(
        vocabulary,
        tokenizer_json=None,
        model="gpt2",
        pre=str(pre),
        tokens=table.spellings,
        token_types=table.kinds,
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]],
        nfc=bool(normalizers),
    )


def _steps(stage: Json | None) -> list[Json]:
    """Of a normalizer or a pre-tokenizer."""
    if stage is None:
        return []
    return stage.get("normalizers") or stage.get("pretokenizers") or [stage]


def _split_rule_of(steps: list[Json], *, whole_words: bool) -> _SplitRule | None:
    match steps:
        case [{"type": "Digits", "individual_digits": True}, *rest] if rule := _split_rule_of(
            rest, whole_words=whole_words
        ):
            return dataclasses.replace(rule, digits_first=True)
        case [{"type": "ByteLevel", "add_prefix_space": False} as step] if step.get("use_regex", True):
            return _SplitRule(whole_words=whole_words)
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return _SplitRule(pattern.replace(r"?\p{L}+", r"?[\p{L}]+"), whole_words=whole_words)
    return None


def _table_from_json(described: Json) -> TokenTable:
    vocab = described["model"]["vocab"]
    pairs = vocab.items() if isinstance(vocab, dict) else ((entry[0], index) for index, entry in enumerate(vocab))
    entries = {index: (spelling, ORDINARY) for spelling, index in pairs}
    strips = {}
    for token in described.get("added_tokens") or ():
        spelling = token["content"]
        # Qwen leaves some <|...|> tokens unmarked here; its GGUFs mark them all as control tokens.
        control = token.get("special") or (spelling.startswith("<|") and spelling.endswith("|>"))
        entries[token["id"]] = (spelling, CONTROL if control else USER_DEFINED)
        strips[token["id"]] = (bool(token.get("lstrip")), bool(token.get("rstrip")))
    if max(entries) > 2 * len(entries) + 1024:
        raise ValueError(f"token id {max(entries)} among {len(entries)} tokens")
    spellings, kinds = zip(*(entries.get(index, ("", UNUSED)) for index in range(max(entries) + 1)), strict=True)
    byte_level = '"ByteLevel"' in json.dumps([described.get("decoder"), described.get("pre_tokenizer")])
    return TokenTable(spellings, kinds, byte_level, strips)


def _byte_level_rules(vocabulary: Vocabulary, ids: dict[str, int]) -> Json:
    rule = _SPLIT_RULES.get(vocabulary.pre)
    if rule is None:
        raise StrataError(
            f"the tokenizer's split rule {vocabulary.pre!r} (tokenizer.ggml.pre) is not one of "
            f"{', '.join(sorted(_SPLIT_RULES))}; give the prompt as token ids"
        )
    nfc = rule.nfc if vocabulary.nfc is None else vocabulary.nfc
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": not rule.pattern}
    steps: list[Json] = [{"type": "Digits", "individual_digits": True}] if rule.digits_first else []
    if rule.pattern:
        steps.append({"type": "Split", "pattern": {"Regex": rule.pattern}, "behavior": "Isolated", "invert": False})
    return {
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, to_bytes]},
        "model": {"type": "BPE", "vocab": ids, "merges": list(vocabulary.merges), "ignore_merges": rule.whole_words},
        "decoder": to_bytes,
    }


def _sentencepiece_rules(vocabulary: Vocabulary, table: TokenTable, ids: dict[str, int]) -> Json:
    """SentencePiece joins whichever neighbours make the best-scored token, which is BPE with merges in that order."""
    if len(vocabulary.scores) != len(table.spellings):
        raise StrataError(
            f"the model's tokenizer has {len(table.spellings)} tokens but {len(vocabulary.scores)} scores"
        )

    def merges() -> Iterator[tuple[str, str]]:
        for word, index in sorted(ids.items(), key=lambda item: -vocabulary.scores[item[1]]):
            if table.kinds[index] == ORDINARY:
                halves = ((word[:cut], word[cut:]) for cut in range(1, len(word)))
                yield from ((left, right) for left, right in halves if left in ids and right in ids)

    steps: list[Json] = [{"type": "NFC"}] if vocabulary.nfc else []
    if vocabulary.add_space_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE})
    steps.append({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})
    unknown_id = ids.get("<unk>") if vocabulary.unknown_id is None else vocabulary.unknown_id
    unknown = table.spellings[unknown_id] if unknown_id is not None and unknown_id < len(table.spellings) else None
    model = {"type": "BPE", "vocab": ids, "merges": list(merges()), "unk_token": unknown, "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": {**model, "byte_fallback": "<0x00>" in ids},
    }
