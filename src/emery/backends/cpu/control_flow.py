"""Branches and loops whose bodies become steps among the others, with jumps between them."""

from collections.abc import Callable, Sequence

import numpy as np

from emery.backends.cpu.epilogue import can_inline
from emery.backends.cpu.kernels.control_flow import Iterate, JumpUnless, FailRequirements, StoreScanOutput
from emery.backends.cpu.lowering import lowering_of
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import COMPLEX, I64, STRINGS
from emery.ir.graph import Graph, Node
from emery.plan.steps import NativeStep
from emery.plan.views import Buffer, View

LowerGraph = Callable[[PlanBuilder, Graph], None]


def is_native(node: Node) -> bool:
    """Whether this is control flow of which every size is known, and every node has a kernel."""
    bodies = node.bodies.values()
    values = [*node.operands, *node.outputs]
    values += [value for body in bodies for value in (*body.inputs, *body.outputs.values())]
    if (
        not bodies
        or node.new_symbols
        or any(v.boxed or v.dtype in STRINGS | COMPLEX for v in values)
    ):
        return False
    if node.op.name == "Repeat" and (node.operands[0].dtype, node.operands[0].size) != (I64, 1):
        return False
    inner = (node for body in bodies for node in body.nodes)
    return all(map(has_kernel, inner))


def has_kernel(node: Node) -> bool:
    return bool(can_inline(node) or lowering_of(node) or is_native(node))


def lower(builder: PlanBuilder, node: Node, lower_graph: LowerGraph) -> None:
    inputs, results = (
        list(map(builder.view, node.operands)),
        list(map(builder.allocate, node.outputs)),
    )

    def run(body: Graph, arguments: Sequence[View]) -> list[View]:
        if body.requirements:
            builder.add_kernel(FailRequirements(), [], "sizes", requirements=list(body.requirements))
        with builder.inline_body(body, arguments):
            lower_graph(builder, body)
            return list(map(builder.view, body.outputs.values()))

    def branch(name: str) -> None:
        for given, result in zip(run(node.bodies[name], inputs[1:]), results, strict=True):
            builder.copy(given, result, "result")

    if node.op.name == "Repeat":
        _lower_loop(builder, node, inputs, results, run)
        return
    never, start = builder.constant(np.array(False)), len(builder.steps)
    branch("then_branch")
    middle = len(builder.steps)
    branch("else_branch")
    builder.add_kernel(JumpUnless(len(builder.steps) - middle), [never], "end", position=middle)
    builder.add_kernel(JumpUnless(middle + 1 - start), inputs[:1], position=start)


def _lower_loop(
    builder: PlanBuilder,
    node: Node,
    inputs: list[View],
    results: list[View],
    run: Callable[[Graph, Sequence[View]], list[View]],
) -> None:
    most, condition, *given = inputs
    carried = len(given) - node.attributes["captures"]
    state, iteration = results[:carried], Buffer(I64, ()).view
    for initial, place in zip(given, state, strict=False):
        builder.copy(initial, place, "start")
    start = len(builder.steps)
    made = run(node.bodies["body"], [iteration, *state, *given[carried:]])
    for row, stack in zip(made[1 + carried :], results[carried:], strict=True):
        row_bytes = dim.product(row.shape) * row.dtype.itemsize
        builder.add_kernel(StoreScanOutput(row_bytes), [iteration, builder.materialize(row), stack], "row")
    # What is still read from the old state is set aside before that is overwritten.
    old = {place.buffer for place in state}
    goes_on, *following = (
        builder.materialize(view) if view.buffer in old and view != place else view
        for view, place in zip(made, [None, *state], strict=False)
    )
    for view, place in zip(following, state, strict=True):
        if view != place:
            builder.copy(view, place, "carry")
    length = len(builder.steps) - start + 1
    kept = [buffer.view for buffer in _outer_buffers_used(builder, start, [*inputs, *results])]
    builder.add_kernel(Iterate(-length), [iteration, most, goes_on, *kept], "next")
    builder.add_kernel(Iterate(length), [iteration, most, condition, *kept], position=start)


def _outer_buffers_used(builder: PlanBuilder, start: int, outer: Sequence[View]) -> list[Buffer]:
    """What the body uses of the memory outside it, which is kept from its start to its end."""
    inner = builder.steps[start:]
    used = {buffer for step in inner if isinstance(step, NativeStep) for buffer in step.buffers}
    return [buffer for buffer in dict.fromkeys(view.buffer for view in outer) if buffer in used]
