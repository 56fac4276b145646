"""Operators that drop frames, or add some at either end."""

from dataclasses import replace

from emery.base import dim
from emery.base.dim import Size
from emery.base.guards import Relation
from emery.ir.graph import Value
from emery.ops.movement import AxisSlice, axis_slices, pad_amounts
from emery.passes.streaming.clock import Pace
from emery.passes.streaming.flows import Flow, Flows, Margin, refusal
from emery.passes.streaming.rules.registry import Call, streams, unmerged


def _cut(build: Flows, flow: Flow, cut: AxisSlice) -> Flow:
    clock, step = build.clock, cut.step
    if step < 0:
        raise refusal("it reverses the signal")
    start = build.fixed(cut.start, "its start")
    build.require(
        cut.start * cut.length, start * cut.length, "the starts of a short and a long cut"
    )
    arrived = dim.ceil_divide(unmerged(flow).pace.lead - start, step)
    pace = Pace(dim.minimum(arrived, clock.eventually(cut.length)), cut.length)
    count, first = clock.count(pace), start + clock.done(pace) * step
    # Frames wait only if they may yet turn out to be among those that are cut off the end.
    if pace.lead == arrived or isinstance(clock.eventually(cut.length), int):
        skipped = dim.minimum(
            dim.maximum(first - clock.done(flow.pace), 0), clock.spelled(flow.count)
        )
        return flow.holding(
            build.frames(flow.value, flow.axis, clock.named(skipped), count, step), pace
        )
    held = build.recalled(flow, first, count * step, start + clock.reached(pace) * step)
    return flow.holding(build.frames(held, flow.axis, 0, count, step), pace)


def _with(flow: Flow, value: Value) -> Flow:
    return replace(flow, value=value, parts=())


@streams("Slice")
def _slice(build: Flows, call: Call) -> list[Flow] | None:
    flow, cuts = call.signal, axis_slices(call.node.inputs)
    if not flow or not cuts:
        return None
    for axis, (cut, size) in enumerate(zip(cuts, call.node.operands[0].shape, strict=True)):
        if cut == AxisSlice(0, 1, size):
            continue
        if axis == flow.axis:
            flow = _cut(build, flow, cut)
        elif any(map(build.clock.is_timed, cut)):
            return None
        else:
            flow = _with(flow, build.frames(flow.value, axis, cut.start, cut.length, cut.step))
    return [flow]


@streams("Split")
def _split(build: Flows, call: Call) -> list[Flow] | None:
    flow, parts = call.signal, []
    start: Size = 0
    if not flow or call.node.attributes["axis"] % flow.value.rank != flow.axis:
        return None
    for result in call.node.outputs:
        parts.append(_cut(build, flow, AxisSlice(start, 1, result.shape[flow.axis])))
        start += result.shape[flow.axis]
    return parts


@streams("Pad")
def _pad(build: Flows, call: Call) -> list[Flow] | None:
    node, flow, mode = call.node, call.signal, call.node.attributes["mode"]
    margins = pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    if not flow or not margins:
        return None
    (before, after), margins[flow.axis] = margins[flow.axis], (0, 0)
    others = [margin[side] for side in (0, 1) for margin in margins]
    if any(map(build.clock.is_timed, others)):
        return None
    dtype, given = flow.value.dtype, call.values[2] if len(call.values) > 2 else None
    if any(side != 0 for side in others):
        flow = _with(flow, build.op("Pad", flow.value, others, given, mode=mode))
    if before == after == 0:
        return [flow]
    build.require(before, before := build.fixed(before, "its first margin"), "the first margins")
    if lost := dim.maximum(-before, 0) + dim.maximum(-after, 0):
        flow = _cut(build, flow, AxisSlice(max(-before, 0), 1, unmerged(flow).pace.whole - lost))
        build.require(flow.pace.whole, 0, "the frames that are left and zero", Relation.AT_LEAST)
    before, after = max(before, 0), dim.maximum(after, 0)
    if mode == "constant":
        fill = given or build.constant("" if dtype.hasobject else 0, dtype)
        return [build.padded(unmerged(flow), before, after, fill)]
    if mode == "wrap" and (before != 0 or after != 0):
        raise refusal("it joins the ends of the signal")
    return [_repeated(build, unmerged(flow), before, build.fixed(after, "its last margin"), mode)]


def _repeated(build: Flows, flow: Flow, before: int, after: int, mode: str) -> Flow:
    """With margins that mirror the frames beside them, or repeat the one at the edge."""
    clock, axis, mirrors = build.clock, flow.axis, mode == "reflect"
    first, last = (1 + margin * mirrors for margin in (before, after))  # Frames that each needs.
    what = "the length of the signal and what a stream's margins repeat"
    build.require(flow.pace.whole, max(first, last), what, Relation.AT_LEAST)
    # Nothing comes until the first margin can, and from then on nothing waits.
    lead = dim.minimum(flow.pace.lead, (first + before) * (flow.pace.lead - first + 1) - before)
    pace = Pace(lead, flow.pace.whole)
    start, following = (
        dim.maximum(dim.minimum(count(pace), count(flow.pace) - last), 0)
        for count in (clock.done, clock.reached)
    )
    length = clock.named(clock.reached(flow.pace) - start)
    held, step = build.recalled(flow, start, length, following), -mirrors
    middle = build.frames(held, axis, clock.named(clock.done(pace) - start), clock.count(pace))

    def margin(origin: Size) -> Margin:
        return lambda _, count: build.frames(held, axis, origin, count, step)

    head, tail = margin(first - 1), margin(length - 1 - mirrors)
    return build.extended(flow.holding(middle, pace), before, head, after, tail)


@streams("Concat")
def _concat(build: Flows, call: Call) -> list[Flow] | None:
    axis = call.node.attributes["axis"] % call.node.output.rank
    if {flow.axis for flow in call.flows} != {axis}:
        return None

    def attached(flow: Flow, before: Value | None, after: Value | None) -> Flow:
        def margin(x: Value | None) -> tuple[Size, Margin]:
            def part(start: Size, count: Size) -> Value:
                assert x
                return build.frames(x, axis, build.clock.named(start), count)

            return x.shape[axis] if x else 0, part

        return build.extended(flow, *margin(before), *margin(after))

    last = max(at for at, item in enumerate(call.inputs) if isinstance(item, Flow))
    whole = unmerged(call.flows[-1])
    for value in call.values[last + 1 :]:
        whole = attached(whole, None, value)
    for item in reversed(call.inputs[:last]):
        whole = (
            _followed(build, unmerged(item), whole)
            if isinstance(item, Flow)
            else attached(whole, item, None)
        )
    return [whole]


def _followed(build: Flows, first: Flow, second: Flow) -> Flow:
    """The first must be a few frames from the start of the signal, or the second would pile up."""
    clock = build.clock
    length = clock.eventually(first.pace.whole)
    if not isinstance(length, int) or clock.eventually(first.pace.lead) != length:
        raise refusal("one of its inputs can start only when the whole of another has passed")
    is_over = dim.minimum(dim.maximum(first.pace.lead - length + 1, 0), 1)
    late = Pace(is_over * dim.maximum(second.pace.lead, 0), second.pace.whole)
    parts = first.value, build.delayed(second, late, clock.count(late)).value
    pace = Pace(first.pace.lead + late.lead, first.pace.whole + late.whole)
    return build.joined(first, parts, pace)
