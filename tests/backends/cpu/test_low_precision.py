"""Quantized and half-float weights that stay small in memory, and the bf16 and int8 precisions."""

import ml_dtypes
import numpy as np
import pytest

import emery
from emery.base.target import has_bf16
from emery.codegen.half_floats import has_f16_conversion
from emery.tools.inspection import weight_bytes
from tests.support.net import Net, assert_close, assert_native, checker, floats, small_integers
from tests.support.quantized import random_quantized, relative_error


def matmul_nbits(bits, k, n, block_size, has_zero_points, accuracy_level):
    net, blocks = Net(), -(-k // block_size)
    zero_points = random_quantized(np.uint8, n, -(-blocks * bits // 8)) if has_zero_points else None
    weights = (
        random_quantized(np.uint8, n, blocks, block_size * bits // 8),
        floats(n * blocks),
        zero_points,
    )
    attributes = {
        "K": k,
        "N": n,
        "bits": bits,
        "block_size": block_size,
        "accuracy_level": accuracy_level,
    }
    return net.model(net.ms_MatMulNBits(net.input("x", ["n", k]), *weights, **attributes))


@pytest.mark.parametrize("accuracy_level", [0, 4])
@pytest.mark.parametrize(
    "form",
    [
        (4, 64, 65, 32, False),
        (4, 200, 17, 128, True),
        (8, 48, 130, 16, True),
        (8, 40, 3, 32, False),
        (2, 72, 20, 16, True),
        pytest.param((3, 96, 9, 48, True), marks=pytest.mark.slow),
    ],
)
def test_block_quantized_weights(form, accuracy_level):
    """Each block of the input contains 127, so that quantizing it changes nothing."""
    check, k, block_size = checker(matmul_nbits(*form, accuracy_level)), form[1], form[3]
    for rows in (0, 1, 7, 13):
        x = random_quantized(np.int8, rows, k).clip(-127).astype(np.float32)
        x[:, ::block_size] = 127
        check(x * np.float32(2.0 ** np.arange(rows))[:, None])


def test_only_accuracy_level_four_quantizes_the_input():
    x = floats(5, 256)
    expected = emery.load(matmul_nbits(4, 256, 64, 32, False, 0), backend="reference")(x)
    models = [
        emery.load(matmul_nbits(4, 256, 64, 32, False, accuracy_level)) for accuracy_level in (3, 4)
    ]
    precise, coarse = (relative_error(model(x), expected) for model in models)
    assert precise < 1e-6 < 1e-3 < coarse < 1e-2
    assert max(map(weight_bytes, models)) < 0.7 * 256 * 64
    x[2, 40] = np.nan
    assert np.isnan(models[1](x)).all(1).tolist() == [False, False, True, False, False]


@pytest.mark.parametrize(
    ("weights", "scales", "attributes", "bytes_each"),
    [
        (random_quantized(np.int8, 200, 128), floats(128), {}, 1.5),
        (random_quantized(np.uint8, 256, 128), np.float32(0.1), {}, 1.1),
        (
            (random_quantized(np.int8, 256, 128) // 16).astype(ml_dtypes.int4),
            floats(4, 128),
            {"axis": 0, "block_size": 64},
            0.6,
        ),
    ],
)
def test_dequantized_weights_stay_small(weights, scales, attributes, bytes_each):
    net = Net()
    zero_point = np.uint8(3) if weights.dtype == np.uint8 else None
    y = net.MatMul(
        net.input("x", ["n", len(weights)]),
        net.DequantizeLinear(weights, scales, zero_point, **attributes),
    )
    check = checker(net.model(y))
    check(floats(7, len(weights)))
    assert weight_bytes(check.model) < bytes_each * weights.size


@pytest.mark.parametrize("axis", [0, 1])
def test_a_quantized_table_stays_small(axis):
    net, table = Net(), random_quantized(np.int8, 300, 64)
    wide = net.DequantizeLinear(
        table, floats(table.shape[axis]), random_quantized(np.int8, table.shape[axis]), axis=axis
    )
    check = checker(net.model(net.Gather(wide, net.input("ids", ["n", 2], np.int64))))
    check(np.array([[0, 299], [7, -1]]))
    assert weight_bytes(check.model) < 1.2 * table.size


def test_f16_weights_stay_small(target):
    net = Net()
    matrix = floats(130, 256).astype(np.float16)
    filters = floats(128, 256, 1, 1).astype(np.float16)
    x = net.input("x", [1, 256, 3, 3])
    rows = net.Gemm(net.Reshape(x, [9, 256]), net.Cast(matrix, to=1), transB=1)
    check = checker(net.model(rows, net.Conv(x, net.Cast(filters, to=1))))
    check(floats(1, 256, 3, 3))
    assert weight_bytes(check.model) < (2.3 if has_f16_conversion(target) else 4.6) * (
        matrix.size + filters.size
    )


def layers(make):
    net = Net()
    x = net.Relu(
        net.Conv(net.input("x", ["n", 35, "h", 5]), make(32, 35, 3, 3), make(32), pads=[1] * 4)
    )
    x = net.Add(x, net.Conv(x, make(32, 32, 1, 1)))
    return net.model(net.MatMul(net.Transpose(x, perm=[0, 2, 3, 1]), make(32, 21)))


def load_in_bf16(proto, target, **options):
    if not has_bf16(target):
        pytest.skip("this instruction set lacks bf16")
    model = emery.load(proto, precision="bf16", **options)
    assert_native(model)
    return model


def test_bf16_accumulates_in_f32(target):
    net = Net()
    proto = net.model(net.MatMul(net.input("x", ["n", 2000]), small_integers(2000, 65) + 3))
    x = small_integers(7, 2000) + 3
    assert_close(load_in_bf16(proto, target)(x), emery.load(proto)(x), 0)


def test_bf16_layers(target):
    x, proto = floats(2, 35, 6, 5), layers(floats)
    model = load_in_bf16(proto, target)
    assert sum("LowPrecision" in step.name and "(" not in step.name for step in model.steps) == 3
    assert 1e-3 < relative_error(model(x), emery.load(proto)(x)) < 1e-2


def test_bf16_attention(target):
    net = Net()
    query, key, value = (net.input(name, [2, "t", 9]) for name in "qkv")
    proto = net.model(
        net.MatMul(net.Softmax(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1]))), value)
    )
    model, exact = load_in_bf16(proto, target), emery.load(proto)
    for length in (1, 6, 67):
        inputs = [floats(2, length, 9, seed=seed) for seed in range(3)]
        assert 1e-4 < relative_error(model(*inputs), exact(*inputs)) < 2e-2


def test_int8_quantizes_each_sample_separately():
    x, proto = floats(3, 35, 6, 5) * np.float32([1, 1e4, 0]).reshape(3, 1, 1, 1), layers(floats)
    model, expected = emery.load(proto, precision="int8"), emery.load(proto)(x)
    assert_native(model)
    results = model(x)
    for image, result, wanted in zip(x, results, expected, strict=True):
        assert 1e-3 < relative_error(result, wanted) < 3e-2
        assert_close(model(image[None])[0], result, 0)
    x[0, 0, 0, 0] = np.nan
    assert np.isnan(model(x)).any((1, 2, 3)).tolist() == [True, False, False]
    assert weight_bytes(model) < 0.4 * weight_bytes(emery.load(proto))


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.filterwarnings("ignore:this CPU has no bf16")
def test_an_empty_batch_of_weights(precision):
    net = Net()
    y = net.MatMul(net.input("x", [4, 256]), np.zeros((0, 256, 256), np.float32))
    assert net.load(y, precision=precision)(floats(4, 256)).shape == (0, 4, 256)
