"""Lower MatMul with block-quantized weights."""

from collections.abc import Sequence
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
from emery.base.bit_packing import pack_fields, unpack_fields
from emery.base.dtypes import F32, I8, I32, U8
from emery.base.large_arrays import chunks
from emery.ir.graph import Node, Value
from emery.plan.views import Buffer, View


@lowers(
    "BlockQuantizedMatMul",
    when=lambda node: all(value.array is not None for value in node.operands[1:]),
    epilogue=True,
)
def _block_matmul(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    a, b, types = block_operands(builder, node, node.operands[1:])
    shape = (*a.shape[:-1], node.output.shape[-1])
    formula, operands = epilogue.build(lambda view: view.reshape(shape))
    k = node.attributes["k"]
    add_gemm(builder, a, b, formula, operands, is_b_packed=True, types=types, nominal_k=k)


def block_operands(
    builder: PlanBuilder, node: Node, constants: Sequence[Value]
) -> tuple[View, View, BlockQuantizedTypes]:
    """Prepare the A and the B of a GEMM. `constants` are the weights, scales and zero points."""
    weights, scales, *zero_points = (v.array for v in constants if v.array is not None)
    bits, codebook = node.attributes["bits"], tuple(node.attributes["codebook"])
    # Zero points in the middle of the range are the default, and need not be stored.
    zero_points = [points for points in zero_points if (points != 2 ** (bits - 1)).any()]
    are_integers = not codebook and all(points.dtype == U8 for points in zero_points)
    types = BlockQuantizedTypes(
        a=I8 if node.attributes["may_quantize"] and are_integers else F32,
        bits=next(width for width in (2, 4, 8) if width >= bits),
        block_size=weights.shape[-1] * 8 // bits,
        has_zero_points=bool(zero_points),
        codebook=codebook,
    )
    *batch, n, blocks, block_bytes = weights.shape
    nr = choose_tile(builder.target, n, types).nr

    def pack(panels: np.ndarray) -> None:
        for *matrices, columns, span, _ in chunks(
            weights, {len(batch): nr, weights.ndim - 1: block_bytes}
        ):
            index = (*matrices, columns, span)
            rows = _panel_rows(
                types, bits, weights[index], scales[index], [z[index] for z in zero_points]
            )
            parts = [pack_panels(np.moveaxis(part, -3, -1), nr, 2) for part in rows]
            np.concatenate(parts, -2, out=panels[(*matrices, in_units(columns, nr), span)])

    outer = (*batch, dim.ceil_divide(n, nr))
    b = builder.deferred_constant(I32, (*outer, blocks, types.block_rows, nr), pack)
    a = _prepare_a(builder, node.operands[0], node.attributes["k"], blocks, types)
    return a, b.reshape((*outer, blocks * types.block_rows, nr)), types


def _prepare_a(
    builder: PlanBuilder, x: Value, k: int, blocks: int, types: BlockQuantizedTypes
) -> View:
    """Add any steps that pad A to whole blocks, and that quantize them to i8."""
    m = x.shape[:-1] or (1,)
    a = replace(builder.contiguous_rows(builder.view(x).reshape((*m, x.shape[-1]))), shape=(*m, k))
    if missing := blocks * types.block_size - k:
        padded = Buffer(F32, (*m, k + missing)).view
        pad_into(builder, a, [*[(0, 0)] * len(m), (0, missing)], padded)
        a = padded
    if types.a == F32:
        return a
    quantized = Buffer(I8, (*m, blocks * types.block_iterations * WORD_BYTES)).view
    spec = QuantizeBlocks(dim.product(m) * blocks, types.block_size, types.bits)
    builder.add_kernel(spec, [builder.contiguous(a), quantized], "quantize")
    return quantized


def _panel_rows(
    types: BlockQuantizedTypes,
    given_bits: int,
    weights: np.ndarray,
    scales: np.ndarray,
    zero_points: list[np.ndarray],
) -> list[np.ndarray]:
    """The weights, the scales and any zero points, each as words in [column][block][row]."""
    middle, given_middle = 2 ** (types.bits - 1), 2 ** (given_bits - 1)
    if given_bits != types.bits:  # The weights are widened, and moved to the middle of the range.
        codes = unpack_fields(weights, given_bits, types.block_size)
        weights = pack_fields(codes + (middle - given_middle), types.bits)
    if types.a == I8:
        zero_points = [points.astype(I32) + (middle - given_middle) for points in zero_points]
    elif not types.codebook:
        # Flipping each weight's top bit subtracts half the range, and makes it signed.
        weights = weights ^ U8.type(255 // (2 * middle - 1) * middle)
        zero_points = [points.astype(F32) - given_middle for points in zero_points]
    parts = [weights, *(each[..., None] for each in (scales, *zero_points))]
    return [np.ascontiguousarray(part).view(I32) for part in parts]
