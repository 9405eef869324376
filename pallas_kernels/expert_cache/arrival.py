"""A window's missed experts, on their way from host RAM or from the disk into the pool."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.expert_cache import asking
from pallas_kernels.expert_cache.copier import THREADS, THREADS_BESIDE, Copier
from pallas_kernels.expert_cache.copies import copy_reference
from pallas_kernels.simt import Implementation, Stacked


class _Written(NamedTuple):
    """The parts of an `Arrival` that are a kernel's state. The others are its inputs."""

    pool: Any
    has_arrived: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrival:
    """Some words of each missed expert. The first blocks of another kernel copy them."""

    host: Any
    pool: Any
    moves: Any  # as for `copy_experts`, with -1 in all rows after the last
    words: range = field(metadata={"static": True})
    swap: bool = field(default=False, metadata={"static": True})  # the evicted experts take these ones' slots in RAM
    awaited: asking.Awaited | None = None
    later_words: range = field(default=range(0), metadata={"static": True})  # that `following` has

    def following(self, pool: Stacked) -> "Arrival":
        """For the next kernel."""
        awaited = self.awaited and self.awaited._replace(has_arrived=None)
        return Arrival(self.host, pool, self.moves, self.later_words, self.swap, awaited)

    @property
    def written(self) -> _Written:
        return _Written(self.pool, self.awaited and self.awaited.has_arrived)

    def with_written(self, pool: Any = None, has_arrived: Any = None) -> "Arrival":
        return replace(self, pool=pool, awaited=self.awaited and self.awaited._replace(has_arrived=has_arrived))

    @staticmethod
    def blocks(warps: int) -> int:
        return math.ceil(THREADS_BESIDE / (warps * simt.WARP))

    def copy(self, warps: int) -> None:
        """Inside the kernel. While the disk reads, the link carries even the later words of the other experts."""
        copier = Copier(self.host, self.pool, self.moves, self.blocks(warps), warps * simt.WARP, self.swap)
        if not (awaited := self.awaited):
            copier.copy(self.words)
            return
        ready, has_late = simt.load_one(awaited.ready), simt.load_one(awaited.late) > 0
        waits = awaited.has_arrived is not None
        copier.copy(self.words, end=ready if waits else jnp.where(has_late, 0, ready))

        @simt.when(has_late)
        def _() -> None:
            if self.later_words:
                copier.copy(self.later_words, end=ready)
            if waits:
                asking.wait(awaited)
            copier.copy(self.words, first=ready, landing=awaited.landing)


def copy_alone(arrival: Arrival, *, implementation: Implementation) -> Stacked:
    """Whole experts, in a kernel that does nothing else. Returns the pool."""
    if implementation == "reference":
        return copy_reference(arrival.host, arrival.pool, arrival.moves, len(arrival.words), swap=arrival.swap)
    warps = THREADS // simt.WARP
    done = simt.launch(
        lambda memory: memory.arrival.with_written(*memory.written).copy(warps),
        "expert_fetch",
        implementation,
        blocks=arrival.blocks(warps),
        threads=THREADS,
        inputs={"arrival": arrival.with_written()},
        state={"written": arrival.written},
    )
    return done.written.pool
