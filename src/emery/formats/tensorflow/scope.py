"""Convert the nodes of a graph or a function into the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emery.base.dtypes import BOOL
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.refusals import check_inlined, check_nesting, missing_operators
from emery.formats.tensorflow.graphs import PASSING, Body, Function, Node, Port
from emery.formats.tensorflow.items import Call, Handle, Item, TensorList
from emery.formats.tensorflow.loops import Loop, Roles, as_tensor
from emery.formats.tensorflow.operators import CONVERTERS, convert
from emery.formats.tensorflow.writes import VARIABLES, variable_name
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.types import is_deferred
from emery.ops.control import defer
from emery.ops.terms import Term


class MissingOperator(Exception):
    """Only a node that is converted counts: a branch that is never taken may hold anything."""


@dataclass(frozen=True)
class Scope:
    """`state` holds the variables that change. `stored` gives the others, or None."""

    builder: GraphBuilder
    stored: Callable[[str], np.ndarray | None]
    state: dict[str, Value] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    depth: int = 0

    def run(self, body: Body, arguments: Sequence[Item]) -> list[Item]:
        check_nesting(self.depth, "functions call themselves, or")
        if len(arguments) != len(body.parameters):
            raise ModelError(
                f"its function takes {len(body.parameters)} inputs, not {len(arguments)}"
            )
        items, origins = dict(zip(body.parameters, arguments, strict=True)), self.builder.origins
        for position, node in enumerate(body.nodes):
            check_inlined(next(self.builder.graph.serial_numbers))
            self.builder.origins = (*self.callers, node.name)
            operands = [_item(items, port) for port in node.inputs]
            if node.kind not in PASSING and any(map(_has_unknown_rank, operands)):
                items |= self._deferred(body._replace(nodes=body.nodes[position:]), items)
                break
            with error_context(node):
                results = CONTROL.get(node.kind, Scope._plain)(self, node, operands)
            for number, item in enumerate(results):
                items.setdefault(port := Port(node.name, number), item)
                if isinstance(item, Value) and self.builder.is_unnamed(item):
                    item.name = str(port)
        self.builder.origins = origins
        return [_item(items, port) for port in body.results]

    def tensor(self, item: Item) -> Value:
        item = self._dereferenced(item)
        if not isinstance(item, Value):
            raise UnsupportedOperatorError("it needs a tensor, not a list, a handle or a spectrum")
        return item

    def _dereferenced(self, item: Item) -> Item:
        return self._value_of(item) if isinstance(item, Handle) and item.is_reference else item

    def _inner(self, builder: GraphBuilder, state: dict[str, Value]) -> Scope:
        return Scope(builder, self.stored, state, self.builder.origins, self.depth + 1)

    def _deferred(self, rest: Body, items: dict[Port, Item]) -> dict[Port, Item]:
        """The nodes from one that reads a tensor of unknown rank are converted when that exists."""
        read = {port: items[port] for node in rest.nodes for port in node.inputs if port in items}
        tensors = {port: item for port, item in read.items() if isinstance(item, Value)}
        handles = {port: item for port, item in read.items() if isinstance(item, Handle)}
        if rest.has_effects or len(tensors) + len(handles) < len(read):
            raise UnsupportedOperatorError(
                f"{rest.nodes[0]}: beside lists and variables that change, it needs to know the "
                "ranks of its inputs; state the model's with `inputs`"
            )
        wanted = [port for port in dict.fromkeys(rest.results) if port not in items]
        body, names = Body(rest.nodes, [*handles, *tensors], wanted, False), list(self.state)
        later = replace(self, state={})

        def convert_rest(builder: GraphBuilder, values: Sequence[Value]) -> list[Value]:
            state = dict(zip(names, values[len(tensors) :], strict=True))
            scope = replace(later, builder=builder, state=state)
            arguments: list[Item] = [*handles.values(), *values[: len(tensors)]]
            try:
                return list(map(scope.tensor, scope.run(body, arguments)))
            except MissingOperator:
                raise unsupported(body) from None

        if any(not _is_supported(node) for node in rest.nodes):
            raise MissingOperator
        arguments = [*tensors.values(), *self.state.values()]
        return dict(
            zip(wanted, defer(self.builder, convert_rest, arguments, len(wanted)), strict=True)
        )

    def _plain(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        if node.kind not in CONVERTERS:
            raise MissingOperator
        return convert(self.builder, node, list(map(self._dereferenced, operands)))

    def _pass_on(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        items = [x if node.kind.startswith("Ref") else self._dereferenced(x) for x in operands]
        return items * 2 if node.kind.endswith("Switch") else items

    def _unfed(self, node: Node, _: Sequence[Item]) -> list[Item]:
        raise ModelError("it has no value, and is not one of the model's inputs")

    def _call(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        return self._inner(self.builder, self.state).run(_body(node, "f"), operands)

    def _threading(self, body: Body, names: Sequence[str]) -> Call:
        """The values of the variables `names` follow the arguments, and the results."""
        outer = self._inner(self.builder, self.state)

        def call(builder: GraphBuilder, items: Sequence[Any]) -> list[Item]:
            count = len(items) - len(names)
            state = outer.state | dict(zip(names, items[count:], strict=True))
            results = replace(outer, builder=builder, state=state).run(body, items[:count])
            if state.keys() != outer.state.keys():
                raise UnsupportedOperatorError("it writes a variable that has no value before it")
            return [*results, *(state[name] for name in names)]

        return call

    def _changing(self, *bodies: Body) -> dict[str, Value]:
        return dict(self.state) if any(body.has_effects for body in bodies) else {}

    def _unthreaded(self, results: list[Item], names: Sequence[str]) -> list[Item]:
        count = len(results) - len(names)
        self.state.update(zip(names, map(self.tensor, results[count:]), strict=True))
        return results[:count]

    def _choose(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        chooser, *arguments = operands
        choice = Term(self.builder, self.tensor(chooser))
        if node.kind.endswith("If"):
            bodies = [_body(node, "else_branch"), _body(node, "then_branch")]
        else:
            bodies = [function.body for function in node.functions]
        changing, lists = self._changing(*bodies), {}
        calls = [self._threading(body, list(changing)) for body in bodies]

        def among(builder: GraphBuilder, first: int, last: int) -> list[Value]:
            if first == last:
                items = list(
                    map(self._dereferenced, calls[first](builder, [*arguments, *changing.values()]))
                )
                lists.update({n: x.grows for n, x in enumerate(items) if isinstance(x, TensorList)})
                return [as_tensor(builder, item) for item in items]
            middle, number = (first + last) // 2, Term(builder, choice.value)
            # A Case takes its last branch for any number out of range.
            is_later = (
                _truth(number) if node.kind.endswith("If") else (number > middle) | (number < 0)
            )
            branches = {
                "then_branch": lambda inner, _: among(inner, middle + 1, last),
                "else_branch": lambda inner, _: among(inner, first, middle),
            }
            return builder.apply("If", [is_later.value], branches)

        if not bodies:
            raise ModelError("it has no branches")
        values = enumerate(among(self.builder, 0, len(bodies) - 1))
        results: list[Item] = [
            TensorList.of(self.builder, x, lists[n]) if n in lists else x for n, x in values
        ]
        return self._unthreaded(results, list(changing))

    def _while(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        test, step = _body(node, "cond"), _body(node, "body")
        if test.has_effects:
            raise UnsupportedOperatorError("its condition writes a variable")
        changing = self._changing(step)
        tested, once = (self._threading(body, list(changing)) for body in (test, step))

        def holds(builder: GraphBuilder, items: Sequence[Item]) -> list[Item]:
            return [_truth(Term(builder, self.tensor(tested(builder, items)[0]))).value]

        roles = Roles(test, step)
        initial = [
            x if at in roles.unchanged else self._dereferenced(x) for at, x in enumerate(operands)
        ]
        loop = Loop(holds, once, [*initial, *changing.values()], roles)
        return self._unthreaded(loop.run(self.builder), list(changing))

    def _handle(self, node: Node, _: Sequence[Item]) -> list[Item]:
        return [Handle(variable_name(node), node.kind != "VarHandleOp")]

    def _value_of(self, handle: Item) -> Value:
        name = _variable(handle)
        if name in self.state:
            return self.state[name]
        if (array := self.stored(name)) is None:
            raise ModelError(
                f"the variable {name!r} has no value; freeze the graph, or load its SavedModel"
            )
        return self.builder.constant(array, name=name)

    def _read(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        value = self._value_of(operands[0])
        if node.kind == "ReadVariableOp":
            return [value]
        gather = replace(node, kind=node.kind.removeprefix("Resource"))
        return self._plain(gather, [value, *operands[1:]])

    def _assign(self, node: Node, operands: Sequence[Item]) -> list[Item]:
        handle, given = operands
        value = self.tensor(given)
        change = node.kind.removeprefix("Assign").removesuffix("VariableOp")
        name = _variable(handle)
        if name not in self.state and self.stored(name) is not None:
            raise UnsupportedOperatorError(f"it writes {name!r}, which the signature leaves alone")
        self.state[name] = (
            self.builder.op(change, self._value_of(handle), value) if change else value
        )
        return [handle]


def _item(items: dict[Port, Item], port: Port) -> Item:
    if port not in items:
        raise ModelError(f"the node {port.node!r} has no output {port.number}")
    return items[port]


def _has_unknown_rank(item: Item) -> bool:
    return isinstance(item, Value) and is_deferred(item.boxed)


def _body(node: Node, attribute: str) -> Body:
    if not isinstance(function := node.attributes.get(attribute), Function):
        raise ModelError(f"the attribute {attribute!r} must name a function")
    return function.body


def _variable(handle: Item) -> str:
    if not isinstance(handle, Handle):
        raise ModelError("its first input is not a variable")
    return handle.variable


def _truth(x: Term) -> Term:
    """A scalar holds unless it is zero, and any other tensor unless it is empty."""
    return x.op("Size") > 0 if x.value.rank else x.cast(BOOL)


def _is_supported(node: Node) -> bool:
    return node.kind in CONVERTERS or node.kind in CONTROL


def unsupported(body: Body) -> UnsupportedOperatorError:
    missing: dict[str, list[str]] = {}
    bodies, seen = [body], set()
    for node in (node for each in bodies for node in each.nodes):
        if not _is_supported(node):
            missing.setdefault(repr(node.kind), []).append(node.name)
        bodies += (function.body for function in node.functions if function not in seen)
        seen.update(node.functions)
    return missing_operators(missing)


CONTROL: dict[str, Callable[[Scope, Node, Sequence[Item]], list[Item]]] = {
    **dict.fromkeys((*PASSING, "IdentityN", "PlaceholderWithDefault"), Scope._pass_on),
    "Placeholder": Scope._unfed,
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), Scope._call),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), Scope._choose),
    **dict.fromkeys(("While", "StatelessWhile"), Scope._while),
    **dict.fromkeys(VARIABLES, Scope._handle),
    **dict.fromkeys(("ReadVariableOp", "ResourceGather", "ResourceGatherNd"), Scope._read),
    **{
        f"Assign{how}{end}": Scope._assign
        for how in ("", "Add", "Sub")
        for end in ("", "VariableOp")
    },
}
