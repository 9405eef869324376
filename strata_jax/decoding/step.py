"""One step of speculative decoding, written once for every placement.

open the window -> verify, stage by stage -> commit what is accepted -> propose the next drafts -> conclude
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from pallas_kernels.mailbox import Port
from pallas_kernels.rows import Rows
from strata_jax.decoding import sequences as bookkeeping
from strata_jax.decoding.proposers import (
    DrafterInputs,
    DrafterRows,
    HostProposer,
    MtpProposer,
    SuffixProposer,
    prefer_repeats,
)
from strata_jax.decoding.sequences import Accepted
from strata_jax.decoding.stage import Batch, Logits, verify
from strata_jax.decoding.state import DecodeState, DraftTokens, SequenceState, StepInputs, StepOutput


class Role(NamedTuple):
    """A share of the work that stays on one device, with its weights and its state."""

    name: str
    number: int = 0


# These two are on the last stage's device, where the logits are.
SEQUENCES = Role("sequences")
SAMPLER = Role("sampler")  # its weights are the port at which grammars' masks arrive
DRAFTER = Role("drafter")


def stage_role(number: int) -> Role:
    return Role("stage", number)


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


def open_window(sequences: SequenceState, inputs: StepInputs, *, config: StepConfig) -> tuple[Batch, SequenceState]:
    """Give each slot rows for its last token and its drafts."""
    supplied, _ = HostProposer().propose(None, inputs)
    sequences = sequences._replace(drafts=sequences.drafts.replaced(inputs.has_drafts == 1, supplied))
    sequences = bookkeeping.append_drafts(sequences)
    rows = Rows.of(
        config.rows,
        first=inputs.first_row,
        count=bookkeeping.row_counts(sequences, inputs),
        start=sequences.num_computed,
        settled=sequences.state_position,
    )
    return Batch(bookkeeping.recent_tokens(sequences, rows, config.lookback), rows, inputs.ngram_rows), sequences


def commit(
    mask_port: Port, sequences: SequenceState, rows: Rows, logits: Logits, inputs: StepInputs, *, config: StepConfig
) -> tuple[Accepted, SequenceState]:
    with jax.named_scope("commit"):
        return bookkeeping.accept(sequences, rows, logits, inputs, mask_port, config.end_tokens)


def conclude(
    sequences: SequenceState, num_kept: Array, drafts: DraftTokens | None, *, config: StepConfig
) -> tuple[None, SequenceState]:
    """Choose the next drafts of the slots that took part."""
    with jax.named_scope("propose"):
        if drafts is None:
            drafts = DraftTokens.none(len(sequences.length))
        if config.suffix_match:
            repeats, _ = SuffixProposer(config.suffix_match).propose(None, sequences)
            drafts = prefer_repeats(drafts, repeats)
        return None, sequences._replace(drafts=sequences.drafts.replaced(num_kept > 0, drafts))


def decode_step(
    state: DecodeState, inputs: StepInputs, config: StepConfig, run: Executor
) -> tuple[DecodeState, StepOutput]:
    """Verify each slot's drafts, accept those up to the first wrong one, and draft again."""
    window, sequences = run(SEQUENCES, open_window, state.sequences, inputs, config=config)

    x, stages = window, []
    for number, stage_state in enumerate(state.stages):
        x, stage_state = run(stage_role(number), verify, stage_state, x)
        stages.append(stage_state)

    accepted, sequences = run(SAMPLER, commit, sequences, window.rows, x.logits, inputs, config=config)
    verified = accepted.by_slot

    drafts, drafter = None, state.drafter
    if drafter is not None:
        kept = DrafterRows(
            hidden=x.hidden,
            tokens=accepted.next_tokens,
            first=window.rows.first,
            num_rows=verified.num_kept,
            start=window.rows.start,
        )
        if config.head_drafts:
            seen = DrafterInputs(kept, sequences.sampling.without_biases())
            drafts, drafter = run(DRAFTER, MtpProposer.propose, drafter, seen)
        else:
            drafts, drafter = run(DRAFTER, MtpProposer.draft_fill, drafter, kept, chunk=False)

    _, sequences = run(SEQUENCES, conclude, sequences, verified.num_kept, drafts, config=config)
    output = StepOutput(inputs.number, verified, sequences.drafts, x.routing)
    return DecodeState(sequences, tuple(stages), drafter), output
