import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_multilevel as pmm
from pymc_multilevel.simulation.deck import Formats
from simulation.family import have_ended
from support import value_and_gradient

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the programs are POSIX tools")


def printed(folder):
    return float((folder / "stdout.txt").read_text())


def echo(template, **options):
    """A program that prints its input file."""
    options = {"read": printed, "templates": {"in.txt": template}} | options
    return pmm.Program(["cat", "in.txt"], **options)


@settings(derandomize=True, deadline=None)
@given(st.floats(allow_nan=False), st.sampled_from([None, ".3e", "%.2f", "{:.9g}"]))
def test_a_number_reads_back_as_its_rounded_value(x, spelling):
    formats = Formats(spelling)
    seen = float(formats.fill("{{x}}", {"x": np.float64(x)}))
    assert seen == (x if spelling is None else formats.rounded("x", np.array(x)))


def test_a_run_gets_its_files_and_leaves_nothing(tmp_path):
    source, runs = tmp_path / 'it\'s a "model"', tmp_path / "my runs"
    (source / "tables").mkdir(parents=True)
    (source / "tables" / "gain").write_text("3")
    (source / "deck").write_bytes(b"$ caf\xe9 {a} 100%\r\n{{ E }}|{{s}}|{{s[1]}}|{{m}}|{{n}}\r\n")
    (source / "solve").write_text("#!/bin/sh\ncat deck tables/gain > out\n")
    (source / "solve").chmod(0o555)
    program = pmm.Program(
        ["./solve"],
        templates=[source / "deck"],
        files=[source / "solve", source / "tables"],
        read=lambda folder: (folder / "out").read_bytes(),
        directory=runs,
    )
    before = Path.cwd()
    text = program(0.1 + 0.2, np.array([1.0, 2.5]), m=np.eye(2), n=7)
    numbers = b"0.30000000000000004|1.0 2.5|2.5|1.0 0.0\n0.0 1.0|7"
    assert text == b"$ caf\xe9 {a} 100%\r\n" + numbers + b"\r\n3"
    assert list(runs.iterdir()) == []
    assert Path.cwd() == before


@pytest.mark.parametrize("label", ["a b", 'it\'s "x"; echo $HOME `id` *', "{{label}} \\1 \\n é"])
def test_text_stays_text(label):
    program = pmm.Program(
        ["printf", "%s", "{{label}}"],
        templates={"sub/in": "{{label}}"},
        read=lambda folder: [(folder / name).read_text() for name in ("stdout.txt", "sub/in")],
    )
    assert program(label) == [label, label]


def test_the_reader_may_take_inputs_and_the_order_may_be_given():
    program = echo("{{a}}", read=lambda folder, t: printed(folder) * t, inputs=["t", "a"])
    forward = pmm.ForwardModel(program, "(t),()->(t)")
    assert forward.names == ("t", "a")
    assert forward([1.0, 2.0], [3.0, 5.0]).tolist() == [[3, 6], [5, 10]]


def test_a_failed_run_keeps_its_folder_and_stderr(tmp_path, caplog):
    script = 'case $1 in 1.0) echo 5 > out;; 2.0) echo "mesh is torn" >&2; exit 3;; esac'
    program = pmm.Program(
        ["sh", "-c", script, "solver", "{{x}}"],
        read=lambda folder: np.loadtxt(folder / "out"),
        directory=tmp_path,
    )
    forward = pmm.ForwardModel(program)
    np.testing.assert_array_equal(forward([2.0, 1.0, 3.0]), [np.nan, 5, np.nan])
    assert (forward.runs, forward.failures) == (3, 2)
    assert sorted(p.read_text() for p in tmp_path.glob("*/stderr.txt")) == ["", "mesh is torn\n"]
    assert "status 3" in caplog.text
    assert "mesh is torn" in caplog.text


def test_a_failed_run_is_tried_again(tmp_path):
    script = 'echo >> "$LOG"; test $(wc -l < "$LOG") -ge 3 && echo $1'
    command, options = ["sh", "-c", script, "solver", "{{x}}"], {"directory": tmp_path}
    for retries, expected in [(1, np.nan), (2, 4.0)]:
        env = {"LOG": tmp_path / f"log{retries}"}
        program = pmm.Program(command, read=printed, retries=retries, env=env, **options)
        np.testing.assert_equal(pmm.ForwardModel(program)(4.0), expected)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_program_that_never_succeeds_is_an_error(tmp_path, wrapped):
    script = 'test -e "$LICENCE" || { echo "no licence" >&2; exit 1; }; echo $1'
    program = pmm.Program(
        ["sh", "-c", script, "solver", "{{x}}"],
        read=printed,
        directory=tmp_path,
        env={"LICENCE": tmp_path / "licence"},
    )
    if wrapped:
        forward = pmm.ForwardModel(lambda x: program(x))
    else:
        forward = pmm.ForwardModel(program, store=tmp_path / "runs.sqlite")
    with pytest.raises(pmm.SimulatorError, match=r"(?s)failed in all 12 runs.*no licence"):
        forward(np.arange(12.0))
    (tmp_path / "licence").touch()
    assert forward([3.0, 4.0]).tolist() == [3, 4]
    if not wrapped:  # a later outage costs the stored runs nothing
        (tmp_path / "licence").unlink()
        later = pmm.ForwardModel(program, store=forward.store)
        with pytest.raises(pmm.SimulatorError, match="no licence"):
            later(np.arange(12.0))
        (tmp_path / "licence").touch()
        before = later.runs
        assert (later([3.0, 4.0]).tolist(), later.runs - before) == ([3, 4], 1)


def test_a_bug_in_the_reader_stops_the_job(tmp_path):
    forward = pmm.ForwardModel(echo("x = {{x}}", directory=tmp_path))
    with pytest.raises(pmm.SimulatorError, match=r"(?s)`read` raised ValueError.*folder is kept"):
        forward(1.0)
    assert len(list(tmp_path.iterdir())) == 1


#: Starts a child, a grandchild without a parent, and a child in a session of its own.
FAMILY = """
sleep 99 & echo $! >> "$PIDS"
(sleep 99 & echo $! >> "$PIDS")
setsid sleep 99 & echo $! >> "$PIDS"
echo $$ >> "$PIDS"; wait
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs setsid")
def test_a_time_out_ends_the_whole_tree_and_is_not_stored(tmp_path):
    pids = tmp_path / "pids"
    program = pmm.Program(
        ["sh", "-c", FAMILY, "{{x}}"],
        read=printed,
        timeout=1,
        env={"PIDS": pids},
        directory=tmp_path,
    )
    forward = pmm.ForwardModel(program, store=tmp_path / "runs.sqlite")
    assert np.isnan(forward(1.0))
    assert len(pids.read_text().split()) == 4
    assert have_ended(list(map(int, pids.read_text().split())))
    assert forward.failures == 1
    assert forward.store.table().empty


def test_a_program_killed_from_outside_is_not_stored_but_its_own_crash_is(tmp_path):
    command = ["sh", "-c", "ulimit -c 0; kill -$1 $$", "solver", "{{signal}}"]
    program = pmm.Program(command, read=printed, directory=tmp_path)
    forward = pmm.ForwardModel(program, store=tmp_path / "runs.sqlite")
    assert np.isnan(forward(["KILL", "SEGV"])).all()
    assert forward.store.table()["signal"].tolist() == ["SEGV"]


@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_a_program_ends_with_the_job(tmp_path, ending):
    job = (
        "import signal, sys, pymc_multilevel as pmm\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "script = 'sleep 99 & echo $! $$ > \"$1\"; wait'\n"
        "pmm.Program(['sh', '-c', script, 'sh', '{{path}}'], read=id, directory='.')(sys.argv[1])"
    )
    pids = tmp_path / "pids"
    os.mkfifo(pids)
    command = [sys.executable, "-c", job, str(pids)]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        family = list(map(int, pids.read_text().split()))
        time.sleep(0.2)
        process.send_signal(getattr(signal, ending))
    assert len(family) == 2
    assert have_ended(family)


@pytest.mark.parametrize(
    ("spelling", "options", "tolerance"),
    [
        (None, {}, 1e-6),
        (".5e", {}, 1e-3),
        (".5e", {"gradient": "forward"}, 1e-3),
        (".2f", {}, 2e-2),
        ({"a": "8.3f"}, {}, 2e-3),
    ],
)
def test_differences_respect_the_format(spelling, options, tolerance):
    def read(folder):
        a, b = map(float, (folder / "stdout.txt").read_text().split())
        return a**2 * np.exp(b)

    forward = pmm.ForwardModel(echo("{{a}} {{b}}", read=read, format=spelling), **options)
    a, b = np.array([1.23456789]), np.array([-0.7654321])
    _, slope_a, slope_b = value_and_gradient(forward, a, b)(a, b)
    np.testing.assert_allclose(slope_a, 2 * a * np.exp(b), rtol=tolerance)
    np.testing.assert_allclose(slope_b, a**2 * np.exp(b), rtol=tolerance)


def test_a_number_may_not_overflow_its_columns():
    assert echo("{{x}}", format="6.2f")(123.456) == 123.46
    with pytest.raises(pmm.SimulatorError, match="wider than its format"):
        pmm.ForwardModel(echo("{{x}}", format="6.2f"))(1234.5)


def test_a_changed_template_or_file_gets_no_stale_runs(tmp_path):
    template, table, path = (tmp_path / name for name in ("deck", "table", "runs.sqlite"))
    template.write_text("{{x}} 1 ")
    table.write_text("10")

    def build(**options):
        program = pmm.Program(
            ["cat", "deck", "table"],
            templates=[template],
            files=[table],
            read=lambda folder: np.loadtxt(folder / "stdout.txt").sum(),
            **options,
        )
        return pmm.ForwardModel(program, store=path)

    forward, x = build(), [1.0, 2.0, 3.0]
    assert forward(x).tolist() == [12, 13, 14]
    template.write_text("{{x}} 2.0 ")
    assert forward(x).tolist() == [13, 14, 15]
    table.write_text("20.0")
    assert forward(x).tolist() == [23, 24, 25]
    patient = build(timeout=1000, retries=2)
    assert (patient(x).tolist(), patient.runs) == ([23, 24, 25], 1)
    assert pmm.Store(path).simulators()["runs"].tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("command", "options", "error", "message"),
    [
        ("cat {{x}}", {}, TypeError, "give a list"),
        (["no such solver", "{{x}}"], {}, FileNotFoundError, "no executable"),
        (["cat"], {}, ValueError, "no inputs"),
        (["cat", "{{x:.3e}}"], {}, ValueError, "has a format"),
        (["cat", "{{lambda}}"], {}, ValueError, "names that Python allows"),
        (["cat"], {"templates": {"../in": "{{x}}"}}, ValueError, "in the run's folder"),
        (["cat", "{{x}}"], {"files": ["no such file"]}, FileNotFoundError, "does not exist"),
        (["cat", "{{x}}"], {"format": "d"}, ValueError, "Cannot write numbers"),
        (["cat", "{{x}}"], {"format": {"X": ".3e"}}, ValueError, "Did you mean 'x'"),
        (["cat", "{{x}}"], {"inputs": ["y"]}, ValueError, "placeholders are"),
        (["cat", "{{x}}"], {"files": ["."], "directory": "runs"}, ValueError, "each run copies"),
        (["cat", "{{x}}"], {"timeout": 0}, ValueError, "above 0"),
        (["cat", "{{x}}"], {"retries": -1}, ValueError, "whole number"),
    ],
)
def test_a_wrong_set_up_is_refused(command, options, error, message):
    with pytest.raises(error, match=message):
        pmm.Program(command, read=printed, **options)
