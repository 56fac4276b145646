"""Products with weights of a few bits, and the ranges that dynamic quantization needs."""

from dataclasses import replace

import numpy as np

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.dynamic_quantization import MinMax, QuantizeBlocks
from emery.backends.cpu.lowering.matmul import add_gemm
from emery.backends.cpu.lowering.movement import pad_into
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.microkernels.operand_types import WORD_BYTES, BlockQuantizedTypes
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import pack_panels
from emery.base import dim
from emery.base.dtypes import F32, I8, I32, U8
from emery.ir.graph import Node
from emery.plan.views import Buffer, View

_CHUNK = 8192  # Threads share a longer row.


@lowers("MinMax")
def _min_max(builder: PlanBuilder, node: Node) -> None:
    view, kept = builder.view(node.operands[0]), node.attributes["kept"]
    if not kept and 1 in view.strides:  # The order does not matter, so a copy may be saved.
        turned = view.moveaxis(view.strides.index(1), -1)
        view = turned if turned.is_contiguous else view
    source = builder.contiguous(view)
    rows, length = dim.product(view.shape[:kept]), dim.product(view.shape[kept:])
    if not dim.always_at_most(length, _CHUNK):
        count = 2 * dim.maximum(dim.ceil_divide(length, _CHUNK), 1)
        parts = Buffer(F32, (rows, count)).view
        builder.add_kernel(MinMax(rows, length, _CHUNK), [source, parts], "parts")
        source, length = parts, count
    builder.add_kernel(
        MinMax(rows, length, dim.maximum(length, 1)), [source, builder.allocate(node.output)]
    )


@lowers("BlockQuantizedMatMul", epilogue=True)
def _block_matmul(builder: PlanBuilder, node: Node, epilogue: Epilogue) -> None:
    x, bits = node.operands[0], node.attributes["bits"]
    levels, scales, *zeros = (v.array for v in node.operands[1:] if v.array is not None)
    (columns, count, block_bytes), depth = levels.shape, node.attributes["depth"]
    zeros = [points for points in zeros if (points != 2 ** (bits - 1)).any()]
    left_dtype = I8 if node.attributes["may_quantize"] else F32
    factors = BlockQuantizedTypes(left_dtype, I32, bits, block_bytes * 8 // bits, bool(zeros))
    rows = x.shape[:-1] or (1,)
    left = replace(
        builder.contiguous_rows(builder.view(x).reshape((*rows, x.shape[-1]))), shape=(*rows, depth)
    )
    if missing := count * factors.block_size - depth:
        whole = Buffer(F32, (*rows, depth + missing)).view
        pad_into(builder, left, [*[(0, 0)] * len(rows), (0, missing)], whole)
        left = whole
    if left_dtype == I8:
        left = _quantize_a(builder, left, factors)
    width = choose_tile(builder.target, columns, factors).nr

    def store(panels: np.ndarray) -> None:
        parts = _panel_rows(factors, levels, scales, zeros)
        np.concatenate([pack_panels(np.moveaxis(p, 0, -1), width, 2) for p in parts], 2, out=panels)

    shape = (-(-columns // width), count, factors.block_rows, width)
    right = builder.deferred_constant(I32, shape, store).reshape((shape[0], count * shape[2], width))
    finished = epilogue.build(lambda view: view.reshape((*rows, columns)))
    add_gemm(builder, left, right, *finished, packed=True, factors=factors, stated_depth=depth)


def _quantize_a(builder: PlanBuilder, left: View, factors: BlockQuantizedTypes) -> View:
    *rows, depth = left.shape
    count = depth // factors.block_size
    blocks = Buffer(I8, (*rows, count * factors.block_iterations * WORD_BYTES)).view
    spec = QuantizeBlocks(dim.product(rows) * count, factors.block_size, factors.bits == 4)
    builder.add_kernel(spec, [builder.contiguous(left), blocks], "quantize")
    return blocks


def _panel_rows(
    factors: BlockQuantizedTypes, levels: np.ndarray, scales: np.ndarray, zeros: list[np.ndarray]
) -> list[np.ndarray]:
    """Each as [column][block][row], in words."""
    zeros = [points.astype(I32) for points in zeros]
    if factors.a == F32:
        levels = levels ^ U8.type(0x88 if factors.bits == 4 else 0x80)
        zeros = [(points - 2 ** (factors.bits - 1)).astype(F32) for points in zeros]
    parts = [levels, *(each[..., None] for each in (scales, *zeros))]
    return [np.ascontiguousarray(part).view(I32) for part in parts]
