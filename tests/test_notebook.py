import sys
import tempfile
import types
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest

NOTEBOOK = Path(__file__).parents[1] / "examples" / "notebook.ipynb"


def code_cells():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_notebook_is_valid_and_stores_no_outputs():
    assert {len(cell.outputs) for cell in code_cells()} == {0}


@pytest.mark.slow
@pytest.mark.learning
def test_the_notebooks_agent_learns(tmp_path, monkeypatch, lenient):
    module = types.ModuleType("notebook_cells")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(plt, "show", lambda: plt.savefig(tmp_path / "curve.png"))
    plt.switch_backend("agg")
    for cell in code_cells():
        exec(compile(cell.source, cell.id, "exec"), vars(module))
    plt.close()
    assert (tmp_path / "curve.png").exists()
    assert 0 < module.result.gap < 0.1 * module.gaps.iloc[0].min()
