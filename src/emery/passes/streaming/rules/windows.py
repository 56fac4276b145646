"""Operators that slide a window along time. Each keeps the frames that its next windows share."""

from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import lowest
from emery.base.window import Window
from emery.ir.graph import Value
from emery.ops.checks import static
from emery.ops.windows import sliding_window
from emery.passes.streaming.clock import Pace
from emery.passes.streaming.flows import Flow, Flows, refusal
from emery.passes.streaming.rules.per_frame import check_untimed
from emery.passes.streaming.rules.registry import Call, streams, unmerged

_FIRST_SPATIAL_AXIS = 2


def _under_windows(build: Flows, flow: Flow, extent: int, stride: int, whole: Size) -> Flow:
    """The frames under the windows that are newly complete, with the pace of those windows.

    Their length is spelled so that the operator finds exactly that count of windows, even none.
    """
    clock, pace = build.clock, Pace((flow.pace.lead - extent) // stride + 1, whole)
    if extent == stride == 1:
        return flow
    length = clock.count(pace) * stride + max(extent - stride, 0)
    held = build.recalled(flow, clock.done(pace) * stride, length, clock.reached(pace) * stride)
    return flow.holding(held, pace)


@streams("Conv", "ConvInteger", "MaxPool", "AveragePool", "LpPool")
def _window(build: Flows, call: Call) -> list[Flow] | None:
    node, flow = call.node, call.signal
    if not flow or flow.axis < _FIRST_SPATIAL_AXIS:
        return None
    check_untimed(build, *call.values)
    name, attributes, along = node.op.name, dict(node.attributes), flow.axis - _FIRST_SPATIAL_AXIS
    if name.startswith("Conv"):
        attributes["kernel_shape"] = tuple(map(static, node.operands[1].shape[2:]))
    window = sliding_window(node.operands[0].shape[2:], **attributes)
    extent, stride = (
        (window.kernel_shape[along] - 1) * window.dilations[along] + 1,
        window.strides[along],
    )
    before = build.fixed(window.pads_before[along], "its first padding")
    after = window.pads_after[along]
    build.require(
        window.pads_before[along], before, "the first paddings of a short and a long signal"
    )
    overhang: Size = 0  # Of the window that `ceil_mode` adds.
    if attributes.get("ceil_mode") and attributes["auto_pad"] == "NOTSET":
        reach = (window.output_shape[along] - 1) * stride + extent
        overhang = dim.maximum(reach - before - window.input_shape[along] - after, 0)
    elif "ceil_mode" in attributes:
        attributes["ceil_mode"] = 0
    attributes |= {"auto_pad": "NOTSET", "pads": _other_pads(window, along)}

    def slid(x: Flow, fill: Value, beyond: Value, settings: dict[str, Any]) -> Flow:
        fills = (v if v.array is None else v.array.tobytes() for v in (fill, beyond))
        key = x, before, after, overhang, extent, stride, window.output_shape[along], *fills
        if key not in build.windowed:
            padded = build.padded(build.padded(x, before, after, fill), 0, overhang, beyond)
            build.windowed[key] = _under_windows(
                build, padded, extent, stride, window.output_shape[along]
            )
        held = build.windowed[key]
        return held.holding(build.op(name, held.value, *call.values[1:], **settings))

    dtype = flow.value.dtype
    zero = build.constant(lowest(dtype) if name == "MaxPool" else 0, dtype)
    fill = (name == "ConvInteger" and node.optional_input(2) and call.values[2]) or zero
    result = slid(unmerged(flow), fill, fill, attributes)
    counts_padding = attributes.get("count_include_pad") or before == after == 0
    if name != "AveragePool" or (counts_padding and overhang == 0):
        return [result]
    # The same average of ones says what share of each window counts.
    shape = [flow.count if axis == flow.axis else 1 for axis in range(flow.value.rank)]
    one_axis = {
        key: [size if axis == along else 1 for axis, size in enumerate(sizes)]
        for key, sizes in {
            "kernel_shape": window.kernel_shape,
            "strides": window.strides,
            "dilations": window.dilations,
        }.items()
    }
    ones = flow.holding(build.full(1, dtype, shape))
    shares = slid(ones, build.constant(bool(counts_padding), dtype), zero, one_axis)
    return [result.holding(build.op("Div", result.value, shares.value))]


def _other_pads(window: Window, along: int) -> list[Size]:
    sides = window.pads_before, window.pads_after
    pads = [0 if axis == along else pad for side in sides for axis, pad in enumerate(side)]
    if unknown := dim.symbols_of(pads):
        raise refusal(f"its padding depends on {', '.join(sorted(unknown))}; state that as a fact")
    return pads


@streams("STFT")
def _short_time_fourier(build: Flows, call: Call) -> list[Flow] | None:
    flow, node = call.signal, call.node
    window, given = node.optional_input(2), node.optional_input(3)
    length = window.size if window else given and given.scalar
    step = node.operands[1].scalar
    if not flow or flow.axis != 1 or not isinstance(length, int) or not isinstance(step, int):
        return None
    held = _under_windows(build, unmerged(flow), length, max(step, 1), node.output.shape[1])
    return [held.holding(build.op("STFT", held.value, *call.values[1:], **node.attributes))]
