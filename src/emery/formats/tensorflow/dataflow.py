"""Schedule a graph's nodes, and convert TensorFlow 1's control flow into If and While.

In TensorFlow 1, a Switch routes a tensor to one of two branches, and a Merge forwards whichever
input arrives. A loop is a cycle through both, which tensors join by an Enter and leave by an Exit.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emery.base.dtypes import I32
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.checks import check_nesting
from emery.formats.tensorflow.graphs import (
    FunctionDefinition,
    Port,
    ScheduledBody,
    TfFunction,
    TfNode,
    sort_nodes,
)
from emery.formats.tensorflow.variable_writes import WriteAnalysis

_V1_CONTROL_FLOW = ("Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch")

# When a node runs: (predicate, 0 or 1) inside a branch, or (frame name, 0) inside a loop.
Condition = tuple[Port | str, int]


def is_op(node: TfNode, *op_types: str) -> bool:
    """Whether the node is one of `op_types`, or the Ref variant of one."""
    return node.op_type.removeprefix("Ref") in op_types


def schedule(definition: FunctionDefinition, writes: WriteAnalysis) -> ScheduledBody:
    """Return the nodes that a function needs, in execution order."""
    nodes = definition.reachable_nodes()
    effects = {node.name for node in nodes if any(writes.writes_of(definition.nodes, [node]))}
    scheduler = _Scheduler({node.name: node for node in nodes}, effects, definition.parameters)
    if any(is_op(node, *_V1_CONTROL_FLOW) for node in nodes):
        scheduler.functionalize(definition.results)
    return scheduler.body(definition._replace(nodes=scheduler.nodes), None)


@dataclass(eq=False)
class _Conditional:
    """Merges that share nodes, and so become one If. Each has its (false, true) inputs."""

    merges: dict[TfNode, tuple[Port, Port]]
    predicate: Port = field(init=False)  # The predicate input of one of its Switches.
    arguments: dict[Port, None] = field(default_factory=dict)
    control_inputs: dict[str, None] = field(default_factory=dict)
    inner: set[str] = field(default_factory=set)  # The nodes in its branches.

    @property
    def size(self) -> int:
        return len(self.merges) + len(self.arguments) + len(self.control_inputs) + len(self.inner)

    def absorb(self, other: "_Conditional") -> None:
        self.merges |= other.merges
        self.arguments |= other.arguments
        self.control_inputs |= other.control_inputs
        self.inner |= other.inner


class _Scheduler:
    """Orders and functionalizes a graph. `effects` names the nodes that write variables."""

    def __init__(
        self, nodes: dict[str, TfNode], effects: set[str], parameters: Sequence[Port]
    ) -> None:
        self.nodes, self._effects, self._parameters = nodes, effects, set(parameters)
        # The conditions under which each node runs.
        self._conditions: dict[str, frozenset[Condition]] = defaultdict(frozenset)
        self._predicates: dict[str, Port] = {}  # Of each Switch, except those of loops.

    def body(self, definition: FunctionDefinition, condition: Condition | None) -> ScheduledBody:
        """Schedule a function. A node that is only a control input is kept if it has effects."""
        reached = definition.reachable_nodes(
            lambda name: not condition or condition in self._conditions[name]
        )
        effects = [node.name for node in reached if node.name in self._effects]
        needed = set(definition._replace(effects=effects).reachable_nodes(lambda _: False))
        ordered = sort_nodes(reversed(reached), set(definition.parameters))
        nodes = [node for node in ordered if node in needed]
        return ScheduledBody(nodes, definition.parameters, definition.results, bool(effects))

    def functionalize(self, results: Sequence[Port]) -> None:
        """Replace the TensorFlow 1 loops and conditionals by While and If nodes."""
        loops = self._make_loops()
        merges = self._find_conditions()
        for name in list(self._effects):
            self._effects.update(loops[key] for key, _ in self._conditions[name] if key in loops)
        for port in results:
            if self._conditions_of(port):
                raise UnsupportedOperatorError(
                    f"{str(port)!r} exists only inside a branch or a loop"
                )
        consumed = {port for node in self.nodes.values() for port in node.inputs}.union(results)
        for conditional in self._group_merges(merges):
            self._make_if(conditional, consumed)
        for name in self._predicates:  # Inside its branch, a Switch only forwards its data.
            self.nodes[name] = replace(self.nodes[name], inputs=self.nodes[name].inputs[:1])

    def _add(self, op_type: str, name: str, inputs: Sequence[Port], *rest: Any) -> str:
        """Add a node, and return the unique name that it got."""
        while name in self.nodes:
            name += "'"
        self.nodes[name] = TfNode(op_type, name, tuple(inputs), *rest)
        return name

    def _subfunction(self, condition: Condition, *interface: Any) -> TfFunction:
        """Return the part of the graph that runs under `condition`, as a function."""
        return TfFunction(
            lambda: FunctionDefinition(self.nodes, *interface), lambda d: self.body(d, condition)
        )

    def _producer(self, port: Port) -> TfNode:
        return (
            TfNode("Placeholder", port.node) if port in self._parameters else self.nodes[port.node]
        )

    def _make_loops(self) -> dict[Port | str, str]:
        """Make a While node of each frame, and return their names by frame name."""
        frames: dict[str, list[TfNode]] = defaultdict(list)
        consumers: dict[Port, list[TfNode]] = defaultdict(list)
        for node in self.nodes.values():
            for port in node.inputs[: None if is_op(node, "Merge") else 1]:
                consumers[port].append(node)
            if is_op(node, "Enter"):
                frames[str(node.attributes.get("frame_name"))].append(node)
        loops: dict[Port | str, str] = {}
        for frame, enters in frames.items():
            with error_context(f"the loop {frame!r}"):
                loops[frame] = self._make_loop(frame, enters, consumers)
        return loops

    def _make_loop(
        self, frame: str, enters: list[TfNode], consumers: dict[Port, list[TfNode]]
    ) -> str:
        """Add a While with a loop variable for each Enter, and return the new node's name."""
        parameters, results, predicates = [], [], []
        exits: dict[TfNode, int] = {}  # The position of the variable that leaves by each Exit.
        for position, enter in enumerate(enters):
            parameter = result = Port(enter.name)
            for merge in (node for node in consumers[parameter] if is_op(node, "Merge")):
                for port in merge.inputs:
                    if is_op(next_iteration := self._producer(port), "NextIteration"):
                        self.nodes[merge.name] = TfNode("Identity", merge.name, (Port(enter.name),))
                        self.nodes[next_iteration.name] = replace(
                            next_iteration, op_type="Identity"
                        )
                        parameter, result = Port(merge.name), port
            for switch in (node for node in consumers[parameter] if is_op(node, "Switch")):
                if is_op(self._producer(switch.inputs[1]), "LoopCond"):
                    predicates.append(switch.inputs[1])
                    self.nodes[switch.name] = replace(switch, inputs=(parameter,))
                    exits |= {n: position for n in consumers[Port(switch.name)] if is_op(n, "Exit")}
            parameters.append(parameter)
            results.append(result)
        if not predicates:
            raise ModelError("it has no condition")
        parts = {
            "cond": self._subfunction((frame, 0), parameters, predicates[:1]),
            "body": self._subfunction((frame, 0), parameters, results),
        }
        control_inputs = tuple(name for enter in enters for name in enter.control_inputs)
        loop = self._add(
            "While", frame, [enter.inputs[0] for enter in enters], parts, control_inputs
        )
        for node, position in exits.items():
            self.nodes[node.name] = TfNode("Identity", node.name, (Port(loop, position),))
        return loop

    def _conditions_of(self, port: Port) -> frozenset[Condition]:
        if port in self._parameters:
            return frozenset()
        predicate = self._predicates.get(port.node)
        own = self._conditions[port.node]
        if predicate and port.number not in (0, 1):
            raise ModelError(f"the node {port.node!r} has no output {port.number}")
        return own | {(predicate, port.number)} if predicate else own

    def _find_conditions(self) -> list[TfNode]:
        """Compute every node's conditions, and return the Merges in topological order."""
        merges = []
        forwarded: dict[Port, Port] = {}  # The original source of each Identity.
        for node in sort_nodes(self.nodes.values(), self._parameters):
            inherited = list(map(self._conditions_of, node.inputs))
            if is_op(node, "Merge") and inherited:
                self._conditions[node.name] = inherited[0].intersection(*inherited)
                merges.append(node)
                continue
            if is_op(node, "Enter"):
                inherited.append(frozenset([(str(node.attributes.get("frame_name")), 0)]))
            elif is_op(node, "Switch") and len(node.inputs) == 2:
                self._predicates[node.name] = forwarded.get(node.inputs[1], node.inputs[1])
            elif node.op_type == "Identity" and node.inputs:
                forwarded[Port(node.name)] = forwarded.get(node.inputs[0], node.inputs[0])
            inherited += (self._conditions[name] for name in node.control_inputs)
            self._conditions[node.name] = frozenset().union(*inherited)
            check_nesting(len(self._conditions[node.name]), "branches and loops")
        return merges

    def _branch_inputs(self, merge: TfNode) -> tuple[Port | str, tuple[Port, Port]]:
        """Return the predicate that decides a Merge, and its inputs for false and for true."""
        common, inputs = self._conditions[merge.name], merge.inputs
        match [list(self._conditions_of(port) - common) for port in inputs]:
            case [[(first, side)], [(second, other)]] if first == second and side != other:
                return first, (inputs[side], inputs[other])
        raise UnsupportedOperatorError(
            f"{merge}: its inputs must be the two branches of one Switch"
        )

    def _group_merges(self, merges: list[TfNode]) -> list[_Conditional]:
        """Group the Merges that have the same predicate and share nodes in their branches."""
        owners: dict[tuple[Port | str, str], _Conditional] = {}
        absorbed: dict[_Conditional, _Conditional] = {}
        conditionals = []
        for merge in merges:
            if len(merge.inputs) == 1:
                self.nodes[merge.name] = replace(merge, op_type="Identity")
                continue
            predicate, sides = self._branch_inputs(merge)
            conditionals.append(conditional := _Conditional(merges={merge: sides}))
            worklist: list[Port | str] = [*sides, *merge.control_inputs]
            while worklist:
                item = worklist.pop()
                name = item.node if isinstance(item, Port) else item
                if owner := owners.get((predicate, name)):
                    while owner in absorbed:
                        owner = absorbed[owner]
                    if owner is not conditional:
                        conditional.predicate = owner.predicate
                        # Union by size, or a long branch would be copied many times.
                        smaller, conditional = sorted(
                            (owner, conditional), key=lambda each: each.size
                        )
                        conditional.absorb(smaller)
                        absorbed[smaller] = conditional
                elif self._predicates.get(name) == predicate and item not in self._parameters:
                    switch = self.nodes[name]
                    conditional.predicate = switch.inputs[1]
                    conditional.arguments[switch.inputs[0]] = None
                    conditional.control_inputs |= dict.fromkeys(switch.control_inputs)
                elif self._conditions[name] & {(predicate, 0), (predicate, 1)}:
                    owners[predicate, name] = conditional
                    conditional.inner.add(name)
                    worklist += [*self.nodes[name].inputs, *self.nodes[name].control_inputs]
                elif isinstance(item, Port):
                    conditional.arguments[item] = None
                else:
                    conditional.control_inputs[item] = None
        return [conditional for conditional in conditionals if conditional not in absorbed]

    def _make_if(self, conditional: _Conditional, consumed: set[Port]) -> None:
        first = next(iter(conditional.merges))
        predicate, _ = self._branch_inputs(first)
        arguments = list(conditional.arguments)
        control_inputs = [n for merge in conditional.merges for n in merge.control_inputs]

        def branch(side: int) -> TfFunction:
            effects = [
                name for name in control_inputs if (predicate, side) in self._conditions[name]
            ]
            results = [sides[side] for sides in conditional.merges.values()]
            return self._subfunction((predicate, side), arguments, results, effects)

        branches = {"else_branch": branch(0), "then_branch": branch(1)}
        inputs = [conditional.predicate, *arguments]
        name = self._add("If", first.name, inputs, branches, tuple(conditional.control_inputs))
        self._conditions[name] = self._conditions[first.name]
        if conditional.inner & self._effects:
            self._effects.add(name)
        for position, (merge, sides) in enumerate(conditional.merges.items()):
            results = [Port(name, position)]
            if Port(merge.name, 1) in consumed:  # Merge's `value_index` output.
                is_second = conditional.predicate
                if sides != merge.inputs:
                    is_second = Port(self._add("LogicalNot", merge.name, [is_second]))
                results.append(Port(self._add("Cast", merge.name, [is_second], {"DstT": I32})))
            self.nodes[merge.name] = TfNode("IdentityN", merge.name, tuple(results))
