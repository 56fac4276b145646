"""Shapes and data movement: reshaping, slicing, padding, gather and scatter."""

from collections.abc import Callable

from emery.base.dtypes import I64
from emery.formats.common import movement, scatter
from emery.formats.common.operands import constant_integers, static_sizes
from emery.formats.tflite.graphs import TfliteOperator
from emery.formats.tflite.operators.registry import Function, converts
from emery.ops.terms import Term

_SEGMENT_REDUCTIONS = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}
# The operators that have no options, and that TensorFlow has too.
_SHARED: dict[str, Callable[..., Term]] = {
    "BROADCAST_ARGS": movement.broadcast_shape,
    "MATRIX_DIAG": scatter.diagonal_matrix,
    "MATRIX_SET_DIAG": scatter.set_diagonal,
    "SCATTER_ND": scatter.scatter_nd,
    "SEGMENT_SUM": scatter.sum_sorted_segments,
    "SPARSE_TO_DENSE": scatter.sparse_to_dense,
}


def _copies_integers(operator: TfliteOperator) -> bool:
    """Whether quantized values are moved as they are. Only CONCATENATION rescales in LiteRT."""
    tensors = filter(None, (*operator.inputs, *operator.outputs))
    qparams = [tensor.quantization for tensor in tensors if tensor.quantization]
    rescales = operator.opcode == "CONCATENATION" and not all(q.equals(qparams[0]) for q in qparams)
    has_activation = operator.options["fused_activation_function"]
    return not (rescales or has_activation or any(each.scale.ndim for each in qparams))


def converts_movement(*opcodes: str) -> Callable[[Function], Function]:
    """Register a converter that only moves elements, which may be quantized or complex."""
    return converts(*opcodes, takes_quantized=_copies_integers, moves_data=True)


@converts_movement("RESHAPE")
def _reshape(operator: TfliteOperator, x: Term, shape: Term | None = None) -> Term:
    if shape and shape.value.rank == 1:
        return x.op("Reshape", shape, allowzero=1)
    new_shape = operator.options["new_shape"] or []
    return x.reshape(*([] if new_shape == [0] else new_shape))  # Old files write a scalar as [0].


@converts_movement("SQUEEZE")
def _squeeze(operator: TfliteOperator, x: Term) -> Term:
    return movement.squeeze(x, operator.options["squeeze_dims"] or ())


@converts_movement("EXPAND_DIMS")
def _expand_dims(_: TfliteOperator, x: Term, axis: Term) -> Term:
    return x.op("Unsqueeze", constant_integers(axis))


@converts_movement("TRANSPOSE")
def _transpose(_: TfliteOperator, x: Term, order: Term) -> Term:
    return x.transpose(*constant_integers(order))


@converts_movement("CONCATENATION")
def _concatenate(operator: TfliteOperator, first: Term, *rest: Term) -> Term:
    return first.op("Concat", *rest, axis=operator.options["axis"])


@converts_movement("PACK")
def _pack(operator: TfliteOperator, *items: Term) -> Term:
    return movement.stack(items, operator.options["axis"])


@converts_movement("UNPACK")
def _unpack(operator: TfliteOperator, x: Term) -> list[Term]:
    return movement.unstack(x, operator.options["axis"], len(operator.outputs))


@converts_movement("SPLIT")
def _split(operator: TfliteOperator, axis: Term, x: Term) -> list[Term]:
    return movement.split_evenly(x, constant_integers(axis)[0], len(operator.outputs))


@converts_movement("SPLIT_V")
def _split_unevenly(_: TfliteOperator, x: Term, lengths: Term, axis: Term) -> list[Term]:
    return movement.split(x, constant_integers(axis)[0], static_sizes(lengths))


@converts_movement("SLICE")
def _slice(_: TfliteOperator, x: Term, begin: Term, lengths: Term) -> Term:
    return movement.slice_by_size(x, begin, lengths)


@converts_movement("STRIDED_SLICE")
def _strided_slice(
    operator: TfliteOperator, x: Term, begin: Term, end: Term, strides: Term
) -> Term:
    options = operator.options
    masks = movement.SliceMasks(*(options[f"{name}_mask"] for name in movement.SliceMasks._fields))
    end = begin + end if options["offset"] else end
    return movement.strided_slice(x, begin, end, strides, masks)


@converts_movement("REVERSE_V2")
def _reverse(_: TfliteOperator, x: Term, axes: Term) -> Term:
    return movement.reverse(x, constant_integers(axes))


@converts("PAD", "PADV2")
def _pad(_: TfliteOperator, x: Term, paddings: Term, fill: Term | None = None) -> Term:
    return movement.pad(x, paddings, fill)


@converts_movement("MIRROR_PAD")
def _mirror_pad(operator: TfliteOperator, x: Term, paddings: Term) -> Term:
    if operator.options["mode"]:  # 0 is REFLECT, and 1 is SYMMETRIC.
        return movement.pad_symmetric(x, static_sizes(paddings, 2 * x.value.rank))
    return movement.pad(x, paddings, mode="reflect")


@converts_movement("TILE")
def _tile(_: TfliteOperator, x: Term, repeats: Term) -> Term:
    return x.op("Tile", repeats.cast(I64))


@converts_movement("BROADCAST_TO")
def _broadcast(_: TfliteOperator, x: Term, shape: Term) -> Term:
    return x.op("Expand", shape.cast(I64))


@converts_movement("FILL")
def _fill(_: TfliteOperator, shape: Term, value: Term) -> Term:
    return value.reshape().op("Expand", shape.cast(I64))


@converts("ZEROS_LIKE")
def _zeros_like(_: TfliteOperator, x: Term) -> Term:
    return Term(x.build, x.build.full(0, x.value.dtype, x.shape))


@converts_movement("GATHER")
def _gather(operator: TfliteOperator, x: Term, indices: Term) -> Term:
    return movement.gather(x, indices, operator.options["axis"], operator.options["batch_dims"])


@converts_movement("GATHER_ND")
def _gather_nd(_: TfliteOperator, x: Term, indices: Term) -> Term:
    return x.op("GatherND", indices)


@converts("EMBEDDING_LOOKUP")
def _embedding_lookup(_: TfliteOperator, indices: Term, table: Term) -> Term:
    return table.op("Gather", indices)


@converts("SHAPE", "RANK", takes_quantized=lambda _: True)
def _shape(operator: TfliteOperator, x: Term) -> Term:
    return x.op("Shape") if operator.opcode == "SHAPE" else x.op("Shape").op("Size")


@converts("RANGE")
def _range(_: TfliteOperator, start: Term, limit: Term, step: Term) -> Term:
    return start.op("Range", limit, step)


@converts("WHERE")
def _where(_: TfliteOperator, x: Term) -> Term:
    return x.op("NonZero").transpose(1, 0)


@converts("ONE_HOT")
def _one_hot(operator: TfliteOperator, indices: Term, depth: Term, on: Term, off: Term) -> Term:
    return movement.one_hot(indices, depth, on, off, operator.options["axis"])


@converts_movement("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _rearrange_blocks(operator: TfliteOperator, x: Term) -> Term:
    depth_to_space = operator.opcode == "DEPTH_TO_SPACE"
    return movement.rearrange_blocks(x, operator.options["block_size"], depth_to_space)


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(_: TfliteOperator, x: Term, blocks: Term, paddings: Term) -> Term:
    return movement.space_to_batch(x, blocks, paddings)


@converts_movement("BATCH_TO_SPACE_ND")
def _batch_to_space(_: TfliteOperator, x: Term, blocks: Term, crops: Term) -> Term:
    return movement.batch_to_space(x, blocks, crops)


@converts_movement("REVERSE_SEQUENCE")
def _reverse_sequences(operator: TfliteOperator, x: Term, lengths: Term) -> Term:
    options = operator.options
    return movement.reverse_sequences(x, lengths, options["seq_dim"], options["batch_dim"])


@converts_movement("UNIQUE")
def _unique(operator: TfliteOperator, x: Term) -> list[Term]:
    values, _, inverse_indices, _ = x.op_outputs("Unique", sorted=0)
    return [values, inverse_indices]


@converts(*_SHARED)
def _shared(operator: TfliteOperator, *operands: Term) -> Term:
    return _SHARED[operator.opcode](*operands)


@converts(*(f"UNSORTED_SEGMENT_{reduction}" for reduction in _SEGMENT_REDUCTIONS))
def _reduce_segments(operator: TfliteOperator, x: Term, ids: Term, count: Term) -> Term:
    reduction = _SEGMENT_REDUCTIONS[operator.opcode.removeprefix("UNSORTED_SEGMENT_")]
    return scatter.reduce_segments(x, ids, count, reduction)
