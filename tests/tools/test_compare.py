"""`emery compare`."""

import math
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from emery.tools.comparison.distance import distance, rms_error
from emery.tools.comparison.divergence import Comparison
from emery.tools.comparison.engines import emery_engine
from emery.tools.inspection import loaded_graph
from tests.support.net import Net, floats
from tests.support.tflite import TfliteBuilder
from tests.support.timing import invent_times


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


@pytest.fixture
def fixed_times(monkeypatch):
    invent_times(monkeypatch, speedups=[3.0])


def save_scaling(path, factors, dtype=np.float32, label="t"):
    net = Net()
    x = net.input("x", ["n", 3], dtype)
    for number, factor in enumerate(factors):
        x = net.Mul(x, np.full((1, 3), factor, dtype), name=f"[b]{number}", out=f"{label}{number}")
    onnx.save(net.model(net.Neg(x, name="last", out="y")), path)


@pytest.mark.parametrize("models", ["a.onnx b.onnx", "b.onnx --against a.onnx"])
def test_a_second_file(emery, fixed_times, models):
    save_scaling("a.onnx", [2, 1, 3])
    save_scaling("b.onnx", [2, 1.25, 3])
    np.save("row.npy", np.float32([[1, 2, 4]]))
    report = emery(f"compare {models} row.npy --json", status=1)
    assert (report["model"], report["against"], report["tolerance"]) == ("b.onnx", "a.onnx", 1e-4)
    detail = "-30.0 against -24.0 at [0, 2]"
    assert report["outputs"] == [
        {"name": "y", "error": 0.25, "rms_error": pytest.approx(0.25), "detail": detail}
    ]
    assert report["first_divergence"]["tensor"] == "t1"
    text = emery(f"compare {models}", status=1)
    assert "The first node to diverge is '[b]1'" in text
    assert "b.onnx runs 3.00 times as fast: 1 ms against 3 ms." in text


def test_files_are_compared_only_where_their_names_match(emery, fixed_times):
    save_scaling("a.onnx", [2, 3])
    save_scaling("b.onnx", [3, 3], label="other")
    assert emery("compare a.onnx b.onnx --json", 1)["first_divergence"]["node"] == "last"
    net = Net()
    columns = net.Transpose(net.input("x", ["rows", 3]))
    unrelated = net.Unsqueeze(net.Mul(columns, -6.0), [0], out="t0")
    onnx.save(net.model(net.Transpose(net.Squeeze(unrelated, [0]), out="y")), "c.onnx")
    assert emery("compare a.onnx c.onnx --json")["first_divergence"] is None


def test_a_relu_that_a_quantizer_absorbed_is_no_divergence(emery, fixed_times):
    net = Net()
    onnx.save(
        net.model(net.Abs(net.Relu(net.Neg(net.input("x", [9])), out="t"), out="y")), "a.onnx"
    )
    net, qparams = Net(), (0.02, np.uint8(0))
    codes = net.QuantizeLinear(net.Neg(net.input("x", [9]), out="t"), *qparams)
    onnx.save(net.model(net.Abs(net.DequantizeLinear(codes, *qparams), out="y")), "b.onnx")
    assert emery("compare a.onnx b.onnx --tolerance 0.05 --json")["first_divergence"] is None


def test_a_file_in_low_precision_gets_the_same_feeds_and_a_wider_tolerance(emery, fixed_times):
    save_scaling("a.onnx", [0.1])
    save_scaling("half.onnx", [0.1], np.float16)
    report = emery("compare a.onnx half.onnx --json")
    assert report["tolerance"] == 0.05
    assert 1e-4 < report["outputs"][0]["error"] < 2e-3


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "output", "message"),
    [
        ("z", [1, 3], "f4", "y", "inputs differ: only 'a.onnx' has 'x'; only 'b.onnx' has 'z'"),
        ("x", [1, 3], "f4", "z", "outputs differ: only 'a.onnx' has 'y'; only 'b.onnx' has 'z'"),
        ("x", [1, 4], "f4", "y", "input 'x' is f32[n, 3] in 'a.onnx', but f32[1, 4] in 'b.onnx'"),
        ("x", [1, 3], "i4", "y", "input 'x' is f32[n, 3] in 'a.onnx', but i32[1, 3] in 'b.onnx'"),
    ],
)
def test_files_that_do_not_match(emery, name, shape, dtype, output, message):
    save_scaling("a.onnx", [2])
    net = Net()
    onnx.save(net.model(net.Neg(net.input(name, shape, dtype), out=output)), "b.onnx")
    with pytest.raises(SystemExit, match=re.escape(message)):
        emery("compare a.onnx b.onnx")


def test_a_second_file_that_is_missing_or_given_twice(emery):
    with pytest.raises(SystemExit, match=r"cannot read .*missing\.onnx"):
        emery("compare model.onnx missing.onnx")
    emery("compare model.onnx model.onnx --against f32", status=2)
    assert "either a second model or --against" in emery.errors


@pytest.mark.parametrize(
    ("result", "expected", "error"),
    [
        (np.float32([3, 3, -np.inf]), np.float32([3, 4, -np.inf]), 0.2),
        (np.float32([3, 0]), np.float32([3, -np.inf]), math.inf),
        (np.float32([np.nan]), np.float32([1]), math.inf),
        (np.float32([1]), np.float32([0]), math.inf),
        (np.int64([1, 2, 3, 4]), np.int64([1, 2, 3, 9]), 0.25),
        (np.zeros(0), np.zeros(0), 0),
    ],
)
def test_rms_errors(result, expected, error):
    assert rms_error(result, expected) == error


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
