"""int8 GEMMs and convolutions are exact, and so the same on every instruction set."""

import itertools

import numpy as np
import pytest

import emery
from emery.backends.cpu.kernels.winograd_matrices import WinogradTransform
from emery.base.target import AVX512, has_pmaddwd
from tests.support.net import Net, assert_close, assert_native, checker, floats
from tests.support.quantized import random_quantized

SIGNS = list(itertools.product([np.uint8, np.int8], repeat=2))


def exact_checker(net, *outputs):
    return checker(net.model(*outputs), tolerance=0)


def test_sums_of_pairs_do_not_saturate():
    for weights, expected in ((127, 64770), (-128, -65280)):
        net = Net()
        y = net.MatMulInteger(net.input("x", [1, 2], np.uint8), np.full((2, 1), weights, np.int8))
        assert exact_checker(net, y)(np.uint8([[255, 255]])).item() == expected


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_input_near_a_tie_is_divided_by_its_scale_also_after_a_cast(dtype):
    net = Net()
    quantized, *_ = net.DynamicQuantizeLinear(net.Cast(net.input("x", [3], dtype), to=1), outputs=3)
    assert emery.load(net.model(quantized))(dtype([2, -3, -2.5])).tolist() == [255, 0, 26]


def test_avx512_without_vnni(target, monkeypatch):
    if target.name != "avx512":
        pytest.skip("it needs AVX-512")
    monkeypatch.setattr(
        "emery.runtime.options.current_target", lambda: AVX512._replace(triple=target.triple)
    )
    test_matrices(np.uint8, np.int8, 70, 65)


@pytest.mark.parametrize(("k", "n"), [(1, 1), (7, 17), (64, 63), (1030, 65)])
@pytest.mark.parametrize(("a_type", "b_type"), SIGNS[1:3])
def test_matrices(a_type, b_type, k, n):
    net = Net()
    x, zero_point = net.input("x", ["n", k], a_type), net.input("zero", [], a_type)
    check = exact_checker(
        net,
        net.MatMulInteger(
            x, random_quantized(b_type, k, n), zero_point, random_quantized(b_type, n)
        ),
    )
    for rows in (0, 1, 5, 7, 25):
        check(random_quantized(a_type, rows, k), random_quantized(a_type))


def test_vectors_batches_and_a_zero_point_for_each_row():
    net = Net()
    x, vector = net.input("x", [3, 10], np.uint8), net.input("v", [10], np.int8)
    by_row = net.MatMulInteger(
        x, random_quantized(np.int8, 2, 10, 6), random_quantized(np.uint8, 3)
    )
    check = exact_checker(
        net,
        by_row,
        net.MatMulInteger(vector, random_quantized(np.uint8, 2, 10, 6), np.int8(3), np.uint8(9)),
    )
    check(random_quantized(np.uint8, 3, 10), random_quantized(np.int8, 10))


@pytest.mark.parametrize(("a_type", "b_type"), SIGNS)
def test_two_inputs(a_type, b_type):
    net = Net()
    a, b = net.input("a", ["b", "m", "k"], a_type), net.input("b", ["k", "n"], b_type)
    check = exact_checker(
        net, net.MatMulInteger(a, b, random_quantized(a_type), random_quantized(b_type, seed=1))
    )
    for batch, m, k, n in [(1, 1, 1, 1), (2, 7, 9, 70), (1, 3, 0, 2), (2, 2, 600, 5)]:
        check(random_quantized(a_type, batch, m, k), random_quantized(b_type, k, n))


@pytest.mark.parametrize(
    ("channels", "weights_shape", "window"),
    [
        (3, (20, 3, 5, 5), {"pads": [2, 1, 2, 0], "strides": [2, 2]}),
        (3, (8, 3, 3, 3), {}),
        (64, (70, 64, 3, 3), {"pads": [1] * 4}),
        (66, (9, 66, 2, 3), {"auto_pad": "SAME_UPPER", "dilations": [2, 2]}),
        (10, (12, 5, 3, 1), {"group": 2, "pads": [1, 0, 1, 0]}),
        (18, (48, 6, 1, 1), {"group": 3}),
        (19, (19, 1, 3, 3), {"group": 19, "pads": [1] * 4, "strides": [1, 2]}),
        (7, (1, 7, 3, 3), {"pads": [1] * 4}),
        (33, (2, 33, 3, 1), {"strides": [1, 2]}),
        (4, (8, 1, 3, 3), {"group": 4, "pads": [1] * 4}),
    ],
)
@pytest.mark.parametrize(("a_type", "b_type"), SIGNS[1:3])
def test_convolutions(a_type, b_type, channels, weights_shape, window):
    net = Net()
    x, zero_point = net.input("x", ["n", channels, "h", "w"], a_type), net.input("zero", [], a_type)
    y = net.ConvInteger(
        x,
        random_quantized(b_type, *weights_shape),
        zero_point,
        random_quantized(b_type, weights_shape[0]),
        **window,
    )
    check = exact_checker(net, y)
    for shape in [(1, channels, 5, 5), (2, channels, 9, 12)]:
        check(random_quantized(a_type, *shape), random_quantized(a_type))


@pytest.mark.parametrize("largest", [63, 64, 65])
def test_weights_of_a_reduced_range_do_not_saturate(largest):
    net, weights = Net(), random_quantized(np.int8, 70, 33) // 2
    weights[:, :2] = largest, -largest
    check = exact_checker(net, net.MatMulInteger(net.input("x", ["n", 70], np.uint8), weights))
    assert check(np.full((7, 70), 255, np.uint8))[0, 0] == 70 * 255 * largest
    check(random_quantized(np.uint8, 13, 70))


@pytest.mark.parametrize(
    ("taps", "forms", "strip_bytes"),
    [
        ((3, 3), [(4, 3), (4, 3)], 1),
        ((3, 3), [(2, 3), (2, 3)], 2**40),
        ((2, 5), [(3, 2), (2, 5)], 2**40),
        ((7, 3), [(1, 1), (4, 3)], 2**40),
    ],
)
def test_integer_winograd_is_exact(target, monkeypatch, taps, forms, strip_bytes):
    if not has_pmaddwd(target):
        pytest.skip("it needs vpmaddwd")
    transforms = tuple(WinogradTransform(*form, is_integer=True) for form in forms)
    monkeypatch.setattr(
        "emery.backends.cpu.lowering.winograd.choose_transforms", lambda *_: transforms
    )
    monkeypatch.setattr("emery.base.tuning.WINOGRAD_STRIP_BYTES", strip_bytes)
    net, weights = Net(), random_quantized(np.int8, 21, 40, *taps)
    weights[0], weights[1] = 127, -128
    x, zero_point = net.input("x", ["n", 40, "h", "w"], np.uint8), net.input("zero", [], np.uint8)
    check = exact_checker(net, net.ConvInteger(x, weights, zero_point, auto_pad="SAME_UPPER"))
    for shape in (1, 40, 1, 1), (2, 40, 9, 14):
        check(random_quantized(np.uint8, *shape), np.uint8(77))
        check(random_quantized(np.uint8, *shape) // 128 * 255, np.uint8(0))
        check(np.full(shape, 255, np.uint8), np.uint8(255))


@pytest.mark.parametrize("channels", [112, 120])
def test_sums_at_the_limit_of_integer_winograd(channels):
    """F(4×4, 3×3) holds sums below 2**25, which these filters pass at 114 channels."""
    net, weights = Net(), np.full((64, channels, 3, 3), -128, np.int8)
    x = np.full((1, channels, 32, 32), 255, np.uint8)
    check = exact_checker(net, net.ConvInteger(net.input("x", x.shape, np.uint8), weights))
    assert check(x).min() == -128 * 255 * 9 * channels


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantizing_rounds_to_even_and_saturates(dtype):
    x = np.float32([*np.arange(-300, 300) / 4, 1e9, -1e9, 4e4, np.inf, -np.inf])
    for zero_point in (dtype(0), dtype(3), dtype(100)):
        net = Net()
        source, fed = net.input("x", ["n"]), net.input("zero", [], dtype)
        exact_checker(
            net,
            net.QuantizeLinear(source, 0.5, zero_point),
            net.QuantizeLinear(net.Neg(source), 0.5, fed),
        )(x, zero_point)


@pytest.mark.parametrize("length", [0, 1, 17, 8193, 20000])
def test_dynamic_quantization(length):
    net = Net()
    check = exact_checker(net, *net.DynamicQuantizeLinear(net.input("x", ["n"]), outputs=3))
    for x in (floats(length), np.abs(floats(length)), np.zeros(length, np.float32)):
        check(x)


@pytest.mark.parametrize("position", [0, 17, 40])
def test_nan_that_is_quantized_dynamically_comes_back_as_nan(position):
    net, x = Net(), floats(41)
    x[position] = np.nan
    parts = net.DynamicQuantizeLinear(net.input("x", ["n"]), outputs=3)
    assert np.isnan(net.load(net.DequantizeLinear(*parts))(x)).all()


@pytest.mark.parametrize(
    ("kind", "shape", "a_zero_shape", "b_zero_shape"),
    [
        ("ConvInteger", (2, 2, 2, 2), (2,), ()),
        ("ConvInteger", (2, 2, 2, 2), (), (0,)),
        ("ConvInteger", (2, 2, 2, 2), (), (3,)),
        ("MatMulInteger", (4, 4), (3,), ()),
        ("MatMulInteger", (4, 4), (1, 4), ()),
        ("MatMulInteger", (4, 4), (), (3,)),
        ("MatMulInteger", (4, 4), (), (4, 1)),
    ],
)
def test_zero_points_that_fit_no_axis_are_refused(kind, shape, a_zero_shape, b_zero_shape):
    net = Net()
    constants = (np.ones(sizes, np.uint8) for sizes in (shape, a_zero_shape, b_zero_shape))
    with pytest.raises(emery.DimensionMismatchError, match="zero point"):
        net.load(getattr(net, kind)(net.input("x", shape, np.uint8), *constants))


def quantize_dequantize(net, x, scale, zero_point):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def quantized_conv(net, x, scale, *shape, **window):
    scales = np.float32(2.0 ** -np.resize([7, 8], shape[0]))
    weights = net.DequantizeLinear(random_quantized(np.int8, *shape), scales, axis=0)
    bias = net.DequantizeLinear(
        random_quantized(np.int8, shape[0]).astype(np.int32) * 9, scales * scale, axis=0
    )
    return net.Conv(x, weights, bias, **window)


def test_a_residual_network_in_qdq_form_stays_in_integers():
    """With scales that are powers of two, the file's floating-point operators are exact too."""
    net = Net()
    x = quantize_dequantize(net, net.input("x", ["n", 3, 12, 12]), 2.0**-5, np.int8(-3))
    x = quantized_conv(net, x, 2.0**-5, 16, 3, 3, 3, pads=[1] * 4)
    x = quantize_dequantize(net, net.Relu(x), 2.0**-4, np.int8(-128))
    x = quantize_dequantize(
        net, net.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), 2.0**-4, np.int8(-128)
    )
    padded = quantize_dequantize(net, net.Pad(x, [0, 0, 1, 1] * 2), 2.0**-4, np.int8(-128))
    branches = [
        quantize_dequantize(
            net, quantized_conv(net, source, 2.0**-4, *shape, **more), 0.25, np.uint8(131)
        )
        for source, shape, more in [(padded, (16, 1, 3, 3), {"group": 16}), (x, (16, 16, 1, 1), {})]
    ]
    rows = net.Flatten(quantize_dequantize(net, net.Add(*branches), 0.5, np.uint8(90)))
    weights = net.DequantizeLinear(
        random_quantized(np.uint8, 5, 16 * 144) // 8, 2.0**-6, np.uint8(17)
    )
    check = exact_checker(net, net.Gemm(rows, weights, transB=1))
    assert len(np.unique(check(floats(2, 3, 12, 12)))) == 10
    kinds = {kind for step in check.model.steps for kind in step.name.split()[0].split("+")}
    assert {"LowPrecisionConv", "LowPrecisionMatMul", "MaxPool"} <= kinds
    assert not kinds & {"Conv", "MatMul", "Pad", "FlipSignBit"}


def test_requantized_values_match_the_portable_code(monkeypatch):
    net = Net()
    x, zero_point = net.input("x", [1, 32, 9, 9], np.uint8), np.uint8(7)
    for seed in range(3):
        weights, scales = (
            random_quantized(np.int8, 32, 32, 3, 3, seed=seed),
            np.abs(floats(32)) / 700 + 1e-4,
        )
        bias = random_quantized(np.int8, 32).astype(np.int32)
        x = net.QLinearConv(
            x,
            0.1,
            zero_point,
            weights,
            scales,
            np.zeros(32, np.int8),
            0.17,
            zero_point,
            bias,
            pads=[1] * 4,
        )
    model, image = net.load(x), random_quantized(np.uint8, 1, 32, 9, 9)
    assert_native(model)
    monkeypatch.undo()
    monkeypatch.setenv("EMERY_TARGET", "portable")
    assert_close(model(image), net.load(x)(image))
    assert len(np.unique(model(image))) > 100


@pytest.mark.parametrize("group_channels", [1, 17, 33])
def test_storing_a_single_last_byte_leaves_its_neighbors_alone(target, group_channels):
    net, scale, zero_point = Net(21), np.float32(0.02), np.uint8(120)
    x = net.Transpose(net.input("x", ["n", 5, 16], np.uint8), perm=[0, 2, 1])
    weights = random_quantized(np.int8, 2 * group_channels, 8, 3), np.float32(0.002), np.int8(0)
    y = net.QLinearConv(x, scale, zero_point, *weights, scale, zero_point, group=2)
    proto, x = net.model(net.Transpose(y, perm=[0, 2, 1])), random_quantized(np.uint8, 2, 5, 16)
    results = [emery.load(proto, backend=b).run({"x": x}) for b in ("native", "reference")]
    np.testing.assert_equal(*results)
