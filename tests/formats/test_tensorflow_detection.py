"""TensorFlow's operators for detectors need no NumPy step."""

import numpy as np
import pytest

from tests.formats.test_tensorflow_files import constant, load, node, placeholder
from tests.support.net import assert_close, assert_native, floats

_BOXES = np.float32([[0, 0, 1, 1], [0, 0, 1, 0.9], [2, 2, 3, 3], [4, 4, 5, 5]])
_SCORES = np.float32([0.5, 0.75, 1, 0])
_PADDED = {"pad_to_max_output_size": "b: true"}


@pytest.mark.parametrize(
    ("version", "thresholds", "attributes", "expected"),
    [
        ("", [], {}, [[2, 1, 3]]),
        ("V3", ["iou", "score"], {}, [[2, 1]]),
        ("V4", ["iou", "score"], _PADDED, [[2, 1, 0], 2]),
        ("V5", ["iou", "score", "score"], _PADDED, [[2, 1, 0], [1, 0.75, 0], 2]),
    ],
)
@pytest.mark.parametrize("is_limit_fed", [False, True])
def test_nms(version, thresholds, attributes, expected, is_limit_fed):
    model = load(
        placeholder("boxes", -1, 4),
        placeholder("scores", -1),
        placeholder("most", dtype="DT_INT32") if is_limit_fed else constant("most", [3]),
        constant("iou", [0.5]),
        constant("score", [0.0]),
        node(
            "y", f"NonMaxSuppression{version}", "boxes", "scores", "most", *thresholds, **attributes
        ),
        outputs=[f"y:{i}" for i in range(len(expected))],
    )
    assert_native(model)
    feeds = {"boxes": _BOXES, "scores": _SCORES} | ({"most": np.int32(3)} if is_limit_fed else {})
    assert [result.tolist() for result in model.run(feeds).values()] == expected


@pytest.mark.parametrize(("iou", "expected"), [(0.5, [1]), (1.5, [1, 0])])
def test_nms_with_no_score_threshold_drops_nan_and_negative_infinity(iou, expected):
    model = load(
        placeholder("boxes", -1, 4),
        placeholder("scores", -1),
        constant("most", [4]),
        constant("iou", [iou]),
        node("y", "NonMaxSuppressionV2", "boxes", "scores", "most", "iou"),
    )
    assert model(_BOXES, np.float32([-2, -1, np.nan, -np.inf])).tolist() == expected


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
def test_crop_and_resize(method):
    model = load(
        placeholder("x", -1, -1, -1, 3),
        placeholder("boxes", -1, 4),
        placeholder("images", -1, dtype="DT_INT32"),
        constant("size", [3, 2], 2),
        node("y", "CropAndResize", "x", "boxes", "images", "size", method=f's: "{method}"'),
    )
    assert_native(model)
    x, boxes = floats(2, 5, 5, 3), np.float32([[0, 0.25, 1, 0.5]])
    assert_close(model(x, boxes, np.int32([1])), x[1:, ::2, 1:3])
