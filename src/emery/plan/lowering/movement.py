"""Data movement: views where strides suffice, and otherwise copies."""

from dataclasses import replace

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.graph import Node, Value
from emery.kernels.elementwise import Elementwise
from emery.ops.movement import pad_margins, permutation, slice_cuts
from emery.plan.epilogue import Epilogue, scalar_term
from emery.plan.lowering.table import lowers
from emery.plan.steps import Steps
from emery.plan.views import View

_MOST_OFFSET_TERMS = 32


@lowers("Reshape")
def _reshape(steps: Steps, node: Node) -> None:
    steps.alias(node.output, steps.reshape(steps.view(node.operands[0]), node.output.shape))


@lowers("Transpose")
def _transpose(steps: Steps, node: Node) -> None:
    order = permutation(node.attributes["perm"], node.output.rank)
    steps.alias(node.output, steps.view(node.operands[0]).transposed(order))


@lowers("Expand")
def _expand(steps: Steps, node: Node) -> None:
    steps.alias(node.output, steps.view(node.operands[0]).broadcast(node.output.shape))


@lowers("Slice")
def _slice(steps: Steps, node: Node) -> None:
    view = steps.view(node.operands[0])
    for axis, cut in enumerate(slice_cuts(node.inputs) or ()):
        view = view.cut(axis, cut.start, cut.length, cut.step)
    # Each symbolic cut in a row adds a term to the offset, and a copy starts again from none.
    is_deep = len(dim.terms_of(view.offset)) > _MOST_OFFSET_TERMS
    steps.alias(node.output, steps.copied(view) if is_deep else view)


@lowers("Split")
def _split(steps: Steps, node: Node) -> None:
    parts = steps.view(node.operands[0]).parts(node.attributes["axis"], node.outputs)
    for value, part in zip(node.outputs, parts, strict=True):
        steps.alias(value, part)


@lowers("Concat")
def _concat(steps: Steps, node: Node) -> None:
    whole = steps.placed_result(node.output)
    for value, part in zip(
        node.operands, whole.parts(node.attributes["axis"], node.operands), strict=True
    ):
        # Concat requires the other sizes to be equal, however they are spelled.
        if (source := replace(steps.view(value), shape=part.shape)) != part:
            steps.copy(source, part)


@lowers("Append")
def _append(steps: Steps, node: Node) -> None:
    (tape, span, *parts), axis = node.operands, node.attributes["axis"]
    assert span.sizes
    whole, (start, length) = steps.view(tape).moved(node.attributes["tape_axis"], axis), span.sizes
    whole.buffer.is_written = True
    places = whole.cut(axis, start, 0).parts(axis, parts)
    for value, place in zip(parts, places, strict=True):
        steps.copy(replace(steps.view(value), shape=place.shape), place)
    steps.alias(node.output, whole.cut(axis, 0, length))


@lowers("Frames")
def _frames(steps: Steps, node: Node) -> None:
    (x, span), axis = node.operands, node.attributes["axis"]
    assert span.sizes
    start, count = span.sizes
    steps.alias(node.output, steps.view(x).cut(axis, start, count, node.attributes["step"]))


def pad_into(
    steps: Steps,
    source: View,
    margins: list[tuple[Size, Size]],
    padded: View,
    fill: Value | None = None,
) -> None:
    for axis, (before, after) in enumerate(margins):
        if before == 0 and after == 0:
            continue
        source = _cropped(source, axis, before, after)
        start, kept = dim.minimum(dim.maximum(before, 0), padded.shape[axis]), source.shape[axis]
        for first, count in ((0, start), (start + kept, padded.shape[axis] - start - kept)):
            if count != 0:
                _fill(steps, padded.cut(axis, first, count), fill)
        padded = padded.cut(axis, start, kept)
    steps.copy(source, padded, part="pad")


def _cropped(source: View, axis: int, before: Size, after: Size) -> View:
    lost = dim.minimum(before, 0) + dim.minimum(after, 0)
    return (
        source
        if lost == 0
        else source.cut(axis, dim.maximum(-before, 0), dim.maximum(source.shape[axis] + lost, 0))
    )


def _fill(steps: Steps, margin: View, fill: Value | None) -> None:
    if fill is None:
        steps.clear(margin, part="fill")
    elif term := scalar_term(steps, fill):
        steps.fill(term, margin, part="fill")
    else:
        steps.copy(steps.view(fill).regrouped(()), margin, part="fill")


@lowers("Pad", when=lambda node: node.attributes["mode"] == "constant")
def _pad(steps: Steps, node: Node) -> None:
    x, pads, *_ = node.operands
    view, margins = steps.view(x), pad_margins(x, pads, node.optional_input(3)) or []
    if any(dim.bounds(side)[1] > 0 for margin in margins for side in margin):
        pad_into(steps, view, margins, steps.result(node.output), node.optional_input(2))
        return
    for axis, (before, _) in enumerate(margins):
        view = view.cut(axis, -before, node.output.shape[axis])
    steps.alias(node.output, view)


@lowers("Tile")
def _tile(steps: Steps, node: Node) -> None:
    x, repeats = node.operands
    source = steps.view(x)

    def interleaved(outer: Shape | list[Size], inner: Shape) -> Shape:
        return tuple(item for pair in zip(outer, inner, strict=True) for item in pair)

    shape = interleaved(repeats.sizes or [], x.shape)
    repeated = replace(source, shape=shape, strides=interleaved([0] * x.rank, source.strides))
    steps.copy(repeated, steps.result(node.output).regrouped(shape))


@lowers("Range", when=lambda node: node.output.dtype in INTEGERS, epilogue=True)
def _range(steps: Steps, node: Node, epilogue: Epilogue) -> None:
    start, _, delta = node.operands
    epilogue.start_from_position()
    epilogue.first("Mul", replace(delta, shape=()))
    epilogue.first("Add", replace(start, shape=()))
    formula, operands = epilogue.finish()
    steps.run(Elementwise(node.output.shape, formula), operands)
