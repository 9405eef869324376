"""What is done to a place's state between steps. These run in the place's own process, and replace what is `Held`.

State is of two kinds. `Pages` stay valid for every beginning of their text. All else is recurrent, and valid at one
position only.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.attention import Pages
from pallas_kernels.expert_cache import Pool
from pallas_kernels.expert_cache.layout import ROW_WORDS
from strata_jax.decoding.state import Held
from strata_jax.model import LayerState
from strata_jax.model.transfer import send
from strata_jax.runtime.programs import program
from strata_jax.runtime.work import Part

type Layers = Sequence[Held[list[LayerState]]]  # of the place's roles, in the order of their shares of a page


def _is_paged(node: object) -> bool:
    return isinstance(node, Pages)


def _parts(layers: Layers, *, paged: bool) -> list[Any]:
    return [each for each in jax.tree.leaves(layers, is_leaf=_is_paged) if _is_paged(each) == paged]


def _update(layers: Layers, function: Callable[..., list[Any]], *arguments: object, paged: bool) -> None:
    """Replace the state of one kind by what a program makes of it."""
    if parts := _parts(layers, paged=paged):
        new = iter(program(function, donate=(0,))(parts, *arguments))
        for held in layers:
            held.value = jax.tree.map(
                lambda old: next(new) if _is_paged(old) == paged else old, held.value, is_leaf=_is_paged
            )


def describe(layers: Layers, names: Sequence[str]) -> tuple[list[Part], list[Part]]:
    """One page, and one slot's recurrent state, in the order in which they are saved. Each layer has a name."""
    paged, recurrent = [], []
    for layer_name, layer in zip(names, (each for held in layers for each in held.value), strict=True):
        for path, each in jax.tree.leaves_with_path(layer, is_leaf=_is_paged):
            name = layer_name + jax.tree_util.keystr(path)
            if _is_paged(each):
                paged.append(Part(name, (each.format.rows, ROW_WORDS), np.dtype(np.uint32)))
            else:
                recurrent.append(Part(name, each.shape[1:], np.dtype(each.dtype)))
    return paged, recurrent


# Recurrent state


def _read_slot(parts: list[Array], slot: Array) -> list[Array]:
    return [each[slot] for each in parts]


def _write_slot(parts: list[Array], slot: Array, saved: list[Array]) -> list[Array]:
    return [lax.dynamic_update_index_in_dim(each, one, slot, axis=0) for each, one in zip(parts, saved, strict=True)]


def _zero_slot(parts: list[Array], slot: Array) -> list[Array]:
    return [each.at[slot].set(0) for each in parts]


def read_recurrent(layers: Layers, slot: np.int32) -> list[Array]:
    """Device arrays, already on their way to the host."""
    parts = _parts(layers, paged=False)
    return jax.copy_to_host_async(program(_read_slot)(parts, slot)) if parts else []


def write_recurrent(layers: Layers, slot: np.int32, saved: list[Array]) -> None:
    if saved:
        _update(layers, _write_slot, slot, send(saved, _parts(layers, paged=False)[0].device), paged=False)


def wipe(layers: Layers, slot: np.int32) -> None:
    _update(layers, _zero_slot, slot, paged=False)


# Pages


def _write_tables(parts: list[Pages], slot: Array, starts: Array) -> list[Pages]:
    shares = itertools.accumulate((each.format.rows for each in parts), initial=0)
    return [
        dataclasses.replace(each, table=each.table.at[slot].set(jnp.where(starts < 0, -1, starts + first_row)))
        for each, first_row in zip(parts, shares, strict=False)
    ]


def write_tables(layers: Layers, slot: np.int32, starts: np.ndarray) -> None:
    """`starts` has the first row of each of the slot's pages, and then -1."""
    _update(layers, _write_tables, slot, starts, paged=True)


def _read_page(memory: Array, start: Array, *, rows: int) -> Array:
    return lax.dynamic_slice_in_dim(memory, start, rows)


def _write_page(memory: Array, start: Array, page: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(memory, page, start, axis=0)


def read_page(pool: Held[Pool], frame: int) -> Array:
    layout = pool.value.layout
    return program(_read_page, static=("rows",))(
        pool.value.paged_memory, layout.page_starts[frame], rows=layout.page_rows
    )


def write_page(pool: Held[Pool], frame: int, page: Array | np.ndarray) -> None:
    memory, start = pool.value.paged_memory, pool.value.layout.page_starts[frame]
    pool.value = pool.value.with_paged_memory(
        program(_write_page, donate=(0,))(memory, start, send(page, memory.device))
    )


def save_pages(pool: Held[Pool], frames: Sequence[int]) -> list[np.ndarray]:
    return jax.device_get([read_page(pool, frame) for frame in frames])


def copy_page(pool: Held[Pool], source: int, target: int) -> None:
    write_page(pool, target, read_page(pool, source))


def expert_uses(pool: Held[Pool]) -> np.ndarray:
    return np.asarray(pool.value.cache.directory.uses)
