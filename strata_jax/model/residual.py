"""The residual stream, and the way into each sublayer from it."""

from typing import NamedTuple

from flax import nnx
from jax import Array

from pallas_kernels.hyper import mix_streams
from pallas_kernels.residual import Update, add_norm
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.weights import Source


class Residual(NamedTuple):
    streams: Array  # float32[rows, streams, width]
    update: Update | None = None  # the last sublayer's output, which the next norm's launch adds


class Entry(nnx.Module):
    """RMS norm and, with hyper-connections, the mix of the streams into one input."""

    def __init__(self, config: ModelConfig, source: Source, norm: str, mixer: str) -> None:
        """A model with hyper-connections has tensors that begin with `mixer`; any other has `norm`."""
        self.config, self.implementation = config, source.implementation
        self.norm = nnx.data(source.vector(f"{mixer}_norm" if config.hyper else norm))
        parts = [f"{mixer}_{part}" for part in ("down", "up", "inject")]
        self.mixer = nnx.data(
            tuple(source.matrix(name) if name in source else None for name in parts) if config.hyper else None
        )

    def _add_norm(self, residual: Residual) -> tuple[Array, Array]:
        scale = self.config.residual_scale
        return add_norm(*residual, self.norm, self.config.eps, scale, implementation=self.implementation)

    def settle(self, residual: Residual) -> Residual:
        """Add the pending update now, with the very arithmetic of the next sublayer's entry."""
        return residual if residual.update is None else Residual(self._add_norm(residual)[0])

    def __call__(self, residual: Residual) -> tuple[Array, Array, Array | None]:
        """The streams with the update added, the input [rows, width], and how the output is to enter each stream."""
        streams, normed = self._add_norm(residual)
        if self.mixer is None:
            return streams, normed, None
        down, up, inject = self.mixer
        x, injected = mix_streams(normed, down, up, inject, self.config.streams, implementation=self.implementation)
        return streams, x, injected
