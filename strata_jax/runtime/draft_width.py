"""Chooses how many of a round's drafts to verify, for `--spec-adapt`.

With an expert cache, every row of a window misses experts of its own, and a rejected row's misses are wasted. A draft
is worth its row if its chance of being accepted passes the tokens that the row's time would give anyway.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ROUNDS_REMEMBERED = 128
_ROUNDS_PER_FIT = 8
_STALL = 4  # times the median: such a round has compiled, or waited for something else
_SUREST = 0.999
_COST_OF_A_DRAFT = 0.1  # in tokens, with a margin, as the next draft is never sure to be right
_DRIFT = 2e-3  # of the first doubt, which comes back with each draft, as the text moves on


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


class _Calibration:
    """A draft's chance from its confidence, which only a head that knows itself gives truly.

    It is a logistic regression, updated by each draft as a Kalman filter is. With three weights, a few rounds teach it.
    """

    _DOUBT = np.diag([1.0, 0.25, 0.25])

    def __init__(self) -> None:
        self._weights, self._doubt = np.array([1.0, 1.0, 0.0]), self._DOUBT

    @staticmethod
    def _features(number: int, confidence: float) -> np.ndarray:
        bounded = min(max(confidence, 1 - _SUREST), _SUREST)
        return np.array([1.0, 0.0 if math.isnan(confidence) else math.log(bounded / (1 - bounded)), number > 0])

    def chance(self, number: int, confidence: float) -> float:
        """That a round's draft of that number is right, if those before it are."""
        return 1 / (1 + math.exp(-self._weights @ self._features(number, confidence)))

    def confidence_for(self, number: int, chance: float) -> float:
        """The least that gives a draft of that number such a chance."""
        base, slope, if_later = self._weights.tolist()
        odds = (math.log(chance / (1 - chance)) - base - if_later * (number > 0)) / max(slope, 1e-3)
        return (1 + math.tanh(odds / 2)) / 2

    def learn(self, number: int, confidence: float, *, right: bool) -> None:
        features, chance = self._features(number, confidence), self.chance(number, confidence)
        spread, variance = self._doubt @ features, chance * (1 - chance)
        gain = spread / (1 + variance * features @ spread)
        self._weights = self._weights + gain * (right - chance)
        self._doubt = (1 - _DRIFT) * (self._doubt - variance * np.outer(gain, spread)) + _DRIFT * self._DOUBT


class DraftWidth:
    def __init__(self) -> None:
        self._rounds: collections.deque[Round] = collections.deque(maxlen=_ROUNDS_REMEMBERED)
        self._judged: collections.deque[tuple[Drafts, Sequence[int]]] = collections.deque()
        self._unfitted = 0
        self._least_chance = 0.0
        self._calibrations: dict[tuple[float, bool], _Calibration] = collections.defaultdict(_Calibration)

    def _calibration(self, drafts: Drafts) -> _Calibration:
        """One for each temperature, and another for drafts that come without a confidence."""
        return self._calibrations[round(drafts.temperature, 1), any(map(math.isnan, drafts.confidences))]

    def worth_verifying(self, drafts: Drafts) -> int:
        """How many, from the first."""
        chance, calibration = 1.0, self._calibration(drafts)
        for number, confidence in enumerate(drafts.confidences):
            chance *= calibration.chance(number, confidence)
            if chance < self._least_chance:
                return number
        return len(drafts.tokens)

    def least_confidence(self, temperature: float) -> tuple[float, float]:
        """That the head's first draft, and a later one, needs for another after it to be worth making."""
        calibration = self._calibration(Drafts((), (), temperature))
        chance = min(max(self._least_chance, 0) + _COST_OF_A_DRAFT, _SUREST)
        return calibration.confidence_for(0, chance), calibration.confidence_for(1, chance)

    def judge(self, drafts: Drafts, tokens: Sequence[int]) -> None:
        """`tokens` are the round's. The last also judges a draft that had no row, so a narrow width can recover."""
        self._judged.append((drafts, tokens))

    def measure(self, done: Round) -> None:
        self._rounds.append(done)
        self._unfitted += 1

    def catch_up(self) -> None:
        """Learn from what `judge` and `measure` have noted. They do no more, as the device waits for them."""
        while self._judged:
            drafts, tokens = self._judged.popleft()
            for number, (draft, token) in enumerate(zip(drafts.tokens, tokens, strict=False)):
                self._calibration(drafts).learn(number, drafts.confidences[number], right=draft == token)
        if self._unfitted >= _ROUNDS_PER_FIT:
            self._unfitted, self._least_chance = 0, _row_cost_in_tokens(self._rounds)
