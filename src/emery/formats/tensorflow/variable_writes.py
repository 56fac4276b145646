"""Static analysis of which variables a graph's nodes write."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from emery.base.errors import ModelError, error_context
from emery.formats.checks import check_inlined_nodes, check_nesting
from emery.formats.tensorflow.graphs import (
    FORWARDING_OPS,
    NodesByName,
    Port,
    TensorAttribute,
    TfFunction,
    TfNode,
)

ASSIGN_OPS = ("Assign", "AssignVariableOp")
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")

_WRITING_PREFIXES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_WRITING_OPS = (
    "ScatterUpdate",
    "ScatterAdd",
    "ScatterSub",
    "ScatterNdUpdate",
    "StridedSliceAssign",
)
# The first input of these selects a branch, and the others are the branch's arguments.
_CONDITIONAL_OPS = ("If", "StatelessIf", "Case", "StatelessCase")


class VariableWrite(NamedTuple):
    """A write to the variable whose handle comes from `target`."""

    target: Port
    checkpoint_key: str | None  # Set if the write restores the variable from a checkpoint.


def variable_name(node: TfNode) -> str:
    """Return a variable's identity. Nodes with the same `shared_name` are one variable."""
    shared = node.attributes.get("shared_name")
    return shared if isinstance(shared, str) and shared else node.name


def trace_back(nodes: NodesByName, port: Port) -> Port:
    """Trace a port back through nodes that only forward it. A write forwards its variable."""
    visited: dict[TfNode, None] = {}
    while (node := nodes.get(port.node)) and node.inputs and node not in visited:
        if node.op_type not in FORWARDING_OPS and not _writes_directly(node):
            break
        visited[node] = None
        port = node.cache.get("traced_back", node.inputs[0])
    for node in visited:  # Without this cache, a chain of writes would take quadratic time.
        node.cache["traced_back"] = port
    return port


def _writes_directly(node: TfNode) -> bool:
    return node.op_type.startswith(_WRITING_PREFIXES) or node.op_type in _WRITING_OPS


class WriteAnalysis:
    """Finds writes to variables, and rejects functions that would inline too many nodes."""

    def __init__(self) -> None:
        self._written: dict[TfFunction, dict[int, str | None]] = {}
        self._sizes: dict[TfFunction, int] = {}

    def writes_of(
        self, nodes: NodesByName, writers: Iterable[TfNode], depth: int = 0
    ) -> Iterator[VariableWrite]:
        """Yield the writes that `writers` make, directly or in the functions that they call."""
        for node in writers:
            if _writes_directly(node) and node.inputs:
                yield VariableWrite(trace_back(nodes, node.inputs[0]), _checkpoint_key(nodes, node))
            arguments = node.inputs[1:] if node.op_type in _CONDITIONAL_OPS else node.inputs
            for function in node.functions:
                for position, key in self._written_parameters(function, depth).items():
                    yield from (
                        VariableWrite(trace_back(nodes, port), key)
                        for port in arguments[position : position + 1]
                    )

    def _written_parameters(self, function: TfFunction, depth: int) -> dict[int, str | None]:
        """Return the positions of the parameters that a function writes, with checkpoint keys."""
        check_nesting(depth, "functions call themselves, or")
        if function not in self._written:
            nodes, parameters, *_ = function.definition
            keys = dict(self.writes_of(nodes, nodes.values(), depth + 1))
            self._written[function] = {n: keys[p] for n, p in enumerate(parameters) if p in keys}
            called = [f for node in nodes.values() for f in node.functions]
            # A loop's condition is converted twice: before the loop, and after each iteration.
            conds = (node.attributes.get("cond") for node in nodes.values())
            called += (cond for cond in conds if isinstance(cond, TfFunction))
            self._sizes[function] = len(nodes) + sum(self._sizes[f] for f in called)
            check_inlined_nodes(self._sizes[function])
        return self._written[function]


def _checkpoint_key(nodes: NodesByName, write: TfNode) -> str | None:
    """Return the checkpoint key of an assignment whose value comes from RestoreV2."""
    if write.op_type not in ASSIGN_OPS or len(write.inputs) != 2:
        return None
    value = trace_back(nodes, write.inputs[1])
    restore = nodes.get(value.node)
    if not restore or restore.op_type != "RestoreV2":
        return None
    with error_context(restore):
        if "keys" not in restore.cache:
            names = nodes[trace_back(nodes, restore.inputs[1]).node].attributes["value"]
            if not isinstance(names, TensorAttribute):
                raise ModelError("its keys are not a constant")
            restore.cache["keys"] = names.read().ravel()
        return str(restore.cache["keys"][value.number])
