"""The model on its devices. It owns the one `DecodeState`, and offers prefill, decode, snapshot and restore."""

import collections
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import ModelConfig
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterRows
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.decoding.stage import Activations, Batch, ModelOutput
from strata_jax.decoding.state import MOST_DRAFTS, DecodeState, DraftTokens, SequenceState, StageState
from strata_jax.decoding.step import stage_role
from strata_jax.decoding.taps import StageTaps
from strata_jax.errors import StrataError
from strata_jax.model import Residual
from strata_jax.placement.plan import Plan
from strata_jax.placement.workspace import KV_BLOCK
from strata_jax.runtime import snapshots
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.messages import SlotWork
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.places import Place, Placed
from strata_jax.runtime.roles import Drafter, Ratings, Sampler, Stage
from strata_jax.runtime.steps import PendingStep, RunnerOptions, Steps, Window, into_windows

type RoleArrays = list[Any]  # for each stage, and then for the drafter


class Span(NamedTuple):
    """Known tokens to read into a slot."""

    slot: int
    tokens: Sequence[int]  # the whole sequence
    start: int
    length: int
    state_position: int
    attachment: Attachment | None = None
    record: bool = False  # whether the routing is wanted

    def taps(self, stage: int) -> StageTaps | None:
        return self.attachment.code.taps[stage] if self.attachment else None


def _is_intact(state: Any) -> bool:
    """A program that fails may have consumed what was donated to it."""
    with contextlib.suppress(RuntimeError):
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
            jax.block_until_ready(state)
            return True
    return False


class ModelRunner:
    """For one thread at a time. `decode` only queues steps. All else that uses a device first pauses them."""

    def __init__(self, config: ModelConfig, plan: Plan, deployment: Deployment, options: RunnerOptions) -> None:
        self.config, self.plan, self.deployment, self._options = config, plan, deployment, options
        self._transfers = deployment.transfers
        self.table = NgramReader(config.ngram, options.disk_table)
        self.steps = Steps(self, config, plan, deployment, self.table, options)
        self._chunks_in_flight: collections.deque[Residual] = collections.deque()
        self._reset()

    def _reset(self) -> None:
        deployment = self.deployment
        self.state = DecodeState(
            sequences=deployment.sampler.call(Sampler.empty_state),
            stages=tuple(each.call(Stage.empty_state) for each in deployment.stages),
            drafter=deployment.drafter.call(Drafter.empty_state) if deployment.drafter else None,
        )
        self.steps.start_afresh()
        self._hooked_slots: set[int] = set()
        self._slots_are_lent = any(stage.lent_bytes for stage in self.plan.stages)

    def _caches(self) -> list[tuple[Placed[Any], StageState]]:
        """Each stage, and then the drafter, with its state."""
        owners = [*self.deployment.stages, self.deployment.drafter]
        states = [*self.state.stages, self.state.drafter]
        return [(owner, state) for owner, state in zip(owners, states, strict=True) if owner and state]

    def _set_stage(self, number: int, state: StageState) -> None:
        self.state = self.state._replace(stages=(*self.state.stages[:number], state, *self.state.stages[number + 1 :]))

    # An expert cache and the prompts' workspace take turns in the same memory.

    def _lenders(self) -> list[tuple[Placed[Stage], StageState]]:
        stages = zip(self.plan.stages, self.deployment.stages, self.state.stages, strict=True)
        return [(owner, state) for planned, owner, state in stages if planned.lent_bytes]

    def _open_workspace(self) -> None:
        self.pause()
        if not self._slots_are_lent:
            for owner, state in self._lenders():
                self._slots_are_lent = True
                owner.ask(Stage.lend_slots, state)

    def _close_workspace(self) -> None:
        self._chunks_in_flight.clear()
        if self._slots_are_lent:
            self.wait(self.state)  # until the last chunk's arrays are really free
            for owner, state in self._lenders():
                owner.ask(Stage.take_slots_back, state)
            self._slots_are_lent = False

    # A new request in a slot

    def clean(self, slot: int) -> None:
        """A hook may have left NaN in the slot's caches, and masking by a zero weight would keep it."""
        if slot in self._hooked_slots:
            self.pause()
            for owner, state in self._caches():
                owner.place.ask(snapshots.wipe, state, np.int32(slot))
            self._hooked_slots.remove(slot)

    def attach(self, slot: int, attachment: Attachment | None) -> None:
        """Once nothing that is in the slot is needed any more."""
        if attachment and attachment.has_functions:
            self.pause()
            self._close_workspace()  # its arrays must not lie where the expert cache will want its slots back
            attachment.enter(slot)
            if attachment.points.hooks:
                self._hooked_slots.add(slot)

    # Decoding

    def _padded(self, tokens: Sequence[int]) -> Any:
        return np.pad(np.array(tokens, np.int32), (0, self.plan.shape.capacity - len(tokens)))

    def begin(
        self,
        slot: int,
        tokens: Sequence[int],
        sampling: SamplingParams,
        *,
        num_computed: int,
        state_position: int,
        max_length: int,
    ) -> None:
        """Hand a slot over to the steps. The first reads the rest of `tokens`, which must fit one window."""
        self.pause()
        integer: Any = np.int32
        no_drafts: Any = np.zeros(MOST_DRAFTS, np.float32)
        values = SequenceState(
            tokens=self._padded(tokens),
            length=integer(len(tokens)),
            num_computed=integer(num_computed),
            state_position=integer(state_position),
            max_length=integer(max_length),
            drafts=DraftTokens(integer(no_drafts), no_drafts, integer(0), no_drafts),
            sampling=sampling,
        )
        sequences = self.deployment.sampler.call(Sampler.write_slot, self.state.sequences, integer(slot), values)
        self.state = self.state._replace(sequences=sequences)

    def decode(self, batch: Sequence[SlotWork], *, head_drafts: bool, timed: bool) -> list[PendingStep]:
        """Queue a step for each request, in as few windows as hold them. `steps.collect` gives the results."""
        windows = into_windows(batch, self.plan.window_rows)
        return [self.queue_step(window, head_drafts=head_drafts, timed=timed) for window in windows]

    def queue_step(self, window: Window, *, head_drafts: bool, timed: bool) -> PendingStep:
        self._close_workspace()
        return self.steps.queue(window, head_drafts=head_drafts, timed=timed)

    def pause(self) -> None:
        self.steps.pause()

    # Prefill

    def _per_slot(self, slot: int, *values: int) -> np.ndarray:
        """int32[values, slots], with zeros for the other slots."""
        return np.outer(values, np.arange(self.plan.shape.slots) == slot).astype(np.int32)

    def _load_batch(self, span: Span, rows: int, *, chunk: bool) -> Batch:
        self.pause()
        recent = self.table.recent(span.tokens, span.start, rows)
        spans = self._per_slot(span.slot, 0, span.length, span.start, span.state_position)
        return self.deployment.stages[0].call(Stage.load_batch, recent, spans, self.table.gather(recent), chunk=chunk)

    def prefill(self, span: Span, rows: int) -> Activations:
        """Read a chunk, padded to `rows` rows. One is in flight for each stage.

        Its residual stays in the last stage's place. Drop it before the next window, which may need its memory.
        """
        self._open_workspace()
        if len(self._chunks_in_flight) == len(self.plan.stages):
            self.wait(self._chunks_in_flight.popleft())
        with TraceAnnotation("read_prompt"):
            x: Any = self._load_batch(span, rows, chunk=not self.plan.prompts_in_windows)
            captured: dict[str, Any] = {}
            for number, owner in enumerate(self.deployment.stages):
                x, state = self._transfers.move(x, owner.place, in_step=False), self.state.stages[number]
                x, state = owner.call(Stage.prefill, state, x, span.taps(number), record=span.record)
                self._set_stage(number, state)
                captured |= x.captured or {}
                x = x._replace(captured=None)
            self._chunks_in_flight.append(x.residual)
            return x._replace(captured=captured)

    def _drafter_rows(self, span: Span, hidden: Array, place: Place) -> DrafterRows:
        following: Any = self.table.recent(span.tokens, span.start + 1, hidden.shape[0])[:, 0].clip(0)
        hidden = self._transfers.move(hidden, place, in_step=False)
        return DrafterRows(hidden, following, *self._per_slot(span.slot, 0, span.length, span.start))

    def fill_drafter(self, span: Span, residual: Residual) -> None:
        """Extend the draft head's cache, if there is one, by a chunk that `prefill` has read."""
        drafter, last = self.deployment.drafter, self.deployment.stages[-1]
        if drafter is None:
            return
        rows = self._drafter_rows(span, last.call(Stage.hidden, residual), drafter.place)
        fill = Drafter.fill if self._options.fill_batched else Drafter.fill_by_window
        self.state = self.state._replace(drafter=drafter.call(fill, self.state.drafter, rows))
        if drafter.place is not last.place and not self._options.fill_overlaps:
            self.wait(self.state.drafter)

    def fill_own_proposer(self, span: Span, residual: Residual, sampling: SamplingParams) -> None:
        """Likewise show the chunk to the request's own drafter, if that runs inside the step."""
        if span.attachment and span.attachment.code.propose is not None:
            last = self.deployment.stages[-1]
            rows = self._drafter_rows(span, last.call(Stage.hidden, residual), last.place)
            span.attachment.read_chunk(rows, span.slot, self._padded(span.tokens), sampling)

    def read_window(self, span: Span) -> ModelOutput:
        """Read up to eight tokens by a step's own programs. The output lasts until the next window."""
        self._close_workspace()
        x: Any = self._load_batch(span, TILE, chunk=False)
        for number in range(len(self.plan.stages)):
            state = self.state.stages[number]
            x, state = self.steps.staged(stage_role(number), stage.verify, state, x, span.taps(number))
            self._set_stage(number, state)
        return x

    def compute_logits(self, residual: Residual, first: int, rows: int) -> ModelOutput:
        """Of some rows of a chunk."""
        return self.deployment.stages[-1].call(Stage.compute_logits, residual, np.int32(first), size=rows)

    def draft_logits(self, span: Span, hidden: Array, *, chunk: bool) -> np.ndarray:
        """float32[span.length, vocab], with -inf for tokens that the head never drafts. It extends the head's cache."""
        drafter = self.deployment.drafter
        assert drafter is not None
        rows = self._drafter_rows(span, hidden, drafter.place)
        logits, state = drafter.call(Drafter.logits, self.state.drafter, rows, chunk=chunk)
        self.state = self.state._replace(drafter=state)
        token_map = drafter.ask(Drafter.token_map)
        whole = np.full((span.length, self.config.vocab), -np.inf, np.float32)
        whole[:, slice(None) if token_map is None else token_map] = self.fetch(logits)[: span.length]
        return whole

    def rate(self, span: Span, output: ModelOutput) -> Ratings:
        """In NumPy, for each row of `output`."""
        following = self.table.recent(span.tokens, span.start + 1, output.hidden.shape[0])[:, 0]
        return self.deployment.sampler.ask(Sampler.rate, output.logits, following)

    def fetch[T](self, tree: T) -> T:
        fetched = self._transfers.fetch(tree)
        self._transfers.check()
        return fetched

    def wait(self, tree: Any) -> None:
        self._transfers.wait(tree)

    # Snapshots

    def snapshot_recurrent(self, slot: int) -> RoleArrays:
        """Still on the devices, until `fetch`; unless it would lie in memory that the expert cache takes back."""
        self.pause()
        taken = [owner.place.call(snapshots.read_recurrent, state, np.int32(slot)) for owner, state in self._caches()]
        return self.fetch(taken) if self._slots_are_lent else taken

    def restore_recurrent(self, slot: int, recurrent: RoleArrays) -> None:
        self._open_workspace()
        for (owner, state), saved in zip(self._caches(), recurrent, strict=True):
            owner.place.ask(snapshots.write_recurrent, state, np.int32(slot), saved)

    def read_block(self, slot: int, index: int) -> RoleArrays:
        """Of K/V, on the devices. The plan has room for it only if it is fetched or written at once."""
        self.pause()
        where, blocks = (np.int32(slot), np.int32(index)), self.plan.shape.capacity // KV_BLOCK
        return [owner.place.call(snapshots.read_block, state, *where, blocks=blocks) for owner, state in self._caches()]

    def write_block(self, slot: int, index: int, block: RoleArrays) -> None:
        self.pause()
        where, blocks = (np.int32(slot), np.int32(index)), self.plan.shape.capacity // KV_BLOCK
        for (owner, state), words in zip(self._caches(), block, strict=True):
            owner.place.ask(snapshots.write_block, state, *where, words, blocks=blocks)

    def expert_uses(self) -> list[np.ndarray | None]:
        """For each stage with a cache, int32[layers, experts]: the windows that wanted each expert."""
        self.pause()
        stages = zip(self.deployment.stages, self.state.stages, strict=True)
        return [owner.ask(Stage.expert_uses, state) for owner, state in stages]

    # Errors and the end

    @property
    def failure(self) -> StrataError | None:
        """Why nothing can run any more, if a worker has ended or the n-gram table's file has changed."""
        return next((place.ended for place in self.deployment.places if place.ended), self.table.failure)

    def _survived(self) -> bool:
        try:
            self.pause()
            self._transfers.check()
            owned = [(self.deployment.sampler, (self.state.sequences, self.steps.token)), *self._caches()]
            return all(owner.place.ask(_is_intact, state) for owner, state in owned)
        except Exception:
            return False

    def repair(self) -> bool:
        """After an error: if it took state that all slots share, start afresh and say so."""
        self._chunks_in_flight.clear()
        if self._survived():
            return False
        self.steps.abort()
        self._transfers.reset()
        with contextlib.suppress(StrataError):  # a worker has ended, which every later use will say
            for place in self.deployment.places:
                place.recover()
            self._transfers.check()
            del self.state  # first, so that there is room for the new
            self._reset()
            self.wait((self.state, self.steps.token))  # and so for the launches before them
        self.steps.drop_all()
        return True

    def close(self) -> None:
        with contextlib.suppress(Exception):  # whatever has failed was reported to the request that met it
            self.pause()
            self.wait(self.state)
        self.steps.abort()
        self._chunks_in_flight.clear()
        self.deployment.close(getattr(self, "state", None))
