import itertools

import chex
import jax
import numpy as np
import pytest

from pallas_kernels.matmul import dequantize, matmul
from pallas_kernels.weights import FORMATS, Matrix, trits, unpack
from strata_jax.checkpoint.quants import READABLE_TYPES, SCALED_NVFP4
from tests.pallas_kernels.support import BOTH, KERNEL, normal, random_matrix, relative_error, silu

HALF_ROUNDING = 1e-3  # weights and their scales are each rounded to 11 bits once

jitted_matmul = jax.jit(matmul, static_argnames="implementation")


def test_every_readable_type_has_a_format():
    assert set(FORMATS) == {*READABLE_TYPES, SCALED_NVFP4}


@pytest.mark.parametrize("type_name", FORMATS)
def test_tiles_are_lossless_and_the_kernel_multiplies_them(type_name):
    rng = np.random.default_rng(0)
    matrix, values = random_matrix(rng, type_name, 40, 1280)
    x = normal(rng, 8, 1280).astype(np.float16)

    @jax.jit
    def unpacked_and_multiplied(x, matrix):
        return unpack(matrix.data, matrix.layout)[:40], matmul(x, matrix, implementation=KERNEL)[0]

    unpacked, product = unpacked_and_multiplied(x, matrix)
    chex.assert_trees_all_close(np.asarray(unpacked, np.float64), values, rtol=1e-6, atol=1e-8)
    assert relative_error(product, x @ values.T) < HALF_ROUNDING
    in_file = 48 * 1280 // FORMATS[type_name].block * FORMATS[type_name].block_bytes
    assert matrix.data.nbytes <= 1.15 * in_file


def test_every_pattern_of_trits_survives_squeezing():
    codes = np.array(list(itertools.product(range(3), repeat=8)), np.uint32).T
    words = [sum(np.roll(word, 409 * place) << 2 * place for place in range(16)) for word in codes]
    stored = trits.squeeze(words)
    assert len(stored) == 7
    chex.assert_trees_all_equal(trits.expand(stored), words)


@pytest.mark.parametrize("implementation", BOTH)
@pytest.mark.parametrize("columns", [320, 576, 640])
def test_one_launch_serves_matrices_of_several_types(columns, implementation):
    rng = np.random.default_rng(columns)
    types = [("Q2_0", 100), ("BF16", 1), ("Q5_1", 64), ("IQ4_NL", 64)]
    (first, second, gate, up), values = zip(*(random_matrix(rng, *each, columns) for each in types), strict=True)
    x = normal(rng, 16, columns).astype(np.float16)
    outputs = jitted_matmul(x, first, second, (gate, up), implementation=implementation)
    wanted = [x @ each.T for each in values]
    for got, want in zip(outputs, [*wanted[:2], silu(wanted[2]) * wanted[3]], strict=True):
        assert relative_error(got, want) < HALF_ROUNDING


@pytest.mark.parametrize("types", [("Q2_0", "TQ1_0"), ("Q4_K", "Q2_0")])
def test_a_gate_and_up_pair_may_differ_in_tile_width_and_in_where_it_is_scaled(types):
    rng = np.random.default_rng(5)
    pair, (gate, up) = zip(*(random_matrix(rng, each, 32, 768) for each in types), strict=True)
    x = normal(rng, 8, 768).astype(np.float16)
    (product,) = jitted_matmul(x, pair, implementation=KERNEL)
    assert relative_error(product, silu(x @ gate.T) * (x @ up.T)) < HALF_ROUNDING


@pytest.mark.parametrize("type_name", ["Q4_K", "Q2_0"])
def test_a_row_does_not_depend_on_its_place_or_its_neighbours(type_name):
    rng = np.random.default_rng(1)
    matrix, _ = random_matrix(rng, type_name, 32, 2560)
    x, crowd = normal(rng, 8, 2560), np.full((32, 2560), np.nan, np.float32)
    crowd[21] = x[0]
    alone, among = (np.asarray(jitted_matmul(each, matrix, implementation=KERNEL)[0]) for each in (x, crowd))
    chex.assert_trees_all_equal(alone[0], among[21])


@pytest.mark.parametrize("type_name", ["Q6_K", "TQ1_0"])
def test_a_prompt_multiplies_by_the_dequantised_matrix(type_name):
    rng = np.random.default_rng(2)
    matrix, values = random_matrix(rng, type_name, 40, 512)
    x = normal(rng, 128, 512).astype(np.float16)
    assert relative_error(dequantize(matrix, implementation=KERNEL), values) < HALF_ROUNDING
    assert relative_error(jitted_matmul(x, matrix, implementation=KERNEL)[0], x @ values.T) < HALF_ROUNDING


def test_the_reference_reads_a_tall_matrix_in_pieces_and_rows_can_be_looked_up():
    rng = np.random.default_rng(3)
    matrix, values = random_matrix(rng, "Q8_0", 4200, 96)
    x, rows = normal(rng, 8, 96).astype(np.float16), np.array([4199, 0, 17])
    assert relative_error(jitted_matmul(x, matrix, implementation="reference")[0], x @ values.T) < 1e-6
    assert relative_error(jax.jit(Matrix.take)(matrix, rows), values[rows]) < 1e-7


def test_shapes_that_a_kernel_cannot_take_are_refused():
    matrix, _ = random_matrix(np.random.default_rng(4), "Q8_0", 16, 96)
    with pytest.raises(ValueError, match="columns in 64s"):
        matmul(np.zeros((8, 96), np.float16), matrix, implementation=KERNEL)
    with pytest.raises(ValueError, match="96 columns"):
        matmul(np.zeros((8, 64), np.float16), matrix, implementation="reference")
