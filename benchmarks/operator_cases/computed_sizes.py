"""Operators whose result's size is given by the values in a feed."""

from functools import partial

import numpy as np
import onnx

from benchmarks.cases import Feeds
from tests.support.net import Net, floats


def one_node(op_type: str, *inputs: object) -> tuple[onnx.ModelProto, Feeds]:
    """A tuple is the shape of a float input. All the inputs are fed."""
    net, feeds = Net(), {}
    for number, value in enumerate(inputs):
        array = floats(*value) if isinstance(value, tuple) else np.array(value)
        feeds[net.input(f"x{number}", array.shape, array.dtype)] = array
    return net.model(getattr(net, op_type)(*feeds)), feeds


CASES = {
    "Slice by computed values, 16×8": partial(one_node, "Slice", (16, 8), [2], [9]),
    "Slice by computed values, 1024×1024": partial(
        one_node, "Slice", (1024, 1024), [10, 100], [1000, 900]
    ),
    "Reshape by computed values, 16×8": partial(one_node, "Reshape", (16, 8), [4, -1]),
    "Reshape by computed values, 1024×1024": partial(one_node, "Reshape", (1024, 1024), [64, -1]),
    "Expand by computed values, to 16×8": partial(one_node, "Expand", (1, 8), [16, 8]),
    "Expand by computed values, to 1024×1024": partial(one_node, "Expand", (1024, 1), [1024, 1024]),
    "Range by computed values, 10": partial(one_node, "Range", 0, 10, 1),
    "Range by computed values, 1,000,000": partial(one_node, "Range", 5, 3_000_005, 3),
}
