"""Branches and loops whose bodies become steps among the others, with jumps between them."""

from collections.abc import Callable, Sequence

import numpy as np

from emery.base import dim
from emery.base.dtypes import COMPLEX, I64, STRINGS
from emery.ir.graph import Graph, Node
from emery.kernels.control import Iterate, JumpUnless, Refuse, StoreRow
from emery.plan.epilogue import can_inline
from emery.plan.lowering import lowering_of
from emery.plan.schedule import NativeStep
from emery.plan.steps import Steps
from emery.plan.views import Buffer, View

LowerGraph = Callable[[Steps, Graph], None]


def is_native(node: Node) -> bool:
    """Whether this is control flow of which every size is known, and every node has a kernel."""
    bodies = node.bodies.values()
    values = [*node.operands, *node.outputs]
    values += [value for body in bodies for value in (*body.inputs, *body.outputs.values())]
    if not bodies or node.defines or any(v.boxed or v.dtype in STRINGS | COMPLEX for v in values):
        return False
    if node.op.name == "Repeat" and (node.operands[0].dtype, node.operands[0].size) != (I64, 1):
        return False
    inner = (node for body in bodies for node in body.nodes)
    return all(map(has_kernel, inner))


def has_kernel(node: Node) -> bool:
    return bool(can_inline(node) or lowering_of(node) or is_native(node))


def lower(steps: Steps, node: Node, lower_graph: LowerGraph) -> None:
    inputs, results = list(map(steps.view, node.operands)), list(map(steps.result, node.outputs))

    def run(body: Graph, arguments: Sequence[View]) -> list[View]:
        if body.requirements:
            steps.run(Refuse(), [], "sizes", requirements=list(body.requirements))
        with steps.inside(body, arguments):
            lower_graph(steps, body)
            return list(map(steps.view, body.outputs.values()))

    def branch(name: str) -> None:
        for given, result in zip(run(node.bodies[name], inputs[1:]), results, strict=True):
            steps.copy(given, result, "result")

    if node.op.name == "Repeat":
        _loop(steps, node, inputs, results, run)
        return
    never, start = steps.constant(np.array(False)), len(steps.steps)
    branch("then_branch")
    middle = len(steps.steps)
    branch("else_branch")
    steps.run(JumpUnless(len(steps.steps) - middle), [never], "end", position=middle)
    steps.run(JumpUnless(middle + 1 - start), inputs[:1], position=start)


def _loop(
    steps: Steps,
    node: Node,
    inputs: list[View],
    results: list[View],
    run: Callable[[Graph, Sequence[View]], list[View]],
) -> None:
    most, condition, *given = inputs
    carried = len(given) - node.attributes["captures"]
    state, iteration = results[:carried], Buffer(I64, ()).view
    for initial, place in zip(given, state, strict=False):
        steps.copy(initial, place, "start")
    start = len(steps.steps)
    made = run(node.bodies["body"], [iteration, *state, *given[carried:]])
    for row, stack in zip(made[1 + carried :], results[carried:], strict=True):
        row_bytes = dim.product(row.shape) * row.dtype.itemsize
        steps.run(StoreRow(row_bytes), [iteration, steps.copied(row), stack], "row")
    # What is still read from the old state is set aside before that is overwritten.
    old = {place.buffer for place in state}
    goes_on, *following = (
        steps.copied(view) if view.buffer in old and view != place else view
        for view, place in zip(made, [None, *state], strict=False)
    )
    for view, place in zip(following, state, strict=True):
        if view != place:
            steps.copy(view, place, "carry")
    length = len(steps.steps) - start + 1
    kept = [buffer.view for buffer in _read_again(steps, start, [*inputs, *results])]
    steps.run(Iterate(-length), [iteration, most, goes_on, *kept], "next")
    steps.run(Iterate(length), [iteration, most, condition, *kept], position=start)


def _read_again(steps: Steps, start: int, outer: Sequence[View]) -> list[Buffer]:
    """What the body uses of the memory outside it, which is kept from its start to its end."""
    inner = steps.steps[start:]
    used = {buffer for step in inner if isinstance(step, NativeStep) for buffer in step.buffers}
    return [buffer for buffer in dict.fromkeys(view.buffer for view in outer) if buffer in used]
