"""Constants, variables and data movement: reshaping, slicing, padding, gather and scatter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dtypes import I64
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.formats.common import movement
from emery.formats.nnef.operators.registry import (
    Sizes,
    Terms,
    converts,
    element_type,
    extend_rank,
    promote,
)
from emery.formats.nnef.syntax import Invocation
from emery.formats.nnef.tensors import PackedTensor
from emery.ir.builder import GraphBuilder
from emery.ops.checks import INDEX_DTYPES, check_choice, require_static, resolve_axis
from emery.ops.gguf import Q4_0_BLOCK_SIZE
from emery.ops.terms import Term

_END = np.iinfo(I64).max
# The Pad mode of each border. "replicated" is tract's spelling.
_BORDERS = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "replicated": "edge"}


@converts("variable")
def _variable(
    shape: Sizes, label: str, *, invocation: Invocation, build: GraphBuilder, scope: Any
) -> Term:
    array = scope.read_variable(label, build.origins[-1])
    if isinstance(array, PackedTensor):
        return _packed_variable(build, array, tuple(map(require_static, shape)))
    # The shapes may differ in trailing axes of size 1.
    at_file_rank = [*shape, *[1] * array.ndim][: array.ndim]
    if array.size != dim.product(shape) or [*array.shape] != at_file_rank:
        raise ModelError(
            f"its shape is {dim.shape_text(shape)}, but its file's is {list(array.shape)}"
        )
    return Term(build, build.constant(array.reshape(tuple(map(require_static, shape)))))


def _packed_variable(build: GraphBuilder, packed: PackedTensor, shape: tuple[int, ...]) -> Term:
    """Convert block-quantized weights. tract merges their leading axes in the file."""
    if dim.product(shape) != dim.product(packed.shape) or min(shape) < 0:
        raise ModelError(f"its shape is {list(shape)}, but its file's is {list(packed.shape)}")
    rows = (dim.product(shape),) if shape[-1] % Q4_0_BLOCK_SIZE else shape
    blocks = Term(build, build.constant(packed.blocks))
    return blocks.op("DequantizePacked", format="gguf:q4_0", shape=rows).reshape(*shape)


@converts("[]")
def _subscript(items: Any, index: int) -> Any:
    """Take an item of a list or of a tensor. An item of a tensor of sizes is a size."""
    is_tensor = isinstance(items, Term)
    if not (items.shape if is_tensor else isinstance(items, list)):
        raise ModelError("a subscript needs a list, or a tensor that has an axis")
    count = require_static(items.shape[0]) if is_tensor else len(items)
    if not 0 <= index < count:
        raise ModelError(f"the subscript {index} is outside a list of {count}")
    if is_tensor and items.value.type == TensorType(I64, (count,)) and items.value.sizes:
        return items.value.sizes[index]
    return items.select(index) if is_tensor else items[index]


@converts("results[]")
def _select_result(results: Any, index: int) -> Any:
    return _subscript(results if isinstance(results, list) else [results], index)


@converts("constant")
def _constant(shape: Sizes, value: Term, *, invocation: Invocation) -> Term:
    value = value.cast(element_type(invocation.type_name)) if invocation.type_name else value
    return (
        value.reshape().op("Expand", [*shape]) if value.value.size == 1 else value.reshape(*shape)
    )


@converts("reshape")
def _reshape(input: Term, shape: Sizes, axis_start: int = 0, axis_count: int = -1) -> Term:
    end = input.value.rank if axis_count < 0 else axis_start + axis_count
    old = (*input.shape, *[1] * len(shape))[axis_start:]
    new = (old_size if size == 0 else size for size, old_size in zip(shape, old, strict=False))
    return input.reshape(*input.shape[:axis_start], *new, *input.shape[end:])


@converts("transpose")
def _transpose(input: Term, axes: Sequence[int]) -> Term:
    return extend_rank(input, len(axes)).transpose(*axes, *range(len(axes), input.value.rank))


@converts("squeeze", "unsqueeze")
def _change_rank(input: Term, axes: Sequence[int], *, invocation: Invocation) -> Term:
    return input.op(invocation.operator.title(), [*axes]) if axes else input


@converts("concat")
def _concatenate(values: Terms, axis: int) -> Term:
    return values[0].op_on("Concat", *promote(*values), axis=axis)


@converts("stack")
def _stack(values: Terms, axis: int) -> Term:
    return movement.stack(promote(*values), axis)


@converts("unstack")
def _unstack(value: Term, axis: int) -> list[Term]:
    return movement.unstack(value, axis, require_static(value.shape[axis]))


@converts("split")
def _split(value: Term, axis: int, ratios: Sequence[int]) -> list[Term]:
    unit = value.shape[resolve_axis(axis, value.value.rank)] // sum(ratios)
    return value.op_outputs("Split", [unit * ratio for ratio in ratios], axis=axis)


@converts("slice")
def _slice(
    input: Term, axes: Sequence[int], begin: Sizes, end: Sizes, stride: Sequence[int] = ()
) -> Term:
    """Convert a slice. With unit strides, an end of zero means the end of the axis."""
    ends = [_END if size == 0 and set(stride) <= {1} else size for size in end]
    return input.op("Slice", [*begin], ends, [*axes], [*stride] or None)


@converts("tract_core_downsample")
def _downsample(input: Term, axis: int, stride: int, modulo: int = 0) -> Term:
    start, end = (modulo, _END) if stride > 0 else (-1 - modulo, -_END)
    return input.op("Slice", [start], [end], [axis], [stride])


@converts("tract_core_dyn_slice")
def _dynamic_slice(input: Term, start: Term, end: Term, *, axis: int, len: str, scope: Any) -> Term:
    part = input.op("Slice", start.cast(I64).reshape(1), end.cast(I64).reshape(1), [axis])
    scope.symbols.setdefault(len, part.shape[axis])
    return part


@converts("tile")
def _tile(input: Term, repeats: Sizes) -> Term:
    return extend_rank(input, len(repeats)).op("Tile", [*repeats])


@converts("tract_core_broadcast")
def _broadcast(input: Term, shape: Sizes) -> Term:
    return input.op("Expand", [*shape])


def pad_with_border(x: Term, pads: Sequence[dim.Size], border: str, value: float = 0) -> Term:
    """Pad with one of NNEF's border modes. `pads` is each axis's (before, after), flat."""
    check_choice("border", border, [*_BORDERS, "reflect-even"])
    if border == "reflect-even":
        return movement.pad_symmetric(x, pads)
    fill = x.build.constant(value, x.value.dtype) if value else None
    return x.op("Pad", [*pads[::2], *pads[1::2]], fill, mode=_BORDERS[border])


@converts("pad")
def _pad(input: Term, padding: Sizes, border: str = "constant", value: float = 0.0) -> Term:
    return pad_with_border(input, padding, border, value)


def _as_indices(x: Term) -> Term:
    return x if x.value.dtype in INDEX_DTYPES else x.cast(I64)


@converts("gather", "tract_core_gather")
def _gather(input: Term, indices: Term, axis: int = 0, datum_type: str = "") -> Term:
    rows = input.op("Gather", _as_indices(indices), axis=axis)
    return rows.cast(element_type(datum_type)) if datum_type else rows


@converts("tract_core_gather_elements")
def _gather_elements(input: Term, indices: Term, axis: int) -> Term:
    return input.op("GatherElements", _as_indices(indices), axis=axis)


@converts("tract_core_gather_nd")
def _gather_nd(input: Term, indices: Term, batch_dims: int = 0) -> Term:
    return input.op("GatherND", _as_indices(indices), batch_dims=batch_dims)


@converts("tract_core_scatter_nd")
def _scatter_nd(input: Term, indices: Term, updates: Term, reduction: str = "none") -> Term:
    return input.op("ScatterND", indices, updates, reduction=reduction)


@converts("tract_core_scatter_elements")
def _scatter_elements(
    input: Term, indices: Term, updates: Term, axis: int, reduction: str = "none"
) -> Term:
    return input.op("ScatterElements", indices, updates, axis=axis, reduction=reduction)


@converts("tract_core_one_hot")
def _one_hot(input: Term, axis: int, dim: Term, value_off: Term, value_on: Term) -> Term:
    return input.op("OneHot", dim, movement.stack(promote(value_off, value_on), 0), axis=axis)


@converts("tract_core_trilu")
def _trilu(input: Term, k: Term, upper: int) -> Term:
    return input.op("Trilu", k.cast(I64), upper=upper)


@converts("tract_core_range")
def _range(start: Term, end: Term, step: Term) -> Term:
    return start.op_on("Range", *promote(start, end, step))


@converts("tract_core_shape_of")
def _shape(input: Term) -> Term:
    return input.op("Shape")


@converts("tract_onnx_non_zero")
def _non_zero(input: Term, count_symbol: str = "", *, scope: Any) -> Term:
    indices = input.op("NonZero")
    scope.symbols.setdefault(count_symbol, indices.shape[1])
    return indices


@converts("tract_onnx_non_max_suppression")
def _non_max_suppression(
    boxes: Term,
    scores: Term,
    max_output_boxes_per_class: Term,
    iou_threshold: Term,
    score_threshold: Term | None = None,
    center_point_box: int = 0,
) -> Term:
    limits = max_output_boxes_per_class.cast(I64), iou_threshold, score_threshold
    return boxes.op("NonMaxSuppression", scores, *limits, center_point_box=center_point_box)
