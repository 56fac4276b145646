"""Keep weights in their blocks: GGUF's Q4_0 in a MatMul, and any blocks in an embedding table."""

import numpy as np

from emery.base.dtypes import F16, F32, SUB_BYTE_INTEGERS, U8
from emery.ir.graph import Node, Value
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.checks import require_static
from emery.ops.gguf import Q4_0_BLOCK_BYTES, Q4_0_BLOCK_SIZE
from emery.ops.terms import Term
from emery.passes.quantization.weight_only import Blocks, find_blocks

RULES = Rules()

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Identity")


def _find_q4_0(weights: Value, is_transposed: bool) -> Blocks | None:
    """Find Q4_0 blocks that run along the last axis of `weights`, or else the one before it.

    They may have been reshaped and transposed, as long as their rows are still in order.
    """
    views, node = [], weights.producer
    while node and node.op.name in (*_RESHAPES, "Transpose"):
        views.append(node)
        node = node.operands[0].producer
    if not node or node.op.name != "DequantizePacked" or node.attributes["format"] != "gguf:q4_0":
        return None
    packed, shapes = node.operands[0].array, [view.output.shape for view in (node, *views)]
    if packed is None or not packed.size or weights.dtype != F32 or weights.rank < 2:
        return None
    if not all(isinstance(size, int) for shape in shapes for size in shape):
        return None
    # NumPy works out the strides. This memory is never touched.
    rows = original = np.empty(node.attributes["shape"], U8)
    for view in reversed(views):
        if view.op.name == "Transpose":
            rows = rows.transpose(view.attributes["perm"])
        else:
            rows = rows.reshape([*map(require_static, view.output.shape)])
    rows = rows.swapaxes(-1, -2) if is_transposed else rows
    is_in_order = np.may_share_memory(rows, original) and rows.flags.c_contiguous
    if not is_in_order or rows.shape[-1] % Q4_0_BLOCK_SIZE:
        return None
    blocks = packed.reshape(*rows.shape[:-1], -1, Q4_0_BLOCK_BYTES)
    scales = blocks[..., :2].copy().view(F16)[..., 0].astype(F32)
    # Byte i has the weights i and i + 16, but the kernels want neighbors to share a byte.
    even, odd = blocks[..., 2::2], blocks[..., 3::2]
    quantized = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], -1)
    return Blocks(quantized, scales, None, 4)


def _swap_last_axes(x: Term) -> Term:
    *batch, rows, columns = range(x.value.rank)
    return x.transpose(*batch, columns, rows)


@RULES.on("MatMul")
def matmul_with_q4_0_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """MatMul -> BlockQuantizedMatMul, for one matrix in Q4_0 on either side."""
    for is_on_right in (True, False):
        x, weights = node.operands if is_on_right else node.operands[::-1]
        is_one_matrix = set(weights.shape[:-2]) <= {1} and (is_on_right or x.rank > 1)
        if is_one_matrix and (blocks := _find_q4_0(weights, is_transposed=is_on_right)):
            rows = Term(rewriter, x) if is_on_right else _swap_last_axes(Term(rewriter, x))
            k, batch = weights.shape[-1 - is_on_right], (0,) * (weights.rank - 2)
            constants = map(rewriter.constant, (blocks.quantized[batch], blocks.scales[batch]))
            y = rows.op("BlockQuantizedMatMul", *constants, bits=4, k=k)
            return (y if is_on_right else _swap_last_axes(y)).reshape(*node.output.shape).value
    return None


@RULES.on("GroupedMatMul")
def experts_with_q4_0_weights(rewriter: Rewriter, node: Node) -> Value | None:
    """GroupedMatMul -> BlockQuantizedGroupedMatMul, for matrices in Q4_0."""
    x, weights, groups = node.operands[:3]
    if not (blocks := _find_q4_0(weights, is_transposed=not node.attributes["transB"])):
        return None
    quantized, *per_block = blocks.constants(rewriter)
    inputs = x, quantized, groups, *per_block, node.optional_input(3)
    k = blocks.scales.shape[-1] * Q4_0_BLOCK_SIZE
    return rewriter.op("BlockQuantizedGroupedMatMul", *inputs, bits=4, k=k)


@RULES.on("Gather")
def gather_blocks(rewriter: Rewriter, node: Node) -> Value | None:
    """Dequantize only the rows that are looked up, of a table in blocks or of 4 bits or fewer."""
    table, indices = node.operands
    if table.rank != 2 or node.attributes["axis"] % 2 or indices.array is not None:
        return None
    source = table.producer
    is_packed = (
        source
        and source.op.name == "DequantizeLinear"
        and (source.attributes["block_size"] or source.operands[0].dtype in SUB_BYTE_INTEGERS)
    )
    blocks = find_blocks(table, is_transposed=True) if is_packed else _find_q4_0(table, False)
    if not blocks:
        return None
    codes, scales, *zero_points = (
        Term(rewriter, constant).op("Gather", indices).op("Unsqueeze", [-1])
        for constant in filter(None, blocks.constants(rewriter))
    )
    if blocks.bits == 4:
        codes = codes.op("BitShift", rewriter.constant([0, 4], U8), direction="RIGHT")
        codes = codes.op("BitwiseAnd", 15)
    count, size = blocks.scales.shape[1], blocks.quantized.shape[2] * 8 // blocks.bits
    codes = codes.reshape(*indices.shape, count, size).cast(F32)
    rows = (codes - (zero_points[0].cast(F32) if zero_points else 8)) * scales
    return rows.reshape(*indices.shape, count * size).slice(-1, 0, table.shape[1]).value
