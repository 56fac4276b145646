"""Scatters with reductions, and the operators on sequences that are lowered to indexing."""

import numpy as np

MADE_BY_PASSES = ["ScatterGathered"]


def _indices(graph, size, count):
    return np.int64([graph.random.randrange(-size, size) for _ in range(count)])


def add_scatter_with_reduction(graph, x):
    """Combine some slices along an axis with others, as a graph net passes its messages."""
    net, axis, count = graph.net, graph.axis(x), graph.size()
    sources, targets = (_indices(graph, x.shape[axis - 1], count) for _ in range(2))
    messages = net.Gather(net.Tanh(x.name), sources, axis=axis)
    messages = graph.random.choice([net.Identity, net.Neg])(messages)
    indices = net.Expand(targets.reshape(-1, *[1] * (x.rank - 1 - axis)), net.Shape(messages))
    reduction = graph.random.choice(["add", "mul", "max", "min"])
    return net.ScatterElements(x.name, indices, messages, axis=axis, reduction=reduction), x.shape


def _for_each_item(graph, x, limit):
    """A number below `limit` for each item of the batch."""
    net = graph.net
    items = net.Range(0, net.Gather(net.Shape(x.name), 0), 1)
    return net.Mod(net.Add(items, graph.random.randrange(limit)), limit)


def add_tensor_scatter(graph, x):
    net, axis = graph.net, graph.axis(x)
    size, mode = x.shape[axis - 1], graph.random.choice(["linear", "circular"])
    count = graph.random.randint(1, size)
    starts = _for_each_item(graph, x, size if mode == "circular" else size - count + 1)
    update = net.Neg(net.Slice(x.name, [0], [count], [axis]))
    return net.TensorScatter(x.name, update, starts, axis=axis, mode=mode), x.shape


def add_reverse_sequence(graph, x):
    lengths = graph.net.Add(_for_each_item(graph, x, x.shape[0]), 1)
    return graph.net.ReverseSequence(x.name, lengths, batch_axis=0, time_axis=1), x.shape


def add_selection(graph, _):
    """Negate the positive elements of the graph's input, which is exact in every engine."""
    net, x = graph.net, graph.tensors[0]
    is_positive = net.Greater(x.name, 0.0)
    selected = net.Compress(x.name, net.Reshape(is_positive, [-1]))
    return net.ScatterND(
        x.name, net.Transpose(net.NonZero(is_positive)), net.Neg(selected)
    ), x.shape
