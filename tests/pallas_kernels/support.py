"""The kernel tests run the real kernels where there is a GPU, and interpret the same bodies elsewhere."""

import jax
import numpy as np

from pallas_kernels.rows import Rows
from pallas_kernels.weights import FORMATS, Matrix
from strata_jax.checkpoint import dequantize
from strata_jax.runners.synth_gguf import random_blocks

KERNEL = "cuda" if jax.default_backend() == "gpu" else "interpret"
BOTH = ("reference", KERNEL)


def random_matrix(rng, type_name, rows, columns):
    """A matrix, and its values as the gguf package reads them."""
    count = rows * columns // FORMATS[type_name].block
    raw = np.asarray(random_blocks(rng, type_name, count, columns**-0.5)).reshape(rows, -1)
    return Matrix.from_blocks(raw, type_name), dequantize(raw, type_name).astype(np.float64)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def rows_of(size, *spans, chunk=False):
    """Each span is a slot's (first row, count, start, settled)."""
    return Rows.of(size, *np.array(spans, np.int32).T, chunk=chunk)


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def silu(x):
    return x / (1 + np.exp(-x))
