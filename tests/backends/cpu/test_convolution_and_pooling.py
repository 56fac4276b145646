"""Convolution and pooling. Small integers make the direct kernels exact."""

import numpy as np
import pytest

import emery
from emery.backends.cpu.kernels.winograd_matrices import WinogradTransform
from tests.support.net import (
    Net,
    assert_close,
    checker,
    floats,
    onnxruntime_session,
    small_integers,
)

CONVOLUTIONS = {
    "pointwise": (17, (33, 17, 1, 1), {}),
    "pointwise strided": (16, (8, 16, 1, 1), {"strides": [2, 3]}),
    "pointwise padded": (16, (8, 16, 1, 1), {"pads": [1, 0, 2, 3]}),
    "first layer": (3, (18, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "one channel": (1, (1, 1, 2, 3), {"pads": [0, 1, 1, 1]}),
    "few channels dilated": (2, (5, 2, 3, 3), {"dilations": [1, 2], "pads": [2] * 4}),
    "asymmetric": (
        19,
        (7, 19, 2, 3),
        {"dilations": [2, 1], "strides": [1, 2], "pads": [0, 4, 3, 1]},
    ),
    "groups": (12, (27, 4, 3, 3), {"group": 3, "pads": [1] * 4}),
    "groups of one panel": (15, (24, 5, 3, 3), {"group": 3, "pads": [1] * 4, "strides": [1, 2]}),
    "groups of four": (8, (8, 4, 1, 1), {"group": 2}),
    "long groups of one panel": (64, (32, 32, 3, 3), {"group": 2, "pads": [1] * 4}),
    "a vector and a half": (30, (24, 30, 3, 3), {"pads": [1] * 4}),
    "depthwise": (43, (43, 1, 3, 3), {"group": 43, "pads": [1] * 4}),
    "depthwise wide": (
        70,
        (70, 1, 5, 2),
        {"group": 70, "pads": [6, 0, 3, 4], "strides": [2, 1], "dilations": [2, 3]},
    ),
    "depthwise strided": (19, (19, 1, 3, 3), {"group": 19, "pads": [1] * 4, "strides": [2, 2]}),
    "depthwise long": (5, (5, 1, 33), {"group": 5, "pads": [20, 20]}),
    "one filter": (20, (1, 20, 3, 5), {"pads": [1, 2, 1, 2]}),
    "one filter dilated": (35, (1, 35, 3), {"pads": [2, 4], "dilations": [3], "strides": [2]}),
    "multiplier": (4, (8, 1, 3, 3), {"group": 4, "pads": [1] * 4}),
    "same upper": (16, (5, 16, 4, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
    "same lower": (3, (5, 3, 4, 2), {"auto_pad": "SAME_LOWER", "strides": [3, 1]}),
    "one dimension": (20, (9, 20, 5), {"pads": [2, 4], "strides": [2]}),
    "three dimensions": (16, (6, 16, 2, 3, 2), {"pads": [1] * 6, "strides": [1, 2, 1]}),
}
SPATIAL_SIZES = [(1, 1, 1), (5, 6, 2), (13, 7, 3)]


def image_input(net, channels, rank):
    return net.input("x", ["n", channels, *"hwd"[:rank]])


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_direct_convolution(monkeypatch, case, is_constant):
    monkeypatch.setattr("emery.backends.cpu.lowering.winograd.choose_transforms", lambda *_: None)
    channels, shape, attributes = CONVOLUTIONS[case]
    net, rank, weights = Net(), len(shape) - 2, small_integers(*shape)
    x = image_input(net, channels, rank)
    weights_operand = weights if is_constant else net.input("weights", shape)
    proto = net.model(
        net.Relu(net.Conv(x, weights_operand, small_integers(shape[0]), **attributes))
    )
    check, peer = checker(proto, tolerance=0), onnxruntime_session(proto)
    for batch, spatial in zip((1, 3, 2), SPATIAL_SIZES, strict=True):
        feeds = {"x": small_integers(batch, channels, *spatial[:rank])}
        feeds |= {} if is_constant else {"weights": weights}
        np.testing.assert_array_equal(check(*feeds.values()), peer.run(None, feeds)[0])
    assert len(check(feeds["x"][:0], *[weights][is_constant:])) == 0


def test_same_padding_with_dilation():
    net = Net()
    x, ones = net.input("x", [1, 1, 5]), np.ones((1, 1, 3), np.float32)
    check = checker(net.model(net.Conv(x, ones, auto_pad="SAME_UPPER", dilations=[2])))
    assert check(np.ones((1, 1, 5), np.float32)).tolist() == [[[2, 2, 3, 2, 2]]]


@pytest.mark.parametrize("form", [(1, 1), (3, 2), (4, 2), (2, 3), (4, 3), (4, 4), (2, 5), (4, 5)])
def test_winograd_matrices_compute_a_correlation(form):
    transform = WinogradTransform(*form)
    input_matrix, weights, output_matrix = transform.matrices
    tile, taps = floats(transform.tile_size).astype(float), floats(transform.taps).astype(float)
    np.testing.assert_allclose(
        output_matrix @ ((weights @ taps) * (input_matrix @ tile)), np.correlate(tile, taps)
    )


# The kernel shape, F(outputs, taps) for each of its axes, and the attributes.
WINOGRAD = {
    "small tiles": ((3, 3), [(2, 3), (2, 3)], {"pads": [0, 2, 3, 0]}),
    "large tiles": ((3, 3), [(4, 3), (4, 3)], {"pads": [1] * 4}),
    "one axis of two": ((3, 5), [(1, 1), (4, 5)], {"pads": [1, 2, 1, 2]}),
    "dilated": ((2, 3), [(3, 2), (2, 3)], {"pads": [3] * 4, "dilations": [3, 2]}),
    "long filter": ((11,), [(4, 4)], {"pads": [5, 5]}),
    "long dilated filter": ((7,), [(4, 4)], {"pads": [9, 10], "dilations": [3]}),
}


@pytest.mark.parametrize("in_strips", [False, True])
@pytest.mark.parametrize("case", WINOGRAD)
def test_winograd(monkeypatch, case, in_strips):
    taps, forms, attributes = WINOGRAD[case]
    transforms = tuple(WinogradTransform(*form) for form in forms)
    monkeypatch.setattr(
        "emery.backends.cpu.lowering.winograd.choose_transforms", lambda *_: transforms
    )
    monkeypatch.setattr("emery.base.tuning.WINOGRAD_STRIP_BYTES", 1 if in_strips else 2**40)
    net = Net()
    x = image_input(net, 21, len(taps))
    y = net.Conv(x, floats(21, 21, *taps), floats(21), **attributes)
    check = checker(net.model(net.Relu(net.Add(y, x) if case == "large tiles" else y)), 2e-5)
    assert sum("Winograd" in step.name for step in check.model.steps) == (1 if in_strips else 3)
    for batch, *spatial in [(1, 1, 1), (2, 3, 4), (1, 5, 8), (3, 137, 30), (0, 4, 4)]:
        check(floats(batch, 21, *spatial[: len(taps)]))


def test_the_first_layers_of_a_deep_network_get_more_accurate_transforms():
    def first_error(later):
        net = Net()
        y = first = net.Conv(net.input("x", [1, 64, 48, 48]), weights, pads=[1] * 4)
        for _ in range(later):
            y = net.Relu(net.Conv(y, floats(64, 64, 1, 1) / 8))
        result = emery.load(net.model(first, y))(x)[0]
        return np.std(result[0, :, 1:-1, 1:-1] - exact)

    x, weights = floats(1, 64, 48, 48), floats(64, 64, 3, 3, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(float), (3, 3), (1, 2))
    exact = np.tensordot(weights, windows, ([1, 2, 3], [0, 3, 4]))
    assert first_error(40) < 0.6 * first_error(4)


POOLS = [
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
    {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 1, 0, 2], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "dilations": [2, 1], "pads": [1] * 4},
    {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [4], "strides": [3], "pads": [2, 1]},
    {"kernel_shape": [2, 2, 2], "pads": [1] * 6},
]


@pytest.mark.parametrize("attributes", POOLS)
@pytest.mark.parametrize(
    ("op_type", "counting"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_pooling(target, op_type, counting, attributes):
    net, rank = Net(), len(attributes["kernel_shape"])
    proto = net.model(getattr(net, op_type)(image_input(net, "c", rank), **attributes, **counting))
    check, peer = checker(proto), onnxruntime_session(proto)
    for channels, spatial in zip(
        (1, target.lanes + 1, 70), [(2, 2, 2), *SPATIAL_SIZES[1:]], strict=True
    ):
        x = floats(2, channels, *spatial[:rank]) - 5
        assert_close(check(x), peer.run(None, {"x": x})[0])


def test_a_window_may_not_start_in_the_padding():
    net = Net()
    y = net.MaxPool(
        net.input("x", [1, 1, 5]), kernel_shape=[3], strides=[3], pads=[1, 1], ceil_mode=1
    )
    assert checker(net.model(y))(np.float32([[[1, 2, 3, 4, 5]]])).tolist() == [[[2, 5]]]


def test_max_pooling_keeps_nan():
    net = Net()
    check = checker(net.model(net.MaxPool(net.input("x", [1, 1, 3]), kernel_shape=[3])))
    for position in range(3):
        assert np.isnan(check(np.where(np.arange(3) == position, np.nan, np.float32([[[2]]]))))
