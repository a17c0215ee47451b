"""Each call of a template in a new process, beside the same job written by hand in PyMC.

Castings cool at their own rates, and are measured five times. The size is their number. Both sides
call the same vectorised `ForwardModel`. Jobs that start from a posterior get 1000 made-up draws.
"""

import numpy as np

from fresh import Contest, compare

TIMES = np.array([1.0, 2.0, 4.0, 7.0, 12.0])
TRUTH = {"rate_mu": -2.0, "rate_sigma": 0.25, "y_sigma": 2.0}
SAMPLING = {"draws": 400, "tune": 300, "chains": 1, "progressbar": False, "random_seed": 1}


def cooling(rate, start, time):
    return 20 + (start[:, None] - 20) * np.exp(-rate[:, None] * time)


def data(count):
    rng = np.random.default_rng(count)
    rate = rng.lognormal(TRUTH["rate_mu"], TRUTH["rate_sigma"], count)
    exact = cooling(rate, np.full(count, 90.0), TIMES)
    return rate, exact + rng.normal(0, TRUTH["y_sigma"], exact.shape)


def table(count):
    import pandas as pd

    index = pd.MultiIndex.from_product([range(count), TIMES], names=["casting", "time"])
    return pd.DataFrame({"y": data(count)[1].ravel()}, index).reset_index()


def posterior(count):
    import xarray as xr

    from pymc_multilevel._compat import from_groups

    rng, lead = np.random.default_rng(0), ["chain", "draw"]
    values = {k: (lead, rng.normal(x, abs(x) / 20, (2, 500))) for k, x in TRUTH.items()}
    values["rate"] = [*lead, "casting"], data(count)[0] * rng.lognormal(0, 0.03, (2, 500, count))
    coords = {"chain": range(2), "draw": range(500), "casting": range(count)}
    return from_groups({"posterior": xr.Dataset(values, coords)})


def template(elaborate=False):
    import pymc as pm

    import pymc_multilevel as pmm

    rate = pmm.Population(pm.LogNormal, mu=pm.Normal.dist(-2, 1), sigma=pm.HalfNormal.dist(1))
    inputs, noise = {"rate": rate, "start": 90.0}, {}
    if elaborate:
        start = pmm.Population(pm.LogNormal, mu=pm.Normal.dist(4, 1), sigma=pm.HalfNormal.dist(1))
        inputs = {("rate", "start"): pmm.Correlated(rate, start)}
        noise = {
            "correlation_length": pm.LogNormal.dist(),
            "discrepancy": pmm.GaussianProcess(pm.HalfNormal.dist(), 4.0, terms=20),
        }
    forward = pmm.ForwardModel(cooling, vectorized=True)
    observed = {"y": pmm.Noise(pm.HalfNormal.dist(5), **noise)}
    return pmm.Multilevel(forward, inputs | {"time": "time"}, observed, "casting", "time")


def simulator():
    import pymc_multilevel as pmm

    return pmm.ForwardModel(cooling, "(),(),(t)->(t)", vectorized=True)


def by_hand(y):
    import pymc as pm

    with pm.Model(coords={"casting": range(len(y))}) as model:
        mu, sigma = pm.Normal("rate_mu", -2, 1), pm.HalfNormal("rate_sigma", 1)
        mean = simulator()(pm.LogNormal("rate", mu, sigma, dims="casting"), 90.0, TIMES)
        pm.Normal("y", mean, pm.HalfNormal("y_sigma", 5), observed=y)
    return model


def gradient(model):
    function = model.logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    function(np.hstack([x.ravel() for x in model.initial_point().values()]))


def imported(_):
    template()


def imported_pymc(_):
    """`import pymc`"""
    import pymc  # noqa: F401


def build(count):
    gradient(template().build(table(count)))


def build_by_hand(count):
    """By hand, centred"""
    gradient(by_hand(data(count)[1]))


def elaborate(count):
    gradient(template(elaborate=True).build(table(count)))


def elaborate_by_hand(count):
    """`LKJCholeskyCov`, `HSGP`, `MvNormal`"""
    import pymc as pm

    with pm.Model() as model:
        root, *_ = pm.LKJCholeskyCov("root", n=2, eta=1, sd_dist=pm.HalfNormal.dist(1))
        logs = pm.MvNormal("logs", pm.Normal("mu", [-2, 4], 1), chol=root, shape=(count, 2))
        kernel = pm.HalfNormal("amplitude") ** 2 * pm.gp.cov.Matern52(1, ls=4.0)
        bias = pm.gp.HSGP(m=[20], c=3.0, cov_func=kernel).prior("bias", TIMES[:, None])
        mean = simulator()(pm.math.exp(logs[:, 0]), pm.math.exp(logs[:, 1]), TIMES) + bias
        correlation = pm.math.exp(-abs(TIMES[:, None] - TIMES) / pm.LogNormal("length"))
        covariance = pm.HalfNormal("sigma", 5) ** 2 * correlation
        pm.MvNormal("y", mean, covariance, observed=data(count)[1])
    gradient(model)


def simulate(count):
    template().simulate(table(count), TRUTH, random_seed=1)


def simulate_by_hand(count):
    """`pm.do` and `pm.draw`"""
    import pymc as pm

    pm.draw(pm.do(by_hand(data(count)[1]), TRUTH)["y"], random_seed=1)


def predict(count):
    template().predict(posterior(count), table(count), new=True, noise=True, random_seed=1)


def predict_by_hand(count):
    """`pm.sample_posterior_predictive`"""
    import pymc as pm

    shared = posterior(count)["posterior"]
    shared = getattr(shared, "dataset", shared).drop_vars("rate")
    model = by_hand(data(count)[1])
    pm.sample_posterior_predictive(shared, model, var_names=["rate", "y"], progressbar=False)


def per_measurement(count):
    template().log_likelihood(posterior(count), table(count))


def per_measurement_by_hand(count):
    """`pm.compute_log_likelihood`"""
    import pymc as pm

    pm.compute_log_likelihood(posterior(count), model=by_hand(data(count)[1]), progressbar=False)


def per_experiment(count):
    template().log_likelihood(posterior(count), table(count), by="experiment", random_seed=1)


def per_experiment_by_hand(count):
    """A grid of 50 rates per draw, in NumPy"""
    from scipy.special import logsumexp

    forward, y, z = simulator(), data(count)[1], np.linspace(-4, 4, 50)
    draws = posterior(count)["posterior"]
    for mu, tau, sigma in zip(*[draws[name].to_numpy().ravel() for name in TRUTH], strict=True):
        # In general each experiment has its own conditions, so none can share runs.
        errors = forward(np.exp(mu + tau * z)[:, None] * np.ones(count), 90.0, TIMES) - y
        logsumexp(-((errors / sigma) ** 2).sum(axis=-1) / 2 - z[:, None] ** 2 / 2, axis=0)


def update(count):
    new = table(count + 10)[-10 * len(TIMES) :]
    template().update(posterior(count), new, **SAMPLING)


def update_by_hand(count):
    """Fitting all again"""
    import pymc as pm

    pm.sample(model=by_hand(data(count + 10)[1]), **SAMPLING)


def borrow_strength(count):
    template().borrow_strength(table(count), 0, **SAMPLING)


def borrow_strength_by_hand(count):
    """Three fits, without the update"""
    import pymc as pm

    y = data(count)[1]
    for part in (y[:1], y[1:], y):
        pm.sample(model=by_hand(part), **SAMPLING)


SIZES = 100, 1000

if __name__ == "__main__":
    compare(
        [
            Contest("Import, and make a template", imported, imported_pymc, [1]),
            Contest("`build`, one gradient", build, build_by_hand, SIZES),
            Contest(
                "With `Correlated`, a process, correlated noise",
                elaborate,
                elaborate_by_hand,
                SIZES,
            ),
            Contest("`simulate`", simulate, simulate_by_hand, SIZES),
            Contest("`predict`, new and noisy", predict, predict_by_hand, SIZES),
            Contest(
                "`log_likelihood` by measurement", per_measurement, per_measurement_by_hand, SIZES
            ),
            Contest(
                "`log_likelihood` by experiment", per_experiment, per_experiment_by_hand, SIZES
            ),
            Contest("`update` with 10 more", update, update_by_hand, SIZES),
            Contest("`borrow_strength`", borrow_strength, borrow_strength_by_hand, (10, 100)),
        ]
    )
