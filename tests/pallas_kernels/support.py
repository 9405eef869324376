"""The kernel tests run the real kernels where there is a GPU, and interpret the same bodies elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import PAGE, Pages
from pallas_kernels.attention.cache import write
from pallas_kernels.expert_cache import Directory, ExpertCache, Pool
from pallas_kernels.expert_cache.layout import ROW_WORDS
from pallas_kernels.expert_cache.ranking import rank
from pallas_kernels.rows import Rows
from pallas_kernels.simt import Stacked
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


# The helpers run under `jit`: one program compiles sooner than one for each operation.
_rows = jax.jit(Rows.of, static_argnames=("size", "chunk"))
written = jax.jit(write)


def rows_of(size, *spans, chunk=False):
    """Each span is a slot's (first row, count, start, settled)."""
    return _rows(size, *np.array(spans, np.int32).T, chunk=chunk)


def relative_error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def silu(x):
    return x / (1 + np.exp(-x))


def scattered_pages(format, slots, positions, seed=0):
    """In a random order, at odd rows of a memory that is full of NaN, as a pool's pages may be."""
    count = -(-positions // PAGE)
    frames = np.random.default_rng(seed).permutation(slots * count).reshape(slots, count)
    memory = np.full((slots * count * (format.rows + 3), ROW_WORDS), 0xFFFFFFFF, np.uint32)
    return Pages(jnp.asarray(np.int32(frames * (format.rows + 3) + 1)), format, jnp.asarray(memory))


@jax.jit
def with_index_keys(pages, keys):
    """`keys` is [slots, blocks, dim]."""
    slot, block = np.indices(keys.shape[:2]).reshape(2, -1)
    where = pages.page_at(slot, 4 * block, True), block % (PAGE // 4)
    return pages.within(pages.format.index_keys.write(pages.memory, *where, keys.reshape(len(slot), 1, -1)))


@functools.partial(jax.jit, static_argnames=("layout", "layers", "experts", "policy"))
def empty_pool(layout, layers, experts, policy):
    """With all its arrays."""
    directory = Directory.empty(layers, experts, layout.slots)
    ranking = rank(policy, policy.start(layers, experts), directory.uses, directory.owner)
    memory = Stacked(tuple(jnp.zeros((rows, ROW_WORDS), jnp.uint32) for rows in layout.array_rows))
    return Pool(memory, layout, ExpertCache(directory, ranking, policy))
