"""Host RAM as a second cache, below a device's, for when the two together cannot hold all experts.

No expert is in both. One that the device misses changes places with the one that it evicts, so only a miss of this
level involves the host. The level's directory is on the device and works like the device's own, under the same policy.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache.directory import Directory
from pallas_kernels.expert_cache.layout import PoolLayout, Slots
from pallas_kernels.expert_cache.ranking import MOST_URGENT
from pallas_kernels.simt import Mapped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arena:
    """The level's memory, as one layer sees it. It stands in for an array of that layer's experts."""

    memory: Mapped  # rows like a pool's
    desk: Mapped
    landing: Mapped  # a row for each expert that one window can want from disk
    shape: tuple[int, int] = field(metadata={"static": True})  # the layer's experts, and the words of each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RamLevel:
    """Which experts the arena holds, and which are to go first."""

    directory: Directory
    urgency: Array
    layout: PoolLayout = field(metadata={"static": True})

    @classmethod
    def empty(cls, layers: int, experts: int, layout: PoolLayout) -> "RamLevel":
        urgency = jnp.full(layout.slots, MOST_URGENT, jnp.int32)
        return cls(Directory.empty(layers, experts, layout.slots), urgency, layout)

    def slots_below(self, on_device: Slots) -> Slots:
        return self.layout.slots_for(on_device.size.words)

    def with_new_owners(self, slots: Array, owners: Array, urgencies: Array) -> "RamLevel":
        """These slots, of which any may be -1 for none, lose their experts to others or become `EMPTY`."""
        old = self.directory
        is_slot, nowhere = slots >= 0, old.slot_of.size + len(old.owner)
        leaving = jnp.where(is_slot, old.owner[slots], -1)
        slot_of = old.slot_of.reshape(-1).at[jnp.where(leaving >= 0, leaving, nowhere)].set(-1, mode="drop")
        slot_of = slot_of.at[jnp.where(is_slot & (owners >= 0), owners, nowhere)].set(slots, mode="drop")
        slots = jnp.where(is_slot, slots, nowhere)
        owner = old.owner.at[slots].set(owners, mode="drop")
        directory = replace(old, slot_of=slot_of.reshape(old.slot_of.shape), owner=owner)
        return replace(self, directory=directory, urgency=self.urgency.at[slots].set(urgencies, mode="drop"))
