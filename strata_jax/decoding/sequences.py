"""The bookkeeping of a step, on the device: lay the window out, sample, and accept what the model agrees with.

Accepting a row is only a matter of moving `num_computed` past it. Every cache is addressed by position, so a rejected
row is simply overwritten later.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.mailbox import Port
from pallas_kernels.rows import TILE, Rows, by_tile
from strata_jax.decoding.masks import MaskFormat
from strata_jax.decoding.sampling import (
    MOST_ALTERNATIVES,
    SamplingParams,
    TopLogprobs,
    add_biases,
    apply_mask,
    penalise,
    sample,
    top_k,
)
from strata_jax.decoding.stage import Logits
from strata_jax.decoding.state import MOST_DRAFTS, SequenceState, StepInputs, VerifyResult


class Accepted(NamedTuple):
    by_slot: VerifyResult
    next_tokens: Array  # int32[rows]: the token after each row of the window


class MasksDue(NamedTuple):
    """Which grammars' masks the host will send for a step."""

    step: Array  # int32[]: its number
    has_mask: Array  # int32[slots]


def row_counts(sequences: SequenceState, inputs: StepInputs) -> Array:
    """Of each slot's next window: its unread tokens and then its drafts. A sequence's last token is never read."""
    end = jnp.minimum(sequences.length + sequences.drafts.length, sequences.max_length - 1)
    return jnp.clip(end - sequences.num_computed, 0, inputs.max_rows)


def append_drafts(sequences: SequenceState) -> SequenceState:
    """Put the drafts after the known tokens, where the window and the penalties read them."""
    slots = jnp.arange(len(sequences.length))[:, None]
    places = sequences.length[:, None] + jnp.arange(MOST_DRAFTS)
    return sequences._replace(tokens=sequences.tokens.at[slots, places].set(sequences.drafts.tokens, mode="drop"))


def recent_tokens(sequences: SequenceState, rows: Rows, lookback: int) -> Array:
    """int32[rows, lookback]: each row's token and then those before it, padded with -1."""
    places = rows.position[:, None] - jnp.arange(lookback)
    return jnp.where(places >= 0, sequences.tokens[rows.slot[:, None], places], -1)


class _Sampled(NamedTuple):
    tokens: Array  # int32[rows]
    top: TopLogprobs  # [rows, MOST_ALTERNATIVES]
    has_all_masks: Array  # bool[slots]


def _sample_rows(sequences: SequenceState, rows: Rows, logits: Logits, due: MasksDue, mask_port: Port) -> _Sampled:
    """By the cheapest of three branches that serves every row. They agree on a row that more than one could serve."""
    unconstrained = due.has_mask == 0

    def params_of(slot: Array) -> SamplingParams:
        return jax.tree.map(lambda each: each[slot], sequences.sampling)

    def no_alternatives() -> TopLogprobs:
        shape = len(rows.slot), min(MOST_ALTERNATIVES, logits.values.shape[1])
        return TopLogprobs(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32))

    def alternatives() -> TopLogprobs:
        top = top_k(logits.values, MOST_ALTERNATIVES)
        return top._replace(values=top.values - logits.logsumexp[:, None])

    def greedy() -> _Sampled:
        return _Sampled(jnp.argmax(logits.values, 1), no_alternatives(), unconstrained)

    def with_temperature() -> _Sampled:
        def tile(values: Array, slot: Array, length: Array) -> Array:
            return sample(values, length, params_of(slot), filters=False)

        return _Sampled(by_tile(tile, logits.values, rows.slot, rows.length), no_alternatives(), unconstrained)

    def with_everything() -> _Sampled:
        def tile(operands: list[Array]) -> Array:
            values, slot, length, banned = operands
            params, history = params_of(slot), sequences.tokens[slot]
            values = lax.cond(params.has_bias.any(), lambda: add_biases(values, params), lambda: values)
            values = lax.cond(
                params.has_penalty.any(), lambda: penalise(values, history, length, params), lambda: values
            )
            return sample(lax.optimization_barrier(apply_mask(values, ~banned)), length, params, filters=True)

        masks = MaskFormat(len(unconstrained), *logits.values.shape).receive(mask_port, due.step, ~unconstrained.all())
        by_row = logits.values, rows.slot, rows.length, masks.banned
        tokens = lax.map(tile, [each.reshape(-1, TILE, *each.shape[1:]) for each in by_row]).reshape(-1)
        wanted = ((rows.count > 0) & (sequences.sampling.alternatives > 0)).any()
        return _Sampled(tokens, lax.cond(wanted, alternatives, no_alternatives), unconstrained | masks.arrived)

    params = sequences.sampling
    needs_everything = (
        params.has_bias | params.has_penalty | params.has_filter | (params.alternatives > 0) | ~unconstrained
    )
    branches = jnp.where(needs_everything, 2, jnp.where(params.temperature > 0, 1, 0))
    return lax.switch(jnp.where(rows.count > 0, branches, 0).max(), [greedy, with_temperature, with_everything])


def accept(
    sequences: SequenceState,
    rows: Rows,
    logits: Logits,
    due: MasksDue,
    mask_port: Port,
    end_tokens: tuple[int, ...],
) -> tuple[Accepted, SequenceState]:
    """Keep each slot's rows up to the first whose sampled token is not the next row's draft, or is an end token."""
    sampled = _sample_rows(sequences, rows, logits, due, mask_port)
    following = sequences.tokens[rows.slot, rows.length]
    in_prompt = rows.length < sequences.length[rows.slot]
    tokens = jnp.where(in_prompt, following, sampled.tokens)
    logprobs = jnp.take_along_axis(logits.values, tokens[:, None], 1)[:, 0] - logits.logsumexp
    heeds_ends = ~in_prompt & (sequences.sampling.ignore_eos[rows.slot] == 0)
    ends = heeds_ends & jnp.isin(tokens, jnp.array(end_tokens, jnp.int32))

    slot_rows = jnp.minimum(rows.first[:, None] + jnp.arange(TILE), len(tokens) - 1)
    stops = ((tokens != following) | ends)[slot_rows]
    kept = jnp.minimum(jnp.where(stops, jnp.arange(1, TILE + 1), TILE).min(1), rows.count)
    kept = jnp.where(sampled.has_all_masks, kept, 0)
    verified = VerifyResult(
        num_rows=rows.count,
        num_kept=kept,
        tokens=tokens[slot_rows],
        logprobs=logprobs[slot_rows],
        top=jax.tree.map(lambda each: each[slot_rows], sampled.top),
    )

    moved = kept > 0
    last_row = rows.first + kept - 1
    num_computed = sequences.num_computed + kept
    length = jnp.where(moved, jnp.maximum(sequences.length, num_computed + 1), sequences.length)
    place = jnp.where(moved, num_computed, sequences.tokens.shape[1])
    return Accepted(verified, tokens), sequences._replace(
        tokens=sequences.tokens.at[jnp.arange(len(kept)), place].set(tokens[last_row], mode="drop"),
        length=length,
        num_computed=num_computed,
        state_position=jnp.where(rows.count > 0, sequences.num_computed, sequences.state_position),
        max_length=jnp.where(moved & ends[last_row], length, sequences.max_length),
    )
