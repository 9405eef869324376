"""What each row of a launch is, and the rings that make rolling back a matter of position alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE = 8  # rows that one tensor-core instruction takes, and so the most that one sequence has in a window
MOST_WINDOW_ROWS = 64


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """Slot b owns `count[b]` consecutive rows from row `first[b]`, at positions from `start[b]`. Other rows are dead.

    In a window a slot has at most `TILE` rows, which may later be rejected. A prompt `chunk` has one slot, whose rows
    begin at row 0 and are final.
    """

    first: Array  # int32[slots]
    count: Array
    start: Array
    settled: Array  # the position up to which the recurrent state has taken its tokens in
    slot: Array  # int32[rows]
    offset: Array  # within the slot's rows
    length: Array  # position + 1, or 0 for a dead row
    chunk: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, size: int, first: Array, count: Array, start: Array, settled: Array, *, chunk: bool = False) -> "Rows":
        offsets = jnp.arange(size)[:, None] - first
        owned = (offsets >= 0) & (offsets < count)

        def owners(values: Array) -> Array:
            return jnp.where(owned, values, 0).sum(1, dtype=jnp.int32)

        slot, length = owners(jnp.arange(len(first))), owners(start + offsets + 1)
        return cls(first, count, start, settled, slot, owners(offsets), length, chunk)

    @property
    def live(self) -> Array:
        return self.length > 0

    @property
    def position(self) -> Array:
        return jnp.maximum(self.length - 1, 0)


def tap_distances(taps: int, stride: int = 1) -> list[int]:
    """How far back a causal convolution reads, at each tap but the last, which reads the row itself."""
    return [stride * back for back in range(taps - 1, 0, -1)]


def back_in_a_sequence(values: Array, distance: int) -> Array:
    """For each row, the values that many rows earlier, or zeros before the first."""
    return jnp.pad(values, ((distance, 0), (0, 0)))[: len(values)]


def _back_in_a_chunk(ring: Array, values: Array, rows: Rows, distance: int) -> Array:
    """Only the first rows can need the ring."""
    earlier = rows.position[:distance] - distance
    recent = back_in_a_sequence(values, distance)
    kept = jnp.where(earlier[:, None] >= 0, ring[rows.slot[0], earlier % ring.shape[1]], 0)
    return lax.dynamic_update_slice(recent, kept, (0, 0))


def look_back(ring: Array, values: Array, rows: Rows, taps: int, stride: int = 1) -> list[Array]:
    """What a causal convolution reads at each tap, the last being `values` themselves.

    An earlier position's value comes from these rows, else from `ring` [slots, cells, width].
    """
    if rows.chunk:
        return [*(_back_in_a_chunk(ring, values, rows, each) for each in tap_distances(taps, stride)), values]
    distances = np.array(tap_distances(taps, stride), int)
    earlier = rows.position - distances[:, None]  # [taps - 1, rows]; one gather for all compiles sooner
    recent = values[np.maximum(np.arange(len(values)) - distances[:, None], 0)]
    kept = jnp.where(earlier[..., None] >= 0, ring[rows.slot, earlier % ring.shape[1]], 0)
    return [*jnp.where((rows.offset >= distances[:, None])[..., None], recent, kept), values]


def remember(ring: Array, values: Array, rows: Rows) -> Array:
    """Store the live rows at their position modulo the ring's size. A rejected row is simply overwritten later."""
    cells, slot, length = ring.shape[1], rows.slot, rows.length
    if len(values) > cells and rows.chunk:
        last = jnp.maximum(rows.count.sum() - cells, 0)
        values, slot, length = (lax.dynamic_slice_in_dim(each, last, cells) for each in (values, slot, length))
    return ring.at[slot, jnp.where(length > 0, (length - 1) % cells, cells)].set(values, mode="drop")


def fenced(function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply a function so that XLA fuses it with nothing else. If it is element-wise, it then rounds alike anywhere."""
    return lax.optimization_barrier(function(*lax.optimization_barrier(arrays)))


def _in_tiles(arrays: Any) -> Any:
    return jax.tree.map(lambda each: each.reshape(-1, TILE, *each.shape[1:]), arrays)


def _in_rows(tiles: Any) -> Any:
    return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), tiles)


def by_tile(function: Callable[..., Any], *arrays: Any, loop_above: int = MOST_WINDOW_ROWS) -> Any:
    """Apply a row-wise function to one tile at a time, so that XLA compiles the same arithmetic for any row count.

    Up to `loop_above` rows, each tile has code of its own.
    """
    size = len(jax.tree.leaves(arrays)[0])

    def one_tile(tile: Any) -> Any:
        return fenced(function, *tile)

    if size > loop_above:
        return _in_rows(lax.map(one_tile, _in_tiles(arrays)))
    results = [one_tile(jax.tree.map(lambda each, i=i: each[i : i + TILE], arrays)) for i in range(0, size, TILE)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


def by_tile_if(for_cpu: bool, function: Callable[..., Any], *arrays: Any) -> Any:
    """Apply a row-wise reference. In a CPU's own arithmetic it goes by tile, so that chunks round as windows do."""
    return by_tile(function, *arrays, loop_above=TILE) if for_cpu else function(*arrays)


def by_window[State](
    function: Callable[..., tuple[Array, State]], state: State, rows: Rows, *arrays: Any
) -> tuple[Array, State]:
    """Apply `function(state, rows, *arrays)` to a window, or with the same arithmetic to each tile of a chunk in turn.

    The state must be one in which a window's rows count at once, as they do in K/V.
    """

    def one_window(state: State, window: tuple[Rows, Any]) -> tuple[State, Array]:
        own_rows, own_arrays = lax.optimization_barrier(window)
        result, state = function(state, own_rows, *own_arrays)
        return state, lax.optimization_barrier(result)

    def rows_from(first: Array) -> Rows:
        count = jnp.clip(rows.count - first, 0, TILE)
        return Rows.of(TILE, rows.first, count, rows.start + first, rows.start + first)

    if not rows.chunk:
        state, result = one_window(state, (rows, arrays))
        return result, state
    windows = jax.vmap(rows_from)(jnp.arange(0, len(rows.slot), TILE))
    state, results = lax.scan(one_window, state, (windows, _in_tiles(arrays)))
    return _in_rows(results), state
