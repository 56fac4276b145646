"""Recognize the Gathers and weighted sums that a Resize becomes, and merge its passes."""

from emery.base import dim, tuning
from emery.base.dtypes import F32, F64, I64, INTEGERS
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.pattern import call, match, producer_skipping
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.interpolation import tap_axes
from emery.ops.resize_sizes import MAX_UNROLLED_TAPS
from emery.ops.terms import Term, arange

RULES = Rules()

_INTERPOLATIONS = ("Interpolate", "Downsample")
_TAP = call("Mul", call("Gather", "x", "positions", name="gathered"), "weights")


def _as_taps(rewriter: Rewriter, term: Value) -> tuple[list[Value], int] | None:
    """The operands and the axis of the Interpolate that equals a term, if there is one."""
    if not term.producer or not rewriter.has_one_use(term):
        return None
    if term.producer.op.name == "Interpolate":
        return term.producer.operands, term.producer.attributes["axis"]
    found = match(_TAP, term)
    if not found or not (gather := found["gathered"].producer):
        return None
    x, positions, weights = found["x"], found["positions"], found["weights"]
    axis = gather.attributes["axis"] % x.rank
    is_along_axis = weights.shape == (positions.size, *[1] * (x.rank - axis - 1))
    if positions.rank != 1 or not is_along_axis or not rewriter.has_one_use(gather.output):
        return None
    return [x, positions, rewriter.reshape(weights, positions.shape)], axis


@RULES.on("Add")
def recognize_interpolation(rewriter: Rewriter, node: Node) -> Value | None:
    """Gather(x, a) * v + Gather(x, b) * w -> Interpolate(x, a, v, b, w), and so on for more."""
    first, second = (_as_taps(rewriter, term) for term in node.operands)
    if not first or not second or node.output.dtype not in (F32, F64):
        return None
    ((x, *taps), axis), ((other, *more), other_axis) = first, second
    if x is not other or axis != other_axis or taps[0].shape != more[0].shape:
        return None
    is_few = len(taps) + len(more) <= 2 * MAX_UNROLLED_TAPS
    return rewriter.op("Interpolate", x, *taps, *more, axis=axis) if is_few else None


def _keeps_layout(node: Node) -> bool:
    traits = Trait.ELEMENTWISE | Trait.RESHAPE
    return bool(node.op.traits & traits) or node.op.name in _INTERPOLATIONS


def _shrinks_an_input(rewriter: Rewriter, node: Node) -> bool:
    """Whether an interpolation may shrink an image that is fed, and is the only one to read it.

    A computed feature map keeps its Interpolates, through which its layout can still change.
    """
    (x, *taps), shape = node.operands, node.output.shape
    axes = tap_axes(node.attributes, taps)
    grows = any(dim.always_at_most(x.shape[axis] + 1, shape[axis]) for axis in axes)
    return not grows and rewriter.has_one_use(x) and not producer_skipping(x, _keeps_layout)


@RULES.on("Interpolate")
def merge_downsampling(rewriter: Rewriter, node: Node) -> Value | None:
    """Merge in a Cast from integers, or the interpolation of an earlier axis.

    They are then computed only for the elements that are read.
    """
    x, *taps = node.operands
    source, axes = x.producer, tap_axes(node.attributes, taps)
    if not source or not _shrinks_an_input(rewriter, node):
        return None
    if source.op.name == "Cast" and source.operands[0].dtype in INTEGERS:
        return rewriter.op("Downsample", source.operands[0], *taps, axes=axes)
    if source.op.name not in _INTERPOLATIONS:
        return None
    earlier = tap_axes(source.attributes, source.operands[1:])
    # The code grows with the product of the axes' counts of taps, so two axes are the most.
    if len(set(earlier)) > 1 or earlier[0] >= axes[0]:
        return None
    return rewriter.op("Downsample", *source.operands, *taps, axes=(*earlier, *axes))


@RULES.on("Downsample")
def flatten_pixels(rewriter: Rewriter, node: Node) -> Value | None:
    """Join the last axis to be shrunk with a few channels after it, so that vectors span pixels."""
    (x, *taps), axes = node.operands, node.attributes["axes"]
    last = axes[-1]
    size, length = x.shape[last], node.output.shape[last]
    channels = dim.product(x.shape[last + 1 :])
    if not isinstance(channels, int) or not 1 < channels <= tuning.MAX_INTERLEAVED_CHANNELS:
        return None
    for index in range(2 * axes.index(last), len(taps), 2):
        positions, weights = (Term(rewriter, tap).reshape(length, 1) for tap in taps[index:][:2])
        # A position outside the axis stays outside, and its product cannot overflow.
        positions = positions.cast(I64).op("Clip", rewriter.size(-size - 1), rewriter.size(size))
        pair = positions * channels + arange(rewriter, channels), weights.op("Expand", [channels])
        taps[index : index + 2] = (term.reshape(length * channels).value for term in pair)
    rows = rewriter.reshape(x, (*x.shape[:last], size * channels))
    return rewriter.reshape(rewriter.op("Downsample", rows, *taps, axes=axes), node.output.shape)
