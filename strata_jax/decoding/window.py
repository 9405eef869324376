"""The bookkeeping of a round, on the device: open a window, accept what the model agrees with, propose the next drafts.

Committing a row is only a matter of moving `position` past it. Every cache and ring is addressed by position, and the
recurrent state takes accepted rows in at the start of the next window.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.rows import TILE, Rows, by_tile
from strata_jax.decoding.sampling import MOST_ALTERNATIVES, Needs, Settings, best, penalise, pick

MOST_DRAFTS = TILE - 1
_LONGEST_MATCH = 8  # of two repeats, the longer wins up to this length, and then the later


class Progress(NamedTuple):
    """Where each slot's sequence stands."""

    tokens: Any  # int32[slots, capacity]: `length` known ones, then `drafts` proposed ones
    length: Any  # int32[slots]
    drafts: Any
    position: Any  # of the first token that the model has not read
    settled: Any
    limit: Any  # the length at which the sequence ends; an end token lowers it


class Outcome(NamedTuple):
    """What a window gave, by slot and then by the slot's row."""

    count: Any  # int32[slots]: rows offered
    kept: Any  # rows committed; the pick of each is a token
    picks: Any  # int32[slots, TILE]
    logprobs: Any
    alternatives: Any  # (log-probabilities, ids), each [slots, TILE, MOST_ALTERNATIVES], or None


class Proposal(NamedTuple):
    tokens: Any  # int32[slots, MOST_DRAFTS]
    probabilities: Any  # the draft head's own; NaN for a draft from elsewhere
    count: Any  # int32[slots]


def row_counts(progress: Progress, lanes: Array) -> Array:
    """Of each slot's next window. `lanes` is int32[2, slots]: each slot's first row and most rows."""
    unread = jnp.minimum(progress.length + progress.drafts, progress.limit - 1) - progress.position
    return jnp.clip(unread, 0, lanes[1])


def open_window(progress: Progress, lanes: Array, *, size: int, lookback: int) -> tuple[Array, Rows]:
    """Returns what `Embedding` takes."""
    rows = Rows.of(size, lanes[0], row_counts(progress, lanes), progress.position, progress.settled)
    places = rows.position[:, None] - jnp.arange(lookback)
    return jnp.where(places >= 0, progress.tokens[rows.slot[:, None], places], -1), rows


def accept(
    progress: Progress,
    settings: Settings,
    rows: Rows,
    logits: Array,
    normalizer: Array,
    allowed: Array | None,
    *,
    needs: Needs,
    end_tokens: tuple[int, ...],
) -> tuple[Progress, Outcome, Array]:
    """Keep each slot's rows up to the first wrong draft or end token. Also returns the token after each row.

    `normalizer` is the log of each row's sum of exponentials, and `allowed` a grammar's bool[slots, vocab].
    """

    def choose(logits: Array, slot: Array, length: Array) -> Array:
        own = jax.tree.map(lambda each: each[slot], settings)
        logits = penalise(logits, progress.tokens[slot], length, own) if needs.penalties else logits
        return pick(logits if allowed is None else jnp.where(allowed[slot], logits, -jnp.inf), length, own, needs)

    following = progress.tokens[rows.slot, rows.length]
    in_prompt = rows.length < progress.length[rows.slot]
    picks = jnp.where(in_prompt, following, by_tile(choose, logits, rows.slot, rows.length))
    ends = jnp.isin(picks, jnp.array(end_tokens, jnp.int32)) & ~in_prompt & ~settings.ignore_eos[rows.slot]
    logprobs = jnp.take_along_axis(logits, picks[:, None], 1)[:, 0] - normalizer

    by_slot = jnp.minimum(rows.first[:, None] + jnp.arange(TILE), len(picks) - 1)
    stops = ((picks != following) | ends)[by_slot]
    kept = jnp.minimum(jnp.where(stops, jnp.arange(1, TILE + 1), TILE).min(1), rows.count)
    last, moved, position = rows.first + kept - 1, kept > 0, progress.position + kept
    length = jnp.where(moved, jnp.maximum(progress.length, position + 1), progress.length)
    place = jnp.where(moved, position, progress.tokens.shape[1])
    progress = Progress(
        tokens=progress.tokens.at[jnp.arange(len(kept)), place].set(picks[last], mode="drop"),
        length=length,
        drafts=jnp.where(moved, 0, progress.drafts),
        position=position,
        settled=jnp.where(moved, progress.position, progress.settled),
        limit=jnp.where(moved & ends[last], length, progress.limit),
    )
    alternatives = None
    if needs.alternatives:
        values, ids = best(logits, MOST_ALTERNATIVES)
        alternatives = (values - normalizer[:, None])[by_slot], ids[by_slot]
    return progress, Outcome(rows.count, kept, picks[by_slot], logprobs[by_slot], alternatives), picks


def _continue_repeat(tokens: Array, length: Array, least: int) -> tuple[Array, Array]:
    """What followed an earlier occurrence of one sequence's last `least` tokens or more, and whether there is one."""
    places = jnp.arange(len(tokens))
    matching, matched = places < length - 1, jnp.zeros_like(places)
    for back in range(max(least, _LONGEST_MATCH)):
        matching &= (places >= back) & (jnp.pad(tokens, (back, 0))[: len(tokens)] == tokens[length - 1 - back])
        matched += matching
    longest, end = jnp.divmod((matched * len(tokens) + places).max(), len(tokens))
    return tokens[end + 1 + jnp.arange(MOST_DRAFTS) % jnp.maximum(length - 1 - end, 1)], longest >= least


def propose(progress: Progress, head: tuple[Array, Array] | None, min_p: float, suffix: int) -> Proposal:
    """The head's drafts [slots, steps] up to the first unsure one, or a repeat's where it begins as they do."""
    slots = len(progress.length)
    proposal = Proposal(
        jnp.zeros((slots, MOST_DRAFTS), jnp.int32), jnp.full((slots, MOST_DRAFTS), jnp.nan), jnp.zeros(slots, jnp.int32)
    )
    if head is not None:
        steps = head[0].shape[1]
        count = jnp.where(head[1] >= min_p, steps, jnp.arange(steps)).min(1)
        tokens, probabilities = (jnp.pad(each, ((0, 0), (0, MOST_DRAFTS - steps))) for each in head)
        proposal = Proposal(tokens, probabilities, count)
    if not suffix:
        return proposal
    repeat, found = jax.vmap(_continue_repeat, (0, 0, None))(progress.tokens, progress.length, suffix)
    taken = found & ((proposal.count == 0) | (repeat[:, 0] == proposal.tokens[:, 0]))
    return Proposal(
        jnp.where(taken[:, None], repeat, proposal.tokens),
        jnp.where(taken[:, None], jnp.nan, proposal.probabilities),
        jnp.where(taken, MOST_DRAFTS, proposal.count),
    )


def with_drafts(progress: Progress, proposal: Proposal, chosen: Array) -> Progress:
    """Put the proposal after the known tokens of the `chosen` slots."""
    places = jnp.where(chosen[:, None], progress.length[:, None] + jnp.arange(MOST_DRAFTS), progress.tokens.shape[1])
    tokens = progress.tokens.at[jnp.arange(len(chosen))[:, None], places].set(proposal.tokens, mode="drop")
    return progress._replace(tokens=tokens, drafts=jnp.where(chosen, proposal.count, progress.drafts))
