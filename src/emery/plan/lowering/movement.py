"""Data movement: views where strides suffice, and otherwise copies."""

from dataclasses import replace

from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import INTEGERS
from emery.ir.graph import Node, Value
from emery.kernels.formula import Elementwise
from emery.kernels.gather import Gather, IndexedAxis
from emery.ops.movement import pad_margins, permutation, slice_cuts
from emery.plan.epilogue import Epilogue, scalar_term
from emery.plan.lowering.table import lowers
from emery.plan.steps import Steps
from emery.plan.views import View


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
    steps.alias(node.output, view)


def _parts(whole: View, axis: int, values: list[Value]) -> list[View]:
    parts: list[View] = []
    start: Size = 0
    for value in values:
        parts.append(whole.cut(axis, start, value.shape[axis]))
        start += value.shape[axis]
    return parts


@lowers("Split")
def _split(steps: Steps, node: Node) -> None:
    parts = _parts(steps.view(node.operands[0]), node.attributes["axis"], node.outputs)
    for value, part in zip(node.outputs, parts, strict=True):
        steps.alias(value, part)


@lowers("Concat")
def _concat(steps: Steps, node: Node) -> None:
    parts = _parts(steps.result(node.output), node.attributes["axis"], node.operands)
    for value, part in zip(node.operands, parts, strict=True):
        # Concat requires the other sizes to be equal, however they are spelled.
        steps.copy(replace(steps.view(value), shape=part.shape), part)


def pad_into(
    steps: Steps,
    source: View,
    margins: list[tuple[Size, Size]],
    padded: View,
    fill: Value | None = None,
) -> None:
    if fill is None:
        steps.clear(padded, part="fill")
    elif term := scalar_term(fill):
        steps.fill(term, padded, part="fill")
    else:
        steps.copy(steps.view(fill).regrouped(()), padded, part="fill")
    for axis, (before, after) in enumerate(margins):
        cropped = dim.minimum(before, 0) + dim.minimum(after, 0)
        kept = source.shape[axis] if cropped == 0 else dim.maximum(source.shape[axis] + cropped, 0)
        source = source.cut(axis, dim.maximum(-before, 0), kept)
        padded = padded.cut(axis, dim.maximum(before, 0), kept)
    steps.copy(source, padded, part="pad")


@lowers("Pad", when=lambda node: node.attributes["mode"] == "constant")
def _pad(steps: Steps, node: Node) -> None:
    x, pads, *_ = node.operands
    margins = pad_margins(x, pads, node.optional_input(3)) or []
    pad_into(steps, steps.view(x), margins, steps.result(node.output), node.optional_input(2))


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


def _run_gather(
    steps: Steps, node: Node, table: View, strides: Shape, indices: dict[int, View]
) -> None:
    """`strides` walk the table along the output's axes; `indices` choose on the table's own."""
    output = steps.result(node.output)
    axes = tuple(
        IndexedAxis(view.access, table.shape[axis], table.strides[axis])
        for axis, view in indices.items()
    )
    spec = Gather(output.shape, table.access._replace(strides=strides), output.access, axes)
    steps.run(spec, [table, output, *indices.values()])


def _surrounded(view: View, before: int, after: int) -> View:
    """`view`, with axes before and after it along which it stays put."""
    return replace(view, strides=(*[0] * before, *view.strides, *[0] * after))


@lowers("Gather")
def _gather(steps: Steps, node: Node) -> None:
    table, indices = map(steps.view, node.operands)
    axis = node.attributes["axis"] % len(table.shape)
    before, after = table.strides[:axis], table.strides[axis + 1 :]
    strides = (*before, *[0] * len(indices.shape), *after)
    _run_gather(steps, node, table, strides, {axis: _surrounded(indices, axis, len(after))})


@lowers("GatherElements")
def _gather_elements(steps: Steps, node: Node) -> None:
    table, indices = map(steps.view, node.operands)
    axis = node.attributes["axis"] % len(table.shape)
    strides = (*table.strides[:axis], 0, *table.strides[axis + 1 :])
    _run_gather(steps, node, table, strides, {axis: indices})


@lowers("GatherND")
def _gather_nd(steps: Steps, node: Node) -> None:
    table, indices = map(steps.view, node.operands)
    batch, (*places, depth) = node.attributes["batch_dims"], indices.shape
    assert isinstance(depth, int)
    after = table.strides[batch + depth :]
    strides = (*table.strides[:batch], *[0] * (len(places) - batch), *after)
    columns = {
        batch + i: _surrounded(indices.cut(-1, i, 1).regrouped((*places,)), 0, len(after))
        for i in range(depth)
    }
    _run_gather(steps, node, table, strides, columns)
