"""Reductions, softmax and normalizations. The interpreter computes them in float64."""

import numpy as np
import pytest

from tests.support.net import Net, checker, floats, small_integers


def lengths(target):
    return [0, 1, *(n * target.lanes + step for n in (1, 4) for step in (-1, 0, 1)), 301]


@pytest.mark.parametrize(
    "op_type", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"]
)
@pytest.mark.parametrize(("axes", "keepdims"), [([2], 1), ([1], 0), ([0, 2], 0), (None, 1)])
def test_reduction(target, op_type, axes, keepdims):
    net = Net()
    y = getattr(net, op_type)(net.input("x", ["a", "b", "c"]), axes, keepdims=keepdims)
    check = checker(net.model(net.Mul(y, 3.0)))
    for length in lengths(target):
        check(floats(2, 3, length) + 1)
    check(floats(2, 0, 5))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint8, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_other_dtypes(dtype, axis):
    net = Net()
    x = net.input("x", ["a", "b"], dtype)
    kinds = (net.ReduceSum, net.ReduceProd, net.ReduceMax, net.ReduceMin)
    checker(net.model(*(kind(x, [axis]) for kind in kinds)))(small_integers(5, 19, dtype=dtype))


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "Softmax"])
def test_nan_is_kept_in_every_lane_and_tail(target, op_type):
    net, length = Net(), 5 * target.lanes + 3
    x = net.input("x", ["a", "b"])
    pair = [
        net.Softmax(x, axis=a) if op_type == "Softmax" else getattr(net, op_type)(x, [a])
        for a in (0, 1)
    ]
    twos = np.where(np.eye(length), np.nan, np.float32(2))
    assert all(np.isnan(result).all() for result in net.load(*pair)(twos))


def test_a_long_sum_does_not_drift():
    net = Net()
    model = net.load(net.ReduceMean(net.input("x", ["n"])))
    assert model(np.full(3_000_001, 0.1, np.float32)) == np.float32(0.1)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [-1, 1])
def test_softmax(target, op_type, axis):
    net = Net()
    check = checker(net.model(getattr(net, op_type)(net.input("x", ["a", "b", "c"]), axis=axis)))
    for length in lengths(target):
        check(floats(2, 3, length) * 9)
        check(floats(2, length, 3) * 9)


def test_softmax_far_from_zero_and_masked():
    net = Net()
    check = checker(net.model(net.Softmax(net.input("x", ["n"]))))
    np.testing.assert_allclose(check(np.full(1178, -200, np.float32)), 1 / 1178, rtol=1e-6)
    assert check(np.float32([-np.inf, 1e30, -3e38])).tolist() == [0, 1, 0]


def test_layer_normalization(target):
    net = Net()
    x, scale = net.input("x", ["rows", "n"]), net.input("scale", ["n"])
    check = checker(net.model(net.LayerNormalization(x, scale, scale)))
    for length in lengths(target):
        check(floats(3, length), floats(length))
    check(floats(2, 200_000) + 10, floats(200_000))


def test_layer_normalization_over_several_axes():
    net = Net()
    y = net.LayerNormalization(net.input("x", ["n", 6, 5]), floats(6, 1), floats(5), axis=1)
    checker(net.model(net.Relu(y)))(floats(4, 6, 5))


def test_channel_normalizations():
    net, vectors = Net(), [np.abs(floats(7, seed=seed)) for seed in range(4)]
    x = net.input("x", ["n", 7, "h", "w"])
    results = [
        net.BatchNormalization(x, *vectors, epsilon=0.01),
        net.InstanceNormalization(x, *vectors[:2]),
        net.LRN(x, size=3, alpha=0.5),
        net.LRN(x, size=4, alpha=0.5, beta=2.0),
        net.GlobalAveragePool(x),
        net.GlobalMaxPool(x),
    ]
    checker(net.model(*results))(floats(2, 7, 5, 9))
