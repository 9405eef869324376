"""The sources of draft tokens. A wrong draft costs time, and never changes a token.

Each `propose` is a pure function from its own state, and what it sees of a step, to drafts and its next state.
own_proposer.py has the form that users write.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.rows import Rows
from strata_jax.decoding.sampling import SamplingParams, sampling_scores
from strata_jax.decoding.state import MOST_DRAFTS, DraftTokens, SequenceState, StageState, StepInputs
from strata_jax.model import DraftHead

_LONGEST_MATCH = 8  # of two repeats, the longer wins up to this length, and then the later


class DrafterRows(NamedTuple):
    """Rows for the draft head, laid out like the window or chunk that they come from."""

    hidden: Array  # float32[rows, streams, width]: the model's state at each position
    tokens: Array  # int32[rows]: the token after it
    first: Array  # int32[slots]: each slot's first row
    num_rows: Array
    start: Array  # the first row's position

    def layout(self, chunk: bool = False) -> Rows:
        return Rows.of(len(self.tokens), self.first, self.num_rows, self.start, self.start, chunk=chunk)


class DrafterInputs(NamedTuple):
    accepted: DrafterRows
    sampling: SamplingParams  # of each slot, so that the drafter adds the model's own noise


class Draft(NamedTuple):
    """One draft for each slot, or with a leading axis, several."""

    token: Array
    probability: Array
    confidence: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MtpProposer:
    """The model's multi-token-prediction head. Its state is the K/V cache of its one layer."""

    head: DraftHead
    steps: int = field(metadata={"static": True})
    min_p: float = field(metadata={"static": True})
    with_confidences: bool = field(default=False, metadata={"static": True})  # which take another pass over the logits

    def logits(self, state: StageState, rows: DrafterRows, *, chunk: bool) -> tuple[Array, StageState]:
        _, logits, cache = self.head(rows.hidden, rows.tokens, state.layers[0], rows.layout(chunk))
        return logits, StageState([cache], None)

    def draft_fill(self, state: StageState, rows: DrafterRows, *, chunk: bool) -> tuple[DraftTokens, StageState]:
        """Only extend the cache. The compiler drops the attention, the experts and the logits."""
        with jax.named_scope("draft_fill"):
            return DraftTokens.none(len(rows.num_rows)), self.logits(state, rows, chunk=chunk)[1]

    def draft_once(self, state: StageState, seen: DrafterInputs) -> tuple[tuple[Draft, DrafterRows], StageState]:
        """Append the rows, and draft from each slot's last. That draft and its state are the next call's one row."""
        rows, layout, token_map = seen.accepted, seen.accepted.layout(), self.head.token_map
        hidden, logits, cache = self.head(rows.hidden, rows.tokens, state.layers[0], layout)
        last_row = jnp.maximum(rows.first + rows.num_rows - 1, 0)
        end = rows.start + rows.num_rows
        logits = logits[last_row]
        scores = sampling_scores(logits, end + 1, seen.sampling, filters=False, token_ids=token_map)
        column = jnp.argmax(scores, 1)
        probability = jnp.exp(jnp.take_along_axis(logits, column[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1))
        confidence = probability
        if self.with_confidences:  # noise lifts no score far above 0, so their exponentials need no shift
            lead = jnp.exp(jnp.take_along_axis(scores, column[:, None], 1)[:, 0]) / jnp.exp(scores).sum(1)
            confidence = jnp.where(seen.sampling.temperature > 0, lead, probability)
        token = column if token_map is None else token_map[column]
        following = DrafterRows(
            hidden=hidden[last_row[layout.slot]],
            tokens=token[layout.slot],
            first=rows.first,
            num_rows=jnp.minimum(rows.num_rows, 1),
            start=end,
        )
        return (Draft(token, probability, confidence), following), StageState([cache], None)

    def cut(self, _: None, chain: Draft) -> tuple[DraftTokens, None]:
        """A chain of [steps, slots], up to each slot's first draft that is less likely than `min_p`."""
        steps = len(chain.token)
        tokens, probabilities, confidences = (jnp.pad(each.T, ((0, 0), (0, MOST_DRAFTS - steps))) for each in chain)
        count = jnp.where(self.min_p <= chain.probability.T, steps, jnp.arange(steps)).min(1)
        return DraftTokens(tokens, probabilities, count, confidences), None

    def propose(self, state: StageState, seen: DrafterInputs) -> tuple[DraftTokens, StageState]:
        """Catch up with the accepted rows and make all drafts, in one scan."""

        def one_draft(carry: tuple[StageState, DrafterRows], _: None) -> tuple[tuple[StageState, DrafterRows], Draft]:
            state, rows = carry
            (draft, rows), state = self.draft_once(state, seen._replace(accepted=rows))
            return (state, rows), draft

        with jax.named_scope("draft_chain"):
            # Unrolled on a GPU, where a straight run of kernels has no loop condition to wait for.
            unroll = self.head.implementation == "cuda"
            (state, _), chain = lax.scan(one_draft, (state, seen.accepted), length=self.steps, unroll=unroll)
            return self.cut(None, chain)[0], state


@dataclass(frozen=True)
class SuffixProposer:
    """What followed an earlier occurrence of a sequence's last `min_match` tokens or more. It has no state."""

    min_match: int

    def _continue_repeat(self, tokens: Array, length: Array) -> tuple[Array, Array]:
        places = jnp.arange(len(tokens))
        matching, matched = places < length - 1, jnp.zeros_like(places)
        for back in range(max(self.min_match, _LONGEST_MATCH)):
            matching &= (places >= back) & (jnp.pad(tokens, (back, 0))[: len(tokens)] == tokens[length - 1 - back])
            matched += matching
        longest, end = jnp.divmod((matched * len(tokens) + places).max(), len(tokens))
        period = jnp.maximum(length - 1 - end, 1)
        return tokens[end + 1 + jnp.arange(MOST_DRAFTS) % period], longest >= self.min_match

    def propose(self, state: None, seen: SequenceState) -> tuple[DraftTokens, None]:
        tokens, found = jax.vmap(self._continue_repeat)(seen.tokens, seen.length)
        return DraftTokens.none(len(found))._replace(tokens=tokens, length=jnp.where(found, MOST_DRAFTS, 0)), state


class HostProposer:
    """A Python function. It runs on the host between two steps, and its ids arrive with the second's inputs."""

    def propose(self, state: None, seen: StepInputs) -> tuple[DraftTokens, None]:
        return seen.drafts, state


def prefer_repeats(head: DraftTokens, repeats: DraftTokens) -> DraftTokens:
    """A repeat runs further than the head's drafts, so it wins unless the head begins otherwise."""
    agrees = (head.length == 0) | (repeats.tokens[:, 0] == head.tokens[:, 0])
    return head.replaced((repeats.length > 0) & agrees, repeats)
