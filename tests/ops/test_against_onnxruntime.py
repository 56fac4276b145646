"""Forms of operators that ONNX's test cases omit, with symbolic sizes and constant weights."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto

import emery
from tests.support.net import Net, assert_close, assert_native, compare_node, floats, small_integers

f32 = np.float32


def ints(*items):
    return np.array(items, np.int64)


def uniform(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(f32)


@pytest.mark.parametrize(
    ("spatial_shape", "kernel", "attributes"),
    [
        ((7,), (16,), {"strides": [8], "pads": [4, 4]}),
        ((1,), (3,), {"strides": [5]}),
        ((5, 4), (2, 2), {"strides": [2, 2]}),
        ((5, 4), (3, 3), {"strides": [2, 3], "pads": [1, 0, 1, 2], "output_padding": [1, 2]}),
        (
            (5, 4),
            (3, 2),
            {"strides": [2, 1], "dilations": [3, 2], "group": 2, "pads": [5, 1, 0, 1]},
        ),
        ((5, 4), (3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((5, 4), (3, 4), {"strides": [2, 3], "auto_pad": "SAME_LOWER", "group": 4}),
        ((5, 4), (3, 3), {"strides": [2, 2], "output_shape": [10, 8]}),
        ((3, 2, 3), (2, 3, 1), {"strides": [2, 1, 2], "pads": [0, 1, 0, 1, 1, 0]}),
    ],
)
def test_conv_transpose(spatial_shape, kernel, attributes):
    out_channels = 3 * attributes.get("group", 1)
    inputs = floats(2, 4, *spatial_shape), floats(4, 3, *kernel), floats(out_channels)
    assert_native(compare_node("ConvTranspose", *inputs, **attributes))


COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "attributes",
    [
        *(
            {"nearest_mode": m}
            for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        {"mode": "linear"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "cubic", "antialias": 1},
    ],
    ids=str,
)
def test_resize(coordinates, attributes):
    x, attributes = (
        floats(2, 3, 10, 7),
        attributes | {"coordinate_transformation_mode": coordinates},
    )
    assert_native(compare_node("Resize", x, None, f32([1, 1, 0.7, 2]), **attributes))
    compare_node("Resize", x, None, None, ints(2, 3, 23, 3), **attributes)


@pytest.mark.parametrize(("op_type", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_of_old_opsets(op_type, opset, mode):
    for scales in ([1, 1, 2, 1.5], [1, 1, 0.6, 0.5])[: opset - 8]:
        compare_node(op_type, floats(1, 2, 5, 6), f32(scales), opset=opset, mode=mode)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        ("RNN", 1, {"clip": 0.7}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 1.5}),
    ],
)
@pytest.mark.parametrize("hidden_size", [5, 40])
def test_recurrent_layers(op_type, gates, attributes, direction, hidden_size):
    directions, is_lstm = 1 + (direction == "bidirectional"), op_type == "LSTM"
    weights = (
        floats(directions, gates * hidden_size, 6) / 3,
        floats(directions, gates * hidden_size, hidden_size) / 6,
    )
    options = {
        "outputs": 2 + is_lstm,
        "hidden_size": hidden_size,
        "direction": direction,
        **attributes,
    }
    compare_node(op_type, floats(7, 3, 6), *weights, **options)
    rest = [
        floats(directions, 2 * gates * hidden_size),
        np.int32([7, 2, 4]),
        floats(directions, 3, hidden_size),
    ]
    rest += (
        [floats(directions, 3, hidden_size, seed=1), floats(directions, 3 * hidden_size)]
        if is_lstm
        else []
    )
    compare_node(op_type, floats(7, 3, 6), *weights, *rest, **options)


def test_recurrent_layers_with_other_activations():
    names = {"activations": ["HardSigmoid", "LeakyRelu", "Softsign"]}
    numbers = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    inputs = floats(4, 2, 3), floats(1, 20, 3), floats(1, 20, 5) / 3
    compare_node("LSTM", *inputs, hidden_size=5, outputs=3, **names, **numbers)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(3, 1, 2, 4), (3, 5, 4, 2)]),
        ("ab,cd->cabd", [(2, 3), (4, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iji,jb->b", [(3, 2, 3), (2, 4)]),
        ("abc,abc->", [(2, 3, 4), (2, 3, 4)]),
        ("bA", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes):
    xs = [floats(*shape, seed=i) for i, shape in enumerate(shapes)]
    net = Net()
    names = [net.input(f"x{i}", [None] * x.ndim) for i, x in enumerate(xs)]
    model = net.load(net.Einsum(*names, equation=equation))
    assert_native(model)
    assert_close(model(*xs), np.asarray(np.einsum(equation, *xs)))


BOXES = np.concatenate([corner := uniform(0, 8, 2, 60, 2), corner + uniform(1, 6, 2, 60, 1)], -1)
ROIS = f32([[0, 1, 1, 7, 9], [1, -3, 2, 30, 4.5], [1, 5, 5, 5, 5], [0, 40, 40, 50, 50]])
U8_IMAGE = np.random.default_rng(0).integers(0, 256, (2, 4, 6, 6), np.uint8)
WORDS = np.array([["a b", ",", "é,x,,y"]], object)

CASES = {
    "nms": (
        "NonMaxSuppression",
        [BOXES, uniform(0, 1, 2, 3, 60), ints(9), f32([0.3]), f32([0.4])],
        {"fed": 2},
    ),
    "roi pool": (
        "MaxRoiPool",
        [floats(2, 3, 12, 14), ROIS],
        {"pooled_shape": [3, 2], "spatial_scale": 0.75},
    ),
    **{
        f"roi align {opset} {mode} {samples}": (
            "RoiAlign",
            [floats(2, 3, 12, 14), ROIS[:, 1:], ints(0, 1, 1, 0)],
            {
                "opset": opset,
                "mode": mode,
                "sampling_ratio": samples,
                "output_height": 3,
                "output_width": 2,
            },
        )
        for opset, mode, samples in [(10, "avg", 0), (16, "avg", 2), (16, "avg", 0), (16, "max", 1)]
    },
    **{
        f"grid sample {mode} {padding} {corners}": (
            "GridSample",
            [floats(2, 3, 5, 6), uniform(-2.5, 2.5, 2, 4, 3, 2)],
            {"mode": mode, "padding_mode": padding, "align_corners": corners, "fed": 2},
        )
        for mode, padding, corners in itertools.product(
            ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
        )
    },
    "top k of ties": ("TopK", [small_integers(3, 50), ints(7)], {"outputs": 2}),
    "smallest k": (
        "TopK",
        [small_integers(50, 2, dtype=np.int64), ints(30)],
        {"outputs": 2, "largest": 0, "axis": 0},
    ),
    "pool indices": (
        "MaxPool",
        [small_integers(2, 3, 6, 7)],
        {
            "outputs": 2,
            "kernel_shape": [3, 2],
            "strides": [2, 2],
            "pads": [1, 0, 1, 1],
            "storage_order": 1,
        },
    ),
    "lp pool": ("LpPool", [floats(1, 2, 7, 7)], {"kernel_shape": [2, 3], "p": 3, "pads": [1] * 4}),
    "depth to space": ("DepthToSpace", [floats(2, 18, 2, 3)], {"blocksize": 3, "mode": "CRD"}),
    "space to depth": ("SpaceToDepth", [floats(2, 3, 4, 6)], {"blocksize": 2}),
    "old hardmax": ("Hardmax", [floats(2, 3, 4)], {"opset": 11}),
    "group norm": (
        "GroupNormalization",
        [floats(2, 6, 5), floats(6), floats(6, seed=1)],
        {"num_groups": 3},
    ),
    "rms norm": ("SimplifiedLayerNormalization", [floats(2, 3, 8), floats(8)], {"opset": 14}),
    "batch norm per position": (
        "BatchNormalization",
        [floats(2, 3, 4), *(uniform(0.5, n, 3, 4) for n in (1, 2, 3, 4))],
        {"opset": 7, "spatial": 0},
    ),
    "crop": ("CenterCropPad", [floats(7, 4, 3), ints(4, 9)], {"axes": [0, 1]}),
    "one hot": ("OneHot", [ints([0, -1], [5, 2]), ints(3), f32([2, 7])], {"axis": 1}),
    "trilu": ("Trilu", [floats(2, 4, 5), np.int64(-1)], {"upper": 0}),
    "stft": ("STFT", [floats(2, 100, 1), np.int64(7), uniform(0, 1, 16), np.int64(16)], {}),
    "old dft": ("DFT", [floats(2, 6, 5, 2), np.int64(8)], {"opset": 17}),
    "integer conv": (
        "ConvInteger",
        [U8_IMAGE, U8_IMAGE.reshape(4, 2, 6, 6)[..., :3, :2], np.uint8(9), np.uint8(130)],
        {"group": 2, "pads": [1] * 4},
    ),
    "quantize": (
        "QuantizeLinear",
        [floats(3, 4) * 99, f32([0.5, 1, 2, 3]), np.int8([1, -9, 0, 4])],
        {},
    ),
    "dequantize": ("DequantizeLinear", [U8_IMAGE, f32([0.5, 3]), np.uint8([1, 200])], {"axis": 0}),
    "split": ("StringSplit", [WORDS], {"outputs": 2, "delimiter": ","}),
    "numbers as text": (
        "Cast",
        [f32([1, -0.25, np.inf, np.nan, 1234.5])],
        {"to": TensorProto.STRING},
    ),
    "text as integers": (
        "Cast",
        [np.array(["-9007199254740993", "7"], object)],
        {"to": TensorProto.INT64},
    ),
    "text as floats": (
        "Cast",
        [np.array(["1e-3", "-INF", "nan"], object)],
        {"to": TensorProto.FLOAT},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_other_operators(case):
    op_type, inputs, options = CASES[case]
    compare_node(op_type, *inputs, **options)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_int8_matmul_does_not_saturate(target, backend):
    net = Net()
    product = net.MatMulInteger(net.input("a", [1, 2], np.uint8), np.int8([[127], [127]]))
    assert net.load(product, backend=backend)(np.uint8([[255, 255]])).tolist() == [[64770]]


def test_every_gguf_format_matches_onnxs_own_decoder():
    from onnx.reference import ReferenceEvaluator

    from emery.ops.gguf import FORMATS

    for name, layout in FORMATS.items():
        packed = np.random.default_rng(0).integers(0, 256, 40 * sum(layout.field_bytes), np.uint8)
        net = Net(29)
        x = net.input("x", packed.shape, np.uint8)
        proto = net.model(net.DequantizePacked(x, format=name, shape=[20, 2 * layout.block_size]))
        with np.errstate(all="ignore"):
            (expected,) = ReferenceEvaluator(proto).run(None, {"x": packed})
        np.testing.assert_array_equal(emery.load(proto)(packed), expected, name)


def test_gradient_matches_finite_differences():
    net, shapes = Net(), {"x": (4, 3), "w": (5, 3), "b": (5,)}
    x, w, b = (net.input(name, shape, np.float64) for name, shape in shapes.items())
    hidden = net.Tanh(net.Gemm(x, w, b, transB=1, alpha=0.5))
    log_prob = net.LogSoftmax(net.Div(net.MatMul(hidden, w), net.Exp(net.Sin(x))))
    loss = net.ReduceMean(net.Mul(net.Transpose(log_prob), net.Reshape(x, [3, 4])), keepdims=0)
    gradients = net.training_Gradient(w, b, x, xs=[w, b], zs=[x], y=loss, outputs=2)
    feeds = {name: floats(*shape).astype(float) for name, shape in shapes.items()}
    model = net.load(loss, *gradients)
    value, *found = model.run(feeds).values()
    for name, gradient in zip("wb", found, strict=True):
        delta = 1e-7 * floats(*shapes[name], seed=1)
        change = model.run(feeds | {name: feeds[name] + delta})[loss] - value
        assert change == pytest.approx((gradient * delta).sum(), rel=1e-4)
