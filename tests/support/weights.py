"""Layers that hold their weights in various ways. Each adds its input `x` to the net."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support.net import floats


def matmul(net, weights):
    return net.MatMul(net.input("x", [2, weights.shape[-2]]), weights)


def transposed(net, weights):
    return net.Gemm(net.input("x", [2, weights.shape[1]]), weights, transB=1)


def in_a_constant_node(net, weights):
    constant = net.Constant(value=numpy_helper.from_array(weights))
    return net.MatMul(net.input("x", [2, len(weights)]), constant)


def embedding(net, weights):
    return net.Gather(weights, net.input("x", [2], np.int64))


def integers(net, weights):
    return net.MatMulInteger(net.input("x", [2, weights.shape[-2]], np.uint8), weights)


def halves(net, weights):
    return net.MatMul(
        net.input("x", [2, len(weights)]), net.Cast(weights, to=onnx.TensorProto.FLOAT)
    )


def scaled_convolutions(net, weights):
    x = net.input("x", [1, weights.shape[1], 1, 1])
    for layer in weights:
        x = net.Mul(net.Mul(net.Conv(x, layer[..., None, None]), 0.5), 0.25)
    return x


def quantized_blocks(net, weights):
    (n, blocks, _), k = weights.shape, weights[0].size * 2
    x, scales = net.input("x", [2, k]), floats(n * blocks)
    return net.ms_MatMulNBits(x, weights, scales, K=k, N=n, bits=4, block_size=k // blocks)
