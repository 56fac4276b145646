"""Horizontal fusion: merge the products of one input with constant weights into one step.

These are attention's Q, K and V, and a gated MLP's gate and up. Their steps are merged and not
their weights, so each keeps its own epilogue and weight format, and loading copies nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from emery.backends.cpu.kernels.alternatives import Switched
from emery.backends.cpu.kernels.gemm import Gemm
from emery.backends.cpu.kernels.gemv_parts import GemvParts, SumParts
from emery.backends.cpu.kernels.merged import Merged
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim, tuning
from emery.ir.graph import Node, Value
from emery.ops.low_precision import MATMULS
from emery.passes.fusion import FusionGroup
from emery.plan.steps import NativeStep, NumpyStep

Chain = list[FusionGroup]  # The groups that are lowered together: one, or an attention's.

_STAGES = (GemvParts, SumParts, Gemm)  # The kernels of a product, in their order.


def group_siblings(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    """Yield the chains in a valid order, each in a list of its own, but siblings in one list."""
    position = 0
    while position < len(chains):
        before, siblings, after = _find_siblings(chains, position)
        yield from (*([chain] for chain in before), siblings, *([chain] for chain in after))
        position += len(before) + len(siblings) + len(after)


def _find_siblings(chains: Sequence[Chain], start: int) -> tuple[list[Chain], ...]:
    """Sort the chains from `start` to its last sibling into those before, with and after it.

    The search covers only the next few products, so that no result is computed long before its use.
    """
    before, siblings, after = list[Chain](), [chains[start]], list[Chain]()
    if (shared := _input_of_product(chains[start])) is None:
        return before, siblings, after
    results, later_results = set(_nodes(chains[start])[-1].outputs), set[Value]()
    counts, products = (0, 0), 1
    for position in range(start + 1, len(chains)):
        nodes = _nodes(chain := chains[position])
        operands = [value for node in nodes for value in node.operands]
        is_late = not later_results.isdisjoint(operands)
        products += sum(node.op.name in MATMULS for node in nodes)
        if products > tuning.MAX_MERGED_PRODUCTS or any(n.new_symbols or n.bodies for n in nodes):
            break
        if _input_of_product(chain) is shared and not is_late:
            siblings.append(chain)
            results.update(nodes[-1].outputs)
            counts = len(before), len(after)
        elif is_late or not results.isdisjoint(operands) or not all(n.op.is_pure for n in nodes):
            after.append(chain)
            later_results.update(nodes[-1].outputs)
        else:
            before.append(chain)
    return before[: counts[0]], siblings, after[: counts[1]]


def _nodes(chain: Chain) -> list[Node]:
    return [node for group in chain for node in group.nodes]


def _input_of_product(chain: Chain) -> Value | None:
    anchor = chain[0].anchor
    if len(chain) > 1 or not anchor or anchor.op.name not in MATMULS:
        return None
    return anchor.operands[0] if anchor.operands[1].array is not None else None


def merge_steps(builder: PlanBuilder, products: Sequence[Sequence[NativeStep | NumpyStep]]) -> None:
    """Replace the plan's last steps, which are those of sibling products, by merged ones.

    Steps that prepare A come first. A product may read an earlier one's result in its epilogue, as
    up reads gate. Both must then be cut into the same units, or else nothing is merged.
    """
    preparations: list[NativeStep | NumpyStep] = []
    staged: list[list[NativeStep]] = []
    for steps in products:
        own = [s for s in steps if isinstance(s, NativeStep) and _stage(builder, s) in _STAGES]
        if not own or own != steps[-len(own) :]:
            return
        preparations += steps[: -len(own)]
        staged.append(own)
    results = [steps[-1].operands[-1] for steps in staged]
    buffers = {view.buffer for view in results}
    reads = [view for steps in staged for view in steps[-1].operands[:-1] if view.buffer in buffers]
    if any(not buffers.isdisjoint(step.buffers) for step in preparations):
        return
    if reads and not (set(reads) <= set(results) and _have_same_units(builder, staged)):
        return
    builder.steps[-sum(map(len, products)) :] = preparations
    for stage in _STAGES:
        if steps := [step for own in staged for step in own if _stage(builder, step) is stage]:
            builder.steps.append(_merged(builder, steps, is_chained=bool(reads)))


def _stage(builder: PlanBuilder, step: NativeStep) -> type:
    spec = builder.specs[step]
    return type(spec.spec if isinstance(spec, Switched) else spec)


def _have_same_units(builder: PlanBuilder, products: Sequence[Sequence[NativeStep]]) -> bool:
    """Whether the kernels differ only in their epilogues, so that a unit is the same elements."""

    def without_epilogue(spec: Any) -> Any:
        if isinstance(spec, Switched):
            return replace(spec, spec=without_epilogue(spec.spec))
        return replace(spec, epilogue=None) if hasattr(spec, "epilogue") else spec

    first, *others = (
        [(without_epilogue(builder.specs[step]), step.kernel.units) for step in steps]
        for steps in products
    )
    return all(other == first for other in others)


def _merged(builder: PlanBuilder, steps: Sequence[NativeStep], is_chained: bool) -> NativeStep:
    if len(steps) == 1:
        return steps[0]
    operators, _, suffixes = zip(*(step.name.partition(" ") for step in steps), strict=True)
    return NativeStep(
        " ".join(filter(None, ("+".join(operators), *dict.fromkeys(suffixes)))),
        tuple(dict.fromkeys(origin for step in steps for origin in step.nodes)),
        builder.kernels.kernel(Merged(tuple(step.kernel for step in steps), is_chained)),
        [view for step in steps for view in step.operands],
        dim.total(step.flops for step in steps),
    )
