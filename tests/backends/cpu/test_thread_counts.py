"""Kernels cut their work by the thread count, which must not change a result."""

import numpy as np
import pytest

import emery
from benchmarks import cores
from tests.support.net import Net, assert_close, floats
from tests.support.quantized import random_quantized

pytestmark = pytest.mark.filterwarnings("ignore:int16 would gain nothing")


def assert_independent_of_threads(proto, x, precision="f32"):
    """Return the units of each step with one thread, and with the most."""
    models = [emery.load(proto, threads=count, precision=precision) for count in (1, 3, 12)]
    for model in models[1:]:
        np.testing.assert_array_equal(model(x), models[0](x))
    assert_close(models[0](x), emery.load(proto, backend="reference")(x), 2e-2)
    recordings = (cores.record(lambda model=model: model(x), 0) for model in models[::2])
    return [{step.name: step.units for step in each.steps} for each in recordings]


def gemv(net, x, kind, k, n):
    if kind == "int8":
        integers = net.Cast(net.Abs(net.Mul(x, 50.0)), to=2)
        return net.Cast(net.MatMulInteger(integers, random_quantized(np.int8, k, n)), to=1)
    if kind in ("f32", "int16"):
        return net.MatMul(x, floats(k, n))
    blocks = -(-k // 32)
    weights = random_quantized(np.uint8, n, blocks, 16), floats(n * blocks)
    attributes = {"K": k, "N": n, "bits": 4, "block_size": 32}
    return net.ms_MatMulNBits(x, *weights, **attributes, accuracy_level=4 * (kind == "q4 by int8"))


@pytest.mark.parametrize("kind", ["f32", "int16", "int8", "q4", "q4 by int8"])
def test_a_gemv_is_split_along_k(monkeypatch, kind):
    monkeypatch.setattr("emery.base.tuning.MIN_SPLIT_GEMV_BYTES", 0)
    monkeypatch.setattr("emery.base.tuning.MAX_CONVERTING_GEMM_BYTES", 0)
    net, k, n = Net(), 1101, 70
    y = net.Relu(net.Add(gemv(net, net.input("x", [1, k]), kind, k, n), floats(n)))
    precision = "int16" if kind == "int16" else "f32"
    one, many = assert_independent_of_threads(net.model(y), floats(1, k), precision)
    (parts,) = (name for name in many if "parts of K" in name)
    assert not one.get(parts)
    assert many[parts] >= 6


@pytest.mark.parametrize("threads", [1, 3])
def test_a_profile_counts_the_work_of_a_gemv_once(threads):
    net, x = Net(), floats(1, 1024)
    model = net.load(net.MatMul(net.input("x", x.shape), floats(1024, 64)), threads=threads)
    (step,) = (step for step in model.profile({"x": x}, seconds=0.01).steps if step.flops)
    assert step.flops == 2 * 1024 * 64


def test_a_convolution_that_skips_taps_gets_shorter_tiles():
    net, x = Net(), floats(1, 100, 7, 9)
    y = net.Conv(net.input("x", x.shape), floats(16, 100, 3, 3), dilations=[5, 5], pads=[5] * 4)
    one, many = assert_independent_of_threads(net.model(y), x)
    assert many["Conv"] > one["Conv"]


def test_winograd_gets_more_strips(monkeypatch):
    """With 12 threads, a strip is left with one Winograd tile."""
    monkeypatch.setattr("emery.base.tuning.MAX_UNSPLIT_WINOGRAD_STRIPS", 0)
    net, x = Net(), floats(1, 32, 4 * 7, 4)
    y = net.Conv(net.input("x", [1, 32, "h", "w"]), floats(32, 32, 3, 3), pads=[1] * 4)
    assert_independent_of_threads(net.model(y), x)
    one, many = assert_independent_of_threads(net.model(y), floats(1, 32, 4 * 13, 4 * 7))
    assert many["Conv (Winograd)"] > one["Conv (Winograd)"]


def test_a_product_of_two_inputs_gets_more_blocks():
    net, x = Net(), floats(500, 24)
    source = net.input("x", x.shape)
    y = net.MatMul(source, net.Slice(source, [0], [24], [0]))
    one, many = assert_independent_of_threads(net.model(y), x)
    assert many["MatMul"] > one["MatMul"]
