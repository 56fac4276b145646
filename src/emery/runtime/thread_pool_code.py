"""The thread pool, as generated code.

A step's units are cut into tasks, and each thread is dealt a run of neighboring ones, so that
its data stays in its own cache. It claims them one at a time from the front of its run, and then
takes from the back of the others'. A step ends when its tasks are done, not when every thread has
arrived, so a worker that the system has put aside costs little.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from emery.base import tuning
from emery.base.dtypes import F32, I32, I64
from emery.codegen.expr import Expr, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import LoopExit, Routine, RoutineBuilder
from emery.codegen.target import Target
from emery.runtime.system_code import denormals_flushed, now

ARENA_BUFFER = 1  # It starts with the threads' scratch memory.

_LINE = 16  # Words that threads write apart are this far apart, beyond any cache line.
_SIGNAL_SET_WORDS = 16


class Word(IntEnum):
    """The layout of a pool, in 64-bit words."""

    EPOCH = 0  # Counts the steps published, so that workers notice a new one.
    KERNEL = 1
    ARGUMENTS = 2
    BUFFERS = 3
    UNITS = 4
    TASKS = 5
    SCRATCH_BYTES = 6
    FIRST_UNIT = 7
    THREADS = 8
    SPIN_NANOSECONDS = 9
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


def start_routine(target: Target) -> Routine:
    """start(pool, threads) makes a pool of two threads or more, in zeroed words."""
    code, worker = RoutineBuilder(target), _worker(target)
    pool, threads = code.pointer_parameter(I64), code.integer_parameter()
    pool[Word.THREADS] = threads
    spin = tuning.SPIN_BUDGET_NANOSECONDS // (threads - 1)
    pool[Word.SPIN_NANOSECONDS] = minimum(spin, tuning.MAX_SPIN_NANOSECONDS)
    code.call("pthread_mutex_init", pool + Word.MUTEX, 0, returns=I32)
    code.call("pthread_cond_init", pool + Word.CONDITION, 0, returns=I32)
    # Workers inherit this mask, which leaves signals to the program's own threads.
    blocked, usual = (code.stack_array(I64, _SIGNAL_SET_WORDS) for _ in range(2))
    replace = code.constant(signal.SIG_SETMASK, I32)
    code.call("sigfillset", blocked, returns=I32)
    code.call("pthread_sigmask", replace, blocked, usual, returns=I32)
    for thread in code.loop(threads, 1):
        handle = pool + (thread * _LINE + Word.HANDLES)
        failure = code.call("pthread_create", handle, 0, code.address_of(worker), pool, returns=I32)
        with code.if_(failure.ne(0)):
            handle[0] = 0  # The others take its tasks.
    code.call("pthread_sigmask", replace, usual, blocked, returns=I32)
    return code.finish("start")


def stop_routine(target: Target) -> Routine:
    """stop(pool) ends the workers of a pool that is idle, and waits for them."""
    code = RoutineBuilder(target)
    pool = code.pointer_parameter(I64)
    (pool + Word.IS_STOPPED).store_release(1)
    _wake(code, pool)
    for thread in code.loop(pool[Word.THREADS], 1):
        handle = pool[thread * _LINE + Word.HANDLES]
        with code.if_(handle.ne(0)):
            code.call("pthread_join", handle, 0, returns=I32)
    return code.finish("stop")


class Work(NamedTuple):
    """Neighboring units of one step."""

    kernel: Expr
    arguments: Pointer
    buffers: Pointer
    first_unit: Expr
    units: Expr
    cycles: Expr


def share(
    code: RoutineBuilder, work: Work, scratch_bytes: Expr, pool: Pointer, threads: Expr
) -> None:
    """Do `work`, with the pool's help if that pays."""
    kernel, arguments, buffers, first, units, cycles = work
    is_shared = (threads > 1) & (cycles >= tuning.MIN_PARALLEL_CYCLES)
    tasks = minimum(cycles // tuning.MIN_TASK_CYCLES, units)
    tasks = minimum(tasks, select(is_shared, threads * tuning.TASKS_PER_THREAD, 1))
    with code.if_((tasks <= 1) & (units > 0)):
        scratch = code.pointer(buffers[ARENA_BUFFER], F32)
        code.call_void(code.pointer(kernel, I64), arguments, buffers, first, first + units, scratch)
    with code.if_(tasks > 1):
        pool[Word.KERNEL], pool[Word.ARGUMENTS] = kernel, arguments.address
        pool[Word.BUFFERS], pool[Word.SCRATCH_BYTES] = buffers.address, scratch_bytes
        pool[Word.FIRST_UNIT], pool[Word.UNITS], pool[Word.TASKS] = first, units, tasks
        _publish(code, pool, tasks, threads)
        code.call_void(_drain(code.target), pool, 0)
        with _spinning(code) as spins:
            spins.break_if((pool + Word.DONE).load_atomic().eq(tasks))


def _publish(code: RoutineBuilder, pool: Pointer, tasks: Expr, threads: Expr) -> None:
    (pool + Word.DONE).store_release(0)
    for thread in code.loop(threads):
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        (pool + (thread * _LINE + Word.RUNS)).store_release(end << 32 | first)
    _wake(code, pool)


def _wake(code: RoutineBuilder, pool: Pointer) -> None:
    (pool + Word.EPOCH).fetch_add(1)
    with code.if_((pool + Word.SLEEPERS).load_atomic() > 0), _locked(code, pool):
        code.call("pthread_cond_broadcast", pool + Word.CONDITION, returns=I32)


def _drain(target: Target) -> Routine:
    """drain(pool, thread): run tasks until none is left to claim."""
    code = RoutineBuilder(target)
    pool, thread = code.pointer_parameter(I64), code.integer_parameter()
    threads, finished = pool[Word.THREADS], code.variable(0)
    for distance in code.loop(threads):
        run = pool + ((thread + distance) % threads * _LINE + Word.RUNS)
        is_own = code.index(distance).eq(0)
        with code.while_true() as claims:
            state = run.load_atomic()
            first, end = state & 0xFFFFFFFF, state >> 32
            claims.break_if(first >= end)
            with code.if_(run.compare_exchange(state, state + select(is_own, 1, -(1 << 32)))):
                _run_task(code, pool, select(is_own, first, end - 1), thread)
                finished.value += 1
    with code.if_(finished.value > 0):
        (pool + Word.DONE).fetch_add(finished.value)
    return code.finish("drain")


def _run_task(code: RoutineBuilder, pool: Pointer, task: Expr, thread: Expr) -> None:
    # The step is read only after the claim: until its task is done, it cannot be replaced.
    first, units, tasks = pool[Word.FIRST_UNIT], pool[Word.UNITS], pool[Word.TASKS]
    buffers = code.pointer(pool[Word.BUFFERS], I64)
    code.call_void(
        code.pointer(pool[Word.KERNEL], I64),
        code.pointer(pool[Word.ARGUMENTS], I64),
        buffers,
        first + units * task // tasks,
        first + units * (task + 1) // tasks,
        code.pointer(buffers[ARENA_BUFFER] + thread * pool[Word.SCRATCH_BYTES], F32),
    )


def _worker(target: Target) -> Routine:
    code, drain = RoutineBuilder(target), _drain(target)
    pool = code.pointer_parameter(I64)
    thread, epoch = (pool + Word.WORKERS_STARTED).fetch_add(1) + 1, pool + Word.EPOCH
    with denormals_flushed(code), code.while_true() as life:
        seen = epoch.load_atomic()
        life.break_if((pool + Word.IS_STOPPED).load_atomic().ne(0))
        code.call_void(drain, pool, thread)
        deadline = now(code) + pool[Word.SPIN_NANOSECONDS]
        with _spinning(code, deadline) as spins:
            spins.break_if(epoch.load_atomic().ne(seen))
        with code.if_(epoch.load_atomic().eq(seen)), _locked(code, pool):
            (pool + Word.SLEEPERS).fetch_add(1)
            with code.while_true() as sleeps:
                sleeps.break_if(epoch.load_atomic().ne(seen))
                code.call(
                    "pthread_cond_wait", pool + Word.CONDITION, pool + Word.MUTEX, returns=I32
                )
            (pool + Word.SLEEPERS).fetch_add(-1)
    return code.finish("worker", 0)


@contextmanager
def _spinning(code: RoutineBuilder, deadline: Expr | None = None) -> Iterator[LoopExit]:
    """Repeat the block, now and then giving way, in case the awaited thread needs this core."""
    spins = code.variable(0)
    with code.while_true() as loop:
        yield loop
        if code.target.architecture == "x86_64":
            code.call_void("llvm.x86.sse2.pause")
        spins.value += 1
        with code.if_((spins.value % tuning.SPINS_BETWEEN_YIELDS).eq(0)):
            if deadline is not None:
                loop.break_if(now(code) > deadline)
            code.call("sched_yield", returns=I32)


@contextmanager
def _locked(code: RoutineBuilder, pool: Pointer) -> Iterator[None]:
    code.call("pthread_mutex_lock", pool + Word.MUTEX, returns=I32)
    yield
    code.call("pthread_mutex_unlock", pool + Word.MUTEX, returns=I32)
