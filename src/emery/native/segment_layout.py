"""The size program of a segment, which lays out its arena and fills its step table."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from emery.base.dim import Size
from emery.base.guards import Requirement
from emery.executable.abi import ALIGNMENT, ARENA_BUFFER, FIRST_EXTERNAL_BUFFER
from emery.executable.programs import LIMIT, LayoutArgument, SegmentData
from emery.native.executor import StepRow, TableHeader
from emery.native.size_programs import ENTRY, SizeProgramBuilder, Value, program_of_checks
from emery.plan.kernel import THREADS_SYMBOL
from emery.plan.steps import NativeStep, Segment
from emery.plan.views import Buffer, View

MAX_UNITS = 2**40
SCRATCH_ALIGNMENT = 128


def lay_out_segment(
    segment: Segment,
    values: Mapping[Buffer, int],
    constants: Mapping[Buffer, int],
    new: Sequence[Buffer],
    requirements: Sequence[Requirement],
    sources: Mapping[str, str],
) -> SegmentData:
    """Describe a segment as data, given the numbers of its program's values and constants.

    `new` are the external buffers that do not exist yet when it runs. `requirements` are on the
    symbols that its steps bind, and `sources` says which step binds each.
    """
    steps, layout = segment.steps, _Layout(segment)
    sizes, slot_of = layout.sizes, layout.growable_slot_of
    sizes.require(requirements, sources)
    created, grown = ([b for b in new if (b in slot_of) == wanted] for wanted in (False, True))
    scratch, slot_bytes = layout.scratch_bytes * layout.threads, layout.slot_bytes()
    *offsets, arena_bytes = itertools.accumulate(
        (size.round_up(ALIGNMENT) for size in slot_bytes), initial=scratch
    )
    total = sum((sizes.largest([buffer.nbytes]) for buffer in created), arena_bytes)
    sections = [
        [arena_bytes, total.checked(), *layout.shapes(created), scratch, *slot_bytes],
        layout.shapes(grown),
        list(map(sizes.symbol, segment.new_symbols)),
        layout.buffer_addresses(offsets),
        layout.step_table(),
    ]
    grown_at, symbols_at, buffers_at, table_at, _ = itertools.accumulate(map(len, sections))
    return SegmentData(
        steps=[[step.name, list(step.nodes)] for step in steps],
        layout=layout.builder.finish(itertools.chain(*sections)),
        grown_at=grown_at,
        symbols_at=symbols_at,
        buffers_at=buffers_at,
        table_at=table_at,
        kernels=list(layout.kernel_addresses),
        constants=[constants[buffer] for buffer in layout.constants],
        externals=[values[buffer] for buffer in layout.externals],
        created=[[values[buffer], buffer.dtype, len(buffer.shape)] for buffer in created],
        grown=[[values[b], b.dtype, len(b.shape), slot_of[b]] for b in grown],
        new_symbols=list(segment.new_symbols),
        shares_symbols=bool(segment.new_symbols),
        updated=[values[buffer] for buffer in layout.externals if buffer.is_updated_in_place],
        slot_count=len(segment.slots),
        growable_slot_count=layout.growable_slot_count,
        checks={
            number: program_of_checks(step.requirements, {})
            for number, step in enumerate(steps)
            if step.requirements
        },
    )


class _Layout:
    """Builds the parts of a segment's size program.

    The executor's buffers are, in order: the fault record, the arena, the external buffers, the
    arena's slots, the constants and the growable slots. The last of those is the scratch memory of
    the steps whose need for it depends on data.

    Values of different phases are combined only as a step's own sizes combine them, since a phase
    in a branch may never run.
    """

    def __init__(self, segment: Segment) -> None:
        self._segment, steps, buffers = segment, segment.steps, segment.buffers
        growable = segment.growable_slots
        self.growable_slot_of = {b: number for number, slot in enumerate(growable) for b in slot}
        self.growable_slot_count = len(growable) + bool(segment.new_symbols)
        self.externals = [b for b in buffers if b.is_external and b not in self.growable_slot_of]
        self.constants = [buffer for buffer in buffers if buffer.is_constant]
        fixed = [*([b] for b in self.externals), *segment.slots, *([b] for b in self.constants)]
        groups = enumerate([*fixed, *growable], FIRST_EXTERNAL_BUFFER)
        self._numbers = {buffer: number for number, group in groups for buffer in group}
        self._first_growable = FIRST_EXTERNAL_BUFFER + len(fixed)

        kernels = list(dict.fromkeys(step.kernel.routine.symbol for step in steps))
        self.builder = SizeProgramBuilder(LayoutArgument.COUNT + len(kernels) + len(self.constants))
        self._arguments = self.builder.arguments
        self.threads = self._arguments[LayoutArgument.THREADS]
        self.sizes = self.builder.sizes.with_symbols({THREADS_SYMBOL: self.threads})
        addresses = self._arguments[LayoutArgument.COUNT :]
        self.kernel_addresses = dict(zip(kernels, addresses, strict=False))
        self._constant_addresses = addresses[len(kernels) :]
        # Steps that bind the same symbols, as the ends of two branches do, share a phase.
        reports = dict.fromkeys(step.binds for step in steps if step.binds)
        self._phases = {symbols: self.builder.add_phase(symbols) for symbols in reports}

        too_much_work = f"these sizes give a step more than {MAX_UNITS:,} units of work"
        for most_units in self._largest_by_phase(step.kernel.units for step in steps).values():
            self.sizes.fail_if(most_units > MAX_UNITS, LIMIT, [too_much_work])
        scratch = self._largest_by_phase([0, *(step.kernel.scratch_bytes for step in steps)])
        self._scratch = {phase: size.round_up(SCRATCH_ALIGNMENT) for phase, size in scratch.items()}
        self.scratch_bytes = self._scratch[ENTRY]  # For each thread, in the arena.

    def slot_bytes(self) -> list[Value]:
        return [self.sizes.largest(b.nbytes for b in slot) for slot in self._segment.slots]

    def shapes(self, buffers: Iterable[Buffer]) -> list[Value]:
        return [self.sizes(size) for buffer in buffers for size in buffer.shape]

    def buffer_addresses(self, slot_offsets: Sequence[Value]) -> list[Value]:
        """The caller fills in those of external buffers, and the executor the growable slots'."""
        arena, unknown = self._arguments[LayoutArgument.ARENA], self.sizes(0)
        return [
            *(self._arguments[LayoutArgument.FAULT_RECORD], arena),
            *[unknown] * len(self.externals),
            *(arena + offset for offset in slot_offsets),
            *self._constant_addresses,
            *[unknown] * self.growable_slot_count,
        ]

    def step_table(self) -> list[Value]:
        """Lay out the header, a row for each step, and then each step's arguments and report.

        The words must be in the order of `TableHeader`, `StepRow` and `ReportWord`. They wrap to 64
        bits, since a stride that is never taken may be of any size.
        """
        sizes, steps, reservations = self.sizes, self._segment.steps, self._reservations()
        addresses = self._arguments[LayoutArgument.PROGRAM : LayoutArgument.COUNT]
        rows = [sizes(len(steps)), *addresses, sizes(self._first_growable)]
        rest: list[Value] = []
        rest_at = TableHeader.WORDS + StepRow.WORDS * len(steps)
        for step in steps:
            kernel, arguments_at, report_at = step.kernel, rest_at + len(rest), 0
            rest += (word for view in step.operands for word in self._address(view))
            rest += map(sizes, kernel.sizes)
            if step.binds:
                phase, report_at = self._phases[step.binds], rest_at + len(rest)
                rest += sizes(phase), *self._address(step.operands[-1])
                rest += sizes(len(reservations[phase])), *itertools.chain(*reservations[phase])
            # A step with requirements only reports a fault, so it has a unit only if one is broken.
            units = sizes(kernel.units).max(*map(sizes.violation, step.requirements))
            rows += self.kernel_addresses[kernel.routine.symbol], sizes(arguments_at), units
            rows += sizes(kernel.unit_cycles), *self._scratch_of(step), sizes(report_at)
        return rows + rest

    def _address(self, view: View) -> tuple[Value, Value]:
        return self.sizes(self._numbers[view.buffer]), self.sizes(view.offset * view.dtype.itemsize)

    def _scratch_of(self, step: NativeStep) -> tuple[Value, Value]:
        """The buffer that has a step's scratch memory, and the bytes of each thread's part."""
        phase = self.sizes(step.kernel.scratch_bytes).phase
        last = self._first_growable + self.growable_slot_count - 1
        return self.sizes(ARENA_BUFFER if phase == ENTRY else last), self._scratch[phase]

    def _reservations(self) -> dict[int, list[tuple[Value, Value]]]:
        """For each phase, the growable slots that it makes room in, with the bytes of each."""
        reservations = defaultdict(list)
        for number, slot in enumerate(self._segment.growable_slots):
            needs: dict[int, list[Size]] = defaultdict(list)
            for buffer in slot:
                own = max(value.phase for value in self.shapes([buffer]))
                for size in (buffer.nbytes, *buffer.extents):
                    phase = self.sizes(size).phase
                    needs[own if phase == ENTRY else phase].append(size)
            for phase, listed in needs.items():
                needed = self.sizes.largest(listed).checked()
                reservations[phase].append((self.sizes(number), needed))
        for phase, scratch in self._scratch.items():
            if phase != ENTRY:
                needed = (scratch * self.threads).checked()
                reservations[phase].append((self.sizes(self.growable_slot_count - 1), needed))
        return reservations

    def _largest_by_phase(self, sizes: Iterable[Size]) -> dict[int, Value]:
        by_phase = defaultdict(list)
        for size in dict.fromkeys(sizes):
            by_phase[ENTRY if isinstance(size, int) else self.sizes(size).phase].append(size)
        return {phase: self.sizes.largest(listed) for phase, listed in by_phase.items()}
