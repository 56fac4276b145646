"""Lower MatMul with block-quantized weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.dynamic_quantization import QuantizeBlocks
from emery.backends.cpu.lowering.gemm_steps import add_gemm
from emery.backends.cpu.lowering.movement import pad_into
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.multipliers import F32_FMA, Int8Dot
from emery.backends.cpu.microkernels.weight_formats.block_quantized import BlockQuantizedWeights
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import in_units, pack_panels
from emery.base import dim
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
    a, b, b_format = block_operands(builder, node, node.operands[1:])
    shape = (*a.shape[:-1], node.output.shape[-1])
    formula, operands = epilogue.build(lambda view: view.reshape(shape))
    k = node.attributes["k"]
    add_gemm(builder, a, b, formula, operands, is_b_packed=True, b_format=b_format, nominal_k=k)


def block_operands(
    builder: PlanBuilder, node: Node, constants: Sequence[Value]
) -> tuple[View, View, BlockQuantizedWeights]:
    """Prepare the A and the B of a GEMM. `constants` are the weights, scales and zero points."""
    weights, scales, *zero_points = (v.array for v in constants if v.array is not None)
    bits, codebook = node.attributes["bits"], tuple(node.attributes["codebook"])
    # Zero points in the middle of the range are the default, and need not be stored.
    zero_points = [points for points in zero_points if (points != 2 ** (bits - 1)).any()]
    are_integers = not codebook and all(points.dtype == U8 for points in zero_points)
    is_a_int8 = node.attributes["may_quantize"] and are_integers
    b_format = BlockQuantizedWeights(
        multiplier=Int8Dot(is_a_signed=True, pairs_fit_i16=bits <= 4) if is_a_int8 else F32_FMA,
        given_bits=bits,
        block_size=weights.shape[-1] * 8 // bits,
        has_zero_points=bool(zero_points),
        codebook=codebook,
    )
    *batch, n, blocks, block_bytes = weights.shape
    nr = choose_tile(builder.target, n, b_format).nr

    def pack(panels: np.ndarray) -> None:
        for *matrices, columns, span, _ in chunks(
            weights, {len(batch): nr, weights.ndim - 1: block_bytes}
        ):
            index = (*matrices, columns, span)
            rows = b_format.encode(
                weights[index], *(part[index] for part in (scales, *zero_points))
            )
            place = slice(span.start * b_format.block_rows, span.stop * b_format.block_rows)
            panels[(*matrices, in_units(columns, nr), place)] = pack_panels(rows, nr)

    shape = (*batch, dim.ceil_divide(n, nr), blocks * b_format.block_rows, nr)
    b = builder.deferred_constant(I32, shape, pack)
    a = _prepare_a(builder, node.operands[0], node.attributes["k"], blocks, b_format)
    return a, b, b_format


def _prepare_a(
    builder: PlanBuilder, x: Value, k: int, blocks: int, b_format: BlockQuantizedWeights
) -> View:
    """Add any steps that pad A to whole blocks, and that quantize them to i8."""
    m = x.shape[:-1] or (1,)
    a = replace(builder.contiguous_rows(builder.view(x).reshape((*m, x.shape[-1]))), shape=(*m, k))
    if missing := blocks * b_format.block_size - k:
        padded = Buffer(F32, (*m, k + missing)).view
        pad_into(builder, a, [*[(0, 0)] * len(m), (0, missing)], padded)
        a = padded
    if not b_format.is_a_int8:
        return a

    def quantize() -> View:
        quantized = Buffer(I8, (*m, blocks * b_format.block_depth)).view
        builder.add_kernel(spec, [builder.contiguous(a), quantized], "quantize")
        return quantized

    spec = QuantizeBlocks(dim.product(m) * blocks, b_format.block_size, b_format.bits)
    return builder.shared_copy(a, spec, quantize)
