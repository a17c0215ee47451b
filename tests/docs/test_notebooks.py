"""The saved notebooks are complete and tidy. ``docs/notebooks/run.py`` executes them."""

import json
import re
from pathlib import Path

import pytest

import pymc_multilevel as pmm

FOLDER = Path(__file__).parents[2] / "docs" / "notebooks"
NAMES = re.search(r":hidden:(.*)```", (FOLDER / "index.md").read_text(), re.DOTALL)[1].split()


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_ran_in_order_and_uses_public_names(name):
    text = (FOLDER / f"{name}.ipynb").read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert cells[-1]["outputs"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [x for x in outputs if x["output_type"] == "error" or x.get("name") == "stderr"]
    code = "".join(line for cell in cells for line in cell["source"])
    assert set(re.findall(r"pmm\.(\w+)", code)) <= set(pmm.__all__)
    assert "az." in code
    assert "site-packages" not in text
    assert len(text) < 300_000
