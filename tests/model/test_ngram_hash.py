"""Both forms of the n-gram hash against Python's own integers."""

import jax
import numpy as np

from strata_jax.model.ngram import table_rows, table_rows_on_host


def plain(recent, config):
    heads, rows, hashed, cut = len(config.head_sizes) // (config.size - 1), [], 0, False
    for back, (token, multiplier) in enumerate(zip(recent, config.multipliers, strict=True)):
        cut = cut or (back > 0 and token in (-1, config.reset_token))
        hashed ^= (config.reset_token if cut else token) * multiplier % 2**64
        if back:
            rows += [hashed % size for size in config.head_sizes[(back - 1) * heads :][:heads]]
    return [row + offset for row, offset in zip(rows, config.head_offsets, strict=True)]


def test_the_rows_that_a_token_reads(hollow_model):
    config, rng = hollow_model("flash-next", layers=4).config.ngram, np.random.default_rng(0)
    recent = rng.integers(248320, size=(200, config.size), dtype=np.int32)
    recent[:, 1:][rng.random(recent[:, 1:].shape) < 0.2] = -1
    recent[rng.random(recent.shape) < 0.2] = config.reset_token
    wanted = [plain(row, config) for row in recent.tolist()]
    assert table_rows_on_host(recent, config).tolist() == wanted
    assert jax.jit(table_rows, static_argnums=1)(recent, config).tolist() == wanted
