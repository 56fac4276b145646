"""An ONNX graph as its file has it: nodes that find each other by name."""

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


class Reference(NamedTuple):
    """Stands for an attribute of the node that called the function."""

    name: str


@dataclass(frozen=True, eq=False)
class SourceNode:
    """Attributes are read only if the node is needed. An omitted input or output is named ""."""

    op_type: str
    domain: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    read_attributes: ReadAttributes
    subgraphs: Mapping[str, SourceGraph] = field(default_factory=dict)
    overload: str = ""

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs capture."""
        captured = (name for graph in self.subgraphs.values() for name in graph.captures)
        return [*filter(None, self.inputs), *captured]

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"


@dataclass(eq=False)
class SourceGraph:
    """It is not changed once made. `stored` reads each initializer when it is needed."""

    nodes: list[SourceNode] = field(default_factory=list)
    stored: dict[str, Callable[[], np.ndarray]] = field(default_factory=dict)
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
        return name in self.producers or name in self.inputs or name in self.stored

    @cached_property
    def captures(self) -> list[str]:
        """The names that it reads but does not define."""
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if not self.defines(name)]

    def schedule(self, outputs: Sequence[str]) -> list[SourceNode]:
        """The nodes that `outputs` need: in their given order, but each after its producers."""
        last = (self.producers[name] for name in outputs if name in self.producers)
        needed = set(topological_order(last, self._dependencies))
        return topological_order((n for n in self.nodes if n in needed), self._dependencies)

    def _dependencies(self, node: SourceNode) -> Iterator[SourceNode]:
        return (self.producers[name] for name in node.reads if name in self.producers)


@dataclass(frozen=True, eq=False)
class SourceFunction:
    name: str
    body: SourceGraph
    opsets: Mapping[str, int]
    attribute_names: frozenset[str]
    read_defaults: ReadAttributes

    def __str__(self) -> str:
        return f"the function {self.name!r}"


# By domain, name and overload.
Functions = Mapping[tuple[str, str, str], SourceFunction]
