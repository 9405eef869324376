"""Decides who gets a batch slot, pages, a prompt chunk or a decode step. It touches no device, and needs no JAX.

work = scheduler.schedule()
runner.submit(work)
scheduler.record(work, runner.result())
"""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strata_jax.conversations.disk import Disk
from strata_jax.conversations.pages import Keys, Page, PagePool
from strata_jax.conversations.prefix_cache import SHORTEST, CacheLimits, Match, PrefixCache
from strata_jax.conversations.restoring import Restore
from strata_jax.engine.generation import Generation
from strata_jax.engine.request import Errand, Request
from strata_jax.engine.results import EndReason
from strata_jax.runtime.work import Admission, Outcome, Pass, Saved, StepResult, Task, Work

logger = logging.getLogger(__name__)

_STEPS_PER_CHUNK = 8  # that the other slots get between two chunks of a long prompt
_PAGES_AHEAD = 3  # that a reply takes before it needs them, as the steps stop for every change of pages


class Limits(NamedTuple):
    slots: int
    chunk: int  # tokens
    window: int  # the most rows of one request in a step
    reach: int  # how far past a sequence's known tokens queued steps can write
    frames: int
    shares_slots: bool  # whether a free frame is of use to the experts
    reuse: bool
    cache: CacheLimits


def _branch_positions(branch_points: list[int], start: int, end: int, chunk: int) -> set[int]:
    """The positions from `start` to `end` whose snapshots will serve these branch points.

    A stop costs one more chunk, so a point soon after an earlier stop makes do with that.
    """
    positions, last = set(), start
    for shared in sorted(branch_points):
        position = shared - 1  # a snapshot includes the token after it
        if position < start:
            continue
        if position >= end:
            last = end
        elif position - last >= (max(SHORTEST, chunk // 16) if last else SHORTEST):
            last = position
        positions.add(last)
    return positions


class Scheduler:
    """Only `submit` may be called from another thread than the engine's."""

    def __init__(self, limits: Limits, disk: Disk | None = None) -> None:
        self._limits, self._page_size, self._disk = limits, limits.cache.page_size, disk
        self.waiting: list[Request] = []
        self.active: list[Request] = []  # those with a slot
        self._numbers = itertools.count(1)
        self._steps_before_chunk = 0
        self.forget_all()

    def forget_all(self) -> None:
        """No request may be active."""
        self.pool = PagePool(self._limits.frames)
        self.prefix_cache = PrefixCache(self.pool, self._limits.cache)
        self._due = Work()
        self._holdings_changed = False
        if self._disk:
            self._disk.saver.forget_all()

    @property
    def requests(self) -> list[Request]:
        return [*self.waiting, *self.active]

    def submit(self, request: Request) -> None:
        request.number = next(self._numbers)
        request.keys = Keys(request.reuse_scope, request.tokens, self._page_size, request.pictures)
        self.waiting.append(request)

    # Scheduling

    def schedule(self) -> Work:
        """Whatever must happen between steps, with at most one prompt chunk; or else a step for all who decode."""
        for request in self.requests:
            if request.cancelled:
                self._finish(request, "cancelled")
        self._make_room_for_replies()
        self._admit()
        for request in self.active.copy():
            if request.restore and not request.parked:
                with self._own_errors(request):
                    self._go_on_restoring(request, request.restore)
        work, running = self._take_due(), [each for each in self.active if not (each.parked or each.restore)]
        reading = [each for each in running if not self._has_read_prompt(each)]
        decoding = [each for each in running if isinstance(each, Generation) and self._has_read_prompt(each)]
        work.starts = [each.start() for each in decoding if not each.handed_over]
        self._choose_chunk(work, reading, others_decode=bool(decoding))
        if self._disk and (work.stops_steps or not decoding):
            self._disk.saver.add_copies(work)
        if not work.stops_steps:
            work.decode = [each.decode() for each in decoding]
            work.most_steps = self._steps_before_chunk if reading else None
        return work

    def housekeeping(self) -> Work:
        """Only the copies that are due. Submitting it also stops the steps."""
        work = self._take_due()
        if self._disk:
            self._disk.saver.add_copies(work)
        return work

    def wait_for_disk(self, work: Work) -> None:
        """Briefly, if that work had nothing for the devices."""
        if self._disk and not (work.decode or work.stops_steps):
            self._disk.wait([each.restore for each in self.active if each.restore and not each.parked])

    def _take_due(self) -> Work:
        if self._holdings_changed:
            self._holdings_changed = False
            self.prefix_cache.trim()
            if self.active:  # otherwise no expert wants the room, and the next request may want these very pages
                self.prefix_cache.shed_idle_pages()
                self.prefix_cache.trim()
        work, self._due = self._due, Work()
        work.page_copies = self.pool.take_copies()
        work.frames_in_use = self.pool.take_frames_in_use() if self._limits.shares_slots else None
        work.active = frozenset(each.number for each in self.active)
        return work

    def _reading_end(self, request: Request) -> int:
        """A reply's first step reads the prompt's last window, and so gives the first token like any other.

        The snapshot here is from before the reply's opening marks: the one that a regenerated reply needs, or a
        history without its old reasoning. A step takes only token ids, so pictures are always read before it.
        """
        if not isinstance(request, Generation):
            return len(request.tokens)
        return max([len(request.prompt) - self._limits.window, *(each.end for each in request.pictures[-1:])])

    def _has_read_prompt(self, request: Request) -> bool:
        return request.num_computed >= self._reading_end(request)

    def _match(self, request: Request) -> Match | None:
        may_resume = self._limits.reuse and request.may_resume
        return self.prefix_cache.best(request.keys, len(request.tokens)) if may_resume else None

    def _tokens_left(self, request: Request) -> int:
        match = self._match(request) if request.slot is None else None
        return len(request.tokens) - (match.snapshots[-1].num_computed if match else request.num_computed)

    def _urgency(self, request: Request) -> tuple[int, int]:
        """The least to prefill goes first. But a prompt is overtaken by no more tokens than it has itself."""
        return max(0, self._tokens_left(request) - request.overtaken), request.number

    def _age(self, requests: Sequence[Request], served: Request, tokens: int) -> None:
        for each in requests:
            if each.number < served.number:
                each.overtaken += tokens

    def _choose_chunk(self, work: Work, reading: list[Request], *, others_decode: bool) -> None:
        chunk = self._limits.chunk
        if not others_decode:
            self._steps_before_chunk = 0
        # A short prompt need not wait for the others' steps.
        ready = [each for each in reading if not self._steps_before_chunk or self._tokens_left(each) <= chunk]
        if not ready:
            return
        request = min(ready, key=self._urgency)
        self._age([*self.waiting, *reading], request, min(self._tokens_left(request), chunk))
        if isinstance(request, Errand):
            work.task = Task(request.number, request.own_slot, request.run)
            return
        # Chunks end at multiples of their size, wherever reading began, and where a snapshot is wanted.
        # But what fits one chunk is not cut, as each would fetch the experts that the card lacks.
        start, last = request.num_computed, self._reading_end(request)
        ends = [last if last - start <= chunk else (start // chunk + 1) * chunk, *request.branches]
        work.chunk = request.chunk(min(end for end in ends if end > start) - start)

    # Pages

    def _pages_for(self, request: Request, *, ahead: bool = True) -> int:
        positions = len(request.tokens) + self._limits.reach + (_PAGES_AHEAD * self._page_size if ahead else 0)
        return math.ceil(min(positions, request.max_length + self._limits.window) / self._page_size)

    def _extend_table(self, request: Request) -> None:
        request.pages += [self.pool.new() for _ in range(self._pages_for(request) - len(request.pages))]
        self._due.tables[request.own_slot] = [page.frame for page in request.pages if page.frame is not None]
        self._holdings_changed = True

    def _make_room_for_replies(self) -> None:
        """If the pool has none, the youngest request is parked: it keeps its slot, but its pages may go to RAM."""
        for request in self.active:
            while not request.parked and len(request.pages) < self._pages_for(request, ahead=False):
                if self._pages_for(request) - len(request.pages) <= self.pool.room:
                    self._extend_table(request)
                else:
                    youngest = max((each for each in self.active if not each.parked), key=lambda each: each.number)
                    youngest.parked = True
                    self.pool.unpin(youngest.pages)

    def _has_room(self, request: Request, pages: Sequence[Page]) -> bool:
        """`pages` are those that it has, or will share."""
        return max(len(pages), self._pages_for(request)) - sum(page.pins > 0 for page in pages) <= self.pool.room

    def _admit(self) -> None:
        """Parked requests return first. No request passes the most urgent one just because that needs more pages."""
        for request in sorted((each for each in self.active if each.parked), key=lambda each: each.number):
            if not self._has_room(request, request.pages):
                return
            request.parked = False
            self.pool.pin(request.pages)
            self._extend_table(request)
        while self.waiting and len(self.active) < self._limits.slots:
            request = min(self.waiting.copy(), key=self._urgency)
            if isinstance(request, Generation) and request.end_reason:  # it has no room for a token
                self._finish(request, request.end_reason)
            elif not self._begin(request):
                return

    def _begin(self, request: Request) -> bool:
        """Give it a slot and pages, if there is room, and the longest snapshot that begins its prompt."""
        match = self._match(request)
        snapshot = match.snapshots[-1] if match else None
        whole_pages, filled = divmod(snapshot.num_computed if snapshot else 0, self._page_size)
        shared, open_page = (snapshot.pages[:whole_pages], snapshot.pages[-1]) if snapshot else ([], None)
        if not self._has_room(request, shared):
            return False
        # A text goes on in its last page, unless another text already does.
        if open_page and open_page.filled == filled and not open_page.has_writer:
            shared, open_page.has_writer = [*shared, open_page], True
        self.pool.hold(shared)
        self.pool.pin(shared)
        request.pages = [*shared, self.pool.new(open_page)] if filled and len(shared) == whole_pages else shared
        request.slot = min(set(range(self._limits.slots)) - {each.slot for each in self.active})
        self._extend_table(request)
        self.active.append(request)
        self.waiting.remove(request)
        if snapshot:
            request.resume(snapshot.num_computed, snapshot.state_position)
        state = snapshot.recurrent_state if snapshot else None
        self._due.admissions.append(Admission(request.number, request.slot, request.attachment, state))
        if self._limits.reuse and isinstance(request, Generation) and not request.hooked:  # or it serves no other
            self._open_path(request, match)
        if self._disk and request.may_resume:
            request.restore = self._disk.restore(request.keys, request.num_computed, len(request.tokens))
        request.admitted()
        with self._own_errors(request):
            request.report_progress()
        return True

    def _go_on_restoring(self, request: Request, restore: Restore) -> None:
        """If a file fails it, the request reads on from where RAM had brought it."""
        for number, contents in restore.take_pages().items():
            self.pool.fill(request.pages[number], contents)
        if restore.done:
            request.restore = None
        if snapshot := restore.snapshot:
            request.resume(restore.position, snapshot.state_position)
            self._due.admissions.append(Admission(request.number, request.own_slot, None, snapshot.recurrent_state))
            self._save_snapshot(request, snapshot.recurrent_state)
            request.report_progress()

    # Snapshots

    def _open_path(self, request: Generation, match: Match | None) -> None:
        points = [*request.branch_points, self.prefix_cache.parting(request.reuse_scope, request.prompt)]
        points += [each.start for each in request.pictures[-1:]]  # the same question may come with another picture
        request.branches = _branch_positions(
            points, request.num_computed, self._reading_end(request), self._limits.chunk
        )
        request.path = self.prefix_cache.begin(request.reuse_scope, request.prompt, match)
        if request.num_computed in request.branches:
            self.prefix_cache.expect_branch(request.path)

    def _save_snapshot(self, request: Request, restored: Saved | None = None) -> None:
        if request.path is None:
            return
        position = request.num_computed
        if room := self.prefix_cache.save(request.path, request.keys, request.pages, position, request.state_position):
            if restored:
                room.arrays = restored.arrays
            else:
                self._due.snapshots.append((request.own_slot, room))
            self._holdings_changed = True
        if position in request.branches:
            self.prefix_cache.expect_branch(request.path)

    # Recording

    def record(self, work: Work, outcome: Outcome) -> None:
        active = {each.number: each for each in self.active}
        if self._disk and not outcome.loss:
            self._disk.saver.write_copied()
        if outcome.unsaved:
            self.prefix_cache.forget(outcome.unsaved)
        for number, step in enumerate(outcome.steps):
            ran_on = outcome.ran_on.union(*outcome.steps[number + 1 :])
            for request, result in ((active.get(each), result) for each, result in step.items()):
                if isinstance(request, Generation) and not request.done:
                    self._record_step(request, result, ran_on=request.number in ran_on)
        waits_for_host = work.decode and not outcome.steps
        self._steps_before_chunk = 0 if waits_for_host else max(0, self._steps_before_chunk - len(outcome.steps))
        for number, error in outcome.errors.items():
            if number in active:
                self._finish(active[number], "error", error)
        if outcome.loss:
            self.abandon(self.active, outcome.loss)
        if work.chunk and not (request := active[work.chunk.request]).done:
            self._record_chunk(request, outcome.passes)
        if work.task and not (request := active[work.task.request]).done:
            request.result = (outcome.task_result,)
            self._finish(request, "length")

    def _record_chunk(self, request: Request, passes: list[Pass]) -> None:
        with self._own_errors(request):
            request.record_chunk(passes)
        if request.done:
            return
        if self._disk and request.path:
            new = range(request.num_offered, request.num_computed)
            self._disk.saver.add_pages(request.keys, request.pages, new, len(request.tokens))
            request.num_offered = new.stop
        is_near_end = request.num_computed > self._reading_end(request) - self._limits.chunk
        if is_near_end or request.num_computed in request.branches:  # the last whole chunk serves another question
            self._save_snapshot(request)
        if not self._has_read_prompt(request):
            self._steps_before_chunk = _STEPS_PER_CHUNK
        elif not isinstance(request, Generation):
            self._finish(request, "length")

    def _record_step(self, request: Generation, result: StepResult, *, ran_on: bool) -> None:
        self._age(self.waiting.copy(), request, self._limits.window)
        with self._own_errors(request):
            request.record_step(result)
        if request.end_reason and not request.done:
            # Only the host sees a stop string, so a step queued meanwhile may have moved the state past it.
            if not (request.end_reason == "stop_string" and ran_on):
                self._save_snapshot(request)
            self._finish(request, request.end_reason)

    @contextlib.contextmanager
    def _own_errors(self, request: Request) -> Iterator[None]:
        """For work on the host, which the user's own functions are part of."""
        try:
            yield
        except BaseException as error:
            self._finish(request, "error", error)

    def _finish(self, request: Request, reason: EndReason, error: BaseException | None = None) -> None:
        if request.done:
            return
        (self.waiting if request.slot is None else self.active).remove(request)
        if not request.parked:
            self.pool.unpin(request.pages)
        for page in request.pages:
            page.has_writer = False
        self.pool.release(request.pages)
        if request.path:
            self.prefix_cache.end(request.path)
        if request.path and self._disk:
            self._disk.saver.add_path(request.keys, request.path)
        request.pages, request.path, request.restore, self._holdings_changed = [], None, None, True
        try:
            request.finish(reason, error)
        except BaseException:
            logger.exception("on_event failed at the end of a request")

    def abandon(self, requests: Sequence[Request], error: BaseException) -> None:
        """After an error that leaves no page or snapshot to be trusted. `requests` must include the active ones."""
        for request in list(requests):
            self._finish(request, "error", error)
        self.forget_all()
