"""The sublayers that mix tokens: attention, dense or sparse, and gated DeltaNet.

Each is called with its state, which it extends by the rows. With None for the state, the rows are whole sequences:
nothing is cached, and the call has a gradient.
"""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from pallas_kernels import attention, differentiable
from pallas_kernels.attention.heads import shape_heads
from pallas_kernels.deltanet import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from pallas_kernels.rows import Rows, by_window
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.linear import Block, Linear, Projection, value_of
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


class StateShape(NamedTuple):
    slots: int
    capacity: int  # in tokens, a multiple of `attention.PAGE`
    kv: str  # a key of `attention.KV_TYPES`


class AttentionState(NamedTuple):
    """`Pages` are paged state: valid for every beginning of a text. All else is recurrent: valid at one position."""

    pages: attention.Pages
    index_ring: Array | None


class Indexer(Block):
    """Chooses the blocks of tokens that each row of sparse attention reads."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        assert config.indexer is not None
        super().__init__(config, source)
        self.geometry = config.indexer
        self.q_proj: Projection = Linear(source, "indexer.q_proj")
        self.k_proj: Projection = Linear(source, "indexer.k_proj")
        self.q_norm = nnx.Param(source.vector("indexer.q_norm"))
        self.k_norm = nnx.Param(source.vector("indexer.k_norm"))

    def append(self, queries: Array, keys: Array, state: AttentionState, step: Step) -> tuple[Array, AttentionState]:
        """From the results of `q_proj` and `k_proj`, which attention makes in one launch with its own."""
        queries = queries.reshape(len(queries), self.geometry.heads, -1)
        norms, turns = (value_of(self.q_norm), value_of(self.k_norm)), (step.turns, step.block_turns)
        operands = queries, keys, norms, turns, state.index_ring, state.pages, step.rows, self.config.eps
        queries, ring, pages = attention.index_append(*operands, implementation=self.implementation)
        return queries, AttentionState(pages, ring)

    def select(self, queries: Array, pages: attention.Pages, rows: Rows) -> Array:
        budget = self.geometry.budget // self.geometry.block
        return attention.select_blocks(queries, pages, rows, budget, implementation=self.implementation)

    def select_in_whole_sequences(self, queries: Array, keys: Array, step: Step) -> Array:
        def from_empty(queries: Array, keys: Array, turns: Array, block_turns: Array) -> Array:
            length, zero, dim = len(keys), jnp.zeros(1, jnp.int32), self.geometry.dim
            pages = attention.Pages.apart(attention.PageFormat.of(0, dim, "f32", dim), 1, length)
            own = Step(Rows.of(length, zero, zero + length, zero, zero, chunk=True), turns, block_turns, None)
            queries, state = self.append(queries, keys, AttentionState(pages, attention.empty_ring(1, dim)), own)
            return self.select(queries, state.pages, own.rows)

        return step.by_sequence(from_empty, *lax.stop_gradient((queries, keys)), step.turns, step.block_turns)


class Attention(Block):
    """With gated attention, each head of `q_proj` gives its query and then the gate of its output."""

    def __init__(self, config: ModelConfig, source: Source, sparse: bool) -> None:
        super().__init__(config, source)
        self.q_proj: Projection = Linear(source, "attn_q")
        self.k_proj: Projection = Linear(source, "attn_k")
        self.v_proj: Projection = Linear(source, "attn_v")
        self.q_norm = nnx.Param(source.vector("attn_q_norm")) if config.attention.qk_norm else None
        self.k_norm = nnx.Param(source.vector("attn_k_norm")) if config.attention.qk_norm else None
        self.indexer = Indexer(config, source) if sparse else None
        self.o_proj: Projection = Linear(source, "attn_output")

    def empty_state(self, shape: StateShape) -> AttentionState:
        """With a table that has no pages yet."""
        heads, index_dim = self.config.attention, None if self.indexer is None else self.indexer.geometry.dim
        format = attention.PageFormat.of(heads.kv_heads, heads.head_dim, shape.kv, index_dim)
        pages = attention.Pages(jnp.zeros((shape.slots, shape.capacity // attention.PAGE), jnp.int32), format)
        return AttentionState(pages, attention.empty_ring(shape.slots, index_dim) if index_dim else None)

    @checks_shapes
    def __call__(
        self, x: Annotated[Array, "rows width"], state: AttentionState | None, step: Step
    ) -> tuple[Annotated[Array, "rows width"], AttentionState | None]:
        heads = self.config.attention
        for_indexer = [] if self.indexer is None else [self.indexer.q_proj, self.indexer.k_proj]
        projected, keys, values, *indexed = self.project(x, self.q_proj, self.k_proj, self.v_proj, *for_indexer)
        projected = projected.reshape(len(x), heads.heads, -1)
        keys = keys.reshape(len(x), heads.kv_heads, -1)
        values = values.reshape(keys.shape)

        if state is None:
            blocks = (
                None if self.indexer is None else self.indexer.select_in_whole_sequences(indexed[0], indexed[1], step)
            )
            attended = self._attend_whole(projected, keys, values, blocks, step)
        else:
            attend = self._attend_by_window if self.for_cpu else self._attend_cached
            attended, state = attend(projected, keys, values, indexed, state, step)
        return self.project(attended, self.o_proj)[0], state

    def _attend_by_window(
        self, projected: Array, keys: Array, values: Array, indexed: list[Array], state: AttentionState, step: Step
    ) -> tuple[Array, AttentionState]:
        def one_window(
            state: AttentionState,
            rows: Rows,
            turns: Array,
            block_turns: Array | None,
            inputs: tuple[Any, Any, Any, Any],
        ) -> tuple[Array, AttentionState]:
            return self._attend_cached(*inputs, state, Step(rows, turns, block_turns, ngram_rows=None))

        return by_window(one_window, state, step.rows, step.turns, step.block_turns, (projected, keys, values, indexed))

    def _attend_cached(
        self, projected: Array, keys: Array, values: Array, indexed: list[Array], state: AttentionState, step: Step
    ) -> tuple[Array, AttentionState]:
        """Both writes come before both reads. A read that a write could overtake would make XLA copy the pool."""
        heads, how = self.config.attention, self.implementation
        if self.indexer is not None:
            index_queries, state = self.indexer.append(indexed[0], indexed[1], state, step)
        norms = value_of(self.q_norm), value_of(self.k_norm)
        queries, pages = attention.append(
            projected, keys, values, norms, step.turns, state.pages, step.rows, self.config.eps, implementation=how
        )
        blocks = None if self.indexer is None else self.indexer.select(index_queries, pages, step.rows)
        gates = projected if heads.gated else None
        attended = attention.attend(
            queries, pages, step.rows, heads.scale, blocks, gates, by_slot=self.for_cpu, implementation=how
        )
        return attended, state._replace(pages=pages)

    def _attend_whole(self, projected: Array, keys: Array, values: Array, blocks: Array | None, step: Step) -> Array:
        heads, eps = self.config.attention, self.config.eps
        queries = shape_heads(projected[..., : heads.head_dim], value_of(self.q_norm), step.turns, eps)
        keys = shape_heads(keys, value_of(self.k_norm), step.turns, eps)
        attend = functools.partial(differentiable.causal_attention, scale=heads.scale)
        attended = step.by_sequence(attend, queries, keys, values, blocks)
        if heads.gated:
            attended *= jax.nn.sigmoid(projected[..., heads.head_dim :])
        return attended.reshape(len(projected), -1)


class DeltaNet(Block):
    """The projections have transformers' names: z gates the output, a sets the decay, and b the rate of writing."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        assert config.delta is not None
        super().__init__(config, source)
        self.delta = config.delta
        self.in_proj_qkv: Projection = Linear(source, "attn_qkv")
        self.in_proj_z: Projection = Linear(source, "attn_gate")
        self.in_proj_a: Projection = Linear(source, "ssm_alpha")
        self.in_proj_b: Projection = Linear(source, "ssm_beta")
        self.conv = nnx.Param(source.vector("ssm_conv1d"))
        self.decay_rate = nnx.Param(source.vector("ssm_a"))  # -exp(A_log)
        self.dt_bias = nnx.Param(source.vector("ssm_dt.bias"))
        self.norm = nnx.Param(source.vector("ssm_norm"))
        self.out_proj: Projection = Linear(source, "ssm_out")

    def empty_state(self, shape: StateShape) -> DeltaState:
        delta = self.delta
        return DeltaState.empty(shape.slots, delta.channels, delta.value_heads, delta.key_dim, delta.value_dim)

    @checks_shapes
    def __call__(
        self, x: Annotated[Array, "rows width"], state: DeltaState | None, step: Step
    ) -> tuple[Annotated[Array, "rows width"], DeltaState | None]:
        inputs = DeltaInputs(*self.project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b))
        weights = DeltaWeights(*map(value_of, (self.conv, self.decay_rate, self.dt_bias, self.norm)))
        options = {"eps": self.config.eps, "sigmoid_gate": self.delta.sigmoid_gate, "grouped": self.delta.grouped}
        if state is None:
            whole = functools.partial(
                differentiable.gated_delta, weights=weights, key_dim=self.delta.key_dim, **options
            )
            read = step.by_sequence(whole, inputs)
        else:
            read, state = gated_delta(
                inputs, weights, state, step.rows, **options, for_cpu=self.for_cpu, implementation=self.implementation
            )
        return self.project(read, self.out_proj)[0], state
