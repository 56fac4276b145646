"""Elementwise operators, reductions, matrix multiplication and Fourier transforms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from emery.base.dtypes import F32, I32, I64
from emery.formats.common import arithmetic, spectra
from emery.formats.common.operands import constant_integers, static_sizes
from emery.formats.tensorflow.graphs import TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.formats.tensorflow.values import ComplexTensor
from emery.ir.builder import GraphBuilder
from emery.ops.checks import check_choice, check_rank
from emery.ops.terms import Term, arange

_SAME_NAMES = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Expm1 Floor Log Log1p Neg "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh IsInf "
    "Softmax LogSoftmax Add Sub Mul Div Pow Equal Less Greater BitwiseAnd BitwiseOr BitwiseXor"
)
# The ops that map directly to one operator of the IR.
_DIRECT = {name: name for name in _SAME_NAMES.split()} | {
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


def _truncate_divide(a: Term, b: Term) -> Term:
    quotient = a / b
    if a.value.dtype.kind != "f":
        return quotient
    return (quotient < 0).where(quotient.op("Ceil"), quotient.op("Floor"))


_DECOMPOSITIONS: dict[str, Callable[..., Term]] = {
    "Relu6": lambda x: x.op("Clip", 0, 6),
    "Rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "Square": lambda x: x * x,
    "Erfc": lambda x: 1 - x.op("Erf"),
    "IsFinite": lambda x: x.op("Abs") < math.inf,
    "SquaredDifference": lambda a, b: (a - b) * (a - b),
    "NotEqual": lambda a, b: a.equals(b).op("Not"),
    "DivNoNan": lambda a, b: b.equals(0).where(0, a / b),
    "MulNoNan": lambda a, b: b.equals(0).where(0, a * b),
    "Atan2": arithmetic.atan2,
    "RightShift": arithmetic.right_shift,
    "FloorDiv": arithmetic.floor_divide,
    "FloorMod": arithmetic.floor_mod,
    "TruncateDiv": _truncate_divide,
    **dict.fromkeys(("Mod", "TruncateMod"), lambda a, b: a.op("Mod", b, fmod=1)),
    "AddN": arithmetic.add_n,
    "ClipByValue": lambda x, low, high: x.op("Min", high).op("Max", low),
    "Select": arithmetic.select_rows,
}


@converts(*_DIRECT)
def _direct(x: Term, *others: Term, node: TfNode) -> Term:
    return x.op(_DIRECT[node.op_type], *others)


@converts(*_DECOMPOSITIONS)
def _decompose(*operands: Term, node: TfNode) -> Term:
    return _DECOMPOSITIONS[node.op_type](*operands)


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
def _reduce(x: Term, axes: Term, *, node: TfNode, keep_dims: bool = False) -> Term:
    x = x.op("Abs") if node.op_type == "EuclideanNorm" else x
    return arithmetic.reduce(x, _REDUCTIONS[node.op_type], constant_integers(axes), keep_dims)


@converts("ArgMax", "ArgMin")
def _arg_reduce(x: Term, axis: Term, *, node: TfNode, output_type: np.dtype = I64) -> Term:
    return x.op(node.op_type, axis=constant_integers(axis)[0], keepdims=0).cast(output_type)


@converts("Cumsum", "Cumprod")
def _cumulative(x: Term, axis: Term, *, node: TfNode, exclusive: int = 0, reverse: int = 0) -> Term:
    name = "CumSum" if node.op_type == "Cumsum" else "CumProd"
    return x.op(name, axis.reshape(), exclusive=exclusive, reverse=reverse)


@converts("TopKV2", outputs="values indices")
def _top_k(x: Term, count: Term, *, index_type: np.dtype = I32) -> list[Term]:
    values, indices = arithmetic.top_k(x, count)
    return [values, indices.cast(index_type)]


@converts("MatMul")
def _matmul(a: Term, b: Term, *, transpose_a: bool = False, transpose_b: bool = False) -> Term:
    return arithmetic.matmul(a, b, transpose_a, transpose_b)


@converts("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(
    a: Term, b: Term, *, adj_x: bool = False, adj_y: bool = False, Tout: np.dtype | None = None
) -> Term:
    a, b = (x if Tout is None else x.cast(Tout) for x in (a, b))
    return arithmetic.matmul(a, b, adj_x, adj_y)


@converts("Einsum")
def _einsum(x: Term, *others: Term, equation: str) -> Term:
    return x.op("Einsum", *others, equation=equation)


@converts("MatrixBandPart")
def _band_part(x: Term, below: Term, above: Term) -> Term:
    check_rank(x.value, 2)
    rows, columns = (arange(x.build, size) for size in x.shape[-2:])
    offsets, below, above = columns - rows.op("Unsqueeze", [1]), below.cast(I64), above.cast(I64)
    in_band = ((below < 0) | (offsets >= -below)) & ((above < 0) | (offsets <= above))
    return in_band.where(x, x.build.constant(0, x.value.dtype))


@converts("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quant_vars(
    x: Term, low: Term, high: Term, *, num_bits: int = 8, narrow_range: int = 0
) -> Term:
    return arithmetic.fake_quantize(x, low, high, num_bits, narrow_range)


@converts("FakeQuantWithMinMaxArgs")
def _fake_quant_args(
    x: Term, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: int = 0
) -> Term:
    low, high = (Term(x.build, x.build.constant(end, F32)) for end in (min, max))
    return arithmetic.fake_quantize(x, low, high, num_bits, narrow_range)


@converts("RFFT")
def _rfft(x: Term, length: Term) -> ComplexTensor:
    return ComplexTensor(spectra.rfft(x, static_sizes(length, 1)).value)


@converts("ComplexAbs", "Real", "Imag")
def _complex_to_real(x: ComplexTensor, *, node: TfNode, build: GraphBuilder) -> Term:
    parts = Term(build, x.parts)
    if node.op_type == "ComplexAbs":
        return spectra.magnitude(parts)
    return parts.select(int(node.op_type == "Imag"), -1)


@converts("Bucketize")
def _bucketize(x: Term, *, boundaries: Sequence[float] = ()) -> Term:
    return arithmetic.bucketize(x, boundaries)
