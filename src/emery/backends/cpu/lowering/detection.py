"""Lower RoiAlign and NonMaxSuppression."""

import numpy as np

from emery.backends.cpu.kernels.nms import ListBoxes, SelectBoxes
from emery.backends.cpu.kernels.prefix_sums import PrefixSums
from emery.backends.cpu.kernels.roi_align import (
    CopyMarkedPixels,
    MarkSampledPixels,
    Regions,
    RoiAlign,
    has_few_channels,
    mark_words,
)
from emery.backends.cpu.kernels.roi_taps import RoiSampling
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import F32, I64
from emery.ir.graph import Node, Value
from emery.plan.views import Buffer, View

_TO_NHWC = (0, 2, 3, 1)
_LIMIT_DTYPES = (I64, F32, F32)


def _is_read_as_nhwc(builder: PlanBuilder, value: Value) -> bool:
    return any(
        user.op.name == "Transpose" and tuple(user.attributes["perm"] or ()) == _TO_NHWC
        for user in builder.users.get(value, ())
    )


def _sampled_as_nhwc(
    builder: PlanBuilder, images: View, regions: Regions, region_operands: list[View]
) -> View:
    """The images as NHWC that the kernel can read. A copy holds only what the regions sample."""
    nhwc = images.transpose(_TO_NHWC)
    if nhwc.has_contiguous_rows or has_few_channels(nhwc.shape[3]):
        return nhwc
    if not images.has_contiguous_rows:
        return builder.contiguous(nhwc)
    marks = Buffer(I64, (*nhwc.shape[:2], mark_words(nhwc.shape[2]))).view
    copy = Buffer(F32, nhwc.shape).view
    builder.add_kernel(MarkSampledPixels(regions), [*region_operands, marks], "mark")
    builder.add_kernel(
        CopyMarkedPixels(images.shape, images.strides), [marks, images, copy], "copy"
    )
    return copy


@lowers("RoiAlign", when=is_f32)
def _roi_align(builder: PlanBuilder, node: Node) -> None:
    x, corners, image_indices = node.operands
    attributes, (image_count, channels, height, width) = node.attributes, x.shape
    sampling = RoiSampling(
        (height, width),
        (attributes["output_height"], attributes["output_width"]),
        attributes["sampling_ratio"],
        attributes["spatial_scale"],
        is_half_pixel=attributes["coordinate_transformation_mode"] == "half_pixel",
        takes_maximum=attributes["mode"] == "max",
    )
    regions = Regions(corners.shape[0], image_count, image_indices.dtype, sampling)
    operands = [builder.contiguous(builder.view(value)) for value in (corners, image_indices)]
    images = _sampled_as_nhwc(builder, builder.view(x), regions, operands)
    # With one bin, the two layouts are the same.
    writes_nhwc = sampling.bins == (1, 1) or _is_read_as_nhwc(builder, node.output)
    result = builder.allocate(node.output, _TO_NHWC if writes_nhwc else None)
    spec = RoiAlign(regions, channels, images.strides, writes_nhwc)
    builder.add_kernel(spec, [*operands, images, result])


def _nms_limits(node: Node) -> list[Value | None]:
    """The most boxes for a class, and the IoU and score thresholds. An empty one is absent."""
    inputs = map(node.optional_input, range(2, 5))
    return [value if value and value.size != 0 else None for value in inputs]


def _has_native_dtypes(node: Node) -> bool:
    limits = zip(_nms_limits(node), _LIMIT_DTYPES, strict=True)
    return node.operands[0].dtype == F32 and all(not x or x.dtype == dtype for x, dtype in limits)


@lowers("NonMaxSuppression", when=_has_native_dtypes, binds_symbols=True)
def _non_max_suppression(builder: PlanBuilder, node: Node) -> None:
    boxes = builder.view(node.operands[0])
    scores = builder.contiguous_rows(builder.view(node.operands[1]))
    images, classes, capacity = scores.shape
    max_selected, _, score_threshold = limits = _nms_limits(node)
    if max_selected and max_selected.array is not None:
        capacity = dim.minimum(capacity, max(max_selected.array.item(), 0))
    limit_views = [
        builder.view(value) if value else builder.constant(np.zeros(1, dtype))
        for value, dtype in zip(limits, _LIMIT_DTYPES, strict=True)
    ]
    units = images * classes
    indices, counts, starts = (Buffer(I64, (units, n)).view for n in (capacity, 1, 1))
    spec = SelectBoxes(
        scores.shape,
        boxes.strides,
        scores.strides,
        capacity,
        is_centered=bool(node.attributes["center_point_box"]),
        has_score_threshold=score_threshold is not None,
    )
    builder.add_kernel(spec, [boxes, scores, *limit_views, indices, counts])
    total = Buffer(I64, (1,)).view
    builder.add_kernel(PrefixSums(units), [counts, starts, total], "count", binds=node.new_symbols)
    operands = [indices, counts, starts, builder.allocate(node.output)]
    builder.add_kernel(ListBoxes(images, classes, capacity), operands, "list")
