"""The weighted sums of Gathers that a Resize becomes."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats


@pytest.mark.parametrize(
    ("mode", "dtype"), [("linear", np.float32), ("cubic", np.float32), ("linear", np.float64)]
)
def test_resize_up_and_down_by_any_factor(mode, dtype):
    net = Net()
    x, like = net.input("x", [2, "h", "w"], dtype), net.input("like", ["rows", "columns"])
    resized = net.Resize(x, None, None, net.Shape(like), axes=[1, 2], mode=mode)
    check = checker(net.model(net.Relu(resized)))
    for old, new in [(1, 17), (15, 16), (33, 100), (64, 32), (70, 33), (200, 17), (9, 1), (9, 0)]:
        check(floats(2, 5, old).astype(dtype), floats(3, new))
    assert sum("Interpolate" in step.name for step in check.model.steps) == 2


@pytest.mark.parametrize(
    ("mode", "dtype", "channels"),
    [("linear", np.float32, 1), ("cubic", np.uint8, 1), ("linear", np.uint8, 3)],
)
def test_a_photo_is_shrunk_in_one_pass(mode, dtype, channels):
    net = Net()
    x = net.Cast(net.input("x", [2, "h", "w", channels], dtype), to=1)
    check = checker(net.model(net.Resize(x, None, None, [5, 19], axes=[1, 2], mode=mode)))
    for size in [(1, 1), (5, 19), (17, 37), (3, 60), (30, 115), (6, 440), (6, 1000)]:
        check(np.abs(floats(2, *size, channels) * 50).astype(dtype))
    names = "+".join(step.name for step in check.model.steps)
    assert (names.count("Downsample"), names.count("Interpolate")) == (1, 0)


def test_a_huge_position_in_interleaved_pixels_does_not_wrap_around():
    net, weights = Net(), floats(2, 1)
    x = net.Cast(net.input("x", [6, 4], np.uint8), to=1)
    positions = net.input("positions", [2], np.int64)
    taps = (net.Mul(net.Gather(x, at), weights) for at in (positions, net.Neg(positions)))
    check, pixels = checker(net.model(net.Add(*taps))), np.arange(24, dtype=np.uint8).reshape(6, 4)
    assert "Downsample" in [step.name for step in check.model.steps]
    check(pixels, np.array([5, -2]))
    with pytest.raises(emery.ExecutionError, match="is outside"):
        check.model(pixels, np.array([2**62, 0]))


def test_positions_may_be_in_any_order_but_not_outside_the_axis():
    net, weights = Net(), floats(20)
    x, positions = net.input("x", [3, 40]), net.input("positions", [20], np.int32)
    taps = (net.Mul(net.Gather(x, at, axis=1), weights) for at in (positions, net.Neg(positions)))
    check = checker(net.model(net.Add(*taps)))
    assert any(step.name == "Interpolate" for step in check.model.steps)
    for positions in (np.arange(20), np.arange(39, 19, -1), np.arange(-20, 0), np.zeros(20)):
        check(floats(3, 40), positions.astype(np.int32))
    with pytest.raises(emery.ExecutionError, match="index 40 is outside"):
        check.model(floats(3, 40), np.arange(21, 41, dtype=np.int32))
