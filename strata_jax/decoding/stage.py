"""Consecutive layers on one device, with their state and their expert cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.rows import by_tile
from strata_jax.decoding.programs import Recycling, bind, zeros_on
from strata_jax.model import Decoder, Embedding, Head, Layer, LayerState, Residual, StateShape, Step
from strata_jax.model.residual import Entry


class Verdict(NamedTuple):
    hidden: Array  # what the draft head takes
    logits: Any = None
    normalizer: Any = None  # the log of each row's sum of exponentials


def _embed(embedding: Embedding, *inputs: Any) -> tuple[Residual, Step]:
    return embedding(*inputs)


def _layer(layer: Layer, residual: Residual, state: LayerState, cache: ExpertCache | None, step: Step) -> Any:
    with jax.named_scope("read_prompt" if step.rows.chunk else "verify"):
        return layer(residual, state, cache, step)


def _judge(head: Head, residual: Residual, *, with_logits: bool = True) -> Verdict:
    with jax.named_scope("head"):
        hidden, logits = head(residual, with_logits)
        return (
            Verdict(hidden)
            if logits is None
            else Verdict(hidden, logits, by_tile(lambda x: jax.nn.logsumexp(x, 1), logits))
        )


def verify(
    decoder: Decoder, inputs: Any, states: list[LayerState], cache: ExpertCache | None, *, with_picks: bool
) -> Any:
    with jax.named_scope("verify"):
        residual, step = inputs if decoder.embedding is None else decoder.embedding(*inputs)
        residual, states, cache, picks = decoder(residual, states, cache, step)
        output = (
            (decoder.layers[-1].ffn_entry.settle(residual), step)
            if decoder.head is None
            else _judge(decoder.head, residual)
        )
        return (output, [each for each in picks if each is not None and with_picks]), states, cache


def _copy[T](inputs: T) -> tuple[T]:
    return (jax.tree.map(jnp.copy, inputs),)


class Stage:
    """On kernels, a window is one program, and so one CUDA graph. Anything else runs a layer at a time: layers of one
    shape then share a program, whatever the split, and XLA cannot fuse across their edges."""

    def __init__(
        self, decoder: Decoder, device: Any, shape: StateShape, new_cache: Callable[[], ExpertCache] | None
    ) -> None:
        self.decoder, self.device, self.shape, self._new_cache = decoder, device, shape, new_cache
        self.whole = decoder.layers[0].implementation != "reference"
        self._embed = bind(_embed, decoder.embedding)
        self._layers = [bind(_layer, layer, donate=(2, 3)) for layer in decoder.layers]
        self._settle = bind(Entry.settle, decoder.layers[-1].ffn_entry)
        self.judge = bind(_judge, decoder.head, static=("with_logits",))
        self.reset()

    def reset(self) -> None:
        self._verify = Recycling(verify, self.device, self.decoder, donate=(2, 3), static=("with_picks",))
        self._land = Recycling(_copy, self.device)
        self.states: list[LayerState] = []
        self.cache: ExpertCache | None = None  # dropped first, so that there is room for the new one
        self.cache = self._new_cache() if self._new_cache else None
        self.states = zeros_on(self.device, lambda: self.decoder.empty_state(self.shape))

    def read(self, inputs: Any) -> tuple[tuple[Residual, Step], list[Array]]:
        """Run the layers on the last stage's output or the embedding's inputs. Also returns the experts picked."""
        residual, step = inputs if self.decoder.embedding is None else self._embed(*inputs)
        picked = []
        for i, layer in enumerate(self._layers):
            residual, self.states[i], self.cache, picks = layer(residual, self.states[i], self.cache, step)
            picked += [] if picks is None else [picks]
        return (residual if residual.update is None else self._settle(residual), step), picked

    def land[T](self, inputs: T) -> T:
        """Move a window's inputs here from the host or another device. For a graph, to the same place each time."""
        inputs = jax.device_put(inputs, self.device)
        return self._land(inputs)[0] if self.whole else inputs

    def verify(self, inputs: Any, with_picks: bool) -> tuple[Any, list[Array]]:
        """As `read`, for a window. The last stage goes on to a `Verdict`, which lasts until the next window."""
        if self.whole:
            result, self.states, self.cache = self._verify(inputs, self.states, self.cache, with_picks=with_picks)
            return result
        output, picked = self.read(inputs)
        return output if self.decoder.head is None else self.judge(output[0]), picked if with_picks else []
