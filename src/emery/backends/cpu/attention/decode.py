"""Decode: attention for one token or a few, which reads the KV cache in place without packing."""

from emery.backends.cpu.attention.operands import Attention, map_operands
from emery.backends.cpu.kernels.alternatives import at_most
from emery.backends.cpu.kernels.attention_decode import DecodeScores, DecodeValues
from emery.backends.cpu.kernels.reduce import Reduce
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.ops.checks import require_static
from emery.plan.views import Buffer, View


def query_count(attention: Attention) -> Size:
    """How many of each head's queries the decode path computes: all of them, or none."""
    key, value, length = attention.key, attention.value, attention.query.shape[-2]
    has_contiguous_rows = key.strides[-2] == 1 and value.has_contiguous_rows
    is_static = not dim.symbols_of([key.shape[-2], value.shape[-1]])
    # As many queries as keys means no KV cache. So short a sequence is not worth more kernels.
    if not has_contiguous_rows or not is_static or length == key.shape[-1]:
        return 0
    return length * at_most(length, tuning.MAX_DECODE_QUERIES)


def lower(builder: PlanBuilder, attention: Attention, length: Size) -> None:
    """Add the scores, softmax, values and sum steps for each head's first `length` queries."""
    key, value = attention.key.moveaxis(-2, -1), attention.value
    *heads, kv_length, key_size = key.shape
    value_size = value.shape[-1]
    # GQA: query heads that share their keys and values are just more rows.
    varying = (
        axis + 1 for axis in range(len(heads)) if (key.strides[axis], value.strides[axis]) != (0, 0)
    )
    split = max(varying, default=0)
    batch, rows = (*heads[:split],), (*heads[split:], length)

    def slice_queries(view: View) -> View:
        return view.slice(-2, 0, length)

    def cache_strides(view: View) -> tuple[Size, ...]:
        return (*view.strides[:split], view.strides[-2])

    query = attention.query
    scores = Buffer(F32, (*batch, *rows, kv_length)).view
    formula, operands = attention.redirect_to_scores(
        attention.score_epilogue, scores, slice_queries
    )
    builder.add_kernel(
        DecodeScores(
            batch,
            rows,
            kv_length,
            require_static(key_size),
            query.strides,
            cache_strides(key),
            formula,
        ),
        [query, key, *operands],
        "decode scores",
        attention.flops(dim.product((*batch, *rows))),
    )
    attention.add_softmax(builder, scores, slice_queries)
    blocks = dim.ceil_divide(kv_length, tuning.DECODE_BLOCK_POSITIONS)
    sums = Buffer(F32, (*batch, *rows, blocks, value_size)).view
    weighted_values = DecodeValues(
        batch,
        rows,
        kv_length,
        require_static(value_size),
        scores.strides,
        cache_strides(value),
        sums.strides[:-1],
    )
    builder.add_kernel(weighted_values, [scores, value, sums], "decode values")
    formula, operands = map_operands(attention.output_epilogue, slice_queries)
    sums = sums.moveaxis(-2, -1)
    total = Reduce("ReduceSum", sums.shape[:-1], sums.shape[-1:], sums.access, formula)
    builder.add_kernel(total, [sums, *operands], "decode sum")
