"""The example notebook, executed by a real kernel with its real models."""

import csv
import os
import sysconfig
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "docs/examples/csv-to-comparison.ipynb"


def test_the_notebook_stores_no_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not [cell.source for cell in cells if cell.get("outputs")]


@pytest.mark.slow
def test_the_notebook_leads_from_a_csv_to_a_comparison(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # ignore the user's kernels and history
        monkeypatch.setenv(variable, str(tmp_path / ".jupyter"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.ip = "127.0.0.1"
    client.execute(cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    values = [output.data["text/plain"] for output in outputs if "data" in output]
    assert "['positive', 'negative']" in values
    with (tmp_path / "comparison/summary.csv").open() as file:
        accuracy = {row["strategy"]: float(row["accuracy_mean"]) for row in csv.DictReader(file)}
    assert accuracy["fedridge"] > 0.7  # chance is 0.5
    assert accuracy["local"] < accuracy["fedridge"]
