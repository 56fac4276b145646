"""The accuracy and the special values of the vectorized math functions."""

import math

import numpy as np
import pytest

from emery.ops.special import erf
from tests.support.net import Net, assert_native

SMALLEST_NORMAL = np.finfo(np.float32).tiny


def every_magnitude():
    """Sample all normal f32 values of both signs, and densely the range where exp is finite."""
    positive = np.arange(0x00800000, 0x7F800000, 9973, dtype=np.uint32).view(np.float32)
    return np.concatenate([positive, -positive, np.linspace(-110, 110, 200_001, dtype=np.float32)])


def run(op_type, x, *constants):
    net = Net()
    model = net.load(getattr(net, op_type)(net.input("x", ["n"]), *constants))
    assert_native(model)
    return model(np.asarray(x, np.float32))


@pytest.mark.parametrize(
    ("op_type", "exact", "ulps"),
    [
        ("Exp", np.exp, 1.5),
        ("Log", np.log, 1.5),
        ("Sin", np.sin, 1),
        ("Cos", np.cos, 1),
        ("Erf", erf, 7),
        ("Tanh", np.tanh, 7),
        ("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3),
        ("Softplus", lambda x: np.logaddexp(x, 0), 3),
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x), 7),
    ],
)
def test_error_in_ulps(target, op_type, exact, ulps):
    check_error(op_type, exact, ulps)


@pytest.mark.parametrize("exponent", [0.3, -0.75, 5.0, -40.5, 0.0, np.inf])
def test_error_of_powers(target, exponent):
    exponent = np.float32(exponent)
    check_error("Pow", lambda x: x ** float(exponent), 3, exponent)


def test_error_of_a_softmax_grows_with_the_distance_from_the_maximum(target):
    x = np.linspace(-85, 0, 100_000, dtype=np.float32)
    net = Net()
    rows = np.stack([x, np.zeros_like(x)], 1)
    result = net.load(net.Softmax(net.input("x", ["n", 2])))(rows)[:, 0]
    expected = 1 / (1 + np.exp(-x.astype(np.float64)))
    assert (np.abs(result / expected - 1) <= (3 - x) * 2.0**-23).all()


def test_special_values_of_log_sin_and_cos(target):
    x = np.float32([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan])
    np.testing.assert_array_equal(run("Log", x), [np.nan] * 2 + [-np.inf] * 2 + [0, *x[-2:]])
    x = np.float32([-0.0, 0, np.inf, np.nan])
    np.testing.assert_array_equal(run("Cos", x), [1, 1, np.nan, np.nan])
    assert np.signbit(run("Sin", x)[:2]).tolist() == [True, False]


def check_error(op_type, exact, ulps, *constants):
    """Assert that an operator is within `ulps` of the f64 function `exact`."""
    x = every_magnitude()
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
        rounded = expected.astype(np.float32)
    result = run(op_type, x, *constants)
    # Denormal results are flushed to zero.
    is_normal = np.isfinite(rounded) & (np.abs(rounded) >= 4 * SMALLEST_NORMAL)
    error = np.abs(result[is_normal] - expected[is_normal]) / np.spacing(np.abs(rounded[is_normal]))
    assert error.max(initial=0) <= ulps
    np.testing.assert_allclose(result[~is_normal], rounded[~is_normal], atol=4 * SMALLEST_NORMAL)


@pytest.mark.parametrize(
    ("op_type", "low", "high"),
    [("Exp", 0, np.inf), ("Erf", -1, 1), ("Tanh", -1, 1), ("Sigmoid", 0, 1)],
)
def test_limits_are_exact_and_nan_propagates(target, op_type, low, high):
    result = run(op_type, [-np.inf, -1e30, -200, np.nan, 200, 1e30, np.inf])
    np.testing.assert_array_equal(result, [low] * 3 + [np.nan] + [high] * 3)


def test_the_interpreters_erf_is_accurate_in_double_precision():
    x = np.concatenate([np.linspace(-7, 7, 20_001), np.logspace(-300, 0, 301)])
    np.testing.assert_allclose(erf(x), [math.erf(value) for value in x], rtol=1e-15)
