"""What passes make of low precision: products whose factors are narrower than their sums."""

from typing import Any

import numpy as np
from numpy import ndarray

from emery.base.dtypes import F32, F64, I8, I16, I32, I64, U8, dtype_named
from emery.ir.graph import Value
from emery.ir.inference import InferenceContext
from emery.ir.operator import Trait
from emery.ir.types import TensorType
from emery.ops import costs
from emery.ops.linear import matmul_shape
from emery.ops.registry import operator
from emery.ops.spatial import conv, conv_type, spatial
from emery.ops.windows import Integers

_ELEMENTWISE = Trait.ELEMENTWISE | Trait.INTERNAL


def _sum_dtype(left: Value) -> np.dtype:
    return I32 if left.dtype == U8 else F32


def _wide(x: ndarray) -> ndarray:
    """f64 holds every sum of bytes exactly, and has fast products."""
    return x.astype(F64 if x.dtype.kind in "iu" else F32)


def _sums(wide: ndarray) -> ndarray:
    return np.asarray(wide, I64 if wide.dtype == F64 else F32)


@operator(
    "LowPrecisionMatMul",
    lambda c, a, b: TensorType(_sum_dtype(a), matmul_shape(c, a, b)),
    Trait.INTERNAL,
    cost=costs.product,
)
def _mixed_matmul(a: ndarray, weights: ndarray) -> ndarray:
    """The weights are stored. The dtypes are those of `kernels.factors.Factors`."""
    return _sums(np.asarray(_wide(a) @ _wide(weights)))


@operator(
    "Int8MatMul",
    lambda c, a, b, _: TensorType(I32, matmul_shape(c, a, b)),
    Trait.INTERNAL,
    cost=costs.product,
)
def _byte_matmul(a: ndarray, b: ndarray, a_zero: ndarray) -> ndarray:
    """Matrices of u8 less one zero point, times matrices of i8 that are not stored."""
    return _sums((_wide(a) - a_zero) @ _wide(b))


def _conv_type(
    context: InferenceContext,
    x: Value,
    weights: Value,
    _: Value | None = None,
    *,
    is_depthwise: bool,
    **window: Any,
) -> TensorType:
    assert is_depthwise == (weights.dtype == I16), "only the depthwise kernel takes i16 weights"
    as_floats = (Value(value.name, F32, value.shape) for value in (x, weights))
    return TensorType(_sum_dtype(x), conv_type(context, *as_floats, **window).shape)


@spatial("LowPrecisionConv", _conv_type, Trait.INTERNAL, cost=costs.convolution)
def _mixed_conv(
    x: ndarray,
    weights: ndarray,
    fill: ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    is_depthwise: bool = False,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> ndarray:
    """Like LowPrecisionMatMul. The padding holds `fill`.

    One that `is_depthwise` takes i16 weights, from which the zero point is already subtracted.
    """
    window: Any = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    filters, level = _wide(weights), 0 if fill is None else fill.item()
    of_padding = level * filters.sum(tuple(range(1, filters.ndim))) if level else None
    return _sums(conv(_wide(x) - level, filters, of_padding, group=group, **window))


def _block_type(
    context: InferenceContext, a: Value, levels: Value, *_: Any, depth: int, **__: Any
) -> TensorType:
    return TensorType(
        F32, matmul_shape(context, a, Value(levels.name, F32, (depth, levels.shape[0])))
    )


def dequantize_blocks(
    levels: ndarray, scales: ndarray, zeros: ndarray | None, bits: int, depth: int
) -> ndarray:
    """As [depth][column], from `levels` as [column][block][byte], whose low nibbles come first."""
    each = (
        levels if bits == 8 else np.stack([levels & 15, levels >> 4], -1).reshape(*scales.shape, -1)
    )
    centered = each.astype(F32) - (2 ** (bits - 1) if zeros is None else zeros[..., None])
    return (centered * scales[..., None]).reshape(len(levels), -1)[:, :depth].T


@operator("BlockQuantizedMatMul", _block_type, Trait.INTERNAL, cost=costs.product)
def _block_matmul(
    a: ndarray,
    levels: ndarray,
    scales: ndarray,
    zeros: ndarray | None = None,
    *,
    bits: int,
    depth: int,
    may_quantize: bool = False,
) -> ndarray:
    """A kernel `may_quantize` each block of `a` to bytes."""
    return a @ dequantize_blocks(levels, scales, zeros, bits, depth)


@operator("MinMax", lambda _, x, *, kept: TensorType(F32, (*x.shape[:kept], 2)), Trait.INTERNAL)
def _extremes(x: ndarray, *, kept: int) -> ndarray:
    """The least and the greatest, with zero, over all but the first `kept` axes."""
    axes = tuple(range(kept, x.ndim))
    ends = np.stack([x.min(axes, initial=0), x.max(axes, initial=0)], -1)
    return np.where(np.isfinite(ends).all(-1, keepdims=True), ends, np.nan)


def _flipped(dtype: np.dtype) -> np.dtype:
    return I8 if dtype == U8 else U8


@operator("FlipSignBit", lambda _, x: TensorType(_flipped(x.dtype), x.shape), _ELEMENTWISE)
def flip_sign_bit(x: ndarray) -> ndarray:
    """Between i8 and u8, keeping the order: -128 is 0."""
    return np.asarray(x.view(U8) ^ 128).view(_flipped(x.dtype))


@operator("ToBf16", lambda _, x: TensorType(dtype_named("bf16"), x.shape), _ELEMENTWISE)
def _to_bf16(x: ndarray) -> ndarray:
    """A Cast that may flush denormal values, as products of bf16 do."""
    return x.astype(dtype_named("bf16"))
