"""Graphs of many shapes, each with about as many nodes as is asked for."""

import numpy as np

from tests.support.net import Net

SHAPES = {}


def long_graph(name, count):
    net = Net()
    outputs = SHAPES[name](net, count)
    return net.model(*(outputs if isinstance(outputs, list) else [outputs]))


def shape(build):
    SHAPES[build.__name__] = build
    return build


def chain(*sizes, nodes=1, dtype=np.float32):
    """For a function that adds one link, of so many `nodes`."""

    def define(link):
        def build(net, count):
            x = net.input("x", sizes, dtype)
            for at in range(count // nodes):
                x = link(net, x, at)
            return x

        SHAPES[link.__name__] = build
        return link

    return define


def weights(at, *sizes):
    return np.random.default_rng(at).standard_normal(sizes, np.float32) / 8


@chain(2, 8)
def unary(net, x, at):
    return net.Tanh(x)


@chain(2, 8)
def identities(net, x, at):
    return net.Identity(x)


@chain("n", 8, nodes=3)
def elementwise(net, x, at):
    return net.Tanh(net.Add(net.Mul(x, 1 + at / 2**16), weights(at, 8)))


@chain("n", 8, nodes=2, dtype=np.float16)
def halves(net, x, at):
    return net.Tanh(net.Add(x, np.float16(at % 100)))


@chain("n", 8, nodes=3)
def dense_layers(net, x, at):
    return net.Relu(net.Add(net.MatMul(x, weights(at, 8, 8)), weights(at, 8)))


@chain("n", 4, "h", "w", nodes=2)
def convolutions(net, x, at):
    return net.Relu(net.Conv(x, weights(at, 4, 4, 3, 3), pads=[1] * 4))


@shape
def scaled_convolution(net, count):
    x = net.Conv(net.input("x", [1, 4, 6, 6]), weights(0, 4, 4, 3, 3))
    for at in range(count):
        x = net.Add(x, weights(at, 4, 1, 1))
    return x


@chain(2, 3, 4)
def transposes(net, x, at):
    return net.Transpose(x, perm=[1, 2, 0])


@shape
def sinking_transpose(net, count):
    x = net.Transpose(net.input("x", [2, 3, 4]), perm=[1, 2, 0])
    for _ in range(count):
        x = net.Tanh(x)
    return x


@chain(2, 12)
def reshapes(net, x, at):
    return net.Reshape(x, [2 + at % 3, -1])


@chain(2, 12, nodes=2)
def reshapes_between_work(net, x, at):
    return net.Tanh(net.Reshape(x, [2 + at % 3, -1]))


@chain(2, 12, nodes=2)
def reshapes_between_transposes(net, x, at):
    return net.Transpose(net.Reshape(x, [2 + at % 3, -1]))


@chain("n", 8)
def slices(net, x, at):
    return net.Slice(x, [1], [2**62], [0])


@chain("n", 8)
def pads(net, x, at):
    return net.Pad(x, [1, 0, 0, 0])


@chain("n", 8, nodes=2)
def residuals(net, x, at):
    return net.Add(x, net.Tanh(x))


@chain("n", 8, nodes=2)
def quantized(net, x, at):
    steps = np.float32(0.1 + at % 7), np.uint8(128)
    return net.DequantizeLinear(net.QuantizeLinear(x, *steps), *steps)


@chain("n", 8, nodes=5)
def shape_arithmetic(net, x, at):
    rows = net.Add(net.Gather(net.Shape(x), [0]), [0])
    return net.Reshape(x, net.Concat(rows, [-1], axis=0))


def branches(net, count):
    x = net.input("x", ["n", 8])
    return [net.Mul(x, 2.0 + at) for at in range(count)]


@shape
def many_outputs(net, count):
    return branches(net, count)


@shape
def wide_sum(net, count):
    return net.Sum(*branches(net, count))


@shape
def wide_concat(net, count):
    return net.Concat(*branches(net, count), axis=0)


@shape
def wide_split(net, count):
    x = net.Transpose(net.input("x", [8, count]))
    return net.Concat(*map(net.Tanh, net.Split(x, outputs=count, num_outputs=count)), axis=1)


@shape
def many_inputs(net, count):
    return net.Sum(*(net.input(f"x{at}", ["n", 8]) for at in range(count)))


@shape
def duplicates(net, count):
    x = net.input("x", ["n", 8])
    return net.Sum(*(net.Tanh(net.Neg(x)) for _ in range(count // 2)))


@shape
def constants(net, count):
    folded = net.constant(weights(0, 256))
    for at in range(count):
        folded = net.Add(folded, float(at))
    return net.Add(net.input("x", [256]), folded)


@shape
def cast_sizes(net, count):
    sizes = net.input("sizes", [2], np.int64)
    for _ in range(count):
        sizes = net.Cast(sizes, to=7)
    return net.Reshape(net.input("x", [2, 8]), sizes)


@shape
def data_dependent_sizes(net, count):
    x = net.input("x", [8])
    for _ in range(count // 2):
        x = net.Compress(x, net.Greater(x, 0.0))
    return x


def body_of(label, x, count):
    body = Net(label=label)
    for at in range(count // 2):
        x = body.Tanh(body.Add(x, weights(at, 8)))
    return body, x


@shape
def long_branches(net, count):
    x, graphs = net.input("x", [2, 8]), {}
    for name in ("then_branch", "else_branch"):
        body, result = body_of(name, x, count // 2)
        graphs[name] = body.graph(result)
    return net.If(net.input("condition", [], bool), **graphs)


@shape
def many_captures(net, count):
    x, body = net.input("x", [8]), Net(label="body")
    parts = [net.Neg(weights(at, 256)) if at % 2 else net.Mul(x, 2.0 + at) for at in range(count)]
    graph = body.graph(body.Concat(*parts, axis=0))
    return net.If(net.input("condition", [], bool), then_branch=graph, else_branch=graph)


@shape
def long_loop(net, count):
    body, result = body_of("body", "state", count)
    body.input("step", [], np.int64)
    holds = body.input("holds", [], bool)
    body.input("state", [2, 8])
    return net.Loop(np.int64(2), None, net.input("x", [2, 8]), body=body.graph(holds, result))
