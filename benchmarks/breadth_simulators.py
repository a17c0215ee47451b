"""Whole jobs with simulators, stores and surrogates, beside a peer. Linux only.

python benchmarks/breadth_simulators.py [words of the labels]
"""

import contextlib
import os
import pickle
import socket
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from fresh import Contest, compare

DOSES = np.array([0.2, 0.5, 1.0, 2.0, 5.0])


def response(top, half, dose):
    return top * dose / (half + dose)


def responses(top, half, dose):
    return response(top[:, None], half[:, None], dose)


def inputs(size):
    return np.random.default_rng(1).lognormal(0, 0.3, (2, size))


def wrapped(function=response, **options):
    import pymc_multilevel as pmm

    return pmm.ForwardModel(function, "(),(),(d)->(d)", **options)


def call(size):
    wrapped()(*inputs(size), DOSES)


def call_peer(size):
    """np.vectorize."""
    np.vectorize(response, signature="(),(),(d)->(d)")(*inputs(size), DOSES)


def gradient_error(size):
    wrapped().gradient_error(*inputs(size), DOSES, wrt=["top", "half"])


def sample(size, predict=None, likelihood=None):
    """A short chain with the default sampler, on two unknowns per experiment."""
    import pymc as pm

    data = np.random.default_rng(2).normal(responses(*inputs(size), DOSES), 0.05)
    with pm.Model():
        top, half = (pm.LogNormal(name, 0, 0.3, shape=size) for name in ("top", "half"))
        if predict:
            pm.Normal("y", predict(top, half), 0.05, observed=data)
        else:
            pm.Potential("y", likelihood(data)(pm.math.concatenate([top, half])))
        options = {"progressbar": False, "compute_convergence_checks": False}
        pm.sample(100, tune=100, chains=1, random_seed=1, **options)


def sample_python(size):
    sample(size, lambda *x: wrapped(responses, vectorized=True)(*x, DOSES))


def sample_how_to(size):
    """PyMC's black-box how-to."""
    import pytensor.tensor as pt
    from pytensor.graph import Apply, Op
    from scipy.optimize import approx_fprime

    class Likelihood(Op):
        def __init__(self, data, gradient=False):
            self.data, self.gradient = data, gradient

        def loglike(self, x):
            return -0.5 * np.sum((responses(*x.reshape(2, -1), DOSES) - self.data) ** 2) / 0.05**2

        def make_node(self, x):
            return Apply(self, [x], [x.type() if self.gradient else pt.dscalar()])

        def perform(self, node, inputs, outputs):
            (x,) = inputs
            result = approx_fprime(x, self.loglike, 1e-7) if self.gradient else self.loglike(x)
            outputs[0][0] = np.asarray(result)

        def grad(self, inputs, cotangents):
            return [cotangents[0] * Likelihood(self.data, gradient=True)(*inputs)]

    sample(size, likelihood=Likelihood)


def sample_native(size):
    """The formula in PyTensor."""
    sample(size, lambda *x: responses(*x, DOSES))


def sample_njit(size):
    import numba

    sample(size, lambda *x: wrapped(numba.njit(response))(*x, DOSES))


def sample_chaos(size):
    from scipy import stats

    import pymc_multilevel as pmm

    options = {"max_runs": 128, "fixed": {"dose": DOSES}, "random_seed": 1}
    sample(size, pmm.fit_chaos(wrapped(), [stats.lognorm(0.3)] * 2, **options))


def stored(size):
    """Make the runs on two workers, and then ask for them again."""
    with tempfile.TemporaryDirectory() as folder:
        forward = wrapped(workers=2, store=Path(folder, "runs.sqlite"))
        for _ in range(2):
            forward(*inputs(size), DOSES)
        forward.close()


def stored_peer(size):
    """joblib's Parallel and Memory."""
    import joblib

    with tempfile.TemporaryDirectory() as folder:
        cached = joblib.delayed(joblib.Memory(folder, verbose=0).cache(response))
        for _ in range(2):
            joblib.Parallel(2)(cached(*x, DOSES) for x in inputs(size).T)


def table(size):
    with tempfile.TemporaryDirectory() as folder:
        forward = wrapped(responses, vectorized=True, store=Path(folder, "runs.sqlite"))
        forward(*inputs(size), DOSES)
        forward.store.table()
        forward.close()


def table_peer(size):
    """pandas' to_sql and read_sql, with no index."""
    import pandas as pd

    x = inputs(size)
    frame = pd.DataFrame(np.c_[x.T, np.tile(DOSES, (size, 1)), responses(*x, DOSES)])
    with tempfile.TemporaryDirectory() as folder:
        connection = sqlite3.connect(Path(folder, "runs.sqlite"))
        frame.to_sql("runs", connection)
        pd.read_sql("SELECT * FROM runs", connection)
        connection.close()


def dask_client():
    from distributed import Client

    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    return Client(n_workers=2, threads_per_worker=1, **options)


def dask(size):
    with dask_client() as client:
        wrapped(executor=client)(*inputs(size), DOSES)


def dask_peer(size):
    """Client.map."""
    with dask_client() as client:
        client.gather(client.map(response, *inputs(size).tolist(), dose=DOSES))


def program(size):
    import pymc_multilevel as pmm

    def read(folder):
        return float((folder / "stdout.txt").read_text())

    solver = pmm.Program(["cat", "deck"], templates={"deck": "{{x}}"}, read=read)
    pmm.ForwardModel(solver)(inputs(size)[0])


def program_peer(size):
    """A loop over subprocess.run."""
    for x in inputs(size)[0]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "deck").write_text(str(x))
            float(subprocess.run(["cat", "deck"], cwd=folder, capture_output=True).stdout)


# serve_models would listen on every interface, so it is handed a socket on loopback.
SERVER = """
import socket, sys, umbridge
from aiohttp import web
class Model(umbridge.Model):
    def get_input_sizes(self, config): return [2]
    def get_output_sizes(self, config): return [1]
    def supports_evaluate(self): return True
    def __call__(self, x, config): return [[x[0][0] / (1 + x[0][1])]]
run_app = web.run_app
web.run_app = lambda app, port: run_app(app, sock=socket.socket(fileno=int(sys.argv[1])))
umbridge.serve_models([Model("forward")])
"""


@contextlib.contextmanager
def server():
    os.environ["no_proxy"] = "127.0.0.1"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", SERVER, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


def served(size):
    import pymc_multilevel as pmm

    with server() as url:
        pmm.ForwardModel(pmm.UMBridge(url))(inputs(size).T)


def served_peer(size):
    """A loop over UM-Bridge's client."""
    import umbridge

    with server() as url:
        model = umbridge.HTTPModel(url, "forward")
        for x in inputs(size).T.tolist():
            model([x])


#: The ranges of the inputs of the piston function (Ben-Ari and Steinberg 2007).
PISTON = np.array(
    [(30, 60), (0.005, 0.02), (0.002, 0.01), (1e3, 5e3), (9e4, 11e4), (290, 296), (340, 360)]
)


def piston(runs):
    x = np.random.default_rng(runs).uniform(*PISTON.T, (runs, len(PISTON)))
    mass, area, volume, spring, pressure, ambient, gas = x.T
    force = pressure * area + 19.62 * mass - spring * volume / area
    energy = pressure * volume * ambient / gas
    final = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * energy) - force)
    return x, 2 * np.pi * np.sqrt(mass / (spring + area**2 * energy / final**2))


def fit(size):
    from scipy import stats

    import pymc_multilevel as pmm

    marginals = [stats.uniform(low, high - low) for low, high in PISTON]
    chaos = pmm.fit_chaos(*piston(size), marginals, degree=5)
    chaos.sobol()
    return chaos


def fit_peer(size):
    """OpenTURNS."""
    import openturns as ot

    ot.TBB.SetThreadsNumber(1)
    marginals, (x, y) = [ot.Uniform(*ends) for ends in PISTON], piston(size)
    basis = ot.OrthogonalProductPolynomialFactory(marginals)
    terms = ot.FixedStrategy(basis, basis.getEnumerateFunction().getBasisSizeFromTotalDegree(5))
    lars = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
    algorithm = ot.FunctionalChaosAlgorithm(
        x, y[:, None], ot.JointDistribution(marginals), terms, ot.LeastSquaresStrategy(lars)
    )
    algorithm.run()
    ot.FunctionalChaosSobolIndices(algorithm.getResult()).getSobolTotalIndex(0)
    return algorithm.getResult().getMetaModel()


def predict(size):
    """Fit to 60 runs, save, load and predict."""
    chaos = fit(60)
    with tempfile.TemporaryDirectory() as folder:
        chaos.save(Path(folder, "chaos.nc"))
        chaos.load(Path(folder, "chaos.nc"))(piston(size)[0])


def predict_peer(size):
    """OpenTURNS."""
    pickle.loads(pickle.dumps(fit_peer(60)))(piston(size)[0])


CONTESTS = [
    Contest("`pm.sample`, NumPy simulator", sample_python, sample_how_to, (20, 200)),
    Contest("`pm.sample`, njit simulator", sample_njit, sample_native, (20, 200)),
    Contest("`pm.sample`, `Chaos`", sample_chaos, sample_native, (20, 200)),
    Contest("`ForwardModel` on arrays", call, call_peer, (20_000, 200_000)),
    Contest("`gradient_error`", gradient_error, None, (2_000, 20_000)),
    Contest("`workers=2` with `store=`, twice", stored, stored_peer, (500, 5_000)),
    Contest("Filling a `Store`, and `table`", table, table_peer, (10_000, 100_000)),
    Contest("`executor=` on Dask", dask, dask_peer, (300, 3_000)),
    Contest("`Program`", program, program_peer, (100, 1_000)),
    Contest("`UMBridge`", served, served_peer, (100, 1_000)),
    Contest("`fit_chaos` and `sobol`", fit, fit_peer, (40, 400)),
    Contest("Fit, `save`, `load`, predict", predict, predict_peer, (200_000, 2_000_000)),
]

if __name__ == "__main__":
    compare(CONTESTS)
