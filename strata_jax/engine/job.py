"""One request's life on the host: what it asked for, and what each round's report adds to its result."""

import math
import numbers
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from strata_jax.decoding.pipeline import Lane
from strata_jax.decoding.rounds import Report
from strata_jax.decoding.sampling import Needs, Settings
from strata_jax.engine.results import Result, RoundRecord, Token
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions
from strata_jax.text import Grammar, TextStream, Tokenizer


def checked_ids(ids: Any, vocab: int, what: str) -> list[int]:
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) != 1:
        raise StrataError(f"{what} must be a list of token ids, not {type(ids).__name__}")
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    for each in ids:
        whole = type(each) is int or (isinstance(each, numbers.Integral) and not isinstance(each, bool))
        if not whole or not 0 <= each < vocab:
            raise StrataError(f"{each!r:.40} in {what} is not a token id: the model has ids 0 to {vocab - 1}")
    return list(map(int, ids))


class Job:
    """Work that needs a slot. The scheduler advances `reading` one prompt chunk at a time."""

    def __init__(self, tokens: list[int], listener: Callable[[Token | None], None] | None = None) -> None:
        """The listener receives each token and then None, on the thread that steps the scheduler."""
        self.tokens = tokens
        self.listener = listener or (lambda _: None)
        self.slot = -1
        self.position = self.settled = 0  # as in `window.Progress`, as of the last report
        self.reading: Iterator[None] | None = None
        self.done = self.cancelled = False
        self.error: BaseException | None = None

    def cancel(self) -> None:
        """From any thread. The slot is free by the next round or chunk."""
        self.cancelled = True


class Generation(Job):
    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        limit: int,
        tokenizer: Tokenizer,
        grammar: Grammar | None,
        listener: Callable[[Token | None], None] | None,
    ) -> None:
        super().__init__(list(prompt), listener)
        self.options, self.limit, self.grammar = options, limit, grammar
        self.result = Result(prompt_tokens=len(prompt))
        sampling = {name: getattr(options, name) for name in Settings._fields if hasattr(options, name)}
        sampling |= {
            "seed": divmod(options.seed % 2**64, 2**32),
            "prompt_length": len(prompt),
            "own_drafts": self.needs_host,
        }
        self.settings = Settings(
            **{name: np.asarray(value, Settings._field_defaults[name].dtype) for name, value in sampling.items()}
        )
        self.needs = Needs.of(self.settings, alternatives=options.logprobs > 0, experts=options.record)
        self.drafts: list[int] = []  # for the next window
        self.draft_probabilities: list[float] = []
        self.rounds_in_flight = 0
        self.clock = time.perf_counter()
        self._end_tokens = () if options.ignore_eos else tokenizer.end_ids
        self._text = TextStream(tokenizer, options.stop)
        self._experts: list[np.ndarray] = []

    @property
    def needs_host(self) -> bool:
        """Whether the host must see one round before it can start the next."""
        return self.options.drafter is not None or self.grammar is not None

    @property
    def text_stopped(self) -> bool:
        return self._text.stopped

    def ask_drafter(self, most: int, vocab: int) -> None:
        proposed = self.options.drafter(list(self.tokens)) if most > 0 else None
        self.drafts = checked_ids([] if proposed is None else proposed, vocab, "what the drafter returned")[:most]
        self.draft_probabilities = [math.nan] * len(self.drafts)

    def _emit(self, token: Token, drafted: bool) -> None:
        result = self.result
        self.tokens.append(token.id)
        if token.id in self._end_tokens:
            result.finish_reason = "stop"
        else:
            token = token._replace(text=self._text.push(token.id))
            result.finish_reason = "stop" if self._text.stopped else "length" if len(self.tokens) == self.limit else ""
            if self.grammar:
                self.grammar.advance(token.id)
        if result.finish_reason:
            token = token._replace(text=token.text + self._text.finish())
        result.text += token.text
        result.tokens.append(token.id)
        result.pieces.append(token.text)
        result.logprobs.append(token.logprob)
        result.from_draft.append(drafted)
        if self.options.logprobs:
            result.top_logprobs.append(token.alternatives)
        self.listener(token)

    def _count_drafts(self, offered: int, accepted: int) -> None:
        result = self.result
        result.drafts_offered += offered
        result.drafts_accepted += accepted
        for counts, count in ((result.offered_by_position, offered), (result.accepted_by_position, accepted)):
            counts.extend([0] * (offered - len(counts)))
            counts[:count] = [each + 1 for each in counts[:count]]

    def absorb(self, report: Report, lane: Lane) -> None:
        """Take a round's tokens, up to the first that ends the reply."""
        outcome, slot, result, now = report.outcome, self.slot, self.result, time.perf_counter()
        known, count, before = len(self.tokens) - self.position, int(outcome.count[slot]), len(self.tokens)
        picks, logprobs, offered = outcome.picks[slot].tolist(), outcome.logprobs[slot].tolist(), count - known
        seconds, self.clock, self.settled = now - self.clock, now, self.position
        if result.tokens:
            result.decode_seconds += seconds
        else:
            result.prompt_seconds = seconds
        for number, row in enumerate(range(known - 1, outcome.kept[slot])):
            if not math.isfinite(logprobs[row]):
                raise StrataError(
                    f"the model's logits are not finite at position {len(self.tokens)}; its weights may be damaged"
                )
            alternatives: list[tuple[int, float]] = []
            if self.options.logprobs:
                values, ids = (each[slot, row, : self.options.logprobs].tolist() for each in outcome.alternatives)
                alternatives = list(zip(ids, values, strict=True))
            self._emit(
                Token(picks[row], "", logprobs[row], alternatives),
                number < offered and self.drafts[number] == picks[row],
            )
            if result.finish_reason:
                break
        made, self.position = len(self.tokens) - before, len(self.tokens) - 1
        accepted = sum(result.from_draft[-made:])
        self._count_drafts(offered, accepted)
        if self.options.record:
            experts = np.stack(report.experts, 1)[lane.first : lane.first + count] if report.experts else None
            result.record.append(
                RoundRecord(self.drafts[:offered], self.draft_probabilities[:offered], accepted, seconds, experts)
            )
            self._experts += [] if experts is None else [experts[known - 1 :][:made]]
            result.experts = np.concatenate(self._experts) if self._experts and result.finish_reason else None
        proposed = 0 if self.needs_host else report.proposal.count[slot]
        self.drafts, self.draft_probabilities = (each[slot, :proposed].tolist() for each in report.proposal[:2])
