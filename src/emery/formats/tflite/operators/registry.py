"""The registry of converters, and what they all share: quantization and fused activations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from emery.base.dtypes import COMPLEX, F32, I8, U8
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.formats.common.movement import stack
from emery.formats.tflite.graphs import QuantizationParameters, TfliteOperator, TfliteTensor
from emery.formats.tflite.operators.quantization import dequantize, quantize
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.terms import Term

Function = TypeVar("Function", bound=Callable[..., Any])

# By the schema's `ActivationFunctionType`: NONE, RELU, RELU_N1_TO_1, RELU6, and then TANH.
_ACTIVATION_BOUNDS = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
_TANH = 4
# With a float result, these read u8 weights without a zero point as i8, as old converters meant.
_HYBRID = (
    *("CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", "LSTM", "RNN", "SVDF"),
    *(f"{way}DIRECTIONAL_SEQUENCE_{cell}" for way in ("UNI", "BI") for cell in ("LSTM", "RNN")),
)
COMPLEX_TO_REAL = ("REAL", "IMAG", "COMPLEX_ABS")
_signature = functools.cache(inspect.signature)


class NewState(NamedTuple):
    """What a recurrent layer writes to one of its inputs. Its converter returns these last."""

    input_index: int
    value: Term


class Converter(NamedTuple):
    """How to convert an operator.

    `function(operator, *inputs)` takes dequantized inputs, and its results get the fused activation
    and are quantized. If `takes_quantized(operator)` is true, all of that is skipped.
    """

    function: Callable[..., Term | Sequence[Term | NewState]]
    takes_quantized: Callable[[TfliteOperator], bool]
    moves_data: bool


CONVERTERS: dict[str, Converter] = {}


def converts(
    *opcodes: str,
    takes_quantized: Callable[[TfliteOperator], bool] = lambda _: False,
    moves_data: bool = False,
) -> Callable[[Function], Function]:
    """Register the decorated function as the converter of these operators."""

    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(opcodes, Converter(function, takes_quantized, moves_data)))
        return function

    return register


def convert(
    build: GraphBuilder, operator: TfliteOperator, operands: Sequence[Value | None]
) -> list[tuple[TfliteTensor, Value]]:
    """Add an operator to the IR, and return the tensors that it writes, with their values."""
    converter = CONVERTERS[operator.opcode]
    _check_inputs(_signature(converter.function), operator)
    stays_quantized = converter.takes_quantized(operator)

    def prepare_input(tensor: TfliteTensor | None, value: Value | None) -> Term | None:
        term = value and Term(build, value)
        if term and tensor and tensor.quantization and not stays_quantized:
            return _dequantize_input(operator, term, tensor.quantization)
        return term

    def prepare_output(tensor: TfliteTensor, term: Term) -> Value:
        if tensor.quantization and not stays_quantized:
            term = quantize(term, tensor.quantization, tensor.dtype)
        is_split = tensor.dtype in COMPLEX and (converter.moves_data or operator.opcode == "RFFT2D")
        return term.value if is_split else term.cast(tensor.dtype).value

    returned = _apply(converter, operator, list(map(prepare_input, operator.inputs, operands)))
    results = [item for item in returned if isinstance(item, Term)]
    states = [
        (tensor, item.value)
        for item in returned
        if isinstance(item, NewState) and (tensor := operator.inputs[item.input_index])
    ]
    check_output_count(operator, results)
    if not stays_quantized and not states:  # A recurrent layer's activation is its cell's.
        results = [apply_activation(operator, result) for result in results]
    written = (*zip(operator.outputs, results, strict=True), *states)
    return [(tensor, prepare_output(tensor, term)) for tensor, term in written]


def check_output_count(operator: TfliteOperator, results: Sequence[Any]) -> None:
    if len(results) != len(operator.outputs):
        raise ModelError(f"it has {len(operator.outputs)} outputs, not {len(results)}")


def is_split_complex(tensor: TfliteTensor | None, value: Value) -> bool:
    """Whether a complex tensor is held as RFFT2D gives it: in two parts along an extra axis."""
    return tensor is not None and tensor.dtype in COMPLEX and value.dtype not in COMPLEX


def _apply(converter: Converter, operator: TfliteOperator, inputs: list[Any]) -> list[Any]:
    """Call a converter. One that moves data moves each part of a complex tensor on its own."""

    def call(*arguments: Any) -> list[Any]:
        returned = converter.function(operator, *arguments)
        return [returned] if isinstance(returned, Term) else list(returned)

    pairs = zip(operator.inputs, inputs, strict=True)
    split = [x for tensor, x in pairs if x and is_split_complex(tensor, x.value)]
    if not split or operator.opcode in COMPLEX_TO_REAL:
        return call(*inputs)
    if operator.opcode == "SHAPE":
        return call(split[0].select(0, -1))
    if not converter.moves_data:
        raise UnsupportedOperatorError("it computes with complex numbers")
    parts = (call(*(x.select(part, -1) if x in split else x for x in inputs)) for part in (0, 1))
    return [stack(pair, -1) for pair in zip(*parts, strict=True)]


def _dequantize_input(operator: TfliteOperator, x: Term, qparams: QuantizationParameters) -> Term:
    is_hybrid = operator.opcode in _HYBRID and all(y.dtype == F32 for y in operator.outputs)
    is_symmetric_u8 = x.value.dtype == U8 and not qparams.zero_point.any()
    if is_hybrid and is_symmetric_u8 and x.value.array is not None:
        x = Term(x.build, x.build.constant(x.value.array.view(I8)))
    return dequantize(x, qparams)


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
    if operator.options["fused_activation_function"] == _TANH:
        return x.op("Tanh")
    low, high = activation_bounds(operator)
    return x.op("Clip", low, high) if high < math.inf else x.op("Relu") if low == 0 else x
