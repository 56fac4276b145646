"""Convert the nodes of one graph, subgraph or function body into the IR."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emery.base.errors import ModelError, error_context
from emery.base.types import is_deferred
from emery.formats.checks import check_inlined_nodes, check_nesting
from emery.formats.files import MappedFiles
from emery.formats.onnx import adapters
from emery.formats.onnx.graphs import (
    AttributeReference,
    Functions,
    SourceFunction,
    SourceGraph,
    SourceNode,
)
from emery.formats.onnx.resolution import canonical_domain, check_supported, resolve_operator
from emery.formats.source import Declaration
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.control_flow import defer_subgraph

Lookup = Callable[[str], Value | None]


@dataclass(frozen=True)
class ConversionContext:
    """The opsets and functions in effect for a node.

    Inside a function, `attributes` are those of the calling node, and `callers` names the chain of
    calling nodes.
    """

    opsets: Mapping[str, int]
    functions: Functions
    files: MappedFiles
    attributes: Mapping[str, Any] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    depth: int = 0

    def nested(self, **changes: Any) -> ConversionContext:
        check_nesting(self.depth + 1, "subgraphs and functions")
        return replace(self, depth=self.depth + 1, **changes)


class NestedGraph:
    """A subgraph or function body as a callable that adds its nodes to a builder.

    This is the form in which the control-flow operators take their bodies.
    """

    def __init__(
        self, graph: SourceGraph, context: ConversionContext, outer: Lookup | None = None
    ) -> None:
        self._graph, self._context, self._outer = graph, context, outer
        self.declarations = list(graph.inputs.values())
        self.parameters = {k: v for k, v in graph.inputs.items() if k not in graph.initializers}
        self.result_count = len(graph.outputs)

    def __call__(self, builder: GraphBuilder, arguments: Sequence[Value | None]) -> list[Value]:
        graph = self._graph
        self._context.files.check_unchanged()
        names = list(graph.inputs)
        if len(arguments) != len(names):
            names = list(self.parameters)
        if len(arguments) != len(names):
            raise ModelError(f"its subgraph takes {len(names)} inputs, not {len(arguments)}")
        values = dict(zip(names, arguments, strict=True))
        scope = OnnxScope(graph, self._context, builder, values, self._outer)
        return scope.convert(graph.schedule(graph.outputs), graph.outputs)


class OnnxScope:
    """Converts the nodes of one graph, and resolves its names to IR values.

    `values` starts with the graph's inputs, and gains each node's outputs. `outer` looks up a name
    in the enclosing scope.
    """

    def __init__(
        self,
        graph: SourceGraph,
        context: ConversionContext,
        builder: GraphBuilder,
        values: dict[str, Any],
        outer: Lookup | None = None,
    ) -> None:
        self._graph, self._context, self._builder = graph, context, builder
        self._values, self._outer = values, outer

    def convert(self, nodes: Sequence[SourceNode], outputs: Sequence[str]) -> list[Value]:
        """Convert `nodes`, and return the values of `outputs`.

        A node that consumes a value of unknown rank is deferred to run time, and so are all nodes
        that depend on it.
        """
        used = {name for node in nodes for name in node.consumed_names}.union(outputs)
        deferred: list[SourceNode] = []
        deferred_names: set[str] = set()
        origins = self._builder.origins
        for node in nodes:
            check_inlined_nodes(next(self._builder.graph.serial_numbers))
            self._builder.origins = (*self._context.callers, node.name)
            if self._consumes_deferred(node, deferred_names):
                deferred.append(node)
                deferred_names.update(filter(None, node.outputs))
            else:
                outputs_used = [name in used for name in node.outputs]
                self._bind_outputs(node.outputs, self._convert_node(node, outputs_used))
        if deferred:
            self._defer(
                deferred, [name for name in dict.fromkeys(outputs) if name in deferred_names]
            )
        self._builder.origins = origins
        results = list(map(self.value, outputs))
        for name, value in zip(outputs, results, strict=True):
            if value is None:
                raise ModelError(f"nothing produces the output {name!r}")
        return list(filter(None, results))

    def value(self, name: str) -> Value | None:
        """Look up a name. The result is None for an input that the function's caller omitted."""
        if name not in self._values and name in self._graph.initializers:
            self._values[name] = self._builder.constant(self._graph.initializers[name](), name=name)
        if name in self._values:
            return self._values[name]
        if self._outer is None:
            raise ModelError(f"{name!r} is read, but nothing produces it")
        return self._outer(name)

    def _consumes_deferred(self, node: SourceNode, deferred_names: set[str]) -> bool:
        for name in node.consumed_names:
            if name in deferred_names:
                return True
            if (value := self._values.get(name)) is None:
                if not self._outer and not self._graph.defines(name):
                    raise ModelError(
                        f"the node {node.name!r} reads {name!r}, which nothing produces"
                    )
                value = self.value(name)
            if value and value.boxed and is_deferred(value.boxed):
                return True
        return False

    def _bind_outputs(self, names: Sequence[str], results: Sequence[Value]) -> None:
        for name, value in zip(names, results, strict=False):
            if name:
                self._values[name] = value
                # An operator may return one of its inputs, which keeps its own name.
                if self._builder.is_unnamed(value):
                    value.name = name

    def _convert_node(self, node: SourceNode, outputs_used: list[bool]) -> list[Value]:
        context = self._context
        operands = [self.value(name) if name else None for name in node.inputs]
        with error_context(node):
            attributes = self._attributes(node)
            target = resolve_operator(node, context.functions)
            if isinstance(target, SourceFunction):
                results = self._inline(target, operands, attributes)
            else:
                if target == "training:Gradient":
                    attributes["function"] = self._gradient_function(attributes)
                opset = context.opsets.get(canonical_domain(node.domain), 0)
                results = adapters.convert(
                    adapters.OnnxNode(
                        self._builder, target, opset, operands, attributes, outputs_used
                    )
                )
            if any(outputs_used[len(results) :]):
                raise ModelError(f"it has {len(outputs_used)} outputs, but produces {len(results)}")
        return results

    def _attributes(self, node: SourceNode) -> dict[str, Any]:
        """Read a node's attributes, resolving references to those of the calling node."""
        attributes, inherited = {}, self._context.attributes
        for name, item in node.read_attributes().items():
            if not isinstance(item, AttributeReference):
                attributes[name] = item
            elif item.name in inherited:
                attributes[name] = inherited[item.name]
        for name, graph in node.subgraphs.items():
            attributes[name] = NestedGraph(graph, self._context.nested(), self.value)
        return attributes

    def _gradient_function(self, attributes: dict[str, Any]) -> NestedGraph:
        """Return the subgraph from `xs` and `zs` to `y`, which a Gradient node differentiates."""
        names = (*attributes["xs"], *attributes.get("zs", ()))
        nodes = [node for node in self._graph.nodes if set(names).isdisjoint(node.outputs)]
        inputs = dict.fromkeys(names, Declaration(None, None))
        part = SourceGraph(nodes, self._graph.initializers, inputs, [attributes["y"]])
        check_supported(part.schedule(part.outputs), self._context.opsets, self._context.functions)
        return NestedGraph(part, self._context.nested())

    def _inline(
        self, function: SourceFunction, operands: list[Value | None], attributes: dict[str, Any]
    ) -> list[Value]:
        if unknown := attributes.keys() - function.attribute_names:
            raise ModelError(f"it has no attribute {min(unknown)!r}")
        context = self._context.nested(
            opsets={**self._context.opsets, **function.opsets},
            attributes=function.read_defaults() | attributes,
            callers=self._builder.origins,
        )
        omitted = [None] * (len(function.body.inputs) - len(operands))
        return NestedGraph(function.body, context)(self._builder, [*operands, *omitted])

    def _defer(self, nodes: list[SourceNode], outputs: list[str]) -> None:
        """Wrap `nodes` in one node that converts them at run time, when their ranks are known."""
        captured = {name: self.value(name) for name in SourceGraph(nodes).captures}
        present = {name: value for name, value in captured.items() if value}
        omitted = [name for name in captured if name not in present]
        inputs = dict.fromkeys([*present, *omitted], Declaration(None, None))
        rest = NestedGraph(SourceGraph(nodes, {}, inputs, outputs), self._context)

        def convert_rest(builder: GraphBuilder, arguments: Sequence[Value]) -> list[Value]:
            return rest(builder, [*arguments, *[None] * len(omitted)])

        self._builder.origins = (*self._context.callers, *(node.name for node in reversed(nodes)))
        self._bind_outputs(
            outputs,
            defer_subgraph(self._builder, convert_rest, list(present.values()), len(outputs)),
        )
