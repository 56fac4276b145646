"""Read sizes, and comparisons of them, from text. `/` is floor division."""

import ast
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import ModelError

_ARITHMETIC: dict[type, Callable[[Any, Any], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: dim.floor_divide,
    ast.FloorDiv: dim.floor_divide,
    ast.Mod: lambda a, b: a - dim.floor_divide(a, b) * b,
}
_FUNCTIONS = {name: dim.FUNCTIONS[name] for name in ("min", "max", "broadcast")}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "=="}


def parse_size(text: str) -> Size:
    with _reading(text, "a size") as tree:
        return _size(tree)


def parse_comparisons(text: str) -> list[tuple[Size, str, Size]]:
    """`1 <= S <= 512` gives two."""
    with _reading(text, "an assertion") as tree:
        if not isinstance(tree, ast.Compare) or any(
            type(op) not in _COMPARISONS for op in tree.ops
        ):
            raise ValueError(f"it must compare sizes by {', '.join(_COMPARISONS.values())}")
        sides = [_size(side) for side in (tree.left, *tree.comparators)]
        relations = (_COMPARISONS[type(op)] for op in tree.ops)
        return list(zip(sides, relations, sides[1:], strict=False))


@contextmanager
def _reading(text: str, what: str) -> Iterator[ast.expr]:
    if not isinstance(text, str):
        raise ModelError(f"{what} is given as text, not as {type(text).__name__}")
    try:
        yield ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else error
        raise ModelError(f"{text!r:.200} is not {what}: {reason}") from None


def _size(node: ast.expr) -> Size:
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return value
        case ast.Name(id=name):
            return dim.symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_size(operand)
        case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
            left, right = _size(node.left), _size(node.right)
            if right == 0 and isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
                raise ValueError("it divides by zero")
            return _ARITHMETIC[type(op)](left, right)
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_size, node.args))
    raise ValueError(f"{ast.unparse(node)!r} is not an integer, a symbol or arithmetic on them")
