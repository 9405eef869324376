"""A position has the same bits however the text is cut."""

import functools
from unittest import mock

import numpy as np
import pytest

from strata_jax import Engine
from strata_jax.engine.request import Errand
from strata_jax.runtime import warm_up
from strata_jax.runtime.staging import ExpertsAhead
from tests.engine.support import PLAIN, PROMPT, SAMPLED, assert_varied, bits, load, random_ids, watching_compilations
from tests.pallas_kernels.support import KERNEL

REPLY = SAMPLED | {"max_new_tokens": 12}


@pytest.mark.parametrize(
    ("preset", "spec"), [("tiny-qwen4exp", 3), pytest.param("tiny-qwen35moe", 4, marks=pytest.mark.slow)]
)
def test_chunks_windows_reuse_and_score_agree(tiny_model, shallow_flash, preset, spec):
    """The models and their specs are those of test_exactness.py, whose programs are compiled."""
    model = shallow_flash if preset == "tiny-qwen4exp" else tiny_model(preset)
    with load(model, spec=spec, reuse=True) as engine:
        first = engine.generate(PROMPT, **REPLY)
        history = PROMPT + first.tokens + random_ids(21, seed=1)
        continued = engine.generate(history, **REPLY)
        text = history + continued.tokens
        scored = engine.score(text).logprobs
        logits = engine.logits(text)
        for window in (3, 8):
            np.testing.assert_array_equal(engine.logits(text, window=window), logits)
    with load(model, prefill=128, **PLAIN) as engine:
        cold = engine.generate(history, **REPLY)
    assert_varied(first)
    assert continued.reused_tokens > len(PROMPT) and cold.reused_tokens == 0
    assert bits(cold) == bits(continued)
    assert scored[len(PROMPT) - 1 :][: len(first.tokens)].tolist() == first.logprobs
    assert scored[len(history) - 1 :].tolist() == continued.logprobs


def test_on_kernels_a_chunk_that_copies_ahead_agrees_with_windows(tiny_model):
    sizes = {"layers": 2, "experts": 4, "used": 2, "vocab": 320, "width": 128, "ffn": 64, "k_heads": 1, "v_heads": 1}
    model = tiny_model("tiny-qwen35moe", mtp="none", **sizes, **dict.fromkeys(["up", "down", "out"], "Q8_0"))
    options = {"kernels": "auto" if KERNEL == "cuda" else KERNEL, "max_context": 80, "prefill": 72, "reuse": False}
    text = random_ids(16, vocab=300)
    copied_ahead = mock.patch.object(ExpertsAhead, "layers", autospec=True, side_effect=ExpertsAhead.layers)
    with copied_ahead as ahead, Engine.load(model, expert_cache=5, **PLAIN | options) as engine:
        in_windows = engine.logits(text, window=8)
        with watching_compilations() as events:
            engine._run([Errand(functools.partial(warm_up._chunk, rows=engine.plan.bucket(len(text))))])
            in_a_chunk = engine.logits(text)  # with some of each layer's experts cached
    np.testing.assert_array_equal(in_a_chunk, in_windows)
    assert np.isfinite(in_windows).all() and in_windows.std(0).all()
    assert [call.kwargs["with_experts"] for call in ahead.call_args_list] == [False, True]
    assert events.count({"fun_name": "jit(layer_and_next_experts)"}) == 2  # one lowering and one compilation
