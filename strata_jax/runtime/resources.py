"""What one place holds, in its own process: the weights of its roles, its pool, and its ends of the mailboxes."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_kernels.expert_cache import Pool, RamLevel, giving_way
from pallas_kernels.mailbox import Mailbox, Port
from pallas_kernels.simt import Implementation, Mapped, Stacked
from strata_jax.checkpoint import Checkpoint, Tensor
from strata_jax.decoding.proposers import MtpProposer
from strata_jax.decoding.state import Held
from strata_jax.errors import StrataError
from strata_jax.model import Decoder, DraftHead, Layer, Loader
from strata_jax.model.transfer import send, zeros_on
from strata_jax.model.weights import distinct
from strata_jax.options import LoadOptions
from strata_jax.placement import cuda
from strata_jax.placement.accounting import step_workspace
from strata_jax.placement.allocator import claim, keeping_free
from strata_jax.placement.arena import HostArena
from strata_jax.placement.devices import Capability
from strata_jax.placement.expert_profile import Order
from strata_jax.placement.host_memory import HostMemory, by_address, first_row
from strata_jax.placement.plan import Place, Plan, adapts_width, draft_module, stage_module
from strata_jax.placement.pool_filling import CachedLayer, pool_array, with_cache
from strata_jax.placement.prepared_experts import LayerSource
from strata_jax.placement.shared_array import SharedAddress
from strata_jax.placement.workspace import GPU_RUNTIME
from strata_jax.progress import reading
from strata_jax.runtime.pictures import PictureEncoder
from strata_jax.runtime.programs import Programs, program
from strata_jax.runtime.roles import Drafter, Sampler, Stage

logger = logging.getLogger(__name__)


def _write_back(level: RamLevel, pool: Pool, arena: Mapped, lost: jax.Array, *, implementation: Implementation) -> Any:
    """The level comes apart from the pool, as it alone is donated."""
    return giving_way.write_back(pool.with_cache(ram=level), arena, lost, implementation=implementation)


# On a full card, the only free memory is a step's workspace. A new array of the state could land in its middle and
# split it. So even an array that is made anew, without reading the old one, must take the old one's place.
_in_place = functools.partial(program, donate=(0,), keep_unused=True)
lend_program = _in_place(giving_way.lend, static=("implementation",))
write_back_program = _in_place(_write_back, static=("implementation",))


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
        self._loader = Loader(lambda size: self._on_read(size), self._host.array, compact=bool(self._pool.lent_above))
        self._on_read: Callable[[int], None]
        self._weights: list[Decoder | DraftHead] = []
        self.cached_layers: dict[int, CachedLayer] = {}
        self._mailboxes: list[Mailbox] = []
        self._can_take_back = True
        layout = self._pool.arena
        self._arena = HostArena(checkpoint.config, plan, layout, self._host, self.device) if layout else None

    # Roles

    def _load[T: (Decoder, DraftHead)](self, module: T, tensors: Mapping[str, Tensor], name: str) -> T:
        def cached_layers(module: T) -> list[Layer]:
            layers = module.layers if isinstance(module, Decoder) else [module.layer]
            return [layer for layer in layers if layer.ffn.cache_layer is not None]

        counts = [layer.ffn.experts.data.shape[0] for layer in cached_layers(module)]
        if self._arena:
            self._leave_on_disk(cached_layers(module), tensors)
        total = sum(tensor.nbytes for each in distinct(module) for tensor in each.tensors)
        with reading(name, total) as self._on_read:
            module = self._loader.load(module, self.device)
        if (module if isinstance(module, DraftHead) else module.layers[0]).implementation == "cuda":
            by_address(module, self._host.holds, first_row)
        for layer, count in zip(cached_layers(module), counts, strict=True):
            cached = CachedLayer(layer.ffn.experts.data, count, layer.implementation)
            self.cached_layers[int(layer.ffn.cache_layer)] = cached
        self._weights.append(module)
        return module

    def _leave_on_disk(self, layers: list[Layer], tensors: Mapping[str, Tensor]) -> None:
        assert self._arena and self._plan.expert_folder
        sources = [LayerSource(int(layer.ffn.cache_layer), layer.ffn.experts.data, tensors) for layer in layers]
        for layer, arena in zip(layers, self._arena.add_layers(self._plan.expert_folder, sources), strict=True):
            layer.ffn.experts.weight.set_value(arena)

    def load_stage(self, number: int) -> Stage:
        pending = stage_module(self._checkpoint, self._plan, self._plan.stages[number])
        decoder = self._load(pending, self._checkpoint.tensors, "loading")
        return Stage(self.device, decoder, self._plan.shape, invariant=self._plan.invariant)

    def load_drafter(self, options: LoadOptions) -> Drafter:
        assert self._checkpoint.draft is not None
        pending = draft_module(self._checkpoint, self._plan)
        head = self._load(pending, self._checkpoint.draft.tensors, "loading the draft head")
        proposer = MtpProposer(head, options.spec - 1, options.spec_min_p, adapts_width(options, self._plan))
        return Drafter(self.device, proposer, self._plan.shape, one_scan=options.draft_chain_batch)

    def load_encoder(self) -> PictureEncoder:
        return PictureEncoder(self._checkpoint, self._plan, self.device)

    def make_sampler(self) -> Sampler:
        return Sampler(self.device, self._plan.shape)

    # The pool

    def empty_pool(self) -> Held[Pool]:
        """With only its first array."""
        layout, policy = self._pool.layout, self._plan.expert_policy
        fills_the_device = bool(self._pool.lent_above)
        room = step_workspace(self._checkpoint, self._plan, self._pool) if fills_the_device else 0
        with keeping_free(self.device, room):
            pool = Pool(Stacked((pool_array(layout, 0, self.device).block_until_ready(),)), layout)
        if self._pool.cached and policy:
            pool = with_cache(pool, self.cached_layers, self._plan.cache_layers, policy, self._order, self._arena)
        return Held(pool)

    @property
    def _implementation(self) -> Implementation:
        return next(iter(self.cached_layers.values())).implementation

    def _write_back(self, held: Held[Pool], lost: jax.Array | np.ndarray, arrays: int) -> None:
        """The slots that are `lost` lie in the pool's first so many arrays."""
        assert self._arena is not None
        pool = dataclasses.replace(held.value, memory=Stacked(held.value.memory.parts[:arrays]))
        level, others = pool.cache.ram, pool.with_cache(ram=None)
        level, _ = write_back_program(level, others, self._arena.memory, lost, implementation=self._implementation)
        held.value = held.value.with_cache(ram=level)

    def yield_slots(self, held: Held[Pool], frames: frozenset[int]) -> None:
        """To the pages in these frames, before they are written. The slots under the others serve again."""
        under_pages = held.value.layout.slots_under(frames)
        if self._arena:
            self._write_back(held, under_pages, arrays=1)
        cache = _in_place(giving_way.yield_to_pages)(held.value.cache, under_pages)
        held.value = dataclasses.replace(held.value, cache=cache)

    def keep_arrays(self, held: Held[Pool], count: int) -> None:
        """Free the pool's later arrays for a prompt, or take them back, with their slots empty.

        Each needs its memory back in one piece, so nothing of a prompt may then be left on the device.
        """
        while len(held.value.memory.parts) > count:
            if self._arena:
                self._write_back(held, program(giving_way.lost_by_loan)(held.value), len(held.value.memory.parts))
            *staying, last = held.value.memory.parts
            smaller = dataclasses.replace(held.value, memory=Stacked(tuple(staying)))
            held.value = jax.block_until_ready(lend_program(smaller, last, implementation=self._implementation))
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

    def desk_address(self) -> SharedAddress | None:
        """Of the `Desk` at which its programs ask for experts from disk, if they do."""
        return self._arena.desk.address if self._arena else None

    def disk_failure(self) -> StrataError:
        assert self._arena is not None
        return self._arena.failure()

    # Mailboxes and hand-offs

    def _port(self, address: SharedAddress) -> Port:
        mailbox = Mailbox(address.open())
        self._mailboxes.append(mailbox)
        if self._kernels:
            return Port(self._host.expose(mailbox.memory, self.device), kernels=True)
        return Port(jax.device_put(np.int32(mailbox.number), self.device), kernels=False)

    def open_port(self, address: SharedAddress) -> Programs:
        """A role whose weights are a port to this mailbox."""
        return Programs(self.device, self._port(address))

    def open_ports(self, addresses: Sequence[SharedAddress]) -> Programs:
        """Likewise, a tuple of ports."""
        return Programs(self.device, tuple(map(self._port, addresses)))

    def new_token(self) -> jax.Array:
        """For `mailbox.post` and `mailbox.receive`."""
        return zeros_on(self.device, jax.ShapeDtypeStruct((1,), np.int32))

    def flush(self) -> None:
        if self.device.platform == "gpu":
            cuda.flush(self.device.local_hardware_id)

    def put[T](self, tree: T) -> T:
        return send(tree, self.device)

    def close(self, state: object) -> None:
        """The arrays are deleted outright, since a traceback that a notebook keeps may still refer to them."""
        for leaf in jax.tree.leaves((self._weights, state)):
            if isinstance(leaf, jax.Array) and not leaf.is_deleted() and self._loader.owns(leaf):
                leaf.delete()
        if self._arena:
            self._arena.close()
        self._host.close()
