"""The operators of StableHLO that LiteRT runs, and TFLite's own versions of some of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import BOOL, I64
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common import arithmetic
from emery.formats.common.operands import constant_integers
from emery.formats.tflite.graphs import Subgraph, TfliteOperator
from emery.formats.tflite.operators.movement import converts_movement
from emery.formats.tflite.operators.registry import converts
from emery.ops.checks import check_positive, check_rank, resolve_axes, resolve_axis
from emery.ops.terms import Term, arange

_BINARY = {
    "STABLEHLO_ADD": "Add",
    "STABLEHLO_MULTIPLY": "Mul",
    "STABLEHLO_MAXIMUM": "Max",
    "STABLEHLO_MINIMUM": "Min",
}
# The operator that a region applies, by the opcode in it. On Booleans, AND is Min and OR is Max.
_COMBINERS = _BINARY | {
    "ADD": "Add",
    "MUL": "Mul",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "LOGICAL_AND": "Min",
    "LOGICAL_OR": "Max",
}
# By the schema's `ReduceWindowFunction`.
_WINDOW_FUNCTIONS = dict(enumerate(("Add", "Mul", "Min", "Max", "Min", "Max"), 1))
_REDUCTIONS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}


@converts(*_BINARY)
def _binary(operator: TfliteOperator, a: Term, b: Term) -> Term:
    return _combine(a, _BINARY[operator.opcode], b)


def _combine(a: Term, name: str, b: Term) -> Term:
    logical = "Or" if name in ("Add", "Max") else "And"
    return a.op(logical if a.value.dtype == BOOL else name, b)


@converts("STABLEHLO_AND")
def _and(_: TfliteOperator, a: Term, b: Term) -> Term:
    return a.op("And" if a.value.dtype == BOOL else "BitwiseAnd", b)


@converts("STABLEHLO_SHIFT_LEFT")
def _shift_left(_: TfliteOperator, x: Term, amount: Term) -> Term:
    return x.op("BitShift", amount, direction="LEFT")


def _combiner(region: Subgraph | int) -> str:
    """Return the name of the one operator that a region applies to its two inputs."""
    if isinstance(region, Subgraph) and len(region.operators) == 1:
        (only,) = region.operators
        is_plain = not only.options["fused_activation_function"] and only.outputs == region.outputs
        if is_plain and only.opcode in _COMBINERS and {*only.inputs} == {*region.inputs}:
            return _COMBINERS[only.opcode]
    raise UnsupportedOperatorError("its region is not one sum, product, maximum or minimum")


def _per_axis(operator: TfliteOperator, key: str, x: Term, default: int) -> list[int]:
    values = operator.options[key] or [default] * x.value.rank
    if len(values) != x.value.rank:
        raise ModelError(f"its {key} has {len(values)} items, for {x.value.rank} axes")
    return values


def _dilate(x: Term, dilations: Sequence[int], fill: Term) -> Term:
    """Insert `dilation` - 1 copies of `fill` between neighbors, along each axis."""
    for axis, dilation in enumerate(dilations):
        check_positive(dilation=dilation)
        if dilation > 1:
            size = x.shape[axis]
            padded = x.op("Unsqueeze", [axis + 1]).op("Pad", [0, dilation - 1], fill, [axis + 1])
            merged = padded.reshape(*x.shape[:axis], size * dilation, *x.shape[axis + 1 :])
            x = merged.slice(axis, 0, dim.maximum((size - 1) * dilation + 1, 0))
    return x


@converts_movement("DILATE")
def _dilate_operator(_: TfliteOperator, x: Term, dilations: Term, fill: Term) -> Term:
    return _dilate(x, constant_integers(dilations), fill.reshape())


@converts_movement("STABLEHLO_PAD")
def _pad(operator: TfliteOperator, x: Term, fill: Term) -> Term:
    keys = "edge_padding_low", "edge_padding_high", "interior_padding"
    before, after, between = (_per_axis(operator, key, x, 0) for key in keys)
    fill = fill.reshape()
    return _pad_edges(_dilate(x, [count + 1 for count in between], fill), [*before, *after], fill)


def _pad_edges(x: Term, pads: Sequence[int], fill: Term) -> Term:
    """Pad and then crop, so that a negative pad at one end may remove padding from the other."""
    padded = x.op("Pad", [max(pad, 0) for pad in pads], fill)
    return padded.op("Pad", [min(pad, 0) for pad in pads])


def _reduce_windows(x: Term, initial: Term, name: str, *geometry: Sequence[int]) -> Term:
    """Reduce sliding windows, one axis at a time. `geometry` is sizes, strides and dilations."""
    for axis, (length, size, stride, dilation) in enumerate(zip(x.shape, *geometry, strict=True)):
        check_positive(size=size, stride=stride, dilation=dilation)
        if (size, stride) != (1, 1):
            count = dim.maximum((length - (size - 1) * dilation - 1) // stride + 1, 0)
            starts = (arange(x.build, count) * stride).op("Unsqueeze", [1])
            windows = x.op("Gather", starts + arange(x.build, size) * dilation, axis=axis)
            x = arithmetic.reduce(windows, _REDUCTIONS[name], [axis + 1], False)
    return _combine(x, name, initial)


@converts("REDUCE_WINDOW")
def _reduce_window(operator: TfliteOperator, x: Term, initial: Term, *geometry: Term) -> Term:
    if not (name := _WINDOW_FUNCTIONS.get(operator.options["reduce_function"])):
        raise UnsupportedOperatorError("its `reduce_function` is not supported")
    return _reduce_windows(x, initial.reshape(), name, *map(constant_integers, geometry))


@converts("STABLEHLO_REDUCE_WINDOW")
def _reduce_padded_window(operator: TfliteOperator, x: Term, initial: Term) -> Term:
    keys = "base_dilations", "window_dimensions", "window_strides", "window_dilations"
    dilations, *geometry = (_per_axis(operator, key, x, 1) for key in keys)
    pads, initial = operator.options["padding"] or [0, 0] * x.value.rank, initial.reshape()
    padded = _pad_edges(_dilate(x, dilations, initial), [*pads[::2], *pads[1::2]], initial)
    return _reduce_windows(padded, initial, _combiner(operator.options["region"]), *geometry)


class _Windows(NamedTuple):
    """Windows of a tensor, as positions in `rows`: the tensor with its indexed axes merged.

    Gathering those gives the windows, whose own axes are then in `order`.
    """

    rows: Term
    positions: Term  # It is -1 where a window is outside the tensor.
    order: list[int]


def _locate_windows(
    x: Term, starts: Term, axes: Sequence[int], shape: Sequence[Size], clamps: bool
) -> _Windows:
    """Find windows of `shape`. The last axis of `starts` has their coordinates along `axes`."""
    if len(shape) != x.value.rank:
        raise ModelError(f"its windows have {len(shape)} axes, but its input has {x.value.rank}")
    axes, size_of = resolve_axes(axes, x.value.rank), x.build.size
    starts = starts.cast(I64).reshape(*starts.shape[:-1], len(axes))
    # A window that is clamped can only start at zero on an axis that it fills.
    indexed = [a for a, n in enumerate(x.shape) if shape[a] != n or (a in axes and not clamps)]
    order = [*indexed, *(axis for axis in range(x.value.rank) if axis not in indexed)]
    zeros = positions = Term(x.build, x.build.full(0, I64, starts.shape[:-1]))
    for count, axis in enumerate(indexed, 1):
        start, length = (
            starts.select(axes.index(axis), -1) if axis in axes else zeros,
            x.shape[axis],
        )
        start = start.op("Min", size_of(length - shape[axis])).op("Max", 0) if clamps else start
        coordinates = start.reshape(*start.shape, *[1] * count) + arange(x.build, shape[axis])
        outer = positions.op("Unsqueeze", [-1])
        is_inside = (outer >= 0) & (coordinates >= 0) & (coordinates < size_of(length))
        positions = is_inside.where(outer * size_of(length) + coordinates, -1)
    ordered, count = x.transpose(*order), len(indexed)
    rows = ordered.reshape(dim.product(ordered.shape[:count]), *ordered.shape[count:])
    return _Windows(rows, positions, order)


def _index_vectors(operator: TfliteOperator, indices: Term) -> Term:
    """Move the axis that holds the coordinates to the end. It may be implied."""
    rank = indices.value.rank
    if (axis := resolve_axis(operator.options["index_vector_dim"], rank + 1)) == rank:
        return indices.op("Unsqueeze", [-1])
    return indices.transpose(*range(axis), *range(axis + 1, rank), axis)


def _batch_then_window(window_axes: Sequence[int], rank: int) -> list[int]:
    """Return the order of a gather's result or a scatter's updates that has the window last."""
    window_axes = resolve_axes(window_axes or (), rank)
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


def _inverse(order: Sequence[int], offset: int = 0) -> list[int]:
    """Invert a permutation of the axes that follow the first `offset`."""
    return [*range(offset), *(offset + np.argsort(order)).tolist()]


@converts_movement("STABLEHLO_GATHER")
def _gather(operator: TfliteOperator, x: Term, indices: Term) -> Term:
    options, starts = operator.options, _index_vectors(operator, indices)
    shape, batch = options["slice_sizes"] or [], starts.shape[:-1]
    rows, positions, order = _locate_windows(
        x, starts, options["start_index_map"] or [], shape, True
    )
    if any(isinstance(n, int) and size > n for size, n in zip(shape, x.shape, strict=True)):
        raise ModelError(f"its slices of {shape} are larger than its input")
    windows = rows.op("Gather", positions).transpose(*_inverse(order, len(batch)))
    collapsed = resolve_axes(options["collapsed_slice_dims"] or (), len(shape))
    result = windows.reshape(*batch, *(n for axis, n in enumerate(shape) if axis not in collapsed))
    return result.transpose(
        *_inverse(_batch_then_window(options["offset_dims"], result.value.rank))
    )


def _write_windows(x: Term, windows: _Windows, updates: Term, reduction: str, skips: bool) -> Term:
    """Scatter `updates`, whose last axes are windows. If it `skips`, some may be outside `x`."""
    rows, positions, order = windows
    batch = updates.value.rank - x.value.rank
    updates = updates.transpose(*range(batch), *(batch + axis for axis in order))
    # An extra last row takes what is outside.
    target = (
        rows.op("Concat", x.build.full(0, x.value.dtype, (1, *rows.shape[1:])), axis=0)
        if skips
        else rows
    )
    written = target.op("ScatterND", positions.op("Unsqueeze", [-1]), updates, reduction=reduction)
    ordered = written.slice(0, 0, rows.shape[0]).reshape(*(x.shape[axis] for axis in order))
    return ordered.transpose(*_inverse(order))


@converts("STABLEHLO_SCATTER")
def _scatter(operator: TfliteOperator, x: Term, indices: Term, updates: Term) -> Term:
    options, starts = operator.options, _index_vectors(operator, indices)
    region, batch = options["region"], starts.shape[:-1]
    replaces = region and not region.operators and region.outputs == region.inputs[1:]
    updates = updates.transpose(
        *_batch_then_window(options["update_window_dims"], updates.value.rank)
    )
    if inserted := resolve_axes(options["inserted_window_dims"] or (), x.value.rank):
        updates = updates.op("Unsqueeze", [len(batch) + axis for axis in inserted])
    axes = options["scatter_dims_to_operand_dims"] or []
    windows = _locate_windows(x, starts, axes, updates.shape[len(batch) :], False)
    return _write_windows(
        x, windows, updates, "none" if replaces else _combiner(region).lower(), True
    )


@converts_movement("DYNAMIC_UPDATE_SLICE")
def _update_slice(_: TfliteOperator, x: Term, update: Term, starts: Term) -> Term:
    check_rank(starts.value, 1, 1)
    with x.build.requirements_for("ScatterND") as context:
        for size, length in zip(x.shape, update.shape, strict=False):
            context.require_at_least(size, length, "the sizes of a tensor and of its update")
    windows = _locate_windows(x, starts, range(x.value.rank), update.shape, True)
    return _write_windows(x, windows, update, "none", False)
