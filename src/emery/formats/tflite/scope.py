"""Convert the operations of one subgraph into the IR."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.refusals import check_inlined, check_nesting
from emery.formats.tflite.graphs import Operation, Subgraph, Tensor
from emery.formats.tflite.operators import convert
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.control import repeat_while


class Scope:
    """In the bodies of control flow there are no `variables`."""

    def __init__(
        self,
        subgraphs: Sequence[Subgraph],
        builder: GraphBuilder,
        values: dict[Tensor, Value],
        variables: Variables | None,
        depth: int = 0,
    ) -> None:
        check_nesting(depth, "subgraphs")
        self._subgraphs, self._builder, self._values = subgraphs, builder, values
        self._variables, self._depth = variables, depth
        self._handles: dict[Tensor | None, Hashable] = {}
        self._is_starting = False

    def convert(self, subgraph: Subgraph, outputs: Sequence[Tensor]) -> list[Value]:
        origins = self._builder.origins
        for operation in subgraph.schedule(outputs):
            self._builder.origins = (operation.name,)
            with error_context(operation):
                results = CONTROL.get(operation.kind, Scope._plain)(self, operation)
                if len(results) != len(operation.outputs) and operation.kind != "VAR_HANDLE":
                    raise ModelError(f"it has {len(operation.outputs)} outputs, not {len(results)}")
            for tensor, value in zip(operation.outputs, results, strict=False):
                self._values[tensor] = value
                if self._builder.is_unnamed(value):
                    value.name = tensor.name
        self._builder.origins = origins
        return list(map(self._value, outputs))

    @property
    def variables(self) -> Variables:
        if not self._variables:
            raise UnsupportedOperatorError("variables cannot be used inside a branch or a loop")
        return self._variables

    def _value(self, tensor: Tensor | None) -> Value:
        if tensor is None:
            raise ModelError("an input is missing")
        dtype = tensor.dtype
        if tensor.is_variable:
            if None in tensor.axes[1:]:
                raise UnsupportedOperatorError(f"the size of {tensor.name!r} is not fixed")
            zero = tensor.quantization.zero if tensor.quantization else 0
            shape = [1 if size is None else size for size in tensor.axes]
            self.variables.start(tensor, np.broadcast_to(np.asarray(zero).astype(dtype), shape))
            return self.variables.read(tensor)
        if tensor not in self._values:
            if not tensor.read:
                raise ModelError(f"{tensor.name!r} is read, but nothing produces it")
            self._values[tensor] = self._builder.constant(tensor.read(), name=tensor.name)
        return self._values[tensor]

    def _plain(self, operation: Operation) -> list[Value]:
        """A converter gives the new values of its variable inputs after its results."""
        operands = [self._value(tensor) if tensor else None for tensor in operation.inputs]
        results = convert(self._builder, operation, operands)
        written = [tensor for tensor in operation.inputs if tensor and tensor.is_variable]
        for tensor, value in zip(written, results[len(operation.outputs) :], strict=False):
            self.variables.assign(tensor, value)
        return results[: len(operation.outputs)] if written else results

    def _call(self, number: int, builder: GraphBuilder, arguments: Sequence[Value]) -> list[Value]:
        subgraph = self._subgraphs[number]
        check_inlined(next(builder.graph.serial_numbers))
        given = dict(zip(subgraph.inputs, arguments, strict=True))
        scope = Scope(self._subgraphs, builder, given, None, self._depth + 1)
        return scope.convert(subgraph, subgraph.outputs)

    def _if(self, operation: Operation) -> list[Value]:
        condition, *arguments = map(self._value, operation.inputs)

        def branch(name: str) -> Any:
            number = operation.options[f"{name}_subgraph_index"]
            return lambda builder, _: self._call(number, builder, arguments)

        branches = {f"{name}_branch": branch(name) for name in ("then", "else")}
        return self._builder.apply("If", [condition], branches)

    def _while(self, operation: Operation) -> list[Value]:
        test, step = (operation.options[f"{name}_subgraph_index"] for name in ("cond", "body"))
        initial = list(map(self._value, operation.inputs))
        return repeat_while(
            self._builder,
            lambda builder, state: self._call(test, builder, state),
            initial,
            lambda builder, state: self._call(step, builder, state),
        )

    def _call_once(self, operation: Operation) -> list[Value]:
        subgraph = self._subgraphs[operation.options["init_subgraph_index"]]
        scope = Scope(self._subgraphs, self._builder, {}, self.variables, self._depth + 1)
        scope._is_starting = True
        scope.convert(subgraph, [])
        self.variables.load_all()
        return []

    def _handle(self, operation: Operation) -> list[Value]:
        (handle,), options = operation.outputs, operation.options
        self._handles[handle] = options["container"], options["shared_name"]
        return []

    def _key(self, handle: Tensor | None) -> Hashable:
        if handle not in self._handles:
            raise ModelError("its first input is not the handle of a variable")
        return self._handles[handle]

    def _read(self, operation: Operation) -> list[Value]:
        return [self.variables.read(self._key(*operation.inputs))]

    def _assign(self, operation: Operation) -> list[Value]:
        handle, tensor = operation.inputs
        key, value = self._key(handle), self._value(tensor)
        if not self._is_starting:
            self.variables.assign(key, value)
        elif value.array is None:
            raise UnsupportedOperatorError("a variable's first value must be stored in the file")
        else:
            self.variables.start(key, value.array)
        return []


CONTROL: dict[str, Callable[[Scope, Operation], list[Value]]] = {
    "IF": Scope._if,
    "WHILE": Scope._while,
    "CALL_ONCE": Scope._call_once,
    "VAR_HANDLE": Scope._handle,
    "READ_VARIABLE": Scope._read,
    "ASSIGN_VARIABLE": Scope._assign,
}
