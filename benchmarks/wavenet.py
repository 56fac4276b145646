"""A stack of gated, dilated, causal convolutions with seeded weights, as WaveNet has."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def wavenet(channels: int, stacks: int, depth: int) -> onnx.ModelProto:
    """Build a network from `audio`, of shape [1, 1, T], to an output of the same shape.

    Each stack has `depth` layers, and the dilation doubles from one to the next.
    """
    generator, nodes, weights = np.random.default_rng(0), [], []

    def node(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, shape: tuple[int, int, int], dilation: int = 1) -> str:
        for each in (shape, shape[:1]):
            array = generator.standard_normal(each) / np.sqrt(shape[1] * shape[2])
            weights.append(numpy_helper.from_array(array.astype(np.float32), f"w{len(weights)}"))
        pads = [(shape[2] - 1) * dilation, 0]
        return node("Conv", x, *(w.name for w in weights[-2:]), dilations=[dilation], pads=pads)

    x, skips = conv("audio", (channels, 1, 2)), None
    for dilation in [2**level for level in range(depth)] * stacks:
        signal, gate = (conv(x, (channels, channels, 2), dilation) for _ in range(2))
        gated = node("Mul", node("Tanh", signal), node("Sigmoid", gate))
        skip = conv(gated, (channels, channels, 1))
        skips = node("Add", skips, skip) if skips else skip
        x = node("Add", x, conv(gated, (channels, channels, 1)))
    hidden = node("Relu", conv(node("Relu", skips), (channels, channels, 1)))
    inputs_and_outputs = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, "T"])]
        for name in ("audio", conv(hidden, (1, channels, 1)))
    ]
    graph = helper.make_graph(nodes, "wavenet", *inputs_and_outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
