"""``ForwardModel``: a Python function as a differentiable tensor function."""

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..numerics.differences import FULL_DIGITS
from ..simulation.derivatives import Differences, Method, Served, Supplied
from ..simulation.evaluator import Evaluator
from ..simulation.pool import Pool
from ..simulation.signature import Dims, Layout, Parameters, parse, suggest
from ..simulation.simulator import Simulator
from ..simulation.store import Store
from .arguments import Arguments, as_argument
from .shapes import is_tensor

#: How many runs may fail before an output's length is given up as unknown.
_TRIALS = 10


class ForwardModel:
    """A simulator that PyMC can sample through.

    Called with arrays it returns arrays; called with any tensor it returns differentiable
    tensors. Leading dimensions broadcast and index experiments. A list of unequal arrays is
    ragged data, one array per experiment, and its outputs are concatenated.

    Parameters
    ----------
    function : callable
        The simulator, written for one experiment. Where it has no answer it returns NaN or raises
        `SimulationFailed`, and the point has zero likelihood. Any other exception stops the job
        as a `SimulatorError`.
    signature : str, optional
        The shapes for one experiment as a NumPy gufunc signature, such as ``"(),(),(s)->(s)"``
        or ``"(4),(t)->(t,2)"``. By default all inputs and outputs are scalars.
    vectorized : bool
        The function takes every argument with one leading dimension of runs.
    gradient : {"auto", "forward", "central"}, callable or Chaos
        ``"auto"`` measures the simulator's precision once, in about eight runs, and picks the
        differences to suit. A callable is the Jacobian: it is called like ``function`` and
        returns a dict from input names to derivatives of shape ``(*output, *input)``.
    digits : int, optional
        The significant digits that the output can be trusted to, for the difference steps.
        ``"forward"`` and ``"central"`` assume full precision without it.
    bounds : dict, optional
        ``(lower, upper)`` by input name, with None for no bound. The simulator is never run
        outside them, and points there have zero likelihood.
    outputs : sequence of str, optional
        The keys of a simulator that returns a dict. The call then returns a dict too.
    thread_safe : bool
        Calls may overlap. By default they do not.
    workers : int, optional
        Make the runs in this many local processes, which all chains share.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Make the runs there.
    store : str, Path or Store, optional
        A file that keeps every run, so that none is made twice. See `Store`.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_multilevel as pmm
    >>> def stretch(stiffness, load):
    ...     return load / stiffness
    >>> spring = pmm.ForwardModel(stretch, signature="(),(s)->(s)")
    >>> spring([2.0, 4.0], load=[1.0, 2.0, 3.0])
    array([[0.5 , 1.  , 1.5 ],
           [0.25, 0.5 , 0.75]])
    >>> spring.runs
    2
    >>> with pm.Model():
    ...     k = pm.LogNormal("k", shape=2)
    ...     y = pm.Normal("y", spring(k, [1.0, 2.0, 3.0]), 0.1, observed=np.ones((2, 3)))
    """

    def __init__(
        self,
        function: Callable[..., Any],
        signature: str | None = None,
        *,
        vectorized: bool = False,
        gradient: Any = "auto",
        digits: int | None = None,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        outputs: Sequence[str] | None = None,
        thread_safe: bool = False,
        workers: int | None = None,
        executor: Any = None,
        store: str | os.PathLike[str] | Store | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"The simulator must be a function, but is {function!r}.")
        self.function = function
        self.parameters = Parameters.of(function)
        for name in bounds or ():
            if self.names and name not in self.names and not self.parameters.any_keyword:
                raise ValueError(
                    f"`bounds` names {name!r}, which is not an input of the simulator. "
                    + suggest(name, self.names, "inputs")
                )
        default = getattr(function, "default_signature", None)
        self._describe(default if signature is None else signature, outputs)
        method = _method(function, gradient, digits)
        simulator = Simulator(
            function,
            vectorized=vectorized,
            bounds=bounds,
            thread_safe=thread_safe,
            pool=Pool.of(workers, executor),
            store=None if store is None else Store.open(store),
        )
        self.evaluator = Evaluator(simulator, method)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the function's parameters."""
        return self.parameters.names

    @property
    def runs(self) -> int:
        """The runs made so far, in all threads and processes. One run is one experiment.

        Those found in the store do not count.
        """
        return self.evaluator.simulator.runs

    @property
    def failures(self) -> int:
        """How many of the `runs` had no answer."""
        return self.evaluator.simulator.failures

    @property
    def stored_failures(self) -> int:
        """How many runs were not made because the store has them as failed in an earlier job."""
        return self.evaluator.simulator.stored_failures

    @property
    def store(self) -> Store | None:
        """The store, if there is one, with this simulator's runs as its default."""
        return self.evaluator.simulator.store

    def close(self) -> None:
        """End the workers and close the store now. A later run starts and opens them again."""
        if runner := self.evaluator.simulator.runner:
            runner.close()

    def fingerprint_parts(self) -> list[Any]:
        """What the answers depend on, for the store of a simulator that calls this one."""
        return [self.function, self.signature, self.outputs, self.evaluator.simulator.bounds]

    def __repr__(self) -> str:
        name = self.evaluator.simulator.name
        return f"ForwardModel({name}, signature={self.signature!r}, runs={self.runs})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Evaluate the simulator: an output of shape ``(*experiments, *core)``, a tuple or dict."""
        arguments = self._bind(args, kwargs)
        if any(map(is_tensor, arguments.values)):
            from .op import Simulate

            inputs, tables = arguments.rows()
            outputs = arguments.split(Simulate(self.evaluator, arguments.layout, tables)(*inputs))
        else:
            with self.evaluator.up_to_date():
                values, _ = self.evaluator.evaluate(arguments.batch())
            outputs = [output[()] for output in arguments.split(values.copy())]
        if self.outputs is not None:
            return dict(zip(self.outputs, outputs, strict=True))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def gradient_error(
        self, /, *args: Any, wrt: Sequence[str] | None = None, **kwargs: Any
    ) -> dict[str, float]:
        """Compare the derivatives in use with central differences.

        Parameters
        ----------
        *args, **kwargs : array_like
            The point, as for a call.
        wrt : sequence of str, optional
            The inputs to check. By default, all real ones that are not ragged.

        Returns
        -------
        dict
            For each input, the norm of the difference over the norm of the derivative.

        Examples
        --------
        >>> import pymc_multilevel as pmm
        >>> cube = pmm.ForwardModel(lambda x: x**3, gradient=lambda x: {"x": 2 * x**2})
        >>> round(cube.gradient_error(2.0)["x"], 3)
        0.333
        """
        arguments = self._bind(args, kwargs)
        layout, (inputs, tables) = arguments.layout, arguments.rows()
        real = [n for n, x in zip(layout.names, inputs, strict=True) if x.dtype == "float64"]
        for name in wrt or ():
            if name not in real:
                raise ValueError(
                    f"{name!r} is not a real input. {suggest(name, real, 'real ones')}"
                )
        positions = tuple(layout.names.index(name) for name in real if name in (wrt or real))
        with self.evaluator.up_to_date():
            return self.evaluator.gradient_error(tables.batch(layout, inputs), positions)

    def with_signature(
        self, signature: str | None, outputs: Sequence[str] | None = None
    ) -> "ForwardModel":
        """The same simulator, counts included, called with other shapes or output names."""
        view = copy.copy(self)
        view._describe(signature, outputs)
        return view

    def _describe(self, signature: str | None, outputs: Sequence[str] | None) -> None:
        self.signature = signature
        self.outputs = None if outputs is None else tuple(np.atleast_1d(outputs).tolist())
        scalars = ((),) * len(self.outputs or [None])
        self._inputs, self._outputs = ((), scalars) if signature is None else parse(signature)
        if self.outputs is not None and len(self.outputs) != len(self._outputs):
            raise ValueError(
                f"The signature {signature!r} has {len(self._outputs)} output(s), but "
                f"{list(self.outputs)} are named. Give each output one pair of brackets."
            )
        parameters, count = self.parameters, len(self._inputs)
        unlimited = parameters.positional is None or parameters.any_keyword
        too_many = count > len(self.names) and not unlimited
        if signature is not None and (too_many or count < len(parameters.required)):
            raise ValueError(
                f"The signature {signature!r} has {count} input(s), but the function takes "
                f"{list(self.names)}. Give each input one pair of brackets."
            )

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        given, positional = self.parameters.bind(args, kwargs)
        values = [as_argument(name, value) for name, value in given.items()]
        dims = dict(zip(dict.fromkeys([*self.names, *given]), self._inputs, strict=False))
        varied = (is_tensor(x) and x.dtype == "float64" for x in values)
        layout = Layout(
            names=tuple(given),
            inputs=tuple(dims.get(name, ()) for name in given),
            outputs=self._outputs,
            positional=positional,
            keys=self.outputs,
            varied=tuple(i for i, flag in enumerate(varied) if flag),
        )
        known = {dim for dims in layout.inputs for dim in dims}
        if any(isinstance(d, str) and d not in known for dims in layout.outputs for d in dims):
            self._outputs = self._measure_outputs(layout, values, known)
            layout = dataclasses.replace(layout, outputs=self._outputs)
        return Arguments(layout, values)

    def _measure_outputs(
        self, layout: Layout, values: Sequence[Any], known: set[str | int]
    ) -> tuple[Dims, ...]:
        """Learn, from one run, the lengths of output dimensions that no input has."""
        advice = (
            f"The signature {self.signature!r} has an output dimension that no input has, and a "
            "trial run did not give its length. Write the length there, as in '(),()->(20)'."
        )
        point = [_example(x, advice) if is_tensor(x) else x for x in values]
        trial = dataclasses.replace(layout, outputs=((),) * len(layout.outputs))
        batch, simulator = Arguments(trial, point).batch(), self.evaluator.simulator
        rows = simulator.admissible(batch)
        for row in (np.arange(batch.size) if rows is None else rows)[:_TRIALS, None]:
            shapes = simulator.output_shapes(batch.take(row)) or ()
            if [len(shape) for shape in shapes] == [len(dims) for dims in layout.outputs]:
                break
        else:
            raise ValueError(advice)
        return tuple(
            tuple(
                dim if dim in known or isinstance(dim, int) else size
                for dim, size in zip(dims, shape, strict=True)
            )
            for dims, shape in zip(layout.outputs, shapes, strict=True)
        )


def as_forward(function: Any) -> Any:
    """Wrap a plain function. What already takes tensors, such as a surrogate, passes through."""
    if isinstance(function, ForwardModel) or getattr(function, "takes_tensors", False):
        return function
    return ForwardModel(function)


def _example(tensor: Any, advice: str) -> np.ndarray:
    """A value that a tensor may take."""
    from pytensor.graph.utils import MissingInputError

    try:
        return tensor.eval(mode="FAST_COMPILE")
    except (MissingInputError, NotImplementedError):
        raise ValueError(advice) from None


def _method(function: Any, gradient: Any, digits: int | None) -> Method:
    if digits is not None and digits not in range(2, FULL_DIGITS + 1):
        raise ValueError(f"`digits` is {digits!r}. Give a whole number from 2 to {FULL_DIGITS}.")
    if hasattr(gradient, "gradient_method"):
        return gradient.gradient_method()
    if callable(gradient):
        return Supplied(gradient)
    if gradient == "auto":
        served = getattr(function, "has_derivatives", False)
        return Served() if served else Differences(None, digits)
    if gradient in ("forward", "central"):
        return Differences(gradient == "central", digits or FULL_DIGITS)
    raise ValueError(
        f"`gradient` is {gradient!r}. Give 'auto', 'forward', 'central', a Jacobian function "
        "or a fitted surrogate."
    )
