"""The benchmark's comparison of outputs, which must excuse near-ties and nothing else."""

import math

import numpy as np
import pytest

from benchmarks.agreement import choice_error, detections_error, relative_error
from benchmarks.speed import TOLERANCE

BOXES = np.array([[0, 0, 10, 10], [20, 20, 40, 40], [5, 5, 50, 50]], np.float32)
SCORES = np.array([0.9, 0.500001, 0.5], np.float32)
LABELS = np.array([3, 1, 2])
DETECTIONS = [BOXES, SCORES, LABELS]


def test_equal_outputs_of_every_kind_have_no_error():
    special = np.array([np.nan, np.inf, 0], np.float32)
    outputs = [special, np.zeros((0, 4)), LABELS, np.array(["a"], object), [{"a": 0.5}], [BOXES]]
    assert relative_error(outputs, outputs) == 0


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (np.array([10**9 + 1]), np.array([10**9])),
        (LABELS.astype(np.int32), LABELS),
        (np.array([np.nan, 1]), np.array([0.0, 1])),
        (np.array([0.0, 1]), np.array([np.nan, 1])),
        (np.array([1e-9]), np.zeros(1)),
        (np.zeros((0, 3)), np.zeros((0, 4))),
        (np.array(["a"], object), np.array(["b"], object)),
        ([{"a": 0.5}], [{"b": 0.5}]),
        ([BOXES], [BOXES, BOXES]),
    ],
)
def test_differences_that_rounding_cannot_explain_are_infinite(result, expected):
    assert relative_error([SCORES, result], [SCORES, expected]) == math.inf


def test_the_values_of_maps_are_compared():
    assert relative_error([[{0: 0.25, 1: 0.5}]], [[{1: 0.5, 0: 0.5}]]) == 0.5


@pytest.mark.parametrize(
    ("rows", "is_right"), [([0, 2, 1], True), ([1, 0, 2], False), ([0, 1, 1], False), ([0], False)]
)
def test_only_detections_with_equal_scores_may_trade_places(rows, is_right):
    error = detections_error([output[rows] for output in DETECTIONS], DETECTIONS, 1)
    assert (error <= TOLERANCE) == is_right


def test_a_label_stays_with_its_box():
    assert detections_error([BOXES, SCORES, LABELS[[0, 2, 1]]], DETECTIONS, 1) > TOLERANCE


def test_no_detections_match_no_detections():
    nothing = [output[:0] for output in DETECTIONS]
    assert detections_error(nothing, nothing, 1) == 0


@pytest.mark.parametrize(("label", "is_right"), [(0, True), (1, True), (2, False), (-3, False)])
def test_a_label_is_right_if_its_score_ties_with_the_best(label, is_right):
    error = choice_error(np.array([label]), np.array([[0.4, 0.399999, 0.2]]), 1)
    assert (error <= TOLERANCE) == is_right
