"""Picks each row's experts, and groups the picks by expert so that an expert's weights are read once."""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import TILE, Rows, by_tile, by_tile_if
from pallas_kernels.simt import Implementation

CHUNK_GROUP_ROWS = 32
_WARPS_PER_ROW = 4
_THREADS = TILE * _WARPS_PER_ROW * simt.WARP
_COMPARED_AT_ONCE = 24
ELSEWHERE = -2  # in place of a group's expert: another launch computes that group
_LOWEST = -(2**31)


class Groups(NamedTuple):
    """Pick j of row r is pair `r * used + j`. A group is some pairs with one expert. Both are padded with -1."""

    expert: Any  # int32[lists, groups]
    pairs: Any  # int32[lists, groups, rows of a group]


class Routing(NamedTuple):
    experts: Array  # int32[rows, used], best first; -1 in a dead row
    weights: Array  # float32[rows, used], summing to 1; 0 in a dead row
    groups: Groups


def group_by_sorting(picks: Array, experts: int, size: int) -> Groups:
    flat = jnp.where(picks < 0, experts, picks).reshape(-1)
    ordered, order = lax.sort_key_val(flat, jnp.arange(len(flat)), is_stable=True)
    edges = jnp.searchsorted(ordered, jnp.arange(experts + 1), method="compare_all")
    needed = (jnp.diff(edges) + size - 1) // size
    ends = jnp.cumsum(needed)
    group = jnp.arange(min(len(flat), len(flat) // size + experts))
    expert = jnp.minimum(jnp.searchsorted(ends, group, side="right", method="compare_all"), experts - 1)
    places = (edges[expert] + (group - (ends - needed)[expert]) * size)[:, None] + jnp.arange(size)
    pairs = jnp.where(places < edges[expert + 1, None], order.at[places].get(mode="clip"), -1)
    return Groups(jnp.where(group < ends[-1], expert, -1)[None], pairs[None])


def _flip_negative(bits: Array) -> Array:
    """Turns a float's bits into an integer that sorts like it, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


class _Thread(NamedTuple):
    row: Array
    offset: Array  # of the row, in its tile
    warp: Array  # of those that share the row
    lane: Array
    live: Array


def _list_candidates(memory: SimpleNamespace, own: _Thread, used: int) -> None:
    """Write a few (key, expert) pairs, which include the row's best, to `memory.candidates`."""
    experts = memory.logits.shape[1]
    places = [first + own.lane * _WARPS_PER_ROW + own.warp for first in range(0, experts, _WARPS_PER_ROW * simt.WARP)]
    logits = [simt.load_one(memory.logits, own.row, place, mask=place < experts) for place in places]
    keys = [
        jnp.where(place < experts, _flip_negative(lax.bitcast_convert_type(logit, jnp.int32)), _LOWEST)
        for place, logit in zip(places, logits, strict=True)
    ]
    # Each warp finds a key that its share of `used` lanes reach. At least `used` keys reach the least of those.
    best = functools.reduce(jnp.maximum, keys)
    for _ in range(math.ceil(used / _WARPS_PER_ROW)):
        reached = simt.warp_max(best)
        best = jnp.where(best == reached, _LOWEST, best)
    simt.store(memory.floors, own.offset, own.warp, values=[reached], mask=own.lane == 0)
    simt.barrier()
    floor = functools.reduce(jnp.minimum, simt.load(memory.floors, own.offset, words=_WARPS_PER_ROW))
    passes = [own.live & (key >= floor) & (place < experts) for key, place in zip(keys, places, strict=True)]
    cells = [simt.take_ticket(memory.counts, own.offset, each) for each in passes]
    for key, place, each, cell in zip(keys, places, passes, cells, strict=True):
        simt.store(memory.candidates, own.offset, cell, values=[key, place], mask=each)
    simt.barrier()


def _rank_candidates(memory: SimpleNamespace, own: _Thread, used: int) -> None:
    """Write the best to `memory.picks`, in order. Four lanes share the counting of those that beat a candidate."""
    count, (member, quarter) = simt.load_one(memory.counts, own.offset), simt.divide(own.lane, 4)

    def place_eight(first: Array) -> Array:
        cell = first + member
        key, expert = simt.load(memory.candidates, own.offset, cell, words=2, mask=cell < count)

        def compare(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            start, rank = carry
            for other in (start + quarter + i for i in range(0, _COMPARED_AT_ONCE, 4)):
                their_key, theirs = simt.load(memory.candidates, own.offset, other, words=2, mask=other < count)
                wins = (other < count) & ((their_key > key) | (their_key == key) & (theirs < expert))
                rank += jnp.where(wins, 1, 0)
            return start + _COMPARED_AT_ONCE, rank

        _, rank = lax.while_loop(lambda carry: carry[0] < count, compare, (jnp.int32(0), jnp.int32(0)))
        rank = simt.lane_reduce(rank, 4)
        mask = (cell < count) & (rank < used) & (quarter == 0)
        simt.store(memory.picks, own.offset, rank, values=[key, expert], mask=mask)
        return first + 8 * _WARPS_PER_ROW

    lax.while_loop(lambda first: first < count, place_eight, 8 * own.warp)
    simt.barrier()


def _route_tile(memory: SimpleNamespace) -> None:
    """Each instruction of a warp waits for its last, so the time goes by their number, and four warps share a row."""
    tile, thread, used = simt.block_index(), simt.thread_index(), memory.experts.shape[1]
    offset, warp, lane = simt.divide(thread, _WARPS_PER_ROW, simt.WARP)
    row = tile * TILE + offset
    own = _Thread(row, offset, warp, lane, simt.load_one(memory.length, row) > 0)
    simt.store(memory.counts, thread, values=[0], mask=thread < TILE)
    if memory.groups:
        _clear_groups(memory)
    _list_candidates(memory, own, used)
    _rank_candidates(memory, own, used)
    picked = own.live & (lane < used)
    key, expert = simt.load(memory.picks, offset, lane, words=2, mask=picked)

    @simt.when(warp == 0)
    def _weights() -> None:
        logit = lax.bitcast_convert_type(_flip_negative(key), jnp.float32)
        share = jnp.where(lane < used, simt.exp2((logit - simt.shuffle(logit, 0)) * math.log2(math.e)), 0.0)
        weight = jnp.where(own.live, share * simt.reciprocal(simt.lane_reduce(share)), 0.0)
        simt.store(memory.experts, row, lane, values=[jnp.where(picked, expert, -1)], mask=lane < used)
        simt.store(memory.weights, row, lane, values=[weight], mask=lane < used)

    if memory.groups:
        _list_groups(memory, [_Pair(row * used + lane, jnp.where(picked & (warp == 1), expert, -1))])


class _Pair(NamedTuple):
    number: Array
    expert: Array  # -1 for none


def _clear_groups(memory: SimpleNamespace) -> None:
    """A barrier must follow."""
    for first in range(0, max(memory.tickets.shape[0], memory.groups.expert.shape[1]), _THREADS):
        place, none = first + simt.thread_index(), jnp.int32(-1)
        is_group = place < memory.groups.expert.shape[1]
        simt.store(memory.tickets, place, values=[0], mask=place < memory.tickets.shape[0])
        simt.store(memory.groups.expert, 0, place, values=[none], mask=is_group)
        simt.store(memory.groups.pairs, 0, place, values=[none] * TILE, mask=is_group)


def _list_groups(memory: SimpleNamespace, pairs: Sequence[_Pair]) -> None:
    """Every eighth pair of an expert opens a group. Which pair goes where is not fixed, and changes no result."""
    tickets = [simt.take_ticket(memory.tickets, pair.expert, pair.expert >= 0) for pair in pairs]
    for pair, ticket in zip(pairs, tickets, strict=True):
        opens = (pair.expert >= 0) & (ticket & TILE - 1 == 0)
        group = simt.take_ticket(memory.tickets, memory.tickets.shape[0] - 1, opens)
        simt.store(memory.group_of, pair.expert, ticket >> 3, values=[group], mask=opens)
        simt.store(memory.groups.expert, 0, group, values=[pair.expert], mask=opens)
    simt.barrier()
    for pair, ticket in zip(pairs, tickets, strict=True):
        group = simt.load_one(memory.group_of, pair.expert, ticket >> 3, mask=pair.expert >= 0)
        simt.store(memory.groups.pairs, 0, group, ticket & TILE - 1, values=[pair.number], mask=pair.expert >= 0)


def _group_picks(memory: SimpleNamespace) -> None:
    """For a window of several tiles, so that its tiles share their reading of an expert."""
    count = memory.picks.shape[0]
    numbers = [first + simt.thread_index() for first in range(0, count, _THREADS)]
    experts = [jnp.where(each < count, simt.load_one(memory.picks, each, mask=each < count), -1) for each in numbers]
    _clear_groups(memory)
    simt.barrier()
    _list_groups(memory, list(map(_Pair, numbers, experts)))


def _integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def _route_by_kernels(logits: Array, rows: Rows, used: int, implementation: Implementation) -> tuple[Array, Array, Any]:
    """The picks, their weights and, for a window, its groups."""
    size, experts = logits.shape
    groups = Groups(_integers(1, size * used), _integers(1, size * used, TILE))
    for_groups = {
        "tickets": _integers(experts + 1),  # for each expert, and for the groups
        "group_of": _integers(experts, size // TILE),
    }
    groups_itself = not rows.chunk and size == TILE
    done = simt.launch(
        _route_tile,
        "route",
        implementation,
        blocks=size // TILE,
        threads=_THREADS,
        inputs={"logits": logits, "length": rows.length},
        outputs={
            "experts": _integers(size, used),
            "weights": jax.ShapeDtypeStruct((size, used), jnp.float32),
            "groups": groups if groups_itself else None,
        },
        shared={
            "floors": _integers(TILE, _WARPS_PER_ROW),
            "counts": _integers(TILE),
            "candidates": _integers(TILE, experts, 2),
            "picks": _integers(TILE, used, 2),
            **(for_groups if groups_itself else {}),
        },
    )
    if rows.chunk or groups_itself:
        return done.experts, done.weights, done.groups
    grouped = simt.launch(
        _group_picks,
        "route_groups",
        implementation,
        blocks=1,
        threads=_THREADS,
        inputs={"picks": done.experts.reshape(-1)},
        outputs={"groups": groups},
        shared=for_groups,
    )
    return done.experts, done.weights, grouped.groups


@functools.partial(jax.jit, static_argnames=("used", "for_cpu", "implementation"))
def route(logits: Array, rows: Rows, used: int, *, for_cpu: bool = False, implementation: Implementation) -> Routing:
    """The `used` best of float32[rows, experts], weighted by their softmax. Of equal logits the first wins.

    With `for_cpu`, the reference gives a chunk the bits of windows, and groups of a window's size.
    """
    experts, groups = logits.shape[1], None
    if implementation == "reference":
        best, picks = lax.top_k(logits, used)
        picks, weights = (
            jnp.where(rows.live[:, None], picks, -1),
            jnp.where(rows.live[:, None], by_tile_if(for_cpu, jax.nn.softmax, best), 0),
        )
    else:
        picks, weights, groups = _route_by_kernels(logits, rows, used, implementation)
    group_rows = CHUNK_GROUP_ROWS if rows.chunk and not for_cpu else TILE
    return Routing(picks, weights, groups or group_by_sorting(picks, experts, group_rows))


def softmax_over_all(logits: Array, routing: Routing, rows: Rows) -> Array:
    """The picked experts' weights for a model that does not rescale them to sum to 1."""

    def weights(logits: Array, picks: Array) -> Array:
        return jnp.where(picks >= 0, jnp.take_along_axis(jax.nn.softmax(logits), jnp.maximum(picks, 0), 1), 0)

    if rows.chunk and not invariant.value:
        return weights(logits, routing.experts)
    return by_tile(weights, logits, routing.experts)
