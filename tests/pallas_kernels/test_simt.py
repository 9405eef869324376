"""The interpreter must notice the faults that would crash a GPU or corrupt its results."""

import jax
import numpy as np
import pytest

from pallas_kernels import simt

WORDS = jax.ShapeDtypeStruct((128,), np.int32)


def reverse(memory, wait=True, shift=0):
    thread = simt.thread_index()
    simt.store(memory.scratch, thread, values=[simt.load_one(memory.x, thread + shift)])
    if wait:
        simt.barrier()
    simt.store(memory.out, thread, values=[simt.load_one(memory.scratch, 127 - thread)])


def run(body):
    memory = {"inputs": {"x": np.arange(128, dtype=np.int32)}, "outputs": {"out": WORDS}, "shared": {"scratch": WORDS}}
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(simt.launch(body, "test", "interpret", blocks=1, threads=128, **memory).out)


def test_threads_exchange_values_through_a_barrier():
    np.testing.assert_array_equal(run(reverse), np.arange(128)[::-1])


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda memory: reverse(memory, wait=False), "a barrier is missing"),
        (lambda memory: reverse(memory, shift=1), "at bytes 4..512"),
        (lambda memory: simt.when(simt.thread_index() < 32)(lambda: reverse(memory)), "part of a block"),
        (lambda memory: simt.barrier(), "the compiler would drop it"),
    ],
)
def test_faults_are_reported(body, fault):
    with pytest.raises(Exception, match=fault):
        run(body)
