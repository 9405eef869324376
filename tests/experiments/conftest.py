import pytest

from strata_jax.runners.parity.runs import Worker
from tests.experiments.models import SHAPE, moe_model


@pytest.fixture
def moe(tiny_model):
    return str(moe_model(tiny_model))


@pytest.fixture
def shape():
    return dict(SHAPE)


@pytest.fixture
def one_process(monkeypatch):
    """A child would trace every program again, and could not be given a fault."""
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments: function(*arguments))


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "questions.txt").write_text("why?\n\nhow?\n")
    return str(tmp_path / "questions.txt")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("The tide comes in twice a day, and goes out twice.")
    return str(tmp_path / "text.txt")


@pytest.fixture
def report(tmp_path):
    """report(): the cells of report.md's tables, by the first cell of the first row that has it."""

    def read():
        lines = (tmp_path / "report.md").read_text().splitlines()
        rows = [line[2:-2].split(" | ") for line in lines if line.startswith("| ")]
        return {row[0]: row[1:] for row in reversed(rows)}

    return read
