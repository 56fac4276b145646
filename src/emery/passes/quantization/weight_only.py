"""Weight-only quantization: keep low-precision weights for kernels that widen them in registers."""

from typing import Any, NamedTuple

import numpy as np

from emery.base import tuning
from emery.base.dtypes import (
    F32,
    HALF_FLOATS,
    I16,
    INT8_TYPES,
    SUB_BYTE_INTEGERS,
    U8,
    bit_width,
    integer_range,
)
from emery.base.large_arrays import chunks
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules, on
from emery.ops.low_precision import dequantize_blocks
from emery.passes.quantization.qparams import QuantizedWeights, find_quantized_weights
from emery.passes.simplification import constant_folding

RULES = Rules()

_BLOCK_SIZES = (256, 128, 64, 32, 16)


def _widens_weights(node: Node) -> bool:
    """Whether the node dequantizes a tensor of rank 2 or more, or casts large half weights."""
    if node.op.name not in ("Cast", "DequantizeLinear"):
        return node.op.name == "DequantizePacked"
    x = node.operands[0]
    is_half = node.op.name == "Cast" and x.dtype in HALF_FLOATS and x.array is not None
    is_large = x.array is not None and x.array.size >= tuning.MIN_LOW_PRECISION_WEIGHTS
    return x.rank > 1 and (node.op.name == "DequantizeLinear" or (is_half and is_large))


def fold_all_but_weights(rewriter: Rewriter, node: Node) -> list[Value] | None:
    """Fold constants, except the nodes that widen weights and the Transposes after them."""
    x = node.operands[0]
    is_transposed = node.op.name == "Transpose" and x.producer and _widens_weights(x.producer)
    if _widens_weights(node) or is_transposed:
        return None
    known = constant_folding.fold_known(rewriter, node)
    return known or constant_folding.fold_constants(rewriter, node)


@RULES.on("Transpose")
def transpose_before_cast(rewriter: Rewriter, node: Node) -> Value | None:
    """Transpose(Cast(weights)) -> Cast(Transpose(weights)), for half-float weights."""
    cast = node.operands[0].producer
    if not cast or cast.op.name != "Cast" or not _widens_weights(cast):
        return None
    return rewriter.cast(
        rewriter.op("Transpose", cast.operands[0], **node.attributes), node.output.dtype
    )


@RULES.on("MatMul", "GroupedMatMul")
def matmul_with_half_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(a, Cast(weights)) -> LowPrecisionMatMul(a, weights), for half-float weights."""
    a, weights, *rest = node.operands
    cast = weights.producer
    if not cast or cast.op.name != "Cast" or not _widens_weights(cast) or node.output.dtype != F32:
        return None
    return rewriter.op(f"LowPrecision{node.op.name}", a, cast.operands[0], *rest, **node.attributes)


class Blocks(NamedTuple):
    """Weights as BlockQuantizedMatMul takes them: unsigned, of 4 or 8 bits, as [N][block][byte]."""

    quantized: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray | None
    bits: int

    def constants(self, rewriter: Rewriter) -> list[Value | None]:
        return [None if x is None else rewriter.constant(x) for x in self[:3]]


@RULES.on("MatMul")
def matmul_with_quantized_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul(a, DequantizeLinear(weights)) -> BlockQuantizedMatMul(a, packed weights)."""
    a, b = node.operands
    if not (blocks := find_blocks(b, is_transposed=False)):
        return None
    constants = blocks.constants(rewriter)
    return rewriter.op("BlockQuantizedMatMul", a, *constants, bits=blocks.bits, k=b.shape[0])


def find_blocks(matrix: Value, is_transposed: bool) -> Blocks | None:
    """Pack the large weights behind a DequantizeLinear. They are [K][N], or else [N][K]."""
    weights = find_quantized_weights(matrix)
    if (
        not weights
        or weights.quantized.ndim != 2
        or weights.quantized.size < tuning.MIN_LOW_PRECISION_WEIGHTS
    ):
        return None
    if weights.quantized.dtype not in INT8_TYPES | SUB_BYTE_INTEGERS:
        return None
    if is_transposed:
        weights = QuantizedWeights(
            weights.quantized.T, weights.scale.T, weights.zero_point.T, weights.block_size
        )
    if not (size := _block_size(weights)):
        return None
    k, n = weights.quantized.shape
    bits = max(bit_width(weights.quantized.dtype), 4)
    is_signed = integer_range(weights.quantized.dtype)[0] < 0
    offset = 2 ** (bits - 1) if is_signed else 0
    scale_rows = np.arange(0, k, size) // (weights.block_size or k)
    zero_points = (weights.zero_point.astype(I16) + offset).astype(U8)
    quantized = np.zeros((n, len(scale_rows), size), U8)
    columns = quantized.reshape(n, -1).T
    for index in chunks(weights.quantized):
        columns[index] = weights.quantized[index].astype(I16) + offset
    packed = quantized if bits == 8 else quantized[..., ::2] | quantized[..., 1::2] << 4
    scales, zero_points = (
        np.broadcast_to(x[scale_rows].T, quantized.shape[:2]) for x in (weights.scale, zero_points)
    )
    return Blocks(packed, scales, zero_points, bits)


def _block_size(weights: QuantizedWeights) -> int | None:
    """Choose a block size along K that the kernels support and that has one scale per block."""
    k, n = weights.quantized.shape
    if weights.qparams_along(1):
        # Any size will do. If none divides K, the last block is padded.
        return next((size for size in _BLOCK_SIZES if k % size == 0), 32)
    given = weights.block_size
    if not given or weights.scale.shape != (-(-k // given), n):  # Not blocked along K.
        return None
    return next((size for size in _BLOCK_SIZES if given % size == 0), None)


@RULES.on("Gather")
def gather_before_widening(rewriter: Rewriter, node: Node) -> Value | None:
    """Widen only the rows of an embedding table that are looked up.

        Gather(DequantizeLinear(table), ids) -> DequantizeLinear(Gather(table, ids))

    The same goes for a Cast of half floats.
    """
    widening = node.operands[0].producer
    if not widening or not _widens_weights(widening) or node.operands[1].array is not None:
        return None
    if widening.op.name == "DequantizePacked":
        return None
    table, *rest = widening.operands
    axis = node.attributes["axis"] % widening.output.rank

    def gather(value: Value) -> Value:
        return rewriter.op("Gather", value, node.operands[1], axis=axis)

    if widening.op.name == "Cast" or rest[0].size == 1:
        return rewriter.op(widening.op.name, gather(table), *rest, **widening.attributes)
    weights = find_quantized_weights(widening.output)
    if not weights or weights.block_size or table.dtype not in INT8_TYPES or axis:
        return None
    scale, zero_point = (rewriter.constant(x, F32) for x in (weights.scale, weights.zero_point))
    scale, zero_point = (
        gather(x) if x.shape[0] != 1 else rewriter.reshape(x, x.shape[1:])
        for x in (scale, zero_point)
    )
    return rewriter.op(
        "Mul", rewriter.op("Sub", rewriter.cast(gather(table), F32), zero_point), scale
    )


@on("BlockQuantizedMatMul")
def dequantize_block_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """BlockQuantizedMatMul -> MatMul with f32 weights, for a format that has only floats."""
    if any(value.array is None for value in node.operands[1:]):
        return None
    arrays: list[Any] = [value and value.array for value in map(node.optional_input, (1, 2, 3))]
    weights = dequantize_blocks(*arrays, **node.attributes)
    return rewriter.op("MatMul", node.operands[0], rewriter.constant(weights))
