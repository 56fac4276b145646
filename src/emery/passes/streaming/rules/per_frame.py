"""Streaming for operators that treat each frame independently, once their inputs are aligned."""

from dataclasses import replace

from emery.ir.graph import Graph, Value
from emery.ops.axis_mixing import mixed_axes
from emery.passes.streaming.builder import StreamBuilder, StreamedTensor, not_streamable
from emery.passes.streaming.frame_counter import FrameSchedule
from emery.passes.streaming.rules.registry import RuleContext
from emery.passes.symbolic_sizes import sizes_in


def stream_per_frame(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor]:
    """Stream a node that does not mix frames along the time axis, or raise if it may."""
    for index, item in enumerate(context.inputs):
        if isinstance(item, StreamedTensor):
            if (mixed := mixed_axes(context.node, index)) is None:
                raise not_streamable("Emery knows no way to compute it frame by frame")
            if item.axis in mixed:
                raise not_streamable("it needs the whole time axis at once")
    return rebuild_on_chunks(builder, context)


def rebuild_on_chunks(builder: StreamBuilder, context: RuleContext) -> list[StreamedTensor]:
    """Apply the same node to this call's frames. A result's time axis has the per-call size."""
    check_length_unused(builder, *context.values)
    tensors = _align(builder, context.streamed)
    if len({tensor.outer for tensor in tensors}) > 1:
        raise not_streamable("its inputs' time axes are merged with different outer axes")
    is_uniform = all(tensor.is_uniform for tensor in context.streamed)
    first = replace(tensors[0], parts=(), is_uniform=is_uniform)
    aligned = iter(tensors)
    inputs = [
        next(aligned).value if isinstance(item, StreamedTensor) else item for item in context.inputs
    ]
    results = []
    for value in builder.node(context.node.op.name, inputs, context.node.attributes).outputs:
        axes = [axis for axis, size in enumerate(value.shape) if builder.counter.is_per_call(size)]
        if len(axes) > 1:
            raise not_streamable("it pairs each frame with every other")
        if not axes or value.shape[axes[0]] != first.outer * first.count:
            raise not_streamable("it needs a signal of a fixed length")
        results.append(replace(first, value=value, axis=axes[0]))
    return results


def _align(builder: StreamBuilder, tensors: list[StreamedTensor]) -> list[StreamedTensor]:
    """Align the tensors. One with uniform frames can also match a merged time axis."""
    varying = [tensor for tensor in tensors if not tensor.is_uniform or tensor.outer != 1]
    if all(tensor.outer == 1 for tensor in varying):
        return builder.align(tensors)
    aligned = dict(zip(varying, builder.align(varying), strict=True))
    first = aligned[varying[0]]
    schedule = FrameSchedule(*(first.outer * size for size in first.schedule))
    for tensor in (tensor for tensor in tensors if tensor not in aligned):
        builder.require_length(tensor, schedule.total)
        value = builder.delay(tensor, schedule, first.outer * first.count).value
        aligned[tensor] = replace(first, value=value, axis=tensor.axis)
    return [aligned[tensor] for tensor in tensors]


def check_length_unused(builder: StreamBuilder, *items: Graph | Value | None) -> None:
    """Raise if any of the values or graphs depends on the length of the whole signal."""
    for item in items:
        if item and any(map(builder.counter.uses_length, sizes_in(item))):
            raise not_streamable("it uses the length of the whole signal")
