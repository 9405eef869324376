"""What a request keeps of each position that the model reads for it: captured activations, and routed experts."""

from collections.abc import Mapping

import numpy as np


class Observations:
    def __init__(self, captured: Mapping[str, np.ndarray] | None = None, experts: np.ndarray | None = None) -> None:
        """From arrays without rows, for all that is to be kept."""
        self._captured = {name: [empty] for name, empty in (captured or {}).items()}
        self._experts = [] if experts is None else [experts]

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
