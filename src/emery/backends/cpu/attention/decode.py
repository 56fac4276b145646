"""Attention for a token or a few, which would not repay packing the keys and values."""

from emery.backends.cpu.attention.operands import Attention, map_operands
from emery.backends.cpu.kernels.attention_decode import BLOCK_POSITIONS, DecodeScores, DecodeValues
from emery.backends.cpu.kernels.reduce import Reduce
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.ops.checks import static
from emery.plan.views import Buffer, View

_MOST_QUERIES = 4


def query_count(attention: Attention) -> Size:
    """How many of each head's queries are served here: all, or none."""
    key, value, length = attention.key, attention.value, attention.query.shape[-2]
    is_dense = key.strides[-2] == 1 and value.has_contiguous_rows
    is_static = not dim.symbols_of([key.shape[-2], value.shape[-1]])
    # Where the queries are as many as the keys, few of both are not worth more kernels.
    if not is_dense or not is_static or length == key.shape[-1]:
        return 0
    return length * dim.minimum(dim.maximum(_MOST_QUERIES + 1 - length, 0), 1)


def lower(builder: PlanBuilder, attention: Attention, length: Size) -> None:
    key, value = attention.key.moveaxis(-2, -1), attention.value
    (*heads, span, depth), columns = key.shape, value.shape[-1]
    # Heads that share their keys and values are just more rows.
    varying = (at + 1 for at in range(len(heads)) if (key.strides[at], value.strides[at]) != (0, 0))
    split = max(varying, default=0)
    batch, rows = (*heads[:split],), (*heads[split:], length)

    def part_of(view: View) -> View:
        return view.slice(-2, 0, length)

    def cache_strides(view: View) -> tuple[Size, ...]:
        return (*view.strides[:split], view.strides[-2])

    query, scores = attention.query, Buffer(F32, (*batch, *rows, span)).view
    formula, operands = attention.redirect_to_scores(attention.score_epilogue, scores, part_of)
    builder.add_kernel(
        DecodeScores(batch, rows, span, static(depth), query.strides, cache_strides(key), formula),
        [query, key, *operands],
        "few scores",
        attention.flops(dim.product((*batch, *rows))),
    )
    attention.add_softmax(builder, scores, part_of)
    sums = Buffer(F32, (*batch, *rows, dim.ceil_divide(span, BLOCK_POSITIONS), columns)).view
    weighing = DecodeValues(
        batch, rows, span, static(columns), scores.strides, cache_strides(value), sums.strides[:-1]
    )
    builder.add_kernel(weighing, [scores, value, sums], "values")
    formula, operands = map_operands(attention.output_epilogue, part_of)
    sums = sums.moveaxis(-2, -1)
    total = Reduce("ReduceSum", sums.shape[:-1], sums.shape[-1:], sums.access, formula)
    builder.add_kernel(total, [sums, *operands], "sum")
