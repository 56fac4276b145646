"""Embeddings that are computed from a word's characters, or read from a table in GGUF's formats."""

import math

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, FLOATS, I64, DtypeSet, dtype_named, short_name
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Trait
from emery.ops.checks import INDEX_DTYPES, check_rank, check_shape, common_dtype
from emery.ops.gguf import FORMATS, dequantize_packed
from emery.ops.registry import composite, operator
from emery.ops.terms import Term, arange

# The formats of GatherPacked by ggml's numbers: a dtype's name, or a format of DequantizePacked.
_PACKED_TYPES = {
    0: "f32",
    1: "f16",
    2: "gguf:q4_0",
    6: "gguf:q5_0",
    8: "gguf:q8_0",
    13: "gguf:q5_k",
    14: "gguf:q6_k",
    20: "gguf:iq4_nl",
    23: "gguf:iq4_xs",
    30: "bf16",
    42: "gguf:q2_0",
}


@composite("microsoft:WordConvEmbedding")
def word_conv_embedding(
    build: GraphBuilder,
    sequence: Value,
    weights: Value,
    bias: Value,
    table: Value,
    *,
    char_embedding_size: int | None = None,
    conv_window_size: int | None = None,
    embedding_size: int | None = None,
) -> Value:
    """Convolve the embeddings of each word's characters, and take the maximum of the tanh.

    A word is padded with zeros. One that starts with a zero is empty, and its result is zeros.
    """
    check_rank(sequence, 2, 2)
    check_rank(weights, 4, 4)
    filters, _, window, depth = weights.shape
    check_rank(table, 2, 2)
    with build.requirements_for("microsoft:WordConvEmbedding") as context:
        check_shape(context, table, table.shape[0], depth)
        stated = embedding_size or filters, 1, conv_window_size or window
        check_shape(context, weights, *stated, char_embedding_size or depth)
        context.require_at_least(sequence.shape[1], window, "the sizes of a word and of the window")
    characters = Term(build, sequence)
    is_word = characters.slice(1, 0, 1) > 0
    lengths = (characters > 0).cast(I64).op("ReduceSum", [1]).op("Max", build.size(window))
    is_read = is_word & (arange(build, sequence.shape[1]) < lengths)
    embedded = Term(build, table).op("Gather", is_read.where(characters, 0))
    kernel = build.transpose(build.reshape(weights, [filters, window, depth]), (0, 2, 1))
    features = embedded.transpose(0, 2, 1).op("Conv", kernel, build.reshape(bias, [filters]))
    is_inside = arange(build, features.shape[2]) + build.size(window) <= lengths
    masked = is_inside.op("Unsqueeze", [1]).where(features, -math.inf)
    return is_word.where(masked.op("ReduceMax", [2], keepdims=0).op("Tanh"), 0).value


@composite("microsoft:GatherPacked")
def gather_packed(
    build: GraphBuilder,
    data: Value,
    indices: Value,
    *,
    K: int,
    output_dtype: np.dtype | None = None,
    packed_type: int,
) -> Value:
    """Gather and dequantize rows, to bf16 by default. An index outside the table reads row 0."""
    if packed_type not in _PACKED_TYPES:
        known = ", ".join(map(str, _PACKED_TYPES))
        raise UnsupportedOperatorError(f"packed_type is {packed_type}, but must be one of {known}")
    format = _PACKED_TYPES[packed_type]
    block_size, block_bytes = (
        (FORMATS[format].block_size, sum(FORMATS[format].field_bytes))
        if format in FORMATS
        else (1, dtype_named(format).itemsize)
    )
    if K < 1 or K % block_size:
        raise ModelError(f"K is {K}, but must be a positive multiple of {block_size}")
    output_dtype = dtype_named("bf16") if output_dtype is None else output_dtype
    if output_dtype not in FLOATS:
        raise ModelError(f"output_dtype is {short_name(output_dtype)}, but must be a float")
    common_dtype([data], DtypeSet("u8"))
    common_dtype([indices], INDEX_DTYPES)
    check_rank(data, 2, 2)
    with build.requirements_for("microsoft:GatherPacked") as context:
        check_shape(context, data, data.shape[0], K // block_size * block_bytes)
    given = Term(build, indices).cast(I64)
    is_inside = (given >= 0) & (given < build.size(data.shape[0]))
    rows = Term(build, data).op("Gather", is_inside.where(given, 0))
    return rows.op("DequantizeRows", format=format, length=K).cast(output_dtype).value


@operator(
    "DequantizeRows",
    lambda _, rows, *, format, length: TensorType(F32, (*rows.shape[:-1], length)),
    Trait.INTERNAL,
)
def _dequantize_rows(rows: ndarray, *, format: str, length: int) -> ndarray:
    """Decode rows of bytes, whose count may be symbolic, into `length` floats each."""
    if format in FORMATS:
        return dequantize_packed(rows, format=format, shape=(*rows.shape[:-1], length))
    return np.ascontiguousarray(rows).view(dtype_named(format))
