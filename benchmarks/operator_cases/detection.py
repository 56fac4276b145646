"""RoiAlign and NonMaxSuppression."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from tests.support.net import Net, floats

Case = tuple[onnx.ModelProto, dict[str, np.ndarray]]
_NO_LIMIT = 2**63 - 1


def _boxes(count: int, extent: float, largest: float) -> np.ndarray:
    rng = np.random.default_rng(count)
    sizes = rng.uniform(0.1, 1, (count, 2)) * largest
    starts = rng.random((count, 2)) * (extent - sizes)
    return np.hstack([starts, starts + sizes]).astype(np.float32)


def _one_node(
    op_type: str, feeds: dict[str, np.ndarray], *constants: object, **attributes: object
) -> Case:
    net = Net()
    inputs = [net.input(name, x.shape, x.dtype) for name, x in feeds.items()]
    return net.model(getattr(net, op_type)(*inputs, *constants, **attributes)), feeds


def _nms(classes: int, count: int, limit: int, min_score: float | None = None) -> Case:
    scores = np.random.default_rng(0).random((1, classes, count), np.float32)
    feeds = {"boxes": _boxes(count, 640, 200)[None], "scores": scores}
    return _one_node("NonMaxSuppression", feeds, [limit], 0.5, min_score)


def _roi_align(
    count: int, channels: int, size: int, bins: int = 7, largest: int = 28, **attributes: object
) -> Case:
    feeds = {
        "x": floats(1, channels, size, size),
        "rois": _boxes(count, size, min(size, largest)),
        "images": np.zeros(count, np.int64),
    }
    return _one_node("RoiAlign", feeds, output_height=bins, output_width=bins, **attributes)


CASES: dict[str, Callable[[], Case]] = {
    "NonMaxSuppression, 10 boxes": partial(_nms, 1, 10, _NO_LIMIT),
    "NonMaxSuppression, 90 classes of 2,000, scores over 0.8": partial(
        _nms, 90, 2000, _NO_LIMIT, 0.8
    ),
    "NonMaxSuppression, 90 classes of 2,000, at most 20": partial(_nms, 90, 2000, 20),
    "NonMaxSuppression, 20,000 boxes": partial(_nms, 1, 20_000, _NO_LIMIT),
    "NonMaxSuppression, 20,000 boxes, at most 100": partial(_nms, 1, 20_000, 100),
    "RoiAlign, 2 regions of 8×16×16": partial(_roi_align, 2, 8, 16, sampling_ratio=2),
    "RoiAlign, 2 regions of 256×200×200": partial(_roi_align, 2, 256, 200, sampling_ratio=2),
    "RoiAlign, 2 large regions of 256×200×200": partial(
        _roi_align, 2, 256, 200, largest=200, sampling_ratio=2
    ),
    "RoiAlign, 300 regions of 256×50×50": partial(_roi_align, 300, 256, 50, sampling_ratio=2),
    "RoiAlign, adaptive, 100 regions of 256×50×50": partial(_roi_align, 100, 256, 50, 14),
    "RoiAlign, max, 100 regions of 64×50×50": partial(_roi_align, 100, 64, 50, mode="max"),
    "RoiAlign, 8 crops of 3×224×224": partial(_roi_align, 8, 3, 224, 64),
}
