"""Streaming rules for operators that move, regroup or create the time axis."""

from collections.abc import Sequence

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.graph import Value
from emery.ops.checks import shape_with_size
from emery.passes.streaming.builder import StreamBuilder, StreamedTensor, not_streamable
from emery.passes.streaming.frame_counter import FrameSchedule
from emery.passes.streaming.rules.per_frame import check_length_unused, rebuild_on_chunks
from emery.passes.streaming.rules.registry import RuleContext, streaming_rule


def _time_axis(builder: StreamBuilder, result: Value) -> int:
    axes = [axis for axis, size in enumerate(result.shape) if builder.counter.uses_length(size)]
    if len(axes) != 1:
        raise not_streamable(f"its result, {result.type}, does not have exactly one time axis")
    return axes[0]


def _ratio(first: Sequence[Size], second: Shape) -> tuple[Size, Size]:
    """The products of two lists of sizes, without their common factors."""
    if dim.product(first) == dim.product(second):
        return 1, 1
    rest, others = list(first), []
    for size in second:
        if size in rest:
            rest.remove(size)
        else:
            others.append(size)
    return dim.product(rest), dim.product(others)


@streaming_rule("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
def _reshape(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a reshape, which may move the time axis, merge axes into it or resize the frames."""
    if not (tensor := context.only_streamed):
        return None
    result, shape = context.node.output, tensor.value.shape
    axis, outer_sizes = _time_axis(builder, result), [*shape[: tensor.axis], tensor.outer]
    outer = dim.exact_quotient(*_ratio(outer_sizes, result.shape[:axis]))
    if outer is None:
        raise not_streamable(
            "it splits the signal into parts whose length is not known until it ends"
        )
    # The ratio of the elements in a frame before and after. If frames do not divide, regroup them.
    old, new = _ratio(shape[tensor.axis + 1 :], result.shape[axis + 1 :])
    ready, total, count = [
        dim.exact_quotient(size * old, new) for size in (*tensor.schedule, tensor.count)
    ]
    if ready is None or total is None or count is None:
        schedule = FrameSchedule(*(dim.floor_divide(size * old, new) for size in tensor.schedule))
        builder.require_at_flush(
            tensor.schedule.total * old,
            schedule.total * new,
            "the elements of the signal and of its complete frames",
        )
        value, count = _regroup(builder, tensor, dim.product(result.shape[axis + 1 :]), schedule)
    else:
        value, schedule = tensor.value, FrameSchedule(ready, total)
    value = builder.reshape(value, shape_with_size(result, axis, outer * count))
    is_uniform = tensor.is_uniform and old == new
    return [StreamedTensor(value, axis, schedule, count, outer, is_uniform=is_uniform)]


def _regroup(
    builder: StreamBuilder, tensor: StreamedTensor, size: Size, schedule: FrameSchedule
) -> tuple[Value, Size]:
    """Regroup elements into frames of `size`, and return the complete frames and their count."""
    counter, shape = builder.counter, tensor.value.shape
    old = dim.product(shape[tensor.axis + 1 :])
    rows = builder.reshape(
        tensor.value, (dim.product(shape[: tensor.axis]) * tensor.outer, tensor.count * old)
    )
    elements = StreamedTensor(
        rows, 1, FrameSchedule(*(n * old for n in tensor.schedule)), tensor.count * old
    )
    count = counter.count(schedule)
    start = counter.frames_before(schedule) * size
    next_start = counter.frames_after(schedule) * size
    return builder.read_history(elements, start, count * size, next_start), count


def _generated_schedule(builder: StreamBuilder, length: Size) -> FrameSchedule:
    """The schedule of frames that need no input: as many as the signal is certain to need."""
    return FrameSchedule(builder.counter.steady_state(length), length)


@streaming_rule("Expand")
def _expand(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a broadcast. One that creates the time axis gives uniform frames."""
    result, x = context.node.output, context.inputs[0]
    check_length_unused(builder, context.values[0])
    axis = _time_axis(builder, result)
    if isinstance(x, Value):
        if axis >= result.rank - x.rank and x.shape[axis - result.rank] != 1:
            raise not_streamable("it needs a signal of a fixed length")
        schedule = _generated_schedule(builder, result.shape[axis])
        count = builder.counter.count(schedule)
        uniform = builder.op("Expand", x, [*shape_with_size(result, axis, count)])
        return [StreamedTensor(uniform, axis, schedule, count, is_uniform=True)]
    assert x
    if axis - result.rank != x.axis - x.value.rank:
        raise not_streamable("it pairs each frame with every other")
    if x.outer == 1:
        builder.require_length(x, result.shape[axis])
    else:
        builder.require_at_flush(
            x.outer * x.schedule.total,
            result.shape[axis],
            "the lengths of signals that are combined",
        )
    expanded = builder.op("Expand", x.value, [*shape_with_size(result, axis, x.outer * x.count)])
    return [StreamedTensor(expanded, axis, x.schedule, x.count, x.outer)]


@streaming_rule("Tile")
def _tile(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    tensor, repeats = context.only_streamed, context.node.operands[1].sizes
    if tensor and repeats and repeats[tensor.axis] != 1:
        raise not_streamable("it repeats the whole signal")
    return rebuild_on_chunks(builder, context) if tensor else None


@streaming_rule("Range")
def _range(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor] | None:
    """Stream a Range over the frames' indices, as for a position embedding."""
    start, _, delta = context.node.operands
    result, counter = context.node.output, builder.counter
    if result.dtype not in INTEGERS or start.scalar is None or delta.scalar is None:
        return None
    schedule = _generated_schedule(builder, result.shape[0])
    count = counter.count(schedule)
    done = builder.size(counter.as_symbol(counter.frames_before(schedule)))
    indices = builder.op("Add", builder.op("Range", 0, builder.size(count), 1), done)
    scaled = builder.op("Add", builder.op("Mul", indices, delta.scalar), start.scalar)
    return [StreamedTensor(builder.cast(scaled, result.dtype), 0, schedule, count)]
