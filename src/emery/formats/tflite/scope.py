"""Convert the operators of one subgraph into the IR."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.checks import check_inlined_nodes, check_nesting
from emery.formats.tflite.graphs import Subgraph, TfliteOperator, TfliteTensor
from emery.formats.tflite.operators import convert
from emery.formats.variables import Variables
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.control_flow import while_loop


class TfliteScope:
    """Converts one subgraph. `variables` is None in the bodies of IF and WHILE."""

    def __init__(
        self,
        subgraphs: Sequence[Subgraph],
        builder: GraphBuilder,
        values: dict[TfliteTensor, Value],
        variables: Variables | None,
        depth: int = 0,
    ) -> None:
        check_nesting(depth, "subgraphs")
        self._subgraphs, self._builder, self._values = subgraphs, builder, values
        self._variables, self._depth = variables, depth
        self._handles: dict[TfliteTensor | None, Hashable] = {}
        self._is_initializing = False

    def convert(self, subgraph: Subgraph, outputs: Sequence[TfliteTensor]) -> list[Value]:
        origins = self._builder.origins
        for operator in subgraph.schedule(outputs):
            self._builder.origins = (operator.name,)
            with error_context(operator):
                converter = SCOPE_CONVERTERS.get(operator.opcode, TfliteScope._convert_operator)
                results = converter(self, operator)
                if len(results) != len(operator.outputs) and operator.opcode != "VAR_HANDLE":
                    raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(results)}")
            for tensor, value in zip(operator.outputs, results, strict=False):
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

    def _value(self, tensor: TfliteTensor | None) -> Value:
        if tensor is None:
            raise ModelError("an input is missing")
        dtype = tensor.dtype
        if tensor.is_variable:
            if None in tensor.axes[1:]:
                raise UnsupportedOperatorError(f"the size of {tensor.name!r} is not fixed")
            zero_point = tensor.quantization.zero_point if tensor.quantization else 0
            shape = [1 if size is None else size for size in tensor.axes]
            self.variables.initialize(
                tensor, np.broadcast_to(np.asarray(zero_point).astype(dtype), shape)
            )
            return self.variables.read(tensor)
        if tensor not in self._values:
            if not tensor.read:
                raise ModelError(f"{tensor.name!r} is read, but nothing produces it")
            self._values[tensor] = self._builder.constant(tensor.read(), name=tensor.name)
        return self._values[tensor]

    def _convert_operator(self, operator: TfliteOperator) -> list[Value]:
        """Apply a converter, which returns its variable inputs' new values after its results."""
        operands = [self._value(tensor) if tensor else None for tensor in operator.inputs]
        results = convert(self._builder, operator, operands)
        written = [tensor for tensor in operator.inputs if tensor and tensor.is_variable]
        for tensor, value in zip(written, results[len(operator.outputs) :], strict=False):
            self.variables.assign(tensor, value)
        return results[: len(operator.outputs)] if written else results

    def _call(self, index: int, builder: GraphBuilder, arguments: Sequence[Value]) -> list[Value]:
        """Inline a subgraph into `builder`."""
        subgraph = self._subgraphs[index]
        check_inlined_nodes(next(builder.graph.serial_numbers))
        values = dict(zip(subgraph.inputs, arguments, strict=True))
        scope = TfliteScope(self._subgraphs, builder, values, None, self._depth + 1)
        return scope.convert(subgraph, subgraph.outputs)

    def _if(self, operator: TfliteOperator) -> list[Value]:
        condition, *arguments = map(self._value, operator.inputs)

        def branch(name: str) -> Any:
            index = operator.options[f"{name}_subgraph_index"]
            return lambda builder, _: self._call(index, builder, arguments)

        branches = {f"{name}_branch": branch(name) for name in ("then", "else")}
        return self._builder.apply("If", [condition], branches)

    def _while(self, operator: TfliteOperator) -> list[Value]:
        cond, body = (operator.options[f"{name}_subgraph_index"] for name in ("cond", "body"))
        initial = list(map(self._value, operator.inputs))
        return while_loop(
            self._builder,
            lambda builder, state: self._call(cond, builder, state),
            initial,
            lambda builder, state: self._call(body, builder, state),
        )

    def _call_once(self, operator: TfliteOperator) -> list[Value]:
        """Evaluate the subgraph that initializes variables, at compile time."""
        subgraph = self._subgraphs[operator.options["init_subgraph_index"]]
        scope = TfliteScope(self._subgraphs, self._builder, {}, self.variables, self._depth + 1)
        scope._is_initializing = True
        scope.convert(subgraph, [])
        self.variables.load_all()
        return []

    def _variable_handle(self, operator: TfliteOperator) -> list[Value]:
        (handle,) = operator.outputs
        options = operator.options
        self._handles[handle] = options["container"], options["shared_name"]
        return []

    def _variable_key(self, handle: TfliteTensor | None) -> Hashable:
        if handle not in self._handles:
            raise ModelError("its first input is not the handle of a variable")
        return self._handles[handle]

    def _read_variable(self, operator: TfliteOperator) -> list[Value]:
        return [self.variables.read(self._variable_key(*operator.inputs))]

    def _assign_variable(self, operator: TfliteOperator) -> list[Value]:
        handle, tensor = operator.inputs
        key, value = self._variable_key(handle), self._value(tensor)
        if not self._is_initializing:
            self.variables.assign(key, value)
        elif value.array is None:
            raise UnsupportedOperatorError("a variable's initial value must be a constant")
        else:
            self.variables.initialize(key, value.array)
        return []


# The operators that need the scope: control flow and variables.
SCOPE_CONVERTERS: dict[str, Callable[[TfliteScope, TfliteOperator], list[Value]]] = {
    "IF": TfliteScope._if,
    "WHILE": TfliteScope._while,
    "CALL_ONCE": TfliteScope._call_once,
    "VAR_HANDLE": TfliteScope._variable_handle,
    "READ_VARIABLE": TfliteScope._read_variable,
    "ASSIGN_VARIABLE": TfliteScope._assign_variable,
}
