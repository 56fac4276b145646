"""Build a graph again, node by node, for passes that change types.

A rewrite rule must keep the types of the results that it replaces. Here each later node is inferred
anew instead, so a size that depended on data may become known, in bodies too.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import DimensionMismatchError, Error, UnsupportedOperatorError
from emery.base.guards import Relation, Requirement, ShapeGuards
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.rewrite import remove_dead_code
from emery.ir.subgraphs import Subgraph
from emery.ir.symbols import symbols_in_node, symbols_in_values
from emery.ops.control_flow import UNLIMITED_TRIP_COUNT, if_, loop


class Loop(NamedTuple):
    """The parts of a WhileLoop node."""

    trip_count: Value
    condition: Value
    initial: list[Value]
    captures: list[Value]
    body: Graph

    @classmethod
    def of(cls, node: Node) -> Self:
        trip_count, condition, *rest = node.operands
        carried = len(rest) - node.attributes["captures"]
        return cls(trip_count, condition, rest[:carried], rest[carried:], node.bodies["body"])

    @property
    def state(self) -> list[Value]:
        """The body's inputs for the loop-carried values."""
        return self.body.inputs[1 : 1 + len(self.initial)]

    @property
    def next_condition(self) -> Value:
        return next(iter(self.body.outputs.values()))

    @property
    def next_state(self) -> list[Value]:
        return list(self.body.outputs.values())[1 : 1 + len(self.initial)]

    def outer(self, value: Value) -> Value | None:
        """The capture or constant that a value of the body is, if it is one."""
        captures = dict(zip(self.body.inputs[1 + len(self.initial) :], self.captures, strict=True))
        own = self.own_symbols.union(*(node.new_symbols for node in self.body.nodes))
        if value.known is not None and own.isdisjoint(symbols_in_values([value])):
            return Value.of(value.name, value.type, value.known)
        return captures.get(value)

    @property
    def own_symbols(self) -> set[str]:
        """The symbols that each iteration takes from the loop-carried values."""
        shapes = [[n for value in each for n in value.shape] for each in (self.state, self.initial)]
        return dim.symbols_of(shapes[0]) - dim.symbols_of(shapes[1])


class Retracer:
    """Adds the nodes of an old graph to a builder. A subclass converts the nodes that it `wants`.

    It may let any object stand for an old value, if it converts all the nodes that read it.
    """

    def __init__(self, build: GraphBuilder, outer: Self | None = None) -> None:
        self.build, self.outer = build, outer
        self._values: dict[Value, Any] = {}
        self._sizes: ChainMap[str, Size] = outer._sizes.new_child() if outer else ChainMap()

    @staticmethod
    def wants(node: Node) -> bool:
        raise NotImplementedError

    def convert(self, node: Node, inputs: list[Any]) -> list[Any]:
        """Add what replaces a node, given what stands for its inputs. By default, a copy."""
        match node.op.name:
            case "IfThenElse":
                return self.add_if(node, inputs[0], inputs[1:])
            case "WhileLoop":
                carried = len(Loop.of(node).initial)
                initial, captures = inputs[2 : 2 + carried], inputs[2 + carried :]

                def iterate(inner: GraphBuilder, parameters: Sequence[Value]) -> list[Value]:
                    return self.iterate(node, inner, [parameters[0], *parameters[2:], *captures])

                return self.add_loop(inputs[0], inputs[1], initial, iterate)
            case "Fail":
                raise type(node.attributes["error"])(str(node.attributes["error"]))
            case "DeferredSubgraph" if self._sizes:
                raise UnsupportedOperatorError("a deferred graph would keep the old symbols")
            case "SearchLoop" if self._renames(symbols_in_node(node)):
                raise UnsupportedOperatorError("the body of a search would keep the old symbols")
        return self.build.apply(node.op.name, inputs, node.attributes)

    def add_if(
        self,
        node: Node,
        condition: Value,
        captures: Sequence[Any],
        finish: Callable[[GraphBuilder, list[Any]], list[Value]] = lambda _, results: results,
    ) -> list[Value]:
        """Retrace an IfThenElse. `finish` converts the results of a branch."""

        def branch(body: Graph) -> Subgraph:
            return lambda inner, _: finish(inner, type(self)(inner, self).trace(body, captures))

        branches = {name: branch(body) for name, body in node.bodies.items()}
        return if_(self.build, condition, **branches)

    def add_loop(
        self, trip_count: Value, condition: Value, initial: Sequence[Value], body: Subgraph
    ) -> list[Value]:
        limit = None if trip_count.scalar == UNLIMITED_TRIP_COUNT else trip_count
        return loop(self.build, limit, condition, *initial, body=body)

    def iterate(self, node: Node, inner: GraphBuilder, arguments: Sequence[Any]) -> list[Any]:
        """Retrace the body of a WhileLoop."""
        parts = Loop.of(node)
        return type(self)(inner, self).trace(parts.body, arguments, parts.own_symbols)

    def trace(
        self, graph: Graph, arguments: Sequence[Any], own_symbols: set[str] | None = None
    ) -> list[Any]:
        """Add a graph's nodes and requirements, and return what stands for its outputs."""
        self._bind(graph.inputs, arguments, own_symbols or set())
        origins = self.build.origins
        for node in graph.nodes:
            inputs = [value and self.value(value) for value in node.inputs]
            if self._can_share(node, inputs):
                self.build.nodes.append(node)
                continue
            self.build.origins = node.origins
            self._bind(node.outputs, self.convert(node, inputs), set(node.new_symbols))
        self.build.origins = origins
        for old in graph.requirements:
            new = replace(old, left=self.size(old.left), right=self.size(old.right))
            if (verdict := new.static_truth()) is None:
                # They keep their order, which decides the error that a call gets.
                self.build.graph.requirements.pop(new, None)
                self.build.graph.requirements[new] = None
            elif not verdict:
                raise DimensionMismatchError("".join(map(str, new.message({}))))
        return list(map(self.value, graph.outputs.values()))

    def size(self, old: Size) -> Size:
        return dim.substitute(old, self._sizes) if self._renames(dim.symbols_of([old])) else old

    def value(self, old: Value) -> Any:
        """What stands for an old value."""
        if old in self._values or old.known is None or old.array is not None:
            return self._values.get(old, old)
        if not self._renames(symbols_in_values([old])):
            return old
        known = np.array([*map(self.size, old.known.flat)], object).reshape(old.known.shape)
        is_numeric = not dim.symbols_of(known.flat)
        return Value.of(old.name, old.type, known.astype(old.dtype) if is_numeric else known)

    def _renames(self, symbols: set[str]) -> bool:
        return any(name in self._sizes for name in symbols)

    def _can_share(self, node: Node, inputs: list[Any]) -> bool:
        """Whether the new graph can have the old node itself. A body may be traced many times."""
        if self.outer or inputs != node.inputs or _contains(node, self.wants):
            return False
        return not node.bodies or not self._renames(symbols_in_node(node))

    def _bind(self, olds: Sequence[Value], news: Sequence[Any], symbols: set[str]) -> None:
        """Record what stands for some values, and for those of their sizes that are `symbols`."""
        for old, new in zip(olds, news, strict=True):
            self._values[old] = new
            if not isinstance(new, Value) or old.boxed:
                continue
            if new.producer and self.build.is_unnamed(new):  # A plan finds inputs by their names.
                new.name = old.name
            for old_size, size in zip(old.shape, new.shape, strict=True):
                if (name := dim.symbol_name(old_size)) and name in symbols:
                    self._sizes[name] = size


class _Checked(ShapeGuards):
    """The shape guards that the binder checks. It has been made already, so none may be added."""

    def __init__(self, guards: ShapeGuards) -> None:
        super().__init__(symbols=())
        self.requirements = dict(guards.requirements)

    def speculate_not_huge(self, limits: Iterable[tuple[Size, int]]) -> bool:
        guards = (Requirement(Relation.AT_LEAST, limit, size, "") for size, limit in limits)
        return all(guard.static_truth() or guard in self.requirements for guard in guards)


def _contains(node: Node, test: Callable[[Node], bool]) -> bool:
    inner = (each for body in node.bodies.values() for each in body.nodes)
    return test(node) or any(_contains(each, test) for each in inner)


def retrace(
    graph: Graph,
    kind: type[Retracer],
    finish: Callable[[GraphBuilder, Any], Value] = lambda _, result: result,
) -> None:
    """Retrace a graph in place, if it has a node that `kind` wants. `finish` converts an output.

    The graph stays as it is if the new types show an error, which must wait until it runs.
    """
    if not any(_contains(node, kind.wants) for node in graph.nodes):
        return
    remove_dead_code(graph)
    new = replace(graph, nodes=[], requirements={}, guards=graph.guards and _Checked(graph.guards))
    build = GraphBuilder(new)
    try:
        results = [finish(build, each) for each in kind(build).trace(graph, graph.inputs)]
    except Error:
        return
    # The binder has been made already, so a step checks what is new and waits for no other step.
    bound_later = {name for node in new.nodes for name in node.new_symbols}
    nodes, build.nodes = new.nodes, []
    checks = (node for node in nodes if node.op.name == "Require")
    checked = {(node.attributes["relation"], *(node.operands[0].sizes or ())) for node in checks}
    for item in list(new.requirements):
        if item not in graph.requirements and bound_later.isdisjoint(item.symbols):
            if (item.relation.name, item.left, item.right) not in checked:
                attributes = {"relation": item.relation.name, "subject": item.subject}
                build.node("Require", [[item.left, item.right]], attributes)
            del new.requirements[item]
    graph.nodes, graph.requirements = build.nodes + nodes, new.requirements
    graph.outputs = dict(zip(graph.outputs, results, strict=True))
    remove_dead_code(graph)
