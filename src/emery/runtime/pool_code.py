"""The thread pool, as generated code.

A step's units are cut into tasks, and each thread is dealt a run of neighbouring ones, so that
its data stays in its own cache. It claims them one at a time from the front of its run, and then
takes from the back of the others'. A step ends when its tasks are done, not when every thread has
arrived, so a worker that the system has put aside costs little.
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from emery.base.dtypes import F32, I32, I64
from emery.jit.code import Code, LoopExit, Routine
from emery.jit.expr import Expr, at_most, select
from emery.jit.memory import Pointer
from emery.jit.target import Target
from emery.runtime.system_code import denormals_flushed, now

ARENA_BUFFER = 1  # It starts with the threads' scratch memory.

_LINE = 16  # Words that threads write apart are this far apart, beyond any cache line.
_LEAST_TASK_CYCLES = 3000
_LEAST_SHARED_CYCLES = 14_000  # Below this, moving the data between distant cores costs more.
TASKS_PER_THREAD = 24
_SPINS_BETWEEN_YIELDS = 512
# After a step, idle workers spin for this long in all before they sleep.
_SPIN_BUDGET_NANOSECONDS = 3_000_000
_LONGEST_SPIN_NANOSECONDS = 500_000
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
    code, worker = Code(target), _worker(target)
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


class Work(NamedTuple):
    """Neighbouring units of one step."""

    kernel: Expr
    arguments: Pointer
    buffers: Pointer
    first_unit: Expr
    units: Expr
    cycles: Expr


def share(code: Code, work: Work, scratch_bytes: Expr, pool: Pointer, threads: Expr) -> None:
    """Do `work`, with the pool's help if that pays."""
    kernel, arguments, buffers, first, units, cycles = work
    is_shared = (threads > 1) & (cycles >= _LEAST_SHARED_CYCLES)
    tasks = at_most(cycles // _LEAST_TASK_CYCLES, units)
    tasks = at_most(tasks, select(is_shared, threads * TASKS_PER_THREAD, 1))
    with code.when((tasks <= 1) & (units > 0)):
        scratch = code.pointer(buffers[ARENA_BUFFER], F32)
        code.call_void(code.pointer(kernel, I64), arguments, buffers, first, first + units, scratch)
    with code.when(tasks > 1):
        pool[Word.KERNEL], pool[Word.ARGUMENTS] = kernel, arguments.address
        pool[Word.BUFFERS], pool[Word.SCRATCH_BYTES] = buffers.address, scratch_bytes
        pool[Word.FIRST_UNIT], pool[Word.UNITS], pool[Word.TASKS] = first, units, tasks
        _publish(code, pool, tasks, threads)
        code.call_void(_drain(code.target), pool, 0)
        with _spinning(code) as spins:
            spins.leave_if((pool + Word.DONE).load_atomic().eq(tasks))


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
    code, drain = Code(target), _drain(target)
    pool = code.pointer_parameter(I64)
    thread, epoch = (pool + Word.WORKERS_STARTED).add_atomic(1) + 1, pool + Word.EPOCH
    with denormals_flushed(code), code.repeat() as life:
        seen = epoch.load_atomic()
        life.leave_if((pool + Word.IS_STOPPED).load_atomic().ne(0))
        code.call_void(drain, pool, thread)
        deadline = now(code) + pool[Word.SPIN_NANOSECONDS]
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
                loop.leave_if(now(code) > deadline)
            code.call("sched_yield", returns=I32)


@contextmanager
def _locked(code: Code, pool: Pointer) -> Iterator[None]:
    code.call("pthread_mutex_lock", pool + Word.MUTEX, returns=I32)
    yield
    code.call("pthread_mutex_unlock", pool + Word.MUTEX, returns=I32)
