"""RoiAlign and NonMaxSuppression in the random graphs."""

import numpy as np

NOT_IN_ONNXRUNTIME = ("RoiAlign",)  # It has none for the opset of these graphs.


def add_roi_align(graph, x):
    """Pool one region of each image."""
    if x.rank != 4:
        return None
    net, random = graph.net, graph.random
    starts = [random.uniform(-1, size) for size in x.shape[:0:-1]]
    roi = np.float32([*starts, *(start + random.uniform(0.1, 20) for start in starts)])
    batch = net.Shape(x.name, end=1)
    bins = random.randint(1, 7), random.randint(1, 7)
    y = net.RoiAlign(
        x.name,
        net.Expand(roi, net.Concat(batch, [4], axis=0)),
        net.Range(0, net.Squeeze(batch), 1),
        mode=random.choice(["avg", "max"]),
        coordinate_transformation_mode=random.choice(["half_pixel", "output_half_pixel"]),
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=random.randint(0, 3),
    )
    return y, (x.shape[0], *bins)


def add_non_max_suppression(graph, _):
    """Shift the graph's input, which is exact in every engine, by the indices selected from it."""
    net, random, x = graph.net, graph.random, graph.tensors[0]
    count = int(np.prod(x.shape))
    if count > 2000:
        return None
    scores = net.Round(net.Reshape(x.name, [-1, 1, count]))
    shape = net.Concat(net.Shape(x.name, end=1), [count, 4], axis=0)
    selected = net.NonMaxSuppression(
        net.Expand(np.round(graph.weights(count, 4, scale=3)), shape),
        scores,
        [random.choice([1, 5, 2**63 - 1])],
        random.choice([0.0, 0.25, 0.5]),
        random.choice([None, 0.0, 9.0]),
        center_point_box=random.randint(0, 1),
    )
    total = net.ReduceSum(net.Cast(net.Mod(selected, 7), to=1), keepdims=0)
    return net.Add(x.name, net.Div(net.Mod(total, 16.0, fmod=1), 16.0)), x.shape
