"""How requests change the model's programs: by hooks, captures, a drafter of their own, or leaving the adapter out."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from strata_jax.checkpoint import ModelConfig
from strata_jax.decoding import own_proposer
from strata_jax.decoding.own_proposer import Proposer
from strata_jax.decoding.proposers import DrafterRows
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.decoding.step import UserCode
from strata_jax.decoding.taps import trace_taps
from strata_jax.errors import StrataError
from strata_jax.model.points import Points
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.plan import Place, Plan
from strata_jax.runtime.programs import program


def _refuse_worker(place: Place, what: str) -> None:
    if place.in_worker:
        raise StrataError(
            f"{what} would run in the worker process of {place.device.name}, and a traced function cannot be sent "
            "there; load the model so that this process has that layer (see --layer-split and --device-processes)"
        )


class Attachment:
    """Requests with equal attachments share windows. Any other request's window is a program without this one's code.

    It is made on the caller's thread, so that a fault in a user's function is raised there. All else is the runner's.
    """

    def __init__(
        self, config: ModelConfig, plan: Plan, points: Points, proposer: Proposer[Any] | None, *, adapter: bool = True
    ) -> None:
        self.points, self.adapter, self._plan = points, adapter, plan
        self._places = plan.places[: len(plan.stages)]
        for stage, place in zip(plan.stages, self._places, strict=True):
            for number in stage.layers:
                if points.of_layer(number).hooks:
                    _refuse_worker(place, f"the hook in layer {number}")
        propose, self._first_state = None, None
        if proposer is not None:
            _refuse_worker(self._places[-1], "a drafter with start and propose, which follows the last layer,")
            propose, self._first_state = own_proposer.trace_proposer(proposer, config, plan.shape.capacity)
        self.code = UserCode(
            {n: trace_taps(config, points, each.layers, adapter=adapter) for n, each in enumerate(plan.stages)}, propose
        )
        self.proposer_states: Any = None  # with a leading axis of slots, on the last stage's device

    @property
    def has_functions(self) -> bool:
        return bool(self.points.hooks) or self.code.propose is not None

    @property
    def _identity(self) -> Hashable:
        return id(self) if self.has_functions else (self.points.capture, self.adapter)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attachment) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def enter(self, slot: int) -> None:
        """Put the functions' arrays on their devices, and start the slot's proposer."""
        devices = [None if each.in_worker else each.device.device for each in self._places]
        self.code = UserCode(
            taps={number: send(taps, devices[number]) for number, taps in self.code.taps.items()},
            propose=send(self.code.propose, devices[-1]),
        )
        if self.code.propose is None:
            return
        if self.proposer_states is None or any(each.is_deleted() for each in jax.tree.leaves(self.proposer_states)):
            slots = self._plan.shape.slots
            shapes = jax.tree.map(lambda one: jax.ShapeDtypeStruct((slots, *one.shape), one.dtype), self._first_state)
            self.proposer_states = zeros_on(devices[-1], shapes)
        write = program(own_proposer.write_slot, donate=(0,))
        self.proposer_states = write(self.proposer_states, np.int32(slot), send(self._first_state, devices[-1]))

    def read_chunk(self, rows: DrafterRows, slot: int, tokens: np.ndarray, sampling: SamplingParams) -> None:
        read = program(own_proposer.read_chunk, donate=(0,))
        self.proposer_states = read(self.proposer_states, self.code.propose, rows, np.int32(slot), tokens, sampling)
