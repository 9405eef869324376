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
from pallas_kernels.strip_product import rows_of_strips
from strata_jax.decoding import shortlist
from strata_jax.decoding.positions import TextPositions
from strata_jax.decoding.sampling import SamplingParams, sampling_scores
from strata_jax.decoding.state import MOST_DRAFTS, DraftTokens, Held, RoleState, SequenceState
from strata_jax.model.draft_head import DraftHead, DraftOutput, Shortlist
from strata_jax.model.picture_rows import GivenEmbeddings, Rotary

_LONGEST_MATCH = 8  # of two repeats, the longer wins up to this length, and then the later


class DrafterRows(NamedTuple):
    """Rows for the draft head, laid out like the window or chunk that they come from."""

    hidden: Array  # float32[rows, streams, width]: the model's state at each position
    tokens: Array  # int32[rows]: the token after it
    first: Array  # int32[slots]: each slot's first row
    num_rows: Array
    start: Array  # the first row's position
    positions: TextPositions | Rotary | None = None  # if the model sees: a step's by slot, or a chunk's by row
    pictures: GivenEmbeddings | None = None  # for some of `tokens`

    def rotary(self, layout: Rows) -> Rotary | None:
        return self.positions.of_rows(layout) if isinstance(self.positions, TextPositions) else self.positions

    def layout(self, chunk: bool = False) -> Rows:
        return Rows.of(len(self.tokens), self.first, self.num_rows, self.start, self.start, chunk=chunk)

    def last_only(self) -> Rows:
        """The layout of each slot's last row alone."""
        earlier = jnp.maximum(self.num_rows - 1, 0)
        start = self.start + earlier
        return Rows.of(len(self.tokens), self.first + earlier, self.num_rows - earlier, start, start)


class DrafterInputs(NamedTuple):
    accepted: DrafterRows
    sampling: SamplingParams  # of each slot, so that the drafter adds the model's own noise
    least_confidence: Array | None  # as in `StepInputs`
    strip_scores: Array | None = None  # if drafts come from a shortlist


class Draft(NamedTuple):
    """One draft for each slot, or with a leading axis, several."""

    token: Array
    probability: Array
    confidence: Array


class _Drafting(NamedTuple):
    made: Array
    state: RoleState
    rows: DrafterRows  # for the next draft; a slot that has stopped has none
    chain: Draft  # with a probability of -1 for the drafts that were not made


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MtpProposer:
    """The model's multi-token-prediction head. Its state is the K/V cache of its one layer."""

    head: DraftHead
    steps: int = field(metadata={"static": True})
    min_p: float = field(metadata={"static": True})
    # Whether it stops at a draft that is not confident. Confidences take another pass over the logits.
    adapts: bool = field(default=False, metadata={"static": True})

    def _read(
        self, state: RoleState, rows: DrafterRows, wanted: Rows | None, only: Shortlist | None = None
    ) -> tuple[DraftOutput, RoleState]:
        (layer,), pool, layout = state.layers.value, state.pool.value, rows.layout()
        rotary = rows.rotary(layout)
        output = self.head(rows.hidden, rows.tokens, layer, layout, pool, wanted, rotary, rows.pictures, only)
        return output, RoleState(Held([output.state]), Held(output.pool))

    def logits(self, state: RoleState, rows: DrafterRows) -> tuple[Array, RoleState]:
        output, state = self._read(state, rows, None)
        return output.logits, state

    def draft_fill(self, state: RoleState, rows: DrafterRows, *, chunk: bool) -> tuple[DraftTokens, RoleState]:
        """Only extend the K/V."""
        with jax.named_scope("draft_fill"):
            (layer,), pool, layout = state.layers.value, state.pool.value, rows.layout(chunk)
            rotary = rows.rotary(layout)
            layer, pool = self.head.fill(rows.hidden, rows.tokens, layer, pool, layout, rotary, rows.pictures)
            return DraftTokens.none(len(rows.num_rows)), RoleState(Held([layer]), Held(pool))

    def draft_once(self, state: RoleState, seen: DrafterInputs) -> tuple[tuple[Draft, DrafterRows], RoleState]:
        """Append the rows, and draft from each slot's last. That draft and its state are the next call's one row."""
        rows, layout, token_map = seen.accepted, seen.accepted.layout(), self.head.token_map
        misses_cost = self.head.layer.ffn.cache_layer is not None
        wanted = rows.last_only() if misses_cost else None
        last_row = jnp.maximum(rows.first + rows.num_rows - 1, 0)
        end = rows.start + rows.num_rows
        if seen.strip_scores is None:
            (hidden, logits, *_), state = self._read(state, rows, wanted)
            logits = logits[last_row]
        else:
            live, vocab, how = rows.num_rows > 0, self.head.config.vocab, self.head.implementation
            strips = shortlist.choose(seen.strip_scores, end + 1, seen.sampling, live, vocab, how)
            (hidden, logits, *_), state = self._read(state, rows, wanted, Shortlist(last_row, strips))
            token_map = rows_of_strips(strips)
        scores = sampling_scores(logits, end + 1, seen.sampling, filters=False, token_ids=token_map)
        column = jnp.argmax(scores, 1)
        probability = jnp.exp(jnp.take_along_axis(logits, column[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1))
        confidence = probability
        if self.adapts:  # noise lifts no score far above 0, so their exponentials need no shift
            lead = jnp.exp(jnp.take_along_axis(scores, column[:, None], 1)[:, 0]) / jnp.exp(scores).sum(1)
            confidence = jnp.where(seen.sampling.temperature > 0, lead, probability)
        token = column if token_map is None else token_map[column]
        following = DrafterRows(
            hidden=hidden[last_row[layout.slot]],
            tokens=token[layout.slot],
            first=rows.first,
            num_rows=jnp.minimum(rows.num_rows, 1),
            start=end,
            positions=rows.positions,
        )
        return (Draft(token, probability, confidence), following), state

    def cut(self, _: None, chain: Draft) -> tuple[DraftTokens, None]:
        """A chain of [steps, slots], up to each slot's first draft that is less likely than `min_p`."""
        steps = len(chain.token)
        tokens, probabilities, confidences = (jnp.pad(each.T, ((0, 0), (0, MOST_DRAFTS - steps))) for each in chain)
        count = jnp.where(self.min_p <= chain.probability.T, steps, jnp.arange(steps)).min(1)
        return DraftTokens(tokens, probabilities, count, confidences), None

    def _chain_while_confident(self, state: RoleState, seen: DrafterInputs) -> tuple[RoleState, Draft]:
        """A draft after a doubtful one would not be verified, and costs a pass of the head and its experts' misses."""

        def one_draft(carry: _Drafting) -> _Drafting:
            (draft, rows), state = self.draft_once(carry.state, seen._replace(accepted=carry.rows))
            draft = draft._replace(probability=jnp.where(carry.rows.num_rows > 0, draft.probability, -1))
            assert seen.least_confidence is not None
            goes_on = draft.confidence >= seen.least_confidence[:, jnp.minimum(carry.made, 1)]
            chain = jax.tree.map(lambda whole, one: whole.at[carry.made].set(one), carry.chain, draft)
            return _Drafting(carry.made + 1, state, rows._replace(num_rows=jnp.where(goes_on, rows.num_rows, 0)), chain)

        zeros = jnp.zeros((self.steps, len(seen.accepted.num_rows)), jnp.float32)
        first = _Drafting(jnp.int32(0), state, seen.accepted, Draft(zeros.astype(jnp.int32), zeros - 1, zeros))
        last = lax.while_loop(lambda carry: (carry.made < self.steps) & carry.rows.num_rows.any(), one_draft, first)
        return last.state, last.chain

    def propose(self, state: RoleState, seen: DrafterInputs) -> tuple[DraftTokens, RoleState]:
        """Catch up with the accepted rows and make all drafts, in one scan."""

        def one_draft(carry: tuple[RoleState, DrafterRows], _: None) -> tuple[tuple[RoleState, DrafterRows], Draft]:
            state, rows = carry
            (draft, rows), state = self.draft_once(state, seen._replace(accepted=rows))
            return (state, rows), draft

        with jax.named_scope("draft_chain"):
            if self.adapts:
                state, chain = self._chain_while_confident(state, seen)
                return self.cut(None, chain)[0], state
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


def prefer_repeats(head: DraftTokens, repeats: DraftTokens) -> DraftTokens:
    """A repeat runs further than the head's drafts, so it wins unless the head begins otherwise."""
    agrees = (head.length == 0) | (repeats.tokens[:, 0] == head.tokens[:, 0])
    return head.replaced((repeats.length > 0) & agrees, repeats)
