"""Operators on block-quantized weights: a few bits per weight, and a scale per block."""

import numpy as np

from emery.base import dim
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.dim import Size
from emery.base.dtypes import F32, FLOATS, I8, I32, I64, MINIFLOATS, U8, DtypeSet
from emery.base.errors import ModelError, UnsupportedOperatorError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import (
    INDEX_DTYPES,
    check_positive,
    check_rank,
    check_shape,
    common_dtype,
    known_integers,
    reject_unsupported,
    resolve_axis,
    shape_with_size,
)
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

# The `accuracy_level` that allows int8 activations.
ACCURACY_LEVEL_INT8 = 4
ACTIVATION_DTYPES = DtypeSet("f32", "f16", "bf16")
BYTES = DtypeSet("u8")

_MIN_BLOCK_SIZE = 16
_Q4_BLOCK_SIZE = 32
_NIBBLES = DtypeSet("i4", "u4")
# The codebooks of bitsandbytes, by `quant_type`: FP4, and NF4 (quantiles of a normal distribution).
_FP4_MAGNITUDES = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_BNB4_CODEBOOKS = (
    [*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)],
    [
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
)


def unpack(x: Term, bits: int, count: Size) -> Term:
    """Unpack the last axis to `count` u8 values."""
    return x if bits == 8 else x.op("Unpack", x.build.size(count), bits=bits)


def check_block_format(bits: int, block_size: int | None) -> None:
    if not 2 <= bits <= 8:
        raise ModelError(f"the weights have {bits} bits, but must have 2 to 8")
    if block_size is not None and (block_size < 1 or block_size % _MIN_BLOCK_SIZE):
        raise ModelError(f"block_size is {block_size}, but must be a multiple of {_MIN_BLOCK_SIZE}")


def _shaped(build: GraphBuilder, x: Value, *shape: Size) -> Term:
    """Give an input its shape. Exporters write it so, or flattened."""
    return Term(build, x) if x.shape == shape else Term(build, x).reshape(*shape)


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
    """Multiply by quantized weights. Only those with a `g_idx` are dequantized first.

    An `accuracy_level` of 4 allows int8 activations. At the other levels they stay in f32.
    """
    reject_unsupported(weight_prepacked=weight_prepacked)
    check_positive(K=K, N=N)
    check_block_format(bits, block_size)
    check_rank(a, 1)
    common_dtype([a, scales, bias], FLOATS)
    common_dtype([b], BYTES)
    with build.requirements_for("microsoft:MatMulNBits") as context:
        context.require_equal(a.shape[-1], K, f"the last axis of {a.name!r} and K")
        check_shape(context, bias, N)
    if b.size == 0:  # The projection is left out.
        return Term(build, build.full(0, a.dtype, (*a.shape[:-1], N))).add_optional(bias).value
    blocks = dim.ceil_divide(K, block_size)
    quantized = _shaped(build, b, N, blocks, block_size * bits // 8)
    block_scales, points = _shaped(build, scales, N, blocks), None
    if zero_points and common_dtype([zero_points], FLOATS | BYTES) == U8:
        packed = _shaped(build, zero_points, N, dim.ceil_divide(blocks * bits, 8))
        points = unpack(packed, bits, blocks)
    elif zero_points:
        points = _shaped(build, zero_points, N, blocks).cast(F32)
    if g_idx or a.dtype not in ACTIVATION_DTYPES:
        indices = _block_indices(build, g_idx, K, block_size, blocks)
        codes = unpack(quantized, bits, block_size).reshape(N, blocks * block_size).slice(1, 0, K)
        middle = points.op("Gather", indices, axis=1).cast(a.dtype) if points else 2 ** (bits - 1)
        weights = (codes.cast(a.dtype) - middle) * block_scales.op("Gather", indices, axis=1)
        return (Term(build, a) @ weights.transpose(1, 0)).add_optional(bias).value
    product = (
        Term(build, a)
        .cast(F32)
        .op(
            "BlockQuantizedMatMul",
            *(quantized, block_scales.cast(F32), points),
            bits=bits,
            k=K,
            may_quantize=accuracy_level == ACCURACY_LEVEL_INT8,
        )
    )
    return product.add_optional(bias and build.cast(bias, F32)).cast(a.dtype).value


def _block_indices(
    build: GraphBuilder, g_idx: Value | None, k: int, block_size: int, blocks: int
) -> Term:
    """The block of each position along K. `g_idx` may be padded to whole blocks."""
    if not g_idx:
        return arange(build, k) / block_size
    check_rank(g_idx, 1, 1)
    given = Term(build, g_idx).slice(0, 0, k).reshape(k)
    return (given < 0).where(blocks, given)  # A negative index must fail, not count from the end.


@composite("microsoft:MatMulFpQ4")
def matmul_fp_q4(
    build: GraphBuilder, a: Value, b: Value, b_shape: Value, *, blk_quant_type: int = 1
) -> Value:
    """The forerunner of MatMulNBits, whose blocks hold their own scales and zero points."""
    if blk_quant_type not in (0, 1):
        raise UnsupportedOperatorError(f"blk_quant_type is {blk_quant_type}, but must be 0 or 1")
    common_dtype([b], BYTES)
    sizes = known_integers(b_shape)
    if b.array is None or sizes is None:
        raise UnsupportedOperatorError("B and B_shape must be constant")
    if len(sizes) != 2:
        raise ModelError(f"B_shape is {sizes}, but must have two sizes")
    (k, n), block_size, has_zero_points = sizes, _Q4_BLOCK_SIZE, blk_quant_type == 1
    check_positive(K=k, N=n)
    header = F32.itemsize + has_zero_points
    shape = (n, dim.ceil_divide(k, block_size), header + block_size // 2)
    if b.size != dim.product(shape):
        raise ModelError(f"B has {b.size} bytes, but B_shape needs {dim.product(shape)}")
    blocks = b.array.reshape(shape)
    # The first half of a block is in the low nibbles, and the second in the high ones.
    codes = unpack_fields(blocks[..., header:], 4, block_size).reshape(*shape[:2], -1, 2).mT
    quantized = pack_fields(codes.reshape(*shape[:2], block_size), 4)
    scales = blocks[..., : F32.itemsize].copy().view(F32)[..., 0]
    points = build.constant(blocks[..., header - 1].astype(F32)) if has_zero_points else None
    weights, steps = build.constant(quantized), build.constant(scales)
    return matmul_n_bits(build, a, weights, steps, points, K=k, N=n, block_size=block_size)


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
    common_dtype([a, absmax], FLOATS)
    common_dtype([b], BYTES)
    codebook = _BNB4_CODEBOOKS[quant_type]
    blocks = dim.ceil_divide(N * K, block_size)
    packed, block_scales = (
        Term(build, x).reshape(x.size).slice(0, 0, count).reshape(count)  # Either may be longer.
        for x, count in [(b, dim.ceil_divide(N * K, 2)), (absmax, blocks)]
    )
    # In this format the high nibble of a byte comes first.
    pairs = build.constant([(high, low) for high in codebook for low in codebook], absmax.dtype)
    flat = Term(build, pairs).op("Gather", packed.cast(I32)).reshape(-1)
    flat = flat.op("Pad", [0, blocks * block_size - flat.shape[0]])
    weights = (flat.reshape(blocks, block_size) * block_scales.reshape(blocks, 1)).reshape(-1)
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
    """Gather, and dequantize only what was gathered. An index that is outside gives zeros."""
    dtype = common_dtype([data, zero_points], BYTES | _NIBBLES | MINIFLOATS)
    common_dtype([indices], INDEX_DTYPES)
    common_dtype([scales], ACTIVATION_DTYPES)
    index_axis, block_axis = (resolve_axis(a, data.rank) for a in (gather_axis, quantize_axis))
    per_byte = _weights_per_byte(dtype, bits, index_axis == data.rank - 1)
    shape = shape_with_size(data, data.rank - 1, data.shape[-1] * per_byte)
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}, but must not be negative")
    block = block_size or dim.maximum(shape[block_axis], 1)
    scale_shape = (
        *shape[:block_axis],
        dim.ceil_divide(shape[block_axis], block),
        *shape[block_axis + 1 :],
    )
    with build.requirements_for("microsoft:GatherBlockQuantized") as context:
        check_rank(scales, data.rank, data.rank)
        context.broadcast_to(scales.shape, scale_shape, "the scales")
        context.require_equal(
            scales.shape[block_axis], scale_shape[block_axis], "the counts of scales and of blocks"
        )
        packed_length = dim.ceil_divide(scale_shape[-1], per_byte)
        check_shape(context, zero_points, *scale_shape[:-1], packed_length)

    length, given = build.size(shape[index_axis]), Term(build, indices).cast(I64)
    from_start = (given < 0).where(given + length, given)
    is_inside = (from_start >= 0) & (from_start < length)
    rows = is_inside.where(from_start, 0)
    codes = _small_numbers(_widened(build, data).op("Gather", rows, axis=index_axis), per_byte)

    def for_each_code(parameters: Term, per_byte: int) -> Term:
        """Gather scales or zero points, and repeat each for its block."""
        blocks = rows / build.size(block) if index_axis == block_axis else rows
        gathered = _small_numbers(parameters.op("Gather", blocks, axis=index_axis), per_byte)
        if per_byte > 1:
            gathered = gathered.slice(-1, 0, scale_shape[-1])
        if index_axis == block_axis:
            return gathered
        axis = block_axis + (indices.rank - 1 if index_axis < block_axis else 0)
        return _repeat(gathered, axis, dim.minimum(block, shape[block_axis]), shape[block_axis])

    if zero_points:
        codes -= for_each_code(_widened(build, zero_points), per_byte)
    elif dtype == U8:
        codes -= 2 ** (bits - 1)
    result = codes * for_each_code(Term(build, scales).op("Expand", list(scale_shape)), 1)
    is_inside = is_inside.reshape(*indices.shape, *[1] * (data.rank - 1 - index_axis))
    return is_inside.where(result, 0.0).cast(scales.dtype).value


def _weights_per_byte(dtype: np.dtype, bits: int, gathers_last_axis: bool) -> int:
    """How many weights each element of GatherBlockQuantized's data holds, along the last axis."""
    if dtype != U8:
        return 1
    if bits not in (2, 4, 8):
        raise ModelError(f"bits is {bits}, but must be 2, 4 or 8")
    if bits < 8 and gathers_last_axis:
        raise UnsupportedOperatorError("gather_axis is the last axis, along which data is packed")
    return 8 // bits


def _widened(build: GraphBuilder, x: Value) -> Term:
    """Convert constant 4-bit integers to i8, which kernels can read. Either takes a byte."""
    if x.array is not None and x.dtype in _NIBBLES:
        x = build.cast(x, I8)
    return Term(build, x)


def _small_numbers(x: Term, per_byte: int) -> Term:
    """Convert to f32, and unpack the last axis. Unlike Unpack, these operators have kernels."""
    if per_byte == 1:
        return x.cast(F32)
    bits = 8 // per_byte
    shifts = x.build.constant(range(0, 8, bits), U8)
    fields = x.op("Unsqueeze", [-1]).op("BitShift", shifts, direction="RIGHT")
    codes = fields.op("BitwiseAnd", 2**bits - 1)
    return codes.reshape(*x.shape[:-1], x.shape[-1] * per_byte).cast(F32)


def _repeat(x: Term, axis: int, times: Size, length: Size) -> Term:
    """Repeat each element along an axis, up to a total of `length`."""
    before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeated = x.op("Unsqueeze", [axis + 1]).op("Expand", [*before, count, times, *after])
    return repeated.reshape(*before, count * times, *after).slice(axis, 0, length)
