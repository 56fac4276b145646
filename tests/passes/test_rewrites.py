"""Each rewrite fires where it should, declines its near misses, and preserves the results."""

import math
from collections import Counter

import numpy as np
import pytest

import emery
from emery.base.assumptions import Assumptions
from emery.compiler import GraphCompiler, InputTypes
from emery.formats.opening import open_source
from emery.ir.rewrite import rewrite
from emery.ir.verify import verify
from emery.loading.plans import link_plan
from emery.passes import PASSES
from emery.runtime.options import choose_options
from tests.support.decoder import apply_rope, repeat_kv_heads, rms_norm
from tests.support.net import (
    Net,
    assert_close,
    assert_matches_onnxruntime,
    floats,
    onnxruntime_session,
)


def optimized_operators(build, shape=(2, 4, 6, 6)):
    """Count the operators that the passes leave, checking the results after each pass."""
    net = Net()
    results = build(net, net.input("x", ["n", *shape[1:]]))
    names = results if isinstance(results, list) else [results]
    proto, feeds = net.model(*names), {"x": floats(*shape)}
    expected = onnxruntime_session(proto).run(None, feeds)
    source = open_source(proto.SerializeToString())
    graph = source.build(InputTypes(source, {}, Assumptions(())).speculative, names)
    answers, options = [emery.load(proto).run(feeds)], choose_options("reference", None)
    for run_pass in PASSES.values():
        run_pass(graph)
        verify(graph)
        answers.append(
            link_plan(GraphCompiler(source.files, options, None).plan(graph), options).run(
                feeds, {"n": shape[0]}
            )
        )
    for answer in answers:
        for result, expected_result in zip(answer.values(), expected, strict=True):
            assert_close(result, expected_result)
    return Counter(node.op.name.removesuffix("NHWC") for node in graph.nodes)


def conv(net, x, seed=0, **attributes):
    return net.Conv(x, floats(4, 4, 3, 3, seed=seed), **{"pads": [1] * 4, **attributes})


def softmax(net, x, max_axes, sum_axes):
    powers = net.Exp(net.Sub(x, net.ReduceMax(x, max_axes)))
    return net.Div(powers, net.ReduceSum(powers, sum_axes))


def batch_norm(net, x):
    return net.BatchNormalization(x, *(np.abs(floats(4, seed=seed)) for seed in range(4)))


def layer_norm(net, x, axes=(-1,), variance_axes=None, power=2.0, scale=None, keepdims=1):
    centered = net.Sub(x, net.ReduceMean(x, axes, keepdims=keepdims))
    variance = net.ReduceMean(net.Pow(centered, power), variance_axes or axes, keepdims=keepdims)
    normalized = net.Div(centered, net.Sqrt(net.Add(variance, 1e-3)))
    return net.Add(net.Mul(normalized, floats(6) if scale is None else scale), floats(6, seed=1))


def erf_gate(net, x, root=math.sqrt(2), one=1.0):  # noqa: B008
    return net.Add(net.Erf(net.Div(x, root)), one)


def tanh_gelu(net, x, cubic=0.044715):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), cubic)), math.sqrt(2 / math.pi))
    return net.Mul(net.Mul(0.5, x), net.Add(1.0, net.Tanh(inner)))


def flatten_by_shape(net, x):
    batch = net.Unsqueeze(net.Gather(net.Shape(x), 0), [0])
    return net.Relu(net.Reshape(x, net.Concat(net.Mul(batch, [2]), [-1], axis=0)))


def expand_as_torch_does(net, x):
    shape = net.Concat(net.Shape(x, end=1), [-1], axis=0)
    ones = net.Cast(net.Add(net.ConstantOfShape(net.Shape(shape)), 1.0), to=7)
    return net.Expand(floats(1, 3), net.Where(net.Equal(shape, -1), ones, shape))


def squeeze_and_excite(net, x):
    y = conv(net, x)
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(y), floats(4, 4, 1, 1)))
    return conv(net, net.Mul(y, gate), seed=1)


def split_and_concat(net, x):
    left, right = net.Split(conv(net, x), axis=1, num_outputs=2, outputs=2)
    sliced = net.Slice(net.Pad(right, [0, 1, 0, 0, 0, 0, 0, 0]), [0], [2], [1])
    return conv(net, net.Concat(sliced, net.Relu(left), axis=1))


def class_ids(net, x):
    """Cast to class ids, some of which are outside 0 to 4."""
    return net.Cast(net.Mul(x, 3.0), to=7)


def one_hot_matmul(net, x, classes=range(5), table=None):
    chosen = net.Equal(net.Unsqueeze(class_ids(net, x), [-1]), np.array(classes))
    return net.MatMul(net.Cast(chosen, to=1), floats(5, 3) if table is None else table)


def rows_of_table(net, x):
    return net.Gather(floats(20, 6), class_ids(net, net.Tanh(x)))


TWO_TRANSPOSES = {"Transpose": 2}
# Graphs, each with the operators that remain.
FIRES = {
    "softmax": (lambda n, x: softmax(n, x, [-1], [3]), {"Softmax": 1}),
    "constants": (lambda n, x: n.Add(x, n.Sqrt(n.Abs(n.Neg(floats(4, 6, 6))))), {"Add": 1}),
    "shapes": (flatten_by_shape, {"Reshape": 1, "Relu": 1}),
    "shape comparisons": (expand_as_torch_does, {"Expand": 1}),
    "dead code": (lambda n, x: (n.Exp(x), n.Neg(x))[1], {"Neg": 1}),
    "common subexpressions": (
        lambda n, x: n.Sub(n.Add(x, 2.0), n.Add(x, 2.0)),
        {"Add": 1, "Sub": 1},
    ),
    "no-ops": (
        lambda n, x: n.Neg(
            n.Mul(1.0, n.Cast(n.Dropout(n.Slice(n.Identity(x), [0], [6], [3])), to=1))
        ),
        {"Neg": 1},
    ),
    "reshapes": (lambda n, x: n.Squeeze(n.Unsqueeze(n.Flatten(x), [1]), [1]), {"Reshape": 1}),
    "transposes": (lambda n, x: n.Transpose(n.Relu(n.Transpose(x))), {"Relu": 1}),
    "square": (lambda n, x: n.Pow(x, 2.0), {"Mul": 1}),
    "exact reciprocal": (lambda n, x: n.Div(x, 8.0), {"Mul": 1}),
    "variadic": (lambda n, x: n.Max(x, n.Mean(x, x, 1.0), 0.0), {"Max": 2, "Add": 2, "Div": 1}),
    "batch norm": (lambda n, x: batch_norm(n, conv(n, x)), {"Conv": 1, **TWO_TRANSPOSES}),
    "padding": (
        lambda n, x: conv(n, n.Pad(x, [0, 0, 1, 0, 0, 0, 2, 3])),
        {"Conv": 1, **TWO_TRANSPOSES},
    ),
    "layer norm": (layer_norm, {"LayerNormalization": 1}),
    "layer norm, two axes": (lambda n, x: layer_norm(n, x, (3, 2)), {"LayerNormalization": 1}),
    "gelu": (lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x)), 0.5), {"Gelu": 1}),
    "gelu, halved first": (lambda n, x: n.Mul(erf_gate(n, x), n.Div(x, 2.0)), {"Gelu": 1}),
    "gelu, gate halved": (lambda n, x: n.Mul(x, n.Mul(0.5, erf_gate(n, x))), {"Gelu": 1}),
    "gelu by tanh": (tanh_gelu, {"Gelu": 1}),
    "silu": (lambda n, x: n.Mul(n.Sigmoid(x), x), {"Swish": 1}),
    "elementwise on a table": (
        lambda n, x: n.Exp(n.Add(rows_of_table(n, x), floats(6))),
        {"Tanh": 1, "Mul": 1, "Cast": 1, "Gather": 1},
    ),
    "layout through a gate": (
        squeeze_and_excite,
        {"Conv": 3, "ReduceMean": 1, "Sigmoid": 1, "Mul": 1, **TWO_TRANSPOSES},
    ),
    "layout through slices": (
        split_and_concat,
        {"Conv": 2, "Split": 1, "Pad": 1, "Slice": 1, "Relu": 1, "Concat": 1, **TWO_TRANSPOSES},
    ),
    "layout through a reduction": (
        lambda n, x: n.ReduceMax(conv(n, x), [2, 3], keepdims=0),
        {"Conv": 1, "ReduceMax": 1, "Transpose": 1},
    ),
}


@pytest.mark.parametrize("case", FIRES)
def test_fires(case):
    build, remaining = FIRES[case]
    assert optimized_operators(build) == remaining


def test_a_matmul_with_one_hot_rows_is_a_gather():
    assert "MatMul" not in optimized_operators(one_hot_matmul)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_that_repeats_the_data_is_gathered(mode):
    assert "Pad" not in optimized_operators(
        lambda n, x: n.Pad(x, [0, 1, 0, 3, 0, 2, 4, 0], mode=mode)
    )


def conv_read_twice(net, x):
    y = conv(net, x)
    return [batch_norm(net, y), y]


def sigmoid_is_an_output(net, x):
    gate = net.Sigmoid(x)
    return [net.Mul(x, gate), gate]


# Near misses, each with an operator that must remain.
DECLINES = {
    "scale by one that broadcasts": (lambda n, x: n.Mul(x, np.ones([1] * 5, np.float32)), "Mul"),
    "inexact reciprocal": (lambda n, x: n.Div(x, 3.0), "Div"),
    "reversal": (lambda n, x: n.Slice(x, [-1], [-99], [3], [-1]), "Slice"),
    "shift by padding": (lambda n, x: n.Pad(x, [0, 0, 0, 1, 0, 0, 0, -1]), "Pad"),
    "square transpose": (lambda n, x: n.Transpose(x, perm=[0, 1, 3, 2]), "Transpose"),
    "different attributes": (lambda n, x: n.Sub(n.Softmax(x, axis=1), n.Softmax(x, axis=2)), "Sub"),
    "conv read twice": (conv_read_twice, "Mul"),
    "scale along the width": (lambda n, x: n.Mul(conv(n, x, pads=[0] * 4), floats(4)), "Mul"),
    "scale along the batch": (lambda n, x: n.Mul(conv(n, x), floats(2, 1, 1, 1)), "Mul"),
    "infinite scale": (lambda n, x: n.Mul(conv(n, x), math.inf), "Mul"),
    "padding with ones": (lambda n, x: conv(n, n.Pad(x, [0, 0, 1, 1] * 2, 1.0)), "Pad"),
    "reflected padding": (
        lambda n, x: conv(n, n.Pad(x, [0, 0, 1, 1] * 2, mode="reflect")),
        "Gather",
    ),
    "cropping": (lambda n, x: conv(n, n.Pad(x, [0, 0, -1, 0] * 2)), "Pad"),
    "padded batch": (lambda n, x: conv(n, n.Pad(x, [1, 0, 0, 0] * 2)), "Pad"),
    "norm over an inner axis": (lambda n, x: layer_norm(n, x, (2,)), "Sqrt"),
    "norm over two sets of axes": (lambda n, x: layer_norm(n, x, variance_axes=(2, 3)), "Sub"),
    "norm by fourth powers": (lambda n, x: layer_norm(n, x, power=4.0), "Sqrt"),
    "norm that drops its axes": (
        lambda n, x: layer_norm(n, n.ReduceSum(x, [0, 1], keepdims=0), keepdims=0),
        "Sqrt",
    ),
    "norm scaled to a new shape": (
        lambda n, x: layer_norm(n, x, scale=floats(3, 1, 1, 1, 6)),
        "Mul",
    ),
    "gelu with another root": (
        lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x, root=1.414)), 0.5),
        "Erf",
    ),
    "gelu with another one": (
        lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x, one=1.000001)), 0.5),
        "Erf",
    ),
    "gelu of another value": (lambda n, x: n.Mul(n.Mul(n.Neg(x), erf_gate(n, x)), 0.5), "Erf"),
    "gelu that adds an axis": (
        lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x)), np.full([1] * 5, 0.5, np.float32)),
        "Erf",
    ),
    "gelu with another cubic": (lambda n, x: tanh_gelu(n, x, cubic=0.0447), "Tanh"),
    "gate of another value": (lambda n, x: n.Mul(n.Sigmoid(n.Neg(x)), x), "Sigmoid"),
    "softmax over two sets of axes": (lambda n, x: softmax(n, x, [1], [2]), "Exp"),
    "softmax over two axes": (lambda n, x: softmax(n, x, [2, 3], [2, 3]), "Exp"),
    "classes out of order": (lambda n, x: one_hot_matmul(n, x, [1, 0, 2, 3, 4]), "MatMul"),
    "classes with an infinite weight": (
        lambda n, x: one_hot_matmul(n, x, table=np.float32(np.diag([1, np.inf, 1, 1, 1]))),
        "MatMul",
    ),
    "table addend that differs by position": (
        lambda n, x: n.Add(rows_of_table(n, x), floats(6, 1)),
        "Add",
    ),
    "sigmoid is an output": (sigmoid_is_an_output, "Sigmoid"),
}


@pytest.mark.parametrize("case", DECLINES)
def test_declines(case):
    build, kept = DECLINES[case]
    assert kept in optimized_operators(build)


def step_names(build):
    net = Net()
    results = build(net, net.input("x", ["n", 5, 8]))
    return [step.name for step in net.load(*results).steps]


def test_chains_and_residuals_fuse_with_their_producer():
    def block(net, x):
        return [net.Relu(net.Add(net.Mul(net.MatMul(x, floats(8, 8)), floats(8)), x))]

    assert step_names(block) == ["MatMul+Mul+Add+Relu"]


def test_elementwise_nodes_after_a_reshape_fuse_with_the_producer():
    def reshaped(net, x):
        rows = net.Reshape(net.MatMul(x, floats(8, 8)), [0, 5, 2, 4])
        return [net.Relu(net.Add(rows, floats(2, 4)))]

    assert step_names(reshaped) == ["MatMul+Add+Relu"]


def test_concat_operands_are_written_in_place():
    def concatenated(net, x):
        return [net.Concat(net.MatMul(x, floats(8, 32)), net.MatMul(x, floats(8, 48)), axis=2)]

    assert step_names(concatenated) == ["MatMul+MatMul"]


def test_a_graph_output_ends_its_fusion_group():
    def with_intermediate_output(net, x):
        middle = net.Relu(net.MatMul(x, floats(8, 8)))
        return [net.Exp(net.Neg(middle)), middle]

    assert step_names(with_intermediate_output) == ["MatMul+Relu", "Neg+Exp"]


def test_a_broadcast_value_is_not_recomputed_for_each_element():
    def scaled(net, x):
        return [net.Mul(x, net.Exp(net.ReduceMax(x, [2])))]

    assert step_names(scaled) == ["ReduceMax+Exp", "Mul"]


@pytest.mark.parametrize("with_constant", [False, True])
def test_equal_parts_in_two_layouts_are_concatenated_as_they_are(with_constant):
    def concatenated(net, x):
        x = net.Slice(x, [0], [1])
        parts = [net.Transpose(x, perm=[0, 1, 3, 2]), net.Neg(x)]
        return net.Concat(*parts, *[floats(1, 4, 6, 6)] * with_constant, axis=1)

    assert optimized_operators(concatenated)["Transpose"] == 1


def test_rules_that_undo_each_other_terminate():
    def swap(rewriter, node):
        return rewriter.op(node.op.name, *reversed(node.operands))

    net = Net()
    source = open_source(net.model(net.Add(net.input("x", [2]), 1.0)).SerializeToString())
    graph = source.build(InputTypes(source, {}, Assumptions(())).speculative, source.outputs)
    rewrite(graph, [swap])
    verify(graph)
    assert [node.op.name for node in graph.nodes] == ["Add"]


def copying_convolutions(middle):
    """Run Conv, `middle`, Conv, and list those that copy their input. The first always does."""
    net = Net()
    x = net.Conv(net.input("x", ["n", 24, "h", "w"]), floats(24, 24, 1, 1) / 5, floats(24) * 9)
    y = middle(net, x)
    proto = net.model(net.Conv(y, floats(24, 24, 1, 1)))
    feeds = ({"x": floats(*shape)} for shape in [(2, 24, 5, 7), (1, 24, 19, 2)])
    model = assert_matches_onnxruntime(proto, *feeds)
    return [step.name for step in model.steps if "(copy)" in step.name and "Conv" in step.name]


def exported_group_normalization(net, x):
    ones = np.ones(4, np.float32)
    normalized = net.InstanceNormalization(net.Reshape(x, [0, 4, -1]), ones, ones * 0)
    return net.Mul(net.Reshape(normalized, net.Shape(x)), floats(24, 1, 1))


def channel_shuffle(net, x):
    split = net.Reshape(x, net.Concat([0, 3, 8], net.Shape(x, start=2), axis=0))
    return net.Reshape(net.Transpose(split, perm=[0, 2, 1, 3, 4]), net.Shape(x))


def through_tokens(net, x):
    tokens = net.Transpose(net.Reshape(x, [0, 24, -1]), perm=[0, 2, 1])
    mixed = net.Transpose(net.MatMul(tokens, floats(24, 24)), perm=[0, 2, 1])
    return net.Add(net.Reshape(mixed, net.Shape(x)), x)


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.InstanceNormalization(x, floats(24), floats(24, seed=1)),
        lambda net, x: net.GroupNormalization(x, floats(24), floats(24, seed=1), num_groups=3),
        exported_group_normalization,
        channel_shuffle,
        through_tokens,
    ],
)
def test_the_layout_stays_nhwc(middle):
    assert len(copying_convolutions(middle)) == 1


def test_inexact_div_to_mul_applies_only_after_a_matmul():
    def divided(net, x):
        return [net.Div(net.MatMul(x, floats(8, 8)), 3.0), net.Div(x, 3.0)]

    assert step_names(divided) == ["MatMul+Mul", "Div"]


@pytest.mark.parametrize(
    ("options", "fires"), [({}, 1), ({"axes": [2, 3]}, 1), ({"axes": [2]}, 0), ({"power": 4.0}, 0)]
)
def test_rms_normalization(options, fires):
    assert optimized_operators(lambda net, x: rms_norm(net, x, **options))["RMSNorm"] == fires


@pytest.mark.parametrize(
    ("build", "fires"),
    [
        (lambda net, x, angles: apply_rope(net, x, *angles), True),
        (lambda net, x, angles: apply_rope(net, x, *angles, split=3), False),
        (lambda net, x, angles: apply_rope(net, x, angles[0], floats(6, 1)), False),
    ],
)
def test_rotary_embedding(build, fires):
    counts = optimized_operators(
        lambda net, x: build(net, x, (floats(6, 8), floats(6, 8, seed=1))), (2, 4, 6, 8)
    )
    assert ("Concat" not in counts) == fires


def tile_heads(net, x, times):
    """Repeat the heads as a whole (a, b, a, b), not each in a row as GQA does."""
    return net.Tile(x, [1, times, 1, 1])


@pytest.mark.parametrize(("repeat", "fires"), [(repeat_kv_heads, True), (tile_heads, False)])
def test_gqa_repeats_are_folded(repeat, fires):
    def attention(net, x):
        cache = net.Concat(*[net.Slice(x, [start], [start + 2], [1]) for start in (0, 3)], axis=2)
        keys = net.Mul(net.Transpose(repeat(net, cache, 3), perm=[0, 1, 3, 2]), 0.3)
        probabilities = net.Softmax(net.Add(net.MatMul(x, keys), floats(6, 1, 10)))
        return net.Transpose(net.MatMul(probabilities, repeat(net, cache, 3)), perm=[0, 2, 1, 3])

    counts = optimized_operators(attention, (2, 6, 5, 4))
    assert (counts["Expand"] + counts["Tile"] == 0) == fires
