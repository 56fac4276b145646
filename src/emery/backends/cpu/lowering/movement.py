"""Lower data movement: to views where strides suffice, and otherwise to copies."""

from dataclasses import replace

from emery.backends.cpu.epilogue import Epilogue, scalar_instruction
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.graph import Node, Value
from emery.ops.movement import axis_slices, pad_amounts, permutation
from emery.plan.views import View

_MAX_OFFSET_TERMS = 32


@lowers("Reshape")
def _reshape(builder: PlanBuilder, node: Node) -> None:
    builder.alias(node.output, builder.reshape(builder.view(node.operands[0]), node.output.shape))


@lowers("Transpose")
def _transpose(builder: PlanBuilder, node: Node) -> None:
    order = permutation(node.attributes["perm"], node.output.rank)
    builder.alias(node.output, builder.view(node.operands[0]).transpose(order))


@lowers("Expand")
def _expand(builder: PlanBuilder, node: Node) -> None:
    builder.alias(node.output, builder.view(node.operands[0]).broadcast(node.output.shape))


@lowers("Slice")
def _slice(builder: PlanBuilder, node: Node) -> None:
    view = builder.view(node.operands[0])
    for axis, axis_slice in enumerate(axis_slices(node.inputs) or ()):
        view = view.slice(axis, axis_slice.start, axis_slice.length, axis_slice.step)
    # Each symbolic slice in a chain adds a term to the offset, and a copy resets it to zero.
    is_deep = len(dim.terms_of(view.offset)) > _MAX_OFFSET_TERMS
    builder.alias(node.output, builder.materialize(view) if is_deep else view)


@lowers("Split")
def _split(builder: PlanBuilder, node: Node) -> None:
    parts = builder.view(node.operands[0]).split(node.attributes["axis"], node.outputs)
    for value, part in zip(node.outputs, parts, strict=True):
        builder.alias(value, part)


@lowers("Concat")
def _concat(builder: PlanBuilder, node: Node) -> None:
    whole = builder.allocate_in_concat(node.output)
    for value, part in zip(
        node.operands, whole.split(node.attributes["axis"], node.operands), strict=True
    ):
        # Concat requires the other sizes to be equal, however they are expressed.
        if (source := replace(builder.view(value), shape=part.shape)) != part:
            builder.copy(source, part)


@lowers("AppendInPlace")
def _append(builder: PlanBuilder, node: Node) -> None:
    """Append to a KV cache or a history buffer in place. The result is a view of its contents."""
    cache, span, *parts = node.operands
    axis = node.attributes["axis"]
    assert span.sizes
    start, length = span.sizes
    whole = builder.view(cache).moveaxis(node.attributes["buffer_axis"], axis)
    whole.buffer.is_updated_in_place = True
    destinations = whole.slice(axis, start, 0).split(axis, parts)
    for value, destination in zip(parts, destinations, strict=True):
        builder.copy(replace(builder.view(value), shape=destination.shape), destination)
    builder.alias(node.output, whole.slice(axis, 0, length))


@lowers("UncheckedSlice")
def _unchecked_slice(builder: PlanBuilder, node: Node) -> None:
    x, span = node.operands
    axis = node.attributes["axis"]
    assert span.sizes
    start, count = span.sizes
    builder.alias(node.output, builder.view(x).slice(axis, start, count, node.attributes["step"]))


def pad_into(
    builder: PlanBuilder,
    source: View,
    pad_widths: list[tuple[Size, Size]],
    padded: View,
    fill: Value | None = None,
) -> None:
    """Copy a source into `padded`, with `fill` or zeros around it. Negative pads crop."""
    for axis, (before, after) in enumerate(pad_widths):
        if before == 0 and after == 0:
            continue
        source = _crop(source, axis, before, after)
        start = dim.minimum(dim.maximum(before, 0), padded.shape[axis])
        kept = source.shape[axis]
        for first, count in ((0, start), (start + kept, padded.shape[axis] - start - kept)):
            if count != 0:
                _fill(builder, padded.slice(axis, first, count), fill)
        padded = padded.slice(axis, start, kept)
    builder.copy(source, padded, suffix="pad")


def _crop(source: View, axis: int, before: Size, after: Size) -> View:
    """Slice off what negative pads remove from an axis."""
    lost = dim.minimum(before, 0) + dim.minimum(after, 0)
    return (
        source
        if lost == 0
        else source.slice(axis, dim.maximum(-before, 0), dim.maximum(source.shape[axis] + lost, 0))
    )


def _fill(builder: PlanBuilder, region: View, fill: Value | None) -> None:
    if fill is None:
        builder.clear(region, suffix="fill")
    elif instruction := scalar_instruction(builder, fill):
        builder.fill(instruction, region, suffix="fill")
    else:
        builder.copy(builder.view(fill).reshape(()), region, suffix="fill")


@lowers("Pad", when=lambda node: node.attributes["mode"] == "constant")
def _pad(builder: PlanBuilder, node: Node) -> None:
    x, pads, *_ = node.operands
    view = builder.view(x)
    pad_widths = pad_amounts(x, pads, node.optional_input(3)) or []
    if any(dim.bounds(side)[1] > 0 for pair in pad_widths for side in pair):
        pad_into(builder, view, pad_widths, builder.allocate(node.output), node.optional_input(2))
        return
    # No pad can be positive, so this only crops.
    for axis, (before, _) in enumerate(pad_widths):
        view = view.slice(axis, -before, node.output.shape[axis])
    builder.alias(node.output, view)


@lowers("Tile")
def _tile(builder: PlanBuilder, node: Node) -> None:
    x, repeats = node.operands
    source = builder.view(x)

    def interleave(outer: Shape | list[Size], inner: Shape) -> Shape:
        return tuple(item for pair in zip(outer, inner, strict=True) for item in pair)

    shape = interleave(repeats.sizes or [], x.shape)
    repeated = replace(source, shape=shape, strides=interleave([0] * x.rank, source.strides))
    builder.copy(repeated, builder.allocate(node.output).reshape(shape))


@lowers("Range", when=lambda node: node.output.dtype in INTEGERS, epilogue=True)
def _range(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    start, _, delta = node.operands
    epilogue.start_from_position()
    epilogue.prepend("Mul", replace(delta, shape=()))
    epilogue.prepend("Add", replace(start, shape=()))
    formula, operands = epilogue.build()
    builder.add_kernel(Elementwise(node.output.shape, formula), operands)
