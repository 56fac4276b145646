"""Streaming rules for sliding windows. Each buffers the frames that its next windows overlap."""

from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import lowest
from emery.base.window import Window
from emery.ir.graph import Value
from emery.ops.checks import require_static
from emery.ops.windows import sliding_window
from emery.passes.streaming.builder import StreamBuilder, StreamedTensor, not_streamable
from emery.passes.streaming.frame_counter import FrameSchedule
from emery.passes.streaming.rules.per_frame import check_length_unused
from emery.passes.streaming.rules.registry import RuleContext, require_unmerged, streaming_rule

_FIRST_SPATIAL_AXIS = 2


def _buffer_windows(
    builder: StreamBuilder, tensor: StreamedTensor, extent: int, stride: int, total: Size
) -> StreamedTensor:
    """The frames under the newly complete windows, with the schedule of those windows.

    Their length is expressed so that the operator's shape rule finds exactly that number of
    windows, even if it is zero.
    """
    counter = builder.counter
    schedule = FrameSchedule((tensor.schedule.ready - extent) // stride + 1, total)
    if extent == stride == 1:
        return tensor
    length = counter.count(schedule) * stride + max(extent - stride, 0)
    start = counter.frames_before(schedule) * stride
    next_start = counter.frames_after(schedule) * stride
    buffered = builder.read_history(tensor, start, length, next_start)
    return tensor.with_value(buffered, schedule)


@streaming_rule("Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool")
def _window(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a convolution or pooling along one of its spatial axes."""
    node, tensor = context.node, context.only_streamed
    if not tensor or tensor.axis < _FIRST_SPATIAL_AXIS:
        return None
    check_length_unused(builder, *context.values)
    name = node.op.name
    attributes = dict(node.attributes)
    spatial_axis = tensor.axis - _FIRST_SPATIAL_AXIS
    if name.startswith("Conv"):
        attributes["kernel_shape"] = tuple(map(require_static, node.operands[1].shape[2:]))
    window = sliding_window(node.operands[0].shape[2:], **attributes)
    extent = (window.kernel_shape[spatial_axis] - 1) * window.dilations[spatial_axis] + 1
    stride = window.strides[spatial_axis]
    before = builder.static_size(window.pads_before[spatial_axis], "its start padding")
    after = window.pads_after[spatial_axis]
    builder.require_at_flush(
        window.pads_before[spatial_axis], before, "the start paddings of a short and a long signal"
    )
    if "ceil_mode" in attributes and attributes["auto_pad"] != "NOTSET":
        attributes["ceil_mode"] = 0
    overhang: Size = 0  # How far a partial last window reaches past the padding.
    if attributes.get("ceil_mode") or attributes.get("allows_small_input"):
        reach = (window.output_shape[spatial_axis] - 1) * stride + extent
        overhang = dim.maximum(reach - before - window.input_shape[spatial_axis] - after, 0)
    attributes |= {"auto_pad": "NOTSET", "pads": _other_pads(window, spatial_axis)}

    def slide(
        x: StreamedTensor, fill: Value, overhang_fill: Value, window_attributes: dict[str, Any]
    ) -> StreamedTensor:
        """Pad `x` along time, buffer it, and apply the operator to the complete windows."""
        fills = (v if v.array is None else v.array.tobytes() for v in (fill, overhang_fill))
        key = x, before, after, overhang, extent, stride, window.output_shape[spatial_axis], *fills
        if key not in builder.window_cache:
            padded = builder.pad(builder.pad(x, before, after, fill), 0, overhang, overhang_fill)
            builder.window_cache[key] = _buffer_windows(
                builder, padded, extent, stride, window.output_shape[spatial_axis]
            )
        buffered = builder.window_cache[key]
        return buffered.with_value(
            builder.op(name, buffered.value, *context.values[1:], **window_attributes)
        )

    dtype = tensor.value.dtype
    neutral = builder.constant(lowest(dtype) if name == "MaxPool" else 0, dtype)
    fill = (name == "ConvInteger" and node.optional_input(2) and context.values[2]) or neutral
    result = slide(require_unmerged(tensor), fill, fill, attributes)
    counts_padding = attributes.get("count_include_pad") or before == after == 0
    if name != "AveragePool" or (counts_padding and overhang == 0):
        return [result]
    # Pooling ones in the same way gives the fraction of each window that counts.
    shape = [tensor.count if axis == tensor.axis else 1 for axis in range(tensor.value.rank)]
    one_axis = {
        key: [size if axis == spatial_axis else 1 for axis, size in enumerate(sizes)]
        for key, sizes in {
            "kernel_shape": window.kernel_shape,
            "strides": window.strides,
            "dilations": window.dilations,
        }.items()
    } | {"allows_small_input": attributes["allows_small_input"]}
    ones = tensor.with_value(builder.full(1, dtype, shape))
    fractions = slide(ones, builder.constant(bool(counts_padding), dtype), neutral, one_axis)
    return [result.with_value(builder.op("Div", result.value, fractions.value))]


def _other_pads(window: Window, spatial_axis: int) -> list[Size]:
    """The window's pads, with those of the time axis set to zero."""
    sides = window.pads_before, window.pads_after
    pads = [0 if axis == spatial_axis else pad for side in sides for axis, pad in enumerate(side)]
    if unknown := dim.symbols_of(pads):
        raise not_streamable(
            f"its padding depends on {', '.join(sorted(unknown))}; state that as a fact"
        )
    return pads


@streaming_rule("STFT")
def _stft(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    tensor, node = context.only_streamed, context.node
    window, frame_length = node.optional_input(2), node.optional_input(3)
    length = window.size if window else frame_length and frame_length.scalar
    step = node.operands[1].scalar
    if not tensor or tensor.axis != 1 or not isinstance(length, int) or not isinstance(step, int):
        return None
    buffered = _buffer_windows(
        builder, require_unmerged(tensor), length, max(step, 1), node.output.shape[1]
    )
    spectra = builder.op("STFT", buffered.value, *context.values[1:], **node.attributes)
    return [buffered.with_value(spectra)]
