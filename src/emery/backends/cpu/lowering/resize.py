"""Lower the one part of a Resize that is no other operator."""

from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.ir.graph import Node


@lowers("ResizeSizes", binds_symbols=True)
def _resize_sizes(builder: PlanBuilder, node: Node) -> None:
    builder.bind(node.new_symbols, builder.view(node.operands[0]))
