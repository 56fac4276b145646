"""Lower convolution and pooling in NHWC (channels last, at any rank).

A convolution takes the first of these that applies: a depthwise kernel, the kernel for very few
output channels, Winograd, and an indirect GEMM.
"""

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.depthwise_pixel import DepthwisePixel, WindowReduction
from emery.backends.cpu.kernels.depthwise_row import DepthwiseRow
from emery.backends.cpu.lowering import winograd
from emery.backends.cpu.lowering.conv_operands import Convolution, window_of
from emery.backends.cpu.lowering.direct_convolution import (
    add_few_filter_conv,
    add_gemm_conv,
    has_few_filters,
)
from emery.backends.cpu.lowering.int16 import (
    gains_from_int16,
)
from emery.backends.cpu.lowering.low_precision import (
    compensate_u8_shift,
    dense_format,
    int8_format,
)
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.microkernels.protocols import WeightFormat
from emery.backends.cpu.microkernels.weight_formats.block_scaled import INT16_WEIGHTS
from emery.backends.cpu.microkernels.weight_formats.dense import F32_WEIGHTS
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import tuning
from emery.base.dim import Shape, Size
from emery.base.dtypes import F16, F32, INT8_TYPES, U8, lowest
from emery.base.large_arrays import chunks, reduce_in_chunks
from emery.base.target import Target, has_pmaddwd
from emery.base.window import Window
from emery.ir.graph import Graph, Node
from emery.ops.checks import require_static
from emery.ops.windows import sliding_window
from emery.plan.views import View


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


@lowers("ConvNHWC", when=_has_conv_kernel, epilogue=True)
def _convolution(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    conv = Convolution.from_node(builder, node)
    window, weights = conv.window, conv.weights.array
    epilogue.prepend("Add", node.optional_input(2))
    if conv.is_depthwise:
        _add_depthwise(builder, conv, epilogue)
    elif conv.groups == 1 and weights is not None and has_few_filters(builder, weights, window):
        add_few_filter_conv(builder, conv, weights, epilogue)
    else:
        _add_dense_conv(builder, node, conv, _float_format(builder, node, conv), epilogue)


def _float_format(builder: PlanBuilder, node: Node, conv: Convolution) -> WeightFormat:
    if (weights := conv.weights.array) is None or conv.groups != 1:
        return F32_WEIGHTS
    out_channels, channels = weights.shape[:2]
    return INT16_WEIGHTS if gains_from_int16(builder, node, channels, out_channels) else F32_WEIGHTS


def _add_dense_conv(
    builder: PlanBuilder, node: Node, conv: Convolution, b_format: WeightFormat, epilogue: Epilogue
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
    add_gemm_conv(builder, conv, b_format, epilogue)


def faster_in_f32(graph: Graph, target: Target) -> set[Node]:
    """The convolutions that Winograd in f32 speeds up more than bf16 would."""
    builder = PlanBuilder(graph, target)
    ungrouped = (n for n in graph.nodes if n.op.name == "ConvNHWC" and n.attributes["group"] == 1)
    return {
        node
        for node in filter(_has_conv_kernel, ungrouped)
        if winograd.choose_transforms(
            builder, node, window_of(node), min_gain=tuning.MIN_WINOGRAD_GAIN_OVER_BF16
        )
    }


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
    conv = Convolution.from_node(builder, node, node.optional_input(2))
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
    is_few = conv.groups == 1 and has_few_filters(builder, weights, conv.window)
    if is_few and conv.source.dtype == U8 and has_pmaddwd(builder.target):
        add_few_filter_conv(builder, conv, weights, epilogue)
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


def _add_depthwise(builder: PlanBuilder, conv: Convolution, epilogue: Epilogue) -> None:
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
