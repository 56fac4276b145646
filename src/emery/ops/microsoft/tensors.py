"""onnxruntime's general operators on tensors. ONNX has since gained most of them."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F64, FLOATS, I32, I64, U16, U32, DtypeSet
from emery.base.errors import ModelError
from emery.base.types import TensorType
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ops import costs
from emery.ops.assertions import check_range
from emery.ops.checks import check_positive, check_rank, check_shape, common_dtype, resolve_axis
from emery.ops.crop_and_resize import crop_and_resize
from emery.ops.layout import to_nchw, to_nhwc
from emery.ops.registry import composite, operator
from emery.ops.scan import move_axis
from emery.ops.terms import Term, arange

# The operators that are one of ONNX's under another name. A sparse tensor is read as a dense one.
_ALIASES = {
    "DequantizeLinear": "DequantizeLinear",
    "ExpandDims": "Unsqueeze",
    "GatherND": "GatherND",
    "GridSample": "GridSample",
    "QuantizeLinear": "QuantizeLinear",
    "SampleOp": "Identity",
    "SparseToDenseMatMul": "Gemm",
    "Trilu": "Trilu",
}


def _define_alias(name: str, target: str) -> None:
    @composite(f"microsoft:{name}")
    def alias(build: GraphBuilder, *inputs: Any, **attributes: Any) -> list[Value]:
        return build.apply(target, inputs, attributes)


for _name, _target in _ALIASES.items():
    _define_alias(_name, _target)


@composite("microsoft:Pad")
def pad(
    build: GraphBuilder,
    x: Value,
    pads: Value,
    value: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    return build.op("Pad", x, build.reshape(pads, [2 * x.rank]), value, mode=mode)


@composite("microsoft:Range")
def arithmetic_range(
    build: GraphBuilder, start: Value, limit: Value, delta: Value | None = None
) -> Value:
    return build.op("Range", start, limit, delta or 1)


@composite("microsoft:Unique")
def unique(build: GraphBuilder, x: Value) -> list[Value]:
    check_rank(x, 1, 1)
    values, _, inverse, counts = build.apply("Unique", [x], {"sorted": 0})
    return [values, inverse, counts]


@composite("microsoft:UnfoldTensor")
def unfold_tensor(
    build: GraphBuilder, x: Value, *, dim: int = -1, size: int, step: int = 1
) -> Value:
    check_positive(size=size, step=step)
    axis = resolve_axis(dim, x.rank)
    with build.requirements_for("microsoft:UnfoldTensor") as context:
        context.require_at_least(x.shape[axis], size, f"the sizes of axis {axis} and of a window")
    starts = arange(build, (x.shape[axis] - size) // step + 1) * step
    positions = starts.op("Unsqueeze", [1]) + arange(build, size)
    return move_axis(build, build.op("Gather", x, positions.value, axis=axis), axis + 1, -1)


@composite("microsoft:MatMulInteger16")
def matmul_integer16(build: GraphBuilder, a: Value, b: Value) -> Value:
    """Multiply in f64, which has a kernel and is exact for sums of up to two million products."""
    dtypes = {common_dtype([x], DtypeSet("i16", "u16")) for x in (a, b)}
    sums = (Term(build, a).cast(F64) @ build.cast(b, F64)).cast(I64)
    return sums.cast(U32 if dtypes == {U16} else I32).value


@composite("microsoft:ConvTransposeWithDynamicPads")
def conv_transpose_with_dynamic_pads(
    build: GraphBuilder,
    x: Value,
    weights: Value,
    pads: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    **window: Any,
) -> Value:
    if "pads" in window:
        raise ModelError("its pads must be an input, not an attribute")
    if not pads or auto_pad not in ("NOTSET", "VALID"):
        return build.op("ConvTranspose", x, weights, bias, auto_pad=auto_pad, **window)
    with build.requirements_for("microsoft:ConvTransposeWithDynamicPads") as context:
        check_shape(context, pads, 2 * (x.rank - 2))
    if pads.array is not None:
        return build.op("ConvTranspose", x, weights, bias, pads=pads.array.tolist(), **window)
    pads = check_range(build, pads, 0, np.iinfo(I32).max, "a pad is {}, but must not be negative")
    uncropped = build.op("ConvTranspose", x, weights, bias, **window)
    return build.op("Pad", uncropped, build.op("Neg", pads), None, [*range(2, x.rank)])


@composite("microsoft:CropAndResize")
def crop_and_resize_nchw(
    build: GraphBuilder,
    x: Value,
    rois: Value,
    batch_indices: Value,
    crop_size: Value,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Value:
    check_rank(x, 4, 4)
    images, boxes, indices, size = (Term(build, v) for v in (x, rois, batch_indices, crop_size))
    crops = crop_and_resize(
        to_nhwc(images), boxes, indices, size, mode.lower(), extrapolation_value, True
    )
    return to_nchw(crops).cast(common_dtype([x, rois], FLOATS)).value


def _inverse_type(context: InferenceContext, x: Value) -> TensorType:
    check_rank(x, 2)
    context.require_equal(x.shape[-2], x.shape[-1], "the counts of rows and of columns")
    return TensorType(common_dtype([x], FLOATS), x.shape)


@operator("microsoft:Inverse", _inverse_type, cost=costs.unbounded)
def inverse(x: ndarray) -> ndarray:
    """Invert matrices. A singular one gives NaNs, and leaves the others in its batch usable."""
    x = x.astype(F64)
    is_regular = np.isfinite(np.linalg.slogdet(x).logabsdet)
    result = np.full_like(x, np.nan)
    result[is_regular] = np.linalg.inv(x[is_regular])
    return result
