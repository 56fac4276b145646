"""Let an operand of length 0 have any other sizes when it is concatenated, as onnxruntime does.

ONNX gives that no meaning, but an empty past and the output of a Loop that never ran are like that.
"""

from collections.abc import Sequence

from emery.base import dim
from emery.base.dim import Size
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import resolve_axis


def conform_empty_operands(build: GraphBuilder, operands: list[Value], axis: int) -> list[Value]:
    """Return operands that Concat accepts. They are only reshaped where no shape guard can do."""
    first = operands[0]
    if any((x.rank, x.dtype) != (first.rank, first.dtype) for x in operands):
        return operands  # Concat's shape rule reports it.
    axis = resolve_axis(axis, first.rank)
    operands = [x for x in operands if x.shape[axis] != 0] or [first]
    lengths = [x.shape[axis] for x in operands]
    shape, are_equal = list(first.shape), True
    for other in set(range(first.rank)) - {axis}:
        sizes = [x.shape[other] for x in operands]
        if len({size for size in sizes if isinstance(size, int)}) > 1:
            return operands
        pairs = list(zip(sizes, lengths, strict=True))
        shape[other] = _size_of_nonempty(pairs)
        if any(size != shape[other] and dim.bounds(length)[0] < 1 for size, length in pairs):
            are_equal &= all(build.speculate_equal(sizes[0], size) for size in sizes)
    if are_equal:
        return operands
    for position, (x, length) in enumerate(zip(operands, lengths, strict=True)):
        shape[axis], is_nonempty = length, dim.minimum(length, 1)
        with build.requirements_for("Concat") as context:
            for other, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
                what = f"the operands' sizes on axis {other}"
                context.require_equal(is_nonempty * size, is_nonempty * wanted, what)
        operands[position] = x if x.shape == (*shape,) else build.reshape(x, shape)
    return operands


def _size_of_nonempty(pairs: Sequence[tuple[Size, Size]]) -> Size:
    """Of the operands' (size, length) pairs, the size of those with a length, or else the first.

    A constant is preferred, so that it stays known.
    """
    certain: list[Size] = [size for size, _ in pairs if isinstance(size, int)]
    certain += [size for size, length in pairs if dim.bounds(length)[0] >= 1]
    if certain or len({size for size, _ in pairs}) == 1:
        return [*certain, pairs[0][0]][0]
    are_all_empty = 1 - dim.minimum(dim.total(length for _, length in pairs), 1)
    candidates = (size * dim.minimum(length, 1) for size, length in pairs)
    return dim.maximum(pairs[0][0] * are_all_empty, *candidates)
