"""Leave weights of few bits as they are, for kernels that widen them in registers."""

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
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules, on
from emery.ops.low_precision import dequantize_blocks
from emery.passes.quantization.qparams import QuantizedWeights, stored_levels
from emery.passes.simplification import constant_folding

RULES = Rules()

_BLOCK_SIZES = (256, 128, 64, 32, 16)


def _widens_weights(node: Node) -> bool:
    x = node.operands[0]
    is_half = node.op.name == "Cast" and x.dtype in HALF_FLOATS and x.array is not None
    is_large = x.array is not None and x.array.size >= tuning.MIN_NARROW_WEIGHTS
    return x.rank > 1 and (node.op.name == "DequantizeLinear" or (is_half and is_large))


def fold_all_but_weights(build: Rewriter, node: Node) -> list[Value] | None:
    x = node.operands[0]
    is_turned = node.op.name == "Transpose" and x.producer and _widens_weights(x.producer)
    if _widens_weights(node) or is_turned:
        return None
    return constant_folding.fold_known(build, node) or constant_folding.fold_constants(build, node)


@RULES.on("Transpose")
def turn_before_widening(build: Rewriter, node: Node) -> Value | None:
    cast = node.operands[0].producer
    if not cast or cast.op.name != "Cast" or not _widens_weights(cast):
        return None
    return build.cast(build.op("Transpose", cast.operands[0], **node.attributes), node.output.dtype)


@RULES.on("MatMul")
def half_weights(build: Rewriter, node: Node) -> Value | None:
    cast = node.operands[-1].producer
    if not cast or cast.op.name != "Cast" or not _widens_weights(cast) or node.output.dtype != F32:
        return None
    return build.op("LowPrecisionMatMul", node.operands[0], cast.operands[0])


@RULES.on("MatMul")
def quantized_weights(build: Rewriter, node: Node) -> Value | None:
    stored = stored_levels(node.operands[1])
    if not stored or stored.levels.ndim != 2 or stored.levels.size < tuning.MIN_NARROW_WEIGHTS:
        return None
    if stored.levels.dtype not in INT8_TYPES | SUB_BYTE_INTEGERS or not (
        size := _block_size(stored)
    ):
        return None
    (depth, columns), bits = stored.levels.shape, max(bit_width(stored.levels.dtype), 4)
    offset = 2 ** (bits - 1) if integer_range(stored.levels.dtype)[0] else 0
    owners = np.arange(0, depth, size) // (stored.block_size or depth)
    levels, zeros = ((x.astype(I16) + offset).astype(U8) for x in (stored.levels, stored.zero))
    levels = np.pad(levels.T, [(0, 0), (0, -depth % size)]).reshape(columns, -1, size)
    packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    per_block = (np.broadcast_to(x[owners].T, levels.shape[:2]) for x in (stored.scale, zeros))
    constants = map(build.constant, (packed, *per_block))
    return build.op("BlockQuantizedMatMul", node.operands[0], *constants, bits=bits, depth=depth)


def _block_size(stored: QuantizedWeights) -> int | None:
    """One that a kernel takes, and within which the scales do not change."""
    (depth, columns), size = stored.levels.shape, stored.block_size
    if stored.along(1):
        return next((size for size in _BLOCK_SIZES if depth % size == 0), 32)
    is_along_depth = size and stored.scale.shape == (-(-depth // size), columns)
    return (
        next((part for part in _BLOCK_SIZES if size % part == 0), None) if is_along_depth else None
    )


@RULES.on("Gather")
def gather_before_widening(build: Rewriter, node: Node) -> Value | None:
    """Of a table, only the rows that are asked for are widened."""
    wide = node.operands[0].producer
    if not wide or not _widens_weights(wide) or node.operands[1].array is not None:
        return None
    (table, *rest), axis = wide.operands, node.attributes["axis"] % wide.output.rank

    def rows(value: Value) -> Value:
        return build.op("Gather", value, node.operands[1], axis=axis)

    if wide.op.name == "Cast" or rest[0].size == 1:
        return build.op(wide.op.name, rows(table), *rest, **wide.attributes)
    stored = stored_levels(wide.output)
    if not stored or stored.block_size or table.dtype not in INT8_TYPES or axis:
        return None
    scale, zero = (build.constant(x, F32) for x in (stored.scale, stored.zero))
    scale, zero = (
        rows(x) if x.shape[0] != 1 else build.reshape(x, x.shape[1:]) for x in (scale, zero)
    )
    return build.op("Mul", build.op("Sub", build.cast(rows(table), F32), zero), scale)


@on("BlockQuantizedMatMul")
def widen_blocks(build: Rewriter, node: Node) -> Value | None:
    """For a format that has only floats."""
    levels, scales, zeros = (value and value.array for value in map(node.optional_input, (1, 2, 3)))
    assert levels is not None and scales is not None
    weights = dequantize_blocks(
        levels, scales, zeros, node.attributes["bits"], node.attributes["depth"]
    )
    return build.op("MatMul", node.operands[0], build.constant(weights))
