"""DepthToSpace, SpaceToDepth, Col2Im and CenterCropPad."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from emery.base import dim
from emery.base.dtypes import PRIMITIVE
from emery.base.types import PartialTensorType, TensorType, Type
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.checks import (
    check_choice,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    partial_sizes,
    resolve_axes,
)
from emery.ops.registry import composite, operator
from emery.ops.terms import Term
from emery.ops.windows import Integers, sliding_window, tap_slices


def _to_nhwc(build: GraphBuilder, x: Value, blocksize: int, mode: str) -> Term:
    """Check an input and its attributes, and transpose it to NHWC, the layout of nearby Convs."""
    check_rank(x, 4, 4)
    check_positive(blocksize=blocksize)
    check_choice("mode", mode, ("DCR", "CRD"))
    return Term(build, x).transpose(0, 2, 3, 1)


@composite("DepthToSpace")
def depth_to_space(build: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    pixels = _to_nhwc(build, x, blocksize, mode)
    batch, height, width, in_channels = pixels.shape
    out_channels = in_channels // blocksize**2
    if mode == "DCR":
        blocks = pixels.reshape(batch, height, width, blocksize, blocksize, out_channels)
        blocks = blocks.transpose(0, 1, 3, 2, 4, 5)
    else:
        blocks = pixels.reshape(batch, height, width, out_channels, blocksize, blocksize)
        blocks = blocks.transpose(0, 1, 4, 2, 5, 3)
    result = blocks.reshape(batch, height * blocksize, width * blocksize, out_channels)
    return result.transpose(0, 3, 1, 2).value


@composite("SpaceToDepth")
def space_to_depth(build: GraphBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    pixels = _to_nhwc(build, x, blocksize, mode)
    batch, height, width, channels = pixels.shape
    blocks = pixels.reshape(
        batch, height // blocksize, blocksize, width // blocksize, blocksize, channels
    )
    blocks = blocks.transpose(0, 1, 3, *((2, 4, 5) if mode == "DCR" else (5, 2, 4)))
    return blocks.reshape(*blocks.shape[:3], channels * blocksize**2).transpose(0, 3, 1, 2).value


@composite("CenterCropPad")
def center_crop_pad(build: GraphBuilder, x: Value, shape: Value, *, axes: Integers = None) -> Value:
    resolved_axes = list(resolve_axes(range(x.rank) if axes is None else axes, x.rank))
    with build.requirements_for("CenterCropPad") as context:
        check_shape(context, shape, len(resolved_axes))
    current = build.cast(build.sizes([x.shape[axis] for axis in resolved_axes]), shape.dtype)
    growth = Term(build, shape) - current
    # An odd amount of padding or cropping has its smaller half at the beginning.
    before = growth.op("Max", 0) / 2 - (-growth).op("Max", 0) / 2
    return build.op(
        "Pad", x, before.op("Concat", growth - before, axis=0).value, None, resolved_axes
    )


def col2im_window(image: Any, block: Any, **attributes: Any) -> Any:
    return sliding_window(tuple(image), kernel_shape=block, auto_pad="NOTSET", **attributes)


def _col2im_type(
    context: InferenceContext,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    **attributes: Any,
) -> Type:
    check_rank(x, 3, 3)
    image, block = partial_sizes(image_shape), partial_sizes(block_shape)
    if image is None or block is None:
        return PartialTensorType(x.dtype)
    channels = None if None in block else x.shape[1] // dim.product(filter(None, block))
    shape = context.fill_unknown([x.shape[0], channels, *image])
    if all(isinstance(size, int) for size in block):
        window = col2im_window(shape[2:], block, **attributes)
        for count in window.output_shape:
            context.require_at_least(count, 0, "the count of blocks that fit and the minimum")
        blocks = dim.product(window.output_shape)
        check_shape(context, x, shape[0], shape[1] * window.tap_count, blocks)
    return TensorType(common_dtype([x], PRIMITIVE), shape)


@operator("Col2Im", _col2im_type, cost=costs.unbounded)
def col2im(
    x: ndarray,
    image_shape: ndarray,
    block_shape: ndarray,
    *,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    image, block = image_shape.tolist(), block_shape.tolist()
    window = col2im_window(image, block, dilations=dilations, pads=pads, strides=strides)
    columns = x.reshape(len(x), x.shape[1] // math.prod(block), *block, *window.output_shape)
    by_tap = np.moveaxis(columns, (0, 1), (window.rank, window.rank + 1))
    result = np.zeros((*columns.shape[:2], *image), x.dtype)
    for tap, slices in tap_slices(window):
        if slices:
            result[:, :, *slices[1]] += by_tap[tap][:, :, *slices[0]]
    return result
