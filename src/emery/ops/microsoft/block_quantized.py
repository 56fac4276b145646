"""Operators on block-quantized weights: a few bits per weight, and a scale per block."""

from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, FLOATS, I32, U8
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_positive, common_dtype, reject_unsupported, resolve_axis
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

# The `accuracy_level` of MatMulNBits that allows int8 activations.
_ACCURACY_LEVEL_INT8 = 4
# The codebooks of bitsandbytes, by `quant_type`: FP4, and NF4 (quantiles of a normal distribution).
_FP4_MAGNITUDES = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_BNB4_CODEBOOKS = (
    [*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def _unpack(x: Term, bits: int, count: Size) -> Term:
    """Unpack the last axis to `count` u8 values."""
    return x if bits == 8 else x.op("Unpack", x.build.size(count), bits=bits)


def _to_block_layout(
    constants: list[Any], shape: tuple[int, int, int], bits: int
) -> list[np.ndarray]:
    """Convert MatMulNBits' weights, scales and any zero points to BlockQuantizedMatMul's layout."""
    quantized, scales, *zero_points = constants
    n, blocks, _ = shape
    zero_points = [points.reshape(n, -1) for points in zero_points]
    if bits == 4:
        zero_points = [
            np.stack([z & 15, z >> 4], -1).reshape(n, -1)[:, :blocks] for z in zero_points
        ]
    per_block = (x.reshape(n, blocks) for x in (scales.astype(F32, copy=False), *zero_points))
    return [quantized.reshape(shape), *per_block]


@composite("microsoft:MatMulNBits")
def matmul_n_bits(
    build: GraphBuilder,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """Use BlockQuantizedMatMul where the weights allow it, and otherwise dequantize them.

    An `accuracy_level` of 4 allows int8 activations. At the other levels they stay in f32.
    """
    reject_unsupported(weight_prepacked=weight_prepacked)
    check_positive(K=K, N=N, block_size=block_size, bits=bits)
    blocks = -(-K // block_size)
    constants = [b.array, scales.array, *([zero_points.array] if zero_points else [])]
    is_constant_u8 = (
        not g_idx and all(x is not None for x in constants) and b.dtype == U8 and a.dtype != F64
    )
    if (
        is_constant_u8
        and bits in (4, 8)
        and block_size % 16 == 0
        and (zero_points or b).dtype == U8
    ):
        common_dtype([a, scales], FLOATS)
        weights = map(
            build.constant, _to_block_layout(constants, (N, blocks, block_size * bits // 8), bits)
        )
        attributes = {
            "bits": bits,
            "k": K,
            "may_quantize": accuracy_level == _ACCURACY_LEVEL_INT8,
        }
        return (
            Term(build, a)
            .cast(F32)
            .op("BlockQuantizedMatMul", *weights, **attributes)
            .cast(a.dtype)
            .add_optional(bias)
            .value
        )
    quantized = _unpack(Term(build, b).reshape(N, -1), bits, blocks * block_size).slice(1, 0, K)
    block_scales = Term(build, scales).reshape(N, blocks)
    if not zero_points:
        block_zero_points = Term(build, build.full(2 ** (bits - 1), U8, (N, blocks)))
    elif zero_points.dtype in FLOATS:
        block_zero_points = Term(build, zero_points).reshape(N, blocks)
    else:
        block_zero_points = _unpack(Term(build, zero_points).reshape(N, -1), bits, blocks)
    if g_idx or block_zero_points.value.dtype in FLOATS:
        block_indices = g_idx or arange(build, K) / block_size
        block_scales, block_zero_points = (
            x.op("Gather", block_indices, axis=1) for x in (block_scales, block_zero_points)
        )
        dequantized = (
            quantized.cast(scales.dtype) - block_zero_points.cast(scales.dtype)
        ) * block_scales
    else:
        dequantized = quantized.op(
            "DequantizeLinear", block_scales, block_zero_points, axis=1, block_size=block_size
        )
    return (Term(build, a) @ dequantized.transpose(1, 0)).add_optional(bias).value


@composite("microsoft:MatMulBnb4")
def matmul_bnb4(
    build: GraphBuilder,
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    check_positive(K=K, N=N, block_size=block_size)
    if quant_type not in (0, 1):
        raise ModelError(f"quant_type is {quant_type}, but must be 0 or 1")
    codebook = _BNB4_CODEBOOKS[quant_type]
    # In this format the high nibble of a byte comes first.
    pairs = build.constant([(high, low) for high in codebook for low in codebook], absmax.dtype)
    flat = Term(build, pairs).op("Gather", build.cast(b, I32)).reshape(-1)
    flat = flat.op("Pad", [0, absmax.size * block_size - flat.shape[0]])
    weights = (flat.reshape(-1, block_size) * Term(build, absmax).reshape(-1, 1)).reshape(-1)
    weights = weights.slice(0, 0, N * K).reshape(N, K)
    return (Term(build, a) @ (weights.transpose(1, 0) if transB else weights)).value


@composite("microsoft:GatherBlockQuantized")
def gather_block_quantized(
    build: GraphBuilder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    index_axis = resolve_axis(gather_axis, data.rank)
    block_axis = resolve_axis(quantize_axis, data.rank)
    is_packed = data.dtype == U8
    if is_packed and not zero_points:
        packed_midpoint = sum(2 ** (shift + bits - 1) for shift in range(0, 8, bits))
        shape = (*scales.shape[:-1], dim.ceil_divide(scales.shape[-1] * bits, 8))
        zero_points = build.full(packed_midpoint, U8, shape)
    parts = [Term(build, x) for x in (data, scales, zero_points) if x]
    # Gather before dequantizing, unless that would split the blocks.
    if index_axis != block_axis:
        parts = [x.op("Gather", indices, axis=index_axis) for x in parts]
    if is_packed:
        parts[0] = _unpack(parts[0], bits, data.shape[-1] * 8 // bits)
        parts[2] = _unpack(parts[2], bits, scales.shape[-1])
    axis = block_axis + (indices.rank - 1 if index_axis < block_axis else 0)
    size = block_size or parts[0].shape[axis]
    result = parts[0].op("DequantizeLinear", *parts[1:], axis=axis, block_size=size)
    return (
        result.op("Gather", indices, axis=index_axis) if index_axis == block_axis else result
    ).value
