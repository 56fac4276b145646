"""The tree ensemble kernel.

Several paths are followed in lockstep, so that their loads overlap:

    for block of samples:                       # one unit
        scores[block] = the identity
        for tree, for group of samples:
            while any path is not at a leaf:
                for path in group:              # unrolled; a leaf is its own child
                    node[path] = child(node[path], sample[path])
            for path in group, for vote of its leaf:
                scores[sample, vote's target] += vote's weight          # or min or max

Samples too few for a group go singly through groups of trees instead.
"""

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.base import dim, tuning
from emery.base.dim import Size
from emery.base.dtypes import F64, I32, I64
from emery.base.target import Target
from emery.base.tree_ensemble import FIELD_OFFSETS, NODE_WORDS
from emery.codegen.expr import Expr, Index, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_TYPICAL_TREE_CYCLES = 40
_COMBINE = {
    "SUM": (operator.add, 0),
    "MIN": (nan_propagating_min, math.inf),
    "MAX": (nan_propagating_max, -math.inf),
}


class _Operands(NamedTuple):
    samples: Pointer
    nodes: Pointer
    roots: Pointer
    vote_starts: Pointer  # For each leaf, and then the end of the last one's votes.
    vote_targets: Pointer
    vote_weights: Pointer
    scores: Pointer


@dataclass(frozen=True)
class TreeTraversal:
    """Score samples with a tree ensemble. `_Operands` lists the operands."""

    dtype: np.dtype
    samples: Size
    sample_stride: Size
    trees: int
    branches: int
    targets: int
    aggregate: str

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I32, I32, I32, I32, F64, F64])
        operands = _Operands(*code.operands)
        block_size, group_size = tuning.TREE_BLOCK_SAMPLES, tuning.LOCKSTEP_PATHS
        whole, group = self.trees - self.trees % group_size, range(group_size)
        _, identity = _COMBINE[self.aggregate]
        for block in code.loop(code.end, code.begin):
            first = block * block_size
            stop = minimum(first + block_size, code.size(self.samples))
            for index in code.loop(stop * self.targets, first * self.targets):
                operands.scores[index] = identity
            rest = first + (stop - first) // group_size * group_size
            for _ in code.folded_if(first < rest):
                for tree in code.loop(self.trees):
                    for sample in code.loop(rest, first, group_size):
                        self._follow(code, operands, [(tree, sample + i) for i in group])
            for tree in code.loop(whole, step=group_size):
                for sample in code.loop(stop, rest):
                    self._follow(code, operands, [(tree + i, sample) for i in group])
            for sample in code.loop(stop, rest) if whole < self.trees else ():
                self._follow(code, operands, [(tree, sample) for tree in range(whole, self.trees)])
        cycles = block_size * self.trees * _TYPICAL_TREE_CYCLES
        return code.kernel("tree_ensemble", dim.ceil_divide(self.samples, block_size), cycles)

    def _follow(
        self, code: KernelBuilder, operands: _Operands, paths: list[tuple[Index, Index]]
    ) -> None:
        """Take each (tree, sample) to its leaf, and add the votes there."""
        combine, _ = _COMBINE[self.aggregate]
        cursors = [code.variable(operands.roots[tree].to(I64)) for tree, _ in paths]
        with code.while_true() as descent:
            # Branches are numbered before leaves.
            lowest = functools.reduce(minimum, (cursor.value for cursor in cursors))
            descent.break_if(lowest >= self.branches)
            for cursor, (_, sample) in zip(cursors, paths, strict=True):
                features = operands.samples + sample * code.size(self.sample_stride)
                cursor.value = _child(operands.nodes + cursor.value * NODE_WORDS, features)
        for cursor, (_, sample) in zip(cursors, paths, strict=True):
            leaf = operands.vote_starts + (cursor.value - self.branches)
            for vote in code.loop(leaf[1].to(I64), leaf[0].to(I64)):
                index = operands.vote_targets[vote].to(I64) + sample * self.targets
                score = operands.scores + index
                score[0] = combine(score[0], operands.vote_weights[vote])


def _child(node: Pointer, features: Pointer) -> Expr:
    """The index of the child to which a node sends a sample."""
    x = features[node[FIELD_OFFSETS["feature"]].to(I64)].to(F64)
    low, high = ((node + FIELD_OFFSETS[field]).to(F64)[0] for field in ("low", "high"))
    # The child is found by arithmetic, since a branch here would be mispredicted half the time.
    inside, outside, missing = (FIELD_OFFSETS[field] for field in ("inside", "outside", "missing"))
    if_inside = ((x >= low) & (x <= high)).to(I64) * (inside - outside)
    return node[if_inside + x.ne(x).to(I64) * (missing - outside) + outside].to(I64)
