"""Grouped-query attention (GQA): read keys and values in place, neither repeated nor scaled.

Exporters repeat each key/value head for the query heads that share it, and scale the keys. Either
would copy the whole KV cache in every call.
"""

import functools
from typing import NamedTuple

from emery.base import dim
from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import permutation

RULES = Rules()

_VIEWS = ("Transpose", "Reshape", "Expand", "Tile")
# These bound each search back from a node, so that loading stays linear in the graph's size.
_MAX_VIEWS = 8
_MAX_SCORE_NODES = 12


def _skip_views(value: Value) -> tuple[Node | None, list[Node]]:
    """The node that computes the elements of `value`, and the views after it, in order."""
    views: list[Node] = []
    while (node := value.producer) and node.op.name in _VIEWS and len(views) < _MAX_VIEWS:
        views.insert(0, node)
        value = node.operands[0]
    return node, views


@RULES.on("MatMul")
def move_key_scale_to_queries(rewriter: Rewriter, node: Node) -> Value | None:
    """Move the scale from cached keys to the queries, of which there are far fewer.

    MatMul(q, views(k * s)) -> MatMul(q * s, views(k))
    """
    if node.output.dtype != F32:
        return None
    scaling, views = _skip_views(node.operands[1])
    if not scaling or scaling.op.name != "Mul":
        return None
    keys, scale = sorted(scaling.operands, key=lambda value: value.scalar is not None)
    append = _skip_views(keys)[0]
    if scale.scalar is None or keys.shape != scaling.output.shape:
        return None
    if not append or append.op.name not in ("Concat", "AppendInPlace"):
        return None
    for view in views:
        keys = rewriter.op(view.op.name, keys, *view.inputs[1:], **view.attributes)
    return rewriter.op("MatMul", rewriter.op("Mul", node.operands[0], scale.scalar), keys)


class _SharedHeads(NamedTuple):
    """Keys or values before their heads are repeated."""

    source: Value  # [batch][kv_heads][1][...]
    is_transposed: bool  # Whether the last two axes are swapped after the repeat.


def _find_repeated_heads(value: Value) -> _SharedHeads | None:
    """Find the source of [batch][heads][...], if it repeats each head several times in a row."""
    node = value.producer
    is_transposed = bool(node and node.op.name == "Transpose")
    if node and is_transposed:
        swaps_last_axes = permutation(node.attributes["perm"], value.rank) == (0, 1, 3, 2)
        node = node.operands[0].producer if swaps_last_axes else None
    repeat = node.operands[0].producer if node and node.op.name == "Reshape" else None
    if not node or not repeat or repeat.op.name not in ("Expand", "Tile"):
        return None
    source, repeated = repeat.operands[0], repeat.output.shape
    if len(repeated) != 5 or source.shape != (*repeated[:2], 1, *repeated[3:]):
        return None
    heads = dim.product(repeated[1:3])
    is_merged = node.output.shape == (repeated[0], heads, *repeated[3:])
    if not is_merged or not isinstance(heads, int) or not heads:
        return None
    return _SharedHeads(source, is_transposed)


@RULES.on("MatMul")
def fold_gqa_repeat(rewriter: Rewriter, node: Node) -> Value | None:
    """Broadcast keys and values over each group of query heads instead of repeating them.

        f(q @ repeat(k)) @ repeat(v) -> Reshape(f(q' @ k) @ v)

    Here q' is q as [batch][kv_heads][group][...], and f is Softmax and elementwise operators.
    """
    has_heads = {value.rank for value in node.operands} == {4}
    if not has_heads or not (values := _find_repeated_heads(node.operands[1])):
        return None
    probabilities = node.operands[0]
    kv_heads, heads = values.source.shape[1], node.operands[1].shape[1]
    score_nodes = _score_nodes(probabilities)

    def split_heads(value: Value) -> Value:
        """Reshape [heads] to [kv_heads][group]."""
        if value.rank < 3:
            return value
        if value.shape[-3] not in (1, heads):
            value = rewriter.op("Expand", value, [heads, 1, 1])
        groups = (1, 1) if value.shape[-3] == 1 else (kv_heads, heads // kv_heads)
        return rewriter.reshape(value, (*value.shape[:-3], *groups, *value.shape[-2:]))

    def matmul(a: Value, b: Value, is_transposed: bool) -> Value:
        return rewriter.op(
            "MatMul", a, rewriter.transpose(b, (0, 1, 2, 4, 3)) if is_transposed else b
        )

    @functools.cache
    def regroup(value: Value) -> Value:
        """Rebuild the scores or probabilities with their heads split, back to the first MatMul."""
        producer = value.producer
        if producer in score_nodes and producer:
            inputs = (operand and regroup(operand) for operand in producer.inputs)
            last_axis = {"axis": -1} if producer.op.name == "Softmax" else {}
            return rewriter.op(producer.op.name, *inputs, **producer.attributes | last_axis)
        keys = (
            _find_repeated_heads(producer.operands[1])
            if producer and producer.op.name == "MatMul"
            else None
        )
        if (
            producer
            and keys
            and (keys.source.shape[1], value.shape[1], value.rank) == (kv_heads, heads, 4)
        ):
            return matmul(split_heads(producer.operands[0]), *keys)
        return split_heads(value)

    return rewriter.reshape(matmul(regroup(probabilities), *values), node.output.shape)


def _score_nodes(probabilities: Value) -> list[Node]:
    """The Softmax and full-sized elementwise nodes between attention's two MatMuls."""
    found: list[Node] = []
    worklist = [probabilities]
    while worklist and len(found) < _MAX_SCORE_NODES:
        node = (value := worklist.pop()).producer
        if not node or node in found or value.shape != probabilities.shape or not node.op.is_pure:
            continue
        is_softmax = node.op.name == "Softmax" and node.attributes["axis"] in (-1, 3)
        if is_softmax or Trait.ELEMENTWISE in node.op.traits:
            found.append(node)
            worklist += node.operands
    return found


@RULES.on("Transpose")
def transpose_before_merging_heads(rewriter: Rewriter, node: Node) -> Value | None:
    """Transpose attention's result before its heads are merged, so that the MatMul can do it.

    Transpose(Reshape(MatMul(p, v))) -> Reshape(Transpose(MatMul(p, v)))
    """
    merge = node.operands[0].producer
    if not merge or merge.op.name != "Reshape" or node.attributes["perm"] is None:
        return None
    x, merged = merge.operands[0], merge.output.shape
    if tuple(node.attributes["perm"]) != (0, 2, 1, 3) or x.rank != 5:
        return None
    is_matmul = x.producer and x.producer.op.name == "MatMul"
    if not is_matmul or merged != (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]):
        return None
    return rewriter.reshape(rewriter.transpose(x, (0, 3, 1, 2, 4)), node.output.shape)
