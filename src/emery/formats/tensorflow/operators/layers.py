"""Convolutions, pooling, normalization and the LSTM."""

import math
from collections.abc import Sequence
from typing import Any

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import images
from emery.formats.common.operands import integers, sizes
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.operators.registry import converts
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_choice, check_positive, check_rank, static
from emery.ops.control import repeat
from emery.ops.terms import Term

_PADDINGS = {"SAME": "SAME_UPPER", "VALID": "VALID", "EXPLICIT": "NOTSET"}
_FORMATS = ("NHWC", "NCHW", "NDHWC", "NCDHW")


class _Layout:
    """Where a node has its channels. The IR has them first."""

    def __init__(self, data_format: str) -> None:
        check_choice("data_format", data_format, _FORMATS)
        self._is_last = data_format.endswith("C")

    def planes(self, x: Term) -> Term:
        return images.channels_first(x) if self._is_last else x

    def restored(self, planes: Term) -> Term:
        return images.channels_last(planes) if self._is_last else planes

    def spatial(self, each: Sequence[Any]) -> Sequence[Any]:
        return each[1:-1] if self._is_last else each[2:]

    def steps(self, name: str, each: Sequence[int]) -> Sequence[int]:
        """Of strides, dilations or a window's sides."""
        if math.prod(each) != math.prod(self.spatial(each)):
            raise UnsupportedOperatorError(
                f"its {name} {list(each)} span the batch or the channels"
            )
        return self.spatial(each)

    def window(
        self, strides: Sequence[int], padding: str, explicit: Sequence[int] = ()
    ) -> dict[str, Any]:
        check_choice("padding", padding, list(_PADDINGS))
        window = {"strides": self.steps("strides", strides), "auto_pad": _PADDINGS[padding]}
        pads = [*self.spatial(explicit[::2]), *self.spatial(explicit[1::2])]
        return window | {"pads": pads} if padding == "EXPLICIT" else window


def _filters_first(weights: Term) -> Term:
    *taps, inputs, outputs = range(weights.value.rank)
    return weights.transpose(outputs, inputs, *taps)


@converts("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(
    x: Term,
    weights: Term,
    *,
    node: Node,
    strides: Sequence[int],
    padding: str,
    explicit_paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Term:
    layout = _Layout(data_format)
    planes, (*taps, inputs, outputs) = layout.planes(x), weights.shape
    if node.kind == "DepthwiseConv2dNative":
        group, weights = static(inputs), weights.reshape(*taps, 1, inputs * outputs)
    else:
        group = planes.shape[1] // static(inputs) if isinstance(planes.shape[1], int) else 1
    window = layout.window(strides, padding, explicit_paddings)
    window["dilations"] = layout.steps("dilations", dilations) or None
    return layout.restored(planes.op("Conv", _filters_first(weights), group=group, **window))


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
    layout, wanted, filters = _Layout(data_format), sizes(shape), _filters_first(weights)
    window, rank = layout.window(strides, padding, explicit_paddings), x.value.rank - 2
    steps, gaps = window["strides"], layout.steps("dilations", dilations) or [1] * rank
    check_positive(strides=min(steps))
    lengths = wanted if len(wanted) == rank else layout.spatial(wanted)
    starts = window.get("pads", [0] * rank)[:rank]
    if padding == "SAME":
        reaches = ((n - 1) * gap + 1 for n, gap in zip(filters.shape[2:], gaps, strict=True))
        starts = list(map(images.same_margin, lengths, reaches, steps))
    spans = list(zip(starts, lengths, strict=True))
    channels = wanted[-1 if data_format.endswith("C") else 1] if len(wanted) > rank else None
    group = channels // static(filters.shape[1]) if isinstance(channels, int) else 1
    how = {"strides": steps, "dilations": gaps, "group": group}
    return layout.restored(images.spread(layout.planes(x), filters, spans, **how))


@converts("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(
    x: Term,
    *geometry: Term,
    node: Node,
    padding: str,
    ksize: Sequence[int] = (),
    strides: Sequence[int] = (),
    explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Term:
    layout, name = _Layout(data_format), "MaxPool" if "Max" in node.kind else "AveragePool"
    ksize, strides = map(integers, geometry) if geometry else (ksize, strides)
    window = layout.window(strides, padding, explicit_paddings)
    taps = layout.steps("window's sides", ksize)
    return layout.restored(layout.planes(x).op(name, kernel_shape=taps, **window))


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
    """Keras's LayerNormalization is one in training."""
    layout = _Layout(data_format)
    planes, statistics = layout.planes(x).cast(scale.value.dtype), [mean, variance]
    if is_training:
        axes, count = [0, *range(2, x.value.rank)], planes.shape[0] * dim.product(planes.shape[2:])
        centered = planes - (kept := planes.op("ReduceMean", axes))
        spread = (centered * centered).op("ReduceMean", axes)
        shape = kept.shape[1:]
        normal = centered / (spread + epsilon).op("Sqrt") * scale.reshape(*shape) + offset.reshape(
            *shape
        )
        total = Term(x.build, x.build.size(count)).cast(scale.value.dtype)
        found = [kept.reshape(-1), spread.reshape(-1) * total / (total - 1).op("Max", 1)]
        share = exponential_avg_factor
        statistics = (
            found
            if share == 1
            else [
                old * (1 - share) + new * share for old, new in zip(statistics, found, strict=True)
            ]
        )
    else:
        normal = planes.op("BatchNormalization", scale, offset, mean, variance, epsilon=epsilon)
    return [layout.restored(normal.cast(x.value.dtype)), *statistics]


@converts("BatchNormWithGlobalNormalization")
def _old_batch_normalization(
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
def _local_response(
    x: Term, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Term:
    return images.local_response(x, depth_radius, bias, alpha, beta)


@converts("BlockLSTM", "BlockLSTMV2", outputs="i cs f o ci co h")
def _lstm(
    longest: Term,
    x: Term,
    memory: Term,
    hidden: Term,
    weights: Term,
    enter_peephole: Term,
    keep_peephole: Term,
    show_peephole: Term,
    bias: Term,
    *,
    node: Node,
    forget_bias: float | None = None,
    cell_clip: float | None = None,
    use_peephole: bool = False,
) -> list[Term]:
    """The versions differ in their defaults, and in the order of their gates."""
    check_rank(x.value, 3, 3)
    is_first, features, width = node.kind == "BlockLSTM", x.shape[2], weights.shape[1] // 4
    lean = float(is_first) if forget_bias is None else forget_bias
    limit = 3 * is_first if cell_clip is None else cell_clip
    gates = x @ weights.slice(0, 0, features) + bias
    matrix = weights.slice(0, features, weights.shape[0])

    def step(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        time, kept, last = (Term(inner, value) for value in parameters)
        sums = Term(inner, gates.value).op("Gather", time) + last @ matrix
        enter, second, third, show = (sums.slice(1, n * width, (n + 1) * width) for n in range(4))
        new, keep = (second, third) if is_first else (third, second)

        def gate(total: Term, peephole: Term) -> Term:
            return (total + kept * peephole if use_peephole else total).op("Sigmoid")

        enter = gate(enter, enter_peephole)
        keep = gate(keep + lean, keep_peephole)
        new = new.op("Tanh")
        kept = keep * kept + enter * new
        kept = kept.op("Clip", -limit, limit) if limit > 0 else kept
        show, squashed = gate(show, show_peephole), kept.op("Tanh")
        last, runs = show * squashed, time < count.value
        rows = [enter, runs.where(kept, 0), keep, show, new, squashed, runs.where(last, 0)]
        return [term.value for term in (kept, last, *rows)]

    count = longest.cast(I64)
    states = [state.reshape(x.shape[1], width).value for state in (memory, hidden)]
    stacks = repeat(x.build, x.build.size(x.shape[0]), states, step)[len(states) :]
    return [Term(x.build, stack) for stack in stacks]
