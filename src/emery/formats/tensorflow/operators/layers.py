"""Convolutions, pooling, normalization and the LSTM."""

import math
from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import images
from emery.formats.common.operands import constant_integers, static_sizes
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_positive, check_rank, require_static
from emery.ops.control_flow import counted_loop
from emery.ops.terms import Term

_PADDINGS = {"SAME": "SAME_UPPER", "VALID": "VALID", "EXPLICIT": "NOTSET"}
_FORMATS = ("NHWC", "NCHW", "NDHWC", "NCDHW")


class _DataFormat:
    """A node's `data_format`. The IR's operators take NCHW (channels first, at any rank)."""

    def __init__(self, data_format: str) -> None:
        check_choice("data_format", data_format, _FORMATS)
        self._is_channels_last = data_format.endswith("C")

    def to_nchw(self, x: Term) -> Term:
        return images.to_nchw(x) if self._is_channels_last else x

    def from_nchw(self, nchw: Term) -> Term:
        return images.to_nhwc(nchw) if self._is_channels_last else nchw

    def spatial(self, per_axis: Sequence[Any]) -> Sequence[Any]:
        """Return the spatial entries of a list that has one entry for each axis."""
        return per_axis[1:-1] if self._is_channels_last else per_axis[2:]

    def spatial_only(self, name: str, per_axis: Sequence[int]) -> Sequence[int]:
        """Return the spatial strides, dilations or kernel sizes. The others must be 1."""
        if math.prod(per_axis) != math.prod(self.spatial(per_axis)):
            raise UnsupportedOperatorError(
                f"its {name} {list(per_axis)} span the batch or the channels"
            )
        return self.spatial(per_axis)

    def window(
        self, strides: Sequence[int], padding: str, explicit: Sequence[int] = ()
    ) -> dict[str, Any]:
        """Return the IR's attributes for the strides and the padding."""
        check_choice("padding", padding, list(_PADDINGS))
        window = {"strides": self.spatial_only("strides", strides), "auto_pad": _PADDINGS[padding]}
        pads = [*self.spatial(explicit[::2]), *self.spatial(explicit[1::2])]
        return window | {"pads": pads} if padding == "EXPLICIT" else window


def _to_oihw(weights: Term) -> Term:
    """Transpose weights from HWIO to OIHW, at any rank."""
    *kernel, inputs, outputs = range(weights.value.rank)
    return weights.transpose(outputs, inputs, *kernel)


@converts("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(
    x: Term,
    weights: Term,
    *,
    node: TfNode,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Term:
    layout = _DataFormat(data_format)
    nchw = layout.to_nchw(x)
    *kernel, inputs, outputs = weights.shape
    if node.op_type == "DepthwiseConv2dNative":
        group, weights = require_static(inputs), weights.reshape(*kernel, 1, inputs * outputs)
    else:
        group = nchw.shape[1] // require_static(inputs) if isinstance(nchw.shape[1], int) else 1
    window = layout.window(strides, padding, explicit_paddings)
    window["dilations"] = layout.spatial_only("dilations", dilations) or None
    return layout.from_nchw(nchw.op("Conv", _to_oihw(weights), group=group, **window))


@converts("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def _transposed_convolution(
    shape: Term,
    weights: Term,
    x: Term,
    *,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Term:
    layout = _DataFormat(data_format)
    output_shape = static_sizes(shape)
    iohw = _to_oihw(weights)  # The forward convolution's outputs are this one's inputs.
    window = layout.window(strides, padding, explicit_paddings)
    rank = x.value.rank - 2
    spatial_strides = window["strides"]
    dilation_rates = layout.spatial_only("dilations", dilations) or [1] * rank
    check_positive(strides=min(spatial_strides))
    lengths = output_shape if len(output_shape) == rank else layout.spatial(output_shape)
    starts = window.get("pads", [0] * rank)[:rank]
    if padding == "SAME":
        extents = (
            (n - 1) * rate + 1 for n, rate in zip(iohw.shape[2:], dilation_rates, strict=True)
        )
        starts = list(map(images.same_pad_before, lengths, extents, spatial_strides))
    spans = list(zip(starts, lengths, strict=True))
    channels = (
        output_shape[-1 if data_format.endswith("C") else 1] if len(output_shape) > rank else None
    )
    group = channels // require_static(iohw.shape[1]) if isinstance(channels, int) else 1
    attributes = {"strides": spatial_strides, "dilations": dilation_rates, "group": group}
    return layout.from_nchw(images.conv_transpose(layout.to_nchw(x), iohw, spans, **attributes))


@converts("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(
    x: Term,
    *geometry: Term,
    node: TfNode,
    padding: str,
    ksize: Sequence[int] = (),
    strides: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Term:
    layout = _DataFormat(data_format)
    name = "MaxPool" if "Max" in node.op_type else "AveragePool"
    if geometry:  # MaxPoolV2 takes these as inputs.
        ksize, strides = map(constant_integers, geometry)
    window = layout.window(strides, padding, explicit_paddings)
    kernel = layout.spatial_only("kernel sizes", ksize)
    return layout.from_nchw(layout.to_nchw(x).op(name, kernel_shape=kernel, **window))


@converts(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    "FusedBatchNormV3",
    outputs="y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3",
)
def _batch_normalization(
    x: Term,
    scale: Term,
    offset: Term,
    mean: Term,
    variance: Term,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    is_training: bool = True,
    data_format: str = "NHWC",
) -> list[Term]:
    """Convert FusedBatchNorm. Training mode is needed for Keras's LayerNormalization."""
    layout = _DataFormat(data_format)
    nchw = layout.to_nchw(x).cast(scale.value.dtype)
    statistics = [mean, variance]
    if is_training:
        axes, count = [0, *range(2, x.value.rank)], nchw.shape[0] * dim.product(nchw.shape[2:])
        centered = nchw - (batch_mean := nchw.op("ReduceMean", axes))
        batch_variance = (centered * centered).op("ReduceMean", axes)
        shape = batch_mean.shape[1:]
        normalized = centered / (batch_variance + epsilon).op("Sqrt")
        normalized = normalized * scale.reshape(*shape) + offset.reshape(*shape)
        total = Term(x.build, x.build.size(count)).cast(scale.value.dtype)
        observed = [
            batch_mean.reshape(-1),
            batch_variance.reshape(-1) * total / (total - 1).op("Max", 1),
        ]
        factor = exponential_avg_factor
        statistics = (
            observed
            if factor == 1
            else [
                old * (1 - factor) + new * factor
                for old, new in zip(statistics, observed, strict=True)
            ]
        )
    else:
        normalized = nchw.op("BatchNormalization", scale, offset, mean, variance, epsilon=epsilon)
    return [layout.from_nchw(normalized.cast(x.value.dtype)), *statistics]


@converts("BatchNormWithGlobalNormalization")
def _legacy_batch_normalization(
    x: Term,
    mean: Term,
    variance: Term,
    offset: Term,
    scale: Term,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Term:
    scale = scale if scale_after_normalization else scale * 0 + 1
    return _batch_normalization(
        x, scale, offset, mean, variance, epsilon=variance_epsilon, is_training=False
    )[0]


@converts("LRN")
def _lrn(
    x: Term, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Term:
    return images.lrn(x, depth_radius, bias, alpha, beta)


@converts("BlockLSTM", "BlockLSTMV2", outputs="i cs f o ci co h")
def _lstm(
    seq_len_max: Term,
    x: Term,
    initial_cell: Term,
    initial_hidden: Term,
    weights: Term,
    input_peephole: Term,
    forget_peephole: Term,
    output_peephole: Term,
    bias: Term,
    *,
    node: TfNode,
    forget_bias: float | None = None,
    cell_clip: float | None = None,
    use_peephole: bool = False,
) -> list[Term]:
    """Convert BlockLSTM. Its two versions differ in their defaults and their gate order."""
    check_rank(x.value, 3, 3)
    is_v1 = node.op_type == "BlockLSTM"
    features, width = x.shape[2], weights.shape[1] // 4
    forget_offset = float(is_v1) if forget_bias is None else forget_bias
    limit = 3 * is_v1 if cell_clip is None else cell_clip
    gates = x @ weights.slice(0, 0, features) + bias
    recurrent_weights = weights.slice(0, features, weights.shape[0])

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        time, cell, hidden = (Term(inner, value) for value in parameters)
        preactivations = Term(inner, gates.value).op("Gather", time) + hidden @ recurrent_weights
        input_gate, second, third, output_gate = (
            preactivations.slice(1, n * width, (n + 1) * width) for n in range(4)
        )
        candidate, forget_gate = (second, third) if is_v1 else (third, second)

        def gate(preactivation: Term, peephole: Term) -> Term:
            total = preactivation + cell * peephole if use_peephole else preactivation
            return total.op("Sigmoid")

        input_gate = gate(input_gate, input_peephole)
        forget_gate = gate(forget_gate + forget_offset, forget_peephole)
        candidate = candidate.op("Tanh")
        cell = forget_gate * cell + input_gate * candidate
        cell = cell.op("Clip", -limit, limit) if limit > 0 else cell
        output_gate = gate(output_gate, output_peephole)
        cell_output = cell.op("Tanh")
        hidden = output_gate * cell_output
        is_active = time < count.value
        outputs = [
            input_gate,
            is_active.where(cell, 0),
            forget_gate,
            output_gate,
            candidate,
            cell_output,
            is_active.where(hidden, 0),
        ]
        return [term.value for term in (cell, hidden, *outputs)]

    count = seq_len_max.cast(I64)
    states = [state.reshape(x.shape[1], width).value for state in (initial_cell, initial_hidden)]
    stacks = counted_loop(x.build, x.build.size(x.shape[0]), states, step)[len(states) :]
    return [Term(x.build, stack) for stack in stacks]
