"""One step of speculative decoding, written once for every placement.

open the window -> verify, stage by stage -> commit what is accepted -> propose the next drafts -> conclude
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from pallas_kernels.mailbox import Port
from pallas_kernels.rows import Rows
from strata_jax.decoding import sequences as bookkeeping
from strata_jax.decoding.own_proposer import propose_own
from strata_jax.decoding.proposers import (
    DrafterInputs,
    DrafterRows,
    MtpProposer,
    SuffixProposer,
    prefer_repeats,
)
from strata_jax.decoding.sequences import Accepted, MasksDue
from strata_jax.decoding.shortlist import score_strips
from strata_jax.decoding.stage import Batch, Logits, verify
from strata_jax.decoding.state import (
    DRAFTER,
    OWN_PROPOSER,
    SAMPLER,
    SEQUENCES,
    DecodeState,
    DraftTokens,
    Role,
    SequenceState,
    StepInputs,
    StepOutput,
)
from strata_jax.decoding.taps import StageTaps
from strata_jax.decoding.traced import Traced


class Executor(Protocol):
    """Decides where each part of a step runs, and how its inputs get there."""

    def __call__[State](
        self, role: Role, part: Callable[..., Any], state: State, *inputs: Any, **options: Any
    ) -> tuple[Any, State]:
        """`part([the role's weights,] state, *inputs, **options)`, which returns its output and the next state."""


@dataclass(frozen=True)
class StepConfig:
    """All that a step's programs depend on, beside shapes. No option of a request is here."""

    rows: int  # in the window
    head_drafts: bool  # otherwise the draft head only keeps its cache up
    suffix_match: int  # 0: no drafts from repeats
    lookback: int  # tokens that a row's embedding reads: its own, and those of its n-grams
    end_tokens: tuple[int, ...]
    shortlist_of: int  # the size of the vocabulary of which the head scores a shortlist; 0 if it scores all


class UserCode(NamedTuple):
    """What the requests of a window add to its step."""

    taps: Mapping[int, StageTaps | None]  # by stage
    propose: Traced | None  # a drafter, in place of the head's drafts and the repeats


NO_USER_CODE = UserCode({}, None)


def open_window(
    sequences: SequenceState, inputs: StepInputs, *, size: int, lookback: int
) -> tuple[Batch, SequenceState]:
    """Give each slot rows for its last token and its drafts, in a window of `size` rows."""
    sequences = sequences._replace(drafts=sequences.drafts.replaced(inputs.has_drafts == 1, inputs.drafts))
    sequences = bookkeeping.append_drafts(sequences)
    rows = Rows.of(
        size,
        first=inputs.first_row,
        count=bookkeeping.row_counts(sequences, inputs),
        start=sequences.num_computed,
        settled=sequences.state_position,
    )
    recent = bookkeeping.recent_tokens(sequences, rows, lookback)
    rotary = sequences.positions and sequences.positions.of_rows(rows)
    return Batch(recent, rows, inputs.ngram_rows, rotary), sequences


def commit(
    mask_port: Port,
    sequences: SequenceState,
    rows: Rows,
    logits: Logits,
    due: MasksDue,
    *,
    end_tokens: tuple[int, ...],
) -> tuple[Accepted, SequenceState]:
    with jax.named_scope("commit"):
        return bookkeeping.accept(sequences, rows, logits, due, mask_port, end_tokens)


def conclude(
    sequences: SequenceState, num_kept: Array, drafts: DraftTokens | None, *, suffix_match: int
) -> tuple[None, SequenceState]:
    """Choose the next drafts of the slots that took part."""
    with jax.named_scope("propose"):
        if drafts is None:
            drafts = DraftTokens.none(len(sequences.length))
        if suffix_match:
            repeats, _ = SuffixProposer(suffix_match).propose(None, sequences)
            drafts = prefer_repeats(drafts, repeats)
        return None, sequences._replace(drafts=sequences.drafts.replaced(num_kept > 0, drafts))


def decode_step(
    state: DecodeState, inputs: StepInputs, config: StepConfig, run: Executor, user: UserCode = NO_USER_CODE
) -> tuple[DecodeState, StepOutput]:
    """Verify each slot's drafts, accept those up to the first wrong one, and draft again.

    Each part is told only what it needs, so that steps of different configurations share its program.
    """
    window, sequences = run(SEQUENCES, open_window, state.sequences, inputs, size=config.rows, lookback=config.lookback)

    x, caches = window, state.caches
    captured: dict[str, Array] = {}
    for stage in caches.stages:
        x, caches[stage] = run(stage, verify, caches[stage], x, user.taps.get(stage.number))
        captured |= x.captured or {}
        x = x._replace(captured=None)

    due = MasksDue(inputs.number, inputs.has_mask)
    accepted, sequences = run(SAMPLER, commit, sequences, window.rows, x.logits, due, end_tokens=config.end_tokens)
    verified = accepted.by_slot
    kept = DrafterRows(
        hidden=x.hidden,
        tokens=accepted.next_tokens,
        first=window.rows.first,
        num_rows=verified.num_kept,
        start=window.rows.start,
        positions=sequences.positions,
    )

    drafts, own = None, state.own_proposer
    if DRAFTER in caches.layers and config.head_drafts and user.propose is None:
        strip_scores = None
        if config.shortlist_of:
            strip_scores, sequences = run(SEQUENCES, score_strips, sequences, kept.num_rows, vocab=config.shortlist_of)
        seen = DrafterInputs(kept, sequences.sampling.without_biases(), inputs.least_confidence, strip_scores)
        drafts, caches[DRAFTER] = run(DRAFTER, MtpProposer.propose, caches[DRAFTER], seen)
    elif DRAFTER in caches.layers:
        drafts, caches[DRAFTER] = run(DRAFTER, MtpProposer.draft_fill, caches[DRAFTER], kept, chunk=False)
    if user.propose is not None:
        # It takes the head's empty drafts, so that the next step's hand-off to the head cannot overtake this one's.
        seen_by_own = kept, sequences.tokens, sequences.sampling, drafts
        drafts, own = run(OWN_PROPOSER, propose_own, own, user.propose, *seen_by_own)

    suffix_match = config.suffix_match if user.propose is None else 0
    _, sequences = run(SEQUENCES, conclude, sequences, verified.num_kept, drafts, suffix_match=suffix_match)
    output = StepOutput(inputs.number, verified, sequences.drafts, x.routing, captured or None)
    return DecodeState(sequences, caches, own), output
