"""GEMMs whose panels are split along K. Small limits make small layers take that path."""

import numpy as np
import pytest

from tests.support.net import Net, assert_close, checker, floats, small_integers


@pytest.fixture(autouse=True)
def _small_slabs(monkeypatch):
    monkeypatch.setattr("emery.base.tuning.MAX_UNSPLIT_PANEL_BYTES", 4096)
    monkeypatch.setattr("emery.base.tuning.SLAB_BLOCK_ROWS", 24)
    monkeypatch.setattr("emery.base.tuning.GEMM_SLAB_BYTES", 16384)


def test_matmul():
    net = Net()
    y = net.MatMul(net.input("x", [2, "m", 1101]), small_integers(2, 1101, 70))
    check = checker(net.model(net.Relu(net.Add(y, small_integers(70)))), tolerance=0)
    for rows in 0, 1, 7, 61:
        check(small_integers(2, rows, 1101))


@pytest.mark.parametrize("channels", [30, 301])  # A slab is several taps, or a part of one.
def test_convolution(channels):
    net, weights = Net(), small_integers(64, channels, 3, 3)
    x = net.input("x", ["n", channels, "h", "w"])
    y = net.Conv(x, weights, dilations=[4, 4], pads=[4] * 4, strides=[1, 2])
    check = checker(net.model(y), tolerance=0)
    for shape in (1, channels, 1, 1), (2, channels, 9, 13):
        check(small_integers(*shape))


def test_f16_weights_in_a_partial_panel():
    net, weights = Net(), small_integers(5, 1200, 3, 1)  # Large and exact, so stored as f16.
    y = net.Conv(net.input("x", [1, 1200, 9, 5]), weights, strides=[2, 2], pads=[1, 0, 1, 0])
    checker(net.model(y), tolerance=0)(small_integers(1, 1200, 9, 5))


@pytest.mark.filterwarnings("ignore:int16 would gain nothing")
@pytest.mark.parametrize("precision", ["f32", "int16"])
def test_slabs_leave_the_sums_of_one_row_as_they_are(monkeypatch, precision):
    net, x = Net(), floats(30, 1101)
    y = net.MatMul(net.input("x", ["m", 1101]), floats(1101, 70))
    split = net.load(y, precision=precision)
    monkeypatch.setattr("emery.base.tuning.MAX_UNSPLIT_PANEL_BYTES", 2**30)
    whole = net.load(y, precision=precision)
    np.testing.assert_array_equal(split(x[:1]), whole(x[:1]))
    assert_close(split(x), whole(x))
