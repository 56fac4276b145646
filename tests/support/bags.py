"""The loops that stand for an EmbeddingBag, in the forms that PyTorch's two exporters write."""

import numpy as np

from tests.ops.test_control_flow import branch, loop_body

FOREVER = np.int64(2**63 - 1)


def untyped_body(label, carried, build):
    """Like `loop_body`, but onnxruntime takes loop-carried values of any type."""
    graph = loop_body(label, carried, build)
    for state in graph.input[2:]:
        state.ClearField("type")
    return graph


def sliced_bags(net, table, ids, offsets, kind="ReduceSum", weights=None):
    """The TorchScript exporter's form: a scan output, and a lookup in each iteration."""
    edges = net.Concat(offsets, net.Shape(ids), axis=0)
    ends = net.Slice(edges, [1], [FOREVER])

    def iterate(body, i):
        bounds = [body.Unsqueeze(body.Gather(each, i), [0]) for each in (edges, ends)]
        rows = body.Gather(table, body.Slice(ids, *bounds, [0]))
        if weights:
            rows = body.Mul(rows, body.Unsqueeze(body.Slice(weights, *bounds, [0]), [1]))
        return None, getattr(body, kind)(rows, [0], keepdims=0)

    body = loop_body(f"bag{len(net.nodes)}", 0, iterate)
    return net.Loop(net.Size(ends), np.array(True), body=body)


def listed_bags(net, table, ids, offsets, kind="ReduceSum", weights=None, padding=None):
    """The dynamo exporter's form: a while loop fills a sequence, and an empty bag gives zeros.

    `padding` is the index to leave out, or an array that flags those to leave out.
    """
    label, count = f"bag{len(net.nodes)}", net.Size(offsets)
    edges = net.Concat(offsets, net.Shape(ids), axis=0)
    factors = net.Unsqueeze(weights or net.Expand([1.0], net.Shape(ids)), [1])
    rows = net.Mul(net.Gather(table, ids), factors)
    zeros = net.Expand([0.0], net.Concat([1], net.Shape(table, start=1), axis=0))

    def iterate(body, _, i, items):
        if padding is None:
            at = body.Reshape(i, [-1])
            start, end = (body.Slice(edges, body.Add(at, k), body.Add(at, k + 1)) for k in (0, 1))
            is_empty, choose = body.Equal(start, end), lambda b: b.Slice(rows, start, end)
        else:
            start, end = (body.Gather(edges, body.Add(i, k)) for k in (0, 1))
            kept = _positions_without(body, ids, padding, start, end)
            is_empty, choose = body.Equal(body.Size(kept), 0), lambda b: b.Gather(rows, kept)
        row = body.If(
            is_empty,
            then_branch=branch(f"{label}empty", lambda _: zeros),
            else_branch=branch(f"{label}full", lambda b: getattr(b, kind)(choose(b), [0])),
        )
        following = body.Add(i, 1)
        return body.Less(following, count), following, body.SequenceInsert(items, row)

    initial, body = (np.int64(0), net.SequenceEmpty()), untyped_body(label, 2, iterate)
    _, items = net.Loop(FOREVER, net.Less(0, count), *initial, body=body, outputs=2)
    return net.ConcatFromSequence(items, axis=0)


def _positions_without(net, ids, padding, start, end):
    def iterate(body, _, j, kept):
        def append(b):
            return b.Concat(kept, b.Reshape(j, [1]), axis=0)

        index = body.Gather(ids, j)
        more = body.If(
            body.Gather(padding, index) if np.ndim(padding) else body.Equal(index, padding),
            then_branch=branch(f"{body.label}skip", lambda _: kept),
            else_branch=branch(f"{body.label}keep", append),
        )
        following = body.Add(j, 1)
        return body.Less(following, end), following, more

    body = untyped_body(f"{net.label}filter", 2, iterate)
    return net.Loop(FOREVER, net.Less(start, end), start, np.int64([]), body=body, outputs=2)[1]
