"""The executor and its worker threads, as generated code.

A step's units are cut into tasks, and each thread is dealt a run of neighbouring ones, so that
its data stays in its own cache. It claims them one at a time from the front of its run, and then
takes from the back of the others'. A step ends when its tasks are done, not when every thread has
arrived, so a worker that the system has put aside costs little.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from emery.base.dtypes import F32, I32, I64
from emery.jit.code import Code, LoopExit, Routine
from emery.jit.expr import Expr, at_most, select
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.kernels.convention import FAULT_BUFFER, Fault

# A table is a header and then a row for each step. Arguments are found by index into the table.
TABLE_HEADER = ("step count", "scratch bytes for each thread")
STEP_ROW = ("kernel address", "index of its arguments", "units", "cycles for each unit")
ARENA_BUFFER = 1  # It starts with the threads' scratch memory.

_LINE = 16  # Words that threads write apart are this far apart, beyond any cache line.
_LEAST_TASK_CYCLES = 3000
_LEAST_SHARED_CYCLES = 14_000  # Below this, moving the data between distant cores costs more.
_TASKS_PER_THREAD = 24
_LONGEST_RUN = 50_000_000  # Nanoseconds of a loop.
_SPINS_BETWEEN_YIELDS = 512
# After a step, idle workers spin for this long in all before they sleep.
_SPIN_BUDGET_NANOSECONDS = 3_000_000
_LONGEST_SPIN_NANOSECONDS = 500_000
_SIGNAL_SET_WORDS = 16
# Round to nearest, trap on nothing, and treat denormal numbers as zero.
_X86_FLOAT_MODE = 0x1F80 | 1 << 15 | 1 << 6
_ARM_FLOAT_MODE = 1 << 24


class Word(IntEnum):
    """The layout of a pool, in 64-bit words."""

    EPOCH = 0  # Counts the steps published, so that workers notice a new one.
    KERNEL = 1
    ARGUMENTS = 2
    BUFFERS = 3
    UNITS = 4
    TASKS = 5
    SCRATCH_BYTES = 6
    THREADS = 7
    SPIN_NANOSECONDS = 8
    DONE = _LINE
    BUSY = 2 * _LINE
    SLEEPERS = 2 * _LINE + 1
    WORKERS_STARTED = 2 * _LINE + 2
    IS_STOPPED = 2 * _LINE + 3
    MUTEX = 3 * _LINE
    CONDITION = 4 * _LINE
    RUNS = 5 * _LINE  # For each thread: its next task in the low half, and its end in the high.
    HANDLES = RUNS + 1  # For each worker that could be started.


def pool_words(threads: Any) -> Any:
    return threads * _LINE + Word.RUNS


class ExecutorRoutines(NamedTuple):
    """execute(table, buffers, pool or 0, clock or 0, first step) gives -1 when all is done.

    Otherwise it gives the step that failed or, with no fault recorded, the one to go on from: a
    long loop comes back now and then, so that Python can see to signals.
    With `clock`, it adds there each step's nanoseconds.
    start(pool, threads) makes a pool of two threads or more, in zeroed words.
    """

    execute: Routine
    start: Routine


def executor_routines(target: Target) -> ExecutorRoutines:
    drain = _drain(target)
    return ExecutorRoutines(_execute(target, drain), _start(target, _worker(target, drain)))


def _start(target: Target, worker: Routine) -> Routine:
    code = Code(target)
    pool, threads = code.pointer_parameter(I64), code.integer_parameter()
    pool[Word.THREADS] = threads
    spin = _SPIN_BUDGET_NANOSECONDS // (threads - 1)
    pool[Word.SPIN_NANOSECONDS] = at_most(spin, _LONGEST_SPIN_NANOSECONDS)
    code.call("pthread_mutex_init", pool + Word.MUTEX, 0, returns=I32)
    code.call("pthread_cond_init", pool + Word.CONDITION, 0, returns=I32)
    # Workers inherit this mask, which leaves signals to the program's own threads.
    blocked, usual = (code.stack_array(I64, _SIGNAL_SET_WORDS) for _ in range(2))
    replace = code.constant(signal.SIG_SETMASK, I32)
    code.call("sigfillset", blocked, returns=I32)
    code.call("pthread_sigmask", replace, blocked, usual, returns=I32)
    for thread in code.loop(threads, 1):
        handle = pool + (thread * _LINE + Word.HANDLES)
        failure = code.call("pthread_create", handle, 0, code.refer(worker), pool, returns=I32)
        with code.when(failure.ne(0)):
            handle[0] = 0  # The others take its tasks.
    code.call("pthread_sigmask", replace, usual, blocked, returns=I32)
    return code.finish("start")


def stop_routine(target: Target) -> Routine:
    """stop(pool) ends the workers of a pool that is idle, and waits for them."""
    code = Code(target)
    pool = code.pointer_parameter(I64)
    (pool + Word.IS_STOPPED).store_release(1)
    _wake(code, pool)
    for thread in code.loop(pool[Word.THREADS], 1):
        handle = pool[thread * _LINE + Word.HANDLES]
        with code.when(handle.ne(0)):
            code.call("pthread_join", handle, 0, returns=I32)
    return code.finish("stop")


def _execute(target: Target, drain: Routine) -> Routine:
    code = Code(target)
    table, buffers, pool, clock = (code.pointer_parameter(I64) for _ in range(4))
    step = code.variable(code.integer_parameter())
    # A pool serves one call at a time. Other callers work alone, which keeps the cores as busy.
    threads = code.variable(1)
    with code.when(pool.address.ne(0)), code.when((pool + Word.BUSY).swap_if(0, 1)):
        threads.value = pool[Word.THREADS]
    failed, fault = code.variable(-1), code.pointer(buffers[FAULT_BUFFER], I64)
    with _denormals_flushed(code):
        began, pause_at = code.variable(0), code.variable(0)
        with code.repeat() as steps:
            steps.leave_if((step.value >= table[0]) | (failed.value >= 0))
            with code.when(clock.address.ne(0)):
                began.value = _now(code)
            row = table + (step.value * len(STEP_ROW) + len(TABLE_HEADER))
            kernel, arguments, units = row[0], table + row[1], row[2]
            tasks = at_most(units * row[3] // _LEAST_TASK_CYCLES, units)
            is_shared = (threads.value > 1) & (units * row[3] >= _LEAST_SHARED_CYCLES)
            tasks = at_most(tasks, select(is_shared, threads.value * _TASKS_PER_THREAD, 1))
            with code.when((tasks <= 1) & (units > 0)):
                scratch = code.pointer(buffers[ARENA_BUFFER], F32)
                code.call_void(code.pointer(kernel, I64), arguments, buffers, 0, units, scratch)
            with code.when(tasks > 1):
                pool[Word.KERNEL], pool[Word.ARGUMENTS] = kernel, arguments.address
                pool[Word.BUFFERS], pool[Word.SCRATCH_BYTES] = buffers.address, table[1]
                pool[Word.UNITS], pool[Word.TASKS] = units, tasks
                _publish(code, pool, tasks, threads.value)
                code.call_void(drain, pool, 0)
                with _spinning(code) as spins:
                    spins.leave_if((pool + Word.DONE).load_atomic().eq(tasks))
            with code.when(clock.address.ne(0)):
                clock[step.value] += _now(code) - began.value
            failed.value = select(fault[0].ne(0), step.value, -1)
            with code.when(fault[0].eq(int(Fault.JUMP))):
                fault[0], failed.value = 0, code.index(-1)
                step.value += fault[1]
                with code.when(fault[1] < 0):
                    now = _now(code)
                    pause_at.value = select(pause_at.value > 0, pause_at.value, now + _LONGEST_RUN)
                    failed.value = select(now > pause_at.value, step.value + 1, -1)
            step.value += 1
    with code.when(threads.value > 1):
        (pool + Word.BUSY).store_release(0)
    return code.finish("execute", failed.value)


def _publish(code: Code, pool: Pointer, tasks: Expr, threads: Expr) -> None:
    (pool + Word.DONE).store_release(0)
    for thread in code.loop(threads):
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        (pool + (thread * _LINE + Word.RUNS)).store_release(end << 32 | first)
    _wake(code, pool)


def _wake(code: Code, pool: Pointer) -> None:
    (pool + Word.EPOCH).add_atomic(1)
    with code.when((pool + Word.SLEEPERS).load_atomic() > 0), _locked(code, pool):
        code.call("pthread_cond_broadcast", pool + Word.CONDITION, returns=I32)


def _drain(target: Target) -> Routine:
    """drain(pool, thread): run tasks until none is left to claim."""
    code = Code(target)
    pool, thread = code.pointer_parameter(I64), code.integer_parameter()
    threads, finished = pool[Word.THREADS], code.variable(0)
    for distance in code.loop(threads):
        run = pool + ((thread + distance) % threads * _LINE + Word.RUNS)
        is_own = code.index(distance).eq(0)
        with code.repeat() as claims:
            state = run.load_atomic()
            first, end = state & 0xFFFFFFFF, state >> 32
            claims.leave_if(first >= end)
            with code.when(run.swap_if(state, state + select(is_own, 1, -(1 << 32)))):
                _run_task(code, pool, select(is_own, first, end - 1), thread)
                finished.value += 1
    with code.when(finished.value > 0):
        (pool + Word.DONE).add_atomic(finished.value)
    return code.finish("drain")


def _run_task(code: Code, pool: Pointer, task: Expr, thread: Expr) -> None:
    # The step is read only after the claim: until its task is done, it cannot be replaced.
    units, tasks = pool[Word.UNITS], pool[Word.TASKS]
    buffers = code.pointer(pool[Word.BUFFERS], I64)
    code.call_void(
        code.pointer(pool[Word.KERNEL], I64),
        code.pointer(pool[Word.ARGUMENTS], I64),
        buffers,
        units * task // tasks,
        units * (task + 1) // tasks,
        code.pointer(buffers[ARENA_BUFFER] + thread * pool[Word.SCRATCH_BYTES], F32),
    )


def _worker(target: Target, drain: Routine) -> Routine:
    code = Code(target)
    pool = code.pointer_parameter(I64)
    thread, epoch = (pool + Word.WORKERS_STARTED).add_atomic(1) + 1, pool + Word.EPOCH
    with _denormals_flushed(code), code.repeat() as life:
        seen = epoch.load_atomic()
        life.leave_if((pool + Word.IS_STOPPED).load_atomic().ne(0))
        code.call_void(drain, pool, thread)
        deadline = _now(code) + pool[Word.SPIN_NANOSECONDS]
        with _spinning(code, deadline) as spins:
            spins.leave_if(epoch.load_atomic().ne(seen))
        with code.when(epoch.load_atomic().eq(seen)), _locked(code, pool):
            (pool + Word.SLEEPERS).add_atomic(1)
            with code.repeat() as sleeps:
                sleeps.leave_if(epoch.load_atomic().ne(seen))
                code.call(
                    "pthread_cond_wait", pool + Word.CONDITION, pool + Word.MUTEX, returns=I32
                )
            (pool + Word.SLEEPERS).add_atomic(-1)
    return code.finish("worker", 0)


@contextmanager
def _spinning(code: Code, deadline: Expr | None = None) -> Iterator[LoopExit]:
    """Repeat the block, now and then giving way, in case the awaited thread needs this core."""
    spins = code.variable(0)
    with code.repeat() as loop:
        yield loop
        if code.target.architecture == "x86_64":
            code.call_void("llvm.x86.sse2.pause")
        spins.value += 1
        with code.when((spins.value % _SPINS_BETWEEN_YIELDS).eq(0)):
            if deadline is not None:
                loop.leave_if(_now(code) > deadline)
            code.call("sched_yield", returns=I32)


@contextmanager
def _locked(code: Code, pool: Pointer) -> Iterator[None]:
    code.call("pthread_mutex_lock", pool + Word.MUTEX, returns=I32)
    yield
    code.call("pthread_mutex_unlock", pool + Word.MUTEX, returns=I32)


def _now(code: Code) -> Expr:
    moment = code.stack_array(I64, 2)
    code.call("clock_gettime", code.constant(time.CLOCK_MONOTONIC, I32), moment, returns=I32)
    return moment[0] * 10**9 + moment[1]


@contextmanager
def _denormals_flushed(code: Code) -> Iterator[None]:
    """Denormal numbers can slow arithmetic thirtyfold. The caller's own mode is put back."""
    architecture = code.target.architecture
    if architecture == "x86_64":
        saved, flushing = code.stack_array(I32, 1), code.stack_array(I32, 1)
        code.call_void("llvm.x86.sse.stmxcsr", saved)
        flushing[0] = _X86_FLOAT_MODE
        code.call_void("llvm.x86.sse.ldmxcsr", flushing)
        yield
        code.call_void("llvm.x86.sse.ldmxcsr", saved)
    elif architecture == "aarch64":
        mode = code.call("llvm.aarch64.get.fpcr", returns=I64)
        code.call_void("llvm.aarch64.set.fpcr", _ARM_FLOAT_MODE)
        yield
        code.call_void("llvm.aarch64.set.fpcr", mode)
    else:
        yield
