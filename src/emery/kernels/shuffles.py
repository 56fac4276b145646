"""Rearrange the lanes of several vectors."""

from emery.jit.expr import Expr


def transposed(rows: list[Expr]) -> list[Expr]:
    """Transpose a square of vectors by swapping ever smaller off-diagonal blocks."""
    count, rows = len(rows), list(rows)
    block = count // 2
    while block:
        low = [lane - block + count if lane & block else lane for lane in range(count)]
        high = [lane + count if lane & block else lane + block for lane in range(count)]
        for upper in (row for row in range(count) if not row & block):
            pair = rows[upper], rows[upper + block]
            rows[upper] = pair[0].pick_lanes(low, pair[1])
            rows[upper + block] = pair[0].pick_lanes(high, pair[1])
        block //= 2
    return rows


def interleaved(parts: list[Expr]) -> list[Expr]:
    """The first lane of each part, then the second of each, and so on, in as many vectors."""
    count, width, results = len(parts), parts[0].lanes, []
    for first in range(0, count * width, width):
        sources = [divmod(first + lane, count) for lane in range(width)]
        result = parts[0].pick_lanes([place for place, _ in sources])
        for number, part in enumerate(parts[1:], 1):
            picks = [width + at if of == number else lane for lane, (at, of) in enumerate(sources)]
            result = result.pick_lanes(picks, part)
        results.append(result)
    return results
