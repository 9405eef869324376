"""What pictures change about the decoder's rows: their rotary positions, and their embeddings.

A token has three rotary positions: time, row and column. Text at position p has (p, p, p). In a picture that begins at
p, the token in row r and column c has (p, p + r, p + c), and the text after it goes on at p + max(rows, columns).
Everything else, such as causality and the caches, follows a token's index in its sequence.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import INDEX_BLOCK


class PictureSpans(NamedTuple):
    """Where a sequence's pictures lie. Each field is int32[..., pictures]; a picture of 0 rows is padding."""

    start: Any  # the index of its first token
    rows: Any  # of tokens
    columns: Any


def rotary_positions(index: Any, spans: PictureSpans) -> Any:
    """int32[..., 3] for the tokens at int32[...] `index`. With NumPy arrays alone, it computes in NumPy."""
    offset = index[..., None] - spans.start
    xp = offset.__array_namespace__()
    tokens = spans.rows * spans.columns
    skipped = xp.where(offset >= tokens, xp.maximum(tokens - xp.maximum(spans.rows, spans.columns), 0), 0)
    within = xp.where((offset >= 0) & (offset < tokens), offset, 0)
    row, column = xp.divmod(within, xp.maximum(spans.columns, 1))
    time = index - (skipped + within).sum(-1)
    return xp.stack([time, time + row.sum(-1), time + column.sum(-1)], -1).astype(xp.int32)


class Rotary(NamedTuple):
    """The rotary positions of a pass's rows."""

    own: Array  # int32[rows, 3]
    block: Array  # those of the token at which the index block that a row would complete begins

    @classmethod
    def of(cls, index: Any, positions_at: Callable[[Any], Any]) -> "Rotary":
        """`positions_at` maps int32[rows] to int32[rows, 3]. What it gives for a negative index is never used."""
        return cls(positions_at(index), positions_at(index - (INDEX_BLOCK - 1)))


class GivenEmbeddings(NamedTuple):
    """Embeddings that take the place of some rows' looked-up ones."""

    values: Array | np.ndarray  # float[rows, width]
    is_given: Array | np.ndarray  # bool[rows]

    def over(self, looked_up: Array) -> Array:
        return jnp.where(self.is_given[:, None], self.values.astype(looked_up.dtype), looked_up)
