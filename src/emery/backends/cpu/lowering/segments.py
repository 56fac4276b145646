"""Lower the reduction of segments."""

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.segments import SegmentReduce
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base.dtypes import F32, F64, I64
from emery.ir.graph import Node


@lowers("SegmentReduce", when=lambda node: node.output.dtype in (F32, F64, I64), epilogue=True)
def _segment_reduce(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    table = builder.contiguous_rows(builder.view(node.operands[0]))
    vectors = [builder.contiguous(builder.view(value)) for value in node.operands[1:]]
    indices, weights, mask = map(node.optional_input, (3, 4, 5))
    formula, operands = epilogue.build()
    spec = SegmentReduce(
        **node.attributes,
        count=node.output.shape[0],
        length=(indices or table).shape[0],
        table=table.access,
        table_shape=(table.shape[0], table.shape[1]),
        index_dtype=indices and indices.dtype,
        weight_count=weights and weights.shape[0],
        has_mask=mask is not None,
        epilogue=formula,
    )
    builder.add_kernel(spec, [table, *vectors, *operands])
