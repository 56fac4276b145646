"""Sampling at computed coordinates, and the rarer kinds of pooling and unpooling."""

import numpy as np

MADE_BY_PASSES = ("SampleGroups", "MaxPoolIndices")
NOT_IN_ONNXRUNTIME = ("GlobalLpPool",)


def _for_each_batch_item(graph, x, array):
    net = graph.net
    return net.Expand(array, net.Concat(net.Shape(x.name, end=1), [1] * array.ndim, axis=0))


def add_grid_sample(graph, x):
    if x.rank != 4 or min(x.shape[1:]) < 2:
        return None
    points, choose = (graph.size(), graph.size()), graph.random.choice
    mode = choose(["linear", "nearest", "cubic"])
    # onnxruntime pads a cubic sample's center as well as its taps.
    padding_mode = "zeros" if mode == "cubic" else choose(["zeros", "border", "reflection"])
    grid = _for_each_batch_item(graph, x, graph.weights(*points, 2, scale=0.7))
    y = graph.net.GridSample(
        x.name, grid, mode=mode, padding_mode=padding_mode, align_corners=choose([0, 1])
    )
    return y, (x.shape[0], *points)


def add_deformable_convolution(graph, x):
    attributes, pixels = graph.window(x)
    if x.rank != 4 or min(pixels) < 1:
        return None
    channels, out_channels, kernel = x.shape[0], graph.size(), attributes["kernel_shape"]
    groups = graph.random.choice([1, 2 - channels % 2])
    taps = int(np.prod(kernel))
    weights = graph.weights(out_channels, channels, *kernel, scale=(channels * taps) ** -0.5)
    offsets, mask = (
        _for_each_batch_item(graph, x, graph.weights(groups * taps * width, *pixels))
        for width in (2, 1)
    )
    y = graph.net.DeformConv(
        x.name, weights, offsets, None, mask, offset_group=groups, **attributes
    )
    return y, (out_channels, *pixels)


def add_lp_pool(graph, x):
    attributes, pixels = graph.window(x)
    if x.rank < 3 or min(pixels) < 1:
        return None
    p = graph.random.randint(1, 3)
    if graph.random.random() < 0.3:
        return graph.net.GlobalLpPool(x.name, p=p), (x.shape[0], *[1] * len(pixels))
    return graph.net.LpPool(x.name, p=p, **attributes), (x.shape[0], *pixels)


def add_unpooling(graph, _):
    """Pool and unpool the graph's input, whose maxima are the same in every engine."""
    net, x = graph.net, graph.tensors[0]
    attributes, pixels = graph.window(x)
    if x.rank < 3 or min(pixels) < 1:
        return None
    pooled, indices = net.MaxPool(x.name, outputs=2, **attributes)
    window = {"kernel_shape": [1] * len(pixels)}
    if np.greater(pixels, x.shape[1:]).any():
        return net.Sin(net.Cast(net.Mod(indices, 7), to=1)), (x.shape[0], *pixels)
    return net.MaxUnpool(pooled, indices, net.Shape(x.name), **window), x.shape


def add_col2im(graph, x):
    if x.rank != 4:
        return None
    block = [graph.random.choice([n for n in (1, 2, 3) if x.shape[0] % n == 0]), 1]
    block = block[:: graph.random.choice([1, -1])]
    strides = [graph.random.randint(1, 2) for _ in block]
    image = (np.subtract(x.shape[1:], 1) * strides + block).tolist()
    columns = graph.net.Reshape(x.name, [0, x.shape[0], x.shape[1] * x.shape[2]])
    y = graph.net.Col2Im(columns, image, block, strides=strides)
    return y, (x.shape[0] // max(block), *image)
