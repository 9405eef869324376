"""The sublayers that mix tokens: attention, dense or sparse, and gated DeltaNet."""

from typing import NamedTuple

from flax import nnx
from jax import Array

from pallas_kernels import attention
from pallas_kernels.deltanet import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from pallas_kernels.matmul import matmul
from strata_jax.checkpoint import ModelConfig
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


class StateShape(NamedTuple):
    slots: int
    capacity: int  # in tokens, a multiple of `attention.CAPACITY_STEP`
    kv: str  # a key of `attention.KV_TYPES`


class AttentionState(NamedTuple):
    cache: attention.KeyValues
    indexer: attention.IndexCache | None


class Attention(nnx.Module):
    """x[rows, width] to float32[rows, width]."""

    def __init__(self, config: ModelConfig, source: Source, sparse: bool) -> None:
        self.config, self.implementation = config, source.implementation
        self.indexer = config.indexer if sparse else None
        names = ["attn_q", "attn_k", "attn_v", *(["indexer.q_proj", "indexer.k_proj"] if sparse else [])]
        self.projections = nnx.data(tuple(map(source.matrix, names)))
        self.norms = nnx.data(
            tuple(source.vector(f"attn_{x}_norm") if config.attention.qk_norm else None for x in "qk")
        )
        self.index_norms = nnx.data(tuple(source.vector(f"indexer.{x}_norm") for x in "qk" if sparse))
        self.output = nnx.data(source.matrix("attn_output"))

    def empty_state(self, shape: StateShape) -> AttentionState:
        heads, (slots, capacity, kv) = self.config.attention, shape
        index = attention.IndexCache.empty(slots, capacity, self.indexer.dim, kv) if self.indexer else None
        return AttentionState(attention.KeyValues.empty(slots, heads.kv_heads, capacity, heads.head_dim, kv), index)

    def __call__(self, x: Array, state: AttentionState, step: Step) -> tuple[Array, AttentionState]:
        heads, eps, rows, how = self.config.attention, self.config.eps, step.rows, self.implementation
        projected, keys, values, *for_index = matmul(x, *self.projections, implementation=how)
        projected = projected.reshape(len(x), heads.heads, -1)
        keys, values = (each.reshape(len(x), heads.kv_heads, -1) for each in (keys, values))
        queries, cache = attention.append(
            projected, keys, values, self.norms, step.turns, state.cache, rows, eps, implementation=how
        )
        blocks, index = None, state.indexer
        if self.indexer:
            probes, turns = for_index[0].reshape(len(x), self.indexer.heads, -1), (step.turns, step.block_turns)
            probes, index = attention.index_append(
                probes, for_index[1], self.index_norms, turns, index, rows, eps, implementation=how
            )
            budget = self.indexer.budget // self.indexer.block
            blocks = attention.select_blocks(probes, index.pooled, rows, budget, implementation=how)
        gates = projected if heads.gated else None
        attended = attention.attend(queries, cache, rows, heads.scale, blocks, gates, implementation=how)
        return matmul(attended, self.output, implementation=how)[0], AttentionState(cache, index)


class DeltaNet(nnx.Module):
    """x[rows, width] to float32[rows, width]."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        assert config.delta is not None
        self.delta, self.eps, self.implementation = config.delta, config.eps, source.implementation
        self.projections = nnx.data(tuple(map(source.matrix, ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"))))
        self.weights = nnx.data(DeltaWeights(*map(source.vector, ("ssm_conv1d", "ssm_a", "ssm_dt.bias", "ssm_norm"))))
        self.output = nnx.data(source.matrix("ssm_out"))

    def empty_state(self, shape: StateShape) -> DeltaState:
        delta = self.delta
        return DeltaState.empty(shape.slots, delta.channels, delta.value_heads, delta.key_dim, delta.value_dim)

    def __call__(self, x: Array, state: DeltaState, step: Step) -> tuple[Array, DeltaState]:
        how = self.implementation
        inputs = DeltaInputs(*matmul(x, *self.projections, implementation=how))
        read, state = gated_delta(
            inputs,
            self.weights,
            state,
            step.rows,
            self.eps,
            self.delta.sigmoid_gate,
            grouped=self.delta.grouped,
            implementation=how,
        )
        return matmul(read, self.output, implementation=how)[0], state
