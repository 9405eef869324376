"""Lowered kernels on disk. They are lowered for CUDA here, and not run."""

from unittest import mock

import jax
import numpy as np
import pytest

from pallas_kernels import simt
from pallas_kernels.simt import ptx

VECTOR = jax.ShapeDtypeStruct((512,), np.float32)


@pytest.fixture
def kept(tmp_path):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    return tmp_path / "kernels"


def lower(source="x", offset=0, unary=simt.exp2, factor=2.0, turns=2, threads=128, out=VECTOR):
    """The program's text, and how many kernels had to be lowered for it."""

    def body(memory):
        thread = simt.thread_index()
        [value] = simt.load(getattr(memory, source), thread, words=1, offset=offset)
        value = jax.lax.fori_loop(0, turns, lambda _, total: unary(total) * factor, value)
        simt.when(thread < 100)(lambda: simt.store(memory.out, thread, values=[value]))

    def run(x, y):
        shape = {"blocks": 1, "threads": threads}
        return simt.launch(body, "probe", "cuda", inputs={"x": x, "y": y}, outputs={"out": out}, **shape).out

    with mock.patch.object(ptx, "emit", wraps=ptx.emit) as emit:
        return jax.jit(run).trace(VECTOR, VECTOR).lower(lowering_platforms=("cuda",)).as_text(), emit.call_count


def test_a_kept_kernel_is_not_lowered_again_and_gives_the_same_program(kept):
    (first, fresh), (second, again) = lower(), lower()
    assert (fresh, again, len(list(kept.iterdir()))) == (1, 0, 1)
    assert first == second and "mosaic_gpu" in first


@pytest.mark.parametrize(
    "change",
    [
        {"source": "y"},
        {"offset": 1},
        {"unary": simt.log2},
        {"factor": float(np.nextafter(np.float32(2), 3))},
        {"turns": 3},
        {"threads": 256},
        {"out": jax.ShapeDtypeStruct((256,), np.float32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_change_makes_a_new_kernel(kept, change):
    assert lower()[0] != lower(**change)[0]


def test_a_damaged_file_is_reported_and_replaced(kept, caplog):
    lower()
    [path] = kept.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    text, fresh = lower()
    assert fresh == 1 and "damaged" in caplog.text
    assert lower() == (text, 0)


def test_a_folder_that_cannot_be_written_costs_only_time(kept, caplog):
    kept.write_text("in the way")
    assert "mosaic_gpu" in lower()[0]
    assert "cannot keep what was lowered" in caplog.text


def test_nothing_is_kept_with_the_cache_off(kept):
    jax.config.update("jax_enable_compilation_cache", False)
    assert lower()[1] == lower()[1] == 1
    assert not kept.exists()
