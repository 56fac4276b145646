"""The executor, as generated code that walks a table of steps."""

from emery.base import tuning
from emery.base.dtypes import I64
from emery.codegen.expr import Expr, maximum, minimum, select
from emery.codegen.routine import Routine, RoutineBuilder
from emery.codegen.target import Target
from emery.plan.kernel import FAULT_BUFFER, JUMP
from emery.runtime.system_code import denormals_flushed, now
from emery.runtime.thread_pool_code import Word, Work, share

# A table is a header and then a row for each step. Arguments are found by index into the table.
TABLE_HEADER = ("step count", "scratch bytes for each thread")
STEP_ROW = ("kernel address", "index of its arguments", "units", "cycles for each unit")

_LONGEST_RUN = 200_000_000  # Nanoseconds, after which the caller may see to signals.
_UNTIMED_CYCLES = 2**20  # The clock is read only after this much work, or a jump back.
_SLICE_CYCLES = 2**29  # For each thread. A longer step is done in slices.


def execute_routine(target: Target) -> Routine:
    """execute(table, buffers, pool or 0, clock or 0, position) gives -1 when all is done.

    Otherwise it gives the step that failed or, with no fault recorded, the position to go on from:
    it comes back now and then, so that Python can see to signals. The first position is 0.
    With `clock`, it adds there each step's nanoseconds.
    """
    code = RoutineBuilder(target)
    table, buffers, pool, clock = (code.pointer_parameter(I64) for _ in range(4))
    position, step_count = code.integer_parameter(), table[0]
    step, done = code.variable(position), code.variable(0)  # `done` counts that step's units.
    with code.if_(position > step_count):
        step.value, done.value = position % (step_count + 1), position // (step_count + 1)
    # A pool serves one call at a time. Other callers work alone, which keeps the cores as busy.
    threads = code.variable(1)
    with code.if_(pool.address.ne(0)), code.if_((pool + Word.BUSY).compare_exchange(0, 1)):
        threads.value = pool[Word.THREADS]
    stopped, fault = code.variable(-1), code.pointer(buffers[FAULT_BUFFER], I64)
    fault[0] = 0  # A call that was interrupted may have left one.
    with denormals_flushed(code):
        began, pause_at, untimed = code.variable(0), code.variable(0), code.variable(0)
        with code.while_true() as steps:
            steps.break_if((step.value >= step_count) | (stopped.value >= 0))
            with code.if_(clock.address.ne(0)):
                began.value = now(code)
            row = table + (step.value * len(STEP_ROW) + len(TABLE_HEADER))
            units = _slice(code, row[2] - done.value, row[3], threads.value)
            work = Work(row[0], table + row[1], buffers, done.value, units, units * row[3])
            share(code, work, table[1], pool, threads.value)
            with code.if_(clock.address.ne(0)):
                clock[step.value] += now(code) - began.value
            untimed.value += work.cycles
            done.value += units
            with code.if_(fault[0].eq(JUMP)):
                fault[0] = 0
                step.value += fault[1]
                untimed.value += select(fault[1] < 0, _UNTIMED_CYCLES, 0)
            stopped.value = select(fault[0].ne(0), step.value, -1)
            with code.if_(done.value >= row[2]):
                step.value, done.value = step.value + 1, code.index(0)
            with code.if_((untimed.value >= _UNTIMED_CYCLES) & (stopped.value < 0)):
                moment, untimed.value = now(code), code.index(0)
                pause_at.value = select(pause_at.value > 0, pause_at.value, moment + _LONGEST_RUN)
                following = done.value * (step_count + 1) + step.value
                stopped.value = select(moment > pause_at.value, following, -1)
    with code.if_(threads.value > 1):
        (pool + Word.BUSY).store_release(0)
    return code.finish("execute", stopped.value)


def _slice(code: RoutineBuilder, units_left: Expr, unit_cycles: Expr, threads: Expr) -> Expr:
    units = code.variable(units_left)
    with code.if_(units_left * unit_cycles > _SLICE_CYCLES * threads):
        each = maximum(_SLICE_CYCLES // maximum(unit_cycles, 1), tuning.TASKS_PER_THREAD)
        units.value = minimum(units_left, each * threads)
    return units.value
