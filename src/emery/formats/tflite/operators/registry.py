"""The registry of converters, and what they all share: quantization and fused activations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.tflite.graphs import TfliteOperator, TfliteTensor
from emery.formats.tflite.operators.quantization import dequantize, quantize
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])

# By the schema's `ActivationFunctionType`: NONE, RELU, RELU_N1_TO_1, RELU6, and then TANH.
_ACTIVATION_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
_TANH = 4
_signature = functools.cache(inspect.signature)


class Converter(NamedTuple):
    """How to convert an operator.

    `function(operator, *inputs)` takes dequantized inputs, and its results get the fused activation
    and are quantized. If `takes_quantized(operator)` is true, all of that is skipped.
    """

    function: Callable[..., Term | Sequence[Term]]
    takes_quantized: Callable[[TfliteOperator], bool]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *opcodes: str, takes_quantized: Callable[[TfliteOperator], bool] = lambda _: False
) -> Callable[[Function], Function]:
    """Register the decorated function as the converter of these operators."""

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(opcodes, Converter(function, takes_quantized)))
        return function

    return register


def convert(
    build: GraphBuilder, operator: TfliteOperator, operands: Sequence[Value | None]
) -> list[Value]:
    """Add an operator to the IR, and return its results."""
    function, takes_quantized = CONVERTERS[operator.opcode]
    _check_inputs(_signature(function), operator)
    stays_quantized = takes_quantized(operator)

    def prepare_input(tensor: TfliteTensor | None, value: Value | None) -> Term | None:
        term = value and Term(build, value)
        if term and tensor and tensor.quantization and not stays_quantized:
            return dequantize(term, tensor.quantization)
        return term

    returned = function(operator, *map(prepare_input, operator.inputs, operands))
    results = [returned] if isinstance(returned, Term) else list(returned)
    for i, tensor in enumerate(operator.outputs[: len(results)]):
        if not stays_quantized:
            results[i] = apply_activation(operator, results[i])
        if tensor.quantization and not stays_quantized:
            results[i] = quantize(results[i], tensor.quantization, tensor.dtype)
        results[i] = results[i].cast(tensor.dtype)
    return [result.value for result in results]


def _check_inputs(signature: inspect.Signature, operator: TfliteOperator) -> None:
    """Check that the required inputs are present: those that the converter annotates as `Term`."""
    for name, argument in signature.bind(operator, *operator.inputs).arguments.items():
        tensors = argument if isinstance(argument, tuple) else [argument]
        if signature.parameters[name].annotation is Term and None in tensors:
            raise ModelError(f"its input {name!r} is missing")


def activation_bounds(operator: TfliteOperator) -> tuple[float, float]:
    """Return the range that the operator's fused activation clamps to."""
    number = operator.options["fused_activation_function"]
    if number not in _ACTIVATION_BOUNDS:
        raise UnsupportedOperatorError(f"it has the fused activation number {number}")
    return _ACTIVATION_BOUNDS[number]


def apply_activation(operator: TfliteOperator, x: Term) -> Term:
    if "LSTM" in operator.opcode:  # There the option is the cell's activation.
        return x
    if operator.options["fused_activation_function"] == _TANH:
        return x.op("Tanh")
    low, high = activation_bounds(operator)
    return x.op("Clip", low, high) if high < math.inf else x.op("Relu") if low == 0 else x
