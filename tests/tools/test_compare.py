"""`emery compare`."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from emery.tools.comparison.distance import distance
from emery.tools.comparison.divergence import Comparison
from emery.tools.comparison.engines import emery_engine
from emery.tools.inspection import loaded_graph
from tests.support.net import Net, floats
from tests.support.tflite import TfliteBuilder


def chain(wrong=None, length=9):
    """Load a chain of Adds, in which the node numbered `wrong` adds a different constant."""
    net = Net()
    x = net.input("x", [3])
    for number in range(length):
        x = net.Add(x, 2.0 if number == wrong else 1.0, name=f"node{number}", out=f"t{number}")
    return net.load(x, backend="reference")


@pytest.mark.parametrize("against", ["reference", "onnxruntime", "f32"])
def test_engines_that_agree(emery, against):
    report = emery(f"compare model.onnx both.npz --against {against} --json")
    assert (report["agrees"], report["first_divergence"]) == (True, None)
    assert report["outputs"] == [{"name": "file", "error": 0, "detail": ""}]


def test_another_precision_diverges_at_the_first_matmul(emery):
    net = Net()
    x = net.Relu(net.input("x", [64, 256]))
    for number in range(2):
        x = net.MatMul(x, floats(256, 256, seed=number), name=f"<script>[red]{number}")
    onnx.save(net.model(x), "wide.onnx")
    assert emery("compare wide.onnx --precision int8 --against f32 --json")["agrees"]
    line = "compare wide.onnx --against int8 --tolerance 1e-4"
    assert "The first node to diverge is '<script>[red]0'" in emery(line, status=1)


def test_a_lost_nan_is_traced_to_its_node(emery):
    net = Net()
    maximum = net.ReduceMax(net.Abs(net.input("x", [2])), name="maximum")
    onnx.save(net.model(net.Neg(maximum)), "nan.onnx")
    np.save("x.npy", np.float32([2, np.nan]))
    first = emery("compare nan.onnx x.npy --against onnxruntime --json", 1)["first_divergence"]
    assert (first["node"], first["error"]) == ("maximum", None)


def test_other_formats(emery):
    lite = TfliteBuilder()
    lite.set_outputs(lite.op("NEG", lite.op("ABS", lite.input("x", (2, 3)))))
    Path("model.tflite").write_bytes(lite.to_bytes())
    assert emery("compare model.tflite --json")["agrees"]
    emery("convert model.onnx -o model.nnef")
    assert emery("compare model.nnef --json")["agrees"]
    with pytest.raises(SystemExit, match="not an ONNX model"):
        emery("compare model.tflite --against onnxruntime")


@pytest.mark.parametrize("wrong", [0, 3, 8])
@pytest.mark.parametrize("needs_fusion", [False, True])
def test_the_first_wrong_node_is_named(wrong, needs_fusion):
    right, faulty = (emery_engine(model, {"x": floats(3)}) for model in (chain(), chain(wrong)))

    def engine(names):
        return (right if needs_fusion and len(names) > 1 else faulty)(names)

    first = Comparison(loaded_graph(chain()), (engine, right), 1e-4).first_divergence()
    assert (first.node, first.tensor) == (f"node{wrong}", f"t{wrong}")
    assert first.needs_fusion == needs_fusion


@pytest.mark.parametrize(
    ("result", "expected", "error"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([2, np.nan, np.inf]), 0.5),
        (np.float32([np.inf, 1]), np.float32([-np.inf, 1]), math.inf),
        (np.float32([1e-9]), np.float32([0]), math.inf),
        (np.float32([[1]]), np.float32([1]), math.inf),
        (np.int64([10**6]), np.int64([10**6 + 1]), math.inf),
        (np.zeros(0), np.zeros(0), 0),
        ([{"a": 1.0, "b": 4.0}], [{"b": 4.0, "a": 2.0}], 0.25),
        ([np.ones(2)], [], math.inf),
    ],
)
def test_distances(result, expected, error):
    assert distance(result, expected).error == error
