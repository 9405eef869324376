"""What one place holds, in its own process: the weights of its roles, its pool, and its ends of the mailboxes."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import jax
import numpy as np
from tqdm import tqdm

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import Pool
from pallas_kernels.mailbox import Mailbox, Port
from pallas_kernels.simt import Stacked
from strata_jax.checkpoint import Checkpoint
from strata_jax.decoding.proposers import MtpProposer
from strata_jax.decoding.state import Held
from strata_jax.model import Decoder, DraftHead, Layer, Loader
from strata_jax.model.transfer import send, zeros_on
from strata_jax.model.weights import distinct
from strata_jax.options import LoadOptions
from strata_jax.placement.allocator import claim
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_profile import Order
from strata_jax.placement.host_memory import HostMemory, by_address, first_row
from strata_jax.placement.plan import Place, Plan, adapts_width, draft_module, stage_module
from strata_jax.placement.pool_filling import CachedLayer, fixed_experts, pool_array, with_cache
from strata_jax.placement.workspace import GPU_RUNTIME
from strata_jax.runtime.programs import Programs, program
from strata_jax.runtime.roles import Drafter, Sampler, Stage
from strata_jax.runtime.shared_memory import MailboxAddress

logger = logging.getLogger(__name__)

lend_program = program(expert_cache.lend, donate=(0,), static=("implementation",))


class Resources:
    def __init__(self, capability: Capability, checkpoint: Checkpoint, plan: Plan, place: Place, order: Order) -> None:
        """`capability` has the device's index in this process. `order` is an expert profile's."""
        self.device, self._kernels = capability.device, capability.kernels
        self._checkpoint, self._plan, self._pool, self._order = checkpoint, plan, plan.pool_at(place), order
        self._host = HostMemory()
        planned, budget = plan.total(place.device.name), dict(plan.budgets)[place.device.name]
        has_device_alone = all(each == place or each.device != place.device for each in plan.places)
        if has_device_alone and 2 * planned > budget:  # below half, an allocator that doubles cannot run out
            claim(self.device, planned - GPU_RUNTIME)
        self._loader = Loader(self._advance, self._host.array, compact=bool(self._pool.lent_above))
        self._bar: tqdm
        self._weights: list[Decoder | DraftHead] = []
        self.cached_layers: dict[int, CachedLayer] = {}
        self._mailboxes: list[Mailbox] = []
        self._can_take_back = True

    # Roles

    def _advance(self, size: int) -> None:
        self._bar.update(min(size, self._bar.total - self._bar.n))

    def _load[T: (Decoder, DraftHead)](self, module: T, name: str) -> T:
        def cached_layers(module: T) -> list[Layer]:
            layers = module.layers if isinstance(module, Decoder) else [module.layer]
            return [layer for layer in layers if layer.ffn.cache_layer is not None]

        fixed_of = {}
        for layer in cached_layers(module):
            number, whole = int(layer.ffn.cache_layer), layer.ffn.experts.data
            fixed = fixed_experts(self._order, number, whole.shape[0], self._pool.fixed_experts)
            fixed_of[number] = (
                fixed,
                functools.partial(Loader().read, whole.pick(np.flatnonzero(fixed), on_host=False), self.device),
            )
            if fixed.any():
                layer.ffn.experts.weight.set_value(whole.pick(np.flatnonzero(~fixed), on_host=True))
        total = sum(tensor.nbytes for each in distinct(module) for tensor in each.tensors)
        with tqdm(total=total, desc=name, unit="B", unit_scale=True, delay=1, leave=False, disable=None) as self._bar:
            module = self._loader.load(module, self.device)
        if (module if isinstance(module, DraftHead) else module.layers[0]).implementation == "cuda":
            by_address(module, self._host.holds, first_row)
        for number, layer in zip(fixed_of, cached_layers(module), strict=True):
            self.cached_layers[number] = CachedLayer(layer.ffn.experts.data, *fixed_of[number], layer.implementation)
        self._weights.append(module)
        return module

    def load_stage(self, number: int) -> Stage:
        decoder = self._load(stage_module(self._checkpoint, self._plan, self._plan.stages[number]), "loading")
        return Stage(self.device, decoder, self._plan.shape, invariant=self._plan.invariant)

    def load_drafter(self, options: LoadOptions) -> Drafter:
        head = self._load(draft_module(self._checkpoint, self._plan), "loading the draft head")
        proposer = MtpProposer(head, options.spec - 1, options.spec_min_p, adapts_width(options, self._plan))
        return Drafter(self.device, proposer, self._plan.shape, one_scan=options.draft_chain_batch)

    def make_sampler(self) -> Sampler:
        return Sampler(self.device, self._plan.shape)

    # The pool

    def empty_pool(self) -> Held[Pool]:
        """With only its first array."""
        layout, policy = self._pool.layout, self._plan.expert_policy
        pool = Pool(Stacked((pool_array(layout, 0, self.device),)), layout)
        if self._pool.cached and policy:
            pool = with_cache(pool, self.cached_layers, self._plan.cache_layers, policy, self._order, self.device)
        return Held(pool)

    def keep_arrays(self, held: Held[Pool], count: int) -> None:
        """Free the pool's later arrays for a prompt, or take them back, with their slots empty.

        Each needs its memory back in one piece, so nothing of a prompt may then be left on the device.
        """
        while len(held.value.memory.parts) > count:
            *staying, last = held.value.memory.parts
            smaller = dataclasses.replace(held.value, memory=Stacked(tuple(staying)))
            how = next(iter(self.cached_layers.values())).implementation
            held.value = jax.block_until_ready(lend_program(smaller, last, implementation=how))
            last.delete()
        while self._can_take_back and len(parts := held.value.memory.parts) < count:
            try:
                array = pool_array(self._pool.layout, len(parts), self.device).block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                self._can_take_back = False  # XLA waits for seconds before each refusal
                logger.warning(
                    "%s has no room to take back the expert slots that prompts borrow, so decoding goes on without "
                    "them. If other arrays share the device, leave them room with --vram-limit",
                    self.device,
                )
            else:
                held.value = dataclasses.replace(held.value, memory=Stacked((*parts, array)))

    def expert_bytes(self) -> np.ndarray:
        """Of one expert of each layer; 0 for a layer that this pool does not cache."""
        words = {number: layer.host.shape[1] for number, layer in self.cached_layers.items()}
        return np.array([4 * words.get(number, 0) for number in range(self._plan.cache_layers)], np.int64)

    # Mailboxes and hand-offs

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

    def close(self, state: object) -> None:
        """The arrays are deleted outright, since a traceback that a notebook keeps may still refer to them."""
        for leaf in jax.tree.leaves((self._weights, state)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted() and self._loader.owns(leaf):
                leaf.delete()
        self._host.close()
