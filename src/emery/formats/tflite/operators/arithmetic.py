"""Elementwise operators, reductions and normalizations."""

from collections.abc import Callable

from emery.formats.common import arithmetic, images
from emery.formats.common.operands import integers
from emery.formats.tflite.graphs import Operation
from emery.formats.tflite.operators.registry import converts
from emery.ops.terms import Term

_SAME = {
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
_LEAST_NORM = 1e-6


_FORMULAS: dict[str, Callable[..., Term]] = {
    # What these do is done to every operator's inputs and results.
    **dict.fromkeys(("DENSIFY", "DEQUANTIZE", "QUANTIZE"), lambda x: x),
    "RELU6": lambda x: x.op("Clip", 0, 6),
    "RELU_N1_TO_1": lambda x: x.op("Clip", -1, 1),
    "RELU_0_TO_1": lambda x: x.op("Clip", 0, 1),
    "RSQRT": lambda x: x.op("Sqrt").op("Reciprocal"),
    "SQUARE": lambda x: x * x,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
    "NOT_EQUAL": lambda a, b: a.equals(b).op("Not"),
    "ADD_N": arithmetic.total,
    "FLOOR_DIV": arithmetic.floor_quotient,
    "FLOOR_MOD": arithmetic.floor_remainder,
    "SELECT": arithmetic.select_rows,
    "L2_NORMALIZATION": lambda x: x / x.op("ReduceL2", [-1]).op("Max", _LEAST_NORM),
}


@converts(*_SAME)
def _same(operation: Operation, x: Term, *others: Term) -> Term:
    return x.op(_SAME[operation.kind], *others)


@converts(*_FORMULAS)
def _formula(operation: Operation, *operands: Term) -> Term:
    return _FORMULAS[operation.kind](*operands)


@converts("CAST", takes_levels=lambda _: True)
def _cast(operation: Operation, x: Term) -> Term:
    return x.cast(operation.outputs[0].dtype)


@converts("LEAKY_RELU")
def _leaky_relu(operation: Operation, x: Term) -> Term:
    return x.op("LeakyRelu", alpha=float(operation.options["alpha"]))


@converts("GELU")
def _gelu(operation: Operation, x: Term) -> Term:
    return x.op("Gelu", approximate="tanh" if operation.options["approximate"] else "none")


@converts("SOFTMAX")
def _softmax(operation: Operation, x: Term) -> Term:
    return (x * operation.options["beta"]).op("Softmax")


@converts("LOCAL_RESPONSE_NORMALIZATION")
def _local_response(operation: Operation, x: Term) -> Term:
    settings = (operation.options[key] for key in ("radius", "bias", "alpha", "beta"))
    return images.local_response(x, *settings)


@converts(*_REDUCTIONS)
def _reduce(operation: Operation, x: Term, axes: Term) -> Term:
    name, keeps = _REDUCTIONS[operation.kind], operation.options["keep_dims"]
    return arithmetic.reduced(x, name, integers(axes), keeps)


@converts("ARG_MAX", "ARG_MIN")
def _position_of_extreme(operation: Operation, x: Term, axis: Term) -> Term:
    name = "ArgMax" if operation.kind == "ARG_MAX" else "ArgMin"
    return x.op(name, axis=integers(axis)[0], keepdims=0)


@converts("CUMSUM")
def _running_sum(operation: Operation, x: Term, axis: Term) -> Term:
    flags = {key: int(operation.options[key]) for key in ("exclusive", "reverse")}
    return x.op("CumSum", axis.reshape(), **flags)


@converts("TOPK_V2")
def _largest(_: Operation, x: Term, count: Term) -> list[Term]:
    return arithmetic.largest(x, count)
