"""``fit_chaos``: a polynomial chaos surrogate from stored runs or from a simulator."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from ..errors import FidelityError
from ..numerics.designs import Seed, growing_design
from ..numerics.expansion_fit import fit_expansion
from ..numerics.marginals import quantiles
from ..numerics.memory import require_memory
from ..numerics.polynomials import tabulate
from ..numerics.sparse_fit import LADDER, MAX_OLS_TERMS, MAX_POOL, Selector
from .chaos import Chaos, default_names
from .chaos_runs import Inputs, Runs, read_marginals, read_runs
from .model import as_forward


def fit_chaos(
    x: Any,
    y: Any = None,
    marginals: Any = None,
    *,
    degree: int | None = None,
    q: float = 1.0,
    method: str = "lars",
    explained: float | None = None,
    standardize: bool = True,
    max_runs: int | None = None,
    tolerance: float | None = None,
    design: str = "sobol",
    fixed: Mapping[str, Any] | None = None,
    random_seed: Seed = None,
) -> Chaos:
    """Fit a sparse polynomial chaos surrogate.

    ``fit_chaos(x, y, marginals)`` uses stored runs, and
    ``fit_chaos(simulator, marginals, max_runs=...)`` makes its own. Runs that hold NaN are set
    aside and counted. A poor fit gives a warning.

    Parameters
    ----------
    x : array or DataFrame of shape (runs, inputs), or a function or ForwardModel
        The inputs of the runs, or a simulator with one argument per marginal.
    y : array of shape (runs,) or (runs, outputs)
        The outputs. More than four are compressed by principal component analysis.
    marginals : list or dict of continuous scipy.stats distributions
        The independent distributions of the inputs. The keys of a dict name the inputs; otherwise
        the columns or the simulator's arguments do, or they are ``x1``, ``x2`` and so on.
    degree : int, optional
        The highest total degree, up to 30. With ``method="ols"`` it is used as it stands;
        otherwise the degree and the terms are chosen by corrected leave-one-out error.
    q : float
        Hyperbolic truncation: below 1, high interactions are left out.
    method : {"lars", "ols"}
        Hybrid least-angle regression, or least squares on every term.
    explained : float, optional
        The share of the variance that the principal components keep. By default they are added
        until their truncation is a small part of the error.
    standardize : bool
        Scale each output by its standard deviation before taking principal components, so that
        units do not matter.
    max_runs : int
        For a simulator, the budget of runs.
    tolerance : float, optional
        For a simulator, double the design until ``loo_error`` is at most this.
        Without it the whole budget is used.
    design : {"sobol", "lhs"}
        For a simulator, a scrambled Sobol sequence or Latin hypercubes.
    fixed : dict, optional
        For a simulator, the values of its other arguments.
    random_seed : int or Generator, optional
        For the design. The fit itself is deterministic.

    Returns
    -------
    Chaos

    Raises
    ------
    FidelityError
        If ``max_runs`` ends before ``tolerance`` is met. Its ``result`` is the last surrogate.

    Examples
    --------
    >>> import math, pymc_multilevel as pmm
    >>> from scipy import stats
    >>> def period(length, g):
    ...     return 2 * math.pi * math.sqrt(length / g)
    >>> marginals = {"length": stats.uniform(0.5, 1.0), "g": stats.norm(9.81, 0.02)}
    >>> chaos = pmm.fit_chaos(period, marginals, max_runs=200, tolerance=1e-6, random_seed=1)
    >>> print(f"{chaos(length=1.0, g=9.81):.3f} from {chaos.training_runs} runs")
    2.006 from 32 runs
    """
    _check_options(degree, q, method, explained)
    fit = partial(_fit, degree=degree, q=q, method=method, explained=explained, scale=standardize)
    afford = partial(_require_memory, degree=degree or LADDER[-1], method=method)
    if callable(x):
        if (y is None) == (marginals is None):
            raise TypeError("With a simulator, call fit_chaos(simulator, marginals, max_runs=...).")
        marginals, fixed = y if marginals is None else marginals, dict(fixed or {})
        forward = as_forward(x)
        free = [name for name in forward.names if name not in fixed]
        count = len(marginals) if isinstance(marginals, list | tuple) else 1
        inputs = read_marginals(marginals, free[:count], degree or LADDER[-1])
        extend = growing_design(design, len(inputs.names), random_seed)
        run = _runner(forward, inputs.names, fixed)
        chaos, runs = _fit_to_budget(run, extend, inputs, fit, afford, max_runs, tolerance)
    else:
        if y is None or marginals is None:
            raise TypeError("With stored runs, call fit_chaos(x, y, marginals).")
        if not (max_runs is tolerance is fixed is None):
            raise TypeError("max_runs, tolerance and fixed need a simulator in place of x and y.")
        columns = list(x) if isinstance(x, Mapping) else list(getattr(x, "columns", ()))
        inputs = read_marginals(marginals, columns, degree or LADDER[-1])
        runs = read_runs(x, y, inputs)
        afford(len(inputs.names), *runs.y.shape)
        chaos = fit(runs, inputs, np.shape(y)[1:])

    runs.warn()
    if tolerance is not None and chaos.loo_error > tolerance:
        raise FidelityError(
            f"The leave-one-out error is {chaos.loo_error:.2g} after {max_runs} runs, above the "
            f"tolerance of {tolerance:g}. Raise max_runs or narrow the marginals; a kink or noise "
            "in the output converges slowly. The surrogate so far is this error's `result`.",
            chaos,
        )
    if chaos.poor:
        each = f" ({np.mean(chaos.loo_errors):.2g} for the average output)" * len(
            chaos.output_shape
        )
        warnings.warn(
            f"The surrogate is a poor fit: its leave-one-out error is {chaos.loo_error:.2g} of the "
            f"variance{each}, where a constant has 1. Add runs, narrow the marginals or transform "
            "the output.",
            stacklevel=2,
        )
    return chaos


def _check_options(degree: Any, q: float, method: str, explained: float | None) -> None:
    if degree is not None and not (isinstance(degree, Integral) and 1 <= int(degree) <= LADDER[-1]):
        raise ValueError(f"`degree` is {degree!r}. Give a whole number from 1 to {LADDER[-1]}.")
    if not 0 < q <= 1:
        raise ValueError(f"`q` is {q!r}. Give a number above 0 and at most 1.")
    if method not in ("lars", "ols"):
        raise ValueError(f"`method` is {method!r}. Give 'lars' or 'ols'.")
    if explained is not None and not 0 < explained <= 1:
        raise ValueError(f"`explained` is {explained!r}. Give a share such as 0.99.")


def _require_memory(inputs: int, runs: int, outputs: int, *, degree: int, method: str) -> None:
    most = MAX_POOL if method == "lars" else MAX_OLS_TERMS
    terms = min(math.comb(inputs + degree, degree), most, runs)
    require_memory(
        runs * (2 * inputs * (degree + 1) + 4 * terms + 6 * outputs),
        f"A fit to {runs:,} runs of {inputs} input(s) and {outputs:,} output(s)",
        "Use fewer runs, or set a low `degree`.",
    )


def _fit(
    runs: Runs,
    inputs: Inputs,
    output_shape: tuple[int, ...],
    *,
    degree: int | None,
    q: float,
    method: str,
    explained: float | None,
    scale: bool,
) -> Chaos:
    selector = Selector(tabulate(runs.z, inputs.recurrences), degree, q)
    fit_one = selector.lars if method == "lars" else selector.least_squares
    expansion, error, errors = fit_expansion(
        runs.y, fit_one, inputs.warps, inputs.recurrences, explained, scale
    )
    return Chaos(expansion, inputs.names, output_shape, error, errors, len(runs.y), runs.failed)


def _fit_to_budget(
    run: Callable[[np.ndarray], np.ndarray],
    extend: Callable[[int], np.ndarray],
    inputs: Inputs,
    fit: Callable[..., Chaos],
    afford: Callable[[int, int, int], None],
    max_runs: Any,
    tolerance: float | None,
) -> tuple[Chaos, Runs]:
    if not isinstance(max_runs, Integral) or int(max_runs) < inputs.fewest_runs:
        raise ValueError(
            f"`max_runs` is {max_runs!r}. Give the budget of simulator runs, at least "
            f"{inputs.fewest_runs}; ten per input is a good start."
        )
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"`tolerance` is {tolerance!r}. Give a positive share of the variance.")
    budget, xs, ys = int(max_runs), list[np.ndarray](), list[np.ndarray]()
    done, size = 0, max(32, 1 << (4 * len(inputs.names) - 1).bit_length())
    while True:
        size = budget if tolerance is None else min(size, budget)
        afford(len(inputs.names), size, ys[0][0].size if ys else 1)
        columns = zip(inputs.marginals, extend(size - done).T, strict=True)
        xs.append(np.column_stack([quantiles(marginal, u) for marginal, u in columns]))
        ys.append(run(xs[-1]))
        done, size = size, 2 * size
        try:
            runs = read_runs(np.vstack(xs), np.concatenate(ys), inputs)
            chaos = fit(runs, inputs, ys[0].shape[1:])
        except ValueError:  # too few answers, or all alike: more runs may mend that
            if done == budget:
                raise
        else:
            if done == budget or chaos.loo_error <= (tolerance or 0):
                return chaos, runs


def _runner(
    forward: Any, names: tuple[str, ...], fixed: Mapping[str, Any]
) -> Callable[[np.ndarray], np.ndarray]:
    """A function that runs the simulator on the rows of a design, in one batch."""
    parameters = forward.parameters
    free = [name for name in parameters.names if name not in fixed]
    open_ended = parameters.positional is None or parameters.any_keyword
    as_vector = len(free) == 1 < len(names) and not open_ended
    has_vector = as_vector or any(np.ndim(value) for value in fixed.values())
    if has_vector and getattr(forward, "signature", None) is None:
        raise ValueError(
            "The simulator takes a vector, so it needs a signature. Pass "
            "pmm.ForwardModel(simulator, signature=...), as in '(3)->()' or '(),(s)->(s)'."
        )

    def run(x: np.ndarray) -> np.ndarray:
        if as_vector:
            y = forward(**{free[0]: x}, **fixed)
        elif names == default_names(len(names)) and not set(names) <= set(free):
            y = forward(*x.T, **fixed)
        else:
            y = forward(**dict(zip(names, x.T, strict=True)), **fixed)
        if not isinstance(y, np.ndarray) or y.ndim > 2:
            raise ValueError(
                "A surrogate has one output, a number or a vector. Join the simulator's outputs "
                "into one vector, or fit a surrogate to each."
            )
        return y

    return run
