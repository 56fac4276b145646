"""onnxruntime's rotary position embeddings (RoPE), which look their angles up by position."""

import numpy as np

from emery.base.dim import Size
from emery.base.dtypes import FLOATS, I64
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.assertions import check_range
from emery.ops.attention import apply_rope, compute_dtype_for, merge_heads, split_heads
from emery.ops.checks import (
    INDEX_DTYPES,
    check_length,
    check_rank,
    check_shape,
    common_dtype,
    require_static,
)
from emery.ops.microsoft.kv_cache import take_first
from emery.ops.registry import composite
from emery.ops.terms import Term, arange
from emery.ops.windows import Integers


def expand_position_ids(position_ids: Term, seq_len: Size) -> Term:
    """Return 2-D position IDs. A single number is the first position of every sequence."""
    common_dtype([position_ids.value], INDEX_DTYPES)
    check_rank(position_ids.value, 0, 2)
    if position_ids.value.rank == 2:
        return position_ids.cast(I64)
    return position_ids.cast(I64).reshape(1, 1) + arange(position_ids.build, seq_len)


def _check_positions(positions: Term, cos_cache: Value, sin_cache: Value) -> Value:
    """Check positions against the caches. Gather would count a negative one from the end."""
    build = positions.build
    check_rank(cos_cache, 2, 2)
    with build.requirements_for("microsoft:RotaryEmbedding") as context:
        check_shape(context, sin_cache, *cos_cache.shape)
    rows, message = cos_cache.shape[0], "position {} is outside the {} rows of cos_cache"
    return check_range(build, positions.value, 0, rows - 1, message, rows)


def _gather_rope_caches(positions: Term, cos_cache: Value, sin_cache: Value) -> list[Term]:
    """Gather the rows of RoPE's cos and sin caches for the given positions."""
    checked = _check_positions(positions, cos_cache, sin_cache)
    return [positions.op_on("Gather", cache, checked) for cache in (cos_cache, sin_cache)]


def rotate_queries_and_keys(
    q: Term, k: Term, positions: Term, cos: Value | None, sin: Value | None, interleaved: int
) -> list[Term]:
    """Apply RoPE to the queries and the keys, of which there may be none."""
    if not cos or not sin:
        raise ModelError("do_rotary needs cos_cache and sin_cache")
    tables = _gather_rope_caches(positions, cos, sin)
    rotated = []
    for x in (q, k):
        cosines, sines = (take_first(table, 1, x.shape[2]) for table in tables)
        precise = x.cast(compute_dtype_for(x.value.dtype))
        rotated.append(apply_rope(precise, cosines, sines, interleaved).cast(x.value.dtype))
    return rotated


def _split_for_rope(x: Term, cos_cache: Value, num_heads: int, rotary_dim: int) -> tuple[Term, int]:
    """Return `x` as heads, in the dtype to compute in, and how many of a head's pairs rotate."""
    check_rank(x.value, 3, 4)
    check_rank(cos_cache, 2, 2)
    if rotary_dim < 0 or rotary_dim % 2:
        raise ModelError(f"rotary_embedding_dim is {rotary_dim}, but must be even and not negative")
    pairs = rotary_dim // 2 or require_static(cos_cache.shape[1], "the width of cos_cache")
    heads = x.cast(compute_dtype_for(common_dtype([x.value], FLOATS)))
    if x.value.rank == 3:
        if num_heads < 0 or (rotary_dim and not num_heads):
            raise ModelError("a 3-D input needs a positive num_heads with rotary_embedding_dim")
        heads = split_heads(heads, num_heads or x.shape[2] // (2 * pairs))
    with x.build.requirements_for("microsoft:RotaryEmbedding") as context:
        context.require_at_least(cos_cache.shape[1], pairs, "the counts of angles and of pairs")
    return heads, pairs


@composite("microsoft:RotaryEmbedding")
def rotary_embedding(
    build: GraphBuilder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Neither `scale` nor `is_packed_batching` changes a result, here or in onnxruntime.

    The first is for extending the caches, which is never done. The second lets a sequence be
    longer than they are, which is always allowed here.
    """
    heads, pairs = _split_for_rope(Term(build, x), cos_cache, num_heads, rotary_embedding_dim)
    positions = expand_position_ids(Term(build, position_ids), heads.shape[2])
    with build.requirements_for("microsoft:RotaryEmbedding") as context:
        context.require_equal(
            positions.shape[1], heads.shape[2], "the counts of position IDs and of positions"
        )
    cos, sin = (t.slice(2, 0, pairs) for t in _gather_rope_caches(positions, cos_cache, sin_cache))
    result = apply_rope(heads, cos, sin, interleaved)
    return (result if x.rank == 4 else merge_heads(result)).cast(x.dtype).value


def _coordinate_of_pairs(pairs: int, sections: Integers, layout: int) -> np.ndarray:
    """Return which of a position's coordinates (time, height or width) rotates each pair."""
    if not sections or len(sections) != 3 or min(sections) < 0 or sum(sections) != pairs:
        raise ModelError(f"mrope_section must be three counts that add up to {pairs}")
    if layout not in (0, 1):
        raise ModelError(f"mrope_layout is {layout}, but must be 0 or 1")
    rounds, in_turn = np.divmod(np.arange(check_length(pairs, "a row of cos_cache")), 3)
    if layout == 0:
        return np.repeat(np.arange(3), sections)
    return np.where(rounds < np.array(sections)[in_turn], in_turn, 0)


@composite("microsoft:MRotaryEmbedding")
def multimodal_rotary_embedding(
    build: GraphBuilder,
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Integers,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """RoPE for positions of three coordinates. Here `scale` does multiply the cosines and sines."""
    heads, pairs = _split_for_rope(Term(build, x), cos_cache, num_heads, rotary_embedding_dim)
    batch, _, seq_len, _ = heads.shape
    common_dtype([position_ids], INDEX_DTYPES)
    with build.requirements_for("microsoft:MRotaryEmbedding") as context:
        check_shape(context, position_ids, 3, batch, seq_len)
    checked = Term(build, _check_positions(Term(build, position_ids), cos_cache, sin_cache))
    coordinates = build.constant(_coordinate_of_pairs(pairs, mrope_section, mrope_layout), I64)
    rows = checked.reshape(3, batch * seq_len).transpose(1, 0).op("Gather", coordinates, axis=1)
    cos, sin = (
        rows.op_on("GatherElements", cache, rows).reshape(batch, seq_len, pairs) * scale
        for cache in (cos_cache, sin_cache)
    )
    result = apply_rope(heads, cos, sin, interleaved)
    return (result if x.rank == 4 else merge_heads(result)).cast(x.dtype).value
