"""The host's side of a decode step: lay out a window, choose an executor, queue the step and read its output."""

import functools
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.decoding.state import DecodeState, Routing
from strata_jax.decoding.step import NO_USER_CODE, SAMPLER, StepConfig
from strata_jax.placement.plan import Plan
from strata_jax.runtime import messages
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.executors import HOST_LINK, Fused, Launched, Staged, StepFormat, Timed
from strata_jax.runtime.messages import SlotResult, SlotWork
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.places import ThisProcess, is_ready
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.roles import Drafter, Stage
from strata_jax.runtime.site import Site
from strata_jax.runtime.step_queue import Device, StepProgram, StepQueue

_FUSED_LOOKAHEAD = 16  # steps: enough to outlast the sending of the next launch, on the fastest card
DECODE_REACH = (_FUSED_LOOKAHEAD + 1) * TILE  # past the known tokens: what queued steps and their drafts can write
_MASK_PATIENCE_SECONDS = 4e-3  # about one step, which is all that a slow grammar may cost the others


@dataclass(frozen=True)
class RunnerOptions:
    end_tokens: tuple[int, ...]
    suffix_match: int
    one_scan: bool  # for the drafts; otherwise the host waits for each
    fill_batched: bool  # the drafter's K/V for a chunk in one pass; otherwise window by window
    fill_overlaps: bool  # with the model's next chunk
    disk_table: Tensor | None
    adapts_width: bool  # the host chooses each step's rows from the last one's drafts


class Window(NamedTuple):
    members: list[tuple[SlotWork, int]]  # each request's work and first row. Their attachments are equal.
    rows: int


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


class StateOwner(Protocol):
    state: DecodeState


def into_windows(batch: Sequence[SlotWork], most_rows: int) -> list[Window]:
    """As few as hold the requests. A window has one tile of rows, or `most_rows`."""
    windows: list[list[tuple[SlotWork, int]]] = []
    used: list[int] = []
    for attachment in dict.fromkeys(work.attachment for work in batch):
        for number, work in enumerate(each for each in batch if each.attachment == attachment):
            if number == 0 or used[-1] + work.max_rows > most_rows:
                windows.append([])
                used.append(0)
            windows[-1].append((work, used[-1]))
            used[-1] += work.max_rows
    return [Window(each, TILE if rows <= TILE else most_rows) for each, rows in zip(windows, used, strict=True)]


class Steps:
    """Each launch replaces its owner's state. The owner must `pause` them before it uses that state itself."""

    def __init__(
        self,
        owner: StateOwner,
        config: ModelConfig,
        plan: Plan,
        deployment: Deployment,
        table: NgramReader,
        options: RunnerOptions,
    ) -> None:
        self._owner, self._config, self._plan, self._options = owner, config, plan, options
        self._deployment, self._transfers, self._table = deployment, deployment.transfers, table
        self._format = functools.cache(self._step_format)
        device = Device(self._launch, self._is_idle, self._wait_for_launches, self._transfers.check)
        self._queue = StepQueue(self._format(plan.window_rows, True), device)

        ports = deployment.sampler_site.make(Site.open_ports, [self._queue.inbox.address, self._queue.outbox.address])
        mask_port = deployment.sampler_site.make(Site.open_port, self._queue.masks.address)
        self._port_roles = ports, mask_port
        roles = deployment.roles | {HOST_LINK: ports, SAMPLER: mask_port}
        self.staged, self._timed = Staged(roles, self._transfers), Timed(roles, self._transfers)
        local = [place for place in deployment.places if isinstance(place, ThisProcess)]
        self._fused = Fused(roles) if local == deployment.places[:1] == deployment.places else None

        # A device without kernels waits for a mailbox in Python, and may hold up the thread that launched it.
        self.queues_ahead = options.one_scan and all(each.capability.kernels for each in (*local, ports.place))
        on_kernels = plan.arithmetic.implementation == "cuda"
        self.fuses = self._fused is not None and self.queues_ahead and on_kernels
        self.profiling = False  # a trace would show one pass of a loop, and no part by itself
        self.adapts_width = options.adapts_width
        self._inputs_follow_outputs = table.on_disk or self.adapts_width
        self._expert_bytes = np.concatenate([each.ask(Stage.expert_bytes) for each in deployment.stages])

    def start_afresh(self) -> None:
        """Whenever the owner makes an empty state."""
        for role in self._port_roles:
            role.ask(Programs.forget_outputs)
        self.token = self._deployment.sampler_site.call(Site.new_token)  # ready once all launches have ended
        self._counted = np.zeros((2, self._config.layers), np.int32)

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
            lookback=self._table.lookback,
            end_tokens=self._options.end_tokens,
        )
        return messages.step_format(config, self._config, self._plan.shape.slots, self._table)

    def _launch(self, program: StepProgram) -> None:
        attachment = program.attachment
        state = self._owner.state._replace(own_proposer=attachment.proposer_states if attachment else None)
        user = attachment.code if attachment else NO_USER_CODE
        state, self.token = program.executor.launch(Launched(state, self.token), program.format, user)
        self._owner.state = state._replace(own_proposer=None)
        if attachment:
            attachment.proposer_states = state.own_proposer

    def _is_idle(self) -> bool:
        return self._deployment.sampler.place.ask(is_ready, self.token)

    def _wait_for_launches(self) -> None:
        self._transfers.wait(self.token)

    def queue(self, window: Window, *, head_drafts: bool, timed: bool) -> PendingStep:
        drafter, members = self._deployment.drafter, window.members
        attachment = next((work.attachment for work, _ in members), None)
        own_proposer = attachment is not None and attachment.code.propose is not None
        captures = attachment is not None and bool(attachment.points.capture)  # the host then fetches after each step
        format = self._format(window.rows, head_drafts or drafter is None or own_proposer)
        timed = timed and (drafter is not None or own_proposer)
        fused = self._fused if self.in_one_loop and not captures else None
        staged = self._timed if timed else self.staged
        executor = fused if fused and not timed else staged
        masks = [work.masks for work, _ in members if work.masks]
        # A staged step that is launched for nothing costs a whole step, so only one that needs the host is sent early.
        needs_host = self._inputs_follow_outputs or bool(masks) or any(work.own_drafts for work, _ in members)
        ahead = self.queues_ahead and not timed and not captures and (executor is fused or needs_host)
        inputs = messages.write_inputs(format, members, self._table)
        number = self._queue.put(StepProgram(executor, format, attachment), inputs, needs_masks=bool(masks))
        if masks and not any(work.masks_follow for work, _ in members):
            if ahead and not all(each.done() for each in masks):
                self._queue.launch(ahead=True)  # the layers run while the grammars work
            self._post_masks(number, format, members)
        self._queue.launch(ahead=ahead)
        captured = jax.tree.map(np.array, self._transfers.fetch(staged.captured)) if captures else {}
        waits = 1 + 2 * timed + (drafter.ask(Drafter.take_waits) if drafter and not self._options.one_scan else 0)
        first_rows = {work.slot: first_row for work, first_row in members}
        return PendingStep(number, format, first_rows, captured, waits, self._timed.draft_seconds if timed else 0.0)

    def _post_masks(self, number: int, format: StepFormat, members: Sequence[tuple[SlotWork, int]]) -> None:
        futures.wait([work.masks for work, _ in members if work.masks], _MASK_PATIENCE_SECONDS)
        self._queue.post_masks(number, messages.write_masks(format, members, number))

    def supply_masks(self, step: PendingStep, work: SlotWork) -> None:
        """For a step that was queued with `masks_follow`, once the step before it is recorded."""
        self._post_masks(step.number, step.format, [(work, step.first_rows[work.slot])])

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

    def abort(self) -> None:
        """End the waits of launches for their inputs, without waiting for the device."""
        self._queue.inbox.close()

    def drop_all(self) -> None:
        """After `abort`, once no launch is running."""
        self._queue.reset()
