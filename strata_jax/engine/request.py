"""One request's life on the host: what it asked for, and what each step adds to its result."""

import math
import numbers
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from strata_jax.decoding.sampling import SamplingParams
from strata_jax.engine.observations import Observations
from strata_jax.engine.results import EndReason, Event, Finished, Progress, Result, RoundRecord, Token
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions, is_proposer
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.messages import SlotResult
from strata_jax.text import Grammar, TextStream, Tokenizer

_FINISH_REASONS = {"eos": "stop", "stop_string": "stop"}  # OpenAI's one word for both


def checked_ids(ids: Any, vocab: int, what: str) -> list[int]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) != 1:
        raise StrataError(f"{what} must be a list of token ids, not {type(ids).__name__}")
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    for each in ids:
        whole = type(each) is int or (isinstance(each, numbers.Integral) and not isinstance(each, bool))
        if not whole or not 0 <= each < vocab:
            raise StrataError(f"{each!r:.40} in {what} is not a token id: the model has ids 0 to {vocab - 1}")
    return list(map(int, ids))


class Request:
    """Work that needs a batch slot. By itself it only prefills, as scoring does."""

    def __init__(
        self, tokens: list[int], attachment: Attachment | None = None, observed: Observations | None = None
    ) -> None:
        self.tokens, self.attachment, self.observed = tokens, attachment, observed or Observations()
        self.result: Any = None
        self.on_event: Callable[[Event], None] = lambda _: None  # called on the engine's thread
        self.on_progress: Callable[[Progress], None] = lambda _: None  # likewise
        self.scope = ""  # only requests of one scope reuse each other's tokens
        self.lazy = False  # whether it runs only while somebody waits for the engine
        self.arrival = 0  # its number among all requests
        self.overtaken = 0  # tokens computed for later arrivals while it waited
        self.slot = -1
        self.num_computed = self.state_position = 0  # as in `SequenceState`, as of the last recorded step
        self.prefill: Iterator[bool] | None = None  # each item is one chunk's work, and says whether more follow
        self.cancelled = False
        self.finished: Finished | None = None

    @property
    def done(self) -> bool:
        return self.finished is not None

    @property
    def hooked(self) -> bool:
        return self.attachment is not None and bool(self.attachment.points.hooks)

    @property
    def may_resume(self) -> bool:
        """Whether it can start from a snapshot, and so leave the prompt's beginning unread."""
        return False

    @property
    def stop_string(self) -> str | None:
        return None

    def finish(self, reason: EndReason, error: BaseException | None = None) -> None:
        self.prefill = None
        self.finished = Finished(reason, self.result, error, self.stop_string)
        self.on_event(self.finished)


class Generation(Request):
    result: Result

    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        max_length: int,
        tokenizer: Tokenizer,
        grammar: Grammar | None,
        attachment: Attachment | None = None,
        observed: Observations | None = None,
    ) -> None:
        super().__init__(list(prompt), attachment, observed)
        self.prompt = np.array(prompt, np.int32)
        self.options, self.max_length, self._grammar = options, max_length, grammar
        self.branch_points: list[int] = []  # lengths of the beginnings that later prompts are likely to share
        self.result = Result(prompt_tokens=len(prompt))
        shared = {name: getattr(options, name) for name in SamplingParams._fields if hasattr(options, name)}
        self.sampling = SamplingParams.of(
            **shared, logit_bias=options.logit_bias, prompt_length=len(prompt), alternatives=options.logprobs
        )
        self.end_reason: EndReason | None = "length" if max_length == len(prompt) else None
        self.drafts: list[int] = []  # for the next window
        self.steps_in_flight = 0
        self.host_work: Future[np.ndarray] | None = None  # for the next window, if it `needs_host`
        self.host_drafts = 0  # the most drafts that that covers
        self.masks_were_late = False  # for its last step, which so gave no token
        self.clock = time.perf_counter()  # of its last step, or of getting a slot
        self.draft_probabilities: list[float] = []
        self.draft_confidences: list[float] = []
        self._end_tokens = () if options.ignore_eos else tokenizer.end_ids
        self._text = TextStream(tokenizer, options.stop)

    @property
    def may_resume(self) -> bool:
        return not (self.hooked or self.observed.wants_every_position)

    @property
    def scoped_tokens(self) -> list[int]:
        """With a first token that is the scope's own, so that no other scope's tokens begin like them."""
        return [self.tokens[0] ^ zlib.crc32(self.scope.encode(errors="surrogatepass")) >> 1, *self.tokens[1:]]

    @property
    def scoped_prompt(self) -> np.ndarray:
        return np.array(self.scoped_tokens[: len(self.prompt)], np.int32)

    @property
    def has_python_drafter(self) -> bool:
        return self.options.drafter is not None and not is_proposer(self.options.drafter)

    @property
    def needs_host(self) -> bool:
        return self.has_python_drafter or self._grammar is not None

    @property
    def constrained(self) -> bool:
        return self._grammar is not None

    @property
    def started(self) -> bool:
        return bool(self.result.tokens)

    @property
    def stop_string(self) -> str | None:
        return self._text.stop_string

    def do_host_work(self, most_drafts: int, vocab: int) -> np.ndarray:
        """On a thread of its own, after a step: a grammar's masks for the next window, or a Python drafter's ids."""
        if self._grammar:
            return self._grammar.look_ahead(self.drafts[:most_drafts])
        proposed = self.options.drafter(list(self.tokens)) if most_drafts else None
        drafts = checked_ids([] if proposed is None else proposed, vocab, "what the drafter returned")
        return np.array(drafts[:most_drafts], np.int32)

    def take_drafts(
        self, drafts: list[int], probabilities: list[float] | None = None, confidences: list[float] | None = None
    ) -> None:
        self.drafts = drafts
        self.draft_probabilities = [math.nan] * len(drafts) if probabilities is None else probabilities
        self.draft_confidences = self.draft_probabilities if confidences is None else confidences

    def _emit(self, token: Token, drafted: bool) -> None:
        result = self.result
        self.tokens.append(token.id)
        text = ""
        if token.id in self._end_tokens:
            self.end_reason = "eos"
        else:
            text = self._text.push(token.id)
            if self._text.stopped:
                self.end_reason = "stop_string"
            elif len(self.tokens) == self.max_length:
                self.end_reason = "length"
            if self._grammar:
                self._grammar.advance(token.id)
        if self.end_reason:
            text += self._text.finish()
        result.text += text
        result.tokens.append(token.id)
        result.pieces.append(text)
        result.logprobs.append(token.logprob)
        result.from_draft.append(drafted)
        if self.options.logprobs:
            result.top_logprobs.append(token.alternatives)
        self.on_event(token._replace(text=text, drafted=drafted))

    def _count_drafts(self, offered: int, accepted: int) -> None:
        result = self.result
        result.drafts_offered += offered
        result.drafts_accepted += accepted
        for counts, count in ((result.offered_by_position, offered), (result.accepted_by_position, accepted)):
            counts.extend([0] * (offered - len(counts)))
            counts[:count] = [each + 1 for each in counts[:count]]

    def _count_time(self) -> float:
        now = time.perf_counter()
        seconds, self.clock = now - self.clock, now
        if self.started:
            self.result.decode_seconds += seconds
        else:
            self.result.prompt_seconds = seconds
        return seconds

    def record(self, step: SlotResult) -> None:
        """Take a step's tokens, up to the first that ends the reply."""
        self.masks_were_late = not step.tokens
        if self.masks_were_late:
            self.state_position = self.num_computed
            return
        result, seconds, before = self.result, self._count_time(), len(self.tokens)
        known = len(self.tokens) - self.num_computed  # rows before the drafts: more than one only at the prompt's end
        offered = self.drafts[: step.num_rows - known]
        for number, row in enumerate(range(known - 1, len(step.tokens))):
            if not math.isfinite(step.logprobs[row]):
                cause = "a hook may have made them so" if self.hooked else "its weights may be damaged"
                raise StrataError(f"the model's logits are not finite at position {len(self.tokens)}; {cause}")
            alternatives: list[tuple[int, float]] = []
            if wanted := self.options.logprobs:
                ids, values = step.top.ids[row, :wanted], step.top.values[row, :wanted]
                alternatives = list(zip(ids.tolist(), values.tolist(), strict=True))
            drafted = number < len(offered) and offered[number] == step.tokens[row]
            self._emit(Token(step.tokens[row], "", step.logprobs[row], alternatives), drafted)
            if self.end_reason:
                break
        made = len(self.tokens) - before
        self.state_position, self.num_computed = self.num_computed, len(self.tokens) - 1
        self.observed.add(known - 1 + made, step.captured, step.experts)
        accepted = sum(result.from_draft[-made:])
        self._count_drafts(len(offered), accepted)
        if self.options.record:
            probabilities = self.draft_probabilities[: len(offered)]
            result.record.append(RoundRecord(offered, probabilities, accepted, seconds, step.experts))
        self.take_drafts(step.drafts, step.draft_probabilities, step.draft_confidences)

    def finish(self, reason: EndReason, error: BaseException | None = None) -> None:
        self.result.finish_reason = _FINISH_REASONS.get(reason, reason)
        self.result.captured = self.observed.take_captured()
        if self.started and (experts := self.observed.experts()) is not None:
            self.result.prompt_experts = experts[: len(self.prompt)]
            self.result.experts = experts[len(self.prompt) - 1 :]  # a token comes from the position before it
        super().finish(reason, error)
