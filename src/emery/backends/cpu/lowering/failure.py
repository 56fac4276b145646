"""Lower the node that stands for a branch which is invalid for the model's types."""

from emery.backends.cpu.kernels.control_flow import Fail
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.executable.abi import FAULT_ERRORS
from emery.ir.graph import Node

_FAULTS = {error: fault for fault, error in FAULT_ERRORS.items()}


@lowers("Fail", when=lambda node: type(node.attributes["error"]) in _FAULTS, binds_symbols=True)
def _fail(builder: PlanBuilder, node: Node) -> None:
    error = node.attributes["error"]
    builder.add_kernel(Fail(_FAULTS[type(error)], str(error)), [])
    if node.new_symbols:
        builder.bind_to_sizes(node.new_symbols, [0] * len(node.new_symbols))
    for value in node.outputs:
        builder.allocate(value)
