"""PushForward's log-density and gradient, against closed forms and quadrature."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_multilevel as pmm
from pymc_multilevel.distributions.families import Family
from pymc_multilevel.forward.graph import simulator_calls
from pymc_multilevel.forward.interpreter import Interpreter

N, LN, U = pm.Normal.dist, pm.LogNormal.dist, pm.Uniform.dist
normal = stats.norm.pdf
SENSORS = np.arange(1.0, 5.0)


def add(a, b):
    return a + b


def build(function, inputs, y, signature=None, **options):
    """A model with one unknown s near 1; its pointwise log-likelihood, and their sum's slope."""
    forward = pmm.ForwardModel(function, signature, vectorized=True)
    with pm.Model() as model:
        s = pm.LogNormal("s", 0, 0.2, default_transform=None)
        options = {key: x(s) if callable(x) else x for key, x in options.items()}
        variable = pmm.PushForward("y", forward, inputs(s), observed=y, **options)
    (logp,), (value,) = model.logp(variable, sum=False), model.value_vars
    outputs = [logp] if options.get("fresh") else [logp, pt.grad(logp.sum(), value)]
    return Interpreter([value], outputs), forward, model


def assert_matches(function, exact, tolerance=0.1, slope=0.5, at=(1.0, 1.1)):
    """The tolerance is PushForward's default; ``slope`` is a tenth of a score's typical size."""
    for s in at:
        logp, gradient = function(s)
        assert np.linalg.norm(logp - exact(s)) < tolerance
        expected = (exact(s + 1e-5) - exact(s - 1e-5)).sum() / 2e-5
        assert gradient == pytest.approx(expected, abs=slope)


def integral(integrand, low, high):
    x = np.linspace(low, high, 20001)[:, None]
    return np.log(np.trapezoid(integrand(x), x, axis=0))


def trapezoid(y, s):
    return np.log(np.minimum(np.minimum(y, 0.5), s + 0.5 - y) / (0.5 * s))


def smeared_uniform(y, s, sd):
    return np.log((stats.norm.cdf(y / sd) - stats.norm.cdf((y - s) / sd)) / s)


EXACT = {
    "sum of normals": (
        lambda a, b, c: a + b - c,
        lambda s: {"a": N(s, s), "b": N(0, 0.5), "c": N(0, 2)},
        lambda y, s: stats.norm(s, np.sqrt(s**2 + 4.25)).logpdf(y),
    ),
    "product of lognormals": (
        lambda a, b: a * b,
        lambda s: {"a": LN(20, s), "b": LN(s, 0.5)},
        lambda y, s: stats.lognorm(np.hypot(s, 0.5), scale=np.exp(20 + s)).logpdf(y),
    ),
    "exp": (lambda a: np.exp(a), lambda s: {"a": N(0, s)}, lambda y, s: stats.lognorm(s).logpdf(y)),
    "square": (
        lambda a: a**2,
        lambda s: {"a": N(s, 1)},
        lambda y, s: stats.ncx2(1, s**2).logpdf(y),
    ),
    "uniform": (lambda a: 2 * a, lambda s: {"a": U(0, s)}, lambda y, s: 0 * y - np.log(2 * s)),
    "beta": (
        lambda a: 3 * a,
        lambda s: {"a": pm.Beta.dist(2 * s, 1 / s)},
        lambda y, s: stats.beta(2 * s, 1 / s, scale=3).logpdf(y),
    ),
    "weak input": (
        lambda a, b: 1e-4 * a + b,
        lambda s: {"a": N(0, 1), "b": N(0, s)},
        lambda y, s: stats.norm(0, s).logpdf(y),
    ),
    "correlated": (
        lambda a, b: a - 2 * b,
        lambda s: {("a", "b"): pm.MvNormal.dist([s, 0], pt.stacklists([[s, s / 2], [s / 2, 1]]))},
        lambda y, s: stats.norm(s, np.sqrt(4 - s)).logpdf(y),
    ),
    "two outputs": (
        lambda a, b, c: np.stack([a + b, a + c], axis=-1),
        lambda s: {"a": N(0, s), "b": N(0, 1), "c": N(0, 1)},
        lambda y, s: stats.multivariate_normal(cov=np.eye(2) + s**2).logpdf(y),
    ),
}
APPROXIMATE = {
    "fold": (
        lambda a, b: a**2 + b,
        lambda s: {"a": N(0, s), "b": N(0, 0.5)},
        lambda y, s: integral(lambda x: normal(x, 0, s) * normal(y - x**2, 0, 0.5), -8, 8),
    ),
    "two folds": (
        lambda a, b: a**2 + b**2,
        lambda s: {"a": N(0, s), "b": N(0, s)},
        lambda y, s: stats.expon(scale=2 * s**2).logpdf(y),
    ),
    "kink": (
        lambda a: abs(a),
        lambda s: {"a": N(s, 1)},
        lambda y, s: stats.foldnorm(s).logpdf(y),
    ),
    "hard edge": (
        add,
        lambda s: {"a": U(0, s), "b": N(0, 0.1)},
        lambda y, s: smeared_uniform(y, s, 0.1),
    ),
    "two hard edges": (add, lambda s: {"a": U(0, s), "b": U(0, 0.5)}, trapezoid),
    "gammas": (
        add,
        lambda s: {"a": pm.Gamma.dist(2 * s, 1), "b": pm.Exponential.dist(1)},
        lambda y, s: stats.gamma(2 * s + 1).logpdf(y),
    ),
    "two curved outputs": (
        lambda a, b: np.stack([a + b, np.exp(a - b)], axis=-1),
        lambda s: {"a": N(0, s / 2), "b": N(0, s / 2)},
        lambda y, s: (
            stats.norm(0, s / 2**0.5).logpdf(y[:, 0]) + stats.lognorm(s / 2**0.5).logpdf(y[:, 1])
        ),
    ),
}


def draw(function, inputs, count=30):
    arguments = {}
    for seed, (key, dist) in enumerate(inputs(1.0).items()):
        x = pm.draw(dist, count, random_seed=seed, mode=pytensor.compile.Mode("py", None))
        arguments |= dict(zip(key, x.T, strict=True)) if isinstance(key, tuple) else {key: x}
    return function(**arguments)


@pytest.mark.parametrize("case", EXACT)
def test_closed_forms_are_exact_far_from_the_data_too(case):
    function, inputs, exact = EXACT[case]
    y = draw(function, inputs)
    logp = build(function, inputs, y)[0]
    assert_matches(logp, lambda s: exact(y, s), 1e-5, 1e-3, at=(1.0, 2.5))


@pytest.mark.parametrize("case", APPROXIMATE)
def test_folds_and_edges_meet_the_tolerance(case):
    function, inputs, exact = APPROXIMATE[case]
    y = draw(function, inputs)
    assert_matches(build(function, inputs, y)[0], lambda s: exact(y, s))


def test_many_observations_get_a_finer_rule():
    def exact(y, s):
        return special.logsumexp(stats.norm.logpdf(y[:, None] - (s * z) ** 2, 0, 0.5) - z**2 / 2, 1)

    (function, inputs, _), z = APPROXIMATE["fold"], np.linspace(-7, 7, 701)
    y = draw(function, inputs, 3000)
    logp = build(function, inputs, y)[0]
    # The posterior sd of s is about 0.02, so this is how far the posterior moves, in sds.
    errors = [(logp(s)[0] - exact(y, s)).sum() for s in (1, 1.02, 1.04)]
    assert np.abs(np.diff(errors)).max() < 0.05


@pytest.mark.parametrize("case", ["fold", "hard edge"])
def test_solving_for_a_fold_or_a_hard_edge_is_refused(case):
    function, inputs, _ = APPROXIMATE[case]
    with pytest.raises(pmm.FidelityError, match=r"(?s)roots along a.*wrong gradient.*solve_for"):
        build(function, inputs, draw(function, inputs), solve_for="a")


def test_solve_for_and_points_are_obeyed():
    function, inputs, exact = APPROXIMATE["fold"]
    y = draw(function, inputs)
    logp, _, model = build(function, inputs, y, solve_for="b", points=512)
    assert pmm.PushForward.describe(model.y) == "roots along b, 512 Sobol points x 4 nodes"
    assert_matches(logp, lambda s: exact(y, s))


def test_outside_the_support_the_density_is_zero():
    logp = build(lambda a: 2 * a, lambda s: {"a": U(0, s)}, np.array([0.3, 1.9]))[0]
    assert logp(0.9)[0].tolist() == pytest.approx([-np.log(1.8), -np.inf])
    assert logp(-1.0)[0].max() == -np.inf


@pytest.mark.parametrize("bandwidth", [0.5, (0.5, 0.8)])
def test_a_fixed_bandwidth_adds_its_variance(bandwidth):
    function, inputs, _ = EXACT["two outputs"]
    y, extra = draw(function, inputs), np.eye(2) * np.square(bandwidth)
    logp = build(function, inputs, y, bandwidth=bandwidth, points=2**14)[0]
    assert_matches(
        logp, lambda s: stats.multivariate_normal(cov=np.eye(2) + s**2 + extra).logpdf(y)
    )


def test_the_automatic_bandwidth_follows_correlated_outputs():
    function, inputs = (
        lambda a, b: np.stack([a, a + b], -1),
        lambda s: {"a": N(0, s), "b": N(0, 0.01)},
    )
    y = draw(function, inputs)
    logp = build(function, inputs, y, method="kde", points=2**15)[0]
    assert_matches(
        logp, lambda s: np.log(normal(y[:, 0], 0, s) * normal(np.diff(y)[:, 0], 0, 0.01))
    )


def test_kde_stays_finite_and_steep_in_the_tails():
    logp = build(add, lambda s: {"a": N(s, 1), "b": N(0, 1)}, np.ones(1), bandwidth=0.1)[0]
    value, slope = logp(1001.0)
    assert value == pytest.approx(-0.5 * (1000 / 0.1) ** 2, rel=0.02)
    assert slope == pytest.approx(-1000 / 0.1**2, rel=0.02)


def test_fresh_draws_scatter_about_the_smoothed_density_and_have_no_gradient():
    inputs, y = lambda s: {"a": N(0, s), "b": N(0, 1)}, np.array([0.5])
    logp, _, model = build(add, inputs, y, bandwidth=0.3, points=500, fresh=True)
    densities = np.exp([logp(1.0)[0][0] for _ in range(100)])
    assert len(set(densities)) == 100
    assert abs(densities.mean() - normal(0.5, 0, 2.09**0.5)) < 4 * densities.std() / 10
    with pytest.raises(pytensor.gradient.NullTypeGradError, match="Metropolis"):
        model.dlogp()


@pytest.mark.parametrize("sd", [1.0, 0.1, 1e-3, 1e-9, 0.0])
def test_noise_stays_accurate_as_it_vanishes(sd):
    y = np.exp(np.linspace(-1.2, 1.5, 12))

    def exact(s):
        if sd < 0.5:
            return integral(lambda e: normal(e) * stats.lognorm(s).pdf(y - sd * e), -7, 7)
        return integral(lambda x: normal(x, 0, s) * normal(y - np.exp(x), 0, sd), -8, 8)

    assert_matches(
        build(lambda a: np.exp(a), lambda s: {"a": N(0, s)}, y, noise=sd)[0], exact, 0.05
    )


def test_unknown_noise_is_exact_from_tiny_to_dominant():
    y = np.linspace(-2, 2, 9)
    logp = build(lambda a: 2 * a, lambda s: {"a": N(0, 0.5)}, y, noise=lambda s: s)[0]
    exact = lambda s: stats.norm(0, np.hypot(1, s)).logpdf(y)  # noqa: E731
    assert_matches(logp, exact, 1e-8, 1e-4, at=(1e-4, 1, 100))


def test_noise_gives_more_sensors_than_inputs_a_density():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(10, 1)) * SENSORS + rng.normal(0, 0.1, (10, 4))
    inputs = lambda s: {"a": N(0, s), "x": SENSORS}  # noqa: E731
    logp = build(lambda a, x: a[:, None] * x, inputs, y, "(),(k)->(k)", noise=0.1)[0]
    cov = np.outer(SENSORS, SENSORS)
    assert_matches(
        logp, lambda s: stats.multivariate_normal(cov=s**2 * cov + np.eye(4) / 100).logpdf(y)
    )


def test_equal_conditions_share_runs_and_others_do_not():
    runs = []
    for load in (np.tile([1.0, 2, 3], 2), np.tile([1.0, 2, 3], 200), np.arange(1.0, 7)):
        y = load * np.linspace(-1, 2, len(load))
        inputs = lambda s, load=load: {"a": N(s, 1), "b": N(0, 1 / load), "load": load}  # noqa: E731
        logp, forward, _ = build(lambda a, b, load: load * (a + b), inputs, y, points=32)
        before = forward.runs
        np.testing.assert_allclose(
            logp(1.2)[0], stats.norm(1.2 * load, np.hypot(load, 1)).logpdf(y)
        )
        runs.append(forward.runs - before)
    assert runs[0] == runs[1]
    assert runs[2] == pytest.approx(2 * runs[0], rel=0.05)


@pytest.mark.parametrize("options", [{}, {"method": "kde", "points": 4096}])
def test_inputs_with_a_value_per_experiment_are_conditioned_on(options):
    x = np.linspace(-1, 1, 5)
    inputs = lambda s: {"a": s * x, "b": pm.Gamma.dist(4 + s * x**2, 1)}  # noqa: E731
    logp = build(add, inputs, 3 + 2 * x, **options)[0]
    assert_matches(logp, lambda s: stats.gamma(4 + s * x**2).logpdf(3 + 2 * x - s * x), 0.05, 0.05)


def test_a_vector_input_and_a_text_condition():
    kind, y = np.array(["sum", "mean", "sum"]), np.array([0.3, -0.2, 2.0])
    inputs = lambda s: {"x": N(0, s * np.array([1, 2, 2])), "kind": kind}  # noqa: E731
    total = lambda x, kind: x.sum(axis=1) / np.where(kind == "mean", 3, 1)  # noqa: E731
    logp = build(total, inputs, y, "(n),()->()")[0]
    assert_matches(logp, lambda s: stats.norm(0, s * np.array([3, 1, 3])).logpdf(y), 1e-8, 1e-4)


@pytest.mark.parametrize("options", [{}, {"bandwidth": 0.1}])
def test_failed_runs_lose_their_mass(options):
    y = np.linspace(-2, 1.5, 8)
    function = lambda a, b: np.where(a > 0.5, np.nan, a + b)  # noqa: E731
    logp, forward, _ = build(function, lambda s: {"a": N(0, s), "b": N(0, 1)}, y, **options)
    value, slope = logp(1.0)
    expected = integral(lambda a: normal(a) * normal(y - a), -8, 0.5)
    np.testing.assert_allclose(value, expected, atol=0.05)  # spreading the mass would add 0.37
    assert np.isfinite(slope)
    assert forward.failures > 0


def test_the_simulator_is_visible_and_only_conditions_are_constants():
    inputs = lambda s: {"a": N(s, 1), "b": U(0, 1), "load": 2.0}  # noqa: E731
    model = build(lambda a, b, load: load * (a + b), inputs, np.array([2.0, 3.0]))[2]
    calls = simulator_calls([model.logp()])
    assert {call.op.layout.varied for call in calls} == {(0, 1)}


@pytest.mark.parametrize(
    ("dist", "exact"),
    [
        (lambda s: pm.Beta.dist(mu=0.6 * s, sigma=0.2), lambda s: stats.beta(*_shapes(0.6 * s))),
        (lambda s: pm.Gamma.dist(2 * s, s), lambda s: stats.gamma(2 * s, scale=1 / s)),
        (lambda s: pm.InverseGamma.dist(3 * s, s), lambda s: stats.invgamma(3 * s, scale=s)),
        (lambda s: pm.StudentT.dist(4 * s, mu=1, sigma=s), lambda s: stats.t(4 * s, 1, s)),
        (lambda s: pm.Weibull.dist(2 * s, s), lambda s: stats.weibull_min(2 * s, scale=s)),
        (lambda s: pm.Gumbel.dist(s, s), lambda s: stats.gumbel_r(s, s)),
        (lambda s: pm.HalfNormal.dist(s), lambda s: stats.halfnorm(0, s)),
        (
            lambda s: pm.TruncatedNormal.dist(s, s, lower=12),
            lambda s: stats.truncnorm(12 / s - 1, np.inf, s, s),
        ),
        (
            lambda s: pm.Truncated.dist(pm.Weibull.dist(2, s), upper=1.5),
            lambda s: stats.truncweibull_min(2, 0, 1.5 / s, scale=s),
        ),
    ],
)
def test_quantiles_have_gradients_in_every_parameter(dist, exact):
    s, z = pt.scalar(), np.linspace(-2, 3, 6)[:, None]
    family, params, _ = Family.of(dist(s))
    (x,) = family.from_scores([z], params)
    value, slope = Interpreter([s], [x, pt.grad(x.sum(), s)])(1.0)
    below, at, above = (exact(s).ppf(special.ndtr(z)) for s in (1 - 1e-5, 1, 1 + 1e-5))
    np.testing.assert_allclose(value, at, rtol=1e-4, atol=1e-9)
    assert slope == pytest.approx((above - below).sum() / 2e-5, rel=1e-3)


def _shapes(mean):
    return np.array([mean, 1 - mean]) * (mean * (1 - mean) / 0.04 - 1)
