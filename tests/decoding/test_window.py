"""Proposing the next drafts."""

import jax
import numpy as np
import pytest

from strata_jax.decoding.window import Progress, propose

jitted_propose = jax.jit(propose, static_argnums=(2, 3))


def progress_of(texts):
    tokens = np.stack([np.pad(text, (0, 64 - len(text)), constant_values=1) for text in texts]).astype(np.int32)
    return Progress(tokens, np.array(list(map(len, texts)), np.int32), None, None, None, None)


def drafts(proposal):
    return [tokens[:count] for tokens, count in zip(proposal.tokens.tolist(), proposal.count.tolist(), strict=True)]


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
    assert drafts(jitted_propose(progress_of(texts), None, 0.0, least)) == wanted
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
    assert drafts(jitted_propose(progress_of(texts), (np.int32(tokens), np.float32(probabilities)), 0.5, 2)) == [
        *wanted
    ]
