"""The experimental operators of ONNX's opsets before 10."""

import numpy as np
import pytest

import emery
from tests.ops.microsoft.forms import FormTable, call
from tests.support.net import Net, assert_close, floats

OLD = {"domain": "", "opset": 8}
forms = FormTable()


@forms("Affine", **OLD, alpha=[2.0, None], beta=[-0.5, None])
@forms("ParametricSoftplus ScaledTanh", **OLD, alpha=[2.0, -0.3], beta=[-0.5, 40.0])
@forms("ThresholdedRelu", **OLD, alpha=[0.3, None])
@forms("Scale", **OLD, scale=[-2.0, None])
@forms("ImageScaler", **OLD, scale=[-2.0, None], bias=[(1.0, 2.0, 3.0)])
@forms(
    "MeanVarianceNormalization",
    **OLD,
    across_channels=[1, 0, None],
    normalize_variance=[0, 1, None],
)
@forms("Crop", **OLD, border=[(1, 2, 0, 1), (0, 0, 0, 0), (3, 1, 4, 0)], scale=[(3, 2), None])
def _on_images(**attributes):
    return call(floats(2, 3, 6, 7) * 3 + 1, **attributes)


@forms("DynamicSlice", **OLD, axes=[(2, 0), (-1, 1), None], dtype=[np.int64, np.int32])
def _dynamic_slice(axes, dtype):
    return call(floats(3, 4, 5), dtype([1, -2]), dtype([-1, 1000]), axes and dtype(axes))


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


def _run(op_type, *inputs, **attributes):
    """Run an operator that onnxruntime lacks, on inputs of symbolic sizes."""
    net = Net(8)
    names = [net.input(f"x{i}", [None] * x.ndim, x.dtype) for i, x in enumerate(inputs)]
    return net.load(getattr(net, op_type)(*names, **attributes), backend="reference")(*inputs)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([], {"shape": [2, 1, 3]}),
        ([floats(2, 1, 3)], {}),
        ([floats(2)], {"extra_shape": [1, 3]}),
        ([np.int32([2, 1])], {"input_as_shape": 1, "extra_shape": [3]}),
    ],
)
def test_fills(inputs, attributes):
    zeros, count = np.zeros((2, 1, 3), np.float32), np.arange(6, dtype=np.float32)
    assert_close(_run("ConstantFill", *inputs, **attributes), zeros)
    sevens = _run("ConstantFill", *inputs, value=7.0, dtype=6, **attributes)
    assert_close(sevens, np.full(zeros.shape, 7, np.int32))
    given = _run("GivenTensorFill", *inputs, values=count.tolist(), **attributes)
    assert_close(given, count.reshape(zeros.shape))


def test_fc():
    x, weights, bias = floats(2, 3, 4), floats(5, 3, 4), floats(5)
    assert_close(_run("FC", x, weights, bias), np.einsum("mij,nij->mn", x, weights) + bias)
    assert_close(_run("FC", x, weights[:, 0], bias, axis=2), x @ weights[:, 0].T + bias)


@pytest.mark.parametrize("drop_states", [0, 1])
def test_gru_unit(drop_states):
    hidden, gates = floats(1, 2, 4), floats(1, 2, 12)
    update = 1 / (1 + np.exp(-gates[..., 4:8]))
    expected = update * hidden + (1 - update) * np.tanh(gates[..., 8:])
    expected[0, 0] = 0 if drop_states else hidden[0, 0]  # The first sequence has ended.
    lengths, time = np.int32([3, 4]), np.int32([3])
    assert_close(_run("GRUUnit", hidden, gates, lengths, time, drop_states=drop_states), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes", "cause"),
    [
        ("Crop", {}, "'border' is missing"),
        ("Crop", {"border": [0, 0, -1, 0]}, "must not be negative"),
        ("Crop", {"border": [3, 0, 2, 0]}, "a padded size"),
        ("Crop", {"border": [1, 0, 0, 0], "scale": [4, 4]}, "margin after the crop"),
        ("ConstantFill", {"shape": [2]}, "either `shape`"),
        ("Scale", {"factor": 2.0}, "no attribute 'factor'"),
    ],
)
def test_refusals(op_type, attributes, cause):
    with pytest.raises(emery.Error, match=cause):
        _run(op_type, floats(1, 2, 4, 4), **attributes)
