"""PushForward, the fits without MCMC and the checks, each in a new process, beside a baseline.

python benchmarks/breadth_densities.py [WORD ...]
"""

import numpy as np

from fresh import Contest, compare

EVALUATIONS = 500


def buckling(stiffness, length, imperfection):
    return stiffness / length**2 / (1 + imperfection**2)


def loads(count, rng, mu=1.0):
    inputs = rng.lognormal(mu, 0.2, count), rng.uniform(0.9, 1.1, count), rng.normal(0, 0.2, count)
    return buckling(*inputs)


def noise_free(count):
    import pymc as pm

    import pymc_multilevel as pmm

    with pm.Model() as model:
        inputs = {
            "stiffness": pm.LogNormal.dist(pm.Normal("mu", 1), 0.2),
            "length": pm.Uniform.dist(0.9, 1.1),
            "imperfection": pm.Normal.dist(0, 0.2),
        }
        forward, y = pmm.ForwardModel(buckling, vectorized=True), loads(count, generator(count))
        pmm.PushForward("y", forward, inputs, observed=y)
    return model


def creep(count):
    """Three constants of a creep curve, from `count` strains."""
    import pymc as pm

    import pymc_multilevel as pmm

    def strain(jump, rate, power):
        return jump[:, None] + rate[:, None] * t ** power[:, None]

    t = np.linspace(0.1, 10, count)
    y = generator(count).normal(1 + 0.5 * t**0.4, 0.05)
    forward = pmm.ForwardModel(strain, f"(),(),()->({count})", vectorized=True)
    with pm.Model() as model:
        constants = pm.Normal("jump", 1), pm.LogNormal("rate"), pm.Uniform("power")
        pm.Normal("y", forward(*constants), 0.05, observed=y)
    return model


def specimens(count):
    """One unknown for each of `count` specimens, and their mean."""
    import pymc as pm

    import pymc_multilevel as pmm

    forward = pmm.ForwardModel(lambda x: x + 0.02 * x**3, vectorized=True)
    y = generator(count).normal(size=count)
    with pm.Model() as model:
        pm.Normal("y", forward(pm.Normal("x", pm.Normal("mu"), shape=count)), 0.1, observed=y)
    return model


def generator(count):
    return np.random.default_rng(count)


def made_up(**values):
    import xarray as xr

    from pymc_multilevel._compat import from_groups

    dims = "chain", "draw", "x_dim_0"
    variables = {name: (dims[: x.ndim], x) for name, x in values.items()}
    return from_groups({"posterior": xr.Dataset(variables, {"chain": [0, 1], "draw": range(1000)})})


def push_forward(count):
    function = noise_free(count).logp_dlogp_function(ravel_inputs=True)
    function.set_extra_values({})
    for mu in np.linspace(0.9, 1.1, EVALUATIONS):
        function(np.array([mu]))


def kde(count):
    """SciPy's KDE of 10,000 draws, without PyMC or gradients."""
    from scipy import stats

    y, rng = loads(count, generator(count)), generator(0)
    for mu in np.linspace(0.9, 1.1, EVALUATIONS):
        stats.gaussian_kde(loads(10_000, rng, mu))(y)


def fitting(method, model):
    def job(count):
        import pymc_multilevel as pmm

        getattr(pmm, method)(model(count), random_seed=1).sample(1000, random_seed=1)

    return job


def optimiser(count):
    """`pm.find_MAP`, and differences of its gradient."""
    import pymc as pm
    from scipy.optimize import approx_fprime

    model = specimens(count)
    mode, function = pm.find_MAP(model=model, progressbar=False), model.compile_dlogp()
    approx_fprime(np.r_[mode["mu"], mode["x"]], lambda v: function({"mu": v[0], "x": v[1:]}))


def smc(count):
    """`pm.sample_smc`, one chain."""
    import pymc as pm

    pm.sample_smc(model=creep(count), chains=1, cores=1, progressbar=False, random_seed=1)


def specimen_draws(count):
    """Close to the posterior of `specimens`."""
    y, rng = generator(count).normal(size=count), generator(0)
    x = y
    for _ in range(20):
        x = y / (1 + 0.02 * x**2)
    mu = rng.normal(x.sum() / (count + 1), (count + 1) ** -0.5, (2, 1000))
    return {"mu": mu, "x": rng.normal(x, 0.1 / (1 + 0.06 * x**2), (2, 1000, count))}


def bridge(count):
    import pymc_multilevel as pmm

    pmm.fit_bridge(made_up(**specimen_draws(count)), specimens(count), tolerance=1, random_seed=1)


def log_densities(count):
    """Its 4,000 log-densities alone, compiled by PyMC."""
    draws, logp = specimen_draws(count), specimens(count).compile_logp()
    for index in [*np.ndindex(2, 1000)] * 2:
        logp({name: x[index] for name, x in draws.items()})


def comparing(count):
    import pymc_multilevel as pmm

    fits = {name: pmm.fit_laplace(specimens(3), random_seed=1) for name in "ab"}
    pmm.compare_models(fits).predict(count, random_seed=1)


def checking(method):
    def job(count):
        import pymc_multilevel as pmm

        mu = generator(0).normal(1, 0.25 / np.sqrt(count), (2, 1000))
        getattr(pmm, method)(made_up(mu=mu), noise_free(count))

    return job


if __name__ == "__main__":
    compare(
        [
            Contest("`PushForward`, 500 gradients", push_forward, kde, (30, 300)),
            Contest("`fit_laplace`", fitting("fit_laplace", specimens), optimiser, (30, 300)),
            Contest("`fit_spectral`", fitting("fit_spectral", creep), smc, (100, 1000)),
            Contest("`fit_transport`", fitting("fit_transport", creep), None, (100, 1000)),
            Contest("`fit_bridge`", bridge, log_densities, (30, 300)),
            Contest("`compare_models`, `predict`", comparing, None, (1000, 10_000)),
            Contest("`check`", checking("check"), None, (30, 300)),
            Contest("`sweep_bandwidth`", checking("sweep_bandwidth"), None, (30, 300)),
        ]
    )
