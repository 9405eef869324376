"""The residual stream, and the way into each sublayer from it."""

import functools
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from pallas_kernels.hyper import mix_streams
from pallas_kernels.residual import Update, add_norm
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.linear import Block, Linear, Projection, value_of
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.weights import Source


class Residual(NamedTuple):
    streams: Array  # float32[rows, streams, width]
    update: Update | None = None  # the last sublayer's output, which the next norm's launch adds

    @property
    def shape(self) -> tuple[int, ...]:
        return self.streams.shape


def _swap_rows_and_parts(update: Update | None) -> Update | None:
    """`inject` alone does not have its rows first."""
    if update is None or update.inject is None:
        return update
    return update._replace(inject=update.inject.swapaxes(0, 1))


class Entry(Block):
    """RMS norm and, with hyper-connections, the mix of the streams into one input."""

    def __init__(self, config: ModelConfig, source: Source, norm: str, mixer: str) -> None:
        """A model with hyper-connections has tensors that begin with `mixer`; any other has `norm`."""
        super().__init__(config, source)
        self.norm = nnx.Param(source.vector(f"{mixer}_norm" if config.hyper else norm))
        if config.hyper:
            self.mix_down: Projection = Linear(source, f"{mixer}_down")
            self.mix_up: Projection = Linear(source, f"{mixer}_up")
            self.inject: Projection = Linear(source, f"{mixer}_inject") if f"{mixer}_inject" in source else None

    def _add_norm(self, residual: Residual) -> tuple[Array, Array]:
        eps, scale = self.config.eps, self.config.residual_scale

        def apply(streams: Array, update: Update | None) -> tuple[Array, Array]:
            return add_norm(streams, update, value_of(self.norm), eps, scale, implementation=self.implementation)

        if not self.for_cpu:
            return apply(*residual)

        def one_tile(streams: Array, update: Update | None) -> tuple[Array, Array]:
            return apply(streams, _swap_rows_and_parts(update))

        return self.row_wise(one_tile, residual.streams, _swap_rows_and_parts(residual.update))

    def settle(self, residual: Residual) -> Residual:
        """Add the pending update now, with the very arithmetic of the next sublayer's entry."""
        return residual if residual.update is None else Residual(self._add_norm(residual)[0])

    def _mix(self, normed: Array) -> tuple[Array, Array | None]:
        streams = self.config.streams
        firsts = [self.mix_down] if self.inject is None else [self.mix_down, self.inject]
        if self.fuses(*firsts, self.mix_up) and not self.for_cpu:  # its reference does not go by tile
            inject = None if self.inject is None else self.inject.matrix
            down, up = self.mix_down.matrix, self.mix_up.matrix
            return mix_streams(normed, down, up, inject, streams, implementation=self.implementation)

        def gated_mean(gates: Array, normed: Array) -> Array:
            gated = jax.nn.sigmoid(gates) * normed
            if self.for_cpu:  # XLA would fuse the sigmoid into its mean, and round it otherwise inside a loop
                return functools.reduce(jnp.add, jnp.split(lax.optimization_barrier(gated), streams, 1)) / streams
            return gated.reshape(len(normed), streams, -1).mean(1)

        low, *injected = self.project(normed, *firsts)
        (gates,) = self.project(jax.nn.silu(low / streams), self.mix_up)
        mixed = self.row_wise(gated_mean, gates, normed.astype(jnp.float32))
        return mixed, injected[0][None] if injected else None

    @checks_shapes
    def __call__(
        self, residual: Annotated[Residual, "rows streams width"]
    ) -> tuple[Annotated[Array, "rows streams width"], Annotated[Array, "rows width"], Array | None]:
        """The streams with the update added, the sublayer's input, and how its output is to enter each stream."""
        streams, normed = self._add_norm(residual)
        x, inject = self._mix(normed) if self.config.hyper else (normed, None)
        return streams, x, inject
