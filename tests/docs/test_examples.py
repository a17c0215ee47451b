"""Every Python block of the README and the manual runs, page by page, from top to bottom."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest

from umbridge_server import serving

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FENCE = re.compile(r"^( *)```(.*)\n((?s:.*?))^\1```$", re.MULTILINE)


def script_of(page):
    """The page's Python blocks on their own lines, so that a traceback points into the page."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCE.finditer(text):
        if block[2] == "python":
            script += "\n" * (text.count("\n", 0, block.start(3)) - script.count("\n")) + block[3]
    return script


def name_of(page):
    return str(page.relative_to(ROOT))


def with_a_local_server(script, stack):
    pytest.importorskip("umbridge")
    server = stack.enter_context(serving())
    script, count = re.subn(r'UMBridge\("\S+", "\w+"', f'UMBridge("{server.url}", "plain"', script)
    assert count == script.count("UMBridge("), "an example would reach a server that is not ours"
    return script


def local_cluster_as_slurm(stack):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    stack.enter_context(cluster).scale = lambda jobs: None
    stack.callback(delattr, cluster, "scale")  # closing scales to zero, and needs the real one
    return SimpleNamespace(SLURMCluster=lambda **_: cluster)


# PyMC's own NUTS overflows on a wild step early in tuning, and rejects that step.
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:pymc.step_methods.hmc.quadpotential")
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=name_of)
def test_the_examples_run(page, tmp_path, monkeypatch):
    script = script_of(page)
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with ExitStack() as stack:
        stack.callback(plt.close, "all")
        if "UMBridge(" in script:
            script = with_a_local_server(script, stack)
        if "dask_jobqueue" in script:
            monkeypatch.setitem(sys.modules, "dask_jobqueue", local_cluster_as_slurm(stack))
        exec(compile(script, page, "exec"), {"__name__": "__main__"})
    for figure in re.findall(r'savefig\("(.+?)"', script):
        assert plt.imread(figure).std() > 0


def test_no_python_escapes_under_another_label():
    labels = {block[2] for page in PAGES for block in FENCE.finditer(page.read_text("utf-8"))}
    assert "python" in labels
    assert labels <= {"python", "console", "sh", "text", "{toctree}", "{eval-rst}"}
