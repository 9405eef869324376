"""The replay of reading ahead, on routing whose costs can be worked out on paper."""

import numpy as np
import pytest

from experiments.read_ahead import Costs, Routing, replay

NEW_EACH_TIME = np.arange(4).reshape(4, 1, 1).repeat(2, 1)  # four tokens, two layers, one expert


@pytest.mark.parametrize(
    ("guessed", "guesses", "wanted"),
    [
        (NEW_EACH_TIME, 0, Costs(reads=2, guessed_reads=0, right_guesses=0, milliseconds=3 + 1 + 3 + 1)),
        (NEW_EACH_TIME, 1, Costs(reads=2, guessed_reads=1, right_guesses=1, milliseconds=3 + 3 + 1)),
        (NEW_EACH_TIME + 9, 1, Costs(reads=3, guessed_reads=1, right_guesses=0, milliseconds=3 + 3 + 3 + 1)),
    ],
    ids=["no guess", "a right one hides a layer", "a wrong one holds up the disk"],
)
def test_costs(guessed, guesses, wanted):
    assert replay(Routing(NEW_EACH_TIME, guessed), 4, guesses, layer_ms=1, read_ms=3) == wanted
