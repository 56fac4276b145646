"""`TFLite_Detection_PostProcess`, against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import emery
from tests.support.net import assert_close, assert_native
from tests.support.tflite import TfliteBuilder, litert

ANCHORS = 150
OPTIONS = {
    "max_detections": 12,
    "max_classes_per_detection": 1,
    "num_classes": 5,
    "nms_score_threshold": 0.5,
    "nms_iou_threshold": 0.4,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
_QPARAMS = {"encodings": (0.02, 128), "scores": (1 / 16, 0), "anchors": (1 / 256, 0)}


def post_process(dtype=np.float32, width=4, columns=6, batch=1, custom=None, **changes):
    lite = TfliteBuilder()
    qparams = _QPARAMS if dtype == np.uint8 else {}
    anchors = np.random.default_rng(0).integers(40, 200, (ANCHORS, 4))
    inputs = (
        lite.input("encodings", [batch, ANCHORS, width], dtype, qparams.get("encodings")),
        lite.input("scores", [batch, ANCHORS, columns], dtype, qparams.get("scores")),
        lite.constant((anchors / (1 if qparams else 256)).astype(dtype), qparams.get("anchors")),
    )
    custom = custom or flexbuffers.Dumps(OPTIONS | changes)
    kind = "TFLite_Detection_PostProcess"
    return lite.set_outputs(*lite.op(kind, *inputs, dtypes=[np.float32] * 4, custom=custom))


def _feeds(model, confident):
    """Scores pass the threshold for `confident` anchors. Quantized ones tie, also with it."""
    rng = np.random.default_rng(confident)
    encodings, scores = (rng.random((1, *item.shape[1:]), np.float32) for item in model.inputs)
    scores[:, confident:] *= 0.4
    if model.inputs[0].dtype == np.uint8:
        return (encodings * 256).astype(np.uint8), (scores * 16).astype(np.uint8)
    return encodings * 4 - 2, scores


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"dtype": np.uint8},
        {"width": 8, "columns": 5, "batch": -1, "max_classes_per_detection": 3},
        {"max_classes_per_detection": 7, "max_detections": 200},
        {"use_regular_nms": True, "max_classes_per_detection": 2},
        {"use_regular_nms": True, "dtype": np.uint8, "detections_per_class": 3},
        {"use_regular_nms": True, "dtype": np.uint8, "nms_score_threshold": 0, "columns": 5},
    ],
    ids=str,
)
def test_detections_match_litert(case):
    contents, options = post_process(**case).to_bytes(), OPTIONS | case
    models = [emery.load(contents, backend=backend) for backend in ("native", "reference")]
    assert_native(models[0])
    for confident in (ANCHORS, 2, 0):
        encodings, scores = _feeds(models[0], confident)
        *expected, count = litert(contents)(encodings, scores).values()
        # LiteRT does not write every row, and leaves in them whatever its arena held.
        rows, per_box = np.arange(expected[0].shape[1]), options["max_classes_per_detection"]
        if options.get("use_regular_nms"):
            is_written = rows < options["max_detections"]
        else:
            is_written = (rows // per_box < count) & (rows % per_box < options["num_classes"])
        for array in expected:
            array[:, ~is_written] = 0
        assert (count > 0) == (confident > 0 or options["nms_score_threshold"] == 0)
        for model in models:
            boxes, *rest = model.run({"encodings": encodings, "scores": scores}).values()
            assert_close(boxes, expected[0], 1e-6)
            assert_close(rest, [*expected[1:], count], 0)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"custom": b"abc"}, "cut short or damaged"),
        ({"num_classes": "five"}, "num_classes is not a number"),
        ({"max_detections": None}, "max_detections is 0"),
        ({"nms_iou_threshold": 1.5}, "nms_iou_threshold is 1.5"),
        ({"columns": 9}, "5 classes, but scores for 9"),
        ({"width": 3}, "encoded in 3 numbers"),
        ({"batch": 2}, "1200"),
    ],
)
def test_bad_options_and_shapes_are_refused(case, message):
    with pytest.raises(emery.Error, match=message):
        emery.load(post_process(**case).to_bytes())
