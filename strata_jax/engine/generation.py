"""A reply's life on the host: what it asked for, and what each step adds to its result."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from strata_jax.engine.observations import Observations
from strata_jax.engine.request import Request, checked_ids
from strata_jax.engine.results import EndReason, Progress, Result, RoundRecord, Token
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions, is_proposer
from strata_jax.runtime.draft_width import Drafts
from strata_jax.runtime.work import Chunk, Decode, Pass, Start, StepResult
from strata_jax.text import Grammar, TextStream, Tokenizer

if TYPE_CHECKING:
    from strata_jax.decoding.sampling import SamplingParams
    from strata_jax.runtime.attachments import Attachment

_FINISH_REASONS = {"eos": "stop", "stop_string": "stop"}  # OpenAI's one word for both


class Generation(Request):
    result: Result

    def __init__(
        self,
        prompt: list[int],
        options: GenerateOptions,
        sampling: "SamplingParams",
        max_length: int,
        tokenizer: Tokenizer,
        vocab: int,
        grammar: Grammar | None = None,
        attachment: "Attachment | None" = None,
        observed: Observations | None = None,
    ) -> None:
        super().__init__(list(prompt), attachment, observed)
        self.prompt, self.max_length = np.array(prompt, np.int32), max_length
        self.options, self._sampling, self._vocab, self._grammar = options, sampling, vocab, grammar
        self.hooked = attachment is not None and bool(attachment.points.hooks)
        self.may_resume = not (self.hooked or self.observed.wants_every_position)
        self.on_progress: Callable[[Progress], None] = lambda _: None  # called on the engine's thread
        self.branch_points: list[int] = []  # lengths of the beginnings that later prompts are likely to share
        self.result = Result(prompt_tokens=len(prompt))
        self.end_reason: EndReason | None = "length" if max_length == len(prompt) else None
        self.handed_over = False  # to the steps
        self._drafts = Drafts([], [], options.temperature)  # for the next window
        self._draft_probabilities: list[float] = []
        self._clock = time.perf_counter()  # of its last step, or of getting a slot
        self._has_python_drafter = options.drafter is not None and not is_proposer(options.drafter)
        self._end_tokens = () if options.ignore_eos else tokenizer.end_ids
        self._text = TextStream(tokenizer, options.stop)

    @property
    def started(self) -> bool:
        return bool(self.result.tokens)

    # The prompt

    def report_progress(self) -> None:
        self.on_progress(Progress(self.num_computed, len(self.prompt), self.result.reused_tokens))

    def admitted(self) -> None:
        self._clock = time.perf_counter()

    def resume(self, num_computed: int, state_position: int) -> None:
        super().resume(num_computed, state_position)
        self.result.reused_tokens = num_computed

    def chunk(self, length: int) -> Chunk:
        return super().chunk(length)._replace(sampling=self._sampling)

    def record_chunk(self, passes: list[Pass]) -> None:
        super().record_chunk(passes)
        self.result.expert_disk_reads += sum(each.disk_reads for each in passes)
        self.report_progress()

    # Steps

    def start(self) -> Start:
        self.handed_over = True
        where = self.own_slot, self.tokens, self.num_computed, self.state_position
        return Start(self.number, *where, self.max_length, self._sampling, self.pictures)

    def _make_masks(self, most_drafts: int) -> np.ndarray:
        assert self._grammar is not None
        return self._grammar.look_ahead(self._drafts.tokens[:most_drafts])

    def _make_drafts(self, most_drafts: int) -> np.ndarray:
        proposed = self.options.drafter(list(self.tokens)) if most_drafts else None
        drafts = checked_ids([] if proposed is None else proposed, self._vocab, "what the drafter returned")
        return np.array(drafts[:most_drafts], np.int32)

    def decode(self) -> Decode:
        return Decode(
            request=self.number,
            slot=self.own_slot,
            tokens=self.tokens,
            num_computed=self.num_computed,
            max_length=self.max_length,
            started=self.started,
            drafts=self._drafts,
            attachment=self.attachment,
            timed=self.options.time_drafts,
            make_masks=self._make_masks if self._grammar else None,
            make_drafts=self._make_drafts if self._has_python_drafter else None,
        )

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
        seconds, self._clock = now - self._clock, now
        if self.started:
            self.result.decode_seconds += seconds
        else:
            self.result.prompt_seconds = seconds
        return seconds

    def _count_costs(self, step: StepResult) -> None:
        result = self.result
        result.rounds += 1
        result.host_waits += step.host_waits
        result.draft_seconds += step.draft_seconds
        result.expert_hits += step.traffic.hits
        result.expert_misses += step.traffic.misses
        result.expert_bytes_moved += step.traffic.bytes_moved
        result.expert_disk_reads += step.traffic.disk_reads

    def record_step(self, step: StepResult) -> None:
        """Take a step's tokens, up to the first that ends the reply."""
        self._count_costs(step)
        if not step.tokens:  # its masks were late
            self.state_position = self.num_computed
            return
        result, seconds, before = self.result, self._count_time(), len(self.tokens)
        known = len(self.tokens) - self.num_computed  # rows before the drafts: more than one only at the prompt's end
        offered = list(self._drafts.tokens if step.own_drafts is None else step.own_drafts)[: step.num_rows - known]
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
            probabilities = (
                self._draft_probabilities[: len(offered)] if step.own_drafts is None else [math.nan] * len(offered)
            )
            result.record.append(RoundRecord(offered, probabilities, accepted, seconds, step.experts))
        self._drafts = Drafts(step.drafts, step.draft_confidences, self.options.temperature)
        self._draft_probabilities = step.draft_probabilities

    def finish(self, reason: EndReason, error: BaseException | None = None) -> None:
        self.stop_string = self._text.stop_string
        self.result.finish_reason = _FINISH_REASONS.get(reason, reason)
        self.result.captured = self.observed.take_captured()
        if self.started and (experts := self.observed.experts()) is not None:
            self.result.prompt_experts = experts[: len(self.prompt)]
            self.result.experts = experts[len(self.prompt) - 1 :]  # a token comes from the position before it
        super().finish(reason, error)
