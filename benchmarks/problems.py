"""The problems that the sampling benchmarks share.

Each is a function of the data folder and of ``wrap``, which turns a vectorised NumPy function and
its signature into a tensor function. All are hand-written PyMC models.
"""

import json

import numba
import numpy as np
import pandas as pd
import pymc as pm

import pymc_multilevel as pmm
from pymc_multilevel.cases import nasa as nasa_case
from pymc_multilevel.cases import theophylline as theophylline_case


def black_box(function, signature):
    return pmm.ForwardModel(function, signature, vectorized=True)


def population(name, median, count, spread=1.0):
    mu = pm.Normal(f"{name}_mu", np.log(median), 1)
    return pm.LogNormal(name, mu, pm.HalfNormal(f"{name}_sigma", spread), shape=count)


def deflection(E, s):
    near = 0.5 - abs(s - 0.5)
    return 30e3 / (4e-4 * E[:, None]) * near * (3 - 4 * near**2)


def beams(data, wrap=black_box, count=100):
    rng, sensors = np.random.default_rng(1), np.array([0.25, 0.5, 0.75])
    v = deflection(rng.lognormal(np.log(15e9), 0.2, count), sensors)
    with pm.Model() as model:
        mean, sd = pm.Uniform("E_mean", 0, 100e9), pm.Uniform("E_sd", 0, 30e9)
        variance = pm.math.log(1 + (sd / mean) ** 2)
        E = pm.LogNormal("E", pm.math.log(mean) - variance / 2, variance**0.5, shape=count)
        mean = wrap(deflection, "(),(s)->(s)")(E, sensors)
        pm.Normal("v", mean, 1e-4, observed=v + rng.normal(0, 1e-4, v.shape))
    return model


def theophylline(data, wrap=black_box):
    table = theophylline_case.load()
    dose, t, y = (table[c].to_numpy().reshape(12, 11) for c in table.columns[2:])
    forward = wrap(theophylline_case.concentration, "(),(),(),(),(t)->(t)")
    with pm.Model() as model:
        ke = pm.LogNormal("ke", np.log(0.1), 1)
        mean = forward(ke, population("ka", 1.5, 12), population("Cl", 0.04, 12), dose[:, 0], t)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y)
    return model


@numba.njit(cache=True, error_model="numpy")
def saturable(ka, V, Vmax, Km, dose, t):
    """First-order absorption with Michaelis-Menten elimination, by Runge-Kutta."""
    result = np.empty(t.shape)
    for i in range(len(ka)):
        c, now, inflow = 0.0, 0.0, ka[i] * dose[i] / V[i]
        for j in range(t.shape[1]):
            h = (t[i, j] - now) / 4
            decay = np.exp(-ka[i] * h / 2)
            for _ in range(4):
                slope, total = 0.0, 0.0
                for lead, weight, left in (
                    (0.0, 1, 1.0),
                    (0.5, 2, decay),
                    (0.5, 2, decay),
                    (1.0, 1, decay**2),
                ):
                    level = c + lead * h * slope
                    slope = inflow * left - Vmax[i] * level / (Km[i] + abs(level))
                    total += weight * slope
                c, inflow = c + h / 6 * total, inflow * decay**2
            result[i, j], now = c, t[i, j]
    return result


def michaelis_menten_data(count):
    """Every subject has a dose and sampling times of its own, so no emulator is shared."""
    rng = np.random.default_rng(2)
    t = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16]) * rng.uniform(0.9, 1.1, (count, 10))
    dose = rng.uniform(200, 400, count)
    truth = np.array([[1.2], [30], [1.2]]) * rng.lognormal(0, 0.25, (3, count))
    y = saturable(*truth, np.full(count, 4.0), dose, t) + rng.normal(0, 0.1, t.shape)
    return dose, t, y


def michaelis_menten(data, wrap=black_box, count=40):
    dose, t, y = michaelis_menten_data(count)
    forward = wrap(saturable, "(),(),(),(),(),(t)->(t)")
    with pm.Model() as model:
        own = [population(*prior, count, 0.5) for prior in [("ka", 1), ("V", 40), ("Vmax", 1)]]
        mean = forward(*own, pm.LogNormal("Km", np.log(3), 1), dose, t)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=y)
    return model


@numba.njit(cache=True, error_model="numpy")
def lotka_volterra(theta, start):
    """Hares and lynxes over 21 years, by Runge-Kutta on their logarithms."""
    result, h = np.empty((len(theta), 21, 2)), 0.1
    for i in range(len(theta)):
        alpha, beta, gamma, delta = theta[i]
        u, v = np.log(start[i])
        for year in range(21):
            result[i, year] = np.exp(u), np.exp(v)
            for _ in range(10):
                a, b, du, dv = 0.0, 0.0, 0.0, 0.0
                for lead, weight in ((0.0, 1.0), (0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):
                    a, b = (
                        alpha - beta * np.exp(v + lead * h * b),
                        delta * np.exp(u + lead * h * a) - gamma,
                    )
                    du, dv = du + weight * a, dv + weight * b
                u, v = u + h / 6 * du, v + h / 6 * dv
    return result


def lynx_hare(data, wrap=black_box, simulator=lotka_volterra):
    pelts = json.loads((data / "lynx-hare" / "data.json").read_text())
    with pm.Model() as model:
        theta = pm.TruncatedNormal("theta", [1, 0.05] * 2, [0.5, 0.05] * 2, lower=0)
        start = pm.LogNormal("z_init", np.log(10), 1, shape=2)
        mean = pm.math.log(wrap(simulator, "(4),(2)->(21,2)")(theta, start))
        sigma = pm.LogNormal("sigma", -1, 1, shape=2)
        pm.LogNormal("y", mean, sigma, observed=[pelts["y_init"], *pelts["y"]])
    return model


def lagged(Tlag, ka, V, Cl, dose, t):
    u, k, ka = np.maximum(t - Tlag[:, None], 0), (Cl / V)[:, None], ka[:, None]
    return (dose / V)[:, None] * ka / (ka - k) * (np.exp(-k * u) - np.exp(-ka * u))


def warfarin_table(data):
    return pd.read_csv(data / "warfarin" / "warfarin.csv").sort_values(["subject", "time_h"])


def warfarin(data, wrap=black_box):
    table = warfarin_table(data)
    subjects = table.groupby("subject")
    times = [rows["time_h"].to_numpy() for _, rows in subjects]
    forward = wrap(lagged, "(),(),(),(),(),(t)->(t)")
    with pm.Model() as model:
        priors = [("Tlag", 1), ("ka", 1), ("V", 8), ("Cl", 0.1)]
        own = [population(*prior, len(times)) for prior in priors]
        mean = forward(*own, subjects["dose_mg"].first().to_numpy(), times)
        sigma = pm.HalfNormal("a", 1) + pm.HalfNormal("b", 0.2) * abs(mean)
        pm.Normal("y", mean, sigma, observed=table["conc_mg_per_l"].to_numpy())
    return model


def nasa(data, wrap=black_box):
    return nasa_case.build(wrap(nasa_case.stand_in, "(),(),(),(),()->()"))


# The three problems below were first run after the method's constants were fixed.


def vibration(frequency, damping, amplitude, t):
    decay = np.exp(-(damping * frequency)[:, None] * t)
    return amplitude[:, None] * decay * np.cos(frequency[:, None] * t)


def oscillators(data, wrap=black_box):
    """Free vibration of 15 parts over about three periods: the frequency has false modes."""
    rng = np.random.default_rng(3)
    t = np.sort(rng.uniform(0, 3, (15, 40)))
    truth = np.array([[6.0], [0.05]]) * rng.lognormal(0, [[0.1], [0.3]], (2, 15))
    y = vibration(*truth, np.ones(15), t) + rng.normal(0, 0.05, t.shape)
    with pm.Model() as model:
        frequency = pm.LogNormal(
            "w", pm.Normal("w_mu", 1.7, 0.3), pm.HalfNormal("w_sigma", 0.2), shape=15
        )
        damping, amplitude = population("zeta", 0.05, 15, 0.5), pm.Normal("amplitude", 1, 0.3)
        mean = wrap(vibration, "(),(),(),(t)->(t)")(frequency, damping, amplitude, t)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.2), observed=y)
    return model


def voce(strength, gain, rate, strain):
    return strength[:, None] + gain[:, None] * (1 - np.exp(-rate[:, None] * strain))


def hardening(data, wrap=black_box):
    """Sixty tensile tests at the same strains, so they share an emulator; Student-t noise."""
    rng, strain = np.random.default_rng(4), np.linspace(0.005, 0.15, 12)
    truth = np.array([[350e6], [200e6], [15.0]]) * rng.lognormal(0, [[0.05], [0.1], [0.2]], (3, 60))
    y = voce(*truth, strain) + 3e6 * rng.standard_t(4, (60, 12))
    with pm.Model() as model:
        own = [population(*p, 60, 0.3) for p in [("strength", 3e8), ("gain", 3e8), ("rate", 10)]]
        mean = wrap(voce, "(),(),(),(e)->(e)")(*own, strain)
        pm.StudentT("y", nu=4, mu=mean, sigma=pm.HalfNormal("sigma", 1e7), observed=y)
    return model


def breakthrough(velocity, dispersion, decay, mass, t):
    v, D, k = velocity[:, None], dispersion[:, None], decay[:, None]
    return (
        mass[:, None]
        / np.sqrt(4 * np.pi * D * t)
        * np.exp(-((10 - v * t) ** 2) / (4 * D * t) - k * t)
    )


def tracer_data():
    t = np.linspace(0.1, 30, 500)
    y = breakthrough(*np.array([[0.9], [0.4], [0.03], [5.0]]), t)[0]
    return t, y + np.random.default_rng(5).normal(0, 0.02, 500)


def tracer(data, wrap=black_box):
    """One tracer test with 500 outputs, in which velocity, decay and mass trade off."""
    t, y = tracer_data()
    with pm.Model() as model:
        own = [
            pm.LogNormal(n, np.log(m), 0.7)
            for n, m in [("v", 1), ("D", 0.3), ("k", 0.02), ("mass", 4)]
        ]
        mean = wrap(breakthrough, "(),(),(),(),(t)->(t)")(*own, t)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.1), observed=y)
    return model
