"""Gathers and scatters, and the operators that are lowered to them."""

import numpy as np
import pytest

import emery
from tests.support.net import Net, checker, floats, small_integers


def integers(limit, *shape, seed=0):
    """Seeded indices into an axis, which repeat and may be negative."""
    return np.random.default_rng([seed, *shape]).integers(-limit, limit, shape)


def inputs(net, *types):
    """Add an input for each pair of a shape and a dtype."""
    return [net.input(f"x{i}", *item) for i, item in enumerate(types)]


def step_names(check):
    return [step.name for step in check.model.steps]


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_rows_are_scattered_in_order_whatever_the_threads(reduction):
    net = Net()
    x, column, updates = inputs(net, (["n", "w"],), (["e", 1], np.int64), (["e", "w"],))
    indices = net.Expand(column, net.Shape(updates))
    check = checker(net.model(net.ScatterElements(x, indices, updates, reduction=reduction)), 0)
    for rows, count, width in [(3, 0, 5), (1, 4, 1), (4, 9, 15), (5, 9, 17), (200, 900, 133)]:
        table, values = floats(rows, width), floats(count, width, seed=1)
        table[0, 0], values[2:3, -1], values[3:4, 0] = np.nan, np.nan, np.inf
        check(table, integers(rows, count, 1), values)


@pytest.mark.parametrize(("axis", "reduction"), [(0, "add"), (1, "none"), (-1, "max")])
def test_elements_are_scattered_into_a_larger_table(axis, reduction):
    net = Net()
    names = inputs(net, ([9, 40, 70],), (["a", "b", "c"], np.int32), (["a", "b", "c"],))
    check = checker(net.model(net.ScatterElements(*names, axis=axis, reduction=reduction)), 0)
    for shape in [(0, 2, 2), (2, 0, 2), (2, 2, 0), (1, 1, 1), (8, 39, 67)]:
        indices = integers((9, 40, 70)[axis], *shape).astype(np.int32)
        check(floats(9, 40, 70), indices, floats(*shape))


@pytest.mark.parametrize(
    ("dtype", "reduction", "depth"),
    [
        (np.bool_, "add", 1),
        (np.bool_, "mul", 2),
        (np.bool_, "min", 1),
        (np.uint8, "max", 1),
        (np.int8, "mul", 0),
        (np.int64, "min", 3),
        (np.float64, "add", 2),
        (np.float16, "add", 1),
        (np.float32, "mean", 1),
    ],
)
def test_scatter_by_tuples(dtype, reduction, depth):
    net, shape = Net(), (5, 5, 6)
    updates = small_integers(2, 3, *shape[depth:], dtype=dtype)
    names = inputs(net, (shape, dtype), ([2, 3, depth], np.int64), (updates.shape, dtype))
    check = checker(net.model(net.ScatterND(*names, reduction=reduction)), 0)
    check(small_integers(*shape, dtype=dtype), integers(5, 2, 3, depth), updates)


def test_a_mean_counts_the_original_element():
    net = Net()
    model = net.load(net.ScatterElements(net.input("x", [2]), [0, 0], [2.0, 6.0], reduction="mean"))
    assert model(np.float32([1, 5])).tolist() == [3, 5]


@pytest.mark.parametrize("is_expanded", [True, False])
def test_constant_indices(is_expanded):
    net, indices = Net(), np.repeat(integers(4, 7, 1), 20, 1)
    indices[-1, -1] ^= not is_expanded
    x, updates = inputs(net, ([4, 20],), ([7, 20],))
    scattered = net.ScatterElements(x, indices, updates, reduction="add")
    check = checker(net.model(net.GatherElements(scattered, indices)), 0)
    check(floats(4, 20), floats(7, 20))


@pytest.mark.parametrize("kind", ["ScatterElements", "ScatterND"])
def test_gathered_rows_are_scattered_in_one_step(kind):
    net = Net()
    x, rows, column, weights = inputs(
        net, (["n", 70],), (["e"], np.int64), (["e", 1], np.int64), (["e", 1],)
    )
    x = net.Neg(x)  # A temporary could be updated in place, but the Gather reads this one.
    messages, targets = net.Gather(x, rows), column
    if kind == "ScatterND":
        messages = net.Mul(weights, messages)
    else:
        targets = net.Expand(column, net.Shape(messages))
    check = checker(net.model(getattr(net, kind)(x, targets, messages, reduction="add")), 0)
    assert step_names(check)[-1] == "ScatterGathered"
    for nodes, edges in [(1, 0), (1, 1), (50, 900)]:
        feeds = floats(nodes, 70), integers(nodes, edges), integers(nodes, edges, 1)
        check(*feeds, floats(edges, 1))
    for source, target in [(2, 0), (0, -3)]:
        with pytest.raises(emery.ExecutionError, match=f"index {source + target} is outside"):
            check(floats(2, 70), np.int64([source]), np.int64([[target]]), floats(1, 1))


def test_a_gather_along_the_last_axis_is_fused_unless_it_is_used_again_or_on_another_axis():
    net, rows, indices = Net(), integers(6, 6), integers(6, 6, 6)
    x = net.input("x", [6, 6])
    gathers = [net.Gather(x, rows, axis=1), net.Gather(x, rows), net.Gather(x, rows[::-1], axis=1)]
    results = [net.ScatterElements(x, indices, item, axis=1, reduction="max") for item in gathers]
    check = checker(net.model(*results, gathers[-1]), 0)
    assert step_names(check).count("ScatterGathered") == 1
    check(floats(6, 6))


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_single_elements_are_gathered_and_checked(dtype):
    net = Net()
    check = checker(net.model(net.Gather(*inputs(net, (["n"], dtype), (["k"], np.int32)))), 0)
    table = np.arange(100).astype(dtype)
    for count in (0, 1, 15, 16, 17, 9000):
        check(table, integers(100, count).astype(np.int32))
    check(table[:0], np.int32([]))
    for position, index in [(0, 100), (7, -101), (18, 2**31 - 1)]:
        indices = np.zeros(19, np.int32)
        indices[position] = index
        with pytest.raises(emery.ExecutionError, match=f"index {index} is outside"):
            check(table, indices)
    with pytest.raises(emery.ExecutionError, match="index 0 is outside an axis of size 0"):
        check(table[:0], np.int32([0]))


@pytest.mark.parametrize(("axis", "mode"), [(-2, "linear"), (1, "circular"), (3, "circular")])
def test_tensor_scatter(axis, mode):
    net, shape = Net(24), ["b", 6, 6, 6]
    shape[axis] = "t"
    names = inputs(net, (["b", 6, 6, 6],), (shape,), (["b"], np.int64))
    options = {"axis": axis, "mode": mode}
    results = net.TensorScatter(*names, **options), net.TensorScatter(*names[:2], **options)
    check = checker(net.model(*results), 0)

    def run(count, *starts):
        shape[0], shape[axis] = len(starts), count
        check(floats(len(starts), 6, 6, 6), floats(*shape, seed=1), np.int64(starts))

    for arguments in [(2,), (0, 9), (6, 0), (2, 4, 0, 1)]:
        run(*arguments)
    for start in (5, -1, 2**63 - 1, -(2**63)):
        if mode == "circular":
            run(2, 0, start)
            continue
        with pytest.raises(emery.ExecutionError, match="does not fit in a cache of length 6"):
            run(2, 0, start)


@pytest.mark.parametrize("row", [(), (5,)])
@pytest.mark.parametrize("batch_axis", [0, 1])
def test_reverse_sequence(batch_axis, row):
    net, order = Net(), slice(None, None, 1 - 2 * batch_axis)
    names = inputs(net, ([*["b", "t"][order], *row],), (["b"], np.int64))
    reversed_ = net.ReverseSequence(*names, batch_axis=batch_axis, time_axis=1 - batch_axis)
    check = checker(net.model(net.Neg(reversed_)), 0)
    for steps, lengths in [(3, []), (0, [0]), (1, [1]), (19, [0, 19, 1, 17, 4])]:
        check(floats(*[len(lengths), steps][order], *row), np.int64(lengths))
    for length in (-1, 3):
        with pytest.raises(emery.ExecutionError, match="length is outside 0 to 2"):
            check(floats(2, 2, *row), np.int64([1, length]))
