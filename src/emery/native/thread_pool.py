"""The thread pool, with work stealing, as generated code.

A step's units are grouped into tasks, which are partitioned into one contiguous range per thread,
so that each thread's data stays in its own cache. A step ends when its tasks are done, not at a
barrier of all threads, so a worker that the system has descheduled costs little.

    caller (thread 0):  if the step is too small to split: run it, and use no worker
                        write the step to the pool; DONE = 0; fill each thread's queue
                        EPOCH += 1, and wake any sleepers
                        drain; spin until DONE == TASKS
    worker:             until stopped: drain; spin, and then sleep, until EPOCH changes
    drain:              claim tasks by compare-and-swap, and run them: from the front of
                        the thread's own queue, and then from the back of each other queue
                        DONE += the number of tasks run
"""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from emery.base import tuning
from emery.base.dtypes import F32, I32, I64
from emery.base.target import Target
from emery.codegen.expr import Expr, minimum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import LoopExit, Routine, RoutineBuilder
from emery.executable.abi import POOL_HEADER_WORDS, POOL_THREAD_WORDS
from emery.native.system import denormals_flushed, now

# Words that different threads write are this far apart, to avoid false sharing.
_PADDED_WORDS = POOL_THREAD_WORDS
_SIGNAL_SET_WORDS = 16  # The size of a `sigset_t`.


class PoolWord(IntEnum):
    """The layout of a thread pool, in 64-bit words."""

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
    SCRATCH = 10
    DONE = _PADDED_WORDS  # Counts the finished tasks of the current step.
    BUSY = 2 * _PADDED_WORDS  # 1 while a call of the executor owns the pool.
    SLEEPERS = 2 * _PADDED_WORDS + 1
    WORKERS_STARTED = 2 * _PADDED_WORDS + 2
    IS_STOPPED = 2 * _PADDED_WORDS + 3
    MUTEX = 3 * _PADDED_WORDS
    CONDITION = 4 * _PADDED_WORDS
    # These two repeat for each thread, `_PADDED_WORDS` apart.
    QUEUES = POOL_HEADER_WORDS  # A range of tasks: the first in the low half, the end in the high.
    HANDLES = QUEUES + 1  # A worker's pthread_t, or 0 if it could not be started.


def start_routine(target: Target) -> Routine:
    """Generate `start(pool, threads)`, which starts a pool of two or more in zeroed memory."""
    code, worker = RoutineBuilder(target), _worker_routine(target)
    pool, threads = code.pointer_parameter(I64), code.integer_parameter()
    pool[PoolWord.THREADS] = threads
    spin = tuning.SPIN_BUDGET_NANOSECONDS // (threads - 1)
    pool[PoolWord.SPIN_NANOSECONDS] = minimum(spin, tuning.MAX_SPIN_NANOSECONDS)
    code.call("pthread_mutex_init", pool + PoolWord.MUTEX, 0, returns=I32)
    code.call("pthread_cond_init", pool + PoolWord.CONDITION, 0, returns=I32)
    # Workers inherit this mask, which leaves signals to the program's own threads.
    blocked, previous = (code.stack_array(I64, _SIGNAL_SET_WORDS) for _ in range(2))
    set_mask = code.constant(signal.SIG_SETMASK, I32)
    code.call("sigfillset", blocked, returns=I32)
    code.call("pthread_sigmask", set_mask, blocked, previous, returns=I32)
    for thread in code.loop(threads, 1):
        handle = pool + (thread * _PADDED_WORDS + PoolWord.HANDLES)
        failure = code.call("pthread_create", handle, 0, code.address_of(worker), pool, returns=I32)
        with code.if_(failure.ne(0)):
            handle[0] = 0  # The other threads steal its tasks.
    code.call("pthread_sigmask", set_mask, previous, blocked, returns=I32)
    return code.finish("start")


def stop_routine(target: Target) -> Routine:
    """Generate `stop(pool)`, which stops and joins the workers of an idle pool."""
    code = RoutineBuilder(target)
    pool = code.pointer_parameter(I64)
    (pool + PoolWord.IS_STOPPED).store_release(1)
    _wake(code, pool)
    for thread in code.loop(pool[PoolWord.THREADS], 1):
        handle = pool[thread * _PADDED_WORDS + PoolWord.HANDLES]
        with code.if_(handle.ne(0)):
            code.call("pthread_join", handle, 0, returns=I32)
    return code.finish("stop")


class Work(NamedTuple):
    """A contiguous range of one step's units, and its estimated cost in cycles."""

    kernel: Expr
    arguments: Pointer
    buffers: Pointer
    first_unit: Expr
    units: Expr
    cycles: Expr
    scratch: Expr  # The address of the first thread's scratch memory.
    scratch_bytes: Expr  # For each thread.


def parallel_for(code: RoutineBuilder, work: Work, pool: Pointer, threads: Expr) -> None:
    """Emit code that runs `work`: on the thread pool if it is large enough, or else inline."""
    kernel, arguments, buffers, first, units, cycles, scratch, scratch_bytes = work
    is_parallel = (threads > 1) & (cycles >= tuning.MIN_PARALLEL_CYCLES)
    tasks = minimum(cycles // tuning.MIN_TASK_CYCLES, units)
    tasks = minimum(tasks, select(is_parallel, threads * tuning.TASKS_PER_THREAD, 1))
    with code.if_((tasks <= 1) & (units > 0)):
        memory = code.pointer(scratch, F32)
        code.call_void(code.pointer(kernel, I64), arguments, buffers, first, first + units, memory)
    with code.if_(tasks > 1):
        pool[PoolWord.KERNEL], pool[PoolWord.ARGUMENTS] = kernel, arguments.address
        pool[PoolWord.BUFFERS] = buffers.address
        pool[PoolWord.SCRATCH], pool[PoolWord.SCRATCH_BYTES] = scratch, scratch_bytes
        pool[PoolWord.FIRST_UNIT], pool[PoolWord.UNITS], pool[PoolWord.TASKS] = first, units, tasks
        _publish(code, pool, tasks, threads)
        code.call_void(_drain_routine(code.target), pool, 0)
        with _spinning(code) as spins:
            spins.break_if((pool + PoolWord.DONE).load_atomic().eq(tasks))


def _publish(code: RoutineBuilder, pool: Pointer, tasks: Expr, threads: Expr) -> None:
    """Emit code that partitions the tasks among the threads' queues, and wakes the workers."""
    (pool + PoolWord.DONE).store_release(0)
    for thread in code.loop(threads):
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        (pool + (thread * _PADDED_WORDS + PoolWord.QUEUES)).store_release(end << 32 | first)
    _wake(code, pool)


def _wake(code: RoutineBuilder, pool: Pointer) -> None:
    """Emit code that advances the epoch, which spinning workers watch, and wakes the sleepers."""
    (pool + PoolWord.EPOCH).fetch_add(1)
    with code.if_((pool + PoolWord.SLEEPERS).load_atomic() > 0), _locked(code, pool):
        code.call("pthread_cond_broadcast", pool + PoolWord.CONDITION, returns=I32)


def _drain_routine(target: Target) -> Routine:
    """Generate `drain(pool, thread)`, which runs its own tasks, and then steals the rest."""
    code = RoutineBuilder(target)
    pool, thread = code.pointer_parameter(I64), code.integer_parameter()
    threads, finished = pool[PoolWord.THREADS], code.variable(0)
    for distance in code.loop(threads):
        queue = pool + ((thread + distance) % threads * _PADDED_WORDS + PoolWord.QUEUES)
        is_own = code.index(distance).eq(0)
        with code.while_true() as claims:
            state = queue.load_atomic()
            first, end = state & 0xFFFFFFFF, state >> 32
            claims.break_if(first >= end)
            # The owner claims by adding 1 to `first`, and a thief by taking 1 from `end`.
            with code.if_(queue.compare_exchange(state, state + select(is_own, 1, -(1 << 32)))):
                _run_task(code, pool, select(is_own, first, end - 1), thread)
                finished.value += 1
    with code.if_(finished.value > 0):
        (pool + PoolWord.DONE).fetch_add(finished.value)
    return code.finish("drain")


def _run_task(code: RoutineBuilder, pool: Pointer, task: Expr, thread: Expr) -> None:
    # The step is read only after the claim, since it cannot be replaced until this task is done.
    first, units, tasks = pool[PoolWord.FIRST_UNIT], pool[PoolWord.UNITS], pool[PoolWord.TASKS]
    buffers = code.pointer(pool[PoolWord.BUFFERS], I64)
    code.call_void(
        code.pointer(pool[PoolWord.KERNEL], I64),
        code.pointer(pool[PoolWord.ARGUMENTS], I64),
        buffers,
        first + units * task // tasks,
        first + units * (task + 1) // tasks,
        code.pointer(pool[PoolWord.SCRATCH] + thread * pool[PoolWord.SCRATCH_BYTES], F32),
    )


def _worker_routine(target: Target) -> Routine:
    """Generate a worker thread's main function."""
    code, drain = RoutineBuilder(target), _drain_routine(target)
    pool = code.pointer_parameter(I64)
    thread, epoch = (pool + PoolWord.WORKERS_STARTED).fetch_add(1) + 1, pool + PoolWord.EPOCH
    with denormals_flushed(code), code.while_true() as main_loop:
        seen = epoch.load_atomic()
        main_loop.break_if((pool + PoolWord.IS_STOPPED).load_atomic().ne(0))
        code.call_void(drain, pool, thread)
        deadline = now(code) + pool[PoolWord.SPIN_NANOSECONDS]
        with _spinning(code, deadline) as spins:
            spins.break_if(epoch.load_atomic().ne(seen))
        with code.if_(epoch.load_atomic().eq(seen)), _locked(code, pool):
            (pool + PoolWord.SLEEPERS).fetch_add(1)
            with code.while_true() as sleeps:
                sleeps.break_if(epoch.load_atomic().ne(seen))
                code.call(
                    "pthread_cond_wait",
                    pool + PoolWord.CONDITION,
                    pool + PoolWord.MUTEX,
                    returns=I32,
                )
            (pool + PoolWord.SLEEPERS).fetch_add(-1)
    return code.finish("worker", 0)


@contextmanager
def _spinning(code: RoutineBuilder, deadline: Expr | None = None) -> Iterator[LoopExit]:
    """Emit a spin loop around the block, which ends at `deadline` if there is one.

    It yields the CPU now and then, in case the awaited thread needs this core.
    """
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
    code.call("pthread_mutex_lock", pool + PoolWord.MUTEX, returns=I32)
    yield
    code.call("pthread_mutex_unlock", pool + PoolWord.MUTEX, returns=I32)
