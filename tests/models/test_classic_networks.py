"""The nine classic networks in the `onnx` wheel, with seeded weights in place of its constants."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import emery
from tests.support.net import assert_close, assert_native, floats, onnxruntime_session
from tests.support.onednn import assert_gemms_offloaded, needs_onednn

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
NETWORKS = ("bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50")
NETWORKS += ("shufflenet", "squeezenet", "vgg19", "zfnet512")


def with_seeded_weights(model):
    """Replace each ConstantOfShape by random weights, and drop a final Softmax."""
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = list(graph.node)
    del graph.node[:]
    for node in nodes:
        if node.op_type != "ConstantOfShape":
            graph.node.append(node)
            continue
        shape = shapes[node.input[0]]
        weights = rng.random(shape, np.float32) - np.float32(0.5)
        # Vectors may be variances, so they stay positive.
        weights = weights / 4 + 0.5 if len(shape) == 1 else weights * (12 / shape[1:].prod()) ** 0.5
        graph.initializer.append(
            numpy_helper.from_array(weights.astype(np.float32), node.output[0])
        )
    model.ir_version = 4
    if graph.node[-1].op_type == "Softmax":  # It would hide differences between the scores.
        graph.output[0].CopyFrom(onnx.ValueInfoProto(name=graph.node.pop().input[0]))
    return model


def check_network(name, **options):
    """Compare a network with onnxruntime, and return the model."""
    proto = with_seeded_weights(onnx.load(FOLDER / f"light_{name}.onnx"))
    model = emery.load(proto, **options)
    (item,) = model.inputs
    feeds = {item.name: floats(*item.shape)}
    assert_close(model(feeds[item.name]), onnxruntime_session(proto).run(None, feeds)[0], 1e-4)
    return model


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.slow
def test_matches_onnxruntime(name):
    assert_native(check_network(name))


@needs_onednn
@pytest.mark.parametrize("name", ["resnet50", "shufflenet", "inception_v1"])
def test_on_onednn(name):
    assert_gemms_offloaded(check_network(name, backend="onednn"))
