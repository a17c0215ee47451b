"""``Chaos``: a fitted polynomial chaos surrogate."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ..numerics.expansion import Expansion, evaluate, read_only
from ..numerics.marginals import apply_warps
from ..numerics.memory import require_memory
from ..simulation.signature import Parameters
from ..simulation.surrogate_gradient import SurrogateGradient
from .shapes import is_tensor

# PyTensor and xarray are imported where they are used: they take longer than most fits.
if TYPE_CHECKING:
    import xarray as xr

#: A fit that leaves more than this share of the variance unexplained is reported as poor.
POOR = 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Chaos:
    """A polynomial chaos surrogate, made by `fit_chaos` or `Chaos.load`. It is immutable.

    Call it with points of shape (..., inputs), or with one argument per input, by position or by
    name; those broadcast. The result is ``(..., *output_shape)``. Arrays give an array and are
    refused outside the marginals' support. Tensors give a tensor with exact gradients, and such
    points have zero likelihood.

    Attributes
    ----------
    names : tuple of str
        The inputs.
    output_shape : tuple
        ``()`` or ``(outputs,)``.
    loo_error : float
        The mean square leave-one-out error over the variance, both summed over the outputs. It
        includes the truncation of the principal components and the effect of choosing terms.
    loo_errors : ndarray of shape output_shape
        The same for each output.
    training_runs, failed_runs : int
        The runs that it was fitted to, and those that were set aside as NaN.

    Examples
    --------
    >>> import numpy as np, pymc_multilevel as pmm
    >>> from scipy import stats
    >>> x = np.random.default_rng(1).normal(size=(30, 2))
    >>> chaos = pmm.fit_chaos(x, x[:, 0] + 2 * x[:, 1], {"a": stats.norm(), "b": stats.norm()})
    >>> chaos([1.0, 1.0]).round(9), chaos(a=[0.5, 1.0], b=1.0).round(9)
    (np.float64(3.0), array([2.5, 3. ]))
    >>> chaos.sobol()["first"].sel(input="b").round(9).item()
    0.8
    """

    expansion: Expansion
    names: tuple[str, ...]
    output_shape: tuple[int, ...]
    loo_error: float
    loo_errors: np.ndarray
    training_runs: int
    failed_runs: int

    takes_tensors: ClassVar[bool] = True
    #: Calling a surrogate runs no simulator.
    runs: ClassVar[int] = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "loo_errors", self._shaped(self.loo_errors))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        outputs = "".join(
            f"{n} outputs in {self.components} components, " for n in self.output_shape
        )
        return (
            f"Chaos(inputs {', '.join(self.names)}; {outputs}{self.terms} terms up to degree "
            f"{self.degree}, loo_error={self.loo_error:.2g}{', a poor fit' * self.poor})"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        x = self._points(args, kwargs)
        if not isinstance(x, np.ndarray):
            from .chaos_op import Expand

            y = Expand(self.expansion)(x)
            return y if self.output_shape else y[..., 0]
        rows = x.reshape(-1, len(self.names))
        if len(rows) > 1:  # one point takes only a few times as long as this check
            self._require_memory(len(rows), len(self.expansion.offset))
        y, outside = evaluate(rows, *self.expansion.arrays)
        if outside:
            refuse_outside(rows, self.expansion.warps, self.names)
        return y.reshape(x.shape[:-1] + self.output_shape)[()]

    def jacobian(self, /, *args: Any, **kwargs: Any) -> np.ndarray:
        """Exact derivatives, of shape ``(..., *output_shape, inputs)``, at arrays as for a call."""
        x = self._points(args, kwargs)
        if is_tensor(x):
            raise TypeError("`jacobian` takes arrays. For tensors, use pytensor.grad on a call.")
        rows = x.reshape(-1, len(self.names))
        outputs, inputs = len(self.expansion.offset), len(self.names)
        each = outputs * inputs + self.components * (self.components + 2 * inputs)
        self._require_memory(len(rows), each)
        refuse_outside(rows, self.expansion.warps, self.names)
        return self.expansion.jacobian(rows).reshape(*x.shape[:-1], *self.output_shape, inputs)

    @cached_property
    def parameters(self) -> Parameters:
        """The inputs, as templates look them up."""
        return Parameters(self.names, self.names, len(self.names), any_keyword=False)

    @property
    def poor(self) -> bool:
        """Whether ``loo_error``, or its mean over the outputs, is above 0.1."""
        return bool(max(self.loo_error, np.mean(self.loo_errors)) > POOR)

    @property
    def degree(self) -> int:
        """The highest total degree of a term."""
        return int(self.expansion.indices.sum(axis=1).max())

    @property
    def terms(self) -> int:
        """The number of distinct terms."""
        return len(self.expansion.indices)

    @property
    def components(self) -> int:
        """The number of principal components, or of outputs if they were fitted one by one."""
        return len(self.expansion.loadings)

    @property
    def mean(self) -> Any:
        """The mean under the marginals, of shape ``output_shape``."""
        return self._shaped(self.expansion.mean)

    @property
    def variance(self) -> Any:
        """The variance under the marginals, of shape ``output_shape``."""
        return self._shaped(self.expansion.partial_variances()[1].sum(axis=0))

    def sobol(self, aggregate: bool = False) -> "xr.Dataset":
        """Sobol indices, from the coefficients.

        Parameters
        ----------
        aggregate : bool
            For several outputs, give one index per input: the outputs' indices weighted by
            their variances.

        Returns
        -------
        xarray.Dataset
            ``first`` and ``total`` along ``input``, and ``second`` along ``input`` and ``other``
            with a zero diagonal. Several outputs add the last dimension ``output``; one that
            is constant has no indices, and gets NaN.
        """
        import xarray as xr

        merged = aggregate or not self.output_shape
        require_memory(
            len(self.expansion.offset) * 2 * (self.terms + (not merged) * len(self.names) ** 2),
            f"The Sobol indices of {len(self.expansion.offset):,} outputs",
            "Pass aggregate=True, or fit fewer outputs.",
        )
        sets, variances = self.expansion.partial_variances()
        if not variances.any():
            raise ValueError(
                "No input explains any of the output's variance in this fit, so it has no Sobol "
                "indices. Add runs, and check that the rows of x and y belong together."
            )
        errors = np.atleast_1d(self.loo_error if merged else self.loo_errors)
        if poor := np.flatnonzero(errors > POOR).tolist():
            where = "" if merged else f" for {len(poor)} output(s), such as {poor[:5]}"
            warnings.warn(
                f"The fit is poor{where}: its leave-one-out error reaches {errors.max():.2g} of "
                "the variance, so these Sobol indices are unreliable. Add runs.",
                stacklevel=2,
            )
        variances = variances.sum(axis=1) if merged else variances
        with np.errstate(invalid="ignore"):
            shares = variances / variances.sum(axis=0)
        members, order = sets.T.astype(float), sets.sum(axis=1)
        second = np.array([members * (row * (order == 2)) @ shares for row in members])
        second[np.diag_indices(len(members))] *= 0
        output = () if merged else ("output",)
        coords: dict[str, Any] = {"input": list(self.names), "other": list(self.names)}
        return xr.Dataset(
            {
                "first": (("input", *output), members * (order == 1) @ shares),
                "total": (("input", *output), members @ shares),
                "second": (("input", "other", *output), second),
            },
            coords | {name: np.arange(len(errors)) for name in output},
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the surrogate to a NetCDF file, which every later release can `load`."""
        from .chaos_file import write

        write(path, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Chaos":
        """Read what `save` wrote. The file holds numbers and names only; no code is run."""
        from .chaos_file import read

        return cls(**read(path))

    def gradient_method(self) -> SurrogateGradient:
        """What ``ForwardModel(gradient=surrogate)`` differentiates with."""
        by_position = self.names == default_names(len(self.names))
        return SurrogateGradient(self.expansion, self.names, by_position)

    def _require_memory(self, points: int, each: int) -> None:
        require_memory(points * each, f"The result for {points:,} points", "Take them in parts.")

    def _shaped(self, values: Any) -> Any:
        return read_only(values).reshape(self.output_shape)[()]

    def _points(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The arguments of a call as one array or tensor of shape (..., inputs)."""
        count = len(self.names)
        if kwargs or len(args) != 1:
            return _stack(list(self.parameters.bind(args, kwargs)[0].values()))
        (x,) = args
        if type(x) is np.ndarray and x.shape[-1:] == (count,) != (1,):  # the common case, quickly
            return x.astype(float, order="C")
        if hasattr(x, "keys"):  # a dict, a table or one of its rows
            if all(name in x for name in self.names):
                return _stack([x[name] for name in self.names])
            is_table = hasattr(x, "columns")
            if isinstance(x, Mapping) or (is_table and self.names != default_names(count)):
                self.parameters.check([name for name in self.names if name in x])
        x = _numbers(x)
        shape = x.type.shape if is_tensor(x) else x.shape
        if count == 1 and (len(shape) < 2 or shape[-1] != 1):
            return x[..., None]
        if not shape or shape[-1] not in (count, None):
            raise ValueError(
                f"The points have shape {shape}, but the surrogate needs (..., {count}): one "
                f"column for each of {list(self.names)}. Or give the inputs by name."
            )
        return _tensors().specify_shape(x, (*shape[:-1], count)) if shape[-1] is None else x


def default_names(count: int) -> tuple[str, ...]:
    """The names of inputs that were given none."""
    return tuple(f"x{i + 1}" for i in range(count))


def refuse_outside(x: np.ndarray, warps: np.ndarray, names: Sequence[str]) -> None:
    """Raise if any of the points (points, inputs) is outside the marginals' support."""
    outside = np.isnan(apply_warps(x, warps))
    if outside.any():
        column, row = np.argwhere(outside)[0]
        lower, upper = warps[column, -2:]
        raise ValueError(
            f"{outside.any(axis=0).sum()} of {len(x)} points are outside the support of the "
            f"marginals: in row {row}, {names[column]!r} is {x[row, column]:.15g}, and its support "
            f"is {lower:.12g} to {upper:.12g}. Check the units and the order of the inputs, or fit "
            "with wider marginals. SciPy's uniform takes the lower bound and the width."
        )


def _numbers(value: Any) -> Any:
    """A float64 tensor if there is any tensor in ``value``, or else a fresh float64 array."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(map(is_tensor, parts)):
        return _tensors().as_tensor(value).astype("float64")
    return np.array(value, float, order="C")


def _stack(values: Sequence[Any]) -> Any:
    columns = [_numbers(value) for value in values]
    if any(map(is_tensor, columns)):
        pt = _tensors()
        return pt.stack(pt.broadcast_arrays(*map(pt.as_tensor, columns)), axis=-1)
    columns = list(np.broadcast_arrays(*columns))
    points = columns[0].size
    require_memory(points * len(columns), f"{points:,} points", "Check how the inputs broadcast.")
    return np.ascontiguousarray(np.stack(columns, axis=-1))


def _tensors() -> Any:
    import pytensor.tensor as pt

    return pt
