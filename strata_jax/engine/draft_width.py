"""Chooses how many of a round's drafts to verify, for `--spec-adapt`.

With an expert cache, every row of a window misses experts of its own, and a rejected row's misses are wasted. A draft
is worth its row if its chance of being accepted passes the tokens that the row's time would give anyway.
"""

import bisect
import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUNDS_REMEMBERED = 128
_ROUNDS_PER_FIT = 8
_STALL = 4  # times the median: such a round has compiled, or waited for something else
_CONFIDENCE_EDGES = (0.1, 0.3, 0.5, 0.7, 0.9)
_MEMORY = 0.99  # of a count, at each later draft of its kind


class Round(NamedTuple):
    rows: int
    missed_bytes: int
    tokens: int
    seconds: float


class Drafts(NamedTuple):
    tokens: Sequence[int]
    confidences: Sequence[float]  # as in `DraftTokens`
    temperature: float


def _row_cost_in_tokens(rounds: Sequence[Round]) -> float:
    """By a fit of a round's time to its rows and its missed bytes. The bytes vary even while the width does not."""
    limit = _STALL * np.median([each.seconds for each in rounds])
    rows, missed, tokens, seconds = np.array([each for each in rounds if each.seconds <= limit], float).T
    missed_per_row = missed.sum() / rows.sum()
    causes = np.stack([rows, missed / max(1, missed_per_row)], 1)  # both in rows
    slopes = np.linalg.lstsq(causes - causes.mean(0), seconds - seconds.mean())[0]
    return float(slopes.sum() * tokens.sum() / seconds.sum())


class DraftWidth:
    def __init__(self) -> None:
        self._rounds: collections.deque[Round] = collections.deque(maxlen=_ROUNDS_REMEMBERED)
        self._unfitted = 0
        self._least_chance = 0.0
        # A draft's confidence is not its chance: that depends on how well the head knows itself.
        self._right: dict[tuple[float, bool, int], float] = collections.defaultdict(float)
        self._judged: dict[tuple[float, bool, int], float] = collections.defaultdict(float)

    @staticmethod
    def _kinds(drafts: Drafts) -> list[tuple[float, bool, int]]:
        bands = [-1 if math.isnan(each) else bisect.bisect(_CONFIDENCE_EDGES, each) for each in drafts.confidences]
        return [(round(drafts.temperature, 1), number == 0, band) for number, band in enumerate(bands)]

    def worth_verifying(self, drafts: Drafts) -> int:
        """How many, from the first."""
        chance = 1.0
        for number, (kind, confidence) in enumerate(zip(self._kinds(drafts), drafts.confidences, strict=True)):
            prior = 0.5 if math.isnan(confidence) else confidence
            chance *= (self._right[kind] + prior) / (self._judged[kind] + 1)
            if chance < self._least_chance:
                return number
        return len(drafts.tokens)

    def judge(self, drafts: Drafts, tokens: Sequence[int]) -> None:
        """`tokens` are the round's. The last also judges a draft that had no row, so a narrow width can recover."""
        for kind, draft, token in zip(self._kinds(drafts), drafts.tokens, tokens, strict=False):
            self._right[kind] = _MEMORY * self._right[kind] + (draft == token)
            self._judged[kind] = _MEMORY * self._judged[kind] + 1

    def measure(self, done: Round) -> None:
        self._rounds.append(done)
        self._unfitted += 1
        if self._unfitted == _ROUNDS_PER_FIT:
            self._unfitted, self._least_chance = 0, _row_cost_in_tokens(self._rounds)
