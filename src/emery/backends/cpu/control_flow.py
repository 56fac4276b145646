"""Lower branches and loops by inlining their bodies' steps, with jumps between them.

The steps of an IfThenElse are these, and `loops.py` has those of a WhileLoop:

    unless the condition: jump to else
    the then branch; bind the results' sizes; copy the results
    jump to end
    else: the same for the else branch
    end:
"""

from collections.abc import Callable, Sequence

import numpy as np

from emery.backends.cpu.epilogue import can_inline
from emery.backends.cpu.kernels.control_flow import FailRequirements, JumpUnless
from emery.backends.cpu.kernels.sizes import WriteSizes
from emery.backends.cpu.loops import LoopLowering, new_axes
from emery.backends.cpu.lowering import lowering_of
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dtypes import COMPLEX, I64, STRINGS
from emery.ir.graph import Graph, Node
from emery.plan.views import Buffer, View

LowerGraph = Callable[[PlanBuilder, Graph], None]


def is_native(node: Node) -> bool:
    """Whether a node is control flow that passes only tensors, and whose nodes have kernels."""
    if node.op.name not in ("IfThenElse", "WhileLoop"):
        return False
    bodies = node.bodies.values()
    values = [*node.operands, *node.outputs]
    values += [value for body in bodies for value in (*body.inputs, *body.outputs.values())]
    if any(v.boxed or v.dtype in STRINGS | COMPLEX for v in values):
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

    def lower_body(body: Graph, arguments: Sequence[View], state: Sequence[View]) -> list[View]:
        _add_requirements(builder, body)
        with builder.inline_body(body, arguments, state):
            lower_graph(builder, body)
            return list(map(builder.view, body.outputs.values()))

    if node.op.name == "WhileLoop":
        LoopLowering(builder, node).lower(lower_body)
        return
    condition, *captures = map(builder.view, node.operands)
    results = list(map(builder.allocate, node.outputs))
    axes = new_axes(node.outputs, node.new_symbols)

    def lower_branch(name: str) -> None:
        first = len(builder.steps)
        outputs = lower_body(node.bodies[name], captures, ())
        if axes:
            builder.bind_to_sizes(list(axes), [outputs[n].shape[a] for n, a in axes.values()])
        for output, result in zip(outputs, results, strict=True):
            builder.copy(output, result.buffer.view_as(output.shape), "branch output")
        _reserve_on_entry(builder, first, {view.buffer for view in (*captures, *results)})

    never = builder.constant(np.array(False))
    start = len(builder.steps)
    lower_branch("then_branch")
    middle = len(builder.steps)
    lower_branch("else_branch")
    builder.add_kernel(
        JumpUnless(len(builder.steps) - middle), [never], "skip else", position=middle
    )
    builder.enclose_steps(start, node.op.name)
    builder.add_kernel(JumpUnless(middle + 1 - start), [condition], position=start)


def _reserve_on_entry(builder: PlanBuilder, start: int, outer: set[Buffer]) -> None:
    """Make room for the large buffers of the branch at step `start` only if it is taken.

    A model may branch just to avoid a product of sizes, such as the distances of all pairs. Such
    a buffer gets an axis of size 1, as a symbol that the branch binds first.
    """
    used = dict.fromkeys(buffer for step in builder.steps[start:] for buffer in step.buffers)
    own = (buffer for buffer in used if buffer not in outer)
    if not (large := [b for b in own if max(map(len, dim.terms_of(b.nbytes)), default=0) > 1]):
        return
    one = dim.symbol(name := builder.new_symbol())
    for buffer in large:
        buffer.shape, buffer.extents = (one, *buffer.shape), tuple(one * n for n in buffer.extents)
    written = Buffer(I64, (1,)).view
    builder.add_kernel(WriteSizes((1,)), [written], "sizes", binds=[name], position=start)


def _add_requirements(builder: PlanBuilder, body: Graph) -> None:
    """Check a body's requirements on entry, or else where their last symbols are bound."""
    later = {name for node in body.nodes for name in node.new_symbols}
    builder.body_requirements += (item for item in body.requirements if item.symbols & later)
    if on_entry := [item for item in body.requirements if not item.symbols & later]:
        builder.add_kernel(FailRequirements(), [], "requirements", requirements=on_entry)
