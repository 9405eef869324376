"""A stage's expert cache as it starts: the experts that never leave, and then those that a profile ranks first."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.expert_cache import Directory, ExpertCache, Policy, PoolLayout, copy_experts
from pallas_kernels.expert_cache.ranking import Ranking, rank
from strata_jax.model import Decoder
from strata_jax.model.transfer import send, zeros_on
from strata_jax.placement.expert_profile import Order

_IMAGINED_WINDOWS = 8

_copy_in_place = jax.jit(copy_experts, static_argnames=("words", "implementation"), donate_argnums=1)


def fixed_experts(order: Order, layers: int, experts: int, count: int) -> np.ndarray:
    """bool[layers, experts]: the `count` of each layer that `order` ranks first. Unranked ones follow by number."""
    place = np.full((layers, experts), len(order))
    for position, key in enumerate(order):
        place[key] = position
    return np.argsort(np.argsort(place, kind="stable")) < count


def _owners(layout: PoolLayout, words: list[int], fixed: np.ndarray, ranked: list[int]) -> np.ndarray:
    """`Directory.owner`, with the lent slots empty. `ranked` has its keys, the most used first."""
    owner = np.full(layout.slots, -1, np.int32)
    for slots in layout.classes:
        fits = np.repeat([layout.slots_for(each) == slots for each in words], fixed.shape[1])
        owner[slots.fixed] = np.flatnonzero(fits & fixed.ravel())
        chosen = [key for key in ranked if fits[key] and not fixed.flat[key]][: slots.size.kept]
        owner[slots.kept][: len(chosen)] = chosen[::-1]  # of equals, the first slot is evicted first
    return owner


@functools.partial(jax.jit, static_argnames="policy")
def _bookkeeping(owner: Array, slot_of: Array, place: Array, policy: Policy) -> tuple[Directory, Ranking]:
    """`place` is each expert's in the profile, from 0 for the most used, to 1 for all that have no slot."""

    def imagine(window: Array, history: Any) -> Any:
        """A policy knows only windows, so it is shown some that use fewer and fewer of the profile's experts."""
        return policy.observe(history, place < 1 - window / _IMAGINED_WINDOWS)

    layers, experts = slot_of.shape
    windows = jnp.where((place < 1).any(), _IMAGINED_WINDOWS, 0)
    history = lax.fori_loop(0, windows, imagine, policy.start(layers, experts))
    directory = dataclasses.replace(Directory.empty(layers, experts, len(owner)), owner=owner, slot_of=slot_of)
    return directory, rank(policy, history, directory.uses, owner)


def new_cache(
    decoder: Decoder,
    layout: PoolLayout,
    policy: Policy,
    order: Order,
    fixed: np.ndarray,
    read_fixed: Callable[[int], Array],
    device: Any,
) -> ExpertCache:
    """Without the slots that prompts borrow. Layers count from the stage's first, in `order` too.

    `read_fixed(layer)` reads from the file the experts that bool[layers, experts] `fixed` marks.
    """
    hosts, (layers, experts) = [layer.ffn.experts.data for layer in decoder.layers], fixed.shape
    ranked = [layer * experts + expert for layer, expert in order]
    owner = _owners(layout, [host.shape[1] for host in hosts], fixed, ranked)
    slot_of = np.full((layers, experts), -1, np.int32)
    slot_of.flat[owner[owner >= 0]] = np.flatnonzero(owner >= 0)
    host_row = np.where(fixed, -1, np.cumsum(~fixed, 1) - 1).astype(np.int32)

    def fill(pool: Array, source: Array, slots: np.ndarray) -> Array:
        """`slots` has one for each row of `source`, or -1."""
        rows, words = np.flatnonzero(slots >= 0), source.shape[1]
        moves = np.full((len(slots) + 1, 2), -1, np.int32)
        with jax.default_device(device):
            moves[: len(rows), 0], moves[: len(rows), 1] = rows, layout.slots_for(words).row_of(slots)[rows]
        implementation = decoder.layers[0].implementation
        return _copy_in_place(source, pool, moves, words=words, implementation=implementation).block_until_ready()

    pool = zeros_on(device, jax.ShapeDtypeStruct((layout.kept_rows, layout.row_words), hosts[0].dtype))
    for layer, host in enumerate(hosts):
        if fixed[layer].any():
            pool = fill(pool, read_fixed(layer), slot_of[layer, fixed[layer]])
        if (slot_of[layer, ~fixed[layer]] >= 0).any():
            pool = fill(pool, host, slot_of[layer, ~fixed[layer]])

    held = [key for key in ranked if slot_of.flat[key] >= 0]
    place = np.ones((layers, experts), np.float32)
    place.flat[held] = np.arange(len(held)) / max(1, len(held))
    directory, ranking = _bookkeeping(*send((owner, slot_of, place), device), policy=policy)
    return ExpertCache(pool, directory, layout, policy, ranking, send(host_row, device) if fixed.any() else None)
