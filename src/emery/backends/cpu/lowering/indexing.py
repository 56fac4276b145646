"""Lower gathers and scatters."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.gather import Gather, IndexedAxis, Scatter
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base.dim import Shape
from emery.ir.graph import Node
from emery.plan.views import View

# The table's strides along the kernel's loop axes, and the indices for each indexed table axis.
Indexing = tuple[Shape, dict[int, View]]


def _add_broadcast_axes(view: View, before: int, after: int) -> View:
    """Add strides of zero before and after a view's own."""
    return replace(view, strides=(*[0] * before, *view.strides, *[0] * after))


def _slice_indexing(node: Node, table: View, indices: View) -> Indexing:
    """The indexing of Gather, where an index selects a slice."""
    axis = node.attributes["axis"] % len(table.shape)
    before, after = table.strides[:axis], table.strides[axis + 1 :]
    strides = (*before, *[0] * len(indices.shape), *after)
    return strides, {axis: _add_broadcast_axes(indices, axis, len(after))}


def _element_indexing(node: Node, table: View, indices: View) -> Indexing:
    """The indexing of GatherElements and ScatterElements, where an index selects an element."""
    axis = node.attributes["axis"] % len(table.shape)
    return (*table.strides[:axis], 0, *table.strides[axis + 1 :]), {axis: indices}


def _tuple_indexing(node: Node, table: View, indices: View) -> Indexing:
    """The indexing of GatherND and ScatterND, where a tuple of indices selects a slice."""
    batch, index_shape = node.attributes.get("batch_dims", 0), indices.shape[:-1]
    slices = node.operands[2] if node.op.name == "ScatterND" else node.output
    depth = len(table.shape) - batch - (slices.rank - len(index_shape))
    after = table.strides[batch + depth :]
    indices_by_axis = {
        batch + component: _add_broadcast_axes(
            indices.slice(-1, component, 1).reshape(index_shape), 0, len(after)
        )
        for component in range(depth)
    }
    return (*table.strides[:batch], *[0] * (len(index_shape) - batch), *after), indices_by_axis


def _kernel_arguments(
    node: Node, table: View, indices: View
) -> tuple[View, tuple[IndexedAxis, ...], list[View]]:
    """The table as the kernel loops over it, its indexed axes, and their index operands."""
    name = node.op.name
    if name.endswith("ND"):
        strides, indices_by_axis = _tuple_indexing(node, table, indices)
    elif "Elements" in name:
        strides, indices_by_axis = _element_indexing(node, table, indices)
    else:
        strides, indices_by_axis = _slice_indexing(node, table, indices)
    axes = tuple(
        IndexedAxis(v.access, table.shape[a], table.strides[a]) for a, v in indices_by_axis.items()
    )
    return replace(table, strides=strides), axes, list(indices_by_axis.values())


@lowers("Gather", "GatherElements", "GatherND", epilogue=True)
def _gather(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    table, axes, indices = _kernel_arguments(node, *map(builder.view, node.operands))
    formula, operands = epilogue.build()
    # The kernel takes only the view's address. Its shape tells a profile how much is read.
    read = replace(table, shape=(node.output.size,), strides=(1,))
    builder.add_kernel(
        Gather(node.output.shape, table.access, axes, formula), [read, *indices, *operands]
    )


@lowers("ScatterElements", "ScatterND", when=lambda node: node.attributes["reduction"] == "none")
def _scatter(builder: PlanBuilder, node: Node) -> None:
    x, index_view, updates = map(builder.view, node.operands)
    result = builder.allocate(node.output)
    builder.copy(x, result, suffix="copy")
    table, axes, indices = _kernel_arguments(node, result, index_view)
    builder.add_kernel(
        Scatter(updates.shape, table.access, axes, updates.access), [table, *indices, updates]
    )
