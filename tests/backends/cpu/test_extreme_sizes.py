"""Attributes and sizes far beyond any real model's, on tensors that are small."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats


@pytest.mark.parametrize("out_channels", [1, 8])
def test_padding_that_strides_skip_is_not_materialized(out_channels):
    net, far = Net(), 2**20
    x, weights = net.input("x", [1, 16, 3, 3]), floats(out_channels, 16, 3, 3)
    model = net.load(net.Conv(x, weights, pads=[far] * 4, strides=[far] * 2))
    expected = np.zeros((1, out_channels, 3, 3), np.float32)
    expected[0, :, 1, 1] = weights.sum((1, 2, 3))
    np.testing.assert_allclose(model(np.ones((1, 16, 3, 3), np.float32)), expected, atol=1e-4)


def test_a_dilation_longer_than_the_result():
    net, far = Net(), 2**20
    x, weights = net.input("x", [1, 64, 8, 8]), floats(64, 64, 3, 3)
    model = net.load(net.Conv(x, weights, pads=[far] * 4, dilations=[far] * 2))
    expected = np.einsum("fc,nchw->nfhw", weights[..., 1, 1], x := floats(1, 64, 8, 8))
    np.testing.assert_allclose(model(x), expected, atol=1e-4)


def test_an_average_of_a_million_does_not_drift():
    net = Net()
    y = net.AveragePool(net.input("x", [1, 1, 2**20 + 1]), kernel_shape=[2**20])
    np.testing.assert_allclose(net.load(y)(np.full((1, 1, 2**20 + 1), 0.1, "f")), 0.1, rtol=1e-6)


def test_a_window_whose_tap_count_overflows_i64():
    net, taps = Net(), 2**22 + 1
    window = {"kernel_shape": [taps] * 3, "pads": [taps // 2] * 6, "count_include_pad": 1}
    model = net.load(net.AveragePool(net.input("x", [1, 1, 1, 1, 1]), **window))
    np.testing.assert_allclose(model(np.ones((1,) * 5, np.float32)), 1 / taps**3, rtol=1e-6)


def test_pooling_of_very_many_channels():
    net = Net()
    y = net.MaxPool(net.input("x", [1, 2**16 + 3, 4]), kernel_shape=[3], pads=[1, 1])
    checker(net.model(y))(-np.abs(floats(1, 2**16 + 3, 4)))


def test_a_sum_over_more_repeats_than_memory_holds_is_refused():
    net = Net()
    model = net.load(net.ReduceSum(net.Expand(net.input("x", [1]), [2**30, 2**30])))
    with pytest.raises(emery.LimitError):
        model([1.0])


@pytest.mark.parametrize("shape", [(1, 0, 5, 5), (0, 3, 5, 5), (1, 3, 0, 5), (1, 3, 5, 0)])
def test_a_convolution_with_an_axis_that_is_always_empty(shape):
    net = Net()
    y = net.Conv(net.input("x", shape), floats(4, shape[1], 3, 3), floats(4), pads=[2] * 4)
    checker(net.model(y))(floats(*shape))
