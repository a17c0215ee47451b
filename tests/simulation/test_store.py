import multiprocessing
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from scipy import stats

import pymc_multilevel as pmm
from pymc_multilevel.simulation.batch import Batch, Layout
from pymc_multilevel.simulation.fingerprint import Fingerprint
from support import deflection

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's 100% a #store?.sqlite"


def root(x):
    if x < 0:
        raise pmm.SimulationFailed("no real root")
    return x**0.5


def define(source, name="f"):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return scope[name]


def test_no_run_is_made_twice(path):
    first = pmm.ForwardModel(root, store=path)
    np.testing.assert_array_equal(first([4.0, -1.0, 4.0, 9.0]), [2, np.nan, 2, 3])
    np.testing.assert_array_equal(first([-1.0, 16.0]), [np.nan, 4])
    assert (first.runs, first.failures) == (4, 1)
    second = pmm.ForwardModel(root, store=str(path))
    np.testing.assert_array_equal(second([9.0, -1.0, 4.0, 16.0]), [3, np.nan, 2, 4])
    assert (second.runs, second.failures, second.stored_failures) == (1, 0, 1)  # the spot check
    table = pmm.Store(path).table()
    assert list(table) == ["x", "y", "failure", "seconds"]
    assert table["x"].tolist() == [4, -1, 9, 16]
    assert table["failure"].dropna().tolist() == ["no real root"]
    assert (table["seconds"] > 0).all()
    second.store.retry_failures()
    second([-1.0, 4.0])
    assert (second.runs, len(second.store.table())) == (2, 5)


def test_runs_made_afresh_go_past_the_store(path):
    rng = np.random.default_rng(1)
    forward = pmm.ForwardModel(lambda x: x + rng.random(), store=path)
    simulator, stored = forward.evaluator.simulator, forward([1.0, 2.0])
    batch = Batch(Layout(("x",), ((),), ((),), 1), [np.array([1.0, 2.0])])
    assert (simulator.run(batch, afresh=True) != stored).all()
    np.testing.assert_array_equal(simulator.run(batch), stored)
    assert (forward.runs, len(forward.store.table())) == (4, 2)


@pytest.mark.parametrize("vectorized", [False, True])
def test_ragged_text_and_several_outputs(path, vectorized):
    def simulator(a, t, label, n):
        return {"curve": (t.T * a).T, "total": np.char.str_len(label) + n}

    options = {"outputs": ["curve", "total"], "vectorized": vectorized}
    build = partial(pmm.ForwardModel, simulator, "(),(t),(),()->(t),()", **options)
    inputs = [2.0, 3.0], [np.array([1.0, 2.0]), np.array([5.0])], ["a", "'); --é"], 1
    np.testing.assert_equal(build(store=path)(*inputs), build()(*inputs))
    again = build(store=path)
    np.testing.assert_equal(again(*inputs), build()(*inputs))
    assert again(2.0, [1.0, 2.0], "a", 1)["curve"].tolist() == [2, 4]
    assert again.runs == 1
    table = again.store.table()
    assert table["label"].tolist() == ["a", "'); --é"]
    np.testing.assert_array_equal(table[["curve[0]", "curve[1]"]], [[2, 4], [15, np.nan]])


def test_a_trial_run_is_stored_and_not_repeated(path):
    for expected_runs in (2, 1):
        forward = pmm.ForwardModel(lambda x: x * np.arange(3), "()->(n)", store=path)
        assert forward([1.0, 2.0]).tolist() == [[0, 1, 2], [0, 2, 4]]
        assert forward.runs == expected_runs


def test_the_table_fits_a_surrogate(path):
    marginals = {"E": stats.uniform(1e10, 1e10), "F": stats.norm(3e4, 1e3)}
    forward, s = pmm.ForwardModel(deflection, "(),(),(s)->(s)", store=path), np.array([0.25, 0.5])
    forward(*[m.rvs(60, random_state=i) for i, m in enumerate(marginals.values())], s)
    table, exact = pmm.Store(path).table(), deflection(1.5e10, 3e4, s)
    chaos = pmm.fit_chaos(*pmm.Store(path).training_data(), list(marginals.values()))
    np.testing.assert_allclose(chaos(E=1.5e10, F=3e4), exact, rtol=1e-4)
    chaos = pmm.fit_chaos(table, table["y[1]"], marginals)
    np.testing.assert_allclose(chaos(E=1.5e10, F=3e4), exact[1], rtol=1e-4)


SOURCE = """
import functools, numpy as np
GAIN, TABLE, SETTINGS = 2.0, np.arange(9000.0), {"mesh": 10, "kinds": {"a", "b"}}
class Material:
    poisson = 0.3
    def __init__(self): self.density = 7800
    def weight(self): return self.density * 9.81
STEEL = Material()
@functools.lru_cache
def helper(x): return x + 100
def make(offset):
    def f(x, power=3):
        SETTINGS["x"] = x
        inner = sum(GAIN * v for v in (x, 17))
        return inner + helper(x) + TABLE.sum() + STEEL.weight() + offset + np.sin(x) ** power
    return f
f = make(0.25)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.0", "2.5"),
        ("STEEL =", "TABLE[4001] = 0; STEEL ="),
        ('"mesh": 10', '"mesh": 20'),
        ('"b"', '"c"'),
        ("0.3", "0.31"),
        ("7800", "2700"),
        ("9.81", "9.8"),
        ("100", "101"),
        ("power=3", "power=4"),
        ("17", "18"),
        ("np.sin", "np.cos"),
        ("+ offset", "- offset"),
        ("0.25", "0.5"),
    ],
)
def test_the_fingerprint_sees_each_change(old, new):
    assert str(Fingerprint(define(SOURCE))) != str(Fingerprint(define(SOURCE.replace(old, new))))


def test_the_fingerprint_ignores_comments_and_is_the_same_in_another_process():
    here = str(Fingerprint(define("# A note\n\n" + SOURCE.replace("= x\n", "= x  # another\n\n"))))
    job = SOURCE + "from pymc_multilevel.simulation.fingerprint import *\nprint(Fingerprint(f))"
    there = subprocess.run([sys.executable, "-c", job], capture_output=True, text=True, check=True)
    assert there.stdout.strip() == here


@pytest.mark.parametrize(
    "source",
    [
        "calls = []\ndef f(x): calls.append(x); return x",
        "calls = [0]\ndef f(x): calls[0] += 1; return x",
        "n = 0\ndef f(x):\n global n\n n += 1\n return x",
        "class F:\n def __init__(s): s.n = 0\n def __call__(s, x): s.n += 1; return x\nf = F()",
    ],
)
def test_a_count_of_calls_is_no_change(source):
    function = define(source)
    before = str(Fingerprint(function))
    function(1.0)
    assert str(Fingerprint(function)) == before


def test_the_fingerprint_follows_the_users_modules(tmp_path, monkeypatch):
    (tmp_path / "pmm_test_laws.py").write_text("K = 1\ndef law(x): return K * x")
    monkeypatch.syspath_prepend(tmp_path)
    direct = define("import pmm_test_laws as laws\ndef f(x): return laws.law(x)")
    late = define("def f(x):\n from pmm_test_laws import law\n return law(x)")
    before = [str(Fingerprint(f)) for f in (direct, late)]
    sys.modules.pop("pmm_test_laws").K = 2
    (tmp_path / "pmm_test_laws.py").write_text("K = 2.0\ndef law(x): return K * x")
    assert not {str(Fingerprint(f)) for f in (direct, late)} & set(before)


def test_a_constant_changed_while_in_use_is_followed_but_scratch_state_is_not(path):
    state = {"limit": 10.0}

    def clipped(x):
        state["last"] = x
        return min(state["last"], state["limit"])

    forward = pmm.ForwardModel(clipped, store=path)
    assert forward([20.0, 1.0]).tolist() == forward([20.0, 1.0]).tolist() == [10, 1]
    assert forward.runs == 2
    state["limit"] = 5.0  # a spot check of the last run would not notice
    assert forward([20.0, 1.0]).tolist() == [5, 1]
    assert [forward.store.table(n)["y"].tolist() for n in (1, 2)] == [[10, 1], [5, 1]]


def test_one_element_of_a_large_array_changed_while_in_use_is_followed(path):
    table = np.zeros(100_000)
    forward = pmm.ForwardModel(lambda x: x + table.sum(), store=path)
    assert forward(1.0) == 1
    table[77_777] = 2
    assert forward(1.0) == 3


def test_the_spot_check_catches_what_the_fingerprint_cannot(path, monkeypatch, caplog):
    def job(gain):
        monkeypatch.setenv("GAIN", str(gain))
        forward = pmm.ForwardModel(lambda x: x * float(os.environ["GAIN"]), store=path)
        assert forward([1.0, 2.0, 0.0]).tolist() == [gain, 2 * gain, 0]
        assert pmm.Store(path).table()["y"].max() == 2 * gain
        return forward.runs

    assert [job(2), job(2)] == [3, 1]
    assert not caplog.text
    assert [job(2.000001), job(2.000001), job(2)] == [3, 1, 2]
    assert "no longer gives the answer" in caplog.text
    assert pmm.Store(path).simulators()["runs"].tolist() == [3, 3]


def test_an_outage_does_not_set_the_runs_aside_but_a_new_shape_does(path, monkeypatch):
    def build():
        return pmm.ForwardModel(lambda x: [x] * int(os.environ["N"]), "()->(2)", store=path)

    monkeypatch.setenv("N", "2")
    build()([1.0, 2.0, 3.0])
    monkeypatch.delenv("N")
    forward = build()
    with pytest.raises(pmm.SimulatorError, match="was to check those in"):
        forward(1.0)
    monkeypatch.setenv("N", "2")
    assert (forward([1.0, 2.0, 3.0]).shape, forward.runs) == ((3, 2), 1)
    monkeypatch.setenv("N", "3")
    assert build().with_signature("()->(3)")(1.0).tolist() == [1, 1, 1]


def test_the_spot_check_keeps_within_bounds(path):
    seen = []

    def identity(x):
        seen.append(x)
        return x

    pmm.ForwardModel(identity, store=path)([1.0, 9.0])
    pmm.ForwardModel(identity, store=path, bounds={"x": (0, 5)})(1.0)
    assert seen == [1, 9, 1]


def test_a_label_stands_in_for_the_fingerprint(path):
    pmm.ForwardModel(lambda x: x + x, store=pmm.Store(path, "v1"))([1.0, 2.0, 3.0])
    tidied = pmm.ForwardModel(lambda x: 2 * x, store=pmm.Store(path, "v1"))
    assert (tidied([1.0, 2.0, 3.0]).tolist(), tidied.runs) == ([2, 4, 6], 1)


def test_runs_from_before_an_edit_can_be_claimed(path, caplog):
    pmm.ForwardModel(lambda x: x + x, store=path)([1.0, 2.0, 3.0])
    pmm.ForwardModel(lambda x: 2 * x, store=path)(1.0)
    label = pmm.Store(path).simulators()["label"][1]
    assert f"label={label!r}" in caplog.text
    tidied = pmm.ForwardModel(lambda x: 2 * x, store=pmm.Store(path, label))
    assert (tidied([1.0, 2.0, 3.0]).tolist(), tidied.runs) == ([2, 4, 6], 1)


def test_runs_before_a_bug_are_kept(path):
    forward = pmm.ForwardModel(lambda x: [5.0, 6.0][int(x)], store=path)
    with pytest.raises(pmm.SimulatorError, match="IndexError"):
        forward([0.0, 1.0, 2.0])
    assert forward.store.table()["y"].tolist() == [5, 6]


def test_a_file_that_is_not_a_store_is_left_alone(tmp_path):
    other = tmp_path / "other.db"
    with closing(sqlite3.connect(other)) as connection:
        connection.execute("CREATE TABLE runs (athlete, time)")
    for content in (b"x", b"beam,deflection\n" * 99, other.read_bytes()):
        other.write_bytes(content)
        with pytest.raises(ValueError, match="not a store"):
            pmm.ForwardModel(root, store=other)
        assert other.read_bytes() == content
    assert list(tmp_path.iterdir()) == [other]
    with pytest.raises(IsADirectoryError, match="is a folder"):
        pmm.ForwardModel(root, store=tmp_path)
    with pytest.raises(FileNotFoundError, match="no store"):
        pmm.Store(tmp_path / "missing").table()


def test_format_1_still_opens_and_a_later_one_is_refused(path):
    shutil.copy(Path(__file__).parent / "files" / "format-1.sqlite", path)
    table = pmm.Store(path).table()
    assert list(table)[:5] == ["x", "t[0]", "t[1]", "y[0]", "y[1]"]
    np.testing.assert_array_equal(table["y[1]"], [4, np.nan, 6])
    store = pmm.Store(path, "example")
    forward = pmm.ForwardModel(lambda x, t: root(x) * t, "(),(t)->(t)", store=store)
    assert forward([4.0, 9.0], [1.0, 2.0]).tolist() == [[2, 4], [3, 6]]
    assert forward.runs == 1
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(ValueError, match="Upgrade"):
        pmm.Store(path).table()


def test_a_store_deleted_while_in_use_starts_afresh(path):
    old = pmm.ForwardModel(root, store=path)
    old([1.0, 4.0])
    path.unlink()
    assert pmm.ForwardModel(root, store=path)(9.0) == 3
    assert old(16.0) == 4
    assert pmm.Store(path).table()["x"].tolist() == [9, 16]


def test_a_full_disk_is_an_error_that_loses_no_run(path):
    forward, x = pmm.ForwardModel(root, store=path), np.arange(300.0)
    with forward.store.database.connected() as connection:
        connection.execute("PRAGMA max_page_count = 9")
    with pytest.raises(OSError, match="disk is full"):
        forward(x)
    assert 0 < len(pmm.Store(path).table()) == forward.runs - 1
    connection.execute("PRAGMA max_page_count = 1000")
    np.testing.assert_array_equal(forward(x), x**0.5)
    assert len(pmm.Store(path).table()) == forward.runs == 300


def test_a_pickled_model_uses_the_same_store(path):
    forward = pmm.ForwardModel(define("def f(x): return -x"), store=path)
    forward([1.0, 2.0])
    copy = pickle.loads(cloudpickle.dumps(forward))
    assert (copy([2.0, 3.0]).tolist(), forward.runs) == ([-2, -3], 4)  # one is its spot check


def test_a_copy_in_a_spawned_chain_files_its_runs_with_the_original(path):
    source = "import dataclasses\n@dataclasses.dataclass\nclass F:\n k: float\n"
    forward = pmm.ForwardModel(
        define(source + " def __call__(s, x): return s.k * x\nf = F(2.0)"), store=path
    )
    forward(1.0)
    job = (
        "import pickle, sys, numpy as np\n"
        "from pymc_multilevel.simulation.batch import Batch, Layout\n"
        "simulator = pickle.load(sys.stdin.buffer)\n"
        "simulator.run(Batch(Layout(('x',), ((),), ((),), 1), [np.array([3.0])]))\n"
        "simulator.function.k = 5.0\n"
        "simulator.run(Batch(Layout(('x',), ((),), ((),), 1), [np.array([4.0])]))"
    )
    simulator = cloudpickle.dumps(forward.evaluator.simulator)
    subprocess.run([sys.executable, "-c", job], input=simulator, check=True, capture_output=True)
    assert forward.store.table()["y"].tolist() == [2, 6]
    assert forward.store.table(2)["y"].tolist() == [20]


@needs_fork
def test_processes_share_a_store_from_its_creation_on(path):
    def job(start):
        pmm.ForwardModel(root, store=path)(np.arange(start, start + 200.0))

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=job, args=(100 * i,)) for i in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    table = pmm.Store(path).table().sort_values("x")
    np.testing.assert_array_equal(table["y"], np.arange(500.0) ** 0.5)


@needs_fork
def test_kill_9_loses_no_finished_run(path, tmp_path):
    log, x = tmp_path / "log", np.arange(1.0, 400.0)

    def logged(x):
        with open(log, "a") as file:
            file.write(f"{x}\n")
        time.sleep(0.001)
        return 2 * x

    def started():
        return [float(word) for word in log.read_text().split()]

    pmm.ForwardModel(logged, store=path)(x[0])
    for delay in np.random.default_rng(1).uniform(0, 0.1, 8):
        stored = pmm.Store(path).table()["x"].tolist()
        log.write_text("")
        job = partial(pmm.ForwardModel(logged, store=path), x)
        process = multiprocessing.get_context("fork").Process(target=job)
        process.start()
        time.sleep(delay)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        # The first run is the spot check, and the last may have been under way.
        assert not set(started()[1:]) & set(stored)
        assert set(started()[:-1]) <= set(pmm.Store(path).table()["x"])
    np.testing.assert_array_equal(pmm.ForwardModel(logged, store=path)(x), 2 * x)
    assert Counter(pmm.Store(path).table()["x"]) == Counter(x)
