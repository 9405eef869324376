"""Divides a stage's share of device memory into expert slots."""

import bisect
import collections
import math
from dataclasses import dataclass

from pallas_kernels.expert_cache import PoolLayout, SizeClass

_WORD = 4


@dataclass(frozen=True)
class CacheSizing:
    slot_words: tuple[int, ...]  # for each layer
    experts: int  # of a layer
    window_experts: int  # the most that one window can want of a layer
    room: int = 0  # bytes for all slots
    borrowed: int = 0  # bytes of those that a prompt chunk needs

    @property
    def all_bytes(self) -> int:
        """With a slot for every expert."""
        return _WORD * self.experts * sum(self.slot_words)

    @property
    def most_fixed(self) -> int:
        """How many experts of each layer can stay for good, and still leave room for a window and a prompt."""
        reserved_slots = self.window_experts + 1  # of each size; one may be lost to rounding
        spare = self.room - self.borrowed - _WORD * reserved_slots * sum(set(self.slot_words))
        return max(0, min(self.experts - 1, spare // (_WORD * sum(self.slot_words))))

    def lay_out(self, fixed: int = 0) -> PoolLayout:
        """With `fixed` experts of each layer that never leave. It passes `room` only if one window needs more.

        A miss costs its bytes, so every size of expert gets slots for the same share of its experts.
        """
        layers = dict(sorted(collections.Counter(self.slot_words).items()))
        least = min(self.window_experts, self.experts - fixed)
        whole = len(self.slot_words) * self.experts

        def with_share(share: int) -> PoolLayout:
            return PoolLayout(
                tuple(
                    SizeClass(words, fixed * count, max(least, (self.experts - fixed) * count * share // whole), 0)
                    for words, count in layers.items()
                )
            )

        too_large = bisect.bisect_right(range(whole + 1), self.room, key=lambda share: with_share(share).nbytes)
        sizes = with_share(max(0, too_large - 1)).sizes
        lendable = sum(_WORD * size.words * (size.kept - least) for size in sizes)
        lent_share = min(1, self.borrowed / lendable) if lendable else 0

        def with_loan(size: SizeClass) -> SizeClass:
            lent = math.ceil(lent_share * (size.kept - least))
            return size._replace(kept=size.kept - lent, lent=lent)

        return PoolLayout(tuple(map(with_loan, sizes)))
