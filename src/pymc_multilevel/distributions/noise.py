"""``Noise``: the error between a simulator's output and its measurement."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.tensor import TensorVariable

from ..simulation.signature import suggest
from .covariance import Blocks, check_covariance, covariance_blocks
from .dependence import Independent, Markov, Points
from .discrepancy import Discrepancy
from .error_law import ErrorLaw
from .priors import check_positive, is_prior, register

_KEYWORDS = ["sigma", "relative", "log", "correlation_length", "nu", "covariance", "discrepancy"]


class Noise:
    """Measurement error, with sd = sigma + relative * abs(output).

    Each of ``sigma``, ``relative``, ``correlation_length`` and ``nu`` is a number, an array with
    one value per measurement, a tensor or a prior. A prior (a ``.dist()``) becomes the variable
    ``<output>_<parameter>``. In a template it may also be a column name, a `Population` or a
    function of the table.

    Parameters
    ----------
    sigma, relative : optional
    log : bool
        The error is added to the logarithm of the output.
    correlation_length : optional
        Within an experiment, errors have the correlation exp(-distance / correlation_length).
        The cost is linear in the number of measurements.
    nu : optional
        Degrees of freedom, for Student-t errors. The sd above is then their scale.
    covariance : array of shape (k, k) or (experiments, k, k), optional
        The known covariance of an experiment's k errors, in place of the sd and the correlation.
        In a template it may also be a function of one experiment's rows.
    discrepancy : Legendre or GaussianProcess, optional
        An unknown function of ``along`` that is added to the output of every experiment, or to its
        logarithm. Its coefficients are the variable ``<output>_discrepancy``.

    Examples
    --------
    >>> import pymc as pm, pymc_multilevel as pmm
    >>> noise = pmm.Noise(sigma=pm.HalfNormal.dist(0.5), correlation_length=2.0)
    >>> with pm.Model() as model:
    ...     y = noise("y", pm.Normal("level"), along=[0.0, 1.5, 2.0], observed=[0.9, 1.2, 1.1])
    >>> model.free_RVs
    [level, y_sigma]
    """

    def __init__(
        self,
        sigma: Any = None,
        *,
        relative: Any = None,
        log: bool = False,
        correlation_length: Any = None,
        nu: Any = None,
        covariance: Any = None,
        discrepancy: Discrepancy | None = None,
        **unknown: Any,
    ) -> None:
        for key in unknown:
            raise TypeError(f"Noise has no keyword {key!r}. {suggest(key, _KEYWORDS, 'keywords')}")
        given = {
            "sigma": sigma,
            "relative": relative,
            "correlation_length": correlation_length,
            "nu": nu,
        }
        self.parameters = {key: value for key, value in given.items() if value is not None}
        self.log, self.covariance, self.discrepancy = log, covariance, discrepancy
        if not isinstance(log, bool | np.bool_):
            raise TypeError(f"`log` is {log!r}. Give True, with the sd of the log as `sigma`.")
        if covariance is None and sigma is None and relative is None:
            raise TypeError(
                "Noise needs `sigma`, `relative` or `covariance`. For noise-free data give None in "
                "its place."
            )
        if covariance is not None and (extra := set(self.parameters) - {"nu"}):
            raise TypeError(f"`covariance` holds the sds and correlations. Drop {sorted(extra)}.")
        if log and relative is not None:
            raise TypeError("Noise on logs is relative already. Give `sigma`, without `relative`.")
        if not isinstance(discrepancy, Discrepancy | None):
            raise TypeError(
                f"`discrepancy` is {discrepancy!r}. Give pmm.Legendre(...) or "
                "pmm.GaussianProcess(...)."
            )
        if not (covariance is None or callable(covariance) or isinstance(covariance, list)):
            check_covariance("`covariance`", covariance)

    def __call__(
        self,
        name: str,
        mean: Any,
        *,
        along: Any = None,
        observed: Any = None,
        experiment: Any = None,
        dims: Any = None,
    ) -> TensorVariable:
        """Add the measurements to the current model.

        Parameters
        ----------
        name : str
        mean : tensor
            The simulator's output, of shape ``(*experiments, measurements)``.
        along : array_like, optional
            The time or position of each measurement, in any order; it broadcasts against ``mean``.
            A list of unequal arrays has one per experiment, for a ``mean`` that joins them.
        observed : array_like, optional
            If some are NaN, they are left out, and the variable is a flat vector of the rest.
        experiment : array_like, optional
            The label of each measurement's experiment, if they lie end to end in a flat ``mean``.
        dims : str or tuple of str, optional
        """
        mean = pt.as_tensor(mean)
        if isinstance(observed, Variable) and not isinstance(observed, Constant):
            return self._of_changing_data(name, mean, observed, dims)
        along, series = _join("along", along)
        data, lengths = _join("observed", observed)
        experiment = next((x for x in (experiment, series, lengths) if x is not None), None)
        shape = _shape(name, mean, data, along)
        points = _points(name, shape, along, experiment)
        values = np.zeros(shape) if data is None else data.astype(float)
        kept = np.flatnonzero(~np.isnan(values))
        whole = len(kept) == values.size

        def flat(key: str, x: Any) -> Any:
            x = register(f"{name}_{key}", x) if is_prior(x) and key != "mean" else x
            x = x if isinstance(x, Variable) else _join(key, x)[0]
            if x.ndim == 0 and key != "mean":
                return x
            if isinstance(x, np.ndarray):
                return _spread(name, key, x, shape)[kept]
            x = pt.specify_shape(pt.broadcast_to(x, shape), shape).ravel()
            return x if whole else x[kept]

        parameters = {key: flat(key, value) for key, value in self.parameters.items()}
        law = self.law(name, parameters, points, kept, self.covariance)
        mean = self.corrected(name, flat("mean", mean), points.take(kept))
        shape = shape if whole else kept.shape
        if data is not None:
            data = self.checked(name, values.ravel()[kept], points.take(kept)).reshape(shape)
        return law.register(name, mean, shape, observed=data, dims=dims if whole else None)

    def law(
        self,
        name: str,
        parameters: Mapping[str, Any],
        points: Points,
        kept: np.ndarray,
        covariance: Any,
    ) -> ErrorLaw:
        """The distribution of the ``kept`` points, given parameters with one value for each."""
        own = points.take(kept)
        terms = {key: parameters[key] for key in ("sigma", "relative") if key in parameters}
        for key, value in parameters.items():
            may_vanish = key in terms and len(terms) == 2
            check_positive(f"The `{key}` of {name!r}", value, own.describe, zero=may_vanish)
        if len(terms) == 2 and not any(isinstance(x, Variable) for x in terms.values()):
            check_positive(f"The sd of {name!r}", sum(terms.values()), own.describe)
        dependence = Independent()
        if covariance is not None:
            dependence = Blocks(own, covariance_blocks(name, covariance, points, kept))
        elif "correlation_length" in parameters:
            dependence = Markov(name, own)
        floats = {key: value.astype("float64") for key, value in parameters.items()}
        return ErrorLaw(floats, self.log, dependence)

    def corrected(self, name: str, mean: Any, points: Points, domain: Any = None) -> Any:
        """The output with the discrepancy, whose unknowns are added to the model."""
        if self.discrepancy is None:
            return mean
        along = points.coordinates(f"The discrepancy of {name!r}")
        offset = self.discrepancy(f"{name}_discrepancy", along, domain)
        return mean * pt.exp(offset) if self.log else mean + offset

    def checked(self, name: str, data: np.ndarray, points: Points) -> np.ndarray:
        """The measurements, if this noise can give them."""
        if len(bad := np.flatnonzero(np.isinf(data))):
            raise ValueError(f"{name!r} is infinite in {points.describe(bad[0])}. Make it NaN.")
        if self.log and len(bad := np.flatnonzero(data <= 0)):
            raise ValueError(
                f"{name!r} is {data[bad[0]]:g} in {points.describe(bad[0])}, but noise on logs "
                "needs positive values. Mark it as missing, or use `sigma` and `relative` instead."
            )
        return data

    def _of_changing_data(self, name: str, mean: Any, observed: Any, dims: Any) -> TensorVariable:
        """Data in ``pm.Data`` may change shape, which only plain independent errors can follow."""
        special = self.covariance is not None or "correlation_length" in self.parameters
        if special or self.discrepancy or (self.log and "nu" in self.parameters):
            raise TypeError(f"This noise needs the data of {name!r} as an array, not as pm.Data.")
        given = {
            key: register(f"{name}_{key}", value) if is_prior(value) else value
            for key, value in self.parameters.items()
        }
        law = ErrorLaw(given, self.log, Independent())
        return law.register(name, mean, (-1,), observed=observed, dims=dims)


def _join(key: str, value: Any) -> tuple[Any, np.ndarray | None]:
    """An array, and if it was a ragged list, the number of each element's part."""
    if isinstance(value, Constant):
        value = value.data
    if isinstance(value, Variable | str) or callable(value) or hasattr(value, "family"):
        raise TypeError(f"`{key}` is {value!r}. Outside a template, give its values as an array.")
    if isinstance(value, list | tuple) and len({np.shape(part) for part in value}) > 1:
        return np.concatenate(value), np.repeat(range(len(value)), [len(part) for part in value])
    if np.ma.isMaskedArray(value):
        value = np.ma.filled(value.astype(float), np.nan)
    return None if value is None else np.asarray(value), None


def _shape(name: str, mean: TensorVariable, data: Any, along: Any) -> tuple[int, ...]:
    known = mean.type.shape
    if data is None:
        own = known if None not in known else tuple(mean.shape.eval(mode="FAST_COMPILE").tolist())
        return np.broadcast_shapes(own, np.shape(along))
    pairs = zip(known[::-1], data.shape[::-1], strict=False)
    if mean.ndim > data.ndim or any(size not in (None, 1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name!r} has observations of shape {data.shape}, but a mean of shape {known}. "
            "Reshape one of them."
        )
    if np.isnan(data.astype(float)).all():
        raise ValueError(f"{name!r} has no measurement. Leave `observed` out to draw from it.")
    return data.shape


def _spread(name: str, key: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.broadcast_to(value, shape).ravel()
    except ValueError:
        raise ValueError(
            f"`{key}` has shape {np.shape(value)}, but {name!r} has shape {shape}. Give one value "
            "for each measurement."
        ) from None


def _points(name: str, shape: tuple[int, ...], along: Any, experiment: Any) -> Points:
    series = np.arange(int(np.prod(shape))) // (shape[-1] if shape else 1)
    if experiment is not None:
        labels = _spread(name, "experiment", np.asarray(experiment), shape)
        series = pd.MultiIndex.from_arrays([series, labels]).factorize()[0]
    along = None if along is None else _spread(name, "along", along, shape)
    return Points(series, along, lambda i: f"{name}{list(map(int, np.unravel_index(i, shape)))}")
