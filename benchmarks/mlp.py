"""Menoh's example network: so small that running it measures the cost of a call."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

INPUT = np.arange(6, dtype=np.float32).reshape(2, 3)

PARAMETERS = {
    "W1": np.arange(-6, 6, dtype=np.float32).reshape(4, 3),
    "b1": np.arange(-2, 2, dtype=np.float32),
    "W2": np.arange(-10, 10, dtype=np.float32).reshape(5, 4),
    "b2": np.arange(-2, 3, dtype=np.float32),
}


def menoh_mlp(wrong_shapes: bool = True) -> onnx.ModelProto:
    """Build the network, by default with the wrong shapes that Menoh's own file declares.

    That file declares its input and outputs as vectors, and b2 as one element too short.
    """
    shapes = {"input": (2, 3), "fc1": (2, 4), "fc2": (2, 5)}
    shapes |= {name: array.shape for name, array in PARAMETERS.items()}
    if wrong_shapes:
        shapes |= {"input": (3,), "fc1": (4,), "fc2": (5,), "b2": (4,)}

    def declare(*names: str) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, shapes[n]) for n in names]

    nodes = [
        helper.make_node("Gemm", ["input", "W1", "b1"], ["sum1"], transB=1),
        helper.make_node("Relu", ["sum1"], ["fc1"]),
        helper.make_node("Gemm", ["fc1", "W2", "b2"], ["sum2"], transB=1),
        helper.make_node("Relu", ["sum2"], ["fc2"]),
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in PARAMETERS.items()]
    inputs, outputs = declare("input", *PARAMETERS), declare("fc1", "fc2")
    graph = helper.make_graph(nodes, "MLP", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=3, opset_imports=[helper.make_opsetid("", 8)])
