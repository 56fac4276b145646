"""Heap memory that the library owns.

An allocation is two words, its address and its size in bytes. Both are 0 while it is empty.
"""

import functools

from emery.base import tuning
from emery.base.dtypes import I32, I64, U8
from emery.base.host import HUGE_PAGE_BYTES
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine, RoutineBuilder
from emery.export.library.c_structs import Status
from emery.export.library.errors import FallibleBuilder
from emery.native.segment_layout import SCRATCH_ALIGNMENT

ADDRESS, BYTES, ALLOCATION_WORDS = 0, 1, 2

# Linux's numbers, on both architectures.
_SC_PAGESIZE, _SC_PHYS_PAGES, _MADV_HUGEPAGE = 30, 85, 14


def contents(allocation: Pointer) -> Pointer:
    """The memory of an allocation."""
    return allocation.code.pointer(allocation[ADDRESS], U8)


def on_stack(code: RoutineBuilder) -> Pointer:
    """Make an empty allocation, whose two words are on the stack."""
    forget(allocation := code.stack_array(I64, ALLOCATION_WORDS))
    return allocation


def forget(allocation: Pointer) -> None:
    """Mark an allocation as empty without freeing its memory."""
    allocation[ADDRESS] = allocation[BYTES] = 0


def release(allocation: Pointer) -> None:
    allocation.code.call_void("free", contents(allocation))
    forget(allocation)


def swap(first: Pointer, second: Pointer) -> None:
    for word in range(ALLOCATION_WORDS):
        first[word], second[word] = second[word], first[word]


def reserve(code: FallibleBuilder, allocation: Pointer, size: Index) -> Pointer:
    """Return at least `size` bytes of an allocation, with arbitrary contents. It may reallocate."""
    code.call_checked(_reserve_routine(code.target), allocation, size)
    return contents(allocation)


def reserve_zeroed(code: FallibleBuilder, allocation: Pointer, size: Index) -> Pointer:
    """Like `reserve`, but the bytes are set to zero."""
    clear(memory := reserve(code, allocation, size), size)
    return memory


def clear(memory: Pointer, size: Index) -> None:
    memory.code.call_void("memset", memory, "i32 0", size)


def move(destination: Pointer, source: Pointer, size: Index) -> None:
    destination.code.call_void("memmove", destination, source, size)


def check_fits(code: FallibleBuilder, size: Expr) -> None:
    """Emit the check that the machine has so much memory.

    A system that overcommits would grant any size, and kill the process when it is used.
    """
    pages, page = (
        code.call("sysconf", f"i32 {n}", returns=I64) for n in (_SC_PHYS_PAGES, _SC_PAGESIZE)
    )
    code.fail_if(
        (pages > 0) & (size > pages * page),
        Status.OUT_OF_MEMORY,
        *("these sizes need ", size, " bytes of memory, but the machine has ", pages * page),
    )


@functools.cache
def _reserve_routine(target: Target) -> Routine:
    """Generate `reserve(error, allocation, size)`, which reuses memory of about that size."""
    code = FallibleBuilder(target)
    allocation, size = code.pointer_parameter(I64), maximum(code.integer_parameter(), 1)
    capacity = allocation[BYTES]
    with code.if_(
        (capacity >= size)
        & ((capacity <= tuning.ALWAYS_KEPT_BYTES) | (capacity // tuning.MAX_SPARE_FACTOR <= size))
    ):
        code.ret(int(Status.OK))
    check_fits(code, size)
    release(allocation)
    is_huge, address = size >= HUGE_PAGE_BYTES, code.stack_array(I64, 1)
    alignment = select(is_huge, HUGE_PAGE_BYTES, SCRATCH_ALIGNMENT)
    code.fail_if(
        code.call("posix_memalign", address, alignment, size, returns=I32).ne(0),
        Status.OUT_OF_MEMORY,
        *("the system cannot provide ", size, " bytes of memory"),
    )
    allocation[ADDRESS], allocation[BYTES] = address[0], size
    with code.if_(is_huge):
        code.call("madvise", contents(allocation), size, f"i32 {_MADV_HUGEPAGE}", returns=I32)
    return code.finish_ok("reserve")
