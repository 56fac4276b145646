"""Apply rules to a graph, in one sweep whose cost is linear in the graph's size.

A rule looks backwards from a node and returns values to use in place of its outputs. It removes
nothing: what it matched dies only if nobody else reads it, so an intermediate that is also an
output can never be fused away.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from emery.ir.builder import Builder
from emery.ir.graph import Graph, Node, Value

# Far more than any node needs. Rules that undo each other stop here, with a graph that still runs.
_REWRITES_PER_VALUE = 200


class Rewriter(Builder):
    """The builder that a rule adds its replacement with."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._uses = Counter(value for node in graph.nodes for value in node.operands)
        self._uses.update(graph.outputs.values())
        self._replacements: dict[Value, Value] = {}
        self._dead: set[Node] = set()

    def has_one_use(self, value: Value) -> bool:
        return self._uses[value] == 1

    def sweep(self, rules: Sequence["Rule"]) -> None:
        kept = []
        for original in self.graph.nodes:
            waiting = [original]
            allowed = _REWRITES_PER_VALUE * (len(original.inputs) + len(original.outputs))
            while waiting:
                node = waiting.pop()
                node.inputs = [value and self._current(value) for value in node.inputs]
                if (
                    allowed
                    and not (node in self._dead or _stays(node))
                    and self._rewrite(node, rules)
                ):
                    waiting += reversed(self.nodes)
                    allowed -= 1
                else:
                    kept.append(node)
        self.graph.nodes = [node for node in kept if node not in self._dead]
        self.graph.outputs = {name: self._current(v) for name, v in self.graph.outputs.items()}

    def _rewrite(self, node: Node, rules: Sequence["Rule"]) -> bool:
        for rule in rules:
            self.nodes, self.origins = [], node.origins
            result = rule(self, node)
            if result is not None:
                self._replace(node, result if isinstance(result, list) else [result])
                return True
        return False

    def _replace(self, node: Node, values: list[Value]) -> None:
        for added in self.nodes:
            self._uses.update(added.operands)
        for old, new in zip(node.outputs, values, strict=True):
            self._replacements[old] = new
            self._uses[new] += self._uses.pop(old, 0)
            if new.producer in self.nodes:
                new.name = old.name
        absorbed = [name for dead in reversed(self._release(node)) for name in dead.origins]
        for added in self.nodes:
            added.origins = tuple(dict.fromkeys(absorbed))

    def _release(self, node: Node) -> list[Node]:
        """Mark `node` dead, with every node that only it kept alive, and return them."""
        released = [node]
        self._dead.add(node)
        for dead in released:
            for value in dead.operands:
                self._uses[value] -= 1
                producer = value.producer
                if producer and self._is_unused(producer):
                    self._dead.add(producer)
                    released.append(producer)
        return released

    def _is_unused(self, node: Node) -> bool:
        if node in self._dead or node.defines:
            return False
        return not any(self._uses[value] for value in node.outputs)

    def _current(self, value: Value) -> Value:
        while value in self._replacements:
            value = self._replacements[value]
        return value


def _stays(node: Node) -> bool:
    """Rules are for tensors made from tensors. Sizes downstream use the symbols that one binds."""
    return bool(node.defines) or not node.operands or any(value.boxed for value in node.outputs)


Rule = Callable[[Rewriter, Node], Value | list[Value] | None]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> None:
    remove_dead_code(graph)
    Rewriter(graph).sweep(rules)
    remove_dead_code(graph)


def remove_dead_code(graph: Graph) -> None:
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if node.defines or not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
            kept.append(node)
    graph.nodes = kept[::-1]
