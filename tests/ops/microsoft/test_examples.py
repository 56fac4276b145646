"""The com.microsoft domain, compared with onnxruntime, which defines it."""

import numpy as np
import pytest

from tests.ops.microsoft.support import quantized, scales
from tests.support.net import Net, assert_native, compare_node, floats, onnxruntime_session

f32, i32, u8 = np.float32, np.int32, np.uint8


X, VECTOR = floats(2, 5, 16), floats(16)
MASK = i32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])
EMBEDDINGS = [floats(9, 16), floats(7, 16), floats(2, 16), VECTOR, floats(16, seed=1)]
IDS = quantized(2, 5, span=8).astype(i32)

FLOAT_CASES = {
    "gelu": ("Gelu", [X], {}),
    "bias gelu": ("BiasGelu", [X, VECTOR], {}),
    "fast gelu": ("FastGelu", [X, VECTOR], {}),
    "quick gelu": ("QuickGelu", [X], {"alpha": 1.3}),
    "matmul": (
        "FusedMatMul",
        [floats(2, 4, 3), floats(2, 5, 4)],
        {"transA": 1, "transB": 1, "alpha": 0.3},
    ),
    "matmul batches": (
        "FusedMatMul",
        [floats(3, 2, 4), floats(4, 2, 5)],
        {"transBatchA": 1, "transBatchB": 1},
    ),
    "gemm": (
        "FusedGemm",
        [X[0], floats(3, 16), floats(3)],
        {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2},
    ),
    "conv": (
        "FusedConv",
        [floats(1, 2, 5, 5), floats(3, 2, 3, 3), floats(3), floats(1, 3, 3, 3)],
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
    ),
    "skip norm": ("SkipLayerNormalization", [X, X[0], VECTOR, -VECTOR, VECTOR], {"fed": 2}),
    "skip rms norm": ("SkipSimplifiedLayerNormalization", [X, -X / 3, VECTOR], {"fed": 2}),
    "embed": (
        "EmbedLayerNormalization",
        [IDS, MASK, *EMBEDDINGS, MASK],
        {"outputs": 3, "fed": 2},
    ),
}


@pytest.mark.parametrize("case", FLOAT_CASES)
def test_float_operators(case):
    op_type, inputs, options = FLOAT_CASES[case]
    assert_native(compare_node(f"ms_{op_type}", *inputs, **options))


A, IMAGE = quantized(3, 16), quantized(2, 4, 6, 6)
# Without VNNI, onnxruntime's int8 GEMM saturates on full-range values.
B = quantized(16, 48, dtype=np.int8, span=120)
IN, OUT = [f32(0.04), u8(120)], [f32(0.07), u8(100)]
UNIT = [f32(1 / 256), u8(0)]

QUANTIZED_CASES = {
    "add": ("QLinearAdd", [A, *IN, A[0], f32(0.031), u8(9), *OUT], {}),
    "mul": ("QLinearMul", [A, *IN, A[::-1], f32(0.031), u8(99), *OUT], {}),
    "sigmoid": ("QLinearSigmoid", [A, *IN, *UNIT], {}),
    "leaky relu": ("QLinearLeakyRelu", [A, *IN, *OUT], {"alpha": 0.3}),
    "concat": ("QLinearConcat", [*OUT, A, *IN, A, f32(0.031), u8(9)], {"axis": 1}),
    "where": ("QLinearWhere", [A > 99, A, *IN, A[::-1], *OUT, f32(0.09), u8(7)], {}),
    "pool": (
        "QLinearAveragePool",
        [IMAGE, *IN, *OUT],
        {"kernel_shape": [3, 2], "channels_last": 1},
    ),
    "global pool": (
        "QLinearGlobalAveragePool",
        [IMAGE, *IN, f32(0.011), u8(99)],
        {"channels_last": 0},
    ),
    "max pool": ("NhwcMaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
    "conv": (
        "QLinearConv",
        [
            IMAGE,
            *IN,
            B[:5, :24].reshape(5, 6, 2, 2),
            scales(5),
            np.zeros(5, np.int8),
            *OUT,
            i32([1, -99, 3, 400, 5]),
        ],
        {"channels_last": 1, "pads": [1] * 4},
    ),
    "gemm": (
        "QGemm",
        [A, *IN, B.T, scales(48), np.zeros(48, np.int8), np.arange(48, dtype=i32), *OUT],
        {"transB": 1},
    ),
    "gemm to floats": ("QGemm", [A, *IN, B, f32(0.1), np.int8(0)], {"alpha": 0.5}),
    "to floats": (
        "MatMulIntegerToFloat",
        [A, B, f32(0.1), scales(48), u8(7), None, floats(48)],
        {},
    ),
    "dynamic": ("DynamicQuantizeMatMul", [X, B, scales(48), np.ones(48, np.int8), floats(48)], {}),
    "embed": (
        "QEmbedLayerNormalization",
        [IDS, MASK, *(quantized(*x.shape) for x in EMBEDDINGS), MASK, *scales(5), *quantized(5)],
        {"outputs": 2},
    ),
    "quantize": ("QuantizeLinear", [X, f32(0.001), np.int16(3)], {}),
}


@pytest.mark.parametrize("case", QUANTIZED_CASES)
def test_quantized_operators(case):
    op_type, inputs, options = QUANTIZED_CASES[case]
    compare_node(f"ms_{op_type}", *inputs, **options)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax_is_within_one_of_onnxruntimes_lookup_table(opset):
    net = Net()
    result = net.ms_QLinearSoftmax(net.input("x", IMAGE.shape, u8), *IN, *UNIT, axis=2, opset=opset)
    (expected,) = onnxruntime_session(net.model(result)).run(None, {"x": IMAGE})
    assert np.abs(net.load(result)(IMAGE).astype(int) - expected).max() <= 1


def test_a_dynamically_quantized_lstm_differs_only_by_the_rounding_of_activations():
    weights = [quantized(1, size, 16, dtype=np.int8, span=120) for size in (16, 4)]
    qparams = [scales(1, 16) / 5, np.zeros((1, 16), np.int8)] * 2
    inputs = [X, *weights, floats(1, 32), None, None, None, None, *qparams]
    compare_node("ms_DynamicQuantizeLSTM", *inputs, hidden_size=4, outputs=3, tolerance=0.02)


@pytest.mark.parametrize(
    "attributes",
    [{"tokenexp": "[a-zé]+|[0-9]"}, {"separators": [" ", ",+"]}, {"tokenexp": "."}],
    ids=str,
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(attributes, mark):
    texts = np.array(["an été,, 42", "x", "no more  words here"], object)
    compare_node("ms_Tokenizer", texts, mark=mark, mincharnum=1, pad_value="#", **attributes)
