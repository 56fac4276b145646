"""Products in int8 and of block-quantized weights.

A value that quantized the other way would set two right answers apart. So the integers come from
the graph's input, which is exact in every engine.
"""

import numpy as np

from tests.support.quantized import random_quantized

MADE_BY_PASSES = ["LowPrecisionMatMul", "LowPrecisionConv", "Int8MatMul", "FlipSignBit"]
MADE_BY_PASSES += ["BlockQuantizedMatMul"]


def _integers(graph, is_signed=False):
    net, x = graph.net, graph.tensors[0]
    rounded = net.Round(net.Clip(net.Mul(x.name, 64.0), -128.0, 127.0))
    return net.Cast(rounded, to=3) if is_signed else net.Cast(net.Add(rounded, 128.0), to=2)


def _weights(graph, *shape):
    # onnxruntime saturates on AVX2 unless they have a reduced range.
    return random_quantized(np.int8, *shape, seed=graph.random.randrange(1000)) // 2


def _scaled(graph, sums, terms):
    return graph.net.Mul(graph.net.Cast(sums, to=1), 2.0**-11 / terms**0.5)


def add_int8_linear(graph, _):
    (*outer, k), n = graph.tensors[0].shape, graph.size()
    sums = graph.net.MatMulInteger(_integers(graph), _weights(graph, k, n), np.uint8(131))
    return _scaled(graph, sums, k), (*outer, n)


def add_int8_scores(graph, _):
    net, x = graph.net, graph.tensors[0]
    if x.rank < 3:
        return None
    integers = _integers(graph, is_signed=True)
    keys = net.Transpose(integers, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    sums = net.MatMulInteger(integers, keys, np.int8(3), np.int8(-5))
    return _scaled(graph, sums, x.shape[-1]), (*x.shape[:-1], x.shape[-2])


def add_int8_conv(graph, _):
    x = graph.tensors[0]
    attributes, out_sizes = graph.window(x)
    if x.rank < 3 or min(out_sizes) < 1:
        return None
    group = graph.random.choice([1, 1, x.shape[0]])
    shape = (graph.size() if group == 1 else group, x.shape[0] // group)
    weights = _weights(graph, *shape, *attributes["kernel_shape"])
    sums = graph.net.ConvInteger(_integers(graph), weights, np.uint8(99), group=group, **attributes)
    return _scaled(graph, sums, weights[0].size), (shape[0], *out_sizes)


def add_block_quantized_linear(graph, x):
    (*outer, k), n, bits = x.shape, graph.size(), graph.random.choice([4, 8])
    if not np.prod(x.shape):
        return None
    blocks = -(-k // 16)
    weights = random_quantized(np.uint8, n, blocks, 2 * bits)
    scales = graph.weights(n * blocks, scale=2.0**-bits / k**0.5)
    y = graph.net.ms_MatMulNBits(x.name, weights, scales, K=k, N=n, bits=bits, block_size=16)
    return y, (*outer, n)
