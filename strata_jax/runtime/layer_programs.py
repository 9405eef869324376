"""Runs a layer as one program or, if it has experts and no kernels, as one for each sublayer.

Without kernels, compiling is most of a first start, and layers of different kinds share most sublayers' programs.
A hooked layer is cut at the same places, and so rounds alike.
"""

import functools
from collections.abc import Callable

from jax import Array

from pallas_kernels.expert_cache import Pool
from strata_jax.decoding import stage
from strata_jax.decoding.taps import LayerTaps
from strata_jax.model import Layer, LayerState, Residual, Step
from strata_jax.model.decoder import LayerOutput
from strata_jax.model.feed_forward import FeedForward
from strata_jax.runtime.programs import bind

_LAYER_CALL = Layer.__call__


def _is_worth_cutting(layer: Layer) -> bool:
    """A dense layer may take little longer than a launch. And a user's own call has no sublayers that we know."""
    is_ours = type(layer).__call__ is _LAYER_CALL and type(layer.ffn) is FeedForward
    return is_ours and layer.implementation == "reference" and layer.ffn.router is not None


class LayerPart:
    """A sublayer, or a whole layer. It is given only the state that it uses, so that its programs serve any other."""

    def __init__(self, module: Layer) -> None:
        self._module = module
        self.program = bind(stage.layer, module, donate=(2, 3))

    @functools.cached_property
    def _tapped_program(self) -> Callable[..., LayerOutput]:
        return bind(stage.tapped_layer, self._module, donate=(2, 3))

    def share_of(self, state: LayerState, pool: Pool | None) -> tuple[LayerState, Pool | None]:
        own_state = LayerState(
            mixer=None if self._module.mixer is None else state.mixer,
            ngram=None if self._module.ngram is None else state.ngram,
        )
        if pool and self._module.ffn is None:
            pool = pool.only_pages()
        return own_state, pool and stage.pool_if_used(own_state, pool)

    def _has_point(self, name: str) -> bool:
        owner = self._module.mixer if name.startswith("mixer.") else self._module.ffn
        return owner is not None

    def __call__(self, before: LayerOutput, context: Step, taps: LayerTaps | None) -> LayerOutput:
        inputs = before.residual, *self.share_of(before.state, before.pool), context
        if own_taps := taps and taps.only(self._has_point):
            after = self._tapped_program(*inputs, own_taps)
        else:
            residual, state, pool, experts = self.program(*inputs)
            after = LayerOutput(residual, state, pool, experts, captured={})
        state = LayerState(*(old if new is None else new for old, new in zip(before.state, after.state, strict=True)))
        pool = after.pool or before.pool
        if self._module.ffn is None and before.pool and after.pool:
            pool = before.pool.with_paged_memory(after.pool.paged_memory)
        return LayerOutput(after.residual, state, pool, after.experts, before.captured | after.captured)


class LayerPrograms:
    def __init__(self, layer: Layer) -> None:
        modules = layer.sublayers() if _is_worth_cutting(layer) else [layer]
        self.parts = [LayerPart(each) for each in modules]

    def tapped(
        self, residual: Residual, state: LayerState, pool: Pool | None, context: Step, taps: LayerTaps | None
    ) -> LayerOutput:
        """As `stage.tapped_layer`."""
        output = LayerOutput(residual, state, pool, experts=None, captured={})
        for part in self.parts:
            output = part(output, context, taps)
        return output

    def __call__(
        self, residual: Residual, state: LayerState, pool: Pool | None, context: Step
    ) -> tuple[Residual, LayerState, Pool | None, Array | None]:
        """As `stage.layer`."""
        output = self.tapped(residual, state, pool, context, taps=None)
        return output.residual, output.state, output.pool, output.experts
