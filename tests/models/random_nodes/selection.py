"""ArgMax, ArgMin, Hardmax, TopK and Unique. Only the input, which no engine rounds, has ties."""

MADE_BY_PASSES = ("Downsample", "FusedArgReduce", "Interpolate", "ResizeSizes")


def _input_with_ties(graph):
    x = graph.tensors[0]
    return x, graph.random.choice([x.name, graph.net.Round(x.name)])


def add_arg_reduction(graph, _):
    net, (x, source) = graph.net, _input_with_ties(graph)
    axis, search = graph.axis(x), graph.random.choice([net.ArgMax, net.ArgMin])
    if graph.random.random() < 0.3:
        source = net.Softmax(source, axis=axis)
    indices = search(source, axis=axis, select_last_index=graph.random.randint(0, 1))
    return net.Cast(indices, to=1), graph.shape_with(x, axis, 1)


def add_hardmax(graph, _):
    x, source = _input_with_ties(graph)
    return graph.net.Hardmax(source, axis=graph.axis(x)), x.shape


def add_top_k(graph, x):
    takes_indices = graph.random.random() < 0.5
    x, source = _input_with_ties(graph) if takes_indices else (x, x.name)
    axis, largest = graph.axis(x), graph.random.randint(0, 1)
    k = graph.random.randint(1, x.shape[axis - 1])
    results = graph.net.TopK(source, [k], axis=axis, largest=largest, outputs=2)
    return graph.net.Cast(results[takes_indices], to=1), graph.shape_with(x, axis, k)


def add_unique(graph, _):
    """Replace each element by the number of times that it occurs."""
    net, (x, source) = graph.net, _input_with_ties(graph)
    _, _, inverse, counts = net.Unique(source, sorted=graph.random.randint(0, 1), outputs=4)
    occurrences = net.Cast(net.Gather(counts, inverse), to=1)
    return net.Reshape(net.Reciprocal(occurrences), net.Shape(source), allowzero=1), x.shape
