"""Lower convolution and pooling in NHWC (channels last, at any rank).

A convolution takes the first of these that applies: a depthwise kernel, the kernel for very few
output channels, Winograd, and an indirect GEMM.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.conv_few_filters import FewFilterConv
from emery.backends.cpu.kernels.depthwise_pixel import DepthwisePixel, WindowReduction
from emery.backends.cpu.kernels.depthwise_row import DepthwiseRow
from emery.backends.cpu.kernels.gemm import Gemm
from emery.backends.cpu.kernels.int16_rows import row_length
from emery.backends.cpu.kernels.loops import MAX_F32_SUM_TERMS
from emery.backends.cpu.lowering import winograd
from emery.backends.cpu.lowering.int16 import (
    converted_rows,
    gains_from_int16,
    gemm_can_convert,
    needs_conversion,
    widened,
)
from emery.backends.cpu.lowering.low_precision import (
    allocate_with_slack,
    compensate_u8_shift,
    copy_with_slack,
    dense_format,
    int8_format,
)
from emery.backends.cpu.lowering.movement import pad_into
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.multipliers import Int16Dot
from emery.backends.cpu.microkernels.protocols import WeightFormat, k_per_word
from emery.backends.cpu.microkernels.weight_formats.block_scaled import INT16_WEIGHTS
from emery.backends.cpu.microkernels.weight_formats.dense import F32_WEIGHTS, DenseWeights
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import pack_constant_b
from emery.base import dim, host, tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F16, F32, I16, INT8_TYPES, U8, lowest
from emery.base.large_arrays import chunks, reduce_in_chunks
from emery.base.target import Target, has_pmaddwd
from emery.base.window import Window
from emery.ir.graph import Graph, Node, Value
from emery.ops.checks import require_static
from emery.ops.windows import convolution_window, sliding_window
from emery.plan.views import View

_MAX_MATERIALIZED_PADDING = 2**17  # In pixels, measured around an image of one pixel.


def _has_pool_kernel(node: Node) -> bool:
    x = node.operands[0]
    is_int8_max = x.dtype in INT8_TYPES and node.op.name.startswith("Max")
    return is_f32(node) or (
        is_int8_max and _fits_row_kernel(x.shape, sliding_window(x.shape[1:-1], **node.attributes))
    )


@lowers("MaxPoolNHWC", "AveragePoolNHWC", when=_has_pool_kernel, epilogue=True)
def _pool(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    source = builder.contiguous_rows(builder.view(node.operands[0]))
    batch, *spatial, channels = source.shape
    window = sliding_window((*spatial,), **node.attributes)
    if node.op.name.startswith("Max") and _fits_row_kernel(source.shape, window):
        padding = builder.padding_row(
            np.array(lowest(source.dtype), source.dtype), require_static(channels)
        )
        _add_row_kernel(builder, source, window, padding, None, epilogue)
        return
    if node.op.name.startswith("Max"):
        reduction = WindowReduction.MAXIMUM
    elif node.attributes["count_include_pad"]:
        reduction = WindowReduction.AVERAGE_WITH_PADDING
    else:
        reduction = WindowReduction.AVERAGE
    formula, operands = epilogue.build()
    spec = DepthwisePixel(reduction, batch, channels, window, source.strides[:-1], formula)
    builder.add_kernel(spec, [source, *operands])


def _has_conv_kernel(node: Node) -> bool:
    return is_f32(node) and all(isinstance(size, int) for size in node.operands[1].shape)


class _Convolution(NamedTuple):
    """A convolution node's operands and window, as the functions below share them."""

    source: View
    window: Window
    weights: Value
    groups: int
    flops: Size
    fill: Value | None  # What the padding holds, if not zeros.

    @classmethod
    def from_node(
        cls, builder: PlanBuilder, node: Node, fill: Value | None = None
    ) -> "_Convolution":
        x, weights, *_ = node.operands
        groups, group_channels = node.attributes["group"], weights.shape[1]
        window = _window_of(node)
        # The shape rule has required these channels, whatever symbol the input has for them.
        source = replace(builder.view(x), shape=(*x.shape[:-1], group_channels * groups))
        flops = dim.product((2, group_channels, window.tap_count, *node.output.shape))
        return cls(source, window, weights, groups, flops, fill)

    @property
    def is_depthwise(self) -> bool:
        return self.weights.shape[:2] == (self.groups, 1) and self.groups > 1

    def padding(self, builder: PlanBuilder, length: Size, dtype: np.dtype | None = None) -> View:
        """A row of `length` padding values, in the source's dtype or in the i16 made from it."""
        dtype = self.source.dtype if dtype is None else dtype
        value = self.fill.array if self.fill else np.zeros((), self.source.dtype)
        if value is not None:
            return builder.padding_row(value.astype(dtype).reshape(()), require_static(length))
        assert self.fill
        row = builder.view(self.fill).broadcast((length,))
        return builder.materialize(row) if dtype == row.dtype else widened(builder, row)


@lowers("ConvNHWC", when=_has_conv_kernel, epilogue=True)
def _convolution(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    conv = _Convolution.from_node(builder, node)
    window, weights = conv.window, conv.weights.array
    epilogue.prepend("Add", node.optional_input(2))
    if conv.is_depthwise:
        _add_depthwise(builder, conv, epilogue)
    elif conv.groups == 1 and weights is not None and _has_few_filters(builder, weights, window):
        _add_few_filter_conv(builder, conv, weights, epilogue)
    else:
        _add_dense_conv(builder, node, conv, _float_format(builder, node, conv), epilogue)


def _float_format(builder: PlanBuilder, node: Node, conv: _Convolution) -> WeightFormat:
    if (weights := conv.weights.array) is None or conv.groups != 1:
        return F32_WEIGHTS
    out_channels, channels = weights.shape[:2]
    return INT16_WEIGHTS if gains_from_int16(builder, node, channels, out_channels) else F32_WEIGHTS


def _add_dense_conv(
    builder: PlanBuilder, node: Node, conv: _Convolution, b_format: WeightFormat, epilogue: Epilogue
) -> None:
    """Add a convolution that is not depthwise: Winograd's, or else an indirect GEMM."""
    source, window, weights = conv.source, conv.window, conv.weights.array
    may_transform = conv.groups == 1 and source.dtype in (F32, U8)
    if may_transform and (
        transforms := winograd.choose_transforms(builder, node, window, b_format)
    ):
        assert weights is not None
        padding = conv.padding(builder, weights.shape[1])
        winograd.lower(
            builder, source, padding, weights, b_format, window, epilogue, transforms, conv.flops
        )
        return
    if b_format == F32_WEIGHTS and weights is not None and _should_store_as_f16(weights):
        b_format = dense_format(builder, F32, F16)
    _add_gemm_conv(builder, conv, b_format, epilogue)


def faster_in_f32(graph: Graph, target: Target) -> set[Node]:
    """The convolutions that Winograd in f32 speeds up more than bf16 would."""
    builder = PlanBuilder(graph, target)
    ungrouped = (n for n in graph.nodes if n.op.name == "ConvNHWC" and n.attributes["group"] == 1)
    return {
        node
        for node in filter(_has_conv_kernel, ungrouped)
        if winograd.choose_transforms(
            builder, node, _window_of(node), min_gain=tuning.MIN_WINOGRAD_GAIN_OVER_BF16
        )
    }


def _window_of(node: Node) -> Window:
    x, weights, *_ = node.operands
    return convolution_window(x.shape[1:-1], weights.shape, node.attributes)


def _should_store_as_f16(weights: np.ndarray) -> bool:
    """Whether weights are large enough to gain from being stored as f16, and all exact in it."""

    def is_exact(part: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            return bool((part.astype(F16) == part).all())

    is_large = weights.size >= tuning.MIN_LOW_PRECISION_WEIGHTS
    # Most fail on the first filter.
    return is_large and is_exact(weights[0]) and all(is_exact(weights[i]) for i in chunks(weights))


@lowers("LowPrecisionConvNHWC", epilogue=True)
def _low_precision_convolution(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    conv = _Convolution.from_node(builder, node, node.optional_input(2))
    weights = conv.weights.array
    assert weights is not None
    # The attribute decides, and not the shape: a depthwise convolution without it is a GEMM.
    if node.attributes["is_depthwise"]:
        # The weights' zero point is subtracted already, and the kernel's sums are exact in f32.
        by_tap = builder.constant(np.moveaxis(weights, 0, -1).astype(F32))
        padding = conv.padding(builder, conv.groups)
        source = builder.contiguous_rows(conv.source)
        _add_row_kernel(builder, source, conv.window, padding, by_tap, epilogue, conv.flops)
        return
    is_few = conv.groups == 1 and _has_few_filters(builder, weights, conv.window)
    if is_few and conv.source.dtype == U8 and has_pmaddwd(builder.target):
        _add_few_filter_conv(builder, conv, weights, epilogue)
        return
    if conv.source.dtype == U8:
        compensate_u8_shift(
            builder,
            epilogue,
            lambda: reduce_in_chunks(np.add, weights, (*range(1, weights.ndim),)).ravel(),
        )
        b_format = int8_format(builder, weights)
    else:
        b_format = dense_format(builder, conv.source.dtype, weights.dtype)
    _add_dense_conv(builder, node, conv, b_format, epilogue)


def _add_depthwise(builder: PlanBuilder, conv: _Convolution, epilogue: Epilogue) -> None:
    source = builder.contiguous_rows(conv.source)
    weights, window = conv.weights, conv.window
    if weights.array is None:
        by_tap = builder.contiguous(builder.view(weights).moveaxis(0, -1))
    else:
        by_tap = builder.constant(np.moveaxis(weights.array, 0, -1))
    if _fits_row_kernel(source.shape, window):
        padding = conv.padding(builder, conv.groups)
        _add_row_kernel(builder, source, window, padding, by_tap, epilogue, conv.flops)
        return
    formula, operands = epilogue.build()
    batch, channels, strides = source.shape[0], source.shape[-1], source.strides[:-1]
    spec = DepthwisePixel(WindowReduction.WEIGHTED_SUM, batch, channels, window, strides, formula)
    builder.add_kernel(spec, [source, by_tap, *operands], flops=conv.flops)


def _fits_row_kernel(shape: Shape, window: Window) -> bool:
    """Whether `DepthwiseRow` can take this source and window. `DepthwisePixel` takes any."""
    max_taps = tuning.MAX_DEPTHWISE_ROW_TAPS
    is_row = window.kernel_shape[-1] <= max_taps and window.output_shape[-1] not in (0, 1)
    return is_row and isinstance(shape[-1], int) and window.tap_count <= max_taps**2


def _add_row_kernel(
    builder: PlanBuilder,
    source: View,
    window: Window,
    padding: View,
    weights: View | None,
    epilogue: Epilogue,
    flops: Size = 0,
) -> None:
    """Add a `DepthwiseRow` step: a convolution if there are weights, and otherwise max pooling."""
    formula, operands = epilogue.build()
    batch, *_, channels = source.shape
    strides = source.strides[:-1]
    is_weighted = weights is not None
    spec = DepthwiseRow(
        is_weighted, batch, require_static(channels), window, strides, formula, source.dtype
    )
    inputs = [source, padding] if weights is None else [source, padding, weights]
    builder.add_kernel(spec, [*inputs, *operands], flops=flops)


def _has_few_filters(builder: PlanBuilder, weights: np.ndarray, window: Window) -> bool:
    """Whether `FewFilterConv` applies: N would fill little of a vector, but a tap's K fills one."""
    out_channels, channels = weights.shape[:2]
    lanes = builder.target.lanes
    k = channels * (window.kernel_shape[-1] if _has_adjacent_taps(window) else 1)
    is_few = (
        out_channels <= max(lanes // tuning.FEW_FILTERS_DIVISOR, 1)
        and k >= lanes
        and window.output_shape[-1] != 1
    )
    return is_few and weights[0].size <= lanes * MAX_F32_SUM_TERMS and _has_thin_padding(window)


def _has_thin_padding(window: Window) -> bool:
    """Whether the padding is small enough to materialize.

    A small convolution can have any amount of it, since strides and dilations skip over it.
    """
    pads = zip(
        window.pads_before, window.pads_after, window.kernel_shape, window.dilations, strict=True
    )
    totals = (
        total if isinstance(total := before + after, int) else (taps - 1) * dilation
        for before, after, taps, dilation in pads
    )
    return math.prod(total + 1 for total in totals) <= _MAX_MATERIALIZED_PADDING


def _add_few_filter_conv(
    builder: PlanBuilder, conv: _Convolution, weights: np.ndarray, epilogue: Epilogue
) -> None:
    source, window = _materialize_padding(builder, conv.source, conv.window, conv.fill)
    k, window = _merge_taps(weights.shape[1], window)
    b_format, by_tap = F32_WEIGHTS, np.moveaxis(weights, 1, -1).reshape(-1, k)
    if source.dtype == U8:
        b_format, source = DenseWeights(Int16Dot(), I16), widened(builder, source)
    constant = builder.constant(b_format.encode(by_tap.T).T)
    formula, operands = epilogue.build()
    batch, strides = source.shape[0], source.strides[:-1]
    spec = FewFilterConv(batch, k, len(weights), window, strides, formula, b_format.multiplier)
    builder.add_kernel(spec, [source, constant, *operands], flops=conv.flops)


def _add_gemm_conv(
    builder: PlanBuilder, conv: _Convolution, b_format: WeightFormat, epilogue: Epilogue
) -> None:
    """Add a direct convolution, as an indirect GEMM."""
    source, window, weights, groups, flops, fill = conv
    out_channels, group_channels, *taps = dim.static_shape(weights.shape)
    group_out_channels = out_channels // groups
    k = group_channels
    tile = choose_tile(builder.target, group_out_channels, b_format)
    needs_no_copy = source.is_contiguous and not window.is_padded
    is_short = k < tuning.MIN_K_ITERATIONS_PER_TAP * k_per_word(b_format)
    if (
        groups == 1
        and b_format != INT16_WEIGHTS  # Each pixel has its own scales.
        and (is_short or needs_no_copy)
        and _has_adjacent_taps(window)
        and _has_thin_padding(window)
    ):
        source, window = _materialize_padding(builder, source, window, fill)
        k, window = _merge_taps(k, window)
    # The weights as [group][taps...][input channel][output channel].
    grouped = (groups, group_out_channels, group_channels, *taps)
    order = (0, *range(3, len(grouped)), 2, 1)
    if weights.array is None:
        b = builder.view(weights).reshape(grouped).transpose(order)
        b = builder.reshape(b, (groups, window.tap_count * k, group_out_channels))
    else:
        matrices = weights.array.reshape(grouped).transpose(order)
        if k_per_word(b_format) > 1:
            matrices = matrices.reshape(groups, window.tap_count, k, group_out_channels)
            host.release_pages(weights.array)  # With merged taps, that was a copy.
        b = pack_constant_b(builder, matrices, tile, k_axes=matrices.ndim - 2)
    # Rows of A are read in whole words, which needs slack at the end. A padded copy has it already.
    slack = -k % k_per_word(b_format)
    has_slack = source.buffer is not conv.source.buffer and conv.window.is_padded
    # Groups that are each one panel wide make one GEMM, and share its indirection buffers.
    is_grouped = groups > 1 and group_out_channels == tile.nr and weights.array is not None
    gemms = 1 if is_grouped else groups
    is_pointwise = window.tap_count == groups == 1 and not window.is_padded
    padding_length: Size = k * groups // gemms + slack
    if not needs_conversion(source, b_format):
        needs_slack = slack and not has_slack
        source = (copy_with_slack if needs_slack else PlanBuilder.contiguous_rows)(builder, source)
    elif is_pointwise and gemm_can_convert(b_format, k, out_channels):
        source = builder.contiguous_rows(source)
    elif b_format == INT16_WEIGHTS:
        source, padding_length = converted_rows(builder, source), row_length(F32, k)
    else:
        source = widened(builder, source)
    padding = [conv.padding(builder, padding_length, source.dtype)] if window.is_padded else []
    formula, operands = epilogue.build(
        lambda view: view.reshape((*view.shape[:-1], gemms, out_channels // gemms)).moveaxis(-2, 0)
    )
    spec = Gemm(
        batch=(gemms,),
        m=(source.shape[0], *window.output_shape),
        k=k,
        n=out_channels // gemms,
        a_strides=(group_channels, *source.strides[:-1]),
        b_strides=b.strides if weights.array is None else b.strides[:1],
        is_b_packed=weights.array is not None,
        tile=tile,
        epilogue=formula,
        window=window,
        is_grouped=is_grouped,
        threads=builder.threads,
        a_source=source.dtype if needs_conversion(source, b_format) else None,
    )
    suffix = "int16" if b_format == INT16_WEIGHTS else ""
    builder.add_kernel(spec, [source, b, *padding, *operands], suffix, flops)


def _has_adjacent_taps(window: Window) -> bool:
    """Whether the window has several taps along the last axis, on neighboring pixels."""
    return window.kernel_shape[-1] > 1 and window.dilations[-1] == 1


def _merge_taps(channels: int, window: Window) -> tuple[int, Window]:
    """Merge each row of adjacent taps into one, and return its K and the new window.

    The source must be contiguous and have no padding.
    """
    if not _has_adjacent_taps(window):
        return channels, window
    *outer, taps = window.kernel_shape
    return channels * taps, replace(window, kernel_shape=(*outer, 1))


def _materialize_padding(
    builder: PlanBuilder, source: View, window: Window, fill: Value | None = None
) -> tuple[View, Window]:
    """Make a source contiguous with its padding written out, and drop the window's pads."""
    if not window.is_padded:
        return builder.contiguous(source), window
    pads = [(0, 0), *zip(window.pads_before, window.pads_after, strict=True), (0, 0)]
    shape = tuple(size + sum(pad) for size, pad in zip(source.shape, pads, strict=True))
    padded = allocate_with_slack(source.dtype, shape)
    pad_into(builder, source, pads, padded, fill)
    no_pads = (0,) * window.rank
    return padded, replace(window, input_shape=shape[1:-1], pads_before=no_pads, pads_after=no_pads)
