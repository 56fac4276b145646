"""If, Loop and Scan, functions, sequences, and ranks that are known only at run time."""

import signal
import threading

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import emery
from tests.support.net import Net, assert_close, assert_matches_onnxruntime, assert_native, floats

backends = pytest.mark.parametrize("backend", ["native", "reference"])


def branch(label, build):
    """Make an If branch whose output is `build(net)`."""
    net = Net(label=label)
    return net.graph(net.Identity(build(net)))


def loop_body(label, carried, build):
    """Make a Loop body with `carried` loop-carried values.

    `build(net, iteration, *state)` returns the condition or None, the new state, and the scan
    outputs.
    """
    net = Net(label=label)
    iteration, condition_in = net.input(f"{label}i", [], np.int64), net.input(f"{label}c", [], bool)
    state = [net.input(f"{label}s{i}", None) for i in range(carried)]
    condition, *rest = build(net, iteration, *state)
    return net.graph(*map(net.Identity, [condition or condition_in, *rest]))


def with_both_flags(**feeds):
    """Return the feeds twice, with the input `flag` true and false."""
    return [feeds | {"flag": np.array(flag)} for flag in (True, False)]


def test_branches_are_compiled_with_the_weights_that_they_capture():
    net = Net()
    x, flag = net.input("x", ["n", 8]), net.input("flag", [], bool)
    weights, gate = net.Transpose(floats(200, 8)), net.Sigmoid(x)
    chosen = net.If(
        flag,
        then_branch=branch("a", lambda b: b.Relu(b.MatMul(x, weights, name="product"))),
        else_branch=branch("b", lambda b: b.Concat(gate, gate, axis=0)),
    )
    proto = net.model(net.Neg(chosen), net.Mul(x, gate))
    model = assert_matches_onnxruntime(
        proto, *with_both_flags(x=floats(3, 8)), *with_both_flags(x=floats(0, 8))
    )
    assert_native(model)
    assert any(step.name == "MatMul+Relu" and "product" in step.nodes for step in model.steps)


def test_branches_of_one_shape_never_leave_native_code():
    net = Net()
    x, flag = net.input("x", ["n", 8]), net.input("flag", [], bool)
    matmul = branch("a", lambda b: b.Relu(b.MatMul(x, floats(8, 8))))
    chosen = net.If(flag, then_branch=matmul, else_branch=branch("b", lambda b: b.Neg(x)))
    assert_native(
        assert_matches_onnxruntime(net.model(net.Exp(chosen)), *with_both_flags(x=floats(3, 8)))
    )


def test_a_native_loop_that_swaps_its_states():
    net = Net()
    x, trip_count = net.input("x", ["n", 4]), net.input("trip_count", [], np.int64)
    outer = net.Sigmoid(x)

    def iterate(body, iteration, first, second):
        mixed = body.Tanh(body.MatMul(body.Add(first, outer), floats(4, 4)))
        return body.Less(iteration, 5), second, body.Softmax(mixed)

    results = net.Loop(
        trip_count, np.array(True), x, net.Neg(x), body=loop_body("a", 2, iterate), outputs=2
    )
    feeds = (
        {"x": floats(3, 4), "trip_count": np.array(trip_count)} for trip_count in (0, 1, 2, 99)
    )
    assert_native(assert_matches_onnxruntime(net.model(*results), *feeds))


@pytest.fixture
def sigint_raises():
    """Make SIGINT raise KeyboardInterrupt. A shell's background job starts with it ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_a_signal_stops_an_endless_native_loop(sigint_raises):
    net = Net()
    body = loop_body("a", 1, lambda b, _, state: (None, b.Neg(state)))
    model = net.load(net.Loop(net.input("trip_count", [], np.int64), None, floats(2), body=body))
    assert_native(model)
    threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(2**62)
    assert_close(model(3), -floats(2))


def test_a_known_condition_leaves_no_branch():
    net = Net()
    x = net.input("x", ["n", 3])
    is_narrow = net.Equal(net.Gather(net.Shape(x), 1), 1)
    squeezed, kept = branch("a", lambda b: b.Squeeze(x, [1])), branch("b", lambda b: b.Abs(x))
    model = net.load(net.If(is_narrow, then_branch=squeezed, else_branch=kept))
    assert [step.name for step in model.steps] == ["Abs"]


def test_branches_of_different_ranks():
    net = Net()
    x = net.input("x", ["n", "m"])
    is_narrow = net.Equal(net.Gather(net.Shape(x), 1), 1)
    squeezed, kept = branch("a", lambda b: b.Squeeze(x, [1])), branch("b", lambda b: x)
    y = net.If(is_narrow, then_branch=squeezed, else_branch=kept)
    proto = net.model(net.Softmax(net.Mul(y, net.ReduceSum(x, keepdims=0)), axis=0), net.Shape(y))
    assert_matches_onnxruntime(proto, *({"x": floats(4, m)} for m in (1, 3, 1, 2)))


@backends
@pytest.mark.parametrize("width", [5, "m"])
def test_a_branch_with_mismatched_sizes_fails_only_if_taken(backend, width):
    net = Net()
    x, flag = net.input("x", [2, width]), net.input("flag", [], bool)
    matmul = branch("a", lambda b: b.MatMul(x, floats(4, 4), name="narrow"))
    model = net.load(
        net.If(flag, then_branch=matmul, else_branch=branch("b", lambda b: x)), backend=backend
    )
    with pytest.raises(emery.DimensionMismatchError, match="narrow"):
        model(floats(2, 5), True)
    assert_close(model(floats(2, 5), False), floats(2, 5))


def test_a_loop_with_a_growing_state_and_an_early_exit():
    net = Net()
    x, trip_count = net.input("x", ["n", 4]), net.input("trip_count", [], np.int64)

    def iterate(body, iteration, total, history):
        total = body.Tanh(body.Add(body.MatMul(total, floats(4, 4)), x))
        history = body.Concat(history, total, axis=0)
        return body.Less(iteration, 5), total, history, body.ReduceSum(total, [1], keepdims=0)

    results = net.Loop(trip_count, np.array(True), x, x, body=loop_body("a", 2, iterate), outputs=3)
    feeds = [
        {"x": floats(n, 4), "trip_count": np.array(trip_count)}
        for n, trip_count in [(2, 3), (1, 99), (3, 1)]
    ]
    model = assert_matches_onnxruntime(net.model(*results), *feeds)
    assert model.outputs[0].shape == (emery.Dim("n"), 4)
    assert [result.shape for result in model(floats(2, 4), 0)] == [(2, 4), (2, 4), (0, 2)]


def test_nested_loops_capture_from_every_outer_scope():
    net = Net()
    x = net.input("x", ["n"])

    def outer(body, row, total):
        def inner(deepest, column, part):
            factor = deepest.Cast(deepest.Add(row, column), to=TensorProto.FLOAT)
            return None, deepest.Add(part, deepest.Mul(x, factor))

        return None, body.Loop(row, np.array(True), total, body=loop_body("b", 1, inner)), total

    results = net.Loop(np.int64(4), np.array(True), x, body=loop_body("a", 1, outer), outputs=2)
    model = assert_matches_onnxruntime(net.model(*results), {"x": floats(3)})
    assert model.outputs[1].shape == (4, emery.Dim("n"))


def test_a_loop_whose_state_changes_rank():
    net = Net()
    body = loop_body("a", 1, lambda b, _, state: (None, b.Unsqueeze(b.Neg(state), [0])))
    result = net.Loop(net.input("trip_count", [], np.int64), None, floats(2), body=body)
    model = net.load(net.Abs(result))
    for trip_count in (0, 3):
        assert_close(model(trip_count), np.abs(floats(2)).reshape(*[1] * trip_count, 2))


@pytest.mark.parametrize("reverse", [0, 1])
def test_scan_along_any_axis(reverse):
    net, body = Net(), Net(label="a")
    state, row = body.input("state", None), body.input("row", None)
    total = body.Add(state, row)
    results = net.Scan(
        floats(2),
        net.input("x", [2, "time"]),
        body=body.graph(total, body.Mul(total, row)),
        num_scan_inputs=1,
        outputs=2,
        **{f"scan_{side}_axes": [-1] for side in ("input", "output")},
        scan_input_directions=[reverse],
        scan_output_directions=[1],
    )
    assert_matches_onnxruntime(net.model(*results), {"x": floats(2, 5)}, {"x": floats(2, 1)})


def test_scan_of_opset_8_with_lengths():
    net, body = Net(8), Net(8, label="a")
    total = body.Add(body.input("state", [2]), body.input("row", [2]))
    graph = body.graph(total, body.Neg(total))
    inputs = np.int64([3, 1]), floats(2, 2), net.input("x", [2, 4, 2])
    results = net.Scan(*inputs, body=graph, num_scan_inputs=1, directions=[1], outputs=2)
    assert_matches_onnxruntime(net.model(*results), {"x": floats(2, 4, 2)})


@pytest.mark.parametrize("missing", [1, 2])
def test_scan_of_opset_8_needs_its_state_and_scan_inputs(missing):
    net, body = Net(8), Net(8, label="a")
    graph = body.graph(body.Add(body.input("state", [2]), body.input("row", [2])))
    inputs = [None, floats(2, 2), net.input("x", [2, 4, 2])]
    inputs[missing] = None
    proto = net.model(net.Scan(*inputs, body=graph, num_scan_inputs=1))
    with pytest.raises(emery.ModelError, match=f"input {missing} is missing"):
        emery.load(proto)


@backends
def test_an_error_in_a_body_names_its_node_and_leaves_the_model_usable(backend):
    net = Net()
    body = loop_body("a", 0, lambda b, i: (None, b.Gather(floats(3), i, name="lookup")))
    model = net.load(
        net.Loop(net.input("trip_count", [], np.int64), None, body=body), backend=backend
    )
    with pytest.raises(emery.ExecutionError, match=r"lookup.*index 3"):
        model(4)
    assert_close(model(3), floats(3))


def test_ranks_that_depend_on_sizes():
    net = Net()
    x, shape = net.input("x", ["n", 1, "m"]), net.input("shape", ["rank"], np.int64)
    squeezed, reshaped = net.Exp(net.Squeeze(x)), net.Transpose(net.Reshape(x, shape))
    cases = [((1, 1, 6), [2, 3]), ((2, 1, 3), [6]), ((1, 1, 1), [1, 1, 1])]
    feeds = [{"x": floats(*sizes), "shape": np.array(new)} for sizes, new in cases]
    model = assert_matches_onnxruntime(net.model(squeezed, reshaped), *feeds)
    assert model.outputs[0].shape is None


def test_an_input_without_a_shape_accepts_any_rank():
    net = Net()
    proto = net.model(net.MatMul(net.input("x", None), floats(3, 2)))
    model = assert_matches_onnxruntime(proto, {"x": floats(3)}, {"x": floats(4, 5, 3)})
    assert (model.inputs[0].dtype, model.inputs[0].shape) == (np.float32, None)
    assert model.bind({"x": (7, 3)}).get_variable_dims(model.outputs[0].name) == (7, 2)
    with pytest.raises(emery.DimensionMismatchError, match="MatMul"):
        model(floats(2, 4))


def test_a_sequence_whose_items_are_known_costs_no_step():
    net = Net()
    parts = net.SplitToSequence(net.input("x", ["n", 6]), np.int64(2), axis=1)
    more = net.SequenceInsert(parts, net.Neg(net.SequenceAt(parts, -1)), 0)
    model = assert_matches_onnxruntime(
        net.model(net.ConcatFromSequence(more, axis=1, new_axis=1)), {"x": floats(3, 6)}
    )
    assert all(step.executor == "native" for step in model.steps)


@backends
def test_sequences_and_optionals_as_feeds_and_results(backend):
    net = Net()
    tensors = helper.make_sequence_type_proto(
        helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    )
    net.inputs += [
        helper.make_value_info("items", tensors),
        helper.make_value_info("maybe", helper.make_optional_type_proto(tensors)),
    ]
    outputs = net.SequenceErase("items", 0), net.SequenceAt("items", 1), net.Identity("maybe")
    model, items = net.load(*outputs, backend=backend), [floats(2), floats(3, 1)]
    assert [item.kind for item in model.inputs] == ["sequence", "optional"]
    rest, second, nothing = model.run({"items": items}).values()
    assert_close([rest, second, model(items, items)[2]], [items[1:], items[1], items])
    assert nothing is None
    assert not any(np.shares_memory(a, b) for a, b in [(rest[0], items[1]), (second, items[1])])
    with pytest.raises(emery.ExecutionError, match="position 1 is outside a sequence of 1"):
        model(items[:1], None)
    with pytest.raises(emery.DtypeMismatchError, match=r"items\[0\].*must be f32"):
        model([np.int64([1])], None)
    with pytest.raises(emery.DtypeMismatchError, match=r"is a sequence of f32.*must be a tensor"):
        net.load(net.Neg("items"))


def function(name, build, opset=21, **options):
    """Make an ONNX function of the inputs `a` and `b`, in the domain `local`."""
    body = Net(opset, label=name)
    result = build(body)
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in body.initializers]
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function(
        "local", name, ["a", "b"], [result], constants + body.nodes, imports, **options
    )


def test_functions_with_attributes_defaults_and_omitted_inputs():
    def leaky(body):
        result = body.LeakyRelu(body.Clip("a", None, "b"))
        body.nodes[-1].attribute.append(
            helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT)
        )
        return result

    net = Net()
    net.functions = [
        function("Leaky", leaky, attribute_protos=[helper.make_attribute("alpha", 0.5)]),
        function("Twice", lambda b: b.local_Leaky(b.local_Leaky("a"), "b", alpha=0.25)),
        function("Old", lambda b: b.Softmax("a"), opset=11),
    ]
    x = net.input("x", [1, 2, 2])
    model = net.load(net.local_Twice(x, 1.0, name="call"), net.local_Old(net.Sub(x, x)))
    twice, old = model(np.float32([[[-8, 0.5], [3, -16]]]))
    assert (twice.ravel().tolist(), old.ravel().tolist()) == ([-1, 0.5, 1, -2], [0.25] * 4)
    assert "call" in model.steps[0].nodes


def test_recursive_and_exponentially_large_functions_are_refused():
    net = Net()
    result = net.local_F40(net.input("x", [1]))
    net.functions = [function("F40", lambda b: b.local_F40("a"))]
    with pytest.raises(emery.ModelError, match="cycle through the function 'F40'"):
        net.load(result)

    def twice(name):
        return lambda body: getattr(body, name)(getattr(body, name)("a"))

    net.functions = [function(f"F{n + 1}", twice(f"local_F{n}" if n else "Neg")) for n in range(40)]
    with pytest.raises(emery.LimitError, match="nodes"):
        net.load(result)


def test_missing_operators_are_found_in_bodies_and_functions():
    net = Net()
    net.functions = [function("F", lambda b: b.Wobble("a"))]
    x, flag = net.input("x", [1]), net.input("flag", [], bool)
    odd, called = branch("a", lambda b: b.ms_Jiggle(x)), branch("b", lambda b: b.local_F(x))
    with pytest.raises(emery.UnsupportedOperatorError, match=r"(?s)com.microsoft.Jiggle.*Wobble"):
        net.load(net.If(flag, then_branch=odd, else_branch=called))
