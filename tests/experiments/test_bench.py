"""The benchmark's own logic, at small sizes. No time is judged."""

import contextlib
import fcntl
import json
import threading

import pytest

from strata_jax import StrataError
from strata_jax.cli.main import main
from strata_jax.runners import bench, bench_cases
from tests.checkpoint.files import SMALL
from tests.engine.support import HAS_GPU


def can_lock(path, kind):
    with path.open() as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        return True
    return False


def test_benchmarks_load_together_and_measure_alone(tmp_path):
    path, measuring, done = tmp_path / "turns", [], threading.Semaphore(0)
    first, second = bench.Turns(path), bench.Turns(path)
    assert can_lock(path, fcntl.LOCK_SH) and not can_lock(path, fcntl.LOCK_EX)

    def measure(turns):
        with contextlib.closing(turns):
            turns.wait_until_alone()
            measuring.append(not can_lock(path, fcntl.LOCK_SH))
        done.release()

    for turns in (first, second):
        threading.Thread(target=measure, args=[turns], daemon=True).start()
    assert done.acquire(timeout=60) and done.acquire(timeout=60)
    assert measuring == [True, True]


def test_a_lock_file_that_cannot_be_made_is_named(tmp_path):
    with pytest.raises(StrataError, match=r"absent/turns for --turns: No such"):
        bench.Turns(tmp_path / "absent" / "turns")


@pytest.fixture
def model(tiny_model):
    """On a GPU it keeps the preset's sizes, as the kernels take no smaller ones."""
    if HAS_GPU:
        return tiny_model("tiny-qwen35moe", layers=2)
    return tiny_model("tiny-qwen35moe", f32=True, **SMALL | {"layers": 2, "vocab": 1024, "experts": 16, "used": 4})


@pytest.mark.slow
def test_cases_with_the_same_options_share_an_engine(model, tmp_path, monkeypatch):
    monkeypatch.setattr(bench_cases.Runner.generate, "__defaults__", (12,))
    loads = []
    monkeypatch.setattr(bench, "load", lambda *given, real=bench.load: loads.append(given) or real(*given))
    words = ["bench", "--model", model, "--out", tmp_path / "out.json", "--repeats", 1]
    words += ["--cases", "small-card-speed,small-card-widths,hash", "--prompt-tokens", 40]
    words += ["--load", "max_context=256,prefill=64,expert_cache=16,spec_adapt=true"]
    assert main(list(map(str, words))) == 0
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert len(loads) == 2 and len({each["hash"] for each in cases.values()}) == 1
    rows = [cases["small-card-widths"][f"width {n}: rows at 40, temperature 1"]["median"] for n in (1, 2, 3, 4)]
    assert rows[0] == 1 < rows[1] <= 2 < rows[3] <= 4
