"""Apply rules to a graph, in one sweep whose cost is linear in the graph's size.

A rule looks backwards from a node and returns values to use in place of its outputs. It removes
nothing: what it matched dies only if nobody else reads it, so an intermediate that is also an
output can never be fused away.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait

# Far more than any node needs. Rules that undo each other stop here, with a graph that still runs.
_REWRITES_PER_VALUE = 200
# A node that absorbs a chain, link by link, would otherwise copy ever more names.
_MOST_ORIGINS = 100


class Rewriter(GraphBuilder):
    """The builder that a rule adds its replacement with."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._uses = Counter(value for node in graph.nodes for value in node.operands)
        self._uses.update(graph.outputs.values())
        # Of nodes with several results, so that a wide Split need not be searched for a used one.
        self._uses_of_parts = Counter(
            {n: sum(self._uses[v] for v in n.outputs) for n in graph.nodes if len(n.outputs) > 1}
        )
        self._replacements: dict[Value, Value] = {}
        self._dead: set[Node] = set()

    def has_one_use(self, value: Value) -> bool:
        return self._uses[value] == 1

    def _note_stored(self, inputs: Sequence[Value | None]) -> None:
        """What rules make of the weights must not earn more."""

    def sweep(self, rules: Sequence["Rule"]) -> bool:
        """Whether anything was rewritten."""
        kept, by_operator = [], _RulesByOperator(rules)
        for original in self.graph.nodes:
            waiting = [original]
            allowed = _REWRITES_PER_VALUE * (len(original.inputs) + len(original.outputs))
            while waiting:
                node = waiting.pop()
                if not self._replacements.keys().isdisjoint(node.inputs):
                    node.inputs = [value and self._current(value) for value in node.inputs]
                if allowed and self._rewrite(node, by_operator[node.op]):
                    waiting += reversed(self.nodes)
                    allowed -= 1
                else:
                    kept.append(node)
        self.graph.nodes = [node for node in kept if node not in self._dead]
        self.graph.outputs = {name: self._current(v) for name, v in self.graph.outputs.items()}
        return bool(self._dead)

    def _rewrite(self, node: Node, rules: Sequence["Rule"]) -> bool:
        if not rules or node in self._dead or _stays(node):
            return False
        for rule in rules:
            self.nodes, self.origins = [], node.origins
            result = rule(self, node)
            if result is not None:
                self._replace(node, result if isinstance(result, list) else [result])
                return True
        return False

    def _replace(self, node: Node, values: list[Value]) -> None:
        added = set(self.nodes)
        for new_node in self.nodes:
            for value in new_node.operands:
                self._count(value, 1)
        for old, new in zip(node.outputs, values, strict=True):
            self._replacements[old] = new
            self._count(new, moved := self._uses[old])
            self._count(old, -moved)
            if new.producer in added:
                new.name = old.name
        absorbed = [name for dead in reversed(self._release(node)) for name in dead.origins]
        origins = tuple(dict.fromkeys(absorbed))[-_MOST_ORIGINS:]
        for new_node in added:
            new_node.origins = origins

    def _release(self, node: Node) -> list[Node]:
        """Mark `node` dead, with every node that only it kept alive, and return them."""
        released = [node]
        self._dead.add(node)
        for dead in released:
            for value in dead.operands:
                self._count(value, -1)
                producer = value.producer
                if producer and self._is_unused(producer):
                    self._dead.add(producer)
                    released.append(producer)
        return released

    def _is_unused(self, node: Node) -> bool:
        if node in self._dead or node.new_symbols:
            return False
        return not (self._uses_of_parts[node] if len(node.outputs) > 1 else self._uses[node.output])

    def _count(self, value: Value, uses: int) -> None:
        self._uses[value] += uses
        if value.producer and len(value.producer.outputs) > 1:
            self._uses_of_parts[value.producer] += uses

    def _current(self, value: Value) -> Value:
        while value in self._replacements:
            value = self._replacements[value]
        return value


def _stays(node: Node) -> bool:
    """Rules are for tensors made from tensors. Sizes downstream use the symbols that one binds."""
    return bool(node.new_symbols) or not node.operands or any(value.boxed for value in node.outputs)


Rule = Callable[[Rewriter, Node], Value | list[Value] | None]


@dataclass(frozen=True)
class _RuleOn:
    subjects: tuple[str | Trait, ...]
    rule: Rule

    def concerns(self, op: Operator) -> bool:
        return any(s == op.name if isinstance(s, str) else s in op.traits for s in self.subjects)

    def __call__(self, rewriter: Rewriter, node: Node) -> Value | list[Value] | None:
        return self.rule(rewriter, node) if self.concerns(node.op) else None


def on(*subjects: str | Trait) -> Callable[[Rule], Rule]:
    """Show a rule only the nodes whose operators have one of these names or traits."""
    return lambda rule: _RuleOn(subjects, rule)


class Rules(list[Rule]):
    """The rules of one module. They are tried in the order of their definitions."""

    def on(self, *subjects: str | Trait) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.append(on(*subjects)(rule))
            return self[-1]

        return add


class _RulesByOperator(dict[Operator, list[Rule]]):
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    def __missing__(self, op: Operator) -> list[Rule]:
        self[op] = [
            rule.rule if isinstance(rule, _RuleOn) else rule
            for rule in self._rules
            if not isinstance(rule, _RuleOn) or rule.concerns(op)
        ]
        return self[op]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> None:
    remove_dead_code(graph)
    if Rewriter(graph).sweep(rules):
        remove_dead_code(graph)


def remove_dead_code(graph: Graph) -> None:
    needed, kept = set(graph.outputs.values()), []
    for node in reversed(graph.nodes):
        if node.new_symbols or not needed.isdisjoint(node.outputs):
            needed.update(node.operands)
            kept.append(node)
    graph.nodes = kept[::-1]
