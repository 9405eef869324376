"""Turns a policy's priorities into the order in which slots are taken.

A policy runs once a window, not once a layer, which would be hundreds of launches. So it is asked in advance for three
priorities of each expert: now, after the next window if that uses it, and after that window if it does not. When a
layer has its turn, a kernel replaces the first by one of the others.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_URGENT = 0x7FFFFFFF  # an empty slot
EMPTY, UNDER_PAGE = -1, -2  # in place of a slot's owner


class Policy(Protocol):
    """Pure functions over a history of its own, which is any pytree of arrays. The object itself must be hashable."""

    def start(self, layers: int, experts: int) -> Any:
        """The history before the first window."""

    def observe(self, history: Any, used: Array) -> Any:
        """The history after a window that used the experts which bool[layers, experts] marks."""

    def priority(self, history: Any) -> Array:
        """float32[layers, experts]. The lowest are evicted. It must be on one scale with the next window's."""


class LaterUrgency(NamedTuple):
    """Of each expert once its layer has had its turn: int32[layers, experts]."""

    if_used: Array
    if_unused: Array


class Ranking(NamedTuple):
    """An urgency is an int32 from 0 up. The most urgent slot is taken first; of equals, the first.

    A slot that lies under a page has -1, and is never taken.
    """

    history: Any
    observed_uses: Array  # `Directory.uses`, as far as the history has it
    urgency: Array  # [slots]
    later: LaterUrgency


def _urgency(priority: Array) -> Array:
    """It falls as the float rises, whose last bit is dropped. Not even NaN is as urgent as an empty slot."""
    bits = lax.bitcast_convert_type(jnp.nan_to_num(priority.astype(jnp.float32)), jnp.int32)
    ordered = bits ^ (bits >> 31 & MOST_URGENT)
    return (MOST_URGENT >> 1) - (ordered >> 1)


def urgency_of_slots(policy: Policy, history: Any, owner: Array) -> Array:
    now = jnp.where(owner < 0, MOST_URGENT, _urgency(policy.priority(history)).reshape(-1)[owner])
    return jnp.where(owner == UNDER_PAGE, -1, now)


def rank(policy: Policy, history: Any, uses: Array, owner: Array) -> Ranking:
    """`uses` and `owner` are the directory's."""

    def after_a_window(*, used: bool) -> Array:
        return _urgency(policy.priority(policy.observe(history, jnp.full(uses.shape, used))))

    later = LaterUrgency(after_a_window(used=True), after_a_window(used=False))
    return Ranking(history, uses, urgency_of_slots(policy, history, owner), later)


def rank_again(policy: Policy, ranking: Ranking, uses: Array, owner: Array) -> Ranking:
    """After a window. One without rows does not count, so that the host's timing has no say in what is cached."""
    used = uses != ranking.observed_uses
    observed = policy.observe(ranking.history, used)
    history = jax.tree.map(lambda new, old: jnp.where(used.any(), new, old), observed, ranking.history)
    return rank(policy, history, uses, owner)
