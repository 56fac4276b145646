"""Lower the operators that only check."""

from emery.backends.cpu.kernels.assertions import CheckRange
from emery.backends.cpu.kernels.control_flow import FailRequirements
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base.guards import Relation, Requirement
from emery.ir.graph import Node


@lowers("CheckRange")
def _check_range(builder: PlanBuilder, node: Node) -> None:
    x, limits = node.operands
    low, high, shown = limits.sizes or []
    source = builder.contiguous(builder.view(x))
    spec = CheckRange(x.dtype, x.size, low, high, shown, node.attributes["message"])
    builder.add_kernel(spec, [source])
    builder.alias(node.output, source)


@lowers("Require")
def _require(builder: PlanBuilder, node: Node) -> None:
    left, right = node.operands[0].sizes or []
    relation, subject = Relation[node.attributes["relation"]], node.attributes["subject"]
    requirement = Requirement(relation, left, right, subject)
    builder.add_kernel(FailRequirements(), [], requirements=[requirement])
