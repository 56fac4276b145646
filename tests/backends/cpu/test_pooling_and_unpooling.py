"""LpPool, GlobalLpPool, the indices of MaxPool, MaxUnpool and Col2Im."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats, small_integers

WINDOW = {"kernel_shape": [2, 3], "pads": [1, 0, 2, 2], "strides": [2, 1], "dilations": [1, 2]}


def with_special_values(x):
    x.ravel()[::7] = np.resize(np.float32([np.nan, -np.inf, np.inf, -np.inf]), x.ravel()[::7].size)
    return x


@pytest.mark.parametrize("p", [1, 2, 3, 11])
def test_lp_pools(p):
    net = Net()
    x = net.input("x", ["n", "c", "h", "w"])
    pools = net.LpPool(x, p=p, ceil_mode=1, **WINDOW), net.GlobalLpPool(x, p=p)
    check = checker(net.model(*pools))
    for shape in (2, 17, 5, 6), (1, 1, 1, 3), (0, 3, 4, 4):
        for scale in 1, 1e30, 1e-30, 0:  # The powers of the middle two are beyond f32.
            check(floats(*shape) * np.float32(scale))
        check(with_special_values(floats(*shape)))


@pytest.mark.parametrize(("storage_order", "dtype"), [(0, np.float32), (1, np.int8)])
def test_max_pool_indices(storage_order, dtype):
    net = Net()
    x = net.input("x", ["n", "c", "h", "w"], dtype)
    check = checker(net.model(net.MaxPool(x, outputs=2, storage_order=storage_order, **WINDOW)[1]))
    for shape in (2, 17, 5, 6), (1, 1, 1, 3), (0, 3, 4, 4):
        check(small_integers(*shape, dtype=dtype))
        check(np.full(shape, -128 if dtype == np.int8 else -np.inf, dtype))
    if dtype == np.float32:
        check(with_special_values(floats(2, 5, 6, 7)))


@pytest.mark.parametrize("kernel", [2, 3])
def test_unpooling_between_convolutions(kernel):
    net, window = Net(), {"kernel_shape": [kernel] * 2, "strides": [2, 2]}
    x = net.Conv(net.input("x", ["n", 3, "h", "w"]), small_integers(20, 3, 1, 1))
    pooled, indices = net.MaxPool(x, outputs=2, **window)
    mixed = net.Conv(pooled, small_integers(20, 20, 1, 1))
    unpooled = net.MaxUnpool(mixed, indices, net.Shape(x), **window)
    check = checker(net.model(net.Conv(unpooled, small_integers(5, 20, 1, 1))), tolerance=0)
    for shape in (2, 3, 8, 6), (1, 3, 7, 9), (1, 3, 3, 3), (0, 3, 4, 4):
        check(small_integers(*shape))


def test_pytorchs_indices_within_each_plane():
    net = Net()
    x = net.input("x", ["n", 3, "h", "w"])
    indices = net.MaxPool(x, outputs=2, kernel_shape=[2, 2], strides=[2, 2])[1]
    all_indices = net.MaxPool(x, outputs=2, kernel_shape=[1, 1])[1]
    y = net.Sub(indices, net.Slice(all_indices, [0, 0], [1, 1], [2, 3]))
    check = checker(net.model(y, net.Slice(all_indices, [-1, 1], [0, 9], [3, 1], [-2, 1])))
    for shape in (2, 3, 4, 7), (0, 3, 2, 2):
        check(floats(*shape))
    assert [step.name for step in check.model.steps].count("MaxPoolIndices") == 1


@pytest.mark.parametrize("output_shape", [None, [1, 2, 9, 10]])
def test_unpooling_takes_any_index_and_the_last_value_wins(output_shape):
    net, shape = Net(), (2, 3, 3, 2)
    x, indices = net.input("x", shape), net.input("indices", shape, np.int64)
    y = net.MaxUnpool(x, indices, output_shape, kernel_shape=[2, 2], strides=[2, 2])
    check, rng = checker(net.model(y), tolerance=0), np.random.default_rng(0)
    for low, high in (0, 5), (0, 144), (-144, 144):
        check(floats(*shape), rng.integers(low, high, shape))
    for outside in 180, -181, 2**62:
        with pytest.raises(emery.ExecutionError, match=f"index {outside} is outside"):
            check.model(floats(*shape), np.full(shape, outside))


@pytest.mark.parametrize(
    ("image", "block", "attributes", "blocks"),
    [
        ([5, 19], [3, 3], {"pads": [1] * 4}, 95),
        ([7, 9], [2, 3], {"pads": [3, 0, 1, 4], "strides": [2, 3], "dilations": [3, 2]}, 12),
        ([2, 3, 4], [2, 1, 2], {"strides": [1, 2, 2]}, 4),
        ([6, 35], [2, 5], {"strides": [2, 5]}, 21),
        ([1], [1], {"pads": [2**24] * 2, "strides": [2**24]}, 3),
    ],
)
def test_col2im(image, block, attributes, blocks):
    net, rows = Net(), 3 * int(np.prod(block))
    y = net.Col2Im(net.input("x", ["n", rows, "blocks"]), image, block, **attributes)
    check = checker(net.model(y), tolerance=0)
    for batch in 0, 2:
        check(floats(batch, rows, blocks))
    with pytest.raises(emery.DimensionMismatchError):
        check.model(floats(1, rows, blocks - 1))


def test_col2im_to_the_size_of_another_input():
    net = Net()
    image = net.Shape(net.input("like", ["h", "w"]))
    y = net.Col2Im(net.input("x", [1, 8, "blocks"]), image, [2, 2])
    check = checker(net.model(y), tolerance=0)
    for height, width in (2, 2), (5, 20):
        check(floats(height, width), floats(1, 8, (height - 1) * (width - 1)))
    result = check.model(floats(1, 4), floats(1, 8, 0))  # No block fits.
    np.testing.assert_array_equal(result, np.zeros((1, 2, 1, 4)))


@pytest.mark.parametrize("op_type", ["MaxUnpool", "Col2Im"])
def test_an_output_shape_that_depends_on_data(op_type):
    net, x = Net(), floats(1, 4, 6)
    if op_type == "Col2Im":
        y = net.Col2Im(net.input("x", x.shape), net.input("shape", [2], np.int64), [2, 2])
        valid, invalid = [(3, 4), (7, 2)], [(4, 4), (-1, -2), (0, 0), (2**40, 2**40)]
    else:
        operands = net.input("x", x.shape), np.arange(24).reshape(x.shape) * 2
        y = net.MaxUnpool(*operands, net.input("shape", [3], np.int64), kernel_shape=[2])
        valid, invalid = [(1, 4, 12), (3, 1, 20)], [(1, 4, 6), (1, 0, 6), (1, -4, 6), (1, 4, 2**50)]
    check = checker(net.model(y), tolerance=0)
    for shape in valid:
        check(x, np.int64(shape))
    for shape in invalid:
        with pytest.raises(emery.Error):
            check.model(x, np.int64(shape))


@pytest.mark.parametrize(
    ("channels", "attributes"),
    [
        (1, {"kernel_shape": [9, 9], "pads": [4] * 4}),
        (3, {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2], "ceil_mode": 1}),
        (2, {"kernel_shape": [1, 4], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_max_pooling_of_few_channels_compares_shifted_rows(channels, attributes):
    net = Net()
    check = checker(
        net.model(net.MaxPool(net.input("x", ["n", channels, "h", "w"]), **attributes)), 0
    )
    assert "MaxPool" not in [step.name for step in check.model.steps]
    for n, height, width in [(2, 1, 1), (1, 7, 37), (0, 3, 3)]:
        x = floats(n, channels, height, width) - 9
        x[..., 0, 0] = np.nan
        check(x)
