"""Attention for a few queries of one head at a time, on keys and values that are packed first.

The scores of those queries stay in one core's cache, and no more of them ever exist.
"""

from emery.backends.cpu.attention.operands import Attention, Finished, arranged
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.packing import Packing, Pairing
from emery.backends.cpu.lowering.matmul import multiply
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.operand_types import F32_OPERANDS, OperandTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.strip_mining import Strip, even_length, in_strips
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I32, dtype_named
from emery.plan.views import View

_STRIP_SCORES = 48 * 1024
# Each strip reads all the keys and values again, which takes this many rows to repay.
_LONG_STRIP_ROWS = 48
_LEAST_STRIP_ROWS = 24
_LEAST_STRIPS = 8


def lower(builder: PlanBuilder, attention: Attention, length: Size) -> None:
    """For the first `length` queries of each head."""
    batch, span = attention.key.shape[:-2], attention.key.shape[-1]
    queries = dim.product((*batch, length))
    share = dim.maximum(queries // _LEAST_STRIPS, _LEAST_STRIP_ROWS)
    cached = dim.maximum(_STRIP_SCORES // dim.maximum(span, 1), _LONG_STRIP_ROWS)
    lengths = (*[1] * len(batch), even_length(length, dim.minimum(share, cached)))
    with in_strips(builder, (*batch, length), lengths, attention.flops(queries), "") as strip:
        scores = strip.temporary(F32, (*(span.length for span in strip.spans), span))
        keys, values = (
            _packed(builder, strip, strip.of(view, len(batch)))
            for view in (attention.key, attention.value)
        )
        scoring = attention.on_scores(attention.scoring, scores, strip.of)
        _multiply(builder, strip, strip.of(attention.query), keys, scoring)
        attention.normalize(builder, scores, strip.of)
        _multiply(builder, strip, scores, values, arranged(attention.result, strip.of))


def _factors(builder: PlanBuilder) -> OperandTypes:
    return (
        OperandTypes(dtype_named("bf16"), dtype_named("bf16"))
        if builder.precision == "bf16"
        else F32_OPERANDS
    )


def _multiply(
    builder: PlanBuilder, strip: Strip, left: View, panels: View, finished: Finished
) -> None:
    factors, depth = _factors(builder), left.shape[-1]
    if factors != F32_OPERANDS:
        whole = factors.k_iterations(depth) * factors.per_word
        rounded = strip.temporary(factors.a, (*left.shape[:-1], whole))
        if whole != depth:
            builder.clear(rounded.slice(-1, depth, whole - depth))
        terms = Instruction(Leaf.OPERAND, F32, holds=0), Instruction("ToBf16", factors.a, (0,), ())
        builder.add_kernel(
            Elementwise(left.shape, Formula(terms, (left.access, rounded.access))), [left, rounded]
        )
        left = rounded
    multiply(builder, left, panels, *finished, packed=True, factors=factors)


def _packed(builder: PlanBuilder, strip: Strip, matrix: View) -> View:
    depth, columns = matrix.shape[-2:]
    width = choose_tile(builder.target, columns).columns
    panels = strip.temporary(F32, (dim.ceil_divide(columns, width), depth, width))
    builder.add_kernel(Packing(depth, columns, matrix.strides[-2:], width), [matrix, panels])
    strip.preparing += 1
    if _factors(builder) == F32_OPERANDS:
        return panels
    words = strip.temporary(I32, (panels.shape[0], _factors(builder).k_iterations(depth), width))
    builder.add_kernel(Pairing(panels.shape[0], depth, width), [panels, words])
    strip.preparing += 1
    return words
