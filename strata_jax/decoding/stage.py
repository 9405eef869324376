"""The forward pass of a stage: consecutive layers on one device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import ExpertCache, Pool, end_window
from pallas_kernels.rows import Rows, by_tile
from strata_jax.decoding.state import RoleState, Routing
from strata_jax.decoding.taps import LayerTaps, StageTaps, without_adapters
from strata_jax.model import Decoder, Embedding, Head, Layer, LayerState, Residual, Step
from strata_jax.model.decoder import LayerOutput, run_layer
from strata_jax.model.mixers import AttentionState
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary
from strata_jax.model.points import in_layer
from strata_jax.model.residual import Entry


class Batch(NamedTuple):
    """What the first stage takes: a window, or a chunk of a prompt."""

    recent: Array  # int32[rows, lookback]: each row's token and then those before it, padded with -1
    rows: Rows
    ngram_rows: Array | None  # from a table on disk
    rotary: Rotary | None = None  # if the model sees
    pictures: GivenEmbeddings | None = None


class Activations(NamedTuple):
    """What one stage hands to the next."""

    residual: Residual
    context: Step
    routing: Routing | None = None  # of the stages so far, for a window
    chunk_experts: tuple[Array, ...] = ()  # likewise for a recorded chunk: each layer's int32[rows, used]
    captured: dict[str, Array] | None = None  # of this stage alone


class Logits(NamedTuple):
    values: Array  # float32[rows, vocab]
    logsumexp: Array  # float32[rows]


class ModelOutput(NamedTuple):
    """What the last stage gives."""

    hidden: Array  # float32[rows, streams, width]: what the draft head takes
    logits: Logits | None
    routing: Routing | None = None
    captured: dict[str, Array] | None = None


def embed(embedding: Embedding, batch: Batch) -> Activations:
    return Activations(*embedding(batch.recent, batch.rows, batch.ngram_rows, batch.rotary, batch.pictures))


def pool_if_used(state: LayerState, pool: Pool) -> Pool | None:
    """A layer with neither pages nor cached experts is not given the pool. Its programs then serve any context."""
    return pool if pool.cache or isinstance(state.mixer, AttentionState) else None


def layer(
    module: Layer, residual: Residual, state: LayerState, pool: Pool | None, context: Step
) -> tuple[Residual, LayerState, Pool | None, Array | None]:
    with jax.named_scope("prefill" if context.rows.chunk else "verify"):
        return module(residual, state, pool, context)


def tapped_layer(
    module: Layer, residual: Residual, state: LayerState, pool: Pool | None, context: Step, taps: LayerTaps
) -> LayerOutput:
    """`layer`, with a request's hooks and captures."""
    with jax.named_scope("prefill" if context.rows.chunk else "verify"):
        return run_layer(module, residual, state, pool, context, taps.points)


def compute_logits(head: Head, residual: Residual, *, with_logits: bool = True) -> ModelOutput:
    with jax.named_scope("head"):
        hidden, values = head(residual, with_logits)
        if values is None:
            return ModelOutput(hidden, None)
        return ModelOutput(hidden, Logits(values, by_tile(lambda tile: jax.nn.logsumexp(tile, 1), values)))


def extend_routing(_: None, earlier: Routing | None, experts: Sequence[Array], traffic: Array | None) -> Routing:
    """`traffic` is the expert cache's, if there is one. Its counts only rise, and are 0 for other devices' layers."""
    if earlier is None:
        return Routing(jnp.stack(experts, 1), traffic)
    if earlier.traffic is not None:
        traffic = earlier.traffic if traffic is None else jnp.maximum(earlier.traffic, traffic)
    return Routing(jnp.concatenate([earlier.experts, jnp.stack(experts, 1)], 1), traffic)


def rank_experts(_: None, cache: ExpertCache) -> ExpertCache:
    return end_window(cache)


class Pieces(NamedTuple):
    """The functions above, each bound to its module. They may be traced into one program, or each be a program."""

    embed: Callable[..., Activations] | None  # in the first stage
    layers: Sequence[Callable[..., Any]]
    tapped_layers: Sequence[Callable[..., Any]]
    add_pending_update: Callable[..., Residual]
    extend_routing: Callable[..., Routing]
    rank_experts: Callable[..., ExpertCache] | None
    compute_logits: Callable[..., ModelOutput] | None  # in the last stage

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        bind: Callable[[Callable[..., Any], Any], Callable[..., Any]],
        layers: Sequence[Callable[..., Any]],
        tapped_layers: Sequence[Callable[..., Any]],
    ) -> "Pieces":
        return cls(
            embed=None if decoder.embedding is None else bind(embed, decoder.embedding),
            layers=layers,
            tapped_layers=tapped_layers,
            add_pending_update=bind(Entry.settle, decoder.layers[-1].ffn_entry),
            extend_routing=bind(extend_routing, None),
            rank_experts=bind(rank_experts, None),
            compute_logits=None if decoder.head is None else bind(compute_logits, decoder.head),
        )


def forward(
    pieces: Pieces, state: RoleState, x: Batch | Activations, taps: StageTaps | None = None, *, record: bool = False
) -> tuple[Activations | ModelOutput, RoleState]:
    """The last stage takes a window on to its logits. A chunk's would be gigabytes, so it ends at the residual.

    A window always reports its routing, and a chunk if it is to be recorded.
    """
    if pieces.embed is not None:
        x = pieces.embed(x)
    assert isinstance(x, Activations)
    residual, context, routing = x.residual, x.context, x.routing
    layers, pool = state.layers.value, state.pool
    is_window, experts = not context.rows.chunk, []
    captured: dict[str, Array] = {}
    for i, plain_layer in enumerate(pieces.layers):
        inputs = residual, layers[i], pool_if_used(layers[i], pool.value), context
        if taps and (number := taps.first_layer + i) in taps.by_layer:
            output = pieces.tapped_layers[i](*inputs, taps.by_layer[number])
            residual, layers[i], used_pool, routed, seen = output
            # A chunk's captures leave the device at once, as all layers' together may not fit there.
            captured |= in_layer(number, seen if is_window else jax.device_get(seen))
        else:
            residual, layers[i], used_pool, routed = plain_layer(*inputs)
        pool.value = used_pool or pool.value
        if routed is not None:
            experts.append(routed)
    cache = pool.value.cache
    if is_window and experts:
        routing = pieces.extend_routing(routing, experts, cache and cache.directory.traffic)
    if is_window and cache and pieces.rank_experts:
        pool.value = dataclasses.replace(pool.value, cache=pieces.rank_experts(cache))
    if is_window and pieces.compute_logits is not None:
        return pieces.compute_logits(residual)._replace(routing=routing, captured=captured or None), state
    if residual.update is not None:
        residual = pieces.add_pending_update(residual)
    chunk_experts = (*x.chunk_experts, *experts) if record else ()
    return Activations(residual, context, routing, chunk_experts, captured or None), state


_layer_traced_once, _tapped_layer_traced_once = jax.jit(layer), jax.jit(tapped_layer)  # for all layers of one shape


def _in_line(decoder: Decoder) -> Pieces:
    layers = [functools.partial(_layer_traced_once, each) for each in decoder.layers]
    tapped_layers = [functools.partial(_tapped_layer_traced_once, each) for each in decoder.layers]
    return Pieces.of(decoder, functools.partial, layers, tapped_layers)


def verify(
    decoder: Decoder, state: RoleState, x: Batch | Activations, taps: StageTaps | None = None
) -> tuple[Activations | ModelOutput, RoleState]:
    """A stage's part of a decode step."""
    if taps and not taps.adapter:
        decoder = without_adapters(decoder)
    with jax.named_scope("verify"):
        return forward(_in_line(decoder), state, x, taps)
