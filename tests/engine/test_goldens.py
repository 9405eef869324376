"""Logits against llama.cpp's, within the tolerances of tests/golden/README.md."""

import functools
import hashlib
import itertools
from typing import NamedTuple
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
from tests.engine.support import CHUNK, GOLDEN, HAS_GPU, PRESETS, caches_of, load, log_softmax

FLASH, MOE, DENSE = PRESETS


class Case(NamedTuple):
    preset: str
    f32: bool
    window: int | None = None  # None reads a prompt

    def __str__(self):
        return f"{self.preset}-{'f32' if self.f32 else 'quantised'}-{self.window or 'prompt'}"


if HAS_GPU:  # the F32 files take the references, and the quantised ones the kernels
    CASES = CHAINS = list(itertools.starmap(Case, itertools.product(PRESETS, [True, False], [None, 1, 3, 8])))
else:  # both take the same code in float32, and MOE and DENSE have the same mixers
    CHAINS = [Case(preset, f32=True) for preset in PRESETS]
    CHAINS += [Case(FLASH, f32=False, window=3), Case(MOE, f32=False, window=8), Case(DENSE, f32=False, window=1)]
    CASES = [*CHAINS, Case(FLASH, f32=False, window=1)]
NEEDS_F32_FILE = HAS_GPU  # to compute in float32


@pytest.fixture(scope="module")
def models(tiny_model):
    """models(preset, f32): an engine and its goldens."""

    @functools.cache
    def model(preset, f32):
        path, golden = tiny_model(preset, f32=f32), dict(np.load(GOLDEN / f"{preset}{'-f32' if f32 else ''}.npz"))
        assert hashlib.sha256(path.read_bytes()).hexdigest() == golden["sha256"], "the generator's output has changed"
        # Without kernels, only an engine that is not invariant takes a prompt another way than a window.
        return load(path, suffix_draft=0, invariant=HAS_GPU or not f32), golden

    return model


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


@pytest.mark.parametrize("case", CASES, ids=str)
def test_trunk_logits(models, case):
    engine, golden = models(case.preset, case.f32)
    assert_meets(engine, engine.logits(golden["ids"], window=case.window), expected(golden, "logits"))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_draft_logits(models, case):
    engine, golden = models(case.preset, case.f32)
    assert_meets(engine, engine.draft_logits(golden["ids"], window=case.window), expected(golden, "draft_logits"))


@pytest.mark.parametrize("case", CHAINS, ids=str)
def test_chain_logits(models, case):
    engine, golden = models(case.preset, case.f32)
    fed = [int(golden["logits"][-1].argmax()), *golden["chain_ids"][:2].tolist()]
    logits = chain_logits(engine, golden["ids"].tolist(), case.window, fed)
    assert_meets(engine, logits, expected(golden, "chain_logits"), same_picks=False)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_round_drafts_the_golden_chain(models, preset):
    """In float32: with int8 activations, a near tie may send the chain another way."""
    engine, golden = models(preset, NEEDS_F32_FILE)
    assert engine.plan.arithmetic.widen
    result = engine.generate(golden["ids"], max_new_tokens=5, ignore_eos=True, record=True)
    chain, checked = expected(golden, "chain_logits"), result.record[1]
    assert result.tokens[0] == golden["logits"][-1].argmax()
    assert checked.drafts == chain.argmax(1).tolist()
    chosen = np.asarray(jax.nn.log_softmax(chain))[range(3), checked.drafts]
    chex.assert_trees_all_close(np.log(checked.probabilities), chosen, atol=1e-4, rtol=0)


def test_scores_are_those_of_the_golden_logits(models):
    engine, golden = models(FLASH, NEEDS_F32_FILE)
    ids, logprobs = golden["ids"], log_softmax(expected(golden, "logits")[:-1])
    wanted, score = logprobs[range(95), ids[1:]], engine.score(ids, logprobs=3)
    chex.assert_trees_all_close(np.float64(score.logprobs), wanted, atol=1e-4, rtol=0)
    assert score.perplexity == pytest.approx(np.exp(-wanted.mean()), rel=1e-4)
    assert [[id for id, _ in row] for row in score.top_logprobs] == np.argsort(-logprobs)[:, :3].tolist()
    chex.assert_trees_all_close(np.array(score.top_logprobs)[..., 1], -np.sort(-logprobs)[:, :3], atol=1e-4, rtol=0)
    assert repr(score) == f"<Score of 96 tokens: perplexity {score.perplexity:.4g}>"
