"""Picks each row's experts, and groups the picks by expert so that an expert's weights are read once."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import TILE, Rows, by_tile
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
        if memory.groups:
            simt.store(memory.pair_of, expert, own.offset, values=[own.row * used + rank], mask=mask)
        return first + 8 * _WARPS_PER_ROW

    lax.while_loop(lambda first: first < count, place_eight, 8 * own.warp)
    simt.barrier()


def _route_tile(memory: SimpleNamespace) -> None:
    """Each instruction of a warp waits for its last, so the time goes by their number, and four warps share a row."""
    tile, thread, used = simt.block_index(), simt.thread_index(), memory.experts.shape[1]
    offset, warp, lane = simt.divide(thread, _WARPS_PER_ROW, simt.WARP)
    row = tile * TILE + offset
    own = _Thread(row, offset, warp, lane, simt.load_one(memory.length, row) > 0)
    simt.store(memory.counts, thread, values=[0], mask=thread <= TILE)
    for first in range(0, memory.pair_of.shape[0], _THREADS) if memory.groups else ():
        each = first + thread
        simt.store(memory.pair_of, each, values=[jnp.int32(-1)] * TILE, mask=each < memory.pair_of.shape[0])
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
        _list_groups(memory, own, expert, picked & (warp == 1))


def _list_groups(memory: SimpleNamespace, own: _Thread, expert: Array, picked: Array) -> None:
    """The first row that picked an expert writes its group. Their order is not fixed, and changes no result."""
    tile, thread = simt.block_index(), simt.thread_index()
    pairs = simt.load(memory.pair_of, expert, words=TILE, mask=picked)
    leads = picked
    for earlier, pair in enumerate(pairs):
        leads &= (pair < 0) | (own.offset <= earlier)
    group = simt.take_ticket(memory.counts, TILE, leads)
    simt.store(memory.groups.expert, tile, group, values=[expert], mask=leads)
    simt.store(memory.groups.pairs, tile, group, values=pairs, mask=leads)
    simt.barrier()
    unused = (thread >= simt.load_one(memory.counts, TILE)) & (thread < memory.groups.expert.shape[1])
    simt.store(memory.groups.expert, tile, thread, values=[jnp.int32(-1)], mask=unused)


@functools.partial(jax.jit, static_argnames=("used", "implementation"))
def route(logits: Array, rows: Rows, used: int, *, implementation: Implementation) -> Routing:
    """The `used` best of float32[rows, experts], weighted by their softmax. Of equal logits the first wins."""
    size, experts = logits.shape
    groups = None
    if implementation == "reference":
        best, picks = lax.top_k(logits, used)
        picks, weights = (
            jnp.where(rows.live[:, None], picks, -1),
            jnp.where(rows.live[:, None], jax.nn.softmax(best), 0),
        )
    else:
        listed = (size // TILE, TILE * used)
        integers = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32)
        done = simt.launch(
            _route_tile,
            "route",
            implementation,
            blocks=size // TILE,
            threads=_THREADS,
            inputs={"logits": logits, "length": rows.length},
            outputs={
                "experts": integers((size, used)),
                "weights": jax.ShapeDtypeStruct((size, used), jnp.float32),
                "groups": None if rows.chunk else Groups(integers(listed), integers((*listed, TILE))),
            },
            shared={
                "candidates": integers((TILE, experts, 2)),
                "picks": integers((TILE, used, 2)),
                "pair_of": integers((experts, TILE)),
                "floors": integers((TILE, _WARPS_PER_ROW)),
                "counts": integers((TILE + 1,)),  # of each row's candidates, and of the groups
            },
        )
        picks, weights, groups = done.experts, done.weights, done.groups
    return Routing(picks, weights, groups or group_by_sorting(picks, experts, CHUNK_GROUP_ROWS if rows.chunk else TILE))


def softmax_over_all(logits: Array, routing: Routing, rows: Rows) -> Array:
    """The picked experts' weights for a model that does not rescale them to sum to 1."""

    def weights(logits: Array, picks: Array) -> Array:
        return jnp.where(picks >= 0, jnp.take_along_axis(jax.nn.softmax(logits), jnp.maximum(picks, 0), 1), 0)

    if rows.chunk and not invariant.value:
        return weights(logits, routing.experts)
    return by_tile(weights, logits, routing.experts)
