"""The forward pass of a stage: consecutive layers on one device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import ExpertCache, end_window
from pallas_kernels.rows import Rows, by_tile
from strata_jax.decoding.state import Routing, StageState
from strata_jax.model import Decoder, Embedding, Head, Layer, LayerState, Residual, Step
from strata_jax.model.residual import Entry


class Batch(NamedTuple):
    """What the first stage takes: a window, or a chunk of a prompt."""

    recent: Array  # int32[rows, lookback]: each row's token and then those before it, padded with -1
    rows: Rows
    ngram_rows: Array | None  # from a table on disk


class Activations(NamedTuple):
    """What one stage hands to the next."""

    residual: Residual
    context: Step
    routing: Routing | None = None  # of the stages so far, for a window


class Logits(NamedTuple):
    values: Array  # float32[rows, vocab]
    logsumexp: Array  # float32[rows]


class ModelOutput(NamedTuple):
    """What the last stage gives."""

    hidden: Array  # float32[rows, streams, width]: what the draft head takes
    logits: Logits | None
    routing: Routing | None = None


def embed(embedding: Embedding, batch: Batch) -> Activations:
    return Activations(*embedding(batch.recent, batch.rows, batch.ngram_rows))


def layer(
    module: Layer, residual: Residual, state: LayerState, cache: ExpertCache | None, context: Step
) -> tuple[Residual, LayerState, ExpertCache | None, Array | None]:
    with jax.named_scope("prefill" if context.rows.chunk else "verify"):
        return module(residual, state, cache, context)


def compute_logits(head: Head, residual: Residual, *, with_logits: bool = True) -> ModelOutput:
    with jax.named_scope("head"):
        hidden, values = head(residual, with_logits)
        if values is None:
            return ModelOutput(hidden, None)
        return ModelOutput(hidden, Logits(values, by_tile(lambda tile: jax.nn.logsumexp(tile, 1), values)))


def extend_routing(_: None, earlier: Routing | None, experts: Sequence[Array], traffic: Array | None) -> Routing:
    """`traffic` is the expert cache's int32[layers, 2], if there is one."""
    hits, misses = jnp.zeros((2, len(experts)), jnp.int32) if traffic is None else traffic.T
    own = Routing(jnp.stack(experts, 1), hits, misses)
    if earlier is None:
        return own
    return Routing(
        experts=jnp.concatenate([earlier.experts, own.experts], 1),
        cache_hits=jnp.concatenate([earlier.cache_hits, own.cache_hits]),
        cache_misses=jnp.concatenate([earlier.cache_misses, own.cache_misses]),
    )


def rank_experts(_: None, cache: ExpertCache) -> ExpertCache:
    return end_window(cache)


class Pieces(NamedTuple):
    """The functions above, each bound to its module. They may be traced into one program, or each be a program."""

    embed: Callable[..., Activations] | None  # in the first stage
    layers: list[Callable[..., Any]]
    add_pending_update: Callable[..., Residual]
    extend_routing: Callable[..., Routing]
    rank_experts: Callable[..., ExpertCache]
    compute_logits: Callable[..., ModelOutput] | None  # in the last stage

    @classmethod
    def of(cls, decoder: Decoder, bind: Callable[[Callable[..., Any], Any], Callable[..., Any]]) -> "Pieces":
        return cls(
            embed=None if decoder.embedding is None else bind(embed, decoder.embedding),
            layers=[bind(layer, each) for each in decoder.layers],
            add_pending_update=bind(Entry.settle, decoder.layers[-1].ffn_entry),
            extend_routing=bind(extend_routing, None),
            rank_experts=bind(rank_experts, None),
            compute_logits=None if decoder.head is None else bind(compute_logits, decoder.head),
        )


def forward(pieces: Pieces, state: StageState, x: Batch | Activations) -> tuple[Activations | ModelOutput, StageState]:
    """The last stage takes a window on to its logits. A chunk's would be gigabytes, so it ends at the residual."""
    residual, context, routing = x if pieces.embed is None else pieces.embed(x)
    assert isinstance(residual, Residual) and isinstance(context, Step)
    is_window, experts = not context.rows.chunk, []
    for i, run_layer in enumerate(pieces.layers):
        residual, state.layers[i], state.expert_cache, routed = run_layer(
            residual, state.layers[i], state.expert_cache, context
        )
        if is_window and routed is not None:
            experts.append(routed)
    if experts:
        routing = pieces.extend_routing(routing, experts, state.expert_cache and state.expert_cache.directory.traffic)
    if is_window and state.expert_cache:
        state.expert_cache = pieces.rank_experts(state.expert_cache)
    if is_window and pieces.compute_logits is not None:
        return pieces.compute_logits(residual)._replace(routing=routing), state  # type: ignore[arg-type]
    if residual.update is not None:
        residual = pieces.add_pending_update(residual)
    return Activations(residual, context, routing), state  # type: ignore[arg-type]


_traced_once = jax.jit(layer)  # layers of one shape are traced and lowered once


def _in_line(function: Callable[..., Any], module: Any) -> Callable[..., Any]:
    return functools.partial(_traced_once if function is layer else function, module)


def verify(decoder: Decoder, state: StageState, x: Batch | Activations) -> tuple[Activations | ModelOutput, StageState]:
    """A stage's part of a decode step."""
    with jax.named_scope("verify"):
        return forward(Pieces.of(decoder, _in_line), state, x)
