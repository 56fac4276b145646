"""A TensorFlow graph as plain data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emery.base.errors import ModelError
from emery.base.locks import cached_property
from emery.base.toposort import topological_order

# These forward their first input, whether it is a tensor, a list or a variable's handle.
FORWARDING_OPS = ("Identity", "RefIdentity", "Enter", "RefEnter", "Switch", "RefSwitch", "LoopCond")


@dataclass(frozen=True)
class TensorAttribute:
    """An attribute that holds a tensor, which is read on demand."""

    read: Callable[[], np.ndarray]


class Port(NamedTuple):
    """One output of a node."""

    node: str
    number: int = 0

    @classmethod
    def parse(cls, text: str) -> Port:
        node, _, number = text.rpartition(":")
        return cls(node, int(number)) if node and _is_number(number) else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.number}" if self.number else self.node


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 10


@dataclass(frozen=True, eq=False)
class TfNode:
    """A NodeDef. `cache` holds the results of analyses, which persist across runs."""

    op_type: str
    name: str
    inputs: tuple[Port, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    control_inputs: tuple[str, ...] = ()
    cache: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        op_type = self.op_type if self.op_type.isidentifier() else repr(self.op_type)
        return f"{op_type} node {self.name!r}"

    @property
    def functions(self) -> list[TfFunction]:
        """The functions that the node's attributes refer to."""
        values = (item if isinstance(item, list) else [item] for item in self.attributes.values())
        return [item for items in values for item in items if isinstance(item, TfFunction)]


NodesByName = Mapping[str, TfNode]


class FunctionDefinition(NamedTuple):
    """A function or graph, before scheduling.

    `effects` names nodes that must run although no result depends on them.
    """

    nodes: NodesByName
    parameters: Sequence[Port]
    results: Sequence[Port]
    effects: Sequence[str] = ()

    def reachable_nodes(self, follows: Callable[[str], bool] = lambda _: True) -> list[TfNode]:
        """Return the nodes that the results and effects need.

        A control input is followed only if `follows` accepts its name.
        """
        parameters, found = set(self.parameters), {}
        worklist = [(name, "") for name in self.effects]
        worklist += ((port.node, "") for port in self.results if port not in parameters)
        while worklist:
            name, consumer = worklist.pop()
            if name not in self.nodes:
                needs = f"the node {consumer!r} needs" if consumer else "the results need"
                raise ModelError(f"{needs} {name!r}, which nothing produces")
            if name not in found:
                found[name] = node = self.nodes[name]
                worklist += (
                    (predecessor, name) for predecessor in _predecessors(node, parameters, follows)
                )
        return list(found.values())


def _predecessors(
    node: TfNode, parameters: Container[Port], follows: Callable[[str], bool]
) -> Iterator[str]:
    yield from (port.node for port in node.inputs if port not in parameters)
    yield from (
        name for name in node.control_inputs if Port(name) not in parameters and follows(name)
    )


def sort_nodes(nodes: Iterable[TfNode], parameters: Container[Port] = ()) -> list[TfNode]:
    """Sort nodes topologically, by both data and control inputs."""
    named = {node.name: node for node in nodes}
    return topological_order(
        named.values(),
        lambda node: (
            named[name] for name in _predecessors(node, parameters, bool) if name in named
        ),
    )


class ScheduledBody(NamedTuple):
    """The nodes that a call runs, in execution order."""

    nodes: list[TfNode]
    parameters: Sequence[Port]
    results: Sequence[Port]
    has_effects: bool


class TfFunction:
    """A library function, or a branch or loop body cut from a graph. It is parsed on first use."""

    def __init__(
        self,
        define: Callable[[], FunctionDefinition],
        schedule: Callable[[FunctionDefinition], ScheduledBody],
    ) -> None:
        self._define, self._schedule = define, schedule

    @cached_property
    def definition(self) -> FunctionDefinition:
        return self._define()

    @cached_property
    def body(self) -> ScheduledBody:
        return self._schedule(self.definition)
