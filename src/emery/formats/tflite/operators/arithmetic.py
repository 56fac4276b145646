"""Elementwise operators, reductions, normalizations, Fourier transforms and random numbers."""

from collections.abc import Callable

import numpy as np

from emery.base.dtypes import F32, NUMBERS
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import arithmetic, images, movement, random, spectra
from emery.formats.common.operands import constant_integers, static_sizes
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators.registry import COMPLEX_TO_REAL, converts, is_split_complex
from emery.ops.checks import common_dtype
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
    "ATAN2": arithmetic.atan2,
    "RIGHT_SHIFT": arithmetic.right_shift,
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


@converts("BUCKETIZE")
def _bucketize(operator: TfliteOperator, x: Term) -> Term:
    return arithmetic.bucketize(x, operator.options["boundaries"] or [])


@converts("FAKE_QUANT")
def _fake_quantize(operator: TfliteOperator, x: Term) -> Term:
    options = operator.options
    low, high = (Term(x.build, x.build.constant(options[end], F32)) for end in ("min", "max"))
    return arithmetic.fake_quantize(x, low, high, options["num_bits"], int(options["narrow_range"]))


@converts("BITCAST", takes_quantized=lambda _: True)
def _bit_cast(operator: TfliteOperator, x: Term) -> Term:
    """Reinterpret bits. Of two types that differ in width, the narrower has an extra last axis."""
    old, new = common_dtype([x.value], NUMBERS), operator.outputs[0].dtype
    if old.itemsize == new.itemsize:
        return x.op("BitCast", to=new)
    narrow, wide = (np.dtype(f"u{size}") for size in sorted((old.itemsize, new.itemsize)))
    shifts = x.build.constant(range(0, 8 * wide.itemsize, 8 * narrow.itemsize), wide)
    if old.itemsize > new.itemsize:
        words = x.op("BitCast", to=wide).op("Unsqueeze", [-1])
        return words.op("BitShift", shifts, direction="RIGHT").cast(narrow).op("BitCast", to=new)
    pieces = x.op("BitCast", to=narrow).cast(wide).reshape(*x.shape[:-1], shifts.size)
    shifted = pieces.op("BitShift", shifts, direction="LEFT")
    return arithmetic.add_n(*movement.unstack(shifted, -1, wide.itemsize // narrow.itemsize)).op(
        "BitCast", to=new
    )


@converts("RFFT2D")
def _rfft(_: TfliteOperator, x: Term, lengths: Term) -> Term:
    return spectra.rfft(x, static_sizes(lengths, 2))


@converts(*COMPLEX_TO_REAL)
def _complex_to_real(operator: TfliteOperator, x: Term) -> Term:
    if not is_split_complex(operator.inputs[0], x.value):
        raise UnsupportedOperatorError("its input does not come from RFFT2D")
    if operator.opcode == "COMPLEX_ABS":
        return spectra.magnitude(x)
    return x.select(int(operator.opcode == "IMAG"), -1)


@converts("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _random(operator: TfliteOperator, shape: Term) -> Term:
    draw = random.uniform if operator.opcode == "RANDOM_UNIFORM" else random.normal
    options = operator.options
    return draw(shape, dtype=F32, seed=options["seed"], seed2=options["seed2"])


@converts("MULTINOMIAL")
def _multinomial(operator: TfliteOperator, logits: Term, count: Term) -> Term:
    seeds = operator.options["seed"], operator.options["seed2"]
    seed = float(hash(seeds) % 2**24) if any(seeds) else None
    return logits.op("Multinomial", sample_size=constant_integers(count)[0], seed=seed)
