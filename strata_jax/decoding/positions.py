"""Rotary positions in a decode step. Its rows lie after the prompt's pictures, so they need no list of those."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.attention import INDEX_BLOCK
from pallas_kernels.rows import Rows
from strata_jax.model.picture_rows import PictureSpans, Rotary, rotary_positions
from strata_jax.text.pictures import PlacedPicture

_LOOKBACK = INDEX_BLOCK - 1  # an index block can begin so far before its last row, and so inside the last picture


def spans_of(pictures: tuple[PlacedPicture, ...]) -> PictureSpans:
    listed = [(each.start, each.picture.rows, each.picture.columns) for each in pictures]
    return PictureSpans(*np.array(listed, np.int32).reshape(-1, 3).T)


class TextPositions(NamedTuple):
    """Of one sequence, or with a leading axis, of each slot's. Zeros describe a text without pictures."""

    start: Any  # int32[]: the index of the first token after the last picture
    lag: Any  # int32[]: of the rotary position behind the index, from there on
    before: Any  # int32[_LOOKBACK, 3]: the rotary positions of the tokens just before `start`

    @classmethod
    def after(cls, pictures: tuple[PlacedPicture, ...]) -> "TextPositions":
        start = pictures[-1].end if pictures else 0
        *before, first = rotary_positions(np.arange(start - _LOOKBACK, start + 1), spans_of(pictures))
        return cls(np.int32(start), np.int32(start - first[0]), np.array(before))

    def of_rows(self, rows: Rows) -> Rotary:
        def at(index: Array) -> Array:
            past = index - self.start[rows.slot]
            earlier = self.before[rows.slot, jnp.clip(past + _LOOKBACK, 0, _LOOKBACK - 1)]
            return jnp.where(past[:, None] < 0, earlier, (index - self.lag[rows.slot])[:, None])

        return Rotary.of(rows.position, at)
