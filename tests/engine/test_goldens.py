"""Logits against llama.cpp's, within the tolerances of tests/golden/README.md."""

import hashlib
import itertools
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.rows import TILE
from strata_jax.decoding.state import DRAFTER
from strata_jax.engine.request import Errand
from strata_jax.runtime.programs import program
from strata_jax.runtime.work import Chunk
from tests.engine.support import CHUNK, GOLDEN, PRESETS, caches_of, load, log_softmax

WINDOWS = pytest.mark.parametrize("window", [None, 1, 3, 8], ids=["prompt", "1-row", "3-rows", "8-rows"])


@pytest.fixture(
    scope="module",
    params=itertools.product(PRESETS, [True, False]),
    ids=lambda case: f"{case[0]}-{'f32' if case[1] else 'quantised'}",
)
def case(request, tiny_model):
    preset, f32 = request.param
    path, golden = tiny_model(preset, f32=f32), dict(np.load(GOLDEN / f"{preset}{'-f32' if f32 else ''}.npz"))
    assert hashlib.sha256(path.read_bytes()).hexdigest() == golden["sha256"], "the generator's output has changed"
    # Without kernels, only then does a prompt take another way than a window.
    with load(path, suffix_draft=0, invariant=jax.default_backend() != "cpu") as engine:
        yield engine, golden


def expected(golden, name):
    return golden.get(f"exact_{name}", golden[name]).astype(np.float32)


def assert_meets(engine, logits, wanted, same_picks=True):
    chex.assert_type(logits, np.float32)
    chex.assert_equal_shape([logits, wanted])
    if engine.plan.arithmetic.widen:
        chex.assert_trees_all_close(logits, wanted, atol=1e-4, rtol=0)
        return
    errors = np.linalg.norm(logits - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
    assert np.median(errors) <= 0.05
    assert np.percentile(errors, 90) <= 0.2
    assert not same_picks or np.mean(logits.argmax(1) == wanted.argmax(1)) >= 0.85


_draft = program(lambda head, state, pool, rows: head(rows.hidden, rows.tokens, state, rows.layout(), pool))


def chain_logits(engine, ids, window, fed):
    """The head's logits when it reads the tokens `fed` after `ids`, each with the state of the step before."""

    def read(runner, slot):
        drafter, prompts, found = runner.deployment.drafter, runner.prompts, []
        with mock.patch.object(prompts, "_output", wraps=prompts._output) as output:
            settled = 0
            for start in range(0, len(ids), CHUNK):
                chunk = Chunk(
                    0, slot, ids, start, min(CHUNK, len(ids) - start), settled, output="draft logits", window=window
                )
                settled = prompts.read(chunk)[-1].state_position
        piece, last = output.call_args.args
        hidden, (layers, pool) = np.asarray(last.hidden)[piece.length - 1], caches_of(engine)[DRAFTER]
        (state,), pool = layers.value, pool.value
        for step in range(len(fed)):
            tile = jax.device_put(np.stack([hidden] * TILE), drafter.target.device)
            rows = prompts._drafter_rows(Chunk(0, slot, ids + fed, len(ids) - 1 + step, 1, 0), tile, drafter.process)
            hidden, logits, state, pool = _draft(drafter.target.weights.head, state, pool, rows)
            hidden = np.asarray(hidden)[0]
            found.append(np.asarray(logits)[0])
        return np.stack(found)

    return engine._run([Errand(read)])[0][0]


@WINDOWS
def test_trunk_logits(case, window):
    engine, golden = case
    assert_meets(engine, engine.logits(golden["ids"], window=window), expected(golden, "logits"))


@WINDOWS
def test_draft_logits(case, window):
    engine, golden = case
    assert_meets(engine, engine.draft_logits(golden["ids"], window=window), expected(golden, "draft_logits"))


@WINDOWS
def test_chain_logits(case, window):
    engine, golden = case
    fed = [int(golden["logits"][-1].argmax()), *golden["chain_ids"][:2].tolist()]
    logits = chain_logits(engine, golden["ids"].tolist(), window, fed)
    assert_meets(engine, logits, expected(golden, "chain_logits"), same_picks=False)


def test_a_round_drafts_the_golden_chain(case):
    engine, golden = case
    if not engine.plan.arithmetic.widen:
        pytest.skip("with int8 activations a near tie may send the chain another way")
    result = engine.generate(golden["ids"], max_new_tokens=8, ignore_eos=True, record=True)
    chain, checked = expected(golden, "chain_logits"), result.record[1]
    assert result.tokens[0] == golden["logits"][-1].argmax()
    assert checked.drafts == chain.argmax(1).tolist()
    chosen = np.asarray(jax.nn.log_softmax(chain))[range(3), checked.drafts]
    chex.assert_trees_all_close(np.log(checked.probabilities), chosen, atol=1e-4, rtol=0)


def test_scores_are_those_of_the_golden_logits(tiny_model):
    golden = np.load(GOLDEN / "tiny-qwen4exp.npz")
    ids, logprobs = golden["ids"], log_softmax(golden["exact_logits"][:-1])
    with load(tiny_model("tiny-qwen4exp"), suffix_draft=0) as engine:
        wanted, score = logprobs[range(95), ids[1:]], engine.score(ids, logprobs=3)
    chex.assert_trees_all_close(np.float64(score.logprobs), wanted, atol=1e-4, rtol=0)
    assert score.perplexity == pytest.approx(np.exp(-wanted.mean()), rel=1e-4)
    assert [[id for id, _ in row] for row in score.top_logprobs] == np.argsort(-logprobs)[:, :3].tolist()
    chex.assert_trees_all_close(np.array(score.top_logprobs)[..., 1], -np.sort(-logprobs)[:, :3], atol=1e-4, rtol=0)
    assert repr(score) == f"<Score of 96 tokens: perplexity {score.perplexity:.4g}>"
