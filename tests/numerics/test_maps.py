"""Triangular maps, expansions of a density's root, and the coordinates that both work in."""

from dataclasses import replace

import numpy as np
import pytest

from pymc_multilevel.inference.coordinates import Coordinates
from pymc_multilevel.numerics.frames import Frame, Proposal, log_density
from pymc_multilevel.numerics.index_sets import total_degree
from pymc_multilevel.numerics.map_fit import Likeness
from pymc_multilevel.numerics.quadrature import Quadrature
from pymc_multilevel.numerics.root_expansion import Reference, RootExpansion
from pymc_multilevel.numerics.triangular import Triangular

SEEDS = pytest.mark.parametrize("seed", range(4))


def random_frame(rng):
    return Frame.spanned(rng.normal(size=3), np.eye(3) + 0.3 * rng.normal(size=(3, 3)))


def random_map(rng, size):
    mapping = Triangular.linear(random_frame(rng), rng.permutation(3)).raised().raised()
    return replace(mapping, coefficients=size * rng.normal(size=len(mapping.coefficients)))


@SEEDS
def test_any_coefficients_give_a_bijection_with_the_stated_jacobian(seed):
    rng = np.random.default_rng(seed)
    mapping = random_map(rng, 0.05)
    points = mapping.frame.points(4 * rng.normal(size=(200, 3)))[:, np.argsort(mapping.order)]
    scores, log_slope = mapping.scores(points)
    assert mapping.points(scores) == pytest.approx(points, abs=1e-6)
    steps = 1e-5 * np.eye(3)
    columns = [mapping.scores(points + h)[0] - mapping.scores(points - h)[0] for h in steps]
    jacobians = np.stack(columns, axis=-1)[..., mapping.order] / 2e-5
    diagonals = np.diagonal(jacobians, axis1=1, axis2=2)
    assert np.all(diagonals > 0)
    assert np.log(diagonals).sum(axis=1) == pytest.approx(log_slope, abs=1e-4)


@SEEDS
def test_the_gradient_in_the_coefficients_is_exact(seed):
    rng = np.random.default_rng(seed)
    mapping = random_map(rng, 0.05)
    points, direction = 2 * rng.normal(size=(50, 3)), rng.normal(size=len(mapping.coefficients))
    values, derivatives = Likeness(mapping, points)(mapping.coefficients)
    ahead, behind = (
        log_density(replace(mapping, coefficients=mapping.coefficients + h * direction), points)
        for h in (1e-6, -1e-6)
    )
    assert values == pytest.approx(log_density(mapping, points))
    assert derivatives @ direction == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


@SEEDS
@pytest.mark.parametrize("kind", ["normal", "boxed", "curved"])
def test_marginals_and_mass_agree_with_integrating_the_density(seed, kind):
    rng = np.random.default_rng(seed)
    boxed = np.array([False, kind == "boxed", False])
    reference = Reference.around(random_frame(rng), boxed)
    if kind == "curved":
        reference = Reference(random_map(rng, 0.01), boxed)
    indices = total_degree(3, 3)
    expansion = RootExpansion(reference, indices, np.r_[1, 0.1 * rng.normal(size=19)], 2.0)
    rule = Quadrature.of(expansion.log_density, Proposal(reference.mapping, 1.3), 2048, rng)
    assert abs(rule.log_mass - expansion.log_mass) < 5 * rule.log_mass_error < 0.01

    variables, point = rng.permutation(3), reference.mapping.points(rng.normal(size=(1, 3)))
    grid = np.linspace(-12, 12, 1201)
    line = point + np.outer(grid, np.eye(3)[variables[2]])
    exact = np.trapezoid(np.exp(expansion.log_density(line) - expansion.log_mass), grid)
    pair = variables[:2].tolist()
    assert expansion.marginal(pair, point[:, pair]) == pytest.approx([exact], rel=1e-3)
    exact = np.trapezoid(
        expansion.marginal(pair, point[:, pair] + np.outer(grid[::5], [0, 1])), grid[::5]
    )
    assert expansion.marginal(pair[:1], point[:, pair[:1]]) == pytest.approx([exact], rel=0.01)


def test_coordinates_invert_and_differentiate_far_into_the_tails():
    kinds = np.arange(3)
    coordinates = Coordinates(kinds == 0, kinds == 1, np.full(3, 0.7))
    points = np.linspace(-30, 30, 41)[:, None] * np.ones(3)
    values, log_stretch, bend = coordinates.to_pymc(points)
    ahead, behind = (np.array(coordinates.to_pymc(points + h)) for h in (1e-5, -1e-5))
    slopes = (ahead - behind) / 2e-5
    assert coordinates.from_pymc(values) == pytest.approx(points, abs=1e-9)
    assert np.exp(log_stretch) == pytest.approx(slopes[0], rel=1e-6)
    assert bend == pytest.approx(slopes[1], abs=1e-6)
