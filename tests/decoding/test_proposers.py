"""Proposing the next drafts."""

import jax
import numpy as np
import pytest

from strata_jax.decoding.proposers import Draft, MtpProposer, SuffixProposer, prefer_repeats
from strata_jax.decoding.state import SequenceState


def repeats_of(texts, least):
    tokens = np.stack([np.pad(text, (0, 64 - len(text)), constant_values=1) for text in texts]).astype(np.int32)
    sequences = SequenceState(tokens, np.array(list(map(len, texts)), np.int32), None, None, None, None, None)
    return jax.jit(SuffixProposer(least).propose)(None, sequences)[0]


def drafts(proposed):
    return [tokens[:count] for tokens, count in zip(proposed.tokens.tolist(), proposed.length.tolist(), strict=True)]


def continue_repeat(text, least):
    """After the latest of the longest repeats, counted up to 8 tokens; a short period goes round again."""
    for length in range(8, least - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * 7)[:7]
    return []


@pytest.mark.parametrize("least", [1, 3])
def test_suffix_drafts_equal_a_plain_search(least):
    rng = np.random.default_rng(least)
    texts = [rng.integers(3, size=length).tolist() for length in range(1, 65) for _ in range(3)]
    wanted = [continue_repeat(text, least) for text in texts]
    assert drafts(repeats_of(texts, least)) == wanted
    assert 0 < wanted.count([]) < len(wanted) / 2


def test_the_heads_drafts_end_before_the_first_unsure_one_and_yield_to_a_repeat_that_agrees():
    repeating, fresh = [4, 5, 6, 7, 4, 5], [4, 5, 6]
    cases = [
        (fresh, [1, 2, 3], [0.9, 0.5, 0.6], [1, 2, 3]),
        (fresh, [1, 2, 3], [0.9, 0.4, 0.9], [1]),
        (fresh, [1, 2, 3], [0.4, 0.9, 0.9], []),
        (repeating, [1, 2, 3], [0.9, 0.9, 0.1], [1, 2]),
        (repeating, [6, 2, 3], [0.9, 0.9, 0.9], [6, 7, 4, 5, 6, 7, 4]),
        (repeating, [1, 2, 3], [0.1, 0.9, 0.9], [6, 7, 4, 5, 6, 7, 4]),
    ]
    texts, tokens, probabilities, wanted = zip(*cases, strict=True)
    chain = Draft(np.int32(tokens).T, np.float32(probabilities).T, confidence=np.ones_like(probabilities).T)
    head, _ = jax.jit(lambda chain: MtpProposer(None, steps=3, min_p=0.5).cut(None, chain))(chain)
    assert drafts(jax.jit(prefer_repeats)(head, repeats_of(texts, 2))) == list(wanted)
