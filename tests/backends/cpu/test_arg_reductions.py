"""ArgMax, ArgMin and Hardmax, alone and fused with the Resize or Softmax before them."""

import numpy as np
import pytest

from tests.support.net import Net, checker, floats
from tests.support.orderings import awkward, extremes


def step_names(check):
    return "+".join(step.name for step in check.model.steps)


@pytest.mark.parametrize(
    ("op_type", "last", "dtype"),
    [
        ("ArgMax", 0, np.float32),
        ("ArgMin", 1, np.float32),
        ("ArgMax", 1, np.int64),
        ("ArgMin", 0, np.uint8),
    ],
)
def test_both_axes_of_any_size(op_type, last, dtype):
    net = Net()
    x, search = net.input("x", ["a", "b"], dtype), getattr(net, op_type)
    results = (search(x, axis=axis, keepdims=axis, select_last_index=last) for axis in (0, 1))
    check = checker(net.model(*results))
    for shape in [
        (1, 1),
        (17, 24),
        (15, 25),
        (65, 64),
        (7, 2048),
        (7, 2049),
        (9, 40_000),
        (3000, 3),
    ]:
        check(awkward(*shape, dtype=dtype))
    for value in extremes(dtype):
        check(np.full((3, 2100), value, dtype))


@pytest.mark.parametrize(("length", "dtype"), [(1, np.int8), (3, np.float64), (21, np.float32)])
def test_short_rows_with_an_epilogue(length, dtype):
    net = Net()
    indices = net.ArgMax(net.input("x", ["n", length], dtype), axis=-1)
    check = checker(net.model(net.Cast(indices, to=2)))
    for rows in (0, 1, 70):
        check(awkward(rows, length, dtype=dtype))
    assert len(check.model.steps) == 1


def test_hardmax_of_any_size():
    net = Net()
    x = net.Transpose(net.input("x", ["a", "b", "c"]), perm=[2, 0, 1])
    check = checker(net.model(net.Hardmax(x, axis=0), net.Hardmax(x, axis=2)))
    for shape in [(2, 0, 3), (2, 3, 0), (1, 1, 1), (3, 17, 33), (1, 2, 5000)]:
        check(awkward(*shape))


@pytest.mark.parametrize(("softmax", "last"), [("Softmax", 0), ("LogSoftmax", 1)])
def test_a_softmax_is_dropped_but_its_rows_of_nan_still_tie(softmax, last):
    net = Net()
    x = net.input("x", [40, 40])
    results = (
        net.ArgMax(getattr(net, softmax)(x, axis=axis), axis=axis, select_last_index=last)
        for axis in (0, 1)
    )
    check = checker(net.model(*results))
    x = awkward(40, 40)
    x[5], x[:, 7] = -np.inf, -np.inf
    check(x)
    assert "Softmax" not in step_names(check)


def test_a_softmax_stays_before_argmin_or_along_another_axis():
    net = Net()
    x = net.input("x", [2, 3])
    results = net.ArgMin(net.Softmax(x), axis=1), net.ArgMax(net.Softmax(net.Neg(x)), axis=0)
    underflowing = np.float32([[0, -200, -300], [5, 1, 2]])
    assert checker(net.model(*results))(underflowing).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("mode", "layout"), [("linear", "NCHW"), ("linear", "NHWC"), ("cubic", "transposed")]
)
def test_an_interpolation_is_fused(mode, layout):
    net = Net()
    x = net.input("x", ["n", "h", "w", 5] if layout == "NHWC" else ["n", 5, "h", "w"])
    scales = [1.0, 3.0, 4.0, 1.0] if layout == "NHWC" else [1.0, 1.0, 3.0, 4.0]
    scores, axis = net.Resize(x, None, scales, mode=mode), 1 if layout == "NCHW" else 3
    if layout == "transposed":
        scores = net.Softmax(net.Transpose(scores, perm=[0, 2, 3, 1]))
    check = checker(net.model(net.ArgMax(scores, axis=axis, keepdims=0)))
    for n, h, w in [(0, 2, 2), (1, 1, 1), (2, 7, 21)]:
        check(floats(n, h, w, 5) if layout == "NHWC" else floats(n, 5, h, w))
    assert "FusedArgReduce" in step_names(check)
    # Only the interpolation along the width is left.
    assert step_names(check).count("Interpolate") == 1


def test_nearest_upsampling_comes_after_the_search():
    net = Net()
    scores = net.Resize(net.input("x", [1, 5, 6, 7]), None, [1.0, 1.0, 2.0, 3.0])
    check = checker(net.model(net.ArgMin(scores, axis=1)))
    check(awkward(1, 5, 6, 7))
    assert check.model.steps[0].name == "ArgMin"
