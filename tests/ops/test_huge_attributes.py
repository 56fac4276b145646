"""The time and memory of NumPy evaluations depend on tensor sizes, not on attribute values."""

import tracemalloc

import numpy as np
import pytest

from tests.support.net import Net

HUGE = 2**24
IMAGE = np.float32([[[[3, 0], [0, 4]]]])
HUGE_KERNEL = {"kernel_shape": [HUGE] * 2, "pads": [HUGE // 2] * 4, "strides": [HUGE] * 2}
HUGE_STRIDES = {"pads": [HUGE] * 4, "strides": [HUGE] * 2}
MIDDLE = np.pad([[1]], 1)

CASES = {
    "MaxPool": (lambda net, x: net.MaxPool(x, **HUGE_KERNEL), [4]),
    "MaxPool's indices": (lambda net, x: net.MaxPool(x, outputs=2, **HUGE_KERNEL)[1], [3]),
    "AveragePool": (lambda net, x: net.AveragePool(x, **HUGE_KERNEL), [7 / 4]),
    "AveragePool with its padding": (
        lambda net, x: net.AveragePool(x, count_include_pad=1, **HUGE_KERNEL),
        [7 / HUGE**2],
    ),
    "LpPool": (lambda net, x: net.LpPool(x, **HUGE_KERNEL), [5]),
    "Conv": (lambda net, x: net.Conv(x, [[[[2.0]]]], **HUGE_STRIDES), 6 * MIDDLE),
    "Col2Im": (
        lambda net, x: net.Col2Im(
            net.Pad(net.Reshape(x, [1, 1, 4]), [0, 0, 4, 0, 0, 1]), [1, 1], [1, 1], **HUGE_STRIDES
        ),
        [3],
    ),
    "LRN": (
        lambda net, x: net.LRN(x, size=2**40, alpha=2.0**40, beta=1.0),
        [3 / 10, 0, 0, 4 / 17],
    ),
    "Pad": (lambda net, x: net.Pad(x, [0, 0, 0, 2**40, 0, 0, 0, -(2**40)], 9.0), [9] * 4),
    "Tile": (lambda net, x: net.Tile(x, [1, 2**40, 1, 0]), []),
}


def result_and_peak_memory(model, x):
    tracemalloc.start()
    try:
        (result,) = model.run({"x": x}).values()
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", CASES)
def test_small_tensors_take_little_memory(name):
    net, (build, expected) = Net(), CASES[name]
    model = net.load(build(net, net.input("x", IMAGE.shape)), backend="reference")
    result, peak = result_and_peak_memory(model, IMAGE)
    np.testing.assert_allclose(result.ravel(), np.ravel(expected), rtol=1e-6)
    assert peak < 2**20


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Erf", {}), *((name, {"kernel_shape": [15, 15]}) for name in ("AveragePool", "LpPool"))],
)
def test_temporaries_are_a_few_times_the_input(op_type, attributes):
    net, x = Net(), np.ones((1, 1, 512, 512), np.float32)
    y = getattr(net, op_type)(net.input("x", x.shape), **attributes)
    _, peak = result_and_peak_memory(net.load(y, backend="reference"), x)
    assert peak < 16 * x.nbytes
