"""Copies of one slot's state in one role, to take a conversation up again. These run in the role's own process.

State is of two kinds. What is laid out by position (K/V, pooled index keys) stays valid for any prefix until it is
overwritten. The rest (recurrent state, rings) holds for one position only, and must be copied there.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from strata_jax.decoding.state import StageState
from strata_jax.model.transfer import send
from strata_jax.runtime.programs import program


def _by_position(states: Any) -> list[bool]:
    paths = [path for path, _ in jax.tree.leaves_with_path(states)]
    return [any(getattr(step, "name", "") in ("cache", "pooled") for step in path) for path in paths]


def _take(states: Any, slot: Array, *, tokens: int | None, capacity: int) -> list[Array]:
    return [
        leaf[slot] if tokens is None else leaf[slot, ..., : leaf.shape[-2] * tokens // capacity, :]
        for leaf, positional in zip(jax.tree.leaves(states), _by_position(states), strict=True)
        if positional == (tokens is not None)
    ]


def _put(states: Any, slot: Array, saved: list[Array], *, by_position: bool) -> Any:
    (leaves, structure), remaining = jax.tree.flatten(states), iter(saved)
    updated = (
        lax.dynamic_update_slice(leaf, next(remaining)[None], (slot, *[0] * (leaf.ndim - 1)))
        if positional == by_position
        else leaf
        for leaf, positional in zip(leaves, _by_position(states), strict=True)
    )
    return jax.tree.unflatten(structure, updated)


def _zero(states: Any, slot: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.at[slot].set(0), states)


_take_program = program(_take, static=("tokens", "capacity"))
_put_program = program(_put, donate=(0,), static=("by_position",))


def take_recurrent(state: StageState, slot: np.ndarray) -> list[Array]:
    """Device arrays, already on their way to the host."""
    if all(_by_position(state.layers)):
        return []
    return jax.copy_to_host_async(_take_program(state.layers, slot, tokens=None, capacity=0))


def positional_bytes(state: StageState) -> int:
    """Of all slots at their full capacity."""
    leaves = jax.tree.leaves(state.layers)
    return sum(leaf.nbytes for leaf, kept in zip(leaves, _by_position(state.layers), strict=True) if kept)


def take_positional(state: StageState, slot: np.ndarray, *, tokens: int, capacity: int) -> list[list[np.ndarray]]:
    """The first `tokens` positions, on the host. A layer at a time, so the device needs little room."""
    return [
        jax.device_get(_take_program(layer, slot, tokens=tokens, capacity=capacity)) if any(_by_position(layer)) else []
        for layer in state.layers
    ]


def wipe(state: StageState, slot: np.ndarray) -> None:
    for number, layer in enumerate(state.layers):
        state.layers[number] = program(_zero, donate=(0,))(layer, slot)


def restore(
    state: StageState, slot: np.ndarray, recurrent: list[Any], positional: list[list[np.ndarray]] | None
) -> None:
    device = jax.tree.leaves(state.layers)[0].device
    if recurrent:
        state.layers = _put_program(state.layers, slot, send(recurrent, device), by_position=False)
    for number, saved in enumerate(positional or []):
        if saved:
            state.layers[number] = _put_program(state.layers[number], slot, send(saved, device), by_position=True)
