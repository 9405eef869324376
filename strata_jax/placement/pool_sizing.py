"""Divides a place's share of device memory into expert slots and pages."""

import bisect
import collections
import itertools
import math
from dataclasses import dataclass, replace

from pallas_kernels.expert_cache import PoolLayout, SizeClass
from pallas_kernels.expert_cache.layout import ROW_BYTES, rows_for
from strata_jax.placement.footprint import LayerExperts


def _bytes(words: int) -> int:
    return ROW_BYTES * rows_for(words)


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

    @property
    def most_fixed(self) -> int:
        """How many experts of each layer can stay for good."""
        room = self.room if self.given_slots is None else min(self.room, self.lay_out().nbytes)
        spare = room - replace(self, pages=self.pages + len(self.loans) + 1).least_room  # pages are rounded too
        affordable = spare // sum(_bytes(layer.words) for layer in self.layers)
        return max(0, min(min(layer.count for layer in self.layers) - 1, affordable))

    def _slots(self, fixed: int) -> list[SizeClass]:
        """A miss costs its bytes, so every size of expert gets slots for the same share of its experts."""
        by_size = collections.defaultdict(list)
        for layer in sorted(self.layers, key=lambda layer: layer.words):
            by_size[layer.words].append(layer.count - fixed)

        def with_share(part: int, whole: int) -> list[SizeClass]:
            floors = [min(self.window_experts, max(counts)) for counts in by_size.values()]
            return [
                SizeClass(words, fixed * len(counts), max(floor, sum(counts) * min(part, whole) // whole), floor=floor)
                for (words, counts), floor in zip(by_size.items(), floors, strict=True)
            ]

        if self.given_slots is not None:
            first = by_size[self.layers[0].words]
            return with_share(self.given_slots - fixed * len(first), sum(first))
        whole = sum(layer.count for layer in self.layers)
        too_large = bisect.bisect_right(
            range(whole + 1), self.room, key=lambda part: PoolLayout(tuple(with_share(part, whole))).nbytes
        )
        return with_share(max(0, too_large - 1), whole)

    def _with_loans(self, sizes: list[SizeClass]) -> list[SizeClass]:
        lendable = sum(_bytes(size.words) * (size.kept - size.floor) for size in sizes)

        def lending(size: SizeClass) -> SizeClass:
            totals = [math.ceil(min(1, loan / lendable) * (size.kept - size.floor)) for loan in self.loans]
            lent = tuple(more - less for more, less in itertools.pairwise([*totals, 0]))
            return size._replace(kept=size.kept - totals[0], lent=lent)

        return list(map(lending, sizes)) if self.loans and lendable else sizes

    def lay_out(self, fixed: int = 0) -> PoolLayout:
        """With `fixed` experts of each layer that never leave. Only the pages or the floor make it pass `room`."""
        sizes = self._with_loans(self._slots(fixed))
        if self.given_slots is not None:
            sizes = [size._replace(floor=size.kept) for size in sizes]
        layout = PoolLayout(tuple(sizes), self.page_rows)
        return replace(layout, own_pages=max(0, self.pages - len(layout.page_starts)) if self.page_rows else 0)
