"""Each operator against TensorFlow, in a graph that TensorFlow writes."""

import functools
import operator

import numpy as np
import pytest
from google.protobuf import text_format

from emery.formats.tensorflow.operators import CONVERTERS
from tests.formats.tensorflow.support import assert_runs_like, graph_of, op_types_in, raw, specs, tf
from tests.support.net import floats, small_integers

X, Y, IMAGE = floats(3, 5), floats(3, 5, seed=1), floats(2, 7, 6, 4)
CUBE, VOLUME = floats(4, 5, 6), floats(1, 4, 5, 6, 2)
INTEGERS = small_integers(3, 5, dtype=np.int32) * 3
DIVISORS = np.int32([2, -2, 5, -4, 1])
SPECIAL = np.float32([[0, np.nan, np.inf], [-np.inf, 2.5, -0.5]])
CORNERS = np.abs(floats(40, 2))
BOXES, SCORES = np.hstack([CORNERS, CORNERS + 1]), floats(40)
CASES = {}


def case(function, *arrays, label=None, dynamic_axes=1):
    """Register a test case: a function of TensorFlow tensors, and the arrays to feed it."""
    label = label or function
    CASES[f"{label}-{sum(key.startswith(f'{label}-') for key in CASES)}"] = (
        function,
        arrays,
        dynamic_axes,
    )


def op(op_type, *inputs, fed=1, dynamic_axes=1, outputs=None, **attributes):
    """Register a raw op. Its first `fed` inputs are fed, and the others are constants.

    `outputs` selects the outputs to compare.
    """
    names = getattr(raw, op_type).__wrapped__.__code__.co_varnames

    def function(*given):
        values = [*given, *inputs[fed:]]
        result = getattr(raw, op_type)(**dict(zip(names, values, strict=False)), **attributes)
        return result if outputs is None else [result[index] for index in outputs]

    case(function, *map(np.asarray, inputs[:fed]), label=op_type, dynamic_axes=dynamic_axes)


for op_type in [
    "Abs",
    "Asinh",
    "Atan",
    "Ceil",
    "Cos",
    "Cosh",
    "Elu",
    "Erf",
    "Erfc",
    "Exp",
    "Expm1",
    "Floor",
    "Neg",
    "Reciprocal",
    "Inv",
    "Relu",
    "Relu6",
    "Selu",
    "Sigmoid",
    "Sign",
    "Sin",
    "Sinh",
    "Softplus",
    "Softsign",
    "Square",
    "Tanh",
    "Softmax",
    "LogSoftmax",
    "LeakyRelu",
    "StopGradient",
    "PreventGradient",
    "Snapshot",
    "ZerosLike",
    "OnesLike",
    "Shape",
    "Size",
    "Rank",
]:
    op(op_type, X * 4)
for op_type in ("Acos", "Asin", "Atanh", "Tan", "Log1p"):
    op(op_type, np.tanh(X))
for op_type in ("Acosh", "Log", "Sqrt", "Rsqrt"):
    op(op_type, np.abs(X) + 1)
for op_type in ("IsNan", "IsInf", "IsFinite", "Round", "Rint"):
    op(op_type, SPECIAL)
BINARY = """
Add AddV2 Sub Mul Div Maximum Minimum SquaredDifference FloorDiv FloorMod Mod TruncateDiv
TruncateMod Equal NotEqual Less LessEqual Greater GreaterEqual
"""
for op_type in BINARY.split():
    op(op_type, X * 4, Y[0], fed=2)
    op(op_type, INTEGERS, DIVISORS)
for op_type in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    op(op_type, INTEGERS, DIVISORS)
for op_type in ("DivNoNan", "MulNoNan"):
    op(op_type, SPECIAL, np.float32([[0], [2]]))
for op_type in ("LogicalAnd", "LogicalOr"):
    op(op_type, X > 0, Y > 0, fed=2)
op("LogicalNot", X > 0)
op("Invert", INTEGERS)
op("RealDiv", X, Y)
op("Pow", np.abs(X), Y)
op("LeakyRelu", X, alpha=0.05)
op("CheckNumerics", X, message="finite")
op("EnsureShape", X, shape=[None, 5])
op("ClipByValue", X, -0.5, 0.25)
op("Select", X[:, 0] > 0, X, Y, fed=3)
op("SelectV2", X[0] > 0, X, np.float32(2), fed=2)
op("BiasAdd", IMAGE, floats(4))
op("BiasAdd", IMAGE, floats(7), data_format="NCHW")
op("BiasAddV1", X, floats(5))
case(lambda a, b: tf.add_n([a, b, a]), X, Y, label="AddN")
for dtype in (tf.int32, tf.bool, tf.float16, tf.float64):
    op("Cast", X * 3, DstT=dtype)

for op_type in ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm"):
    op(op_type, CUBE, [0, -1])
    op(op_type, CUBE, 1, keep_dims=True)
op("Mean", INTEGERS, 1)
op("Sum", X, np.int32([]))
op("Any", X > 1, 1)
op("All", X > -1, [0], keep_dims=True)
op("ArgMax", CUBE, 1)
op("ArgMin", INTEGERS, -1, output_type=tf.int32)
op("Cumsum", CUBE, 1, exclusive=True)
op("Cumprod", CUBE, -1, reverse=True)
op("TopKV2", INTEGERS, 3)
op("MatMul", X, Y, fed=2, transpose_a=True)
op("MatMul", X, Y, transpose_b=True)
op("BatchMatMul", CUBE, CUBE, fed=2, adj_x=True)
op("BatchMatMulV2", CUBE, floats(7, 6), adj_y=True)
op("BatchMatMulV3", INTEGERS.astype(np.int8), INTEGERS.T.astype(np.int8), Tout=tf.int32)
case(lambda a, b: tf.einsum("...ij,kj->...ki", a, b), CUBE, floats(2, 6), label="Einsum")
op("MatrixBandPart", CUBE, 1, -1)
op("MatrixBandPart", INTEGERS, -1, 0)
op("FakeQuantWithMinMaxArgs", CUBE * 3, min=-2.1, max=4.0)
op("FakeQuantWithMinMaxVars", CUBE, 0.3, 2.0, num_bits=4, narrow_range=True)
op("FakeQuantWithMinMaxVars", CUBE, 0.0, 0.0)
op("FakeQuantWithMinMaxVarsPerChannel", X, -np.abs(Y[0]), np.abs(Y[1]))
for part in (tf.abs, tf.math.real, tf.math.imag):
    case(lambda x, part=part: part(tf.signal.stft(x, 12, 4, 16)), floats(2, 50), label="RFFT")

op("Reshape", CUBE, [-1, 10])
op("Squeeze", IMAGE[:1, :, :1], axis=[0, -2])
op("Squeeze", IMAGE[:1, :, :1])
op("ExpandDims", X, -1)
op("Transpose", CUBE, [2, 0, 1])
op("Slice", CUBE, [1, 0, 2], [-1, 3, 2])
op("Slice", CUBE, np.int32([1, 0, 2]), np.int32([-1, 3, 2]), fed=3)
op("ReverseV2", CUBE, [0, -1])
op("ReverseSequence", CUBE, np.int32([1, 6, 3, 0, 2]), seq_dim=2, batch_dim=1)
op("Pad", X, [[1, 0], [2, 3]])
op("PadV2", X, [[1, 0], [2, 3]], 7.0)
op("MirrorPad", X, [[1, 2], [4, 0]], mode="REFLECT")
op("MirrorPad", X, [[3, 2], [0, 5]], mode="SYMMETRIC")
op("Tile", X, [2, 3])
op("BroadcastTo", X[0], [2, 3, 5])
op("BroadcastArgs", np.int32([3, 1]), np.int32([2, 1, 5]), fed=0)
op("Fill", np.int32([2, 3]), 1.5)
op("Range", np.int32(2), np.int32(11), 3, fed=2)
op("Range", np.float32(1), 0.0, -0.3)
op("Where", X > 0)
op("Unique", INTEGERS.ravel())
op("Unpack", CUBE, num=5, axis=1)
op("SplitV", CUBE, [1, -1, 2], 2, num_split=3)
op("Gather", CUBE, [[3, 0], [1, 1]])
op("GatherV2", CUBE, np.int64(2), -1, fed=2)
op("GatherV2", CUBE, np.abs(small_integers(4, 2, dtype=np.int32)), 1, batch_dims=1)
op("GatherV2", CUBE, np.abs(small_integers(4, 2, 3, dtype=np.int32)), 2, batch_dims=1)
op("GatherNd", CUBE, np.int32([[0, 1], [3, 4]]), fed=2)
op("OneHot", INTEGERS, 4, 2.0, -1.0, axis=1)
op("OneHot", INTEGERS, 4, 1, 0)
op("ScatterNd", np.int32([[1], [3], [1]]), X, [4, 5], fed=2)
op("SparseToDense", np.int32([[0, 1], [2, 0]]), [3, 2], [1.5, 2.5], 0.5)
op("SegmentSum", X, [0, 0, 3])
for reduction in ("Sum", "Prod", "Max", "Min"):
    op(f"UnsortedSegment{reduction}", X, [2, -1, 2], 4)
op("Bucketize", X, boundaries=[-1.0, 0.0, 0.5])
op("Atan2", X, -X[::-1])
op("RightShift", np.int32([-999, 999, -5]), [2, 40, -1])
for reduction in ("Update", "Add", "Max", "Min"):
    op(f"TensorScatter{reduction}", X, [[0, 1], [2, 2]], [0.5, -0.5])
op("DepthToSpace", IMAGE, 2)
op("SpaceToDepth", IMAGE[:, :6], 3)
op("SpaceToBatchND", IMAGE, [2, 3], [[1, 0], [1, 2]])
op("BatchToSpaceND", CUBE, [2], [[1, 2]])
case(lambda x: tf.split(x, 3, -1), CUBE, label="Split")
case(lambda a, b: tf.stack([a, b], -1), X, Y, label="Pack")
case(lambda a, b: tf.concat([a, b, a], -1), X, Y, label="ConcatV2")
case(lambda a, b: raw.Concat(concat_dim=0, values=[a, b]), X, Y, label="Concat")
case(lambda a, b: tf.shape_n([a, b], tf.int64), X, CUBE, label="ShapeN")
case(lambda x: tf.reshape(x, [tf.shape(x)[0] // 2, -1]), CUBE, label="sizes")
case(lambda x: tf.zeros(tf.unstack(tf.shape(x))[::-1]), CUBE, label="sizes")
for index in np.s_[
    1,
    -1,
    1:3,
    ::-1,
    (..., 2),
    (None, ..., None),
    (0, None, slice(None, None, -2)),
    (slice(-2, None), ..., slice(4, 0, -3)),
    (..., None, -2),
    slice(3, 1),
    (slice(9), -1, 0),
]:
    case(operator.itemgetter(index), CUBE, label="StridedSlice", dynamic_axes=3)
case(lambda x, index: [x[index], x[:index, index:]], CUBE, np.int32(-2), label="StridedSlice")

for padding in ("SAME", "VALID"):
    window = {"strides": [1, 2, 3, 1], "padding": padding, "dynamic_axes": 3}
    op("Conv2D", IMAGE, floats(3, 2, 4, 5), **window)
    op("DepthwiseConv2dNative", IMAGE, floats(3, 2, 4, 2), **window | {"strides": [1, 2, 2, 1]})
    op("MaxPool", IMAGE, ksize=[1, 3, 2, 1], **window)
    op("AvgPool", IMAGE, ksize=[1, 3, 4, 1], **window)
    op("Conv2D", IMAGE, floats(2, 3, 4, 5), [1] * 4, padding, dilations=[1, 3, 2, 1])
    op("Conv3D", VOLUME, floats(2, 3, 2, 2, 3), [1, 1, 2, 2, 1], padding)
    for op_type in ("MaxPool3D", "AvgPool3D"):
        op(op_type, VOLUME, [1, 2, 2, 3, 1], [1, 2, 1, 2, 1], padding)
    for taps, sides in [(3, (13, 11)), (4, (14, 12)), (1, (14, 11))]:
        sides = sides if padding == "SAME" else [2 * n + taps + 1 for n in (6, 5)]
        case(
            lambda x, taps=taps, sides=sides, padding=padding: tf.nn.conv2d_transpose(
                x, floats(taps, taps, 3, 4), [tf.shape(x)[0], *sides, 3], 2, padding
            ),
            IMAGE,
            label="Conv2DBackpropInput",
        )
case(
    lambda x: tf.nn.conv3d_transpose(x, floats(3, 2, 2, 3, 2), [1, 8, 10, 12, 3], 2),
    VOLUME,
    label="Conv3DBackprop",
    dynamic_axes=0,
)
explicit = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
op("Conv2D", IMAGE, floats(3, 3, 2, 6), [1] * 4, **explicit)
op("MaxPool", IMAGE, [1, 3, 3, 1], [1, 2, 2, 1], **explicit)
op("MaxPoolV2", IMAGE, [1, 2, 2, 1], [1, 2, 1, 1], "SAME")
case(
    lambda x: tf.nn.atrous_conv2d(x, floats(3, 3, 4, 2), 2, "SAME"),
    IMAGE,
    label="atrous",
    dynamic_axes=3,
)
STATISTICS = floats(4), floats(4, seed=1), floats(4, seed=2), np.abs(floats(4, seed=3))
for op_type in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    op(op_type, IMAGE, *STATISTICS, is_training=False, outputs=[0])
    op(op_type, IMAGE, *STATISTICS, epsilon=0.01, outputs=[0, 1, 2])
op("FusedBatchNormV3", IMAGE, *STATISTICS, exponential_avg_factor=0.1, outputs=[0, 1, 2])
op("FusedBatchNormV3", floats(2, 4, 3, 5), *STATISTICS, data_format="NCHW", outputs=[0])
op("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.3, beta=0.75)
CELL = (
    floats(5, 2, 3),
    floats(2, 4),
    floats(2, 4, seed=1),
    floats(7, 16),
    *STATISTICS[:3],
    floats(16),
)
for op_type in ("BlockLSTM", "BlockLSTMV2"):
    op(op_type, np.int64(5), *CELL, fed=2)
    op(op_type, np.int64(3), *CELL, fed=4, use_peephole=True, cell_clip=0.5, outputs=[1, 6])

for op_type in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"):
    for mode in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        op(op_type, IMAGE, [10, 4], dynamic_axes=3, **mode)
        op(op_type, INTEGERS[None, ..., None], np.int32([1, 12]), fed=2, **mode)
CROPS = np.float32([[0.1, 0.2, 0.8, 0.9], [0.9, -0.3, 0.2, 1.2], [0, 0, 1, 1]]), np.int32([1, 0, 1])
op("CropAndResize", IMAGE, *CROPS, [3, 5], fed=3, extrapolation_value=2.0)
op("CropAndResize", IMAGE, *CROPS, [1, 4], fed=3, method="nearest")
op("NonMaxSuppression", BOXES, SCORES, 9, fed=2, iou_threshold=0.3)
op("NonMaxSuppressionV2", BOXES, SCORES, 30, 0.4, fed=2)
op("NonMaxSuppressionV3", BOXES, SCORES, 30, 0.4, 0.1, fed=2)
op("NonMaxSuppressionV4", BOXES, SCORES, 30, 0.4, 0.1, fed=2, pad_to_max_output_size=True)
op("NonMaxSuppressionV5", BOXES, SCORES, 30, 0.4, 0.1, 0.0, fed=2)


@functools.cache
def graph_for(label, is_dynamic):
    function, arrays, dynamic_axes = CASES[label]
    return graph_of(function, specs(arrays, dynamic_axes * is_dynamic))


@pytest.mark.parametrize("label", CASES)
def test_operator(label):
    """Test with static shapes as a binary GraphDef, and with dynamic shapes as a text one."""
    function, arrays, _ = CASES[label]
    expected = function(*map(tf.constant, arrays))
    for is_dynamic in (False, True):
        graph, outputs = graph_for(label, is_dynamic)
        contents = text_format.MessageToBytes(graph) if is_dynamic else graph.SerializeToString()
        assert_runs_like(contents, outputs, lambda *_: expected, [arrays])


def test_every_operator_has_a_case():
    covered = {op_type for label in CASES for op_type in op_types_in(graph_for(label, False)[0])}
    elsewhere = ("Random", "TensorList", "TensorArray", "BatchNormWithGlobal", "NoOp")
    assert [
        op_type for op_type in CONVERTERS.keys() - covered if not op_type.startswith(elsewhere)
    ] == []
