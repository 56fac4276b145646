"""Import torchvision even beside a CPU build of PyTorch, with which its compiled operators fail.

An export only records calls of `nms` and `roi_align`, so slow stand-ins for them are enough.
"""

import importlib
import sys
from types import ModuleType

import torch
from torch import Tensor

_SCHEMAS = {
    "nms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "qnms": "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    "roi_align": "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height,"
    " SymInt pooled_width, int sampling_ratio, bool aligned) -> Tensor",
}


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    from torchvision.ops import box_iou

    kept, waiting = [], scores.argsort(descending=True, stable=True)
    while len(waiting):
        kept.append(int(waiting[0]))
        waiting = waiting[1:][box_iou(boxes[waiting[:1]], boxes[waiting[1:]])[0] <= threshold]
    return torch.tensor(kept, dtype=torch.int64)


def _has_ops() -> bool:
    return True


def import_torchvision() -> ModuleType:
    try:
        return importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
    for name, schema in _SCHEMAS.items():
        torch.library.define(f"torchvision::{name}", schema)
    torchvision = importlib.import_module("torchvision")
    roi_align = sys.modules["torchvision.ops.roi_align"]
    torch.library.impl("torchvision::nms", "CPU", _nms)
    torch.library.impl("torchvision::roi_align", "CPU", vars(roi_align)["_roi_align"].__wrapped__)
    for module in (torchvision.extension, roi_align):
        vars(module)["_has_ops"] = _has_ops
    return torchvision
