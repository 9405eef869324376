"""The model on its devices. It owns the one `DecodeState`, and offers prefill, decode, snapshot and restore."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterRows
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.decoding.stage import Activations, Batch, ModelOutput
from strata_jax.decoding.state import MOST_DRAFTS, DecodeState, DraftTokens, Routing, SequenceState, StageState
from strata_jax.decoding.step import NO_USER_CODE, SAMPLER, StepConfig, stage_role
from strata_jax.decoding.taps import StageTaps
from strata_jax.errors import StrataError
from strata_jax.model import Residual
from strata_jax.placement.plan import Plan
from strata_jax.placement.workspace import KV_BLOCK
from strata_jax.runtime import messages, snapshots
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.executors import HOST_LINK, Fused, Launched, Staged, StepFormat, Timed
from strata_jax.runtime.messages import SlotResult, SlotWork
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.places import Place, Placed, ThisProcess, is_ready
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.roles import Drafter, Ratings, Sampler, Stage
from strata_jax.runtime.site import Site
from strata_jax.runtime.step_queue import Device, StepProgram, StepQueue

_FUSED_LOOKAHEAD = 16  # steps: enough to outlast the sending of the next launch, on the fastest card
DECODE_REACH = (_FUSED_LOOKAHEAD + 1) * TILE  # past the known tokens: what queued steps and their drafts can write
_MASK_PATIENCE_SECONDS = 4e-3  # about one step, which is all that a slow grammar may cost the others

type RoleArrays = list[Any]  # for each stage, and then for the drafter


@dataclass(frozen=True)
class RunnerOptions:
    end_tokens: tuple[int, ...]
    suffix_match: int
    one_scan: bool  # for the drafts; otherwise the host waits for each
    fill_batched: bool  # the drafter's K/V for a chunk in one pass; otherwise window by window
    fill_overlaps: bool  # with the model's next chunk
    disk_table: Tensor | None
    adapts_width: bool  # the host chooses each step's rows from the last one's drafts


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


class CacheTraffic(NamedTuple):
    hits: int = 0
    misses: int = 0
    bytes_moved: int = 0


class PendingStep(NamedTuple):
    number: int
    format: StepFormat
    first_rows: dict[int, int]  # by slot
    captured: dict[str, np.ndarray]
    host_waits: int
    draft_seconds: float


class StepResult(NamedTuple):
    slots: dict[int, SlotResult]
    traffic: CacheTraffic
    host_waits: int
    draft_seconds: float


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
        self._format = functools.cache(self._step_format)
        device = Device(self._launch, self._is_idle, self._wait_for_launches, self._transfers.check)
        self._queue = StepQueue(self._format(plan.window_rows, True), device)
        ports = deployment.sampler_site.make(Site.open_ports, [self._queue.inbox.address, self._queue.outbox.address])
        mask_port = deployment.sampler_site.make(Site.open_port, self._queue.masks.address)
        self._port_roles = ports, mask_port
        roles = deployment.roles | {HOST_LINK: ports, SAMPLER: mask_port}
        self._staged, self._timed = Staged(roles, self._transfers), Timed(roles, self._transfers)
        local = [place for place in deployment.places if isinstance(place, ThisProcess)]
        self._fused = Fused(roles) if local == deployment.places[:1] == deployment.places else None
        # A device without kernels waits for a mailbox in Python, and may hold up the thread that launched it.
        self.queues_ahead = options.one_scan and all(each.capability.kernels for each in (*local, ports.place))
        on_kernels = plan.arithmetic.implementation == "cuda"
        self.fuses = self._fused is not None and self.queues_ahead and on_kernels
        self.profiling = False  # a trace would show one pass of a loop, and no part by itself
        self._expert_bytes = np.concatenate([each.ask(Stage.expert_bytes) for each in deployment.stages])
        self.adapts_width = options.adapts_width
        self._inputs_follow_outputs = self.table.on_disk or self.adapts_width
        self._chunks_in_flight: collections.deque[Residual] = collections.deque()
        self._reset()

    def _reset(self) -> None:
        deployment = self.deployment
        for role in self._port_roles:
            role.ask(Programs.forget_outputs)
        self.state = DecodeState(
            sequences=deployment.sampler.call(Sampler.empty_state),
            stages=tuple(each.call(Stage.empty_state) for each in deployment.stages),
            drafter=deployment.drafter.call(Drafter.empty_state) if deployment.drafter else None,
        )
        self._token = deployment.sampler_site.call(Site.new_token)
        self._hooked_slots: set[int] = set()
        self._counted = np.zeros((2, self.config.layers), np.int32)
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

    @property
    def in_one_loop(self) -> bool:
        return self.fuses and not self.profiling

    @property
    def lookahead(self) -> int:
        """How many steps are worth queueing before the first one's output is read."""
        if not self.queues_ahead or self._inputs_follow_outputs:
            return 1
        return _FUSED_LOOKAHEAD if self.in_one_loop else 2

    def _step_format(self, rows: int, head_drafts: bool) -> StepFormat:
        config = StepConfig(
            rows=rows,
            head_drafts=head_drafts,
            suffix_match=self._options.suffix_match,
            lookback=self.table.lookback,
            end_tokens=self._options.end_tokens,
        )
        return messages.step_format(config, self.config, self.plan.shape.slots, self.table)

    def _launch(self, program: StepProgram) -> None:
        attachment = program.attachment
        state = self.state._replace(own_proposer=attachment.proposer_states if attachment else None)
        user = attachment.code if attachment else NO_USER_CODE
        state, self._token = program.executor.launch(Launched(state, self._token), program.format, user)
        self.state = state._replace(own_proposer=None)
        if attachment:
            attachment.proposer_states = state.own_proposer

    def _is_idle(self) -> bool:
        return self.deployment.sampler.place.ask(is_ready, self._token)

    def _wait_for_launches(self) -> None:
        self._transfers.wait(self._token)

    def queue_step(
        self, window: Sequence[tuple[SlotWork, int]], rows: int, *, head_drafts: bool, timed: bool = False
    ) -> PendingStep:
        """`window` has each request's work and first row, among `rows` rows. Their attachments are equal."""
        self._close_workspace()
        drafter = self.deployment.drafter
        attachment = next((work.attachment for work, _ in window), None)
        own_proposer = attachment is not None and attachment.code.propose is not None
        captures = attachment is not None and bool(attachment.points.capture)  # the host then fetches after each step
        format = self._format(rows, head_drafts or drafter is None or own_proposer)
        timed = timed and (drafter is not None or own_proposer)
        fused = self._fused if self.in_one_loop and not captures else None
        staged = self._timed if timed else self._staged
        executor = fused if fused and not timed else staged
        masks = [work.masks for work, _ in window if work.masks]
        # A staged step that is launched for nothing costs a whole step, so only one that needs the host is sent early.
        needs_host = self._inputs_follow_outputs or bool(masks) or any(work.own_drafts for work, _ in window)
        ahead = self.queues_ahead and not timed and not captures and (executor is fused or needs_host)
        inputs = messages.write_inputs(format, window, self.table)
        number = self._queue.put(StepProgram(executor, format, attachment), inputs, needs_masks=bool(masks))
        if masks and not any(work.masks_follow for work, _ in window):
            if ahead and not all(each.done() for each in masks):
                self._queue.launch(ahead=True)  # the layers run while the grammars work
            self._post_masks(number, format, window)
        self._queue.launch(ahead=ahead)
        captured = jax.tree.map(np.array, self.fetch(staged.captured)) if captures else {}
        waits = 1 + 2 * timed + (drafter.ask(Drafter.take_waits) if drafter and not self._options.one_scan else 0)
        first_rows = {work.slot: first_row for work, first_row in window}
        return PendingStep(number, format, first_rows, captured, waits, self._timed.draft_seconds if timed else 0.0)

    def _post_masks(self, number: int, format: StepFormat, window: Sequence[tuple[SlotWork, int]]) -> None:
        futures.wait([work.masks for work, _ in window if work.masks], _MASK_PATIENCE_SECONDS)
        self._queue.post_masks(number, messages.write_masks(format, window, number))

    def supply_masks(self, step: PendingStep, work: SlotWork) -> None:
        """For a step that was queued with `masks_follow`, once the step before it is recorded."""
        self._post_masks(step.number, step.format, [(work, step.first_rows[work.slot])])

    def decode(self, batch: Sequence[SlotWork], *, head_drafts: bool, timed: bool) -> list[PendingStep]:
        """Queue a step for each request, in as few windows as hold them."""
        windows: list[list[tuple[SlotWork, int]]] = []
        used: list[int] = []
        for attachment in dict.fromkeys(work.attachment for work in batch):
            for number, work in enumerate(each for each in batch if each.attachment == attachment):
                if number == 0 or used[-1] + work.max_rows > self.plan.window_rows:
                    windows.append([])
                    used.append(0)
                windows[-1].append((work, used[-1]))
                used[-1] += work.max_rows
        return [
            self.queue_step(
                window, TILE if rows <= TILE else self.plan.window_rows, head_drafts=head_drafts, timed=timed
            )
            for window, rows in zip(windows, used, strict=True)
        ]

    def _count_traffic(self, routing: Routing | None) -> CacheTraffic:
        if routing is None:
            return CacheTraffic()
        before, self._counted = self._counted, np.array([routing.cache_hits, routing.cache_misses])
        hits, misses = self._counted - before
        return CacheTraffic(int(hits.sum()), int(misses.sum()), int(misses @ self._expert_bytes))

    def collect(self, step: PendingStep) -> StepResult | None:
        """Wait for a step. None if it did not run, as there was a pause or its requests had ended."""
        words = self._queue.take(step.number)
        if words is None:
            return None
        output = step.format.output.view(words)
        slots = {
            slot: messages.read_slot(output, step.captured, slot, first_row)
            for slot, first_row in step.first_rows.items()
        }
        return StepResult(slots, self._count_traffic(output.routing), step.host_waits, step.draft_seconds)

    def pause(self) -> None:
        self._queue.pause()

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
            x, state = self._staged(stage_role(number), stage.verify, self.state.stages[number], x, span.taps(number))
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
        """Why nothing can run any more, if a worker has ended."""
        return next((place.ended for place in self.deployment.places if place.ended), None)

    def _survived(self) -> bool:
        try:
            self.pause()
            self._transfers.check()
            owned = [(self.deployment.sampler, (self.state.sequences, self._token)), *self._caches()]
            return all(owner.place.ask(_is_intact, state) for owner, state in owned)
        except Exception:
            return False

    def repair(self) -> bool:
        """After an error: if it took state that all slots share, start afresh and say so."""
        self._chunks_in_flight.clear()
        if self._survived():
            return False
        self._queue.inbox.close()
        self._transfers.reset()
        with contextlib.suppress(StrataError):  # a worker has ended, which every later use will say
            for place in self.deployment.places:
                place.recover()
            self._transfers.check()
            del self.state  # first, so that there is room for the new
            self._reset()
            self.wait((self.state, self._token))  # and so for the launches before them
        self._queue.reset()
        return True

    def close(self) -> None:
        with contextlib.suppress(Exception):  # whatever has failed was reported to the request that met it
            self.pause()
            self.wait(self.state)
        self._queue.inbox.close()
        self._chunks_in_flight.clear()
        self.deployment.close(getattr(self, "state", None))
