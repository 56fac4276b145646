"""onnxruntime's operators on int8 tensors."""

import ml_dtypes
import numpy as np
import pytest

import emery
from tests.ops.microsoft.forms import EITHER, WINDOWS, FormTable, call, optional, window_attributes
from tests.ops.microsoft.support import assert_agrees, assert_refused, node_model, quantized, scales
from tests.support.net import Net, floats

f32, i32, i8, u8 = np.float32, np.int32, np.int8, np.uint8
QPARAM_CHOICES = {"dtype": [u8, i8], "zero_points": EITHER, "qparam_shape": [(), (1,)]}
# The dtypes of activations and weights for which onnxruntime has products.
PRODUCTS = [(u8, i8), (u8, u8), (i8, i8)]
forms = FormTable()


def qparams(scale, dtype, zero_points=True, qparam_shape=(), offset=0):
    """A scale, and a zero point near the middle of the dtype. No two scales have a simple ratio."""
    zero_point = np.full(qparam_shape, (128 if dtype is u8 else 0) + offset, dtype)
    return np.full(qparam_shape, scale, f32), optional(zero_points, zero_point)


def weights(*shape, dtype):
    """Without VNNI, onnxruntime's int8 GEMM saturates on full-range values."""
    return quantized(*shape, dtype=dtype, span=120)


def _unary(x, scale=0.0713, outputs=1, dtype=u8, zero_points=True, qparam_shape=(), **attributes):
    shared = dtype, zero_points, qparam_shape
    operands = *qparams(0.0419, *shared, offset=-8), *qparams(scale, *shared, offset=-28)
    return call(quantized(*x, dtype=dtype), *operands, **attributes)


forms("QLinearSigmoid", **QPARAM_CHOICES, x=[(3, 16), ()], scale=[0.0071])(_unary)
forms("QLinearLeakyRelu", **QPARAM_CHOICES, x=[(3, 16), (0,)], alpha=[0.3, None])(_unary)


@forms("QLinearSoftmax", **QPARAM_CHOICES, axis=[1, None, 0], version=[11, 13], levels=1)
def _softmax(axis, version, dtype, zero_points, qparam_shape):
    x = quantized(2, 3, 5, dtype=dtype), *qparams(0.0419, dtype, zero_points, qparam_shape)
    y = qparams(1 / 256, dtype, True, qparam_shape, offset=-128)
    return call(*x, *y, axis=axis, opset=version)


@forms(
    "QLinearAdd QLinearMul",
    dtype=[u8, i8],
    shapes=[((3, 16), (16,)), ((), (5,)), ((3, 1), (2, 1, 4))],
    count=[8, 7],
)
def _binary(dtype, shapes, count):
    """onnxruntime lets only the last zero point be left out."""
    a = quantized(*shapes[0], dtype=dtype), *qparams(0.0419, dtype, offset=3)
    b = quantized(*shapes[1], dtype=dtype, seed=1), *qparams(0.0313, dtype, offset=-9)
    return call(*(*a, *b, *qparams(0.1171, dtype, offset=7))[:count])


@forms("QLinearConcat", dtype=[u8, i8], axis=[1, 0, -1], count=[3, 1], qparam_shape=[(), (1,)])
def _concat(dtype, axis, count, qparam_shape):
    triples = (
        (quantized(2, 3, 4, dtype=dtype, seed=i), *qparams(scale, dtype, True, qparam_shape, i))
        for i, scale in enumerate([0.0713, 0.0419, 0.1171][:count])
    )
    y = qparams(0.0713, dtype, True, qparam_shape)
    return call(*y, *(x for triple in triples for x in triple), axis=axis)


@forms("QLinearWhere", dtype=[u8, i8], condition=[(3, 4), (3, 1), ()], other=[(3, 4), (4,), ()])
def _where(dtype, condition, other):
    x = quantized(3, 4, dtype=dtype), *qparams(0.0419, dtype, offset=3)
    y = quantized(*other, dtype=dtype, seed=1), *qparams(0.0713, dtype)
    return call(floats(*condition) > 0, *x, *y, *qparams(0.0713, dtype, offset=-5))


POOL_CHOICES = {"dtype": [u8, i8], "rank": [2, 1, 3]}


@forms(
    "QLinearAveragePool",
    **POOL_CHOICES,
    window=["padded", "plain", "same", "valid"],
    ceil_mode=[0, 1],
    channels_last=[1, 0],
    count_include_pad=[0, 1],
)
def _average_pool(rank, window, **rest):
    return _unary((2, 7, *[6] * rank), **window_attributes(window, rank), **rest)


@forms("QLinearGlobalAveragePool", **POOL_CHOICES, channels_last=[1, 0])
def _global_average_pool(rank, **rest):
    return _unary((2, 7, *[6] * rank), scale=0.0113, **rest)


@forms("NhwcMaxPool", **POOL_CHOICES, window=WINDOWS, ceil_mode=[0, 1], is_native=False)
def _max_pool(dtype, rank, window, ceil_mode):
    x = quantized(2, *[6] * rank, 5, dtype=dtype)
    return call(x, ceil_mode=ceil_mode, **window_attributes(window, rank))


@forms(
    "QLinearConv",
    dtypes=PRODUCTS,
    rank=[2, 1, 3],
    window=WINDOWS,
    channels_last=[1, 0],
    group=[1, 2],
    per_channel=EITHER,
    bias=EITHER,
)
def _conv(dtypes, rank, window, per_channel, bias, **rest):
    shape = (2, *[6] * rank, 4) if rest["channels_last"] else (2, 4, *[6] * rank)
    qparam_shape = (6,) if per_channel else ()
    return call(
        quantized(*shape, dtype=dtypes[0]),
        *qparams(0.0419, dtypes[0], offset=-8),
        weights(6, 4 // rest["group"], *[3] * rank, dtype=dtypes[1]),
        scales(*qparam_shape),
        np.full(qparam_shape, 60 if dtypes[1] is u8 else 0, dtypes[1]),
        *qparams(0.713, dtypes[0], offset=5),
        optional(bias, i32([1, -99, 3, 400, 5, 2000])),
        **window_attributes(window, rank),
        **rest,
    )


def _weight_qparams(shape, dtype, zero_point=True):
    return scales(*shape), optional(zero_point, quantized(*shape, dtype=dtype, span=9))


@forms(
    "QGemm",
    dtypes=PRODUCTS,
    columns=[(5,), (), (1,)],
    bias=[(5,), (4, 1), (4, 5), (), None],
    y_scale=EITHER,
    y_zero_point=EITHER,
    transA=[0, 1],
    transB=[1, 0],
    alpha=[0.7, None],
)
def _gemm(dtypes, columns, bias, y_scale, y_zero_point, **rest):
    a, b = quantized(4, 16, dtype=dtypes[0]), weights(16, 5, dtype=dtypes[1])
    return call(
        a.T if rest["transA"] else a,
        *qparams(0.0419, dtypes[0], offset=-8),
        b.T if rest["transB"] else b,
        *_weight_qparams(columns, dtypes[1]),
        None if bias is None else i32(floats(*bias) * 999),
        *map(optional, (y_scale, y_zero_point), qparams(0.713, dtypes[0], offset=5)),
        **rest,
    )


MATMUL_CHOICES = {
    "a": [(2, 3, 16), (3, 16), (16,)],
    # The shapes of the weights and of their qparams.
    "b": [((16, 5), (5,)), ((16, 5), ()), ((16, 5), (1, 5)), ((2, 16, 5), (2, 1, 5))],
    "zero_points": EITHER,
    "bias": EITHER,
}


@forms("MatMulIntegerToFloat", **MATMUL_CHOICES, dtypes=PRODUCTS, are_scales_swapped=[False, True])
def _matmul_integer_to_float(a, b, zero_points, bias, dtypes, are_scales_swapped):
    """onnxruntime's fusion cannot always tell which scale is whose."""
    a_scale, a_zero_point = qparams(0.0419, dtypes[0], zero_points, offset=-8)
    b_scale, b_zero_point = _weight_qparams(b[1], dtypes[1], zero_points)
    return call(
        quantized(*a, dtype=dtypes[0]),
        weights(*b[0], dtype=dtypes[1]),
        *((b_scale, a_scale) if are_scales_swapped else (a_scale, b_scale)),
        a_zero_point,
        b_zero_point,
        optional(bias, floats(5)),
    )


@forms("DynamicQuantizeMatMul", **MATMUL_CHOICES, dtype=[i8, u8])
def _dynamic_quantize_matmul(a, b, zero_points, bias, dtype):
    operands = weights(*b[0], dtype=dtype), *_weight_qparams(b[1], dtype, zero_points)
    return call(floats(*a), *operands, optional(bias, floats(5)))


@forms(
    "DynamicQuantizeLSTM",
    direction=["bidirectional", "forward", "reverse"],
    dtype=[i8, u8],
    per_channel=EITHER,
    bias=EITHER,
    lengths=EITHER,
    states=EITHER,
    variant=["plain", "peepholes", "activations"],
    is_slow=True,
    tolerance=0.02,  # Emery does not round the activations to int8.
)
def _lstm(direction, dtype, per_channel, bias, lengths, states, variant):
    count = 2 if direction == "bidirectional" else 1
    shape = (count, 16) if per_channel else (count,)
    weight_qparams = scales(*shape) / 5, np.full(shape, 60 if dtype is u8 else 0, dtype)
    activations = {
        "activations": ["HardSigmoid", "Tanh", "Tanh"] * count,
        "activation_alpha": [0.3] * count,
        "activation_beta": [0.4] * count,
        "clip": 2.0,
        "input_forget": 1,
    }
    return call(
        floats(3, 2, 6),
        *(weights(count, size, 16, dtype=dtype) for size in (6, 4)),
        optional(bias, floats(count, 32)),
        optional(lengths, i32([3, 2])),
        *(optional(states, x) for x in floats(2, count, 2, 4)),
        optional(variant == "peepholes", floats(count, 12)),
        *weight_qparams * 2,
        outputs=3,
        direction=direction,
        hidden_size=4,
        **(activations if variant == "activations" else {}),
    )


@forms(
    "QEmbedLayerNormalization", dtype=[u8, i8], segments=EITHER, mask=EITHER, epsilon=[0.1, None]
)
def _embed_layer_normalization(dtype, segments, mask, epsilon):
    flags = i32([[1, 1, 1, 0, 0], [0, 1, 1, 0, 1]])
    tables = [quantized(*shape, dtype=dtype) for shape in [(9, 8), (7, 8), (2, 8)]]
    tables += list(quantized(2, 8, dtype=dtype, seed=1))

    def keep(five):
        return [optional(segments or index != 2, x) for index, x in enumerate(five)]

    return call(
        quantized(2, 5, span=8).astype(i32),
        optional(segments, 1 - flags),
        *keep(tables),
        optional(mask, flags),
        *keep(scales(5)),
        *keep(quantized(5, dtype=dtype)),
        outputs=2,
        epsilon=epsilon,
    )


AXIS_CHOICES = {"axis": [None, 0, 1, -1], "per_axis": EITHER, "zero_point": EITHER}


def _axis_qparams(dtype, axis, per_axis, zero_point):
    shape = ((2, 3, 4)[1 if axis is None else axis],) if per_axis else ()
    return scales(*shape), optional(zero_point, quantized(*shape, span=5).astype(dtype))


@forms("QuantizeLinear", dtype=[u8, i8, np.int16, np.uint16], **AXIS_CHOICES)
def _quantize(**form):
    return call(floats(2, 3, 4) * 3, *_axis_qparams(**form), axis=form["axis"])


@forms("DequantizeLinear", dtype=[u8, i8, np.int16, np.uint16, i32], **AXIS_CHOICES)
def _dequantize(**form):
    x = quantized(2, 3, 4, dtype=form["dtype"])
    return call(x, *_axis_qparams(**form), axis=form["axis"])


@forms("MatMulInteger16", a=[(2, 3, 40), (40,), (0, 40)], b=[(40, 5), (2, 40, 5), (40,)])
def _matmul_integer16(a, b):
    """Some of the sums overflow."""
    return call(*(quantized(*shape, dtype=np.int16, span=2**16 - 1) for shape in (a, b)))


@forms.parametrize
def test_forms_agree_with_onnxruntime(operator):
    operator.check_all()


@pytest.mark.slow
@forms.parametrize
def test_compiled_forms_agree_with_onnxruntime(operator):
    operator.check_compiled()


def _run(op_type, inputs, **attributes):
    proto, feeds = node_model(op_type, inputs, **attributes)
    return emery.load(proto, backend="reference")(*feeds.values())


def test_reduce_mean_for_which_onnxruntime_has_no_kernel():
    inputs = [u8([[10, 13, 22], [0, 0, 3]]), f32(0.5), u8(10), f32(0.25), u8(100)]
    assert _run("QLinearReduceMean", inputs, axes=[1], keepdims=0).tolist() == [110, 82]


def test_a_scale_for_each_row_does_not_scale_the_bias():
    """onnxruntime's kernel scales it, unlike its schema and the graph that it replaces."""
    inputs = [u8([[1], [2]]), i8([[3, 4]]), f32([[1], [10]]), f32(2), None, None, f32([1, -1])]
    assert _run("MatMulIntegerToFloat", inputs).tolist() == [[7, 7], [121, 159]]


def test_products_of_unsigned_16_bit_integers_are_unsigned():
    largest = np.uint16([[2**16 - 1]])
    expected = np.uint32([[(2**16 - 1) ** 2]])
    np.testing.assert_array_equal(_run("MatMulInteger16", [largest] * 2), expected, strict=True)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_4_bit_integers(dtype):
    net, operands = Net(), (scales(3) * 20, np.array([0, 1, 5], dtype))
    rounded = net.ms_QuantizeLinear(net.input("x", (2, 3, 5)), *operands)
    assert_agrees(
        net.model(net.ms_DequantizeLinear(rounded, *operands)), {"x": floats(2, 3, 5) * 3}
    )


def test_a_dilated_max_pool_with_automatic_padding_is_refused():
    window = window_attributes("same", 2) | {"dilations": [2, 1]}
    assert_refused(*node_model("NhwcMaxPool", [quantized(1, 8, 8, 2)], **window), "dilations")
