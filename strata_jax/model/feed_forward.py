"""The feed-forward sublayer: routed experts, a dense network, or both with the dense one as the shared expert."""

from typing import Annotated, Any

import numpy as np
from flax import nnx
from jax import Array

from pallas_kernels import differentiable, expert_cache
from pallas_kernels.expert_cache import Pool
from pallas_kernels.experts import Beside, apply_cached_experts, apply_experts
from pallas_kernels.residual import Update
from pallas_kernels.routing import Groups, route, softmax_over_all
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.linear import Block, Linear, Projection, RoutedExperts
from strata_jax.model.points import CHOSEN
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


def _at_expert_points(step: Step, chosen: Array, routed: Array, weights: Array) -> tuple[Array, Array]:
    """The chosen experts' outputs and weights, after any hooks."""
    step.at(CHOSEN, chosen)
    routed, weights = step.at("experts.output", routed), step.at("experts.weights", weights)
    if not step.changes("experts.weights"):
        return routed, weights
    # The sum takes a weight that is not positive for the mark of a dead row, so a hook's weights are applied here.
    return routed * weights[..., None], (chosen >= 0).astype(weights.dtype)


class FeedForward(Block):
    def __init__(self, config: ModelConfig, source: Source, cache_layer: int | None = None) -> None:
        """With a `cache_layer`, its number within an expert cache, the experts stay in host RAM."""
        super().__init__(config, source)

        def optional(name: str) -> Projection:
            return Linear(source, name) if name in source else None

        self.router = optional("ffn_gate_inp")
        self.experts: Any = None if self.router is None else RoutedExperts(source, on_host=cache_layer is not None)
        suffix = "" if self.router is None else "_shexp"
        self.gate_proj = optional(f"ffn_gate{suffix}")
        self.up_proj = optional(f"ffn_up{suffix}")
        self.down_proj = optional(f"ffn_down{suffix}")
        self.shared_expert_gate = optional("ffn_gate_inp_shexp")
        # An array, so that all layers of one shape share a compiled program.
        self.cache_layer: Any = nnx.data(None if cache_layer is None else np.array(cache_layer, np.int32))

    @checks_shapes
    def __call__(
        self, x: Annotated[Array, "rows width"], step: Step, pool: Pool | None
    ) -> tuple[Update, Annotated[Array | None, "rows used"], Pool | None]:
        """The residual's update, the experts picked, and the pool."""
        if self.router is None:
            (hidden,) = self.project(x, (self.gate_proj, self.up_proj), trim=False)
            return Update(dense=self.project(hidden, self.down_proj)[0]), None, pool

        moe = self.config.moe
        assert moe is not None
        if self.down_proj is None:
            (logits,) = self.project(x, self.router, trim=False)
            shared_gate = shared_hidden = None
        else:
            parts = self.router, self.shared_expert_gate, (self.gate_proj, self.up_proj)
            logits, shared_gate, shared_hidden = self.project(x, *parts, trim=False)

        logits = step.at("router", logits[:, : moe.experts])
        routed_rows = step.routed or step.rows
        routing = route(logits, routed_rows, moe.used, for_cpu=self.for_cpu, implementation=self.implementation)
        weights = routing.weights if moe.renormalized else softmax_over_all(logits, routing, step.rows)

        beside = None  # the shared expert's last product joins the routed experts' launch if it can
        if shared_hidden is not None and self.fuses(self.down_proj):
            beside = shared_hidden, self.down_proj.matrix
        routed, shared, pool = self._apply_experts(x, routing.groups, moe.used, beside, pool, step.rows.chunk)
        if shared_hidden is not None and beside is None:
            (shared,) = self.project(shared_hidden, self.down_proj)
        routed, weights = _at_expert_points(step, routing.experts, routed, weights)
        return Update(dense=shared, dense_gate=shared_gate, routed=routed, weights=weights), routing.experts, pool

    def _apply_experts(
        self, x: Array, groups: Groups, used: int, beside: Beside | None, pool: Any, chunk: bool
    ) -> tuple[Array, Array | None, Any]:
        """The routed experts' outputs, that of the product `beside` them, and the pool."""
        how, experts = self.implementation, self.experts.held_in(self.experts.data)
        if self.cache_layer is not None and not (chunk or pool.cache.bypassed):
            return apply_cached_experts(x, experts, groups, used, beside, pool, self.cache_layer, implementation=how)
        if self.cache_layer is not None:
            assert self.config.moe is not None
            wanted = expert_cache.wanted_mask(groups.expert, self.config.moe.experts)
            pool, staged = expert_cache.stage(pool, experts.data, self.cache_layer, wanted, implementation=how)
            experts = self.experts.held_in(staged)
        if self.differentiable:
            return differentiable.apply_experts(x, experts, groups, used), None, pool
        return *apply_experts(x, experts, groups, used, beside, implementation=how), pool
