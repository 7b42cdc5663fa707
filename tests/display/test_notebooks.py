"""Every notebook under notebooks/ runs from top to bottom in a real kernel."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SHOWN = {
    "collectives": [r"gloo: \d+ passed", r"all results were right", r"image/png"],
    "quickstart": [r"rank 1 of 2 learned", r"\[30, 30\]", r"rank 1 on localhost raised ZeroDivisionError"],
    "sweep": [r"image/png", r"lowest final loss is 0\.0"],
    "interactive-ddp": [r"ranks 0-1  Sequential", r"200/200", r"image/png", r"ranks 0-1  200"],
    "finding-a-hang": [
        r"in all_reduce \(uneven",
        r"rank 1 in wait_for_checkpoint",
        r"rank 1 ended with batch 1",
        r"rank 0 is in batch 2",
        r"rank 1 on localhost has not entered all_reduce 3",
        r"hang_timeout",
    ],
}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.watchdog(400)
def test_a_notebook_runs(start_kernel, tmp_path, path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "store it without outputs"
    for folder in ("notebooks", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    kernel, ran = start_kernel(tmp_path / "notebooks"), []
    try:
        for cell in cells:
            must_raise = "raises-exception" in cell.metadata.get("tags", ())
            ran.append(kernel.run(cell.source, check=not must_raise))
            assert ran[-1].error or not must_raise, cell.source
    finally:
        kernel.close()
    shown = json.dumps([(cell.outputs, cell.error) for cell in ran])
    for pattern in SHOWN.get(path.stem, ()):
        assert re.search(pattern, shown)


def test_the_expected_notebooks_exist():
    assert SHOWN.keys() <= {path.stem for path in NOTEBOOKS}
