"""Lower data movement: to views where strides suffice, and otherwise to copies."""

import operator
from dataclasses import replace

from emery.backends.cpu import computed_sizes
from emery.backends.cpu.epilogue import Epilogue, scalar_instruction
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.ranges import FloatRange
from emery.backends.cpu.kernels.sizes import RangeLength, ReadSizes
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, F64, INTEGERS
from emery.ir.graph import Node, Value
from emery.ops.checks import known_integers, partial_sizes
from emery.ops.movement import axis_slices, pad_pairs, permutation
from emery.plan.views import View

_MAX_OFFSET_TERMS = 32


@lowers("Reshape", binds_symbols=True)
def _reshape(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        computed_sizes.bind_reshape(builder, node)
    builder.alias(node.output, builder.reshape(builder.view(node.operands[0]), node.output.shape))


@lowers("Transpose")
def _transpose(builder: PlanBuilder, node: Node) -> None:
    order = permutation(node.attributes["perm"], node.output.rank)
    builder.alias(node.output, builder.view(node.operands[0]).transpose(order))


@lowers("Expand", binds_symbols=True)
def _expand(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        computed_sizes.bind_expand(builder, node)
    builder.alias(node.output, builder.view(node.operands[0]).broadcast(node.output.shape))


def _has_fixed_parameters(node: Node) -> bool:
    """Whether a Slice has a constant number of starts, and as many of its other parameters."""
    count, *others = {value.size for value in node.operands[1:]}
    return not node.new_symbols or (isinstance(count, int) and not others)


@lowers("Slice", when=_has_fixed_parameters, binds_symbols=True)
def _slice(builder: PlanBuilder, node: Node) -> None:
    view = builder.view(node.operands[0])
    slices = (
        computed_sizes.bind_slice(builder, node)
        if node.new_symbols
        else dict(enumerate(axis_slices(node.inputs) or ()))
    )
    for axis, (start, step, length) in slices.items():
        view = view.slice(axis, start, length, step)
    # Each symbolic slice in a chain adds a term to the offset, and a copy resets it to zero.
    is_deep = len(dim.terms_of(view.offset)) > _MAX_OFFSET_TERMS
    builder.alias(node.output, builder.materialize(view) if is_deep else view)


@lowers("Split", binds_symbols=True)
def _split(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        x, lengths = node.operands
        spec = ReadSizes(lengths.dtype, len(node.outputs), total=x.shape[node.attributes["axis"]])
        computed_sizes.report(builder, spec, [lengths], node.new_symbols)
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
        if not (source := replace(builder.view(value), shape=part.shape)).has_same_elements(part):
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


def _is_constant_pad(node: Node) -> bool:
    """Whether a Pad fills with a constant, and it is known which axes it pads."""
    pads, axes = node.operands[1], node.optional_input(3)
    is_fixed = isinstance(pads.size, int) and not (axes and axes.array is None)
    return node.attributes["mode"] == "constant" and is_fixed


@lowers("Pad", when=_is_constant_pad, binds_symbols=True)
def _pad(builder: PlanBuilder, node: Node) -> None:
    (x, pads, *_), axes = node.operands, node.optional_input(3)
    view, amounts = builder.view(x), pads.sizes
    if amounts is None:
        read = computed_sizes.read_sizes(builder, pads, are_signed=True)
        pairs = zip(partial_sizes(pads) or [], read, strict=True)
        amounts = [symbol if known is None else known for known, symbol in pairs]
    pad_widths = pad_pairs(x.rank, amounts, axes and known_integers(axes))
    if node.new_symbols:
        shape = [size + sum(pair) for size, pair in zip(x.shape, pad_widths, strict=True)]
        computed_sizes.bind_shape(builder, node, shape)
    if any(dim.bounds(side)[1] > 0 for pair in pad_widths for side in pair):
        pad_into(builder, view, pad_widths, builder.allocate(node.output), node.optional_input(2))
        return
    # No pad can be positive, so this only crops.
    for axis, (before, _) in enumerate(pad_widths):
        view = view.slice(axis, -before, node.output.shape[axis])
    builder.alias(node.output, view)


@lowers("Tile", when=lambda node: isinstance(node.operands[1].size, int), binds_symbols=True)
def _tile(builder: PlanBuilder, node: Node) -> None:
    x, repeats = node.operands
    source, counts = builder.view(x), repeats.sizes or computed_sizes.read_sizes(builder, repeats)
    if node.new_symbols:
        computed_sizes.bind_shape(builder, node, list(map(operator.mul, x.shape, counts)))

    def interleave(outer: Shape | list[Size], inner: Shape) -> Shape:
        return tuple(item for pair in zip(outer, inner, strict=True) for item in pair)

    shape = interleave(counts, x.shape)
    repeated = replace(source, shape=shape, strides=interleave([0] * x.rank, source.strides))
    builder.copy(repeated, builder.allocate(node.output).buffer.view_as(shape))


@lowers("Range", when=lambda node: node.output.dtype in (F32, F64), binds_symbols=True)
def _float_range(builder: PlanBuilder, node: Node) -> None:
    _bind_range(builder, node)
    start, _, delta = map(builder.view, node.operands)
    spec = FloatRange(start.dtype, node.output.size)
    builder.add_kernel(spec, [start, delta, builder.allocate(node.output)])


def _bind_range(builder: PlanBuilder, node: Node) -> None:
    if node.new_symbols:
        spec = RangeLength(node.output.dtype)
        computed_sizes.report(builder, spec, node.operands, node.new_symbols)


@lowers("Range", when=lambda node: node.output.dtype in INTEGERS, epilogue=True, binds_symbols=True)
def _range(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    _bind_range(builder, node)
    start, _, delta = node.operands
    epilogue.start_from_position()
    epilogue.prepend("Mul", _as_scalar(builder, delta))
    epilogue.prepend("Add", _as_scalar(builder, start))
    formula, operands = epilogue.build()
    builder.add_kernel(Elementwise(node.output.shape, formula), operands)


def _as_scalar(builder: PlanBuilder, value: Value) -> Value:
    """A value of one element, without its axes."""
    scalar = replace(value, shape=())
    if not value.is_constant:
        builder.alias(scalar, replace(builder.view(value), shape=(), strides=()))
    return scalar
