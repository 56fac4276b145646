"""Measure how far one engine's outputs are from another's.

Rounding can decide a near-tie either way, which changes a label or the order of detections by far
more than any tolerance. So those are compared by the scores that chose them.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from scipy.optimize import linear_sum_assignment

from benchmarks.cases import Feeds
from benchmarks.catalog import model_path
from benchmarks.engines import ENGINES

Outputs = Sequence[Any]

# For each detector, the index of the output that its detections are sorted by.
_SCORE_OUTPUTS = {"ssdlite": 1, "ssdlite-crowded": 1, "faster-rcnn": 2}
_CLASSIFIERS = ("tfidf", "one-hot", "xgboost")


def relative_error(results: Outputs, expected: Outputs) -> float:
    """Return the largest difference in any output, relative to that output's absmax.

    Any difference in a shape, a type, a key, or a value that is not a finite float is infinite.
    """
    if len(results) != len(expected):
        return math.inf
    return max(map(_output_error, results, expected), default=0.0)


def _output_error(result: Any, expected: Any) -> float:
    if isinstance(expected, Mapping):
        if result.keys() != expected.keys():
            return math.inf
        result, expected = [result[key] for key in expected], list(expected.values())
    elif isinstance(expected, list):
        return relative_error(result, expected)
    result, expected = np.asarray(result), np.asarray(expected)
    are_floats = result.dtype.kind == expected.dtype.kind == "f"  # A reference may be in f64.
    if result.shape != expected.shape or not (are_floats or result.dtype == expected.dtype):
        return math.inf
    return float(_differences(result, expected).max(initial=0))


def _differences(result: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each element's difference, relative to the largest finite value expected."""
    if expected.dtype.kind != "f":
        return np.where(result == expected, 0, math.inf)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    with np.errstate(all="ignore"):
        differences = np.abs(result.astype(np.float64) - expected) / largest
    is_same = (result == expected) | (np.isnan(result) & np.isnan(expected))
    return np.where(is_same, 0, np.where(np.isnan(differences), math.inf, differences))


def unordered_error(results: Outputs, expected: Outputs) -> float:
    """Pair the rows one to one, in the same way for all outputs, and return the largest error."""
    if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in expected]:
        return math.inf
    count = len(expected[0])
    costs = np.zeros((count, count))
    for result, wanted in zip(results, expected, strict=True):
        differences = _differences(result[:, None], wanted[None])
        costs = np.maximum(costs, differences.max(tuple(range(2, differences.ndim))))
    pairs = linear_sum_assignment(np.minimum(costs, 1))
    return float(costs[pairs].max(initial=0))


def detections_error(results: Outputs, expected: Outputs, scores: int) -> float:
    """The same detections must be found, and may trade places only where their scores agree."""
    return max(unordered_error(results, expected), _output_error(results[scores], expected[scores]))


def choice_error(chosen: np.ndarray, scores: np.ndarray, axis: int) -> float:
    """Return how far the chosen indices' scores are below the best ones, relative to the absmax."""
    best = scores.max(axis)
    if chosen.shape != best.shape or not np.isin(chosen, range(scores.shape[axis])).all():
        return math.inf
    taken = np.take_along_axis(scores, np.expand_dims(chosen, axis), axis).squeeze(axis)
    return float((best - taken).max(initial=0) / np.abs(scores).max(initial=0) if best.size else 0)


def _scores_before_argmax(model: str, feeds: Feeds) -> np.ndarray:
    proto = onnx.load(model_path(model))
    (argmax,) = (node for node in proto.graph.node if node.op_type == "ArgMax")
    proto.graph.output.add(name=argmax.input[0])
    return ENGINES["onnxruntime"](proto.SerializeToString(), feeds, 1)()[-1]


def pipeline_error(model: str, feeds: Feeds, results: Outputs, expected: Outputs) -> float:
    """Return the error of a model of the second suite, against onnxruntime's outputs."""
    if model in _SCORE_OUTPUTS:
        return detections_error(results, expected, _SCORE_OUTPUTS[model])
    if model == "rt-detr":  # A TopK inside the model orders each image's queries.
        images = zip(zip(*results, strict=True), zip(*expected, strict=True), strict=True)
        return max(unordered_error(*image) for image in images)
    if model == "deeplab":
        return choice_error(results[0], _scores_before_argmax(model, feeds), 1)
    if model in _CLASSIFIERS:  # Their labels are 0, 1 and so on.
        rows = [list(row.values()) if isinstance(row, dict) else row for row in expected[1]]
        labels_error = choice_error(results[0], np.array(rows), 1)
        return max(labels_error, relative_error(results[1:], expected[1:]))
    return relative_error(results, expected)
