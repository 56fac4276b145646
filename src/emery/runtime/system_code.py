"""Generated code for a thread's clock and floating-point mode."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from emery.base.dtypes import I32, I64
from emery.codegen.expr import Expr
from emery.codegen.routine import RoutineBuilder

# Round to nearest, trap on nothing, and treat denormal numbers as zero.
_X86_FLOAT_MODE = 0x1F80 | 1 << 15 | 1 << 6
_ARM_FLOAT_MODE = 1 << 24


def now(code: RoutineBuilder) -> Expr:
    """In nanoseconds."""
    moment = code.stack_array(I64, 2)
    code.call("clock_gettime", code.constant(time.CLOCK_MONOTONIC, I32), moment, returns=I32)
    return moment[0] * 10**9 + moment[1]


@contextmanager
def denormals_flushed(code: RoutineBuilder) -> Iterator[None]:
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
