"""The memory that the NumPy steps of a decomposed node need together.

The first of them checks it, so that a node that is too large is refused before any of its work.
"""

import itertools
from collections.abc import Iterable, Iterator

from emery.base.dim import Size
from emery.ir.operator import Trait
from emery.plan.steps import NumpyStep, Stage


def working_sets(stages: Iterable[Stage]) -> dict[NumpyStep, list[Size]]:
    """Map the first of each node's consecutive NumPy steps to the bytes that are live at each."""
    sizes = {}
    for origins, run in itertools.groupby(stages, _origins_if_sizes_are_known):
        steps = [step for step in run if isinstance(step, NumpyStep)]
        if origins and len(steps) > 1:
            sizes[steps[0]] = list(_live_bytes(steps))
    return sizes


def _origins_if_sizes_are_known(stage: Stage) -> tuple[str, ...]:
    return stage.nodes if isinstance(stage, NumpyStep) and not stage.new_symbols else ()


def _live_bytes(steps: list[NumpyStep]) -> Iterator[Size]:
    """Count only the memory that the steps themselves are sure to allocate."""
    last_use = {buffer: step for step in steps for buffer in step.buffers}
    live: dict[object, Size] = {}
    total: Size = 0
    for step in steps:
        for buffer in step.outputs:
            if not buffer.is_boxed and Trait.VIEW not in step.op.traits:
                live[buffer] = buffer.nbytes
                total += live[buffer]
        yield total
        total -= sum(live.pop(buffer, 0) for buffer in step.buffers if last_use[buffer] is step)
