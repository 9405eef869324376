"""How far one model's predictions are from another's, over the same tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

COLUMNS = ("mean KL", "largest KL", "same top token", "perplexity")


class Divergence(NamedTuple):
    mean_kl: float  # in nats, with the reference as the true distribution
    largest_kl: float
    top1: float  # the share of positions at which both like the same token best
    perplexity: float  # of the text, by the logits that are judged

    @classmethod
    def of(cls, logits: np.ndarray, reference: np.ndarray, ids: Sequence[int]) -> "Divergence":
        """Both are [tokens, vocab]. A row at a time, since float64 copies of a large vocabulary take gigabytes."""
        divergences, surprises = [], []
        for position, rows in enumerate(zip(logits, reference, strict=True)):
            own, true = map(_log_softmax, rows)
            divergences.append(np.exp(true) @ (true - own))
            surprises += [-own[ids[position + 1]]] if position + 1 < len(ids) else []
        top1 = np.mean(logits.argmax(1) == reference.argmax(1))
        return cls(*map(float, (np.mean(divergences), np.max(divergences), top1, np.exp(np.mean(surprises)))))

    def cells(self) -> list[str]:
        return [f"{self.mean_kl:.2g}", f"{self.largest_kl:.2g}", f"{self.top1:.1%}", f"{self.perplexity:.2f}"]


def _log_softmax(row: np.ndarray) -> np.ndarray:
    shifted = row.astype(np.float64) - row.max()
    return shifted - np.log(np.exp(shifted).sum())
