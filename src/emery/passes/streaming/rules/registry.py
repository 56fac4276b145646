"""The table of streaming rules, each of which rebuilds one operator for chunks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from emery.ir.graph import Node, Value
from emery.passes.streaming.builder import StreamBuilder, StreamedTensor, not_streamable

# A plain `Value` either does not depend on the signal, or is valid only after the flush.
StreamOperand = StreamedTensor | Value | None
Results = Sequence[StreamedTensor | Value]


class RuleContext(NamedTuple):
    """A node of the original graph, with whole-signal types, and its inputs in the new graph."""

    node: Node
    inputs: list[StreamOperand]

    @property
    def values(self) -> list[Value | None]:
        """The inputs as plain values: for a streamed one, this call's frames."""
        return [item.value if isinstance(item, StreamedTensor) else item for item in self.inputs]

    @property
    def streamed(self) -> list[StreamedTensor]:
        """The inputs that are streamed."""
        return [item for item in self.inputs if isinstance(item, StreamedTensor)]

    @property
    def only_streamed(self) -> StreamedTensor | None:
        """The first input, if it is the only streamed one."""
        first = self.inputs[0]
        return first if isinstance(first, StreamedTensor) and len(self.streamed) == 1 else None


# A rule returns None to fall back on treating each frame independently.
StreamingRule = Callable[[StreamBuilder, RuleContext], Results | None]
_RuleT = TypeVar("_RuleT", bound=StreamingRule)
RULES: dict[str, StreamingRule] = {}


def streaming_rule(*names: str) -> Callable[[_RuleT], _RuleT]:
    """Register a function as the streaming rule of the named operators."""

    def register(rule: _RuleT) -> _RuleT:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def require_unmerged(tensor: StreamedTensor) -> StreamedTensor:
    """Return the tensor, or raise if a Reshape has merged an outer axis into its time axis."""
    if tensor.outer != 1:
        raise not_streamable("it works along a time axis that is merged with an outer axis")
    return tensor
