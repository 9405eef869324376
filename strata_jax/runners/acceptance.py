"""Drafting's totals over several replies."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from strata_jax import Result


class Acceptance(NamedTuple):
    offered: list[int]  # first drafts, second drafts, ...
    accepted: list[int]
    tokens_per_round: float
    tokens_per_second: float

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Acceptance":
        """A reply's first token comes with the prompt, so neither it nor its round counts."""
        tokens, rounds = sum(len(each.tokens) - 1 for each in results), sum(each.rounds - 1 for each in results)
        return cls(
            _totals(each.offered_by_position for each in results),
            _totals(each.accepted_by_position for each in results),
            tokens / rounds if rounds else 0.0,
            tokens / sum(each.decode_seconds for each in results) if rounds else 0.0,
        )

    @property
    def shares(self) -> list[float]:
        """Accepted over offered, at each position. A draft is accepted only if all before it were."""
        return [accepted / offered for accepted, offered in zip(self.accepted, self.offered, strict=True)]

    def cells(self) -> list[str]:
        by_position = ", ".join(
            f"{share:.0%} of {count}" for share, count in zip(self.shares, self.offered, strict=True)
        )
        return [by_position or "-", f"{self.tokens_per_round:.2f}", f"{self.tokens_per_second:.1f}"]


COLUMNS = ("accepted, by draft position", "tokens per round", "tok/s")


def _totals(counts: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in itertools.zip_longest(*counts, fillvalue=0)]
