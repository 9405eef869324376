"""Whatever the types and sizes, a launch of products fits the shared memory of an RTX card."""

import itertools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels import simt
from pallas_kernels.matmul import dense_products
from pallas_kernels.products import launch_products
from pallas_kernels.weights import Layout, Matrix

MOST_SHARED_BYTES = 101_376
TYPES = ["F32", "BF16", "Q8_0", "Q4_K", "Q2_0", "IQ1_S", "IQ2_S"]  # the most segments, and the largest codebooks
SHAPES = [(248_320, 2560), (10_240, 2560), (2048, 6144), (48, 5120), (5120, 17_408), (8192, 28_672)]


def shared_bytes(rows, weights):
    asked = []

    def launch(*_, shared, outputs, **__):
        asked.append(sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(shared)))
        return SimpleNamespace(outs=outputs["outs"], begun=[], written=None)

    x = jax.ShapeDtypeStruct(
        (rows, jax.tree.leaves(weights, lambda w: isinstance(w, Matrix))[0].layout.columns), np.float16
    )
    with mock.patch.object(simt, "launch", launch):
        launch_products.__wrapped__(dense_products(x, weights), "matmul", "cuda")
    return asked[0]


@pytest.mark.parametrize("rows", [8, 24, 64, 4096])
def test_a_matrix_beside_a_small_one_and_a_pair(rows):
    for (height, width), first, second in itertools.product(SHAPES, TYPES, TYPES):
        one, other = (Matrix(None, Layout(each, height, width)) for each in (first, second))
        small = Matrix(None, Layout(second, 16, width))
        for weights in ([one, small], [(one, other)]):
            assert shared_bytes(rows, weights) <= MOST_SHARED_BYTES, (height, width, first, second)
