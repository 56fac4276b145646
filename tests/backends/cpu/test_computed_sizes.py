"""Views and copies whose shapes are computed from data."""

import itertools

import numpy as np
import pytest

import emery
from tests.support.net import Net, assert_close, assert_native, checker, floats

I64_MIN, I64_MAX = -(2**63), 2**63 - 1


def computed(op_type, shape, *lengths, dtype=np.int64, rest=(), **attributes):
    """A checker of one node whose parameters are fed, followed by a step that uses its sizes."""
    net = Net()
    x = net.input("x", shape)
    parameters = [net.input(f"p{i}", [length], dtype) for i, length in enumerate(lengths)]
    y = getattr(net, op_type)(x, *parameters, *rest, **attributes)
    check = checker(net.model(net.Neg(y), net.Shape(y)), thread_counts=(1,))

    def run(x, *values):
        return check(x, *(np.array(value, dtype) for value in values))

    run.model = check.model
    return run


def test_slices_of_every_start_end_and_step():
    check = computed("Slice", [2, "n"], 1, 1, 1, 1)
    ends = I64_MIN, -6, -2, 0, 3, 5, I64_MAX
    for start, end, step in itertools.product(ends, ends, (I64_MIN, -2, -1, 1, 3, I64_MAX)):
        check(floats(2, 5), [start], [end], [-1], [step])
    assert check(floats(2, 0), [0], [I64_MIN], [1], [-1]).shape == (2, 0)
    assert check(floats(2, 5), [1], [9], [0], [1]).shape == (1, 5)


def test_slices_with_constant_axes_and_steps():
    check = computed("Slice", ["n", 3, 40], 2, 2, dtype=np.int32, rest=np.int32([[2, 0], [-2, 1]]))
    x = floats(4, 3, 40)
    assert_close(check(x, [37, 1], [2, 3]), -x[1:3, :, 37:2:-2])
    assert check(x, [2, 3], [37, 1]).shape == (0, 3, 0)


@pytest.mark.parametrize(
    ("axes", "steps", "message"),
    [
        ([0, 2], [1, 1], "axis 2 is outside"),
        ([1, -1], [1, 1], "repeated"),
        ([0, 1], [1, 0], "zero"),
    ],
)
def test_bad_slices(axes, steps, message):
    with pytest.raises(emery.ExecutionError, match=message):
        computed("Slice", [2, 3], 2, 2, 2, 2).model(floats(2, 3), [0, 0], [1, 1], axes, steps)


def test_reshapes():
    check = computed("Reshape", ["n", 6], 3)
    for shape in ([4, 3, 2], [0, -1, 3], [-1, 1, 1], [2, 0, 2]):
        check(floats(4, 6), shape)
    assert check(floats(0, 6), [0, -1, 2]).shape == (0, 3, 2)
    assert check(floats(0, 6), [-1, 5, 2]).shape == (0, 5, 2)
    for shape, message in [
        ([5, 5, 1], "24 elements into a shape of 25"),
        ([5, -1, 1], "24 elements into a shape of 20"),
        ([-1, -1, 1], "only one -1"),
        ([-2, -12, 1], "-2, but must not be negative"),
        ([4, 6, 0], "axis 2 is outside"),
    ]:
        with pytest.raises(emery.ExecutionError, match=message):
            check.model(floats(4, 6), shape)
    with pytest.raises(emery.LimitError, match="too large"):
        check.model(floats(4, 6), [2**61 + 3, 8, 1])  # The product wraps to 24.


def test_a_reshape_that_allows_zero():
    check = computed("Reshape", ["n", 6], 2, allowzero=1)
    assert check(floats(0, 6), [7, 0]).shape == (7, 0)


def test_expands():
    check = computed("Expand", ["n", 1], 3)
    for n, shape in [(3, [2, 1, 17]), (3, [0, 3, 1]), (1, [1, 5, 2]), (0, [2, 1, 2])]:
        check(floats(n, 1), shape)
    with pytest.raises(emery.ExecutionError, match="size 3 does not broadcast with 2"):
        check.model(floats(3, 1), [1, 2, 1])
    with pytest.raises(emery.ExecutionError, match="must not be negative"):
        check.model(floats(3, 1), [-1, 3, 1])
    for shape in ([10**6, 1, 10**6], [2**62, 1, 2**62]):
        with pytest.raises(emery.LimitError):
            check.model(floats(3, 1), shape)
    check(floats(3, 1), [2, 3, 2])


def test_pads_and_tiles():
    pad, tile = computed("Pad", ["n", 5], 4, rest=[1.5]), computed("Tile", ["n", 5], 2)
    for pads in ([0, 0, 0, 0], [1, 20, 2, 3], [-1, 2, 0, -4], [-3, -7, 2, 4], [0, 4, 0, -7]):
        pad(floats(3, 5), pads)
    for repeats in ([1, 1], [2, 7], [0, 3]):
        tile(floats(3, 5), repeats)
    for model, values in ((pad.model, [0, -3, 0, -3]), (tile.model, [1, -1])):
        with pytest.raises(emery.ExecutionError, match="-1, but must not be negative"):
            model(floats(3, 5), values)


def test_splits():
    net = Net()
    parts = net.Split(net.input("x", [2, "n"]), net.input("p", [3], np.int64), axis=1, outputs=3)
    check = checker(net.model(*parts))
    for lengths in ([2, 3, 4], [0, 9, 0]):
        check(floats(2, 9), np.array(lengths))
    for lengths, message in ([2, 3, 5], "make up 10, not 9"), ([10, 0, -1], "negative"):
        with pytest.raises(emery.ExecutionError, match=message):
            check.model(floats(2, 9), lengths)


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32, np.float64])
def test_ranges(dtype):
    net = Net()
    check = checker(net.model(net.Range(*(net.input(name, [], dtype) for name in "abc"))), 0)
    cases = [(0, 37, 1), (5, -30, -4), (3, 3, 1), (3, 1, 2), (-30000, 30000, 7001)]
    is_float = np.dtype(dtype).kind == "f"
    cases += [(0.1, 5, 0.3)] if is_float else []
    cases += [(I64_MAX, I64_MIN, I64_MIN)] if dtype == np.int64 else []
    for case in cases:
        check(*(np.array(number, dtype) for number in case))
    with pytest.raises(emery.ExecutionError, match="step is zero"):
        check.model(0, 1, 0)
    for limit in (np.nan, np.inf) if is_float else ():
        with pytest.raises(emery.ExecutionError, match="not finite"):
            check.model(0, limit, 1)
    if dtype != np.int16:
        with pytest.raises(emery.LimitError):
            check.model(0, 10**15, 1)


def test_a_requirement_on_computed_sizes_names_their_source():
    net = Net()
    x, end = net.input("x", [6]), net.input("end", [1], np.int64)
    model = net.load(net.Add(net.Slice(x, [0], end, name="head"), floats(4), name="sum"))
    assert_native(model)
    assert_close(model(floats(6), [4]), floats(6)[:4] + floats(4))
    with pytest.raises(emery.DimensionMismatchError, match=r"'sum'.* 3 .*and 4.* at 'head'"):
        model(floats(6), [3])


def test_computed_sizes_pass_through_a_numpy_step():
    net = Net()
    x, end = net.input("x", [9, 2, 2]), net.input("end", [1], np.int64)
    head = net.Exp(net.Slice(x, [0], end))
    proto = net.model(net.Mul(net.Det(head), net.ReduceMax(head, [1, 2], keepdims=0)))
    model, reference = emery.load(proto), emery.load(proto, backend="reference")
    assert [step.name for step in model.steps if step.executor != "native"] == ["Det"]
    for count in (3, 9, 0, 1):
        assert_close(model(floats(9, 2, 2), [count]), reference(floats(9, 2, 2), [count]))


def test_a_product_whose_scratch_memory_depends_on_data():
    net = Net()
    x, end = net.input("x", [1, 2, 300, 8]), net.input("end", [1], np.int64)
    rows = net.Slice(x, [0], end, [2])
    scores = net.Softmax(net.MatMul(rows, net.Transpose(rows, perm=[0, 1, 3, 2])))
    check = checker(net.model(net.MatMul(scores, rows)))
    for count in (5, 300, 0, 77):
        check(floats(1, 2, 300, 8), np.array([count]))


def test_a_concat_whose_parts_are_written_before_and_after_a_numpy_step():
    net = Net()
    x, end = net.input("x", [40]), net.input("end", [1], np.int64)
    head = net.Slice(x, [0], end)
    model = net.load(net.Concat(net.Neg(head), net.Det(net.Unsqueeze(head, [1, 2])), axis=0))
    for count in (30, 0, 7):
        assert_close(model(floats(40), [count]), np.append(-floats(40)[:count], floats(40)[:count]))
