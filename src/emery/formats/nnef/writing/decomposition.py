"""Decompose the IR's operators into those that NNEF has."""

import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np

from emery.base import dim
from emery.base.dtypes import BOOL, F32
from emery.formats.common.images import to_nchw, to_nhwc
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter
from emery.ops.checks import require_static, resolve_axis, shape_with_size
from emery.ops.conv_pool import NHWC_SUFFIX
from emery.ops.movement import axis_slices
from emery.ops.terms import Term

# Abramowitz and Stegun's 7.1.26, whose error is below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
# Not every reader supports NNEF's `gather`, so one Gather may become up to this many slices.
_MAX_SLICES = 256


def _erf(x: Term) -> Term:
    t = 1 / (x.op("Abs") * _ERF_SCALE + 1)
    tail = t * _ERF_COEFFICIENTS[0]
    for coefficient in _ERF_COEFFICIENTS[1:]:
        tail = (tail + coefficient) * t
    return (1 - tail * (-(x * x)).op("Exp")) * x.op("Sign")


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).op("Tanh") + 1)
    return x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1)


def _clip(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x.op("Max", low) if low else x
    return x.op("Min", high) if high else x


def _round_to_even(x: Term) -> Term:
    below = x.op("Floor")
    is_odd = below > (below * 0.5).op("Floor") * 2
    return ((x - below > 0.5) | ((x - below).equals(0.5) & is_odd)).where(below + 1, below)


def _layer_normalization(
    x: Term, scale: Term, bias: Term | None = None, *, axis: int, epsilon: float
) -> Term:
    axes: list = [*range(resolve_axis(axis, x.value.rank), x.value.rank)]
    centered = x - x.op("ReduceMean", axes)
    variance = (centered * centered).op("ReduceMean", axes)
    return (centered / (variance + epsilon).op("Sqrt") * scale).add_optional(bias)


def _log_softmax(x: Term, axis: int) -> Term:
    shifted = x - x.op("ReduceMax", [axis])
    return shifted - shifted.op("Exp").op("ReduceSum", [axis]).op("Log")


def _softplus(x: Term) -> Term:
    return x.op("Relu") + ((-x.op("Abs")).op("Exp") + 1).op("Log")


def _elu(x: Term, alpha: float) -> Term:
    return (x < 0).where((x.op("Exp") - 1) * alpha, x)


_DECOMPOSITIONS: dict[str, Callable[..., Term]] = {
    "Erf": _erf,
    "Gelu": _gelu,
    "Clip": _clip,
    "Round": _round_to_even,
    "LayerNormalization": _layer_normalization,
    "LogSoftmax": _log_softmax,
    "Softplus": _softplus,
    "Elu": _elu,
    "Selu": lambda x, alpha, gamma: _elu(x, alpha) * gamma,
    "Celu": lambda x, alpha: (x < 0).where(((x / alpha).op("Exp") - 1) * alpha, x),
    "Reciprocal": lambda x: 1 / x,
    "Expm1": lambda x: x.op("Exp") - 1,
    "Log1p": lambda x: (x + 1).op("Log"),
    "LeakyRelu": lambda x, alpha: (x < 0).where(x * alpha, x),
    "PRelu": lambda x, slope: (x < 0).where(x * slope, x),
    "ThresholdedRelu": lambda x, alpha: (x > alpha).where(x, 0),
    "Softsign": lambda x: x / (x.op("Abs") + 1),
    "Swish": lambda x, alpha: x * (x * alpha).op("Sigmoid"),
    "Mish": lambda x: x * _softplus(x).op("Tanh"),
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).op("Clip", 0, 1),
    "HardSwish": lambda x: x * (x / 6 + 0.5).op("Clip", 0, 1),
    "IsNaN": lambda x: x.equals(x).op("Not"),
}


def _decompose_float(build: Rewriter, node: Node) -> Value | None:
    if node.op.name not in _DECOMPOSITIONS or node.operands[0].dtype != F32:
        return None
    terms = (value and Term(build, value) for value in node.inputs)
    return _DECOMPOSITIONS[node.op.name](*terms, **node.attributes).value


def _decompose_boolean(build: Rewriter, node: Node) -> Value | None:
    """Decompose Xor, Equal and the cast to f32 of booleans."""
    a, b = (Term(build, value) for value in (node.operands[0], node.operands[-1]))
    if a.value.dtype != BOOL:
        return None
    if node.op.name == "Cast" and node.output.dtype == F32:
        return a.where(build.constant(1, F32), 0).value
    if node.op.name in ("Xor", "Equal"):
        differs = (a | b) & (a & b).op("Not")
        return (differs if node.op.name == "Xor" else differs.op("Not")).value
    return None


def _cast_to_bool(build: Rewriter, node: Node) -> Value | None:
    x = Term(build, node.operands[0])
    if node.op.name != "Cast" or node.output.dtype != BOOL or x.value.dtype == BOOL:
        return None
    return x.cast(F32).equals(0).op("Not").value


def _split_to_slices(build: Rewriter, node: Node) -> list[Value] | None:
    if node.op.name != "Split":
        return None
    axis = node.attributes["axis"]
    ends = [0, *itertools.accumulate(require_static(part.shape[axis]) for part in node.outputs)]
    return [build.slice(node.operands[0], axis, *span) for span in itertools.pairwise(ends)]


def _backward_slice(build: Rewriter, node: Node) -> Value | None:
    """Replace a slice with a negative step, which tract cannot read, by a Gather."""
    slices = axis_slices(node.inputs) if node.op.name == "Slice" else None
    if not slices or not any(part.step < 0 for part in slices):
        return None
    if any(part.step < 0 and not 0 < require_static(part.length) <= _MAX_SLICES for part in slices):
        return None
    x = node.operands[0]
    for axis, (start, step, length) in enumerate(slices):
        if step > 0:
            x = build.op("Slice", x, [start], [start + step * length], [axis], [step])
        else:
            x = build.op(
                "Gather", x, [start + step * i for i in range(require_static(length))], axis=axis
            )
    return x


def _expand_to_tile(build: Rewriter, node: Node) -> Value | None:
    if node.op.name != "Expand":
        return None
    x, shape = node.operands[0], node.output.shape
    x = build.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    return build.op("Tile", x, [1 if a == b else b for a, b in zip(x.shape, shape, strict=True)])


def _gather_to_slices(build: Rewriter, node: Node) -> Value | None:
    """Replace a Gather of constant indices, as from padding or resizing, by a few slices."""
    if node.op.name != "Gather" or (indices := node.operands[1].array) is None or not indices.size:
        return None
    x = Term(build, node.operands[0])
    axis = resolve_axis(node.attributes["axis"], x.value.rank)
    size, flat = require_static(x.shape[axis]), indices.ravel()
    flat = np.where(flat < 0, flat + size, flat)
    if flat.min() < 0 or flat.max() >= size:
        return None
    # Upsampling repeats each position, so first try slices of a tensor with such repeats.
    for times in sorted({len(flat) // size, 1} - {0}, reverse=True):
        if runs := _find_runs(flat, size, times):
            repeats: list = [times if i == axis + 1 else 1 for i in range(x.value.rank + 1)]
            if times > 1:
                tiled = x.op("Unsqueeze", [axis + 1]).op("Tile", repeats)
                x = tiled.reshape(*shape_with_size(x.value, axis, size * times))
            parts = (x.slice(axis, *run) for run in runs)
            return x.op_on("Concat", *parts, axis=axis).reshape(*node.output.shape).value
    return None


def _find_runs(indices: np.ndarray, size: int, times: int) -> list[tuple[int, int]] | None:
    """Return slices that concatenate to `indices`, or None if that takes too many.

    The slices are of an axis of `size` positions, each of which is repeated `times` times.
    """
    available, runs = np.arange(size).repeat(times), list[tuple[int, int]]()
    while indices.size and len(runs) < _MAX_SLICES:
        repeated = min(int(np.argmin(np.append(indices == indices[0], False))), times)
        start = (int(indices[0]) + 1) * times - repeated
        span = available[start:][: len(indices)]
        length = int(np.argmin(np.append(span == indices[: len(span)], False)))
        runs.append((start, start + length))
        indices = indices[length:]
    return None if indices.size else runs


def _nhwc_to_nchw(build: Rewriter, node: Node) -> Value | None:
    if not node.op.name.endswith(NHWC_SUFFIX):
        return None
    x, *rest = (Term(build, value) for value in node.operands)
    name = node.op.name.removesuffix(NHWC_SUFFIX)
    return to_nhwc(to_nchw(x).op(name, *rest, **node.attributes)).value


def has_static_shapes(values: Iterable[Value]) -> bool:
    """Whether the shapes and the known elements of `values` are free of symbols."""
    return all(
        not dim.symbols_of(v.shape) and (v.known is None or v.array is not None) for v in values
    )


def decompose(build: Rewriter, node: Node) -> Value | list[Value] | None:
    """The rewrite rule that applies the first decomposition that matches a node."""
    if not has_static_shapes([*node.operands, *node.outputs]):
        return None
    rules = (
        _decompose_float,
        _decompose_boolean,
        _cast_to_bool,
        _split_to_slices,
        _backward_slice,
        _expand_to_tile,
        _gather_to_slices,
        _nhwc_to_nchw,
    )
    return next(filter(None, (rule(build, node) for rule in rules)), None)
