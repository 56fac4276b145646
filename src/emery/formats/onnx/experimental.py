"""Adapters for the experimental operators that ONNX dropped by opset 10, which old files have.

ImageScaler and the experimental activations are operators of their own, in `emery.ops`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from emery.base.dim import Size
from emery.base.dtypes import F32, FLOATS, I64
from emery.base.errors import ModelError
from emery.formats.onnx.adapters import ADAPTERS, OnnxNode
from emery.formats.onnx.tensors import element_type
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.operator import Expansion
from emery.ops.checks import check_rank, check_shape, common_dtype
from emery.ops.registry import as_composite
from emery.ops.terms import Term


def _decomposes(op_type: str) -> Callable[[Expansion], Expansion]:
    """Register an adapter whose signature is the operator's schema, as a composite's is."""

    def register(expand: Expansion) -> Expansion:
        schema = as_composite(op_type, expand)

        def adapter(node: OnnxNode) -> list[Any]:
            return [expand(node.builder, *node.inputs, **schema.bind(node.inputs, node.attributes))]

        ADAPTERS[op_type] = adapter
        return expand

    return register


@_decomposes("Scale")
def _scale(build: GraphBuilder, x: Value, *, scale: float = 1.0) -> Value:
    common_dtype([x], FLOATS)
    return build.op("Mul", x, scale)


@_decomposes("DynamicSlice")
def _dynamic_slice(
    build: GraphBuilder, x: Value, starts: Value, ends: Value, axes: Value | None = None
) -> Value:
    return build.op("Slice", x, starts, ends, axes)


@_decomposes("Crop")
def _crop(
    build: GraphBuilder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()
) -> Value:
    """Cut off borders (left, top, right, bottom). A `scale` is the result's height and width."""
    check_rank(x, 4, 4)
    if len(border) != 4 or len(scale) not in (0, 2) or min((*border, *scale)) < 0:
        raise ModelError("it needs four borders and two sizes or none, which must not be negative")
    left, top, right, bottom = border
    margins: list[Size] = [bottom, right]
    if scale:
        margins = [x.shape[2] - top - scale[0], x.shape[3] - left - scale[1]]
        with build.requirements_for("Pad") as context:
            for margin in margins:
                context.require_at_least(margin, 0, "the margin after the crop and zero")
    return build.op("Pad", x, [-size for size in (top, left, *margins)], None, [2, 3])


@_decomposes("MeanVarianceNormalization")
def _mean_variance_normalization(
    build: GraphBuilder,
    x: Value,
    *,
    across_channels: int = 0,
    normalize_variance: int = 1,
    **later: Any,
) -> Value:
    """Adapt the form before opset 9, which names no axes. The statistics span the batch."""
    axes = [axis for axis in range(min(x.rank, 4)) if across_channels or axis != 1]
    attributes = {"axes": axes} | later
    if normalize_variance:
        return build.op("MeanVarianceNormalization", x, **attributes)
    return build.op("Sub", x, build.op("ReduceMean", x, [*attributes["axes"]]))


def _fill_shape(
    build: GraphBuilder,
    x: Value | None,
    shape: Sequence[int],
    input_as_shape: int,
    extra_shape: Sequence[int],
) -> Value:
    """Return the shape that Caffe2's fills give their result, from an attribute or an input."""
    if (x and shape) or (not x and (extra_shape or input_as_shape)):
        raise ModelError(
            "it takes either `shape`, or an input and `extra_shape` or `input_as_shape`"
        )
    if not x:
        return build.sizes(shape)
    leading = build.cast(x, I64) if input_as_shape else build.op("Shape", x)
    return build.op("Concat", leading, [*extra_shape], axis=0)


@_decomposes("ConstantFill")
def _constant_fill(
    build: GraphBuilder,
    x: Value | None = None,
    *,
    dtype: int = 1,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    value: float = 0.0,
) -> Value:
    fill = build.cast(build.constant(value, F32), element_type(dtype))
    return build.op("Expand", fill, _fill_shape(build, x, shape, input_as_shape, extra_shape))


@_decomposes("GivenTensorFill")
def _given_tensor_fill(
    build: GraphBuilder,
    x: Value | None = None,
    *,
    extra_shape: Sequence[int] = (),
    input_as_shape: int = 0,
    shape: Sequence[int] = (),
    values: Sequence[float],
) -> Value:
    sizes = _fill_shape(build, x, shape, input_as_shape, extra_shape)
    dtype = x.dtype if x and x.dtype in FLOATS else F32
    return build.op("Reshape", build.constant(values, dtype), sizes, allowzero=1)


@_decomposes("FC")
def _fully_connected(
    build: GraphBuilder, x: Value, weights: Value, bias: Value, *, axis: int = 1, axis_w: int = 1
) -> Value:
    """Multiply flattened tensors. As in Caffe2, the result keeps the axes of `x` before `axis`."""
    rows, columns = build.op("Flatten", x, axis=axis), build.op("Flatten", weights, axis=axis_w)
    result = build.op("Gemm", rows, columns, bias, transB=1)
    return build.reshape(result, [*x.shape[:axis], columns.shape[0]])


@_decomposes("GRUUnit")
def _gru_unit(
    build: GraphBuilder,
    hidden: Value,
    gates: Value,
    lengths: Value,
    time: Value,
    *,
    drop_states: int = 0,
) -> Value:
    """Finish a GRU's time step. The first of the three gates, the reset, is already applied."""
    check_rank(hidden, 2, 3)
    *outer, batch, size = hidden.shape
    with build.requirements_for("GRU") as context:
        check_shape(context, gates, *outer, batch, 3 * size)
    update = Term(build, gates).slice(-1, size, 2 * size).op("Sigmoid")
    candidate = Term(build, gates).slice(-1, 2 * size, 3 * size).op("Tanh")
    is_active = Term(build, time).reshape() < build.reshape(lengths, [batch, 1])
    new = update * hidden + (1 - update) * candidate
    return is_active.where(new, 0 if drop_states else hidden).value
