"""Rewrite a rotary position embedding (RoPE) as one elementwise formula that needs no copies."""

from emery.ir.graph import Node, Value
from emery.ir.pattern import call, match
from emery.ir.rewrite import Rewriter, Rules
from emery.ops.movement import AxisSlice, axis_slices
from emery.ops.terms import Term

RULES = Rules()

_ROTATE_HALF = call("Concat", call("Neg", "second"), "first", name="rotated")
_ROPE = call("Add", call("Mul", "x", "cosines"), call("Mul", _ROTATE_HALF, "sines"))
_SLICING_OPS = ("Slice", "Split")


def _is_half(part: Value, x: Value, start: int, half: int) -> bool:
    """Whether `part` is `x[..., start : start + half]`, taken by a Slice or a Split."""
    node = part.producer
    if not node or node.op.name not in _SLICING_OPS or node.operands[0] is not x:
        return False
    if node.op.name == "Split":
        return (
            len(node.outputs) == 2 and part is node.outputs[bool(start)] and part.shape[-1] == half
        )
    expected = [*(AxisSlice(0, 1, size) for size in x.shape[:-1]), AxisSlice(start, 1, half)]
    return axis_slices(node.inputs) == expected


@RULES.on("Add")
def fuse_rope(rewriter: Rewriter, node: Node) -> Value | None:
    """Replace the Concat in `rotate_half` by a view of x with its two halves swapped.

    x * cos + Concat(-x2, x1) * sin -> x * cos + swap_halves(x) * Concat(-sin1, sin2)
    """
    found = match(_ROPE, node.output)
    if not found or not (source := found["first"].producer) or source.op.name not in _SLICING_OPS:
        return None
    # Mul is commutative, so the match may have bound x to "cosines" and the cosines to "x".
    x, sines = source.operands[0], found["sines"]
    if (
        x not in (found["x"], found["cosines"])
        or not x.type == found["rotated"].type == node.output.type
    ):
        return None
    cosines, size = found["cosines" if x is found["x"] else "x"], x.shape[-1]
    if not isinstance(size, int) or cosines.shape != sines.shape or sines.shape[-1:] != (size,):
        return None
    half = size // 2
    if not (_is_half(found["first"], x, 0, half) and _is_half(found["second"], x, half, half)):
        return None
    # All layers share this one contiguous table, which includes the sign of the rotation.
    sine = Term(rewriter, sines)
    table = sine.op_on(
        "Concat", cosines, -sine.slice(-1, 0, half), sine.slice(-1, half, size), axis=-1
    )
    outer = sines.shape[:-1]
    cos, signed_sin = (
        table.slice(-1, start, start + size).reshape(*outer, 2, half) for start in (0, size)
    )
    halves = Term(rewriter, x).reshape(*x.shape[:-1], 2, half)
    swapped = halves.op("Slice", [1], [-3], [-2], [-1])  # halves[..., ::-1, :]
    return (halves * cos + swapped * signed_sin).reshape(*x.shape).value
