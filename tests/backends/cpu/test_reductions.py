"""Reductions, softmax and normalizations. The interpreter computes them in f64."""

import numpy as np
import pytest

from emery.base import tuning
from tests.support.net import Net, checker, floats, small_integers, wide_range_floats


def lengths(target):
    """Row lengths on either side of one vector, and of one unrolled block of vectors."""
    return [0, 1, *(n * target.lanes + extra for n in (1, 4) for extra in (-1, 0, 1)), 301]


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
    reductions = (net.ReduceSum, net.ReduceProd, net.ReduceMax, net.ReduceMin)
    checker(net.model(*(reduction(x, [axis]) for reduction in reductions)))(
        small_integers(5, 19, dtype=dtype)
    )


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "Softmax"])
def test_nan_propagates_from_every_lane_and_the_tail(target, op_type):
    net, length = Net(), 5 * target.lanes + 3
    x = net.input("x", ["a", "b"])
    outputs = [
        net.Softmax(x, axis=a) if op_type == "Softmax" else getattr(net, op_type)(x, [a])
        for a in (0, 1)
    ]
    nan_diagonal = np.where(np.eye(length), np.nan, np.float32(2))
    assert all(np.isnan(result).all() for result in net.load(*outputs)(nan_diagonal))


@pytest.mark.parametrize(("length", "dtype"), [(5, np.int8), (30, np.float32), (16, np.float64)])
def test_short_rows_are_reduced_side_by_side(length, dtype):
    net = Net()
    x = net.input("x", ["rows", length], dtype)
    check = checker(net.model(net.ReduceSum(x, [1]), net.ReduceMax(x, [1])))
    for rows in (0, 1, 7, 8, 9, 70):
        x = small_integers(rows, length, dtype=dtype) - 4
        np.testing.assert_array_equal(check(x), x.sum(1, dtype, keepdims=True))


def test_compound_operators_in_f64_are_native_and_keep_their_precision():
    net, values = Net(), floats(2, 3, 5).astype(np.float64) / 3
    x, channels = net.input("x", values.shape, np.float64), np.abs(values[0, :, 0])
    outputs = [
        net.Gemm(net.Flatten(x, axis=2), values[0], channels, alpha=0.3, beta=0.7, transB=1),
        net.BatchNormalization(x, *[channels] * 4),
        *(reduce(x, [1]) for reduce in (net.ReduceL2, net.ReduceLogSumExp)),
        *(pool(x) for pool in (net.GlobalAveragePool, net.GlobalLpPool)),
    ]
    checker(net.model(*outputs), tolerance=1e-14)(values)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("channels", [1, 19, 70])
def test_a_long_axis_is_reduced_in_parts(debug_arena, dtype, channels):
    net, part = Net(), tuning.REDUCE_PART_ROWS if channels > 1 else tuning.REDUCE_PART_ELEMENTS
    x = net.input("x", [2, "n", channels], dtype)
    kinds = ["Sum", "Max", "Min", *["Mean"] * (dtype == np.float32)]
    check = checker(net.model(*(net.Abs(getattr(net, f"Reduce{k}")(x, [1])) for k in kinds)))
    assert sum(step.name.endswith("(partial)") for step in check.model.steps) == len(kinds)
    for length in (0, 1, part - 1, part, part + 1, 2 * part, 11 * part + 5):
        values = np.random.default_rng(length).integers(-99, 99, (2, length, channels))
        expected = abs(values.sum(1, keepdims=True))
        np.testing.assert_array_equal(check(values.astype(dtype)), expected)


@pytest.mark.parametrize("shape", [(3, 129, 5), (3, 40, 7, 33), (2 * 8192 + 2,), (3 * 8192 + 50,)])
def test_parts_of_constant_sizes(shape):
    net, x = Net(), floats(*shape) / 100 + 1
    axes, source = list(range(1, len(shape) - 1)) or [0], net.input("x", shape)
    check = checker(net.model(net.ReduceMean(source, axes), net.ReduceProd(source, axes)))
    assert len(check.model.steps) == 4
    check(x)
    x.flat[0] = np.nan
    assert np.isnan(check(x).flat[0])


def test_a_long_sum_does_not_drift():
    net = Net()
    model = net.load(net.ReduceMean(net.input("x", ["n"])))
    assert model(np.full(3_000_001, 0.1, np.float32)) == np.float32(0.1)


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [-1, 1])
def test_softmax(target, op_type, axis):
    net = Net()
    y = getattr(net, op_type)(net.input("x", ["a", "b", "c"]), axis=axis)
    check = checker(net.model(y), require_bounds=True)
    for length in lengths(target):
        check(floats(2, 3, length) * 9)
        check(floats(2, length, 3) * 9)
        # Probabilities down to the denormals, and log probabilities as near to zero.
        check(floats(5, 3, length) * 30)
        check(floats(5, length, 3) * 30)


def test_softmax_far_from_zero_and_masked():
    net = Net()
    check = checker(net.model(net.Softmax(net.input("x", ["n"]))), require_bounds=True)
    np.testing.assert_allclose(check(np.full(1178, -200, np.float32)), 1 / 1178, rtol=1e-6)
    assert check(np.float32([-np.inf, 1e30, -3e38])).tolist() == [0, 1, 0]


def test_layer_normalization(target):
    net = Net()
    x, scale = net.input("x", ["rows", "n"]), net.input("scale", ["n"])
    check = checker(net.model(net.LayerNormalization(x, scale, scale)), require_bounds=True)
    for length in lengths(target):
        check(floats(3, length), floats(length))
        check(wide_range_floats(3, length), wide_range_floats(length))
    check(floats(2, 200_000) + 10, floats(200_000))


def test_layer_normalization_over_several_axes():
    net = Net()
    y = net.LayerNormalization(net.input("x", ["n", 6, 5]), floats(6, 1), floats(5), axis=1)
    checker(net.model(net.Relu(y)), require_bounds=True)(floats(4, 6, 5))


def test_rms_normalization(target):
    net = Net(23)
    y = net.RMSNormalization(net.input("x", ["rows", "n"]), net.input("scale", ["n"]))
    check = checker(net.model(y), require_bounds=True)
    for length in lengths(target):
        check(wide_range_floats(3, length), wide_range_floats(length))


def test_channel_normalizations_are_accurate_on_small_elements_beside_large():
    net = Net()
    x = net.input("x", ["n", 12, "h", "w"])
    scale, bias, mean = (wide_range_floats(12, seed=seed) for seed in range(3))
    variance = np.abs(wide_range_floats(12, seed=3))
    results = [
        net.BatchNormalization(x, scale, bias, mean, variance),
        net.InstanceNormalization(x, scale, bias),
        net.GroupNormalization(x, scale, bias, num_groups=3),
        net.LRN(x, size=3),
        net.LRN(x, size=4, alpha=0.5, beta=0.5, bias=1e-20),
    ]
    checker(net.model(*results), require_bounds=True)(wide_range_floats(2, 12, 5, 9))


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


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin"])
def test_any_and_all(op_type):
    net = Net()
    check = checker(net.model(getattr(net, op_type)(net.input("x", [3, "n"], bool), [1])))
    for length in (0, 1, 70):
        x = np.arange(length) < np.array([[0], [length - 1], [length]])
        expected = (np.any if op_type == "ReduceMax" else np.all)(x, axis=1, keepdims=True)
        np.testing.assert_array_equal(check(x), expected)
