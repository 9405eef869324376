"""The host's side of a decode step: lay out a window, choose an executor, queue the step and read its output."""

import functools
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding import shortlist
from strata_jax.decoding.state import SAMPLER, DecodeState, Routing
from strata_jax.decoding.step import StepConfig
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import Plan, adapts_width
from strata_jax.runtime import messages
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.executors import HOST_LINK, Fused, Launched, Staged, StepFormat, Timed
from strata_jax.runtime.memory import Memory, is_intact
from strata_jax.runtime.messages import SlotWork
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.processes import ThisProcess
from strata_jax.runtime.programs import Programs, is_profiled
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.roles import Drafter
from strata_jax.runtime.step_queue import StepProgram, StepQueue
from strata_jax.runtime.work import CacheTraffic, StepResult

_FUSED_LOOKAHEAD = 16  # steps: enough to outlast the sending of the next launch, on the fastest card
DECODE_REACH = (_FUSED_LOOKAHEAD + 1) * TILE  # past the known tokens: what queued steps and their drafts can write
_MASK_PATIENCE_SECONDS = 4e-3  # about one step, which is all that a slow grammar may cost the others


class Window(NamedTuple):
    members: list[tuple[SlotWork, int]]  # each request's work and first row. Their attachments are equal.
    rows: int


class PendingStep(NamedTuple):
    number: int
    format: StepFormat
    window: Window
    captured: dict[str, np.ndarray]
    host_waits: int
    draft_seconds: float


def shortlisted_vocab(checkpoint: Checkpoint, options: LoadOptions) -> int:
    """`StepConfig.shortlist_of`. Requests that draft together get none, as it would tell each of the others."""
    vocab, draft = checkpoint.config.vocab, checkpoint.draft
    drafts_alone = options.batch == 1 or not options.batch_mtp
    is_large = draft is not None and draft.token_map is None and vocab >= shortlist.LEAST_VOCAB
    return vocab if options.draft_shortlist and drafts_alone and is_large else 0


def into_windows(batch: Sequence[SlotWork], most_rows: int) -> list[Window]:
    """As few as hold the requests. A window has one tile of rows, or `most_rows`."""
    windows: list[list[tuple[SlotWork, int]]] = []
    used: list[int] = []
    for attachment in dict.fromkeys(work.wish.attachment for work in batch):
        for number, work in enumerate(each for each in batch if each.wish.attachment == attachment):
            if number == 0 or used[-1] + work.max_rows > most_rows:
                windows.append([])
                used.append(0)
            windows[-1].append((work, used[-1]))
            used[-1] += work.max_rows
    return [Window(each, TILE if rows <= TILE else most_rows) for each, rows in zip(windows, used, strict=True)]


class Steps:
    """Each launch replaces `memory.state`. They must `pause` before anything else uses that."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        options: LoadOptions,
        deployment: Deployment,
        memory: Memory,
        table: NgramReader,
        end_tokens: tuple[int, ...],
    ) -> None:
        self._config, self._plan, self._options, self._end_tokens = checkpoint.config, plan, options, end_tokens
        self._shortlist_of = shortlisted_vocab(checkpoint, options)
        self._deployment, self._transfers, self._table = deployment, deployment.transfers, table
        self.adapts_width = adapts_width(options, plan)  # the host chooses each step's rows from the last one's drafts
        self._format = functools.cache(self._step_format)
        self._queue = StepQueue(self._format(plan.window_rows, True), deployment, memory)

        ports = deployment.beside_logits.make(
            Resources.open_ports, [self._queue.inbox.address, self._queue.outbox.address]
        )
        mask_port = deployment.beside_logits.make(Resources.open_port, self._queue.masks.address)
        self._port_roles = ports, mask_port
        roles = deployment.roles | {HOST_LINK: ports, SAMPLER: mask_port}
        self._staged, self._timed = Staged(roles, self._transfers), Timed(roles, self._transfers)
        local = [process for process in deployment.processes if isinstance(process, ThisProcess)]
        self._fused = Fused(roles) if local == deployment.processes[:1] == deployment.processes else None

        # A device without kernels waits for a mailbox in Python, and may hold up the thread that launched it.
        self.queues_ahead = options.draft_chain_batch and all(
            each.capability.kernels for each in (*local, ports.process)
        )
        on_kernels = plan.arithmetic.implementation == "cuda"
        self.fuses = self._fused is not None and self.queues_ahead and on_kernels
        self._inputs_follow_outputs = table.on_disk or self.adapts_width
        self._expert_bytes = np.sum([each.ask(Resources.expert_bytes) for each in deployment.resources.values()], 0)
        self._counted = np.zeros((plan.cache_layers, 2), np.int32)
        self.traffic = CacheTraffic()  # since loading

    def start_afresh(self) -> None:
        """After `abort`, with a new state."""
        for role in self._port_roles:
            role.ask(Programs.forget_outputs)
        self._counted[:] = 0
        self._queue.start_afresh()

    def queue_is_intact(self) -> bool:
        return self._deployment.sampler.process.ask(is_intact, self._queue.token)

    @property
    def in_one_loop(self) -> bool:
        return self.fuses and not is_profiled()  # a trace would show one pass of a loop, and no part by itself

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
            suffix_match=self._options.suffix_draft,
            lookback=self._table.lookback,
            end_tokens=self._end_tokens,
            shortlist_of=self._shortlist_of,
        )
        return messages.step_format(config, self._config, self._plan, self._table, adapts=self.adapts_width)

    def lower_loop(self, state: DecodeState, rows: int, *, head_drafts: bool) -> jax.stages.Lowered:
        """The fused executor's program for such windows."""
        assert self._fused is not None
        return self._fused.lower(Launched(state, self._queue.token), self._format(rows, head_drafts))

    def queue(self, batch: Sequence[SlotWork], *, head_drafts: bool) -> list[PendingStep]:
        """A step for each request. `collect` gives the results."""
        timed, windows = any(work.wish.timed for work in batch), into_windows(batch, self._plan.window_rows)
        return [self.queue_window(window, head_drafts=head_drafts, timed=timed) for window in windows]

    def queue_window(self, window: Window, *, head_drafts: bool, timed: bool) -> PendingStep:
        drafter, members = self._deployment.drafter, window.members
        attachment = next((work.wish.attachment for work, _ in members), None)
        own_proposer = attachment is not None and attachment.code.propose is not None
        captures = attachment is not None and bool(attachment.points.capture)  # the host then fetches after each step
        format = self._format(window.rows, head_drafts or drafter is None or own_proposer)
        timed = timed and (drafter is not None or own_proposer)
        fused = self._fused if self.in_one_loop and not captures else None
        staged = self._timed if timed else self._staged
        executor = fused if fused and not timed else staged
        masks = [work.masks for work, _ in members if work.masks]
        # A staged step that is launched for nothing costs a whole step, so only one that needs the host is sent early.
        needs_host = self._inputs_follow_outputs or bool(masks) or any(work.wish.make_drafts for work, _ in members)
        # In a trace XLA may use no graphs, and a launch would wait at its first branch for inputs that cannot come.
        can_wait = self.queues_ahead and not (timed or captures or is_profiled())
        ahead = can_wait and (executor is fused or needs_host)
        inputs = messages.write_inputs(format, members, self._table)
        number = self._queue.put(StepProgram(executor, format, attachment), inputs, needs_masks=bool(masks))
        if masks and not any(work.masks_follow for work, _ in members):
            if ahead and not all(each.done() for each in masks):
                self._queue.launch(ahead=True)  # the layers run while the grammars work
            self._post_masks(number, format, members)
        self._queue.launch(ahead=ahead)
        captured = jax.tree.map(np.array, self._transfers.fetch(staged.captured)) if captures else {}
        waits = (
            1 + 2 * timed + (drafter.ask(Drafter.take_waits) if drafter and not self._options.draft_chain_batch else 0)
        )
        return PendingStep(number, format, window, captured, waits, self._timed.draft_seconds if timed else 0.0)

    def _post_masks(self, number: int, format: StepFormat, members: Sequence[tuple[SlotWork, int]]) -> None:
        futures.wait([work.masks for work, _ in members if work.masks], _MASK_PATIENCE_SECONDS)
        self._queue.post_masks(number, messages.write_masks(format, members, number))

    def supply_masks(self, step: PendingStep, work: SlotWork) -> None:
        """For a step that was queued with `masks_follow`, once the step before it is recorded."""
        self._post_masks(step.number, step.format, [(work, first_row) for _, first_row in step.window.members])

    def _count_traffic(self, routing: Routing | None) -> CacheTraffic:
        if routing is None or routing.traffic is None:
            return CacheTraffic()
        before, self._counted = self._counted, np.array(routing.traffic)
        hits, misses = (self._counted - before).T
        disk_reads = self._transfers.disk_reads.take()
        new = CacheTraffic(int(hits.sum()), int(misses.sum()), int(misses @ self._expert_bytes), disk_reads)
        self.traffic = CacheTraffic(*map(sum, zip(self.traffic, new, strict=True)))
        return new

    def collect(self, step: PendingStep) -> dict[int, StepResult]:
        """Wait for a step. By request; empty if it did not run, as there was a pause or its requests had ended."""
        words = self._queue.take(step.number)
        if words is None:
            return {}
        output = step.format.output.view(words)
        costs: dict[str, Any] = {
            "traffic": self._count_traffic(output.routing),
            "host_waits": step.host_waits,
            "draft_seconds": step.draft_seconds,
        }
        return {
            work.wish.request: messages.read_slot(output, step.captured, work.wish.slot, first_row)._replace(**costs)
            for work, first_row in step.window.members
        }

    def pause(self) -> None:
        self._queue.pause()

    def abort(self) -> None:
        """End the waits of launches for their inputs, without waiting for the device."""
        self._queue.inbox.close()

    def drop_all(self) -> None:
        """After `abort`, once no launch is running."""
        self._queue.drop_steps()
