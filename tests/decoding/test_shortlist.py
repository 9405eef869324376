"""Which tokens the draft head scores, of Flash-Next's vocabulary."""

import jax
import numpy as np

from strata_jax.decoding import shortlist
from strata_jax.decoding.sampling import SamplingParams, sample
from strata_jax.decoding.state import SequenceState
from strata_jax.model import StateShape

VOCAB = 248320

strip_scores = jax.jit(shortlist.strip_scores, static_argnums=2)
choose = jax.jit(shortlist.choose, static_argnums=(4, 5))
jitted_sample = jax.jit(sample, static_argnames="filters")


def chosen(text, temperature=0.0, position=0):
    scores = strip_scores(np.array(text, np.int32), np.ones(len(text), bool), VOCAB)
    sampling = jax.tree.map(lambda each: each[None], SamplingParams.of(temperature=temperature, seed=5))
    strips = choose(scores, np.array([position]), sampling, np.ones(1, bool), VOCAB, "reference")
    return np.isin(np.arange(VOCAB) // 16, strips), sampling


def test_at_first_it_is_the_lowest_quarter():
    assert np.flatnonzero(chosen([0])[0]).tolist() == list(range(VOCAB // 4))


def test_it_takes_in_the_texts_tokens_and_the_rest_of_its_language():
    language = range(150 << 10, 170 << 10)
    text = [*np.random.default_rng(0).choice(language, 300), VOCAB - 1]
    is_scored, _ = chosen(text)
    assert is_scored[text].all() and is_scored[language].all() and is_scored[:16384].all()
    assert is_scored.sum() == VOCAB // 4


def test_it_holds_what_is_sampled_from_flat_logits():
    logits = np.random.default_rng(0).normal(scale=0.5, size=(1, VOCAB)).astype(np.float32)
    for position in range(10):
        is_scored, sampling = chosen([0], temperature=1, position=position)
        assert is_scored[jitted_sample(logits, np.array([position]), sampling, filters=False).item()]


def test_another_slots_text_has_no_say():
    sequences = jax.jit(SequenceState.empty, static_argnums=0)(StateShape(slots=2, capacity=256, kv="f32"))
    sequences = sequences._replace(tokens=np.array([[200_000] * 256, [100_000] * 256]), length=np.array([9, 9]))
    scores, _ = jax.jit(shortlist.score_strips, static_argnames="vocab")(sequences, np.array([0, 1]), vocab=VOCAB)
    scores = np.asarray(scores)
    assert scores[200_000 // 16] < 0.1 and scores[100_000 // 16] > 1
