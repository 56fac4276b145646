"""Attention for a few queries of one head at a time, on keys and values that are packed first.

The scores of those queries stay in one core's cache, and no more of them ever exist.
"""

from emery.backends.cpu.attention.operands import Attention, FormulaWithOperands, map_operands
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.packing import PackPanels, PackBf16Pairs
from emery.backends.cpu.lowering.matmul import add_gemm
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
            _pack(builder, strip, strip.slice(view, len(batch)))
            for view in (attention.key, attention.value)
        )
        scoring = attention.redirect_to_scores(attention.score_epilogue, scores, strip.slice)
        _add_gemm(builder, strip, strip.slice(attention.query), keys, scoring)
        attention.add_softmax(builder, scores, strip.slice)
        _add_gemm(builder, strip, scores, values, map_operands(attention.output_epilogue, strip.slice))


def _operand_types(builder: PlanBuilder) -> OperandTypes:
    return (
        OperandTypes(dtype_named("bf16"), dtype_named("bf16"))
        if builder.precision == "bf16"
        else F32_OPERANDS
    )


def _add_gemm(
    builder: PlanBuilder, strip: Strip, left: View, panels: View, finished: FormulaWithOperands
) -> None:
    factors, depth = _operand_types(builder), left.shape[-1]
    if factors != F32_OPERANDS:
        whole = factors.k_iterations(depth) * factors.k_per_word
        rounded = strip.temporary(factors.a, (*left.shape[:-1], whole))
        if whole != depth:
            builder.clear(rounded.slice(-1, depth, whole - depth))
        terms = Instruction(Leaf.OPERAND, F32, holds=0), Instruction("ToBf16", factors.a, (0,), ())
        builder.add_kernel(
            Elementwise(left.shape, Formula(terms, (left.access, rounded.access))), [left, rounded]
        )
        left = rounded
    add_gemm(builder, left, panels, *finished, packed=True, factors=factors)


def _pack(builder: PlanBuilder, strip: Strip, matrix: View) -> View:
    depth, columns = matrix.shape[-2:]
    width = choose_tile(builder.target, columns).nr
    panels = strip.temporary(F32, (dim.ceil_divide(columns, width), depth, width))
    builder.add_kernel(PackPanels(depth, columns, matrix.strides[-2:], width), [matrix, panels])
    strip.hoisted_count += 1
    if _operand_types(builder) == F32_OPERANDS:
        return panels
    words = strip.temporary(I32, (panels.shape[0], _operand_types(builder).k_iterations(depth), width))
    builder.add_kernel(PackBf16Pairs(panels.shape[0], depth, width), [panels, words])
    strip.hoisted_count += 1
    return words
