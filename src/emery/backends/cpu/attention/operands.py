"""What one attention reads and writes, for either way of computing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from emery.backends.cpu.epilogue import Epilogue
from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula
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
    """All views have the scores' batch axes, and `key` is [depth][span].

    The epilogues are those of the two products, and any between the Softmax and the second. They
    stand for the scores with the `placeholders`, for which no memory is ever set aside.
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
        scoring = Epilogue(builder, first).build()
        shares = builder.allocate(softmax.nodes[-1].output)
        cleanups = [Epilogue(builder, group).build() for group in between]
        ending = Epilogue(builder, last)
        result = ending.build(order=preferred_order(builder, ending.output))
        placeholders = {shares.buffer, *(views[-1].buffer for _, views in (scoring, *cleanups))}
        return cls(query, key, value, scoring, cleanups, result, placeholders)

    def flops(self, queries: Size) -> Size:
        return 2 * queries * self.key.shape[-1] * (self.key.shape[-2] + self.value.shape[-1])

    def redirect_to_scores(self, finished: FormulaWithOperands, scores: View, part_of: ViewTransform) -> FormulaWithOperands:
        """An epilogue for `scores`, which are `part_of` them all."""
        return map_operands(finished, lambda v: scores if v.buffer in self.placeholders else part_of(v))

    def add_softmax(self, builder: PlanBuilder, scores: View, part_of: ViewTransform) -> None:
        rows = scores.strides[:-1]
        builder.add_kernel(
            Softmax(scores.shape, rows, rows, is_log=False), [scores, scores], "shares"
        )
        for cleanup in self.post_softmax:
            formula, operands = self.redirect_to_scores(cleanup, scores, part_of)
            builder.add_kernel(Elementwise(scores.shape, formula), operands, "clean-up")


def map_operands(finished: FormulaWithOperands, arrange: ViewTransform) -> FormulaWithOperands:
    views = list(map(arrange, finished[1]))
    return replace(finished[0], accesses=tuple(view.access for view in views)), views
