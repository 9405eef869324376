"""The multi-token-prediction layer: from the state at position i and token i + 1, it predicts token i + 2."""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from pallas_kernels.expert_cache import Pool
from pallas_kernels.residual import add_norm
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import DraftCheckpoint, ModelConfig
from strata_jax.checkpoint.layout import draft_config
from strata_jax.model.decoder import Head, Layer, LayerState
from strata_jax.model.linear import Block, Linear, Projection, value_of
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary
from strata_jax.model.residual import Residual
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


class DraftOutput(NamedTuple):
    hidden: Array  # for the next draft
    logits: Array  # float32[rows, head rows], or those of a `Shortlist`
    state: LayerState
    pool: Any


class Shortlist(NamedTuple):
    """The logits that are wanted."""

    rows: Array  # int32[up to 8], of the window
    strips: Array  # int32[any], of the output matrix


class DraftHead(Block):
    """Immutable, and shared by all slots: the head's rows, their type and the token map travel together."""

    def __init__(
        self,
        config: ModelConfig,
        draft: DraftCheckpoint,
        source: Source,
        joint_norm: bool = False,
        *,
        cached: bool = False,
    ) -> None:
        """`source` has the draft's tensors. `joint_norm` takes one RMS over all the state's streams, not one each.

        With `cached`, its experts go through the expert cache, as those of a layer after the model's last.
        """
        config = draft_config(draft.tensors, config)
        super().__init__(config, source)
        self.joint_norm = joint_norm
        self.embedding = Linear(source, draft.embedding)
        self.token_norm = nnx.Param(source.vector("nextn.enorm"))
        self.state_norm = nnx.Param(source.vector("nextn.hnorm"))
        self.eh_proj: Projection = Linear(source, "nextn.eh_proj")
        self.layer = Layer(config, source, sparse=draft.sparse, cache_layer=config.layers if cached else None)
        self.head = Head(config, source, draft.head, "nextn.shared_head_norm", "nextn.hc_head")
        self.token_map: Any = nnx.data(draft.token_map)

    @checks_shapes
    def join(
        self,
        hidden: Annotated[Array, "rows streams width"],
        tokens: Annotated[Array, "rows"],
        given: GivenEmbeddings | None = None,
    ) -> Annotated[Residual, "rows streams width"]:
        """The layer's input, from the model's state at each position and the token after it, or its `given` row."""
        size, streams, width = hidden.shape

        def normed(x: Array, norm: nnx.Param[Array]) -> Array:
            _, result = add_norm(x, None, value_of(norm), self.config.eps, implementation=self.implementation)
            return result.reshape(size, -1, width)

        embedded = self.embedding.take(tokens)
        token = normed((embedded if given is None else given.over(embedded))[:, None], self.token_norm)
        state = normed(hidden.reshape(size, 1, -1) if self.joint_norm else hidden, self.state_norm)
        both = jnp.concatenate([jnp.repeat(token, streams, 1), state], -1).reshape(size * streams, -1)
        return Residual(self.project(both, self.eh_proj)[0].reshape(hidden.shape))

    def fill(
        self,
        hidden: Array,
        tokens: Array,
        state: LayerState,
        pool: Pool,
        rows: Rows,
        rotary: Rotary | None = None,
        given: GivenEmbeddings | None = None,
    ) -> tuple[LayerState, Any]:
        """Only extend the K/V. Nothing reads the attention's result, so the compiler drops it."""
        _, x, _ = self.layer.mixer_entry(self.join(hidden, tokens, given))
        _, mixer_state, filled = self.layer.mix(x, state.mixer, pool, Step.of(self.config, rows, rotary=rotary))
        return state._replace(mixer=mixer_state), filled

    def __call__(
        self,
        hidden: Array,
        tokens: Array,
        state: LayerState,
        rows: Rows,
        pool: Pool | None = None,
        wanted: Rows | None = None,
        rotary: Rotary | None = None,
        given: GivenEmbeddings | None = None,
        shortlist: Shortlist | None = None,
    ) -> DraftOutput:
        """Rows that are dead in `wanted` only extend the K/V, and so fetch no experts.

        `rotary` goes with `hidden`, and `given` with `tokens`, which are one position later.
        With `LayerState(None, None)` nothing is cached, as in `Layer`, and the call has a gradient.
        """
        step = Step.of(self.config, rows, rotary=rotary)._replace(routed=wanted)
        residual, state, pool, _ = self.layer(self.join(hidden, tokens, given), state, pool, step)
        hidden, logits = self.head(residual) if shortlist is None else self.head.some_logits(residual, *shortlist)
        assert logits is not None
        return DraftOutput(hidden, logits, state, pool)
