"""Long graphs of many topologies, each built with about the requested number of nodes."""

import numpy as np

from tests.support.net import Net

GRAPH_BUILDERS = {}


def long_graph(name, count):
    net = Net()
    outputs = GRAPH_BUILDERS[name](net, count)
    return net.model(*(outputs if isinstance(outputs, list) else [outputs]))


def register(build):
    """Register a function that adds `count` nodes to a `Net` and returns the outputs."""
    GRAPH_BUILDERS[build.__name__] = build
    return build


def chain(*sizes, nodes=1, dtype=np.float32):
    """Register a chain of links, given a function that adds one link of `nodes` nodes.

    The input has the shape `sizes`.
    """

    def decorate(link):
        def build(net, count):
            x = net.input("x", sizes, dtype)
            for index in range(count // nodes):
                x = link(net, x, index)
            return x

        GRAPH_BUILDERS[link.__name__] = build
        return link

    return decorate


def weights(index, *sizes):
    return np.random.default_rng(index).standard_normal(sizes, np.float32) / 8


@chain(2, 8)
def unary(net, x, index):
    return net.Tanh(x)


@chain(2, 8)
def identities(net, x, index):
    return net.Identity(x)


@chain("n", 8, nodes=3)
def elementwise(net, x, index):
    return net.Tanh(net.Add(net.Mul(x, 1 + index / 2**16), weights(index, 8)))


@chain("n", 8, nodes=2, dtype=np.float16)
def float16_chain(net, x, index):
    return net.Tanh(net.Add(x, np.float16(index % 100)))


@chain("n", 8, nodes=3)
def dense_layers(net, x, index):
    return net.Relu(net.Add(net.MatMul(x, weights(index, 8, 8)), weights(index, 8)))


@chain("n", 4, "h", "w", nodes=2)
def convolutions(net, x, index):
    return net.Relu(net.Conv(x, weights(index, 4, 4, 3, 3), pads=[1] * 4))


@register
def scaled_convolution(net, count):
    x = net.Conv(net.input("x", [1, 4, 6, 6]), weights(0, 4, 4, 3, 3))
    for index in range(count):
        x = net.Add(x, weights(index, 4, 1, 1))
    return x


@chain(2, 3, 4)
def transposes(net, x, index):
    return net.Transpose(x, perm=[1, 2, 0])


@register
def transpose_then_chain(net, count):
    x = net.Transpose(net.input("x", [2, 3, 4]), perm=[1, 2, 0])
    for _ in range(count):
        x = net.Tanh(x)
    return x


@chain(2, 12)
def reshapes(net, x, index):
    return net.Reshape(x, [2 + index % 3, -1])


@chain(2, 12, nodes=2)
def reshapes_between_activations(net, x, index):
    return net.Tanh(net.Reshape(x, [2 + index % 3, -1]))


@chain(2, 12, nodes=2)
def reshapes_between_transposes(net, x, index):
    return net.Transpose(net.Reshape(x, [2 + index % 3, -1]))


@chain("n", 8)
def slices(net, x, index):
    return net.Slice(x, [1], [2**62], [0])


@chain("n", 8)
def pads(net, x, index):
    return net.Pad(x, [1, 0, 0, 0])


@chain("n", 8, nodes=2)
def residuals(net, x, index):
    return net.Add(x, net.Tanh(x))


@chain("n", 8, nodes=2)
def quantized(net, x, index):
    qparams = np.float32(0.1 + index % 7), np.uint8(128)
    return net.DequantizeLinear(net.QuantizeLinear(x, *qparams), *qparams)


@chain("n", 8, nodes=5)
def shape_arithmetic(net, x, index):
    batch = net.Add(net.Gather(net.Shape(x), [0]), [0])
    return net.Reshape(x, net.Concat(batch, [-1], axis=0))


def fan_out(net, count):
    x = net.input("x", ["n", 8])
    return [net.Mul(x, 2.0 + index) for index in range(count)]


@register
def many_outputs(net, count):
    return fan_out(net, count)


@register
def wide_sum(net, count):
    return net.Sum(*fan_out(net, count))


@register
def wide_concat(net, count):
    return net.Concat(*fan_out(net, count), axis=0)


@register
def wide_split(net, count):
    x = net.Transpose(net.input("x", [8, count]))
    return net.Concat(*map(net.Tanh, net.Split(x, outputs=count, num_outputs=count)), axis=1)


@register
def many_inputs(net, count):
    return net.Sum(*(net.input(f"x{index}", ["n", 8]) for index in range(count)))


@register
def duplicates(net, count):
    x = net.input("x", ["n", 8])
    return net.Sum(*(net.Tanh(net.Neg(x)) for _ in range(count // 2)))


@register
def constants(net, count):
    folded = net.constant(weights(0, 256))
    for index in range(count):
        folded = net.Add(folded, float(index))
    return net.Add(net.input("x", [256]), folded)


@register
def cast_sizes(net, count):
    sizes = net.input("sizes", [2], np.int64)
    for _ in range(count):
        sizes = net.Cast(sizes, to=7)
    return net.Reshape(net.input("x", [2, 8]), sizes)


@register
def data_dependent_sizes(net, count):
    x = net.input("x", [8])
    for _ in range(count // 2):
        x = net.Compress(x, net.Greater(x, 0.0))
    return x


def build_body(label, x, count):
    """Build a subgraph of `count` nodes, and return it with its output."""
    body = Net(label=label)
    for index in range(count // 2):
        x = body.Tanh(body.Add(x, weights(index, 8)))
    return body, x


@register
def long_branches(net, count):
    x, graphs = net.input("x", [2, 8]), {}
    for name in ("then_branch", "else_branch"):
        body, result = build_body(name, x, count // 2)
        graphs[name] = body.graph(result)
    return net.If(net.input("condition", [], bool), **graphs)


@register
def many_captures(net, count):
    x, body = net.input("x", [8]), Net(label="body")
    parts = [
        net.Neg(weights(index, 256)) if index % 2 else net.Mul(x, 2.0 + index)
        for index in range(count)
    ]
    graph = body.graph(body.Concat(*parts, axis=0))
    return net.If(net.input("condition", [], bool), then_branch=graph, else_branch=graph)


@register
def long_loop(net, count):
    body, result = build_body("body", "state", count)
    body.input("iteration", [], np.int64)
    condition = body.input("keep_going", [], bool)
    body.input("state", [2, 8])
    return net.Loop(np.int64(2), None, net.input("x", [2, 8]), body=body.graph(condition, result))
