"""Models that use every kernel family, and the demo network."""

import numpy as np

from tests.support.net import Net, floats
from tests.support.process import ROOT
from tests.support.trees import random_trees

DIGITS = ROOT / "src/emery/cli/demo_data/digits.onnx"


def every_family():
    """A model that uses the f32 kernel families of common networks, and feeds for it."""
    net = Net()
    x, ids = net.input("x", ["n", 3, "h", "w"]), net.input("ids", ["n", "k"], np.int64)
    y = net.Relu(net.Conv(x, floats(64, 3, 3, 3), floats(64), pads=[1] * 4))
    y = net.Mish(net.Conv(y, floats(64, 64, 3, 3) / 24, pads=[1] * 4))
    y = net.Conv(y, floats(64, 1, 3, 3), group=64, pads=[1] * 4)
    y = net.Conv(y, floats(20, 32, 3, 3) / 17, group=2, pads=[1] * 4, strides=[2, 2])
    y = net.AveragePool(net.MaxPool(y, kernel_shape=[2, 2]), kernel_shape=[2, 2], pads=[1] * 4)
    y = net.Add(y, net.Conv(y, floats(1, 20, 3, 3) / 13, pads=[1] * 4))
    pooled = net.Add(net.GlobalAveragePool(y), net.ReduceMean(x, [1, 2, 3]))
    states = net.LayerNormalization(net.Gather(floats(9, 20), net.Div(ids, 2)), floats(20))
    states = net.Gelu(net.MatMul(states, floats(20, 20)))
    recurrent = net.GRU(states, floats(1, 60, 20) / 5, floats(1, 60, 20) / 5, hidden_size=20)
    states = net.Squeeze(recurrent, [1])
    scores = net.Softmax(net.MatMul(states, net.Transpose(states, perm=[0, 2, 1])))
    states = net.MatMul(scores, states)
    query = net.ReduceMax(states, [1])
    scores = net.Softmax(net.MatMul(query, net.Transpose(states, perm=[0, 2, 1])))
    maxima = net.ReduceMax(net.Add(states, net.MatMul(scores, states)), [2], keepdims=0)
    transcendental = net.Pow(net.Softplus(net.Add(net.Sin(maxima), net.Cos(maxima))), 0.3)
    rounded = net.Cast(net.Sum(net.Floor(maxima), net.Ceil(maxima), net.Round(maxima)), to=6)
    scattered = net.ScatterElements(net.CumSum(maxima, 1), net.Mod(ids, 7), maxima, axis=1)
    body = Net(label="body")
    body.input("iteration", [], np.int64)
    condition, state = body.input("holds", [], bool), body.input("state", None)
    halved = body.Cast(body.Cast(body.Mul(state, 0.5), to=10), to=1)
    graph = body.graph(*map(body.Identity, (condition, halved, state)))
    _, scanned = net.Loop(np.int64(3), None, net.Cast(ids, to=1), body=graph, outputs=2)
    feeds = {"x": floats(2, 3, 20, 17), "ids": np.arange(14).reshape(2, 7)}
    return net.model(pooled, transcendental, rounded, scattered, scanned), feeds


def low_precision():
    """A model with int8, f16 and block-quantized GEMMs, and f32 ones that `precision` can lower."""
    net = Net()
    x = net.MatMul(net.input("x", ["n", "t", 64]), floats(64, 256))
    x = net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    quantized, _, zero_point = net.DynamicQuantizeLinear(x, outputs=3)
    f16_weights = net.Cast(floats(256, 64).astype(np.float16), to=1)
    results = [
        net.MatMulInteger(quantized, np.ones((256, 70), np.int8), zero_point),
        net.MatMul(x, f16_weights),
    ]
    for bits, accuracy_level in [(4, 1), (4, 4), (8, 4)]:
        weights = np.ones((24, 8, 4 * bits), np.uint8), floats(24 * 8)
        attributes = {
            "K": 256,
            "N": 24,
            "block_size": 32,
            "bits": bits,
            "accuracy_level": accuracy_level,
        }
        results.append(net.ms_MatMulNBits(x, *weights, **attributes))
    return net.model(*results)


def digits(count):
    """Feeds for the demo network: its first `count` held-out images."""
    with np.load(DIGITS.with_name("held_out.npz")) as held_out:
        return {"pixels": held_out["pixels"][:count].astype(np.float32)}


def other_families():
    """A model of a tree ensemble, an If and low-precision operators, and feeds for it.

    The data quantizes exactly, so that it rounds the same way on every target.
    """
    net, random = Net(), np.random.default_rng(0)
    x, image = net.input("x", ["n", 64]), net.input("image", ["n", 8, 9, 9], np.uint8)
    quantized, _, zero_point = net.DynamicQuantizeLinear(x, outputs=3)
    results = [
        net.MatMulInteger(quantized, random.integers(-128, 128, (64, 70), np.int8), zero_point)
    ]
    for shape, group in [((20, 8, 3, 3), 1), ((8, 1, 3, 3), 8)]:
        conv_weights = random.integers(-128, 128, shape, np.int8)
        results.append(net.ConvInteger(image, conv_weights, np.uint8(3), group=group, pads=[1] * 4))
    results.append(net.MatMul(x, net.Cast(floats(64, 256).astype(np.float16), to=1)))
    for bits, accuracy_level in [(4, 1), (4, 4), (8, 4)]:
        weights = random.integers(0, 256, (24, 2, 4 * bits), np.uint8), floats(24 * 2)
        attributes = {
            "K": 64,
            "N": 24,
            "block_size": 32,
            "bits": bits,
            "accuracy_level": accuracy_level,
        }
        results.append(net.ms_MatMulNBits(x, *weights, **attributes))
    results.append(net.ml_TreeEnsembleRegressor(x, **random_trees(9)))
    then, otherwise = Net(label="then"), Net(label="else")
    branches = (
        then.graph(then.ReduceSum(then.MatMul(floats(2, 7), x), [0])),
        otherwise.graph(otherwise.ReduceMax(x, [0])),
    )
    results.append(
        net.If(net.input("flag", [], bool), then_branch=branches[0], else_branch=branches[1])
    )
    values = random.integers(-127, 128, (7, 64)).astype(np.float32)
    values[:, ::32] = 127
    return net.model(*results), {
        "x": values,
        "flag": np.array(True),
        "image": random.integers(0, 256, (7, 8, 9, 9), np.uint8),
    }
