"""Rearrange the lanes of several vectors."""

import operator

from emery.codegen.expr import Expr


def swap_blocks(upper: Expr, lower: Expr, block: int) -> tuple[Expr, Expr]:
    """Trade the odd blocks of `upper`, each `block` lanes long, for the even ones of `lower`."""
    count = upper.lanes
    low = [lane - block + count if lane & block else lane for lane in range(count)]
    high = [lane + count if lane & block else lane + block for lane in range(count)]
    return upper.shuffle(low, lower), upper.shuffle(high, lower)


def transpose_vectors(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors by swapping ever smaller off-diagonal blocks."""
    count, rows = len(rows), list(rows)
    block = count // 2
    while block:
        for upper in (row for row in range(count) if not row & block):
            rows[upper], rows[upper + block] = swap_blocks(rows[upper], rows[upper + block], block)
        block //= 2
    return rows


def horizontal_sums(square: list[Expr]) -> Expr:
    """Lane i of the result is the sum of vector i. Each round halves the vectors' count."""
    while len(square) > 1:
        block = len(square) // 2
        pairs = zip(square[:block], square[block:], strict=True)
        square = [operator.add(*swap_blocks(a, b, block)) for a, b in pairs]
    return square[0]


def interleave_vectors(parts: list[Expr]) -> list[Expr]:
    """The first lane of each part, then the second of each, and so on, in as many vectors."""
    count, width, results = len(parts), parts[0].lanes, []
    for first in range(0, count * width, width):
        sources = [divmod(first + lane, count) for lane in range(width)]
        result = parts[0].shuffle([place for place, _ in sources])
        for number, part in enumerate(parts[1:], 1):
            picks = [width + at if of == number else lane for lane, (at, of) in enumerate(sources)]
            result = result.shuffle(picks, part)
        results.append(result)
    return results
