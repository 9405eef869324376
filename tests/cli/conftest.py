import io
from typing import NamedTuple

import pytest

from strata_jax.cli.main import main
from tests.server.models import SHAPE_FLAGS, random_model, scripted_model


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(capsys, monkeypatch):
    def run(*words, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        return Outcome(main(list(map(str, words))), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def model(tiny_model):
    return random_model(tiny_model)


@pytest.fixture(scope="session")
def scripted_flags(tiny_model):
    return ["--model", scripted_model(tiny_model), *SHAPE_FLAGS]
