import json

import pytest

from experiments.spec_sweep import sweep
from strata_jax import Result, StrataError
from strata_jax.runners.acceptance import Acceptance


def test_totals_over_replies_of_unequal_windows():
    short = Result([0] * 4, rounds=3, offered_by_position=[2], accepted_by_position=[1], decode_seconds=1)
    long = Result([0] * 10, rounds=5, offered_by_position=[4, 4], accepted_by_position=[3, 2], decode_seconds=2)
    assert Acceptance.of([short, long]) == ([6, 4], [4, 2], 2, 4)
    assert Acceptance.of([short, long]).cells() == ["67% of 6, 50% of 4", "2.00", "4.0"]
    assert Acceptance.of([Result([0], rounds=1)]).cells() == ["-", "0.00", "0.0"]


@pytest.mark.slow
def test_each_setting_reaches_the_engine(moe, shape, tmp_path, questions):
    sweep(moe, shape, tmp_path, specs=["4"], min_ps=["0", "1"], temperatures=["1"], questions=questions, max_new=16)
    plain, drafting, cut = json.loads((tmp_path / "spec_sweep.json").read_text())["points"]
    assert [(each["spec"], each["min_p"]) for each in (plain, drafting, cut)] == [(1, 0), (4, 0), (4, 1)]
    assert plain["offered"] == cut["offered"] == [] and plain["tokens_per_round"] == cut["tokens_per_round"] == 1
    assert len(drafting["offered"]) == 3 and drafting["tokens_per_round"] > 1
    assert (tmp_path / "spec_sweep.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_without_a_head_is_refused(moe, shape, tmp_path):
    settings = {"specs": ["4"], "min_ps": ["0"], "temperatures": ["0"], "questions": None, "max_new": 8}
    with pytest.raises(StrataError, match="no draft head"):
        sweep(moe, shape | {"mtp": "none"}, tmp_path, **settings)
