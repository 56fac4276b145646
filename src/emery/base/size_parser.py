"""Read sizes, and comparisons of them, from text. `/` is floor division."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from emery.base import dim
from emery.base.dim import Size
from emery.base.errors import LimitError, ModelError

# Far above what anyone writes, and low enough that no text takes long to simplify.
MAX_TEXT_LENGTH = 10_000
_MOST_DEPTH, _MOST_TERMS, _MOST_OPERANDS, _MOST_BITS = 400, 10_000, 64, 256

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
# What Python would skip as a comment, or warn of.
_FOREIGN = re.compile(r"""[#'"\\]|\b\d+(?:and|else|for|i[fns]|not|or)""")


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


def check_length(text: str, what: str) -> None:
    if len(text) > MAX_TEXT_LENGTH:
        raise LimitError(f"{what} has over {MAX_TEXT_LENGTH:,} characters")


@contextmanager
def _reading(text: str, what: str) -> Iterator[ast.expr]:
    if not isinstance(text, str):
        raise ModelError(f"{what} is given as text, not as {type(text).__name__}")
    check_length(text, what)
    try:
        yield _tree(" ".join(text.split()))
    except (RecursionError, MemoryError):  # Python's parser says either of its own stack.
        raise LimitError(f"{text!r:.200} is nested too deep") from None
    except (SyntaxError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        kind = LimitError if "too many nested" in reason else ModelError
        raise kind(f"{text!r:.200} is not {what}: {reason}") from None


def _tree(line: str) -> ast.expr:
    if found := _FOREIGN.search(line):
        raise ValueError(f"it holds {found[0]!r}")
    tree, stored = ast.parse(line, mode="eval").body, line.encode()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):  # Python would make `µ` another letter than the file's.
            node.id = stored[node.col_offset : node.end_col_offset].decode()
    return tree


def _size(node: ast.expr, depth: int = 0) -> Size:
    if depth > _MOST_DEPTH:
        raise LimitError(f"a size's operations are nested over {_MOST_DEPTH} deep")
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return bounded(value)
        case ast.Name(id=name):
            return dim.symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_size(operand, depth + 1)
        case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
            return _combined(op, _size(node.left, depth + 1), _size(node.right, depth + 1))
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            return _called(name, [_size(item, depth + 1) for item in node.args])
    raise ValueError(f"{ast.unparse(node)!r:.80} is not an integer, a symbol or arithmetic on them")


def _combined(op: ast.operator, left: Size, right: Size) -> Size:
    if right == 0 and isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
        raise ValueError("it divides by zero")
    products = len(dim.terms_of(left)) * len(dim.terms_of(right))
    if isinstance(op, ast.Mult | ast.Mod) and products > _MOST_TERMS:
        raise LimitError(f"a size multiplies out to over {_MOST_TERMS:,} terms")
    return bounded(_ARITHMETIC[type(op)](left, right))


def _called(name: str, operands: list[Size]) -> Size:
    """Each operand is compared with each other, those of the same function within it too."""
    atoms = (atom for size in operands for monomial in dim.terms_of(size) for atom in monomial)
    inner = sum(len(atom.operands) for atom in atoms if atom.kind == name)
    if len(operands) + inner > _MOST_OPERANDS:
        raise LimitError(f"{name} has over {_MOST_OPERANDS} operands")
    return _FUNCTIONS[name](*operands)


def bounded(size: Size) -> Size:
    """Refuses vast numbers, which a few products would make."""
    if any(factor.bit_length() > _MOST_BITS for factor in dim.terms_of(size).values()):
        raise LimitError(f"a number in a size has over {_MOST_BITS} bits")
    return size
