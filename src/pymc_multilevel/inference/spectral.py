"""``fit_spectral``: the posterior as a reference density times an orthogonal expansion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from scipy.special import ndtr

from ..numerics.designs import Seed, growing_design
from ..numerics.frames import Design, Frame, Proposal
from ..numerics.map_choice import choose_map, variance_diagnostic
from ..numerics.quadrature import OUTERMOST, Quadrature
from ..numerics.root_expansion import Reference, RootExpansion, RootFit, fit_root, highest_degree
from .fit import Fit
from .modes import find_modes
from .options import require_count, require_tolerance
from .refinement import LogDensity, refine, require_mass
from .target import Target

MAX_UNKNOWNS = 12
#: Quadrature nodes per replicate, at least. They cost no likelihood evaluation.
_NODES = 4096
#: The largest share of the mass that is taken from the design and not from the expansion.
_MOST_TAIL = 1e-3


@dataclass(frozen=True)
class _Expanded:
    expansion: RootExpansion
    rule: Quadrature
    proposal: Proposal
    #: The largest log-ratio of the expansion to the proposal.
    ceiling: float

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent draws, by rejection."""
        kept = self.rule.points[:0]
        while len(kept) < count:
            points, log_proposal = self.proposal.at(rng.random((_NODES, kept.shape[1])))
            log_chance = self.expansion.log_density(points) - log_proposal - self.ceiling
            kept = np.vstack([kept, points[log_chance > -rng.exponential(size=_NODES)]])
        return kept[:count]


class _Refiner:
    """Grows a design and fits the expansion to all of it, about a fixed or a moving reference."""

    def __init__(
        self,
        density: LogDensity,
        frame: Frame,
        bounded: np.ndarray,
        fixed: Reference | None,
        rng: np.random.Generator,
    ) -> None:
        self.density, self.frame, self.rng = density, frame, rng
        self.bounded, self.fixed, self.reliable = bounded, fixed, False
        self.last_try = 0
        self.design, self.uniform = Design(len(frame)), growing_design("sobol", len(frame), rng)

    def refine(self, allowance: int, shortfall: float) -> _Expanded:
        size, design = len(self.frame), self.design
        if not design:
            count, width = min(allowance, 256 * size + 192 * (size > 1)), 1 + 1.5 / size
            degree = highest_degree(size, count)
            self._extend(self._choices(degree)[0], count // 6, width)  # corrects the frame
            self._extend(self._choices(degree)[-1], count - count // 6, width)
            self.fit = self._best(self._choices(degree))
        else:
            growth = 0.5 if self._bend() else np.clip(shortfall / 2, 0.5, 1)
            count = min(allowance, int(growth * len(design)))
            degree = highest_degree(size, len(design) + count)
            reference = self.fit.expansion.reference
            if reference.curved:
                # Some points ignore the map, to find any mass that it has missed.
                self._extend(self._choices(degree)[0], count // 4, 1 + 1.5 / size)
                self._extend(reference, count - count // 4, 1 + 0.75 / size)
            else:  # higher degrees reach further out, and the design has to follow them
                self._extend(reference, count, (1 + 2 * degree / (size + 1)) ** 0.35)
            self.fit = self._best([reference] if reference.curved else self._choices(degree))
        self.reliable = design.weights @ design.weights < 1 / (10 + size)
        return self._assess()

    def _best(self, references: list[Reference]) -> RootFit:
        fits = (fit_root(self.design, reference, self.rng) for reference in references)
        return min(fits, key=lambda fit: fit.loss)

    def _bend(self) -> bool:
        """Take a transport map as the reference, if that does much better on the design so far."""
        if self.fixed or len(self.design) < 3 * self.last_try:  # trying takes seconds
            return False
        self.last_try = len(self.design)
        present = self.fit.expansion.reference
        to_beat = variance_diagnostic(present.mapping, self.design, slice(None), self.frame) / 2
        if not (mapping := choose_map(self.design, self.frame, self.rng, to_beat)):
            return False
        fit = self._best([Reference(mapping, self.bounded & False)])
        if better := fit.loss < self.fit.loss / 2:
            self.fit = fit
        return better

    def _assess(self) -> _Expanded:
        (expansion, residuals, doubt, loss), design = self.fit, self.design
        reference, size = expansion.reference, len(self.frame)
        proposal = _proposal(reference, 1 + (0.5 if reference.curved else 1.5) / size)
        nodes = max(_NODES, 1 << (len(design) - 1).bit_length())
        rule = Quadrature.of(expansion.log_density, proposal, nodes, self.rng)
        ceiling = rule.log_mass + np.log(rule.weights.max() * len(rule.weights))
        # Parseval's identity gives the mass; nodes that miss some of it are in error by as much.
        rule = rule.with_mass(expansion.log_mass, abs(np.expm1(rule.log_mass - expansion.log_mass)))
        # Where the expansion is down at its own noise, it can swamp the moments of a variable on
        # a log scale. There the design's true values take its place.
        level = rule.level(min(3 * loss, _MOST_TAIL))
        bulk = expansion.log_density(design.points) >= level
        parts = [rule.part(rule.log_values >= level)]
        if design.weights[~bulk].any():
            parts.append(Quadrature.of_design(design, ~bulk))
        rule = replace(Quadrature.joined(parts), log_mass=rule.log_mass)

        far, log_proposal = _proposal(reference, self.width).sobol(nodes, self.rng)
        spurious = np.exp(doubt.log_density(far) - log_proposal - rule.log_mass) / nodes
        counts = expansion.log_density(far) >= level
        rule = rule.checked(design.points[bulk], residuals[bulk]).checked(
            far[counts], spurious[counts]
        )
        outer = np.argsort(self.frame.squared_distance(design.points))[-OUTERMOST:]
        rule = rule.checked(design.points[outer], design.weights[outer])
        return _Expanded(expansion, rule, proposal, ceiling)

    def _choices(self, degree: int) -> list[Reference]:
        """The normal reference; and one that spans the bounds, if the degree can resolve that."""
        if self.fixed:
            return [self.fixed]
        # The posterior's sd in each variable, given the others, as a share of half its range.
        sd = 1 / np.linalg.norm(np.linalg.inv(self.frame.factor), axis=0)
        share = ndtr(self.frame.centre + sd) - ndtr(self.frame.centre - sd)
        boxed = self.bounded & (degree * share > 2.5)
        masks = [boxed & False, boxed] if boxed.any() else [boxed]
        return [Reference.around(self.frame, mask) for mask in masks]

    def _extend(self, reference: Reference, count: int, width: float) -> None:
        proposal, self.width = _proposal(reference, width), width
        points, _ = proposal.at(self.uniform(count))
        self.design.add(proposal, points, self.density(points))
        require_mass(self.design.log_values)
        self.frame = self.frame.matched(self.design.points, self.design.weights)


def _proposal(reference: Reference, width: float) -> Proposal:
    # In a probit, the width 1.4 is close to the Chebyshev density that suits a Legendre fit.
    return Proposal(reference.mapping, np.where(reference.boxed, 1.4, width))


@dataclass(frozen=True, eq=False, repr=False)
class SpectralFit(Fit):
    """A `Fit` with marginal densities and the expansion's coefficients."""

    @property
    def degree(self) -> int:
        """The total degree of the expansion of the root; that of the density is twice as high."""
        return max(piece.expansion.degree for piece in self._pieces)

    @property
    def coefficients(self) -> pd.Series:
        """The coefficients by mode and by degree in each coordinate; their squares sum to one."""
        tables = [
            pd.Series(
                piece.expansion.coefficients
                * np.exp((piece.expansion.log_scale - self.log_evidence) / 2),
                pd.MultiIndex.from_arrays(piece.expansion.indices.T),
            )
            for piece in self._pieces
        ]
        return pd.concat(tables, keys=range(len(tables)), names=["mode"])

    def marginal(self, *labels: str) -> Callable[..., np.ndarray]:
        """The marginal density of one or more elements, from the coefficients.

        It is in closed form under a normal reference, and by quadrature under a curved one.

        Parameters
        ----------
        *labels : str
            Elements of free variables as in `summary`, such as ``"sigma"`` or ``"k[0]"``.

        Returns
        -------
        callable
            Takes one array per label, in the variable's own units. The arrays broadcast.
        """
        coordinates = self._target.coordinates_of(labels, self._rule.points[:16])
        return partial(self._marginal, coordinates, [self._target.labels.index(x) for x in labels])

    @np.errstate(all="ignore")
    def _marginal(
        self, coordinates: list[int], elements: list[int], *values: ArrayLike
    ) -> np.ndarray:
        if len(values) != len(elements):
            raise TypeError(f"This density takes {len(elements)} array(s), not {len(values)}.")
        target, arrays = self._target, np.broadcast_arrays(*values)
        own = np.tile(target.flat_values(target.start[None]), (arrays[0].size, 1))
        own[:, elements] = np.column_stack([x.ravel() for x in arrays])
        points = target.locate(own)
        inside = np.isfinite(points[:, coordinates]).all(axis=1)
        points = np.where(np.isfinite(points), points, target.start)
        density = sum(
            share * piece.expansion.marginal(coordinates, points[:, coordinates])
            for share, piece in zip(self._shares, self._pieces, strict=True)
        )
        step = 1e-4 * self._pieces[0].rule.moments(self._pieces[0].rule.points)[1]
        rise = target.flat_values(points + step) - target.flat_values(points - step)
        stretch = np.abs(rise[:, elements] / (2 * step[coordinates])).prod(axis=1)
        density = np.where(inside & (stretch > 0), density / stretch, 0.0)
        return density.reshape(arrays[0].shape)[()]


def fit_spectral(
    model: pm.Model | None = None,
    *,
    tolerance: float = 0.003,
    max_evaluations: int = 20_000,
    reference: str = "adaptive",
    starts: int = 8,
    random_seed: Seed = None,
) -> SpectralFit:
    """Expand the posterior in polynomials that are orthogonal under a reference density.

    This is the spectral likelihood expansion of Nagel (2017, section 8.4), applied to the square
    root of the density, so that no density, variance or evidence can be negative. The design and
    the degree grow until the leave-one-out errors of evidence and moments are within tolerance.

    Parameters
    ----------
    model : pm.Model, optional
        By default the current one. It may have up to 12 continuous unknowns.
    tolerance : float
        The largest acceptable `Fit.error`.
    max_evaluations : int
        The budget of likelihood evaluations, with the search for modes.
    reference : {"adaptive", "prior"}
        ``"adaptive"`` starts from Laplace's approximation and moves to the posterior's moments,
        and on to a transport map if the posterior is too curved for that.
        ``"prior"`` stays with the prior, which suits weak data only. It is exactly the prior if
        that is normal, lognormal, exponential or uniform, and else the nearest of these.
    starts : int
        The number of searches for a mode. Each mode gets its own expansion.
    random_seed : int or Generator, optional

    Returns
    -------
    SpectralFit
        A `Fit` that also has ``marginal``, ``degree`` and ``coefficients``.

    Raises
    ------
    FidelityError
        If the budget does not suffice.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> with pm.Model():
    ...     y = pm.Binomial("y", 10, pm.Uniform("p"), observed=3)
    ...     fit = pmm.fit_spectral(random_seed=1)
    >>> print(f"{fit.mean['p']:.4f} {fit.log_evidence:.4f} {fit.marginal('p')(0.5):.3f}")
    0.3333 -2.3979 1.289
    """
    require_tolerance(tolerance)
    require_count(max_evaluations=max_evaluations, starts=starts)
    if reference not in ("adaptive", "prior"):
        raise ValueError(f"reference must be 'adaptive' or 'prior', not {reference!r}.")
    target = Target(
        model, "fit_spectral", MAX_UNKNOWNS, tolerance, "pmm.fit_transport up to 16, or "
    )
    rng = np.random.default_rng(random_seed)
    peaks, fixed = find_modes(target, starts, rng, max_evaluations), None
    advice = "use pmm.fit_transport, which suits curved and cut-off posteriors."
    if reference == "prior":
        fixed = Reference.around(find_modes(target, 1, rng, prior=True)[0].frame, target.bounded)
        advice = "use reference='adaptive'."
    begin = partial(_Refiner, bounded=target.bounded, fixed=fixed, rng=rng)
    return refine(SpectralFit, begin, target, peaks, tolerance, max_evaluations, advice)
