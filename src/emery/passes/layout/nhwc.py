"""Put channels last.

Each convolution and pooling is wrapped in Transposes. These then sink through the operators that
follow until they meet their inverses and cancel. One that is left is a view, not a copy.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from emery.base import dim
from emery.base.dim import Shape
from emery.base.dtypes import F32
from emery.ir.graph import Node, Value
from emery.ir.operator import Trait
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.checks import known_integers, resolve_axis
from emery.ops.movement import pad_amounts, permutation
from emery.ops.reduction import reduced_axes
from emery.ops.spatial import NHWC_SUFFIX
from emery.ops.terms import Term

RULES = Rules()


class _Transposed(NamedTuple):
    """Axis `a` of a value is axis `order[a]` of `source`."""

    source: Value
    order: tuple[int, ...]


def _transposed(value: Value) -> _Transposed | None:
    node = value.producer
    if not node or node.op.name != "Transpose":
        return None
    return _Transposed(node.operands[0], permutation(node.attributes["perm"], value.rank))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _untranspose(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value:
    if value.rank == 0:
        return value
    if value.rank < len(order):
        value = rewriter.reshape(value, (1,) * (len(order) - value.rank) + value.shape)
    return rewriter.transpose(value, _inverse(order))


def _is_aligned(value: Value, order: Sequence[int]) -> bool:
    found = _transposed(value)
    return value.is_constant or (found is not None and found.order == order)


@RULES.on(Trait.SPATIAL)
def move_channels_last(rewriter: Rewriter, node: Node) -> Value | None:
    x, *rest = node.operands
    order = (0, *range(2, x.rank), 1)
    x = _shuffled_in_order(rewriter, x, order) or rewriter.transpose(x, order)
    result = rewriter.op(node.op.name + NHWC_SUFFIX, x, *rest, **node.attributes)
    return rewriter.transpose(result, _inverse(order))


@RULES.on(Trait.ELEMENTWISE)
def sink_through_elementwise(rewriter: Rewriter, node: Node) -> Value | None:
    full_sized = [value for value in node.operands if value.shape == node.output.shape]
    found = next(filter(None, map(_transposed, full_sized)), None)
    if not found or not all(_is_aligned(value, found.order) for value in full_sized):
        return None
    inputs = [value and _untranspose(rewriter, value, found.order) for value in node.inputs]
    return rewriter.transpose(rewriter.op(node.op.name, *inputs, **node.attributes), found.order)


def _mostly_aligned(node: Node, order: Sequence[int]) -> bool:
    """A part in another layout is rearranged by the copy that joins it, at no further cost."""
    parts = [value for value in node.operands if not value.is_constant]
    signs = [1 if _is_aligned(value, order) else -1 for value in parts]
    lengths = (value.shape[node.attributes["axis"]] for value in parts)
    # At a tie the other part would ask for its own layout back.
    return -1 not in signs or dim.always_at_most(1, dim.total(map(operator.mul, signs, lengths)))


@RULES.on("Concat")
def sink_through_concat(rewriter: Rewriter, node: Node) -> Value | None:
    found = next(filter(None, map(_transposed, node.operands)), None)
    if not found or not _mostly_aligned(node, found.order):
        return None
    inputs = [_untranspose(rewriter, value, found.order) for value in node.operands]
    joined = rewriter.op("Concat", *inputs, axis=found.order[node.attributes["axis"]])
    return rewriter.transpose(joined, found.order)


@RULES.on("Split", "UncheckedSlice", "Slice")
def sink_through_cut(rewriter: Rewriter, node: Node) -> list[Value] | None:
    found = _transposed(node.operands[0])
    if not found:
        return None
    inputs, attributes = [found.source, *node.inputs[1:]], dict(node.attributes)
    if "axis" in attributes:
        attributes["axis"] = found.order[attributes["axis"]]
    else:
        given, starts = node.optional_input(3), node.operands[1].sizes
        axes = known_integers(given) if given else range(len(starts or ()))
        if axes is None:
            return None
        moved = [found.order[resolve_axis(axis, len(found.order))] for axis in axes]
        inputs[3:4] = [rewriter.sizes(moved)]
    parts = rewriter.node(node.op.name, inputs, attributes).outputs
    return [rewriter.transpose(part, found.order) for part in parts]


@RULES.on("Pad")
def sink_through_pad(rewriter: Rewriter, node: Node) -> Value | None:
    found = _transposed(node.operands[0])
    margins = found and pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    if not found or not margins:
        return None
    pads = rewriter.sizes(
        [margins[axis][side] for side in (0, 1) for axis in _inverse(found.order)]
    )
    padded = rewriter.op("Pad", found.source, pads, node.optional_input(2), **node.attributes)
    return rewriter.transpose(padded, found.order)


@RULES.on(Trait.REDUCTION)
def sink_through_reduction(rewriter: Rewriter, node: Node) -> Value | None:
    x = node.operands[0]
    found = _transposed(x)
    skip_empty = node.attributes.get("noop_with_empty_axes", 0)
    axes = found and reduced_axes(x, node.optional_input(1), skip_empty)
    if not found or not axes:
        return None
    moved = rewriter.sizes([found.order[axis] for axis in axes])
    reduced = rewriter.op(node.op.name, found.source, moved, **node.attributes)
    keepdims = node.attributes["keepdims"]
    left = [source for axis, source in enumerate(found.order) if keepdims or axis not in axes]
    return rewriter.transpose(reduced, _inverse(_inverse(left)))


@RULES.on("Gather")
def sink_through_gather(rewriter: Rewriter, node: Node) -> Value | None:
    found = _transposed(node.operands[0])
    if not found or node.operands[1].rank != 1:
        return None
    axis = found.order[node.attributes["axis"]]
    return rewriter.transpose(
        rewriter.op("Gather", found.source, node.operands[1], axis=axis), found.order
    )


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """The axes longer than 1 on either side of a Reshape, in the least runs of equal size."""
    ends = [
        {dim.product(shape[: axis + 1]): axis for axis, size in enumerate(shape) if size != 1}
        for shape in (old, new)
    ]
    if 0 in old or dim.product(old) != dim.product(new):
        return None
    common = [
        (-1, -1),
        *((axis, ends[1][size]) for size, axis in ends[0].items() if size in ends[1]),
    ]
    return [
        (
            [axis for axis in range(before[0] + 1, last[0] + 1) if old[axis] != 1],
            [axis for axis in range(before[1] + 1, last[1] + 1) if new[axis] != 1],
        )
        for before, last in itertools.pairwise(common)
    ]


def _in_memory_order(runs: list[list[int]], order: Sequence[int]) -> list[int] | None:
    """The runs' numbers as they follow each other in `order`, if that leaves each one whole."""
    ranked = sorted(range(len(runs)), key=lambda number: order[runs[number][0]])
    places = [order[axis] for number in ranked for axis in runs[number]]
    return ranked if places == sorted(places) else None


@RULES.on("Reshape")
def sink_through_reshape(rewriter: Rewriter, node: Node) -> Value | None:
    """One that splits axes, or merges those that are neighbors in memory too."""
    x, shape = node.operands[0], node.output.shape
    found = _transposed(x)
    runs = found and _matching_axes(x.shape, shape)
    ranked = found and runs and _in_memory_order([old for old, _ in runs], found.order)
    if not found or not runs or not ranked:
        return None
    # The long axes keep their order in memory, and take the places that they have in the result.
    stored = [axis for number in ranked for axis in runs[number][1]]
    order = [*range(len(shape))]
    for axis, place in zip(stored, sorted(stored), strict=True):
        order[axis] = place
    reshaped = rewriter.reshape(found.source, [shape[axis] for axis in _inverse(order)])
    return rewriter.transpose(reshaped, order)


def _shuffled_in_order(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value | None:
    """`value` transposed, if a Reshape that copies anyway, as in a channel shuffle, can do it."""
    reshape = value.producer if rewriter.has_one_use(value) else None
    if not reshape or reshape.op.name != "Reshape":
        return None
    x = reshape.operands[0]
    runs = _transposed(x) and _matching_axes(x.shape, value.shape)
    ranked = runs and _in_memory_order([new for _, new in runs], _inverse(order))
    if not runs or not ranked:
        return None
    inner = [axis for axis in range(x.rank) if x.shape[axis] == 1]
    inner += [axis for number in ranked for axis in runs[number][0]]
    return rewriter.reshape(rewriter.transpose(x, inner), [value.shape[axis] for axis in order])


@RULES.on("LayerNormalization")
def standardize_channels_last(rewriter: Rewriter, node: Node) -> Value | None:
    """Instance and group normalization arrive as that of [batch, group, all the rest]."""
    if node.output.rank != 3 or node.output.dtype != F32:
        return None
    grouped, scale, *bias = node.operands
    is_reshaped = grouped.producer and grouped.producer.op.name == "Reshape"
    x = grouped.producer.operands[0] if grouped.producer and is_reshaped else grouped
    found, (batch, groups, _) = _transposed(x), grouped.shape
    if not found or found.order != (0, x.rank - 1, *range(1, x.rank - 1)) or x.shape[0] != batch:
        return None
    channels = x.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and x.size != 0):
        return None
    if node.attributes["axis"] % 3 != 2 or channels % groups:
        return None

    def group_means(term: Term) -> Term:
        # An axis at a time, so that the first and largest sum has rows for threads to share.
        for axis in reversed(range(1, x.rank - 1)):
            term = term.op("ReduceMean", [axis])
        members = term.reshape(batch, groups, channels // groups)
        return members.op("ReduceMean", [2]).op("Expand", [*members.shape]).reshape(*term.shape)

    source = Term(rewriter, found.source)
    mean = group_means(source)
    centered = source - mean
    gain = (
        (group_means(centered * centered) + node.attributes["epsilon"]).op("Sqrt").op("Reciprocal")
    )
    # Spelled without `centered`, which then need not be stored.
    normal = (source * gain - mean * gain).transpose(*found.order).reshape(*grouped.shape)
    return (normal * scale).add_optional(next(iter(bias), None)).value
