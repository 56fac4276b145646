"""Scan, which is decomposed into a Loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emery.base.dtypes import I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.checks import check_rank, resolve_axis
from emery.ops.control_flow import counted_loop, defer_subgraph
from emery.ops.registry import composite
from emery.ops.windows import Integers


def _reverse_first_axis(build: GraphBuilder, x: Value) -> Value:
    return build.op("Slice", x, [-1], [np.iinfo(I64).min], [0], [-1])


def move_axis(build: GraphBuilder, x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    moving = order.pop(resolve_axis(source, x.rank))
    order.insert(resolve_axis(destination, x.rank), moving)
    return build.transpose(x, order)


@composite("Scan", Trait.CONTROL)
def scan(
    build: GraphBuilder,
    *inputs: Value,
    body: Any,
    num_scan_inputs: int,
    scan_input_axes: Integers = None,
    scan_input_directions: Integers = None,
    scan_output_axes: Integers = None,
    scan_output_directions: Integers = None,
) -> list[Value]:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, but it has {len(inputs)} inputs")
    initial, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for i, (axis, is_reverse) in _axes_and_directions(
        scanned, scan_input_axes, scan_input_directions
    ):
        rows = move_axis(build, scanned[i], axis, 0)
        scanned[i] = _reverse_first_axis(build, rows) if is_reverse else rows
        with build.requirements_for("Scan") as context:
            context.require_equal(rows.shape[0], scanned[0].shape[0], "the scanned lengths")

    def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        iteration, *state = parameters
        return body(inner, [*state, *(inner.op("Gather", x, iteration) for x in scanned)])

    results = counted_loop(build, build.size(scanned[0].shape[0]), initial, iterate)
    final, scan_outputs = results[: len(initial)], results[len(initial) :]
    for i, (axis, is_reverse) in _axes_and_directions(
        scan_outputs, scan_output_axes, scan_output_directions
    ):
        if axis or is_reverse:
            scan_outputs[i] = _arrange_scan_output(build, scan_outputs[i], axis, is_reverse)
    return [*final, *scan_outputs]


def _arrange_scan_output(
    build: GraphBuilder, scan_output: Value, axis: int, is_reverse: int
) -> Value:
    """Reverse a scan output and move its first axis, at run time if its rank is unknown."""

    def arrange(inner: GraphBuilder, rows: Sequence[Value]) -> list[Value]:
        ordered = _reverse_first_axis(inner, rows[0]) if is_reverse else rows[0]
        return [move_axis(inner, ordered, 0, axis)]

    if scan_output.boxed:
        return defer_subgraph(build, arrange, [scan_output], 1)[0]
    return arrange(build, [scan_output])[0]


def _axes_and_directions(
    values: Sequence[Value], *attributes: Integers
) -> list[tuple[int, tuple[int, ...]]]:
    """Enumerate (axis, direction) for each scan input or output. Both default to zero."""
    filled = [[0] * len(values) if given is None else given for given in attributes]
    if any(len(given) != len(values) for given in filled):
        raise ModelError(f"it needs an axis and a direction for each of {len(values)} tensors")
    return list(enumerate(zip(*filled, strict=True)))


def scan_opset8(
    build: GraphBuilder, lengths: Value | None, inputs: Sequence[Value], **attributes: Any
) -> list[Value]:
    """Build the Scan of opset 8, which runs over a batch of sequences of different `lengths`."""
    state_count = len(inputs) - attributes["num_scan_inputs"]
    check_rank(inputs[-1], 2)
    batch, max_length = inputs[-1].shape[:2]

    def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
        items = [inner.op("Gather", x, parameters[0]) for x in inputs]
        if lengths is None:
            return inner.apply("Scan", items, attributes)
        length = inner.reshape(inner.op("Gather", lengths, parameters[0]), [1])
        items[state_count:] = (inner.op("Slice", x, [0], length, [0]) for x in items[state_count:])
        results = inner.apply("Scan", items, attributes)
        padded = (
            inner.op("Pad", x, [0, max_length - x.shape[0]], None, [0])
            for x in results[state_count:]
        )
        return [*results[:state_count], *padded]

    return counted_loop(build, build.size(batch), [], iterate)
