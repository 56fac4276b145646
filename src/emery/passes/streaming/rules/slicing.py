"""Streaming rules for operators that drop frames or add some at either end."""

from dataclasses import replace

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation
from emery.ir.graph import Value
from emery.ops.movement import AxisSlice, axis_slices, pad_amounts
from emery.passes.streaming.builder import (
    FrameSource,
    StreamBuilder,
    StreamedTensor,
    not_streamable,
)
from emery.passes.streaming.frame_counter import FrameSchedule
from emery.passes.streaming.rules.registry import RuleContext, require_unmerged, streaming_rule


def _slice_time(
    builder: StreamBuilder, tensor: StreamedTensor, axis_slice: AxisSlice
) -> StreamedTensor:
    """Slice a tensor along its time axis."""
    counter, step = builder.counter, axis_slice.step
    if step < 0:
        raise not_streamable("it reverses the signal")
    start = builder.static_size(axis_slice.start, "its start")
    builder.require_at_flush(
        axis_slice.start * axis_slice.length,
        start * axis_slice.length,
        "the slice's starts in a short and a long signal",
    )
    arrived = dim.ceil_divide(require_unmerged(tensor).schedule.ready - start, step)
    schedule = FrameSchedule(
        dim.minimum(arrived, counter.steady_state(axis_slice.length)), axis_slice.length
    )
    count, first = counter.count(schedule), start + counter.frames_before(schedule) * step
    # Frames are buffered only if they may yet turn out to be among those sliced off the end.
    if schedule.ready == arrived or isinstance(counter.steady_state(axis_slice.length), int):
        skipped = dim.minimum(
            dim.maximum(first - counter.frames_before(tensor.schedule), 0),
            counter.expand(tensor.count),
        )
        offset = counter.as_symbol(skipped)
        frames = builder.slice_frames(tensor.value, tensor.axis, offset, count, step)
        return tensor.with_value(frames, schedule)
    next_start = start + counter.frames_after(schedule) * step
    buffered = builder.read_history(tensor, first, count * step, next_start)
    return tensor.with_value(builder.slice_frames(buffered, tensor.axis, 0, count, step), schedule)


def _replace_value(tensor: StreamedTensor, value: Value) -> StreamedTensor:
    """Replace the value by one that has the same frames along the time axis."""
    return replace(tensor, value=value, parts=())


@streaming_rule("Slice")
def _slice(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    tensor, slices = context.only_streamed, axis_slices(context.node.inputs)
    if not tensor or not slices:
        return None
    for axis, (axis_slice, size) in enumerate(
        zip(slices, context.node.operands[0].shape, strict=True)
    ):
        if axis_slice == AxisSlice(0, 1, size):
            continue
        if axis == tensor.axis:
            tensor = _slice_time(builder, tensor, axis_slice)
        elif any(map(builder.counter.uses_length, axis_slice)):
            return None
        else:
            start, step, length = axis_slice
            sliced = builder.slice_frames(tensor.value, axis, start, length, step)
            tensor = _replace_value(tensor, sliced)
    return [tensor]


@streaming_rule("Split")
def _split(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    tensor, parts = context.only_streamed, []
    start: Size = 0
    if not tensor or context.node.attributes["axis"] % tensor.value.rank != tensor.axis:
        return None
    for result in context.node.outputs:
        parts.append(_slice_time(builder, tensor, AxisSlice(start, 1, result.shape[tensor.axis])))
        start += result.shape[tensor.axis]
    return parts


@streaming_rule("Pad")
def _pad(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a Pad. Along time, negative pads are a slice, and end padding comes at the flush."""
    node, tensor, mode = context.node, context.only_streamed, context.node.attributes["mode"]
    amounts = pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    if not tensor or not amounts:
        return None
    before, after = amounts[tensor.axis]
    amounts[tensor.axis] = (0, 0)
    others = [amount[side] for side in (0, 1) for amount in amounts]
    if any(map(builder.counter.uses_length, others)):
        return None
    dtype = tensor.value.dtype
    fill_input = context.values[2] if len(context.values) > 2 else None
    if any(side != 0 for side in others):
        tensor = _replace_value(
            tensor, builder.op("Pad", tensor.value, others, fill_input, mode=mode)
        )
    if before == after == 0:
        return [tensor]
    static_before = builder.static_size(before, "its start padding")
    builder.require_at_flush(before, static_before, "the start paddings")
    before = static_before
    if cropped := dim.maximum(-before, 0) + dim.maximum(-after, 0):
        remaining = require_unmerged(tensor).schedule.total - cropped
        tensor = _slice_time(builder, tensor, AxisSlice(max(-before, 0), 1, remaining))
        builder.require_at_flush(
            tensor.schedule.total, 0, "the number of remaining frames and zero", Relation.AT_LEAST
        )
    before, after = max(before, 0), dim.maximum(after, 0)
    if mode == "constant":
        fill = fill_input or builder.constant("" if dtype.hasobject else 0, dtype)
        return [builder.pad(require_unmerged(tensor), before, after, fill)]
    if mode == "wrap" and (before != 0 or after != 0):
        raise not_streamable("it joins the ends of the signal")
    require_unmerged(tensor)
    after = builder.static_size(after, "its end padding")
    return [_pad_by_repeating(builder, tensor, before, after, mode)]


def _pad_by_repeating(
    builder: StreamBuilder, tensor: StreamedTensor, before: int, after: int, mode: str
) -> StreamedTensor:
    """Pad along time in reflect or edge mode."""
    counter, axis, reflects = builder.counter, tensor.axis, mode == "reflect"
    # The frames that the padding at each end is made from.
    first, last = (1 + amount * reflects for amount in (before, after))
    what = "the length of the signal and the frames that a stream's padding repeats"
    builder.require_at_flush(tensor.schedule.total, max(first, last), what, Relation.AT_LEAST)
    # No frame is ready until the start padding is, and from then on there is no delay.
    ready = dim.minimum(
        tensor.schedule.ready, (first + before) * (tensor.schedule.ready - first + 1) - before
    )
    schedule = FrameSchedule(ready, tensor.schedule.total)
    start, next_start = (
        dim.maximum(dim.minimum(count(schedule), count(tensor.schedule) - last), 0)
        for count in (counter.frames_before, counter.frames_after)
    )
    length = counter.as_symbol(counter.frames_after(tensor.schedule) - start)
    buffered = builder.read_history(tensor, start, length, next_start)
    step = -1 if reflects else 0  # A step of zero repeats the edge frame.
    offset = counter.as_symbol(counter.frames_before(schedule) - start)
    middle = builder.slice_frames(buffered, axis, offset, counter.count(schedule))

    def source(position: Size) -> FrameSource:
        return lambda _, count: builder.slice_frames(buffered, axis, position, count, step)

    head, tail = source(first - 1), source(length - 1 - reflects)
    return builder.extend(tensor.with_value(middle, schedule), before, head, after, tail)


@streaming_rule("Concat")
def _concat(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a Concat along the time axis."""
    axis = context.node.attributes["axis"] % context.node.output.rank
    if {tensor.axis for tensor in context.streamed} != {axis}:
        return None

    def attach(tensor: StreamedTensor, before: Value | None, after: Value | None) -> StreamedTensor:
        def source(x: Value | None) -> tuple[Size, FrameSource]:
            def part(start: Size, count: Size) -> Value:
                assert x
                return builder.slice_frames(x, axis, builder.counter.as_symbol(start), count)

            return x.shape[axis] if x else 0, part

        return builder.extend(tensor, *source(before), *source(after))

    last = max(
        index for index, item in enumerate(context.inputs) if isinstance(item, StreamedTensor)
    )
    result = require_unmerged(context.streamed[-1])
    for value in context.values[last + 1 :]:
        result = attach(result, None, value)
    for item in reversed(context.inputs[:last]):
        result = (
            _concat_streamed(builder, require_unmerged(item), result)
            if isinstance(item, StreamedTensor)
            else attach(result, item, None)
        )
    return [result]


def _concat_streamed(
    builder: StreamBuilder, first: StreamedTensor, second: StreamedTensor
) -> StreamedTensor:
    """Concatenate two streamed tensors along time.

    The first must be a fixed number of frames from the start of the signal. Otherwise the second
    would have to be buffered without bound.
    """
    counter = builder.counter
    length = counter.steady_state(first.schedule.total)
    if not isinstance(length, int) or counter.steady_state(first.schedule.ready) != length:
        raise not_streamable(
            "one of its inputs can start only when the whole of another has passed"
        )
    first_is_over = dim.minimum(dim.maximum(first.schedule.ready - length + 1, 0), 1)
    delayed = FrameSchedule(
        first_is_over * dim.maximum(second.schedule.ready, 0), second.schedule.total
    )
    parts = first.value, builder.delay(second, delayed, counter.count(delayed)).value
    schedule = FrameSchedule(
        first.schedule.ready + delayed.ready, first.schedule.total + delayed.total
    )
    return builder.concat(first, parts, schedule)
