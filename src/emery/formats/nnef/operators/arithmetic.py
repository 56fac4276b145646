"""Elementwise operators, reductions, normalizations and matrix multiplication."""

import math
from collections.abc import Callable, Sequence

from emery.base import dim
from emery.base.dtypes import BOOL, F32, I64, INTEGERS
from emery.formats.common import arithmetic
from emery.formats.nnef.elementwise import BINARY, UNARY
from emery.formats.nnef.operators.registry import (
    Terms,
    align_ranks,
    converts,
    element_type,
    extend_rank,
    is_block_quantized,
    promote,
)
from emery.formats.nnef.syntax import Invocation
from emery.ops.checks import resolve_axes, resolve_axis
from emery.ops.terms import Term

_UNARY_DECOMPOSITIONS: dict[str, Callable[[Term], Term]] = {
    "sqr": lambda x: x * x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "round": lambda x: (x + 0.5).op("Floor"),
    "tract_round": lambda x: (x.op("Abs") + 0.5).op("Floor") * x.op("Sign"),
    "tract_core_bitnot": lambda x: x.op("Not" if x.value.dtype == BOOL else "BitwiseNot"),
}
_BITWISE = {f"tract_core_bit{name.lower()}": name for name in ("And", "Or", "Xor")}
_ROUNDINGS = ("floor", "ceil", "tract_round", "tract_core_round_even")
_REDUCTIONS = {
    "sum_reduce": "ReduceSum",
    "mean_reduce": "ReduceMean",
    "max_reduce": "ReduceMax",
    "min_reduce": "ReduceMin",
    "any_reduce": "ReduceMax",
    "all_reduce": "ReduceMin",
    "tract_core_product_reduce": "ReduceProd",
}


@converts(*UNARY, *_UNARY_DECOMPOSITIONS)
def _unary(x: Term, *, invocation: Invocation) -> Term:
    name = invocation.operator
    if name in _ROUNDINGS and x.value.dtype in INTEGERS:
        return x
    return x.op(UNARY[name]) if name in UNARY else _UNARY_DECOMPOSITIONS[name](x)


@converts(*BINARY)
def _binary(x: Term, y: Term, *, invocation: Invocation) -> Term:
    result = x.op_on(BINARY[invocation.operator], *align_ranks(*promote(x, y)))
    return result.op("Not") if invocation.operator == "ne" else result


@converts(*_BITWISE)
def _bitwise(x: Term, y: Term, *, invocation: Invocation) -> Term:
    x, y = align_ranks(*promote(x, y))
    name = _BITWISE[invocation.operator]
    return x.op(name if x.value.dtype == BOOL else f"Bitwise{name}", y)


@converts("tract_shl", "tract_shr")
def _shift(x: Term, y: Term, *, invocation: Invocation) -> Term:
    direction = "LEFT" if invocation.operator == "tract_shl" else "RIGHT"
    return x.op_on("BitShift", *align_ranks(*promote(x, y)), direction=direction)


@converts("select")
def _select(condition: Term, true_value: Term, false_value: Term) -> Term:
    return condition.op_on("Where", *align_ranks(condition, *promote(true_value, false_value)))


@converts("clamp")
def _clamp(x: Term, a: Term, b: Term) -> Term:
    x, low, high = align_ranks(*promote(x, a, b))
    return x.op("Min", high).op("Max", low)


@converts("prelu", "leaky_relu")
def _leaky_relu(x: Term, alpha: Term) -> Term:
    x, slope = align_ranks(*promote(x, alpha))
    return (x < 0).where(x * slope, x)


@converts("elu")
def _elu(x: Term, alpha: float = 1.0) -> Term:
    return x.op("Elu", alpha=alpha)


@converts("tract_core_pow_const")
def _power(input: Term, exponent: float) -> Term:
    return input.op("Pow", exponent)


@converts("tract_core_gelu_approx", "tract_transformers_gelu_approx")
def _gelu(input: Term, fast_impl: bool = False) -> Term:
    if fast_impl:  # This one has a square in place of the cube.
        inner = (input + input * input * 0.044715) * math.sqrt(2 / math.pi)
        return input * 0.5 * (inner.op("Tanh") + 1)
    return input.op("Gelu", approximate="tanh")


@converts("tract_core_is_inf")
def _is_infinite(input: Term, detect_positive: int = 1, detect_negative: int = 1) -> Term:
    return input.op("IsInf", detect_positive=detect_positive, detect_negative=detect_negative)


@converts("cast", "tract_core_cast")
def _cast(input: Term, to: str = "", *, invocation: Invocation) -> Term:
    return input.cast(element_type(to or invocation.type_name or "scalar"))


@converts(*_REDUCTIONS)
def _reduce(
    input: Term, axes: Sequence[int], normalize: bool = False, *, invocation: Invocation
) -> Term:
    name = "ReduceMean" if normalize else _REDUCTIONS[invocation.operator]
    return arithmetic.reduce(input, name, (a for a in axes if a < input.value.rank), True)


def _merge_axes(x: Term, axes: Sequence[int]) -> tuple[Term, list[int]]:
    """Move `axes` to the end and merge them into one. Also return the permutation that was used."""
    merged = sorted(resolve_axes(axes, x.value.rank))
    order = [axis for axis in range(x.value.rank) if axis not in merged] + merged
    permuted, kept = x.transpose(*order), x.value.rank - len(merged)
    return permuted.reshape(*permuted.shape[:kept], dim.product(permuted.shape[kept:])), order


@converts(
    "argmax_reduce",
    "argmin_reduce",
    "tract_core_argmax_reduce_last",
    "tract_core_argmin_reduce_last",
)
def _arg_reduce(input: Term, axes: Sequence[int], *, invocation: Invocation) -> Term:
    name = "ArgMax" if "max" in invocation.operator else "ArgMin"
    is_last = invocation.operator.endswith("last")
    indices = _merge_axes(input, axes)[0].op(name, axis=-1, select_last_index=int(is_last))
    return indices.reshape(*(1 if axis in axes else size for axis, size in enumerate(input.shape)))


@converts("softmax", "tract_core_softmax", "tract_core_log_softmax")
def _softmax(x: Term, axes: Sequence[int] = (1,), exp: str = "", *, invocation: Invocation) -> Term:
    """Convert a softmax. `exp` once chose an approximation, and tract now ignores it too."""
    name = "LogSoftmax" if "log" in invocation.operator else "Softmax"
    if len(axes) == 1:
        return x.op(name, axis=axes[0])
    rows, order = _merge_axes(x, axes)
    probabilities = rows.op(name).reshape(*(x.shape[axis] for axis in order))
    return probabilities.transpose(*map(order.index, range(len(order))))


@converts("batch_normalization")
def _batch_normalization(
    input: Term, mean: Term, variance: Term, offset: Term, scale: Term, epsilon: float
) -> Term:
    x, mean, variance, offset, scale = align_ranks(*promote(input, mean, variance, offset, scale))
    multiplier = scale / (variance + epsilon).op("Sqrt")
    return x * multiplier + (offset - mean * multiplier)


@converts("tract_core_rms_norm", "tract_transformers_rms_norm")
def _rms_norm(input: Term, axis: int, eps: float = 1e-6) -> Term:
    x = input.cast(F32)
    return (x / ((x * x).op("ReduceMean", [axis]) + eps).op("Sqrt")).cast(input.value.dtype)


@converts("tract_core_scaled_rms_norm")
def _scaled_rms_norm(
    input: Term, scale: Term, axis: int, eps: float = 1e-6, out_dt: str = "", scale_dt: str = ""
) -> Term:
    normalized = _rms_norm(input.cast(F32), axis, eps).cast(element_type(scale_dt or "f32"))
    trailing = input.value.rank - 1 - resolve_axis(axis, input.value.rank)
    scaled = normalized.cast(F32) * scale.cast(F32).reshape(input.shape[axis], *[1] * trailing)
    return scaled.cast(element_type(out_dt) if out_dt else input.value.dtype)


@converts("tract_onnx_lrn")
def _lrn(input: Term, alpha: float, beta: float, bias: float, size: int) -> Term:
    return input.op("LRN", size=size, alpha=alpha, beta=beta, bias=bias)


@converts("tract_core_cumsum")
def _cumulative_sum(input: Term, axis: int, exclusive: int = 0, reverse: int = 0) -> Term:
    return input.op("CumSum", input.build.size(axis), exclusive=exclusive, reverse=reverse)


@converts("tract_core_topk")
def _top_k(input: Term, k: Term, axis: int, largest: int) -> list[Term]:
    return input.op_outputs("TopK", k.cast(I64).reshape(1), axis=axis, largest=largest)


@converts("matmul")
def _matmul(A: Term, B: Term, transposeA: bool = False, transposeB: bool = False) -> Term:
    # tract multiplies along the blocks of such weights, whatever their flag says.
    if is_block_quantized(A):
        return arithmetic.matmul(A, B.cast(F32), False, transposeB).cast(B.value.dtype)
    if is_block_quantized(B):
        return arithmetic.matmul(A.cast(F32), B, transposeA, True).cast(A.value.dtype)
    a, b = (extend_rank(x, max(A.value.rank, B.value.rank, 2)) for x in promote(A, B))
    return arithmetic.matmul(a, b, transposeA, transposeB)


@converts("linear")
def _linear(input: Term, filter: Term, bias: Term | None = None) -> Term:
    result = _matmul(input, filter, transposeB=True)
    return arithmetic.add_n(*align_ranks(*promote(result, bias))) if bias else result


@converts("tract_core_einsum")
def _einsum(inputs: Terms, expr: str, acc: str, output: str = "") -> Term:
    """Convert einsum. A letter that occurs only in the output is an axis of size 1."""
    sources, _, target = expr.partition("->")
    equation = f"{sources}->{''.join(letter for letter in target if letter in sources)}"
    dtype = F32 if any(map(is_block_quantized, inputs)) else element_type(acc)
    result = inputs[0].op_on("Einsum", *(x.cast(dtype) for x in inputs), equation=equation)
    added = [axis for axis, letter in enumerate(target) if letter not in sources]
    return result.op("Unsqueeze", [*added]).cast(element_type(output or acc))
