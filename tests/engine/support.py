"""What the engine's tests share. Every new shape costs a compilation, so they keep to one."""

from pathlib import Path

import numpy as np

from strata_jax import Engine

GOLDEN = Path(__file__).parents[1] / "golden"
PRESETS = ["tiny-qwen4exp", "tiny-qwen35moe", "tiny-qwen35"]
CONTEXT, CHUNK = 240, 32
SHAPE = {"max_context": CONTEXT, "prefill": CHUNK, "kv": "f32", "batch": 8}
PLAIN = {"spec": 1, "suffix_draft": 0}
GREEDY = {"ignore_eos": True}
SAMPLED = {"ignore_eos": True, "temperature": 1.0, "seed": 7}


def load(model, **options):
    """Without reuse unless asked, so that no test depends on those before it."""
    return Engine.load(model, **SHAPE | {"reuse": False} | options)


def random_ids(count, seed=0, vocab=1000):
    return np.random.default_rng(seed).integers(vocab, size=count).tolist()


def bits(result):
    """A reply's tokens, log-probabilities and alternatives. Equal floats that are finite have equal bits."""
    assert np.isfinite(result.logprobs).all()
    return result.tokens, result.logprobs, result.top_logprobs


def assert_varied(result):
    """A constant stream would be equal to itself under any fault."""
    assert len(set(result.tokens)) > len(result.tokens) // 4
    assert len(set(result.logprobs)) > 0.9 * len(result.tokens)


def oracle(prompt, reply):
    """A drafter that is always right."""
    return lambda history: (prompt + reply)[len(history) :]


PROMPT = random_ids(75)  # past the 32 tokens that sparse attention reads, and over two chunks
