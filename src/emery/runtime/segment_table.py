"""A segment's step table and buffer numbering, in terms of symbolic sizes."""

from collections.abc import Mapping

from emery.base import dim
from emery.base.dim import Size
from emery.plan.steps import Segment
from emery.plan.views import Buffer
from emery.runtime.executor_code import StepRow, TableHeader
from emery.runtime.thread_pool_code import ARENA_BUFFER

MAX_UNITS = 2**40
SCRATCH_ALIGNMENT = 128


def row_word(step: int, field: StepRow) -> int:
    """The index in the table of one field of a step's row."""
    return TableHeader.WORDS + step * StepRow.WORDS + field


class SegmentTable:
    """A segment's step table as symbolic `words`, shared by the Python runtime and exports.

    The scratch size and the kernels' addresses are left as zeros. Buffers are numbered in this
    order: the fault record, the arena, external buffers, slots, constants.
    """

    def __init__(self, segment: Segment) -> None:
        self.external = [buffer for buffer in segment.buffers if buffer.is_external]
        self.constants = [buffer for buffer in segment.buffers if buffer.is_constant]
        groups = [*([b] for b in self.external), *segment.slots, *([b] for b in self.constants)]
        self.first_slot = ARENA_BUFFER + 1 + len(self.external)
        self.first_constant = self.first_slot + len(segment.slots)
        numbers = {b: n for n, group in enumerate(groups, ARENA_BUFFER + 1) for b in group}
        self.words = _table_words(segment, numbers)
        sizes = [*self.words, *(buffer.nbytes for buffer in segment.buffers)]
        for step in segment.steps:
            sizes.append(step.kernel.scratch_bytes)
            sizes += (side for item in step.requirements for side in (item.left, item.right))
        self.symbols = sorted(dim.symbols_of(sizes))


def _table_words(segment: Segment, numbers: Mapping[Buffer, int]) -> list[Size]:
    """Lay out the header, a row for each step, and then each step's arguments.

    The words must be in the order of `TableHeader` and `StepRow`.
    """
    rows: list[Size] = [len(segment.steps), 0]
    arguments: list[Size] = []
    first_argument = TableHeader.WORDS + StepRow.WORDS * len(segment.steps)
    for step in segment.steps:
        rows += [0, first_argument + len(arguments), step.kernel.units, step.kernel.unit_cycles]
        for view in step.operands:
            arguments += [numbers[view.buffer], view.offset * view.dtype.itemsize]
        arguments += step.kernel.sizes
    return rows + arguments
