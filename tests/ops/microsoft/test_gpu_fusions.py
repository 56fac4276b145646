"""Operators that onnxruntime runs only on GPUs, compared with the ONNX nodes that they replace."""

import pytest

import emery
from tests.ops.microsoft.forms import WINDOWS, window_attributes
from tests.support.net import Net, assert_close, floats, onnxruntime_session


def _assert_same(inputs, fused, unfused):
    """Compare two functions, which take a `Net` and the names of the inputs, and return outputs."""
    feeds, protos = {f"x{index}": x for index, x in enumerate(inputs)}, []
    for function in (fused, unfused):
        net = Net()
        protos.append(net.model(*function(net, *(net.input(k, x.shape) for k, x in feeds.items()))))
    results = emery.load(protos[0], backend="reference").run(feeds)
    assert_close(list(results.values()), onnxruntime_session(protos[1]).run(None, feeds))


def _to_nchw(net, x):
    return net.Transpose(x, perm=[0, 3, 1, 2])


def _to_nhwc(net, x):
    return net.Transpose(x, perm=[0, 2, 3, 1])


def test_bias_add():
    _assert_same(
        [floats(2, 3, 8), floats(8), floats(2, 3, 8, seed=1)],
        lambda net, *inputs: [net.ms_BiasAdd(*inputs)],
        lambda net, x, bias, skip: [net.Add(net.Add(x, bias), skip)],
    )


def test_bias_split_gelu():
    def unfused(net, x, bias):
        linear, gate = net.Split(net.Add(x, bias), axis=2, num_outputs=2, outputs=2)
        return [net.Mul(linear, net.Gelu(gate))]

    _assert_same([floats(2, 3, 8), floats(8)], lambda net, *x: [net.ms_BiasSplitGelu(*x)], unfused)


@pytest.mark.parametrize("bias", [[], [floats(5)]], ids=len)
def test_gemm_fast_gelu(bias):
    _assert_same(
        [floats(2, 3, 8), floats(8, 5), *bias],
        lambda net, *inputs: [net.ms_GemmFastGelu(*inputs)],
        lambda net, x, weights, *rest: [net.ms_FastGelu(net.MatMul(x, weights), *rest)],
    )


def test_gated_add_with_a_projected_gate():
    _assert_same(
        [floats(2, 3, 8), floats(2, 3, 8, seed=1), floats(2, 3, 5), floats(5, 1)],
        lambda net, *inputs: [net.ms_GatedAdd(*inputs)],
        lambda net, x, y, *gate: [net.ms_GatedAdd(x, y, net.Sigmoid(net.MatMul(*gate)))],
    )


@pytest.mark.parametrize("window", WINDOWS)
def test_nhwc_conv(window):
    attributes = window_attributes(window, 2) | {"group": 2}

    def unfused(net, x, weights, bias):
        return [
            _to_nhwc(net, net.Conv(_to_nchw(net, x), _to_nchw(net, weights), bias, **attributes))
        ]

    inputs = [floats(2, 6, 7, 4), floats(6, 3, 3, 2), floats(6)]
    _assert_same(inputs, lambda net, *x: [net.ms_NhwcConv(*x, **attributes)], unfused)


@pytest.mark.parametrize(("activation", "channels_last"), [(0, 0), (1, 1)])
def test_group_norm(activation, channels_last):
    attributes = {"activation": activation, "channels_last": channels_last, "epsilon": 0.1}

    def unfused(net, x, *parameters):
        x = _to_nchw(net, x) if channels_last else x
        y = net.GroupNormalization(x, *parameters, num_groups=2, epsilon=0.1)
        y = net.Mul(y, net.Sigmoid(y)) if activation else y
        return [_to_nhwc(net, y) if channels_last else y]

    inputs = [floats(2, 6, 3, 6), *floats(2, 6)]
    _assert_same(inputs, lambda net, *x: [net.ms_GroupNorm(*x, groups=2, **attributes)], unfused)


@pytest.mark.parametrize("skip", [(2, 3, 4, 6), (2, 1, 1, 6), (2, 6)], ids=str)
def test_skip_group_norm(skip):
    def fused(net, *inputs):
        return net.ms_SkipGroupNorm(*inputs, groups=3, activation=0, outputs=2)

    def unfused(net, x, gamma, beta, residual, bias):
        total = net.Sum(x, net.Unsqueeze(residual, [1, 2]) if len(skip) == 2 else residual, bias)
        normalized = net.GroupNormalization(_to_nchw(net, total), gamma, beta, num_groups=3)
        return [_to_nhwc(net, normalized), total]

    inputs = [floats(2, 3, 4, 6), *floats(2, 6, seed=1), floats(*skip, seed=2), floats(6)]
    _assert_same(inputs, fused, unfused)
