"""A linear mixed model, for a rough idea of how far data pin down each experiment's inputs.

The d inputs of experiment i are ``design[i] @ beta + tau[i] * z[i]``, with standard normal beta and
z. Its residuals are linear in them. One factor on each input's tau and one on each output's noise
are fitted by MacKay's (1992) fixed point for the marginal likelihood.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """Arrays of shape (experiments, d), and the noise factor of each residual."""

    inputs: np.ndarray
    tau: np.ndarray
    #: The information in an experiment's data about one input, given its others.
    precision: np.ndarray
    #: The share of the population's variance that its data remove.
    resolved: np.ndarray
    noise: np.ndarray


@dataclass(frozen=True)
class MixedModel:
    #: Of shapes (experiments, d, terms) and (experiments, d).
    design: np.ndarray
    tau: np.ndarray
    #: The least and greatest factors, of shapes (2, d) and (2, outputs).
    tau_range: np.ndarray
    noise_range: np.ndarray
    #: The experiment and the output of each residual.
    owners: np.ndarray
    outputs: np.ndarray

    def fit(self, residuals: np.ndarray, jacobian: np.ndarray) -> Estimate:
        """Fit to the residuals at zero inputs, and their derivatives (residuals, d)."""
        (count, d), kinds = self.tau.shape, self.noise_range.shape[1]
        squares, products = np.zeros((kinds, count, d, d)), np.zeros((kinds, count, d))
        place = self.outputs, self.owners
        np.add.at(squares, place, jacobian[:, :, None] * jacobian[:, None, :])
        np.add.at(products, place, -jacobian * residuals[:, None])
        sizes = np.bincount(self.outputs, minlength=kinds)
        factors, noise = np.ones(d), np.ones(kinds)
        for _ in range(30):
            information, pull = (np.tensordot(noise**-2, x, 1) for x in (squares, products))
            tau, used = self.tau * factors, noise
            inputs, z, resolved, fixed = self._solve(information, pull, tau)
            freedom = resolved.sum(axis=0)
            growth = np.where(freedom > 1, (z**2).sum(axis=0) / freedom.clip(1), 1)
            factors = np.clip(factors * np.sqrt(growth), *self.tau_range)
            misfit = residuals + (jacobian * inputs[self.owners]).sum(axis=1)
            left = sizes * (1 - (freedom.sum() + fixed) / sizes.sum())
            variance = np.bincount(self.outputs, misfit**2, kinds) / left.clip(1)
            noise = np.clip(np.where(left > 1, np.sqrt(variance), noise), *self.noise_range)
        return Estimate(inputs, tau, information.diagonal(0, 1, 2), resolved, used[self.outputs])

    def _solve(
        self, information: np.ndarray, pull: np.ndarray, tau: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """The inputs, z, the resolved shares, and the degrees of freedom that beta takes."""
        design, terms = self.design, self.design.shape[-1]
        scaled = tau[:, :, None] * information
        own = np.linalg.inv(np.eye(tau.shape[1]) + scaled * tau[:, None, :])
        gain, alone = own @ scaled @ design, own @ (tau * pull)[:, :, None]
        reduced = design.mT @ (information @ design - scaled.mT @ gain)
        covariance = np.linalg.inv(np.eye(terms) + reduced.sum(axis=0))
        beta = covariance @ (design.mT @ (pull[:, :, None] - scaled.mT @ alone)).sum(axis=0)[:, 0]
        z = alone[:, :, 0] - gain @ beta
        resolved = 1 - own.diagonal(0, 1, 2) - ((gain @ covariance) * gain).sum(axis=-1)
        return design @ beta + tau * z, z, resolved.clip(0, 1 - 1e-9), terms - covariance.trace()
