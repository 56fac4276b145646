"""The operands and epilogues of one attention, which prefill and decode both use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.normalize import Softmax
from emery.backends.cpu.lowering.matmul import preferred_order
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base.dim import Size
from emery.passes.fusion import FusionGroup
from emery.plan.views import Buffer, View

FormulaWithOperands = tuple[Formula, list[View]]
ViewTransform = Callable[[View], View]


@dataclass(frozen=True)
class Attention:
    """The views and fused formulas of one attention.

    All views have the scores' batch axes, and `key` is transposed: [head size][position].

    `score_epilogue` and `output_epilogue` follow the two MatMuls, and `post_softmax` is any formula
    between the Softmax and the second. They refer to the full score matrix through `placeholders`,
    buffers that are never allocated.
    """

    query: View
    key: View
    value: View
    score_epilogue: FormulaWithOperands
    post_softmax: list[FormulaWithOperands]
    output_epilogue: FormulaWithOperands
    placeholders: set[Buffer]

    @classmethod
    def from_groups(cls, builder: PlanBuilder, chain: Sequence[FusionGroup]) -> "Attention":
        first, softmax, *between, last = chain
        assert first.anchor and last.anchor
        query, key, value = map(builder.view, (*first.anchor.operands, last.anchor.operands[1]))
        batch = first.anchor.output.shape[:-2]
        query, key, value = (
            view.broadcast((*batch, *view.shape[-2:]))
            for view in (builder.contiguous_rows(query), key, value)
        )
        score_epilogue = Epilogue(builder, first).build()
        probabilities = builder.allocate(softmax.nodes[-1].output)
        post_softmax = [Epilogue(builder, group).build() for group in between]
        last_epilogue = Epilogue(builder, last)
        result = last_epilogue.build(order=preferred_order(builder, last_epilogue.output))
        placeholders = {
            probabilities.buffer,
            *(views[-1].buffer for _, views in (score_epilogue, *post_softmax)),
        }
        return cls(query, key, value, score_epilogue, post_softmax, result, placeholders)

    def flops(self, queries: Size) -> Size:
        return 2 * queries * self.key.shape[-1] * (self.key.shape[-2] + self.value.shape[-1])

    def redirect_to_scores(
        self, epilogue: FormulaWithOperands, scores: View, slice_queries: ViewTransform
    ) -> FormulaWithOperands:
        """Point an epilogue at a slice of the scores, and slice its other operands to match."""
        return map_operands(
            epilogue, lambda v: scores if v.buffer in self.placeholders else slice_queries(v)
        )

    def on_scores_in_registers(self, epilogue: FormulaWithOperands) -> FormulaWithOperands:
        """Make an epilogue read the scores as its `Leaf.RESULT`, and drop their placeholders."""
        formula, operands = epilogue
        kept = [i for i, view in enumerate(operands) if view.buffer not in self.placeholders]

        def redirect(item: Instruction) -> Instruction:
            if item.kind is not Leaf.OPERAND:
                return item
            if item.payload in kept:
                return item._replace(payload=kept.index(item.payload))
            return Instruction(Leaf.RESULT, item.dtype)

        views = [operands[index] for index in kept]
        instructions = tuple(map(redirect, formula.instructions))
        return Formula(instructions, tuple(view.access for view in views)), views

    def add_softmax(self, builder: PlanBuilder, scores: View, slice_queries: ViewTransform) -> None:
        """Add the steps that turn scores into attention probabilities, in place."""
        rows = scores.strides[:-1]
        builder.add_kernel(
            Softmax(scores.dtype, scores.shape, rows, rows, is_log=False),
            [scores, scores],
            "softmax",
        )
        for epilogue in self.post_softmax:
            formula, operands = self.redirect_to_scores(epilogue, scores, slice_queries)
            builder.add_kernel(Elementwise(scores.shape, formula), operands, "post-softmax")


def map_operands(epilogue: FormulaWithOperands, transform: ViewTransform) -> FormulaWithOperands:
    """Transform each operand of a formula, and update the formula's strides to match."""
    formula, operands = epilogue
    views = list(map(transform, operands))
    return replace(formula, accesses=tuple(view.access for view in views)), views
