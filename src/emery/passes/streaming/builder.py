"""Streamed tensors, and the graph builder that buffers, delays and pads them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL
from emery.base.errors import UnsupportedOperatorError
from emery.base.guards import Relation, Requirement
from emery.executable.model import HistoryBuffer
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ops.checks import shape_with_size
from emery.passes.streaming.frame_counter import FrameCounter, FrameSchedule

# Builds frames to add at one end of a tensor, given the index of the first and their count.
FrameSource = Callable[[Size, Size], Value]


def not_streamable(reason: str) -> UnsupportedOperatorError:
    """Make the error for a node that cannot be streamed."""
    return UnsupportedOperatorError(f"it cannot be streamed, since {reason}")


@dataclass(frozen=True)
class StreamedTensor:
    """A tensor with a time axis, of which each call holds only the newly computed frames."""

    value: Value  # This call's frames.
    axis: int  # The time axis.
    schedule: FrameSchedule
    count: Size  # The number of frames in this call.
    # The size of any outer axes that a Reshape merged in: the axis is `outer * count` long.
    outer: Size = 1
    # What `value` was just concatenated from. A history buffer takes these without the Concat.
    parts: tuple[Value, ...] = ()
    is_uniform: bool = False  # Whether all its frames are equal.

    def with_value(self, value: Value, schedule: FrameSchedule | None = None) -> "StreamedTensor":
        """Wrap another value that has the same time axis, with no outer axis merged in."""
        return StreamedTensor(value, self.axis, schedule or self.schedule, value.shape[self.axis])


class StreamBuilder(GraphBuilder):
    """Builds the graph of one call. The inputs that it adds are named `prefix` plus a number."""

    def __init__(self, graph: Graph, counter: FrameCounter, prefix: str) -> None:
        super().__init__(graph)
        self.counter, self._prefix = counter, prefix
        self.histories: list[HistoryBuffer] = []
        self.carried: list[str] = []  # Each is both an output, and an input of the next call.
        self.flush_requirements: list[Requirement] = []
        # Equal windows over one tensor share a history buffer.
        self.window_cache: dict[Hashable, StreamedTensor] = {}
        self.subject = ""  # The node that is being rebuilt, for messages.

    def require_at_flush(
        self, left: Size, right: Size, what: str, relation: Relation = Relation.EQUAL
    ) -> None:
        """Require a relation between sizes of the whole signal, to be checked at the flush."""
        requirement = Requirement(relation, left, right, f"{self.subject}: {what}")
        if not requirement.static_truth():
            self.flush_requirements.append(requirement)

    def static_size(self, size: Size, what: str) -> int:
        """The value of a size that must be the same for all but very short signals."""
        steady = self.counter.steady_state(size)
        if not isinstance(steady, int):
            raise not_streamable(f"{what} is {size}, which is not known until the signal ends")
        return steady

    def slice_frames(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        return self.op("UncheckedSlice", x, [start, count], axis=axis, step=step)

    def read_history(
        self, tensor: StreamedTensor, start: Size, count: Size, next_start: Size
    ) -> Value:
        """Append this call's frames to a new history buffer, and read `count` frames from it.

        `start` is the index in the whole signal of the first frame to read, and `next_start` is
        that index in the next call. Frames that have not arrived are arbitrary, and must not reach
        a result.
        """
        counter, order = self.counter, _memory_order(tensor)
        done = counter.frames_before(tensor.schedule)
        reached = counter.frames_after(tensor.schedule)
        first = dim.minimum(start, done)  # The index in the signal of the buffer's first frame.
        held = done - first
        skipped = dim.minimum(start, reached) - first  # The offset of the read in the buffer.
        needed = dim.maximum(reached - first, skipped + counter.expand(count))
        dropped = dim.minimum(next_start, reached) - first
        parts = [self.transpose(part, order) for part in tensor.parts or (tensor.value,)]
        axis, shape = order.index(tensor.axis), parts[0].shape
        length = dim.symbol(counter.name(needed))
        history = self._add_input(tensor.value.dtype, (length, *shape[:axis], *shape[axis + 1 :]))
        self.histories.append(
            HistoryBuffer(history.name, *map(counter.name, (held, needed, dropped)))
        )
        span = [counter.as_symbol(held), length]
        appended = self.op("AppendInPlace", history, span, *parts, axis=axis, buffer_axis=0)
        frames = self.slice_frames(appended, axis, counter.as_symbol(skipped), count)
        return self.transpose(frames, np.argsort(order).tolist())

    def delay(self, tensor: StreamedTensor, schedule: FrameSchedule, count: Size) -> StreamedTensor:
        """Delay a tensor to a schedule that is no earlier, with `count` as its frame count."""
        if (tensor.schedule.ready, tensor.count) == (schedule.ready, count):
            return replace(tensor, schedule=schedule)
        if tensor.outer != 1:
            shape, axis = tensor.value.shape, tensor.axis
            split = self.reshape(
                tensor.value, (*shape[:axis], tensor.outer, tensor.count, *shape[axis + 1 :])
            )
            delayed = self.delay(
                StreamedTensor(split, axis + 1, tensor.schedule, tensor.count), schedule, count
            )
            merged = self.reshape(
                delayed.value, shape_with_size(tensor.value, axis, tensor.outer * count)
            )
            return StreamedTensor(merged, axis, schedule, count, tensor.outer)
        if tensor.schedule.ready == schedule.ready:
            return tensor.with_value(
                self.slice_frames(tensor.value, tensor.axis, 0, count), schedule
            )
        frames = self.read_history(
            tensor, self.counter.frames_before(schedule), count, self.counter.frames_after(schedule)
        )
        return tensor.with_value(frames, schedule)

    def align(self, tensors: Sequence[StreamedTensor]) -> list[StreamedTensor]:
        """Delay all the tensors to the schedule of the latest one."""
        ready = dim.minimum(*(tensor.schedule.ready for tensor in tensors))
        latest = next((tensor for tensor in tensors if tensor.schedule.ready == ready), None)
        schedule = FrameSchedule(ready, (latest or tensors[0]).schedule.total)
        for tensor in tensors:
            self.require_length(tensor, schedule.total)
        count = latest.count if latest else self.counter.count(schedule)
        distinct = {tensor.value: tensor for tensor in tensors}
        delayed = {value: self.delay(tensor, schedule, count) for value, tensor in distinct.items()}
        return [delayed[tensor.value] for tensor in tensors]

    def require_length(self, tensor: StreamedTensor, total: Size) -> None:
        """Require a tensor to have `total` frames by the end of the signal."""
        own, other = (self.counter.steady_state(size) for size in (tensor.schedule.total, total))
        # A mismatch that involves a constant is refused now. Any other is checked at the flush.
        if own != other and int in (type(own), type(other), type(own - other)):
            raise not_streamable(f"it combines {tensor.schedule.total} frames with {total}")
        self.require_at_flush(
            tensor.schedule.total, total, "the lengths of signals that are combined"
        )

    def extend(
        self,
        tensor: StreamedTensor,
        before: Size,
        head: FrameSource,
        after: Size,
        tail: FrameSource,
    ) -> StreamedTensor:
        """Add `before` frames from `head` at the start, and `after` from `tail` at the flush."""
        if before == after == 0:
            return tensor
        counter = self.counter
        schedule = FrameSchedule(
            tensor.schedule.ready + before, tensor.schedule.total + before + after
        )
        parts = list(tensor.parts or (tensor.value,))
        if before != 0:
            start, end = (
                dim.minimum(n, before)
                for n in (counter.frames_before(schedule), counter.frames_after(schedule))
            )
            parts.insert(0, head(start, counter.as_symbol(end - start)))
        if after != 0:
            parts.append(tail(0, counter.as_symbol(counter.on_flush(after))))
        return self.concat(tensor, parts, schedule)

    def pad(self, tensor: StreamedTensor, before: Size, after: Size, fill: Value) -> StreamedTensor:
        """Pad the start and the end of the signal with a constant."""

        def padding(_: Size, count: Size) -> Value:
            return self.op(
                "Expand",
                self.reshape(fill, ()),
                [*shape_with_size(tensor.value, tensor.axis, count)],
            )

        return self.extend(tensor, before, padding, after, padding)

    def concat(
        self, like: StreamedTensor, parts: Sequence[Value], schedule: FrameSchedule
    ) -> StreamedTensor:
        """Concatenate parts along the time axis of `like`, into a tensor with a new schedule."""
        order, count = _memory_order(like), self.counter.count(schedule)
        axis = order.index(like.axis)
        concatenated = self.op(
            "Concat", *(self.transpose(part, order) for part in parts), axis=axis
        )
        value = self.transpose(
            self.slice_frames(concatenated, axis, 0, count), np.argsort(order).tolist()
        )
        return StreamedTensor(value, like.axis, schedule, count, parts=tuple(parts))

    def load_state(self, initial: Value) -> tuple[Value, str]:
        """Add a state input, and return its value (`initial` in the first call) and its name."""
        state = self._add_input(initial.dtype, initial.shape)
        self.carried.append(state.name)
        started = self.cast(self.size(self.counter.as_symbol(self.counter.started)), BOOL)
        return self.op("Where", started, state, initial), state.name

    def store_state(self, name: str, value: Value) -> None:
        """Set the value that the state with this name has in the next call."""
        self.graph.outputs[name] = value

    def _add_input(self, dtype: np.dtype, shape: dim.Shape) -> Value:
        self.graph.inputs.append(Value(f"{self._prefix}{len(self.graph.inputs)}", dtype, shape))
        return self.graph.inputs[-1]


def _memory_order(tensor: StreamedTensor) -> list[int]:
    """The order of the axes in memory: NHWC if time follows the channels, as for a convolution."""
    rank = tensor.value.rank
    return [0, *range(2, rank), 1] if tensor.axis > 1 else [*range(rank)]
