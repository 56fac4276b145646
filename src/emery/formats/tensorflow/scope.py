"""Convert the nodes of a graph or a function into the IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from emery.base.dtypes import BOOL
from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.base.types import is_deferred
from emery.formats.checks import check_inlined_nodes, check_nesting, unsupported_operators_error
from emery.formats.tensorflow.graphs import FORWARDING_OPS, Port, ScheduledBody, TfFunction, TfNode
from emery.formats.tensorflow.loops import (
    LoopConverter,
    LoopVariableRoles,
    as_tensor,
    written_lists,
)
from emery.formats.tensorflow.operators import CONVERTERS, convert
from emery.formats.tensorflow.values import BuildBody, ResourceHandle, TensorList, TfValue
from emery.formats.tensorflow.variable_writes import VARIABLE_OPS, variable_name
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.control_flow import defer_subgraph
from emery.ops.terms import Term


class UnsupportedNode(Exception):
    """Conversion reached an unsupported op.

    Ops are not checked beforehand, since a branch that is never taken may contain any op.
    """


@dataclass(frozen=True)
class TensorflowScope:
    """Converts the body of a graph or function.

    `state` has the current values of the mutable variables. `initial_value` returns the value of
    any other variable, or None if it has none.
    """

    builder: GraphBuilder
    initial_value: Callable[[str], np.ndarray | None]
    state: dict[str, Value] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    depth: int = 0

    def run(self, body: ScheduledBody, arguments: Sequence[TfValue]) -> list[TfValue]:
        """Convert `body` with these arguments, and return its results."""
        check_nesting(self.depth, "functions call themselves, or")
        if len(arguments) != len(body.parameters):
            raise ModelError(
                f"its function takes {len(body.parameters)} inputs, not {len(arguments)}"
            )
        items = dict(zip(body.parameters, arguments, strict=True))
        origins = self.builder.origins
        for position, node in enumerate(body.nodes):
            check_inlined_nodes(next(self.builder.graph.serial_numbers))
            self.builder.origins = (*self.callers, node.name)
            operands = [_lookup(items, port) for port in node.inputs]
            if node.op_type not in FORWARDING_OPS and any(map(_has_unknown_rank, operands)):
                items |= self._defer(body._replace(nodes=body.nodes[position:]), items)
                break
            with error_context(node):
                converter = SCOPE_CONVERTERS.get(node.op_type, TensorflowScope._convert_op)
                results = converter(self, node, operands)
            for number, item in enumerate(results):
                items.setdefault(port := Port(node.name, number), item)
                if isinstance(item, Value) and self.builder.is_unnamed(item):
                    item.name = str(port)
        self.builder.origins = origins
        return [_lookup(items, port) for port in body.results]

    def tensor(self, item: TfValue) -> Value:
        """Return `item` as a tensor, reading it if it is a reference variable."""
        item = self._dereference(item)
        if not isinstance(item, Value):
            raise UnsupportedOperatorError(
                "it needs a tensor, not a TensorList, a handle or a complex tensor"
            )
        return item

    def _dereference(self, item: TfValue) -> TfValue:
        return (
            self._variable_value(item)
            if isinstance(item, ResourceHandle) and item.is_reference
            else item
        )

    def _inner_scope(self, builder: GraphBuilder, state: dict[str, Value]) -> TensorflowScope:
        return TensorflowScope(
            builder, self.initial_value, state, self.builder.origins, self.depth + 1
        )

    def _defer(self, rest: ScheduledBody, items: dict[Port, TfValue]) -> dict[Port, TfValue]:
        """Defer `rest`, whose first node consumes a tensor of unknown rank, to run time."""
        consumed = {
            port: items[port] for node in rest.nodes for port in node.inputs if port in items
        }
        tensors = {port: item for port, item in consumed.items() if isinstance(item, Value)}
        handles = {
            port: item for port, item in consumed.items() if isinstance(item, ResourceHandle)
        }
        if rest.has_effects or len(tensors) + len(handles) < len(consumed):
            raise UnsupportedOperatorError(
                f"{rest.nodes[0]}: in a model with TensorLists or mutable variables, the ranks of "
                "its inputs must be known; give the model's input shapes with `inputs`"
            )
        outputs = [port for port in dict.fromkeys(rest.results) if port not in items]
        body = ScheduledBody(rest.nodes, [*handles, *tensors], outputs, False)
        names = list(self.state)
        deferred_scope = replace(self, state={})

        def convert_rest(builder: GraphBuilder, values: Sequence[Value]) -> list[Value]:
            state = dict(zip(names, values[len(tensors) :], strict=True))
            scope = replace(deferred_scope, builder=builder, state=state)
            arguments: list[TfValue] = [*handles.values(), *values[: len(tensors)]]
            try:
                return list(map(scope.tensor, scope.run(body, arguments)))
            except UnsupportedNode:
                raise unsupported_error(body) from None

        if any(not _is_supported(node) for node in rest.nodes):
            raise UnsupportedNode
        arguments = [*tensors.values(), *self.state.values()]
        results = defer_subgraph(self.builder, convert_rest, arguments, len(outputs))
        return dict(zip(outputs, results, strict=True))

    def _convert_op(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        if node.op_type not in CONVERTERS:
            raise UnsupportedNode
        return convert(self.builder, node, list(map(self._dereference, operands)))

    def _forward(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        """Forward the inputs. A Switch forwards its one to both of its outputs."""
        items = [x if node.op_type.startswith("Ref") else self._dereference(x) for x in operands]
        return items * 2 if node.op_type.endswith("Switch") else items

    def _unfed_placeholder(self, node: TfNode, _: Sequence[TfValue]) -> list[TfValue]:
        raise ModelError("it has no value, and is not one of the model's inputs")

    def _call(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        return self._inner_scope(self.builder, self.state).run(_function_body(node, "f"), operands)

    def _thread_state(self, body: ScheduledBody, names: Sequence[str]) -> BuildBody:
        """Wrap `body` so that the variables `names` are extra arguments and extra results."""
        outer = self._inner_scope(self.builder, self.state)

        def call(builder: GraphBuilder, items: Sequence[Any]) -> list[TfValue]:
            count = len(items) - len(names)
            state = outer.state | dict(zip(names, items[count:], strict=True))
            results = replace(outer, builder=builder, state=state).run(body, items[:count])
            if state.keys() != outer.state.keys():
                raise UnsupportedOperatorError("it writes a variable that has no value before it")
            return [*results, *(state[name] for name in names)]

        return call

    def _mutable_state(self, *bodies: ScheduledBody) -> dict[str, Value]:
        """Return the variables to thread through `bodies`: all, or none if they write none."""
        return dict(self.state) if any(body.has_effects for body in bodies) else {}

    def _unthread_state(self, results: list[TfValue], names: Sequence[str]) -> list[TfValue]:
        """Move the trailing results into the variables `names`, and return the other results."""
        count = len(results) - len(names)
        self.state.update(zip(names, map(self.tensor, results[count:]), strict=True))
        return results[:count]

    def _conditional(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        """Convert If or Case. A Case becomes a binary search of If nodes."""
        selector, *arguments = operands
        selected = Term(self.builder, self.tensor(selector))
        if node.op_type.endswith("If"):
            bodies = [_function_body(node, "else_branch"), _function_body(node, "then_branch")]
        else:
            bodies = [function.body for function in node.functions]
        mutable = self._mutable_state(*bodies)
        lists: dict[int, bool] = {}  # The results that are lists, and whether each is dynamic.
        # The branches return only their writes to these, so that the lists are not copied.
        written = written_lists(bodies, arguments)
        calls = [self._thread_state(body, list(mutable)) for body in bodies]

        def build_branches(builder: GraphBuilder, first: int, last: int) -> list[Value]:
            if first == last:
                items = calls[first](builder, [*arguments, *mutable.values()])
                tensors = []
                for n, item in enumerate(map(self._dereference, items)):
                    if isinstance(item, TensorList):
                        lists[n] = lists.get(n, False) or item.is_dynamic
                    if isinstance(item, TensorList) and n in written:
                        tensors += item.writes_since(builder, written[n])
                    else:
                        tensors.append(as_tensor(builder, item))
                return tensors
            middle, index = (first + last) // 2, Term(builder, selected.value)
            # A Case takes its last branch for any index out of range.
            in_upper_half = (
                _to_bool(index) if node.op_type.endswith("If") else (index > middle) | (index < 0)
            )
            branches = {
                "then_branch": lambda inner, _: build_branches(inner, middle + 1, last),
                "else_branch": lambda inner, _: build_branches(inner, first, middle),
            }
            return builder.apply("If", [in_upper_half.value], branches)

        if not bodies:
            raise ModelError("it has no branches")
        values = iter(build_branches(self.builder, 0, len(bodies) - 1))
        results: list[TfValue] = []
        for n, x in enumerate(values):
            if n in written:
                results.append(replace(written[n].with_write(x, next(values)), is_dynamic=lists[n]))
            else:
                results.append(
                    TensorList.from_tensor(self.builder, x, lists[n]) if n in lists else x
                )
        return self._unthread_state(results, list(mutable))

    def _while(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        cond, loop_body = _function_body(node, "cond"), _function_body(node, "body")
        if cond.has_effects:
            raise UnsupportedOperatorError("its condition writes a variable")
        mutable = self._mutable_state(loop_body)
        build_cond, build_body = (
            self._thread_state(body, list(mutable)) for body in (cond, loop_body)
        )

        def condition(builder: GraphBuilder, items: Sequence[TfValue]) -> list[TfValue]:
            return [_to_bool(Term(builder, self.tensor(build_cond(builder, items)[0]))).value]

        roles = LoopVariableRoles(cond, loop_body)
        initial = [
            x if i in roles.invariant else self._dereference(x) for i, x in enumerate(operands)
        ]
        loop = LoopConverter(condition, build_body, [*initial, *mutable.values()], roles)
        return self._unthread_state(loop.convert(self.builder), list(mutable))

    def _variable_handle(self, node: TfNode, _: Sequence[TfValue]) -> list[TfValue]:
        return [ResourceHandle(variable_name(node), is_reference=node.op_type != "VarHandleOp")]

    def _variable_value(self, handle: TfValue) -> Value:
        name = _variable_name(handle)
        if name in self.state:
            return self.state[name]
        if (array := self.initial_value(name)) is None:
            raise ModelError(
                f"the variable {name!r} has no value; freeze the graph, or load its SavedModel"
            )
        return self.builder.constant(array, name=name)

    def _read_variable(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        value = self._variable_value(operands[0])
        if node.op_type == "ReadVariableOp":
            return [value]
        gather = replace(node, op_type=node.op_type.removeprefix("Resource"))
        return self._convert_op(gather, [value, *operands[1:]])

    def _assign_variable(self, node: TfNode, operands: Sequence[TfValue]) -> list[TfValue]:
        handle, operand = operands
        value = self.tensor(operand)
        update = node.op_type.removeprefix("Assign").removesuffix("VariableOp")  # Add, Sub or "".
        name = _variable_name(handle)
        if name not in self.state and self.initial_value(name) is not None:
            raise UnsupportedOperatorError(
                f"it writes {name!r}, which the signature treats as constant"
            )
        self.state[name] = (
            self.builder.op(update, self._variable_value(handle), value) if update else value
        )
        return [handle]


def _lookup(items: dict[Port, TfValue], port: Port) -> TfValue:
    if port not in items:
        raise ModelError(f"the node {port.node!r} has no output {port.number}")
    return items[port]


def _has_unknown_rank(item: TfValue) -> bool:
    return isinstance(item, Value) and is_deferred(item.boxed)


def _function_body(node: TfNode, attribute: str) -> ScheduledBody:
    if not isinstance(function := node.attributes.get(attribute), TfFunction):
        raise ModelError(f"the attribute {attribute!r} must name a function")
    return function.body


def _variable_name(handle: TfValue) -> str:
    if not isinstance(handle, ResourceHandle):
        raise ModelError("its first input is not a variable")
    return handle.variable


def _to_bool(x: Term) -> Term:
    """Convert a predicate. A scalar is true if nonzero, and any other tensor if not empty."""
    return x.op("Size") > 0 if x.value.rank else x.cast(BOOL)


def _is_supported(node: TfNode) -> bool:
    return node.op_type in CONVERTERS or node.op_type in SCOPE_CONVERTERS


def unsupported_error(body: ScheduledBody) -> UnsupportedOperatorError:
    """Build the error that lists the unsupported ops of `body` and of the functions it calls."""
    missing: dict[str, list[str]] = {}
    bodies, seen = [body], set()
    for node in (node for each in bodies for node in each.nodes):  # `bodies` grows meanwhile.
        if not _is_supported(node):
            missing.setdefault(repr(node.op_type), []).append(node.name)
        bodies += (function.body for function in node.functions if function not in seen)
        seen.update(node.functions)
    return unsupported_operators_error(missing)


_ScopeConverter = Callable[[TensorflowScope, TfNode, Sequence[TfValue]], list[TfValue]]

# The ops that need the scope: control flow, function calls and variables.
SCOPE_CONVERTERS: dict[str, _ScopeConverter] = {
    **dict.fromkeys(
        (*FORWARDING_OPS, "IdentityN", "PlaceholderWithDefault"), TensorflowScope._forward
    ),
    "Placeholder": TensorflowScope._unfed_placeholder,
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), TensorflowScope._call),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), TensorflowScope._conditional),
    **dict.fromkeys(("While", "StatelessWhile"), TensorflowScope._while),
    **dict.fromkeys(VARIABLE_OPS, TensorflowScope._variable_handle),
    **dict.fromkeys(
        ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"), TensorflowScope._read_variable
    ),
    **{
        f"Assign{update}{end}": TensorflowScope._assign_variable
        for update in ("", "Add", "Sub")
        for end in ("", "VariableOp")
    },
}
