"""Chooses which requests get a slot, a prefill chunk or a decode step; has the runner run them; records the results."""

import collections
import contextlib
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from pallas_kernels.rows import TILE
from strata_jax.engine import prefill
from strata_jax.engine.draft_width import Drafts, DraftWidth, Round
from strata_jax.engine.prefix_cache import NO_PROMPT, PrefixCache
from strata_jax.engine.request import Generation, Request
from strata_jax.engine.results import EndReason
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.runtime.messages import SlotWork
from strata_jax.runtime.model_runner import ModelRunner
from strata_jax.runtime.steps import DECODE_REACH, CacheTraffic, PendingStep, StepResult

logger = logging.getLogger(__name__)

_STEPS_PER_CHUNK = 8  # that the other slots get between two chunks of a long prompt
_SUFFIX_ROWS = 2  # by which suffix drafts widen a lone request's window
_HOST_GRACE_SECONDS = 1e-3  # that others wait for a drafter or a grammar, so that quick ones stay in the batch
_HOST_PATIENCE_SECONDS = 5e-3  # that the device does; a drafter may itself be waiting for the device


def out_of_memory(error: BaseException) -> StrataError | None:
    """What to tell the user, if this is XLA's failure to allocate."""
    if not isinstance(error, RuntimeError) or "RESOURCE_EXHAUSTED" not in str(error):
        return None
    return StrataError(f"the device ran out of memory; lower --vram-limit or --prefill. {str(error).splitlines()[0]}")


def _drafts_of(request: Generation) -> Drafts:
    return Drafts(request.drafts, request.draft_confidences, request.options.temperature)


class _Batch(NamedTuple):
    """One queued step for each of some requests."""

    requests: dict[int, Generation]  # by slot
    steps: list[PendingStep]
    queued_at: float
    masks_follow: bool  # its one request has a grammar, and had another step in flight


class Scheduler:
    """Only `submit` may be called from another thread than the engine's."""

    def __init__(self, runner: ModelRunner, options: LoadOptions, host_threads: futures.Executor) -> None:
        """`host_threads` run drafters and grammars, so that a slow one holds up only its own request."""
        self.runner, self._options, self._host_threads = runner, options, host_threads
        self.prefix_cache = PrefixCache(runner, options.reuse_memory if options.reuse else 0)
        self.waiting: list[Request] = []
        self.active: list[Request] = []
        self.traffic = CacheTraffic()
        self._arrivals = itertools.count()
        self._in_flight: collections.deque[_Batch] = collections.deque()
        self._steps_before_chunk = 0
        self._width = DraftWidth() if runner.steps.adapts_width else None

    @property
    def requests(self) -> list[Request]:
        return [*self.waiting, *self.active]

    def submit(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)

    def step(self) -> None:
        """At most one prefill chunk, and one decode step for each request that is ready."""
        for request in self.requests:
            if request.cancelled:
                self._finish(request, "cancelled")
        while self.waiting and len(self.active) < self.runner.plan.shape.slots:
            self._admit(min(self.waiting.copy(), key=self._urgency))
        self._prefill_one_chunk()
        self._prepare_next_positions()
        self._queue_steps()
        if self._width:
            self._width.catch_up()  # now that the device has work again
        if self._in_flight:
            self._record(self._in_flight.popleft())
            self._supply_masks()
        else:
            self._steps_before_chunk = 0
            self._await_host_work()
        if not self._decoding():
            self.drain()

    def drain(self) -> None:
        """Stop the queued steps, and record those that have run."""
        with self._device_errors(self._decoding()):
            self.runner.pause()
        while self._in_flight:
            self._record(self._in_flight.popleft())

    # Choosing

    def _decoding(self) -> list[Generation]:
        return [each for each in self.active if isinstance(each, Generation) and each.prefill is None]

    def _prefilling(self) -> list[Request]:
        return [each for each in self.active if each.prefill is not None]

    def _tokens_left(self, request: Request) -> int:
        if isinstance(request, Generation) and request.may_resume and not request.num_computed:
            return len(request.tokens) - self.prefix_cache.cached_tokens(request.prompt)
        return len(request.tokens) - request.num_computed

    def _urgency(self, request: Request) -> tuple[int, int]:
        """The least to prefill goes first. But a prompt is overtaken by no more tokens than it has itself."""
        return max(0, self._tokens_left(request) - request.overtaken), request.arrival

    def _age(self, requests: Sequence[Request], served: Request, tokens: int) -> None:
        for each in requests:
            if each.arrival < served.arrival:
                each.overtaken += tokens

    def _admit(self, request: Request) -> None:
        free = sorted(set(range(self.runner.plan.shape.slots)) - {each.slot for each in self.active})
        prompt = request.prompt if isinstance(request, Generation) and request.may_resume else NO_PROMPT
        request.slot = self.prefix_cache.choose_slot(prompt, len(request.tokens), free)
        self.active.append(request)
        self.waiting.remove(request)
        if isinstance(request, Generation) and request.end_reason:
            self._finish(request, request.end_reason)
            return
        with self._device_errors([request]):
            self.runner.clean(request.slot)
            if isinstance(request, Generation):
                request.clock = time.perf_counter()
                request.prefill = prefill.prompt(self.runner, self.prefix_cache, request)
            else:
                self.prefix_cache.resume(request.slot, NO_PROMPT)
                slot_taken = prefill.take_slot(self.runner, self.prefix_cache, request)
                request.prefill = itertools.chain(slot_taken, request.prefill or ())

    def _prefill_one_chunk(self) -> None:
        candidates = self._prefilling()
        if self._steps_before_chunk:  # a short prompt need not wait for that
            candidates = [each for each in candidates if self._tokens_left(each) <= self.runner.plan.chunk]
        if not candidates:
            return
        self.drain()
        request = min(candidates, key=self._urgency)
        if request.prefill is None:  # an error in those steps has ended it
            return
        with self._device_errors([request]):
            left = self._tokens_left(request)
            goes_on = next(request.prefill, False)
            self._age([*self.waiting, *self._prefilling()], request, min(left, self.runner.plan.chunk))
            if goes_on:
                self._steps_before_chunk = _STEPS_PER_CHUNK
            elif isinstance(request, Generation):
                request.prefill = None
                self._start_host_work(request)
            else:
                self._finish(request, "length")

    def _max_rows(self, request: Generation, *, alone: bool) -> int:
        spec = max(1, self._options.spec)
        if not request.started:
            return TILE  # for the end of its prompt
        if request.options.drafter is not None:
            return spec if spec > 1 else TILE  # a spec of 1 turns only the model's own drafts off
        if alone:
            return min(TILE, spec + _SUFFIX_ROWS) if self._options.suffix_draft else spec
        return spec if self._options.batch_mtp else 1

    def _masks_may_follow(self, request: Generation) -> bool:
        """Whether its step can start before its host work has ended."""
        return request.constrained and self.runner.steps.queues_ahead and not request.masks_were_late

    def _may_run_ahead_of_masks(self, request: Generation) -> bool:
        """The drafts are on the device, so a step can begin before the host has read the last one.

        But nothing may then wait for it until it has its masks, which only the fused loop's launch is sure not to do.
        """
        is_plain = request.attachment is None and not request.has_python_drafter
        return request.started and is_plain and self.runner.steps.in_one_loop and self._masks_may_follow(request)

    def _is_ready(self, request: Generation, *, alone: bool) -> bool:
        if request.done or len(request.tokens) + request.steps_in_flight >= request.max_length:
            return False  # each step gives at least one token
        if request.host_work is not None and request.steps_in_flight:
            return alone and self._may_run_ahead_of_masks(request)
        if request.host_work is not None:
            return request.host_work.done() or self._masks_may_follow(request)
        return request.started or not request.steps_in_flight

    def _lookahead(self, decoding: Sequence[Generation]) -> int:
        limits = [self.runner.steps.lookahead]
        if any(each.options.time_drafts for each in decoding):
            limits.append(1)
        if len({each.attachment for each in decoding}) > 1:
            limits.append(1)  # their programs take turns, and each waits for the last
        if any(each.needs_host or not each.started for each in decoding):
            limits.append(2)  # it can join only a step that is queued after its own has been recorded
        if self._prefilling():
            limits.append(max(1, self._steps_before_chunk))
        return min(limits)

    # Running

    def _prepare_next_positions(self) -> None:
        for request in self._decoding():
            with self._device_errors([request]):
                self.prefix_cache.prepare(request.slot, len(request.tokens) + DECODE_REACH)

    def _start_host_work(self, request: Generation) -> None:
        if request.needs_host:
            alone, vocab = len(self._decoding()) == 1, self.runner.config.vocab
            request.host_drafts = self._max_rows(request, alone=alone) - 1 if request.started else 0
            request.host_work = self._host_threads.submit(request.do_host_work, request.host_drafts, vocab)

    def _await_host_work(self) -> None:
        pending = [each.host_work for each in self._decoding() if each.host_work]
        if not pending or self._prefilling():
            return
        if not futures.wait(pending, _HOST_PATIENCE_SECONDS, futures.FIRST_COMPLETED).done:
            self.drain()

    def _slot_work(self, request: Generation, *, alone: bool) -> SlotWork:
        max_rows = self._max_rows(request, alone=alone)
        if request.host_work is not None and request.started:
            max_rows = min(max_rows, 1 + request.host_drafts)
        if request.host_work is not None and request.host_work.done():
            supplied = request.host_work.result()  # which raises its error
            if not request.constrained:
                request.take_drafts(supplied.tolist())
        if self._width and request.started:
            max_rows = min(max_rows, 1 + self._width.worth_verifying(_drafts_of(request)))
        return SlotWork(
            slot=request.slot,
            max_rows=max_rows,
            tokens=request.tokens,
            num_computed=request.num_computed,
            drafts=request.drafts,
            own_drafts=request.has_python_drafter,
            masks=request.host_work if request.constrained else None,
            attachment=request.attachment,
            masks_follow=request.constrained and request.steps_in_flight > 0,
        )

    def _queue_steps(self) -> None:
        decoding = self._decoding()
        for request in decoding:
            if request.host_work is not None and not request.steps_in_flight and not self._masks_may_follow(request):
                futures.wait([request.host_work], max(0.0, request.clock + _HOST_GRACE_SECONDS - time.perf_counter()))
        lookahead, alone = self._lookahead(decoding), len(decoding) == 1
        while sum(len(batch.steps) for batch in self._in_flight) < lookahead:
            requests, work = {}, []
            for request in (each for each in decoding if self._is_ready(each, alone=alone)):
                with self._own_errors(request):
                    work.append(self._slot_work(request, alone=alone))
                    requests[request.slot] = request
            if not work:
                return
            with self._device_errors(list(requests.values())):
                timed = any(each.options.time_drafts for each in requests.values())
                queued_at = time.perf_counter()
                steps = self.runner.decode(work, head_drafts=alone or self._options.batch_mtp, timed=timed)
                self._in_flight.append(_Batch(requests, steps, queued_at, work[0].masks_follow))
                for request in requests.values():
                    request.steps_in_flight += 1

    def _supply_masks(self) -> None:
        """For the step that is now running, if it was queued before its drafts were known here."""
        if not self._in_flight or not (batch := self._in_flight[0]).masks_follow:
            return
        ((request,), (step,)) = batch.requests.values(), batch.steps
        if not request.done:
            with self._own_errors(request):
                self.runner.steps.supply_masks(step, self._slot_work(request, alone=True))

    # Recording

    def _record(self, batch: _Batch) -> None:
        self._steps_before_chunk = max(0, self._steps_before_chunk - 1)
        results: list[StepResult | None] = []
        with self._device_errors(list(batch.requests.values())):
            results = [self.runner.steps.collect(step) for step in batch.steps]
        for request in batch.requests.values():
            request.steps_in_flight -= 1
        self._learn_width(batch, list(filter(None, results)))
        for step in filter(None, results):
            self.traffic = CacheTraffic(*map(sum, zip(self.traffic, step.traffic, strict=True)))
            for slot in step.slots:
                self._record_step(batch.requests[slot], step)

    def _learn_width(self, batch: _Batch, steps: Sequence[StepResult]) -> None:
        if self._width is None or not steps or not all(each.started for each in batch.requests.values()):
            return
        results = {slot: result for step in steps for slot, result in step.slots.items()}
        for slot, result in results.items():
            self._width.judge(_drafts_of(batch.requests[slot]), result.tokens)
        done = Round(
            rows=sum(each.num_rows for each in results.values()),
            missed_bytes=sum(step.traffic.bytes_moved for step in steps),
            tokens=sum(len(each.tokens) for each in results.values()),
            seconds=time.perf_counter() - batch.queued_at,
        )
        self._width.measure(done)

    def _record_step(self, request: Generation, step: StepResult) -> None:
        if request.done:
            return
        result = request.result
        result.rounds += 1
        result.host_waits += step.host_waits
        result.draft_seconds += step.draft_seconds
        result.expert_hits += step.traffic.hits
        result.expert_misses += step.traffic.misses
        result.expert_bytes_moved += step.traffic.bytes_moved
        self._age(self.waiting.copy(), request, TILE)
        with self._own_errors(request):
            request.record(step.slots[request.slot])
            if not (request.end_reason or request.masks_were_late):
                self._start_host_work(request)
        if request.end_reason and not request.done:
            self._end_reply(request, request.end_reason)

    def _end_reply(self, request: Generation, reason: EndReason) -> None:
        """The reply is complete, whatever becomes of its snapshot."""
        error = None
        # Only the host sees a stop string, so a step queued meanwhile may have moved the state past it.
        overran = reason == "stop_string" and request.steps_in_flight
        if not (overran or request.hooked):
            try:
                self.prefix_cache.save(
                    request.slot, request.scoped_tokens, request.num_computed, request.state_position
                )
            except Exception as failure:
                logger.warning("the end of a reply was not saved for reuse: %s", str(failure))
                error = failure
        self._finish(request, reason)
        if error:
            self._repair(error)

    def _finish(self, request: Request, reason: EndReason, error: BaseException | None = None) -> None:
        if request.done:
            return
        (self.active if request in self.active else self.waiting).remove(request)
        try:
            request.finish(reason, error)
        except BaseException:
            logger.exception("on_event failed at the end of a request")

    # Errors

    @contextlib.contextmanager
    def _own_errors(self, request: Request) -> Iterator[None]:
        """For work on the host, which the user's own functions are part of."""
        try:
            yield
        except BaseException as error:
            self._finish(request, "error", error)

    @contextlib.contextmanager
    def _device_errors(self, requests: Sequence[Request]) -> Iterator[None]:
        """An error ends these requests alone, unless it took state that others share."""
        try:
            yield
        except Exception as error:
            cause = self.runner.failure or out_of_memory(error) or error
            for request in requests:
                if not request.done:
                    self.prefix_cache.forget(request.slot)
                    self._finish(request, "error", cause)
            self._repair(cause)

    def _repair(self, cause: BaseException) -> None:
        if self.runner.repair():
            # As text: a kept log record would otherwise keep the traceback, and so the model, in memory.
            logger.error("the decoding state was lost, so every running request ends: %s", str(cause))
            self._in_flight.clear()
            self.prefix_cache.clear()
            for request in self.active.copy():
                self._finish(request, "error", cause)

    def abandon(self, error: BaseException) -> None:
        """After an error that belongs to no request: end them all."""
        self._in_flight.clear()
        self.prefix_cache.clear()
        for request in self.requests:
            self._finish(request, "error", error)
