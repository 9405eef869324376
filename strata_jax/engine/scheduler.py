"""Gives requests slots, and interleaves their prompt chunks and rounds."""

import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.decoding.pipeline import Lane, Pipeline, Queued
from strata_jax.decoding.rounds import LONGEST_BURST, Report
from strata_jax.decoding.sampling import Needs
from strata_jax.engine.conversations import Conversations
from strata_jax.engine.job import Generation, Job
from strata_jax.engine.reading import read_prompt
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import Plan

logger = logging.getLogger(__name__)

_ROUNDS_PER_CHUNK = 8  # that the other slots get between two chunks of a long prompt
_HOST_SHARE = 0.4  # of a burst's time that sending it may take
_SUFFIX_ROWS = 2  # by which suffix drafts widen a lone request's window


def out_of_memory(error: BaseException) -> StrataError | None:
    """What to tell the user, if this is XLA's failure to allocate."""
    if not isinstance(error, RuntimeError) or "RESOURCE_EXHAUSTED" not in str(error):
        return None
    return StrataError(f"the device ran out of memory; lower --vram-limit or --prefill. {str(error).splitlines()[0]}")


class _InFlight(NamedTuple):
    members: list[tuple[Generation, Lane]]
    queued: Queued
    rounds: int  # at most
    send_seconds: float


class Scheduler:
    """Has no thread of its own: whoever waits for something runs the steps, one thread at a time."""

    def __init__(self, pipeline: Pipeline, plan: Plan, options: LoadOptions) -> None:
        self.pipeline, self._plan, self._options = pipeline, plan, options
        self.conversations = Conversations(pipeline, options.reuse_memory if options.reuse else 0)
        self.waiting: collections.deque[Job] = collections.deque()
        self.active: list[Job] = []
        # Queueing the next round before reading the last hides the host's time. A CPU has none to hide.
        self.looks_ahead = (
            pipeline.device.platform == "gpu" and pipeline.disk_table is None and options.draft_chain_batch
        )
        self.bursts = pipeline.can_burst
        self.traffic = np.zeros(3, np.int64)  # of the expert caches so far: hits, misses and bytes
        self._in_flight: collections.deque[_InFlight] = collections.deque()
        self._pause, self._burst_length = 0, LONGEST_BURST // 2
        self._turn = threading.Condition()
        self._stepping: int | None = None  # the thread
        cached = [layer for stage in pipeline.stages if stage.cache for layer in stage.decoder.layers]
        self._expert_bytes = np.array([4 * layer.ffn.experts.data.shape[1] for layer in cached], np.int64)
        self._counters = np.zeros((len(cached), 2), np.int32)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.active or self._in_flight)

    def submit(self, job: Job) -> None:
        """From any thread."""
        self.waiting.append(job)

    def run_until(self, satisfied: Callable[[], Any]) -> None:
        if self._stepping == threading.get_ident():
            raise StrataError("a drafter or a listener cannot use the engine that is calling it")
        while True:
            with self._turn:
                self._turn.wait_for(lambda: satisfied() or self._stepping is None)
                if satisfied():
                    return
                self._stepping = threading.get_ident()
            try:
                self._step()
            finally:
                with self._turn:
                    self._stepping = None
                    self._turn.notify_all()

    def _step(self) -> None:
        for job in (*self.waiting.copy(), *self.active):
            if job.cancelled:
                self._finish(job)
        while self.waiting and len(self.active) < self._plan.shape.slots:
            self._admit(self.waiting.popleft())
        decoding = [job for job in self.active if isinstance(job, Generation) and job.reading is None]
        reading = [job for job in self.active if job.reading is not None]
        self._pause = max(0, self._pause - 1) if decoding else 0
        if reading:
            nearest = min(reading, key=lambda job: len(job.tokens) - job.position)
            if not self._pause or len(nearest.tokens) <= self._plan.chunk:
                self._read(nearest)
        # A round gives at least one token, so a job that is about to reach its limit needs no other.
        due = [job for job in decoding if not job.done and len(job.tokens) + job.rounds_in_flight < job.limit]
        ready = [job for job in due if not (job.needs_host and job.rounds_in_flight)]
        launches = self._launch_all(ready, 1 if reading else self._burst_length)
        ahead = launches if self.looks_ahead and not any(job.needs_host for job in due) else 0
        while len(self._in_flight) > ahead:
            self._collect(self._in_flight.popleft())

    def _admit(self, job: Job) -> None:
        free = sorted(set(range(self._plan.shape.slots)) - {each.slot for each in self.active})
        job.slot = self.conversations.choose_slot(job.tokens if isinstance(job, Generation) else [], free)
        self.active.append(job)
        if isinstance(job, Generation):
            job.clock = time.perf_counter()
            job.reading = read_prompt(self.pipeline, self.conversations, job, self._plan.chunk)
            if job.limit == len(job.tokens):
                job.result.finish_reason = "length"
                self._finish(job)
        else:
            with self._failing([job]):
                self.conversations.resume(job.slot, [])

    def _read(self, job: Job) -> None:
        assert job.reading is not None
        with self._failing([job]):
            if next(job.reading, job) is not job:
                self._pause = _ROUNDS_PER_CHUNK
            elif isinstance(job, Generation):
                job.reading = None
                self.pipeline.begin(job.slot, job.tokens, job.position, job.settled, job.limit, job.settings)
                self._launch([(job, Lane(0, TILE))], self._drafts_on(len(self.active)), 1)
            else:
                self._finish(job)

    def _drafts_on(self, together: int) -> bool:
        return together == 1 or self._options.batch_mtp

    def _width(self, job: Generation, together: int) -> int:
        spec = max(1, self._options.spec)
        if job.needs_host:
            return 1 if job.grammar else spec
        if not self._drafts_on(together):
            return 1
        return min(TILE, spec + _SUFFIX_ROWS) if self._options.suffix_draft and together == 1 else spec

    def _launch_all(self, jobs: Sequence[Generation], rounds: int) -> int:
        """Pack the jobs' windows into as few launches as hold them."""
        launches: list[list[tuple[Generation, Lane]]] = []
        for job in jobs:
            width, used = self._width(job, len(jobs)), sum(launches[-1][-1][1]) if launches else self._plan.window_rows
            if job.options.drafter:
                with self._failing([job], on_device=False):
                    job.ask_drafter(width - 1, self.pipeline.config.vocab)
            if job.done:
                continue
            if used + width > self._plan.window_rows:
                launches.append([])
                used = 0
            launches[-1].append((job, Lane(used, width)))
        for members in launches:
            self._launch(members, self._drafts_on(len(jobs)), rounds)
        return len(launches)

    def _allowed(self, jobs: Sequence[Generation]) -> np.ndarray | None:
        if not any(job.grammar for job in jobs):
            return None
        allowed = np.ones((self._plan.shape.slots, self.pipeline.config.vocab), bool)
        for job in jobs:
            if job.grammar:
                with self._failing([job], on_device=False):
                    allowed[job.slot] = job.grammar.allowed()
        return allowed

    def _recent(self, members: list[tuple[Generation, Lane]], size: int) -> np.ndarray:
        """The window's tokens as the host knows them, for an n-gram table on disk."""
        recent = self.pipeline.recent([], 0, size)
        for job, (first, width) in members:
            since = max(0, job.position - recent.shape[1])
            known = job.tokens[since:] + job.drafts
            recent[first : first + width] = self.pipeline.recent(known, job.position - since, width)
        return recent

    def _launch(self, members: list[tuple[Generation, Lane]], draft: bool, rounds: int) -> None:
        """Queue one round, or a burst of up to `rounds` where the host has no part in them."""
        pipeline, jobs = self.pipeline, [job for job, _ in members]
        size = TILE if sum(members[-1][1]) <= TILE else self._plan.window_rows
        lanes = {job.slot: lane for job, lane in members}
        needs = Needs(*map(any, zip(*(job.needs for job in jobs), strict=True)))
        timed, began = any(job.options.time_drafts for job in jobs), time.perf_counter()
        with self._failing(jobs):
            if self.bursts and not timed and not any(job.needs_host for job in jobs):
                rounds = 1 if needs.experts else rounds  # a record has each round's own time
                queued = pipeline.burst(lanes, size, needs, draft=draft, count=rounds)
            else:
                if own := {job.slot: job.drafts for job in jobs if job.options.drafter}:
                    pipeline.set_drafts(own)
                rounds, draft = 1, draft and not all(job.needs_host for job in jobs)
                recent, allowed = self._recent(members, size) if pipeline.disk_table else None, self._allowed(jobs)
                queued = pipeline.round(lanes, size, needs, draft=draft, timed=timed, recent=recent, allowed=allowed)
            for job in jobs:
                job.rounds_in_flight += rounds
            self._in_flight.append(_InFlight(members, queued, rounds, time.perf_counter() - began))

    def _count_traffic(self, counters: list[np.ndarray]) -> list[int]:
        if not counters:
            return [0, 0, 0]
        before, self._counters = self._counters, np.concatenate(counters)
        hits, misses = (self._counters - before).T
        change = [int(hits.sum()), int(misses.sum()), int(misses @ self._expert_bytes)]
        self.traffic += change
        return change

    def _pace(self, sending: float, waiting: float) -> None:
        """Make bursts just long enough to keep the device busy, since tokens and new requests wait for their end."""
        wanted = self._burst_length * sending / (sending + waiting) / _HOST_SHARE
        self._burst_length = min(LONGEST_BURST, math.ceil(wanted))

    def _collect(self, flight: _InFlight) -> None:
        """The one wait of a round or a burst."""
        jobs, began = [job for job, _ in flight.members], time.perf_counter()
        with self._failing(jobs):
            reports = flight.queued.reports.open()
            if len(reports) == self._burst_length:
                self._pace(flight.send_seconds, time.perf_counter() - began)
            for job in jobs:
                job.rounds_in_flight -= flight.rounds - len(reports)
                if not job.done:
                    job.result.host_waits += 1 + flight.queued.waits
                    job.result.draft_seconds += flight.queued.draft_seconds
            for report in reports:
                self._absorb(report, flight.members)

    def _absorb(self, report: Report, members: list[tuple[Generation, Lane]]) -> None:
        hits, misses, moved = self._count_traffic(report.traffic)
        for job, lane in members:
            job.rounds_in_flight -= 1
            if job.done:
                continue
            result = job.result
            result.rounds += 1
            result.expert_hits += hits
            result.expert_misses += misses
            result.expert_bytes_moved += moved
            with self._failing([job], on_device=False):
                job.absorb(report, lane)
            if result.finish_reason and not job.done:
                # Only the host sees a stop string, so a round queued meanwhile has moved the state past it.
                if not (job.rounds_in_flight and job.text_stopped):
                    self.conversations.checkpoint(job.slot, job.tokens, job.position, job.settled)
                self._finish(job)

    def _finish(self, job: Job, error: BaseException | None = None) -> None:
        if job.done:
            return
        (self.active if job in self.active else self.waiting).remove(job)
        if isinstance(job, Generation) and not job.result.finish_reason:
            job.result.finish_reason = "cancelled"
        job.error, job.reading, job.done = error, None, True
        job.listener(None)

    @contextlib.contextmanager
    def _failing(self, jobs: Sequence[Job], on_device: bool = True) -> Iterator[None]:
        """An error ends these jobs alone, unless it took state that others share. An interrupt is raised again."""
        try:
            yield
        except BaseException as error:
            cause = out_of_memory(error) or error
            for job in jobs:
                if on_device and not job.done:
                    self.conversations.forget(job.slot)
                self._finish(job, cause)
            if on_device and self.pipeline.repair():
                logger.error("a failed program took the decoding state with it; every running request ends")
                self._in_flight.clear()
                self._counters[:] = 0
                for slot in range(self._plan.shape.slots):
                    self.conversations.forget(slot)
                for job in list(self.active):
                    self._finish(job, cause)
            if not isinstance(error, Exception):
                raise

    def close(self) -> None:
        for job in (*self.waiting.copy(), *self.active):
            job.cancel()
        self.run_until(lambda: not self.busy and self._stepping is None)
        pipeline = self.pipeline
        jax.block_until_ready([holder.states for holder in pipeline.holders])
        self.conversations = Conversations(pipeline, 0)
        # Deleted outright, since a traceback that a notebook keeps may still refer to them.
        weights = [stage.decoder for stage in pipeline.stages], pipeline.drafter and pipeline.drafter.head
        state = [holder.states for holder in pipeline.holders], [stage.cache for stage in pipeline.stages]
        for leaf in jax.tree.leaves((weights, state, pipeline.progress)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                leaf.delete()
