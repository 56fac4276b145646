"""Spell QuantizeLinear and DequantizeLinear in the few cheap operations that end a kernel."""

from collections.abc import Sequence

import numpy as np

from emery.base.dtypes import F32, I32, INTEGERS, ROUNDING_MAGIC, integer_range
from emery.ir.graph import Graph, Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import producer_skipping
from emery.ir.rewrite import Rewriter, Rule, on, rewrite
from emery.ops.terms import Term

_SHIFT_BITS = int(np.float32(ROUNDING_MAGIC).view(I32))
_BEYOND_ANY_LEVEL = 2.0**20
_MOST_DISTRIBUTED = 4
_LARGEST_GAIN = 1e37


def _has_kernel(node: Node, real: Value, levels: Value) -> bool:
    is_plain = real.dtype == node.operands[1].dtype == F32 and not node.attributes["block_size"]
    return is_plain and levels.dtype in INTEGERS


def _is_quantization(node: Node | None) -> bool:
    if not node or node.op.name != "QuantizeLinear" or node.attributes["precision"] is not None:
        return False
    return _has_kernel(node, node.operands[0], node.output) and node.output.dtype.itemsize <= 2


def _parameters(build: Rewriter, node: Node) -> tuple[Term, Term]:
    """The scale and the zero point, in f32 and along their axis."""
    x, scale, zero = node.operands[0], node.operands[1], node.optional_input(2)
    shape = (
        ()
        if scale.size == 1
        else (scale.size, *[1] * (x.rank - 1 - node.attributes["axis"] % x.rank))
    )
    given = (
        Term(build, zero).cast(F32).reshape(*shape) if zero else Term(build, build.constant(0, F32))
    )
    return Term(build, scale).reshape(*shape), given


def _in_steps(build: Rewriter, x: Value, scale: Term) -> Term:
    """What was computed is already less exact than a multiplication by the reciprocal."""
    known = scale.value.array
    if not producer_skipping(x, lambda node: Trait.VIEW in node.op.traits):
        return Term(build, x) / scale
    if known is None:
        return Term(build, x) * (1 / scale).op("Clip", -_LARGEST_GAIN, _LARGEST_GAIN)
    if not ((known > 1 / _LARGEST_GAIN) & (known < _LARGEST_GAIN)).all():
        return Term(build, x) / scale
    gain = scale.op("Reciprocal")
    return gain * x if gain.value.rank else _scaled(build, x, gain, _MOST_DISTRIBUTED)


def _scaled(build: Rewriter, x: Value, gain: Term, depth: int) -> Term:
    """`x` times a positive `gain`, which joins the constants that `x` was made with."""
    node = x.producer if depth and build.has_one_use(x) else None
    name, operands = (node.op.name, node.operands) if node else ("", [])
    if node and name == "Mul" and operands[1].array is not None:
        return Term(build, operands[0]) * (gain * operands[1])
    if node and name in ("Relu", "Clip") and all(bound.array is not None for bound in operands[1:]):
        bounds = (bound and gain * bound for bound in node.inputs[1:])
        return _scaled(build, operands[0], gain, depth - 1).op(name, *bounds)
    if name == "Add" and all(map(_takes_gain, operands)):
        first, second = (_scaled(build, part, gain, depth - 1) for part in operands)
        return first + second
    return Term(build, x) * gain


def _takes_gain(x: Value) -> bool:
    node = x.producer
    return x.array is not None or bool(
        node and node.op.name == "Mul" and node.operands[1].array is not None
    )


def _clipped(steps: Term, zero: float, dtype: np.dtype) -> Term:
    low, high = (limit - zero for limit in integer_range(dtype))
    node = steps.value.producer
    if node and node.op.name == "Relu":
        steps, low = Term(steps.build, node.operands[0]), max(low, 0)
    return steps.op("Clip", low, high)


def as_levels(steps: Term, zero: Term, dtype: np.dtype) -> Term:
    """Rounded to even, moved by `zero`, and saturated. NaN gets an arbitrary level."""
    if (known := zero.value.scalar) is None:
        near = steps.op("Clip", -_BEYOND_ANY_LEVEL, _BEYOND_ANY_LEVEL) + ROUNDING_MAGIC
        levels = near.op("BitCast", to=I32) + (zero.cast(I32) - _SHIFT_BITS)
        return levels.op("Clip", *integer_range(dtype)).cast(dtype)
    # An odd zero point would change which way a tie goes, and so is added afterwards.
    odd = int(known) % 2
    shifted = _clipped(steps, known, dtype) + (ROUNDING_MAGIC + known - odd)
    return (shifted.op("BitCast", to=I32) + odd).cast(dtype)


@on("QuantizeLinear")
def quantize(build: Rewriter, node: Node) -> Value | None:
    if not _is_quantization(node):
        return None
    scale, zero = _parameters(build, node)
    return as_levels(_in_steps(build, node.operands[0], scale), zero, node.output.dtype).value


def round_in_floats(build: Rewriter, node: Node) -> Value | None:
    """Levels that are dequantized at once, and by nothing else, are never made."""
    levels, maker = node.operands[0], node.operands[0].producer
    if not maker or not _is_quantization(maker):
        return None
    (before, zero), (after, same_zero) = _parameters(build, maker), _parameters(build, node)
    known = zero.value.scalar
    if known is None or known != same_zero.value.scalar or not build.has_one_use(levels):
        return None
    if not _has_kernel(node, node.output, levels):
        return None
    steps = _clipped(_in_steps(build, maker.operands[0], before), known, levels.dtype)
    return (steps.op("Round") * after).value


@on("DequantizeLinear")
def dequantize(build: Rewriter, node: Node) -> Value | None:
    if not _has_kernel(node, node.output, node.operands[0]):
        return None
    (scale, zero), levels = _parameters(build, node), Term(build, node.operands[0]).cast(F32)
    return ((levels if zero.value.scalar == 0 else levels - zero) * scale).value


def requantize(graph: Graph, tidy: Sequence[Rule]) -> None:
    # Of two products that are added, one must be stored, and levels are the smallest form.
    users = graph.users()

    def is_fresh(x: Value) -> bool:
        levels = (
            x.producer.operands[0]
            if x.producer and x.producer.op.name == "DequantizeLinear"
            else None
        )
        return bool(levels and _is_quantization(levels.producer) and len(users[levels]) == 1)

    stored = {
        node.operands[0]
        for node in graph.nodes
        if node.op.name == "Add" and all(map(is_fresh, node.operands))
    }

    @on("DequantizeLinear")
    def unless_stored(build: Rewriter, node: Node) -> Value | None:
        return None if node.output in stored else round_in_floats(build, node)

    rewrite(graph, (*tidy, unless_stored, dequantize))
    rewrite(graph, (*tidy, quantize))
