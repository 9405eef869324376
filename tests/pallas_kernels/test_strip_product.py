"""Choosing strips of a matrix, and multiplying by those alone."""

import jax
import numpy as np
import pytest

from pallas_kernels.strip_product import strip_product
from pallas_kernels.top_k import best_blocks
from tests.pallas_kernels.support import BOTH, normal, random_matrix, relative_error


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("type_name", "rows"), [("Q5_K", 3), ("Q8_0", 8)])
def test_the_product_is_that_of_the_strips_rows(implementation, type_name, rows):
    rng, strips = np.random.default_rng(0), np.array([0, 3, 4, 6], np.int32)
    matrix, values = random_matrix(rng, type_name, 7 * 16, 1280)
    x = normal(rng, rows, 1280).astype(np.float16)
    wanted = x @ values.reshape(7, 16, -1)[strips].reshape(64, -1).T
    multiply = jax.jit(strip_product, static_argnames="implementation")
    assert relative_error(multiply(x, matrix, strips, implementation=implementation), wanted) < 1e-3


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize(("blocks", "count"), [(15520, 3880), (4099, 4095), (7, 7)])
def test_the_best_blocks_with_the_earlier_of_equals(implementation, blocks, count):
    scores = np.random.default_rng(0).integers(50, size=blocks).astype(np.float32)
    wanted = np.sort(np.argsort(-scores, kind="stable")[:count])
    choose = jax.jit(best_blocks, static_argnames=("count", "implementation"))
    np.testing.assert_array_equal(choose(scores, count, implementation=implementation), wanted)
