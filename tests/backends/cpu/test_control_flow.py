"""Branches and loops whose sizes depend on data, and tensors that loops update in place."""

import numpy as np
import pytest

import emery
from tests.ops.test_control_flow import branch, loop_body
from tests.support.net import Net, assert_native, checker, floats

TRUE = np.array(True)


def head(net, x, count, axis=0):
    return net.Slice(x, [0], net.Reshape(count, [1]), [axis])


def counted(net, name="count"):
    return net.input(name, [], np.int64)


def step_names(model):
    return [step.name for step in model.steps]


def test_branches_that_find_their_own_sizes():
    net = Net()
    x, count, flag = net.input("x", ["n", 5]), counted(net), net.input("flag", [], bool)
    inner = branch("c", lambda b: b.Exp(head(b, x, count, 1))), branch("d", lambda b: floats(2, 3))

    def nested(b):
        return b.If(b.Greater(count, 2), then_branch=inner[0], else_branch=inner[1])

    first = branch("a", lambda b: b.Tile(head(b, x, count), [3, 1]))
    y = net.If(flag, then_branch=first, else_branch=branch("b", nested))
    check = checker(net.model(net.Softmax(y), net.Shape(y)))
    shapes = [
        check(floats(n, 5), np.array(count), np.array(flag)).shape
        for n, count, flag in [(4, 3, True), (4, 3, False), (4, 0, True), (4, 0, False)]
    ]
    assert shapes == [(9, 5), (4, 3), (0, 5), (2, 3)]
    check(floats(900, 5), np.array(800), TRUE)


def test_a_branch_that_cannot_run_keeps_its_message():
    net = Net()
    x, flag = net.input("x", [2, 5]), net.input("flag", [], bool)
    bad = branch("a", lambda b: b.MatMul(x, floats(4, 4), name="100%lld {} %s"))
    model = net.load(net.If(flag, then_branch=bad, else_branch=branch("b", lambda b: b.Neg(x))))
    assert_native(model)
    with pytest.raises(emery.DimensionMismatchError, match=r"'100%lld \{\} %s'.* 5 and 4"):
        model(floats(2, 5), True)


def test_states_that_grow_shrink_and_swap():
    net = Net()
    x = net.input("x", ["n", 3])

    def iterate(b, _, first, second, rest):
        longer = b.Concat(b.Neg(second), first, axis=0)
        return None, longer, first, b.Slice(rest, [1], [2**62], [0]), b.Size(longer)

    results = net.Loop(counted(net), TRUE, x, x, x, body=loop_body("a", 3, iterate), outputs=4)
    check = checker(net.model(*results))
    for n, count in [(2, 0), (2, 1), (5, 12), (0, 3), (1, 2)]:
        check(floats(n, 3), np.array(count))


@pytest.mark.parametrize(("shape", "axis"), [(["n", 3], 0), ([1, "n"], 1)])
def test_a_state_is_appended_to_in_place(shape, axis):
    net = Net()
    x = net.input("x", shape)

    def iterate(b, i, history):
        last = b.Slice(history, [-1], [2**62], [axis])
        return None, b.Concat(history, b.Cos(b.Add(last, b.Cast(i, to=1))), axis=axis)

    check = checker(net.model(net.Loop(counted(net), TRUE, x, body=loop_body("a", 1, iterate))))
    for count in (0, 1, 400):
        check(floats(*(2 if size == "n" else size for size in shape)), np.array(count))
    assert not any(name == "Concat" or "next state" in name for name in step_names(check.model))


def test_scan_outputs_of_unknown_length_and_width():
    net = Net()
    x, width = net.input("x", [40, 9]), counted(net, "width")

    def iterate(b, i):
        row = b.Gather(x, i)
        return b.Less(b.Gather(row, 0), 2.0), row, b.Transpose(head(b, x, width, 1)), i

    results = net.Loop(counted(net), TRUE, body=loop_body("a", 0, iterate), outputs=3)
    check, rows = checker(net.model(*results)), np.tanh(floats(40, 9))
    for width, count in [(4, 40), (0, 3), (9, 0), (9, 1)]:
        assert len(check(rows, np.array(width), np.array(count))) == count
    rows[6, 0] = 2
    assert len(check(rows, np.array(2), np.array(2**62))) == 7


def test_a_scan_output_whose_rows_differ_is_refused():
    net = Net()
    body = loop_body("a", 0, lambda b, i: (None, head(b, floats(5), i)))
    model = net.load(net.Loop(counted(net), TRUE, body=body))
    assert_native(model)
    with pytest.raises(emery.ExecutionError, match="size 0 in one iteration and 1 in another"):
        model(2)


def test_a_scan_output_larger_than_memory_is_refused_before_the_loop_runs():
    net = Net()
    body = loop_body("a", 0, lambda b, i: (None, b.Gather(floats(1, 9), i)))
    model = net.load(net.Loop(counted(net), None, body=body))
    with pytest.raises(emery.LimitError, match="memory"):
        model(10**12)  # Its second iteration would fail in another way.
    assert [model(count).shape for count in (1, 0, -5)] == [(1, 9), (0, 9), (0, 9)]


def test_a_carried_tensor_is_scattered_into_in_place():
    net = Net()
    x = net.input("x", ["n", 4])

    def iterate(b, i, rows, other):
        place = b.Reshape(b.Add(i, 1), [1, 1])
        row = b.Tanh(b.Gather(rows, b.Reshape(i, [1])))
        # The second is read after it is scattered into, and `x` again in the next iteration.
        updated = b.Add(b.ScatterND(other, place, row, name="read"), other)
        return None, b.ScatterND(rows, place, row), b.Add(updated, b.ScatterND(gate, place, row))

    gate = net.Sigmoid(x)
    results = net.Loop(counted(net), TRUE, x, x, body=loop_body("a", 2, iterate), outputs=2)
    check = checker(net.model(*results))
    for count in (0, 1, 5):
        check(floats(6, 4), np.array(count))
    assert step_names(check.model).count("ScatterND (copy)") == 2


def test_nested_ragged_loops():
    net = Net()
    x, ends = net.input("x", ["n"]), net.input("ends", ["bags"], np.int64)

    def outer(b, bag, found):
        items = head(b, x, b.Gather(ends, bag))
        inner = loop_body("b", 0, lambda c, i: (None, c.ReduceSum(head(c, items, i), keepdims=0)))
        sums = b.Loop(b.Size(items), TRUE, body=inner)
        return None, b.Concat(found, sums, items, axis=0), b.ReduceMax(sums, keepdims=0)

    body, empty = loop_body("a", 1, outer), np.zeros(0, np.float32)
    check = checker(net.model(*net.Loop(net.Size(ends), TRUE, empty, body=body, outputs=2)))
    for listed in ([3, 0, 7, 1], [], [20] * 30):
        check(floats(20), np.array(listed, np.int64))


def test_a_body_checks_its_state_only_if_it_runs():
    net = Net()

    def iterate(b, _, state):
        return None, b.Slice(state, [1], [2**62]), b.MatMul(state, floats(3), name="dot")

    results = net.Loop(
        counted(net), TRUE, net.input("x", ["n"]), body=loop_body("a", 1, iterate), outputs=2
    )
    check = checker(net.model(*results))
    check(np.array(1), floats(3))
    check(np.array(0), floats(7))
    with pytest.raises(emery.DimensionMismatchError, match=r"'dot'.* 2 "):
        check.model(2, floats(3))


def test_a_strided_scan_output_shares_no_copy_with_steps_outside_the_loop():
    net = Net()
    x = net.input("x", [4, 6])
    used_before, used_after = net.Transpose(x), net.Transpose(net.Neg(x))

    def iterate(b, _, state):
        return None, b.Slice(state, [-1], [-99], [0], [-1]), used_before, used_after

    initial, body = net.Softmax(net.Reshape(used_before, [-1])), loop_body("a", 1, iterate)
    state, *stacks = net.Loop(counted(net), TRUE, initial, body=body, outputs=3)
    check = checker(net.model(net.Add(state, net.Reshape(used_after, [-1])), *stacks))
    for count in (0, 3):
        check(floats(4, 6), np.array(count))


def test_a_scan_output_whose_length_is_known_only_after_constant_folding():
    net = Net()
    x = net.input("x", [4, 6])

    def iterate(b, i):
        always = b.Greater(b.ReduceSum(b.Exp(floats(5000)), keepdims=0), 0.0)
        return always, b.Softmax(b.Mul(x, b.Cast(i, to=1)))

    check = checker(net.model(net.Loop(3, TRUE, body=loop_body("a", 0, iterate))))
    assert check(floats(4, 6)).shape == (3, 4, 6)


@pytest.mark.parametrize("depends_on_data", [False, True])
def test_a_branch_that_is_not_taken_needs_no_memory(depends_on_data):
    net = Net()
    x = net.input("x", ["n", 1])
    if depends_on_data:
        x = net.Compress(x, net.Less(net.Reshape(x, [-1]), 2.0), axis=0)
    pairs = branch("a", lambda b: b.MatMul(b.Softmax(b.Sub(x, b.Transpose(x))), x))
    alone = branch("b", lambda b: b.Neg(x))
    y = net.If(net.Less(net.Size(x), 100), then_branch=pairs, else_branch=alone)
    check = checker(net.model(y))
    for count in (5, 10**6, 0, 90):
        check(floats(count, 1))
