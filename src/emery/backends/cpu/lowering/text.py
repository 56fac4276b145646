"""Lower lookups, tokenizing and the counting of n-grams."""

import math

import numpy as np

from emery.backends.cpu.kernels.elementwise_ops import ARITHMETIC
from emery.backends.cpu.kernels.hash_table import build_string_table, build_table
from emery.backends.cpu.kernels.lookup import NumberLookup, keys_of
from emery.backends.cpu.kernels.ngrams import NGramCounts
from emery.backends.cpu.kernels.tokens import TokenSearch, byte_flags
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import F32, I64, integer_range
from emery.ir.graph import Node
from emery.ops.lookup import MISSING, NAN_KEY
from emery.ops.tokens import MARKS, SimplePattern


def _keys_in(vocabulary: dict, dtype: np.dtype) -> dict:
    """The part of a vocabulary of numbers that elements of a dtype can equal."""
    if dtype.kind != "f":
        low, high = integer_range(dtype)
        numbers = (key for key in vocabulary if key != NAN_KEY and low <= key <= high)
        return {int(key): vocabulary[key] for key in numbers if key == int(key)}
    with np.errstate(over="ignore"):
        return {
            math.nan if key == NAN_KEY else key: index
            for key, index in vocabulary.items()
            if key == NAN_KEY or key == float(dtype.type(key))
        }


@lowers("Lookup", when=lambda node: node.operands[0].dtype in ARITHMETIC)
def _lookup(builder: PlanBuilder, node: Node) -> None:
    x = node.operands[0]
    vocabulary = _keys_in(node.attributes["vocabulary"], x.dtype)
    keys = keys_of(np.array(list(vocabulary), x.dtype))
    slots, shift = build_table(keys, np.array(list(vocabulary.values()), I64))
    numbers = builder.contiguous(builder.view(x))
    spec = NumberLookup(x.dtype, x.size, shift, bool(node.attributes["must_find"]))
    builder.add_kernel(spec, [numbers, builder.constant(slots), builder.allocate(node.output)])


@lowers("FindTokens")
def _find_tokens(builder: PlanBuilder, node: Node) -> None:
    text, offsets = node.operands
    pattern, vocabulary = SimplePattern(*node.attributes["pattern"]), node.attributes["vocabulary"]
    (slots, shift), records = build_string_table(vocabulary)
    flags = byte_flags(pattern.members, pattern.has_non_ascii, pattern.is_whole_word)
    spec = TokenSearch(
        offsets.size - 1,
        text.size,
        shift,
        pattern.shortest,
        pattern.longest,
        pattern.is_whole_word,
        tuple(vocabulary.get(mark, MISSING) for mark in MARKS if node.attributes["mark"]),
    )
    inputs = [*map(builder.view, node.operands), *map(builder.constant, (flags, slots, records))]
    builder.add_kernel(spec, [*inputs, *map(builder.allocate, node.outputs)])


@lowers("CountNGrams", when=lambda node: node.operands[1].array is not None)
def _count_ngrams(builder: PlanBuilder, node: Node) -> None:
    tokens, edges, columns = node.operands[:3]
    spans, scales, matrix = map(node.optional_input, (3, 4, 5))
    assert edges.array is not None
    edge_count, node_count = dim.static_shape((edges.size, columns.size))
    slots, shift = build_table(edges.array, np.arange(node_count - edge_count, node_count))
    spec = NGramCounts(
        dtype=tokens.dtype,
        rows=node.output.shape[0],
        tokens=tokens.size,
        length=None if spans else tokens.shape[1],
        shift=shift if edges.size else 0,
        is_scaled=bool(scales),
        products=dim.static_shape(matrix.shape)[1] if matrix else None,
        **node.attributes,
    )
    inputs = [
        builder.contiguous(builder.view(value)) if value else builder.constant(np.zeros(1, dtype))
        for value, dtype in (
            (tokens, I64),
            (spans, I64),
            (columns, I64),
            (scales, F32),
            (matrix, F32),
        )
    ]
    inputs.insert(2, builder.constant(slots))
    builder.add_kernel(spec, [*inputs, builder.allocate(node.output)])
