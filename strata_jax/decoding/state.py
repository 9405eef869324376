"""What a decode step takes, changes and gives. Each class is a pytree of arrays, on a device or in NumPy."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.expert_cache import Pool
from pallas_kernels.rows import TILE
from strata_jax.decoding.positions import TextPositions
from strata_jax.decoding.sampling import SamplingParams, TopLogprobs
from strata_jax.model import LayerState, StateShape

MOST_DRAFTS = TILE - 1


class DraftTokens(NamedTuple):
    """Each slot's guesses at the tokens that follow its known ones."""

    tokens: Array  # int32[slots, MOST_DRAFTS]
    probabilities: Array  # float32, likewise: the draft head's own, or NaN for a draft from elsewhere
    length: Array  # int32[slots]
    # Like `probabilities`, but after the temperature and the noise that the model's own pick will have. A draft that
    # leads by far is the model's pick too, even if the two disagree a little.
    confidences: Array

    @classmethod
    def none(cls, slots: int) -> "DraftTokens":
        shape = slots, MOST_DRAFTS
        unknown = jnp.full(shape, jnp.nan, jnp.float32)
        return cls(jnp.zeros(shape, jnp.int32), unknown, jnp.zeros(slots, jnp.int32), unknown)

    def replaced(self, where: Array, others: "DraftTokens") -> "DraftTokens":
        """With the drafts of `others` in the slots that bool[slots] `where` marks."""
        return DraftTokens(
            tokens=jnp.where(where[:, None], others.tokens, self.tokens),
            probabilities=jnp.where(where[:, None], others.probabilities, self.probabilities),
            length=jnp.where(where, others.length, self.length),
            confidences=jnp.where(where[:, None], others.confidences, self.confidences),
        )


class SequenceState(NamedTuple):
    """Where each batch slot's sequence stands. The scalars are int32[slots]."""

    tokens: Array  # int32[slots, capacity]; during a step, the drafts follow the known tokens
    length: Array  # of the known tokens
    num_computed: Array  # the position of the first token that the model has not read
    # A recurrent state cannot drop a rejected row, so it takes a window's rows in only at the start of the next
    # window, once they are accepted. This is the position up to which it has done that.
    state_position: Array
    max_length: Array  # at which the sequence ends; an end token lowers it
    drafts: DraftTokens  # for the next window
    sampling: SamplingParams
    positions: TextPositions | None = None  # if the model sees

    @classmethod
    def empty(cls, shape: StateShape, *, sees: bool = False) -> "SequenceState":
        def for_each_slot(tree: Any) -> Any:
            return jax.tree.map(lambda one: jnp.stack([one] * shape.slots), tree)

        zeros = jnp.zeros(shape.slots, jnp.int32)
        return cls(
            tokens=jnp.zeros((shape.slots, shape.capacity), jnp.int32),
            length=zeros,
            num_computed=zeros,
            state_position=zeros,
            max_length=zeros,
            drafts=DraftTokens.none(shape.slots),
            sampling=for_each_slot(SamplingParams.of()),
            positions=for_each_slot(TextPositions.after(())) if sees else None,
        )


class Role(NamedTuple):
    """A share of the work that stays on one device, with its weights and its state."""

    name: str
    number: int = 0


# These three are on the last stage's device, where the logits are.
SEQUENCES = Role("sequences")
SAMPLER = Role("sampler")  # its weights are the port at which grammars' masks arrive
OWN_PROPOSER = Role("own proposer")

DRAFTER = Role("drafter")


def stage_role(number: int) -> Role:
    return Role("stage", number)


@jax.tree_util.register_dataclass
@dataclass
class Held[T]:
    """A value that is replaced in place, so that an error between two layers' programs loses nothing."""

    value: T


class RoleState(NamedTuple):
    """Of a stage, or of the drafter."""

    layers: Held[list[LayerState]]  # recurrent states, and tables of pages
    pool: Held[Pool]  # which the roles of one place share


@jax.tree_util.register_dataclass
@dataclass
class Caches:
    """The state of all layers. `caches[role]` is one role's."""

    layers: dict[Role, Held[list[LayerState]]]
    pools: list[Held[Pool]]
    pool_of: tuple[tuple[Role, int], ...] = field(metadata={"static": True})  # each stage's, and then the drafter's

    @property
    def stages(self) -> list[Role]:
        return [role for role, _ in self.pool_of if role != DRAFTER]

    def __getitem__(self, role: Role) -> RoleState:
        return RoleState(self.layers[role], self.pools[dict(self.pool_of)[role]])

    def __setitem__(self, role: Role, state: RoleState) -> None:
        self.layers[role], self.pools[dict(self.pool_of)[role]] = state


class DecodeState(NamedTuple):
    """All that a step changes."""

    sequences: SequenceState
    caches: Caches
    own_proposer: Any = None  # each slot's state of a user's drafter, during the steps that run it


class StepInputs(NamedTuple):
    """All that the host says about one step. Zeros make a step that changes nothing."""

    number: Array  # int32[], from 1. The output repeats it.
    first_row: Array  # int32[slots]: where each slot's rows begin in the window
    max_rows: Array  # int32[slots]; 0 for a slot that takes no part
    has_drafts: Array  # int32[slots]: 1 where a Python drafter's ids replace the slot's drafts
    drafts: DraftTokens
    # float32[slots, 2], if the width adapts: what a first draft, and a later one, needs for another to follow it
    least_confidence: Array | None
    has_mask: Array  # int32[slots]: 1 where a grammar's masks will follow
    ngram_rows: Array | None  # uint8[rows, heads, row bytes], if the n-gram table is on disk


class Routing(NamedTuple):
    """What the routers of some consecutive layers did."""

    experts: Array  # int32[rows, layers, experts of a token]
    traffic: Array | None  # of the expert caches, as in their `Directory`: hits and misses since they were made


class VerifyResult(NamedTuple):
    """What a window gave, by slot and then by the slot's row."""

    num_rows: Array  # int32[slots]: the rows that the slot had
    # Those before the first wrong draft or past an end token; each gives one token. 0 if the slot's masks came late.
    num_kept: Array
    tokens: Array  # int32[slots, TILE]: the token after each row
    logprobs: Array  # float32[slots, TILE]
    top: TopLogprobs  # [slots, TILE, MOST_ALTERNATIVES]; zeros unless a request of the step asked


class StepOutput(NamedTuple):
    """All that the host hears of one step."""

    number: Array
    verified: VerifyResult
    drafts: DraftTokens  # for the next step
    routing: Routing | None
    captured: dict[str, Array] | None = None  # float32[rows, ...] by point; too large for the mailbox
