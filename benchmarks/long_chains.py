"""Reference posteriors where NUTS is too slow or does not converge, by methods of their own.

They share no code with the package, and restate the models of problems.py. The hierarchies are
lognormal populations with normal priors on their log-medians and half-normal ones on their spreads.
"""

from collections.abc import Callable
from typing import NamedTuple

import emcee
import numpy as np

import problems


class Hierarchy(NamedTuple):
    #: The populations' prior medians and their spreads' prior scale, and where the chains start.
    medians: dict[str, float]
    spread: float
    start: list[float]
    #: For each other unknown, all positive: its start, and the log-density of its logarithm.
    others: dict[str, tuple[float, Callable]]
    #: From inputs (chains, subjects, populations) and the others to outputs (chains, data).
    outputs: Callable
    noise: Callable
    owner: np.ndarray
    y: np.ndarray


def half_normal(scale):
    return lambda u: u - np.exp(2 * u) / (2 * scale**2)


def warfarin(data):
    table = problems.warfarin_table(data)
    owner = table.groupby("subject").ngroup().to_numpy()
    dose, t, y = (table[c].to_numpy() for c in ("dose_mg", "time_h", "conc_mg_per_l"))

    def outputs(x, _):
        doses, times = (np.tile(column, len(x)) for column in (dose, t))
        values = problems.lagged(*x[:, owner].reshape(-1, 4).T, doses, times[:, None])
        return values.reshape(len(x), -1)

    return Hierarchy(
        {"Tlag": 1, "ka": 1, "V": 8, "Cl": 0.1},
        1.0,
        [0.8, 1, 8, 0.13],
        {"a": (0.3, half_normal(1)), "b": (0.1, half_normal(0.2))},
        outputs,
        lambda f, others: others[:, :1] + others[:, 1:] * abs(f),
        owner,
        y,
    )


def michaelis_menten(data, count):
    dose, t, y = problems.michaelis_menten_data(count)

    def outputs(x, others):
        return np.array(
            [
                problems.saturable(*own.T.copy(), np.full(count, Km), dose, t).ravel()
                for own, Km in zip(x, others[:, 0], strict=True)
            ]
        )

    return Hierarchy(
        {"ka": 1, "V": 40, "Vmax": 1},
        0.5,
        [1.2, 30, 1.2],
        {"Km": (4, lambda u: -((u - np.log(3)) ** 2) / 2), "sigma": (0.1, half_normal(0.5))},
        outputs,
        lambda f, others: others[:, 1:],
        np.repeat(np.arange(count), 10),
        y.ravel(),
    )


def sample(h, chains, sweeps, simulated=0, thin=10):
    """Draws (chain, draw, ...) by name. The first ``simulated`` others reach the simulator."""
    rng, n, k = np.random.default_rng(0), h.owner.max() + 1, len(h.medians)
    centres, firsts = np.log(list(h.medians.values())), np.searchsorted(h.owner, np.arange(n))
    u, mu = np.tile(np.log(h.start), (chains, n, 1)), np.tile(np.log(h.start), (chains, 1))
    u += rng.normal(0, 0.2, u.shape)
    spread = np.full((chains, k), np.log(0.3))
    g = np.tile(np.log([start for start, _ in h.others.values()]), (chains, 1))

    def fit(f, g):
        sd = h.noise(f, np.exp(g))
        return -np.add.reduceat(((f - h.y) / sd) ** 2 / 2 + np.log(sd), firsts, axis=1)

    def pull(u, mu, spread):
        return -(((u - mu[:, None]) / np.exp(spread)[:, None]) ** 2) / 2 - spread[:, None]

    def prior(mu, g):
        others = sum(own(g[:, i]) for i, (_, own) in enumerate(h.others.values()))
        return others - ((mu - centres) ** 2).sum(1) / 2

    def accept(ratio):
        return np.log(rng.random(ratio.shape)) < ratio

    f = h.outputs(np.exp(u), np.exp(g))
    fits, factors, kept = fit(f, g), np.tile(0.05 * np.eye(k), (n, 1, 1)), []
    steps, ridge = np.full(g.shape[1], 0.02), np.zeros((n, k))
    for sweep in range(-3200, sweeps):
        lengths = rng.choice([0.3, 1.0, 1.5], (chains, n, 1))
        moved = u + lengths * np.einsum("nij,cnj->cni", factors, rng.normal(size=u.shape))
        new = fit(there := h.outputs(np.exp(moved), np.exp(g)), g)
        ok = accept(new - fits + (pull(moved, mu, spread) - pull(u, mu, spread)).sum(2))
        u[ok], fits[ok], f = moved[ok], new[ok], np.where(ok[:, h.owner], there, f)

        precision = n * np.exp(-2 * spread) + 1
        mu = rng.normal((u.sum(1) * np.exp(-2 * spread) + centres) / precision, precision**-0.5)
        # A draw under a flat prior on the spread, accepted on the half-normal one.
        trial = np.log(((u - mu[:, None]) ** 2).sum(1) / rng.chisquare(n - 1, mu.shape)) / 2
        ok = accept((np.exp(2 * spread) - np.exp(2 * trial)) / (2 * h.spread**2))
        spread[ok] = trial[ok]

        for i, step in enumerate(steps):
            shift, others, moved, centre, there = rng.normal(0, step, chains), g.copy(), u, mu, f
            others[:, i] += shift
            if i < simulated:
                moved, centre = (
                    u + shift[:, None, None] * ridge,
                    mu + np.outer(shift, ridge.mean(0)),
                )
                there = h.outputs(np.exp(moved), np.exp(others))
            new = fit(there, others)
            gain = (new - fits).sum(1) + prior(centre, others) - prior(mu, g)
            if i < simulated:
                gain += (pull(moved, centre, spread) - pull(u, mu, spread)).sum((1, 2))
            ok = accept(gain)
            for old, value in [(u, moved), (mu, centre), (g, others), (f, there), (fits, new)]:
                old[ok] = value[ok]
            steps[i] *= np.exp(0.05 * (ok.mean() - 0.4) * (sweep < 0))

        if sweep < 0 or sweep % thin == 0:
            kept.append((u.copy(), mu.copy(), spread.copy(), g.copy()))
        if sweep + 3200 in (50, 100, 200, 400, 800, 1600, 3199):
            x, _, _, others = (np.concatenate(a) for a in zip(*kept[len(kept) // 3 :], strict=True))
            x, kept = x - x.mean(0), []
            if simulated:
                ridge = _ridge(h, u.mean(0), g.mean(0))
                x -= (others[:, 0] - others[:, 0].mean())[:, None, None] * ridge
            factors = np.linalg.cholesky(
                np.einsum("dni,dnj->nij", x, x) / len(x) + 1e-8 * np.eye(k)
            )
    u, mu, spread, g = (np.stack(a, axis=1) for a in zip(*kept, strict=True))
    draws = {name: np.exp(g[..., i]) for i, name in enumerate(h.others)}
    for i, name in enumerate(h.medians):
        draws |= {name: np.exp(u[..., i]), f"{name}_mu": mu[..., i]}
        draws[f"{name}_sigma"] = np.exp(spread[..., i])
    return draws


def _ridge(h, u, g):
    """How each subject's inputs must follow the first other unknown to keep its outputs."""
    k, nudges = u.shape[1], 1e-5 * np.eye(u.shape[1] + 2)[:, 1:]
    shifts = np.outer(nudges[:, k], np.eye(len(g))[0])
    f = h.outputs(np.exp(u + nudges[:, None, :k]), np.exp(g + shifts))
    slopes = (f[1:] - f[0]).T.reshape(len(u), -1, k + 1)
    return -(np.linalg.pinv(slopes[..., :k]) @ slopes[..., k:])[..., 0]


def tracer():
    """emcee, in coordinates that straighten the ridge: the data see D, a loss rate and a level."""
    (t, y), rng = problems.tracer_data(), np.random.default_rng(0)

    def unknowns(u):
        k, D, loss, level, sigma = np.exp(np.moveaxis(u, -1, 0))
        v = np.sqrt(4 * D * (loss - k))
        return {"v": v, "D": D, "k": k, "mass": level * np.exp(-5 * v / D), "sigma": sigma}

    @np.errstate(invalid="ignore")
    def density(u):
        *inputs, sigma = unknowns(u).values()
        squares = ((problems.breakthrough(*inputs, t) - y) ** 2).sum(axis=1)
        prior = -(np.log(np.transpose(inputs) / [1, 0.3, 0.02, 4]) ** 2).sum(axis=1) / (2 * 0.7**2)
        prior += half_normal(0.1)(u[:, 4]) - np.log1p(-np.exp(u[:, 0] - u[:, 2]))  # the Jacobian
        return np.nan_to_num(prior - squares / (2 * sigma**2) - len(y) * u[:, 4], nan=-np.inf)

    start = np.log([0.03, 0.4, 0.536, 5 * np.exp(11.25), 0.02]) + rng.normal(0, 1e-3, (40, 5))
    sampler = emcee.EnsembleSampler(40, 5, density, moves=emcee.moves.DEMove(), vectorize=True)
    sampler.run_mcmc(start, 9000)
    return unknowns(sampler.get_chain(discard=1000).swapaxes(0, 1))
