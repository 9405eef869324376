"""Picking a token as a pure function of (seed, position, logits).

The pick is the largest of logit / temperature + Gumbel noise, with the noise keyed by seed, position and token id. So
a draft is right exactly when it equals the target's pick, and a drafter that adds the same noise often is.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

MOST_ALTERNATIVES = 20
SHORTLIST = 64  # a top-k up to this is cut from a sorted list; any other cut is found by bisection


class Settings(NamedTuple):
    """One request's choices, or with a leading axis, each slot's or each row's."""

    temperature: Any = np.float32(0)
    top_k: Any = np.int32(0)
    top_p: Any = np.float32(1)
    min_p: Any = np.float32(0)
    presence_penalty: Any = np.float32(0)
    frequency_penalty: Any = np.float32(0)
    repetition_penalty: Any = np.float32(1)
    seed: Any = np.zeros(2, np.uint32)
    prompt_length: Any = np.int32(0)
    ignore_eos: Any = np.False_
    own_drafts: Any = np.False_  # the host supplies them


class Needs(NamedTuple):
    """The optional work that some request of a round wants. For the others it changes nothing."""

    noise: bool = False
    shortlist: bool = False
    bisection: bool = False
    penalties: bool = False
    alternatives: bool = False
    experts: bool = False

    @classmethod
    def of(cls, settings: Settings, *, alternatives: bool, experts: bool) -> "Needs":
        noise, short = settings.temperature > 0, 0 < settings.top_k <= SHORTLIST
        wide = not short and (settings.top_k > 0 or settings.top_p < 1)
        penalties = settings.presence_penalty or settings.frequency_penalty or settings.repetition_penalty != 1
        return cls(*map(bool, (noise, noise and short, noise and wide, penalties, alternatives, experts)))


def gumbel(seed: Array, position: Array, token: Array) -> Array:
    """float32[rows, tokens] from uint32[rows, 2], int32[rows] and int32[tokens]."""
    inputs = jnp.broadcast_arrays(
        seed[:, :1], seed[:, 1:], position[:, None].astype(jnp.uint32), token.astype(jnp.uint32)
    )
    bits, _ = threefry2x32_p.bind(*inputs)
    return -jnp.log(-jnp.log(((bits >> 9).astype(jnp.float32) + 0.5) * 2**-23))


def best(scores: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k` without sorting a whole vocabulary: the best scores lie in the runs with the best maxima."""
    rows, size = scores.shape
    if size <= SHORTLIST * count:
        return tuple(lax.top_k(scores, min(count, size)))  # type: ignore[return-value]
    runs = jnp.pad(scores, ((0, 0), (0, -size % SHORTLIST)), constant_values=-jnp.inf).reshape(rows, -1, SHORTLIST)
    chosen = lax.top_k(runs.max(-1), count)[1]
    values, places = lax.top_k(jnp.take_along_axis(runs, chosen[..., None], 1).reshape(rows, -1), count)
    return values, jnp.take_along_axis(chosen, places // SHORTLIST, 1) * SHORTLIST + places % SHORTLIST


def penalise(logits: Array, history: Array, length: Array, settings: Settings) -> Array:
    """Repetition looks at the whole text, history[rows, :length]; presence and frequency at the reply alone."""
    places = jnp.arange(history.shape[1])

    def counts(first: Any) -> Array:
        tokens = jnp.where((places >= first) & (places < length[:, None]), history, logits.shape[1])
        return jax.vmap(lambda row: jnp.bincount(row, length=logits.shape[1]))(tokens)

    repetition, in_reply = settings.repetition_penalty[:, None], counts(settings.prompt_length[:, None])
    logits = jnp.where(counts(0) > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits - (
        in_reply * settings.frequency_penalty[:, None] + (in_reply > 0) * settings.presence_penalty[:, None]
    )


def _shortlist_floor(gaps: Array, settings: Settings) -> Array:
    values = best(gaps, SHORTLIST)[0]
    within = jnp.arange(values.shape[1]) < settings.top_k[:, None]
    mass = jnp.where(within, jnp.exp(values), 0)
    running = jnp.cumsum(mass, 1)
    kept = within & ((running - mass < settings.top_p[:, None] * running[:, -1:]) | (settings.top_p[:, None] >= 1))
    return jnp.where(kept, values, 0).min(1)


def _bisected_floor(gaps: Array, settings: Settings) -> Array:
    depth = lax.bitcast_convert_type(jnp.abs(gaps), jnp.int32)  # sorts like the distance from the best

    def least_depth(weights: Array, wanted: Array) -> Array:
        def try_bit(bit: Array, found: Array) -> Array:
            trial = found | 1 << 30 - bit
            return jnp.where(jnp.where(depth < trial[:, None], weights, 0).sum(1) < wanted, trial, found)

        return jnp.minimum(lax.fori_loop(0, 31, try_bit, jnp.zeros(len(gaps), jnp.int32)), 0x7F800000)

    by_count = least_depth(jnp.ones_like(depth), jnp.where(settings.top_k > 0, settings.top_k, gaps.shape[1]))
    mass = jnp.where(depth <= by_count[:, None], jnp.exp(gaps), 0)
    by_mass = jnp.where(settings.top_p < 1, least_depth(mass, settings.top_p * mass.sum(1)), by_count)
    return -lax.bitcast_convert_type(jnp.minimum(by_count, by_mass), jnp.float32)


def pick(logits: Array, position: Array, settings: Settings, needs: Needs, token_ids: Array | None = None) -> Array:
    """The column chosen in each row for the token at `position`: temperature, then top-k, top-p and min-p."""
    greedy = jnp.argmax(logits, 1)
    if not needs.noise:
        return greedy
    gaps = (logits - logits.max(1, keepdims=True)) / jnp.where(settings.temperature > 0, settings.temperature, 1)[
        :, None
    ]
    floor, short = jnp.log(settings.min_p), (settings.top_k > 0) & (settings.top_k <= SHORTLIST)
    if needs.shortlist:
        floor = jnp.where(short, jnp.maximum(floor, _shortlist_floor(gaps, settings)), floor)
    if needs.bisection:
        floor = jnp.where(short, floor, jnp.maximum(floor, _bisected_floor(gaps, settings)))
    noise = gumbel(settings.seed, position, jnp.arange(logits.shape[1]) if token_ids is None else token_ids)
    sampled = jnp.argmax(jnp.where(gaps >= floor[:, None], gaps + noise, -jnp.inf), 1)
    return jnp.where(settings.temperature > 0, sampled, greedy)
