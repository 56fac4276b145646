"""Recurrent layers whose weights are constant."""

from emery.base.dtypes import I64
from emery.ir.graph import Node
from emery.kernels.formula import Leaf, Term
from emery.kernels.panels import panel_order
from emery.kernels.recurrence import Recurrence
from emery.kernels.tile import choose_tile
from emery.plan.lowering.table import is_f32, lowers
from emery.plan.steps import Steps
from emery.plan.views import Buffer


def _has_kernel(node: Node) -> bool:
    weights = node.operands[1].array
    return is_f32(node) and weights is not None and weights.size > 0


@lowers("Recurrence", when=_has_kernel)
def _recurrence(steps: Steps, node: Node) -> None:
    gates, weights, cell = (
        steps.view(node.operands[0]),
        node.operands[1].array,
        node.attributes["cell"],
    )
    assert weights is not None
    gates, width = steps.dense_rows(gates), len(weights)
    (times, batch), tile = gates.shape[:2], choose_tile(steps.target, width, may_narrow=False)
    by_gate = weights.reshape(width, -1, width).swapaxes(0, 1)
    packed = steps.constant(panel_order(by_gate, tile.columns))
    history, *state = map(steps.result, node.outputs)
    for initial, place in zip(node.operands[2:4], state, strict=True):
        steps.copy(steps.view(initial), place, "start")
    extra, given = (node.optional_input(at) for at in (4, 5))
    lengths = steps.dense(steps.view(given)) if given else Buffer(I64, (batch,)).view
    if not given:
        steps.fill(Term(Leaf.SIZE, I64, holds=times), lengths, "lengths")
    spec = Recurrence(cell, times, batch, width, gates.strides[:2], bool(extra), tile)
    operands = [gates, packed, steps.dense(steps.view(extra)) if extra else packed, lengths]
    steps.run(spec, [*operands, history, *state], flops=2 * times * batch * weights.size)
