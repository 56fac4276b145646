"""Sizes that pass through floats stay symbolic, wherever that gives the floats' own results."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_matches_onnxruntime, assert_native

N = emery.Dim("n")
LENGTHS = [*range(70), 999, 4097]


def model_of(compute, to=1):
    """A model whose output's length is computed from its input's, in floats."""
    net = Net()
    size = net.Cast(net.Shape(net.input("x", ["n"], np.uint8)), to=to)
    return net.model(net.Expand(1.0, net.Cast(compute(net, size), to=7)))


def check(proto):
    return assert_matches_onnxruntime(proto, *({"x": np.zeros(n, np.uint8)} for n in LENGTHS))


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda net, n: n, N),
        (lambda net, n: net.Floor(net.Mul(n, 2.0)), 2 * N),
        (lambda net, n: net.Mul(n, 0.75), 3 * N // 4),
        (lambda net, n: net.Mul(net.Ceil(net.Div(n, 32.0)), 32.0), (N + 31) // 32 * 32),
        (lambda net, n: net.Div(net.Add(n, 2.5), 7.0), (2 * N + 5) // 14),
        (lambda net, n: net.Gather(net.Concat([1.0], net.Neg(net.Neg(n)), axis=0), [1]), N),
    ],
)
def test_exact_arithmetic_stays_symbolic(compute, expected):
    assert check(model_of(compute)).outputs[0].shape == (expected,)


@pytest.mark.parametrize(
    "compute",
    [
        lambda net, n: net.Mul(n, 0.7),  # In f32, 10 * 0.7 is 7, though the constant is below 0.7.
        lambda net, n: net.Mul(net.Div(n, 41.0), 41.0),  # This can round to just below n.
        lambda net, n: net.Add(net.Cast(net.Cast(net.Div(net.Sub(n, 9.0), 2.0), to=7), to=1), 9.0),
    ],
)
def test_inexact_arithmetic_keeps_its_rounding(compute):
    assert_native(check(model_of(compute)))


def test_a_size_that_a_float_cannot_hold_is_rounded():
    model = emery.load(model_of(lambda net, n: net.Sub(net.Add(n, 1.0), n)))
    assert [len(model(np.zeros(n, np.uint8))) for n in (5, 2**24)] == [1, 0]


@pytest.mark.parametrize(("start", "step", "length"), [(0, 1, N), (-1, 2, N // 2 + 1)])
def test_a_range_of_floats_up_to_a_size(start, step, length):
    net = Net()
    size = net.Cast(net.Size(net.input("x", ["n"], np.uint8)), to=1)
    assert check(net.model(net.Range(float(start), size, float(step)))).outputs[0].shape == (
        length,
    )
