"""The executor: generated code that runs the steps of a step table in order.

One call does this:

    flush denormals to zero
    while steps remain:
        run the step's next slice of units (usually all of them), in parallel if that pays
        if its kernel recorded a jump: add the distance, which may be negative, to the step index
        if its kernel recorded a fault: stop, with the step's index as the result
        if the step has no units left:
            if it reported sizes: run their phase of the size program, which updates the table,
                and stop if that fails, or if a growable slot is too small
            add 1 to the step index, also after a jump
        if enough work was done since the clock was last read, and the call has run too long:
            stop, with the position to resume from as the result
    restore the denormal mode, leave the thread pool, and return the result, or else -1
"""

from enum import IntEnum

from emery.base import tuning
from emery.base.dtypes import I64
from emery.base.target import Target
from emery.codegen.expr import Expr, maximum, minimum, select
from emery.codegen.routine import Routine, RoutineBuilder
from emery.executable.abi import FAULT_BUFFER, JUMP, Fault, FaultWord, SlotWord
from emery.native.cpu_state import denormals_flushed
from emery.native.size_interpreter import evaluate_phase_routine
from emery.native.system import system_of
from emery.native.thread_pool import Caller
from emery.native.work_stealing import Work

_PAUSE_NANOSECONDS = 200_000_000  # After this long, the executor returns to let signals be handled.
_SLICE_CYCLES = 2**29  # Per thread. A longer step is run in slices.


class TableHeader(IntEnum):
    """The 64-bit words that start a step table. The rows follow, and then the steps' arguments."""

    STEP_COUNT = 0
    # The addresses of the size program that fills the table, its workspace, and the `SlotWord`s.
    PROGRAM = 1
    WORKSPACE = 2
    GROWABLE_SLOTS = 3
    FIRST_GROWABLE_BUFFER = 4
    WORDS = 5


class StepRow(IntEnum):
    """The words of one step's row in a step table."""

    KERNEL = 0  # The kernel's address.
    ARGUMENTS = 1  # The index in the table of its first argument.
    UNITS = 2
    UNIT_CYCLES = 3  # The estimated cost of one unit.
    SCRATCH_BUFFER = 4
    SCRATCH_BYTES = 5  # Per thread.
    REPORT = 6  # The index in the table of its `ReportWord`s, or 0 if it binds no symbols.
    WORDS = 7


class ReportWord(IntEnum):
    """The words of a step that binds symbols. Each reservation follows: a slot and its bytes."""

    PHASE = 0
    BUFFER = 1  # With the byte offset, where the kernel writes the symbols' values.
    OFFSET = 2
    RESERVATION_COUNT = 3
    WORDS = 4


def execute_routine(target: Target) -> Routine:
    """Generate `execute(table, buffers, pool or null, step_times or null, position)`.

    It returns -1 when all steps are done, and otherwise the position at which it stopped: at a
    fault, or periodically with no fault recorded, so that Python can handle signals. A later call
    may resume there. The first position is 0, and in general it is
    `units_done * (step_count + 1) + step`. Each step's nanoseconds are added to `step_times`.
    """
    code = RoutineBuilder(target)
    table, buffers, pool, step_times = (code.pointer_parameter(I64) for _ in range(4))
    position, step_count = code.integer_parameter(), table[TableHeader.STEP_COUNT]
    step, units_done = code.variable(position), code.variable(0)
    with code.if_(position > step_count):
        step.value, units_done.value = position % (step_count + 1), position // (step_count + 1)

    def current_position() -> Expr:
        return maximum(units_done.value, 0) * (step_count + 1) + step.value

    caller, now = Caller(code, pool), system_of(code).now
    result, fault = code.variable(-1), code.pointer(buffers[FAULT_BUFFER], I64)
    fault[FaultWord.KIND] = 0  # A call that was interrupted may have left a fault recorded.
    with denormals_flushed(code):
        # `untimed_cycles` is the estimated work since the last check for a pause.
        start_time, pause_at, untimed_cycles = code.variable(0), code.variable(0), code.variable(0)
        with code.while_true() as steps:
            steps.break_if((step.value >= step_count) | (result.value >= 0))
            with code.if_(step_times.address.ne(0)):
                start_time.value = now()
            row = table + (step.value * StepRow.WORDS + TableHeader.WORDS)
            units_left = row[StepRow.UNITS] - units_done.value
            unit_cycles = row[StepRow.UNIT_CYCLES]
            first_worker, threads = caller.share(units_left, units_left * unit_cycles)
            units = _slice_units(code, units_left, unit_cycles, threads)
            work = Work(
                kernel=row[StepRow.KERNEL],
                arguments=(table + row[StepRow.ARGUMENTS]).address,
                buffers=buffers.address,
                first_unit=units_done.value,
                units=units,
                scratch=buffers[row[StepRow.SCRATCH_BUFFER]],
                scratch_bytes=row[StepRow.SCRATCH_BYTES],
            )
            caller.run(work, units * unit_cycles, first_worker, threads)
            untimed_cycles.value += units * unit_cycles
            units_done.value += units
            is_done, report = units_done.value >= row[StepRow.UNITS], row[StepRow.REPORT]
            with code.if_(is_done & report.ne(0) & fault[FaultWord.KIND].eq(0)):
                code.call_void(_bind_routine(target), table, buffers, table + report)
            with code.if_(step_times.address.ne(0)):
                # A step can end within one tick of the clock, and 0 means that it did not run.
                step_times[step.value] += maximum(now() - start_time.value, 1)
            with code.if_(fault[FaultWord.KIND].eq(JUMP)):
                fault[FaultWord.KIND] = 0
                step.value += fault[FaultWord.FIRST]
                # A jump back forces that check, so that any loop can be interrupted.
                untimed_cycles.value += select(
                    fault[FaultWord.FIRST] < 0, tuning.MAX_UNTIMED_CYCLES, 0
                )
            result.value = select(fault[FaultWord.KIND].ne(0), current_position(), -1)
            with code.if_(is_done):
                step.value, units_done.value = step.value + 1, code.index(0)
            with code.if_((untimed_cycles.value >= tuning.MAX_UNTIMED_CYCLES) & (result.value < 0)):
                current_time = now()
                untimed_cycles.value = code.index(0)
                # The first check sets the deadline, so short calls never read the clock.
                pause_at.value = select(
                    pause_at.value > 0, pause_at.value, current_time + _PAUSE_NANOSECONDS
                )
                result.value = select(current_time > pause_at.value, current_position(), -1)
    caller.leave()
    return code.finish("execute", result.value)


def _bind_routine(target: Target) -> Routine:
    """Generate `bind(table, buffers, report)`. It can be repeated once a slot has grown."""
    code = RoutineBuilder(target)
    table, buffers, report = (code.pointer_parameter(I64) for _ in range(3))
    fault = code.pointer(buffers[FAULT_BUFFER], I64)
    program, workspace, slots = (
        code.pointer(table[word], I64)
        for word in (TableHeader.PROGRAM, TableHeader.WORKSPACE, TableHeader.GROWABLE_SLOTS)
    )
    reported = code.pointer(buffers[report[ReportWord.BUFFER]] + report[ReportWord.OFFSET], I64)
    arguments = program, workspace, report[ReportWord.PHASE], reported
    failed = code.call(evaluate_phase_routine(target), *arguments, returns=I64)
    with code.if_(failed >= 0):
        fault[FaultWord.KIND], fault[FaultWord.FIRST] = int(Fault.FAILED_PHASE), failed
        code.ret()
    for index in code.loop(report[ReportWord.RESERVATION_COUNT]):
        number, needed = (report[2 * index + ReportWord.WORDS + word] for word in range(2))
        slot = slots + number * SlotWord.WORDS
        with code.if_(needed > slot[SlotWord.CAPACITY]):
            fault[FaultWord.KIND] = int(Fault.NEEDS_MEMORY)
            fault[FaultWord.FIRST], fault[FaultWord.SECOND] = number, needed
            code.ret()
        slot[SlotWord.PEAK] = maximum(slot[SlotWord.PEAK], needed)
        buffers[table[TableHeader.FIRST_GROWABLE_BUFFER] + number] = slot[SlotWord.ADDRESS]
    return code.finish("bind")


def _slice_units(code: RoutineBuilder, units_left: Expr, unit_cycles: Expr, threads: Expr) -> Expr:
    """Emit the number of a step's units to run before the next chance to pause."""
    units = code.variable(units_left)
    with code.if_(units_left * unit_cycles > _SLICE_CYCLES * threads):
        per_thread = maximum(_SLICE_CYCLES // maximum(unit_cycles, 1), tuning.TASKS_PER_THREAD)
        units.value = minimum(units_left, per_thread * threads)
    return units.value
