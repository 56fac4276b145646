"""Loops that reduce segments of rows, as an EmbeddingBag's does, run as one kernel."""

from functools import partial

import numpy as np
import pytest

import emery
from tests.support.bags import listed_bags, sliced_bags
from tests.support.net import Net, assert_close, checker, floats

padded_bags = partial(listed_bags, padding=3)
IDS = np.int64([3, 0, -1, 7, 3, 3, 8, -9, 2, 5, 3, 1])


def bags(form, table, kind="ReduceSum", weight_count=None, index_dtype=np.int64):
    net = Net()
    ids, offsets = net.input("ids", ["n"], index_dtype), net.input("offsets", ["bags"], np.int64)
    weights = weight_count and net.input("weights", [weight_count])
    table = net.input("table", table) if isinstance(table, list) else net.constant(table)
    return net.model(net.Neg(form(net, table, ids, offsets, kind, weights)))


def fused_checker(proto):
    check = checker(proto)
    names = " ".join(step.name for step in check.model.steps)
    assert "SegmentReduce" in names and "Loop" not in names and "Gather" not in names
    return check


@pytest.mark.parametrize(
    ("form", "kind", "width"),
    [
        (sliced_bags, "ReduceSum", 1),
        (sliced_bags, "ReduceMean", 131),
        (sliced_bags, "ReduceMax", 16),
        (listed_bags, "ReduceMean", 17),
        (padded_bags, "ReduceMin", 7),
        (padded_bags, "ReduceMean", 32),
    ],
)
def test_bags_that_are_empty_out_of_order_or_out_of_range(form, kind, width):
    table = floats(9, width)
    table[7, 0], table[8, -1] = np.nan, np.inf
    check = fused_checker(bags(form, table, kind))
    for offsets in ([0], [0, 1, 1, 4, 6, 12], [5, 2, -3, -12, 4]):
        check(IDS, np.int64(offsets))
    check(IDS[:0], np.int64([0, 0]))
    if form is not padded_bags:
        check(IDS, np.int64([-(2**63), 3, 2**63 - 1, -40, 99]))


@pytest.mark.parametrize("form", [sliced_bags, padded_bags])
def test_weighted_bags_of_a_table_of_any_size(form):
    check = fused_checker(bags(form, ["rows", "width"], weight_count="n"))
    rng = np.random.default_rng(0)
    for count, width in [(0, 3), (5, 0), (40, 1), (3000, 75)]:
        offsets = np.sort(rng.integers(0, count + 1, 7))
        check(rng.integers(-50, 50, count), offsets, floats(count), floats(50, width))


def test_weights_are_sliced_by_their_own_length():
    check = fused_checker(bags(sliced_bags, floats(9, 4), weight_count="m"))
    check(IDS, np.int64([2, 5]), floats(20))
    with pytest.raises(emery.ExecutionError, match="7 rows, but 3 weights"):
        check.model(IDS, np.int64([2, 5]), floats(8))


def test_a_filter_looks_up_only_the_indices_in_its_bags():
    table, flags = floats(9, 2), np.array([False, True, False])
    model = emery.load(bags(partial(listed_bags, padding=flags), table))
    assert_close(model([8, 0, 1, 2], [1, 2]), -table[[0, 2]])


def test_a_long_sum_does_not_drift():
    model = emery.load(bags(sliced_bags, np.float32([[0.1]]), index_dtype=np.int32))
    assert_close(model(np.zeros(10**5, np.int32), [0]), np.float32([[-(10**4)]]))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_bags_fail_where_their_loops_do(backend):
    sliced, listed, padded = (
        emery.load(bags(form, floats(9, 4)), backend=backend)
        for form in (sliced_bags, listed_bags, padded_bags)
    )
    ids = np.int64([2**40, 1, 2])
    assert_close(sliced(ids, [1]), -floats(9, 4)[1:3].sum(0, keepdims=True))
    assert sliced(ids, ids[:0]).shape == (0, 4)
    for model, offsets in ((sliced, [0]), (listed, [1]), (padded, [1])):
        with pytest.raises(
            emery.ExecutionError, match=f"index {2**40} is outside an axis of size 9"
        ):
            model(ids, offsets)
    for offsets, index in (([0, 7], 2), ([-(2**63)], -(2**63))):
        with pytest.raises(
            emery.ExecutionError, match=f"index {index} is outside an axis of size 2"
        ):
            padded(ids[1:], offsets)
    with pytest.raises(emery.ExecutionError, match="ConcatFromSequence"):
        listed(ids[1:], ids[:0])
