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

Finished = tuple[Formula, list[View]]
Arrange = Callable[[View], View]


@dataclass(frozen=True)
class Attention:
    """All views have the scores' batch axes, and `key` is [depth][span].

    The epilogues are those of the two products, and any between the Softmax and the second. They
    stand for the scores with the `placeholders`, for which no memory is ever set aside.
    """

    query: View
    key: View
    value: View
    scoring: Finished
    cleanups: list[Finished]
    result: Finished
    placeholders: set[Buffer]

    @classmethod
    def of(cls, builder: PlanBuilder, chain: Sequence[FusionGroup]) -> "Attention":
        first, softmax, *between, last = chain
        assert first.anchor and last.anchor
        query, key, value = map(builder.view, (*first.anchor.operands, last.anchor.operands[1]))
        batch = first.anchor.output.shape[:-2]
        query, key, value = (
            view.broadcast((*batch, *view.shape[-2:]))
            for view in (builder.contiguous_rows(query), key, value)
        )
        scoring = Epilogue(builder, first).finish()
        shares = builder.result(softmax.nodes[-1].output)
        cleanups = [Epilogue(builder, group).finish() for group in between]
        ending = Epilogue(builder, last)
        result = ending.finish(order=preferred_order(builder, ending.output))
        placeholders = {shares.buffer, *(views[-1].buffer for _, views in (scoring, *cleanups))}
        return cls(query, key, value, scoring, cleanups, result, placeholders)

    def flops(self, queries: Size) -> Size:
        return 2 * queries * self.key.shape[-1] * (self.key.shape[-2] + self.value.shape[-1])

    def on_scores(self, finished: Finished, scores: View, part_of: Arrange) -> Finished:
        """An epilogue for `scores`, which are `part_of` them all."""
        return arranged(finished, lambda v: scores if v.buffer in self.placeholders else part_of(v))

    def normalize(self, builder: PlanBuilder, scores: View, part_of: Arrange) -> None:
        rows = scores.strides[:-1]
        builder.add_kernel(
            Softmax(scores.shape, rows, rows, logarithmic=False), [scores, scores], "shares"
        )
        for cleanup in self.cleanups:
            formula, operands = self.on_scores(cleanup, scores, part_of)
            builder.add_kernel(Elementwise(scores.shape, formula), operands, "clean-up")


def arranged(finished: Finished, arrange: Arrange) -> Finished:
    views = list(map(arrange, finished[1]))
    return replace(finished[0], accesses=tuple(view.access for view in views)), views
