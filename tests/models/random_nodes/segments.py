"""Bags of a tensor's rows, whose loops become SegmentReduce."""

from tests.support.bags import listed_bags, sliced_bags

MADE_BY_PASSES = ["SegmentReduce", "CheckRange", "Require"]


def add_bags(graph, x):
    if x.rank != 2:
        return None
    net, choose = graph.net, graph.random.choice
    rows = net.Range(0, net.Gather(net.Shape(x.name), 0), 1)
    ids = net.Concat(rows, net.Div(rows, 2), rows, axis=0)
    kind, form = (
        choose(["ReduceSum", "ReduceMean", "ReduceMax"]),
        choose([sliced_bags, listed_bags]),
    )
    # The first bag is an extra one, since no sequence of bags may be empty.
    offsets = net.Concat([0], net.Mul(rows, choose([1, 2, 3])), axis=0)
    pooled = net.Slice(form(net, x.name, ids, offsets, kind), [1], [2**62])
    return net.Reshape(pooled, net.Shape(x.name)), x.shape
