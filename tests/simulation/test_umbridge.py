import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_multilevel as pmm
from pymc_multilevel.simulation.processes import interrupt
from support import value_and_gradient
from umbridge_server import serving

pytest.importorskip("umbridge")


@pytest.fixture(scope="module")
def server():
    with serving() as server:
        yield server


def test_the_inputs_may_be_vectors_or_named_numbers(server):
    forward = pmm.ForwardModel(pmm.UMBridge(server.url + "/", "plain"))
    assert forward.signature == "(2),()->(3)"
    assert forward([[2.0, 3.0], [1.0, 0.1 + 0.2]], 1.0).tolist() == [
        [6, 3, 4],
        [0.1 + 0.2] * 2 + [1],
    ]
    named = pmm.UMBridge(server.url, "plain", inputs=["a", "b", "c"], config={"both": True})
    vector, total = pmm.ForwardModel(named)(c=5.0, b=3.0, a=2.0)
    assert (vector.tolist(), total.tolist()) == ([6, 15, 4], 7)
    with pytest.raises(pmm.SimulatorError, match=r"sizes \[2, 1\]"):
        forward.with_signature("(n)->(3)")([1.0, 2.0])


@pytest.mark.parametrize("name", ["plain", "reverse", "tangent"])
def test_the_servers_derivatives_are_used_if_it_has_them(server, name):
    served = pmm.UMBridge(server.url, name, inputs={"a": 1, "v": 2}, config={"both": True})
    forward, point = pmm.ForwardModel(served), (np.array(2.0), np.array([3.0, 5.0]))

    def remote(a, v):
        vector, total = forward(a, v)
        return vector * total

    def native(a, v):
        return pm.math.stack([a * v[0], v[0] * v[1], a * a]) * (a + v[1])

    results = [value_and_gradient(f, *point)(*point) for f in (remote, native)]
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5 if name == "plain" else 1e-13)
    assert (forward.runs == 1) == (name != "plain")


def test_a_template_takes_a_served_model_with_workers_and_a_store(server, tmp_path):
    served = pmm.UMBridge(server.url, "plain", inputs=["a", "b", "c"])
    forward = pmm.ForwardModel(served, workers=1, store=tmp_path / "runs.sqlite")
    template = pmm.Multilevel(
        forward,
        inputs={"c": 5.0, "b": "load", "a": pm.Normal.dist(2.0, 1.0)},
        observed={"y": pmm.Noise(sigma=1e-9)},
        experiment="test",
        along="gauge",
    )
    conditions = pd.DataFrame({"test": 1, "load": 3.0, "gauge": [1, 2, 3]})
    table = template.simulate(conditions, {"a": 2.0}, random_seed=1)
    forward.close()
    np.testing.assert_allclose(table["y"], [6, 15, 4])


def test_nan_is_a_failed_run_and_an_error_on_the_server_stops_the_job(server):
    forward = pmm.ForwardModel(pmm.UMBridge(server.url, "plain"))
    assert np.isnan(forward([-1.0, 1.0], 1.0)).all()
    with pytest.raises(pmm.SimulatorError, match="see the server's log"):
        forward([-2.0, 1.0], 1.0)
    with pytest.raises(pmm.SimulatorError, match=r"was refused by .* invalid length"):
        forward([-5.0, 1.0], 1.0)
    assert np.isnan(forward([np.inf, 1.0], 1.0)).all()
    assert forward.failures == 2


def test_an_interrupt_reaches_a_thread_that_waits_for_the_server(server):
    with ThreadPoolExecutor(1) as sampler:
        chain = sampler.submit(pmm.UMBridge(server.url, "plain"), [-4.0, 1.0], 1.0)
        while not chain.done():
            interrupt()
            time.sleep(0.02)
    assert isinstance(chain.exception(), KeyboardInterrupt)


def test_a_silent_server_is_an_error(server):
    served = pmm.UMBridge(server.url, "plain", retries=0)
    served.timeout = 0.2
    with pytest.raises(pmm.SimulatorError, match="TimeoutError"):
        pmm.ForwardModel(served)([-4.0, 1.0], 1.0)


def test_a_lost_connection_is_retried_and_then_an_error(server, tmp_path):
    hasty = pmm.UMBridge(server.url, "plain", retries=1)
    hasty = pmm.ForwardModel(hasty, store=tmp_path / "runs.sqlite")
    patient = pmm.ForwardModel(pmm.UMBridge(server.url, "plain"))
    with pytest.raises(pmm.SimulatorError, match="failed 2 time"):
        hasty([-3.0, 1.0], 1.0)
    assert (hasty.failures, len(hasty.store.table())) == (0, 0)
    server.stop()
    restart = threading.Timer(0.3, server.start)
    restart.start()
    assert patient([2.0, 3.0], 1.0).tolist() == [6, 3, 4]
    restart.join()


def test_a_wrong_set_up_is_refused(server):
    with pytest.raises(ValueError, match="no model 'beam', only"):
        pmm.UMBridge(server.url, "beam")
    with pytest.raises(ValueError, match="a name for each"):
        pmm.UMBridge(server.url, "plain", inputs=["a"])
    with pytest.raises(ValueError, match="Give one like"):
        pmm.UMBridge("4242", "plain")
