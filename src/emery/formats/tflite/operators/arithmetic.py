"""Elementwise operators, reductions and normalizations."""

from collections.abc import Callable

from emery.formats.common import arithmetic, images
from emery.formats.common.operands import constant_integers
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators.registry import converts
from emery.ops.terms import Term

# The operators that map directly to one operator of the IR.
_DIRECT = {
    **{name.upper(): name for name in ("Abs", "Ceil", "Cos", "Elu", "Exp", "Floor", "Log", "Neg")},
    **{name.upper(): name for name in ("Relu", "Round", "Sign", "Sin", "Sqrt", "Tanh", "PRelu")},
    **{name.upper(): name for name in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less")},
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS_EQUAL": "LessOrEqual",
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "LOGICAL_NOT": "Not",
    "BITWISE_XOR": "BitwiseXor",
    "SELECT_V2": "Where",
    "LOG_SOFTMAX": "LogSoftmax",
}
_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "SUM": "ReduceSum",
    "REDUCE_PROD": "ReduceProd",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_ALL": "ReduceMin",
}
_MIN_NORM = 1e-6


_DECOMPOSITIONS: dict[str, Callable[..., Term]] = {
    # Every operator's inputs are densified and dequantized, and its results are quantized.
    **dict.fromkeys(("DENSIFY", "DEQUANTIZE", "QUANTIZE"), lambda x: x),
    "RELU6": lambda x: x.op("Clip", 0, 6),
    "RELU_N1_TO_1": lambda x: x.op("Clip", -1, 1),
    "RELU_0_TO_1": lambda x: x.op("Clip", 0, 1),
    "RSQRT": lambda x: x.op("Sqrt").op("Reciprocal"),
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "NOT_EQUAL": lambda a, b: a.equals(b).op("Not"),
    "ADD_N": arithmetic.add_n,
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": arithmetic.floor_mod,
    "SELECT": arithmetic.select_rows,
    "L2_NORMALIZATION": lambda x: x / x.op("ReduceL2", [-1]).op("Max", _MIN_NORM),
}


@converts(*_DIRECT)
def _direct(operator: TfliteOperator, x: Term, *others: Term) -> Term:
    return x.op(_DIRECT[operator.opcode], *others)


@converts(*_DECOMPOSITIONS)
def _decompose(operator: TfliteOperator, *operands: Term) -> Term:
    return _DECOMPOSITIONS[operator.opcode](*operands)


@converts("CAST", takes_quantized=lambda _: True)
def _cast(operator: TfliteOperator, x: Term) -> Term:
    return x.cast(operator.outputs[0].dtype)


@converts("LEAKY_RELU")
def _leaky_relu(operator: TfliteOperator, x: Term) -> Term:
    return x.op("LeakyRelu", alpha=float(operator.options["alpha"]))


@converts("GELU")
def _gelu(operator: TfliteOperator, x: Term) -> Term:
    return x.op("Gelu", approximate="tanh" if operator.options["approximate"] else "none")


@converts("SOFTMAX")
def _softmax(operator: TfliteOperator, x: Term) -> Term:
    return (x * operator.options["beta"]).op("Softmax")


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _lrn(operator: TfliteOperator, x: Term) -> Term:
    parameters = (operator.options[key] for key in ("radius", "bias", "alpha", "beta"))
    return images.lrn(x, *parameters)


@converts(*_REDUCTIONS)
def _reduce(operator: TfliteOperator, x: Term, axes: Term) -> Term:
    name, keep_dims = _REDUCTIONS[operator.opcode], operator.options["keep_dims"]
    return arithmetic.reduce(x, name, constant_integers(axes), keep_dims)


@converts("ARG_MAX", "ARG_MIN")
def _arg_reduce(operator: TfliteOperator, x: Term, axis: Term) -> Term:
    name = "ArgMax" if operator.opcode == "ARG_MAX" else "ArgMin"
    return x.op(name, axis=constant_integers(axis)[0], keepdims=0)


@converts("CUMSUM")
def _cumulative_sum(operator: TfliteOperator, x: Term, axis: Term) -> Term:
    flags = {key: int(operator.options[key]) for key in ("exclusive", "reverse")}
    return x.op("CumSum", axis.reshape(), **flags)


@converts("TOPK_V2")
def _top_k(_: TfliteOperator, x: Term, count: Term) -> list[Term]:
    return arithmetic.top_k(x, count)
