"""Lower branches and loops by inlining their bodies' steps, with jumps between them.

The steps of an IfThenElse and of a WhileLoop are:

    unless the condition: jump to else          copy the initial state
    the then branch                             unless the loop runs: jump to end
    jump to end                                 body: the body
    else: the else branch                       store scan outputs, and copy the next state
    end:                                        if the loop goes on: jump to body
                                                end:
"""

from collections.abc import Callable, Sequence

import numpy as np

from emery.backends.cpu.epilogue import can_inline
from emery.backends.cpu.kernels.control_flow import (
    FailRequirements,
    Iterate,
    JumpUnless,
    StoreScanOutput,
)
from emery.backends.cpu.lowering import lowering_of
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import COMPLEX, I64, STRINGS
from emery.ir.graph import Graph, Node
from emery.plan.steps import NativeStep
from emery.plan.views import Buffer, View

LowerGraph = Callable[[PlanBuilder, Graph], None]


def is_native(node: Node) -> bool:
    """Whether a node is control flow whose sizes are all known and whose nodes have kernels."""
    bodies = node.bodies.values()
    values = [*node.operands, *node.outputs]
    values += [value for body in bodies for value in (*body.inputs, *body.outputs.values())]
    if (
        not bodies
        or node.new_symbols
        or any(v.boxed or v.dtype in STRINGS | COMPLEX for v in values)
    ):
        return False
    if node.op.name == "WhileLoop" and (node.operands[0].dtype, node.operands[0].size) != (I64, 1):
        return False
    inner = (each for body in bodies for each in body.nodes)
    return all(map(has_kernel, inner))


def has_kernel(node: Node) -> bool:
    """Whether a node runs as generated code, and not in NumPy."""
    return bool(can_inline(node) or lowering_of(node) or is_native(node))


def lower(builder: PlanBuilder, node: Node, lower_graph: LowerGraph) -> None:
    """Lower a branch or a loop for which `is_native` holds."""
    inputs = list(map(builder.view, node.operands))
    results = list(map(builder.allocate, node.outputs))

    def lower_body(body: Graph, arguments: Sequence[View]) -> list[View]:
        if body.requirements:
            builder.add_kernel(
                FailRequirements(), [], "requirements", requirements=list(body.requirements)
            )
        with builder.inline_body(body, arguments):
            lower_graph(builder, body)
            return list(map(builder.view, body.outputs.values()))

    def lower_branch(name: str) -> None:
        for output, result in zip(lower_body(node.bodies[name], inputs[1:]), results, strict=True):
            builder.copy(output, result, "branch output")

    if node.op.name == "WhileLoop":
        _lower_loop(builder, node, inputs, results, lower_body)
        return
    never = builder.constant(np.array(False))
    start = len(builder.steps)
    lower_branch("then_branch")
    middle = len(builder.steps)
    lower_branch("else_branch")
    builder.add_kernel(
        JumpUnless(len(builder.steps) - middle), [never], "skip else", position=middle
    )
    builder.add_kernel(JumpUnless(middle + 1 - start), inputs[:1], position=start)


def _lower_loop(
    builder: PlanBuilder,
    node: Node,
    inputs: list[View],
    results: list[View],
    lower_body: Callable[[Graph, Sequence[View]], list[View]],
) -> None:
    """Lower a WhileLoop node. Its loop-carried state is kept in the buffers of its results."""
    trip_count, condition, *arguments = inputs
    carried = len(arguments) - node.attributes["captures"]
    state = results[:carried]
    iteration = Buffer(I64, ()).view
    for initial, current in zip(arguments, state, strict=False):
        builder.copy(initial, current, "initial state")
    start = len(builder.steps)
    outputs = lower_body(node.bodies["body"], [iteration, *state, *arguments[carried:]])
    for row, stack in zip(outputs[1 + carried :], results[carried:], strict=True):
        store = StoreScanOutput(dim.product(row.shape) * row.dtype.itemsize)
        builder.add_kernel(store, [iteration, builder.materialize(row), stack], "scan output")
    # An output that is a view of the old state is copied before that is overwritten.
    old = {current.buffer for current in state}
    next_condition, *next_state = (
        builder.materialize(view) if view.buffer in old and view != current else view
        for view, current in zip(outputs, [None, *state], strict=False)
    )
    for view, current in zip(next_state, state, strict=True):
        if view != current:
            builder.copy(view, current, "next state")
    length = len(builder.steps) - start + 1
    # Slots are assigned as if each step ran once, so these must be live at both ends of the loop.
    live = _outer_buffers_used(builder, start, [*inputs, *results])
    builder.add_kernel(
        Iterate(-length), [iteration, trip_count, next_condition], "loop end", keeps_alive=live
    )
    builder.add_kernel(
        Iterate(length), [iteration, trip_count, condition], keeps_alive=live, position=start
    )


def _outer_buffers_used(builder: PlanBuilder, start: int, outer: Sequence[View]) -> list[Buffer]:
    """The buffers of `outer` that the steps from `start` onward use."""
    inner = builder.steps[start:]
    used = {buffer for step in inner if isinstance(step, NativeStep) for buffer in step.buffers}
    return [buffer for buffer in dict.fromkeys(view.buffer for view in outer) if buffer in used]
