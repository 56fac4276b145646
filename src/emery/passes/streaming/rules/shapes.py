"""Operators that give the axis of time another place or grain, or make one from nothing."""

from collections.abc import Sequence

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.graph import Value
from emery.ops.checks import with_size
from emery.passes.streaming.clock import Pace
from emery.passes.streaming.flows import Flow, Flows, refusal
from emery.passes.streaming.rules.per_frame import check_untimed, rebuilt
from emery.passes.streaming.rules.registry import Call, streams


def _time_axis(build: Flows, result: Value) -> int:
    axes = [axis for axis, size in enumerate(result.shape) if build.clock.is_timed(size)]
    if len(axes) != 1:
        raise refusal(f"its result, {result.type}, has no one axis of time")
    return axes[0]


def _ratio(first: Sequence[Size], second: Shape) -> tuple[Size, Size]:
    """Their products, less the factors that they share."""
    if dim.product(first) == dim.product(second):
        return 1, 1
    rest, others = list(first), []
    for size in second:
        if size in rest:
            rest.remove(size)
        else:
            others.append(size)
    return dim.product(rest), dim.product(others)


@streams("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
def _reshape(build: Flows, call: Call) -> list[Flow] | None:
    if not (flow := call.signal):
        return None
    result, shape = call.node.output, flow.value.shape
    axis, signals = _time_axis(build, result), [*shape[: flow.axis], flow.outer]
    outer = dim.exact_quotient(*_ratio(signals, result.shape[:axis]))
    if outer is None:
        raise refusal("it cuts the signal into parts whose length is not known until it ends")
    old, new = _ratio(shape[flow.axis + 1 :], result.shape[axis + 1 :])
    lead, whole, count = [dim.exact_quotient(size * old, new) for size in (*flow.pace, flow.count)]
    if lead is None or whole is None or count is None:
        pace = Pace(*(dim.floor_divide(size * old, new) for size in flow.pace))
        build.require(flow.pace.whole * old, pace.whole * new, "the signal and its whole frames")
        value, count = _regrouped(build, flow, dim.product(result.shape[axis + 1 :]), pace)
    else:
        value, pace = flow.value, Pace(lead, whole)
    value = build.reshape(value, with_size(result, axis, outer * count))
    return [Flow(value, axis, pace, count, outer, is_uniform=flow.is_uniform and old == new)]


def _regrouped(build: Flows, flow: Flow, size: Size, pace: Pace) -> tuple[Value, Size]:
    """As many frames of `size` elements as are complete, and their count."""
    clock, shape = build.clock, flow.value.shape
    old = dim.product(shape[flow.axis + 1 :])
    rows = build.reshape(
        flow.value, (dim.product(shape[: flow.axis]) * flow.outer, flow.count * old)
    )
    elements = Flow(rows, 1, Pace(*(n * old for n in flow.pace)), flow.count * old)
    count = clock.count(pace)
    start, following = clock.done(pace) * size, clock.reached(pace) * size
    return build.recalled(elements, start, count * size, following), count


def _unaided(build: Flows, length: Size) -> Pace:
    """For frames that need no input: as many as the signal is sure to call for."""
    return Pace(build.clock.eventually(length), length)


@streams("Expand")
def _expand(build: Flows, call: Call) -> list[Flow] | None:
    result, x = call.node.output, call.inputs[0]
    check_untimed(build, call.values[0])
    axis = _time_axis(build, result)
    if isinstance(x, Value):
        if axis >= result.rank - x.rank and x.shape[axis - result.rank] != 1:
            raise refusal("it needs a signal of one certain length")
        count = build.clock.count(pace := _unaided(build, result.shape[axis]))
        alike = build.op("Expand", x, [*with_size(result, axis, count)])
        return [Flow(alike, axis, pace, count, is_uniform=True)]
    assert x
    if axis - result.rank != x.axis - x.value.rank:
        raise refusal("it pairs each frame with every other")
    if x.outer == 1:
        build.require_length(x, result.shape[axis])
    else:
        build.require(
            x.outer * x.pace.whole, result.shape[axis], "the lengths of signals that meet"
        )
    wide = build.op("Expand", x.value, [*with_size(result, axis, x.outer * x.count)])
    return [Flow(wide, axis, x.pace, x.count, x.outer)]


@streams("Tile")
def _tile(build: Flows, call: Call) -> list[Flow] | None:
    flow, repeats = call.signal, call.node.operands[1].sizes
    if flow and repeats and repeats[flow.axis] != 1:
        raise refusal("it repeats the whole signal")
    return rebuilt(build, call) if flow else None


@streams("Range")
def _range(build: Flows, call: Call) -> list[Flow] | None:
    """The numbers of the frames, as for a position's embedding."""
    (start, _, delta), result, clock = call.node.operands, call.node.output, build.clock
    if result.dtype not in INTEGERS or start.scalar is None or delta.scalar is None:
        return None
    count = clock.count(pace := _unaided(build, result.shape[0]))
    done = build.size(clock.named(clock.done(pace)))
    numbers = build.op("Add", build.op("Range", 0, build.size(count), 1), done)
    scaled = build.op("Add", build.op("Mul", numbers, delta.scalar), start.scalar)
    return [Flow(build.cast(scaled, result.dtype), 0, pace, count)]
