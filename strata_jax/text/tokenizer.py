"""Text to token ids and back."""

import contextvars
import functools
import itertools
import json
import logging
import re
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tokenizers

from strata_jax.checkpoint.vocabulary import CONTROL, USER_DEFINED, Vocabulary
from strata_jax.errors import StrataError
from strata_jax.text.formats import ORDINARY, SPACE, TokenTable, encoding_rules, in_gguf_fields, token_table
from strata_jax.text.interruption import stop_if_abandoned

# Put inside a token's spelling, this keeps it text. It is a lone surrogate, which no valid text holds.
AS_TEXT = "\udbff"

_ENDERS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|end_of_text|>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# The library's only added token. Text that follows it is not the start of the input, where some tokenizers add a space.
_NOT_THE_START = secrets.token_hex(16)
# The library keeps the memory that each thread has needed, so all long texts are encoded by one.
_LONG_TEXT, _LONG_TEXT_THREAD = 1 << 16, ThreadPoolExecutor(1, "tokenizer")
# The library cannot be interrupted, so texts that take many seconds have another, where they hold up no prompt.
_HUGE_TEXT, _HUGE_TEXT_THREAD = 1 << 21, ThreadPoolExecutor(1, "tokenizer of huge texts")


class TooManyTokens(StrataError):
    def __init__(self, estimate: int) -> None:
        super().__init__(f"the text has about {estimate} tokens")
        self.estimate = estimate


def _byte_alphabet() -> dict[str, bytes]:
    """GPT-2 spells a printable byte as itself and the others as the characters from U+0100 on."""
    spare = itertools.count(256)
    return {chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(spare)): bytes([b]) for b in range(256)}


_BYTE_OF = _byte_alphabet()


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        where = text[max(error.start - 20, 0) : error.end + 20][:60]
        raise StrataError(f"the text is not valid Unicode: there is a lone surrogate in {where!r}") from None


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `spellings` that is not marked with AS_TEXT."""
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})(?!{AS_TEXT})")


class Tokenizer:
    """A model's tokenizer. Each part is built at first use, so a prompt of ids needs no usable split rule."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, text: str, *, special: bool = True, bos: bool = True) -> list[int]:
        """The ids of raw text, with a BOS and an EOS if the file asks. `special=False` reads control tokens as text."""
        require_unicode(text)
        ids = self._encode(text, self._any_added if special else self._any_user_defined)
        if self._vocabulary.add_eos:
            ids += self._vocabulary.end_ids[:1]
        first = self._vocabulary.bos_id if bos and self._vocabulary.add_bos else None
        return [first, *ids] if first is not None and ids[:1] != [first] else ids

    def encode_marked(self, text: str) -> list[int]:
        """The ids of a rendered chat: no BOS is added, and spellings marked with AS_TEXT stay text."""
        require_unicode(text.replace(AS_TEXT, ""))
        return self._encode(text, self._any_added)

    def refuse_if_far_past(self, text: str, most_tokens: int) -> None:
        """Raises `TooManyTokens` for a huge text once its beginning has twice that many, to spare encoding it all."""
        if len(text) <= _HUGE_TEXT:
            return
        require_unicode(text.replace(AS_TEXT, ""))
        count = 0
        for start in range(0, len(text), _LONG_TEXT):
            count += len(self._encode(text[start : start + _LONG_TEXT], self._any_added))
            if count > 2 * most_tokens:
                raise TooManyTokens(count * len(text) // min(start + _LONG_TEXT, len(text)))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids` as a continuation: SentencePiece's leading space is kept."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to the text; nothing for control tokens, unused ones and ids past the list."""
        table = self._table
        if not 0 <= id < len(table.kinds) or table.kinds[id] not in (ORDINARY, USER_DEFINED):
            return b""
        spelling = table.spellings[id]
        if not table.byte_level:
            byte = _BYTE_TOKEN.fullmatch(spelling)
            return bytes.fromhex(byte[1]) if byte else spelling.replace(SPACE, " ").encode()
        if table.kinds[id] == USER_DEFINED:
            return spelling.encode()
        return b"".join([_BYTE_OF.get(character) or character.encode() for character in spelling])

    def token_text(self, id: int) -> str:
        r"""A token's printable spelling. Parts of a character appear as \xNN, and a token without text as [id]."""
        spelling = self._table.spellings[id] if 0 <= id < len(self._table.spellings) else ""
        return self.token_bytes(id).decode(errors="backslashreplace") or spelling or f"[{id}]"

    def gguf_vocabulary(self) -> Vocabulary:
        """As a GGUF would describe this tokenizer."""
        return in_gguf_fields(self._vocabulary)

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end a reply, the file's main one first. Files often name only one of a model's several."""
        known = (self.control_tokens[name] for name in _ENDERS if name in self.control_tokens)
        return tuple(dict.fromkeys([*self._vocabulary.end_ids, *known]))

    @functools.cached_property
    def control_tokens(self) -> dict[str, int]:
        """Added tokens that shape a conversation and are never shown, such as <|im_end|>."""
        return self._tokens_of(CONTROL)

    @functools.cached_property
    def user_defined_tokens(self) -> dict[str, int]:
        """Added tokens that are shown, such as <think>."""
        return self._tokens_of(USER_DEFINED)

    def _tokens_of(self, kind: int) -> dict[str, int]:
        spellings = self._table.spellings
        return {spellings[id]: id for id, its in enumerate(self._table.kinds) if its == kind and spellings[id]}

    @functools.cached_property
    def _table(self) -> TokenTable:
        return token_table(self._vocabulary)

    @functools.cached_property
    def _any_added(self) -> re.Pattern[str]:
        return any_of([*self.control_tokens, *self.user_defined_tokens])

    @functools.cached_property
    def _any_user_defined(self) -> re.Pattern[str]:
        return any_of(self.user_defined_tokens)

    @functools.cached_property
    def _encoder(self) -> Any:
        marker = {"id": len(self._table.spellings), "content": _NOT_THE_START, "special": True}
        marker |= dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        described = {"version": "1.0", "added_tokens": [marker], **encoding_rules(self._vocabulary, self._table)}
        try:
            encoder = tokenizers.Tokenizer.from_str(json.dumps(described))
            return encoder.compile() if hasattr(encoder, "compile") else encoder  # a step that tokenizers 1.0 added
        except Exception as error:  # the library raises the base class
            raise StrataError(f"the model's tokenizer is malformed: {error}") from error

    @functools.cached_property
    def _bytes_without_token(self) -> list[bytes]:
        missing = _BYTE_OF.keys() - self._table.spellings if self._table.byte_level else ()
        return sorted(_BYTE_OF[character] for character in missing)

    def _encode(self, text: str, added: re.Pattern[str]) -> list[int]:
        if len(text) > _LONG_TEXT:
            thread = _HUGE_TEXT_THREAD if len(text) > _HUGE_TEXT else _LONG_TEXT_THREAD
            return thread.submit(contextvars.copy_context().run, self._encode_here, text, added).result()
        return self._encode_here(text, added)

    def _encode_here(self, text: str, added: re.Pattern[str]) -> list[int]:
        stop_if_abandoned()
        encoder = self._encoder
        data = text.encode(errors="ignore")
        if lost := [byte for byte in self._bytes_without_token if byte in data]:
            logging.getLogger(__name__).warning("the model has no token for %s; it is left out", b"".join(lost))
        pieces = added.split(text)
        runs = [run.replace(AS_TEXT, "") for run in pieces[::2]]
        between = [self.control_tokens.get(name, self.user_defined_tokens.get(name, -1)) for name in pieces[1::2]]
        for index, id in enumerate(between):
            left, right = self._table.strips.get(id, (False, False))
            runs[index] = runs[index].rstrip() if left else runs[index]
            runs[index + 1] = runs[index + 1].lstrip() if right else runs[index + 1]
        ids = list(encoder.encode(runs[0]).ids)
        for id, run in zip(between, runs[1:], strict=True):
            stop_if_abandoned()
            ids += [id, *encoder.encode(_NOT_THE_START + run).ids[1:]]
        return ids
