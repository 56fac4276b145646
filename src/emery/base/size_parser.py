"""Parse sizes, and comparisons of sizes, from text. `/` is floor division."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from emery.base import dim
from emery.base.dim import MAX_COEFFICIENT_BITS, Size
from emery.base.errors import LimitError, ModelError

# Far above what anyone writes, and low enough that no text takes long to simplify.
MAX_TEXT_LENGTH = 10_000
_MAX_DEPTH = 400
_MAX_TERMS = 10_000
_MAX_OPERANDS = 64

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
# Syntax that Python's parser would skip as a comment, or warn about.
_FORBIDDEN_SYNTAX = re.compile(r"""[#'"\\]|\b\d+(?:and|else|for|i[fns]|not|or)""")


def parse_size(text: str) -> Size:
    with _parsing(text, "a size") as tree:
        return _to_size(tree)


def parse_comparisons(text: str) -> list[tuple[Size, str, Size]]:
    """Parse a chain of comparisons into (left, relation, right): `1 <= S <= 512` gives two."""
    with _parsing(text, "an assumption") as tree:
        if not isinstance(tree, ast.Compare) or any(
            type(op) not in _COMPARISONS for op in tree.ops
        ):
            raise ValueError(f"it must compare sizes by {', '.join(_COMPARISONS.values())}")
        sides = [_to_size(side) for side in (tree.left, *tree.comparators)]
        relations = (_COMPARISONS[type(op)] for op in tree.ops)
        return list(zip(sides, relations, sides[1:], strict=False))


def check_length(text: str, what: str) -> None:
    """Raise `LimitError` if `text` is too long to parse. `what` names it in the message."""
    if len(text) > MAX_TEXT_LENGTH:
        raise LimitError(f"{what} has over {MAX_TEXT_LENGTH:,} characters")


@contextmanager
def _parsing(text: str, what: str) -> Iterator[ast.expr]:
    """Yield the syntax tree of `text`, and convert errors here or in the block to Emery's."""
    if not isinstance(text, str):
        raise ModelError(f"{what} is given as text, not as {type(text).__name__}")
    check_length(text, what)
    try:
        yield _parse_tree(" ".join(text.split()))
    except (RecursionError, MemoryError):  # Python's parser raises either when it nests too deep.
        raise LimitError(f"{text!r:.200} is nested too deep") from None
    except (SyntaxError, ValueError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error)
        kind = LimitError if "too many nested" in reason else ModelError
        raise kind(f"{text!r:.200} is not {what}: {reason}") from None


def _parse_tree(line: str) -> ast.expr:
    if found := _FORBIDDEN_SYNTAX.search(line):
        raise ValueError(f"it holds {found[0]!r}")
    tree, encoded = ast.parse(line, mode="eval").body, line.encode()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):  # Undo NFKC normalization, which changes names like `µ`.
            node.id = encoded[node.col_offset : node.end_col_offset].decode()
    return tree


def _to_size(node: ast.expr, depth: int = 0) -> Size:
    if depth > _MAX_DEPTH:
        raise LimitError(f"a size's operations are nested over {_MAX_DEPTH} deep")
    match node:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return check_coefficients(value)
        case ast.Name(id=name):
            return dim.symbol(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_to_size(operand, depth + 1)
        case ast.BinOp(op=op) if type(op) in _ARITHMETIC:
            return _apply_operator(
                op, _to_size(node.left, depth + 1), _to_size(node.right, depth + 1)
            )
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            return _apply_function(name, [_to_size(item, depth + 1) for item in node.args])
    raise ValueError(f"{ast.unparse(node)!r:.80} is not an integer, a symbol or arithmetic on them")


def _apply_operator(op: ast.operator, left: Size, right: Size) -> Size:
    if right == 0 and isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
        raise ValueError("it divides by zero")
    term_count = len(dim.terms_of(left)) * len(dim.terms_of(right))
    if isinstance(op, ast.Mult | ast.Mod) and term_count > _MAX_TERMS:
        raise LimitError(f"a size multiplies out to over {_MAX_TERMS:,} terms")
    return check_coefficients(_ARITHMETIC[type(op)](left, right))


def _apply_function(name: str, operands: list[Size]) -> Size:
    """Apply min, max or broadcast, with a limit on operands because all pairs are compared.

    The operands of nested calls of the same function count too.
    """
    atoms = (atom for size in operands for monomial in dim.terms_of(size) for atom in monomial)
    inner = sum(len(atom.operands) for atom in atoms if atom.kind == name)
    if len(operands) + inner > _MAX_OPERANDS:
        raise LimitError(f"{name} has over {_MAX_OPERANDS} operands")
    return _FUNCTIONS[name](*operands)


def check_coefficients(size: Size) -> Size:
    """Return `size`, or raise `LimitError` if a coefficient is huge. A few products can do that."""
    if any(number.bit_length() > MAX_COEFFICIENT_BITS for number in dim.terms_of(size).values()):
        raise LimitError(f"a number in a size has over {MAX_COEFFICIENT_BITS} bits")
    return size
