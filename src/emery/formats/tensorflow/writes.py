"""Find what a graph's nodes do to variables, without running them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from emery.base.errors import ModelError, error_context
from emery.formats.refusals import check_inlined, check_nesting
from emery.formats.tensorflow.graphs import PASSING, Function, Node, Nodes, Port, Stored

PLAIN_WRITES = ("Assign", "AssignVariableOp")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")

_WRITING_PREFIXES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_WRITING_KINDS = (
    "ScatterUpdate",
    "ScatterAdd",
    "ScatterSub",
    "ScatterNdUpdate",
    "StridedSliceAssign",
)
# The first input of these chooses a function, and the others are its arguments.
_CHOOSING = ("If", "StatelessIf", "Case", "StatelessCase")


class Write(NamedTuple):
    target: Port
    checkpoint_key: str | None  # If it restores the variable.


def variable_name(node: Node) -> str:
    """Several nodes can stand for one variable."""
    shared = node.attributes.get("shared_name")
    return shared if isinstance(shared, str) and shared else node.name


def origin(nodes: Nodes, port: Port) -> Port:
    """Before any nodes that only pass it on. A write passes on the variable."""
    passed: dict[Node, None] = {}
    while (node := nodes.get(port.node)) and node.inputs and node not in passed:
        if node.kind not in PASSING and not _writes_directly(node):
            break
        passed[node], port = None, node.kept.get("origin", node.inputs[0])
    for node in passed:  # Or each write of a chain would walk all those before it.
        node.kept["origin"] = port
    return port


def _writes_directly(node: Node) -> bool:
    return node.kind.startswith(_WRITING_PREFIXES) or node.kind in _WRITING_KINDS


class Writes:
    """It remembers which parameters each function writes, and refuses those that are too large."""

    def __init__(self) -> None:
        self._written: dict[Function, dict[int, str | None]] = {}
        self._sizes: dict[Function, int] = {}

    def by(self, nodes: Nodes, writers: Iterable[Node], depth: int = 0) -> Iterator[Write]:
        for node in writers:
            if _writes_directly(node) and node.inputs:
                yield Write(origin(nodes, node.inputs[0]), _checkpoint_key(nodes, node))
            arguments = node.inputs[node.kind in _CHOOSING :]
            for function in node.functions:
                for position, key in self._parameters(function, depth).items():
                    yield from (
                        Write(origin(nodes, port), key) for port in arguments[position:][:1]
                    )

    def _parameters(self, function: Function, depth: int) -> dict[int, str | None]:
        check_nesting(depth, "functions call themselves, or")
        if function not in self._written:
            nodes, parameters, *_ = function.definition
            keys = dict(self.by(nodes, nodes.values(), depth + 1))
            self._written[function] = {n: keys[p] for n, p in enumerate(parameters) if p in keys}
            called = [f for node in nodes.values() for f in node.functions]
            # A loop's condition is converted twice: before the loop, and after each step.
            tests = (node.attributes.get("cond") for node in nodes.values())
            called += (test for test in tests if isinstance(test, Function))
            self._sizes[function] = len(nodes) + sum(self._sizes[f] for f in called)
            check_inlined(self._sizes[function])
        return self._written[function]


def _checkpoint_key(nodes: Nodes, write: Node) -> str | None:
    if write.kind not in PLAIN_WRITES or len(write.inputs) != 2:
        return None
    value = origin(nodes, write.inputs[1])
    reader = nodes.get(value.node)
    if not reader or reader.kind != "RestoreV2":
        return None
    with error_context(reader):
        if "keys" not in reader.kept:
            names = nodes[origin(nodes, reader.inputs[1]).node].attributes["value"]
            if not isinstance(names, Stored):
                raise ModelError("its keys are not a constant")
            reader.kept["keys"] = names.read().ravel()
        return str(reader.kept["keys"][value.number])
