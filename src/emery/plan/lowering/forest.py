"""Tree ensembles."""

from emery.base import dim
from emery.ir.graph import Node
from emery.kernels.forest import Forest
from emery.plan.lowering.table import lowers
from emery.plan.steps import Steps


@lowers("Forest")
def _forest(steps: Steps, node: Node) -> None:
    rows, *tables = map(steps.view, node.operands)
    rows = steps.dense_rows(rows)
    nodes, trees, leaves_and_end = dim.static_shape(table.shape[0] for table in tables[:3])
    branches = nodes - leaves_and_end + 1
    spec = Forest(rows.dtype, rows.shape[0], rows.strides[0], trees, branches, **node.attributes)
    steps.run(spec, [rows, *tables, steps.result(node.output)])
