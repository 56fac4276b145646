"""Lower tree ensembles."""

from emery.backends.cpu.kernels.tree_ensemble import TreeTraversal
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.ir.graph import Node


@lowers("TreeEnsembleScores")
def _forest(builder: PlanBuilder, node: Node) -> None:
    samples, *tables = map(builder.view, node.operands)
    samples = builder.contiguous_rows(samples)
    nodes, trees, leaves_and_end = dim.static_shape(table.shape[0] for table in tables[:3])
    branches = nodes - leaves_and_end + 1
    spec = TreeTraversal(
        samples.dtype, samples.shape[0], samples.strides[0], trees, branches, **node.attributes
    )
    builder.add_kernel(spec, [samples, *tables, builder.allocate(node.output)])
