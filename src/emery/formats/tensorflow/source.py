"""A TensorFlow graph with chosen inputs and outputs."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from emery.base.errors import Error, error_context, unknown_name
from emery.base.guards import ShapeGuards
from emery.formats.files import MappedFiles
from emery.formats.source import Declaration
from emery.formats.tensorflow.graphs import Body, Definition, Node, Port
from emery.formats.tensorflow.reader import GraphFile
from emery.formats.tensorflow.scope import MissingOperator, Scope, unsupported
from emery.formats.tensorflow.writes import PLAIN_WRITES, VARIABLES, origin, variable_name
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.types import Type
from emery.ops import OPERATORS
from emery.ops.variables import Store

Ends = dict[str, tuple[Port, Declaration]]


class Interface(NamedTuple):
    inputs: Ends
    optional_inputs: Ends
    outputs: Ends


class TensorflowSource:
    """`saved` reads variables from a checkpoint. Only those that `writers` write can change."""

    def __init__(
        self,
        file: GraphFile,
        interface: Interface,
        files: MappedFiles,
        saved: Mapping[str, Callable[[], np.ndarray]],
        writers: Collection[Node],
    ) -> None:
        self._file, self._saved, self.files = file, saved, files
        self.inputs, self.optional_inputs, self.declared_outputs = (
            {name: declared for name, (_, declared) in ends.items()} for ends in interface
        )
        self.outputs, self.metadata = list(interface.outputs), dict[str, str]()
        self._inputs = {
            n: port for n, (port, _) in (interface.inputs | interface.optional_inputs).items()
        }
        self._ports = self._inputs | {name: port for name, (port, _) in interface.outputs.items()}
        self.aliases = {
            spelling: name
            for name, port in (*self._ports.items(), *self._inputs.items())
            for spelling in (str(port), f"{port.node}:{port.number}")
            if spelling not in self._ports
        }
        self._initializers = self._find_initializers()
        first = set(self._initializers.values())
        written = file.writes.by(file.nodes, (node for node in writers if node not in first))
        self._changing = dict.fromkeys(filter(None, (variable_at(file, w.target) for w in written)))
        self._store, self._first_value = Store(), cache(self._read_first_value)

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        """Those that an optional input's default reads are needed too."""
        body = self._body(self.inputs, outputs)
        read = {*body.results, *(port for node in body.nodes for port in node.inputs)}
        # Where branches and loops were made, all that they read became their inputs.
        return {name for name, port in self._inputs.items() if port in read}

    def build(
        self, inputs: Mapping[str, Type], outputs: Sequence[str], guards: ShapeGuards | None = None
    ) -> Graph:
        self.files.check_unchanged()
        graph = Graph(OPERATORS, [Value.of(*item) for item in inputs.items()], guards=guards)
        builder = GraphBuilder(graph)
        variables = Variables(builder, self._store)
        for name in self._changing:
            if (first := self._first_value(name)) is not None:
                variables.start(name, first)
        before = {name: variables.read(name) for name in self._changing if name in self._store}
        scope = Scope(builder, self._first_value, dict(before))
        results = _converted(scope, self._body(inputs, outputs), graph.inputs)
        for name, value in scope.state.items():
            if value is not before.get(name):
                with error_context(f"the variable {name!r}"):
                    variables.assign(name, value)
        graph.outputs = dict(zip(outputs, variables.saved_before(results), strict=True))
        remove_dead_code(graph)
        return graph

    def _body(self, fed: Collection[str], outputs: Sequence[str]) -> Body:
        parameters, results = [self._inputs[name] for name in fed], list(map(self._port, outputs))
        return self._file.body(Definition(self._file.nodes, parameters, results))

    def _port(self, name: str) -> Port:
        port = self._ports.get(name) or Port.parse(name)
        if port.node not in self._file.nodes:
            raise unknown_name("tensor", name, [*self.outputs, *self._file.nodes])
        return port

    def _find_initializers(self) -> dict[str, Node]:
        """TensorFlow names a variable's initializer after it, and makes it before other writes."""
        nodes, found = self._file.nodes, dict[str, Node]()
        for node in nodes.values():
            if node.kind in PLAIN_WRITES and len(node.inputs) == 2:
                target = origin(nodes, node.inputs[0])
                name = variable_at(self._file, target)
                is_named = node.name == f"{target.node}/Assign"
                if name and (is_named or name not in found):
                    found[name] = node
        return found

    def _read_first_value(self, name: str) -> np.ndarray | None:
        """Without a checkpoint it is the initializer's, unless that is random or fed."""
        if name in self._saved:
            return self._saved[name]()
        if name not in self._initializers:
            return None
        graph, value = Graph(OPERATORS), self._initializers[name].inputs[1]
        with contextlib.suppress(Error):
            body = self._file.body(Definition(self._file.nodes, [], [value]))
            (result,) = _converted(Scope(GraphBuilder(graph), lambda _: None), body, [])
            for node in filter(lambda node: node.is_foldable, graph.nodes):
                for made, array in zip(node.outputs, node.evaluate_constants(), strict=True):
                    made.known = array
            return result.array
        return None


def variable_at(file: GraphFile, port: Port) -> str | None:
    node = file.nodes.get(port.node)
    return variable_name(node) if node and node.kind in VARIABLES else None


def _converted(scope: Scope, body: Body, arguments: Sequence[Value]) -> list[Value]:
    try:
        items = scope.run(body, arguments)
    except MissingOperator:
        raise unsupported(body) from None
    results = []
    for port, item in zip(body.results, items, strict=True):
        with error_context(f"the output {str(port)!r}"):
            results.append(scope.tensor(item))
    return results
