import functools

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.attention import PageFormat, append, attend, empty_ring, index_append, rope_turns, select_blocks
from pallas_kernels.attention.heads import shape_heads
from pallas_kernels.attention.selection import read_index
from tests.pallas_kernels.support import (
    BOTH,
    KERNEL,
    normal,
    relative_error,
    rows_of,
    scattered_pages,
    with_index_keys,
    written,
)

TOLERANCE = {"f32": 2e-3, "bf16": 1e-2, "int8": 2e-2}  # the rounding of 11, 8 and about 7 bits


def turned(x, gain, positions, dims):
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * gain
    pairs = (x[..., : dims // 2] + 1j * x[..., dims // 2 : dims]) * np.exp(
        1j * positions[:, None, None] * 1e4 ** (-np.arange(0, dims, 2) / dims)
    )
    return np.concatenate([pairs.real, pairs.imag, x[..., dims:]], -1)


@pytest.mark.parametrize("dims", [16, 32, 80])
def test_rope_turns_only_the_first_values_whether_or_not_they_divide_a_head(dims):
    rng, positions = np.random.default_rng(0), np.array([0, 1, 37])
    x, gain = normal(rng, 3, 2, 80), normal(rng, 80)
    shaped = jax.jit(shape_heads)(x, gain, rope_turns(positions, dims, 1e4), 1e-6)
    np.testing.assert_allclose(shaped, turned(x, gain, positions, dims), atol=1e-4)


@functools.partial(jax.jit, static_argnames="back")
def turns_at(rows, back=0):
    return rope_turns(rows.position - back, 64, 1e4)


def passes(tokens):
    """A chunk, then a window from row 2 whose last row is a rejected one, then the rest."""
    yield np.arange(tokens - 11), 0, rows_of(tokens + 8, (0, 0, 0, 0), (0, tokens - 11, 0, 0), chunk=True)
    yield np.arange(tokens - 11, tokens - 8), 2, rows_of(8, (0, 0, 0, 0), (2, 4, tokens - 11, 0))
    yield np.arange(tokens - 8, tokens), 0, rows_of(8, (0, 0, 0, 0), (0, 8, tokens - 8, 0))


def spread(values, positions, first, size):
    out = np.ones((size, *values.shape[1:]), values.dtype)
    out[first : first + len(positions)] = values[positions]
    return out


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "kv", "sparse"),
    [
        (24, 2, 256, "int8", True),
        (8, 1, 256, "bf16", False),  # interpreting dense attention is slow, for each K/V head and each column
        (9, 3, 64, "f32", False),
        (4, 2, 128, "int8", False),
        *([(24, 2, 256, "bf16", True), (16, 2, 256, "int8", False)] if KERNEL == "cuda" else []),
    ],
)
def test_attention_matches_the_plain_formula(heads, kv_heads, dim, kv, sparse, implementation):
    rng, tokens, budget = np.random.default_rng(0), 264, 20
    projected = normal(rng, tokens, heads, 2 * dim)
    keys, values = (normal(rng, tokens, kv_heads, dim) for _ in range(2))
    norms, every = tuple(1 + normal(rng, dim) / 4 for _ in range(2)), np.arange(tokens)
    blocks = np.repeat((every[:, None] + 1) // 4, budget + 1, 1).astype(np.int32)
    for row in blocks:
        row[: min(budget, row[0])] = np.sort(rng.permutation(row[0])[:budget])
    visible = (every <= every[:, None]) & ((every[:, None] // 4 == blocks[:, None]).any(-1) | (not sparse))
    wide_keys, wide_values = (np.repeat(x, heads // kv_heads, 1) for x in (turned(keys, norms[1], every, 64), values))
    einsum = functools.partial(np.einsum, optimize=True)
    scores = einsum("qhd,khd->hqk", turned(projected[..., :dim], norms[0], every, 64), wide_keys) * dim**-0.5
    shares = np.exp(scores) * visible
    attended = einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), wide_values)
    want = attended / (1 + np.exp(-projected[..., dim:]))

    cache = scattered_pages(PageFormat.of(kv_heads, dim, kv), 2, tokens)
    for positions, first, rows in passes(tokens):
        q, k, v, chosen = (spread(each, positions, first, len(rows.slot)) for each in (projected, keys, values, blocks))
        queries, cache = append(q, k, v, norms, turns_at(rows), cache, rows, 1e-6, implementation=implementation)
        out = attend(queries, cache, rows, dim**-0.5, chosen if sparse else None, q, implementation=implementation)
        got = np.asarray(out)[first : first + len(positions)]
        assert relative_error(got, want[positions].reshape(len(positions), -1)) < TOLERANCE[kv]


@pytest.mark.parametrize("implementation", BOTH)
def test_a_long_row_depends_on_neither_its_place_nor_its_pages(implementation):
    rng = np.random.default_rng(1)
    keys, values, query = normal(rng, 4300, 64), normal(rng, 4300, 64), normal(rng, 2, 64).astype(np.float16)
    outputs = []
    for capacity, row, spans in [(4352, 0, [(0, 1, 4299, 0)]), (8192, 5, [(3, 5, 4297, 0), (0, 3, 7, 0)])]:
        empty = scattered_pages(PageFormat.of(1, 64, "f32"), len(spans), capacity, seed=capacity)
        cache = written(empty, keys[:, None], values[:, None], rows_of(4300, (0, 4300, 0, 0), chunk=True))
        queries = normal(rng, 8, 2, 64).astype(np.float16)
        queries[row] = query
        out = attend(queries, cache, rows_of(8, *spans), 0.125, implementation=implementation)
        outputs.append(np.asarray(out)[row])
    chex.assert_trees_all_equal(*outputs)
    shares = np.exp(query @ keys.T / 8)
    assert relative_error(outputs[0], (shares / shares.sum(1, keepdims=True) @ values).ravel()) < TOLERANCE["f32"]


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("heads", "dim"), [(4, 128), (16, 256)])
def test_the_indexer_pools_each_complete_block(heads, dim, implementation):
    rng, tokens = np.random.default_rng(2), 264
    projected, keys, norms = normal(rng, tokens, heads, dim), normal(rng, tokens, dim), tuple(normal(rng, 2, dim))
    cache = scattered_pages(PageFormat.of(1, 64, "bf16", dim), 2, tokens)
    ring = empty_ring(2, dim)
    for positions, first, rows in passes(tokens):
        q, k = (spread(each, positions, first, len(rows.slot)) for each in (projected, keys))
        turns = turns_at(rows), turns_at(rows, 3)
        queries, ring, cache = index_append(q, k, norms, turns, ring, cache, rows, 1e-6, implementation=implementation)
        got = np.asarray(queries)[first : first + len(positions)]
        assert relative_error(got, turned(projected[positions], norms[0], positions, 64)) < 5e-4
    want = turned(keys.reshape(-1, 4, dim).mean(1, keepdims=True), norms[1], np.arange(0, tokens, 4), 64)
    pooled = np.asarray(jax.jit(read_index)(cache, 1))
    assert relative_error(pooled[: tokens // 4], want[:, 0]) < 5e-4


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(
    ("budget", "starts", "heads", "dim"), [(512, (20000, 2048), 4, 128), (8, (500, 2), 16, 256), (8, (500, 2), 12, 64)]
)
def test_selection_keeps_the_best_blocks_and_the_earliest_of_equals(budget, starts, heads, dim, implementation):
    rng = np.random.default_rng(3)  # small integers make every score exact, and many equal
    pooled, queries = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((2, 5120, dim), (8, heads, dim)))
    rows = rows_of(8, (0, 3, starts[0], 0), (3, 5, starts[1], 0))
    pages = with_index_keys(scattered_pages(PageFormat.of(0, dim, "bf16", dim), 2, 4 * 5120), pooled)
    blocks = np.asarray(select_blocks(queries, pages, rows, budget, implementation=implementation))
    for query, slot, length, got in zip(queries, np.asarray(rows.slot), np.asarray(rows.length), blocks, strict=True):
        scores = np.maximum(pooled[slot, : length // 4].astype(float) @ query.T, 0).sum(1)
        best = sorted(np.argsort(-scores, kind="stable")[:budget])
        np.testing.assert_array_equal(got, best + [length // 4] * (budget + 1 - len(best)))
