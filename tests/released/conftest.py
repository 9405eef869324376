import io
import runpy

import pytest

from strata_jax import Engine
from tests.released.forked import Outcome
from tests.released.models import LOAD, PROMPT, SIZES, edited_copy, follow_script


@pytest.fixture(scope="package")
def model(tiny_model):
    return tiny_model("tiny-qwen35moe", f32=True, **SIZES)


@pytest.fixture(scope="package")
def scripted_model(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("scripted") / "scripted.gguf"
    with edited_copy(model, path) as (values, arrays):
        follow_script(values, arrays)
    return path


@pytest.fixture(scope="package")
def engine(model):
    with Engine.load(model, **LOAD, reuse=False) as engine:
        yield engine


@pytest.fixture(scope="package")
def greedy(engine):
    """The reply that other ways of asking are compared with."""
    return engine.generate(PROMPT, max_new_tokens=12, ignore_eos=True)


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `python -m strata_jax` in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*words, typed=""):
        monkeypatch.setattr("sys.argv", ["strata-jax", *map(str, words)])
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("strata_jax", run_name="__main__")
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run
