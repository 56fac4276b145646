"""NNEF's operators, read and written, against Khronos's tools and tract."""

import nnef
import onnx
import pytest

import emery
from tests.support.net import Net, assert_close, floats, onnxruntime_session
from tests.support.nnef import run_in_tract, shapes_by_khronos, written_by_emery, written_by_tract

X = floats(2, 4, 5, 6)
VARIABLES = {"w": floats(6, 2, 3, 2), "d": floats(4, 3, 3, 2), "c": floats(1, 4), "b": floats(1, 6)}
UNARY = """
exp sin cos sinh cosh tanh atan asinh abs sign rcp neg copy floor ceil round sqr relu sigmoid
softplus elu selu gelu silu
"""
STANDARD = [
    *(f"{name}(x)" for name in UNARY.split()),
    *(f"{name}(abs(x) + 1.0)" for name in ("log", "log2", "sqrt", "rsqrt", "rsqr", "acosh")),
    *(f"{name}(tanh(x))" for name in ("tan", "asin", "acos", "atanh")),
    *(f"{name}(x, c)" for name in ("add", "sub", "mul", "div", "min", "max", "prelu")),
    *(f"select({name}(floor(x), floor(c)), x, c)" for name in ("lt", "gt", "le", "ge", "eq", "ne")),
    "select(or(and(x > 0.0, not(x > 1.0)), x < -1.0), 1.0, x) + abs(x) ^ c",
    "clamp(x, -0.5, abs(c)) + leaky_relu(x, alpha = 0.1) + softabs(x, epsilon = 0.1)",
    "add_n([x, c, x]) + constant(shape = [2], value = [1.0, 2.0])",
    "x + constant(shape = [1, 4], value = [3.0])",
    *(f"{name}_reduce(x, axes = [1, 3])" for name in ("sum", "max", "min", "mean")),
    *(f"cast<scalar>({name}_reduce(x, axes = [1]))" for name in ("argmax", "argmin")),
    *(f"select({name}_reduce(x > 0.0, axes = [0]), 1.0, 0.0)" for name in ("any", "all")),
    "softmax(x)",
    "softmax(x, axes = [1, 2])",
    "batch_normalization(x, c, abs(c), -c, c * c, epsilon = 0.1)",
    "l2_normalization(x, axes = [1]) + l1_normalization(x, axes = [2], bias = 0.5)",
    "local_response_normalization(x, size = [1, 3, 1, 1])",
    "local_contrast_normalization(x, size = [1, 1, 3, 3])",
    "matmul(x, x, transposeA = true)",
    "linear(reshape(x, shape = [-1, 4]), reshape(w, shape = [18, 4]), 1.0)",
    "reshape(x, shape = [0, -1, 2], axis_start = 1)",
    "transpose(x, axes = [1, 0])",
    "squeeze(unsqueeze(x, axes = [0, 3]), axes = [0])",
    "concat([x, -x], axis = 2)",
    "stack([x, -x], axis = 1)",
    "slice(x, axes = [1, 3], begin = [1, -4], end = [0, -1])",
    "slice(x, axes = [2], begin = [4], end = [0], stride = [-2])",
    "tile(x, repeats = [1, 2, 1, 3])",
    "gather(x, argmax_reduce(c, axes = [1]), axis = 1)",
    *(
        f"pad(x, padding = [(0, 0), (0, 0), (1, 2), (3, 0)], border = '{border}', value = 2.0)"
        for border in ("constant", "replicate", "reflect", "reflect-even")
    ),
    "conv(x, w, b, groups = 2, stride = [2, 1])",
    "conv(x, w, groups = 2, padding = [(2, 0), (1, 1)], dilation = [2, 3])",
    "conv(x, reshape(d, shape = [12, 1, 3, 2]), 0.5, groups = 0)",
    "deconv(x, d, b, groups = 2, stride = [2, 3])",
    "deconv(x, d, padding = [(1, 0), (0, 1)], stride = [2, 2], output_shape = [2, 3, 11, 11])",
    *(
        f"{name}(x, size = [1, 1, 3, 2], border = '{border}', stride = [1, 1, 2, 1])"
        for name in ("max_pool", "avg_pool", "box")
        for border in ("constant", "ignore")
    ),
    "rms_pool(x, size = [1, 2, 2, 1], padding = [(0, 0), (1, 0), (0, 0), (0, 0)])",
    "debox(x, size = [1, 1, 2, 3], stride = [1, 1, 2, 2])",
    *(
        f"{name}(x, factor = [2, 3])"
        for name in ("nearest_upsample", "nearest_downsample", "area_downsample")
    ),
    *(
        f"multilinear_upsample(x, factor = [2, 2], method = '{method}', border = '{border}')"
        for method in ("symmetric", "asymmetric")
        for border in ("replicate", "constant")
    ),
    "linear_quantize(x, min = -1.0, max = 2.0, bits = 4)",
]


def standard_model(folder, expression):
    variables = "".join(
        f"{n} = variable(shape = {list(a.shape)}, label = '{n}');\n" for n, a in VARIABLES.items()
    )
    (folder / "graph.nnef").write_text(
        "version 1.0;\n"
        "extension KHR_enable_fragment_definitions, KHR_enable_operator_expressions;\n"
        f"graph g(x) -> (y) {{\nx = external(shape = {list(X.shape)});\n"
        f"{variables}y = {expression};\n}}"
    )
    for name, array in VARIABLES.items():
        with (folder / f"{name}.dat").open("wb") as file:
            nnef.write_tensor(file, array)
    return folder


@pytest.mark.parametrize("expression", STANDARD)
def test_standard_operators_match_khronos(expression, tmp_path):
    standard_model(tmp_path, expression)
    primitive = {"max_pool", "avg_pool", "sqrt", "sqr", "rsqrt", "rsqr", "min", "max"}
    with nnef.Session(str(tmp_path), lowered=list(nnef.StandardOperations - primitive)) as session:
        (expected,) = session(X)
    assert_close(emery.load(tmp_path)(X), expected)


def unary(name, **attributes):
    return lambda net, x: getattr(net, name)(x, **attributes)


def recurrent(op_type, gates, dropped_axis=1, **attributes):
    def layer(net, x):
        directions = 2 if attributes.get("direction") == "bidirectional" else 1
        weights = (
            floats(directions, gates * 3, 6),
            floats(directions, gates * 3, 3),
            floats(directions, gates * 6),
        )
        rows = net.Gather(x, 0, axis=dropped_axis)
        return getattr(net, op_type)(rows, *weights, hidden_size=3, outputs=2, **attributes)

    return layer


PLAIN_UNARY = """
Erf HardSwish HardSigmoid LeakyRelu Elu Selu Celu Softplus Softsign Mish Round Sign Floor
Reciprocal Softmax LogSoftmax GlobalAveragePool GlobalMaxPool Flatten Transpose Identity
"""
READ_AND_WRITTEN = {
    **{name: unary(name) for name in PLAIN_UNARY.split()},
    "broadcast": lambda net, x: net.Sub(
        net.Mul(floats(6), x), net.ReduceMax(x, [0, 1], keepdims=0)
    ),
    "logic": lambda net, x: net.Where(
        net.Xor(net.Less(x, 0.5), net.Not(net.IsNaN(x))), x, net.Cast(net.Greater(x, 1.0), to=1)
    ),
    "clip": lambda net, x: net.Pow(net.Clip(x, 0.1, 1.0), 1.5),
    "prelu": lambda net, x: net.PRelu(x, floats(4, 1, 1)),
    "argmax": unary("ArgMax", axis=-2, keepdims=0),
    "norms": lambda net, x: [
        net.LayerNormalization(x, floats(6), floats(6, seed=1)),
        net.InstanceNormalization(x, floats(4), floats(4, seed=1)),
    ],
    "lrn": unary("LRN", size=3, alpha=0.5),
    "matmul": lambda net, x: [
        net.MatMul(x, floats(6, 3)),
        net.MatMul(x, floats(6)),
        net.Gemm(net.Flatten(x), floats(2, 120), floats(2), transB=1),
    ],
    "conv": lambda net, x: net.Conv(
        x, floats(6, 2, 3, 2), floats(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1]
    ),
    "same": lambda net, x: net.Conv(x, floats(3, 4, 3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
    "deconv": lambda net, x: net.ConvTranspose(
        x,
        floats(4, 3, 3, 2),
        floats(6),
        group=2,
        strides=[2, 2],
        pads=[1, 0, 0, 0],
        output_padding=[1, 0],
    ),
    "max pool": unary("MaxPool", kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 0]),
    "average": unary("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "average with padding": unary(
        "AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    ),
    "slices": lambda net, x: [
        net.Slice(x, [1, 1], [3, 6], [1, 3], [1, 2]),
        net.Slice(x, [-1], [-9], [2], [-2]),
    ],
    "split": lambda net, x: net.Concat(*net.Split(x, [1, 3], axis=1, outputs=2)[::-1], axis=1),
    "pads": lambda net, x: [
        net.Pad(x, [0, 0, 1, 0, 0, 1, 0, 2], 0.5),
        net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], mode="reflect"),
        net.Pad(x, [0, 0, 1, 0, 0, 0, 0, 2], mode="edge"),
    ],
    "repeats": lambda net, x: [
        net.Tile(x, [1, 2, 1, 1]),
        net.Expand(x, [3, 1, 1, 1, 1]),
        net.Gather(x, [[0, -1]], axis=2),
    ],
    "nearest": lambda net, x: net.Resize(x, None, [1.0, 1.0, 2.0, 3.0]),
    "linear": lambda net, x: net.Resize(x, None, [1.0, 1.0, 2.0, 2.0], mode="linear"),
}
ONLY_WRITTEN = {
    "gelu": lambda net, x: [net.Gelu(x), net.Gelu(x, approximate="tanh")],
    "ceil": lambda net, x: [
        getattr(net, op_type)(
            x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 0, 0], ceil_mode=1, **more
        )
        for op_type, more in [
            ("MaxPool", {}),
            ("AveragePool", {}),
            ("AveragePool", {"count_include_pad": 1}),
        ]
    ],
    "crop": lambda net, x: net.Pad(x, [0, -1, 1, 0, 0, 0, -2, 2]),
    "constant": lambda net, x: [net.Neg(x), net.Shape(x), net.ReduceSum(x, keepdims=0)],
}
ONLY_READ = {
    "lstm": recurrent("LSTM", 4, direction="bidirectional"),
    "gru": recurrent("GRU", 3, linear_before_reset=1),
    "gru of fixed length": recurrent("GRU", 3, 0, linear_before_reset=1, direction="bidirectional"),
    "gru reset first": recurrent("GRU", 3),
    "nonzero": lambda net, x: net.NonZero(net.Greater(x, 0.5)),
    "nms": lambda net, x: net.NonMaxSuppression(
        net.Reshape(x, [0, 30, 4]), net.Reshape(x, [0, 4, 30]), [3], [0.1], [0.5]
    ),
    "cubic": lambda net, x: net.Resize(
        x, None, [1.0, 1.0, 0.6, 2.0], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1
    ),
    "tanh gelu": unary("Gelu", approximate="tanh"),
    "sizes": lambda net, x: [
        net.ReduceMean(x),
        net.Shape(x),
        net.Range(0, net.Gather(net.Shape(x), 0), 1),
    ],
    "others": lambda net, x: [
        net.IsInf(x),
        net.ReduceProd(x, [1]),
        net.Trilu(x),
        net.CumSum(x, 2, reverse=1),
        net.ArgMin(x, select_last_index=1),
    ],
    "indices": lambda net, x: [
        *(found := net.TopK(x, [2], axis=1, outputs=2)),
        net.GatherElements(x, found[1], axis=1),
        net.ScatterElements(x, found[1], net.Neg(found[0]), axis=1),
        net.OneHot(found[1], 4, [0.0, 2.0]),
        net.Gather(floats(4, 3), found[1]),
        net.GatherND(x, [[0, 1]]),
        net.ScatterND(x, [[0, 1, 2]], floats(1, 6)),
    ],
}


def onnx_model(function, path):
    net = Net(opset=20)
    results = function(net, net.input("x", ["batch", *X.shape[1:]]))
    onnx.save(net.model(*([results] if isinstance(results, str) else results)), path)
    return path


@pytest.mark.parametrize("name", READ_AND_WRITTEN | ONLY_WRITTEN)
def test_models_written_by_emery(name, tmp_path):
    source = onnx_model((READ_AND_WRITTEN | ONLY_WRITTEN)[name], tmp_path / "m.onnx")
    expected = onnxruntime_session(source).run(None, {"x": X})
    folder = written_by_emery(source, tmp_path / "m.nnef", batch=len(X))
    assert shapes_by_khronos(folder) == [x.shape for x in expected]
    assert_close(list(emery.load(folder).run({"x": X}).values()), expected)
    assert_close(run_in_tract(folder, X), expected)


@pytest.mark.parametrize("name", READ_AND_WRITTEN | ONLY_READ)
def test_models_written_by_tract(name, tmp_path):
    source = onnx_model((READ_AND_WRITTEN | ONLY_READ)[name], tmp_path / "m.onnx")
    model = emery.load(written_by_tract(source, tmp_path / "m.nnef.tar"))
    for x in (X, X[:1]):
        expected = onnxruntime_session(source).run(None, {"x": x})
        assert_close(list(model.run({"x": x}).values()), expected)
