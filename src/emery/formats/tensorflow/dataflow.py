"""Put a graph's nodes in order, and make TensorFlow 1's conditionals and loops into If and While.

There a Switch sends a tensor down one of two ways, and a Merge takes whichever input arrives.
A loop is a cycle through both, which tensors join by an Enter and leave by an Exit.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emery.base.dtypes import I32
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.refusals import check_nesting
from emery.formats.tensorflow.graphs import Body, Definition, Function, Node, Port, in_order
from emery.formats.tensorflow.writes import Writes

DATAFLOW = ("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch")

# A predicate and the way that it must go, or the name of a loop and zero.
Condition = tuple[Port | str, int]


def is_a(node: Node, *kinds: str) -> bool:
    return node.kind.removeprefix("Ref") in kinds


def schedule(definition: Definition, writes: Writes) -> Body:
    nodes = definition.reach()
    effects = {node.name for node in nodes if any(writes.by(definition.nodes, [node]))}
    graph = _Graph({node.name: node for node in nodes}, effects, definition.parameters)
    if any(is_a(node, *DATAFLOW) for node in nodes):
        graph.restructure(definition.results)
    return graph.body(definition._replace(nodes=graph.nodes), None)


@dataclass(eq=False)
class _Choice:
    """Merges that share work, and so become one If. Each pair has the false way's first."""

    merges: dict[Node, tuple[Port, Port]]
    predicate: Port = field(init=False)  # As one of its Switches reads it.
    arguments: dict[Port, None] = field(default_factory=dict)
    after: dict[str, None] = field(default_factory=dict)
    inner: set[str] = field(default_factory=set)

    @property
    def size(self) -> int:
        return len(self.merges) + len(self.arguments) + len(self.after) + len(self.inner)

    def absorb(self, other: "_Choice") -> None:
        self.merges |= other.merges
        self.arguments |= other.arguments
        self.after |= other.after
        self.inner |= other.inner


class _Graph:
    def __init__(self, nodes: dict[str, Node], effects: set[str], given: Sequence[Port]) -> None:
        self.nodes, self._effects, self._given = nodes, effects, set(given)
        # Those under which each node runs.
        self._conditions: dict[str, frozenset[Condition]] = defaultdict(frozenset)
        self._predicates: dict[str, Port] = {}  # Of each Switch that is not a loop's.

    def body(self, definition: Definition, condition: Condition | None) -> Body:
        """A node that only runs before another is left out, unless it has effects."""
        reached = definition.reach(
            lambda name: not condition or condition in self._conditions[name]
        )
        effects = [node.name for node in reached if node.name in self._effects]
        needed = set(definition._replace(effects=effects).reach(lambda _: False))
        ordered = in_order(reversed(reached), set(definition.parameters))
        nodes = [node for node in ordered if node in needed]
        return Body(nodes, definition.parameters, definition.results, bool(effects))

    def restructure(self, results: Sequence[Port]) -> None:
        loops = self._make_loops()
        merges = self._find_conditions()
        for name in list(self._effects):
            self._effects.update(loops[key] for key, _ in self._conditions[name] if key in loops)
        for port in results:
            if self._conditions_of(port):
                raise UnsupportedOperatorError(
                    f"{str(port)!r} exists only inside a branch or a loop"
                )
        read = {port for node in self.nodes.values() for port in node.inputs}.union(results)
        for choice in self._choices(merges):
            self._make_if(choice, read)
        for name in self._predicates:
            self.nodes[name] = replace(self.nodes[name], inputs=self.nodes[name].inputs[:1])

    def _add(self, kind: str, name: str, inputs: Sequence[Port], *rest: Any) -> str:
        while name in self.nodes:
            name += "'"
        self.nodes[name] = Node(kind, name, tuple(inputs), *rest)
        return name

    def _part(self, condition: Condition, *ends: Any) -> Function:
        return Function(lambda: Definition(self.nodes, *ends), lambda d: self.body(d, condition))

    def _producer(self, port: Port) -> Node:
        return Node("Placeholder", port.node) if port in self._given else self.nodes[port.node]

    def _make_loops(self) -> dict[Port | str, str]:
        """Returns the name of each frame's While."""
        frames: dict[str, list[Node]] = defaultdict(list)
        readers: dict[Port, list[Node]] = defaultdict(list)
        for node in self.nodes.values():
            for port in node.inputs[: None if is_a(node, "Merge") else 1]:
                readers[port].append(node)
            if is_a(node, "Enter"):
                frames[str(node.attributes.get("frame_name"))].append(node)
        loops: dict[Port | str, str] = {}
        for frame, enters in frames.items():
            with error_context(f"the loop {frame!r}"):
                loops[frame] = self._make_loop(frame, enters, readers)
        return loops

    def _make_loop(self, frame: str, enters: list[Node], readers: dict[Port, list[Node]]) -> str:
        parameters, results, exits, tests = [], [], dict[Node, int](), []
        for position, enter in enumerate(enters):
            parameter = result = Port(enter.name)
            for merge in (node for node in readers[parameter] if is_a(node, "Merge")):
                for port in merge.inputs:
                    if is_a(following := self._producer(port), "NextIteration"):
                        self.nodes[merge.name] = Node("Identity", merge.name, (Port(enter.name),))
                        self.nodes[following.name] = replace(following, kind="Identity")
                        parameter, result = Port(merge.name), port
            for switch in (node for node in readers[parameter] if is_a(node, "Switch")):
                if is_a(self._producer(switch.inputs[1]), "LoopCond"):
                    tests.append(switch.inputs[1])
                    self.nodes[switch.name] = replace(switch, inputs=(parameter,))
                    exits |= {n: position for n in readers[Port(switch.name)] if is_a(n, "Exit")}
            parameters.append(parameter)
            results.append(result)
        if not tests:
            raise ModelError("it has no condition")
        parts = {
            "cond": self._part((frame, 0), parameters, tests[:1]),
            "body": self._part((frame, 0), parameters, results),
        }
        after = tuple(name for enter in enters for name in enter.after)
        loop = self._add("While", frame, [enter.inputs[0] for enter in enters], parts, after)
        for node, position in exits.items():
            self.nodes[node.name] = Node("Identity", node.name, (Port(loop, position),))
        return loop

    def _conditions_of(self, port: Port) -> frozenset[Condition]:
        if port in self._given:
            return frozenset()
        predicate, own = self._predicates.get(port.node), self._conditions[port.node]
        if predicate and port.number not in (0, 1):
            raise ModelError(f"the node {port.node!r} has no output {port.number}")
        return own | {(predicate, port.number)} if predicate else own

    def _find_conditions(self) -> list[Node]:
        """Returns the Merges, each after those that it depends on."""
        merges, plain = [], dict[Port, Port]()
        for node in in_order(self.nodes.values(), self._given):
            ways = list(map(self._conditions_of, node.inputs))
            if is_a(node, "Merge") and ways:
                self._conditions[node.name] = ways[0].intersection(*ways)
                merges.append(node)
                continue
            if is_a(node, "Enter"):
                ways.append(frozenset([(str(node.attributes.get("frame_name")), 0)]))
            elif is_a(node, "Switch") and len(node.inputs) == 2:
                self._predicates[node.name] = plain.get(node.inputs[1], node.inputs[1])
            elif node.kind == "Identity" and node.inputs:
                plain[Port(node.name)] = plain.get(node.inputs[0], node.inputs[0])
            ways += (self._conditions[name] for name in node.after)
            self._conditions[node.name] = frozenset().union(*ways)
            check_nesting(len(self._conditions[node.name]), "branches and loops")
        return merges

    def _ways(self, merge: Node) -> tuple[Port | str, tuple[Port, Port]]:
        """The predicate that decides it, and its inputs for false and for true."""
        common, inputs = self._conditions[merge.name], merge.inputs
        match [list(self._conditions_of(port) - common) for port in inputs]:
            case [[(first, way)], [(second, other)]] if first == second and way != other:
                return first, (inputs[way], inputs[other])
        raise UnsupportedOperatorError(f"{merge}: its inputs must be the two ways of one Switch")

    def _choices(self, merges: list[Node]) -> list[_Choice]:
        owners: dict[tuple[Port | str, str], _Choice] = {}
        absorbed: dict[_Choice, _Choice] = {}
        choices = []
        for merge in merges:
            if len(merge.inputs) == 1:
                self.nodes[merge.name] = replace(merge, kind="Identity")
                continue
            predicate, ways = self._ways(merge)
            choices.append(choice := _Choice(merges={merge: ways}))
            waiting: list[Port | str] = [*ways, *merge.after]
            while waiting:
                item = waiting.pop()
                name = item.node if isinstance(item, Port) else item
                if owner := owners.get((predicate, name)):
                    while owner in absorbed:
                        owner = absorbed[owner]
                    if owner is not choice:
                        choice.predicate = owner.predicate
                        # The larger takes in the smaller, or a long branch is copied many times.
                        smaller, choice = sorted((owner, choice), key=lambda each: each.size)
                        choice.absorb(smaller)
                        absorbed[smaller] = choice
                elif self._predicates.get(name) == predicate and item not in self._given:
                    switch = self.nodes[name]
                    choice.predicate, choice.arguments[switch.inputs[0]] = switch.inputs[1], None
                    choice.after |= dict.fromkeys(switch.after)
                elif self._conditions[name] & {(predicate, 0), (predicate, 1)}:
                    owners[predicate, name] = choice
                    choice.inner.add(name)
                    waiting += [*self.nodes[name].inputs, *self.nodes[name].after]
                elif isinstance(item, Port):
                    choice.arguments[item] = None
                else:
                    choice.after[item] = None
        return [choice for choice in choices if choice not in absorbed]

    def _make_if(self, choice: _Choice, read: set[Port]) -> None:
        first = next(iter(choice.merges))
        predicate, _ = self._ways(first)
        arguments = list(choice.arguments)
        last = [n for merge in choice.merges for n in merge.after]

        def branch(way: int) -> Function:
            effects = [name for name in last if (predicate, way) in self._conditions[name]]
            results = [ways[way] for ways in choice.merges.values()]
            return self._part((predicate, way), arguments, results, effects)

        branches = {"else_branch": branch(0), "then_branch": branch(1)}
        inputs = [choice.predicate, *arguments]
        name = self._add("If", first.name, inputs, branches, tuple(choice.after))
        self._conditions[name] = self._conditions[first.name]
        if choice.inner & self._effects:
            self._effects.add(name)
        for position, (merge, ways) in enumerate(choice.merges.items()):
            results = [Port(name, position)]
            if Port(merge.name, 1) in read:  # The number of the input that arrived.
                is_second = choice.predicate
                if ways != merge.inputs:
                    is_second = Port(self._add("LogicalNot", merge.name, [is_second]))
                results.append(Port(self._add("Cast", merge.name, [is_second], {"DstT": I32})))
            self.nodes[merge.name] = Node("IdentityN", merge.name, tuple(results))
