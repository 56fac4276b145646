"""Attention for a few queries of one head at a time, on keys and values that are packed first.

The scores of those queries stay in one core's cache, and no more of them ever exist.
"""

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, I32, named
from emery.kernels.elementwise import Elementwise
from emery.kernels.factors import FLOATS_ONLY, Factors
from emery.kernels.formula import Formula, Leaf, Term
from emery.kernels.panels import Packing, Pairing
from emery.kernels.tile import choose_tile
from emery.plan.attention.parts import Attention, Finished, arranged
from emery.plan.lowering.matmul import multiply
from emery.plan.steps import Steps
from emery.plan.strips import Strip, even_length, in_strips
from emery.plan.views import View

_STRIP_SCORES = 48 * 1024
# Each strip reads all the keys and values again, which takes this many rows to repay.
_LONG_STRIP_ROWS = 48
_LEAST_STRIP_ROWS = 24
_LEAST_STRIPS = 8


def lower(steps: Steps, attention: Attention, length: Size) -> None:
    """For the first `length` queries of each head."""
    batch, span = attention.key.shape[:-2], attention.key.shape[-1]
    queries = dim.product((*batch, length))
    share = dim.maximum(queries // _LEAST_STRIPS, _LEAST_STRIP_ROWS)
    cached = dim.maximum(_STRIP_SCORES // dim.maximum(span, 1), _LONG_STRIP_ROWS)
    lengths = (*[1] * len(batch), even_length(length, dim.minimum(share, cached)))
    with in_strips(steps, (*batch, length), lengths, attention.flops(queries), "") as strip:
        scores = strip.temporary(F32, (*(span.length for span in strip.spans), span))
        keys, values = (
            _packed(steps, strip, strip.of(view, len(batch)))
            for view in (attention.key, attention.value)
        )
        scoring = attention.on_scores(attention.scoring, scores, strip.of)
        _multiply(steps, strip, strip.of(attention.query), keys, scoring)
        attention.normalise(steps, scores, strip.of)
        _multiply(steps, strip, scores, values, arranged(attention.result, strip.of))


def _factors(steps: Steps) -> Factors:
    return Factors(named("bf16"), named("bf16")) if steps.precision == "bf16" else FLOATS_ONLY


def _multiply(steps: Steps, strip: Strip, left: View, panels: View, finished: Finished) -> None:
    factors, depth = _factors(steps), left.shape[-1]
    if factors != FLOATS_ONLY:
        whole = factors.steps(depth) * factors.per_word
        rounded = strip.temporary(factors.left, (*left.shape[:-1], whole))
        if whole != depth:
            steps.clear(rounded.cut(-1, depth, whole - depth))
        terms = Term(Leaf.OPERAND, F32, holds=0), Term("ToBf16", factors.left, (0,), ())
        steps.run(
            Elementwise(left.shape, Formula(terms, (left.access, rounded.access))), [left, rounded]
        )
        left = rounded
    multiply(steps, left, panels, *finished, packed=True, factors=factors)


def _packed(steps: Steps, strip: Strip, matrix: View) -> View:
    depth, columns = matrix.shape[-2:]
    width = choose_tile(steps.target, columns).columns
    panels = strip.temporary(F32, (dim.ceil_divide(columns, width), depth, width))
    steps.run(Packing(depth, columns, matrix.strides[-2:], width), [matrix, panels])
    strip.preparing += 1
    if _factors(steps) == FLOATS_ONLY:
        return panels
    words = strip.temporary(I32, (panels.shape[0], _factors(steps).steps(depth), width))
    steps.run(Pairing(panels.shape[0], depth, width), [panels, words])
    strip.preparing += 1
    return words
