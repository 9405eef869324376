"""The part of a large vocabulary that the draft head scores, so that a draft reads less of the output matrix.

It is chosen in strips of 16 neighbouring ids, as the kernels read the matrix. A strip is likely if the text has used
it, or many near it: a tokenizer numbers the words of one language together. And low ids are the commonest.
"""

import math

import jax.numpy as jnp
from jax import Array

from pallas_kernels.simt import Implementation
from pallas_kernels.top_k import best_blocks
from pallas_kernels.weights import TILE_ROWS
from strata_jax.decoding.noise import gumbel
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.decoding.state import SequenceState

STRIPS = 3880  # a quarter of Flash-Next's. Fewer would cover too little of a text, whatever the vocabulary.
LEAST_VOCAB = 2 * STRIPS * TILE_ROWS  # a smaller one is scored whole
_NEIGHBOURS = 64  # strips
# Beside 1 for a strip that the text has used. `experiments.draft_coverage` changes little with any of these.
_IF_ALL_NEIGHBOURS_ARE_USED, _FOR_THE_FIRST_STRIP, _STRIPS_TO_HALVE_THAT = 3, 2.5, 200
_LUCKY_TOKENS = 64
_SURE = 100


def strip_scores(tokens: Array, is_known: Array, vocab: int) -> Array:
    """float32[strips], higher for the likelier, after the `tokens` that `is_known` marks."""
    strips = math.ceil(vocab / TILE_ROWS)
    padded = strips + -strips % _NEIGHBOURS
    used = jnp.zeros(padded, jnp.float32).at[jnp.where(is_known, tokens // TILE_ROWS, padded)].set(1, mode="drop")
    nearby = jnp.repeat(used.reshape(-1, _NEIGHBOURS).mean(1), _NEIGHBOURS)
    commonness = _FOR_THE_FIRST_STRIP / (1 + jnp.arange(padded) / _STRIPS_TO_HALVE_THAT)
    return (used + _IF_ALL_NEIGHBOURS_ARE_USED * nearby + commonness)[:strips]


def score_strips(sequences: SequenceState, num_kept: Array, *, vocab: int) -> tuple[Array, SequenceState]:
    """A part of a step. Only the text of the slot that took part in it counts."""
    length = jnp.where(num_kept > 0, sequences.length, 0)
    is_known = jnp.arange(sequences.tokens.shape[1]) < length[:, None]
    return strip_scores(sequences.tokens, is_known, vocab), sequences


def choose(
    scores: Array, position: Array, sampling: SamplingParams, live: Array, vocab: int, implementation: Implementation
) -> Array:
    """The strips for each live slot's token at `position`.

    Where many tokens are about as likely, the pick is one of those with the most noise. So their strips are sure.
    """
    noise = gumbel(sampling.seed, position, jnp.arange(TILE_ROWS * len(scores)))
    is_lucky = (noise > math.log(vocab / _LUCKY_TOKENS)) & (live & (sampling.temperature > 0))[:, None]
    has_luck = is_lucky.reshape(len(noise), -1, TILE_ROWS).any((0, 2))
    return best_blocks(jnp.where(has_luck, _SURE, scores), STRIPS, implementation=implementation)
