"""Puts each role of a plan in its place, and starts the worker processes that some places need."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding.state import DRAFTER, OWN_PROPOSER, SEQUENCES, Role, stage_role
from strata_jax.options import LoadOptions
from strata_jax.placement.expert_profile import Order
from strata_jax.placement.plan import Place, Plan
from strata_jax.runtime.processes import Placed, Process, ThisProcess
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.transfers import Transfers
from strata_jax.runtime.worker import Worker

type OpenInWorker = Callable[[Place], Checkpoint]  # picklable; it prepares the worker and opens the model there


def _close(processes: Iterable[Process]) -> None:
    for process in processes:
        process.close()


class Deployment:
    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, plan: Plan, order: Order, open_in_worker: OpenInWorker
    ) -> None:
        # All workers start now, so that they import while this process loads.
        processes: dict[Place, Process] = {
            place: Worker(place.device, dict(plan.budgets)[place.device.name])
            if place.in_worker
            else ThisProcess(place.device)
            for place in dict.fromkeys(plan.places)
        }
        self.processes = list(processes.values())
        self.end_workers = weakref.finalize(self, _close, self.processes)
        self.resources: dict[Place, Placed[Resources]] = {}

        def at(place: Place) -> Placed[Resources]:
            if place not in self.resources:
                process, device, opened = processes[place], place.device, checkpoint
                if place.in_worker:
                    device, opened = dataclasses.replace(device, index=0), process.make(open_in_worker, place)
                self.resources[place] = Placed(process, process.make(Resources, device, opened, plan, place, order))
            return self.resources[place]

        try:
            self.stages = [at(stage.place).make(Resources.load_stage, n) for n, stage in enumerate(plan.stages)]
            self.drafter = at(plan.places[-1]).make(Resources.load_drafter, options) if plan.draft_device else None
            self.beside_logits = at(plan.stages[-1].place)
            self.sampler = self.beside_logits.make(Resources.make_sampler)
            self.transfers = Transfers(list(self.resources.values()))
        except BaseException:
            self._close_places(None)  # a load with another plan may follow
            raise
        for process in self.processes:
            if isinstance(process, Worker):
                process.on_failure = self.transfers.abort
        self.with_layers: dict[Role, Placed[Any]] = {stage_role(n): stage for n, stage in enumerate(self.stages)}
        self.with_layers |= {DRAFTER: self.drafter} if self.drafter else {}
        self.roles: dict[Role, Placed[Any]] = self.with_layers | {SEQUENCES: self.sampler, OWN_PROPOSER: self.sampler}

    def close(self, state: object) -> None:
        self.transfers.abort()
        self._close_places(state)

    def _close_places(self, state: object) -> None:
        self.end_workers()
        for each in self.resources.values():
            if isinstance(each.process, ThisProcess):
                each.target.close(state)
