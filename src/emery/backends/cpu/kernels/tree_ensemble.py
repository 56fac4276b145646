"""Walk decision trees. Several are walked in step, so that their loads overlap."""

import functools
import math
import operator
from dataclasses import dataclass

import numpy as np

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.backends.cpu.kernels.elementwise_ops import nan_propagating_max, nan_propagating_min
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F64, I32, I64
from emery.base.tree_ensemble import NODE_WORDS, WORD_OF
from emery.codegen.expr import Expr, Index, minimum
from emery.codegen.pointer import Pointer
from emery.codegen.target import Target
from emery.plan.kernel import Kernel

_TREES_IN_STEP = 8
# The samples of a block pass through each group of trees while that is cached.
_BLOCK_SAMPLES = 64
_TYPICAL_WALK_CYCLES = 40
_COMBINE = {"SUM": (operator.add, 0), "MIN": (nan_propagating_min, math.inf), "MAX": (nan_propagating_max, -math.inf)}


@dataclass(frozen=True)
class TreeTraversal:
    """Operands: the samples, nodes, roots, votes' starts, targets and weights, and the scores."""

    dtype: np.dtype
    samples: Size
    sample_stride: Size
    trees: int
    branches: int
    targets: int
    combination: str

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [self.dtype, I32, I32, I32, I32, F64, F64])
        scores, whole = code.operands[-1], self.trees - self.trees % _TREES_IN_STEP
        for block in code.loop(code.end, code.begin):
            first = block * _BLOCK_SAMPLES
            stop = minimum(first + _BLOCK_SAMPLES, code.size(self.samples))
            for place in code.loop(stop * self.targets, first * self.targets):
                scores[place] = _COMBINE[self.combination][1]
            for tree in code.loop(whole, step=_TREES_IN_STEP):
                self._add_trees(code, tree, _TREES_IN_STEP, first, stop)
            if whole < self.trees:
                self._add_trees(code, whole, self.trees - whole, first, stop)
        cycles = _BLOCK_SAMPLES * self.trees * _TYPICAL_WALK_CYCLES
        return code.kernel("forest", dim.ceil_divide(self.samples, _BLOCK_SAMPLES), cycles)

    def _add_trees(
        self, code: KernelBuilder, tree: Index, count: int, first: Index, stop: Index
    ) -> None:
        samples, nodes, roots, starts, targets, weights, scores = code.operands
        for sample in code.loop(stop, first):
            features = samples + sample * code.size(self.sample_stride)
            places = [code.variable(roots[tree + i].to(I64)) for i in range(count)]
            with code.while_true() as levels:
                least = functools.reduce(minimum, (place.value for place in places))
                levels.break_if(least >= self.branches)
                for place in places:
                    place.value = _child(nodes + place.value * NODE_WORDS, features)
            for place in places:
                leaf = starts + (place.value - self.branches)
                for vote in code.loop(leaf[1].to(I64), leaf[0].to(I64)):
                    score = scores + (targets[vote].to(I64) + sample * self.targets)
                    score[0] = _COMBINE[self.combination][0](score[0], weights[vote])


def _child(node: Pointer, features: Pointer) -> Expr:
    x = features[node[WORD_OF["feature"]].to(I64)].to(F64)
    low, high = ((node + WORD_OF[field]).to(F64)[0] for field in ("low", "high"))
    # The child is found by arithmetic, since a branch here would be mispredicted half the time.
    inside, outside, missing = (WORD_OF[field] for field in ("inside", "outside", "missing"))
    if_inside = ((x >= low) & (x <= high)).to(I64) * (inside - outside)
    return node[if_inside + x.ne(x).to(I64) * (missing - outside) + outside].to(I64)
