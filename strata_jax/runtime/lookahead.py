"""Keeps decode steps queued ahead of the host, and runs what the host must add to them: masks and Python drafts."""

import collections
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.options import LoadOptions
from strata_jax.runtime.draft_width import Drafts, DraftWidth, Round
from strata_jax.runtime.messages import SlotWork
from strata_jax.runtime.steps import PendingStep, Steps
from strata_jax.runtime.work import Decode, Outcome, StepResult, Work

_SUFFIX_ROWS = 2  # by which suffix drafts widen a lone request's window
_HOST_GRACE_SECONDS = 1e-3  # that others wait for a drafter or a grammar, so that quick ones stay in the batch
_HOST_PATIENCE_SECONDS = 5e-3  # that the device does; a drafter may itself be waiting for the device


class _HostWork(NamedTuple):
    result: futures.Future[np.ndarray]
    length: int  # of the sequence that it is for
    most_drafts: int
    began: float


@dataclass(eq=False)
class _Lane:
    """One request's steps."""

    wish: Decode
    in_flight: int = 0
    host_work: _HostWork | None = None
    masks_were_late: bool = False  # for its last step, which so gave no token
    unrecorded: Sequence[int] = ()  # its last step's tokens, while `wish` is still from before that step

    @property
    def is_plain(self) -> bool:
        """Whether its next step needs nothing of the scheduler or of the user's code."""
        return self.wish.started and not (self.host_work or self.wish.attachment or self.wish.timed)


class _Queued(NamedTuple):
    """One step for each of some requests, in as few windows as hold them."""

    drafts: dict[_Lane, Drafts]
    windows: list[PendingStep]
    queued_at: float
    masks_follow: bool  # its one request has a grammar, and had another step in flight


class Lookahead:
    def __init__(self, steps: Steps, options: LoadOptions, host_threads: futures.Executor) -> None:
        """`host_threads` run drafters and grammars, so that a slow one holds up only its own request."""
        self._steps, self._options, self._host_threads = steps, options, host_threads
        self.width = DraftWidth() if steps.adapts_width else None
        self._lanes: dict[int, _Lane] = {}
        self._wanting: list[_Lane] = []  # in the latest work
        self._in_flight: collections.deque[_Queued] = collections.deque()

    @property
    def requests_in_flight(self) -> frozenset[int]:
        return frozenset(request for request, lane in self._lanes.items() if lane.in_flight)

    def forget_steps(self) -> None:
        self._in_flight.clear()
        for lane in self._lanes.values():
            lane.in_flight = 0

    # Choosing

    def _max_rows(self, wish: Decode) -> int:
        spec = max(1, self._options.spec)
        if not wish.started:
            return TILE  # for the end of its prompt
        if wish.make_drafts or (wish.attachment and wish.attachment.code.propose is not None):
            return spec if spec > 1 else TILE  # a spec of 1 turns only the model's own drafts off
        if len(self._wanting) == 1:
            return min(TILE, spec + _SUFFIX_ROWS) if self._options.suffix_draft else spec
        return spec if self._options.batch_mtp else 1

    def _masks_may_follow(self, lane: _Lane) -> bool:
        """Whether its step can start before its host work has ended."""
        return lane.wish.make_masks is not None and self._steps.queues_ahead and not lane.masks_were_late

    def _is_ready(self, lane: _Lane) -> bool:
        wish = lane.wish
        if len(wish.tokens) + len(lane.unrecorded) + lane.in_flight >= wish.max_length:
            return False  # each step gives at least one token
        if lane.host_work and lane.in_flight:
            # The drafts are on the device, so a step can begin before the host has read the last one. But nothing may
            # then wait for it until it has its masks, which only the fused loop's launch is sure not to do.
            is_plain = len(self._wanting) == 1 and wish.started and wish.attachment is None
            return is_plain and self._steps.in_one_loop and self._masks_may_follow(lane)
        if lane.host_work:
            return lane.host_work.result.done() or self._masks_may_follow(lane)
        return wish.started or not lane.in_flight

    def _depth(self, most_steps: int | None) -> int:
        limits = [self._steps.lookahead]
        if any(lane.wish.timed for lane in self._wanting):
            limits.append(1)
        if len({lane.wish.attachment for lane in self._wanting}) > 1:
            limits.append(1)  # their programs take turns, and each waits for the last
        if any(lane.host_work or not lane.wish.started for lane in self._wanting):
            limits.append(2)  # it can join only a step that is queued after its own has been recorded
        if most_steps is not None:
            limits.append(max(1, most_steps))
        return min(limits)

    # Queueing

    def _start_host_work(self, lane: _Lane) -> None:
        wish, length = lane.wish, len(lane.wish.tokens)
        if (job := wish.make_masks or wish.make_drafts) and not (lane.host_work and lane.host_work.length == length):
            most = self._max_rows(wish) - 1 if wish.started else 0
            lane.host_work = _HostWork(self._host_threads.submit(job, most), length, most, time.perf_counter())

    def _slot_work(self, lane: _Lane, outcome: Outcome) -> SlotWork | None:
        """None if its host work has failed."""
        wish, host_work, max_rows = lane.wish, lane.host_work, self._max_rows(lane.wish)
        if host_work and wish.started:
            max_rows = min(max_rows, 1 + host_work.most_drafts)
        if host_work and host_work.result.done():
            if error := host_work.result.exception():
                outcome.errors[wish.request] = error
                return None
            if wish.make_drafts:
                own = host_work.result.result().tolist()
                wish = lane.wish = wish._replace(drafts=Drafts(own, [np.nan] * len(own), wish.drafts.temperature))
        if self.width and wish.started:
            max_rows = min(max_rows, 1 + self.width.worth_verifying(wish.drafts))
        masks = host_work.result if host_work and wish.make_masks else None
        least_confidence = self.width.least_confidence(wish.drafts.temperature) if self.width else (0, 0)
        masks_follow = masks is not None and lane.in_flight > 0
        return SlotWork(wish, max_rows, masks, masks_follow, least_confidence, lane.unrecorded)

    def _supply_masks(self, outcome: Outcome) -> None:
        """For the step that is now running, if it was queued before its drafts were known here."""
        if self._in_flight and (queued := self._in_flight[0]).masks_follow:
            (lane,), (window,) = queued.drafts, queued.windows
            if lane in self._wanting and (work := self._slot_work(lane, outcome)):
                self._steps.supply_masks(window, work)

    def _queue_step(self, lanes: Sequence[_Lane], outcome: Outcome) -> bool:
        batch = {lane: work for lane in lanes if self._is_ready(lane) and (work := self._slot_work(lane, outcome))}
        if batch:
            queued_at, head_drafts = time.perf_counter(), len(lanes) == 1 or self._options.batch_mtp
            windows = self._steps.queue(list(batch.values()), head_drafts=head_drafts)
            masks_follow = any(work.masks_follow for work in batch.values())
            self._in_flight.append(
                _Queued({lane: lane.wish.drafts for lane in batch}, windows, queued_at, masks_follow)
            )
            for lane in batch:
                lane.in_flight += 1
        return bool(batch)

    def submit(self, work: Work, outcome: Outcome) -> None:
        """Queue as many steps for `work.decode` as are worth it."""
        self._lanes = {request: lane for request, lane in self._lanes.items() if request in work.active}
        self._wanting = [self._lanes.setdefault(wish.request, _Lane(wish)) for wish in work.decode]
        for lane, wish in zip(self._wanting, work.decode, strict=True):
            lane.wish, lane.unrecorded = wish, ()
            self._start_host_work(lane)
        self._supply_masks(outcome)
        for lane in self._wanting:
            if lane.host_work and not lane.in_flight and not self._masks_may_follow(lane):
                grace = lane.host_work.began + _HOST_GRACE_SECONDS - time.perf_counter()
                futures.wait([lane.host_work.result], max(0.0, grace))
        depth = self._depth(work.most_steps)
        while sum(len(each.windows) for each in self._in_flight) < depth and self._queue_step(self._wanting, outcome):
            pass
        if self.width:
            self.width.catch_up()  # now that the device has work again

    def _queue_successor(self, results: dict[_Lane, StepResult], outcome: Outcome) -> None:
        """If a step's inputs follow from the last one's output, the device is idle now. Recording can come later."""
        if self._in_flight or not self._steps.in_one_loop:
            return
        if all(lane.is_plain and lane in results for lane in self._wanting):
            for lane, result in results.items():
                drafts = Drafts(result.drafts, result.draft_confidences, lane.wish.drafts.temperature)
                lane.wish, lane.unrecorded = lane.wish._replace(drafts=drafts), result.tokens
            self._queue_step(self._wanting, outcome)

    # Collecting

    def _collect(self, outcome: Outcome, *, goes_on: bool = False) -> None:
        queued = self._in_flight.popleft()
        for lane in queued.drafts:
            lane.in_flight -= 1
        by_window = [self._steps.collect(window) for window in queued.windows]
        by_request = {request: result for results in by_window for request, result in results.items()}
        lanes = {lane: by_request[lane.wish.request] for lane in queued.drafts if lane.wish.request in by_request}
        for lane, result in lanes.items():
            lane.masks_were_late = not result.tokens
            if lane.wish.make_drafts:
                by_request[lane.wish.request] = result._replace(own_drafts=queued.drafts[lane].tokens)
        outcome.steps.append(by_request)
        if goes_on:
            self._queue_successor(lanes, outcome)
        if self.width and lanes and all(lane.wish.started for lane in lanes):
            self._teach_width(self.width, queued, lanes, by_window)

    @staticmethod
    def _teach_width(
        width: DraftWidth, queued: _Queued, lanes: dict[_Lane, StepResult], by_window: Sequence[dict[int, StepResult]]
    ) -> None:
        for lane, result in lanes.items():
            width.judge(queued.drafts[lane], result.tokens)
        done = Round(
            rows=sum(each.num_rows for each in lanes.values()),
            missed_bytes=sum(next(iter(results.values())).traffic.bytes_moved for results in by_window if results),
            tokens=sum(len(each.tokens) for each in lanes.values()),
            seconds=time.perf_counter() - queued.queued_at,
        )
        width.measure(done)

    def next_step(self, work: Work, outcome: Outcome) -> None:
        """Wait for the oldest step. If none could be queued, wait a little for the host, unless other work waits."""
        pending = [lane.host_work.result for lane in self._wanting if lane.host_work and work.most_steps is None]
        if self._in_flight:
            self._collect(outcome, goes_on=work.most_steps is None)
        elif pending and not futures.wait(pending, _HOST_PATIENCE_SECONDS, futures.FIRST_COMPLETED).done:
            self.stop(outcome)

    def stop(self, outcome: Outcome) -> None:
        """Free the devices, and report the queued steps that have run."""
        self._steps.pause()
        while self._in_flight:
            self._collect(outcome)
