"""Data movement: views where strides suffice, and otherwise copies."""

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
    for axis, cut in enumerate(axis_slices(node.inputs) or ()):
        view = view.slice(axis, cut.start, cut.length, cut.step)
    # Each symbolic cut in a row adds a term to the offset, and a copy starts again from none.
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
        # Concat requires the other sizes to be equal, however they are spelled.
        if (source := replace(builder.view(value), shape=part.shape)) != part:
            builder.copy(source, part)


@lowers("AppendInPlace")
def _append(builder: PlanBuilder, node: Node) -> None:
    (tape, span, *parts), axis = node.operands, node.attributes["axis"]
    assert span.sizes
    whole, (start, length) = (
        builder.view(tape).moveaxis(node.attributes["tape_axis"], axis),
        span.sizes,
    )
    whole.buffer.is_updated_in_place = True
    places = whole.slice(axis, start, 0).split(axis, parts)
    for value, place in zip(parts, places, strict=True):
        builder.copy(replace(builder.view(value), shape=place.shape), place)
    builder.alias(node.output, whole.slice(axis, 0, length))


@lowers("UncheckedSlice")
def _unchecked_slice(builder: PlanBuilder, node: Node) -> None:
    (x, span), axis = node.operands, node.attributes["axis"]
    assert span.sizes
    start, count = span.sizes
    builder.alias(node.output, builder.view(x).slice(axis, start, count, node.attributes["step"]))


def pad_into(
    builder: PlanBuilder,
    source: View,
    margins: list[tuple[Size, Size]],
    padded: View,
    fill: Value | None = None,
) -> None:
    for axis, (before, after) in enumerate(margins):
        if before == 0 and after == 0:
            continue
        source = _crop(source, axis, before, after)
        start, kept = dim.minimum(dim.maximum(before, 0), padded.shape[axis]), source.shape[axis]
        for first, count in ((0, start), (start + kept, padded.shape[axis] - start - kept)):
            if count != 0:
                _fill(builder, padded.slice(axis, first, count), fill)
        padded = padded.slice(axis, start, kept)
    builder.copy(source, padded, suffix="pad")


def _crop(source: View, axis: int, before: Size, after: Size) -> View:
    lost = dim.minimum(before, 0) + dim.minimum(after, 0)
    return (
        source
        if lost == 0
        else source.slice(axis, dim.maximum(-before, 0), dim.maximum(source.shape[axis] + lost, 0))
    )


def _fill(builder: PlanBuilder, margin: View, fill: Value | None) -> None:
    if fill is None:
        builder.clear(margin, suffix="fill")
    elif term := scalar_instruction(builder, fill):
        builder.fill(term, margin, suffix="fill")
    else:
        builder.copy(builder.view(fill).reshape(()), margin, suffix="fill")


@lowers("Pad", when=lambda node: node.attributes["mode"] == "constant")
def _pad(builder: PlanBuilder, node: Node) -> None:
    x, pads, *_ = node.operands
    view, margins = builder.view(x), pad_amounts(x, pads, node.optional_input(3)) or []
    if any(dim.bounds(side)[1] > 0 for margin in margins for side in margin):
        pad_into(builder, view, margins, builder.allocate(node.output), node.optional_input(2))
        return
    for axis, (before, _) in enumerate(margins):
        view = view.slice(axis, -before, node.output.shape[axis])
    builder.alias(node.output, view)


@lowers("Tile")
def _tile(builder: PlanBuilder, node: Node) -> None:
    x, repeats = node.operands
    source = builder.view(x)

    def interleaved(outer: Shape | list[Size], inner: Shape) -> Shape:
        return tuple(item for pair in zip(outer, inner, strict=True) for item in pair)

    shape = interleaved(repeats.sizes or [], x.shape)
    repeated = replace(source, shape=shape, strides=interleaved([0] * x.rank, source.strides))
    builder.copy(repeated, builder.allocate(node.output).reshape(shape))


@lowers("Range", when=lambda node: node.output.dtype in INTEGERS, epilogue=True)
def _range(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    start, _, delta = node.operands
    epilogue.start_from_position()
    epilogue.prepend("Mul", replace(delta, shape=()))
    epilogue.prepend("Add", replace(start, shape=()))
    formula, operands = epilogue.build()
    builder.add_kernel(Elementwise(node.output.shape, formula), operands)
