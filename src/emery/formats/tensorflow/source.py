"""The `Source` of a GraphDef or SavedModel."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from emery.base.errors import Error, error_context, unknown_name_error
from emery.base.guards import ShapeGuards
from emery.base.types import Type
from emery.formats.files import MappedFiles
from emery.formats.source import Declaration
from emery.formats.tensorflow.graphs import FunctionDefinition, Port, ScheduledBody, TfNode
from emery.formats.tensorflow.reader import ParsedGraphDef
from emery.formats.tensorflow.scope import TensorflowScope, UnsupportedNode, unsupported_error
from emery.formats.tensorflow.variable_writes import (
    ASSIGN_OPS,
    VARIABLE_OPS,
    trace_back,
    variable_name,
)
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ops import OPERATORS
from emery.ops.variables import VariableStore

# Inputs or outputs, by the names that the user sees.
Endpoints = dict[str, tuple[Port, Declaration]]


class Interface(NamedTuple):
    """The inputs and outputs of a model."""

    inputs: Endpoints
    optional_inputs: Endpoints
    outputs: Endpoints


class TensorflowSource:
    """A TensorFlow graph with a chosen interface.

    `saved` has a reader for each variable in the checkpoint. A variable is mutable only if one of
    `writers` writes it.
    """

    def __init__(
        self,
        file: ParsedGraphDef,
        interface: Interface,
        files: MappedFiles,
        saved: Mapping[str, Callable[[], np.ndarray]],
        writers: Collection[TfNode],
    ) -> None:
        self._file, self._saved, self.files = file, saved, files
        self.inputs, self.optional_inputs, self.declared_outputs = (
            {name: declared for name, (_, declared) in endpoints.items()} for endpoints in interface
        )
        self.outputs = list(interface.outputs)
        self.metadata: dict[str, str] = {}
        self._inputs = {
            n: port for n, (port, _) in (interface.inputs | interface.optional_inputs).items()
        }
        self._ports = self._inputs | {name: port for name, (port, _) in interface.outputs.items()}
        self.aliases = {
            alias: name
            for name, port in (*self._ports.items(), *self._inputs.items())
            for alias in (str(port), f"{port.node}:{port.number}")
            if alias not in self._ports
        }
        self._initializers = self._find_initializers()
        initializers = set(self._initializers.values())
        written = file.writes.writes_of(
            file.nodes, (node for node in writers if node not in initializers)
        )
        self._mutable = dict.fromkeys(filter(None, (variable_at(file, w.target) for w in written)))
        self._store = VariableStore()
        self._initial_value = cache(self._read_initial_value)

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        """Return the inputs that `outputs` need, including those that an input's default needs."""
        body = self._body(self.inputs, outputs)
        consumed = {*body.results, *(port for node in body.nodes for port in node.inputs)}
        # Everything that a reconstructed If or While consumes is among its inputs.
        return {name for name, port in self._inputs.items() if port in consumed}

    def read_all_files(self) -> None:
        for read_variable in self._saved.values():
            with contextlib.suppress(Error):
                read_variable()

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        variables = Variables(builder, self._store)
        for name in self._mutable:
            if (initial := self._initial_value(name)) is not None:
                variables.initialize(name, initial)
        before = {name: variables.read(name) for name in self._mutable if name in self._store}
        scope = TensorflowScope(builder, self._initial_value, dict(before))
        results = _convert_body(scope, self._body(inputs, outputs), graph.inputs)
        for name, value in scope.state.items():
            if value is not before.get(name):
                with error_context(f"the variable {name!r}"):
                    variables.assign(name, value)
        graph.outputs = dict(zip(outputs, variables.save_assigned(results), strict=True))
        remove_dead_code(graph)
        return graph

    def _body(self, fed: Collection[str], outputs: Sequence[str]) -> ScheduledBody:
        parameters, results = [self._inputs[name] for name in fed], list(map(self._port, outputs))
        return self._file.body(FunctionDefinition(self._file.nodes, parameters, results))

    def _port(self, name: str) -> Port:
        port = self._ports.get(name) or Port.parse(name)
        if port.node not in self._file.nodes:
            raise unknown_name_error("tensor", name, [*self.outputs, *self._file.nodes])
        return port

    def _find_initializers(self) -> dict[str, TfNode]:
        """Find each variable's initializer: `NAME/Assign`, or else its first assignment."""
        nodes, found = self._file.nodes, dict[str, TfNode]()
        for node in nodes.values():
            if node.op_type in ASSIGN_OPS and len(node.inputs) == 2:
                target = trace_back(nodes, node.inputs[0])
                name = variable_at(self._file, target)
                is_named = node.name == f"{target.node}/Assign"
                if name and (is_named or name not in found):
                    found[name] = node
        return found

    def _read_initial_value(self, name: str) -> np.ndarray | None:
        """Read a variable from the checkpoint, or else constant-fold its initializer.

        Return None if the initializer is missing, random or depends on an input.
        """
        if name in self._saved:
            return self._saved[name]()
        if name not in self._initializers:
            return None
        graph = Graph(OPERATORS)
        value = self._initializers[name].inputs[1]
        with contextlib.suppress(Error):
            body = self._file.body(FunctionDefinition(self._file.nodes, [], [value]))
            (result,) = _convert_body(
                TensorflowScope(GraphBuilder(graph), lambda _: None), body, []
            )
            for node in filter(lambda node: node.is_foldable, graph.nodes):
                for output, array in zip(node.outputs, node.evaluate_constants(), strict=True):
                    output.known = array
            return result.array
        return None


def variable_at(file: ParsedGraphDef, port: Port) -> str | None:
    """Return the name of the variable that `port` is the handle of, if it is one."""
    node = file.nodes.get(port.node)
    return variable_name(node) if node and node.op_type in VARIABLE_OPS else None


def _convert_body(
    scope: TensorflowScope, body: ScheduledBody, arguments: Sequence[Value]
) -> list[Value]:
    try:
        items = scope.run(body, arguments)
    except UnsupportedNode:
        raise unsupported_error(body) from None
    results = []
    for port, item in zip(body.results, items, strict=True):
        with error_context(f"the output {str(port)!r}"):
            results.append(scope.tensor(item))
    return results
