"""Parts of a transformer that passes look for: sibling products, and one token read."""


def _project(graph, x, n):
    k = x.shape[-1]
    return graph.net.MatMul(x.name, graph.weights(k, n, scale=k**-0.5))


def add_sibling_products(graph, x):
    net, n, m = graph.net, graph.size(), graph.size()
    parts = net.Relu(_project(graph, x, n)), net.Add(_project(graph, x, m), graph.weights(m))
    return net.Concat(*parts, axis=-1), (*x.shape[:-1], n + m)


def add_gated_products(graph, x):
    n = graph.size()
    gate = graph.net.Sigmoid(_project(graph, x, n))
    return graph.net.Mul(gate, _project(graph, x, n)), (*x.shape[:-1], n)


def add_one_position_of_a_product(graph, x):
    """Read one position of a product's result, so that the selection moves up through the graph."""
    if x.rank < 3:
        return None
    net, n, axis = graph.net, graph.size(), graph.random.randrange(1, x.rank - 1)
    product, shape, size = _project(graph, x, n), [*x.shape[:-1], n], x.shape[axis - 1]
    if not size:
        return None
    index = graph.random.randrange(-size, size)
    if graph.random.random() < 0.5:
        return net.Gather(product, index, axis=axis), shape[: axis - 1] + shape[axis:]
    shape[axis - 1] = 1
    return net.Slice(product, [index], [index + 1 or size], [axis]), shape
