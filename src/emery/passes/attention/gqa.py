"""Let attention read a cache where it lies: not scaled first, nor repeated for each head."""

import functools

from emery.base import dim
from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import permutation

RULES = Rules()

_VIEWS = ("Transpose", "Reshape", "Expand", "Tile")
_MOST_VIEWS = 8
_MOST_SCORE_NODES = 12


def _behind_views(value: Value) -> tuple[Node | None, list[Node]]:
    """The node that makes the elements of `value`, and the views between, from first to last."""
    views: list[Node] = []
    while (node := value.producer) and node.op.name in _VIEWS and len(views) < _MOST_VIEWS:
        views.insert(0, node)
        value = node.operands[0]
    return node, views


@RULES.on("MatMul")
def scale_queries(rewriter: Rewriter, node: Node) -> Value | None:
    """Exporters scale both queries and keys, but there are far more keys in a cache."""
    if node.output.dtype != F32:
        return None
    scaling, views = _behind_views(node.operands[1])
    if not scaling or scaling.op.name != "Mul":
        return None
    keys, scale = sorted(scaling.operands, key=lambda value: value.scalar is not None)
    join = _behind_views(keys)[0]
    if scale.scalar is None or keys.shape != scaling.output.shape:
        return None
    if not join or join.op.name not in ("Concat", "AppendInPlace"):
        return None
    for view in views:
        keys = rewriter.op(view.op.name, keys, *view.inputs[1:], **view.attributes)
    return rewriter.op("MatMul", rewriter.op("Mul", node.operands[0], scale.scalar), keys)


def _unrepeated(value: Value) -> tuple[Value, bool] | None:
    """For [batch][heads][...] whose heads come in equal runs: [batch][runs][1][...].

    The flag says whether its last two axes are yet to be swapped.
    """
    node = value.producer
    is_turned = bool(node and node.op.name == "Transpose")
    if node and is_turned:
        is_matrix_turned = permutation(node.attributes["perm"], value.rank) == (0, 1, 3, 2)
        node = node.operands[0].producer if is_matrix_turned else None
    repeat = node.operands[0].producer if node and node.op.name == "Reshape" else None
    if not node or not repeat or repeat.op.name not in ("Expand", "Tile"):
        return None
    source, repeated = repeat.operands[0], repeat.output.shape
    if len(repeated) != 5 or source.shape != (*repeated[:2], 1, *repeated[3:]):
        return None
    heads = dim.product(repeated[1:3])
    is_merged = node.output.shape == (repeated[0], heads, *repeated[3:])
    return (source, is_turned) if is_merged and isinstance(heads, int) and heads else None


@RULES.on("MatMul")
def fold_gqa_repeat(rewriter: Rewriter, node: Node) -> Value | None:
    """Query heads that share a key and a value get an axis of their own, along which those stay."""
    has_heads = {value.rank for value in node.operands} == {4}
    if not has_heads or not (values := _unrepeated(node.operands[1])):
        return None
    shares, runs, heads = node.operands[0], values[0].shape[1], node.operands[1].shape[1]
    scoring = _scoring_nodes(shares)

    def split(value: Value) -> Value:
        if value.rank < 3:
            return value
        if value.shape[-3] not in (1, heads):
            value = rewriter.op("Expand", value, [heads, 1, 1])
        groups = (1, 1) if value.shape[-3] == 1 else (runs, heads // runs)
        return rewriter.reshape(value, (*value.shape[:-3], *groups, *value.shape[-2:]))

    def product(left: Value, right: Value, is_turned: bool) -> Value:
        return rewriter.op(
            "MatMul", left, rewriter.transpose(right, (0, 1, 2, 4, 3)) if is_turned else right
        )

    @functools.cache
    def grouped(value: Value) -> Value:
        maker = value.producer
        if maker in scoring and maker:
            inputs = (operand and grouped(operand) for operand in maker.inputs)
            along_rows = {"axis": -1} if maker.op.name == "Softmax" else {}
            return rewriter.op(maker.op.name, *inputs, **maker.attributes | along_rows)
        keys = _unrepeated(maker.operands[1]) if maker and maker.op.name == "MatMul" else None
        if maker and keys and (keys[0].shape[1], value.shape[1], value.rank) == (runs, heads, 4):
            return product(split(maker.operands[0]), *keys)
        return split(value)

    return rewriter.reshape(product(grouped(shares), *values), node.output.shape)


def _scoring_nodes(shares: Value) -> list[Node]:
    """Those that work on all the scores, between the two products."""
    found: list[Node] = []
    waiting = [shares]
    while waiting and len(found) < _MOST_SCORE_NODES:
        node = (value := waiting.pop()).producer
        if not node or node in found or value.shape != shares.shape or not node.op.is_pure:
            continue
        is_softmax = node.op.name == "Softmax" and node.attributes["axis"] in (-1, 3)
        if is_softmax or Trait.ELEMENTWISE in node.op.traits:
            found.append(node)
            waiting += node.operands
    return found


@RULES.on("Transpose")
def join_groups(rewriter: Rewriter, node: Node) -> Value | None:
    """Put positions before heads while these are still grouped, so that the product can do it."""
    merge = node.operands[0].producer
    if not merge or merge.op.name != "Reshape" or node.attributes["perm"] is None:
        return None
    x, merged = merge.operands[0], merge.output.shape
    if tuple(node.attributes["perm"]) != (0, 2, 1, 3) or x.rank != 5:
        return None
    is_product = x.producer and x.producer.op.name == "MatMul"
    if not is_product or merged != (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]):
        return None
    return rewriter.reshape(rewriter.transpose(x, (0, 3, 1, 2, 4)), node.output.shape)
