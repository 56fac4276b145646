"""Elementwise operators, reductions, products and Fourier transforms."""

import math
from collections.abc import Callable

import numpy as np

from emery.base.dtypes import F32, I32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import arithmetic
from emery.formats.common.operands import integers, sizes
from emery.formats.tensorflow.graphs import Node
from emery.formats.tensorflow.items import Spectrum
from emery.formats.tensorflow.operators.registry import converts
from emery.ir.builder import GraphBuilder
from emery.ops.checks import check_choice, check_rank
from emery.ops.terms import Term, arange

_ALIKE = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Expm1 Floor Log Log1p Neg "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh IsInf "
    "Softmax LogSoftmax Add Sub Mul Div Pow Equal Less Greater BitwiseAnd BitwiseOr BitwiseXor"
)
_SAME = {name: name for name in _ALIKE.split()} | {
    "AddV2": "Add",
    "RealDiv": "Div",
    "Inv": "Reciprocal",
    "Rint": "Round",
    "IsNan": "IsNaN",
    "Maximum": "Max",
    "Minimum": "Min",
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
    "LogicalAnd": "And",
    "LogicalOr": "Or",
    "LogicalNot": "Not",
    "Invert": "BitwiseNot",
    "SelectV2": "Where",
}
_REDUCTIONS = {name: f"Reduce{name}" for name in ("Sum", "Mean", "Prod", "Max", "Min")} | {
    "Any": "ReduceMax",
    "All": "ReduceMin",
    "EuclideanNorm": "ReduceL2",
}


def _truncated_quotient(a: Term, b: Term) -> Term:
    quotient = a / b
    if a.value.dtype.kind != "f":
        return quotient
    return (quotient < 0).where(quotient.op("Ceil"), quotient.op("Floor"))


_FORMULAS: dict[str, Callable[..., Term]] = {
    "Relu6": lambda x: x.op("Clip", 0, 6),
    "Rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "Square": lambda x: x * x,
    "Erfc": lambda x: 1 - x.op("Erf"),
    "IsFinite": lambda x: x.op("Abs") < math.inf,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "NotEqual": lambda a, b: a.equals(b).op("Not"),
    "DivNoNan": lambda a, b: b.equals(0).where(0, a / b),
    "MulNoNan": lambda a, b: b.equals(0).where(0, a * b),
    "FloorDiv": arithmetic.floor_quotient,
    "FloorMod": arithmetic.floor_remainder,
    "TruncateDiv": _truncated_quotient,
    **dict.fromkeys(("Mod", "TruncateMod"), lambda a, b: a.op("Mod", b, fmod=1)),
    "AddN": arithmetic.total,
    "ClipByValue": lambda x, low, high: x.op("Min", high).op("Max", low),
    "Select": arithmetic.select_rows,
}


@converts(*_SAME)
def _same(x: Term, *others: Term, node: Node) -> Term:
    return x.op(_SAME[node.kind], *others)


@converts(*_FORMULAS)
def _formula(*operands: Term, node: Node) -> Term:
    return _FORMULAS[node.kind](*operands)


@converts("Cast")
def _cast(x: Term, *, DstT: np.dtype) -> Term:
    return x.cast(DstT)


@converts("LeakyRelu")
def _leaky_relu(x: Term, *, alpha: float = 0.2) -> Term:
    return x.op("LeakyRelu", alpha=alpha)


@converts("BiasAdd", "BiasAddV1")
def _add_bias(x: Term, bias: Term, *, data_format: str = "NHWC") -> Term:
    check_choice("data_format", data_format, ("NHWC", "NCHW"))
    check_rank(bias.value, 1, 1)
    return x + (bias.reshape(-1, *[1] * (x.value.rank - 2)) if data_format == "NCHW" else bias)


@converts(*_REDUCTIONS)
def _reduce(x: Term, axes: Term, *, node: Node, keep_dims: bool = False) -> Term:
    x = x.op("Abs") if node.kind == "EuclideanNorm" else x
    return arithmetic.reduced(x, _REDUCTIONS[node.kind], integers(axes), keep_dims)


@converts("ArgMax", "ArgMin")
def _position_of_extreme(x: Term, axis: Term, *, node: Node, output_type: np.dtype = I64) -> Term:
    return x.op(node.kind, axis=integers(axis)[0], keepdims=0).cast(output_type)


@converts("Cumsum", "Cumprod")
def _running(x: Term, axis: Term, *, node: Node, exclusive: int = 0, reverse: int = 0) -> Term:
    name = "CumSum" if node.kind == "Cumsum" else "CumProd"
    return x.op(name, axis.reshape(), exclusive=exclusive, reverse=reverse)


@converts("TopKV2", outputs="values indices")
def _largest(x: Term, count: Term, *, index_type: np.dtype = I32) -> list[Term]:
    values, places = arithmetic.largest(x, count)
    return [values, places.cast(index_type)]


@converts("MatMul")
def _product(a: Term, b: Term, *, transpose_a: bool = False, transpose_b: bool = False) -> Term:
    return arithmetic.product(a, b, transpose_a, transpose_b)


@converts("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_product(
    a: Term, b: Term, *, adj_x: bool = False, adj_y: bool = False, Tout: np.dtype | None = None
) -> Term:
    a, b = (x if Tout is None else x.cast(Tout) for x in (a, b))
    return arithmetic.product(a, b, adj_x, adj_y)


@converts("Einsum")
def _einsum(x: Term, *others: Term, equation: str) -> Term:
    return x.op("Einsum", *others, equation=equation)


@converts("MatrixBandPart")
def _band(x: Term, below: Term, above: Term) -> Term:
    check_rank(x.value, 2)
    rows, columns = (arange(x.build, size) for size in x.shape[-2:])
    offsets, below, above = columns - rows.op("Unsqueeze", [1]), below.cast(I64), above.cast(I64)
    return (((below < 0) | (offsets >= -below)) & ((above < 0) | (offsets <= above))).where(
        x, x.build.constant(0, x.value.dtype)
    )


def _fake_quantized(x: Term, low: Term, high: Term, bits: int, is_narrow: int) -> Term:
    """The range is moved a little, so that zero is one of its levels."""
    if not 2 <= bits <= 16:
        raise UnsupportedOperatorError(f"it has {bits} bits, but must have from 2 to 16")
    last = 2**bits - 1
    step = (high - low) / (last - is_narrow)
    zero = ((is_narrow - low / step).op("Clip", is_narrow, last) + 0.5).op("Floor")
    least, most = (is_narrow - zero) * step, (last - zero) * step
    per_step = (last - is_narrow) / (high - low)
    levels = (x.op("Min", most).op("Max", least) - least) * per_step
    skipped = (-least * per_step + 0.5).op("Floor")
    return (low.equals(0) & high.equals(0)).where(0, (levels - skipped + 0.5).op("Floor") * step)


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant(
    x: Term, low: Term, high: Term, *, num_bits: int = 8, narrow_range: int = 0
) -> Term:
    return _fake_quantized(x, low, high, num_bits, narrow_range)


@converts("FakeQuantWithMinMaxArgs")
def _fixed_fake_quant(
    x: Term, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: int = 0
) -> Term:
    low, high = (Term(x.build, x.build.constant(end, F32)) for end in (min, max))
    return _fake_quantized(x, low, high, num_bits, narrow_range)


@converts("RFFT")
def _spectrum(x: Term, length: Term) -> Spectrum:
    (count,) = sizes(length, 1)
    signal = x.op("Pad", [0, count - x.shape[-1]], None, [-1]).op("Unsqueeze", [-1])
    return Spectrum(signal.op("DFT", None, x.build.size(-2), onesided=1).value)


@converts("ComplexAbs", "Real", "Imag")
def _of_spectrum(x: Spectrum, *, node: Node, build: GraphBuilder) -> Term:
    real, imaginary = (Term(build, x.parts).select(part, -1) for part in (0, 1))
    if node.kind == "ComplexAbs":
        return (real * real + imaginary * imaginary).op("Sqrt")
    return real if node.kind == "Real" else imaginary
