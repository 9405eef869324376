"""The feed-forward sublayer: routed experts, a dense network, or both with the dense one as the shared expert."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels import expert_cache
from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.experts import apply_experts
from pallas_kernels.matmul import matmul
from pallas_kernels.residual import Update
from pallas_kernels.routing import Groups, route, softmax_over_all
from pallas_kernels.rows import Rows
from pallas_kernels.weights import Experts
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.weights import Source


class FeedForward(nnx.Module):
    def __init__(self, config: ModelConfig, source: Source, cache_layer: int | None = None) -> None:
        """With a `cache_layer`, its number within an expert cache, the experts stay in host RAM."""
        self.implementation = source.implementation
        self.used = config.moe.used if config.moe and "ffn_gate_inp" in source else 0
        self.renormalized = config.moe is None or config.moe.renormalized
        dense = [f"ffn_{part}{'_shexp' if self.used else ''}" for part in ("gate", "up", "down")]
        self.dense: Any = nnx.data(tuple(source.matrix(name) for name in dense if name in source))
        self.gates = nnx.data(
            tuple(source.matrix(name) for name in ("ffn_gate_inp", "ffn_gate_inp_shexp") if name in source)
        )
        self.experts: Any = nnx.data(source.experts(on_host=cache_layer is not None) if self.used else None)
        # An array, so that all layers of one shape share a compiled program.
        self.cache_layer = nnx.data(None if cache_layer is None else np.array(cache_layer, np.int32))

    def _on_device(self, groups: Groups, cache: Any, chunk: bool) -> tuple[Experts, Groups, Any]:
        if self.cache_layer is None:
            return self.experts, groups, cache
        operands = cache, self.experts.data, self.cache_layer, groups.expert
        if chunk:
            staged = expert_cache.stage(*operands, implementation=self.implementation)
            return dataclasses.replace(self.experts, data=staged), groups, cache
        cache, slots = expert_cache.fetch(*operands, implementation=self.implementation)
        return dataclasses.replace(self.experts, data=cache.pool), groups._replace(expert=slots), cache

    def __call__(
        self, x: Array, rows: Rows, cache: ExpertCache | None
    ) -> tuple[Update, Array | None, ExpertCache | None]:
        """x[rows, width] to the residual's update, the experts picked as int32[rows, used], and the cache."""
        how = self.implementation
        outputs = matmul(x, *self.gates, *([self.dense[:2]] if self.dense else []), implementation=how, trim=False)
        if not self.used:
            return Update(matmul(outputs[0], self.dense[2], implementation=how)[0]), None, cache
        logits = outputs[0][:, : self.gates[0].layout.rows]
        routing = route(logits, rows, self.used, implementation=how)
        if not self.renormalized:
            routing = routing._replace(weights=softmax_over_all(logits, routing, rows))
        experts, groups, cache = self._on_device(routing.groups, cache, rows.chunk)
        shared = (outputs[-1], self.dense[2]) if self.dense else None
        routed, dense = apply_experts(x, experts, groups, self.used, shared, implementation=how)
        dense_gate = outputs[1] if len(self.gates) > 1 else None
        return Update(dense, dense_gate, routed, routing.weights), routing.experts, cache
