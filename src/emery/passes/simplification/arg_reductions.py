"""Keep the input of an ArgMax out of memory, where a Resize or a Softmax computes it."""

from emery.base import dim
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import permutation

RULES = Rules()

_ARG_REDUCTIONS = ("ArgMax", "ArgMin", "FusedArgReduce")


def _source_producer(rewriter: Rewriter, node: Node, *names: str) -> Node | None:
    """The producer of a node's only operand, if it is one of these and has no other consumer."""
    x, *taps = node.operands
    is_match = x.producer and x.producer.op.name in names
    return x.producer if is_match and not taps and rewriter.has_one_use(x) else None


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


@RULES.on(*_ARG_REDUCTIONS)
def fuse_interpolation(rewriter: Rewriter, node: Node) -> Value | None:
    """ArgMax(Interpolate(x, taps)) -> FusedArgReduce(x, taps), for another axis."""
    if not (interpolation := _source_producer(rewriter, node, "Interpolate")):
        return None
    shape, along = interpolation.output.shape, interpolation.attributes["axis"]
    axis = node.attributes["axis"] % len(shape)
    # The kernel's vectors run along a later axis, for which a tap's position does not change.
    later = (shape[other] for other in range(along + 1, len(shape)) if other != axis)
    if along == axis or dim.product(later) == 1:
        return None
    fused = {"is_min": int(node.op.name == "ArgMin"), "interpolated_axis": along}
    return rewriter.op("FusedArgReduce", *interpolation.operands, **node.attributes | fused)
