"""Rearrange the lanes of several vectors."""

import operator
from collections.abc import Callable

from emery.codegen.expr import Expr


def _swap_blocks(upper: Expr, lower: Expr, block: int) -> tuple[Expr, Expr]:
    """Exchange the odd blocks of `upper` with the even ones of `lower`. Each has `block` lanes."""
    count = upper.lanes
    low = [lane - block + count if lane & block else lane for lane in range(count)]
    high = [lane + count if lane & block else lane + block for lane in range(count)]
    return upper.shuffle(low, lower), upper.shuffle(high, lower)


def transpose_vectors(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors by swapping ever smaller off-diagonal blocks.

    Wider vectors are several squares side by side, each of which is transposed.
    """
    count, rows = len(rows), list(rows)
    block = count // 2
    while block:
        for upper in (row for row in range(count) if not row & block):
            rows[upper], rows[upper + block] = _swap_blocks(rows[upper], rows[upper + block], block)
        block //= 2
    return rows


def concatenate_vectors(vectors: list[Expr]) -> Expr:
    """Join vectors of one width, or scalars, into one vector. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate_vectors(vectors[:half]), concatenate_vectors(vectors[half:])
    if low.lanes == 1:
        return low.splat(2).shuffle([0, 2], high.splat(2))
    return low.shuffle(range(2 * low.lanes), high)


def horizontal_sums(square: list[Expr], add: Callable[[Expr, Expr], Expr] = operator.add) -> Expr:
    """Sum each of n vectors of n lanes, into one vector whose lane i is the sum of vector i."""
    while len(square) > 1:
        block = len(square) // 2
        pairs = zip(square[:block], square[block:], strict=True)
        square = [add(*_swap_blocks(a, b, block)) for a, b in pairs]
    return square[0]


def interleave_vectors(vectors: list[Expr]) -> list[Expr]:
    """Interleave vectors: lane 0 of each, then lane 1 of each, and so on."""
    count, width = len(vectors), vectors[0].lanes
    results = []
    for first in range(0, count * width, width):
        sources = [divmod(first + lane, count) for lane in range(width)]
        result = vectors[0].shuffle([position for position, _ in sources])
        for index, vector in enumerate(vectors[1:], 1):
            indices = [
                width + position if owner == index else lane
                for lane, (position, owner) in enumerate(sources)
            ]
            result = result.shuffle(indices, vector)
        results.append(result)
    return results
