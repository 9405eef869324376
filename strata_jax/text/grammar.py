"""Which tokens may come next in a reply that must fit a JSON schema or a grammar, or must make its calls rightly."""

import math
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_jax.errors import StrataError
from strata_jax.text.lark import Calls, reply_grammar
from strata_jax.text.reply import END_THINK
from strata_jax.text.tokenizer import Tokenizer

_TOKEN_TRIES: weakref.WeakKeyDictionary[Tokenizer, dict[int, Any]] = weakref.WeakKeyDictionary()


class Grammar:
    """One reply's place in a JSON schema. With `after_reasoning`, the schema holds only from </think> on.

    `gbnf`, a grammar in llama.cpp's notation, can take the schema's place. With `calls`, the reply may or must call
    functions instead; and without a schema or a grammar, it may be any text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        json_schema: Mapping[str, Any] | None,
        *,
        after_reasoning: bool = False,
        calls: Calls | None = None,
        gbnf: str | None = None,
    ) -> None:
        self._subject = "JSON schema" if gbnf is None else "grammar"
        try:
            import llguidance
        except ImportError as error:
            raise StrataError(f"a {self._subject} needs llguidance: pip install 'strata-jax[server]'") from error
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = [id for id in tokenizer.end_ids if id < vocab_size]
        if not self._end_ids:
            raise StrataError(f"a {self._subject} needs a model with a tokenizer and an end token")
        lark = reply_grammar(json_schema, gbnf, calls, after_reasoning=after_reasoning)

        tries = _TOKEN_TRIES.setdefault(tokenizer, {})
        if vocab_size not in tries:
            tokens = llguidance.TokenizerWrapper(_Tokens(tokenizer, vocab_size, self._end_ids[0]))
            tries[vocab_size] = llguidance.LLTokenizer(tokens, eos_token=self._end_ids)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(tries[vocab_size], lark, log_level=0, limits=limits)
        self._matcher.compute_bitmask()  # some faults show only now
        self._check()
        self._reasoning_tail = b"" if after_reasoning and calls is None else None

    def _allowed_bits(self) -> NDArray[np.uint32]:
        if self._reasoning_tail is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
            self._check()
            return bits[: math.ceil(self._vocab_size / 32)]
        allowed = np.ones(32 * math.ceil(self._vocab_size / 32), np.bool_)
        allowed[[*self._end_ids, *self._overshooting(self._reasoning_tail)]] = False
        return np.packbits(allowed, bitorder="little").view(np.uint32)

    def look_ahead(self, drafts: Sequence[int]) -> NDArray[np.uint32]:
        """The allowed tokens as packed bits: now, and after each draft up to the first that cannot be continued.

        End tokens are among them only where the reply is complete.
        """
        masks, reasoning_tail, matched = [self._allowed_bits()], self._reasoning_tail, 0
        for id in drafts:
            if id in self._end_ids or not masks[-1][id // 32] >> id % 32 & 1:
                break
            matched += self._reasoning_tail is None
            self.advance(id)
            masks.append(self._allowed_bits())
        if matched:
            self._matcher.rollback(matched)
            self._check()
        self._reasoning_tail = reasoning_tail
        return np.stack(masks)

    def advance(self, id: int) -> None:
        if self._reasoning_tail is None:
            self._matcher.consume_token(int(id))
            self._check()
        else:
            text = self._reasoning_tail + self._tokenizer.token_bytes(id)
            self._reasoning_tail = None if END_THINK.encode() in text else text[-len(END_THINK) :]

    def _overshooting(self, tail: bytes) -> list[int]:
        """Where </think> is spelled in pieces, the tokens that would end it and go on, past the schema's check."""
        tag = END_THINK.encode()
        rests = tuple(tag[cut:] for cut in range(2, len(tag)) if tail.endswith(tag[:cut]))
        if not rests or END_THINK in self._tokenizer.user_defined_tokens:
            return []
        texts = enumerate(map(self._tokenizer.token_bytes, range(self._vocab_size)))
        return [id for id, text in texts if text.startswith(rests) and text.rstrip(b"\n") not in rests]

    def _check(self) -> None:
        if self._matcher.is_error():
            # The rest of llguidance's message points into the Lark text, which the user never wrote.
            reason = re.sub(r"^at \d+\(\d+\): |\n\s*\d+ \|.*", "", self._matcher.get_error(), flags=re.DOTALL)
            raise StrataError(f"the {self._subject} cannot be followed: {' '.join(reason.split()):.300}")


class _Tokens:
    """A vocabulary as llguidance reads it. Tokens without text are special to it, so JSON never holds them."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_id: int) -> None:
        texts = [b"" if id in tokenizer.end_ids else tokenizer.token_bytes(id) for id in range(vocab_size)]
        self.eos_token_id = end_id
        self.special_token_ids = [id for id, text in enumerate(texts) if not text]
        self.tokens = [text or b"\xff<%d>" % id for id, text in enumerate(texts)]

    def __call__(self, text: bytes) -> list[int]:
        return []
