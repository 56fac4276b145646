"""`emery.functional`, tensors of every kind, and `emery.register_op`."""

import inspect

import numpy as np
import pytest

import emery
from emery import Dim
from emery import functional as F
from emery.base.dtypes import PRIMITIVE, dtype_named
from emery.ir.operator import Trait
from emery.ops import OPERATORS
from tests.support.net import Net, floats, onnxruntime_session, small_integers

S = Dim.parse("S")


def test_every_operator_has_a_function():
    excluded = Trait.INTERNAL | Trait.CONTROL | Trait.BOXES
    on_arrays = [
        op for op in OPERATORS.values() if not op.traits & excluded or op.name == "Identity"
    ]
    assert len(dir(F)) == len(on_arrays)
    assert {"rms_normalization", "ml_svm_classifier", "microsoft_gelu", "swiglu"} <= set(dir(F))
    assert {"neg", "matmul", "reduce_l2", "gather_nd", "not_", "is_nan", "prelu"} <= set(dir(F))
    assert F.mat_mul is F.matmul and F.argmax is F.arg_max
    assert "strides" in inspect.signature(F.conv).parameters
    assert "ConvNHWC" in OPERATORS and not hasattr(F, "conv_nhwc")


def test_conv_matches_onnxruntime():
    net, x, w = Net(), small_integers(2, 3, 7, 7), small_integers(4, 3, 3, 3)
    proto = net.model(net.Conv(net.input("x", x.shape), w, strides=[2, 1], pads=[1, 0, 1, 0]))
    (expected,) = onnxruntime_session(proto).run(None, {"x": x})
    np.testing.assert_array_equal(
        F.conv(x, w, strides=(2, 1), pads=[1, 0, 1, 0]), expected, strict=True
    )


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (lambda: F.neg(np.int8([1, -2])), np.int8([-1, 2])),
        (lambda: F.add(np.uint8([1]), 2), np.uint8([3])),
        (lambda: F.mul(0.1, np.float64([1])), np.float64([0.1])),
        (lambda: F.sub([1.5], 1), np.float32([0.5])),
        (lambda: F.clip(np.float16([-3, 9]), high=6), np.float16([-3, 6])),
        (lambda: F.where([True, False], np.int16([1, 2]), 0), np.int16([1, 0])),
        (lambda: F.reduce_sum(np.float32([[1, 2]]), axes=[1], keepdims=False), np.float32([3])),
        (lambda: F.reshape(np.float32([7]), []), np.float32(7)),
        (lambda: F.pad(np.int8([1]), [1, 0], 5), np.int8([5, 1])),
        (lambda: F.split(np.int8([1, 2, 3]), [1, 2])[1], np.int8([2, 3])),
        (lambda: F.max(np.int8([1]), np.int8([5])), np.int8([5])),
        (lambda: F.cast([1.9], to=np.uint16), np.uint16([1])),
        (lambda: F.non_zero(np.float32([0, 2])), np.int64([[1]])),
    ],
)
def test_calls_as_users_write_them(result, expected):
    np.testing.assert_array_equal(result(), expected, strict=True)


OBJECTS = {
    "strings": ["", "a", "long enough", "\0", "é", "z\0"],
    "blobs": [b"", b"\xff", b"ab\0", b"\0", b"c", b"d"],
    "dimensions": [S, Dim(3), 2 * S, S // 2, Dim(0), S + 1],
}


@pytest.mark.parametrize("kind", [*PRIMITIVE.names, *OBJECTS])
def test_data_movement_works_on_every_kind_of_tensor(kind):
    flat = (
        np.array(OBJECTS[kind], object)
        if kind in OBJECTS
        else np.arange(6).astype(dtype_named(kind))
    )
    x = flat.reshape(2, 3)
    pairs = [
        (F.concat([x, x[:1], x[:0]], axis=0), np.concatenate([x, x[:1]])),
        (F.transpose(x), x.T),
        (F.reshape(x, [-1]), flat),
        (F.slice(x, [2], [0], [1], [-1]), x[:, :0:-1]),
        (F.gather(flat, -4), flat[2:3].reshape(())),
        (F.gather_elements(x, [[2], [0]], axis=1), flat[2:4, None]),
        (F.gather_nd(x, [[1, 2]]), flat[5:]),
        (F.split(x, num_outputs=2)[1], x[1:]),
        (F.tile(x, [1, 2]), np.tile(x, (1, 2))),
        (F.expand(x, [2, 1, 1]), np.stack([x, x])),
        (F.squeeze(F.unsqueeze(x, [0])), x),
        (F.pad(flat, [1, -1], flat[5:]), np.roll(flat, 1)),
        (F.where(np.array([True, False, True]), x[0], x[1]), flat[[0, 4, 2]]),
    ]
    for result, expected in pairs:
        assert (result.dtype, result.tolist()) == (x.dtype, expected.tolist())
        assert not np.shares_memory(result, x)
    assert not F.pad(flat, [1, 0])[0]


def test_numpys_string_types_become_objects():
    parts = [np.array(["a"]), np.array(["bc"], np.dtypes.StringDType()), ["d\0"]]
    assert F.concat(parts, axis=0).tolist() == ["a", "bc", "d\0"]


def test_arithmetic_on_symbolic_dimensions():
    sizes = np.array([S, 3] * 100, object)
    assert F.neg(F.mul(F.add(sizes, 1), sizes))[:2].tolist() == [-S * S - S, -12]
    assert F.less(sizes, F.add(sizes, 1)).all()
    assert F.equal(sizes, sizes).all()


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_strings_in_a_model(backend):
    net = Net()
    labels = net.Gather(np.array(["cat", "пёс"], object), net.input("i", ["n"], np.int64))
    joined = net.Concat(net.Reshape(labels, [-1, 1]), net.input("notes", ["n", 1], object), axis=1)
    model = net.load(net.Transpose(joined), backend=backend)
    for notes in ([["x"], ["y"]], np.array([["x"], ["y"]])):
        assert model([1, 0], notes).tolist() == [["пёс", "cat"], ["x", "y"]]
    for notes in (floats(2, 1), [[1], [2]]):
        with pytest.raises(emery.DtypeMismatchError, match="'notes'"):
            model([1, 0], notes)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: F.neg(np.uint8([1])), emery.DtypeMismatchError, "^Neg: 'x' is u8"),
        (lambda: F.neg(np.array([True])), emery.DtypeMismatchError, "bool"),
        (lambda: F.neg(["a"]), emery.DtypeMismatchError, "object"),
        (lambda: F.exp(np.array([S])), emery.DtypeMismatchError, "Exp"),
        (lambda: F.less(np.array([S]), 3), emery.DtypeMismatchError, "symbolic"),
        (lambda: F.add(np.int8([1]), np.int16([1])), emery.DtypeMismatchError, "i8.*i16"),
        (lambda: F.add(np.int8([1]), 300), emery.DtypeMismatchError, "i8"),
        (lambda: F.add(np.int8([1]), 0.5), emery.DtypeMismatchError, "i8"),
        (lambda: F.concat([["a"], [b"a"]], axis=0), emery.DtypeMismatchError, "blobs and strings"),
        (lambda: F.identity([None]), emery.DtypeMismatchError, "only strings"),
        (lambda: F.identity(["a", 1]), emery.DtypeMismatchError, "only strings"),
        (
            lambda: F.concat([floats(1, 2), floats(1, 3)], axis=0),
            emery.DimensionMismatchError,
            "2 and 3",
        ),
        (lambda: F.concat([], axis=0), emery.ModelError, "missing"),
        (lambda: F.concat([floats(1)]), emery.ModelError, "'axis' is missing"),
        (lambda: F.relu(floats(1), alpha=1), emery.ModelError, "'alpha'"),
        (lambda: F.relu(floats(1), floats(1)), emery.ModelError, "2 inputs"),
        (lambda: F.gather(floats(2), [2]), emery.ExecutionError, "index 2"),
        (lambda: F.expand(floats(1), [2**50]), emery.LimitError, "memory"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.fixture
def register():
    """`emery.register_op`, with the table of operators restored after the test."""
    before = dict(OPERATORS)
    yield emery.register_op
    OPERATORS.clear()
    OPERATORS.update(before)


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_users_operator_between_native_steps(register, backend):
    def shape_rule(x, *, times):
        return x.dtype, (x.shape[0] * times,)

    @register("Stutter", shape_rule=shape_rule, domain="my.ops")
    def stutter(x, times=2, gain=1.0):
        return np.repeat(x, times) * gain

    net = Net()
    x = net.Neg(net.input("x", ["S"]))
    twice = net.Stutter(x, domain="my.ops")
    thrice = net.Stutter(x, domain="my.ops", times=3, gain=2.0)
    model = net.load(net.Abs(twice), thrice, backend=backend)
    assert [item.shape for item in model.outputs] == [(2 * S,), (3 * S,)]
    assert [result.tolist() for result in model([1])] == [[1, 1], [-2, -2, -2]]
    assert F.stutter(np.int8([4]), gain=1).tolist() == [4, 4]
    assert stutter(np.int8([4])).tolist() == [4, 4]


def test_several_outputs_with_data_dependent_sizes(register):
    def shape_rule(x):
        return [(x.dtype, [None]), (np.int64, [None])]

    register("Tally", lambda x: np.unique(x, return_counts=True), shape_rule)
    data = emery.ModelData().add_node("Tally", ["x"], ["values", "counts"])
    model = emery.load(data.add_node("Neg", ["counts"], ["debts"]), inputs={"x": "S"})
    assert [result.tolist() for result in model([5, 2, 5])] == [[2, 5], [-1, -2]]


def test_a_users_operator_overrides_a_built_in_one(register):
    register("Relu", np.cos)
    net = Net()
    assert net.load(net.Relu(net.input("x", [1])))([0]).tolist() == [1]


def test_large_tensor_attributes_tell_nodes_apart(register):
    register("Shift", lambda x, *, by: x + by.sum())
    middle = np.zeros(5000, np.float32)
    middle[2500] = 1
    data = emery.ModelData().add_node("Shift", ["x"], ["a"], by=middle)
    model = emery.load(data.add_node("Shift", ["x"], ["b"], by=middle * 2), inputs={"x": "1"})
    assert [result.tolist() for result in model([0])] == [[1], [2]]


@pytest.mark.parametrize(
    ("function", "rule", "error", "message"),
    [
        (lambda x: x[:1], None, emery.DimensionMismatchError, r"\[1\], not \[2\]"),
        (lambda x: (x, x), None, emery.ExecutionError, ""),
        (lambda x: None, None, emery.DtypeMismatchError, "None"),
        (lambda x: x.missing, None, emery.ExecutionError, "AttributeError"),
        (lambda x: np.negative(x, out=x), None, emery.ExecutionError, "read-only"),
        (lambda x, y: x, None, emery.ModelError, "'y'"),
        (lambda x: x, lambda x: x.missing, emery.ModelError, "AttributeError"),
        (lambda x: x, lambda x: (x.dtype, (-1,)), emery.ModelError, "-1"),
    ],
)
def test_a_faulty_operator_is_named(register, function, rule, error, message):
    register("Faulty", function, rule)
    net, x = Net(), floats(2)
    with pytest.raises(error, match=f"'mine'.*{message}"):
        net.load(net.Neg(net.Faulty(net.input("x", [2]), name="mine")))(x)
    np.testing.assert_array_equal(x, floats(2))
