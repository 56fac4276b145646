"""Constants, shapes and data movement: reshaping, slicing, padding, gather and scatter."""

from collections.abc import Callable, Sequence

import numpy as np

from emery.base.dtypes import I32, I64
from emery.formats.common import images, movement, scatter
from emery.formats.common.operands import constant_integers, static_sizes
from emery.formats.tensorflow.graphs import TensorAttribute, TfNode
from emery.formats.tensorflow.operators.registry import converts
from emery.ir.builder import GraphBuilder
from emery.ops.checks import check_choice
from emery.ops.terms import Term

_SCATTER_REDUCTIONS = {"Update": "none", "Add": "add", "Max": "max", "Min": "min"}
_SEGMENT_REDUCTIONS = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _full_like(x: Term, number: int) -> Term:
    return Term(x.build, x.build.full(number, x.value.dtype, x.shape))


def _reverse(x: Term, axes: Term) -> Term:
    return movement.reverse(x, constant_integers(axes))


_DECOMPOSITIONS: dict[str, Callable[..., Term]] = {
    "Reshape": lambda x, shape: x.op("Reshape", shape.cast(I64), allowzero=1),
    "ExpandDims": lambda x, axis: x.op("Unsqueeze", axis.cast(I64).reshape(1)),
    "Transpose": lambda x, order: x.transpose(*constant_integers(order)),
    "Slice": movement.slice_by_size,
    "ReverseV2": _reverse,
    "Pad": lambda x, paddings: movement.pad(x, paddings),
    "PadV2": lambda x, paddings, fill: movement.pad(x, paddings, fill),
    "Tile": lambda x, repeats: x.op("Tile", repeats.cast(I64)),
    "BroadcastTo": lambda x, shape: x.op("Expand", shape.cast(I64)),
    "BroadcastArgs": movement.broadcast_shape,
    "ScatterNd": scatter.scatter_nd,
    "SparseToDense": scatter.sparse_to_dense,
    "SegmentSum": scatter.sum_sorted_segments,
    "Fill": lambda shape, value: value.reshape().op("Expand", shape.cast(I64)),
    "ZerosLike": lambda x: _full_like(x, 0),
    "OnesLike": lambda x: _full_like(x, 1),
    "GatherNd": lambda x, indices: x.op("GatherND", indices),
    "Rank": lambda x: x.op("Shape").op("Size").cast(I32),
    "Range": lambda start, limit, step: start.op("Range", limit, step),
    "Where": lambda x: x.op("NonZero").transpose(1, 0),
    "SpaceToBatchND": movement.space_to_batch,
    "BatchToSpaceND": movement.batch_to_space,
}


@converts(*_DECOMPOSITIONS)
def _decompose(*operands: Term, node: TfNode) -> Term:
    return _DECOMPOSITIONS[node.op_type](*operands)


@converts("StopGradient", "PreventGradient", "Snapshot", "CheckNumerics", "EnsureShape")
def _identity(x: Term) -> Term:
    return x


@converts("Const")
def _constant(*, value: TensorAttribute, node: TfNode, build: GraphBuilder) -> Term:
    return Term(build, build.constant(value.read(), name=node.name))


@converts("NoOp")
def _no_op() -> list[Term]:
    return []


@converts("Shape", "ShapeN", "Size")
def _shape(*xs: Term, node: TfNode, out_type: np.dtype = I32) -> list[Term]:
    return [x.op(node.op_type.removesuffix("N")).cast(out_type) for x in xs]


@converts("Squeeze")
def _squeeze(x: Term, *, squeeze_dims: Sequence[int] = ()) -> Term:
    return movement.squeeze(x, squeeze_dims)


@converts("Concat", "ConcatV2")
def _concatenate(*operands: Term, node: TfNode) -> Term:
    axis, parts = (
        (operands[0], operands[1:]) if node.op_type == "Concat" else (operands[-1], operands[:-1])
    )
    return axis.op_on("Concat", *parts, axis=constant_integers(axis)[0])


@converts("Pack")
def _pack(*items: Term, axis: int = 0) -> Term:
    return movement.stack(items, axis)


@converts("Unpack")
def _unpack(x: Term, *, num: int, axis: int = 0) -> list[Term]:
    return movement.unstack(x, axis, num)


@converts("Split")
def _split(axis: Term, x: Term, *, num_split: int) -> list[Term]:
    return movement.split_evenly(x, constant_integers(axis)[0], num_split)


@converts("SplitV")
def _split_unevenly(x: Term, lengths: Term, axis: Term, *, num_split: int) -> list[Term]:
    return movement.split(x, constant_integers(axis)[0], static_sizes(lengths, num_split))


@converts("StridedSlice")
def _strided_slice(
    x: Term,
    begin: Term,
    end: Term,
    strides: Term,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Term:
    masks = movement.SliceMasks(
        begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    )
    return movement.strided_slice(x, begin, end, strides, masks)


@converts("MirrorPad")
def _mirror_pad(x: Term, paddings: Term, *, mode: str) -> Term:
    check_choice("mode", mode, ("REFLECT", "SYMMETRIC"))
    if mode == "SYMMETRIC":
        return movement.pad_symmetric(x, static_sizes(paddings, 2 * x.value.rank))
    return movement.pad(x, paddings, mode="reflect")


@converts("Gather", "GatherV2")
def _gather(x: Term, indices: Term, axis: Term | None = None, *, batch_dims: int = 0) -> Term:
    return movement.gather(
        x, indices, constant_integers(axis)[0] if axis else batch_dims, batch_dims
    )


@converts(*(f"TensorScatter{reduction}" for reduction in _SCATTER_REDUCTIONS))
def _scatter(x: Term, indices: Term, updates: Term, *, node: TfNode) -> Term:
    reduction = _SCATTER_REDUCTIONS[node.op_type.removeprefix("TensorScatter")]
    return x.op("ScatterND", indices, updates, reduction=reduction)


@converts(*(f"UnsortedSegment{reduction}" for reduction in _SEGMENT_REDUCTIONS))
def _reduce_segments(x: Term, ids: Term, count: Term, *, node: TfNode) -> Term:
    reduction = _SEGMENT_REDUCTIONS[node.op_type.removeprefix("UnsortedSegment")]
    return scatter.reduce_segments(x, ids, count, reduction)


@converts("OneHot")
def _one_hot(indices: Term, depth: Term, on: Term, off: Term, *, axis: int = -1) -> Term:
    return movement.one_hot(indices, depth, on, off, axis)


@converts("Unique", outputs="y idx")
def _unique(x: Term, *, out_idx: np.dtype = I32) -> list[Term]:
    values, _, inverse_indices, _ = x.op_outputs("Unique", sorted=0)
    return [values, inverse_indices.cast(out_idx)]


@converts("ReverseSequence")
def _reverse_sequences(x: Term, lengths: Term, *, seq_dim: int, batch_dim: int = 0) -> Term:
    return movement.reverse_sequences(x, lengths, seq_dim, batch_dim)


@converts("DepthToSpace", "SpaceToDepth")
def _rearrange_blocks(x: Term, *, node: TfNode, block_size: int, data_format: str = "NHWC") -> Term:
    check_choice("data_format", data_format, ("NHWC", "NCHW"))
    x = images.to_nhwc(x) if data_format == "NCHW" else x
    x = movement.rearrange_blocks(x, block_size, node.op_type == "DepthToSpace")
    return images.to_nchw(x) if data_format == "NCHW" else x
