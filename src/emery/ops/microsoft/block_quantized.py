"""Weights of a few bits each, with a scale for each block of them."""

from typing import Any

import numpy as np

from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32, F64, FLOATS, I32, U8
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import check_positive, common_dtype, resolve_axis
from emery.ops.microsoft.attention import refuse
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

_BYTES_SUFFICE = 4
# The sixteen levels of bitsandbytes' FP4, and of its NF4, which are quantiles of a normal curve.
_FP4_MAGNITUDES = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_LEVELS = (
    [*_FP4_MAGNITUDES, *(-level for level in _FP4_MAGNITUDES)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def _unpacked(x: Term, bits: int, count: Size) -> Term:
    return x if bits == 8 else x.op("Unpack", x.build.size(count), bits=bits)


def _as_blocks(stored: list[Any], shape: tuple[int, int, int], bits: int) -> list[np.ndarray]:
    (levels, scales, *zeros), (columns, blocks, _) = stored, shape
    zeros = [points.reshape(columns, -1) for points in zeros]
    if bits == 4:
        zeros = [np.stack([z & 15, z >> 4], -1).reshape(columns, -1)[:, :blocks] for z in zeros]
    per_block = (x.reshape(columns, blocks) for x in (scales.astype(F32, copy=False), *zeros))
    return [levels.reshape(shape), *per_block]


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
    """`accuracy_level` is the least accuracy allowed. Below 4, for bytes, it is f32."""
    refuse(weight_prepacked=weight_prepacked)
    check_positive(K=K, N=N, block_size=block_size, bits=bits)
    blocks = -(-K // block_size)
    stored = [b.array, scales.array, *([zero_points.array] if zero_points else [])]
    is_plain = not g_idx and all(x is not None for x in stored) and b.dtype == U8 and a.dtype != F64
    if is_plain and bits in (4, 8) and block_size % 16 == 0 and (zero_points or b).dtype == U8:
        common_dtype([a, scales], FLOATS)
        weights = map(build.constant, _as_blocks(stored, (N, blocks, block_size * bits // 8), bits))
        how = {"bits": bits, "depth": K, "may_quantize": accuracy_level == _BYTES_SUFFICE}
        return (
            Term(build, a)
            .cast(F32)
            .op("BlockQuantizedMatMul", *weights, **how)
            .cast(a.dtype)
            .add_optional(bias)
            .value
        )
    levels = _unpacked(Term(build, b).reshape(N, -1), bits, blocks * block_size).slice(1, 0, K)
    steps = Term(build, scales).reshape(N, blocks)
    if not zero_points:
        zeros = Term(build, build.full(2 ** (bits - 1), U8, (N, blocks)))
    elif zero_points.dtype in FLOATS:
        zeros = Term(build, zero_points).reshape(N, blocks)
    else:
        zeros = _unpacked(Term(build, zero_points).reshape(N, -1), bits, blocks)
    if g_idx or zeros.value.dtype in FLOATS:
        owners = g_idx or arange(build, K) / block_size
        steps, zeros = (x.op("Gather", owners, axis=1) for x in (steps, zeros))
        reals = (levels.cast(scales.dtype) - zeros.cast(scales.dtype)) * steps
    else:
        reals = levels.op("DequantizeLinear", steps, zeros, axis=1, block_size=block_size)
    return (Term(build, a) @ reals.transpose(1, 0)).add_optional(bias).value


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
    levels = _LEVELS[quant_type]
    # Here the high half of a byte comes first.
    pairs = build.constant([(high, low) for high in levels for low in levels], absmax.dtype)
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
    along, across = resolve_axis(gather_axis, data.rank), resolve_axis(quantize_axis, data.rank)
    is_packed = data.dtype == U8
    if is_packed and not zero_points:
        middle = sum(2 ** (shift + bits - 1) for shift in range(0, 8, bits))
        shape = (*scales.shape[:-1], dim.ceil_divide(scales.shape[-1] * bits, 8))
        zero_points = build.full(middle, U8, shape)
    parts = [Term(build, x) for x in (data, scales, zero_points) if x]
    # Only the rows that are asked for are unpacked, if that leaves the blocks whole.
    if along != across:
        parts = [x.op("Gather", indices, axis=along) for x in parts]
    if is_packed:
        parts[0] = _unpacked(parts[0], bits, data.shape[-1] * 8 // bits)
        parts[2] = _unpacked(parts[2], bits, scales.shape[-1])
    axis = across + (indices.rank - 1 if along < across else 0)
    size = block_size or parts[0].shape[axis]
    result = parts[0].op("DequantizeLinear", *parts[1:], axis=axis, block_size=size)
    return (result.op("Gather", indices, axis=along) if along == across else result).value
