"""Does the scheduler's work on the devices, and turns their errors into the ends of requests."""

import contextlib
import logging
import traceback
from collections.abc import Iterable, Iterator
from concurrent import futures

from strata_jax.checkpoint import Checkpoint
from strata_jax.errors import StrataError
from strata_jax.options import LoadOptions
from strata_jax.placement.plan import Plan
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.lookahead import Lookahead
from strata_jax.runtime.memory import Memory
from strata_jax.runtime.ngram_table import NgramReader
from strata_jax.runtime.pictures import Pictures
from strata_jax.runtime.prompts import Prompts
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.steps import Steps
from strata_jax.runtime.work import Outcome, Work

logger = logging.getLogger(__name__)


def out_of_memory(error: BaseException) -> StrataError | None:
    """What to tell the user, if this is XLA's failure to allocate."""
    if not isinstance(error, RuntimeError) or "RESOURCE_EXHAUSTED" not in str(error):
        return None
    return StrataError(f"the device ran out of memory; lower --vram-limit or --prefill. {str(error).splitlines()[0]}")


class Runner:
    """For one thread at a time, which calls `submit` and then `result`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        plan: Plan,
        options: LoadOptions,
        deployment: Deployment,
        host_threads: futures.Executor,
        *,
        end_tokens: tuple[int, ...],
        fill_batched: bool,
    ) -> None:
        self.plan, self.deployment, config = plan, deployment, checkpoint.config
        on_disk = checkpoint.tensors["per_layer_token_embd"] if plan.ngram_table == "disk" else None
        self._table = NgramReader(config.ngram, on_disk)
        self.pictures: Pictures | None = None
        if plan.sees:  # before the pool takes the device's room
            encoder = deployment.resources[plan.stages[0].place].make(Resources.load_encoder)
            self.pictures = Pictures(encoder, plan, config.width)
        self.memory = Memory(plan, deployment)
        self.steps = Steps(config, plan, options, deployment, self.memory, self._table, end_tokens)
        self.lookahead = Lookahead(self.steps, options, host_threads)
        fill = {"fill_batched": fill_batched, "fill_overlaps": options.draft_prefill_parallel}
        self.prompts = Prompts(plan, deployment, self.memory, self._table, self.pictures, **fill)
        self._work, self._outcome = Work(), Outcome()

    def submit(self, work: Work) -> None:
        """Steps and chunks are only queued. Copies to and from RAM are waited for."""
        self._work, self._outcome = work, Outcome()
        if not work.decode:
            with self._errors_end(self.lookahead.requests_in_flight):
                self.lookahead.stop(self._outcome)
        with self._errors_end(wish.request for wish in work.decode):
            if work.decode:
                self.prepare_steps()
            self.lookahead.submit(work, self._outcome)
        if work.stops_steps and not self._outcome.loss:
            self._between_steps(work)

    def result(self) -> Outcome:
        """Waits for the next step, if that was the work."""
        work, outcome = self._work, self._outcome
        if work.decode and not outcome.errors:
            with self._errors_end(wish.request for wish in work.decode):
                self.lookahead.next_step(work, outcome)
        outcome.ran_on = self.lookahead.requests_in_flight
        self._work, self._outcome = Work(), Outcome()
        return outcome

    def prepare_steps(self) -> None:
        """The expert cache takes back what prompts have borrowed."""
        self.prompts.let_go()
        self.memory.lend(0)

    def _between_steps(self, work: Work) -> None:
        memory, outcome = self.memory, self._outcome
        with self._errors_end((), loses_all=True):
            in_use, written = work.frames_in_use, {to for _, to in work.page_copies if isinstance(to, int)}
            if in_use is not None:  # first, as the experts under a frame may go back to RAM
                memory.yield_slots(in_use | written)
            memory.copy_pages(work.page_copies)
            if in_use is not None and not written <= in_use:  # a frame was written and is free again
                memory.yield_slots(in_use)
            for slot, frames in work.tables.items():
                memory.write_table(slot, frames)
        for slot, snapshot in work.snapshots:
            with self._errors_end(()):
                outcome.unsaved.append(snapshot)
                memory.save(slot, snapshot)
                outcome.unsaved.pop()
        with self._errors_end((), loses_all=True):
            memory.to_ram(work.snapshot_to_ram)
        for admission in work.admissions:
            with self._errors_end([admission.request]):
                if admission.attachment:
                    self.prompts.let_go()
                memory.admit(admission)
        for start in work.starts:
            with self._errors_end([start.request]):
                memory.start(start)
        if work.chunk and not (outcome.loss or work.chunk.request in outcome.errors):
            with self._errors_end([work.chunk.request]):
                outcome.passes = self.prompts.read(work.chunk)
        if work.task and not outcome.loss:
            with self._errors_end([work.task.request]):
                outcome.task_result = work.task.run(self, work.task.slot)

    # Errors and the end

    @property
    def failure(self) -> StrataError | None:
        """Why nothing can run any more, if a worker has ended or a file that is read while running has failed."""
        ended = next((each.ended for each in self.deployment.processes if each.ended), None)
        return ended or self._table.failure or self.deployment.transfers.disk_reads.failure

    @contextlib.contextmanager
    def _errors_end(self, requests: Iterable[int], *, loses_all: bool = False) -> Iterator[None]:
        """An error ends these requests alone, unless it took state that others share."""
        try:
            yield
        except Exception as error:
            cause = self.failure or out_of_memory(error) or error
            self._outcome.errors |= (ended := dict.fromkeys(requests, cause))
            # Logged as text: a kept record would otherwise keep the traceback, and so the model, in memory.
            if loses_all or not self._survived():
                logger.error("the decoding state was lost, so every running request ends: %s", str(cause))
                self._outcome.loss = cause
                traceback.clear_frames(error.__traceback__)  # they hold the old pool, whose room the new one needs
                self._start_afresh()
            elif not ended:
                logger.warning("a snapshot was not saved for reuse: %s", str(cause))

    def _survived(self) -> bool:
        self.prompts.let_go()
        try:
            self.lookahead.stop(self._outcome)
            self.deployment.transfers.check()
            return self.steps.queue_is_intact() and self.memory.is_intact()
        except Exception:
            return False

    def _start_afresh(self) -> None:
        self.prompts.let_go()
        self.lookahead.forget_steps()
        self.steps.abort()
        self.deployment.transfers.reset()
        with contextlib.suppress(StrataError):  # a worker has ended, which every later use will say
            for process in self.deployment.processes:
                process.recover()
            self.deployment.transfers.check()
            self.memory.reset()
            self.steps.start_afresh()
        self.steps.drop_all()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # whatever has failed was reported to the request that met it
            self.steps.pause()
            self.deployment.transfers.wait(self.memory.state)
        self.steps.abort()
        self.prompts.let_go()
        self.deployment.close(self.memory.give_up())
