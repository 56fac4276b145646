"""Lower tree ensembles."""

from emery.backends.cpu.kernels.tree_ensemble import TreeTraversal
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.ir.graph import Node


@lowers("TreeEnsembleScores")
def _tree_ensemble(builder: PlanBuilder, node: Node) -> None:
    samples, *tables = map(builder.view, node.operands)
    samples = builder.contiguous_rows(samples)
    nodes, trees, vote_starts = dim.static_shape(table.shape[0] for table in tables[:3])
    leaves = vote_starts - 1
    branches = nodes - leaves
    spec = TreeTraversal(
        samples.dtype, samples.shape[0], samples.strides[0], trees, branches, **node.attributes
    )
    builder.add_kernel(spec, [samples, *tables, builder.allocate(node.output)])
