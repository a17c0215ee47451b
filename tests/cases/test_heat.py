import numpy as np
import pytest
from scipy import special, stats

import pymc_multilevel as pmm
from pymc_multilevel.__main__ import main
from pymc_multilevel.cases import heat

pytest.importorskip("skfem")


def test_a_uniform_plate_has_a_linear_profile():
    setup = heat.SETUPS[6]
    depth = np.repeat([heat.HEIGHT - 0.05, 0.05], 10)
    exact = heat.TOP_TEMPERATURE + heat.FLUX * depth / setup.matrix
    assert heat.Plate(setup)(np.full(6, setup.matrix)) == pytest.approx(exact)


def test_the_mesh_error_shrinks_and_is_below_the_noise():
    setup = heat.SETUPS[4]
    coarse, fine, finest = (heat.Plate(setup, n)(np.array(setup.truth)) for n in (1, 2, 4))
    assert 2 * np.abs(finest - fine).max() < np.abs(fine - coarse).max() < heat.NOISE / 2


def test_two_inclusions_match_quadrature():
    model, forward = heat.build(2)
    nodes, weights = np.polynomial.legendre.leggauss(40)
    k = np.stack(np.meshgrid(30 + 10 * nodes, 30 + 10 * nodes), axis=-1).reshape(-1, 2)
    data = model.rvs_to_values[model["temperature"]].data
    log_terms = stats.norm.logpdf(data, forward(k), heat.NOISE).sum(axis=1)
    log_terms += np.log(np.outer(weights, weights).ravel() / 4)
    for method in (pmm.fit_spectral, pmm.fit_transport):
        fit = method(model, random_seed=1)
        assert fit.log_evidence == pytest.approx(special.logsumexp(log_terms), abs=0.005)
        assert np.all(np.abs(fit.mean["k"] - special.softmax(log_terms) @ k) < 0.015 * fit.sd["k"])


def test_the_case_runs(tmp_path, capsys):
    main(
        ["heat", "--inclusions", "2", "--draws", "200", "--chains", "2", "--output", str(tmp_path)]
    )
    (row,) = (line for line in capsys.readouterr().out.splitlines() if "log evidence" in line)
    evidence = [float(word) for word in row.split()[2::3]]
    assert evidence == pytest.approx([evidence[1]] * 4, abs=0.2)
    assert (tmp_path / "heat.png").stat().st_size > 10_000
