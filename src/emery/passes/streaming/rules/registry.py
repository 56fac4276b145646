"""The table of rules, each of which rebuilds one operator for chunks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from emery.ir.graph import Node, Value
from emery.passes.streaming.flows import Flow, Flows, refusal

# What is no flow depends on the signal not at all, or is what the signal leaves at its end.
Operand = Flow | Value | None
Results = Sequence[Flow | Value]


class Call(NamedTuple):
    """`node` has the types of the whole signal. `inputs` stand for its own."""

    node: Node
    inputs: list[Operand]

    @property
    def values(self) -> list[Value | None]:
        return [item.value if isinstance(item, Flow) else item for item in self.inputs]

    @property
    def flows(self) -> list[Flow]:
        return [item for item in self.inputs if isinstance(item, Flow)]

    @property
    def signal(self) -> Flow | None:
        """The first input, if it alone flows."""
        first = self.inputs[0]
        return first if isinstance(first, Flow) and len(self.flows) == 1 else None


# A rule gives None where its operator only treats each frame alone.
Rule = TypeVar("Rule", bound=Callable[[Flows, Call], Results | None])
RULES: dict[str, Callable[[Flows, Call], Results | None]] = {}


def streams(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def unmerged(flow: Flow) -> Flow:
    if flow.outer != 1:
        raise refusal("it works along an axis that holds several signals, one after another")
    return flow
