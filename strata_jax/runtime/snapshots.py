"""Copies of one slot's state in one role, to take a conversation up again. These run in the role's own process.

State is of two kinds. What is laid out by position (K/V, pooled index keys) stays valid for any prefix until it is
overwritten, and is copied in blocks of positions. The rest (recurrent state, rings) holds for one position only.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from strata_jax.decoding.state import StageState
from strata_jax.model.transfer import send
from strata_jax.runtime.packing import Packing
from strata_jax.runtime.programs import program


def _by_position(layers: Any) -> list[bool]:
    """For each leaf."""
    paths = [path for path, _ in jax.tree.leaves_with_path(layers)]
    return [any(getattr(step, "name", "") in ("cache", "pooled") for step in path) for path in paths]


def _leaves(layers: Any, *, positional: bool) -> list[Array]:
    kinds = _by_position(layers)
    return [leaf for leaf, kind in zip(jax.tree.leaves(layers), kinds, strict=True) if kind == positional]


def _with_leaves(layers: Any, new: Sequence[Array], *, positional: bool) -> Any:
    leaves, structure = jax.tree.flatten(layers)
    remaining, kinds = iter(new), _by_position(layers)
    merged = [next(remaining) if kind == positional else leaf for leaf, kind in zip(leaves, kinds, strict=True)]
    return jax.tree.unflatten(structure, merged)


def _device(state: StageState) -> Any:
    return jax.tree.leaves(state.layers)[0].device


# Recurrent state


def _read_recurrent(layers: Any, slot: Array) -> list[Array]:
    return [leaf[slot] for leaf in _leaves(layers, positional=False)]


def _write_recurrent(layers: Any, slot: Array, saved: list[Array]) -> Any:
    pairs = zip(_leaves(layers, positional=False), saved, strict=True)
    written = [lax.dynamic_update_index_in_dim(leaf, one, slot, axis=0) for leaf, one in pairs]
    return _with_leaves(layers, written, positional=False)


def read_recurrent(state: StageState, slot: np.ndarray) -> list[Array]:
    """Device arrays, already on their way to the host."""
    if all(_by_position(state.layers)):
        return []
    return jax.copy_to_host_async(program(_read_recurrent)(state.layers, slot))


def write_recurrent(state: StageState, slot: np.ndarray, saved: list[Any]) -> None:
    if saved:
        state.layers = program(_write_recurrent, donate=(0,))(state.layers, slot, send(saved, _device(state)))


# Blocks of K/V. A leaf is [slots, ..., entries, dim], and its entries are divided evenly among a slot's `blocks`.


def _block_shape(leaf: Array, blocks: int) -> tuple[int, ...]:
    _, *heads, entries, dim = leaf.shape
    return (1, *heads, entries // blocks, dim)


def _block_start(leaf: Array, slot: Array, index: Array, blocks: int) -> tuple[Array | int, ...]:
    _, *heads, entries, _ = leaf.shape
    return (slot, *[0] * len(heads), index * (entries // blocks), 0)


def _read_block(layers: Any, slot: Array, index: Array, *, blocks: int) -> Array:
    parts = [
        lax.dynamic_slice(leaf, _block_start(leaf, slot, index, blocks), _block_shape(leaf, blocks))
        for leaf in _leaves(layers, positional=True)
    ]
    return Packing.of(parts).pack(parts)


def _write_block(layers: Any, slot: Array, index: Array, words: Array, *, blocks: int) -> Any:
    leaves = _leaves(layers, positional=True)
    shapes: Any = [jax.ShapeDtypeStruct(_block_shape(leaf, blocks), leaf.dtype) for leaf in leaves]
    written = [
        lax.dynamic_update_slice(leaf, part, _block_start(leaf, slot, index, blocks))
        for leaf, part in zip(leaves, Packing.of(shapes).unpack(words), strict=True)
    ]
    return _with_leaves(layers, written, positional=True)


def read_block(state: StageState, slot: np.ndarray, index: np.ndarray, *, blocks: int) -> Array | None:
    """All layers' share of it, as one array on the device. None if no layer here attends."""
    if not any(_by_position(state.layers)):
        return None
    return program(_read_block, static=("blocks",))(state.layers, slot, index, blocks=blocks)


def write_block(state: StageState, slot: np.ndarray, index: np.ndarray, words: Any, *, blocks: int) -> None:
    if words is not None:
        write = program(_write_block, donate=(0,), static=("blocks",))
        state.layers = write(state.layers, slot, index, send(words, _device(state)), blocks=blocks)


# Both


def _zero(layer: Any, slot: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf.at[slot].set(0), layer)


def wipe(state: StageState, slot: np.ndarray) -> None:
    for number, layer in enumerate(state.layers):
        state.layers[number] = program(_zero, donate=(0,))(layer, slot)
