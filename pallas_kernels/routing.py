"""Picks each row's experts, and groups the picks by expert so that an expert's weights are read once."""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.rows import TILE, Rows, by_tile
from pallas_kernels.simt import Implementation

CHUNK_GROUP_ROWS = 32
_COMPARED_AT_ONCE = 8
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


def _list_candidates(memory: SimpleNamespace, row: Array, warp: Array, lane: Array, used: int) -> Array:
    """Write a few (key, expert) pairs that include the row's best to `memory.candidates`, and return their count."""
    experts = memory.logits.shape[1]
    places = [lane + first for first in range(0, experts, simt.WARP)]
    logits = [simt.load_one(memory.logits, row, place, mask=place < experts) for place in places]
    keys = [
        jnp.where(place < experts, _flip_negative(lax.bitcast_convert_type(logit, jnp.int32)), _LOWEST)
        for place, logit in zip(places, logits, strict=True)
    ]
    # At least `used` keys reach the `used`-th best of the lanes' own best.
    own_best = functools.reduce(jnp.maximum, keys)
    better = sum(jnp.where(simt.shuffle(own_best, other) > own_best, 1, 0) for other in range(simt.WARP))
    floor = ~simt.warp_max(jnp.where(better < used, ~own_best, _LOWEST))
    passes = [(key >= floor) & (place < experts) for key, place in zip(keys, places, strict=True)]
    own_count = sum(jnp.where(each, 1, 0) for each in passes)
    through_own = simt.running_sum(own_count)
    cell = through_own - own_count
    for key, place, each in zip(keys, places, passes, strict=True):
        simt.store(memory.candidates, warp, cell, values=[key, place], mask=each)
        cell += jnp.where(each, 1, 0)
    return simt.shuffle(through_own, simt.WARP - 1)


def _pick(memory: SimpleNamespace, row: Array, warp: Array, lane: Array, used: int) -> Array:
    """A warp ranks its row's candidates. Lane j ends with pick j, or -1."""
    live = simt.load_one(memory.length, row) > 0
    count = jnp.where(live, _list_candidates(memory, row, warp, lane, used), 0)  # a dead row's may all be equal
    simt.barrier()

    def place_one(cell: Array) -> Array:
        key, expert = simt.load(memory.candidates, warp, cell, words=2)

        def compare(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, rank = carry
            for other in (first + i for i in range(_COMPARED_AT_ONCE)):
                their_key, theirs = simt.load(memory.candidates, warp, other, words=2, mask=other < count)
                wins = (other < count) & ((their_key > key) | (their_key == key) & (theirs < expert))
                rank += jnp.where(wins, 1, 0)
            return first + _COMPARED_AT_ONCE, rank

        _, rank = lax.while_loop(lambda carry: carry[0] < count, compare, (jnp.int32(0), jnp.int32(0)))
        simt.store(memory.picks, warp, rank, values=[key, expert], mask=rank < used)
        return cell + simt.WARP

    lax.while_loop(lambda cell: cell < count, place_one, lane)
    simt.barrier()
    key, expert = simt.load(memory.picks, warp, lane, words=2, mask=live & (lane < used))
    logit = lax.bitcast_convert_type(_flip_negative(key), jnp.float32)
    share = jnp.where(lane < used, simt.exp2((logit - simt.shuffle(logit, 0)) * math.log2(math.e)), 0.0)
    expert = jnp.where(live & (lane < used), expert, -1)
    weight = jnp.where(live, share * simt.reciprocal(simt.lane_reduce(share)), 0.0)
    simt.store(memory.experts, row, lane, values=[expert], mask=lane < used)
    simt.store(memory.weights, row, lane, values=[weight], mask=lane < used)
    return expert


def _route_tile(memory: SimpleNamespace) -> None:
    tile, thread = simt.block_index(), simt.thread_index()
    warp, lane = simt.divide(thread, simt.WARP)
    row, used = tile * TILE + warp, memory.experts.shape[1]
    for first in range(0, memory.pair_of.shape[0], TILE * simt.WARP) if memory.groups else ():
        each = first + thread
        simt.store(memory.pair_of, each, values=[jnp.int32(-1)] * TILE, mask=each < memory.pair_of.shape[0])
    expert = _pick(memory, row, warp, lane, used)
    if memory.groups is None:
        return
    simt.store(memory.pair_of, expert, warp, values=[row * used + lane], mask=expert >= 0)
    simt.barrier()
    pairs = simt.load(memory.pair_of, expert, words=TILE, mask=expert >= 0)
    leads = expert >= 0  # the first row that picked an expert writes its group
    for earlier, pair in enumerate(pairs):
        leads &= (pair < 0) | (warp <= earlier)
    group, total = simt.block_scan(jnp.where(leads, 1, 0), memory.scratch)
    simt.store(memory.groups.expert, tile, group, values=[expert], mask=leads)
    simt.store(memory.groups.pairs, tile, group, values=pairs, mask=leads)
    unused = (thread >= total) & (thread < TILE * used)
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
            threads=TILE * simt.WARP,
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
                "scratch": integers((TILE,)),
            },
        )
        picks, weights, groups = done.experts, done.weights, done.groups
    return Routing(picks, weights, groups or group_by_sorting(picks, experts, CHUNK_GROUP_ROWS if rows.chunk else TILE))


def softmax_over_all(logits: Array, routing: Routing, rows: Rows) -> Array:
    """The picked experts' weights for a model that does not rescale them to sum to 1."""

    def weights(logits: Array, picks: Array) -> Array:
        return jnp.where(picks >= 0, jnp.take_along_axis(jax.nn.softmax(logits), jnp.maximum(picks, 0), 1), 0)

    return weights(logits, routing.experts) if rows.chunk else by_tile(weights, logits, routing.experts)
