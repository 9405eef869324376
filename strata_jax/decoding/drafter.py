"""The draft head on its device: catching up with accepted tokens, then drafting, in one `lax.scan`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.rows import TILE, Rows
from strata_jax.decoding.programs import Parcel, Recycling, bind, zeros_on
from strata_jax.decoding.sampling import Needs, Settings, pick
from strata_jax.model import DraftHead, LayerState, StateShape


class Entries(NamedTuple):
    """Rows for the draft head, laid out like the window or chunk that they come from."""

    hidden: Any  # float32[rows, streams, width]: the state at each position
    tokens: Any  # int32[rows]: the token after it
    first: Any  # int32[slots], as in `Rows`
    count: Any
    start: Any

    def rows(self, chunk: bool = False) -> Rows:
        return Rows.of(len(self.tokens), self.first, self.count, self.start, self.start, chunk=chunk)


def _draft_logits(head: DraftHead, state: LayerState, entries: Entries, *, chunk: bool) -> tuple[LayerState, Array]:
    _, logits, state = head(entries.hidden, entries.tokens, state, entries.rows(chunk))
    return state, logits


def draft_fill(head: DraftHead, state: LayerState, entries: Entries, *, chunk: bool) -> LayerState:
    with jax.named_scope("draft_fill"):
        return _draft_logits(head, state, entries, chunk=chunk)[0]


def _draft_step(
    head: DraftHead, state: LayerState, entries: Entries, settings: Settings
) -> tuple[LayerState, Entries, tuple[Array, Array]]:
    """Append the entries, and draft from each slot's last. That draft and its state are the next step's one entry."""
    rows = entries.rows()
    hidden, logits, state = head(entries.hidden, entries.tokens, state, rows)
    last, end = jnp.maximum(entries.first + entries.count - 1, 0), entries.start + entries.count
    logits = logits[last]
    column = pick(logits, end + 1, settings, Needs(noise=True), head.token_map)  # one program for every temperature
    probability = jnp.exp(jnp.take_along_axis(logits, column[:, None], 1)[:, 0] - jax.nn.logsumexp(logits, 1))
    token = column if head.token_map is None else head.token_map[column]
    following = Entries(hidden[last[rows.slot]], token[rows.slot], entries.first, jnp.minimum(entries.count, 1), end)
    return state, following, (token, probability)


def draft_chain(
    head: DraftHead, entries: Entries, state: LayerState, settings: Settings, *, steps: int
) -> tuple[tuple[Array, Array], LayerState]:
    def step(carry: tuple[LayerState, Entries], _: None) -> tuple[tuple[LayerState, Entries], tuple[Array, Array]]:
        state, entries, draft = _draft_step(head, *carry, settings)
        return (state, entries), draft

    with jax.named_scope("draft_chain"):
        # Unrolled on a GPU, where a straight run of kernels has no loop condition to wait for.
        (state, _), (tokens, probabilities) = lax.scan(
            step, (state, entries), length=steps, unroll=head.implementation == "cuda"
        )
    return (tokens.T, probabilities.T), state


def _draft_once(head: DraftHead, state: LayerState, entries: Entries, settings: Settings) -> Any:
    state, following, draft = _draft_step(head, state, entries, settings)
    return state, following, Parcel.of((*draft, entries.count))


class Drafter:
    """The head's weights are shared by all slots; each slot owns only its part of `state`."""

    def __init__(self, head: DraftHead, device: Any, shape: StateShape) -> None:
        self.head, self.device, self.shape = head, device, shape
        self._once = bind(_draft_once, head, donate=(1,))
        self._fill = bind(draft_fill, head, donate=(1,), static=("chunk",))
        self._logits = bind(_draft_logits, head, donate=(1,), static=("chunk",))
        self.fill_steps = 0
        self.reset()

    def reset(self) -> None:
        self._chain = Recycling(draft_chain, self.device, self.head, donate=(2,), static=("steps",))
        self.states = [zeros_on(self.device, lambda: self.head.layer.empty_state(self.shape))]

    def fill(self, entries: Entries, *, chunk: bool) -> None:
        """Only extend the cache."""
        self.states[0] = self._fill(self.states[0], entries, chunk=chunk)
        self.fill_steps += 1

    def fill_by_window(self, entries: Entries) -> None:
        """A chunk's entries, whose counts are on the host, eight at a time."""
        for first in range(0, int(entries.count.sum()), TILE):
            hidden, tokens = (lax.dynamic_slice_in_dim(each, first, TILE) for each in entries[:2])
            count = np.clip(entries.count - first, 0, TILE)
            self.fill(Entries(hidden, tokens, entries.first, count, entries.start + first), chunk=False)

    def logits(self, entries: Entries, *, chunk: bool) -> Array:
        self.states[0], logits = self._logits(self.states[0], entries, chunk=chunk)
        return logits

    def chain(self, entries: Entries, settings: Settings, steps: int) -> tuple[Array, Array]:
        """Drafts and their probabilities, [slots, steps], with no wait."""
        drafts, self.states[0] = self._chain(entries, self.states[0], settings, steps=steps)
        return drafts

    def chain_by_step(
        self, entries: Entries, settings: Settings, steps: int, min_p: float
    ) -> tuple[tuple[np.ndarray, np.ndarray], int]:
        """The baseline: wait for each draft, and stop once no slot is sure. Also returns the number of waits."""
        tokens, probabilities = (
            np.zeros((self.shape.slots, steps), np.int32),
            np.full((self.shape.slots, steps), -1, np.float32),
        )
        for step in range(steps):
            self.states[0], entries, parcel = self._once(self.states[0], entries, settings)
            [(tokens[:, step], probabilities[:, step], count)] = parcel.open()
            if not (probabilities[count > 0, : step + 1] >= min_p).all(1).any():
                break
        return (tokens, probabilities), step + 1
