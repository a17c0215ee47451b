"""Workers and the store: efficiency, overhead, and jobs that are killed. Linux only.

python benchmarks/external_simulators.py [workers] [store] [kills] [emulated]
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import loky
import numpy as np

import pymc_multilevel as pmm


def timed(function, *args):
    wall, cpu = time.perf_counter(), time.process_time()
    function(*args)
    return np.array([time.perf_counter() - wall, time.process_time() - cpu])


def workers(folder, count=8):
    def nap(x, seconds):
        time.sleep(seconds)
        return x

    def only_sleeping(x, seconds):
        """The limit on this machine: one task per worker, which does nothing but sleep."""
        list(pool.map(lambda part: [nap(x, seconds) for x in part], np.array_split(x, count)))

    plain = pmm.ForwardModel(nap, workers=count)
    stored = pmm.ForwardModel(nap, workers=count, store=folder / "naps.sqlite")
    pool = loky.ProcessPoolExecutor(count)
    contenders = {
        "workers=8": plain,
        "workers=8, store": stored,
        "loky map": lambda x, seconds: list(pool.map(nap, x, [seconds] * len(x))),
        "only sleeping": only_sleeping,
    }
    rng = np.random.default_rng(1)
    for name, run in contenders.items():
        print(f"{name}: first batch in {timed(run, rng.random(count), 0.0)[0]:.1f} s")
        run(rng.random(4 * count), 0.5)
    for seconds, runs in [(0.5, 32), (0.1, 160), (0.01, 1600)]:
        walls = [
            [timed(run, rng.random(runs), seconds)[0] for run in contenders.values()]
            for _ in range(3)
        ]
        shares = runs * seconds / count / np.median(walls, axis=0)
        print(
            f"{runs} runs of {seconds} s:",
            dict(zip(contenders, shares.round(3).tolist(), strict=True)),
        )
    plain.close(), stored.close(), pool.shutdown()


def store(folder):
    def simulator(a, b, c):
        return np.stack([a + b, b * c, a - c], axis=-1)

    def build(name=None, **options):
        path = name and folder / name
        return pmm.ForwardModel(simulator, "(),(),()->(3)", store=path, **options)

    rng, filler = np.random.default_rng(1), build("full.sqlite", vectorized=True)
    for _ in range(10):
        filler(*rng.random((3, 100_000)))
    filler.close()
    contenders = {"none": build(), "empty": build("empty.sqlite"), "million": build("full.sqlite")}
    for name, forward in contenders.items():
        print(f"{name}: first run in {1e3 * timed(forward, 1.0, 2.0, 3.0)[0]:.1f} ms")
    assert contenders["million"].store.simulators()["runs"].tolist() == [1_000_001]
    for size in (1, 100):
        totals = {(name, kind): 0.0 for name in contenders for kind in ("new", "found")}
        for _ in range(2000 // size):
            x = rng.random((3, size))
            for name, kind in totals:
                if (name, kind) != ("none", "found"):
                    totals[name, kind] += timed(contenders[name], *x) / 2000
        for (name, kind), total in totals.items():
            if name != "none":
                wall, cpu = 1e3 * (total - totals["none", "new"])
                print(f"batches of {size}, {name}, {kind}: +{wall:.3f} ms wall, +{cpu:.3f} ms CPU")
    print(f"{(folder / 'full.sqlite').stat().st_size / 1e6:.0f} MB;", end=" ")
    print(f"table() in {timed(contenders['million'].store.table)[1]:.1f} s of CPU")


def killed_jobs(folder, sample, trials, runs_between):
    """Kill one seeded job again and again, with and without workers, and audit it each time."""
    import pymc as pm

    log, path = folder / "log", folder / "runs.sqlite"

    def decay(rate):
        with open(log, "a") as file:
            file.write(f"start {rate}\n")
        time.sleep(0.01)
        with open(log, "a") as file:
            file.write(f"end {rate}\n")
        return np.exp(-rate * np.array([1.0, 2.0]))

    def job(simulator=decay, **options):
        forward = pmm.ForwardModel(simulator, "()->(2)", **options)
        with pm.Model():
            level = forward(pm.LogNormal("rate", 0.0, 0.5, shape=3))
            pm.Normal("y", level, 0.03, observed=[[0.6, 0.37], [0.4, 0.15], [0.3, 0.1]])
            return sample()["posterior"]["rate"].values, forward.runs

    def logged(word):
        lines = [line.split() for line in log.read_text().splitlines()]
        return [float(line[1]) for line in lines if line[0] == word]

    def stored():
        return set(pmm.Store(path).table().get("rate", ())) if path.exists() else set()

    expected, total = job(lambda rate: np.exp(-rate * np.array([1.0, 2.0])))
    rng, counts = np.random.default_rng(1), {"kills": 0, "lost": 0, "repeated": 0, "checks": 0}
    for trial in range(trials):
        log.write_text("")
        before, options = stored(), {"store": path, "workers": 2 if trial % 2 else None}
        process = multiprocessing.get_context("fork").Process(target=job, kwargs=options)
        process.start()
        # Every fifth kill comes while the job starts, opens the store or reads it.
        wanted = rng.integers(2, runs_between) if trial % 5 else 0
        while len(logged("start")) < wanted and process.is_alive():
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.02 if wanted else 0.3))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        time.sleep(0.3)  # for the workers to notice
        after, again = stored(), [x in before for x in logged("start")]
        assert before <= after
        counts["kills"] += process.exitcode == -signal.SIGKILL
        counts["lost"] += len(set(logged("end")) - after)
        counts["checks"] += sum(again[:1])
        counts["repeated"] += sum(again[1:])
    kept = len(stored())
    draws, runs = job(store=path)
    print(f"{counts}; {total} runs uninterrupted; {kept} stored, and {runs} more to finish")
    print("The draws are identical:", np.array_equal(draws, expected))


def kills(folder):
    import pymc as pm

    options = {"progressbar": False, "compute_convergence_checks": False, "nuts_sampler": "pymc"}
    options |= {"chains": 1, "random_seed": 1, "compile_kwargs": {"mode": "FAST_COMPILE"}}
    killed_jobs(folder, lambda: pm.sample(30, tune=30, **options), 50, 40)


def emulated(folder):
    killed_jobs(folder, lambda: pmm.sample_emulated(200, random_seed=1, progressbar=False), 7, 25)


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    parts = {part.__name__: part for part in (workers, store, kills, emulated)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            print(f"== {name}, load {os.getloadavg()[0]:.1f}", flush=True)
            parts[name](Path(folder))
