"""TFLite's weights of under eight bits, in blocks, and in the forms of old converters."""

import numpy as np
import pytest

import emery
from emery.base.bit_packing import pack_fields
from emery.base.dtypes import dtype_named
from tests.support.net import assert_close, assert_native, floats
from tests.support.tflite import TfliteBuilder, assert_runs_like_litert, litert, options, table

IDS = np.int32([3, 0, 7])
BITS = {"INT2": 2, "INT4": 4, "INT8": 8}


def quantized_matrix(lite, type_name, block_size, shape):
    """Add a matrix with a scale for each row or for each block. Return it, and its real values."""
    bits, (rows, columns) = BITS[type_name], shape
    integers = np.random.default_rng(bits).integers(-(2**bits) // 2, 2**bits // 2, shape)
    scales = (np.abs(floats(rows, columns // (block_size or columns))) / 2**bits).astype(np.float16)
    packed = pack_fields(integers.ravel().astype(np.uint8), bits)
    matrix = lite.tensor(type_name, shape, (scales.astype(np.float32), 0, 0), packed)
    if block_size:
        fields = {"scales": lite.constant(scales), "zeroPoints": -1, "blockSize": block_size}
        details = table("BlockwiseQuantization", **fields)
        qparams = table("QuantizationParameters", detailsType=2, details=details)
        lite.graph.tensors[matrix].quantization = qparams
    return matrix, np.float32(integers * np.repeat(scales, block_size or columns, 1))


def tied_embedding(type_name="INT4", block_size=32, shape=(8, 64)):
    """A table whose rows are looked up, and then multiplied by all of its rows."""
    lite = TfliteBuilder()
    matrix, real = quantized_matrix(lite, type_name, block_size, shape)
    rows = lite.op("EMBEDDING_LOOKUP", lite.input("ids", [3], np.int32), matrix)
    bias = np.zeros(shape[0], np.float32)
    products = lite.op("FULLY_CONNECTED", rows, matrix, bias, options=options("FullyConnected"))
    return lite.set_outputs(rows, products), real


@pytest.mark.parametrize(("type_name", "block_size"), [("INT4", 32), ("INT2", 0)])
def test_weights_stay_packed(type_name, block_size):
    lite, real = tied_embedding(type_name, block_size, (256, 64))
    model = emery.load(lite.to_bytes())
    assert_native(model)
    assert any("BlockQuantizedMatMul" in step.name for step in model.steps)
    results = list(model.run({"ids": IDS}).values())
    assert_close(results, [real[IDS], real[IDS] @ real.T])
    # LiteRT rounds the activations of a product to 8 bits.
    rows, products = litert(lite.to_bytes(), reference=False, delegates=False)(IDS).values()
    assert_close(results[0], rows)
    assert_close(results[1], products, 0.02)


def test_blocks_of_eight_bits():
    lite, real = tied_embedding("INT8", 16)
    results = emery.load(lite.to_bytes(), backend="reference").run({"ids": IDS})
    assert_close(list(results.values()), [real[IDS], real[IDS] @ real.T])


def test_weights_in_bf16():
    lite, weights = TfliteBuilder(), floats(3).astype(dtype_named("bf16"))
    y = lite.op("MUL", lite.input("x", [3]), lite.op("CAST", weights), options=options("Mul"))
    assert_runs_like_litert(lite.set_outputs(y).to_bytes(), [floats(3)], backends=["reference"])


def test_an_integer_layer_with_weights_of_four_bits_is_exact():
    lite = TfliteBuilder()
    matrix, _ = quantized_matrix(lite, "INT4", 0, (6, 10))
    x = lite.input("x", [4, 10], np.int8, (0.02, 3))
    arguments = {"options": options("FullyConnected"), "dtypes": [np.int8], "qparams": (0.03, -2)}
    contents = lite.set_outputs(lite.op("FULLY_CONNECTED", x, matrix, None, **arguments)).to_bytes()
    fed = (floats(4, 10) * 40).astype(np.int8)
    assert_close([emery.load(contents)(fed)], list(litert(contents)(fed).values()))


@pytest.mark.parametrize("opcode", ["FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP"])
def test_the_u8_weights_of_a_float_layer_are_signed(opcode):
    lite, is_conv = TfliteBuilder(), opcode == "CONV_2D"
    integers = (floats(*((8, 1, 1, 8) if is_conv else (8, 8))) * 40).astype(np.int8)
    weights = lite.constant(integers.view(np.uint8), (0.01, 0))
    x = IDS if opcode == "EMBEDDING_LOOKUP" else floats(1, 2, 2, 8)
    inputs = [lite.input("x", x.shape, x.dtype), weights, *([] if x is IDS else [floats(8)])]
    window = options("Conv2D", strideH=1, strideW=1) if is_conv else options("FullyConnected")
    lite.set_outputs(lite.op(opcode, *inputs, options=None if x is IDS else window))
    (expected,) = litert(lite.to_bytes())(x).values()
    assert_close(emery.load(lite.to_bytes(), backend="reference")(x), expected, 0.02)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("externalBuffer", 1, "INT4, with its data in another file"),
        ("buffer", 0, "only a constant"),
        ("quantization.detailsType", 3, "multi-axis quantization"),
        ("quantization.details.blockSize", 48, "not equal parts of its rows"),
        ("quantization.details.blockShape", [2, 32], "not equal parts of its rows"),
        ("quantization.details.blockSize", 16, "damaged"),
        ("quantization.details.scales", 99, "damaged"),
        ("shape", [9, 64], "256 bytes do not fit"),
    ],
)
def test_other_forms_are_refused(path, value, message):
    lite, _ = tied_embedding()
    *owners, field = path.split(".")
    owner = lite.graph.tensors[0]
    for name in owners:
        owner = getattr(owner, name)
    setattr(owner, field, value)
    with pytest.raises(emery.Error, match=message):
        emery.load(lite.to_bytes())
