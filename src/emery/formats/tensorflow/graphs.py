"""A TensorFlow graph as plain data."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from emery.base.errors import ModelError
from emery.base.locks import cached_property
from emery.base.toposort import topological_order

# Each gives back its first input, be that a tensor, a list or the handle of a variable.
PASSING = ("Identity", "RefIdentity", "Enter", "RefEnter", "Switch", "RefSwitch", "LoopCond")


@dataclass(frozen=True)
class Stored:
    """An attribute that holds a tensor."""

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
class Node:
    """It runs `after` some nodes whose results it does not read. `kept` outlasts a run."""

    kind: str
    name: str
    inputs: tuple[Port, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    after: tuple[str, ...] = ()
    kept: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        kind = self.kind if self.kind.isidentifier() else repr(self.kind)
        return f"{kind} node {self.name!r}"

    @property
    def functions(self) -> list[Function]:
        listed = (item if isinstance(item, list) else [item] for item in self.attributes.values())
        return [item for items in listed for item in items if isinstance(item, Function)]


Nodes = Mapping[str, Node]


class Definition(NamedTuple):
    """`effects` are run for what they do, though no result depends on them."""

    nodes: Nodes
    parameters: Sequence[Port]
    results: Sequence[Port]
    effects: Sequence[str] = ()

    def reach(self, follows: Callable[[str], bool] = lambda _: True) -> list[Node]:
        """What the results and effects need, with those they run after if it `follows` them."""
        given, found = set(self.parameters), {}
        waiting = [(name, "") for name in self.effects]
        waiting += ((port.node, "") for port in self.results if port not in given)
        while waiting:
            name, reader = waiting.pop()
            if name not in self.nodes:
                needs = f"the node {reader!r} needs" if reader else "the results need"
                raise ModelError(f"{needs} {name!r}, which nothing produces")
            if name not in found:
                found[name] = node = self.nodes[name]
                waiting += ((before, name) for before in _earlier(node, given, follows))
        return list(found.values())


def _earlier(node: Node, given: Container[Port], follows: Callable[[str], bool]) -> Iterator[str]:
    yield from (port.node for port in node.inputs if port not in given)
    yield from (name for name in node.after if Port(name) not in given and follows(name))


def in_order(nodes: Iterable[Node], given: Container[Port] = ()) -> list[Node]:
    named = {node.name: node for node in nodes}
    return topological_order(
        named.values(),
        lambda node: (named[name] for name in _earlier(node, given, bool) if name in named),
    )


class Body(NamedTuple):
    """What a call runs, in order."""

    nodes: list[Node]
    parameters: Sequence[Port]
    results: Sequence[Port]
    has_effects: bool


class Function:
    """One from the file's library, or a part of a graph. It is read when it is first needed."""

    def __init__(
        self, define: Callable[[], Definition], schedule: Callable[[Definition], Body]
    ) -> None:
        self._define, self._schedule = define, schedule

    @cached_property
    def definition(self) -> Definition:
        return self._define()

    @cached_property
    def body(self) -> Body:
        return self._schedule(self.definition)
