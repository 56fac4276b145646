"""Lower gathers and scatters, and the operators that find or compute the indices for them."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.elementwise_ops import COMPUTABLE
from emery.backends.cpu.kernels.gather import Gather, IndexedAxis, IndexedTable
from emery.backends.cpu.kernels.nonzero import ListNonZeros, MarkNonZeros, block_count, word_count
from emery.backends.cpu.kernels.positions import CachePositions, ReversedPositions
from emery.backends.cpu.kernels.prefix_sums import PrefixSums
from emery.backends.cpu.kernels.scatter import Scatter
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import I64, PRIMITIVE
from emery.ir.graph import Node, Value
from emery.plan.strides import Access
from emery.plan.views import Buffer, View

# The table's strides along the kernel's loop axes, and the indices for each indexed table axis.
Indexing = tuple[Shape, dict[int, View]]


def _add_broadcast_axes(view: View, before: int, after: int) -> View:
    """Add strides of zero before and after a view's own."""
    return replace(view, strides=(*[0] * before, *view.strides, *[0] * after))


def _slice_indexing(axis: int, table: View, indices: View) -> Indexing:
    """The indexing of Gather, where an index selects a slice."""
    axis %= len(table.shape)
    before, after = table.strides[:axis], table.strides[axis + 1 :]
    strides = (*before, *[0] * len(indices.shape), *after)
    return strides, {axis: _add_broadcast_axes(indices, axis, len(after))}


def _element_indexing(axis: int, table: View, indices: View) -> Indexing:
    """The indexing of GatherElements and ScatterElements, where an index selects an element."""
    axis %= len(table.shape)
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


def _indexing(builder: PlanBuilder, node: Node, table: View) -> Indexing:
    """The indexing of a gather or a scatter, whose second operand is its indices."""
    name, indices = node.op.name, node.operands[1]
    if name.endswith("ND"):
        return _tuple_indexing(node, table, builder.view(indices))
    if name.endswith("Elements"):
        return _element_indexing(node.attributes["axis"], table, _row_indices(builder, indices))
    return _slice_indexing(node.attributes["axis"], table, builder.view(indices))


def _row_indices(builder: PlanBuilder, indices: Value) -> View:
    """A view of indices. Constant ones that were expanded along the last axes get strides of 0."""
    array = indices.array
    if array is None or not array.size:
        return builder.view(indices)
    for axis in reversed(range(array.ndim)):
        first = array.take([0], axis)
        if (array != first).any():
            break
        array = first
    if array.shape == indices.shape:
        return builder.view(indices)
    return builder.constant(array).broadcast(indices.shape)


def _indexed(table: View, indexing: Indexing) -> tuple[IndexedTable, list[View]]:
    """A table as a kernel's spec describes it, and the kernel's operands for it."""
    strides, indices_by_axis = indexing
    axes = tuple(
        IndexedAxis(v.access, table.shape[a], table.strides[a]) for a, v in indices_by_axis.items()
    )
    return IndexedTable(Access(table.dtype, strides), axes), [table, *indices_by_axis.values()]


def _add_gather(builder: PlanBuilder, table: View, indexing: Indexing, epilogue: Epilogue) -> None:
    source, (_, *indices) = _indexed(table, indexing)
    formula, operands = epilogue.build()
    # The kernel takes only the view's address. Its shape tells a profile how much is read.
    read = replace(table, shape=(epilogue.output.size,), strides=(1,))
    builder.add_kernel(Gather(epilogue.output.shape, source, formula), [read, *indices, *operands])


def _add_scatter(
    builder: PlanBuilder, table: View, indexing: Indexing, updates: View, reduction: str = "none"
) -> None:
    destination, operands = _indexed(table, indexing)
    spec = Scatter(updates.shape, destination, IndexedTable(updates.access), reduction)
    builder.add_kernel(spec, [*operands, updates])


@lowers("Gather", "GatherElements", "GatherND", epilogue=True)
def _gather(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    table = builder.view(node.operands[0])
    _add_gather(builder, table, _indexing(builder, node, table), epilogue)


def _has_native_reduction(node: Node) -> bool:
    reduction = node.attributes["reduction"]
    return reduction == "none" or (reduction != "mean" and node.output.dtype in COMPUTABLE)


@lowers("ScatterElements", "ScatterND", when=_has_native_reduction)
def _scatter(builder: PlanBuilder, node: Node) -> None:
    table, updates = builder.writable_copy(node), builder.view(node.operands[2])
    indexing = _indexing(builder, node, table)
    _add_scatter(builder, table, indexing, updates, node.attributes["reduction"])


@lowers("ScatterGathered", when=_has_native_reduction)
def _scatter_gathered(builder: PlanBuilder, node: Node) -> None:
    result, (_, targets, *others) = builder.writable_copy(node), node.operands
    axis, reduction = node.attributes["axis"], node.attributes["reduction"]
    table, sources, *factors = map(builder.view, others)
    indexing = _element_indexing(axis, result, _row_indices(builder, targets))
    destination, written = _indexed(result, indexing)
    source, read = _indexed(table, _slice_indexing(axis, table, sources))
    shape = (*table.shape[:axis], *sources.shape, *table.shape[axis + 1 :])
    factors = [view.broadcast(shape) for view in factors]
    spec = Scatter(shape, destination, source, reduction, tuple(view.access for view in factors))
    builder.add_kernel(spec, [*written, *read, *factors])


@lowers("TensorScatter")
def _tensor_scatter(builder: PlanBuilder, node: Node) -> None:
    cache, update = builder.writable_copy(node), builder.view(node.operands[1])
    rank, given = node.output.rank, node.optional_input(2)
    axis = node.attributes["axis"] % rank
    if given is None:
        builder.copy(update, replace(cache, shape=update.shape))
        return
    batch, count, starts = update.shape[0], update.shape[axis], builder.view(given)
    positions = Buffer(I64, (batch, count)).view
    is_circular = node.attributes["mode"] == "circular"
    spec = CachePositions(batch, count, cache.shape[axis], starts.access, is_circular)
    builder.add_kernel(spec, [starts, positions], "positions")
    strides = (count, *(int(other == axis) for other in range(1, rank)))
    indices = replace(positions, shape=update.shape, strides=strides)
    _add_scatter(builder, cache, _element_indexing(axis, cache, indices), update)


@lowers("ReverseSequence", epilogue=True)
def _reverse_sequence(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x, lengths = map(builder.view, node.operands)
    batch_axis, time_axis = node.attributes["batch_axis"], node.attributes["time_axis"]
    positions = Buffer(I64, (x.shape[batch_axis], x.shape[time_axis])).view
    spec = ReversedPositions(x.shape[batch_axis], x.shape[time_axis], lengths.access)
    builder.add_kernel(spec, [lengths, positions], "positions")
    indices = _add_broadcast_axes(positions.moveaxis(0, batch_axis), 0, len(x.shape) - 2)
    _add_gather(builder, x, _element_indexing(time_axis, x, indices), epilogue)


def _find_nonzeros(builder: PlanBuilder, node: Node, view: View) -> View:
    """Bind a node's new symbol to the count of a view's non-zeros, and list their coordinates."""
    (name,), size = node.new_symbols, dim.product(view.shape)
    blocks = block_count(size)
    marks, counts, starts, total = (
        Buffer(I64, (length,)).view for length in (word_count(size), blocks, blocks, 1)
    )
    elements, count = builder.contiguous(view), dim.symbol(name)
    builder.add_kernel(MarkNonZeros(view.dtype, size), [elements, marks, counts], "mark")
    builder.add_kernel(PrefixSums(blocks), [counts, starts, total], "count", binds=[name])
    coordinates = Buffer(I64, (len(view.shape), count)).view
    if view.shape:
        builder.add_kernel(ListNonZeros(view.shape, count), [marks, starts, coordinates], "list")
    else:
        builder.clear(coordinates)  # It is empty, but only a step's operand gets memory.
    return coordinates


@lowers("NonZero", when=lambda node: node.operands[0].dtype in PRIMITIVE, binds_symbols=True)
def _nonzero(builder: PlanBuilder, node: Node) -> None:
    builder.alias(node.output, _find_nonzeros(builder, node, builder.view(node.operands[0])))


@lowers("Compress", binds_symbols=True, epilogue=True)
def _compress(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x, condition = map(builder.view, node.operands)
    if (axis := node.attributes["axis"]) is None:
        x, axis = builder.reshape(x, (dim.product(x.shape),)), 0
    condition = condition.slice(0, 0, dim.minimum(condition.shape[0], x.shape[axis]))
    positions = _find_nonzeros(builder, node, condition)
    indexing = _slice_indexing(axis, x, positions.reshape(positions.shape[1:]))
    _add_gather(builder, x, indexing, epilogue)
