"""The multi-token-prediction layer: from the state at position i and token i + 1, it predicts token i + 2."""

from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from pallas_kernels.residual import add_norm
from pallas_kernels.rows import Rows
from strata_jax.checkpoint import DraftCheckpoint, ModelConfig
from strata_jax.checkpoint.layout import draft_config
from strata_jax.model.decoder import Head, Layer, LayerState
from strata_jax.model.linear import Block, Linear, Projection, value_of
from strata_jax.model.residual import Residual
from strata_jax.model.shapes import checks_shapes
from strata_jax.model.step import Step
from strata_jax.model.weights import Source


class DraftHead(Block):
    """Immutable, and shared by all slots: the head's rows, their type and the token map travel together."""

    def __init__(self, config: ModelConfig, draft: DraftCheckpoint, source: Source, joint_norm: bool = False) -> None:
        """`source` has the draft's tensors. `joint_norm` takes one RMS over all the state's streams, not one each."""
        config = draft_config(draft.tensors, config)
        super().__init__(config, source)
        self.joint_norm = joint_norm
        self.embedding = Linear(source, draft.embedding)
        self.token_norm = nnx.Param(source.vector("nextn.enorm"))
        self.state_norm = nnx.Param(source.vector("nextn.hnorm"))
        self.eh_proj: Projection = Linear(source, "nextn.eh_proj")
        self.layer = Layer(config, source, sparse=draft.sparse)
        self.head = Head(config, source, draft.head, "nextn.shared_head_norm", "nextn.hc_head")
        self.token_map: Any = nnx.data(draft.token_map)

    @checks_shapes
    def join(
        self, hidden: Annotated[Array, "rows streams width"], tokens: Annotated[Array, "rows"]
    ) -> Annotated[Residual, "rows streams width"]:
        """The layer's input, from the model's state at each position and the token after it."""
        size, streams, width = hidden.shape

        def normed(x: Array, norm: nnx.Param[Array]) -> Array:
            _, result = add_norm(x, None, value_of(norm), self.config.eps, implementation=self.implementation)
            return result.reshape(size, -1, width)

        token = normed(self.embedding.take(tokens)[:, None], self.token_norm)
        state = normed(hidden.reshape(size, 1, -1) if self.joint_norm else hidden, self.state_norm)
        both = jnp.concatenate([jnp.repeat(token, streams, 1), state], -1).reshape(size * streams, -1)
        return Residual(self.project(both, self.eh_proj)[0].reshape(hidden.shape))

    def __call__(self, hidden: Array, tokens: Array, state: LayerState, rows: Rows) -> tuple[Array, Array, LayerState]:
        """Returns the state for the next draft, the logits float32[rows, head rows], and the layer's cache.

        To fill the cache, keep only the last: the compiler then drops the attention, the experts and the head.
        With `LayerState(None, None)` there is no cache, as in `Layer`, and the call has a gradient.
        """
        residual, state, _, _ = self.layer(self.join(hidden, tokens), state, None, Step.of(self.config, rows))
        hidden, logits = self.head(residual)
        assert logits is not None
        return hidden, logits, state
