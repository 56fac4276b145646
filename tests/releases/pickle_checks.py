"""A check of each object that record.py pickles, named as its file is.

Every later release must pass these, so they use public names and literal values alone.
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import emery

CHECKS = {}

# The recorded dense layer computes Relu(x @ [[1, -1], [2, 0], [0, 3]]).
X = np.float32([[1, 2, 3], [4, -5, 1]])
Y = [[5, 8], [0, 0]]


def register(check):
    CHECKS[check.__name__] = check
    return check


def assert_is_dense_layer(model):
    assert isinstance(model, emery.Model)
    assert {name: y.tolist() for name, y in model.run({"x": X}).items()} == {"y": Y}


@register
def model_from_bytes(model):
    assert_is_dense_layer(model)
    assert {step.executor for step in model.steps} == {"native"}


@register
def model_from_proto(model):
    assert_is_dense_layer(model)
    assert "native" not in {step.executor for step in model.steps}


@register
def model_with_options(model):
    assert model.inputs[0].shape == (emery.Dim("B"), 3)
    np.testing.assert_allclose(model(X), Y, atol=0.1)  # Its precision is int8.
    with pytest.raises(emery.DimensionMismatchError):
        model(np.zeros((3, 3), np.float32))


@register
def model_from_model_data(model):
    assert_is_dense_layer(model)


@register
def model_data_from_onnx(data):
    assert_is_dense_layer(emery.load(data))


@register
def model_data_from_code(data):
    """The only output is `y`, since `optimize` dropped the other before the pickling."""
    assert_is_dense_layer(emery.load(data, inputs={"x": "n,3"}))


@register
def dim(size):
    built = (emery.Dim("height") + 1) // 2 * emery.Dim("n").max(3)
    assert (size, hash(size)) == (built, hash(built))
    assert size.evaluate(height=7, n=2) == 12


@register
def tensor_info(inputs):
    (item,) = inputs
    assert (item.name, item.dtype, item.kind) == ("x", np.float32, "tensor")
    assert item.shape == (emery.Dim("n"), 3)


@register
def steps(items):
    (step,) = items
    assert (step.name, step.executor, step.nodes) == ("MatMul+Relu", "native", ("MatMul0", "Relu1"))


@register
def profile(report):
    assert isinstance(report, emery.Profile)
    (step,) = report.steps
    assert (step.name, step.nodes, step.flops) == ("MatMul+Relu", ("MatMul0", "Relu1"), 24)
    assert step.flops_per_second == pytest.approx(24 / step.seconds)
    assert min(step.share_of_peak, report.peak.flops_per_second, report.peak.bytes_per_second) > 0
    with tempfile.TemporaryDirectory() as folder:
        report.save_html(page := Path(folder, "report.html"))
        report.save_trace(trace := Path(folder, "trace.json"))
        assert step.name in page.read_text()
        assert step.name in [item["name"] for item in json.loads(trace.read_text())]


@register
def quantization_report(report):
    assert isinstance(report, emery.QuantizationReport)
    assert 0 < report.error < 0.2
    assert report.speedup > 0
    assert (report.quantized_layers, report.float_layers) == (("dense",), ())
    assert (report.calibration_samples, report.held_out_samples) == (24, 8)


@register
def error(exception):
    assert (type(exception), str(exception)) == (emery.ModelError, "the cause")


@register
def predictor(predict):
    rows = np.concatenate([X, X[:1]])  # More than its batch size.
    results = predict({"id": np.arange(3), **dict(zip("abc", rows.T, strict=True))})
    assert {name: column.tolist() for name, column in results.items()} == {
        "id": [0, 1, 2],
        "y": [*Y, Y[0]],
        "error": [""] * 3,
    }


@register
def predictor_of_images(predict):
    """The model gives each channel's mean. The options are a scale of 1 and BGR order."""
    Image.new("RGB", (5, 4), (10, 20, 30)).save(file := io.BytesIO(), "png")
    results = predict({"image": [file.getvalue(), b"not an image"]})
    assert results["y"][0].tolist() == [30, 20, 10]
    assert [bool(message) for message in results["error"]] == [False, True]


@register
def predictor_of_odd_types(predict):
    results = predict({"x": np.float32([[1, 2], [3, 4]])})
    assert results["error"].tolist() == ["", ""]
    assert list(results["maps"]) == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
    assert [row.tolist() for row in results["every_other"]] == [[1], [3]]
