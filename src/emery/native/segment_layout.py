"""The size program of a segment, which lays out its arena and fills its step table."""

import itertools
from collections.abc import Mapping, Sequence

from emery.executable.abi import ALIGNMENT, FIRST_EXTERNAL_BUFFER
from emery.executable.programs import FIRST_ADDRESS_ARGUMENT, LIMIT, SegmentData
from emery.native.executor import StepRow, TableHeader
from emery.native.size_programs import Scope, SizeProgramBuilder, Value, program_of_checks
from emery.plan.steps import NativeStep, Segment
from emery.plan.views import Buffer

MAX_UNITS = 2**40
SCRATCH_ALIGNMENT = 128


def lay_out_segment(
    segment: Segment,
    values: Mapping[Buffer, int],
    constants: Mapping[Buffer, int],
    created: Sequence[Buffer],
) -> SegmentData:
    """Describe a segment as data, given the numbers of its program's values and constants.

    `created` are the external buffers that do not exist yet when it runs. The executor's buffers
    are, in order: the fault record, the arena, the external buffers, the slots and the constants.
    """
    steps, slots, buffers = segment.steps, segment.slots, segment.buffers
    externals = [buffer for buffer in buffers if buffer.is_external]
    own_constants = [buffer for buffer in buffers if buffer.is_constant]
    kernels = list(dict.fromkeys(step.kernel.routine.symbol for step in steps))
    builder = SizeProgramBuilder(FIRST_ADDRESS_ARGUMENT + len(kernels) + len(own_constants))
    sizes, (threads, arena, fault_record, *addresses) = builder.sizes, builder.arguments

    too_much_work = f"these sizes give a step more than {MAX_UNITS:,} units of work"
    most_units = sizes.largest(step.kernel.units for step in steps)
    sizes.fail_if(most_units > MAX_UNITS, LIMIT, [too_much_work])
    scratch = sizes.largest(step.kernel.scratch_bytes for step in steps).round_up(SCRATCH_ALIGNMENT)
    slot_bytes = [sizes.largest(buffer.nbytes for buffer in slot) for slot in slots]
    *offsets, arena_bytes = itertools.accumulate(
        (size.round_up(ALIGNMENT) for size in slot_bytes), initial=scratch * threads
    )
    total = sum((sizes.largest([buffer.nbytes]) for buffer in created), arena_bytes)
    results = [arena_bytes, total.checked()]
    results += (sizes(size) for buffer in created for size in buffer.shape)
    results += scratch * threads, *slot_bytes

    buffers_at = len(results)
    results += fault_record, arena, *[sizes(0)] * len(externals)
    results += *(arena + offset for offset in offsets), *addresses[len(kernels) :]
    groups = [*([b] for b in externals), *slots, *([b] for b in own_constants)]
    numbers = {b: n for n, group in enumerate(groups, FIRST_EXTERNAL_BUFFER) for b in group}
    table = _step_table(sizes, steps, scratch, numbers, dict(zip(kernels, addresses, strict=False)))
    return SegmentData(
        steps=[[step.name, list(step.nodes)] for step in steps],
        layout=builder.finish(results + table),
        buffers_at=buffers_at,
        table_at=len(results),
        kernels=kernels,
        constants=[constants[buffer] for buffer in own_constants],
        externals=[values[buffer] for buffer in externals],
        created=[[values[buffer], buffer.dtype, len(buffer.shape)] for buffer in created],
        updated=[values[buffer] for buffer in externals if buffer.is_updated_in_place],
        slot_count=len(slots),
        checks={
            number: program_of_checks(step.requirements, {})
            for number, step in enumerate(steps)
            if step.requirements
        },
    )


def _step_table(
    sizes: Scope,
    steps: Sequence[NativeStep],
    scratch: Value,
    buffer_numbers: Mapping[Buffer, int],
    kernel_addresses: Mapping[str, Value],
) -> list[Value]:
    """Lay out the header, a row for each step, and then each step's arguments.

    The words must be in the order of `TableHeader` and `StepRow`. They wrap to 64 bits, since a
    stride that is never taken may be of any size.
    """
    rows = [sizes(len(steps)), scratch]
    arguments: list[Value] = []
    first_argument = TableHeader.WORDS + StepRow.WORDS * len(steps)
    for step in steps:
        kernel = step.kernel
        # A step with requirements only reports a fault, so it has a unit only if one is broken.
        units = sizes(kernel.units).max(*map(sizes.violation, step.requirements))
        address = kernel_addresses[kernel.routine.symbol]
        rows += address, sizes(first_argument + len(arguments)), units, sizes(kernel.unit_cycles)
        for view in step.operands:
            arguments += (
                sizes(buffer_numbers[view.buffer]),
                sizes(view.offset * view.dtype.itemsize),
            )
        arguments += map(sizes, kernel.sizes)
    return rows + arguments
