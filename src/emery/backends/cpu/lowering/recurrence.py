"""Recurrent layers whose weights are constant."""

import numpy as np

from emery.backends.cpu.kernels.control_flow import Iterate
from emery.backends.cpu.kernels.formula import Instruction, Leaf
from emery.backends.cpu.kernels.recurrence import Recurrence
from emery.backends.cpu.lowering.registry import is_f32, lowers
from emery.backends.cpu.microkernels.gemm import choose_tile
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.backends.cpu.weight_packing import pack_panels
from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.ir.graph import Node
from emery.plan.views import Buffer, View

# With fewer weights, one turn is over before threads could share it.
_LEAST_SHARED_BYTES = 384 * 1024


def _has_kernel(node: Node) -> bool:
    weights = node.operands[1].array
    return is_f32(node) and weights is not None and weights.size > 0


@lowers("Recurrence", when=_has_kernel)
def _recurrence(builder: PlanBuilder, node: Node) -> None:
    gates = builder.view(node.operands[0])
    weights = node.operands[1].array
    cell = node.attributes["cell"]
    assert weights is not None
    gates, width = builder.contiguous_rows(gates), len(weights)
    (times, batch), tile = gates.shape[:2], choose_tile(builder.target, width)
    by_gate = weights.reshape(width, -1, width).swapaxes(0, 1)
    packed = builder.constant(pack_panels(by_gate, tile.nr, depth_axes=2))
    history, memory = builder.allocate(node.outputs[0]), builder.allocate(node.outputs[2])
    hidden = Buffer(F32, (2, batch, width)).view
    for initial, place in zip(node.operands[2:4], (hidden.slice(0, 0, 1), memory), strict=True):
        builder.copy(builder.view(initial), place, "start")
    extra, given = (node.optional_input(at) for at in (4, 5))
    lengths = (
        builder.contiguous(builder.view(given)) if given else _fill_with_size(builder, (batch,), times)
    )
    stepwise = weights.nbytes >= _LEAST_SHARED_BYTES and not cell.resets_first
    spec = Recurrence(cell, times, batch, width, gates.strides[:2], bool(extra), tile, stepwise)
    operands = [
        gates,
        packed,
        builder.contiguous(builder.view(extra)) if extra else packed,
        lengths,
    ]
    operands += [history, hidden, memory]
    flops = 2 * times * batch * weights.size
    if stepwise:
        turn = Buffer(I64, ()).view
        counting = [turn, _fill_with_size(builder, (), times), builder.constant(np.array(True))]
        builder.add_kernel(Iterate(2), counting, "start")
        builder.add_kernel(spec, [*operands, turn], flops=flops)
        builder.add_kernel(Iterate(-2), counting, "next")
    else:
        builder.add_kernel(spec, operands, flops=flops)
    last = hidden.slice(0, times - times // 2 * 2, 1)
    builder.alias(node.outputs[1], last.reshape(node.outputs[1].shape))


def _fill_with_size(builder: PlanBuilder, shape: Shape, size: Size) -> View:
    view = Buffer(I64, shape).view
    builder.fill(Instruction(Leaf.SIZE, I64, holds=size), view, "lengths")
    return view
