"""Find the sequences and tensors that a loop or a branch only appends to."""

from collections import Counter

from emery.base.types import SequenceOf
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Graph, Node
from emery.ir.rewrite import remove_dead_code
from emery.passes.control_flow.retracing import Loop


def only_appends(loop: Loop, position: int) -> bool:
    """Whether a loop appends to a loop-carried sequence, and never looks at it."""
    return _extended_input(loop.body, 1 + position, is_unread=True) == 1 + position


def keeps_items(loop: Loop, position: int) -> bool:
    """Whether a loop at most appends to a loop-carried sequence, which it may also read."""
    return _extended_input(loop.body, 1 + position, is_unread=False) == 1 + position


def appends_unconditionally(loop: Loop, position: int) -> bool:
    """Whether each iteration of a loop that `only_appends` adds the same number of items."""
    value = loop.next_state[position]
    while value.producer and not value.producer.bodies:
        value = value.producer.operands[0]
    return not value.producer


def extended_operand(node: Node, output: int, is_unread: bool = False) -> int | None:
    """The position of the operand that a node appends to, to make the sequence at `output`.

    With `is_unread`, that must be all that it does with the operand.
    """
    match node.op.name:
        case "Identity":
            return 0
        case "SequenceInsert" if len(node.operands) == 2:
            return 0
        case "IfThenElse":
            first, second = (_extended_input(b, output, is_unread) for b in node.bodies.values())
            return 1 + first if first is not None and first == second else None
        case "WhileLoop" if only_appends(Loop.of(node), output):
            return 2 + output
    return None


def _extended_input(graph: Graph, output: int, is_unread: bool) -> int | None:
    """Like `extended_operand`, for a body."""
    outputs = list(graph.outputs.values())
    uses = Counter([*outputs, *(v for n in graph.nodes for v in n.operands)] if is_unread else ())
    value = outputs[output]
    while not is_unread or uses[value] == 1:
        if not (node := value.producer):
            return graph.inputs.index(value) if value in graph.inputs else None
        if (operand := extended_operand(node, node.outputs.index(value), is_unread)) is None:
            break
        value = node.operands[operand]
    return None


def return_only_appended(body: Graph, captures: int) -> tuple[int, ...]:
    """Prepare the body of a loop that runs in NumPy, so that its appends take linear time.

    Where it concatenates rows to a loop-carried tensor, it is changed to return just those. The
    result is the loop's attribute `appended`.
    """
    build, names, positions = GraphBuilder(body), list(body.outputs), []
    for index, now in enumerate(body.inputs[1 : len(body.inputs) - captures], 1):
        concat = body.outputs[names[index]].producer
        if isinstance(now.boxed, SequenceOf):
            if _extended_input(body, index, is_unread=True) == index:
                positions.append(index - 1)
        elif concat and concat.op.name == "Concat":
            first, *added = concat.operands
            if first is now and added and concat.attributes["axis"] % now.rank == 0:
                build.origins = concat.origins
                rows = added[0] if len(added) == 1 else build.op("Concat", *added, axis=0)
                body.outputs[names[index]] = rows
                positions.append(index - 1)
    remove_dead_code(body)
    return tuple(positions)
