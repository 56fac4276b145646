"""Tensors that arrive a few frames at a time, and the ways to hold, delay and extend them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL
from emery.base.errors import UnsupportedOperatorError
from emery.base.guards import Relation, Requirement
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ops.checks import with_size
from emery.passes.streaming.clock import Clock, Pace

# From the first of them and their count, to frames that are added at one end of a flow.
Margin = Callable[[Size, Size], Value]


def refusal(reason: str) -> UnsupportedOperatorError:
    return UnsupportedOperatorError(f"it cannot be streamed, since {reason}")


@dataclass(frozen=True)
class Flow:
    """`value` holds this call's `count` frames along `axis`, `outer` times over.

    If it was just joined from `parts`, they can go on a tape without being joined first.
    All the frames of one that `is_uniform` are alike.
    """

    value: Value
    axis: int
    pace: Pace
    count: Size
    outer: Size = 1
    parts: tuple[Value, ...] = ()
    is_uniform: bool = False

    def holding(self, value: Value, pace: Pace | None = None) -> "Flow":
        """Another along the same axis, which holds time alone."""
        return Flow(value, self.axis, pace or self.pace, value.shape[self.axis])


class HistoryBuffer(NamedTuple):
    """An input whose first axis is time. Its sizes are named.

    It starts with the frames that are `held`, is `needed` long, and loses the first that are
    `dropped` once the call is over.
    """

    name: str
    held: str
    needed: str
    dropped: str


class Flows(GraphBuilder):
    """Builds the graph of one call. Names that start with `prefix` are none of the model's."""

    def __init__(self, graph: Graph, clock: Clock, prefix: str) -> None:
        super().__init__(graph)
        self.clock, self._prefix = clock, prefix
        self.tapes: list[HistoryBuffer] = []
        self.carried: list[str] = []  # Each is both an output, and an input of the next call.
        self.at_flush: list[Requirement] = []
        self.windowed: dict[Hashable, Flow] = {}  # Like windows on one signal share its history.
        self.subject = ""

    def require(
        self, left: Size, right: Size, what: str, relation: Relation = Relation.EQUAL
    ) -> None:
        """Of the whole signal's sizes."""
        requirement = Requirement(relation, left, right, f"{self.subject}: {what}")
        if not requirement.static_truth():
            self.at_flush.append(requirement)

    def fixed(self, size: Size, what: str) -> int:
        """`size`, which must be the same for all but very short signals."""
        settled = self.clock.eventually(size)
        if not isinstance(settled, int):
            raise refusal(f"{what} is {size}, which is not known until the signal ends")
        return settled

    def frames(self, x: Value, axis: int, start: Size, count: Size, step: int = 1) -> Value:
        return self.op("UncheckedSlice", x, [start, count], axis=axis, step=step)

    def recalled(self, flow: Flow, start: Size, count: Size, following: Size) -> Value:
        """`count` frames from the number `start`, which the next call will have as `following`.

        Any that have not arrived are arbitrary, and must not reach a result.
        """
        clock, order = self.clock, _stored_order(flow)
        done, reached = clock.done(flow.pace), clock.reached(flow.pace)
        first = dim.minimum(start, done)
        held, skipped = done - first, dim.minimum(start, reached) - first
        needed = dim.maximum(reached - first, skipped + clock.spelled(count))
        sizes = held, needed, dim.minimum(following, reached) - first
        parts = [self.transpose(part, order) for part in flow.parts or (flow.value,)]
        axis, shape = order.index(flow.axis), parts[0].shape
        length = dim.symbol(clock.name(needed))
        tape = self._input(flow.value.dtype, (length, *shape[:axis], *shape[axis + 1 :]))
        self.tapes.append(HistoryBuffer(tape.name, *map(clock.name, sizes)))
        kept = self.op(
            "AppendInPlace", tape, [clock.named(held), length], *parts, axis=axis, tape_axis=0
        )
        return self.transpose(
            self.frames(kept, axis, clock.named(skipped), count), np.argsort(order).tolist()
        )

    def delayed(self, flow: Flow, pace: Pace, count: Size) -> Flow:
        """The same frames at a pace that is no quicker, and with `count` spelled this way."""
        if (flow.pace.lead, flow.count) == (pace.lead, count):
            return replace(flow, pace=pace)
        if flow.outer != 1:
            shape, axis = flow.value.shape, flow.axis
            apart = self.reshape(
                flow.value, (*shape[:axis], flow.outer, flow.count, *shape[axis + 1 :])
            )
            late = self.delayed(Flow(apart, axis + 1, flow.pace, flow.count), pace, count)
            merged = self.reshape(late.value, with_size(flow.value, axis, flow.outer * count))
            return Flow(merged, axis, pace, count, flow.outer)
        if flow.pace.lead == pace.lead:
            return flow.holding(self.frames(flow.value, flow.axis, 0, count), pace)
        late_value = self.recalled(flow, self.clock.done(pace), count, self.clock.reached(pace))
        return flow.holding(late_value, pace)

    def aligned(self, flows: Sequence[Flow]) -> list[Flow]:
        """All at the pace of the slowest."""
        lead = dim.minimum(*(flow.pace.lead for flow in flows))
        slowest = next((flow for flow in flows if flow.pace.lead == lead), None)
        pace = Pace(lead, (slowest or flows[0]).pace.whole)
        for flow in flows:
            self.require_length(flow, pace.whole)
        count = slowest.count if slowest else self.clock.count(pace)
        late = {flow.value: flow for flow in flows}
        late = {value: self.delayed(flow, pace, count) for value, flow in late.items()}
        return [late[flow.value] for flow in flows]

    def require_length(self, flow: Flow, whole: Size) -> None:
        own, other = (self.clock.eventually(size) for size in (flow.pace.whole, whole))
        if own != other and int in (type(own), type(other), type(own - other)):
            raise refusal(f"it combines {flow.pace.whole} frames with {whole}")
        self.require(flow.pace.whole, whole, "the lengths of signals that meet")

    def extended(self, flow: Flow, before: Size, head: Margin, after: Size, tail: Margin) -> Flow:
        if before == after == 0:
            return flow
        clock, pace = self.clock, Pace(flow.pace.lead + before, flow.pace.whole + before + after)
        parts = list(flow.parts or (flow.value,))
        if before != 0:
            start, end = (dim.minimum(n, before) for n in (clock.done(pace), clock.reached(pace)))
            parts.insert(0, head(start, clock.named(end - start)))
        if after != 0:
            parts.append(tail(0, clock.named(clock.at_end(after))))
        return self.joined(flow, parts, pace)

    def padded(self, flow: Flow, before: Size, after: Size, fill: Value) -> Flow:
        def margin(_: Size, count: Size) -> Value:
            return self.op(
                "Expand", self.reshape(fill, ()), [*with_size(flow.value, flow.axis, count)]
            )

        return self.extended(flow, before, margin, after, margin)

    def joined(self, like: Flow, parts: Sequence[Value], pace: Pace) -> Flow:
        order, count = _stored_order(like), self.clock.count(pace)
        axis = order.index(like.axis)
        whole = self.op("Concat", *(self.transpose(part, order) for part in parts), axis=axis)
        value = self.transpose(self.frames(whole, axis, 0, count), np.argsort(order).tolist())
        return Flow(value, like.axis, pace, count, parts=tuple(parts))

    def resumed(self, initial: Value) -> tuple[Value, str]:
        """What the last call left under the name that is returned, or at first `initial`."""
        left = self._input(initial.dtype, initial.shape)
        self.carried.append(left.name)
        started = self.cast(self.size(self.clock.named(self.clock.started)), BOOL)
        return self.op("Where", started, left, initial), left.name

    def leave(self, name: str, value: Value) -> None:
        self.graph.outputs[name] = value

    def _input(self, dtype: np.dtype, shape: dim.Shape) -> Value:
        self.graph.inputs.append(Value(f"{self._prefix}{len(self.graph.inputs)}", dtype, shape))
        return self.graph.inputs[-1]


def _stored_order(flow: Flow) -> list[int]:
    """Time after the second axis is the mark of a convolution, which wants its channels last."""
    rank = flow.value.rank
    return [0, *range(2, rank), 1] if flow.axis > 1 else [*range(rank)]
