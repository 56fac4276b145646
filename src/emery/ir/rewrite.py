"""Apply rewrite rules to a graph, in one sweep whose cost is linear in the graph's size.

A rule inspects a node and its producers, and returns values to use in place of the node's outputs,
or None. It removes nothing: a matched node dies only if it has no other consumer, so an
intermediate value that is also a graph output can never be fused away. If a rule returns None, any
nodes that it has added are discarded.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from emery.base import host, tuning
from emery.base.large_arrays import off_the_heap
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Operator, Trait
from emery.ir.symbols import symbols_in_node, symbols_in_results

# A node and its replacements may be rewritten this many times for each of its inputs and outputs.
# That is far more than any needs. Rules that undo each other stop here, and the graph still runs.
_MAX_REWRITES_PER_VALUE = 200
# A node that absorbs a chain, link by link, would otherwise copy ever more names.
_MAX_ORIGINS = 100


class Rewriter(GraphBuilder):
    """The builder that rules add their replacement nodes with. It also tracks use counts."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._uses = Counter(chain.from_iterable([node.inputs for node in graph.nodes]))
        self._uses.update(graph.outputs.values())
        # Totals for nodes with several outputs, to avoid searching a wide Split for a use.
        self._uses_by_node = Counter(
            {n: sum(self._uses[v] for v in n.outputs) for n in graph.nodes if len(n.outputs) > 1}
        )
        self._replacements: dict[Value, Value] = {}
        self._dead: set[Node] = set()

    def has_one_use(self, value: Value) -> bool:
        """Whether the value is used exactly once, as an operand or as a graph output."""
        return self._uses[value] == 1

    def constant(self, elements: Any, dtype: np.dtype | None = None, name: str = "") -> Value:
        value = super().constant(off_the_heap(np.asarray(elements, dtype)), name=name)
        value.is_derived = True
        return value

    def _budget_for_weights(self, inputs: Sequence[Value | None]) -> None:
        """Do nothing: constants that rules derive from weights must not raise the budget."""

    def sweep(self, rules: Sequence["Rule"]) -> bool:
        """Rewrite each node and then its replacements, and return whether anything changed."""
        by_operator = _RulesByOperator(rules)
        kept = []
        for original in self.graph.nodes:
            worklist = [original]
            rewrites_left = _MAX_REWRITES_PER_VALUE * (len(original.inputs) + len(original.outputs))
            while worklist:
                node = worklist.pop()
                if not self._replacements.keys().isdisjoint(node.inputs):
                    node.inputs = [value and self._resolve(value) for value in node.inputs]
                candidates = by_operator[node.op]
                if candidates and rewrites_left and self._rewrite(node, candidates):
                    worklist += reversed(self.nodes)
                    rewrites_left -= 1
                else:
                    kept.append(node)
        self.graph.nodes = [node for node in kept if node not in self._dead]
        self.graph.outputs = {name: self._resolve(v) for name, v in self.graph.outputs.items()}
        return bool(self._dead)

    def _rewrite(self, node: Node, rules: Sequence["Rule"]) -> bool:
        """Apply the first rule that matches, if any, and leave its new nodes in `self.nodes`."""
        if node in self._dead or _is_pinned(node):
            return False
        self.origins = node.origins
        for rule in rules:
            self.nodes = []
            result = rule(self, node)
            if result is not None:
                self._replace(node, result if isinstance(result, list) else [result])
                return True
        return False

    def _replace(self, node: Node, values: list[Value]) -> None:
        """Redirect the node's uses to `values`. New nodes inherit the origins of dead ones."""
        added = set(self.nodes)
        for new_node in self.nodes:
            for value in new_node.operands:
                self._add_uses(value, 1)
        for old, new in zip(node.outputs, values, strict=True):
            self._replacements[old] = new
            use_count = self._uses[old]
            self._add_uses(new, use_count)
            self._add_uses(old, -use_count)
            if new.producer in added:
                new.name = old.name
        absorbed = [name for dead in reversed(self._release(node)) for name in dead.origins]
        origins = tuple(dict.fromkeys(absorbed))[-_MAX_ORIGINS:]
        for new_node in added:
            new_node.origins = origins

    def _release(self, node: Node) -> list[Node]:
        """Mark `node` dead, with every node that only it kept alive, and return them."""
        released = [node]
        self._dead.add(node)
        for dead in released:  # The list grows during the loop.
            for value in dead.operands:
                self._add_uses(value, -1)
                producer = value.producer
                if not producer and value.known is not None:
                    self._release_constant(value, value.known)
                if producer and self._is_unused(producer):
                    self._dead.add(producer)
                    released.append(producer)
        return released

    def _release_constant(self, value: Value, elements: np.ndarray) -> None:
        """Give back the memory of weights that a rule may have read and replaced.

        The dead nodes that refer to them live as long as the graph does.
        """
        if elements.nbytes >= tuning.MALLOC_MAPPING_BYTES[0]:
            host.release_pages(elements)
            if value.is_derived and not self._uses[value]:
                value.known = None

    def _is_unused(self, node: Node) -> bool:
        # Only `remove_dead_code` knows whether a symbol is in use.
        if node in self._dead or node.new_symbols or Trait.SIDE_EFFECT in node.op.traits:
            return False
        return not (self._uses_by_node[node] if len(node.outputs) > 1 else self._uses[node.output])

    def _add_uses(self, value: Value, uses: int) -> None:
        self._uses[value] = self._uses.get(value, 0) + uses  # Faster than the Counter's default.
        if value.producer and len(value.producer.outputs) > 1:
            self._uses_by_node[value.producer] += uses

    def _resolve(self, value: Value) -> Value:
        """Follow replacements to the value that now stands for `value`."""
        while value in self._replacements:
            value = self._replacements[value]
        return value


def _is_pinned(node: Node) -> bool:
    """Whether rules must leave a node alone.

    Rules compute tensors from tensors, so they skip nodes with no operands or with boxed results. A
    node that binds new symbols stays because sizes downstream use them.
    """
    for value in node.outputs:
        if value.boxed:
            return True
    return bool(node.new_symbols) or not any(node.inputs)


Rule = Callable[[Rewriter, Node], Value | list[Value] | None]


class _FilteredRule:
    """A rule that applies only to operators with one of the given names or traits."""

    def __init__(self, selectors: tuple[str | Trait, ...], rule: Rule) -> None:
        self.rule = rule
        self._names = {item for item in selectors if isinstance(item, str)}
        self._traits = [item for item in selectors if isinstance(item, Trait)]

    def applies_to(self, op: Operator) -> bool:
        return op.name in self._names or any(map(op.traits.__contains__, self._traits))

    def __call__(self, rewriter: Rewriter, node: Node) -> Value | list[Value] | None:
        return self.rule(rewriter, node) if self.applies_to(node.op) else None


def on(*selectors: str | Trait) -> Callable[[Rule], Rule]:
    """Restrict a rule to the nodes whose operators have one of these names or traits."""
    return lambda rule: _FilteredRule(selectors, rule)


class Rules(list[Rule]):
    """The rules of one module. They are tried in the order of their definitions."""

    def on(self, *selectors: str | Trait) -> Callable[[Rule], Rule]:
        """Add a rule for the operators that have one of these names or traits."""

        def add(rule: Rule) -> Rule:
            self.append(on(*selectors)(rule))
            return self[-1]

        return add


class _RulesByOperator(dict[Operator, list[Rule]]):
    """A cache of the rules that apply to each operator."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    def __missing__(self, op: Operator) -> list[Rule]:
        self[op] = [
            rule.rule if isinstance(rule, _FilteredRule) else rule
            for rule in self._rules
            if not isinstance(rule, _FilteredRule) or rule.applies_to(op)
        ]
        return self[op]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> None:
    """Apply the rules to the graph in one sweep, and remove dead code."""
    remove_dead_code(graph)
    if Rewriter(graph).sweep(rules):
        remove_dead_code(graph)


def remove_dead_code(graph: Graph) -> None:
    """Remove the nodes that no output depends on, except those with side effects.

    A node stays for as long as a symbol that it binds is in use. A requirement is a use: where
    `a == n` and `n == b` are checked, a rule may have relied on `a == b`.
    """
    live: set[Value | None] = set(graph.outputs.values())
    kept: list[Node] = []
    live_symbols: set[str] | None = None  # Few graphs need them, so the search is put off.
    searched = 0
    for node in reversed(graph.nodes):
        is_live = not live.isdisjoint(node.outputs) or Trait.SIDE_EFFECT in node.op.traits
        if not is_live and node.new_symbols:
            if live_symbols is None:
                live_symbols = symbols_in_results(graph)
            live_symbols.update(*map(symbols_in_node, kept[searched:]))
            is_live, searched = not live_symbols.isdisjoint(node.new_symbols), len(kept)
        if is_live:
            live.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]
