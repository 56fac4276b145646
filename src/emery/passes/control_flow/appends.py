"""Find the sequences and tensors that a loop or a branch only appends to."""

from collections import Counter

from emery.base import dim
from emery.base.types import SequenceOf
from emery.ir.graph import Graph, Node
from emery.ir.symbols import symbols_in_node, symbols_in_values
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


def _only_concatenates(loop: Loop, position: int) -> bool:
    """Whether a loop appends to the first axis of a tensor, and looks not even at its length."""
    now, then, body = loop.state[position], loop.next_state[position], loop.body
    chain = [then.producer]  # The Concat, after any Identity nodes.
    while (concat := chain[-1]) and concat.op.name == "Identity":
        chain.append(concat.operands[0].producer)
    if not concat or concat.op.name != "Concat" or concat.attributes["axis"] % then.rank:
        return False
    if concat.operands[0] is not now or now.shape[1:] != loop.initial[position].shape[1:]:
        return False
    others = [*concat.operands[1:], *body.outputs.values()]
    others.remove(then)
    seen = symbols_in_values(others).union(
        *(symbols_in_node(node) for node in body.nodes if node not in chain),
        *(requirement.symbols for requirement in body.requirements),
    )
    return dim.symbol_name(now.shape[0]) in loop.own_symbols - seen


def mark_appends(graph: Graph) -> None:
    """Tell each loop what it only appends to, so that it takes linear time even in NumPy."""
    for node in graph.nodes:
        if node.op.name == "WhileLoop":
            loop = Loop.of(node)
            node.attributes["appended"] = tuple(
                position
                for position, value in enumerate(loop.state)
                if (only_appends if isinstance(value.boxed, SequenceOf) else _only_concatenates)(
                    loop, position
                )
            )
