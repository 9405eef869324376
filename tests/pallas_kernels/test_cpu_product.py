"""The forms that only a CPU runs: products with weights in lanes, attention a slot at a time, and chunks as windows."""

import jax
import numpy as np
import pytest

from pallas_kernels import cpu_product as products
from pallas_kernels import weights
from pallas_kernels.attention import PAGE, PageFormat, attend
from pallas_kernels.cpu_product import cpu_product
from pallas_kernels.matmul import matmul
from pallas_kernels.rows import by_window
from pallas_kernels.strip_product import strip_product
from pallas_kernels.weights import FORMATS, Layout, Matrix, rearrange, unpack
from strata_jax.checkpoint import dequantize
from strata_jax.runners.synth_gguf import random_blocks
from strata_jax.runtime.programs import COMPILER_OPTIONS, FOR_CPU
from tests.model.support import quick_jit
from tests.pallas_kernels.support import normal, relative_error, rows_of, scattered_pages, written

FLOAT32_SUMS = 1e-6
QUICK_TYPES = ("BF16", "Q5_K")  # floats, and integers in two planes with scales and minima
TYPES = [pytest.param(name, marks=[] if name in QUICK_TYPES else pytest.mark.slow) for name in FORMATS]

product = jax.jit(cpu_product, static_argnames="layout", compiler_options=COMPILER_OPTIONS | FOR_CPU)
pack = quick_jit(weights.pack, static_argnames="layout")  # it only moves bits


@pytest.fixture(autouse=True)
def on_a_cpu_as_if_large(monkeypatch):
    monkeypatch.setattr(products, "_FEW_WEIGHTS", 0)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def random_case(type_name, rows=40):
    """Neither the rows nor, if the type allows it, the columns fill their last tile."""
    rng, block = np.random.default_rng(0), FORMATS[type_name].block
    columns = 3 * block if block > 1 else 100
    raw = np.asarray(random_blocks(rng, type_name, rows * columns // block, columns**-0.5)).reshape(rows, -1)
    return raw, Layout(type_name, rows, columns, in_lanes=True), normal(rng, 8, columns)


def first_rows(x, count):
    return np.where(np.arange(len(x))[:, None] < count, x, 0)


@pytest.mark.parametrize("type_name", TYPES)
def test_a_row_is_right_and_has_the_same_bits_in_any_company(type_name):
    raw, layout, x = random_case(type_name)
    data = pack(raw, layout)
    whole = np.asarray(product(x, data, layout))
    values = dequantize(raw, type_name).astype(np.float64)
    assert relative_error(whole, x @ values.T) < (2**-13 if type_name == "F16" else 2**-16)  # the activations' bits
    halves = x.astype(np.float16).astype(np.float32)  # these need no rounding
    assert relative_error(product(halves, data, layout), halves @ values.T) < FLOAT32_SUMS
    for count in range(8):
        np.testing.assert_array_equal(product(first_rows(x, count), data, layout), first_rows(whole, count))
        alone = np.asarray(product(np.roll(first_rows(x, 1), count, 0), data, layout))
        np.testing.assert_array_equal(alone[count], whole[0])
    np.testing.assert_array_equal(product(x[::-1], data, layout), whole[::-1])
    if type_name not in QUICK_TYPES:  # to spare CI one more program for each
        np.testing.assert_array_equal(product(np.tile(x, (5, 1)), data, layout), np.tile(whole, (5, 1)))


@pytest.mark.parametrize(
    "type_name", [name if name == "Q5_K" else pytest.param(name, marks=pytest.mark.slow) for name in FORMATS]
)
def test_lanes_lose_nothing(type_name):
    raw, layout, _ = random_case(type_name)
    data = pack(raw, layout)

    @quick_jit
    def unpacked_and_made_from_tiles(data, raw):
        tiled = Matrix.from_blocks(raw, type_name)
        return unpack(data, layout)[: layout.rows], rearrange(tiled.data, tiled.layout, layout)

    values, from_tiles = unpacked_and_made_from_tiles(data, raw)
    np.testing.assert_allclose(values, dequantize(raw, type_name), rtol=1e-6, atol=1e-8)
    np.testing.assert_array_equal(from_tiles, data)


def test_neither_a_chunk_nor_blocks_of_strips_nor_the_width_of_vectors_change_a_bit(monkeypatch):
    raw, layout, x = random_case("BF16")
    data = pack(raw, layout)
    whole = np.asarray(product(x, data, layout))
    monkeypatch.setattr(products, "_MOST_PRODUCTS_WHOLE", 0)
    two_strips = 2 * 16 * layout.padded_columns  # of 3, so the blocks overlap
    monkeypatch.setattr(products, "_BLOCK_WEIGHTS", two_strips)
    monkeypatch.setattr(products, "_VECTOR", {8: 16, 16: 8}[products._VECTOR])
    order = np.arange(70) * 3 % 8
    for live in (70, 33, 32):  # rows go 32 at a time
        (chunk,) = matmul(first_rows(x[order], live), Matrix(data, layout), implementation="reference")
        np.testing.assert_array_equal(chunk, first_rows(whole[order], live))


def test_a_kernel_refuses_weights_in_lanes():
    layout = Layout("Q8_0", 16, 64, in_lanes=True)
    with pytest.raises(ValueError, match="needs tiled weights"):
        matmul(np.zeros((8, 64)), Matrix(np.zeros(layout.shape, np.uint32), layout), implementation="interpret")


def test_attention_by_slot_is_right_and_a_row_ignores_the_rest_of_its_window():
    rng, tokens, position = np.random.default_rng(0), PAGE + 8, PAGE - 2  # some windows reach into the next page
    keys, values, query = normal(rng, tokens, 64), normal(rng, tokens, 64), normal(rng, 3, 64)
    pages = scattered_pages(PageFormat.of(1, 64, "f32"), 2, tokens)
    pages = written(pages, keys[:, None], values[:, None], rows_of(tokens, (0, tokens, 0, 0), (0, 0, 0, 0), chunk=True))
    pages = written(pages, values[:, None], keys[:, None], rows_of(tokens, (0, 0, 0, 0), (0, tokens, 0, 0), chunk=True))

    def result_at(row, *spans):
        queries = normal(rng, 8, 3, 64)
        queries[row] = query
        out = attend(queries, pages, rows_of(8, *spans), 0.125, by_slot=True, implementation="reference")
        return np.asarray(out)[row]

    alone = result_at(0, (0, 1, position, 0), (0, 0, 0, 0))
    shares = np.exp(0.125 * query.astype(np.float64) @ keys[: position + 1].T)
    wanted = shares / shares.sum(1, keepdims=True) @ values[: position + 1]
    assert relative_error(alone, wanted.ravel()) < FLOAT32_SUMS
    for row in range(8):
        np.testing.assert_array_equal(result_at(row, (0, 8, position - row, 0), (0, 0, 0, 0)), alone)
    np.testing.assert_array_equal(result_at(5, (4, 4, position - 1, 0), (0, 3, 7, 0)), alone)


def test_a_chunk_is_cut_into_windows_at_its_own_positions():
    def stamp(windows_so_far, rows, values):
        assert not rows.chunk and values.shape == (8,)
        return (rows.length, rows.slot, values + 100 * windows_so_far), windows_so_far + 1

    chunk, row = rows_of(24, (0, 0, 0, 0), (0, 11, 40, 40), chunk=True), np.arange(24)
    (length, slot, stamped), windows = jax.device_get(jax.jit(by_window, static_argnums=0)(stamp, 0, chunk, row))
    assert length.tolist() == [*range(41, 52), *[0] * 13]
    assert slot[:11].tolist() == [1] * 11
    assert stamped.tolist() == (row + 100 * (row // 8)).tolist() and windows == 3


def test_some_strips_of_a_matrix_in_lanes():
    raw, layout, x = random_case("Q5_K", rows=48)
    multiply = jax.jit(strip_product, static_argnames="implementation")
    some = multiply(x[:2], Matrix(pack(raw, layout), layout), np.array([0, 2]), implementation="reference")
    assert relative_error(some, x[:2] @ dequantize(raw, "Q5_K")[np.r_[:16, 32:48]].T) < 1e-3
