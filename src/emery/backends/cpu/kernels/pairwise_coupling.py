"""The kernel that turns an SVM's one-vs-one probabilities into class probabilities.

It minimizes pᵀQp, for p that sums to 1, by updating one class at a time:

    for sample:                                 # one unit
        build Q from the pairs
        until Qp is nearly the same for every class:
            for class: step its probability, and renormalize
"""

from dataclasses import dataclass

from emery.backends.cpu.kernels.builder import KernelBuilder
from emery.base.dim import Size
from emery.base.dtypes import F64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, intrinsic, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.plan.kernel import Kernel

_TYPICAL_CYCLES_PER_ENTRY = 40


@dataclass(frozen=True)
class PairwiseCoupling:
    """The kernel of CoupleProbabilities. Operands: the pairs' probabilities, and the classes'."""

    samples: Size
    classes: int
    min_probability: float
    tolerance: float
    max_iterations: int

    def generate(self, target: Target) -> Kernel:
        code = KernelBuilder(target, [F64, F64])
        pairwise, results = code.operands
        classes = self.classes
        cost = code.scratch.to(F64)
        gradient = cost + classes**2
        for sample in code.loop(code.end, code.begin):
            self._build_cost(code, pairwise + sample * (classes * (classes - 1) // 2), cost)
            probabilities, iterations = results + sample * classes, code.variable(0)
            for i in code.loop(classes):
                probabilities[i] = 1 / classes
            with code.while_true() as solving:
                objective, error = self._evaluate(code, cost, probabilities, gradient)
                # A NaN ends the loop too.
                solving.break_if(~(error >= self.tolerance / classes))
                self._sweep(code, cost, probabilities, gradient, objective)
                iterations.value += 1
                solving.break_if(iterations.value >= self.max_iterations)
        cycles, scratch_words = _TYPICAL_CYCLES_PER_ENTRY * classes**2, classes * (classes + 1)
        return code.kernel("pairwise_coupling", self.samples, cycles, scratch_words * F64.itemsize)

    def _build_cost(self, code: KernelBuilder, pairs: Pointer, cost: Pointer) -> None:
        classes, pair = self.classes, code.variable(0)
        for i in code.loop(classes):
            cost[i * (classes + 1)] = 0
        for i in code.loop(classes):
            for j in code.loop(classes, i + 1):
                wins = maximum(pairs[pair.value], self.min_probability)
                wins = minimum(wins, 1 - self.min_probability)
                losses = 1 - wins
                cost[i * classes + j] = cost[j * classes + i] = -wins * losses
                cost[i * (classes + 1)] += losses * losses
                cost[j * (classes + 1)] += wins * wins
                pair.value += 1

    def _evaluate(
        self, code: KernelBuilder, cost: Pointer, probabilities: Pointer, gradient: Pointer
    ) -> tuple[Expr, Expr]:
        """Set the gradient to Qp. Return pᵀQp, and how far from that the gradient is at most."""
        for i in code.loop(self.classes):
            gradient[i] = _dot(code, cost + i * self.classes, probabilities, self.classes)
        objective = _dot(code, probabilities, gradient, self.classes)
        error = code.variable(code.constant(0, F64))
        for i in code.loop(self.classes):
            error.value = maximum(intrinsic("fabs", gradient[i] - objective), error.value)
        return objective, error.value

    def _sweep(
        self,
        code: KernelBuilder,
        cost: Pointer,
        probabilities: Pointer,
        gradient: Pointer,
        initial_objective: Expr,
    ) -> None:
        """Step each class in turn, and keep the gradient and the objective up to date."""
        objective = code.variable(initial_objective)
        for i in code.loop(self.classes):
            row = cost + i * self.classes
            step = (objective.value - gradient[i]) / row[i]
            scale = 1 / (step + 1)
            probabilities[i] += step
            growth = step * (step * row[i] + 2 * gradient[i])
            objective.value = (objective.value + growth) * scale * scale
            for j in code.loop(self.classes):
                gradient[j] = (gradient[j] + step * row[j]) * scale
                probabilities[j] *= scale


def _dot(code: KernelBuilder, a: Pointer, b: Pointer, length: Index) -> Expr:
    total = code.variable(code.constant(0, F64))
    for i in code.loop(length):
        total.value += a[i] * b[i]
    return total.value
