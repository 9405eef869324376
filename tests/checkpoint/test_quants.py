import chex
import gguf
import numpy as np
import pytest

from strata_jax.checkpoint import dequantize, quantize
from strata_jax.checkpoint.quants import READABLE_TYPES, WRITABLE_TYPES
from strata_jax.errors import StrataError
from strata_jax.runners.synth_gguf import random_blocks


def test_the_type_lists_are_what_the_gguf_package_can_do_plus_q2_0():
    readable, writable = {"Q2_0"}, set()
    for kind, (weights, size) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.quants.dequantize(np.zeros((1, size), np.uint8), kind)
            readable.add(kind.name)
            gguf.quants.quantize(np.ones((1, weights), np.float32), kind)
            writable.add(kind.name)
        except NotImplementedError:
            pass
    assert (set(READABLE_TYPES), set(WRITABLE_TYPES)) == (readable, writable)


def test_q2_0_has_four_consecutive_weights_a_byte_lowest_bits_first():
    raw = np.array([[0x00, 0x38, 0xE4, *[0x55] * 14, 0x1B, 0x00, 0xC0, *[0xFF] * 16]], np.uint8)
    expected = [-0.5, 0, 0.5, 1, *[0] * 56, 1, 0.5, 0, -0.5, *[-4] * 64]
    chex.assert_trees_all_equal(dequantize(raw, "Q2_0"), np.array([expected], np.float32))


def test_bf16_equals_the_gguf_package():
    raw = random_blocks(np.random.default_rng(0), "BF16", 64, 1.0).reshape(2, -1)
    chex.assert_trees_all_equal(dequantize(raw, "BF16"), gguf.quants.dequantize(raw, gguf.GGMLQuantizationType.BF16))


@pytest.mark.parametrize(
    ("type", "error"), [("f32", 0), ("F16", 5e-4), ("bf16", 4e-3), ("q8_0", 0.5 / 127 + 2**-11), ("Q4_0", 0.13)]
)
def test_a_round_trip_is_within_the_types_step(type, error):
    """For Q8_0 that is half a step, plus the rounding of its float16 scale."""
    values = np.random.default_rng(0).uniform(-1, 1, (3, 2, 64)).astype(np.float32)
    chex.assert_trees_all_close(dequantize(quantize(values, type), type.upper()), values, atol=error, rtol=0)


@pytest.mark.parametrize("shape", [(32,), (7, 32), (131, 64), (3, 50, 96), (2, 8192)])
def test_any_count_and_length_of_rows_equals_the_gguf_package(shape):
    """Short rows are joined for it, and 131 rows have no divisor to join by."""
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    raw = gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    chex.assert_trees_all_equal(quantize(values, "Q8_0"), raw)
    chex.assert_trees_all_equal(dequantize(raw, "Q8_0"), gguf.quants.dequantize(raw, gguf.GGMLQuantizationType.Q8_0))


def test_what_cannot_be_quantised_is_refused():
    with pytest.raises(StrataError, match=r"q4_k.*choices.*q8_0.*q4_0"):
        quantize(np.zeros((1, 256)), "q4_k")
    with pytest.raises(StrataError, match="rows of 48 values"):
        quantize(np.zeros((1, 48)), "Q8_0")
