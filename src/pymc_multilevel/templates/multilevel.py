"""``Multilevel``: a simulator and what is known of its inputs, ready for any table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from .._compat import Draws, from_groups
from ..distributions.noise import Noise
from ..errors import FidelityError
from ..forward.model import as_forward
from . import borrowing, likelihood, ordering, population, prediction, values
from .assembly import Assembly
from .draws import posterior_of, require_room, thinned
from .labels import positions
from .population import Correlated
from .source import as_frame
from .table import Table
from .transfer import Transfer
from .updating import Update

#: How many tables a template keeps, to check its functions against.
_REMEMBERED = 8


class Multilevel:
    """A template that builds a plain PyMC model from a long table.

    Parameters
    ----------
    forward : callable or ForwardModel
        The simulator, written for one experiment. Its parameters match ``inputs`` by name.
        With several outputs it returns a dict keyed like ``observed``.
    inputs : dict
        For each input: a `Population` (its own unknown value in each experiment), a prior such as
        ``pm.Normal.dist(0, 1)`` (one unknown constant), a column name (a known condition), a
        number (a known constant), or a function that is called inside the model with a table of
        one row per experiment. Further arguments of the function get the model's variables of
        those names. A tuple of names takes a `Correlated`.
    observed : dict
        For each measured column, its `Noise`, or None if it is measured without error.
    experiment : str, optional
        The column that labels experiments. It names their dimension in the results.
    along : str or sequence of str, optional
        The columns that reach the simulator as one vector per experiment, sorted by the first.

    Attributes
    ----------
    forward : ForwardModel
        The wrapped simulator; ``forward.runs`` counts its runs.

    Examples
    --------
    >>> import pandas as pd, pymc as pm, pymc_multilevel as pmm
    >>> stiffness = pmm.Population(pm.LogNormal, mean=pm.Uniform.dist(0, 9), sd=1)
    >>> template = pmm.Multilevel(
    ...     lambda k, load: load / k,
    ...     inputs={"k": stiffness, "load": "N"},
    ...     observed={"stretch": pmm.Noise(sigma=0.1)},
    ...     experiment="spring",
    ...     along="N",
    ... )
    >>> table = pd.DataFrame({"spring": list("aab"), "N": [1, 2, 2], "stretch": [0.3, 0.5, 0.7]})
    >>> template.build(table).free_RVs
    [k_mean, k]
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        inputs: Mapping[Any, Any],
        observed: Mapping[str, Noise | None],
        experiment: str | None = None,
        along: str | Sequence[str] = (),
    ) -> None:
        self.forward = as_forward(forward)
        self.inputs, self.observed, self.experiment = dict(inputs), dict(observed), experiment
        self.along = (along,) if isinstance(along, str) else tuple(along or ())
        self.each_input = _each_input(self.inputs)
        self.forward.parameters.check(list(self.each_input))
        _check_observed(self.observed)
        self.is_noise_free = None in self.observed.values()
        self.condition_columns = [experiment, *self.along, *values.column_names(self.inputs)]
        self._tables: list[Table] = []
        self._takes_any_order = False

    def build(self, table: Any) -> pm.Model:
        """Build the model for some measurements.

        Parameters
        ----------
        table : DataFrame or Dataset
            One row per measurement, in any order. NaN marks a missing measurement.

        Returns
        -------
        pymc.Model
        """
        measured = self._remember(self.read(table, list(self.observed)))
        model = Assembly(self, measured).observe().model
        if not model.free_RVs:
            raise ValueError("Every input is known. Give one a prior or a Population.")
        return model

    def simulate(
        self, conditions: Any, truth: Mapping[str, Any] | None = None, random_seed: Any = None
    ) -> pd.DataFrame:
        """Draw a synthetic table from the model.

        Parameters
        ----------
        conditions : DataFrame or Dataset
            A table as for `build`, without the measurements.
        truth : dict, optional
            Values for variables of the model, by name. The rest are drawn from their priors.
        random_seed : int or Generator, optional

        Returns
        -------
        DataFrame
            The conditions, the measured columns, and a column with the true value of each unknown
            input.
        """
        assembly = Assembly(self, self.read(conditions)).forecast()
        return prediction.simulate(assembly, truth or {}, np.random.default_rng(random_seed))

    def predict(
        self,
        idata: Draws,
        conditions: Any,
        new: bool = False,
        noise: bool = False,
        *,
        discrepancy: bool = True,
        draws: int | None = None,
        random_seed: Any = None,
    ) -> xr.Dataset:
        """Predict the outputs at some conditions, in one run per experiment and draw.

        Parameters
        ----------
        idata : InferenceData or DataTree
            Draws of a model that this template built.
        conditions : DataFrame or Dataset
            A table as for `build`; measurements in it are ignored.
        new : bool
            Every experiment is an unseen specimen, drawn from the populations whatever its label.
            Otherwise each keeps its own inputs, and an unknown label is refused. Batches keep
            their values if they were fitted.
        noise : bool
            Add measurement error, drawn afresh.
        discrepancy : bool
            Include the model discrepancy, if the noise has one.
        draws : int, optional
            Use about so many of the draws; by default all.
        random_seed : int or Generator, optional

        Returns
        -------
        Dataset
            Each output, and each input that has a population, with dimensions (chain, draw, row).
            Rows are in the table's order, with its index, labels and ``along`` columns as
            coordinates. A failed run gives NaN.
        """
        frame = as_frame(conditions, self.condition_columns)
        unlabelled = self.experiment is not None and self.experiment not in frame
        if unlabelled and (new or self.experiment not in posterior_of(idata).dims):
            frame = frame.assign(**{str(self.experiment): 0 if self.along else range(len(frame))})
        rng, table = np.random.default_rng(random_seed), self.read(frame, lenient=True)
        return prediction.predict(self, idata, table, new, noise, discrepancy, draws, rng)

    def update(
        self,
        idata: Draws,
        table: Any,
        random_seed: Any = None,
        *,
        sampler: Callable[..., Draws] = pm.sample,
        **options: Any,
    ) -> Draws:
        """Add new experiments to a posterior, without running the old ones (staged estimation).

        A density is fitted to the old draws of the shared variables, and serves as their prior.

        Parameters
        ----------
        idata : InferenceData or DataTree
            Draws of a model that this template built, or the result of an earlier update.
        table : DataFrame or Dataset
            The new measurements, under labels that the posterior has not seen.
        random_seed : int or Generator, optional
        sampler : callable
            ``pm.sample``, or another function that takes ``model=``, such as `sample_emulated`.
        **options
            Passed to the sampler.

        Returns
        -------
        InferenceData or DataTree
            Draws of the shared variables and of the new experiments' own.

        Raises
        ------
        FidelityError
            If the new posterior lies where there are too few old draws to know the old one.
        """
        new = self.read(table, list(self.observed))
        update = Update(self, idata, new)
        self._remember(new)
        return update.sample(sampler, options | {"random_seed": random_seed})

    def borrow_strength(
        self,
        table: Any,
        specimen: Any,
        random_seed: Any = None,
        *,
        sampler: Callable[..., Draws] = pm.sample,
        **options: Any,
    ) -> xr.Dataset:
        """Estimate one specimen's inputs in three ways, to show what the others add.

        ``"simple"`` uses its own data only, ``"staged"`` fits the others and then updates, and
        ``"multilevel"`` fits all at once. That takes four calls of the sampler.

        Parameters
        ----------
        table : DataFrame or Dataset
        specimen : label
        random_seed, sampler, **options
            As for `update`.

        Returns
        -------
        Dataset
            The specimen's inputs, with dimensions (chain, draw, approach), for ``az.summary``.
        """
        whole, rng = self.read(table, list(self.observed)), np.random.default_rng(random_seed)
        return borrowing.borrow_strength(self, whole, specimen, sampler, options, rng)

    def log_likelihood(
        self,
        idata: Draws,
        table: Any,
        by: str = "measurement",
        *,
        draws: int | None = 1000,
        tolerance: float = 0.2,
        random_seed: Any = None,
    ) -> Draws:
        """The pointwise log-likelihood, for ``az.loo`` and ``az.compare``.

        Parameters
        ----------
        idata : InferenceData or DataTree
        table : DataFrame or Dataset
            The table that was fitted.
        by : {"measurement", "experiment"}
            What is left out. For an experiment its own inputs are integrated out, so that
            cross-validation speaks of a new specimen. That takes ten or more runs per draw.
        draws : int, optional
            Use about so many of the draws; None for all.
        tolerance : float
            The sd allowed in the random error of each integral's logarithm. The error that this
            leaves in an experiment's elpd is about its square.
        random_seed : int or Generator, optional

        Returns
        -------
        InferenceData or DataTree
            The draws that were used, with the group ``log_likelihood``. It has one variable.

        Raises
        ------
        FidelityError
            If an integral does not reach the tolerance.
        """
        if by not in ("measurement", "experiment", self.experiment):
            raise ValueError(f"`by` is {by!r}. Give 'measurement' or 'experiment'.")
        fitted = self._remember(self.read(table, list(self.observed)))
        transfer = Transfer(self, idata, fitted, known=False)
        assembly = Assembly(self, transfer.table, domains=transfer.domain).observe()
        posterior = thinned(transfer.posterior, draws)
        arrays = 4 if by == "measurement" else 8 + len(self.each_input)
        require_room(posterior, len(fitted.owners), arrays * len(self.observed), "The likelihood")
        if self.is_noise_free:
            array = likelihood.of_noise_free(assembly, posterior)
        elif by == "measurement":
            array = likelihood.of_measurements(assembly, posterior)
        else:
            rng = np.random.default_rng(random_seed)
            array = likelihood.of_experiments(assembly, posterior, tolerance, rng)
        pointwise = array.to_dataset(name="_".join(self.observed))
        result = from_groups({"posterior": posterior, "log_likelihood": pointwise})
        if (error := array.attrs.get("error", 0.0)) > tolerance:
            raise FidelityError(
                f"An experiment's log-likelihood has an error of {error:.2g}, above the tolerance "
                f"{tolerance}: its inputs are far from normal. Raise `tolerance`, or refit without "
                "that experiment.",
                result,
            )
        return result

    def read(self, source: Any, outputs: Sequence[str] = (), lenient: bool = False) -> Table:
        """Sort a table into experiments. With ``lenient``, a column is missed only when used."""
        frame = as_frame(source, self.condition_columns, outputs)
        conditions = [
            name for name in values.column_names(self.inputs) if name in frame or not lenient
        ]
        table = Table(frame, self.experiment, self.along, outputs, conditions)
        if table.rival_order is not None and not self._takes_any_order:
            ordering.refuse_if_order_matters(self, table, table.rival_order)
            self._takes_any_order = True
        return table

    def table_with(self, labels: Any) -> Table | None:
        """The latest table built that has just these experiments; for None, the latest of all."""
        for table in reversed(self._tables):
            if labels is None or (
                len(labels) == len(table.labels) and positions(labels, table.labels).min() >= 0
            ):
                return table
        return None

    def _remember(self, table: Table) -> Table:
        self._tables = [*self._tables[1 - _REMEMBERED :], table]
        return table


def _each_input(inputs: Mapping[Any, Any]) -> dict[str, Any]:
    """The value of each input, with joint ones taken apart."""
    pairs: list[tuple[str, Any]] = []
    for key, value in inputs.items():
        if not isinstance(key, tuple):
            population.check(f"The input {key!r}", value)
            pairs.append((key, value))
        elif isinstance(value, Correlated) and len(value.populations) == len(key):
            pairs += zip(key, value.populations, strict=True)
        else:
            raise TypeError(f"The inputs {key} need a pmm.Correlated of {len(key)} Populations.")
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"The input {twice[0]!r} is given twice. Keep one.")
    return dict(pairs)


def _check_observed(observed: Mapping[str, Any]) -> None:
    if not observed:
        raise ValueError("`observed` is empty. Name the measured column and give its Noise.")
    for name, noise in observed.items():
        if "/" in str(name):
            raise ValueError(
                f"A variable cannot be named {name!r}. Rename that column without '/'."
            )
        if not isinstance(noise, Noise | None):
            raise TypeError(
                f"observed[{name!r}] is {noise!r}. Give pmm.Noise(sigma=...), or None for "
                "noise-free data."
            )
        for key, value in noise.parameters.items() if noise else ():
            population.check(f"The `{key}` of {name!r}", value)
    if len({noise is None for noise in observed.values()}) > 1:
        raise ValueError(
            "`observed` mixes noise-free and noisy outputs. Give each a Noise, a small one if need "
            "be, or write the model with pmm.PushForward and its `noise`."
        )
