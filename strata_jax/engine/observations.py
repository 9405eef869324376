"""What a request keeps of each position that the model reads for it: captured activations, and routed experts."""

from collections.abc import Iterable, Mapping

import numpy as np

from strata_jax.checkpoint import ModelConfig
from strata_jax.model.points import point_shape, point_type


class Observations:
    def __init__(
        self, config: ModelConfig | None = None, capture: Iterable[str] = (), *, routing: bool = False
    ) -> None:
        """Without arguments it keeps nothing."""
        self._captured: dict[str, list[np.ndarray]] = {}
        self._experts: list[np.ndarray] = []
        if config is not None:
            self._captured = {name: [np.zeros((0, *point_shape(config, name)), point_type(name))] for name in capture}
            if routing and config.moe:
                self._experts = [np.zeros((0, config.layers, config.moe.used), np.int32)]

    @property
    def wants_experts(self) -> bool:
        return bool(self._experts)

    @property
    def wants_every_position(self) -> bool:
        return bool(self._captured or self._experts)

    def add(self, count: int, captured: Mapping[str, np.ndarray], experts: np.ndarray | None) -> None:
        """Keep the first `count` rows. The others are padding, or rejected drafts."""
        for name, parts in self._captured.items():
            parts.append(captured[name][:count].copy())
        if self._experts and experts is not None:
            self._experts.append(experts[:count].copy())

    def take_captured(self) -> dict[str, np.ndarray]:
        """Once, at the end. One point is joined at a time, as all together may be gigabytes."""
        return {name: np.concatenate(self._captured.pop(name)) for name in list(self._captured)}

    def experts(self) -> np.ndarray | None:
        """int32[positions, layers, experts of a token]."""
        return np.concatenate(self._experts) if self._experts else None
