"""Einsum, as transposes, sums and matrix products."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from emery.base.dim import Size, product
from emery.base.dtypes import NUMBERS
from emery.base.errors import ModelError
from emery.ir.builder import GraphBuilder
from emery.ir.graph import Value
from emery.ops.checks import common_dtype
from emery.ops.registry import composite
from emery.ops.terms import Term, arange

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")

# A letter, or an axis of the ellipsis counted from its end.
Label = str | int


class _Labelled(NamedTuple):
    tensor: Term
    labels: list[Label]

    def size(self, label: Label) -> Size:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def ordered(self, labels: Sequence[Label]) -> Term:
        """With an axis of size 1 for each label that it lacks."""
        order = (self.labels.index(label) for label in labels if label in self.labels)
        return self.tensor.transpose(*order).reshape(*map(self.size, labels))

    def summed_to(self, kept: Sequence[Label]) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        tensor = self.tensor.op("ReduceSum", axes, keepdims=0) if axes else self.tensor
        return _Labelled(tensor, [label for label in self.labels if label in kept])


def _labels(text: str, rank: int | None, widest: int = 0) -> list[Label]:
    if not (found := _TERM.fullmatch(text)):
        raise ModelError(f"{text!r} is not a term of letters with at most one ellipsis")
    before, ellipsis, after = found.groups()
    unnamed = widest if rank is None else rank - len(before) - len(after)
    if rank is not None and (unnamed < 0 or (unnamed and not ellipsis)):
        raise ModelError(f"the term {text!r} does not fit a tensor of {rank} axes")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


def _without_repeats(operand: _Labelled) -> _Labelled:
    """Take the diagonal wherever a label stands twice."""
    tensor, labels = operand
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, other in enumerate(labels) if other == label]
            rest = [axis for axis in range(len(labels)) if axis not in same]
            side, outer = tensor.shape[same[0]], [tensor.shape[axis] for axis in rest]
            with tensor.build.requiring("Einsum") as context:
                for axis in same:
                    context.require_equal(tensor.shape[axis], side, f"the sizes labelled {label}")
            flat = tensor.transpose(*rest, *same).reshape(*outer, product([side] * count))
            step = tensor.build.size(sum(product([side] * power) for power in range(count)))
            tensor = flat.op("Gather", arange(tensor.build, side) * step, axis=-1)
            labels = [*(labels[axis] for axis in rest), label]
    return _Labelled(tensor, labels)


def _product(a: _Labelled, b: _Labelled, kept: Sequence[Label]) -> _Labelled:
    a, b = a.summed_to([*kept, *b.labels]), b.summed_to([*kept, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = (
        [label for label in shared if (label in kept) is side] for side in (True, False)
    )
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    labels = [*batch, *rows, *columns]
    if not inner or any(1 in (a.size(i), b.size(i)) and a.size(i) != b.size(i) for i in inner):
        every = [*labels, *inner]
        return _Labelled(a.ordered(every) * b.ordered(every), every).summed_to(labels)

    def matrices(x: _Labelled, *groups: list[Label]) -> Term:
        ordered = x.ordered([*batch, *groups[0], *groups[1]])
        return ordered.reshape(*map(x.size, batch), *(product(map(x.size, g)) for g in groups))

    result = matrices(a, rows, inner) @ matrices(b, inner, columns)
    return _Labelled(
        result.reshape(*result.shape[:-2], *map(a.size, rows), *map(b.size, columns)), labels
    )


@composite("Einsum")
def einsum(build: GraphBuilder, *xs: Value, equation: str) -> Value:
    common_dtype(xs, NUMBERS)
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(xs):
        raise ModelError(f"{equation!r} has {len(terms)} terms, but there are {len(xs)} inputs")
    operands = [
        _Labelled(Term(build, x), _labels(t, x.rank)) for x, t in zip(xs, terms, strict=True)
    ]
    counts = Counter(label for operand in operands for label in operand.labels)
    once = sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str))
    widest = sum(isinstance(label, int) for label in counts)
    result = _labels(right if arrow else "..." + "".join(once), None, widest)
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise ModelError(f"the result of {equation!r} repeats a letter, or has a new one")
    operands = list(map(_without_repeats, operands))
    last_uses = {label: at for at, operand in enumerate(operands) for label in operand.labels}

    def take_next(total: _Labelled, position: int) -> _Labelled:
        later = (label for label, last in last_uses.items() if last > position)
        return _product(total, operands[position], [*result, *later])

    total = functools.reduce(take_next, range(1, len(xs)), operands[0])
    return total.summed_to(result).ordered(result).value
