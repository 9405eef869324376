"""Under `invariant`, each operation gives a row the same bits however the rows are cut into chunks and windows."""

from unittest import mock

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.attention import PageFormat, append, attend, empty_ring, index_append, rope_turns, select_blocks
from pallas_kernels.deltanet import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from pallas_kernels.experts import apply_experts
from pallas_kernels.hyper import mix_streams
from pallas_kernels.invariance import invariant
from pallas_kernels.matmul import matmul
from pallas_kernels.ngram_gate import GateNorms, gate_ngram
from pallas_kernels.products import launch_products
from pallas_kernels.residual import Update, add_norm
from pallas_kernels.routing import route
from pallas_kernels.weights import Experts
from tests.pallas_kernels.support import (
    KERNEL,
    normal,
    random_matrix,
    rows_of,
    scattered_pages,
    with_index_keys,
    written,
)

TOKENS, CHUNK_ROWS = 72, 72
WINDOW_ROWS, FIRST_ROW = (16, 5) if KERNEL == "cuda" else (8, 0)
# Up to eight rows are a window, and more are a chunk. Interpreting a window is slow, so a GPU has more of them.
ON_A_GPU = [[8] * 9, [1] * TOKENS] if KERNEL == "cuda" else []
CUTS = [3, 61, 8]
CUTS_FOR_A_STATE = [3, 8, 41, 1, 19]  # a window and a chunk each follow the other, and a window follows a window


def assert_invariant(operation, inputs, state=None, start=0, cuts=CUTS):
    """`operation(rows, state, *inputs)` gives its outputs, with a row each, and the next state."""
    compiled, results = jax.jit(operation), []
    for partition in [[TOKENS], cuts, *ON_A_GPU]:
        held, outputs, done, settled = state, [], 0, start
        for count in partition:
            chunk = count > 8
            size, first = (CHUNK_ROWS, 0) if chunk else (WINDOW_ROWS, FIRST_ROW)
            padding = first, size - first - count
            own = [np.pad(x[done : done + count], [padding] + [(0, 0)] * (x.ndim - 1), "edge") for x in inputs]
            with invariant(True):
                out, held = compiled(rows_of(size, (first, count, start + done, settled), chunk=chunk), held, *own)
            outputs.append([np.asarray(each)[first : first + count] for each in jax.tree.leaves(out)])
            settled = start + done + (count if chunk else 0)
            done += count
        results.append([np.concatenate(each) for each in zip(*outputs, strict=True)])
    chex.assert_tree_all_finite(results[0])
    assert all(each.std(0).any() for each in results[0])
    chex.assert_trees_all_equal(*results)


@pytest.mark.parametrize("types", [("Q4_K", "BF16", "Q2_0", "Q2_0"), ("IQ3_S", "Q8_0", "TQ1_0", "Q5_0")])
def test_dense_products(types):
    rng = np.random.default_rng(0)
    first, second, *pair = (random_matrix(rng, each, 40, 768)[0] for each in types)
    assert_invariant(
        lambda _, state, x: (matmul(x, first, second, tuple(pair), implementation=KERNEL), state),
        [normal(rng, TOKENS, 768)],
    )


@pytest.mark.parametrize(("rows", "launches"), [(8, [3]), (CHUNK_ROWS, [2, 1])])
def test_a_chunk_has_a_launch_for_each_type(rows, launches):
    """So layers that differ in one matrix's type share the others' kernel."""
    matrices = [random_matrix(np.random.default_rng(0), each, 16, 64)[0] for each in ("Q8_0", "Q4_0", "Q8_0")]
    x = jax.ShapeDtypeStruct((rows, 64), np.float16)
    with invariant(True), mock.patch("pallas_kernels.matmul.launch_products", wraps=launch_products) as launched:
        jax.eval_shape(lambda x: matmul(x, *matrices, implementation=KERNEL), x)
    assert [len(call.args[0]) for call in launched.call_args_list] == launches


@pytest.mark.parametrize("types", [("Q2_0", "Q2_0", "Q2_0"), ("Q4_K", "Q4_K", "IQ4_NL")])
def test_routing_and_experts(types):
    rng, count, used, width, inner = np.random.default_rng(1), 3, 2, 512, 384
    shapes = [(inner, width), (inner, width), (width, inner)]
    made = [
        [random_matrix(rng, kind, *shape)[0] for kind, shape in zip(types, shapes, strict=True)] for _ in range(count)
    ]
    data = np.stack([np.concatenate([np.ravel(matrix.data) for matrix in expert]) for expert in made])
    experts = Experts(data, tuple(matrix.layout for matrix in made[0]))

    def operation(rows, state, x, logits):
        routing = route(logits, rows, used, implementation=KERNEL)
        return (routing.weights, apply_experts(x, experts, routing.groups, used, implementation=KERNEL)[0]), state

    assert_invariant(operation, [normal(rng, TOKENS, width), normal(rng, TOKENS, count)])


def test_the_norm_the_mixer_and_the_ngram_gate():
    rng, streams, width = np.random.default_rng(2), 4, 320
    shapes = (128, streams * width), (streams * width, 128), (streams, streams * width)
    down, up, inject = (
        random_matrix(rng, kind, *shape)[0] for kind, shape in zip(["BF16", "F32", "BF16"], shapes, strict=True)
    )
    gain, *norms = normal(rng, 4, streams * width)

    def operation(_, state, residual, dense):
        updated, normed = add_norm(residual, Update(dense), gain, 1e-6, implementation=KERNEL)
        mixed, injected = mix_streams(normed, down, up, inject, streams, implementation=KERNEL)
        key = residual.reshape(len(dense), -1)
        gated = gate_ngram(updated, key, dense, GateNorms(*norms), 1e-6, implementation=KERNEL)
        return (updated, mixed, injected.swapaxes(0, 1), gated), state

    assert_invariant(operation, [normal(rng, TOKENS, streams, width), normal(rng, TOKENS, width)])


def test_the_mixer_with_a_type_whose_scale_multiplies_the_sums():
    rng, streams, width, rank = np.random.default_rng(2), 4, 256, 128
    (down, _), (up, _) = (
        random_matrix(rng, "BF16", rank, streams * width),
        random_matrix(rng, "Q2_0", streams * width, rank),
    )

    def operation(_, state, normed):
        return mix_streams(normed, down, up, None, streams, implementation=KERNEL)[0], state

    assert_invariant(operation, [16 * normal(rng, TOKENS, streams * width)])


def test_deltanet():
    rng, heads, dim = np.random.default_rng(3), 2, 128
    channels = (2 + heads) * dim
    weights = DeltaWeights(normal(rng, channels, 4), -np.abs(normal(rng, heads)) / 8, *map(rng.random, (heads, dim)))
    weights = jax.tree.map(np.float32, weights)

    def operation(rows, state, *inputs):
        return gated_delta(DeltaInputs(*inputs), weights, state, rows, 1e-6, False, implementation=KERNEL)

    inputs = [normal(rng, TOKENS, width) for width in (channels, heads * dim, heads, heads)]
    assert_invariant(operation, inputs, DeltaState.empty(1, channels, heads, dim, dim), cuts=CUTS_FOR_A_STATE)


@pytest.mark.parametrize(
    ("sparse", "kv", "start", "cuts"),
    [
        (True, "bf16", 200, CUTS_FOR_A_STATE),
        (False, "int8", 100, CUTS_FOR_A_STATE),
        (False, "bf16", 4100, CUTS),  # the first shares have two runs
    ],
)
def test_attention_and_its_indexer(sparse, kv, start, cuts):
    rng, heads, dim, capacity = np.random.default_rng(4), 2, 64, 4352
    norms = tuple(1 + normal(rng, 2, dim) / 4)

    def operation(rows, state, projected, keys, values):
        (pages, ring), turns = state, tuple(rope_turns(rows.position - back, 32, 1e4) for back in (0, 3))
        queries, pages = append(projected, keys, values, norms, turns[0], pages, rows, 1e-6, implementation=KERNEL)
        blocks = None
        if sparse:
            probes, ring, pages = index_append(
                values, keys[:, 0], norms, turns, ring, pages, rows, 1e-6, implementation=KERNEL
            )
            blocks = select_blocks(probes, pages, rows, 40, implementation=KERNEL)
        return attend(queries, pages, rows, 0.5, blocks, projected, implementation=KERNEL), (pages, ring)

    earlier, pages = (
        rows_of(start, (0, start, 0, 0), chunk=True),
        scattered_pages(PageFormat.of(1, dim, kv, dim), 1, capacity),
    )
    pages = written(pages, normal(rng, start, 1, dim), normal(rng, start, 1, dim), earlier)
    pages = with_index_keys(pages, normal(rng, 1, capacity // 4, dim))
    inputs = [normal(rng, TOKENS, heads, 2 * dim), normal(rng, TOKENS, 1, dim), normal(rng, TOKENS, 1, dim)]
    assert_invariant(operation, inputs, (pages, empty_ring(1, dim)), start, cuts)
