"""Einsum, decomposed into Transpose, ReduceSum and MatMul."""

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


class _Labeled(NamedTuple):
    """A tensor with an Einsum label for each axis."""

    tensor: Term
    labels: list[Label]

    def size(self, label: Label) -> Size:
        """Return the size of the axis with this label, or 1 if there is none."""
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def align_to(self, labels: Sequence[Label]) -> Term:
        """Transpose to the order of `labels`, inserting an axis of size 1 for each missing one."""
        order = (self.labels.index(label) for label in labels if label in self.labels)
        return self.tensor.transpose(*order).reshape(*map(self.size, labels))

    def sum_to(self, keep: Sequence[Label]) -> "_Labeled":
        """Sum over every axis whose label is not in `keep`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in keep]
        tensor = self.tensor.op("ReduceSum", axes, keepdims=0) if axes else self.tensor
        return _Labeled(tensor, [label for label in self.labels if label in keep])


def _parse_term(text: str, rank: int | None, ellipsis_rank: int = 0) -> list[Label]:
    """Parse one term of an equation.

    The output term has no `rank`, and its ellipsis stands for `ellipsis_rank` axes.
    """
    if not (found := _TERM.fullmatch(text)):
        raise ModelError(f"{text!r} is not a term of letters with at most one ellipsis")
    before, ellipsis, after = found.groups()
    unnamed = ellipsis_rank if rank is None else rank - len(before) - len(after)
    if rank is not None and (unnamed < 0 or (unnamed and not ellipsis)):
        raise ModelError(f"the term {text!r} does not fit a tensor of {rank} axes")
    return [*before, *range(-unnamed if ellipsis else 0, 0), *after]


def _take_diagonals(operand: _Labeled) -> _Labeled:
    """Take the diagonal over the axes of each repeated label."""
    tensor, labels = operand
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, other in enumerate(labels) if other == label]
            rest = [axis for axis in range(len(labels)) if axis not in same]
            side, outer = tensor.shape[same[0]], [tensor.shape[axis] for axis in rest]
            with tensor.build.requirements_for("Einsum") as context:
                for axis in same:
                    context.require_equal(tensor.shape[axis], side, f"the sizes labeled {label}")
            flat = tensor.transpose(*rest, *same).reshape(*outer, product([side] * count))
            stride = tensor.build.size(sum(product([side] * power) for power in range(count)))
            tensor = flat.op("Gather", arange(tensor.build, side) * stride, axis=-1)
            labels = [*(labels[axis] for axis in rest), label]
    return _Labeled(tensor, labels)


def _contract(a: _Labeled, b: _Labeled, keep: Sequence[Label]) -> _Labeled:
    """Contract two operands over the labels that are not in `keep`, by MatMul where possible."""
    a, b = a.sum_to([*keep, *b.labels]), b.sum_to([*keep, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in keep]
    k_labels = [label for label in shared if label not in keep]
    m_labels, n_labels = ([label for label in x.labels if label not in shared] for x in (a, b))
    labels = [*batch, *m_labels, *n_labels]
    broadcasts_k = any(1 in (a.size(i), b.size(i)) and a.size(i) != b.size(i) for i in k_labels)
    if not k_labels or broadcasts_k:
        all_labels = [*labels, *k_labels]
        return _Labeled(a.align_to(all_labels) * b.align_to(all_labels), all_labels).sum_to(labels)

    def as_matrices(x: _Labeled, *groups: list[Label]) -> Term:
        ordered = x.align_to([*batch, *groups[0], *groups[1]])
        return ordered.reshape(*map(x.size, batch), *(product(map(x.size, g)) for g in groups))

    result = as_matrices(a, m_labels, k_labels) @ as_matrices(b, k_labels, n_labels)
    return _Labeled(
        result.reshape(*result.shape[:-2], *map(a.size, m_labels), *map(b.size, n_labels)), labels
    )


@composite("Einsum")
def einsum(build: GraphBuilder, *xs: Value, equation: str) -> Value:
    common_dtype(xs, NUMBERS)
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(xs):
        raise ModelError(f"{equation!r} has {len(terms)} terms, but there are {len(xs)} inputs")
    operands = [
        _Labeled(Term(build, x), _parse_term(t, x.rank)) for x, t in zip(xs, terms, strict=True)
    ]
    counts = Counter(label for operand in operands for label in operand.labels)
    once = sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str))
    ellipsis_rank = sum(isinstance(label, int) for label in counts)
    output_labels = _parse_term(right if arrow else "..." + "".join(once), None, ellipsis_rank)
    if len(set(output_labels)) != len(output_labels) or not counts.keys() >= set(output_labels):
        raise ModelError(f"the result of {equation!r} repeats a letter, or has a new one")
    operands = list(map(_take_diagonals, operands))
    last_uses = {label: i for i, operand in enumerate(operands) for label in operand.labels}

    def contract_next(total: _Labeled, position: int) -> _Labeled:
        later = (label for label, last in last_uses.items() if last > position)
        return _contract(total, operands[position], [*output_labels, *later])

    total = functools.reduce(contract_next, range(1, len(xs)), operands[0])
    return total.sum_to(output_labels).align_to(output_labels).value
