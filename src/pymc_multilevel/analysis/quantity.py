"""The graph of a quantity of interest, from a function and a model or a template."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from .._compat import Draws
from ..distributions.priors import is_prior
from ..forward.model import ForwardModel, as_forward
from ..simulation.signature import suggest
from ..templates import draws
from ..templates.multilevel import Multilevel
from ..templates.population import Correlated, Population
from .specimen import Specimen


class Quantity(NamedTuple):
    output: TensorVariable
    #: The draws of the variables that the posterior holds; the other random ones vary.
    known: draws.Values
    #: See `TwoLevels`.
    marginals: Mapping[Any, Any]


def of_model(function: Any, posterior: xr.Dataset, model: pm.Model, inputs: Any) -> Quantity:
    """Arguments come from ``inputs``, or else are the model's variables of the same names."""
    if isinstance(function, str):
        raise TypeError(
            f"The quantity is the name {function!r}, which needs a template. With a model, give a "
            "function."
        )
    forward = as_forward(function)
    with model:
        given = _given(inputs)
    for name in forward.parameters.names:
        if name not in given and name in model.named_vars:
            if model[name].ndim and getattr(forward, "signature", "") is None:
                raise ValueError(
                    f"The model's {name!r} has several elements. For a new specimen give its "
                    f"distribution, as in inputs={{{name!r}: pm.LogNormal.dist(mu, sigma)}}; for a "
                    f"tested one, its element; for all of them, inputs={{{name!r}: {name}}}."
                )
            given[name] = model[name]
    output = _one_number(_call(forward, given, list(model.named_vars)))
    found = set(ancestors([output], blockers=model.basic_RVs))
    if observed := [x.name for x in model.observed_RVs if x in found]:
        raise ValueError(
            f"The quantity depends on the observed variable {observed[0]!r}. Give the distribution "
            "of a new value as a .dist() in `inputs`, or rename the function's argument."
        )
    _refuse_strangers(found, model)
    known = {x: _draws_of(x, posterior) for x in draws.parents([output], model)}
    return Quantity(output, known, {})


def of_template(
    function: Any,
    idata: Draws,
    count: int | None,
    template: Multilevel,
    inputs: Any,
    conditions: Any,
    noise: bool,
) -> Quantity:
    """Arguments come from ``inputs``, or else from the template, by name."""
    given = _given(inputs)
    _refuse_strangers(set(ancestors([x for x in given.values() if isinstance(x, Variable)])), None)
    specimen = Specimen(template, idata, count, given, conditions, noise)
    if isinstance(function, str):
        output, names = specimen.find(function), [function]
        if output is None:
            raise ValueError(
                f"The template has no output or input {function!r}. "
                + suggest(function, specimen.names, "names")
            )
    else:
        forward = as_forward(function)
        names = list(forward.parameters.names)
        if forward.parameters.any_keyword:
            names += [name for name in given if name not in names]
        values = {name: specimen.find(name) for name in names}
        found = {name: x for name, x in values.items() if x is not None}
        output = _call(forward, found, specimen.names)
    if unused := [name for name in given if name not in [*names, *template.each_input]]:
        raise ValueError(
            f"`inputs` has {unused[0]!r}, which neither the function nor the template takes. "
            + suggest(unused[0], [*names, *template.each_input], "inputs")
        )
    output = _one_number(output)
    return Quantity(output, specimen.known(output), specimen.marginals())


def _given(inputs: Any) -> dict[str, Any]:
    """The inputs by name. One ``.dist()`` under two keys is drawn once for each."""
    if not isinstance(inputs, Mapping | None):
        raise TypeError(f"`inputs` is a {type(inputs).__name__}. Give a dict, by argument name.")
    given, seen = {}, set()
    for key, value in (inputs or {}).items():
        if is_prior(value):
            value = change_dist_size(value, (), expand=True) if value in seen else value
            seen.add(value)
        elif isinstance(value, Population | Correlated | type | xr.DataArray) or hasattr(
            value, "rvs"
        ):
            raise TypeError(
                f"The input {key!r} is a {type(value).__name__}. Give a number, a variable of the "
                "model, or for one that varies a distribution such as pm.Normal.dist(0, 1)."
            )
        elif not isinstance(value, Variable) and np.any(pd.isna(value)):
            raise ValueError(f"The input {key!r} is {value!r}. Give it a value.")
        if not isinstance(key, tuple):
            given[key] = value
        elif getattr(value, "ndim", 0) == 1 and draws.size_of(pt.as_tensor(value)) == (len(key),):
            given |= {name: value[i] for i, name in enumerate(key)}
        else:
            raise ValueError(f"The inputs {key} need a vector of {len(key)}, such as an MvNormal.")
    return given


def _call(forward: Callable[..., Any], given: dict[str, Any], known: list[str]) -> Any:
    parameters = forward.parameters  # type: ignore[attr-defined]
    if missing := [name for name in parameters.required if name not in given]:
        raise ValueError(
            f"The function's argument {missing[0]!r} has no value. Give it in `inputs`. "
            + suggest(missing[0], known, "names that the model knows")
        )
    parameters.check(list(given))
    for name, x in given.items():
        if isinstance(x, Variable) and x.ndim and None in x.type.shape:
            given[name] = pt.specify_shape(x, draws.size_of(x))
    if isinstance(forward, ForwardModel) and forward.signature is None:
        order = [*forward.names, *[name for name in given if name not in forward.names]]
        ranks = [np.ndim(given.get(name, 0)) for name in order]
        if any(ranks):
            shapes = [",".join(f"n{i}_{k}" for k in range(n)) for i, n in enumerate(ranks)]
            outputs = ",".join(["()"] * len(forward.outputs or [None]))
            forward = forward.with_signature(f"({'),('.join(shapes)})->{outputs}", forward.outputs)
    return forward(**given)


def _one_number(output: Any) -> TensorVariable:
    if isinstance(output, dict | tuple):
        raise ValueError(
            f"The function has {len(output)} outputs, but a quantity is one number. Return the "
            "one that matters or, for several modes of failure, the least of their margins."
        )
    output = pt.as_tensor(output)
    if np.prod(shape := draws.size_of(output)) != 1:
        raise ValueError(
            f"The quantity has shape {shape}, but must be one number. Give one row of conditions, "
            "or a function that reduces it, as to its largest element."
        )
    return output.reshape(()) if output.ndim else output


def _refuse_strangers(found: set[Any], model: pm.Model | None) -> None:
    """A variable of another model would be drawn from its prior, as if it varied."""
    own = set(model.basic_RVs) if model else set()
    if strangers := [x.name for x in found if x not in own and x.name and is_prior(x)]:
        raise ValueError(
            f"`inputs` uses {strangers[0]!r}, a variable of another model than the one given. Pass "
            "that model, or for something that varies use an unnamed .dist()."
        )


def _draws_of(variable: TensorVariable, posterior: xr.Dataset) -> np.ndarray:
    if variable.name not in posterior:
        raise ValueError(
            f"The posterior lacks {variable.name!r}. Pass the draws of this model; for something "
            "that varies and was not inferred, give a .dist() in `inputs`."
        )
    values = posterior[variable.name].to_numpy().astype(float)
    return values.reshape(-1, *values.shape[2:])
