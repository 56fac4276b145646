"""Operators that rearrange, cut, join, extend or make tensors."""

from collections.abc import Callable

from emery.base.dtypes import I64
from emery.formats.common import movement
from emery.formats.common.operands import integers, sizes
from emery.formats.tflite.graphs import Operation
from emery.formats.tflite.operators.registry import Function, converts
from emery.ops.terms import Term


def _keeps_levels(operation: Operation) -> bool:
    tensors = filter(None, (*operation.inputs, *operation.outputs))
    scales = [tensor.quantization for tensor in tensors if tensor.quantization]
    is_plain = not operation.options["fused_activation_function"]
    return is_plain and all(each.scale.ndim == 0 and each.same_as(scales[0]) for each in scales)


def _moves(*kinds: str) -> Callable[[Function], Function]:
    return converts(*kinds, takes_levels=_keeps_levels)


@_moves("RESHAPE")
def _reshape(operation: Operation, x: Term, shape: Term | None = None) -> Term:
    if shape and shape.value.rank == 1:
        return x.op("Reshape", shape, allowzero=1)
    stated = operation.options["new_shape"] or []
    return x.reshape(*([] if stated == [0] else stated))  # Old files spell a scalar so.


@_moves("SQUEEZE")
def _squeeze(operation: Operation, x: Term) -> Term:
    return movement.squeezed(x, operation.options["squeeze_dims"] or ())


@_moves("EXPAND_DIMS")
def _expand_dims(_: Operation, x: Term, axis: Term) -> Term:
    return x.op("Unsqueeze", integers(axis))


@_moves("TRANSPOSE")
def _transpose(_: Operation, x: Term, order: Term) -> Term:
    return x.transpose(*integers(order))


@_moves("CONCATENATION")
def _concatenate(operation: Operation, first: Term, *rest: Term) -> Term:
    return first.op("Concat", *rest, axis=operation.options["axis"])


@_moves("PACK")
def _pack(operation: Operation, *items: Term) -> Term:
    return movement.stacked(items, operation.options["axis"])


@_moves("UNPACK")
def _unpack(operation: Operation, x: Term) -> list[Term]:
    return movement.unstacked(x, operation.options["axis"], len(operation.outputs))


@_moves("SPLIT")
def _split(operation: Operation, axis: Term, x: Term) -> list[Term]:
    return movement.split_evenly(x, integers(axis)[0], len(operation.outputs))


@_moves("SPLIT_V")
def _split_unevenly(_: Operation, x: Term, lengths: Term, axis: Term) -> list[Term]:
    return movement.split(x, integers(axis)[0], sizes(lengths))


@_moves("SLICE")
def _slice(_: Operation, x: Term, begin: Term, lengths: Term) -> Term:
    return movement.sliced(x, begin, lengths)


@_moves("STRIDED_SLICE")
def _strided_slice(operation: Operation, x: Term, begin: Term, end: Term, strides: Term) -> Term:
    options = operation.options
    masks = movement.Masks(*(options[f"{name}_mask"] for name in movement.Masks._fields))
    end = begin + end if options["offset"] else end
    return movement.strided_slice(x, begin, end, strides, masks)


@_moves("REVERSE_V2")
def _reverse(_: Operation, x: Term, axes: Term) -> Term:
    return movement.reversed_along(x, integers(axes))


@converts("PAD", "PADV2")
def _pad(_: Operation, x: Term, pairs: Term, fill: Term | None = None) -> Term:
    return movement.padded(x, pairs, fill)


@_moves("MIRROR_PAD")
def _mirror(operation: Operation, x: Term, pairs: Term) -> Term:
    if operation.options["mode"]:
        return movement.mirrored(x, sizes(pairs, 2 * x.value.rank))
    return movement.padded(x, pairs, mode="reflect")


@_moves("TILE")
def _tile(_: Operation, x: Term, repeats: Term) -> Term:
    return x.op("Tile", repeats.cast(I64))


@_moves("BROADCAST_TO")
def _broadcast(_: Operation, x: Term, shape: Term) -> Term:
    return x.op("Expand", shape.cast(I64))


@_moves("FILL")
def _fill(_: Operation, shape: Term, value: Term) -> Term:
    return value.reshape().op("Expand", shape.cast(I64))


@converts("ZEROS_LIKE")
def _zeros_like(_: Operation, x: Term) -> Term:
    return Term(x.build, x.build.full(0, x.value.dtype, x.shape))


@_moves("GATHER")
def _gather(operation: Operation, x: Term, indices: Term) -> Term:
    return movement.gathered(x, indices, operation.options["axis"], operation.options["batch_dims"])


@_moves("GATHER_ND")
def _gather_nd(_: Operation, x: Term, indices: Term) -> Term:
    return x.op("GatherND", indices)


@converts("EMBEDDING_LOOKUP")
def _look_up(_: Operation, indices: Term, table: Term) -> Term:
    return table.op("Gather", indices)


@converts("SHAPE", "RANK", takes_levels=lambda _: True)
def _shape(operation: Operation, x: Term) -> Term:
    return x.op("Shape") if operation.kind == "SHAPE" else x.op("Shape").op("Size")


@converts("RANGE")
def _range(_: Operation, start: Term, limit: Term, step: Term) -> Term:
    return start.op("Range", limit, step)


@converts("WHERE")
def _where(_: Operation, x: Term) -> Term:
    return x.op("NonZero").transpose(1, 0)


@converts("ONE_HOT")
def _one_hot(operation: Operation, indices: Term, depth: Term, on: Term, off: Term) -> Term:
    return movement.one_hot(indices, depth, on, off, operation.options["axis"])


@_moves("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _trade_depth(operation: Operation, x: Term) -> Term:
    for_space = operation.kind == "DEPTH_TO_SPACE"
    return movement.trade_depth(x, operation.options["block_size"], for_space)


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(_: Operation, x: Term, blocks: Term, pairs: Term) -> Term:
    return movement.space_to_batch(x, blocks, pairs)


@_moves("BATCH_TO_SPACE_ND")
def _batch_to_space(_: Operation, x: Term, blocks: Term, crops: Term) -> Term:
    return movement.batch_to_space(x, blocks, crops)
