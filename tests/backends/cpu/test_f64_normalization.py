"""Softmax and the normalizations of f64."""

import numpy as np
import pytest

import emery
from tests.support.net import Net


@pytest.mark.parametrize(
    "op_type", ["Softmax", "LogSoftmax", "LayerNormalization", "InstanceNormalization"]
)
def test_it_is_native_and_has_double_precision(op_type):
    net, rng = Net(), np.random.default_rng(0)
    shape = [1] if op_type == "LayerNormalization" else [3]
    affine = rng.uniform(1, 2, (2, *shape)) if "Normalization" in op_type else ()
    model = net.model(getattr(net, op_type)(net.input("x", [2, 3, "n"], np.float64), *affine))
    native, reference = emery.load(model), emery.load(model, backend="reference")
    assert {step.executor for step in native.steps} == {"native"}
    floor = 1e-13 if "Normalization" in op_type else 0
    for length in (0, 1, 3, 16, 77, 5000):
        x = rng.standard_normal((2, 3, length)) * 50
        x[0, 0, :1], x[0, 1, :1], x[0, 2, :1] = np.nan, -np.inf, np.inf
        np.testing.assert_allclose(native(x), reference(x), rtol=1e-13, atol=floor)
