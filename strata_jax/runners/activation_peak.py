"""The largest activation in a model's products. Activations are float16 there, and one past its range is clipped."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.matmul import watching_activations
from pallas_kernels.weights import Layout
from strata_jax import Engine

LIMIT = float(np.finfo(np.float16).max)


class Peak(NamedTuple):
    value: float
    matrix: tuple[int, int]  # the shape of the one that it was multiplied by

    @property
    def fits(self) -> bool:
        return self.value <= LIMIT

    def __str__(self) -> str:
        return (
            f"The largest activation is {self.value:,.1f}, into a {self.matrix[0]} x {self.matrix[1]} matrix."
            f" Anything past {LIMIT:,.0f}, float16's limit, is clipped: {'PASS' if self.fits else 'FAIL'}."
        )


def measure(model: str, load: Mapping[str, Any], ids: list[int]) -> Peak:
    """Read `ids` with the reference kernels, which see each activation before it is rounded."""
    peaks: list[Peak] = []

    def note(layout: Layout, value: Any) -> None:
        peaks.append(Peak(float(value), (layout.rows, layout.columns)))

    with watching_activations(note), Engine.load(model, **{**load, "kernels": "reference"}) as engine:
        engine.logits(ids)
    return max(peaks)
