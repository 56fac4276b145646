"""SparseAttention: causal GQA under a mask of blocks, computed as dense attention."""

import numpy as np

from emery.base.dtypes import BOOL, FLOATS, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.attention import attend, compute_dtype_for, mask_to_bias, merge_heads
from emery.ops.checks import INDEX_DTYPES, check_positive, check_rank, check_shape, common_dtype
from emery.ops.microsoft.grouped_attention import split_grouped_qkv
from emery.ops.microsoft.kv_cache import Chunk, keep_rows, take_first
from emery.ops.microsoft.rotary import rotate_queries_and_keys
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

_NAME = "microsoft:SparseAttention"


def _dense_layouts(row_starts: Term, columns: Term) -> Term:
    """Convert block masks from compressed sparse rows to [layout][query block][key block]."""
    build = row_starts.build
    for x in (row_starts, columns):
        check_rank(x.value, 2, 2)
        common_dtype([x.value], INDEX_DTYPES)
    (layouts, entries), blocks = columns.shape, row_starts.shape[1] - 1
    with build.requirements_for(_NAME) as context:
        check_shape(context, row_starts.value, layouts, blocks + 1)
    message = "block_row_indices has {}, but block_col_indices has {} columns"
    row_ends = row_starts.slice(1, 1, blocks + 1).value
    row_ends = check_range(build, row_ends, 0, entries, message, entries)
    # An entry's row is the count of rows that end before it. Padding lands in one more row.
    zeros, ones = build.full(0, I64, (layouts, entries + 1)), build.full(1, I64, row_ends.shape)
    marks = Term(build, zeros).op("ScatterElements", row_ends, ones, axis=1, reduction="add")
    rows = marks.op("CumSum", build.size(1)).slice(1, 0, entries)
    used = (rows < build.size(blocks)).where(columns.cast(I64), 0).value
    message = "block_col_indices has {}, but there are {} blocks"
    cells = rows * build.size(blocks) + check_range(build, used, 0, blocks - 1, message, blocks)
    dense = Term(build, build.full(False, BOOL, (layouts, (blocks + 1) * blocks)))
    dense = dense.op("ScatterElements", cells, build.full(True, BOOL, cells.shape), axis=1)
    return dense.reshape(layouts, blocks + 1, blocks).slice(1, 0, blocks)


@composite(_NAME)
def sparse_attention(
    build: GraphBuilder,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    block_row_indices: Value | None = None,
    block_col_indices: Value | None = None,
    total_sequence_length: Value | None = None,
    key_total_sequence_lengths: Value | None = None,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Value]:
    """The past is a buffer of fixed capacity. The heads take the mask's layouts in turn."""
    if not (past_key and past_value and block_row_indices and block_col_indices):
        raise ModelError("it needs past_key, past_value, block_row_indices and block_col_indices")
    if not total_sequence_length or not key_total_sequence_lengths:
        raise ModelError("it needs total_sequence_length and key_total_sequence_lengths")
    check_positive(sparse_block_size=sparse_block_size)
    dtype = compute_dtype_for(common_dtype([query, past_key, past_value], FLOATS))
    q, k, v = split_grouped_qkv(Term(build, query), key, value, num_heads, kv_num_heads)
    chunk = Chunk.of(query, Term(build, key_total_sequence_lengths), total_sequence_length)
    if do_rotary:
        q, k = rotate_queries_and_keys(
            q, k, chunk.positions, cos_cache, sin_cache, rotary_interleaved
        )
    layouts = _dense_layouts(Term(build, block_row_indices), Term(build, block_col_indices))
    with build.requirements_for(_NAME) as context:
        covered = layouts.shape[1] * sparse_block_size
        context.require_at_least(covered, chunk.total, "the lengths of the mask and the sequence")
        for past in (past_key, past_value):
            check_rank(past, 4, 4)
            context.require_at_least(past.shape[2], chunk.total, "the cache's capacity and length")
    presents = [
        x.op_on("TensorScatter", past, x, chunk.starts.reshape(query.shape[0]))
        for past, x in ((past_key, k), (past_value, v))
    ]
    k, v = (keep_rows(take_first(x, 2, chunk.total), chunk.ends).cast(dtype) for x in presents)
    keys, last_keys = arange(build, chunk.total), chunk.last_keys
    by_query = layouts.op("Gather", last_keys / sparse_block_size, axis=1)
    by_head = by_query.op(
        "Gather", arange(build, num_heads).op("Mod", build.size(layouts.shape[0]))
    )
    in_blocks = by_head.transpose(1, 0, 2, 3).op("Gather", keys / sparse_block_size, axis=3)
    bias = mask_to_bias(
        in_blocks & (keys <= last_keys.op("Unsqueeze", [1, 3])), dtype, float(np.finfo(dtype).min)
    )
    result = attend(q.cast(dtype), k, v, scale=scale or None, bias=bias).output
    return [merge_heads(result).cast(query.dtype).value, *(x.value for x in presents)]
