import os
from concurrent.futures import ThreadPoolExecutor

import chex
import numpy as np
import pytest

from strata_jax.checkpoint import Tensor, quantize, views
from strata_jax.errors import StrataError


def on_disk(path, array):
    path.write_bytes(bytes(4099) + array.tobytes())
    return Tensor.from_file(path, 4099, array.shape, "F32")


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_holds(tensor, array):
    """Every way of reading gives the array's bytes."""
    raw = np.ascontiguousarray(array).view(np.uint8)
    assert tensor.nbytes == raw.size
    for start, stop in [(0, None), (1, 2), (1, len(raw) - 1), (2, 2), (len(raw) - 1, len(raw) + 5)]:
        chex.assert_trees_all_equal(tensor.read(start, stop), raw[start:stop])
    flat = raw.reshape(-1, raw.shape[-1])
    for count in (0, 20):
        rows = np.random.default_rng(0).integers(len(flat), size=count)
        chex.assert_trees_all_equal(tensor.take(rows), flat[rows])


@pytest.mark.parametrize("shape", [(7, 32), (4, 3, 8)])
def test_files_and_arrays_read_alike(tmp_path, shape):
    array = random(*shape)
    assert_holds(on_disk(tmp_path / "a", array), array)
    assert_holds(Tensor.from_raw(array.view(np.uint8), shape, "F32"), array)


def test_a_vector_reads_whole(tmp_path):
    chex.assert_trees_all_equal(on_disk(tmp_path / "a", random(5)).read(), random(5).view(np.uint8))


def test_threads_read_their_own_slices(tmp_path):
    array = random(64, 256)
    tensor = on_disk(tmp_path / "a", array)
    with ThreadPoolExecutor(8) as pool:
        rows = list(pool.map(lambda i: tensor.read(i, i + 1), range(64)))
    chex.assert_trees_all_equal(np.concatenate(rows), array.view(np.uint8))


def test_rows_come_from_a_table_far_larger_than_memory(tmp_path):
    rows, marked = 1 << 31, (1 << 31) - 7  # a sparse file of 193 GB
    with (tmp_path / "table").open("wb") as file:
        file.truncate(rows * 90)
        file.seek(marked * 90)
        file.write(bytes(range(90)))
    taken = Tensor.from_file(tmp_path / "table", 0, (rows, 160), "IQ4_NL").take(np.array([marked, 3], np.int32))
    (tmp_path / "table").unlink()
    assert taken.tolist() == [list(range(90)), [0] * 90]


@pytest.mark.parametrize("row", [-1, 7])
def test_a_row_out_of_range_does_not_wrap(tmp_path, row):
    with pytest.raises(IndexError):
        on_disk(tmp_path / "a", random(7, 32)).take(np.array([row]))


def test_a_file_that_is_replaced_or_deleted_keeps_its_values(tmp_path):
    array = random(7, 32)
    tensor = on_disk(tmp_path / "a", array)
    on_disk(tmp_path / "b", -array)
    (tmp_path / "b").replace(tmp_path / "a")
    assert_holds(tensor, array)
    (tmp_path / "a").unlink()
    assert_holds(tensor, array)


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize(("size", "cause"), [(4200, "cut off"), (1 << 20, "changed")])
def test_a_file_that_is_written_into_is_an_error_and_no_signal(tmp_path, used_before, size, cause):
    array = random(700, 32)
    (tmp_path / "a").write_bytes(array.tobytes())
    os.utime(tmp_path / "a", (0, 0))
    tensor = Tensor.from_file(tmp_path / "a", 0, array.shape, "F32")
    if used_before:
        assert_holds(tensor, array)
    (tmp_path / "a").write_bytes(bytes(size))
    for read in (tensor.read, lambda: tensor.take(np.array([3, 699]))):
        with pytest.raises(StrataError, match=f"a was {cause} after it was opened"):
            read()


def test_more_rows_than_one_system_call_takes(tmp_path):
    array, rows = random(700, 3), np.random.default_rng(0).integers(700, size=2500)
    chex.assert_trees_all_equal(on_disk(tmp_path / "a", array).take(rows), array[rows].view(np.uint8))


@pytest.mark.parametrize("shape", [(9, 8), (3, 9, 8), (3, 9, 8192)])  # the last is read run by run
def test_split_rows(tmp_path, shape):
    array = random(*shape)
    first, second = views.split_rows("x", on_disk(tmp_path / "a", array), 4)
    assert_holds(first, array[..., :4, :])
    assert_holds(second, array[..., 4:, :])


def test_joins_and_subsets(tmp_path):
    arrays = [random(rows, 8) for rows in (1, 5, 3)]
    joined = views.join_rows("x", [on_disk(tmp_path / str(i), array) for i, array in enumerate(arrays)])
    whole, ids = np.vstack(arrays), np.array([8, 0, 5, 1], np.int32)
    assert_holds(joined, whole)
    assert_holds(views.subset_rows(joined, ids), whole[ids])
    assert_holds(
        views.join_columns("x", joined, on_disk(tmp_path / "b", random(9, 4))), np.hstack([whole, random(9, 4)])
    )


def test_conversion_in_steps_equals_conversion_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_VALUES_PER_STEP", 128)
    array = random(5, 3, 64)
    assert_holds(views.convert(on_disk(tmp_path / "a", array), "Q8_0"), quantize(array, "Q8_0"))
