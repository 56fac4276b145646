"""Generated code that reads the clock, spins, and flushes denormals to zero (FTZ and DAZ)."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from emery.base import tuning
from emery.base.dtypes import I32, I64
from emery.codegen.expr import Expr
from emery.codegen.routine import LoopExit, RoutineBuilder

# MXCSR: round to nearest and mask all exceptions, with FTZ (bit 15) and DAZ (bit 6).
_X86_FLOAT_MODE = 0x1F80 | 1 << 15 | 1 << 6
_ARM_FLOAT_MODE = 1 << 24  # FPCR: the same, by its FZ bit.

_TV_SEC, _TV_NSEC = 0, 1  # The words of a `struct timespec`.


def now(code: RoutineBuilder) -> Expr:
    """Emit a read of the monotonic clock, in nanoseconds."""
    timespec = code.stack_array(I64, 2)
    code.call("clock_gettime", code.constant(time.CLOCK_MONOTONIC, I32), timespec, returns=I32)
    return timespec[_TV_SEC] * 10**9 + timespec[_TV_NSEC]


@contextmanager
def spinning(code: RoutineBuilder, until: Callable[[], Expr] | None = None) -> Iterator[LoopExit]:
    """Emit a spin loop around the block.

    Now and then it checks `until`, and yields the CPU in case the awaited thread needs this core.
    """
    spins = code.variable(0)
    with code.while_true() as loop:
        yield loop
        if code.target.architecture == "x86_64":
            code.call_void("llvm.x86.sse2.pause")
        spins.value += 1
        with code.if_((spins.value % tuning.SPINS_BETWEEN_YIELDS).eq(0)):
            if until:
                loop.break_if(until())
            code.call("sched_yield", returns=I32)


@contextmanager
def denormals_flushed(code: RoutineBuilder) -> Iterator[None]:
    """Flush denormals to zero in the block's code, and then restore the thread's mode.

    Denormals can slow arithmetic thirtyfold.
    """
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
