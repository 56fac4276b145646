"""Lower MatMul with block-quantized weights of 4 or 8 bits."""

from dataclasses import replace

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.dynamic_quantization import QuantizeBlocks
from emery.backends.cpu.lowering.matmul import add_gemm
from emery.backends.cpu.lowering.movement import pad_into
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import in_units, pack_panels
from emery.base import dim
from emery.base.dtypes import F32, I8, I32, U8
from emery.base.large_arrays import chunks
from emery.ir.graph import Node
from emery.plan.views import Buffer, View


@lowers("BlockQuantizedMatMul", epilogue=True)
def _block_matmul(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x, bits = node.operands[0], node.attributes["bits"]
    weights, scales, *zero_points = (v.array for v in node.operands[1:] if v.array is not None)
    n, blocks, block_bytes = weights.shape
    k = node.attributes["k"]
    # Zero points in the middle of the range are the default, and need not be stored.
    zero_points = [points for points in zero_points if (points != 2 ** (bits - 1)).any()]
    a_dtype = I8 if node.attributes["may_quantize"] else F32
    types = BlockQuantizedTypes(a_dtype, I32, bits, block_bytes * 8 // bits, bool(zero_points))
    m = x.shape[:-1] or (1,)
    a = replace(builder.contiguous_rows(builder.view(x).reshape((*m, x.shape[-1]))), shape=(*m, k))
    if missing := blocks * types.block_size - k:
        padded = Buffer(F32, (*m, k + missing)).view
        pad_into(builder, a, [*[(0, 0)] * len(m), (0, missing)], padded)
        a = padded
    if a_dtype == I8:
        a = _quantize_a(builder, a, types)
    nr = choose_tile(builder.target, n, types).nr

    def pack(panels: np.ndarray) -> None:
        for columns, span, _ in chunks(weights, {0: nr, 2: block_bytes}):
            index = columns, span
            rows = _panel_rows(
                types, weights[index], scales[index], [z[index] for z in zero_points]
            )
            parts = [pack_panels(np.moveaxis(part, 0, -1), nr, 2) for part in rows]
            np.concatenate(parts, 2, out=panels[in_units(columns, nr), span])

    shape = (dim.ceil_divide(n, nr), blocks, types.block_rows, nr)
    b = builder.deferred_constant(I32, shape, pack).reshape((shape[0], blocks * shape[2], nr))
    formula, operands = epilogue.build(lambda view: view.reshape((*m, n)))
    add_gemm(builder, a, b, formula, operands, is_b_packed=True, types=types, nominal_k=k)


def _quantize_a(builder: PlanBuilder, a: View, types: BlockQuantizedTypes) -> View:
    """Add the step that quantizes A to i8, in blocks that match the weights'."""
    *m, k = a.shape
    blocks = k // types.block_size
    quantized = Buffer(I8, (*m, blocks * types.block_iterations * WORD_BYTES)).view
    spec = QuantizeBlocks(dim.product(m) * blocks, types.block_size, types.bits == 4)
    builder.add_kernel(spec, [builder.contiguous(a), quantized], "quantize")
    return quantized


def _panel_rows(
    types: BlockQuantizedTypes,
    weights: np.ndarray,
    scales: np.ndarray,
    zero_points: list[np.ndarray],
) -> list[np.ndarray]:
    """The weights, the scales and any zero points, each as words in [column][block][row]."""
    zero_points = [points.astype(I32) for points in zero_points]
    if types.a == F32:
        # Flipping each weight's top bit subtracts half the range, and makes it signed.
        weights = weights ^ U8.type(0x88 if types.bits == 4 else 0x80)
        zero_points = [(points - 2 ** (types.bits - 1)).astype(F32) for points in zero_points]
    parts = [weights, *(each[..., None] for each in (scales, *zero_points))]
    return [np.ascontiguousarray(part).view(I32) for part in parts]
