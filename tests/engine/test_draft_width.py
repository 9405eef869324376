"""The choice of a round's width, on a simulated card whose rows have known costs."""

import math

import numpy as np
import pytest

from strata_jax.runtime.draft_width import Drafts, DraftWidth, Round

ROUNDS, LINK = 3000, 25e9


def speed(choose, *, acceptance, row_bytes, knows_itself, learner=None):
    """Tokens a second. `choose(drafts)` gives the number to verify, and `acceptance(round)` a draft's mean chance."""
    rng, tokens, seconds = np.random.default_rng(0), 0, 0.0
    for number in range(ROUNDS):
        chances = rng.beta(2 * acceptance(number), 2 * (1 - acceptance(number)), 3)
        right, misses = rng.random(3) < chances, rng.gamma(4, row_bytes / 4, 4)
        drafts = Drafts(np.where(right, 1, 0).tolist(), chances.tolist() if knows_itself else [1e-5] * 3, 1.0)
        width = choose(drafts)
        if learner:
            learner.catch_up()
        made, missed = 1 + int(np.cumprod(right[:width]).sum()), int(misses[: 1 + width].sum())
        took = 5e-3 + 1e-4 * width + missed / LINK
        if learner:
            learner.judge(drafts, [1] * made)
            learner.measure(Round(1 + width, missed, made, took + 12 * (number == 2)))  # one round compiles
        tokens, seconds = tokens + made, seconds + took
    return tokens / seconds


def against_the_best_fixed_width(**card):
    learner = DraftWidth()
    fixed = [speed(lambda _, width=width: width, **card) for width in range(4)]
    return speed(learner.worth_verifying, learner=learner, **card) / max(fixed), int(np.argmax(fixed))


@pytest.mark.parametrize(
    ("acceptance", "row_bytes", "best_width"), [(0.3, 3e8, 0), (0.7, 1e8, 1), (0.9, 3e7, 3), (0.5, 1, 3)]
)
def test_it_is_within_3_percent_of_the_best_width_where_probabilities_say_nothing(acceptance, row_bytes, best_width):
    ratio, width = against_the_best_fixed_width(
        acceptance=lambda _: acceptance, row_bytes=row_bytes, knows_itself=False
    )
    assert (ratio > 0.97, width) == (True, best_width)


def test_it_beats_every_fixed_width_where_the_head_knows_its_chances():
    assert against_the_best_fixed_width(acceptance=lambda _: 0.6, row_bytes=1e8, knows_itself=True)[0] > 1.05


def test_it_widens_again_after_a_passage_that_was_hard_to_draft():
    def acceptance(number):
        return 0.05 if number < ROUNDS / 2 else 0.95

    assert against_the_best_fixed_width(acceptance=acceptance, row_bytes=1e8, knows_itself=False)[0] > 1.05


def test_before_anything_is_measured_every_draft_is_verified():
    assert DraftWidth().worth_verifying(Drafts([5, 6, 7], [0.0, math.nan, 0.9], 0.0)) == 3
