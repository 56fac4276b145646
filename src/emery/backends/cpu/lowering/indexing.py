"""Gathers and scatters."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.gather import Gather, IndexedAxis, Scatter
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base.dim import Shape
from emery.ir.graph import Node
from emery.plan.views import View

# Strides that walk the table along the work's axes, and the indices into each of its own.
Indexing = tuple[Shape, dict[int, View]]


def _add_broadcast_axes(view: View, before: int, after: int) -> View:
    """`view`, with axes before and after it along which it stays put."""
    return replace(view, strides=(*[0] * before, *view.strides, *[0] * after))


def _slice_indexing(node: Node, table: View, indices: View) -> Indexing:
    axis = node.attributes["axis"] % len(table.shape)
    before, after = table.strides[:axis], table.strides[axis + 1 :]
    return (*before, *[0] * len(indices.shape), *after), {
        axis: _add_broadcast_axes(indices, axis, len(after))
    }


def _element_indexing(node: Node, table: View, indices: View) -> Indexing:
    axis = node.attributes["axis"] % len(table.shape)
    return (*table.strides[:axis], 0, *table.strides[axis + 1 :]), {axis: indices}


def _tuple_indexing(node: Node, table: View, indices: View) -> Indexing:
    batch, places = node.attributes.get("batch_dims", 0), indices.shape[:-1]
    slices = node.operands[2] if node.op.name == "ScatterND" else node.output
    depth = len(table.shape) - batch - (slices.rank - len(places))
    after = table.strides[batch + depth :]
    columns = {
        batch + at: _add_broadcast_axes(indices.slice(-1, at, 1).reshape(places), 0, len(after))
        for at in range(depth)
    }
    return (*table.strides[:batch], *[0] * (len(places) - batch), *after), columns


def _kernel_arguments(
    node: Node, table: View, indices: View
) -> tuple[View, tuple[IndexedAxis, ...], list[View]]:
    name = node.op.name
    find = _tuple_indexing if name.endswith("ND") else _element_indexing if "Elements" in name else _slice_indexing
    strides, chosen = find(node, table, indices)
    axes = tuple(IndexedAxis(v.access, table.shape[a], table.strides[a]) for a, v in chosen.items())
    return replace(table, strides=strides), axes, list(chosen.values())


@lowers("Gather", "GatherElements", "GatherND", epilogue=True)
def _gather(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    table, axes, indices = _kernel_arguments(node, *map(builder.view, node.operands))
    formula, operands = epilogue.build()
    read = replace(table, shape=(node.output.size,), strides=(1,))  # As a profile counts it.
    builder.add_kernel(
        Gather(node.output.shape, table.access, axes, formula), [read, *indices, *operands]
    )


@lowers("ScatterElements", "ScatterND", when=lambda node: node.attributes["reduction"] == "none")
def _scatter(builder: PlanBuilder, node: Node) -> None:
    x, given, updates = map(builder.view, node.operands)
    result = builder.allocate(node.output)
    builder.copy(x, result, suffix="copy")
    table, axes, indices = _kernel_arguments(node, result, given)
    builder.add_kernel(
        Scatter(updates.shape, table.access, axes, updates.access), [table, *indices, updates]
    )
