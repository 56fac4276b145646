"""The proof that rows are independent: what it accepts, what it must not, and that it is sound."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from emery.api.load import open_model
from emery.api.model import supplier_of
from tests.models.test_random_graphs import RandomGraph
from tests.support.net import Net, assert_close, floats, small_integers

COUNT = 4  # As long as the other axes, so that a size cannot tell which axis is the batch.


def batch_size(net, x):
    return net.Shape(x, end=1)


def attention_with_merged_heads(net, x):
    heads = net.Reshape(net.Transpose(net.Reshape(x, [0, 4, 2, 2]), perm=[0, 2, 1, 3]), [-1, 4, 2])
    scores = net.Softmax(net.MatMul(heads, net.Transpose(heads, perm=[0, 2, 1])))
    return net.Reshape(net.MatMul(scores, heads), [-1, 16])


def time_major_layer(net, x):
    rows = net.Reshape(net.Transpose(x, perm=[1, 0, 2]), [-1, 4])
    steps = net.Reshape(net.Gemm(rows, floats(4, 4), floats(4)), [4, -1, 4])
    _, last = net.LSTM(steps, floats(1, 8, 4), floats(1, 8, 2), hidden_size=2, outputs=2)
    return net.Squeeze(last, [0])


def with_class_token(net, x):
    token = net.Expand(floats(1, 1, 4), net.Concat(batch_size(net, x), [1, 1], axis=0))
    return net.Concat(token, x, axis=1)


def branches(net, x, condition, otherwise=lambda net, x: net.Abs(x)):
    one, other = Net(label="one"), Net(label="other")
    bodies = one.graph(one.Neg(x)), other.graph(otherwise(other, x))
    return net.If(condition, then_branch=bodies[0], else_branch=bodies[1])


def shared_condition(net):
    return net.Greater(net.ReduceSum(net.Expand([1.0], [2000]), keepdims=0), 0.0)


INDEPENDENT = {
    "softmax": lambda net, x: net.Softmax(x, axis=1),
    "bias": lambda net, x: net.Add(x, floats(4, 4)),
    "reduction between transposes": lambda net, x: net.ReduceSum(
        net.Transpose(x, perm=[1, 0, 2]), [0], keepdims=0
    ),
    "merged heads": attention_with_merged_heads,
    "time major": time_major_layer,
    "class token": with_class_token,
    "slice and pad": lambda net, x: net.Pad(net.Slice(x, [1], [3], [1]), [0, 1, 0, 0, 0, 2]),
    "lookup": lambda net, x: net.Gather(floats(4, 4), net.ArgMax(x, axis=2, keepdims=0)),
    "gather within a row": lambda net, x: net.GatherND(
        net.GatherElements(x, best := net.ArgMax(x, axis=2), axis=2), best, batch_dims=1
    ),
    "scatter within a row": lambda net, x: net.ScatterElements(
        x, net.ArgMax(x, axis=2), net.ReduceMin(x, [2]), axis=2
    ),
    "resize": lambda net, x: net.Resize(x, None, [1.0, 2.0, 1.5], mode="linear"),
    "branches": lambda net, x: branches(net, x, shared_condition(net)),
}
DEPENDENT = {
    "softmax": lambda net, x: net.Softmax(x, axis=0),
    "centering": lambda net, x: net.Sub(x, net.ReduceMean(x, [0])),
    "running sum": lambda net, x: net.CumSum(x, 0),
    "reversal": lambda net, x: net.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "shift": lambda net, x: net.Pad(x, [1, 0, 0, -1, 0, 0]),
    "gram matrix": lambda net, x: net.MatMul(
        net.MatMul(rows := net.Flatten(x), net.Transpose(rows)), rows
    ),
    "scrambling": lambda net, x: net.Reshape(net.Transpose(x, perm=[1, 0, 2]), [-1, 4, 4]),
    "position": lambda net, x: net.Add(
        x,
        net.Reshape(net.Cast(net.Range(0, net.Squeeze(batch_size(net, x)), 1), to=1), [-1, 1, 1]),
    ),
    "another row": lambda net, x: net.GatherElements(x, net.Cast(net.Sign(x), to=7), axis=0),
    "dynamic quantization": lambda net, x: net.DynamicQuantizeLinear(x, outputs=3)[0],
    "noise": lambda net, x: net.Add(x, net.RandomNormal(shape=[4])),
    "branch on data": lambda net, x: branches(
        net, x, net.Greater(net.ReduceSum(x, keepdims=0), 0.0)
    ),
    "mixing in a branch": lambda net, x: branches(
        net, x, shared_condition(net), lambda net, x: net.CumSum(x, 0)
    ),
}


def analyze(build, first):
    net = Net()
    model = open_model(net.model(build(net, net.input("x", [first, 4, 4]))), backend="reference")
    return model, supplier_of(model).row_analysis.obstacle


def assert_rows_are_independent(model, x, is_static):
    together = model.run({"x": x})
    for row in range(len(x)):
        alone = model.run({"x": x[[row] * (len(x) if is_static else 1)]})
        for name, result in together.items():
            assert_close(result[row : row + 1], alone[name][:1], 1e-4)


@pytest.mark.parametrize("first", ["n", COUNT])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name, first):
    model, obstacle = analyze(INDEPENDENT[name], first)
    assert obstacle is None
    assert_rows_are_independent(model, floats(COUNT, 4, 4), first == COUNT)


def test_a_constant_may_be_tiled_for_each_row():
    def add_to_each_head(net, x):
        masks = net.Tile(floats(2, 8), net.Concat(batch_size(net, x), [1], axis=0))
        return net.Reshape(net.Add(net.Reshape(x, [-1, 8]), masks), [-1, 16])

    model, obstacle = analyze(add_to_each_head, "n")
    assert obstacle is None
    assert_rows_are_independent(model, floats(3, 4, 4), False)


@pytest.mark.parametrize("first", ["n", COUNT])
@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_not(name, first):
    assert analyze(DEPENDENT[name], first)[1]


@pytest.mark.parametrize(
    ("first", "build"),
    [
        ("n", lambda net, x: net.Div(x, net.Cast(batch_size(net, x), to=1))),
        ("n", lambda net, x: net.Slice(x, n := batch_size(net, x), net.Add(n, [1]), [1])),
        ("n", lambda net, x: net.Reshape(net.Reshape(x, [4, 16]), net.Shape(x))),
        ("n", lambda net, x: net.GatherElements(floats(9, 4, 4), net.Cast(x, to=7), axis=2)),
        (COUNT, lambda net, x: net.LayerNormalization(floats(4, 4, 4), x, axis=0)),
        (
            COUNT,
            lambda net, x: net.MatMulInteger(
                net.Cast(x, to=3), small_integers(4, 4, 2, dtype="i1"), None, np.int8([1, 2])
            ),
        ),
        (COUNT, lambda net, x: net.Add(x, net.Tile(floats(2, 1, 1), [2, 1, 1]))),
        (COUNT, lambda net, x: net.Shape(x, start=2)),
        (COUNT, lambda net, x: net.Transpose(x, perm=[1, 0, 2])),
        (COUNT, lambda net, x: net.Add(x, floats(4, 1, 1))),
        (COUNT, lambda net, x: net.LayerNormalization(x, floats(4, 1, 4))),
        (COUNT, lambda net, x: net.MatMul(x, floats(4, 4, 4))),
        (COUNT, lambda net, x: net.QuantizeLinear(x, np.float32([1, 2, 3, 4]), axis=0)),
        (COUNT, lambda net, x: net.QuantizeLinear(x, abs(floats(4, 4, 2)), axis=2, block_size=2)),
    ],
)
def test_nor_are_rows_that_depend_on_their_number_or_position(first, build):
    assert analyze(build, first)[1]


@pytest.mark.parametrize(("pad", "is_proved"), [("#", True), ("b", False)])
def test_a_tokenizers_padding_must_count_for_nothing(pad, is_proved):
    net = Net()
    options = {"mark": 0, "mincharnum": 1, "pad_value": pad, "separators": [" "]}
    counts = net.TfIdfVectorizer(
        net.ms_Tokenizer(net.input("x", ["n"], object), **options),
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        mode="TF",
        ngram_counts=[0],
        ngram_indexes=[0, 1],
        pool_strings=["a", "b"],
    )
    assert (supplier_of(open_model(net.model(counts))).row_analysis.obstacle is None) == is_proved


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 2**32))
def test_what_is_proved_of_a_random_graph_holds(seed):
    graph = RandomGraph(seed)
    model = open_model(graph.net.model(graph.tensors[-1].name), backend="reference")
    if supplier_of(model).row_analysis.obstacle is None:
        assert_rows_are_independent(model, floats(3, *graph.tensors[0].shape), False)
