"""The table of converters, and what they all share: quantization and fused activations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.tflite.graphs import Operation, Tensor
from emery.formats.tflite.operators.levels import dequantized, quantized
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])

_ACTIVATION_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
_TANH = 4
_signature = functools.cache(inspect.signature)


class Converter(NamedTuple):
    """`function(operation, *inputs)` gets and gives real numbers, unless it `takes_levels`."""

    function: Callable[..., Term | Sequence[Term]]
    takes_levels: Callable[[Operation], bool]


CONVERTERS: dict[str, Converter] = {}


def converts(
    *kinds: str, takes_levels: Callable[[Operation], bool] = lambda _: False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(kinds, Converter(function, takes_levels)))
        return function

    return register


def convert(
    build: GraphBuilder, operation: Operation, operands: Sequence[Value | None]
) -> list[Value]:
    function, takes_levels = CONVERTERS[operation.kind]
    _check_inputs(_signature(function), operation)
    as_stored = takes_levels(operation)

    def given(tensor: Tensor | None, value: Value | None) -> Term | None:
        term = value and Term(build, value)
        if term and tensor and tensor.quantization and not as_stored:
            return dequantized(term, tensor.quantization)
        return term

    made = function(operation, *map(given, operation.inputs, operands))
    results = [made] if isinstance(made, Term) else list(made)
    for at, tensor in enumerate(operation.outputs[: len(results)]):
        if not as_stored:
            results[at] = activated(operation, results[at])
        if tensor.quantization and not as_stored:
            results[at] = quantized(results[at], tensor.quantization, tensor.dtype)
        results[at] = results[at].cast(tensor.dtype)
    return [result.value for result in results]


def _check_inputs(signature: inspect.Signature, operation: Operation) -> None:
    """Only those may be left out whose type in the converter allows it."""
    for name, given in signature.bind(operation, *operation.inputs).arguments.items():
        listed = given if isinstance(given, tuple) else [given]
        if signature.parameters[name].annotation is Term and None in listed:
            raise ModelError(f"its input {name!r} is missing")


def activation_bounds(operation: Operation) -> tuple[float, float]:
    number = operation.options["fused_activation_function"]
    if number not in _ACTIVATION_BOUNDS:
        raise UnsupportedOperatorError(f"it has the fused activation number {number}")
    return _ACTIVATION_BOUNDS[number]


def activated(operation: Operation, x: Term) -> Term:
    if "LSTM" in operation.kind:  # There it is the cell's own.
        return x
    if operation.options["fused_activation_function"] == _TANH:
        return x.op("Tanh")
    low, high = activation_bounds(operation)
    return x.op("Clip", low, high) if high < math.inf else x.op("Relu") if low == 0 else x
