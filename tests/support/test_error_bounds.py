"""The per-element bounds see errors that a tolerance relative to the largest value hides."""

import numpy as np
import pytest

import emery
from tests.support.error_bounds import assert_within_bounds, error_bounds
from tests.support.net import Net, assert_close, checker, compare_node

X = np.float32([[[40, -1e-9, 7], [1e-9, -25, 2e-7]]])
PER_CHANNEL = np.float32([1e3, 1e-9])
ZEROS = np.zeros(2, np.float32)

GRAPHS = {
    "Exp": lambda net, x: net.Exp(x),
    "Sigmoid": lambda net, x: net.Sigmoid(x),
    "Gelu": lambda net, x: net.Gelu(net.Abs(x)),
    "chain": lambda net, x: net.Add(net.Mul(net.Tanh(x), x), net.Mul(x, 3.0)),
    "Softmax": lambda net, x: net.Softmax(x),
    "LogSoftmax": lambda net, x: net.LogSoftmax(x),
    "LayerNorm": lambda net, x: net.LayerNormalization(x, np.float32([1, 1e-9, 1])),
    "RMSNorm": lambda net, x: net.RMSNormalization(x, np.ones(3, np.float32)),
    "BatchNorm": lambda net, x: net.BatchNormalization(x, PER_CHANNEL, ZEROS, ZEROS, ZEROS + 1),
    "InstanceNorm": lambda net, x: net.InstanceNormalization(x, PER_CHANNEL, ZEROS),
    "GroupNorm": lambda net, x: net.GroupNormalization(x, PER_CHANNEL, ZEROS, num_groups=1),
    "LRN": lambda net, x: net.LRN(x, size=3),
}


def spoil_smallest(array):
    """A copy whose smallest element is off by 0.01%."""
    array = array.copy()
    array.flat[np.abs(array).argmin()] *= np.float32(1.0001)
    return array


@pytest.mark.parametrize("name", GRAPHS)
def test_a_wrong_small_element_passes_the_tolerance_but_not_its_bound(name):
    net = Net(23)
    proto = net.model(y := GRAPHS[name](net, net.input("x", X.shape)))
    right, bounds = emery.load(proto)(X), error_bounds(proto, {"x": X})
    assert_within_bounds({y: right}, bounds)
    assert_close(wrong := spoil_smallest(right), right)
    with pytest.raises(AssertionError, match="1 of 6 elements"):
        assert_within_bounds({y: wrong}, bounds)


def test_checker_and_compare_node_apply_the_bounds(monkeypatch):
    run = emery.Model.run
    monkeypatch.setattr(
        emery.Model, "run", lambda *args: {k: spoil_smallest(y) for k, y in run(*args).items()}
    )
    net = Net()
    check = checker(net.model(net.Softmax(net.input("x", X.shape))))
    for compare in (check, lambda x: compare_node("Softmax", x)):
        with pytest.raises(AssertionError, match="error bound"):
            compare(X)


def test_the_bound_is_relative_to_the_terms_where_they_cancel():
    net = Net()
    proto = net.model(y := net.Sub(net.Add(net.input("x", [1]), 1.0), 1.0))
    bounds = error_bounds(proto, {"x": [1e-9]})
    assert_within_bounds({y: np.float32([0])}, bounds)
    for wrong in (1e-6, np.nan):
        with pytest.raises(AssertionError):
            assert_within_bounds({y: np.float32([wrong])}, bounds)


def test_what_follows_an_operator_without_a_formula_has_no_bound():
    net = Net()
    x = net.input("x", [3, 3])
    proto = net.model(net.Relu(net.MatMul(x, x)), net.Relu(x, out="y"))
    assert list(error_bounds(proto, {"x": np.eye(3)})) == ["y"]
