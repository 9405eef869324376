"""Reads known tokens into a slot, a chunk at a time."""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from pallas_kernels.rows import MOST_WINDOW_ROWS, TILE
from strata_jax.decoding import stage
from strata_jax.decoding.proposers import DrafterRows
from strata_jax.decoding.stage import Batch, ModelOutput
from strata_jax.decoding.state import DRAFTER, stage_role
from strata_jax.decoding.taps import StageTaps
from strata_jax.model import Residual
from strata_jax.placement.plan import Plan
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.executors import Staged
from strata_jax.runtime.memory import Memory
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.pictures import Encoded, Pictures, embeddings_of, rotary_of
from strata_jax.runtime.processes import Process
from strata_jax.runtime.roles import Drafter, Sampler, Stage
from strata_jax.runtime.work import Chunk, Pass


def _pieces(chunk: Chunk, size: int) -> Iterator[Chunk]:
    """As windows read them: the recurrent state lags by one."""
    for first in range(0, chunk.length, size):
        settled = chunk.start + first - size if first else chunk.state_position
        yield chunk._replace(start=chunk.start + first, length=min(size, chunk.length - first), state_position=settled)


def _taps(chunk: Chunk, stage: int) -> StageTaps | None:
    return chunk.attachment.code.taps[stage] if chunk.attachment else None


class Prompts:
    def __init__(
        self,
        plan: Plan,
        deployment: Deployment,
        memory: Memory,
        table: NgramReader,
        pictures: Pictures | None,
        *,
        fill_batched: bool,
        fill_overlaps: bool,
    ) -> None:
        """The drafter fills its K/V for a chunk in one pass or window by window, during the next chunk or before."""
        self._plan, self._deployment, self._transfers = plan, deployment, deployment.transfers
        self._memory, self._table, self._pictures = memory, table, pictures
        self._encoded: list[Encoded] = []  # the pictures of the chunk that is being read
        self._fill_batched, self._fill_overlaps = fill_batched, fill_overlaps
        self._staged = Staged(deployment.roles, deployment.transfers)
        self._in_flight: collections.deque[Residual] = collections.deque()  # one pass for each stage

    def let_go(self) -> None:
        """Of the last passes' arrays, whose memory the expert cache may want back."""
        self._in_flight.clear()

    def read(self, chunk: Chunk, encoded: list[Encoded] | None = None) -> list[Pass]:
        """`encoded` stands for the chunk's pictures while warming up."""
        self._encoded = encoded or (self._pictures.encoded(chunk, self.lend_to_encoder) if self._pictures else [])
        if chunk.window:
            return list(map(self._read_window, _pieces(chunk, chunk.window)))
        return list(map(self._read_pass, _pieces(chunk, TILE) if self._plan.prompts_in_windows else [chunk]))

    def _per_slot(self, slot: int, *values: int) -> np.ndarray:
        """int32[values, slots], with zeros for the other slots."""
        return np.outer(values, np.arange(self._plan.shape.slots) == slot).astype(np.int32)

    def _lend(self, rows: int) -> None:
        if not self._memory.is_lent_for(rows):
            self.let_go()
            self._memory.lend(rows)

    def lend_to_encoder(self, rows: int) -> None:
        self._transfers.wait(self._in_flight.pop() if self._in_flight else None)
        self.let_go()
        self._memory.lend(rows)

    def _load_batch(self, chunk: Chunk, rows: int, *, is_window: bool) -> Batch:
        recent = self._table.recent(chunk.tokens, chunk.start, rows)
        spans = self._per_slot(chunk.slot, 0, chunk.length, chunk.start, chunk.state_position)
        return self._deployment.stages[0].call(
            Stage.load_batch,
            recent,
            spans,
            chunk=not is_window,
            ngram_rows=self._table.gather(recent),
            rotary=rotary_of(chunk, rows) if self._pictures else None,
            pictures=embeddings_of(self._encoded, chunk.start, chunk.length, rows),
        )

    def _read_pass(self, chunk: Chunk) -> Pass:
        rows, is_window = self._plan.bucket(chunk.length), self._plan.prompts_in_windows
        self._lend(rows)
        if len(self._in_flight) == len(self._plan.stages):
            self._transfers.wait(self._in_flight.popleft())
        caches, captured = self._memory.state.caches, dict[str, Any]()
        with TraceAnnotation("read_prompt"):
            x: Any = self._load_batch(chunk, rows, is_window=is_window)
            for number, owner in enumerate(self._deployment.stages):
                x, role = self._transfers.move(x, owner.process, in_step=False), stage_role(number)
                x, caches[role] = owner.call(
                    Stage.prefill,
                    caches[role],
                    x,
                    _taps(chunk, number),
                    record=chunk.record,
                    is_warm_up=chunk.is_warm_up,
                )
                captured |= x.captured or {}
                x = x._replace(captured=None)
        self._in_flight.append(x.residual)
        if chunk.sampling is not None:
            self._fill_drafters(chunk, x.residual)
        experts = np.stack(self._transfers.fetch(x.chunk_experts), 1) if x.chunk_experts else None
        outputs = list(self._outputs(chunk, x.residual, rows)) if chunk.output else []
        settled = chunk.start if is_window else chunk.start + chunk.length
        if self._plan.reads_experts_from_disk:  # nothing may be kept of a pass in which a read has failed
            self._transfers.wait(x.residual)
        captured = self._transfers.fetch(captured)
        return Pass(chunk.length, settled, captured, experts, outputs, self._transfers.disk_reads.take())

    def _read_window(self, chunk: Chunk) -> Pass:
        self._lend(0)
        caches = self._memory.state.caches
        x: Any = self._load_batch(chunk, TILE, is_window=True)
        for role in caches.stages:
            x, caches[role] = self._staged(role, stage.verify, caches[role], x, _taps(chunk, role.number))
        outputs = [self._output(chunk, x)]
        return Pass(chunk.length, chunk.start, {}, None, outputs, self._transfers.disk_reads.take())

    def _following(self, chunk: Chunk, rows: int) -> Any:
        return self._table.recent(chunk.tokens, chunk.start + 1, rows)[:, 0].clip(0)

    def _drafter_rows(self, chunk: Chunk, hidden: Array, process: Process) -> DrafterRows:
        hidden = self._transfers.move(hidden, process, in_step=False)
        first, num_rows, start = self._per_slot(chunk.slot, 0, chunk.length, chunk.start)
        rows = hidden.shape[0]
        rotary = rotary_of(chunk, rows) if self._pictures else None
        pictures = embeddings_of(self._encoded, chunk.start + 1, chunk.length, rows)
        return DrafterRows(hidden, self._following(chunk, rows), first, num_rows, start, rotary, pictures)

    def _fill_drafters(self, chunk: Chunk, residual: Residual) -> None:
        """Show the pass to the draft head, and to a drafter of the request's own that runs inside the step."""
        drafter, last, caches = self._deployment.drafter, self._deployment.stages[-1], self._memory.state.caches
        if drafter:
            rows = self._drafter_rows(chunk, last.call(Stage.hidden, residual, adapter=chunk.adapter), drafter.process)
            fill = Drafter.fill if self._fill_batched else Drafter.fill_by_window
            caches[DRAFTER] = drafter.call(fill, caches[DRAFTER], rows)
            if drafter.process is not last.process and not self._fill_overlaps:
                self._transfers.wait(caches[DRAFTER])
        if chunk.attachment and chunk.attachment.code.propose is not None and chunk.sampling is not None:
            rows = self._drafter_rows(chunk, last.call(Stage.hidden, residual, adapter=chunk.adapter), last.process)
            rows = rows._replace(positions=None, pictures=None)  # it sees neither
            chunk.attachment.read_chunk(rows, chunk.slot, self._memory.padded(chunk.tokens), chunk.sampling)

    def _outputs(self, chunk: Chunk, residual: Residual, rows: int) -> Iterator[Any]:
        """The head takes a few rows at a time, since a whole chunk's logits would be gigabytes."""
        most = TILE if chunk.output == "draft logits" else MOST_WINDOW_ROWS
        for piece in _pieces(chunk, most):
            first = piece.start - chunk.start
            last = self._deployment.stages[-1]
            size = min(most, rows - first)
            output = last.call(Stage.compute_logits, residual, np.int32(first), size=size, adapter=chunk.adapter)
            yield self._output(piece, output)

    def _output(self, chunk: Chunk, output: ModelOutput) -> Any:
        """In NumPy, with a row for each of the chunk's tokens."""
        assert output.logits is not None
        if chunk.output == "ratings":
            following = self._following(chunk, output.hidden.shape[0])
            values: Any = self._deployment.sampler.ask(Sampler.rate, output.logits, following)
        elif chunk.output == "draft logits" and (drafter := self._deployment.drafter):
            caches, rows = self._memory.state.caches, self._drafter_rows(chunk, output.hidden, drafter.process)
            logits, caches[DRAFTER] = drafter.call(Drafter.logits, caches[DRAFTER], rows)
            values = drafter.ask(Drafter.over_whole_vocabulary, logits)
        else:
            values = self._transfers.fetch(output.logits.values)
        return jax.tree.map(lambda each: each[: chunk.length], values)
