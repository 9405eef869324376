import json
import math

import chex
import numpy as np
import pytest

from experiments.quant_quality import measure_quality
from strata_jax import StrataError
from strata_jax.runners.divergence import Divergence
from tests.experiments.models import one_layer_model


def test_divergence_of_distributions_small_enough_to_follow():
    reference, judged = np.log([[0.6, 0.4], [0.9, 0.1]]), np.log([[0.2, 0.8], [0.9, 0.1]]) + 1000
    first = 0.6 * math.log(3) + 0.4 * math.log(0.5)
    chex.assert_trees_all_close(Divergence.of(judged, reference, [0, 1]), Divergence(first / 2, first, 0.5, 1 / 0.8))


@pytest.mark.slow
def test_a_rounded_cache_is_near_and_other_weights_are_far(tiny_model, shape, tmp_path, text):
    model, other = (str(one_layer_model(tiny_model, seed)) for seed in (0, 1))
    measure_quality(model, shape, tmp_path, weights=[other], kv_types=["bf16"], text=text)
    same, rounded, unrelated = json.loads((tmp_path / "quant_quality.json").read_text())["points"]
    assert (same["mean_kl"], same["top1"]) == (0, 1)
    assert 0 < rounded["mean_kl"] < 1e-3 < unrelated["mean_kl"] and unrelated["top1"] < 0.5


@pytest.mark.parametrize(("weights", "message"), [("q8_0", "a GGUF keeps the types"), ("q3_k", "one of none, q8_0")])
def test_weights_that_cannot_be_made_are_refused(moe, tmp_path, weights, message):
    with pytest.raises(StrataError, match=message):
        measure_quality(moe, {}, tmp_path, weights=[weights], kv_types=[], text=None)
