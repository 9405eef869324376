"""A user's drafter that runs inside the step. It is written for one sequence, and mapped over the batch slots."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.rows import TILE
from strata_jax.checkpoint import ModelConfig
from strata_jax.decoding.proposers import DrafterRows
from strata_jax.decoding.sampling import SamplingParams, sample
from strata_jax.decoding.state import MOST_DRAFTS, DraftTokens
from strata_jax.decoding.traced import Traced
from strata_jax.errors import StrataError


class ProposerInputs(NamedTuple):
    """The next positions of one sequence that the model has read and accepted. Rows from `num_rows` on are zeros."""

    hidden: Array  # float32[8, streams, width]: the model's last state at each position, as its draft head takes it
    next_tokens: Array  # int32[8]: the token after each position
    num_rows: Array  # int32[], from 1 to 8
    start: Array  # int32[]: the first row's position
    history: Array  # int32[capacity]: the sequence's first `length` tokens, and then -1
    sampling: SamplingParams  # of the request

    @property
    def length(self) -> Array:
        """Of the sequence, up to the last of `next_tokens`. The first draft is a guess at this position."""
        return self.start + self.num_rows + 1

    def sample(self, logits: Array, draft: Array | int = 0) -> Array:
        """The token that the request's temperature and noise pick from float32[vocab], for that draft's position.

        The model will add the same noise, so this is right more often than the likeliest token is.
        """
        params = jax.tree.map(lambda each: each[None], self.sampling)
        return sample(logits[None], (self.length + draft)[None], params, filters=False)[0]


class Proposer[State](Protocol):
    """What `drafter=` takes, besides a Python function. A wrong draft costs time, and never changes a token."""

    def start(self) -> State:
        """The state of a new sequence: any pytree of arrays, or None."""

    def propose(self, state: State, seen: ProposerInputs) -> tuple[Array, State]:
        """Up to 7 token ids, which end early at a -1, and the next state. JAX traces it.

        It sees each position once, in order. While a prompt is read, its drafts are dropped.
        """


def trace_proposer(proposer: Proposer[Any], config: ModelConfig, capacity: int) -> tuple[Traced, Any]:
    """Its `propose`, giving int32[MOST_DRAFTS] and how many of those count; and its first state."""
    first_state = proposer.start()
    try:
        first_state = jax.device_get(jax.tree.map(jnp.asarray, first_state))
    except (TypeError, ValueError) as error:
        raise StrataError(f"the drafter's start() must return a pytree of arrays: {error}") from error

    def described(state: Any) -> Any:
        return jax.tree.map(lambda each: f"{jnp.result_type(each)}{list(jnp.shape(each))}", state)

    def propose(state: Any, seen: ProposerInputs) -> tuple[Array, Array, Any]:
        returned = proposer.propose(state, seen)
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise StrataError("the drafter's propose() must return its drafts and its next state")
        ids, next_state = jnp.asarray(returned[0]), returned[1]
        if ids.ndim != 1 or len(ids) > MOST_DRAFTS or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise StrataError(f"the drafter's drafts must be up to {MOST_DRAFTS} token ids, not {described(ids)}")
        if described(next_state) != described(state):
            raise StrataError(f"the drafter's state began as {described(state)}, and became {described(next_state)}")
        ids = jnp.pad(ids.astype(jnp.int32), (0, MOST_DRAFTS - len(ids)), constant_values=-1)
        is_token = (ids >= 0) & (ids < config.vocab)
        length = jnp.where(is_token, MOST_DRAFTS, jnp.arange(MOST_DRAFTS)).min()
        return jnp.where(is_token, ids, 0), length, next_state

    def array(*shape: int, dtype: Any = jnp.int32) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    seen = ProposerInputs(
        hidden=array(TILE, config.streams, config.width, dtype=jnp.float32),
        next_tokens=array(TILE),
        num_rows=array(),
        start=array(),
        history=array(capacity),
        sampling=SamplingParams.of(),
    )
    return Traced.of(propose, "the drafter", first_state, seen), first_state


def _inputs(
    rows: DrafterRows, slot: Array, offset: Array | int, tokens: Array, sampling: SamplingParams
) -> ProposerInputs:
    """Up to a tile of one slot's rows, from its row `offset`. `tokens` and `sampling` are that slot's."""
    num_rows, start = jnp.minimum(rows.num_rows[slot] - offset, TILE), rows.start[slot] + offset
    accepted = jnp.arange(TILE) < num_rows
    places = jnp.minimum(rows.first[slot] + offset + jnp.arange(TILE), len(rows.tokens) - 1)
    return ProposerInputs(
        hidden=jnp.where(accepted[:, None, None], rows.hidden[places], 0),
        next_tokens=jnp.where(accepted, rows.tokens[places], 0),
        num_rows=num_rows,
        start=start,
        history=jnp.where(jnp.arange(len(tokens)) <= start + num_rows, tokens, -1),
        sampling=sampling,
    )


def propose_own(
    states: Any, propose: Traced, rows: DrafterRows, tokens: Array, sampling: SamplingParams, empty: DraftTokens | None
) -> tuple[DraftTokens, Any]:
    """A part of the step. `states`, `tokens` and `sampling` have a leading axis of slots, as in `SequenceState`."""

    def one_slot(slot: Array, state: Any, tokens: Array, sampling: SamplingParams) -> tuple[Array, Array, Any]:
        seen = _inputs(rows, slot, 0, tokens, sampling)
        ids, length, next_state = propose(state, seen)
        return ids, length, jax.tree.map(lambda new, old: jnp.where(seen.num_rows > 0, new, old), next_state, state)

    with jax.named_scope("own_drafter"):
        ids, length, states = jax.vmap(one_slot)(jnp.arange(len(tokens)), states, tokens, sampling)
        return (empty or DraftTokens.none(len(tokens)))._replace(tokens=ids, length=length), states


def read_chunk(
    states: Any, propose: Traced, rows: DrafterRows, slot: Array, tokens: Array, sampling: SamplingParams
) -> Any:
    """Show one slot's proposer a chunk of its prompt, a tile at a time. `tokens` and `sampling` are that slot's."""
    state = jax.tree.map(lambda each: each[slot], states)

    def read_tile(number: Array, state: Any) -> Any:
        *_, next_state = propose(state, _inputs(rows, slot, number * TILE, tokens, sampling))
        return next_state

    state = lax.fori_loop(0, -(-rows.num_rows[slot] // TILE), read_tile, state)
    return write_slot(states, slot, state)


def write_slot(states: Any, slot: Array, state: Any) -> Any:
    return jax.tree.map(lambda whole, one: whole.at[slot].set(one), states, state)
