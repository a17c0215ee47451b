"""``UMBridge``: a model on a UM-Bridge server as a function."""

import inspect
import itertools
import json
import math
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from ..errors import SimulationFailed, SimulatorError
from .calls import Flat, Unusable
from .processes import TICK, listen
from .program import check_limits
from .signature import named_inputs

#: The seconds before the first retry. They double, up to the second figure.
_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
#: The seconds that a server has to describe its model.
_GREETING = 60.0


class UMBridge:
    """A model served by UM-Bridge, as a function to put inside a `ForwardModel`.

    The ``ForwardModel`` takes its signature from the server's sizes, with a size of one as a
    scalar, and uses the server's derivatives if it has them. An output of NaN is a failed run.
    A lost connection is retried and then raises `SimulatorError`.

    Parameters
    ----------
    url : str
        The server, such as ``"http://localhost:4242"``.
    name : str
        The model on it.
    inputs : list of str, or dict, optional
        Names for the inputs, which a template needs: one for each of the server's vectors, or one
        for each number in them, or a dict from names to how many of the numbers each takes.
    config : dict, optional
        The model's configuration, sent with every request.
    retries : int
        How often a request is repeated after a lost connection. The pauses double from 0.25 s.
    timeout : float, optional
        The seconds without a reply after which the connection counts as lost.

    Examples
    --------
    >>> import pymc_multilevel as pmm
    >>> served = pmm.UMBridge("http://localhost:4242", "beam", inputs=["E", "F"])  # doctest: +SKIP
    >>> pmm.ForwardModel(served)(E=15e9, F=30e3)  # doctest: +SKIP
    array([0.0034375, 0.005    , 0.0034375])
    """

    runs_elsewhere = True

    def __init__(
        self,
        url: str,
        name: str = "forward",
        *,
        inputs: Sequence[str] | Mapping[str, int] | None = None,
        config: Mapping[str, Any] | None = None,
        retries: int = 5,
        timeout: float | None = None,
    ) -> None:
        try:
            import umbridge
        except ImportError as error:
            raise ImportError("UMBridge needs: pip install 'pymc-multilevel[umbridge]'") from error
        if not re.match(r"https?://.", str(url)):
            raise ValueError(f"The URL is {url!r}. Give one like 'http://localhost:4242'.")
        check_limits(timeout, retries)
        self.url, self.__name__ = url.rstrip("/"), name
        self.retries, self.timeout = retries, timeout
        try:
            self.config = json.loads(json.dumps(dict(config or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"`config` is sent as JSON, but: {error}.") from None

        def ask(request: Callable[..., Any], *args: Any) -> Any:
            try:
                return self._ask(min(timeout or _GREETING, _GREETING), request, *args)
            except Unusable as error:
                raise ValueError(f"The model {name!r} {error}. Check `config`.") from None

        if name not in (models := ask(umbridge.supported_models, self.url)):
            raise ValueError(f"The server at {self.url} has no model {name!r}, only {models}.")
        self._model = ask(umbridge.HTTPModel, self.url, name)
        self.input_sizes: list[int] = ask(self._model.get_input_sizes, self.config)
        self.output_sizes: list[int] = ask(self._model.get_output_sizes, self.config)
        sizes = self.input_sizes if inputs is None else _sizes(inputs, self.input_sizes)
        any_number = inspect.Parameter("x", inspect.Parameter.VAR_POSITIONAL)
        self.__signature__ = named_inputs(inputs) if inputs else inspect.Signature([any_number])
        self.default_signature = "->".join(
            ",".join("()" if size == 1 else f"({size})" for size in side)
            for side in (sizes, self.output_sizes)
        )
        self.has_derivatives = bool(
            self._model.supports_gradient() or self._model.supports_apply_jacobian()
        )

    def __repr__(self) -> str:
        return f"UMBridge({self.url!r}, {self.__name__!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Make one run: a vector, or a tuple if the model has several outputs."""
        vectors = self._vectors(self.__signature__.bind(*args, **kwargs).args)
        outputs = self._ask(self.timeout, self._model, vectors, self.config)
        return _one_or_all([np.array(output, float) for output in outputs])

    def derivatives(self, wrt: Sequence[int], *args: Any) -> tuple[Any, ...]:
        """The server's derivatives in the arguments at some positions, and None for the others."""
        vectors, edges = self._vectors(args), np.cumsum([0, *map(np.size, args)])
        wanted = [j for i in wrt for j in range(edges[i], edges[i + 1])]
        starts, blocks = np.cumsum([0, *self.input_sizes]), []
        for output, rows in enumerate(self.output_sizes):
            blocks.append(np.zeros((rows, starts[-1])))
            for vector, (start, stop) in enumerate(itertools.pairwise(starts)):
                columns = [j - start for j in wanted if start <= j < stop]
                self._fill(blocks[-1][:, start:stop], columns, output, vector, vectors)
        return tuple(
            _one_or_all([block[:, start:stop] for block in blocks]) if i in wrt else None
            for i, (start, stop) in enumerate(itertools.pairwise(edges))
        )

    def fingerprint_parts(self) -> list[Any]:
        names = list(self.__signature__.parameters)
        return [self.url, self.__name__, self.config, names, self.input_sizes, self.output_sizes]

    def _fill(
        self, block: np.ndarray, columns: list[int], output: int, vector: int, point: list[Any]
    ) -> None:
        """Fill in columns of one block of the Jacobian, by rows if that takes fewer requests."""
        model = self._model
        by_rows = not model.supports_apply_jacobian() or len(block) < len(columns)
        request, lines, wanted = model.apply_jacobian, block.T, columns
        if columns and by_rows and model.supports_gradient():
            request, lines, wanted = model.gradient, block, list(range(len(block)))
        for i in wanted:
            unit = np.eye(1, len(lines), i)[0].tolist()
            reply = self._ask(self.timeout, request, output, vector, point, unit, self.config)
            lines[i] = np.array(reply, float)

    def _vectors(self, args: Sequence[Any]) -> list[list[float]]:
        numbers = np.concatenate([np.ravel(x) for x in args]).astype(float)
        if len(numbers) != sum(self.input_sizes):
            raise Unusable(
                f"takes vectors of the sizes {self.input_sizes}, but was given {len(numbers)} "
                "number(s) for one run. Check the signature."
            )
        if not np.isfinite(numbers).all():  # the client would report it as a lost connection
            raise SimulationFailed("An input is not finite, which JSON cannot express.")
        return [part.tolist() for part in np.split(numbers, np.cumsum(self.input_sizes)[:-1])]

    def _ask(self, timeout: float | None, request: Callable[..., Any], *args: Any) -> Any:
        for attempt in range(self.retries + 1):
            if attempt:
                time.sleep(min(_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                return _within(timeout, request, *args)
            except OSError as error:  # as every error of the client's HTTP library is
                reply = getattr(error, "doc", "")
                # The server for Python writes `nan` and `inf`, which are not JSON.
                if re.fullmatch(r'\{"output": .*\b(nan|inf)\b.*\] \}', reply):
                    raise SimulationFailed("The server's output was not finite.") from None
                if reply.startswith("500 "):
                    raise Unusable(
                        f"raised an error on {self.url} (see the server's log)"
                    ) from None
                problem = f"it replied {reply[:200]!r}" if reply else f"{error!r}"
            except Exception as error:  # the client raises a bare one for what the server refuses
                raise Unusable(f"was refused by {self.url}: {error}") from None
        raise SimulatorError(
            f"The connection to the UM-Bridge server at {self.url} failed {self.retries + 1} "
            f"time(s): {problem}. Check that it is running, or raise `retries`."
        )


def _within(timeout: float | None, request: Callable[..., Any], *args: Any) -> Any:
    """UM-Bridge's client has no time limit and cannot be stopped, so a thread waits for it."""
    if timeout is None and threading.current_thread() is threading.main_thread():
        return request(*args)  # Ctrl-C reaches this thread by itself
    future: Future[Any] = Future()
    check, deadline = listen(), time.monotonic() + (timeout or math.inf)

    def ask() -> None:
        try:
            future.set_result(request(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    while not wait([future], TICK).done and time.monotonic() < deadline:
        check()
    return future.result(timeout=0)


def _one_or_all(arrays: list[np.ndarray]) -> Any:
    flat = tuple(array.ravel().view(Flat) for array in arrays)
    return flat[0] if len(flat) == 1 else flat


def _sizes(inputs: Sequence[str] | Mapping[str, int], served: list[int]) -> list[int]:
    if isinstance(inputs, Mapping):
        sizes = list(inputs.values())
    else:
        sizes = served if len(inputs) == len(served) else [1] * len(inputs)
    if isinstance(inputs, str) or sum(sizes) != sum(served):
        raise ValueError(
            f"`inputs` is {inputs!r}, but the model takes vectors of the sizes {served}. Give a "
            "list with a name for each vector or for each number, or a dict of sizes."
        )
    return sizes
