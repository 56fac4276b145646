"""Convert the operators of one subgraph into the IR."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emery.base.errors import ModelError, UnsupportedOperatorError, error_context
from emery.formats.checks import check_inlined_nodes, check_nesting
from emery.formats.tflite.graphs import Subgraph, TfliteOperator, TfliteTensor
from emery.formats.tflite.operators import convert
from emery.formats.tflite.operators.registry import check_output_count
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
        origins, operators = self._builder.origins, subgraph.schedule(outputs)
        self._initialize_all(operators)
        for operator in operators:
            self._builder.origins = (operator.name,)
            with error_context(operator):
                if converter := SCOPE_CONVERTERS.get(operator.opcode):
                    self._bind_outputs(operator, converter(self, operator))
                else:
                    self._convert_operator(operator)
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
        if tensor in self._values:  # A variable too, if it is fed or was written in this run.
            return self._values[tensor]
        if tensor.is_variable:
            self._initialize(tensor)
            return self.variables.read(tensor)
        dtype = tensor.dtype
        if not tensor.read:
            raise ModelError(f"{tensor.name!r} is read, but nothing produces it")
        self._values[tensor] = self._builder.constant(tensor.read(), dtype, tensor.name)
        return self._values[tensor]

    def _initialize(self, tensor: TfliteTensor) -> None:
        """Start a variable tensor at zero."""
        if None in tensor.axes[1:]:
            raise UnsupportedOperatorError(f"the size of {tensor.name!r} is not fixed")
        zero_point = tensor.quantization.zero_point if tensor.quantization else 0
        shape = [1 if size is None else size for size in tensor.axes]
        zeros = np.broadcast_to(np.asarray(zero_point).astype(tensor.dtype), shape)
        self.variables.initialize(tensor, zeros)

    def _initialize_all(self, operators: Sequence[TfliteOperator]) -> None:
        """Start the variables that are read before they are written, so that one node loads all."""
        known = set(self._values)
        for operator in operators:
            for tensor in operator.inputs:
                if tensor and tensor.is_variable and tensor not in known:
                    with error_context(operator):
                        self._initialize(tensor)
            known.update(operator.outputs)

    def _bind(self, tensor: TfliteTensor, value: Value) -> None:
        self._values[tensor] = value
        if self._builder.is_unnamed(value):
            value.name = tensor.name
        if tensor.is_variable and self._variables:
            self._variables.assign(tensor, value)

    def _bind_outputs(self, operator: TfliteOperator, results: Sequence[Value]) -> None:
        if operator.opcode != "VAR_HANDLE":  # A handle has no value.
            check_output_count(operator, results)
            for tensor, value in zip(operator.outputs, results, strict=True):
                self._bind(tensor, value)

    def _convert_operator(self, operator: TfliteOperator) -> None:
        operands = [self._value(tensor) if tensor else None for tensor in operator.inputs]
        if operator.subgraph_indices:
            region = self._subgraphs[operator.subgraph_indices[0]]
            operator = replace(operator, options=operator.options | {"region": region})
        for tensor, value in convert(self._builder, operator, operands):
            self._bind(tensor, value)

    def _call(self, index: int, builder: GraphBuilder, arguments: Sequence[Value]) -> list[Value]:
        """Inline a subgraph into `builder`: this scope's own, or that of a body."""
        subgraph = self._subgraphs[index]
        check_inlined_nodes(next(builder.graph.serial_numbers))
        if len(arguments) != len(subgraph.inputs):
            raise ModelError(f"{subgraph} has {len(subgraph.inputs)} inputs, not {len(arguments)}")
        values = dict(zip(subgraph.inputs, arguments, strict=True))
        variables = self._variables if builder is self._builder else None
        scope = TfliteScope(self._subgraphs, builder, values, variables, self._depth + 1)
        return scope.convert(subgraph, subgraph.outputs)

    def _composite(self, operator: TfliteOperator) -> list[Value]:
        index = operator.options["decomposition_subgraph_index"]
        return self._call(index, self._builder, list(map(self._value, operator.inputs)))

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


# The operators that need the scope: composites, control flow and variables.
SCOPE_CONVERTERS: dict[str, Callable[[TfliteScope, TfliteOperator], list[Value]]] = {
    "STABLEHLO_COMPOSITE": TfliteScope._composite,
    "IF": TfliteScope._if,
    "WHILE": TfliteScope._while,
    "CALL_ONCE": TfliteScope._call_once,
    "VAR_HANDLE": TfliteScope._variable_handle,
    "READ_VARIABLE": TfliteScope._read_variable,
    "ASSIGN_VARIABLE": TfliteScope._assign_variable,
}
