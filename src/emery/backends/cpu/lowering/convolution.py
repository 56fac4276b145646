"""Convolution and pooling, with channels last."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.conv_few_filters import FewFilterConv
from emery.backends.cpu.kernels.depthwise_pixel import DepthwisePixel, WindowReduction
from emery.backends.cpu.kernels.depthwise_row import MOST_ROW_TAPS, DepthwiseRow
from emery.backends.cpu.kernels.gemm import Gemm
from emery.backends.cpu.kernels.loops import MAX_F32_SUM_TERMS
from emery.backends.cpu.lowering import winograd
from emery.backends.cpu.lowering.low_precision import compensate_u8_shift, operand_types_for, allocate_with_slack, pack_constant_b, copy_with_slack
from emery.backends.cpu.lowering.movement import pad_into
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F16, F32, I32, INT8_TYPES, U8, lowest
from emery.base.window import Window
from emery.codegen.target import Target
from emery.ir.graph import Graph, Node, Value
from emery.ops.checks import static
from emery.ops.windows import sliding_window
from emery.plan.views import View

# With fewer channels than this, one tap is too short a run for the register tile.
_FEW_CHANNELS = 16
_MAX_MATERIALIZED_PADDING = 2**17  # Pixels, around an image of one.
_GAIN_OF_BF16 = 2.6  # It doubles the rate, and its weights take an eighth of the memory.


def _has_pool_kernel(node: Node) -> bool:
    x = node.operands[0]
    is_of_bytes = x.dtype in INT8_TYPES and node.op.name.startswith("Max")
    return is_f32(node) or (
        is_of_bytes and _fits_row_kernel(x.shape, sliding_window(x.shape[1:-1], **node.attributes))
    )


@lowers("MaxPoolNHWC", "AveragePoolNHWC", when=_has_pool_kernel, epilogue=True)
def _pool(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source = builder.contiguous_rows(builder.view(node.operands[0]))
    batch, *places, channels = source.shape
    window = sliding_window((*places,), **node.attributes)
    if node.op.name.startswith("Max") and _fits_row_kernel(source.shape, window):
        padding = builder.padding_row(
            np.array(lowest(source.dtype), source.dtype), static(channels)
        )
        _add_row_kernel(builder, source, window, [padding], epilogue)
        return
    if node.op.name.startswith("Max"):
        combination = WindowReduction.MAXIMUM
    elif node.attributes["count_include_pad"]:
        combination = WindowReduction.AVERAGE_WITH_PADDING
    else:
        combination = WindowReduction.AVERAGE
    formula, operands = epilogue.build()
    spec = DepthwisePixel(combination, batch, channels, window, source.strides[:-1], formula)
    builder.add_kernel(spec, [source, *operands])


def _has_conv_kernel(node: Node) -> bool:
    return is_f32(node) and all(isinstance(size, int) for size in node.operands[1].shape)


class _Convolution(NamedTuple):
    source: View
    window: Window
    weights: Value
    groups: int
    flops: Size
    fill: Value | None  # What the padding holds, if not zeros.

    @classmethod
    def from_node(cls, builder: PlanBuilder, node: Node, fill: Value | None = None) -> "_Convolution":
        (x, weights, *_), groups = node.operands, node.attributes["group"]
        depth, window = weights.shape[1], _window_of(node)
        # The shape rule has required these channels, whatever symbol the input has for them.
        source = replace(builder.view(x), shape=(*x.shape[:-1], depth * groups))
        flops = dim.product((2, depth, window.tap_count, *node.output.shape))
        return cls(source, window, weights, groups, flops, fill)

    @property
    def is_depthwise(self) -> bool:
        return self.weights.shape[:2] == (self.groups, 1) and self.groups > 1

    def padding(self, builder: PlanBuilder, length: int) -> View:
        level = self.fill.array if self.fill else np.zeros((), self.source.dtype)
        if level is not None:
            return builder.padding_row(level.reshape(()), length)
        assert self.fill
        return builder.materialize(builder.view(self.fill).broadcast((length,)))


@lowers("ConvNHWC", when=_has_conv_kernel, epilogue=True)
def _convolution(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    conv = _Convolution.from_node(builder, node)
    source, window, weights = conv.source, conv.window, conv.weights.array
    epilogue.prepend("Add", node.optional_input(2))
    if conv.is_depthwise:
        _add_depthwise(builder, conv, epilogue)
    elif conv.groups == 1 and weights is not None and _has_few_filters(builder, weights, window):
        _add_few_filter_conv(builder, source, weights, window, epilogue, conv.flops)
    elif conv.groups == 1 and (tilings := winograd.choose_transforms(builder, node, window)):
        assert weights is not None
        winograd.lower(builder, source, weights, window, epilogue, tilings, conv.flops)
    else:
        _add_gemm_conv(builder, conv, F16 if weights is not None and _is_exact_in_f16(weights) else F32, epilogue)


def faster_in_f32(graph: Graph, target: Target) -> set[Node]:
    """The convolutions on which Winograd's method saves more than bf16 would."""
    builder = PlanBuilder(graph, target)
    plain = (n for n in graph.nodes if n.op.name == "ConvNHWC" and n.attributes["group"] == 1)
    return {
        node
        for node in filter(_has_conv_kernel, plain)
        if winograd.choose_transforms(builder, node, _window_of(node), _GAIN_OF_BF16)
    }


def _window_of(node: Node) -> Window:
    x, weights, *_ = node.operands
    attributes: dict[str, Any] = node.attributes | {"kernel_shape": weights.shape[2:]}
    return sliding_window(x.shape[1:-1], **attributes)


def _is_exact_in_f16(weights: np.ndarray) -> bool:
    def fits(part: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return bool((part.astype(F16) == part).all())

    return weights.size >= tuning.MIN_NARROW_WEIGHTS and fits(weights[0]) and fits(weights)


@lowers("LowPrecisionConvNHWC", epilogue=True)
def _low_precision_convolution(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    conv = _Convolution.from_node(builder, node, node.optional_input(2))
    weights = conv.weights.array
    assert weights is not None
    if node.attributes["is_depthwise"]:
        taps = builder.constant(np.moveaxis(weights, 0, -1).astype(F32))
        operands = [conv.padding(builder, conv.groups), taps]
        _add_row_kernel(
            builder,
            builder.contiguous_rows(conv.source),
            conv.window,
            operands,
            epilogue,
            conv.flops,
        )
        return
    if conv.source.dtype == U8:
        compensate_u8_shift(builder, epilogue, lambda: weights.reshape(len(weights), -1).sum(1, I32))
    _add_gemm_conv(builder, conv, weights.dtype, epilogue)


def _add_depthwise(builder: PlanBuilder, conv: _Convolution, epilogue: Epilogue) -> None:
    source, weights, window = builder.contiguous_rows(conv.source), conv.weights, conv.window
    if weights.array is None:
        taps = builder.contiguous(builder.view(weights).moveaxis(0, -1))
    else:
        taps = builder.constant(np.moveaxis(weights.array, 0, -1))
    if _fits_row_kernel(source.shape, window):
        _add_row_kernel(
            builder,
            source,
            window,
            [conv.padding(builder, conv.groups), taps],
            epilogue,
            conv.flops,
        )
        return
    formula, operands = epilogue.build()
    batch, channels, strides = source.shape[0], source.shape[-1], source.strides[:-1]
    spec = DepthwisePixel(WindowReduction.WEIGHTED_SUM, batch, channels, window, strides, formula)
    builder.add_kernel(spec, [source, taps, *operands], flops=conv.flops)


def _fits_row_kernel(shape: Shape, window: Window) -> bool:
    is_row = window.kernel_shape[-1] <= MOST_ROW_TAPS and window.output_shape[-1] not in (0, 1)
    return is_row and isinstance(shape[-1], int) and window.tap_count <= MOST_ROW_TAPS**2


def _add_row_kernel(
    builder: PlanBuilder,
    source: View,
    window: Window,
    stored: list[View],
    epilogue: Epilogue,
    flops: Size = 0,
) -> None:
    """`stored` is a row of padding, and any weights."""
    (formula, operands), (batch, *_, channels) = epilogue.build(), source.shape
    strides = source.strides[:-1]
    spec = DepthwiseRow(len(stored) > 1, batch, static(channels), window, strides, formula, source.dtype)
    builder.add_kernel(spec, [source, *stored, *operands], flops=flops)


def _has_few_filters(builder: PlanBuilder, weights: np.ndarray, window: Window) -> bool:
    (filters, channels), lanes = weights.shape[:2], builder.target.lanes
    run = channels * (window.kernel_shape[-1] if _has_adjacent_taps(window) else 1)
    is_few = filters <= max(lanes // 4, 1) and run >= lanes and window.output_shape[-1] != 1
    return is_few and weights[0].size <= lanes * MAX_F32_SUM_TERMS and _has_thin_padding(window)


def _has_thin_padding(window: Window) -> bool:
    """Whether it is worth writing out. Strides and dilations can skip over any amount of it."""
    pads = zip(
        window.pads_before, window.pads_after, window.kernel_shape, window.dilations, strict=True
    )
    totals = (
        total if isinstance(total := before + after, int) else (taps - 1) * dilation
        for before, after, taps, dilation in pads
    )
    return math.prod(total + 1 for total in totals) <= _MAX_MATERIALIZED_PADDING


def _add_few_filter_conv(
    builder: PlanBuilder,
    source: View,
    weights: np.ndarray,
    window: Window,
    epilogue: Epilogue,
    flops: Size,
) -> None:
    source, window = _materialize_padding(builder, source, window)
    depth, window = _merge_taps(weights.shape[1], window)
    stored = builder.constant(np.moveaxis(weights, 1, -1))
    formula, operands = epilogue.build()
    spec = FewFilterConv(source.shape[0], depth, len(weights), window, source.strides[:-1], formula)
    builder.add_kernel(spec, [source, stored, *operands], flops=flops)


def _add_gemm_conv(builder: PlanBuilder, conv: _Convolution, stored: np.dtype, epilogue: Epilogue) -> None:
    source, window, weights, groups, flops, fill = conv
    filters, group_channels, *taps = dim.static_shape(weights.shape)
    columns, depth = filters // groups, group_channels
    factors = operand_types_for(builder, source.dtype, stored)
    tile = choose_tile(builder.target, columns, factors)
    is_ready = source.is_contiguous and not window.is_padded
    is_few = depth < _FEW_CHANNELS * factors.k_per_word
    if (
        groups == 1
        and (is_few or is_ready)
        and _has_adjacent_taps(window)
        and _has_thin_padding(window)
    ):
        source, window = _materialize_padding(builder, source, window, fill)
        depth, window = _merge_taps(depth, window)
    # The weights as [group][taps...][channel][filter].
    grouped = (groups, columns, group_channels, *taps)
    order = (0, *range(3, len(grouped)), 2, 1)
    if weights.array is None:
        right = builder.view(weights).reshape(grouped).transpose(order)
        right = builder.reshape(right, (groups, window.tap_count * depth, columns))
    else:
        matrices = weights.array.reshape(grouped).transpose(order)
        if factors.k_per_word > 1:
            matrices = matrices.reshape(groups, window.tap_count, depth, columns)
        right = pack_constant_b(builder, matrices, tile, depth_axes=matrices.ndim - 2)
    slack = -depth % factors.k_per_word
    is_own = source.buffer is not conv.source.buffer and conv.window.is_padded
    source = (
        copy_with_slack(builder, source) if slack and not is_own else builder.contiguous_rows(source)
    )
    # Groups that are each one panel wide make one product, and share its tables of rows.
    is_grouped = groups > 1 and columns == tile.nr and weights.array is not None
    apart = 1 if is_grouped else groups
    padding = [conv.padding(builder, depth * groups // apart + slack)] if window.is_padded else []
    formula, operands = epilogue.build(
        lambda view: view.reshape((*view.shape[:-1], apart, filters // apart)).moveaxis(-2, 0)
    )
    spec = Gemm(
        batch=(apart,),
        m=(source.shape[0], *window.output_shape),
        k=depth,
        n=filters // apart,
        a_strides=(group_channels, *source.strides[:-1]),
        b_strides=right.strides if weights.array is None else right.strides[:1],
        is_b_packed=weights.array is not None,
        tile=tile,
        epilogue=formula,
        window=window,
        is_grouped=is_grouped,
    )
    builder.add_kernel(spec, [source, right, *padding, *operands], flops=flops)


def _has_adjacent_taps(window: Window) -> bool:
    return window.kernel_shape[-1] > 1 and window.dilations[-1] == 1


def _merge_taps(channels: int, window: Window) -> tuple[int, Window]:
    """In a dense source without padding, a row of taps is one longer tap."""
    if not _has_adjacent_taps(window):
        return channels, window
    return channels * window.kernel_shape[-1], replace(
        window, kernel_shape=(*window.kernel_shape[:-1], 1)
    )


def _materialize_padding(
    builder: PlanBuilder, source: View, window: Window, fill: Value | None = None
) -> tuple[View, Window]:
    """A dense source with its padding written out, so that a row of taps is one run of memory."""
    if not window.is_padded:
        return builder.contiguous(source), window
    margins = [(0, 0), *zip(window.pads_before, window.pads_after, strict=True), (0, 0)]
    shape = tuple(size + sum(margin) for size, margin in zip(source.shape, margins, strict=True))
    padded = allocate_with_slack(source.dtype, shape)
    pad_into(builder, source, margins, padded, fill)
    none = (0,) * window.rank
    return padded, replace(window, input_shape=shape[1:-1], pads_before=none, pads_after=none)
