"""Lower ArgMax, ArgMin and Hardmax."""

from collections.abc import Sequence
from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.alternatives import Switched, at_most
from emery.backends.cpu.kernels.arg_reduce import (
    ArgReduceColumns,
    ArgReduceRows,
    ChunkExtremes,
    Criterion,
    MarkWinners,
)
from emery.backends.cpu.kernels.elementwise_ops import ARITHMETIC
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.resize import Interpolation
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.lowering.resize import interpolation_of
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dtypes import I64
from emery.ir.graph import Node
from emery.plan.views import Buffer, View


def _has_kernel(node: Node) -> bool:
    return node.operands[0].dtype in ARITHMETIC


def _reduced_last(builder: PlanBuilder, view: View, axis: int) -> View:
    """Move the reduced axis to the end."""
    view = view.moveaxis(axis, -1)
    # A broadcast could take forever to reduce. A copy bounds the work by the size of memory.
    return builder.contiguous(view) if view.strides[-1] == 0 else view


def _memory_order(view: View) -> list[int]:
    """An order of the axes but the last, which ends in a contiguous one if there is any."""
    axes = range(len(view.shape) - 1)
    return sorted(axes, key=lambda axis: view.strides[axis] == 1 and view.shape[axis] != 1)


def _add_search(
    builder: PlanBuilder, criterion: Criterion, source: View, formula: Formula, operands: list[View]
) -> None:
    """Add the steps that reduce the last axis of `source`."""
    kept, length, stride = source.shape[:-1], source.shape[-1], source.strides[-1]
    access = source.access._replace(strides=source.strides[:-1])
    is_few = dim.always_at_most(dim.product(kept), builder.target.lanes - 1)
    by_columns = (
        1 if stride != 1 else 0 if is_few else at_most(length, tuning.MAX_TRANSPOSED_ARG_ROW)
    )
    if by_columns != 0:
        columns = ArgReduceColumns(criterion, kept, length, stride, Interpolation(access), formula)
        builder.add_kernel(Switched(columns, by_columns), [source, *operands])
    if by_columns == 1:
        return
    inputs, chunks = [source], None
    if (is_long := 1 - at_most(length, tuning.ARG_REDUCE_CHUNK)) != 0:
        extremes = Buffer(
            source.dtype, (*kept, dim.ceil_divide(length, tuning.ARG_REDUCE_CHUNK))
        ).view
        inputs.append(extremes)
        chunks = access._replace(strides=extremes.strides[:-1])
        spec = Switched(ChunkExtremes(criterion, kept, length, access), is_long)
        builder.add_kernel(spec, inputs, "chunks")
    rows = ArgReduceRows(criterion, kept, length, access, chunks, formula)
    builder.add_kernel(Switched(rows, 1 - by_columns), [*inputs, *operands])


@lowers("ArgMax", "ArgMin", "FusedArgReduce", when=_has_kernel, epilogue=True)
def _arg_reduce(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    (x, *taps), attributes = node.operands, node.attributes
    criterion = Criterion(
        bool(attributes.get("is_min", node.op.name == "ArgMin")),
        bool(attributes["select_last_index"]),
        bool(attributes.get("after_softmax")),
    )
    axis = attributes["axis"] % x.rank
    source = _reduced_last(builder, builder.view(x), axis)
    if taps:
        along = attributes["interpolated_axis"]
        tap_views = [builder.view(tap) for tap in taps]
        _add_interpolating(builder, criterion, source, along - (along > axis), tap_views, epilogue)
        return
    order = _memory_order(source)
    formula, operands = epilogue.build(
        lambda view: view.reshape(source.shape[:-1]).transpose(order)
    )
    _add_search(builder, criterion, source.transpose([*order, len(order)]), formula, operands)


def _add_interpolating(
    builder: PlanBuilder,
    criterion: Criterion,
    source: View,
    along: int,
    taps: Sequence[View],
    epilogue: Epilogue,
) -> None:
    """Reduce the last axis of `source`, while interpolating its axis `along`.

    Vectors run along the last of the other axes, which is made contiguous. That copies an NHWC
    source, but it is small beside the interpolated tensor.
    """
    *sizes, length = source.shape
    sizes[along] = taps[0].shape[0]
    inner = max(axis for axis, size in enumerate(sizes) if axis != along and size != 1)
    order = [*(axis for axis in range(len(sizes)) if axis != inner), inner]
    source = builder.contiguous_rows(source.transpose([*order[:-1], len(sizes), inner]))
    source, along = source.moveaxis(-2, -1), order.index(along)
    formula, operands = epilogue.build(lambda view: view.reshape(tuple(sizes)).transpose(order))
    kept = tuple(sizes[axis] for axis in order)
    first = replace(source, shape=source.shape[:-1], strides=source.strides[:-1])
    interpolation = interpolation_of(first, {along: taps})
    spec = ArgReduceColumns(criterion, kept, length, source.strides[-1], interpolation, formula)
    builder.add_kernel(spec, [source, *taps, *operands])


@lowers("Hardmax", when=_has_kernel)
def _hardmax(builder: PlanBuilder, node: Node) -> None:
    axis = node.attributes["axis"] % node.output.rank
    source = _reduced_last(builder, builder.view(node.operands[0]), axis)
    order = [*_memory_order(source), node.output.rank - 1]
    source = source.transpose(order)
    winners = Buffer(I64, source.shape[:-1]).view
    formula = Formula((Instruction(Leaf.RESULT, I64),), (winners.access,))
    _add_search(builder, Criterion(), source, formula, [winners])
    builder.clear(output := builder.allocate(node.output), "clear")
    output = output.moveaxis(axis, -1).transpose(order)
    access = output.access._replace(strides=output.strides[:-1])
    spec = MarkWinners(winners.shape, output.shape[-1], output.strides[-1], winners.access, access)
    builder.add_kernel(spec, [winners, output], "mark")
