"""Convert convolutions and poolings from NCHW to NHWC (channels last, at any rank).

Each one is wrapped in Transposes. These then sink through the operators that follow until they
reach their inverses and cancel. A Transpose that remains is a view, not a copy. Each `sink_through`
rule has this form, with the operator's axes permuted to match:

    f(Transpose(x)) -> Transpose(f'(x))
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
from emery.ops.conv_pool import NHWC_SUFFIX
from emery.ops.movement import pad_amounts, permutation
from emery.ops.reduction import reduced_axes
from emery.ops.terms import Term

RULES = Rules()


class _Transposed(NamedTuple):
    """The operand and permutation of a Transpose. Result axis `a` is source axis `order[a]`."""

    source: Value
    order: tuple[int, ...]


def _match_transpose(value: Value) -> _Transposed | None:
    node = value.producer
    if not node or node.op.name != "Transpose":
        return None
    return _Transposed(node.operands[0], permutation(node.attributes["perm"], value.rank))


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _untranspose(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value:
    """Apply the inverse of a permutation, to an operand that may have fewer axes."""
    if value.rank == 0:
        return value
    if value.rank < len(order):
        value = rewriter.reshape(value, (1,) * (len(order) - value.rank) + value.shape)
    return rewriter.transpose(value, _inverse(order))


def _is_aligned(value: Value, order: Sequence[int]) -> bool:
    """Whether undoing the permutation is free: the value is constant or transposed that way."""
    found = _match_transpose(value)
    return value.is_constant or (found is not None and found.order == order)


@RULES.on(Trait.SPATIAL)
def convert_to_nhwc(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace a spatial operator by its NHWC counterpart.

    Conv(x) -> Transpose(ConvNHWC(Transpose(x)))
    """
    x, *rest = node.operands
    order = (0, *range(2, x.rank), 1)
    x = _transpose_in_shuffle(rewriter, x, order) or rewriter.transpose(x, order)
    result = rewriter.op(node.op.name + NHWC_SUFFIX, x, *rest, **node.attributes)
    return rewriter.transpose(result, _inverse(order))


@RULES.on(Trait.ELEMENTWISE)
def sink_through_elementwise(rewriter: Rewriter, node: Node) -> Value | None:
    full_sized = [value for value in node.operands if value.shape == node.output.shape]
    found = next(filter(None, map(_match_transpose, full_sized)), None)
    if not found or not all(_is_aligned(value, found.order) for value in full_sized):
        return None
    inputs = [value and _untranspose(rewriter, value, found.order) for value in node.inputs]
    return rewriter.transpose(rewriter.op(node.op.name, *inputs, **node.attributes), found.order)


def _is_mostly_aligned(node: Node, order: Sequence[int]) -> bool:
    """Whether most of a Concat's data is transposed by `order`.

    The copy that concatenates a part in another layout also rearranges it, at no further cost.
    """
    parts = [value for value in node.operands if not value.is_constant]
    signs = [1 if _is_aligned(value, order) else -1 for value in parts]
    lengths = (value.shape[node.attributes["axis"]] for value in parts)
    # The majority must be strict, or the rule would fire again for the other layout.
    return -1 not in signs or dim.always_at_most(1, dim.total(map(operator.mul, signs, lengths)))


@RULES.on("Concat")
def sink_through_concat(rewriter: Rewriter, node: Node) -> Value | None:
    found = next(filter(None, map(_match_transpose, node.operands)), None)
    if not found or not _is_mostly_aligned(node, found.order):
        return None
    inputs = [_untranspose(rewriter, value, found.order) for value in node.operands]
    concatenated = rewriter.op("Concat", *inputs, axis=found.order[node.attributes["axis"]])
    return rewriter.transpose(concatenated, found.order)


@RULES.on("Split", "UncheckedSlice", "Slice")
def sink_through_slice(rewriter: Rewriter, node: Node) -> list[Value] | None:
    found = _match_transpose(node.operands[0])
    if not found:
        return None
    inputs, attributes = [found.source, *node.inputs[1:]], dict(node.attributes)
    if "axis" in attributes:
        attributes["axis"] = found.order[attributes["axis"]]
    else:
        axes_input, starts = node.optional_input(3), node.operands[1].sizes
        axes = known_integers(axes_input) if axes_input else range(len(starts or ()))
        if axes is None:
            return None
        source_axes = [found.order[resolve_axis(axis, len(found.order))] for axis in axes]
        inputs[3:4] = [rewriter.sizes(source_axes)]
    parts = rewriter.node(node.op.name, inputs, attributes).outputs
    return [rewriter.transpose(part, found.order) for part in parts]


@RULES.on("Pad")
def sink_through_pad(rewriter: Rewriter, node: Node) -> Value | None:
    found = _match_transpose(node.operands[0])
    amounts = found and pad_amounts(node.operands[0], node.operands[1], node.optional_input(3))
    if not found or not amounts:
        return None
    pads = rewriter.sizes(
        [amounts[axis][side] for side in (0, 1) for axis in _inverse(found.order)]
    )
    padded = rewriter.op("Pad", found.source, pads, node.optional_input(2), **node.attributes)
    return rewriter.transpose(padded, found.order)


@RULES.on(Trait.REDUCTION)
def sink_through_reduction(rewriter: Rewriter, node: Node) -> Value | None:
    x = node.operands[0]
    found = _match_transpose(x)
    skip_empty = node.attributes.get("noop_with_empty_axes", 0)
    axes = found and reduced_axes(x, node.optional_input(1), skip_empty)
    if not found or not axes:
        return None
    source_axes = rewriter.sizes([found.order[axis] for axis in axes])
    reduced = rewriter.op(node.op.name, found.source, source_axes, **node.attributes)
    keepdims = node.attributes["keepdims"]
    remaining = [source for axis, source in enumerate(found.order) if keepdims or axis not in axes]
    # Sorting twice renumbers the remaining axes from zero, in the same order.
    return rewriter.transpose(reduced, _inverse(_inverse(remaining)))


@RULES.on("Gather", "Interpolate")
def sink_through_gather(rewriter: Rewriter, node: Node) -> Value | None:
    found = _match_transpose(node.operands[0])
    if not found or node.operands[1].rank != 1:
        return None
    axis = found.order[node.attributes["axis"]]
    gathered = rewriter.op(node.op.name, found.source, *node.operands[1:], axis=axis)
    return rewriter.transpose(gathered, found.order)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]] | None:
    """Pair the axes before and after a Reshape, in the smallest groups of equal size.

    Axes of size 1 are left out.
    """
    # A group ends where the two shapes' cumulative products are equal.
    old_ends, new_ends = (
        {dim.product(shape[: axis + 1]): axis for axis, size in enumerate(shape) if size != 1}
        for shape in (old, new)
    )
    if 0 in old or dim.product(old) != dim.product(new):
        return None
    common = [
        (-1, -1),
        *((axis, new_ends[size]) for size, axis in old_ends.items() if size in new_ends),
    ]
    return [
        (
            [axis for axis in range(before[0] + 1, last[0] + 1) if old[axis] != 1],
            [axis for axis in range(before[1] + 1, last[1] + 1) if new[axis] != 1],
        )
        for before, last in itertools.pairwise(common)
    ]


def _sort_groups(groups: list[list[int]], order: Sequence[int]) -> list[int] | None:
    """Sort the groups' indices by their position in `order`. None if that breaks up a group."""
    ranked = sorted(range(len(groups)), key=lambda index: order[groups[index][0]])
    positions = [order[axis] for index in ranked for axis in groups[index]]
    return ranked if positions == sorted(positions) else None


@RULES.on("Reshape")
def sink_through_reshape(rewriter: Rewriter, node: Node) -> Value | None:
    """Sink a Transpose through a Reshape that splits axes, or merges neighbors in memory."""
    x, shape = node.operands[0], node.output.shape
    found = _match_transpose(x)
    groups = found and _matching_axes(x.shape, shape)
    ranked = found and groups and _sort_groups([old for old, _ in groups], found.order)
    if not found or not groups or not ranked:
        return None
    # Axes longer than 1 keep their order in memory, and axes of size 1 stay where they are.
    memory_order = [axis for index in ranked for axis in groups[index][1]]
    order = [*range(len(shape))]
    for axis, position in zip(memory_order, sorted(memory_order), strict=True):
        order[axis] = position
    reshaped = rewriter.reshape(found.source, [shape[axis] for axis in _inverse(order)])
    return rewriter.transpose(reshaped, order)


def _transpose_in_shuffle(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value | None:
    """Transpose a value within a Reshape that copies anyway, as in a channel shuffle.

    Transpose(Reshape(Transpose(x))) -> Reshape(Transpose'(x))
    """
    reshape = value.producer if rewriter.has_one_use(value) else None
    if not reshape or reshape.op.name != "Reshape":
        return None
    x = reshape.operands[0]
    if not _match_transpose(x):
        return None
    # Attention heads may move from the channels to the batch.
    heads = min(x.rank, value.rank) > 1 and dim.exact_quotient(value.shape[0], x.shape[0])
    if isinstance(heads, int) and heads > 1 and x.shape[1] == heads * value.shape[1]:
        x = rewriter.reshape(x, (x.shape[0], heads, value.shape[1], *x.shape[2:]))
    groups = _matching_axes(x.shape, value.shape)
    ranked = groups and _sort_groups([new for _, new in groups], _inverse(order))
    if not groups or not ranked:
        return None
    inner = [axis for axis in range(x.rank) if x.shape[axis] == 1]
    inner += [axis for index in ranked for axis in groups[index][0]]
    return rewriter.reshape(rewriter.transpose(x, inner), [value.shape[axis] for axis in order])


@RULES.on("LayerNormalization")
def decompose_group_norm_in_nhwc(rewriter: Rewriter, node: Node) -> Value | None:
    """Decompose instance or group normalization of an NHWC tensor, so that it stays NHWC.

    Both arrive here as a LayerNormalization over the last axis of [batch][groups][the rest].
    """
    if node.output.rank != 3 or node.output.dtype != F32:
        return None
    grouped, scale, *bias = node.operands
    is_reshaped = grouped.producer and grouped.producer.op.name == "Reshape"
    x = grouped.producer.operands[0] if grouped.producer and is_reshaped else grouped
    found = _match_transpose(x)
    batch, groups, _ = grouped.shape
    if not found or found.order != (0, x.rank - 1, *range(1, x.rank - 1)) or x.shape[0] != batch:
        return None
    channels = x.shape[1]
    if not (isinstance(channels, int) and isinstance(groups, int) and x.size != 0):
        return None
    if node.attributes["axis"] % 3 != 2 or channels % groups:
        return None

    def group_means(term: Term) -> Term:
        # One axis at a time, so that the first and largest reduction has rows to parallelize over.
        for axis in reversed(range(1, x.rank - 1)):
            term = term.op("ReduceMean", [axis])
        members = term.reshape(batch, groups, channels // groups)
        return members.op("ReduceMean", [2]).op("Expand", [*members.shape]).reshape(*term.shape)

    source = Term(rewriter, found.source)
    mean = group_means(source)
    centered = source - mean
    inverse_std = (
        (group_means(centered * centered) + node.attributes["epsilon"]).op("Sqrt").op("Reciprocal")
    )
    # This avoids `centered`, which then need not be written to memory.
    normalized = (
        (source * inverse_std - mean * inverse_std).transpose(*found.order).reshape(*grouped.shape)
    )
    return (normalized * scale).add_optional(next(iter(bias), None)).value
