"""Loops get trip counts, and sequences become tensors. The reference backend keeps its lists."""

import random
import time

import numpy as np
import pytest

import emery
from emery.ops.containers import MAX_LISTED_ITEMS
from tests.ops.test_control_flow import branch, loop_body
from tests.support.bags import FOREVER, listed_bags
from tests.support.net import Net, assert_close, assert_native, floats

TRUE = np.array(True)


def compare(proto, *all_feeds):
    """Check that both backends give the same results or kind of error. Return the native model."""
    model, reference = emery.load(proto), emery.load(proto, backend="reference")
    for feeds in all_feeds:
        try:
            expected = reference(*feeds)
        except emery.Error:
            with pytest.raises((emery.ExecutionError, emery.DimensionMismatchError)):
                model(*feeds)
        else:
            as_list = list if isinstance(expected, tuple) else lambda result: result
            assert_close(as_list(model(*feeds)), as_list(expected))
    return model


def numpy_steps(model):
    return [step.name for step in model.steps if step.executor != "native"]


def collect(net, count, make_item, when=None):
    """Build a sequence of `make_item(body, i)` in a loop, for each i that satisfies any `when`."""

    def iterate(body, i, items):
        def append(b):
            return b.SequenceInsert(items, make_item(b, i))

        if not when:
            return None, append(body)
        branches = {
            "then_branch": branch("yes", append),
            "else_branch": branch("no", lambda _: items),
        }
        return None, body.If(when(body, i), **branches)

    return net.Loop(count, TRUE, net.SequenceEmpty(), body=loop_body("collect", 1, iterate))


def corner(net, x, i, axes):
    """The first i + 1 positions of x on some axes."""
    ends = net.Expand(net.Add(i, 1), [len(axes)])
    return net.Slice(x, [0] * len(axes), ends, axes) if axes else net.Mul(x, net.Cast(i, to=1))


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("is_tested_first", [True, False])
def test_a_loop_with_a_counter_has_a_scan_output_of_known_length(start, is_tested_first):
    net = Net()
    x = net.input("x", ["n", 3])
    count = net.Gather(net.Shape(x), 0)

    def iterate(body, _, i):
        at, following = body.Reshape(i, [1]), body.Add(i, 1)
        row = body.Slice(x, at, body.Add(at, 1))
        return body.Less(following, count), following, body.ReduceSum(row, [0])

    condition = net.Less(start, count) if is_tested_first else TRUE
    results = net.Loop(np.int64(4), condition, start, body=loop_body("a", 1, iterate), outputs=2)
    assert_native(compare(net.model(*results), *([floats(n, 3)] for n in (0, 1, 3, 9))))


def test_sizes_that_become_known_are_still_checked():
    net = Net()
    ids, offsets = net.input("ids", ["n"], np.int64), net.input("offsets", ["bags"], np.int64)
    pooled = listed_bags(net, net.constant(floats(5, 2)), ids, offsets)
    proto = net.model(net.Concat(pooled, net.input("dense", ["batch", 3]), axis=1))
    model = compare(proto, ([1, 4, 2], [0, 2], floats(2, 3)))
    with pytest.raises(emery.DimensionMismatchError, match=r"Concat.*2 \(bags\) and 900"):
        model([1, 4, 2], [0, 2], floats(900, 3))


@pytest.mark.parametrize(
    ("reduce", "is_fused"),
    [
        (lambda b, rows, _: b.Tanh(b.ReduceMax(rows(), [0])), True),
        (lambda b, rows, _: b.Div(b.ReduceSum(rows(), [0]), b.Cast(b.Size(rows()), to=1)), False),
        (lambda b, rows, _: b.ReduceSum(rows([2]), [0]), False),
        (lambda b, rows, _: b.ReduceSum(rows(), [0, 1]), False),
        (lambda b, rows, i: b.ReduceSum(b.Add(rows(), b.Cast(i, to=1)), [0]), False),
    ],
)
def test_only_loops_that_reduce_whole_segments_are_replaced(reduce, is_fused):
    net = Net()
    x, spans = net.input("x", ["n", 3]), net.input("spans", ["count", 2], np.int64)
    starts, ends = net.Split(spans, axis=1, num_outputs=2, outputs=2)

    def iterate(body, i):
        bounds = body.Gather(starts, i), body.Gather(ends, i)
        return None, reduce(body, lambda steps=None: body.Slice(x, *bounds, [0], steps), i)

    pooled = net.Loop(net.Size(starts), TRUE, body=loop_body("a", 0, iterate))
    model = compare(net.model(pooled), (floats(6, 3), [[0, 4], [3, -1], [5, 2]]))
    assert any("SegmentReduce" in step.name for step in model.steps) == is_fused


def test_a_node_is_dead_only_if_its_sizes_are_unused_too():
    net = Net()
    x = net.input("x", ["n"])
    unused, counted = (net.Shape(net.NonZero(each)) for each in (x, net.Relu(x)))
    model = net.load(net.Gather(unused, 0), net.Gather(counted, 1))
    assert [*map(int, model(np.float32([1, -2, 0, 3])))] == [1, 2]
    assert len({step.nodes for step in model.steps if "NonZero" in step.name}) == 1


def test_a_node_whose_size_is_required_to_fit_is_not_dead():
    net = Net()
    x, shape = net.input("x", ["n"]), net.input("shape", [1], np.int64)
    model = net.load(net.Neg(net.Reshape(net.Reshape(x, shape), [50])))
    assert_close(model(floats(50), [50]), -floats(50))
    with pytest.raises(emery.DimensionMismatchError, match="and 50"):
        model(floats(1), [1])


def count_up(net, x):
    """The positions in x, from a loop whose trip count only the passes find."""
    count = net.Size(x)

    def iterate(body, _, i):
        following = body.Add(i, 1)
        return body.Less(following, count), following, i

    body = loop_body("count", 1, iterate)
    return net.Loop(FOREVER, net.Less(0, count), np.int64(0), body=body, outputs=2)[1]


def test_nothing_is_speculated_about_a_size_that_becomes_known():
    net = Net()
    x, y = net.input("x", ["n"]), net.input("y", ["m"])
    model = net.load(net.Slice(y, net.Neg(net.Shape(count_up(net, x))), [FOREVER]))
    for n in (2, 0):
        assert_close(model(floats(n), floats(3)), floats(3)[-n:])


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("positions", [count_up, lambda net, x: net.NonZero(x)])
def test_a_deferred_graph_may_be_the_only_user_of_a_size(positions, backend):
    net = Net()
    x = net.input("x", ["n"])
    either = net.If(
        net.input("flag", [], bool),
        then_branch=branch("vector", lambda _: x),
        else_branch=branch("matrix", lambda b: b.Unsqueeze(x, [0])),
    )
    length = net.Shape(positions(net, x), start=-1)
    model = net.load(net.Expand(net.ReduceSum(either, keepdims=0), length), backend=backend)
    assert model(np.float32([1, 2, 4]), False).tolist() == [7, 7, 7]


@pytest.mark.parametrize(
    ("ragged_axes", "axis", "new_axis"),
    [([], 1, 0), ([], -1, 1), ([1], 1, 0), ([1], 0, 0), ([0, 2], 2, 0), ([0, 2], 1, 1)],
)
def test_a_sequence_that_a_loop_fills_is_concatenated_natively(ragged_axes, axis, new_axis):
    net = Net()
    x, count = net.input("x", ["a", 2, "c"] if 0 in ragged_axes else [2, "b", "c"]), "count"
    items = collect(net, net.input(count, [], np.int64), lambda b, i: corner(b, x, i, ragged_axes))
    proto = net.model(net.ConcatFromSequence(items, axis=axis, new_axis=new_axis))
    shapes = [(1, 2, 3), (1, 2, 1), (3, 2, 3)] if 0 in ragged_axes else [(2, 3, 4), (2, 1, 0)]
    assert_native(compare(proto, *((floats(*s), count) for s in shapes for count in (0, 1, 4))))


@pytest.mark.parametrize("ragged_axes", [[], [1], [0, 1]])
def test_a_sequence_that_is_an_output_takes_one_numpy_step(ragged_axes):
    net = Net()
    x, count = net.input("x", ["n", 4]), net.input("count", [], np.int64)
    items = collect(
        net, count, lambda b, i: corner(b, x, i, ragged_axes), lambda b, i: b.Less(b.Mod(i, 3), 2)
    )
    proto = net.model(items, net.SequenceLength(items))
    model = compare(proto, *((floats(3, 4), count) for count in (0, 1, 7)))
    assert len(numpy_steps(model)) == 1


@pytest.mark.parametrize("parts", [None, [], ["parts"]])
def test_a_loop_over_the_parts_of_a_tensor(parts):
    net = Net()
    x = net.input("x", [2, "n"])
    split = None if parts is None else net.input("split", parts, np.int64)
    items = net.SplitToSequence(x, split, axis=1, keepdims=parts is not None)

    def iterate(body, i, total):
        part = body.ReduceSum(body.Exp(body.SequenceAt(items, i)), keepdims=0)
        return None, body.Add(body.Mul(total, 0.5), part)

    total = net.Loop(net.SequenceLength(items), TRUE, 0.0, body=loop_body("a", 1, iterate))
    splits = [[2, 0, 3], [2, 2], [6, -1]] if parts else [2, 7, 0, -1]
    feeds = [[floats(2, n), *[np.int64(s)][: bool(split)]] for n in (5, 0) for s in splits]
    assert_native(compare(net.model(total), *feeds))


def test_a_position_outside_a_packed_sequence():
    net = Net()
    items = net.SplitToSequence(net.input("x", ["n", 0]))
    model = net.load(net.SequenceAt(items, net.input("position", [], np.int32)))
    assert_native(model)
    assert model(floats(3, 0), -3).shape == (1, 0)
    with pytest.raises(emery.ExecutionError, match="position 3 is outside a sequence of 3 items"):
        model(floats(3, 0), 3)


@pytest.mark.parametrize(("width", "is_packed"), [(4, True), (4096, False)])
def test_a_loop_that_replaces_large_items_keeps_its_list(width, is_packed):
    net = Net()
    items = net.SplitToSequence(net.input("x", ["n", width]))

    def iterate(b, i, state):
        return None, b.SequenceInsert(b.SequenceErase(state, i), b.Neg(b.SequenceAt(state, i)), i)

    negated = net.Loop(net.SequenceLength(items), TRUE, items, body=loop_body("a", 1, iterate))
    model = net.load(net.ConcatFromSequence(negated, axis=0))
    assert_close(model(floats(3, width)), -floats(3, width))
    assert (not numpy_steps(model)) == is_packed


def test_an_inner_loop_reads_what_the_outer_one_has_appended():
    net = Net()
    x, count = net.input("x", [3]), net.input("count", [], np.int64)

    def iterate(body, _, items):
        longer = body.SequenceInsert(items, x)
        add = loop_body("sum", 1, lambda b, j, total: (None, b.Add(total, b.SequenceAt(longer, j))))
        return None, body.SequenceInsert(
            longer, body.Loop(body.SequenceLength(longer), TRUE, x, body=add)
        )

    items = net.Loop(count, TRUE, net.SequenceConstruct(x), body=loop_body("a", 1, iterate))
    proto = net.model(net.ConcatFromSequence(items, axis=0))
    assert_native(compare(proto, *((floats(3), count) for count in (0, 1, 3))))


def test_reading_after_each_append_takes_a_linear_number_of_steps():
    net = Net()
    item, k = net.input("x", [4]), net.input("k", [], np.int64)
    items = net.SequenceEmpty()
    for _ in range(80):
        items = net.SequenceInsert(items, net.Neg(item))
        item = net.SequenceAt(items, k)
    assert len(compare(net.model(item), (floats(4), -1)).steps) < 4 * 80


class RandomProgram:
    """Random operations on a sequence of matrices, inside branches and loops."""

    def __init__(self, seed):
        self.random, self.net, self._labels = random.Random(seed), Net(), iter(range(1000))
        self.may_keep_lists = False  # Whether a body does more than append.
        net, self._ragged_axes = self.net, self.random.choice([[], [0], [1], [0, 1]])
        self.x, k = net.input("x", ["n", 3]), net.input("k", [], np.int64)
        sources = [
            net.SequenceEmpty,
            lambda: net.SequenceConstruct(self.x, net.Neg(self.x)),
            lambda: net.SplitToSequence(self.x, axis=self.random.randrange(2)),
            lambda: net.SplitToSequence(self.x, np.int64(2)),
        ]
        items = self._change(net, self.random.choice(sources)(), k, depth=0)
        items = net.SequenceInsert(items, self.x)
        joined = net.ConcatFromSequence(items, axis=self.random.randrange(2))
        read = [items, joined][self.random.random() < 0.3]
        self.proto = net.model(read, net.SequenceLength(items), net.SequenceAt(items, k))

    def _change(self, net, items, k, depth):
        for _ in range(self.random.randint(1, 2 if depth else 3)):
            kinds = ["append", "append", "repeat", "insert", "erase"] + ["if", "loop"] * 2 * (
                depth < 2
            )
            items = self._step(self.random.choice(kinds), net, items, k, depth + 1)
        return items

    def _step(self, kind, net, items, k, depth):
        label = f"{kind}{next(self._labels)}_"
        self.may_keep_lists |= depth > 1 and kind in ("repeat", "insert", "erase")
        if kind == "if":
            changed = branch(f"{label}a", lambda b: self._change(b, items, k, depth))
            same = branch(f"{label}b", lambda _: items)
            return net.If(net.Equal(net.Mod(k, 2), 0), then_branch=changed, else_branch=same)
        if kind == "loop":
            body = loop_body(label, 1, lambda b, i, state: (None, self._change(b, state, i, depth)))
            return net.Loop(k, TRUE, items, body=body)
        longer = net.SequenceInsert(items, corner(net, self.x, k, self._ragged_axes))
        if kind == "repeat":
            return net.SequenceInsert(longer, net.Neg(net.SequenceAt(longer, 0)))
        if kind == "insert":
            return net.SequenceInsert(longer, self.x, net.Neg(net.Mod(k, 2)))
        return net.SequenceErase(longer, net.Neg(net.Mod(k, 2))) if kind == "erase" else longer


@pytest.mark.parametrize("seed", [0, 1, 2, 5, 6, 7])
def test_random_programs_on_sequences(seed):
    feeds = [(floats(n, 3), k) for n in (0, 1, 4) for k in (0, 1, 2, 3)]
    program = RandomProgram(seed)
    assert len(numpy_steps(compare(program.proto, *feeds))) <= 1 or program.may_keep_lists


@pytest.mark.slow
@pytest.mark.parametrize("in_numpy", [False, True])
def test_appending_takes_linear_time(in_numpy):
    net = Net()
    x, count = net.input("x", [1000, 2, 2]), net.input("count", [], np.int64)

    def make_item(body, i):
        part = body.Slice(x, body.Reshape(body.Mod(i, 2), [1]), [FOREVER])
        return body.Det(part) if in_numpy else body.ReduceSum(part, [1, 2], keepdims=0)

    items = collect(net, count, make_item, lambda b, i: b.Less(0, i))
    model = net.load(net.ConcatFromSequence(items, axis=0))

    def seconds(count):
        started = time.thread_time()
        assert len(model(floats(1000, 2, 2), count)) == (count - 1) * 1000 - count // 2
        return time.thread_time() - started

    assert min(seconds(4000), seconds(4000)) < 60 * seconds(200)


@pytest.mark.slow
def test_a_numpy_loop_that_reads_its_last_item_takes_linear_time():
    net = Net()
    x, count = net.input("x", [1000, 2, 2]), net.input("count", [], np.int64)

    def iterate(b, _, items):
        last = b.SequenceAt(items, -1)
        return None, b.SequenceInsert(items, b.Add(b.Neg(last), b.Det(b.Gather(last, 0))))

    items = net.Loop(count, TRUE, net.SequenceConstruct(x), body=loop_body("a", 1, iterate))
    model = net.load(net.ConcatFromSequence(items, axis=0))

    def seconds(count):
        started = time.thread_time()
        assert len(model(np.ones((1000, 2, 2), np.float32), count)) == (count + 1) * 1000
        return time.thread_time() - started

    assert min(seconds(2000), seconds(2000)) < 60 * seconds(100)


@pytest.mark.parametrize("reads_all", [False, True])
def test_a_tensor_that_grows_in_a_numpy_loop(reads_all):
    net = Net()
    x, count = net.input("x", [2, 2, 2]), net.input("count", [], np.int64)

    def iterate(body, i, so_far):
        factor = body.Size(so_far) if reads_all else i
        return None, body.Concat(so_far, body.Det(body.Mul(x, body.Cast(factor, to=1))), axis=0)

    proto = net.model(net.Loop(count, TRUE, [1.0], body=loop_body("a", 1, iterate)))
    compare(proto, *((floats(2, 2, 2), count) for count in (0, 1, 9)))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_list_of_too_many_items_is_refused_before_it_is_made(backend):
    net = Net()
    model = net.load(net.SplitToSequence(net.input("x", ["n", 0])), backend=backend)
    with pytest.raises(
        emery.LimitError, match=f"100,000,000 items; the limit is {MAX_LISTED_ITEMS:,}"
    ):
        model(np.empty((10**8, 0), np.float32))
