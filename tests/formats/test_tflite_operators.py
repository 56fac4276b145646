"""Each TFLite operator against LiteRT's reference kernels."""

import itertools

import numpy as np
import pytest

import emery
from tests.support.net import assert_close, floats, small_integers
from tests.support.tflite import TfliteBuilder, litert, options

X, Y = floats(2, 7, 6, 8) * 3, floats(6, 8, seed=1)
POSITIVE, FLAGS = np.abs(X) + 0.1, X > 0
INTEGERS = small_integers(2, 5, 3, dtype=np.int32) * 7
BOOL, INT = {"dtypes": [bool]}, {"dtypes": [np.int32]}


def case(opcode, *inputs, table=None, dtypes=(np.float32,), **fields):
    """Make a test case. The first array is fed, with any batch size. The others are constants."""
    return pytest.param(opcode, inputs, table and options(table, **fields), dtypes, id=opcode)


def strided(begin, end, strides, /, **masks):
    fields = {f"{name}Mask": bits for name, bits in masks.items()}
    return case("STRIDED_SLICE", X, begin, end, strides, table="StridedSlice", **fields)


def window_cases():
    for padding, (stride_h, stride_w) in itertools.product((0, 1), [(1, 1), (2, 3)]):
        window = {"padding": padding, "strideH": stride_h, "strideW": stride_w}
        conv = window | {"dilationHFactor": 3 - stride_h, "fusedActivationFunction": stride_w}
        for depth in (8, 4):
            yield case("CONV_2D", X, floats(6, 3, 2, depth), floats(6), table="Conv2D", **conv)
        for multiplier in (1, 2):
            weights = floats(1, 3, 2, 8 * multiplier), floats(8 * multiplier)
            fields = conv | {"depthMultiplier": multiplier}
            yield case("DEPTHWISE_CONV_2D", X, *weights, table="DepthwiseConv2D", **fields)
        for opcode in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
            yield case(opcode, X, table="Pool2D", filterHeight=2, filterWidth=4, **window)
        shape = [
            2,
            7 * stride_h + padding * (4 - stride_h),
            6 * stride_w + padding * max(2 - stride_w, 0),
            5,
        ]
        yield case("TRANSPOSE_CONV", shape, floats(5, 4, 2, 8), X, table="TransposeConv", **window)


def resize_cases():
    for opcode, table in [("BILINEAR", "Bilinear"), ("NEAREST_NEIGHBOR", "NearestNeighbor")]:
        for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            for size in ([14, 9], [1, 4]):
                yield case(f"RESIZE_{opcode}", X, size, table=f"Resize{table}", **flags)


UNARY = "ABS CEIL COS ELU EXP FLOOR NEG RELU ROUND SIGN SIN TANH LOGISTIC HARD_SWISH LOG_SOFTMAX"
UNARY += " RELU6 RELU_N1_TO_1 RELU_0_TO_1 SQUARE ZEROS_LIKE"
BINARY = "MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD PRELU"
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
PADDINGS = [[0, 0], [1, 2], [3, 0], [0, 1]]
CASES = [
    *(case(opcode, X) for opcode in UNARY.split()),
    *(case(opcode, POSITIVE) for opcode in ("LOG", "SQRT", "RSQRT")),
    *(case(opcode, X, Y) for opcode in BINARY.split()),
    *(case(opcode, INTEGERS, [7, 0, -14], **BOOL) for opcode in COMPARISONS.split()),
    *(
        case(opcode, INTEGERS, [2, -3, 5], **INT)
        for opcode in ("FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR")
    ),
    *(case(opcode, FLAGS, Y > 0, **BOOL) for opcode in ("LOGICAL_AND", "LOGICAL_OR")),
    *(
        case(opcode.upper(), X, Y, table=opcode, fusedActivationFunction=number)
        for number, opcode in enumerate(("Add", "Sub", "Mul", "Div"))
    ),
    *(
        case(opcode, X, axes, table="Reducer", keepDims=keep_dims)
        for opcode in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for axes, keep_dims in [([1, -3, 2], False), (-1, True)]
    ),
    *(
        case(opcode, X > -3, [1], table="Reducer", **BOOL)
        for opcode in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    case("LOGICAL_NOT", FLAGS, **BOOL),
    case("POW", POSITIVE, Y),
    case("ADD_N", X, -X / 2, POSITIVE),
    case("SELECT", np.array([True, False]), X, POSITIVE),
    case("SELECT_V2", FLAGS, Y, 2.0),
    case("CAST", X, **INT),
    case("CAST", INTEGERS, **BOOL),
    case("DEQUANTIZE", X.astype(np.float16)),
    case("LEAKY_RELU", X, table="LeakyRelu", alpha=0.3),
    *(case("GELU", X, table="Gelu", approximate=flag) for flag in (False, True)),
    case("SOFTMAX", X, table="Softmax", beta=0.5),
    case("L2_NORMALIZATION", X, table="L2Norm"),
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        X,
        table="LocalResponseNormalization",
        radius=2,
        bias=1.5,
        alpha=0.1,
        beta=0.6,
    ),
    case("ARG_MAX", X, 1, table="ArgMax", outputType=2, **INT),
    case("ARG_MIN", X, -1, table="ArgMin", outputType=4, dtypes=[np.int64]),
    case("CUMSUM", X, 2, table="Cumsum", exclusive=True, reverse=True),
    case("TOPK_V2", X, 3, dtypes=[np.float32, np.int32]),
    case("RESHAPE", X, [-1, 6, 4]),
    case("RESHAPE", X, table="Reshape", newShape=[7, -1]),
    case("SQUEEZE", X[:, :1, :1], table="Squeeze", squeezeDims=[-2]),
    case("EXPAND_DIMS", X, -2),
    case("TRANSPOSE", X, [2, 0, 3, 1]),
    case("CONCATENATION", X, POSITIVE[:, :3], table="Concatenation", axis=-3),
    case("PACK", X, POSITIVE, table="Pack", valuesCount=2, axis=-2),
    case("UNPACK", X, table="Unpack", num=6, axis=2, dtypes=[np.float32] * 6),
    case("SPLIT", -1, X, table="Split", numSplits=2, dtypes=[np.float32] * 2),
    case("SPLIT_V", X, [2, -1, 1], 1, table="SplitV", numSplits=3, dtypes=[np.float32] * 3),
    case("SLICE", X, [0, 2, 1, 3], [-1, 3, -1, 1]),
    strided([0, 1, -2, 9], [9, -1, 0, 2], [1, 2, -1, -3]),
    strided([1, 1, 1], [1, 1, 1], [1, -2, 2], begin=3, end=5),
    strided([0, -1, 2], [0, 0, 3], [1, 1, 1], begin=1, end=1, shrinkAxis=6),
    strided([0, 0, 1], [0, 0, 5], [1, 1, 2], ellipsis=1, newAxis=2),
    case("REVERSE_V2", X, [2]),
    case("PAD", X, PADDINGS),
    case("PADV2", X, PADDINGS, 2.5),
    *(case("MIRROR_PAD", X, PADDINGS, table="MirrorPad", mode=mode) for mode in (0, 1)),
    case("TILE", X, [1, 2, 1, 3]),
    case("BROADCAST_TO", X[:, :1], [3, 2, 4, 6, 8]),
    case("FILL", np.int32([2, 3]), 1.5),
    case("GATHER", X, [[1, 0], [5, 5]], table="Gather", axis=2),
    case("GATHER", X, [[1, 0, 2], [5, 5, 6]], table="Gather", axis=1, batchDims=1),
    case("GATHER_ND", X, [[1, 6], [0, 2]]),
    case("EMBEDDING_LOOKUP", np.int32([5, 0, 2]), Y),
    case("SHAPE", X, table="Shape", outType=2, **INT),
    case("RANK", X, **INT),
    case("RANGE", np.array(2, np.int32), 11, 3, **INT),
    case("WHERE", FLAGS, dtypes=[np.int64]),
    case("ONE_HOT", INTEGERS // 7, 3, 2.0, -1.0, table="OneHot", axis=1),
    case("DEPTH_TO_SPACE", X, table="DepthToSpace", blockSize=2),
    case("SPACE_TO_DEPTH", X[:, :6], table="SpaceToDepth", blockSize=3),
    case("SPACE_TO_BATCH_ND", X, [2, 3], [[1, 0], [1, 2]]),
    case("BATCH_TO_SPACE_ND", floats(12, 3, 2, 4), [2, 3], [[1, 0], [1, 2]]),
    case("FULLY_CONNECTED", X, floats(5, 16), None, table="FullyConnected"),
    case("FULLY_CONNECTED", X, Y, floats(6), table="FullyConnected", keepNumDims=True),
    case("BATCH_MATMUL", X, Y, table="BatchMatMul", adjY=True),
    case("BATCH_MATMUL", X, Y, table="BatchMatMul", adjX=True),
    *window_cases(),
    *resize_cases(),
]


def one_operator(opcode, inputs, table, dtypes, has_dynamic_batch=True):
    """Return a model of one operator, and the array to feed it."""
    arrays = [at for at, x in enumerate(inputs) if isinstance(x, np.ndarray)]
    at = arrays[-1 if "TRANSPOSE" in opcode and "CONV" in opcode else 0]
    lite, fed = TfliteBuilder(), np.ascontiguousarray(inputs[at]).reshape(inputs[at].shape)
    shape = (-1, *fed.shape[1:]) if has_dynamic_batch and fed.ndim > 1 else fed.shape
    operands = [*inputs[:at], lite.input("x", shape, fed.dtype), *inputs[at + 1 :]]
    results = lite.op(opcode, *operands, options=table, dtypes=dtypes)
    return lite.set_outputs(*([results] if len(dtypes) == 1 else results)), fed


@pytest.mark.parametrize(("opcode", "inputs", "table", "dtypes"), CASES)
def test_matches_litert(opcode, inputs, table, dtypes):
    (static, fed), (dynamic, _) = (
        one_operator(opcode, inputs, table, dtypes, n) for n in (False, True)
    )
    files = static.to_bytes(), dynamic.to_bytes()
    # The reference kernel for this one leaves out the last channel of each window.
    peer = litert(files[0], reference=opcode != "LOCAL_RESPONSE_NORMALIZATION")
    expected = list(peer(fed).values())
    for contents, backend in zip(files, ("reference", "native"), strict=True):
        assert_close(list(emery.load(contents, backend=backend).run({"x": fed}).values()), expected)


def random_quantized(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min + 1, limits.max, shape).astype(dtype)


def differences(lite, result, x):
    """Return the absolute differences between both of Emery's backends and LiteRT."""
    contents = lite.set_outputs(result).to_bytes()
    (expected,) = litert(contents)(x).values()
    assert len(np.unique(expected)) > 9
    results = [emery.load(contents, backend=backend)(x) for backend in ("native", "reference")]
    assert {(y.dtype, y.shape) for y in results} == {(expected.dtype, expected.shape)}
    return np.abs(np.array(results, int) - expected)


@pytest.mark.parametrize("activation", [0, 1, 3])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("layer", ["Conv2D", "DepthwiseConv2D", "FullyConnected"])
def test_quantized_conv_and_fully_connected_are_exact(layer, dtype, activation):
    lite, zero_point = TfliteBuilder(), 0 if dtype == np.int8 else 128
    opcode, shape, axis = {
        "Conv2D": ("CONV_2D", (24, 3, 3, 24), 0),
        "DepthwiseConv2D": ("DEPTHWISE_CONV_2D", (1, 3, 3, 24), 3),
        "FullyConnected": ("FULLY_CONNECTED", (24, 24), 0),
    }[layer]
    scales = np.float32(np.linspace(0.002, 0.01, 24) if dtype == np.int8 else 0.004)
    x = lite.input("x", (2, 9, 9, 24), dtype, (0.02, zero_point - 7))
    weights = lite.constant(
        random_quantized(*shape, dtype=dtype, seed=1), (scales, zero_point, axis)
    )
    bias = lite.constant(
        random_quantized(24).astype(np.int32) * 50, (scales * np.float32(0.02), 0, 0)
    )
    window = {"strideH": 1, "strideW": 1} if "Conv" in layer else {}
    table = options(layer, fusedActivationFunction=activation, **window)
    y = lite.op(
        opcode, x, weights, bias, options=table, dtypes=[dtype], qparams=(0.07, zero_point + 5)
    )
    assert differences(lite, y, random_quantized(2, 9, 9, 24, dtype=dtype)).max() == 0


@pytest.mark.parametrize(
    ("opcode", "inputs", "table", "result"),
    [
        ("ADD", ["x", "other"], options("Add"), (0.05, -3)),
        ("MUL", ["x", "other"], options("Mul"), (0.05, -3)),
        ("QUANTIZE", ["x"], None, (0.013, 9)),
        ("LOGISTIC", ["x"], None, (1 / 256, -128)),
        ("SOFTMAX", ["x"], options("Softmax", beta=1.0), (1 / 256, -128)),
        ("MEAN", ["x", [1, 2]], options("Reducer"), (0.004, 1)),
        ("PAD", ["x", PADDINGS], None, (0.03, 11)),
        ("TRANSPOSE", ["x", [3, 1, 2, 0]], None, (0.03, 11)),
        ("REVERSE_V2", ["x", [1]], None, (0.04, 2)),
    ],
)
def test_other_quantized_operators_differ_by_at_most_one(opcode, inputs, table, result):
    lite = TfliteBuilder()
    named = {"x": lite.input("x", (4, 5, 3, 8), np.int8, (0.03, 11))}
    named["other"] = lite.constant(random_quantized(8, seed=2), (0.01, -4))
    operands = (named[item] if isinstance(item, str) else item for item in inputs)
    y = lite.op(opcode, *operands, options=table, dtypes=[np.int8], qparams=result)
    assert differences(lite, y, random_quantized(4, 5, 3, 8)).max() <= 1


def test_a_cast_ignores_the_scale():
    lite = TfliteBuilder()
    contents = lite.set_outputs(
        lite.op("CAST", lite.input("x", [9], np.uint8, (0.5, 3)))
    ).to_bytes()
    x = random_quantized(9, dtype=np.uint8)
    assert_close([emery.load(contents)(x)], list(litert(contents)(x).values()), 0)


def test_quantizing_rounds_ties_away_from_zero():
    lite = TfliteBuilder()
    y = lite.op("QUANTIZE", lite.input("x", [7]), dtypes=[np.int8], qparams=(1.0, 0))
    x = np.float32([0.5, -0.5, 2.5, -2.5, 0.49999997, 1e9, -np.inf])
    assert emery.load(lite.set_outputs(y).to_bytes())(x).tolist() == [1, -1, 3, -3, 0, 127, -128]
