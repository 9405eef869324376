"""A round as pure functions, and several whole rounds as one program.

open window -> verify -> commit -> catch up and draft -> conclude with one report for the host
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.expert_cache import ExpertCache
from pallas_kernels.rows import Rows
from strata_jax.decoding import window
from strata_jax.decoding.drafter import Entries, draft_chain, draft_fill
from strata_jax.decoding.programs import Parcel
from strata_jax.decoding.sampling import Needs, Settings
from strata_jax.decoding.stage import Verdict, verify
from strata_jax.decoding.window import Outcome, Progress, Proposal
from strata_jax.model import Decoder, DraftHead, LayerState

LONGEST_BURST = 16


@dataclass(frozen=True)
class Drafting:
    steps: int  # of the draft head, each round
    min_p: float
    suffix: int
    chain_batch: bool  # one scan, or a wait per step
    fill_batch: bool  # a chunk's K/V in one pass, or window by window
    fill_overlaps: bool


class Report(NamedTuple):
    outcome: Outcome
    proposal: Proposal  # for the next round
    traffic: list[Any]  # per stage with a cache, int32[layers, 2]: hits and misses so far
    experts: list[Any]  # per layer, int32[rows, used], if asked for


def open_window(lanes: Array, progress: Progress, **options: int) -> Any:
    return (window.open_window(progress, lanes, **options),)


def commit(rows: Rows, progress: Progress, settings: Settings, verdict: Verdict, allowed: Any, **options: Any) -> Any:
    """Returns the outcome with the rest of the draft head's `Entries`, and the new progress."""
    with jax.named_scope("commit"):
        progress, outcome, picks = window.accept(progress, settings, rows, *verdict[1:], allowed, **options)
        return (outcome, (picks, rows.first, outcome.kept, rows.start)), progress


def conclude(
    progress: Progress, settings: Settings, outcome: Outcome, drafts: Any, extras: Any, *, drafting: Drafting
) -> tuple[Progress, Parcel]:
    with jax.named_scope("propose"):
        proposal = window.propose(progress, drafts, drafting.min_p, drafting.suffix)
        if drafts is not None or drafting.suffix:
            progress = window.with_drafts(progress, proposal, (outcome.kept > 0) & ~settings.own_drafts)
        return progress, Parcel.of(Report(outcome, proposal, *extras))


class State(NamedTuple):
    """All that a round changes."""

    progress: Progress
    layers: list[LayerState]
    cache: ExpertCache | None
    drafter: LayerState | None


class Recipe(NamedTuple):
    """All that a burst's program depends on, beside shapes."""

    size: int
    lookback: int
    needs: Needs
    end_tokens: tuple[int, ...]
    drafting: Drafting
    draft: bool  # otherwise the head only keeps up


def burst(
    modules: tuple[Decoder, DraftHead | None],
    state: State,
    lanes: Array,
    settings: Settings,
    count: Array,
    *,
    recipe: Recipe,
) -> tuple[State, Parcel]:
    """Up to `count` rounds on one device, fewer if every slot ends. The parcel has a row for each, and then zeros.

    The host can need longer to send a round's hundreds of kernels than a fast card needs to run them. A loop on the
    device shares that time among its rounds.
    """

    @jax.jit
    def one_round(modules: tuple[Decoder, DraftHead | None], state: State) -> tuple[State, Parcel]:
        # The barriers stand where separate programs would end, so that XLA fuses, and rounds, as it does there.
        edge, (decoder, head), (progress, layers, cache, own) = lax.optimization_barrier, modules, state
        tokens, rows = edge(window.open_window(progress, lanes, size=recipe.size, lookback=recipe.lookback))
        result, layers, cache = verify(decoder, (tokens, rows, None), layers, cache, with_picks=recipe.needs.experts)
        verdict, picked = edge(result)
        options = {"needs": recipe.needs, "end_tokens": recipe.end_tokens}
        (outcome, accepted), progress = commit(rows, progress, settings, verdict, None, **options)
        drafts, entries = None, edge(Entries(verdict.hidden, *accepted))
        if head is not None and own is not None:
            if recipe.draft:
                drafts, own = draft_chain(head, entries, own, settings, steps=recipe.drafting.steps)
            else:
                own = draft_fill(head, own, entries, chunk=False)
        extras = [cache.directory.traffic] if cache else [], picked
        progress, parcel = conclude(progress, settings, outcome, drafts, extras, drafting=recipe.drafting)
        return State(progress, layers, cache, own), parcel

    def goes_on(carry: tuple[Array, State, Parcel]) -> Array:
        number, state, _ = carry
        return (number < count) & (window.row_counts(state.progress, lanes) > 0).any()

    def step(carry: tuple[Array, State, Parcel]) -> tuple[Array, State, Parcel]:
        number, state, parcels = carry
        state, parcel = one_round(modules, state)
        return number + 1, state, jax.tree.map(lambda whole, one: whole.at[number].set(one), parcels, parcel)

    blank = jax.tree.map(
        lambda one: jnp.zeros((LONGEST_BURST, *one.shape), one.dtype), one_round.eval_shape(modules, state)[1]
    )
    return lax.while_loop(goes_on, step, (jnp.int32(0), state, blank))[1:]
