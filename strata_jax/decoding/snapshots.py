"""Copies of one slot's state, to take a conversation up again.

State is of two kinds. What is laid out by position (K/V, pooled index keys) stays valid for any prefix until it is
overwritten. The rest (recurrent state, rings) holds for one position only, and must be copied there.
"""

from typing import Any

import jax
import numpy as np
from jax import Array, lax

from pallas_kernels.attention import CAPACITY_STEP
from strata_jax.decoding.pipeline import Pipeline
from strata_jax.decoding.programs import program
from strata_jax.model.transfer import send

Snapshot = list[list[Any]]  # per stage and then the drafter, per array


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


_take_program = program(_take, static=("tokens", "capacity"))
_put_program = program(_put, donate=(0,), static=("by_position",))


def take_recurrent(pipeline: Pipeline, slot: int) -> Snapshot:
    """Device arrays, already on their way to the host."""
    saved = [_take_program(each.states, np.int32(slot), tokens=None, capacity=0) for each in pipeline.holders]
    jax.copy_to_host_async(saved)
    return saved


def _saved_tokens(pipeline: Pipeline, tokens: int) -> int:
    return min(pipeline.shape.capacity, max(CAPACITY_STEP, 1 << (tokens - 1).bit_length()))


def positional_bytes(pipeline: Pipeline, tokens: int) -> int:
    states = [each.states for each in pipeline.holders]
    whole = sum(leaf.nbytes for leaf, kept in zip(jax.tree.leaves(states), _by_position(states), strict=True) if kept)
    return whole * _saved_tokens(pipeline, tokens) // (pipeline.shape.capacity * pipeline.shape.slots)


def take_positional(pipeline: Pipeline, slot: int, tokens: int) -> Snapshot:
    """At least the first `tokens` positions, on the host. A layer at a time, so the device needs little room."""
    sizes = {"tokens": _saved_tokens(pipeline, tokens), "capacity": pipeline.shape.capacity}
    return [
        [jax.device_get(_take_program(state, np.int32(slot), **sizes)) for state in each.states]
        for each in pipeline.holders
    ]


def restore(pipeline: Pipeline, slot: int, recurrent: Snapshot, positional: Snapshot | None) -> None:
    for i, holder in enumerate(pipeline.holders):
        if recurrent[i]:
            arrived = send(recurrent[i], holder.device)
            holder.states = _put_program(holder.states, np.int32(slot), arrived, by_position=False)
        for layer, saved in enumerate(positional[i] if positional else []):
            if saved:
                arrived = send(saved, holder.device)
                holder.states[layer] = _put_program(holder.states[layer], np.int32(slot), arrived, by_position=True)
