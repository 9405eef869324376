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
from strata_jax.placement.allocator import claim
from strata_jax.placement.cache_filling import fixed_experts, new_cache
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_profile import Order
from strata_jax.placement.host_memory import HostMemory
from strata_jax.placement.plan import Location, Plan, adapts_width, draft_module, stage_module
from strata_jax.placement.workspace import GPU_RUNTIME
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.roles import Drafter, Sampler, Stage
from strata_jax.runtime.shared_memory import MailboxAddress


class Site:
    def __init__(self, capability: Capability, checkpoint: Checkpoint, plan: Plan, location: Location) -> None:
        """`capability` has the device's index in this process."""
        self.device, self._kernels = capability.device, capability.kernels
        self._checkpoint, self._plan = checkpoint, plan
        self._host = HostMemory()
        planned, budget = plan.total(location.device.name), dict(plan.budgets)[location.device.name]
        has_device_alone = all(each == location or each.device != location.device for each in plan.locations)
        if has_device_alone and 2 * planned > budget:  # below half, a pool that doubles cannot run out
            claim(self.device, planned - GPU_RUNTIME)
        lends = any(stage.lent_bytes for stage in plan.stages_at(location))
        self._loader = Loader(self._advance, self._host.array, compact=lends)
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
        decoder = stage_module(self._checkpoint, self._plan, planned)
        if planned.cache is None:
            decoder = self._load(decoder, "loading")
            return Stage(self.device, decoder, self._plan.shape, None, invariant=self._plan.invariant)
        assert self._checkpoint.config.moe is not None and self._plan.expert_policy is not None
        order = [(layer - planned.layers.start, expert) for layer, expert in order if layer in planned.layers]
        fixed = fixed_experts(order, len(planned.layers), self._checkpoint.config.moe.experts, planned.fixed_experts)
        whole = [layer.ffn.experts.data for layer in decoder.layers]
        for layer, pending, own in zip(decoder.layers, whole, fixed, strict=True):
            if own.any():
                in_ram = pending.pick(np.flatnonzero(~own), on_host=True)
                layer.ffn.experts.weight.set_value(in_ram)
        decoder = self._load(decoder, "loading")

        def read_fixed(layer: int) -> jax.Array:
            return Loader().read(whole[layer].pick(np.flatnonzero(fixed[layer]), on_host=False), self.device)

        cache = functools.partial(
            new_cache, decoder, planned.cache, self._plan.expert_policy, order, fixed, read_fixed, self.device
        )
        return Stage(self.device, decoder, self._plan.shape, cache, invariant=self._plan.invariant)

    def load_drafter(self, options: LoadOptions) -> Drafter:
        head = self._load(draft_module(self._checkpoint, self._plan), "loading the draft head")
        proposer = MtpProposer(head, options.spec - 1, options.spec_min_p, adapts_width(options, self._plan))
        return Drafter(self.device, proposer, self._plan.shape, one_scan=options.draft_chain_batch)

    def make_sampler(self) -> Sampler:
        return Sampler(self.device, self._plan.shape)

    def _port(self, address: MailboxAddress) -> Port:
        mailbox = address.open()
        self._mailboxes.append(mailbox)
        if self._kernels:
            return Port(self._host.expose(mailbox.memory, self.device), kernels=True)
        return Port(jax.device_put(np.int32(mailbox.number), self.device), kernels=False)

    def open_port(self, address: MailboxAddress) -> Programs:
        """A role whose weights are a port to this mailbox."""
        return Programs(self.device, self._port(address))

    def open_ports(self, addresses: Sequence[MailboxAddress]) -> Programs:
        """Likewise, a tuple of ports."""
        return Programs(self.device, tuple(map(self._port, addresses)))

    def new_token(self) -> jax.Array:
        """For `mailbox.post` and `mailbox.receive`."""
        return zeros_on(self.device, jax.ShapeDtypeStruct((1,), np.int32))

    def put[T](self, tree: T) -> T:
        return send(tree, self.device)

    def close(self, state: Any) -> None:
        """The arrays are deleted outright, since a traceback that a notebook keeps may still refer to them."""
        for leaf in jax.tree.leaves((self._weights, state)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted() and self._loader.owns(leaf):
                leaf.delete()
        self._host.close()
