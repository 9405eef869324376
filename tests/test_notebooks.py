"""Each notebook runs from docs/, as a user opens it. Their cells assert what their text claims."""

import re
from pathlib import Path

import jupyter_client
import nbclient
import nbformat
import pytest

from tests.hub import GRANITE

DOCS = Path(__file__).parents[1] / "docs"
SLOW = pytest.mark.slow
NOTEBOOKS = {
    "placement.ipynb": [SLOW],  # first, as it makes its devices before JAX starts
    "pictures.ipynb": [SLOW],
    "kernels-and-traces.ipynb": [SLOW],
    "policy-and-drafter.ipynb": [SLOW],
    "first-generation.ipynb": [SLOW, pytest.mark.hub],
    "logit-lens.ipynb": [pytest.mark.hub],
    "lora.ipynb": [SLOW, pytest.mark.hub],
    "expert-ablation.ipynb": [SLOW, pytest.mark.hub(GRANITE)],
}

FORGET_THE_LAST_NOTEBOOK = """
%reset -f
import gc, sys
sys.path = [folder for folder in sys.path if folder != ".."]
sys.modules.pop("experiments", None)
gc.collect()
gc.freeze()  # to spare the collector, as in conftest.py
del gc, sys
"""


@pytest.fixture(scope="module")
def kernel():
    """kernel(): started by the first call. Notebooks share its imports and programs, but no variables."""
    manager = jupyter_client.KernelManager()

    def started():
        if not manager.has_kernel:
            manager.start_kernel(cwd=DOCS)
        return manager

    yield started
    if manager.has_kernel:
        manager.shutdown_kernel()


def pictures(notebook):
    return sum("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name, marks in NOTEBOOKS.items()])
def test_a_notebook_runs_and_draws_its_plots(name, kernel, monkeypatch):
    if name == "placement.ipynb":
        monkeypatch.delenv("JAX_NUM_CPU_DEVICES")  # it must make its own devices
    notebook = nbformat.read(DOCS / name, as_version=4)
    stored = pictures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FORGET_THE_LAST_NOTEBOOK))
    client = nbclient.NotebookClient(notebook, km=kernel(), timeout=900)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    assert pictures(notebook) == stored > 0


def test_every_notebook_is_run_and_none_stores_a_path_or_a_warning():
    assert {path.name for path in DOCS.glob("*.ipynb")} == set(NOTEBOOKS)
    for name in NOTEBOOKS:
        assert not re.search(r'[\s"\'(]/(home|Users|root|tmp|work|usr)/|"stderr"', (DOCS / name).read_text("utf-8"))
