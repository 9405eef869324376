"""GGUF's tokenizer keys -> Vocabulary."""

from collections.abc import Sequence

from strata_jax.checkpoint.fields import Fields
from strata_jax.checkpoint.vocabulary import Vocabulary
from strata_jax.errors import StrataError

_ENDING_KINDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")  # llama.cpp stops at each of these


def vocabulary_from_gguf(metadata: Fields, rows: int, end_tokens: Sequence[str]) -> Vocabulary:
    """`rows` is the embedding's height, and `end_tokens` are the architecture's own."""
    keys = metadata.under("tokenizer.ggml.")
    tokens = keys.items("tokens", str, default=[])
    types, scores = keys.items("token_type", int, default=[]), keys.items("scores", float, default=[])
    if len(tokens) > rows:
        raise StrataError(f"the tokenizer has {len(tokens)} tokens, but the embedding only {rows} rows")
    if {len(types), len(scores)} - {0, len(tokens)}:
        raise StrataError(f"the tokenizer has {len(tokens)} tokens, {len(types)} types and {len(scores)} scores")

    def token_id(kind: str) -> int | None:
        key = f"{kind}_token_id"
        return keys.integer(key, low=0, high=rows - 1) if key in keys else None

    listed_ends = keys.items("eos_token_ids", int, default=[])
    if not all(0 <= each < rows for each in listed_ends):
        raise StrataError(f"{keys.prefix}eos_token_ids has ids out of range for a model of {rows} tokens")
    ends = [each for each in map(token_id, _ENDING_KINDS) if each is not None]
    ends += listed_ends + [tokens.index(token) for token in end_tokens if token in tokens]
    model, pre = keys.text("model", ""), keys.text("pre", "")
    sentencepiece = model == "llama"
    if not sentencepiece:  # there, add_space_prefix says the same
        keys.only("metaspace.prepend_scheme", "never")
    return Vocabulary(
        model=model,
        pre=pre,
        tokens=tokens,
        token_types=types,
        merges=keys.items("merges", str, default=[]),
        scores=scores,
        bos_id=token_id("bos"),
        end_ids=tuple(dict.fromkeys(ends)),
        add_bos=keys.switch("add_bos_token", sentencepiece or pre in ("llama3", "llama-v3", "llama-bpe")),
        chat_template=metadata.text("tokenizer.chat_template", "") or None,
        tool_template=metadata.text("tokenizer.chat_template.tool_use", "") or None,
        add_eos=keys.switch("add_eos_token", False),
        unknown_id=token_id("unknown") if sentencepiece else None,
        add_space_prefix=keys.switch("add_space_prefix", True),
        nfc=keys.switch("normalizer.nfc", False) if "normalizer.nfc" in keys else None,
    )
