"""One decoder for every architecture, assembled from a `ModelConfig`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.matmul import matmul
from pallas_kernels.residual import Update
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.model.feed_forward import FeedForward
from strata_jax.model.mixers import Attention, DeltaNet, StateShape
from strata_jax.model.ngram import NgramEmbedding, table_rows
from strata_jax.model.residual import Entry, Residual
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


class LayerState(NamedTuple):
    mixer: Any  # an AttentionState or a DeltaState
    ngram: Any  # the ring of the layer that reads the n-gram table, else None


class Layer(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        *,
        recurrent: bool = False,
        sparse: bool = False,
        ngram: bool = False,
        cache_layer: int | None = None,
    ) -> None:
        self.implementation = source.implementation
        self.ngram = nnx.data(NgramEmbedding(config, source) if ngram else None)
        self.mixer_entry = Entry(config, source, "attn_norm", "hc_attn")
        self.mixer = DeltaNet(config, source) if recurrent else Attention(config, source, sparse)
        self.ffn_entry = Entry(config, source, "post_attention_norm", "hc_ffn")
        self.ffn = FeedForward(config, source, cache_layer)

    def empty_state(self, shape: StateShape) -> LayerState:
        return LayerState(self.mixer.empty_state(shape), None if self.ngram is None else self.ngram.empty_state(shape))

    def __call__(
        self, residual: Residual, state: LayerState, cache: ExpertCache | None, step: Step
    ) -> tuple[Residual, LayerState, ExpertCache | None, Array | None]:
        """Also returns the experts picked, int32[rows, used]."""
        ring = state.ngram
        if self.ngram is not None:
            with jax.named_scope("ngram"):
                streams, ring = self.ngram(self.mixer_entry.settle(residual).streams, ring, step)
                residual = Residual(streams)
        with jax.named_scope("mixer"):
            streams, x, inject = self.mixer_entry(residual)
            mixed, mixer_state = self.mixer(x, state.mixer, step)
        with jax.named_scope("feed_forward"):
            streams, x, inject = self.ffn_entry(Residual(streams, Update(mixed, inject=inject)))
            update, picks, cache = self.ffn(x, step.rows, cache)
        residual = Residual(streams, update._replace(inject=inject))
        if self.implementation == "reference":  # XLA would round the sum differently inside the next layer's program
            residual = self.ffn_entry.settle(residual)
        return lax.optimization_barrier(residual), LayerState(mixer_state, ring), cache, picks


class Embedding(nnx.Module):
    def __init__(self, config: ModelConfig, source: Source, table: Any = None) -> None:
        """`table` is the n-gram table, uint8[rows, row bytes], unless the host gathers its rows."""
        self.config = config
        self.tokens = nnx.data(source.matrix("token_embd"))
        self.table = nnx.data(table)

    def __call__(self, recent: Array, rows: Rows, ngram_rows: Array | None = None) -> tuple[Residual, Step]:
        """`recent` is int32[rows, n-gram size or 1]: each row's token and then those before it, padded with -1."""
        config = self.config
        x = self.tokens.take(jnp.maximum(recent[:, 0], 0)) * config.embedding_scale
        if config.ngram and self.table is not None:
            ngram_rows = self.table[table_rows(recent, config.ngram)]
        return Residual(jnp.repeat(x[:, None], config.streams, 1)), Step.of(config, rows, ngram_rows)


class Head(nnx.Module):
    def __init__(self, config: ModelConfig, source: Source, output: Tensor, norm: str, mixer: str) -> None:
        self.config, self.implementation = config, source.implementation
        self.entry = Entry(config, source, norm, mixer)
        self.output = nnx.data(source.matrix(output))

    def __call__(self, residual: Residual, with_logits: bool = True) -> tuple[Array, Array | None]:
        """The state that a draft head takes, float32[rows, streams, width], and the logits float32[rows, vocab]."""
        streams, x, _ = self.entry(residual)
        hidden = streams if self.config.hyper else x[:, None].astype(jnp.float32)
        if not with_logits:
            return hidden, None
        return hidden, matmul(x, self.output, implementation=self.implementation)[0] * self.config.logit_scale


_apply_layer = jax.jit(Layer.__call__)  # layers of one shape are traced and lowered once


class Decoder(nnx.Module):
    """Consecutive layers of a model. The embedding goes with the first layer and the head with the last."""

    def __init__(
        self,
        config: ModelConfig,
        source: Source,
        layers: range | None = None,
        *,
        cached: bool = False,
        table: Any = None,
    ) -> None:
        """With `cached`, the experts stay in host RAM and reach the kernels through an `ExpertCache`."""
        layers = range(config.layers) if layers is None else layers
        self.embedding = nnx.data(Embedding(config, source, table) if layers.start == 0 else None)
        self.layers = nnx.List(
            Layer(
                config,
                source.at(f"blk.{i}."),
                recurrent=config.recurrent[i],
                sparse=config.sparse[i],
                ngram=config.ngram is not None and config.ngram.layer == i,
                cache_layer=i - layers.start if cached else None,
            )
            for i in layers
        )
        output = source.tensors.get("output", source.tensors["token_embd"])
        self.head = nnx.data(
            Head(config, source, output, "output_norm", "output_hc") if layers.stop == config.layers else None
        )

    def empty_state(self, shape: StateShape) -> list[LayerState]:
        return [layer.empty_state(shape) for layer in self.layers]

    def __call__(
        self, residual: Residual, states: list[LayerState], cache: ExpertCache | None, step: Step
    ) -> tuple[Residual, list[LayerState], ExpertCache | None, list[Array | None]]:
        """Run the layers, between `self.embedding(...)` and `self.head(...)`. Also returns each one's experts."""
        updated, picked = [], []
        for layer, state in zip(self.layers, states, strict=True):
            residual, state, cache, picks = _apply_layer(layer, residual, state, cache, step)
            updated.append(state)
            picked.append(picks)
        return residual, updated, cache, picked
