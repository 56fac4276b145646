"""Views, branches and loops whose sizes are computed from the input's data.

Each ends in a reduction over the axis whose size is unknown, so the graph can go on.
"""

import numpy as np

from tests.ops.test_control_flow import branch, loop_body


def _count(graph, most):
    """A vector of one integer from 1 to `most`, which every engine computes exactly."""
    net = graph.net
    positive = net.Cast(net.Greater(graph.tensors[0].name, 0.0), to=7)
    return net.Add(net.Mod(net.ReduceSum(net.Reshape(positive, [-1])), most), 1)


def _average(graph, x, y, axis):
    net, shape = graph.net, graph.shape_with(x, axis, 1)
    if x.shape[axis - 1] < 64:
        return net.ReduceMean(y, [axis]), shape
    # A long axis may be tiled to millions of terms, whose sum onnxruntime gets wrong in f32.
    return net.Cast(net.ReduceMean(net.Cast(y, to=11), [axis]), to=1), shape


def add_computed_view(graph, x):
    net, axis = graph.net, graph.axis(x)
    count = _count(graph, x.shape[axis - 1])

    def on_axis(others):
        before, after = (np.full(n, others) for n in (axis, x.rank - axis - 1))
        return net.Concat(before, count, after, axis=0)

    match graph.random.choice(["Slice", "Tile", "Pad", "Expand"]):
        case "Slice":
            step = graph.random.choice([[1], [2], count])
            y = net.Slice(x.name, net.Neg(count), [2**62], [axis], step)
        case "Tile":
            y = net.Tile(x.name, on_axis(1))
        case "Pad":
            y = net.Pad(x.name, net.Concat(count, net.Sub(1, count), axis=0), 0.5, [axis])
        case _:
            ramp = net.Range(0.0, net.Cast(net.Squeeze(count, [0]), to=1), 1.0)
            wide = net.Expand(net.ReduceMax(x.name, [axis]), on_axis(1))
            y = net.Add(wide, net.Reshape(net.Cos(ramp), on_axis(1)))
    return _average(graph, x, net.Tanh(y), axis)


def add_ragged_control_flow(graph, x):
    net, axis, label = graph.net, graph.axis(x), f"body{len(graph.net.nodes)}"
    count = _count(graph, 4)

    def choose(inner, is_long, name):
        short = branch(f"{name}a", lambda b: b.Slice(x.name, [0], count, [axis]))
        long = branch(f"{name}b", lambda b: b.Concat(b.Tanh(x.name), x.name, axis=axis))
        return inner.If(is_long, then_branch=long, else_branch=short)

    def iterate(body, iteration, state):
        more = choose(body, body.Equal(iteration, 1), f"{label}if")
        return None, body.Concat(body.Sin(state), more, axis=axis)

    if graph.random.random() < 0.5:
        return _average(graph, x, choose(net, net.Greater(count, 2), label), axis)
    trips, body = net.Squeeze(count, [0]), loop_body(label, 1, iterate)
    return _average(graph, x, net.Loop(trips, np.array(True), x.name, body=body), axis)
