"""Make a rotary embedding one elementwise formula, which reads the turned halves in place."""

from emery.ir.graph import Node, Value
from emery.ir.pattern import call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import AxisSlice, axis_slices
from emery.ops.terms import Term

RULES = Rules()

_TURNED = call("Concat", call("Neg", "second"), "first", name="turned")
_ROTATED = call("Add", call("Mul", "x", "cosines"), call("Mul", _TURNED, "sines"))


def _is_half(part: Value, x: Value, start: int, half: int) -> bool:
    node = part.producer
    if not node or node.operands[0] is not x:
        return False
    if node.op.name == "Split":
        return (
            len(node.outputs) == 2 and part is node.outputs[bool(start)] and part.shape[-1] == half
        )
    wanted = [*(AxisSlice(0, 1, size) for size in x.shape[:-1]), AxisSlice(start, 1, half)]
    return node.op.name == "Slice" and axis_slices(node.inputs) == wanted


@RULES.on("Add")
def fuse_rotation(rewriter: Rewriter, node: Node) -> Value | None:
    found = match(_ROTATED, node.output)
    if not found or not (source := found["first"].producer):
        return None
    x, sines = source.operands[0], found["sines"]
    if (
        x not in (found["x"], found["cosines"])
        or not x.type == found["turned"].type == node.output.type
    ):
        return None
    cosines, size = found["cosines" if x is found["x"] else "x"], x.shape[-1]
    if not isinstance(size, int) or cosines.shape != sines.shape or sines.shape[-1:] != (size,):
        return None
    half = size // 2
    if not (_is_half(found["first"], x, 0, half) and _is_half(found["second"], x, half, half)):
        return None
    # All layers share this one dense table, which has the sign of the turn in it.
    angles = Term(rewriter, sines)
    table = angles.op_on(
        "Concat", cosines, -angles.slice(-1, 0, half), angles.slice(-1, half, size), axis=-1
    )
    outer = sines.shape[:-1]
    straight, across = (table.slice(-1, at, at + size).reshape(*outer, 2, half) for at in (0, size))
    halves = Term(rewriter, x).reshape(*x.shape[:-1], 2, half)
    swapped = halves.op("Slice", [1], [-3], [-2], [-1])
    return (halves * straight + swapped * across).reshape(*x.shape).value
