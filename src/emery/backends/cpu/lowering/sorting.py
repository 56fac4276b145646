"""Lower the operators that sort: TopK and Unique."""

from emery.backends.cpu.kernels.alternatives import Switched, at_most
from emery.backends.cpu.kernels.assertions import CheckRange
from emery.backends.cpu.kernels.top_k import TopKColumns, TopKRows
from emery.backends.cpu.kernels.unique import Unique
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import I64
from emery.ir.graph import Node
from emery.plan.strides import coalesce
from emery.plan.views import Buffer, View


def _suits_insertion(builder: PlanBuilder, source: View, k: int) -> Size:
    """1 where TopK is faster with a lane for each row, and otherwise 0."""
    *kept, length = source.shape
    if k > tuning.MAX_TOP_K_IN_REGISTERS or source.strides[-1] == 0:
        return 0
    (*_, columns), ((*_, stride),) = coalesce((*kept,), [source.strides[:-1]])
    if dim.always_at_most(columns, builder.target.lanes // 2 - 1):
        return 0
    return 1 if stride == 1 else at_most(length, tuning.MAX_TRANSPOSED_TOP_K_ROW)


@lowers("TopK", binds_symbols=True)
def _top_k(builder: PlanBuilder, node: Node) -> None:
    x, is_largest = node.operands[0], bool(node.attributes["largest"])
    axis = node.attributes["axis"] % x.rank
    order = [*(other for other in range(x.rank) if other != axis), axis]
    k, length = node.outputs[0].shape[axis], x.shape[axis]
    if node.new_symbols:
        given, message = builder.view(node.operands[1]), "k is {}, but the axis has {} elements"
        builder.add_kernel(CheckRange(given.dtype, 1, 0, length, length, message), [given], "check")
        builder.bind(node.new_symbols, given)
    source = builder.view(x).transpose(order)
    by_columns = _suits_insertion(builder, source, k) if isinstance(k, int) else 0
    layout = None if by_columns == 1 else order
    results = [builder.allocate(value, layout).transpose(order) for value in node.outputs]
    if isinstance(k, int) and by_columns != 0:
        columns = TopKColumns(source.shape, k, is_largest, source.access, results[0].strides)
        builder.add_kernel(Switched(columns, by_columns), [source, *results])
    if by_columns == 1:
        return
    source, by_rows = builder.contiguous_rows(source), 1 - by_columns
    part = dim.maximum(tuning.MIN_TOP_K_PART, k * tuning.MIN_TOP_K_PART_PER_RESULT)
    parts = dim.maximum(length // part, 1)
    spec = TopKRows(x.dtype, source.shape, source.strides[:-1], k, is_largest, parts)
    if parts == 1:
        builder.add_kernel(Switched(spec, by_rows), [source, *results])
        return
    values, indices = (Buffer(d, (*source.shape[:-1], parts * k)).view for d in (x.dtype, I64))
    builder.add_kernel(Switched(spec, by_rows), [source, values, indices], "parts")
    spec = TopKRows(x.dtype, values.shape, values.strides[:-1], k, is_largest, merges=True)
    builder.add_kernel(Switched(spec, by_rows), [values, *results, indices])


@lowers("Unique", binds_symbols=True)
def _unique(builder: PlanBuilder, node: Node) -> None:
    x, axis = node.operands[0], node.attributes["axis"]
    source = builder.view(x)
    source = builder.reshape(source, (x.size,)) if axis is None else source.moveaxis(axis, 0)
    count, *row = source.shape
    values = Buffer(x.dtype, source.shape).view
    firsts, counts = (Buffer(I64, (count,)).view for _ in range(2))
    results = [values, firsts, builder.allocate(node.outputs[2]), counts]
    spec = Unique(x.dtype, count, dim.product(row), bool(node.attributes["sorted"]))
    operands = [builder.contiguous(source), *results, Buffer(I64, (1,)).view]
    builder.add_kernel(spec, operands, binds=node.new_symbols)
    distinct = node.outputs[1].size
    builder.alias(node.outputs[0], values.slice(0, 0, distinct).moveaxis(0, axis or 0))
    builder.alias(node.outputs[1], firsts.slice(0, 0, distinct))
    builder.alias(node.outputs[3], counts.slice(0, 0, distinct))
