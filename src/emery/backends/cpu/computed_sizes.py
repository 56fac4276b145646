"""Bind the symbols of views and copies whose shapes are computed from data."""

from collections.abc import Sequence

import numpy as np

from emery.backends.cpu.kernels.builder import KernelSpec
from emery.backends.cpu.kernels.sizes import ExpandSizes, ReadSizes, ReshapeSizes, SliceSizes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ir.graph import Node, Value
from emery.ops.checks import known_integers, resolve_axes
from emery.plan.views import Buffer, View

_ANY_INTEGER = (-(2**63), 2**63)


def reported_axes(node: Node) -> tuple[int, ...]:
    """The axes of a node's result whose sizes are its `new_symbols`, which are in this order."""
    names = map(dim.symbol_name, node.output.shape)
    return tuple(axis for axis, name in enumerate(names) if name in node.new_symbols)


def report(
    builder: PlanBuilder,
    spec: KernelSpec,
    operands: Sequence[Value | View],
    names: Sequence[str],
    words: int = 0,
) -> None:
    """Add a kernel that writes `words` sizes, or one for each name, and bind the first of them."""
    views = (builder.view(item) if isinstance(item, Value) else item for item in operands)
    sizes = Buffer(I64, (words or len(names),)).view
    builder.add_kernel(spec, [*map(builder.contiguous, views), sizes], "sizes", binds=names)


def read_sizes(builder: PlanBuilder, value: Value, are_signed: bool = False) -> list[Size]:
    """Bind a new symbol to each element of a tensor of constant size, and return them."""
    names = [builder.new_symbol() for _ in range(dim.evaluate(value.size, {}))]
    report(builder, ReadSizes(value.dtype, len(names), are_signed), [value], names)
    return [dim.symbol(name, _ANY_INTEGER) if are_signed else dim.symbol(name) for name in names]


def bind_shape(builder: PlanBuilder, node: Node, shape: Sequence[Size]) -> None:
    """Bind a node's symbols, given its result's shape in terms of others."""
    builder.bind_to_sizes(node.new_symbols, [shape[axis] for axis in reported_axes(node)])


def bind_reshape(builder: PlanBuilder, node: Node) -> None:
    x, shape = node.operands
    allows_zero = bool(node.attributes["allowzero"])
    spec = ReshapeSizes(x.shape, node.output.rank, reported_axes(node), allows_zero, shape.dtype)
    report(builder, spec, [shape], node.new_symbols)


def bind_expand(builder: PlanBuilder, node: Node) -> None:
    x, shape = node.operands
    aligned = (*[1] * (node.output.rank - x.rank), *x.shape)
    spec = ExpandSizes(aligned, dim.evaluate(shape.size, {}), reported_axes(node), shape.dtype)
    report(builder, spec, [shape], node.new_symbols)


def bind_slice(builder: PlanBuilder, node: Node) -> dict[int, tuple[Size, Size, Size]]:
    """Bind a Slice's symbols, and return the start, step and length on each axis that changes."""
    x, starts, ends, *_ = node.operands
    axes, steps, changed = node.optional_input(3), node.optional_input(4), reported_axes(node)
    count = dim.evaluate(starts.size, {})
    operands: list[Value | View] = [starts, ends]
    known_axes, known_steps = (value and known_integers(value) for value in (axes, steps))
    fixed_steps = None if steps else dict[int, int]()
    if axes and known_axes is None:
        operands.append(axes)
    else:
        # The kernel sees only the axes that change, and numbers them among themselves.
        named = resolve_axes(known_axes or range(count), x.rank)
        operands.append(builder.constant(np.array(list(map(changed.index, named)), I64)))
        if known_steps:
            fixed_steps = dict(zip(named, known_steps, strict=True))
    operands.append(steps or builder.constant(np.ones(count, I64)))
    start_names = [builder.new_symbol() for _ in changed]
    step_names = [builder.new_symbol() for _ in changed if fixed_steps is None]
    dtypes = tuple(operand.dtype for operand in operands)
    spec = SliceSizes(tuple(x.shape[axis] for axis in changed), count, dtypes)
    names = [*node.new_symbols, *start_names, *step_names]
    report(builder, spec, operands, names, 3 * len(changed))
    axis_steps: list[Size] = [dim.symbol(name, _ANY_INTEGER) for name in step_names]
    if fixed_steps is not None:
        axis_steps = [fixed_steps.get(axis, 1) for axis in changed]
    return {
        axis: (dim.symbol(start), step, node.output.shape[axis])
        for axis, start, step in zip(changed, start_names, axis_steps, strict=True)
    }
