"""ONNX graphs as the file has them: nodes that are connected by tensor names."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emery.base.errors import ModelError
from emery.base.locks import cached_property
from emery.base.toposort import topological_order
from emery.formats.source import Declaration

ReadAttributes = Callable[[], dict[str, Any]]


class AttributeReference(NamedTuple):
    """In a function body, a reference to an attribute of the calling node (`ref_attr_name`)."""

    name: str


@dataclass(eq=False)
class SourceNode:
    """An ONNX node. Its attributes are parsed only if it is needed.

    An omitted optional input or output has the name "".
    """

    op_type: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    read_attributes: ReadAttributes
    subgraphs: Mapping[str, SourceGraph] = field(default_factory=dict)
    overload: str = ""

    def __post_init__(self) -> None:
        # The names that the node consumes: its inputs, and those that its subgraphs capture.
        self.consumed_names = [*filter(None, self.inputs)]
        for graph in self.subgraphs.values():
            self.consumed_names += graph.captures

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"


@dataclass(eq=False)
class SourceGraph:
    """An ONNX graph, subgraph or function body. It is not modified after construction.

    Each initializer is a function that reads the tensor when it is needed.
    """

    nodes: list[SourceNode] = field(default_factory=list)
    initializers: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    inputs: dict[str, Declaration] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.producers: dict[str, SourceNode] = {}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if self.defines(name):
                    raise ModelError(f"the tensor {name!r} is defined twice")
                self.producers[name] = node

    def defines(self, name: str) -> bool:
        return name in self.producers or name in self.inputs or name in self.initializers

    @cached_property
    def captures(self) -> list[str]:
        """The names that the graph takes from an outer scope."""
        read = [*(name for node in self.nodes for name in node.consumed_names), *self.outputs]
        return [name for name in dict.fromkeys(read) if not self.defines(name)]

    def schedule(self, outputs: Sequence[str]) -> list[SourceNode]:
        """Return the nodes that `outputs` need, in topological and otherwise file order."""
        if self._is_sorted:
            wanted, scheduled = set(outputs) - {""}, []
            for node in reversed(self.nodes):
                if not wanted.isdisjoint(node.outputs):
                    wanted.update(node.consumed_names)
                    scheduled.append(node)
            return scheduled[::-1]
        roots = (self.producers[name] for name in outputs if name in self.producers)
        needed = set(topological_order(roots, self._dependencies))
        return topological_order((n for n in self.nodes if n in needed), self._dependencies)

    @cached_property
    def _is_sorted(self) -> bool:
        """Whether the nodes are in topological order, as ONNX demands and most files have them."""
        to_come = set(self.producers)
        for node in self.nodes:
            if not to_come.isdisjoint(node.consumed_names):
                return False
            to_come.difference_update(node.outputs)
        return True

    def _dependencies(self, node: SourceNode) -> Iterator[SourceNode]:
        return (self.producers[name] for name in node.consumed_names if name in self.producers)


@dataclass(frozen=True, eq=False)
class SourceFunction:
    """A model-local function (`FunctionProto`), which is inlined at each call."""

    name: str
    body: SourceGraph
    opsets: Mapping[str, int]
    attribute_names: frozenset[str]
    read_defaults: ReadAttributes

    def __str__(self) -> str:
        return f"the function {self.name!r}"


# A model's functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], SourceFunction]
