"""Keep the input of an ArgMax out of memory, where a Resize or a Softmax computes it."""

from typing import NamedTuple

from emery.base import dim
from emery.ir.graph import Node, Value
from emery.ir.pattern import call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import permutation
from emery.ops.resize_sizes import MAX_UNROLLED_TAPS

RULES = Rules()

_ARG_REDUCTIONS = ("ArgMax", "ArgMin", "FusedArgReduce")
_TAP = call("Mul", call("Gather", "source", "positions", name="gathered"), "weights")


def _sole_producer(rewriter: Rewriter, value: Value, *names: str) -> Node | None:
    """The node that computes a value, if it is one of these operators and has no other consumer."""
    node = value.producer
    return node if node and node.op.name in names and rewriter.has_one_use(value) else None


def _source_producer(rewriter: Rewriter, node: Node, *names: str) -> Node | None:
    """The `_sole_producer` of what a node searches, unless the node interpolates that first."""
    return _sole_producer(rewriter, node.operands[0], *names) if len(node.inputs) == 1 else None


@RULES.on("ArgMax")
def skip_softmax(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(Softmax(x)) -> FusedArgReduce(x).

    An ArgMin keeps its Softmax, which makes ties of the elements that underflow to zero.
    """
    softmax = _source_producer(rewriter, node, "Softmax", "LogSoftmax")
    if not softmax or (softmax.attributes["axis"] - node.attributes["axis"]) % softmax.output.rank:
        return None
    return rewriter.op("FusedArgReduce", softmax.operands[0], after_softmax=1, **node.attributes)


@RULES.on(*_ARG_REDUCTIONS)
def hoist_above_transpose(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(Transpose(x)) -> Transpose(ArgMax(x)), so that the other rules see what computes x."""
    if not (transpose := _source_producer(rewriter, node, "Transpose")):
        return None
    order = permutation(transpose.attributes["perm"], transpose.output.rank)
    attributes = node.attributes | {"axis": order[node.attributes["axis"]], "keepdims": 1}
    indices = rewriter.op(node.op.name, transpose.operands[0], **attributes)
    return rewriter.reshape(rewriter.transpose(indices, order), node.output.shape)


@RULES.on(*_ARG_REDUCTIONS)
def hoist_above_upsampling(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(Gather(x)) -> Gather(ArgMax(x)), for a Gather that lengthens another axis."""
    if not (gather := _source_producer(rewriter, node, "Gather")):
        return None
    x, positions = gather.operands
    along = gather.attributes["axis"] % x.rank
    if positions.rank != 1 or along == node.attributes["axis"] % x.rank:
        return None
    if not dim.always_at_most(x.shape[along], positions.size):
        return None
    indices = rewriter.op(node.op.name, x, **node.attributes | {"keepdims": 1})
    gathered = rewriter.op("Gather", indices, positions, axis=along)
    return rewriter.reshape(gathered, node.output.shape)


class _Tap(NamedTuple):
    """One term of an interpolation: Gather(source, positions, axis) * weights."""

    source: Value
    axis: int
    positions: Value
    weights: Value


def _match_tap(rewriter: Rewriter, term: Value) -> _Tap | None:
    found = match(_TAP, term)
    if not found or not (gather := _sole_producer(rewriter, found["gathered"], "Gather")):
        return None
    source, positions, weights = found["source"], found["positions"], found["weights"]
    axis = gather.attributes["axis"] % source.rank
    is_weighted_along_axis = weights.shape == (*positions.shape, *[1] * (source.rank - axis - 1))
    if positions.rank != 1 or not is_weighted_along_axis or not rewriter.has_one_use(term):
        return None
    return _Tap(source, axis, positions, weights)


def _match_interpolation(rewriter: Rewriter, total: Value, reduced_axis: int) -> list[_Tap]:
    """The taps of a sum such as Resize makes, or none if the kernel could not take them."""
    terms: list[Value] = []
    while len(terms) < MAX_UNROLLED_TAPS - 1 and (add := _sole_producer(rewriter, total, "Add")):
        total, last = add.operands
        terms.insert(0, last)
    taps = [tap for term in (total, *terms) if (tap := _match_tap(rewriter, term))]
    if len(taps) <= len(terms) or len({(t.source, t.axis, t.positions.size) for t in taps}) > 1:
        return []
    source, along = taps[0].source, taps[0].axis
    # The kernel's vectors run along a later axis, for which a tap's position does not change.
    later = (source.shape[axis] for axis in range(along + 1, source.rank) if axis != reduced_axis)
    return taps if along != reduced_axis and dim.product(later) != 1 else []


@RULES.on(*_ARG_REDUCTIONS)
def fuse_interpolation(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(Gather(x, a) * v + Gather(x, b) * w) -> FusedArgReduce(x, a, v, b, w)."""
    x, *fused_taps = node.operands
    taps = _match_interpolation(rewriter, x, node.attributes["axis"] % x.rank)
    if fused_taps or not taps:
        return None
    vectors = [
        vector
        for tap in taps
        for vector in (tap.positions, rewriter.reshape(tap.weights, tap.positions.shape))
    ]
    fused = {"is_min": int(node.op.name == "ArgMin"), "interpolated_axis": taps[0].axis}
    return rewriter.op("FusedArgReduce", taps[0].source, *vectors, **node.attributes | fused)
