"""Operators that treat each frame alone, once their inputs are aligned."""

from dataclasses import replace

from emery.ir.graph import Value
from emery.ops.independence import mixed_axes
from emery.passes.streaming.clock import Pace
from emery.passes.streaming.flows import Flow, Flows, refusal
from emery.passes.streaming.mentions import sizes_in
from emery.passes.streaming.rules.registry import Call


def per_frame(build: Flows, call: Call) -> list[Flow]:
    for number, item in enumerate(call.inputs):
        if isinstance(item, Flow):
            if (mixed := mixed_axes(call.node, number)) is None:
                raise refusal("Emery knows no way to compute it frame by frame")
            if item.axis in mixed:
                raise refusal("it needs the whole axis of time at once")
    return rebuilt(build, call)


def rebuilt(build: Flows, call: Call) -> list[Flow]:
    """The same node on this call's frames. The axis of time is where their count turns up."""
    check_untimed(build, *call.values)
    flows = _aligned(build, call.flows)
    if len({flow.outer for flow in flows}) > 1:
        raise refusal("its inputs hold time in different ways")
    rest, first = iter(flows), flows[0]
    first = replace(first, parts=(), is_uniform=all(flow.is_uniform for flow in call.flows))
    inputs = [next(rest).value if isinstance(item, Flow) else item for item in call.inputs]
    results = []
    for value in build.node(call.node.op.name, inputs, call.node.attributes).outputs:
        axes = [axis for axis, size in enumerate(value.shape) if build.clock.is_counted(size)]
        if len(axes) > 1:
            raise refusal("it pairs each frame with every other")
        if not axes or value.shape[axes[0]] != first.outer * first.count:
            raise refusal("it needs a signal of one certain length")
        results.append(replace(first, value=value, axis=axes[0]))
    return results


def _aligned(build: Flows, flows: list[Flow]) -> list[Flow]:
    """Frames that are all alike can stand beside several signals that share an axis."""
    varying = [flow for flow in flows if not flow.is_uniform or flow.outer != 1]
    if all(flow.outer == 1 for flow in varying):
        return build.aligned(flows)
    late = dict(zip(varying, build.aligned(varying), strict=True))
    first = late[varying[0]]
    pace = Pace(*(first.outer * size for size in first.pace))
    for flow in (flow for flow in flows if flow not in late):
        build.require_length(flow, pace.whole)
        value = build.delayed(flow, pace, first.outer * first.count).value
        late[flow] = replace(first, value=value, axis=flow.axis)
    return [late[flow] for flow in flows]


def check_untimed(build: Flows, *values: Value | None) -> None:
    for value in values:
        if value and any(map(build.clock.is_timed, sizes_in(value))):
            raise refusal("it uses the length of the whole signal")
