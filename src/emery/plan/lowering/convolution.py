"""Convolution and pooling, with channels last."""

from dataclasses import replace
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.base.window import Window
from emery.ir.graph import Node, Value
from emery.kernels.channelwise import Channelwise, Combination
from emery.kernels.dots import Dots
from emery.kernels.panels import panel_order
from emery.kernels.product import Product
from emery.kernels.sliding import MOST_ROW_TAPS, Sliding
from emery.kernels.tile import choose_tile
from emery.ops.windows import sliding_window
from emery.plan.epilogue import Epilogue
from emery.plan.lowering import winograd
from emery.plan.lowering.movement import pad_into
from emery.plan.lowering.table import is_f32, lowers
from emery.plan.steps import Steps
from emery.plan.views import Buffer, View

# With fewer channels than this, one tap is too short a run for the register tile.
_FEW_CHANNELS = 16


@lowers("MaxPoolChannelsLast", "AveragePoolChannelsLast", when=is_f32, epilogue=True)
def _pool(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    source = steps.dense_rows(steps.view(node.operands[0]))
    batch, *places, channels = source.shape
    window = sliding_window((*places,), **node.attributes)
    if node.op.name.startswith("Max") and _slides(source, window):
        _slide(steps, source, window, [], epilogue)
        return
    if node.op.name.startswith("Max"):
        combination = Combination.MAXIMUM
    elif node.attributes["count_include_pad"]:
        combination = Combination.AVERAGE_WITH_PADDING
    else:
        combination = Combination.AVERAGE
    formula, operands = epilogue.finish()
    spec = Channelwise(combination, batch, channels, window, source.strides[:-1], formula)
    steps.run(spec, [source, *operands])


def _has_kernel(node: Node) -> bool:
    return is_f32(node) and all(isinstance(size, int) for size in node.operands[1].shape)


@lowers("ConvChannelsLast", when=_has_kernel, epilogue=True)
def _convolution(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    x, weights, *_ = node.operands
    filters, depth, *taps = dim.static_shape(weights.shape)
    groups = node.attributes["group"]
    # The shape rule has required these channels, whatever symbol the input has for them.
    source = replace(steps.view(x), shape=(*x.shape[:-1], depth * groups))
    attributes: dict[str, Any] = node.attributes | {"kernel_shape": taps}
    window = sliding_window(x.shape[1:-1], **attributes)
    flops = 2 * node.output.size * depth * window.tap_count
    epilogue.first("Add", node.optional_input(2))
    if depth == 1 and filters == groups > 1:
        _depthwise(steps, source, weights, window, epilogue, flops)
    elif (
        groups == 1 and weights.array is not None and _has_few_filters(steps, weights.array, window)
    ):
        _dots(steps, source, weights.array, window, epilogue, flops)
    elif groups == 1 and (tilings := winograd.best_tilings(steps, node, window)):
        assert weights.array is not None
        winograd.lower(steps, source, weights.array, window, epilogue, tilings, flops)
    else:
        _direct(steps, source, weights, window, groups, epilogue, flops)


def _depthwise(
    steps: Steps, source: View, weights: Value, window: Window, epilogue: Epilogue, flops: Size
) -> None:
    source = steps.dense_rows(source)
    if weights.array is None:
        taps = steps.dense(steps.view(weights).moved(0, -1))
    else:
        taps = steps.constant(np.moveaxis(weights.array, 0, -1))
    if _slides(source, window):
        _slide(steps, source, window, [taps], epilogue, flops)
        return
    formula, operands = epilogue.finish()
    batch, channels, strides = source.shape[0], source.shape[-1], source.strides[:-1]
    spec = Channelwise(Combination.WEIGHTED_SUM, batch, channels, window, strides, formula)
    steps.run(spec, [source, taps, *operands], flops=flops)


def _slides(source: View, window: Window) -> bool:
    is_row = window.taps[-1] <= MOST_ROW_TAPS and window.result[-1] not in (0, 1)
    return is_row and isinstance(source.shape[-1], int) and window.tap_count <= MOST_ROW_TAPS**2


def _slide(
    steps: Steps,
    source: View,
    window: Window,
    weights: list[View],
    epilogue: Epilogue,
    flops: Size = 0,
) -> None:
    (channels,) = dim.static_shape(source.shape[-1:])
    padding = steps.constant(np.full(channels, 0 if weights else -np.inf, F32))
    formula, operands = epilogue.finish()
    spec = Sliding(bool(weights), source.shape[0], channels, window, source.strides[:-1], formula)
    steps.run(spec, [source, padding, *weights, *operands], flops=flops)


def _has_few_filters(steps: Steps, weights: np.ndarray, window: Window) -> bool:
    (filters, channels), lanes = weights.shape[:2], steps.target.lanes
    run = channels * (window.taps[-1] if _last_taps_adjoin(window) else 1)
    return filters <= max(lanes // 4, 1) and run >= lanes and window.result[-1] != 1


def _dots(
    steps: Steps, source: View, weights: np.ndarray, window: Window, epilogue: Epilogue, flops: Size
) -> None:
    source, window = _without_padding(steps, source, window)
    depth, window = _with_merged_taps(weights.shape[1], window)
    stored = steps.constant(np.moveaxis(weights, 1, -1))
    formula, operands = epilogue.finish()
    spec = Dots(source.shape[0], depth, len(weights), window, source.strides[:-1], formula)
    steps.run(spec, [source, stored, *operands], flops=flops)


def _direct(
    steps: Steps,
    source: View,
    weights: Value,
    window: Window,
    groups: int,
    epilogue: Epilogue,
    flops: Size,
) -> None:
    filters, group_channels, *taps = dim.static_shape(weights.shape)
    columns, depth = filters // groups, group_channels
    tile = choose_tile(steps.target, columns)
    # The weights as [group][taps...][channel][filter].
    grouped = (groups, columns, group_channels, *taps)
    order = (0, *range(3, len(grouped)), 2, 1)
    if weights.array is None:
        right = steps.view(weights).regrouped(grouped).transposed(order)
        right = steps.reshape(right, (groups, window.tap_count * depth, columns))
    else:
        matrices = weights.array.reshape(grouped).transpose(order)
        right = steps.constant(panel_order(matrices, tile.columns, depth_axes=1 + window.rank))
    is_ready = source.is_dense and not window.is_padded
    if groups == 1 and (depth < _FEW_CHANNELS or is_ready) and _last_taps_adjoin(window):
        source, window = _without_padding(steps, source, window)
        depth, window = _with_merged_taps(depth, window)
    source = steps.dense_rows(source)
    # Groups that are each one panel wide make one product, and share its tables of rows.
    is_grouped = groups > 1 and columns == tile.columns and weights.array is not None
    apart = 1 if is_grouped else groups
    zeros = [steps.constant(np.zeros(depth * groups // apart, F32))] if window.is_padded else []
    formula, operands = epilogue.finish(
        lambda view: view.regrouped((*view.shape[:-1], apart, filters // apart)).moved(-2, 0)
    )
    spec = Product(
        batch=(apart,),
        rows=(source.shape[0], *window.result),
        depth=depth,
        columns=filters // apart,
        left=(group_channels, *source.strides[:-1]),
        right=right.strides if weights.array is None else right.strides[:1],
        packed=weights.array is not None,
        tile=tile,
        epilogue=formula,
        window=window,
        is_grouped=is_grouped,
    )
    steps.run(spec, [source, right, *zeros, *operands], flops=flops)


def _last_taps_adjoin(window: Window) -> bool:
    return window.taps[-1] > 1 and window.dilations[-1] == 1


def _with_merged_taps(channels: int, window: Window) -> tuple[int, Window]:
    """In a dense source without padding, a row of taps is one longer tap."""
    if not _last_taps_adjoin(window):
        return channels, window
    return channels * window.taps[-1], replace(window, taps=(*window.taps[:-1], 1))


def _without_padding(steps: Steps, source: View, window: Window) -> tuple[View, Window]:
    """A dense source with its padding written out, so that a row of taps is one run of memory."""
    if not window.is_padded:
        return steps.dense(source), window
    margins = [(0, 0), *zip(window.pads_before, window.pads_after, strict=True), (0, 0)]
    shape = tuple(size + sum(margin) for size, margin in zip(source.shape, margins, strict=True))
    padded = Buffer(F32, shape).view
    pad_into(steps, source, margins, padded)
    none = (0,) * window.rank
    return padded, replace(window, source=shape[1:-1], pads_before=none, pads_after=none)
