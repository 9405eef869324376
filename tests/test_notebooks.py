"""Each notebook runs from docs/, as a user opens it. Their cells assert what their text claims."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests.hub import GRANITE

DOCS = Path(__file__).parents[1] / "docs"
SLOW = pytest.mark.slow
NOTEBOOKS = {
    "placement.ipynb": [SLOW],
    "pictures.ipynb": [SLOW],
    "kernels-and-traces.ipynb": [SLOW],
    "policy-and-drafter.ipynb": [SLOW],
    "first-generation.ipynb": [SLOW, pytest.mark.hub],
    "logit-lens.ipynb": [pytest.mark.hub],
    "lora.ipynb": [SLOW, pytest.mark.hub],
    "expert-ablation.ipynb": [SLOW, pytest.mark.hub(GRANITE)],
}


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name, marks in NOTEBOOKS.items()])
def test_a_notebook_runs_and_draws_its_plots(name, monkeypatch):
    if name == "placement.ipynb":
        monkeypatch.delenv("JAX_NUM_CPU_DEVICES")  # it must make its own devices
    notebook = nbformat.read(DOCS / name, as_version=4)
    stored = pictures(notebook)
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": DOCS}}).execute()
    assert pictures(notebook) == stored > 0


def test_every_notebook_is_run_and_none_stores_a_path_or_a_warning():
    assert {path.name for path in DOCS.glob("*.ipynb")} == set(NOTEBOOKS)
    for name in NOTEBOOKS:
        assert not re.search(r'[\s"\'(]/(home|Users|root|tmp|work|usr)/|"stderr"', (DOCS / name).read_text("utf-8"))
