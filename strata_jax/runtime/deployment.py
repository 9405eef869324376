"""Puts each role of a plan in its place, and starts the worker processes that some places need."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding.step import DRAFTER, OWN_PROPOSER, SEQUENCES, Role, stage_role
from strata_jax.options import LoadOptions
from strata_jax.placement.expert_profile import Order
from strata_jax.placement.plan import Location, Plan
from strata_jax.runtime.places import Place, Placed, ThisProcess
from strata_jax.runtime.roles import Drafter, Sampler, Stage
from strata_jax.runtime.site import Site
from strata_jax.runtime.transfers import Transfers
from strata_jax.runtime.worker import Worker

type OpenInWorker = Callable[[Location], Checkpoint]  # picklable; it prepares the worker and opens the model there


def _close(places: Sequence[Place]) -> None:
    for place in places:
        place.close()


class Deployment:
    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, plan: Plan, order: Order, open_in_worker: OpenInWorker
    ) -> None:
        budgets = dict(plan.budgets)
        # All workers start now, so that they import while this process loads.
        places: dict[Location, Place] = {
            location: Worker(location.device, budgets[location.device.name])
            if location.in_worker
            else ThisProcess(location.device)
            for location in dict.fromkeys(plan.locations)
        }
        self.places: list[Place] = list(places.values())
        self.end_workers = weakref.finalize(self, _close, self.places)
        sites: dict[Location, Placed[Site]] = {}

        def site_at(location: Location) -> Placed[Site]:
            if location not in sites:
                place, device, opened = places[location], location.device, checkpoint
                if location.in_worker:
                    device, opened = dataclasses.replace(device, index=0), place.make(open_in_worker, location)
                sites[location] = Placed(place, place.make(Site, device, opened, plan, location))
            return sites[location]

        try:
            self.stages: list[Placed[Stage]] = [
                site_at(plan.locations[number]).make(Site.load_stage, number, order)
                for number in range(len(plan.stages))
            ]
            self.drafter: Placed[Drafter] | None = None
            if plan.draft_device:
                self.drafter = site_at(plan.locations[-1]).make(Site.load_drafter, options)
            self.sampler_site = site_at(plan.locations[len(plan.stages) - 1])
            self.sampler: Placed[Sampler] = self.sampler_site.make(Site.make_sampler)
            self.sites = list(sites.values())
            self.transfers = Transfers(self.sites)
        except BaseException:
            self.end_workers()
            raise
        for place in self.places:
            if isinstance(place, Worker):
                place.on_failure = self.transfers.abort

    @property
    def roles(self) -> dict[Role, Placed[Any]]:
        stages: dict[Role, Placed[Any]] = {stage_role(number): stage for number, stage in enumerate(self.stages)}
        beside_logits: dict[Role, Placed[Any]] = {SEQUENCES: self.sampler, OWN_PROPOSER: self.sampler}
        return stages | beside_logits | ({DRAFTER: self.drafter} if self.drafter else {})

    def close(self, state: Any) -> None:
        self.transfers.abort()
        self.end_workers()
        for site in self.sites:
            if isinstance(site.place, ThisProcess):
                site.target.close(state)
