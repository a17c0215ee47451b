import itertools
import math

import numpy as np
import pytest
from scipy import special

from pymc_multilevel.numerics import designs, polynomials
from pymc_multilevel.numerics.index_sets import TooManyTerms, total_degree
from pymc_multilevel.numerics.polynomials import Basis

FAMILIES = [
    (polynomials.hermite(12), special.roots_hermitenorm(20)),
    (polynomials.legendre(12), special.roots_legendre(20)),
    (polynomials.laguerre(12, 1.5), special.roots_genlaguerre(20, 1.5)),
    (polynomials.jacobi(12, 2.0, -0.3), special.roots_jacobi(20, 2.0, -0.3)),
    (polynomials.jacobi(12, -0.5, -0.5), special.roots_chebyt(20)),
]


@pytest.mark.parametrize(("recurrence", "rule"), FAMILIES)
def test_families_are_orthonormal_under_gauss_quadrature(recurrence, rule):
    nodes, weights = rule
    values = Basis(total_degree(1, 12), [recurrence])(nodes[:, None])
    np.testing.assert_allclose(values.T * weights @ values / weights.sum(), np.eye(13), atol=1e-10)
    np.testing.assert_allclose(polynomials.stieltjes(12, nodes, weights), recurrence, atol=1e-9)


def test_products_and_their_derivatives():
    basis = Basis.hermite(3, 4)
    z = np.random.default_rng(0).normal(size=(2, 5, 3))
    k = basis.indices.astype(int)
    factors = special.eval_hermitenorm(k, z[..., None, :]) / np.sqrt(special.factorial(k))
    np.testing.assert_allclose(basis(z), factors.prod(-1), atol=1e-12)
    differences = [(basis(z + h) - basis(z - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(basis.jacobian(z), np.stack(differences, -1), atol=1e-7)


@pytest.mark.parametrize("q", [1.0, 0.75, 0.5])
def test_index_sets_match_enumeration_and_are_nested(q):
    grid = itertools.product(range(7), repeat=4)
    expected = {k for k in grid if sum(i**q for i in k) <= 6**q + 1e-9}
    indices, lower = total_degree(4, 6, q), total_degree(4, 5, q)
    assert sorted(map(tuple, indices.tolist())) == sorted(expected)
    np.testing.assert_array_equal(indices[: len(lower)], lower)


def test_a_huge_index_set_is_refused():
    assert len(total_degree(30, 3)) == math.comb(33, 3)
    with pytest.raises(TooManyTerms, match="Lower the degree"):
        total_degree(30, 20, max_terms=10_000)


def test_designs_are_stratified_as_they_grow():
    extend = designs.growing_design("sobol", 3, rng=0)
    for points in np.vstack([extend(5), extend(27)]), designs.latin_hypercube(32, 3, rng=0):
        assert (np.arange(32) == np.sort((32 * points).astype(int), axis=0).T).all()
