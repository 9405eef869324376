"""What a place holds if RAM cannot take all its experts: the arena, their prepared copy, and the reader between."""

import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pallas_kernels.desk import DESK_SHAPE, Read
from pallas_kernels.expert_cache import Arena, PoolLayout
from pallas_kernels.expert_cache.asking import PATIENCE_SECONDS
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.simt import Mapped
from strata_jax.checkpoint import ModelConfig
from strata_jax.errors import StrataError
from strata_jax.model.weights import Loader, Pending, Pieces
from strata_jax.placement.expert_reader import ExpertReader
from strata_jax.placement.host_memory import HostMemory, anonymous_memory
from strata_jax.placement.plan import Plan, landing_shape
from strata_jax.placement.prepared_experts import LayerSource, prepare
from strata_jax.placement.shared_array import SharedArray
from strata_jax.progress import reading

_CORES_TO_SPIN = 8  # for each arena, whose step readers then take four


def busy_poll_seconds(plan: Plan) -> float:
    """Between two looks of a busy reader. They spin unless that would leave few cores for anything else."""
    if plan.arithmetic.implementation != "cuda":
        return 1e-3  # a layer takes longer than this, and needs the cores that the readers would take
    arenas = sum(pool.arena is not None for pool in plan.pools)
    return 0 if len(os.sched_getaffinity(0)) >= _CORES_TO_SPIN * arenas else 1e-4


class HostArena:
    def __init__(self, config: ModelConfig, plan: Plan, layout: PoolLayout, host: HostMemory, device: Any) -> None:
        kernels, landing = plan.arithmetic.implementation == "cuda", landing_shape(config, plan, layout)
        self.layout, self._device = layout, device
        self._rows = anonymous_memory(layout.nbytes).view(np.uint32).reshape(-1, ROW_WORDS)
        self.desk, landing_memory = SharedArray(DESK_SHAPE), SharedArray(landing)
        self._landed = landing_memory.memory.view(np.uint32)
        self.memory: Mapped = host.mapped(self._rows, device, kernels=kernels)
        self._desk = host.mapped(self.desk.memory, device, kernels=kernels)
        self._landing = host.mapped(self._landed, device, kernels=kernels)
        self._reader = ExpertReader(self._rows, self.desk, landing_memory, busy_poll_seconds=busy_poll_seconds(plan))
        self.close = weakref.finalize(self, self._reader.close)

    def _convert(self, layers: list[Pending]) -> Iterator[Pieces]:
        total = sum(tensor.nbytes for layer in layers for tensor in layer.tensors)
        with reading("preparing experts", total) as on_read:
            loader = Loader(on_read)
            yield from (loader.pieces(layer, self._device) for layer in layers)

    def add_layers(self, folder: Path, sources: list[LayerSource]) -> list[Arena]:
        """What stands in for each one's experts."""
        self._reader.add_layers(prepare(folder, sources, self._convert))
        shapes: list[Any] = [source.experts.shape for source in sources]
        return [Arena(self.memory, self._desk, self._landing, shape) for shape in shapes]

    def pass_through(self, layer: int, experts: Sequence[int], words: int) -> list[int]:
        """While the arena is empty: read experts on their way to slots of `words`. Returns their rows here."""
        slots = self.layout.slots_for(words)
        rows = [slots.first_rows[0] + number * slots.rows for number in range(len(experts))]
        self._reader.read([Read(layer, expert, row) for expert, row in zip(experts, rows, strict=True)])
        return rows

    def failure(self) -> StrataError:
        """Why the desk is closed."""
        late = f"experts did not come from disk within {PATIENCE_SECONDS} s; load the model again"
        return self._reader.failure or StrataError(late)
