"""Divides a place's share of device memory into expert slots and pages, and its share of RAM into an arena's slots."""

import bisect
import collections
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pallas_kernels.expert_cache import PoolLayout, SizeClass
from pallas_kernels.expert_cache.layout import ROW_BYTES, rows_for
from strata_jax.placement.footprint import LayerExperts
from strata_jax.placement.prepared_layer import record_bytes


def _bytes(words: int) -> int:
    return ROW_BYTES * rows_for(words)


def _counts_by_size(layers: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """From each layer's words of a slot and count of experts. The smallest size is first."""
    by_size = collections.defaultdict(list)
    for words, count in sorted(layers):
        by_size[words].append(count)
    return by_size


def _with_share(by_size: dict[int, list[int]], at_once: int, part: int, whole: int) -> list[SizeClass]:
    """A miss costs its bytes, so every size gets slots for the same share of its experts, and for those `at_once`."""
    floors = [min(at_once, max(counts)) for counts in by_size.values()]
    return [
        SizeClass(words, max(floor, sum(counts) * min(part, whole) // whole), floor=floor)
        for (words, counts), floor in zip(by_size.items(), floors, strict=True)
    ]


def _largest_share(by_size: dict[int, list[int]], at_once: int, room: int) -> list[SizeClass]:
    whole = sum(map(sum, by_size.values()))

    def nbytes(part: int) -> int:
        return PoolLayout(tuple(_with_share(by_size, at_once, part, whole))).nbytes

    return _with_share(by_size, at_once, max(0, bisect.bisect_right(range(whole + 1), room, key=nbytes) - 1), whole)


@dataclass(frozen=True)
class PoolSizing:
    layers: tuple[LayerExperts, ...]  # those whose experts pass through the slots
    window_experts: int  # the most that one window can want of a layer. It is the floor of slots, for each size.
    page_rows: int
    pages: int  # that it must hold
    room: int = 0  # bytes for all of it
    loans: tuple[int, ...] = ()  # bytes that each size of prompt chunk borrows, the largest first
    given_slots: int | None = None  # of the first layer's size. Pages then take none.

    @property
    def expert_bytes(self) -> int:
        """With a slot for every expert."""
        return sum(layer.count * _bytes(layer.words) for layer in self.layers)

    @property
    def least_room(self) -> int:
        """For the pages, the largest loan and the floor."""
        one_of_each_size = sum(map(_bytes, {layer.words for layer in self.layers}))
        floor = (self.window_experts + 1) * one_of_each_size  # one slot may be lost to rounding
        return ROW_BYTES * self.page_rows * self.pages + max(self.loans, default=0) + floor

    def _slots(self) -> list[SizeClass]:
        by_size = _counts_by_size((layer.words, layer.count) for layer in self.layers)
        if self.given_slots is None:
            return _largest_share(by_size, self.window_experts, self.room)
        return _with_share(by_size, self.window_experts, self.given_slots, sum(by_size[self.layers[0].words]))

    def _with_loans(self, sizes: list[SizeClass]) -> list[SizeClass]:
        lendable = sum(_bytes(size.words) * (size.kept - size.floor) for size in sizes)

        def lending(size: SizeClass) -> SizeClass:
            totals = [math.ceil(min(1, loan / lendable) * (size.kept - size.floor)) for loan in self.loans]
            lent = tuple(more - less for more, less in itertools.pairwise([*totals, 0]))
            return size._replace(kept=size.kept - totals[0], lent=lent)

        return list(map(lending, sizes)) if self.loans and lendable else sizes

    def lay_out(self) -> PoolLayout:
        """Only the pages or the floor make it pass `room`."""
        sizes = self._with_loans(self._slots())
        if self.given_slots is not None:
            sizes = [size._replace(floor=size.kept) for size in sizes]
        layout = PoolLayout(tuple(sizes), self.page_rows)
        return replace(layout, own_pages=max(0, self.pages - len(layout.page_starts)) if self.page_rows else 0)

    def lay_out_arena(self, room: int) -> PoolLayout:
        """A prompt chunk can want all experts of a layer at once. Only that makes it pass `room`."""
        by_size = _counts_by_size((record_bytes(layer.words) // 4, layer.count) for layer in self.layers)
        return PoolLayout(tuple(_largest_share(by_size, max(layer.count for layer in self.layers), room)))
