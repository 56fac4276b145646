"""Recurrent layers whose weights are constant."""

import numpy as np

from emery.base.dim import Shape, Size
from emery.base.dtypes import F32, I64
from emery.ir.graph import Node
from emery.kernels.control import Iterate
from emery.kernels.formula import Leaf, Term
from emery.kernels.panels import panel_order
from emery.kernels.recurrence import Recurrence
from emery.kernels.tile import choose_tile
from emery.plan.lowering.table import is_f32, lowers
from emery.plan.steps import Steps
from emery.plan.views import Buffer, View

# With fewer weights, one turn is over before threads could share it.
_LEAST_SHARED_BYTES = 384 * 1024


def _has_kernel(node: Node) -> bool:
    weights = node.operands[1].array
    return is_f32(node) and weights is not None and weights.size > 0


@lowers("Recurrence", when=_has_kernel)
def _recurrence(steps: Steps, node: Node) -> None:
    gates = steps.view(node.operands[0])
    weights = node.operands[1].array
    cell = node.attributes["cell"]
    assert weights is not None
    gates, width = steps.dense_rows(gates), len(weights)
    (times, batch), tile = gates.shape[:2], choose_tile(steps.target, width)
    by_gate = weights.reshape(width, -1, width).swapaxes(0, 1)
    packed = steps.constant(panel_order(by_gate, tile.columns, depth_axes=2))
    history, memory = steps.result(node.outputs[0]), steps.result(node.outputs[2])
    hidden = Buffer(F32, (2, batch, width)).view
    for initial, place in zip(node.operands[2:4], (hidden.cut(0, 0, 1), memory), strict=True):
        steps.copy(steps.view(initial), place, "start")
    extra, given = (node.optional_input(at) for at in (4, 5))
    lengths = steps.dense(steps.view(given)) if given else _filled(steps, (batch,), times)
    stepwise = weights.nbytes >= _LEAST_SHARED_BYTES and not cell.resets_first
    spec = Recurrence(cell, times, batch, width, gates.strides[:2], bool(extra), tile, stepwise)
    operands = [gates, packed, steps.dense(steps.view(extra)) if extra else packed, lengths]
    operands += [history, hidden, memory]
    flops = 2 * times * batch * weights.size
    if stepwise:
        turn = Buffer(I64, ()).view
        counting = [turn, _filled(steps, (), times), steps.constant(np.array(True))]
        steps.run(Iterate(2), counting, "start")
        steps.run(spec, [*operands, turn], flops=flops)
        steps.run(Iterate(-2), counting, "next")
    else:
        steps.run(spec, operands, flops=flops)
    last = hidden.cut(0, times - times // 2 * 2, 1)
    steps.alias(node.outputs[1], last.regrouped(node.outputs[1].shape))


def _filled(steps: Steps, shape: Shape, size: Size) -> View:
    view = Buffer(I64, shape).view
    steps.fill(Term(Leaf.SIZE, I64, holds=size), view, "lengths")
    return view
