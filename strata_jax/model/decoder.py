"""One decoder for every architecture, assembled from a `ModelConfig`."""

import copy
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from pallas_kernels.expert_cache import Pool
from pallas_kernels.residual import Update, summed
from pallas_kernels.rows import Rows
from pallas_kernels.strip_product import rows_of_strips, strip_product
from strata_jax.checkpoint import ModelConfig, Tensor
from strata_jax.errors import StrataError
from strata_jax.model.feed_forward import FeedForward
from strata_jax.model.linear import Block, Linear, Projection
from strata_jax.model.mixers import Attention, AttentionState, DeltaNet, StateShape
from strata_jax.model.ngram import NgramEmbedding, table_rows
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary
from strata_jax.model.points import NO_POINTS, Points, Tap
from strata_jax.model.residual import Entry, Residual
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source

_ENTRIES = {"ngram": "mixer_entry", "mixer": "mixer_entry", "ffn": "ffn_entry"}  # of a layer's sublayers, in order


class LayerState(NamedTuple):
    """With None for both, a layer reads whole sequences, caches nothing and has a gradient."""

    mixer: Any  # an AttentionState or a DeltaState
    ngram: Any  # the ring of the layer that reads the n-gram table, else None


class Layer(Block):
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
        super().__init__(config, source)
        self.ngram = NgramEmbedding(config, source) if ngram else None
        self.mixer_entry = Entry(config, source, "attn_norm", "hc_attn")
        self.mixer = DeltaNet(config, source) if recurrent else Attention(config, source, sparse)
        self.ffn_entry = Entry(config, source, "post_attention_norm", "hc_ffn")
        self.ffn = FeedForward(config, source, cache_layer)

    def empty_state(self, shape: StateShape) -> LayerState:
        return LayerState(self.mixer.empty_state(shape), None if self.ngram is None else self.ngram.empty_state(shape))

    def mix(self, x: Array, state: Any, pool: Pool | None, step: Step) -> tuple[Array, Any, Pool | None]:
        """Call the mixer. One whose state has pages borrows the pool's memory for that."""
        mixer: Any = self.mixer
        if pool is None or not isinstance(state, AttentionState):
            mixed, state = mixer(x, state, step)
            return mixed, state, pool
        mixed, state = mixer(x, state._replace(pages=state.pages.within(pool.paged_memory)), step)
        return mixed, state._replace(pages=state.pages.within(None)), pool.with_paged_memory(state.pages.memory)

    @checks_shapes
    def __call__(
        self,
        residual: Annotated[Residual, "rows streams width"],
        state: LayerState,
        pool: Pool | None,
        step: Step,
    ) -> tuple[
        Annotated[Residual, "rows streams width"], LayerState, Pool | None, Annotated[Array | None, "rows used"]
    ]:
        """Also returns the experts picked."""
        (mixer_state, ring), picks = state, None
        if self.ngram is not None:
            with jax.named_scope("ngram"):
                streams, ring = self.ngram(self.mixer_entry.settle(residual).streams, ring, step)
                residual = Residual(streams)

        if self.mixer is not None:
            if self.for_cpu:  # its products skip rows of zeros, and no sublayer makes anything else of them
                residual = residual._replace(streams=jnp.where(step.rows.live[:, None, None], residual.streams, 0))
            with jax.named_scope("mixer"):
                streams, x, inject = self.mixer_entry(residual)
                mixed, mixer_state, pool = self.mix(step.at("mixer.input", x), mixer_state, pool, step)
                residual = Residual(streams, Update(step.at("mixer.output", mixed), inject=inject))

        if self.ffn is not None:
            with jax.named_scope("feed_forward"):
                streams, x, inject = self.ffn_entry(residual)
                update, picks, pool = self.ffn(step.at("ffn.input", x), step, pool)
                if step.wants("ffn.output"):
                    output = step.at("ffn.output", self.row_wise(summed, update))
                    update = Update(output) if step.changes("ffn.output") else update
                residual = Residual(streams, update._replace(inject=inject))
            if self.implementation == "reference":  # XLA would round the sum otherwise inside the next layer's program
                residual = self.ffn_entry.settle(residual)
        return lax.optimization_barrier(residual), LayerState(mixer_state, ring), pool, picks

    def sublayers(self) -> list["Layer"]:
        """Copies with one sublayer each, and None for the others. Called in turn, they do what this layer does."""

        def only(sublayer: str) -> Layer:
            part = copy.copy(self)
            for name in {*_ENTRIES, *_ENTRIES.values()} - {sublayer, _ENTRIES[sublayer]}:
                setattr(part, name, nnx.data(None))
            return part

        return [only(name) for name in _ENTRIES if getattr(self, name) is not None]


class LayerOutput(NamedTuple):
    residual: Residual
    state: LayerState
    pool: Pool | None
    experts: Array | None  # int32[rows, used]
    captured: dict[str, Array]  # by the names within the layer, such as "router"


def at_residual(layer: Layer, residual: Residual, step: Step) -> Residual:
    """Pass what a layer has returned through its last point."""
    if not step.wants("residual"):
        return residual
    streams = layer.ffn_entry.settle(residual).streams
    seen = step.at("residual", streams if layer.config.hyper else streams[:, 0])
    return lax.optimization_barrier(Residual(seen.reshape(streams.shape))) if step.changes("residual") else residual


def run_layer(
    layer: Layer,
    residual: Residual,
    state: LayerState,
    pool: Pool | None,
    step: Step,
    points: Points = NO_POINTS,
) -> LayerOutput:
    """Call a layer, of any subclass, with its hooks and captures: `points` is `Points.of_layer`'s, and static.

    Without points, this traces exactly what the call itself does. A hook at the residual leaves no pending update.
    """
    if not points:
        return LayerOutput(*layer(residual, state, pool, step), captured={})
    tap = Tap(points)
    step = step._replace(tap=tap)
    residual, state, pool, experts = layer(residual, state, pool, step)
    residual = at_residual(layer, residual, step)
    if missed := sorted(tap.wanted - tap.visited):
        raise StrataError(f"{type(layer).__name__} never passes the point {missed[0]}; call step.at there")
    return LayerOutput(residual, state, pool, experts, tap.captured)


class Embedding(Block):
    def __init__(self, config: ModelConfig, source: Source, table: Any = None) -> None:
        """`table` is the n-gram table, uint8[rows, row bytes], unless the host gathers its rows."""
        super().__init__(config, source)
        self.tokens = Linear(source, "token_embd")
        self.table = nnx.data(table)

    @checks_shapes
    def __call__(
        self,
        recent: Annotated[Array, "rows lookback"],
        rows: Rows,
        ngram_rows: Array | None = None,
        rotary: Rotary | None = None,
        given: GivenEmbeddings | None = None,
    ) -> tuple[Annotated[Residual, "rows streams width"], Step]:
        """`recent` has each row's token and then, for an n-gram table, those before it, padded with -1.

        A picture's rows are `given`. Their tokens are still the pad token, which is what the n-gram table hashes.
        """
        config = self.config
        x = self.tokens.take(jnp.maximum(recent[:, 0], 0)) * config.embedding_scale
        x = x if given is None else given.over(x)
        if config.ngram and self.table is not None:
            if recent.shape[1] != config.ngram.size:
                raise StrataError(f"the n-gram table needs {config.ngram.size} tokens a row, not {recent.shape[1]}")
            ngram_rows = self.table[table_rows(recent, config.ngram)]
        return Residual(jnp.repeat(x[:, None], config.streams, 1)), Step.of(config, rows, ngram_rows, rotary)


class Head(Block):
    def __init__(self, config: ModelConfig, source: Source, output: Tensor, norm: str, mixer: str) -> None:
        super().__init__(config, source)
        self.entry = Entry(config, source, norm, mixer)
        self.output: Projection = Linear(source, output)

    @checks_shapes
    def __call__(
        self, residual: Annotated[Residual, "rows streams width"], with_logits: bool = True
    ) -> tuple[Annotated[Array, "rows streams width"], Annotated[Array | None, "rows tokens"]]:
        """The state that a draft head takes, and the logits."""
        hidden, x = self._enter(residual)
        if not with_logits:
            return hidden, None
        return hidden, self.project(x, self.output)[0] * self.config.logit_scale

    def _enter(self, residual: Residual) -> tuple[Array, Array]:
        streams, x, _ = self.entry(residual)
        return streams if self.config.hyper else x[:, None].astype(jnp.float32), x

    def some_logits(self, residual: Residual, rows: Array, strips: Array) -> tuple[Array, Array]:
        """As a call, with the logits of only these rows, for the tokens of these strips of the output matrix."""
        hidden, x = self._enter(residual)
        logits = strip_product(x[rows], self.output.matrix, strips, implementation=self.implementation)
        exists = rows_of_strips(strips) < self.output.out_features
        return hidden, jnp.where(exists, logits * self.config.logit_scale, -jnp.inf)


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
        """With `cached`, the experts stay in host RAM and reach the kernels through the pool's slots."""
        layers = range(config.layers) if layers is None else layers
        self.embedding = nnx.data(Embedding(config, source, table) if layers.start == 0 else None)
        self.layers = nnx.List(
            Layer(
                config,
                source.at(f"blk.{i}."),
                recurrent=config.recurrent[i],
                sparse=config.sparse[i],
                ngram=config.ngram is not None and config.ngram.layer == i,
                cache_layer=i if cached else None,
            )
            for i in layers
        )
        output = source.tensors.get("output", source.tensors["token_embd"])
        self.head = nnx.data(
            Head(config, source, output, "output_norm", "output_hc") if layers.stop == config.layers else None
        )

    def empty_state(self, shape: StateShape) -> list[LayerState]:
        return [layer.empty_state(shape) for layer in self.layers]
