"""Track which values share a buffer, to find those that a kernel may overwrite."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from emery.ir.graph import Graph, Node, Value
from emery.plan.views import Buffer, View


class Aliases:
    """The values in each buffer, and the nodes that have been lowered."""

    def __init__(self, graph: Graph, users: Mapping[Value, Sequence[Node]]) -> None:
        self._users, self._outputs = users, set(graph.outputs.values())
        self._values: dict[Buffer, list[Value]] = defaultdict(list)
        self._borrowed: set[Buffer] = set()
        self.lowered: set[Node] = set()

    def add(self, value: Value, view: View) -> None:
        self._values[view.buffer].append(value)

    @contextmanager
    def in_body(self, body: Graph, borrowed: Iterable[View]) -> Iterator[None]:
        """Enter a body. What it has `borrowed` may be read again after it, or in its next run."""
        outer = self._outputs, self._borrowed
        self._outputs = set(body.outputs.values())
        self._borrowed = {view.buffer for view in borrowed}
        yield
        self._outputs, self._borrowed = outer

    def take(self, node: Node, view: View) -> bool:
        """Hand the view of an operand over to the node, if nothing else will read that buffer."""
        buffer = view.buffer
        if buffer.is_external or buffer.is_constant or buffer in self._borrowed:
            return False
        values = self._values[buffer]
        is_dead = self._outputs.isdisjoint(values) and all(
            self.lowered.issuperset(self._users.get(value, ())) for value in values
        )
        if not is_dead or not view.is_contiguous or sum(map(values.count, node.operands)) > 1:
            return False
        values.clear()
        return True
