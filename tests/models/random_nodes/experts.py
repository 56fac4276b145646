"""Products of a tensor's rows with matrices that their values select."""

NOT_IN_ONNXRUNTIME = ["GroupedMatMul"]


def add_grouped_matmul(graph, x):
    if x.rank != 2 or x.shape == (0,):
        return None
    net, (k,) = graph.net, x.shape
    rows = net.Range(0, net.Gather(net.Shape(x.name), 0), 1)
    indices = net.Mod(net.Add(net.Unsqueeze(rows, [1]), [0, 2]), 3)
    bias = graph.random.choice([None, graph.weights(3, k)])
    products = net.GroupedMatMul(x.name, graph.weights(3, k, k, scale=1 / k), indices, bias)
    return net.ReduceSum(products, [1], keepdims=0), x.shape
