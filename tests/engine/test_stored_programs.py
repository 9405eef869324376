"""A program's lowered text is used again exactly when nothing that it follows from has changed."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest

from pallas_kernels import matmul
from pallas_kernels.invariance import invariant
from pallas_kernels.rows import Rows
from strata_jax.model import patches
from strata_jax.runtime.stored_programs import stored

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def start(tmp_path):
    """start(*arguments) is a new process's first call. It gives the result, and whether the function was traced."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))

    def run(*arguments, identity="scale", factor=2, callback=False):
        traces = []

        def scale(x, *others, factor):
            traces.append(x)
            return {"scaled": factor * (jax.pure_callback(np.asarray, x, x) if callback else x), "others": others[:1]}

        program = jax.jit(stored(scale, identity, jax.devices()[0]), static_argnames="factor")
        return program(*arguments, factor=factor), bool(traces)

    return run


def test_the_second_start_traces_nothing_and_gives_the_same_tree(start):
    rows = Rows.of(8, *np.array([[0], [3], [5], [5]], np.int32), chunk=True)
    (first, was_traced), (second, is_traced) = start(X, rows, X), start(X + 1, rows, X)
    assert (was_traced, is_traced) == (True, False)
    assert (first["scaled"].tolist(), second["scaled"].tolist()) == ([0, 2, 4, 6], [2, 4, 6, 8])
    assert jax.tree.structure(second["others"]) == jax.tree.structure((rows,))
    np.testing.assert_array_equal(second["others"][0].position, rows.position)


@pytest.mark.parametrize("change", ["shape", "type", "static", "identity", "context", "precision", "global", "source"])
def test_any_change_makes_another(start, change, monkeypatch):
    start(X)
    if change == "global":
        monkeypatch.setattr(matmul, "_REFERENCE_STRIPS", 1)
    if change == "source":
        monkeypatch.setattr(patches, "_source_digest", functools.partial(bytes, 32))
    x, options = {"shape": X[:2], "type": X.astype(np.int32)}.get(change, X), {}
    options |= {"static": {"factor": 3}, "identity": {"identity": "other"}}.get(change, {})
    with invariant(change == "context"), jax.default_matmul_precision("highest" if change == "precision" else None):
        assert [start(x, **options)[1] for _ in range(2)] == [True, False]


def test_logging_the_compilations_changes_nothing(start):
    start(X)
    with jax.log_compiles():
        assert not start(X)[1]


def test_the_same_code_in_another_install_changes_nothing(start, tmp_path, monkeypatch):
    start(X)
    monkeypatch.setattr(patches, "_SOURCES", [tmp_path / "elsewhere.py"])
    monkeypatch.setattr(patches, "_AS_IMPORTED", patches._times_of_change())
    assert not start(X)[1]


class UsersOwn(NamedTuple):
    value: np.ndarray


@pytest.mark.parametrize("foreign", ["a patch", "a class", "a function", "a callback", "a file edited meanwhile"])
def test_what_is_not_ours_is_traced_every_time(start, foreign, monkeypatch):
    if foreign == "a patch":
        monkeypatch.setattr(matmul, "to_half", functools.wraps(matmul.to_half)(lambda x: x))
    if foreign == "a file edited meanwhile":
        monkeypatch.setattr(patches, "_AS_IMPORTED", [])
    arguments = (X, UsersOwn(X)) if foreign == "a class" else (X,)
    options = {"identity": start if foreign == "a function" else "scale", "callback": foreign == "a callback"}
    for result, is_traced in (start(*arguments, **options) for _ in range(2)):
        assert is_traced and result["scaled"].tolist() == [0, 2, 4, 6]


def test_a_damaged_entry_is_made_again(start, tmp_path, caplog):
    start(X)
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [start(X)[1] for _ in range(2)] == [True, False]
    assert f"{entry} is damaged" in caplog.text
