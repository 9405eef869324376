"""The stages and the drafter as one machine: it queues prompt chunks and rounds, and waits for nothing."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from pallas_kernels.rows import TILE, Rows
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.decoding import rounds, window
from strata_jax.decoding.drafter import Drafter, Entries
from strata_jax.decoding.programs import Parcel, Recycling, bind, program, zeros_on
from strata_jax.decoding.rounds import LONGEST_BURST, Drafting
from strata_jax.decoding.sampling import Needs, Settings
from strata_jax.decoding.stage import Stage, Verdict
from strata_jax.decoding.window import MOST_DRAFTS, Progress, Proposal
from strata_jax.model import Residual
from strata_jax.model.ngram import table_rows
from strata_jax.model.transfer import send


class Lane(NamedTuple):
    first: int
    width: int


class Queued(NamedTuple):
    reports: Parcel
    waits: int  # before the one for the reports
    draft_seconds: float


def _begin(progress: Progress, slot: Array, values: Progress) -> Progress:
    return jax.tree.map(lambda whole, one: whole.at[slot].set(one), progress, values)


_conclude_program = program(rounds.conclude, donate=(0,), static=("drafting",))
_begin_program = program(_begin, donate=(0,))
_with_drafts = program(window.with_drafts, donate=(0,))
_rows_of = program(Rows.of, static=("size", "chunk"))


def _hand_off[T](tree: T, source: Any, target: Any) -> T:
    """Peer access is never needed: without it the runtime copies through host memory."""
    if source == target:
        return tree
    with TraceAnnotation("hand_off"):
        return jax.device_put(tree if source.platform == target.platform else jax.device_get(tree), target)


class Pipeline:
    def __init__(
        self,
        config: ModelConfig,
        stages: Sequence[Stage],
        drafter: Drafter | None,
        drafting: Drafting,
        end_tokens: tuple[int, ...],
        disk_table: Tensor | None,
    ) -> None:
        """With a `disk_table`, the host gathers the n-gram rows, so it must know each window's tokens."""
        self.config, self.stages, self.drafter, self.drafting = config, list(stages), drafter, drafting
        self.end_tokens, self.disk_table = end_tokens, disk_table
        self.device, self.shape = stages[-1].device, stages[-1].shape
        self.holders: list[Stage | Drafter] = [*stages, *([drafter] if drafter else [])]
        self._lookback = config.ngram.size if config.ngram else 1
        self._settings = [Settings()] * self.shape.slots
        self._last_lanes: tuple[Any, Any] = (None, None)
        on_one_device = all(holder.device == self.device for holder in self.holders)
        self.can_burst = (
            len(stages) == 1 and stages[0].whole and on_one_device and disk_table is None and drafting.chain_batch
        )
        modules = stages[0].decoder, drafter and drafter.head
        self._burst = bind(rounds.burst, modules, donate=(1,), static=("recipe",), loop=True)
        self._counts = jax.device_put(list(np.arange(LONGEST_BURST + 1, dtype=np.int32)), self.device)
        self._reset()

    def _reset(self) -> None:
        self._open_window = Recycling(rounds.open_window, self.device, static=("size", "lookback"))
        self._commit = Recycling(rounds.commit, self.device, donate=(1,), static=("needs", "end_tokens"))
        slots, capacity, _ = self.shape
        shapes = [(slots, capacity), *[slots] * (len(Progress._fields) - 1)]
        self.progress = zeros_on(self.device, lambda: Progress(*(jnp.zeros(shape, jnp.int32) for shape in shapes)))

    def repair(self) -> bool:
        """After an error: if a failed program consumed state that was donated to it, start afresh and say so."""
        held = self.progress, [each.states for each in self.holders], [each.cache for each in self.stages]
        with contextlib.suppress(RuntimeError):
            if not any(leaf.is_deleted() for leaf in jax.tree.leaves(held)):
                jax.block_until_ready(held)
                return False
        del held
        self._reset()
        for holder in self.holders:
            holder.reset()
        return True

    def begin(
        self, slot: int, tokens: Sequence[int], position: int, settled: int, limit: int, settings: Settings
    ) -> None:
        """Hand a slot over to the rounds. They read the rest of `tokens`, from `position`, before they generate."""
        row = np.zeros(self.shape.capacity, np.int32)
        row[: len(tokens)] = tokens
        values = Progress(row, *np.array([len(tokens), 0, position, settled, limit], np.int32))
        self.progress = _begin_program(self.progress, np.int32(slot), values)
        self._settings[slot] = settings
        stacked = jax.tree.map(lambda *each: np.stack(each), *self._settings)
        devices = {self.device, self.holders[-1].device}
        self._placed_settings = {device: jax.device_put(stacked, device) for device in devices}

    def set_drafts(self, drafts: Mapping[int, Sequence[int]]) -> None:
        tokens, count = np.zeros((self.shape.slots, MOST_DRAFTS), np.int32), np.full(self.shape.slots, -1, np.int32)
        for slot, own in drafts.items():
            tokens[slot, : len(own)], count[slot] = own, len(own)
        self.progress = _with_drafts(self.progress, Proposal(tokens, None, count), count >= 0)

    def recent(self, tokens: Sequence[int], start: int, size: int) -> np.ndarray:
        """What `Embedding` takes for `size` rows from position `start`."""
        padded = np.full(size + self._lookback - 1, -1, np.int32)
        known = tokens[max(0, start - self._lookback + 1) : start + size]
        padded[max(0, self._lookback - 1 - start) :][: len(known)] = known
        return np.lib.stride_tricks.sliding_window_view(padded, self._lookback)[:, ::-1].copy()

    def _gather(self, recent: np.ndarray | None) -> np.ndarray | None:
        if self.disk_table is None:
            return None
        assert self.config.ngram is not None and recent is not None
        wanted = table_rows(recent, self.config.ngram)
        return self.disk_table.take(wanted.reshape(-1)).reshape(*wanted.shape, -1)

    def entries(self, slot: int, hidden: Array, tokens: Sequence[int], start: int, count: int) -> Entries:
        """The draft head's rows for the states from position `start`, on its device."""
        following, device = self.recent(tokens, start + 1, len(hidden))[:, 0].clip(0), self.holders[-1].device
        return Entries(_hand_off(hidden, self.device, device), following, *self._spans(slot, 0, count, start))

    def _spans(self, slot: int, *values: int) -> list[np.ndarray]:
        return [np.where(np.arange(self.shape.slots) == slot, value, 0).astype(np.int32) for value in values]

    def read(
        self, slot: int, tokens: Sequence[int], start: int, count: int, settled: int, size: int, *, chunk: bool
    ) -> Any:
        """Read `count` known tokens in `size` rows: as a chunk, to its `Residual`, or as a window, to its `Verdict`."""
        with TraceAnnotation("read_prompt"):
            first, recent = self.stages[0].device, self.recent(tokens, start, size)
            rows = _rows_of(size, *jax.device_put(self._spans(slot, 0, count, start, settled), first), chunk=chunk)
            carried: Any = jax.device_put(recent, first), rows, send(self._gather(recent), first)
            if not chunk:
                return self._verify(carried, first, with_picks=False)[0]
            for before, stage in zip([self.stages[0], *self.stages], self.stages, strict=False):
                carried, _ = stage.read(_hand_off(carried, before.device, stage.device))
            return carried[0]

    def hidden(self, residual: Residual) -> Array:
        return self.stages[-1].judge(residual, with_logits=False).hidden

    def fill_drafter(self, slot: int, residual: Residual, tokens: Sequence[int], start: int, count: int) -> None:
        if self.drafter is None:
            return
        entries = self.entries(slot, self.hidden(residual), tokens, start, count)
        if self.drafting.fill_batch:
            self.drafter.fill(entries, chunk=True)
        else:
            self.drafter.fill_by_window(entries)
        if self.drafter.device != self.device and not self.drafting.fill_overlaps:
            jax.block_until_ready(self.drafter.states)

    def _verify(self, carried: Any, device: Any, with_picks: bool) -> tuple[Verdict, list[Array]]:
        picked: list[Array] = []
        for stage in self.stages:
            with TraceAnnotation("verify"):
                if device != stage.device:
                    with TraceAnnotation("hand_off"):
                        carried = stage.land(carried)
                carried, picks = stage.verify(carried, with_picks)
            picked, device = picked + _hand_off(picks, stage.device, self.device), stage.device
        return carried, picked

    def _placed(self, lanes: Mapping[int, Lane]) -> Array:
        if lanes != self._last_lanes[0]:
            table = np.array([lanes.get(slot, (0, 0)) for slot in range(self.shape.slots)], np.int32).T
            self._last_lanes = dict(lanes), jax.device_put(table, self.device)
        return self._last_lanes[1]

    def _draft(self, entries: Entries) -> tuple[Any, int]:
        assert self.drafter is not None
        settings, steps = self._placed_settings[self.drafter.device], self.drafting.steps
        with TraceAnnotation("draft_chain"):
            if not self.drafting.chain_batch:
                return self.drafter.chain_by_step(entries, settings, steps, self.drafting.min_p)
            drafts = self.drafter.chain(entries, settings, steps)
        return _hand_off(drafts, self.drafter.device, self.device), 0

    def round(
        self,
        lanes: Mapping[int, Lane],
        size: int,
        needs: Needs,
        *,
        draft: bool,
        timed: bool = False,
        recent: np.ndarray | None = None,
        allowed: np.ndarray | None = None,
    ) -> Queued:
        """Queue one round of `size` rows. Unless it is to `draft`, the head only keeps up. `timed` waits around it."""
        assert size % TILE == 0
        settings = self._placed_settings[self.device]
        [(tokens, rows)] = self._open_window(self._placed(lanes), self.progress, size=size, lookback=self._lookback)
        gathered = self.stages[0].land(self._gather(recent)) if self.disk_table else None
        verdict, picked = self._verify((tokens, rows, gathered), self.device, needs.experts)
        with TraceAnnotation("commit"):
            (outcome, accepted), self.progress = self._commit(
                rows, self.progress, settings, verdict, allowed, needs=needs, end_tokens=self.end_tokens
            )
        drafts, waits, seconds = None, 0, 0.0
        if self.drafter:
            jax.block_until_ready(accepted if timed else None)
            began = time.perf_counter()
            entries = _hand_off(Entries(verdict.hidden, *accepted), self.device, self.drafter.device)
            if draft:
                drafts, waits = self._draft(entries)
            else:
                self.drafter.fill(entries, chunk=False)
            if timed:
                jax.block_until_ready((drafts, self.drafter.states))
                waits, seconds = waits + 2, time.perf_counter() - began
            if self.drafter.device.platform != self.device.platform:  # the host reads each hand-off
                waits += 2 if draft and self.drafting.chain_batch else 1
        traffic = [
            _hand_off(each.cache.directory.traffic, each.device, self.device) for each in self.stages if each.cache
        ]
        self.progress, report = _conclude_program(
            self.progress, settings, outcome, drafts, (traffic, picked), drafting=self.drafting
        )
        report.words.copy_to_host_async()
        return Queued(report, waits, seconds)

    def burst(self, lanes: Mapping[int, Lane], size: int, needs: Needs, *, draft: bool, count: int) -> Queued:
        """Queue up to `count` rounds as one program, if `can_burst`."""
        [stage], drafter = self.stages, self.drafter
        needs = needs._replace(noise=True)  # it costs little, and each recipe is a long compilation
        recipe = rounds.Recipe(size, self._lookback, needs, self.end_tokens, self.drafting, draft or not drafter)
        state = rounds.State(self.progress, stage.states, stage.cache, drafter.states[0] if drafter else None)
        with TraceAnnotation("burst"):
            state, reports = self._burst(
                state, self._placed(lanes), self._placed_settings[self.device], self._counts[count], recipe=recipe
            )
        self.progress, stage.states, stage.cache, own = state
        if drafter:
            drafter.states[0] = own
        reports.words.copy_to_host_async()
        return Queued(reports, 0, 0.0)
