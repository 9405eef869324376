"""Sampling a token as a pure function of (seed, position, logits).

The token is the largest of logit / temperature + Gumbel noise, with the noise keyed by seed, position and token id. So
a draft is right exactly when it equals the model's own token, and a drafter that adds the same noise often is.

A request's options are data. Work that no row of a step needs is skipped by a branch inside the program.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from strata_jax.decoding.noise import gumbel
from strata_jax.options import MOST_BIASES

MOST_ALTERNATIVES = 20
SHORTLIST = 64  # a top-k up to this is cut from a sorted list; any other cut is found by bisection
_DIGIT_BITS = 4  # that one pass of the bisection settles
_CPU_DIGIT_BITS = 1  # a CPU pays for each comparison, and little for a pass


class SamplingParams(NamedTuple):
    """One request's choices, or with a leading axis, each slot's or each row's."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_penalty: Array
    seed: Array  # uint32[2]
    prompt_length: Array
    ignore_eos: Array  # 0 or 1
    alternatives: Array  # how many of the likeliest tokens to report
    bias_tokens: Array  # int32[MOST_BIASES], padded with -1
    biases: Array  # float32, likewise

    @classmethod
    def of(cls, *, seed: int = 0, logit_bias: Mapping[int, float] | None = None, **given: float) -> "SamplingParams":
        """In NumPy. The defaults are greedy decoding."""
        whole = {"top_k", "prompt_length", "ignore_eos", "alternatives"}
        values = dict.fromkeys(cls._fields, 0.0) | {"top_p": 1.0, "repetition_penalty": 1.0} | given
        arrays: dict[str, np.ndarray] = {
            name: np.array(value, np.int32 if name in whole else np.float32) for name, value in values.items()
        }
        arrays["seed"] = np.array(divmod(seed % 2**64, 2**32), np.uint32)
        biases, padding = logit_bias or {}, MOST_BIASES - len(logit_bias or {})
        arrays["bias_tokens"] = np.array([*biases, *[-1] * padding], np.int32)
        arrays["biases"] = np.array([*biases.values(), *[0] * padding], np.float32)
        return cls(**arrays)  # type: ignore[arg-type]

    def without_biases(self) -> "SamplingParams":
        """They are most of its bytes, which matters in a hand-off."""
        return self._replace(bias_tokens=None, biases=None)  # type: ignore[arg-type]

    @property
    def has_penalty(self) -> Array:
        return (self.presence_penalty != 0) | (self.frequency_penalty != 0) | (self.repetition_penalty != 1)

    @property
    def has_bias(self) -> Array:
        return self.bias_tokens[..., 0] >= 0

    @property
    def has_filter(self) -> Array:
        return (self.temperature > 0) & ((self.top_k > 0) | (self.top_p < 1))


class TopLogprobs(NamedTuple):
    """The largest values of each row, the largest first."""

    values: Array
    ids: Array


def top_k(scores: Array, count: int) -> TopLogprobs:
    """`lax.top_k` without sorting a whole vocabulary: the best scores lie in the runs with the best maxima."""
    rows, size = scores.shape
    if size <= SHORTLIST * count:
        return TopLogprobs(*lax.top_k(scores, min(count, size)))
    runs = jnp.pad(scores, ((0, 0), (0, -size % SHORTLIST)), constant_values=-jnp.inf).reshape(rows, -1, SHORTLIST)
    _, chosen = lax.top_k(runs.max(-1), count)
    values, places = lax.top_k(jnp.take_along_axis(runs, chosen[..., None], 1).reshape(rows, -1), count)
    return TopLogprobs(values, jnp.take_along_axis(chosen, places // SHORTLIST, 1) * SHORTLIST + places % SHORTLIST)


def add_biases(logits: Array, params: SamplingParams) -> Array:
    columns = jnp.where(params.bias_tokens < 0, logits.shape[1], params.bias_tokens)
    return logits.at[jnp.arange(len(logits))[:, None], columns].add(params.biases, mode="drop")


def penalise(logits: Array, history: Array, length: Array, params: SamplingParams) -> Array:
    """Repetition looks at the whole text, history[rows, :length]; presence and frequency at the reply alone."""
    places = jnp.arange(history.shape[1])

    def counts(first: Array | int) -> Array:
        tokens = jnp.where((places >= first) & (places < length[:, None]), history, logits.shape[1])
        return jax.vmap(lambda row: jnp.bincount(row, length=logits.shape[1]))(tokens)

    repetition = params.repetition_penalty[:, None]
    logits = jnp.where(counts(0) > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    in_reply = counts(params.prompt_length[:, None])
    return logits - (in_reply * params.frequency_penalty[:, None] + (in_reply > 0) * params.presence_penalty[:, None])


def apply_mask(logits: Array, masks: Array) -> Array:
    """Rule out the tokens whose bit is 0 in uint32[rows, ceil(vocab / 32)]."""
    bits = (masks[:, :, None] >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(len(masks), -1)
    return jnp.where(bits[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def _shortlist_floor(gaps: Array, params: SamplingParams) -> Array:
    values = top_k(gaps, SHORTLIST).values
    within = jnp.arange(values.shape[1]) < params.top_k[:, None]
    mass = jnp.where(within, jnp.exp(values), 0)
    running = jnp.cumsum(mass, 1)
    kept = within & ((running - mass < params.top_p[:, None] * running[:, -1:]) | (params.top_p[:, None] >= 1))
    return jnp.where(kept, values, 0).min(1)


def _bisect(gaps: Array, params: SamplingParams, digit_bits: int) -> Array:
    depth = lax.bitcast_convert_type(jnp.abs(gaps), jnp.uint32)  # sorts like the distance from the best
    deepest = jnp.full(len(gaps), np.float32(np.inf).view(np.uint32))

    def least_depth(weights: Array, wanted: Array) -> Array:
        """Up to which the weights reach `wanted`. Each pass over the vocabulary settles one digit."""

        def settle_digit(number: Array, found: Array) -> Array:
            shift = (32 - digit_bits * (number + 1)).astype(jnp.uint32)
            trials = found[:, None] | jnp.arange(1, 1 << digit_bits, dtype=jnp.uint32) << shift
            reached = jnp.where(depth[:, None] < trials[..., None], weights[:, None], 0).sum(2)
            return found | (reached < wanted[:, None]).sum(1, dtype=jnp.uint32) << shift

        return jnp.minimum(lax.fori_loop(0, 32 // digit_bits, settle_digit, jnp.zeros_like(deepest)), deepest)

    def least_for_top_k() -> Array:
        return jnp.where(params.top_k > 0, least_depth(jnp.ones(gaps.shape, jnp.int32), params.top_k), deepest)

    by_count = lax.cond((params.top_k > 0).any(), least_for_top_k, lambda: deepest)
    mass = jnp.where(depth <= by_count[:, None], jnp.exp(gaps), 0)
    by_mass = jnp.where(params.top_p < 1, least_depth(mass, params.top_p * mass.sum(1)), by_count)
    return -lax.bitcast_convert_type(jnp.minimum(by_count, by_mass), jnp.float32)


def _bisect_by_row(gaps: Array, params: SamplingParams) -> Array:
    """Skips rows that have no filter or whose logits are all equal, as those of a CPU's dead rows are."""

    def one_row(row: tuple[Array, SamplingParams]) -> Array:
        gaps, params = jax.tree.map(lambda each: each[None], row)
        needed = params.has_filter[0] & (gaps != 0).any()
        return lax.cond(needed, lambda: _bisect(gaps, params, _CPU_DIGIT_BITS)[0], lambda: jnp.float32(-jnp.inf))

    return lax.map(one_row, (gaps, params))


def _bisected_floor(gaps: Array, params: SamplingParams) -> Array:
    return lax.platform_dependent(
        cpu=lambda: _bisect_by_row(gaps, params), default=lambda: _bisect(gaps, params, _DIGIT_BITS)
    )


def _filter_floor(gaps: Array, params: SamplingParams) -> Array:
    """The lowest gap that top-k and top-p keep in each row."""
    short = (params.top_k > 0) & (params.top_k <= SHORTLIST)
    floor = jnp.full(len(gaps), -jnp.inf, jnp.float32)

    def only_for(rows: Array, find: Callable[[Array, SamplingParams], Array], floor: Array) -> Array:
        return lax.cond(rows.any(), lambda: jnp.where(rows, find(gaps, params), floor), lambda: floor)

    floor = only_for(params.has_filter & short, _shortlist_floor, floor)
    return only_for(params.has_filter & ~short, _bisected_floor, floor)


@functools.partial(jax.jit, static_argnames="filters")  # so that the programs which hold it share one trace
def sampling_scores(
    logits: Array, position: Array, params: SamplingParams, *, filters: bool, token_ids: Array | None = None
) -> Array:
    """The largest of each row is its token at `position`: temperature, then top-k and top-p, then min-p, then noise.

    Without `filters`, top-k and top-p are left out. `token_ids` names the columns of a part of the vocabulary.
    """
    sampled = params.temperature > 0
    gaps = (logits - logits.max(1, keepdims=True)) / jnp.where(sampled, params.temperature, 1)[:, None]
    floor = jnp.log(params.min_p)
    if filters:
        floor = jnp.maximum(floor, _filter_floor(gaps, params))
    noise = gumbel(params.seed, position, jnp.arange(logits.shape[1]) if token_ids is None else token_ids)
    return jnp.where(sampled[:, None], jnp.where(gaps >= floor[:, None], gaps + noise, -jnp.inf), logits)


def sample(logits: Array, position: Array, params: SamplingParams, *, filters: bool) -> Array:
    return jnp.argmax(sampling_scores(logits, position, params, filters=filters), 1)
