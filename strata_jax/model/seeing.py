"""Pictures in whole sequences: they fill the runs of pad tokens in the ids, in order."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from strata_jax.errors import StrataError
from strata_jax.model.encoder import TOKEN_SIDE, Encoder, Patches
from strata_jax.model.picture_rows import GivenEmbeddings, PictureSpans, Rotary, rotary_positions
from strata_jax.model.points import ENCODER, Points, Tap


class Seen(NamedTuple):
    """What the embedding takes, for all sequences' rows one after another."""

    rotary: Rotary
    given: GivenEmbeddings
    fits: Array  # bool[]: whether the pad tokens are those of the pictures


def pixels_of(pictures: Any) -> list[Any]:
    """From a user's argument."""
    if not isinstance(pictures, list | tuple):
        raise StrataError(f"pictures must be a list, not a {type(pictures).__name__}")
    arrays = [getattr(each, "pixels", each) for each in pictures]
    for each in arrays:
        if not isinstance(each, np.ndarray | Array):
            raise StrataError(
                f"a picture must be a Picture or its pixels, not a {type(each).__name__}; "
                "model.template.picture makes one"
            )
    return arrays


def see(
    encoder: Encoder, ids: Array, pictures: Sequence[Any], pad: int, points: Points
) -> tuple[Seen, dict[str, list[Array]]]:
    """Also returns the encoder's captures, with an array for each picture."""
    patches = [Patches.of(pixels) for pixels in pictures]
    grids = tuple((pixels.shape[0] // TOKEN_SIDE, pixels.shape[1] // TOKEN_SIDE) for pixels in pictures)
    places, rotary, fits = _place(ids.reshape(-1, ids.shape[-1]) == pad, grids)
    if not isinstance(fits, jax.core.Tracer) and not fits:
        raise StrataError(
            f"the pictures need runs of {[rows * columns for rows, columns in grids]} pad tokens (id {pad}), each "
            f"within one sequence, and the ids' {int((ids == pad).sum())} pad tokens are not such runs"
        )
    encoded, captured = [], defaultdict(list)
    for each in patches:
        tap = Tap(points.within(ENCODER))
        encoded.append(encoder(each, tap))
        for name, value in tap.captured.items():
            captured[ENCODER + name].append(value)
    return Seen(rotary, _spread(encoded, places, size=ids.size), fits), dict(captured)


@functools.partial(jax.jit, static_argnames="grids")
def _place(is_pad: Array, grids: tuple[tuple[int, int], ...]) -> tuple[Array, Rotary, Array]:
    """The row of each of the pictures' tokens, all rows' positions, and whether the pads fit the pictures."""
    rows, columns = np.array(grids).T
    tokens, length = rows * columns, is_pad.shape[1]
    (places,) = jnp.nonzero(is_pad.ravel(), size=tokens.sum())
    owner, start = jnp.divmod(places[tokens.cumsum() - tokens], length)
    last_owner, last = jnp.divmod(places[tokens.cumsum() - 1], length)
    fits = (is_pad.sum() == tokens.sum()) & (last_owner == owner).all() & (last + 1 - start == tokens).all()
    sequence, index = jnp.divmod(jnp.arange(is_pad.size), length)
    spans = PictureSpans(start, jnp.where(sequence[:, None] == owner, rows, 0), columns)
    return places, Rotary.of(index, lambda index: rotary_positions(index, spans)), fits


@functools.partial(jax.jit, static_argnames="size")
def _spread(encoded: list[Array], places: Array, size: int) -> GivenEmbeddings:
    values = jnp.zeros((size, encoded[0].shape[1]), jnp.float32).at[places].set(jnp.concatenate(encoded))
    return GivenEmbeddings(values, jnp.zeros(size, bool).at[places].set(True))
