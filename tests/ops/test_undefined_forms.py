"""What ONNX leaves undefined runs as in onnxruntime. Where they disagree, ONNX is followed."""

import copy
import itertools

import numpy as np
import onnx
import pytest

import emery
from emery.api.model import driver_of
from tests.support.net import (
    Net,
    assert_close,
    assert_matches_onnxruntime,
    assert_native,
    floats,
    onnxruntime_session,
)
from tests.support.streams import assert_streams

f32, i32, i64 = np.float32, np.int32, np.int64
IMAGE, FILTERS, NO_INTEGERS = floats(1, 2, 7, 8), floats(2, 2, 3, 3), i64([])


def node_model(op_type, x, *constants, opset=21, **attributes):
    """A model of one node, whose first input has symbolic sizes. `[]` is an attribute too."""
    net = Net(opset)
    given = {name: item for name, item in attributes.items() if item != []}
    results = getattr(net, op_type)(net.input("x", [None] * x.ndim, x.dtype), *constants, **given)
    for name in attributes.keys() - given.keys():
        net.nodes[-1].attribute.add(name=name, type=onnx.AttributeProto.INTS)
    return net.model(*([results] if isinstance(results, str) else results))


def case(op_type, x, *constants, **attributes):
    return pytest.param(node_model(op_type, x, *constants, **attributes), x, id=op_type)


def recurrent_case(op_type, gates, states):
    weights = floats(2, 6 * gates, 5), floats(2, 6 * gates, 6), None
    initial = [floats(2, 2, 6)] * states
    attributes = {"hidden_size": 6, "direction": "bidirectional", "outputs": 1 + states}
    return case(op_type, floats(4, 2, 5), *weights, i32([3, 0]), *initial, **attributes)


@pytest.mark.parametrize(
    ("proto", "x"),
    [
        case("Conv", IMAGE, FILTERS, auto_pad="", pads=[], strides=[], dilations=[]),
        case("ConvTranspose", IMAGE, FILTERS, auto_pad="", output_padding=[], output_shape=[]),
        case("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="", strides=[]),
        case("Resize", IMAGE, None, f32([1, 1, 2, 2]), axes=[]),
        case("Squeeze", floats(1, 3, 1), axes=[], opset=11),
        case("Squeeze", floats(1, 3, 1), i64([0, -3])),
        case("Split", floats(6), split=[], outputs=2, opset=11),
        case("Split", floats(6), NO_INTEGERS, outputs=2, opset=13),
        case("SplitToSequence", floats(3, 2), i64(1), keepdims=0),
        case("ReduceSum", floats(2, 3), i64([1, -1])),
        case("ReduceL1", floats(), i64([0]), noop_with_empty_axes=1),
        case("ReduceMean", floats(2, 0), i64([1])),
        case("ReduceMean", np.zeros((2, 0), i32), i64([1])),
        case("ReduceL2", i32([[60000, 4], [2**30, 2**30]]), i64([1])),
        case("ArgMax", floats()),
        case("Pad", floats(2, 3), i64([[0, 1, 2, 1]])),
        case("Compress", floats(2, 3), floats(2, 3) > 0),
        case("RoiAlign", IMAGE, f32([[0, 0, 3, 3]]), i64([0]), mode="AVG"),
        case("Concat", floats(3, 2, 5), floats(1, 1, 0), axis=2),
        case("Concat", floats(0, 3), floats(0, 5), axis=0),
        recurrent_case("RNN", 1, 1),
        recurrent_case("GRU", 3, 1),
        recurrent_case("LSTM", 4, 2),
    ],
)
def test_as_in_onnxruntime(proto, x):
    # onnxruntime's shape inference refuses some of these, but only where it knows the rank.
    unranked = copy.deepcopy(proto)
    unranked.graph.input[0].type.tensor_type.ClearField("shape")
    expected = onnxruntime_session(unranked).run(None, {"x": x})
    for backend in ("native", "reference"):
        assert_close(list(emery.load(proto, backend=backend).run({"x": x}).values()), expected)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2, "auto_pad": "VALID"}),
        ("AveragePool", {"pads": [1, 0, 0, 0]}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"ceil_mode": 1}),
    ],
    ids=str,
)
def test_a_pooling_window_may_be_larger_than_its_input(debug_arena, op_type, attributes):
    net = Net()
    x = net.input("x", [1, 19, "h", "w"])
    results = getattr(net, op_type)(x, kernel_shape=[5, 3], strides=[3, 3], **attributes)
    proto = net.model(*([results] if isinstance(results, str) else results))
    session, model = onnxruntime_session(proto), emery.load(proto)
    for sizes in [(9, 9), (4, 9), (3, 1), (1, 7)]:
        feeds = {"x": floats(1, 19, *sizes)}
        assert_close(list(model.run(feeds).values()), session.run(None, feeds))


@pytest.mark.parametrize(
    ("op_type", "qparams", "attributes"),
    [
        ("ms_NhwcMaxPool", [], {}),
        ("ms_QLinearAveragePool", [1.0, np.uint8(0)] * 2, {}),
        ("ms_QLinearAveragePool", [1.0, np.uint8(0)] * 2, {"count_include_pad": 1}),
    ],
)
def test_so_may_that_of_a_quantized_pooling(op_type, qparams, attributes):
    x = np.arange(0, 192, 24, dtype=np.uint8).reshape(1, 2, 2, 2)
    proto = node_model(op_type, x, *qparams, kernel_shape=[3, 2], strides=[2, 2], **attributes)
    (expected,) = onnxruntime_session(proto).run(None, {"x": x})
    assert_close(emery.load(proto, backend="reference")(x), expected)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("taps", "length"), [(2, 1), (2, 11), (5, 4), (5, 11)])
def test_a_stream_may_have_an_axis_that_is_short_of_a_window(op_type, taps, length):
    net = Net()
    y = getattr(net, op_type)(
        net.input("x", [1, 2, 2, "T"]), kernel_shape=[3, taps], strides=[2, 3]
    )
    assert_streams(net.load(y, backend="reference"), {"x": floats(1, 2, 2, length) - 3})


@pytest.mark.parametrize(
    "for_long_inputs",
    [
        lambda net, x: net.MaxPool(x, kernel_shape=[8], strides=[2]),
        lambda net, x: net.Concat(x, floats(1, 1, 9), axis=1),
    ],
    ids=["MaxPool", "Concat"],
)
def test_a_branch_that_does_not_run_fails_no_shape_guard(for_long_inputs):
    net, long, short = Net(), Net(label="long"), Net(label="short")
    x = net.input("x", [1, "c", "n"])
    y = net.If(
        net.Greater(net.Shape(x, start=2), i64([8])),
        then_branch=long.graph(for_long_inputs(long, x)),
        else_branch=short.graph(short.Neg(x)),
    )
    model = net.load(y, backend="reference")
    assert_close(model(x := floats(1, 2, 3)), -x)
    assert all(key.speculative for key in driver_of(model).specializations)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_the_global_average_of_nothing_is_zero(backend):
    proto = node_model("GlobalAveragePool", x := floats(1, 2, 0))
    assert emery.load(proto, backend=backend)(x).tolist() == [[[0], [0]]]


def test_an_input_that_is_two_strides_short_of_a_window_is_an_error():
    model = emery.load(node_model("MaxPool", IMAGE, kernel_shape=[9, 1]), backend="reference")
    with pytest.raises(emery.DimensionMismatchError, match="windows that fit spatial axis 0"):
        model(IMAGE)


@pytest.mark.parametrize("is_sequence", [False, True])
def test_any_operand_of_a_concat_may_be_empty_with_other_sizes(is_sequence):
    net = Net()
    inputs = [net.input(name, [None, 2, None]) for name in "abc"]
    if is_sequence:
        proto = net.model(net.ConcatFromSequence(net.SequenceConstruct(*inputs), axis=2))
    else:
        proto = net.model(net.Neg(net.Concat(*inputs, axis=2)))
    shapes = itertools.product([(1, 2, 0), (3, 2, 0), (3, 2, 4)], repeat=3)
    all_feeds = ({n: floats(*s) for n, s in zip("abc", each, strict=True)} for each in shapes)
    model = assert_matches_onnxruntime(proto, *all_feeds)
    with pytest.raises(emery.DimensionMismatchError, match=r"sizes on axis 0 are 1 .* and 3"):
        model(floats(3, 2, 1), floats(3, 2, 0), floats(1, 2, 2))


def test_the_output_of_a_loop_of_no_iterations_can_be_concatenated():
    net, stacks = Net(), []
    x, shape = net.input("x", ["n", 6]), net.input("shape", [2], i64)
    for label in "ab":
        body = Net(label=label)
        row = body.Reshape(body.Gather(x, body.input(f"{label} index", [], i64)), shape)
        graph = body.graph(body.Identity(body.input(f"{label} condition", [], bool)), row)
        stacks.append(net.Loop(net.input(label, [], i64), np.array(True), body=graph))
    model = net.load(net.Concat(*stacks, axis=0))
    assert_native(model)
    rows = floats(3, 2, 3)
    for a, b in [(1, 2), (0, 2), (3, 0)]:
        result = model(rows.reshape(3, 6), [2, 3], a, b)
        np.testing.assert_array_equal(result, np.concatenate([rows[:a], rows[:b]]))


def test_a_general_specialization_keeps_the_kv_cache_in_place():
    net = Net()
    x, past = net.input("x", ["b", "n", 4]), net.input("past", ["b", "p", 4])
    present = net.Concat(past, x, axis=1, out="present")
    y = net.Add(net.ReduceSum(present, i64([1])), net.input("offset", ["b", 1, 4]), out="y")
    model = net.load(y, present)
    state, tokens, offset = model.state(), floats(3, 5, 4), floats(1, 1, 4)
    for empty_past in (floats(3, 0, 4), floats(1, 0, 4)):
        state.reset({"past": empty_past})
        for i in range(5):
            result = state.run({"x": tokens[:, i : i + 1], "offset": offset})["y"]
            assert_close(result, tokens[:, : i + 1].sum(1, keepdims=True) + offset)
        assert list(state._held[1].buffers) == ["past"]
        results = model.run({"x": tokens, "past": empty_past, "offset": offset})
        assert_close(results["present"], tokens)


def test_a_loop_appends_in_place_to_a_tensor_that_may_start_with_other_sizes(debug_arena):
    net, body = Net(), Net(label="body")
    x, shape = net.input("x", ["n", 6]), net.input("shape", [2], i64)
    rows = body.Reshape(body.Gather(x, body.input("index", [], i64)), shape)
    condition = body.Identity(body.input("condition", [], bool))
    graph = body.graph(condition, body.Concat(body.input("all", [None] * 2), rows, axis=0))
    count, initial = net.input("count", [], i64), net.input("initial", ["k", "d"])
    model = net.load(net.Loop(count, np.array(True), initial, body=graph))
    assert [step.name for step in model.steps].count("Concat") == 1
    x = floats(300, 6)
    for initial in (floats(0, 1), floats(0, 70), floats(5, 3)):
        expected = np.append(initial, x).reshape(-1, 3)
        assert_close(model(x, [2, 3], len(x), initial), expected)
    with pytest.raises(emery.DimensionMismatchError):
        model(x, [2, 3], len(x), floats(3, 2))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_empty_axes_cancel_in_a_reshape(backend):
    proto = node_model("Reshape", x := floats(0, 4), i64([0, -1, 2]), allowzero=1)
    assert emery.load(proto, backend=backend)(x).shape == (0, 2, 2)


def test_statistics_for_each_channel_with_spatial_0():
    x, (scale, bias, mean), variance = floats(2, 3, 4, 3), floats(3, 3), f32([1, 2, 3])
    proto = node_model("BatchNormalization", x, scale, bias, mean, variance, spatial=0, opset=8)
    expected = (x.swapaxes(1, 3) - mean) / np.sqrt(variance + f32(1e-5)) * scale + bias
    assert_close(emery.load(proto)(x), expected.swapaxes(1, 3))


ROW, WITH_NAN = f32([[[0, 1, 2, 3, 4]]]), f32([[[1, np.nan, 2]]])


# The differences that docs/onnxruntime.md lists.
@pytest.mark.parametrize(
    ("op_type", "x", "constants", "attributes", "expected"),
    [
        (
            "MaxPool",
            ROW,
            [],
            {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1},
            [[[1, 3]]],
        ),
        (
            "MaxPool",
            ROW,
            [],
            {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"},
            [[[1, 2, 3, 4, 3]]],
        ),
        ("Conv", ROW, [f32([[[1]]])], {"strides": [5], "auto_pad": "SAME_UPPER"}, [[[0]]]),
        (
            "ConvTranspose",
            ROW[..., :2],
            [f32([[[1]]])],
            {"strides": [2], "auto_pad": "SAME_UPPER"},
            [[[0, 0, 1, 0]]],
        ),
        ("Slice", ROW, [[-1], [2**63 - 1], [2], [-1]], {}, [[[]]]),
        ("Squeeze", ROW, [NO_INTEGERS], {}, ROW),
        ("NonZero", f32(1), [], {}, np.zeros((0, 1))),
        ("Resize", ROW, [None, f32([1, 1, 1.1])], {"nearest_mode": "floor"}, [[[0, 0, 1, 2, 3]]]),
        ("Resize", np.uint8([[0, 1]]), [None, f32([1, 2])], {"mode": "linear"}, [[0, 0, 1, 1]]),
        ("ReduceSum", i32([2**30, 2**30]), [], {}, [-(2**31)]),
        ("Pow", i64([3]), [i64([35])], {}, [3**35]),
        ("ReduceMax", WITH_NAN, [], {}, [[[np.nan]]]),
        ("ArgMax", WITH_NAN, [], {"axis": 2}, [[[1]]]),
        ("Clip", f32([np.inf]), [f32(0)], {}, [np.inf]),
        ("Cast", f32([300, -1]), [], {"to": onnx.TensorProto.UINT8}, [255, 0]),
    ],
)
def test_where_onnxruntime_differs(op_type, x, constants, attributes, expected):
    proto, x = node_model(op_type, x, *constants, **attributes), np.asarray(x)
    np.testing.assert_array_equal(emery.load(proto, backend="reference")(x), expected)
    (theirs,) = onnxruntime_session(proto).run(None, {"x": x})
    assert not np.array_equal(theirs, expected, equal_nan=True)
