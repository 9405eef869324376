"""Picks against a plain NumPy formula."""

import chex
import jax
import numpy as np
import pytest

from strata_jax.decoding.sampling import SamplingParams, apply_mask, penalise, sample, sampling_scores, top_k

VOCAB, DRAWS = 100, 6000
LOGITS = np.random.default_rng(0).normal(0, 0.7, VOCAB).astype(np.float32)
jitted_sample, jitted_scores = (jax.jit(each, static_argnames="filters") for each in (sample, sampling_scores))


def params_for(rows, **values):
    return jax.tree.map(lambda one: np.stack([one] * rows), SamplingParams.of(**values))


def draw(positions=None, neighbours=False, **values):
    """With `neighbours`, two more rows take the two branches that filter."""
    params = params_for(DRAWS + 2, **values)
    filters = neighbours or bool(params.has_filter[0])
    if neighbours:
        params.temperature[-2:], params.top_k[-2:] = 1, (5, 70)
    positions = np.pad(np.arange(DRAWS, dtype=np.int32) if positions is None else positions, (0, 2))
    return np.asarray(jitted_sample(np.tile(LOGITS, (DRAWS + 2, 1)), positions, params, filters=filters))[:DRAWS]


def distribution(temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)[: top_k or None]
    weights = np.exp(LOGITS[order].astype(np.float64) / temperature)
    weights /= weights.sum()
    kept = (np.cumsum(weights) - weights < top_p) & (weights >= min_p * weights[0])
    probabilities = np.zeros(VOCAB)
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 1.0},
        {"temperature": 2.5},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 0.7, "top_k": 20},
        {"temperature": 1.0, "top_k": 64, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 65},
        {"temperature": 1.0, "top_k": 1000},
        {"temperature": 0.5, "top_p": 0.9},
        {"temperature": 1.0, "top_p": 1e-6},
        {"temperature": 0.8, "min_p": 0.2},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 1.3, "top_k": 80, "top_p": 0.7, "min_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(values):
    expected, picks = DRAWS * distribution(**values), draw(**values)
    counts, possible = np.bincount(picks, minlength=VOCAB), expected > 0
    assert expected[possible].min() > 5
    chex.assert_trees_all_equal(counts > 0, possible)
    freedom = possible.sum() - 1
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() <= freedom + 4 * np.sqrt(2 * freedom)
    chex.assert_trees_all_equal(draw(neighbours=True, **values), picks)  # what a neighbour needs changes nothing


def test_temperature_zero_ignores_the_seed_and_the_filters():
    assert set(draw(neighbours=True, temperature=0, top_p=0.5, seed=3 << 32 | 4)) == {LOGITS.argmax()}


def test_a_pick_depends_on_both_halves_of_the_seed_and_on_the_position_but_not_the_row():
    picks, by_chance = draw(temperature=1), (distribution(1) ** 2).sum()
    chex.assert_trees_all_equal(draw(positions=np.arange(DRAWS, dtype=np.int32)[::-1], temperature=1), picks[::-1])
    for other in (draw(temperature=1, seed=1), draw(temperature=1, seed=1 << 32), np.roll(picks, 1)):
        assert np.mean(other == picks) == pytest.approx(by_chance, rel=0.3)


def test_a_subset_gets_the_noise_of_its_token_ids():
    ids, picks = np.arange(VOCAB, dtype=np.int32)[::-2], draw(temperature=1)[:200]
    logits, params = np.tile(LOGITS[ids], (200, 1)), params_for(200, temperature=1)
    scores = jitted_scores(logits, np.arange(200, dtype=np.int32), params, filters=False, token_ids=ids)
    among = np.isin(picks, ids)
    assert among.any()
    chex.assert_trees_all_equal(ids[np.asarray(scores).argmax(1)][among], picks[among])


def test_penalties():
    history, lengths = np.random.default_rng(1).integers(0, 30, (3, 60), np.int32), np.array([10, 25, 60], np.int32)
    values = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.3, "prompt_length": 10}
    wanted = np.tile(LOGITS, (3, 1))
    for row, text in enumerate(history[row, :length].tolist() for row, length in enumerate(lengths)):
        for token in set(text):
            wanted[row, token] *= 1 / 1.3 if wanted[row, token] > 0 else 1.3
            wanted[row, token] -= 0.25 * text[10:].count(token) + 0.5 * (token in text[10:])
    penalised = jax.jit(penalise)(np.tile(LOGITS, (3, 1)), history, lengths, params_for(3, **values))
    chex.assert_trees_all_close(penalised, wanted, atol=1e-6)


@pytest.mark.parametrize(("size", "count"), [(10, 20), (5001, 20), (49152, 64)])
def test_the_best_scores_equal_a_full_sort(size, count):
    scores = np.random.default_rng(size).permutation(2 * size).astype(np.float32).reshape(2, size) - 3 * size
    scores[1].sort()  # its best all lie in the last runs
    values, places = jax.jit(top_k, static_argnums=1)(scores, count)
    chex.assert_trees_all_equal(np.asarray(values), -np.sort(-scores)[:, :count])
    assert places.tolist() == np.argsort(-scores)[:, :count].tolist()


def test_a_mask_of_packed_bits():
    allowed = np.random.default_rng(2).random((2, VOCAB)) < 0.5
    words = np.packbits(np.pad(allowed, ((0, 0), (0, -VOCAB % 32))), axis=1, bitorder="little").view(np.uint32)
    masked = jax.jit(apply_mask)(np.tile(LOGITS, (2, 1)), words)
    chex.assert_trees_all_equal(np.asarray(masked), np.where(allowed, LOGITS, -np.inf))


def test_top_p_keeps_all_of_equal_logits():
    logits, params = np.stack([np.zeros(VOCAB, np.float32), LOGITS]), params_for(2, temperature=0.5, top_p=0.9)
    scores = np.asarray(jitted_scores(logits, np.zeros(2, np.int32), params, filters=True))
    assert np.isfinite(scores[0]).all()
    chex.assert_trees_all_equal(np.isfinite(scores[1]), distribution(0.5, top_p=0.9) > 0)
