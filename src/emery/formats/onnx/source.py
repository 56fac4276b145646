"""An ONNX graph, from a file or from code: its nodes put in order and converted."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, list_names, unknown_name
from emery.base.order import dependencies_first
from emery.formats.files import MappedFiles
from emery.formats.onnx import versions
from emery.formats.source import Declaration
from emery.ir.builder import Builder, blame
from emery.ir.graph import Graph, TensorType, Value
from emery.ops import OPERATORS, custom_name

DEFAULT_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True, eq=False)
class SourceNode:
    """Attributes are read only if the node is needed. An omitted input or output is named ""."""

    op_type: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    read_attributes: Callable[[], dict[str, Any]]

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"


@dataclass(eq=False)
class OnnxSource:
    """It is not changed once made. `stored` reads each initializer when it is needed."""

    opset: int
    nodes: list[SourceNode] = field(default_factory=list)
    stored: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    inputs: dict[str, Declaration] = field(default_factory=dict)
    optional_inputs: dict[str, Declaration] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    files: MappedFiles = field(default_factory=MappedFiles)

    def __post_init__(self) -> None:
        self._producers: dict[str, SourceNode] = {}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if self.defines(name):
                    raise ModelError(f"the tensor {name!r} is defined twice")
                self._producers[name] = node

    def defines(self, name: str) -> bool:
        return name in self._producers or name in self.inputs or name in self.stored

    def needed_inputs(self, outputs: Sequence[str]) -> set[str]:
        read = {name for node in self.schedule(outputs) for name in node.inputs}
        return read.union(outputs) & (self.inputs.keys() | self.optional_inputs.keys())

    def build(self, inputs: Mapping[str, TensorType], outputs: Sequence[str]) -> Graph:
        self.files.check_unchanged()
        nodes = self.schedule(outputs)
        self._refuse_unsupported(nodes)
        used = {name for node in nodes for name in node.inputs}.union(outputs) - {""}
        graph = Graph(OPERATORS, [Value(name, *type_) for name, type_ in inputs.items()])
        builder = Builder(graph)
        graph.named = values = {value.name: value for value in graph.inputs}

        def value_of(name: str) -> Value:
            if name not in values:
                values[name] = builder.constant(self.stored[name](), name=name)
            return values[name]

        for node in nodes:
            builder.origins = (node.name,)
            with blame(node):
                attributes = node.read_attributes()
            operands = [value_of(name) if name else None for name in node.inputs]
            wanted = [name in used for name in node.outputs]
            converting = versions.OnnxNode(
                builder, _operator_name(node), node.name, self.opset, operands, attributes, wanted
            )
            for name, value in zip(node.outputs, versions.convert(converting), strict=False):
                values[name], value.name = value, name
        graph.outputs = {name: value_of(name) for name in outputs}
        return graph

    def schedule(self, outputs: Sequence[str]) -> list[SourceNode]:
        """The nodes that `outputs` need: in their given order, but each after its producers."""
        for name in outputs:
            if not self.defines(name):
                if name in self.outputs:
                    raise ModelError(f"nothing produces the output {name!r}")
                raise unknown_name("tensor", name, [*self.outputs, *self.inputs, *self._producers])
        last = (self._producers[name] for name in outputs if name in self._producers)
        needed = set(dependencies_first(last, self._dependencies))
        return dependencies_first((n for n in self.nodes if n in needed), self._dependencies)

    def _dependencies(self, node: SourceNode) -> Iterator[SourceNode]:
        for name in filter(None, node.inputs):
            if name in self._producers:
                yield self._producers[name]
            elif not self.defines(name):
                raise ModelError(f"the node {node.name!r} reads {name!r}, which nothing produces")

    def _refuse_unsupported(self, nodes: list[SourceNode]) -> None:
        missing: dict[str, list[str]] = {}
        for node in nodes:
            if not versions.is_supported(name := _operator_name(node)):
                missing.setdefault(name, []).append(node.name)
        if missing:
            lines = (f"\n  {kind!r} in {list_names(names)}" for kind, names in missing.items())
            raise UnsupportedOperatorError(f"these operators are not supported:{''.join(lines)}")
        if self.opset < 1 and any(node.domain in DEFAULT_DOMAINS for node in nodes):
            raise ModelError("the model imports no version of the default operator set")


def _operator_name(node: SourceNode) -> str:
    """A user's operator comes first, so that no later addition to Emery can displace it."""
    custom = custom_name(node.domain, node.op_type)
    return node.op_type if node.domain in DEFAULT_DOMAINS and custom not in OPERATORS else custom
