import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_multilevel.forward.interpreter import Interpreter, evaluate


def test_it_agrees_with_pytensor():
    x, k = pt.vector(), pt.bvector()
    outputs = [
        pt.add(x, k, 1),
        pt.mul(x, x, k),
        x.astype("int32"),
        pt.reciprocal(k),
        pt.log(k),
        pt.second(x, 2),
        pt.clip(x, -1, k),
        pt.softplus(100 * x),
        pt.log1mexp(-abs(x)),
        pt.switch(k > 1, x, k),
        pt.erfcx(x),
        k // 2,
        pt.special.softmax(x, axis=-1).cumsum(),
        x,
    ]
    arrays = np.array([-9, -1e-20, 0.5, 9]), np.arange(1, 5, dtype="int8")
    expected = pytensor.function([x, k], outputs, mode=pytensor.compile.Mode("py", None))(*arrays)
    for found, wanted in zip(Interpreter([x, k], outputs)(*arrays), expected, strict=True):
        np.testing.assert_allclose(
            found, wanted, rtol=10 * np.finfo((wanted + 0.0).dtype).eps, strict=True
        )


def test_invalid_parameters_and_missing_inputs():
    sd = pytensor.shared(-1.0)
    assert evaluate(pm.logp(pm.Normal.dist(0, sd), 0.0)) == -np.inf
    with pytest.raises(pytensor.graph.utils.MissingInputError, match="x has no value"):
        evaluate(pt.scalar("x") + 1)
