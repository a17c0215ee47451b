"""Populations, functions of the table and error models in templates, against SciPy."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import linear
import pymc_multilevel as pmm
from linear import density
from support import QUIET, assert_mean

TABLE = linear.table([1.0, 2.0, 1.5, 2.5]).assign(
    batch=np.repeat(["b2", "b10", "b2", "b1"], 3), weight=np.repeat([60, 70, 80, 95], 3)
)
K = np.array([1.1, 1.9, 1.4, 2.6])
MEAN = K[TABLE["id"]] * TABLE["x"].to_numpy()
FIT = stats.norm(MEAN, 0.5).logpdf(TABLE["y"]).sum()
WEIGHTS = np.array([60, 70, 80, 95])
STANDARD = pmm.Population(pm.Normal, mu=0, sigma=1)
PRIOR = stats.norm.logpdf(K).sum()


def test_known_variability_differs_by_experiment():
    model = linear.template(pmm.Population(pm.Normal, mu=1, sigma="weight")).build(TABLE)
    assert density(model, k=K) == pytest.approx(FIT + stats.norm(1, WEIGHTS).logpdf(K).sum())


@pytest.mark.parametrize(
    "weight",
    [
        lambda table: table["weight"],
        lambda table: table.eval("weight * 1"),
        lambda table: table.groupby("id", observed=True)["weight"].first(),
        lambda table: table.groupby("id", observed=True)["x"].max() / 3 * WEIGHTS,
    ],
)
def test_a_covariate(weight):
    def mu(table):
        covariate = weight(table).to_numpy()
        return pm.Normal("slope") * covariate / 70

    model = linear.template(pmm.Population(pm.Normal, mu=mu, sigma=1)).build(TABLE.astype(str))
    expected = stats.norm(2 * WEIGHTS / 70).logpdf(K).sum() + stats.norm.logpdf(2)
    assert density(model, k=K, slope=2) == pytest.approx(FIT + expected)


@pytest.mark.parametrize("table", [TABLE, TABLE[:-1]])
def test_a_function_of_an_along_column_gives_vectors(table):
    study = linear.template(STANDARD, x=lambda table: table.sort_values("x").x * 60)
    expected = stats.norm(MEAN[: len(table)], 0.5).logpdf(table["y"]).sum()
    assert density(study.build(table.assign(x=table["x"] / 60)), k=K) == pytest.approx(
        PRIOR + expected
    )


def test_a_constraint_takes_earlier_variables_by_name():
    inputs = {"a": pm.Uniform.dist(0, 1), "b": lambda table, a: 1 - a}
    study = pmm.Multilevel(lambda a, b: a + 3 * b, inputs, {"y": pmm.Noise(1)})
    assert density(study.build(TABLE), a=0.25) == pytest.approx(
        stats.norm(2.5).logpdf(TABLE["y"]).sum()
    )


def test_batch_levels():
    batches = pmm.Population(pm.Normal, mu=2, sigma=0.3, by="batch")
    model = linear.template(pmm.Population(pm.Normal, mu=batches, sigma=1)).build(TABLE)
    assert model.coords["batch"] == ("b1", "b2", "b10")
    levels = np.array([2.4, 1.2, 1.8])
    expected = (
        stats.norm(2, 0.3).logpdf(levels).sum() + stats.norm(levels[[1, 2, 1, 0]]).logpdf(K).sum()
    )
    assert density(model, k=K, k_mu=levels) == pytest.approx(FIT + expected)


def test_truncation_keeps_the_density_normalised_and_the_support():
    population = pmm.Population(pm.LogNormal, mu=0.5, sigma=1, upper=3)
    model, base = linear.template(population).build(TABLE), stats.lognorm(1, scale=np.exp(0.5))
    assert density(model, k=K) == pytest.approx(FIT + (base.logpdf(K) - base.logcdf(3)).sum())
    ends = model.rvs_to_transforms[model["k"]].backward(
        np.array([-50.0, 50]), *model["k"].owner.inputs
    )
    np.testing.assert_allclose(ends.eval(mode="FAST_COMPILE"), [0, 3], atol=1e-12)


def three(**options):
    populations = [
        pmm.Population(pm.LogNormal, mu=0.5, sigma=0.4),
        pmm.Population(pm.Weibull, alpha=3, beta=2),
        pmm.Population(pm.Normal, mu=1, sigma=2),
    ]
    inputs = {("a", "b", "c"): pmm.Correlated(*populations, **options)}
    return pmm.Multilevel(lambda a, b, c: a + b + c, inputs, {"y": pmm.Noise(1)}, "id")


MARGINALS = [stats.lognorm(0.4, scale=np.exp(0.5)), stats.weibull_min(3, scale=2), stats.norm(1, 2)]
MATRIX = np.array([[1, 0.6, -0.3], [0.6, 1, 0.2], [-0.3, 0.2, 1]])


def test_correlated_inputs_have_a_gaussian_copula_and_an_lkj_prior():
    x = np.array([K, K[::-1], K - 2])
    z = np.array([stats.norm.ppf(m.cdf(own)) for m, own in zip(MARGINALS, x, strict=True)])
    expected = stats.multivariate_normal(cov=MATRIX).logpdf(z.T).sum() - stats.norm.logpdf(z).sum()
    expected += sum(m.logpdf(own).sum() for m, own in zip(MARGINALS, x, strict=True))
    expected += stats.norm(x.sum(axis=0)[TABLE["id"]]).logpdf(TABLE["y"]).sum()
    point = dict(zip("abc", x, strict=True))
    assert density(three(correlation=MATRIX).build(TABLE), **point) == pytest.approx(expected)
    root = np.sqrt((1 - 0.6**2) * (1 - 0.3**2))
    point |= {
        "a_b_correlation": 0.6,
        "a_c_correlation": -0.3,
        "b_c_partial_correlation": 0.38 / root,
    }
    # Uniform over the 3 x 3 correlation matrices, whose volume is pi^2 / 2.
    assert density(three().build(TABLE), **point) == pytest.approx(
        expected + np.log(root * 2 / np.pi**2)
    )


def test_correlated_inputs_are_drawn_with_their_marginals():
    table = three(correlation=MATRIX).simulate(pd.DataFrame({"id": range(3000)}), random_seed=1)
    z = [stats.norm.ppf(m.cdf(table[name])) for m, name in zip(MARGINALS, "abc", strict=True)]
    for i, j in zip(*np.triu_indices(3), strict=True):
        assert_mean([z[i] * z[j]], MATRIX[i, j])


@pytest.mark.parametrize(
    "population",
    [
        *[
            pmm.Population(f, mean=pm.Beta.dist(9, 9), sd=0.1, centered=False)
            for f in (pm.Normal, pm.Gamma, pm.Beta)
        ],
        pmm.Population(pm.Normal, mu=pm.Beta.dist(9, 9), sigma=0.3, lower=0, centered=False),
    ],
)
def test_the_standardised_form_is_a_change_of_variables(population):
    other = pmm.Population(pm.Weibull, alpha=3, beta=2, centered=False)
    inputs = {("a", "b"): pmm.Correlated(population, other, correlation=0.5)}
    model = pmm.Multilevel(lambda a, b: a + b, inputs, {"y": pmm.Noise(1)}, "id").build(TABLE[:3])
    graphs = [model.logp(), *model.replace_rvs_by_values(model.free_RVs)]
    evaluate = model.compile_fn(graphs, mode="FAST_COMPILE")
    names = [x.name for x in model.value_vars]

    def at(z):
        logp, *x = evaluate({names[0]: z[0], names[1]: z[1:2], names[2]: z[2:]})
        return logp, np.hstack(x)

    z = np.array([0.3, -0.7, 0.4])
    (logp, x), jacobian = at(z), [(at(z + h)[1] - at(z - h)[1]) / 2e-6 for h in 1e-6 * np.eye(3)]
    point = {model.free_RVs[0].name: x[0], "a": x[1:2], "b": x[2:]}
    assert logp == pytest.approx(density(model, **point) + np.linalg.slogdet(jacobian)[1])


def test_each_output_has_its_own_noise_and_gaps():
    table = TABLE.assign(z=np.exp(TABLE["y"]), error=0.1 * TABLE["x"])[::-1]
    table.loc[[1, 5], "y"], table.loc[[0, 5, 7], "z"] = np.nan, np.nan
    observed = {
        "y": pmm.Noise(0.5, correlation_length=2.0),
        "z": pmm.Noise(lambda rows: 2 * rows["error"], log=True),
    }
    study = pmm.Multilevel(
        lambda k, x: {"y": k * x, "z": np.exp(k * x)},
        {"k": STANDARD, "x": "x"},
        observed,
        "id",
        "x",
    )
    table["mean"], expected = K[table["id"]] * table["x"], PRIOR
    expected += np.nansum(
        stats.lognorm(2 * table["error"], scale=np.exp(table["mean"])).logpdf(table["z"])
    )
    for _, own in table.dropna(subset="y").groupby("id"):
        covariance = 0.25 * np.exp(-abs(np.subtract.outer(*[own["x"].to_numpy()] * 2)) / 2)
        expected += stats.multivariate_normal(own["mean"], covariance).logpdf(own["y"])
    assert density(study.build(table), k=K) == pytest.approx(expected)


@pytest.mark.parametrize(
    "covariance", [MATRIX, lambda rows: MATRIX[np.ix_(*[rows["x"].to_numpy(int) - 1] * 2)]]
)
def test_a_given_covariance_serves_experiments_that_lack_a_sensor(covariance):
    table, expected = TABLE.drop([0, 7]), PRIOR
    for label, own in table.groupby("id"):
        places = own["x"].to_numpy(int) - 1
        law = stats.multivariate_normal(K[label] * own["x"], MATRIX[np.ix_(places, places)])
        expected += law.logpdf(own["y"])
    model = linear.template(STANDARD, pmm.Noise(covariance=covariance)).build(table[::-1])
    assert density(model, k=K) == pytest.approx(expected)


def test_noise_may_have_a_population():
    noise = pmm.Noise(pmm.Population(pm.Exponential, lam=1, by="x"))
    sigma, model = np.array([0.2, 0.4, 0.9]), linear.template(STANDARD, noise).build(TABLE)
    expected = stats.norm(MEAN, np.tile(sigma, 4)).logpdf(TABLE["y"]).sum() - sigma.sum()
    assert density(model, k=K, y_sigma=sigma) == pytest.approx(PRIOR + expected)


def build(table=TABLE, **options):
    return linear.template(**options).build(table)


def normal(**parameters):
    return pmm.Population(pm.Normal, **{"mu": 0, "sigma": 1} | parameters)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: build(k=pmm.Population(pm.Gamma, mean=lambda t: t["weight"] - 70, sd=1)),
            "id 0, no Gamma .* mean -10",
        ),
        (lambda: build(k=normal(sigma=lambda t: 80 - t["weight"])), "id 2, 'sigma' is 0"),
        (lambda: build(k=normal(lower=2, upper=1)), "`lower` is not below"),
        (lambda: build(k=normal(mu="batch")), "Give one number"),
        (lambda: build(k=normal(mu=lambda t: [1, 2])), "returned 2 values .* 4 rows"),
        (lambda: build(k=normal(mu=lambda t: t["x"])), "value for each row"),
        (
            lambda: build(k=normal(mu=lambda t: pm.Normal("b") * t["x"].to_numpy())),
            "before it creates",
        ),
        (lambda: build(k=normal(mu=lambda t, h: h)), "asks for 'h'"),
        (
            lambda: build(TABLE.assign(weight="7,5"), k=normal(mu=lambda t: t.weight)),
            "decimal comma",
        ),
        (lambda: build(k=normal(by="x")), "'x' varies within id 0"),
        (lambda: normal(centred=True), "Did you mean 'centered'"),
        (lambda: pmm.Population(pm.Weibull, alpha=1), r"needs the parameters \['beta'\]"),
        (lambda: pmm.Correlated(normal(), normal(), correlation=1.2), "not positive definite"),
        (lambda: build(k=pmm.Correlated(normal(), normal())), "tuple of input names"),
        (lambda: build(noise=pmm.Noise(lambda t: t["x"] - 1)), "`sigma` of 'y' is 0 in row 0"),
        (lambda: build(noise=pmm.Noise(np.ones(12))), "as a column"),
        (
            lambda: build(TABLE.assign(y=TABLE["x"] - 3), noise=pmm.Noise(1, log=True)),
            "'y' is -2 in row 0",
        ),
        (
            lambda: build(
                TABLE.assign(x=TABLE["x"].clip(2)), noise=pmm.Noise(1, correlation_length=1)
            ),
            "x = 2 in one experiment: row . and row .",
        ),
    ],
)
def test_bad_input_is_refused_with_the_cause(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def centered(model, name="k"):
    return np.broadcast_to(
        model.rvs_to_transforms[model[name]].plan().centered, len(model.coords["id"])
    )


@pytest.mark.parametrize("noise", [pmm.Noise("sigma"), pmm.Noise(pm.HalfNormal.dist(3))])
@pytest.mark.parametrize(("sigma", "expected"), [(0.01, True), (5.0, False)])
def test_centering_follows_the_strength_of_the_data(noise, sigma, expected):
    study = linear.template(noise=noise)
    model = study.build(linear.table(np.linspace(1.5, 2.5, 20), sigma).assign(sigma=sigma))
    assert study.forward.runs == 0
    assert (centered(model) == expected).all()
    assert study.forward.runs <= 5 * 20


def test_centering_looks_past_covariates_and_at_each_experiment():
    weight = np.linspace(1, 9, 20)
    population = normal(
        mu=lambda t: pm.Normal("b", 0, 3) * t["w"].to_numpy(), sigma=pm.HalfNormal.dist(1)
    )
    assert not centered(build(linear.table(weight).assign(w=weight.repeat(3)), k=population)).any()
    table = linear.table(weight / 4, 0.01).assign(sigma=np.repeat([0.01, 20], 30))
    assert centered(build(table, noise=pmm.Noise("sigma"))).tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize(("spread", "expected"), [(0.0, False), (3.0, True)])
def test_centering_of_batch_levels(spread, expected):
    batches = normal(mu=pm.Normal.dist(0, 5), sigma=pm.HalfNormal.dist(3), by="batch")
    batch = np.arange(24) % 4
    table = linear.table(spread * batch + np.linspace(-0.5, 0.5, 24)).assign(batch=batch.repeat(3))
    model = build(table, k=normal(mu=batches, sigma=pm.HalfNormal.dist(1)))
    plan = model.rvs_to_transforms[model["k_mu"]].plan()
    assert plan.centered is expected


def test_noise_free_data_integrate_correlated_inputs_out():
    joint = pmm.Correlated(normal(mu=pm.Normal.dist()), normal(sigma=2), correlation=0.5)
    study = pmm.Multilevel(lambda a, b: a + b, {("a", "b"): joint}, {"y": None})
    expected = stats.norm(0.7, np.sqrt(7)).logpdf(TABLE["y"]).sum() + stats.norm.logpdf(0.7)
    assert density(study.build(TABLE), a_mu=0.7) == pytest.approx(expected, abs=0.1)


def test_an_override_needs_no_run():
    study = linear.template(normal(sigma=pm.HalfNormal.dist(1), centered=False))
    assert not centered(study.build(TABLE)).any()
    assert study.forward.runs == 0


def test_a_bug_met_by_the_pilot_is_reported():
    study = pmm.Multilevel(
        lambda k: [][0], {"k": normal(sigma=pm.HalfNormal.dist(1))}, {"y": pmm.Noise(1)}, "id"
    )
    with pytest.raises(pmm.SimulatorError, match="IndexError"):
        study.build(TABLE).logp()


@pytest.mark.parametrize("sigma", [0.005, 5.0])
def test_the_default_converges_for_strong_and_weak_data(sigma):
    table = linear.table(np.linspace(1.5, 2.5, 12), sigma)
    model = build(table, noise=pmm.Noise(sigma))
    idata = pm.sample(
        500, tune=400, chains=2, cores=1, model=model, nuts_sampler="pymc", random_seed=1, **QUIET
    )
    assert idata["sample_stats"]["diverging"].mean() < 0.005
    exact = linear.exact_draws(table, 40_000, sigma)["posterior"]
    for name in ("k_mu", "k_sigma"):
        assert_mean(idata["posterior"][name], float(exact[name].mean()))
