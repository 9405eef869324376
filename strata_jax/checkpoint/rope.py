"""RoPE for long contexts. Each method slows some pairs down; YaRN also lengthens the turned vectors."""

import math
from dataclasses import dataclass

import numpy as np

from strata_jax.checkpoint.config import USUAL_ROPE_SECTIONS
from strata_jax.checkpoint.fields import Fields
from strata_jax.errors import StrataError


@dataclass(frozen=True)
class Scaling:
    divisors: np.ndarray  # of each pair's frequency
    magnitude: float = 1.0
    context_length: int = 0  # that the scaling reaches, if it says

    @property
    def static_divisors(self) -> tuple[float, ...] | None:
        return tuple(self.divisors.tolist()) if (self.divisors != 1).any() else None


def sections(keys: Fields, *spellings: str) -> tuple[int, ...]:
    """How many pairs turn by time, row and column, from the first of the keys that is there."""
    key = next((key for key in spellings if key in keys), None)
    return USUAL_ROPE_SECTIONS if key is None else (*keys.items(key, int), 0, 0, 0)[:3]


def linear(dims: int, factor: float) -> Scaling:
    return Scaling(np.full(dims // 2, factor))


def llama3(dims: int, base: float, factor: float, original_context: int, low: float, high: float) -> Scaling:
    """Pairs that turn over `high` times in the original context keep their frequency; those under `low` are slowed."""
    turns = original_context * base ** (-np.arange(dims // 2) * 2 / dims) / (2 * np.pi)
    return Scaling(_blend(np.interp(turns, [low, high], [0, 1]), factor))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn(
    dims: int,
    base: float,
    factor: float,
    original_context: int,
    *,
    beta_fast: float,
    beta_slow: float,
    truncate: bool,
    magnitude: float,
) -> Scaling:
    """Like `llama3` between `beta_fast` and `beta_slow` turns, but the blend is linear in the pair's number."""
    if base <= 1:
        raise StrataError(f"YaRN needs a RoPE base above 1, not {base}")

    def pair_that_turns(times: float) -> float:
        return dims / 2 * (math.log(original_context / (2 * math.pi)) - math.log(times)) / math.log(base)

    first, last = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dims - 1)
    slowed = np.clip((np.arange(dims // 2) - first) / (last - first or 1e-3), 0, 1)
    return Scaling(_blend(1 - slowed, factor), magnitude, round(original_context * factor))


def _blend(kept: np.ndarray, factor: float) -> np.ndarray:
    return 1 / (kept + (1 - kept) / factor)
