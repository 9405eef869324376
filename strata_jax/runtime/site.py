"""Builds the roles of one place, in its own process, and owns what they hold."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from pallas_kernels.mailbox import Mailbox, Port
from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding.proposers import MtpProposer
from strata_jax.model import Loader
from strata_jax.model.transfer import send, zeros_on
from strata_jax.model.weights import distinct
from strata_jax.options import LoadOptions
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_profile import Order, new_cache
from strata_jax.placement.host_memory import HostMemory
from strata_jax.placement.plan import Plan, draft_module, stage_module
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.roles import Drafter, Sampler, Stage
from strata_jax.runtime.shared_memory import MailboxAddress


class Site:
    def __init__(self, capability: Capability, checkpoint: Checkpoint, plan: Plan) -> None:
        """`capability` has the device's index in this process."""
        self.device, self._kernels = capability.device, capability.kernels
        self._checkpoint, self._plan = checkpoint, plan
        self._host = HostMemory()
        self._loader = Loader(self._advance, self._host.array)
        self._bar: Any = None
        self._weights: list[Any] = []
        self._mailboxes: list[Mailbox] = []

    def _advance(self, size: int) -> None:
        self._bar.update(min(size, self._bar.total - self._bar.n))

    def _load[T](self, module: T, name: str) -> T:
        total = sum(tensor.nbytes for each in distinct(module) for tensor in each.tensors)
        self._bar = tqdm(total=total, desc=name, unit="B", unit_scale=True, delay=1, leave=False, disable=None)
        with self._bar:
            self._weights.append(self._loader.load(module, self.device))
        return self._weights[-1]

    def load_stage(self, number: int, order: Order) -> Stage:
        planned = self._plan.stages[number]
        decoder = self._load(stage_module(self._checkpoint, self._plan, planned), "loading")
        cache = functools.partial(new_cache, decoder, planned, order, self.device)
        return Stage(self.device, decoder, self._plan.shape, None if planned.cache_slots is None else cache)

    def load_drafter(self, options: LoadOptions) -> Drafter:
        head = self._load(draft_module(self._checkpoint, self._plan), "loading the draft head")
        proposer = MtpProposer(head, steps=options.spec - 1, min_p=options.spec_min_p)
        return Drafter(self.device, proposer, self._plan.shape, one_scan=options.draft_chain_batch)

    def make_sampler(self) -> Sampler:
        return Sampler(self.device, self._plan.shape)

    def open_ports(self, addresses: Sequence[MailboxAddress]) -> Programs:
        """A role whose weights are a tuple of ports, one to each of these mailboxes."""
        ports = []
        for address in addresses:
            mailbox = address.open()
            self._mailboxes.append(mailbox)
            if self._kernels:
                ports.append(Port(self._host.expose(mailbox.memory, self.device), kernels=True))
            else:
                ports.append(Port(jax.device_put(np.int32(mailbox.number), self.device), kernels=False))
        return Programs(self.device, tuple(ports))

    def new_token(self) -> jax.Array:
        """For `mailbox.post` and `mailbox.receive`."""
        return zeros_on(self.device, jax.ShapeDtypeStruct((1,), np.int32))

    def put[T](self, tree: T) -> T:
        return send(tree, self.device)

    def close(self, state: Any) -> None:
        """The arrays are deleted outright, since a traceback that a notebook keeps may still refer to them."""
        for leaf in jax.tree.leaves((self._weights, state)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                leaf.delete()
        self._host.close()
