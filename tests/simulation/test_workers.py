import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import cloudpickle
import numpy as np
import psutil
import pymc as pm
import pytest

import pymc_multilevel as pmm
from pymc_multilevel.simulation.processes import interrupt
from simulation.family import have_ended
from support import QUIET

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")


@pytest.fixture(scope="module")
def dask():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        yield executor


@pytest.fixture(params=["workers", "threads", "processes", "dask"])
def where(request):
    """Each way of making runs elsewhere, as keywords for a ForwardModel."""
    if request.param == "workers":
        yield {"workers": 2}
    elif request.param == "threads":
        with ThreadPoolExecutor(2) as executor:
            yield {"executor": executor}
    else:
        yield {"executor": request.getfixturevalue(request.param)}


@pytest.fixture
def build():
    """ForwardModel, for models whose workers end with the test."""
    models = []

    def build(*args, **options):
        models.append(pmm.ForwardModel(*args, **options))
        return models[-1]

    yield build
    for model in models:
        model.close()


def test_results_counts_and_errors_are_those_of_one_process(where, build, tmp_path):
    table = np.random.default_rng(1).normal(size=20_000)  # too bulky to go with every task

    def curve(a, t):
        if a < 0:
            raise pmm.SimulationFailed
        return np.sin(a * t) + table[int(a)]

    a, t = np.linspace(-2, 9, 41), [np.arange(1.0, 2 + i % 3) for i in range(41)]
    here = build(curve, "(),(t)->(t)")
    there = build(curve, "(),(t)->(t)", store=tmp_path / "runs.sqlite", **where)
    np.testing.assert_array_equal(there(a, t), here(a, t))
    assert (there.runs, there.failures, len(there.store.table())) == (41, here.failures, 41)
    with pytest.raises(pmm.SimulatorError, match=r"(?s)IndexError.*in curve") as raised:
        there([1.5, 1e6], [1.0])
    assert raised.value.inputs["a"] == 1e6
    table = table + 1
    np.testing.assert_array_equal(there(a, t), build(curve, here.signature)(a, t))


def test_a_vectorised_simulator_gets_one_call_per_worker(build):
    with ThreadPoolExecutor(3) as executor:
        forward = build(lambda x: x + len(x), vectorized=True, executor=executor)
        np.testing.assert_array_equal(forward(np.arange(30.0)), np.arange(30.0) + 10)


def test_cheap_runs_are_chunked(build):
    class Counting(ThreadPoolExecutor):
        tasks = 0

        def submit(self, *args):
            self.tasks += 1
            return super().submit(*args)

    with Counting(2) as executor:
        x = np.arange(5000.0)
        np.testing.assert_array_equal(build(lambda x: -x, executor=executor)(x), -x)
    assert executor.tasks < 250


def test_slow_runs_overlap_only_if_they_may(build, tmp_path):
    def company(x):
        mark = tmp_path / str(x)
        mark.touch()
        time.sleep(0.2)
        count = len(list(tmp_path.iterdir()))
        time.sleep(0.05)
        mark.unlink()
        return count

    with ThreadPoolExecutor(2) as executor:
        assert build(company, executor=executor)([1.0, 2.0]).max() == 1
        assert build(company, executor=executor, thread_safe=True)([1.0, 2.0]).max() == 2


def test_a_simulator_may_call_one_that_has_the_same_executor(build):
    with ThreadPoolExecutor(1) as executor:
        inner = build(lambda x: x + 1, executor=executor)
        assert build(lambda x: 2 * inner(x), executor=executor)([1.0, 2.0]).tolist() == [4, 6]
        assert build(lambda x: 2 * inner(x))(1.0) == 4


def test_workers_run_a_module_as_it_is_here(build, tmp_path, monkeypatch):
    (tmp_path / "pmm_test_spring.py").write_text("K = 1.0\ndef force(x): return K * x")
    monkeypatch.syspath_prepend(tmp_path)
    import pmm_test_spring

    forward = build(pmm_test_spring.force, workers=1)
    assert forward(2.0) == 2
    pmm_test_spring.K = 5.0
    assert forward(2.0) == 10


def test_idle_threads_in_workers_sleep_unless_the_user_says_otherwise(build, monkeypatch):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    monkeypatch.setenv("KMP_BLOCKTIME", "77")
    setting = build(lambda name: float(os.environ[name]), workers=1)
    assert setting(["OPENBLAS_THREAD_TIMEOUT", "KMP_BLOCKTIME"]).tolist() == [4, 77]


def test_the_spot_check_sees_a_new_shape_from_a_worker(build, tmp_path):
    size, options = tmp_path / "size", {"workers": 1, "store": tmp_path / "runs.sqlite"}

    def repeat(x):
        return [x] * int(size.read_text())

    size.write_text("2")
    build(repeat, "()->(2)", store=options["store"])(1.0)
    size.write_text("3")
    assert build(repeat, "()->(3)", **options)(1.0).tolist() == [1, 1, 1]


def test_a_child_forked_during_another_threads_run_can_make_runs(build):
    started, release = threading.Event(), threading.Event()
    slow = build(lambda x: started.set() or release.wait(30))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(slow, 1.0)
        started.wait(30)
        child = get_context("fork").Process(target=build(lambda x: x), args=(1.0,), daemon=True)
        child.start()
        child.join(20)
        release.set()
    assert child.exitcode == 0


def test_a_segfault_is_retried_and_then_an_error_with_nothing_lost(build, tmp_path):
    log, once = tmp_path / "log", tmp_path / "once"

    def fragile(x):
        if x == 99 or (x == 20 and not once.exists()):
            once.touch()
            faulthandler.disable()
            psutil.Process().rlimit(psutil.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        with open(log, "a") as file:
            file.write(f"{x}\n")
        return -x

    forward, x = build(fragile, workers=2, store=tmp_path / "runs.sqlite"), np.arange(40.0)
    np.testing.assert_array_equal(forward(x), -x)
    with pytest.raises(pmm.SimulatorError, match=r"(?s)lost its worker 3 times.*SIGSEGV.*x=99"):
        forward([50.0, 99.0, 51.0])
    assert forward(52.0) == -52
    finished = sorted(map(float, log.read_text().split()))
    assert sorted(forward.store.table()["x"]) == finished == [*x, 50, 51, 52]
    assert (forward.runs, forward.failures) == (43, 0)


def test_a_run_that_a_worker_cannot_write_is_written_here(build, tmp_path):
    def cramped(x):
        if x == 5:  # from here on this worker's files cannot grow
            psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (1, psutil.RLIM_INFINITY))
        return -x

    forward = build(cramped, workers=1, store=tmp_path / "runs.sqlite")
    with pytest.raises(OSError, match="disk is not full"):
        forward(np.arange(20.0))
    assert len(forward.store.table()) == forward.runs >= 6
    assert forward.store.table()["y"].tolist()[:6] == [0, -1, -2, -3, -4, -5]


def test_an_interrupt_reaches_the_threads_of_a_sampler(build, tmp_path):
    command = ["sh", "-c", "touch started; sleep 99", "{{x}}"]
    forward = build(pmm.Program(command, read=id, directory=tmp_path))
    with ThreadPoolExecutor(1) as sampler:
        chain = sampler.submit(forward, [1.0, 2.0])
        while not (list(tmp_path.glob("*/started")) or chain.done()):
            time.sleep(0.02)
        interrupt()
        assert isinstance(chain.exception(30), KeyboardInterrupt)


def test_a_dask_worker_may_be_killed_mid_batch(build, dask, tmp_path):
    once = tmp_path / "once"

    def doomed(x):
        if x == 10 and not once.exists():
            once.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        return -x

    forward, x = build(doomed, executor=dask, store=tmp_path / "runs.sqlite"), np.arange(30.0)
    np.testing.assert_array_equal(forward(x), -x)
    assert once.exists()
    assert sorted(forward.store.table()["x"]) == x.tolist()


def test_a_dask_client_closed_mid_batch_is_an_error(build, dask, tmp_path):
    client = type(dask)(dask.scheduler.address, set_as_default=False)
    forward = build(lambda x: (tmp_path / "started").touch() or time.sleep(1) or x, executor=client)
    with ThreadPoolExecutor(1) as sampler:
        chain = sampler.submit(forward, np.arange(50.0))
        while not ((tmp_path / "started").exists() or chain.done()):
            time.sleep(0.02)
        client.close()
        assert isinstance(chain.exception(30), pmm.SimulatorError)


def test_a_broken_or_closed_executor_is_an_error(build):
    executor = ProcessPoolExecutor(1, get_context("spawn"))
    with executor, pytest.raises(pmm.SimulatorError, match="takes no more runs"):
        build(lambda x: os._exit(1), executor=executor)([1.0, 2.0])
    with pytest.raises(pmm.SimulatorError, match="takes no more runs"):
        build(lambda x: x, executor=executor)(1.0)


def test_what_cannot_reach_the_workers_is_refused(build):
    lock = threading.Lock()
    with pytest.raises(pmm.SimulatorError, match="cannot be sent to workers"):
        build(lambda x: x + lock.locked(), workers=1)(1.0)
    for options, error in [
        ({"workers": 0}, ValueError),
        ({"workers": 2.5}, ValueError),
        ({"workers": 10**6}, ValueError),
        ({"executor": ThreadPoolExecutor}, TypeError),
        ({"workers": 2, "executor": object()}, ValueError),
    ]:
        with pytest.raises(error, match="Give"):
            build(lambda x: x, **options)


def _draws(forward, **options):
    with pm.Model():
        k = pm.Normal("k", 1.0, 0.3, shape=2)
        pm.Normal("y", forward(k), 0.5, observed=[1.0, 2.0])
        options |= {"compile_kwargs": {"mode": "FAST_COMPILE"}, "nuts_sampler": "pymc"}
        options["nuts"] = {"max_treedepth": 2, "early_max_treedepth": 2}
        idata = pm.sample(8, tune=8, chains=2, cores=2, random_seed=1, **options, **QUIET)
    return idata["posterior"]["k"].values


@pytest.fixture(scope="module")
def draws_of_one_process():
    return _draws(pmm.ForwardModel(lambda k: k**3, gradient="forward"), mp_ctx="fork")


def test_daemonic_chains_share_the_workers(where, build, draws_of_one_process, tmp_path):
    def cube(k):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return k**3

    forward = build(cube, gradient="forward", store=tmp_path / "runs.sqlite", **where)
    np.testing.assert_array_equal(_draws(forward, mp_ctx="fork"), draws_of_one_process)
    assert len(list(tmp_path.glob("*.pid"))) <= 2
    assert len(forward.store.table()) > 100


def test_a_copy_in_a_spawned_process_uses_the_owners_executor(build):
    job = (
        "import pickle, sys, numpy as np\n"
        "from pymc_multilevel.simulation.batch import Batch, Layout\n"
        "batch = Batch(Layout(('x',), ((),), ((),), 1), [np.zeros(1)])\n"
        "print(int(pickle.load(sys.stdin.buffer).run(batch)[0]))"
    )
    with ThreadPoolExecutor(1) as executor:
        forward = build(lambda x: os.getpid(), executor=executor)
        simulator = cloudpickle.dumps(forward.evaluator.simulator)
        reply = subprocess.run([sys.executable, "-c", job], input=simulator, capture_output=True)
    assert (reply.stdout, forward.runs) == (b"%d\n" % os.getpid(), 1)


@pytest.mark.parametrize(
    ("ending", "whom"), [("SIGINT", "group"), ("SIGINT", "job"), ("SIGKILL", "job")]
)
def test_no_process_outlives_the_job(tmp_path, ending, whom):
    job = (
        "import signal, numpy as np, pymc_multilevel as pmm\n"
        "from pymc_multilevel.simulation.batch import Batch, Layout\n"
        "from pymc_multilevel.simulation.simulator import Pool, Simulator\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "command = ['sh', '-c', 'sleep 99 & touch started; wait', '{{x}}']\n"
        "simulator = Simulator(pmm.Program(command, read=id, directory='.'), pool=Pool(2, None))\n"
        "simulator.run(Batch(Layout(('x',), ((),), ((),), 1), [np.arange(9.0)]))"
    )
    options = {"cwd": tmp_path, "stderr": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", job], **options) as process:
        while len(list(tmp_path.glob("*/started"))) < 2 and process.poll() is None:
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        (os.killpg if whom == "group" else os.kill)(process.pid, getattr(signal, ending))
        process.wait(30)
    assert len(family) >= 6
    assert have_ended([member.pid for member in family])
