"""Elementwise operators, reductions, normalizations and products."""

from collections.abc import Callable, Sequence

from emery.base import dim
from emery.base.dtypes import F32, I64
from emery.base.errors import UnsupportedOperatorError
from emery.formats.common import arithmetic
from emery.formats.nnef.names import BINARY, UNARY
from emery.formats.nnef.operators.registry import (
    Terms,
    aligned,
    alike,
    converts,
    element_type,
    of_rank,
)
from emery.formats.nnef.syntax import Call
from emery.ops.checks import resolve_axes
from emery.ops.terms import Term

_UNARY = UNARY | {
    "softplus": "Softplus",
    "copy": "Identity",
    "rcp": "Reciprocal",
    "recip": "Reciprocal",
    "silu": "Swish",
    "tract_core_silu": "Swish",
    "tract_core_erf": "Erf",
    "tract_core_hard_swish": "HardSwish",
    "tract_core_round_even": "Round",
    "tract_core_is_nan": "IsNaN",
    "tract_core_gelu_exact": "Gelu",
}
_UNARY_FORMULAS: dict[str, Callable[[Term], Term]] = {
    "sqr": lambda x: x * x,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x.op("Sqrt").op("Reciprocal"),
    "round": lambda x: (x + 0.5).op("Floor"),
    "tract_round": lambda x: (x.op("Abs") + 0.5).op("Floor") * x.op("Sign"),
}
_BINARY = BINARY | {"ne": "Equal", "tract_core_xor": "Xor"}
_REDUCTIONS = {
    "sum_reduce": "ReduceSum",
    "mean_reduce": "ReduceMean",
    "max_reduce": "ReduceMax",
    "min_reduce": "ReduceMin",
    "any_reduce": "ReduceMax",
    "all_reduce": "ReduceMin",
    "tract_core_product_reduce": "ReduceProd",
}


@converts(*_UNARY, *_UNARY_FORMULAS)
def _unary(x: Term, *, call: Call) -> Term:
    name = call.operator
    return x.op(_UNARY[name]) if name in _UNARY else _UNARY_FORMULAS[name](x)


@converts(*_BINARY)
def _binary(x: Term, y: Term, *, call: Call) -> Term:
    result = x.op_on(_BINARY[call.operator], *aligned(*alike(x, y)))
    return result.op("Not") if call.operator == "ne" else result


@converts("select")
def _select(condition: Term, true_value: Term, false_value: Term) -> Term:
    return condition.op_on("Where", *aligned(condition, *alike(true_value, false_value)))


@converts("clamp")
def _clamp(x: Term, a: Term, b: Term) -> Term:
    x, low, high = aligned(*alike(x, a, b))
    return x.op("Min", high).op("Max", low)


@converts("prelu", "leaky_relu")
def _leaky(x: Term, alpha: Term) -> Term:
    x, slope = aligned(*alike(x, alpha))
    return (x < 0).where(x * slope, x)


@converts("elu")
def _elu(x: Term, alpha: float = 1.0) -> Term:
    return x.op("Elu", alpha=alpha)


@converts("tract_core_pow_const")
def _power(input: Term, exponent: float) -> Term:
    return input.op("Pow", exponent)


@converts("tract_core_gelu_approx", "tract_transformers_gelu_approx")
def _gelu(input: Term, fast_impl: bool = False) -> Term:
    if fast_impl:
        raise UnsupportedOperatorError("its fast form is not supported")
    return input.op("Gelu", approximate="tanh")


@converts("tract_core_is_inf")
def _is_infinite(input: Term, detect_positive: int = 1, detect_negative: int = 1) -> Term:
    return input.op("IsInf", detect_positive=detect_positive, detect_negative=detect_negative)


@converts("cast", "tract_core_cast")
def _cast(input: Term, to: str = "", *, call: Call) -> Term:
    return input.cast(element_type(to or call.element or "scalar"))


@converts(*_REDUCTIONS)
def _reduce(input: Term, axes: Sequence[int], normalize: bool = False, *, call: Call) -> Term:
    name = "ReduceMean" if normalize else _REDUCTIONS[call.operator]
    return arithmetic.reduced(input, name, (a for a in axes if a < input.value.rank), True)


def _along_one_axis(x: Term, axes: Sequence[int]) -> tuple[Term, list[int]]:
    """With `axes` moved to the end and merged, and the order that the axes then had."""
    listed = sorted(resolve_axes(axes, x.value.rank))
    order = [axis for axis in range(x.value.rank) if axis not in listed] + listed
    moved, kept = x.transpose(*order), x.value.rank - len(listed)
    return moved.reshape(*moved.shape[:kept], dim.product(moved.shape[kept:])), order


@converts(
    "argmax_reduce",
    "argmin_reduce",
    "tract_core_argmax_reduce_last",
    "tract_core_argmin_reduce_last",
)
def _position_of_extreme(input: Term, axes: Sequence[int], *, call: Call) -> Term:
    name, is_last = "ArgMax" if "max" in call.operator else "ArgMin", call.operator.endswith("last")
    found = _along_one_axis(input, axes)[0].op(name, axis=-1, select_last_index=int(is_last))
    return found.reshape(*(1 if axis in axes else size for axis, size in enumerate(input.shape)))


@converts("softmax", "tract_core_softmax", "tract_core_log_softmax")
def _softmax(x: Term, axes: Sequence[int] = (1,), *, call: Call) -> Term:
    name = "LogSoftmax" if "log" in call.operator else "Softmax"
    if len(axes) == 1:
        return x.op(name, axis=axes[0])
    rows, order = _along_one_axis(x, axes)
    shares = rows.op(name).reshape(*(x.shape[axis] for axis in order))
    return shares.transpose(*map(order.index, range(len(order))))


@converts("batch_normalization")
def _batch_normalization(
    input: Term, mean: Term, variance: Term, offset: Term, scale: Term, epsilon: float
) -> Term:
    x, mean, variance, offset, scale = aligned(*alike(input, mean, variance, offset, scale))
    gain = scale / (variance + epsilon).op("Sqrt")
    return x * gain + (offset - mean * gain)


@converts("tract_core_rms_norm", "tract_transformers_rms_norm")
def _root_mean_square(input: Term, axis: int, eps: float = 1e-6) -> Term:
    x = input.cast(F32)
    return (x / ((x * x).op("ReduceMean", [axis]) + eps).op("Sqrt")).cast(input.value.dtype)


@converts("tract_onnx_lrn")
def _local_response(input: Term, alpha: float, beta: float, bias: float, size: int) -> Term:
    return input.op("LRN", size=size, alpha=alpha, beta=beta, bias=bias)


@converts("tract_core_cumsum")
def _running_sum(input: Term, axis: int, exclusive: int = 0, reverse: int = 0) -> Term:
    return input.op("CumSum", input.build.size(axis), exclusive=exclusive, reverse=reverse)


@converts("tract_core_topk")
def _largest(input: Term, k: Term, axis: int, largest: int) -> list[Term]:
    return input.op_outputs("TopK", k.cast(I64).reshape(1), axis=axis, largest=largest)


@converts("matmul")
def _product(A: Term, B: Term, transposeA: bool = False, transposeB: bool = False) -> Term:
    a, b = (of_rank(x, max(A.value.rank, B.value.rank, 2)) for x in alike(A, B))
    return arithmetic.product(a, b, transposeA, transposeB)


@converts("linear")
def _linear(input: Term, filter: Term, bias: Term | None = None) -> Term:
    result = _product(input, filter, transposeB=True)
    return arithmetic.total(*aligned(*alike(result, bias))) if bias else result


@converts("tract_core_einsum")
def _einsum(inputs: Terms, expr: str, acc: str, output: str = "") -> Term:
    """A letter that only the result has is an axis of size 1."""
    given, _, wanted = expr.partition("->")
    equation = f"{given}->{''.join(letter for letter in wanted if letter in given)}"
    result = inputs[0].op_on(
        "Einsum", *(x.cast(element_type(acc)) for x in inputs), equation=equation
    )
    added = [axis for axis, letter in enumerate(wanted) if letter not in given]
    return result.op("Unsqueeze", [*added]).cast(element_type(output or acc))
