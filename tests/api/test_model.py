"""Loading options, feeds and results."""

import numpy as np
import pytest

import emery
from emery import Dim
from tests.support.net import Net, assert_matches_onnxruntime, floats, small_integers

WEIGHTS, X = small_integers(4, 3), small_integers(2, 4)


def two_layers():
    net = Net()
    hidden = net.MatMul(net.input("x", ["batch", 4]), WEIGHTS, name="layer", out="hidden")
    proto = net.model(net.Relu(hidden, name="act", out="y"), net.Neg("x", name="flip", out="z"))
    proto.metadata_props.add(key="alphabet", value="äbc")
    return proto


@pytest.fixture(params=["native", "reference"])
def backend(request):
    return request.param


@pytest.fixture
def model(backend):
    return emery.load(two_layers(), backend=backend)


def test_inputs_outputs_metadata_and_steps():
    model, batch = emery.load(two_layers()), Dim.parse("batch")
    assert [(i.name, i.dtype, i.shape) for i in model.inputs] == [("x", np.float32, (batch, 4))]
    assert [(o.name, o.shape) for o in model.outputs] == [("y", (batch, 3)), ("z", (batch, 4))]
    assert model.metadata == {"alphabet": "äbc"}
    steps = [(step.executor, step.nodes) for step in model.steps]
    assert steps == [("native", ("layer", "act")), ("native", ("flip",))]
    assert {s.executor for s in emery.load(two_layers(), backend="reference").steps} == {"numpy"}


def test_named_and_positional_calls(model):
    results = model.run({"x": X})
    assert list(results) == ["y", "z"]
    np.testing.assert_array_equal(results["y"], np.maximum(X @ WEIGHTS, 0), strict=True)
    np.testing.assert_array_equal(model(X)[1], -X)


def test_any_tensor_can_be_an_output(model, backend):
    assert list(model.run({"x": X}, ["z"])) == ["z"]
    results = model.run({"x": X}, ["hidden", "x", "y"])
    assert list(results) == ["hidden", "x", "y"]
    np.testing.assert_array_equal(results["hidden"], X @ WEIGHTS)
    truncated = emery.load(two_layers(), outputs=["hidden"], backend=backend)
    np.testing.assert_array_equal(truncated(X), X @ WEIGHTS)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        np.asfortranarray,
        lambda x: x[::-1, ::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.tolist(),
        lambda x: x.astype(int).tolist(),
        np.ma.array,
        memoryview,
    ],
)
def test_any_layout_gives_the_result_of_a_contiguous_copy(model, transform):
    feed = transform(X)
    np.testing.assert_array_equal(model(feed)[0], model(np.array(feed, np.float32))[0])


def test_results_belong_to_the_caller(backend):
    net = Net()
    x, constant = net.input("x", [2, 4]), net.constant(X)
    y = net.Relu(x)
    names = [
        x,
        constant,
        y,
        net.Identity(y),
        net.Reshape(y, [8]),
        net.Transpose(x),
        net.Neg(constant),
    ]
    model, feed = net.load(*names, backend=backend), X.copy()
    first = model(feed)
    expected = [result.copy() for result in first]
    second = model(feed + 1)
    arrays = [feed, *first, *second]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    for result, wanted in zip(first, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
        result[...] = 99
    for result, wanted in zip(model(feed), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.run({"x": X, "xx": X}), emery.VariableNotFoundError, "'xx'; did you mean 'x'"),
        (lambda m: m.run({}), emery.VariableNotFoundError, r"missing input: 'x' \(f32\[batch, 4\]"),
        (lambda m: m.run({"x": X}, ["hiden"]), emery.VariableNotFoundError, "mean 'hidden'"),
        (lambda m: m.run(X), emery.VariableNotFoundError, "ndarray"),
        (lambda m: m(X, X), emery.VariableNotFoundError, "takes 1 inputs.*got 2"),
        (lambda m: m(X.astype(float)), emery.DtypeMismatchError, "'x' must be f32, but is f64"),
        (lambda m: m(None), emery.DtypeMismatchError, "'x' must be f32, but is NoneType"),
        (lambda m: m([["a"] * 4]), emery.DtypeMismatchError, "'x' must be f32"),
        (lambda m: m([[1, 2], [3]]), emery.DimensionMismatchError, "'x' is not an array"),
        (lambda m: m(X[0]), emery.DimensionMismatchError, r"'x'.*\[batch, 4\], but has \[4\]"),
        (lambda m: m(X.T), emery.DimensionMismatchError, r"\[4, 2\]: axis 1 must be 4"),
    ],
)
def test_a_bad_call_names_its_cause_and_leaves_the_model_usable(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)
    np.testing.assert_array_equal(model(X)[1], -X)


@pytest.mark.parametrize("item", [None, "n/a", "1.5"])
def test_an_element_that_is_not_a_number_is_named(model, item):
    with pytest.raises(emery.DtypeMismatchError, match=f"must be f32, but holds {item!r}"):
        model([[0.5, 1, item, 3]])


def test_python_numbers_must_fit_an_integer_input():
    net = Net()
    model = net.load(net.Abs(net.input("x", ["n"], np.int8)))
    assert model([-5, 127]).tolist() == [5, 127]
    for bad in ([128], [1.5], [2**70]):
        with pytest.raises(emery.DtypeMismatchError):
            model(bad)


@pytest.mark.parametrize("name", ["n", "?", -1, None])
def test_axes_named_alike_need_not_be_equal(backend, name):
    net = Net()
    model = net.load(
        net.Concat(net.input("a", [name]), net.input("b", [name]), axis=0), backend=backend
    )
    for a, b in [(2, 2), (3, 5), (0, 1), (4, 4)]:
        np.testing.assert_array_equal(model(floats(a), floats(b)), [*floats(a), *floats(b)])


def test_axis_names_that_cannot_be_equal_do_not_stop_a_model():
    net = Net()
    shorter = net.Concat(net.input("a", ["n"]), [0.0], axis=0)
    model = net.load(net.MatMul(shorter, net.input("b", ["n"])))
    assert model([1, 2], [3, 4, 5]) == 11


def test_sizes_that_an_operator_needs_equal(backend):
    net = Net()
    y = net.Add(net.input("a", ["n"]), net.input("b", ["n"]), name="sum")
    model = net.load(y, backend=backend)
    with pytest.raises(emery.DimensionMismatchError, match=r"'sum'.*3.*5.*input 'b'.*input 'a'"):
        model(floats(3), floats(5))
    assert model([1], [1, 2]).tolist() == [2, 3]


def test_facts_replace_the_files_types():
    net = Net()
    y = net.Concat(net.input("a", [1, 1]), net.input("b", None), axis=1)
    model = net.load(y, inputs={"a": "_, 2*S+1, i64", "b": "N,min(S,3),i64"})
    assert model.outputs[0].shape[1] == Dim.parse("2*S+1+min(3,S)")
    assert model([[1, 2, 3]], [[4]]).tolist() == [[1, 2, 3, 4]]
    for a, b in ([[1, 2]], [[4]]), ([[1, 2, 3]], [[4, 5]]):
        with pytest.raises(emery.DimensionMismatchError, match="must have shape"):
            model(a, b)


def test_a_symbol_repeated_in_facts_means_equal_sizes():
    net = Net()
    y = net.Concat(net.input("a", ["n"]), net.input("b", ["n"]), axis=0)
    with pytest.raises(emery.DimensionMismatchError, match=r"'b'.*N = 3 from axis 0 of input 'a'"):
        net.load(y, inputs={"a": "N", "b": "N"})(floats(3), floats(5))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"inputs": {"y": "1,4"}}, emery.VariableNotFoundError),
        ({"inputs": {"x": "1,,4"}}, emery.ModelError),
        ({"inputs": {"x": "-1,4"}}, emery.ModelError),
        ({"inputs": {"x": "f32,4"}}, emery.ModelError),
        ({"inputs": {"x": "A*B,4"}}, emery.ModelError),
        ({"inputs": {"x": (1, 4)}}, emery.ModelError),
        ({"inputs": {"x": "1,5"}}, emery.DimensionMismatchError),
        ({"inputs": {"x": "i64"}}, emery.DtypeMismatchError),
        ({"outputs": []}, emery.VariableNotFoundError),
        ({"threads": 0}, emery.BackendError),
        ({"threads": 1.5}, emery.BackendError),
        ({"backend": "gpu"}, emery.BackendError),
        ({"precision": "f8"}, emery.BackendError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error):
        emery.load(two_layers(), **options)


def test_an_initializer_that_is_also_an_input_can_be_fed(backend):
    net = Net()
    net.constant([1.0, 2.0], net.input("w", [2]))
    model = net.load(net.Add(net.input("x", [2]), net.Neg("w"), out="y"), backend=backend)
    assert [item.name for item in model.inputs] == ["x"]
    assert len(model.steps) == (1 if backend == "native" else 2)
    assert model.run({"x": [0, 0], "w": [5, 6]})["y"].tolist() == [-5, -6]
    assert model([0, 0]).tolist() == [-1, -2]


def test_a_size_that_depends_on_data_is_checked_in_native_code():
    net = Net()
    x = net.input("x", ["n"])
    kept = net.Gather(net.Neg(x), net.Squeeze(net.NonZero(net.Relu(x)), [0]))
    model = net.load(net.Add(kept, net.input("y", ["m"]), name="sum"))
    assert {step.executor for step in model.steps} == {"native"}
    assert model([1, -2, 3], [10, 20]).tolist() == [9, 17]
    assert model([-1], [10]).tolist() == []
    with pytest.raises(emery.DimensionMismatchError, match=r"'sum'.*NonZero"):
        model([1, 2, 3], [10, 20])


def test_sizes_beyond_any_memory_are_refused(backend):
    net = Net()
    x = net.input("x", ["n", 0])
    model = net.load(net.MatMul(x, net.Transpose(x)), backend=backend)
    for rows in (2**21, 2**40):
        with pytest.raises(emery.LimitError):
            model(np.empty((rows, 0), np.float32))
    assert model(np.empty((2, 0), np.float32)).tolist() == [[0, 0], [0, 0]]


def test_axes_that_broadcast_together_are_speculated_to_be_equal():
    net = Net()
    a, b = net.input("a", ["n", 4]), net.input("b", ["m", 4])
    model = net.load(net.Add(net.MatMul(a, np.eye(4, dtype=np.float32)), net.Relu(b)))
    assert [step.name for step in model.steps] == ["MatMul+Relu+Add"]
    assert [item.shape[0] for item in model.inputs] == [Dim("n"), Dim("m")]
    for n, m in [(3, 3), (1, 3), (3, 1)]:
        assert model(np.ones((n, 4), "f"), np.ones((m, 4), "f")).tolist() == [[2] * 4] * 3
    with pytest.raises(emery.DimensionMismatchError, match="Add"):
        model(floats(2, 4), floats(3, 4))


def test_sizes_that_are_speculated_to_be_positive_need_not_be():
    net = Net()
    x, y = net.input("x", ["n"]), net.input("y", ["m"])
    tail = net.Slice(x, net.Neg(net.Shape(y)), [2**62])
    shorter = net.Sub(net.Shape(y), [3])
    model = net.load(tail, net.Div(shorter, [2]), net.Mod(shorter, [2], fmod=1))
    for m, kept, quotient, rest in [(4, 4, 0, 1), (9, 6, 3, 0), (0, 6, -1, -1), (2, 2, 0, -1)]:
        results = model(floats(6), floats(m))
        assert (len(results[0]), results[1].item(), results[2].item()) == (kept, quotient, rest)


def test_sizes_whose_text_would_double_with_each_layer():
    net = Net()
    x, other = net.input("x", ["n"]), net.input("y", ["m"])
    for _ in range(25):
        x = net.Slice(net.Concat(x, other, axis=0), net.Div(net.Shape(x), [3]), net.Shape(x))
        x = net.Concat(x, other, axis=0)
    assert_matches_onnxruntime(net.model(x), {"x": floats(50), "y": floats(3)})


def test_plans_for_other_outputs_are_kept_by_last_use_whatever_the_order_of_the_names():
    net = Net()
    names = [net.input("x", [1])]
    for number in range(12):
        names.append(net.Add(names[-1], 1.0, out=f"t{number}"))
    model, feeds = net.load(names[-1], backend="reference"), {"x": [0.0]}
    assert list(model.run(feeds, ["t1", "t0"]).items()) == [("t1", 2), ("t0", 1)]
    kept = set(model._driver.specializations.values())
    for name in names[3:-1]:
        model.run(feeds, [name])
        assert list(model.run(feeds, ["t0", "t1"]).items()) == [("t0", 1), ("t1", 2)]
    assert kept < set(model._driver.specializations.values())
    assert len(model._driver.specializations) == 8


def test_feeds_that_differ_from_an_earlier_calls_only_in_layout_or_dtype():
    net = Net()
    model, x = net.load(net.Neg(net.input("x", [3, 3]))), floats(3, 3)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(3, 3)
    for feed in (x, x.T, x, x.astype(">f4"), unaligned, x[::-1], x) * 2:
        np.testing.assert_array_equal(model(feed), -feed)
    with pytest.raises(emery.DtypeMismatchError):
        model(x.view(np.int32))
