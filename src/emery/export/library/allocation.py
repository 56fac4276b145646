"""Memory that the library owns. A block is two words, its address and its size; both start as 0."""

import functools

from emery.base import tuning
from emery.base.dtypes import I32, I64, U8
from emery.codegen.expr import Index, maximum, select
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine, RoutineBuilder
from emery.codegen.target import Target
from emery.export.library.errors import FallibleBuilder
from emery.export.library.records import Status
from emery.runtime.memory import ALIGNMENT, HUGE_PAGE

ADDRESS, BYTES, BLOCK_WORDS = 0, 1, 2

# Linux's numbers, on both architectures.
_SC_PAGESIZE, _SC_PHYS_PAGES, _MADV_HUGEPAGE = 30, 85, 14


def contents(block: Pointer) -> Pointer:
    return block.code.pointer(block[ADDRESS], U8)


def new_block(code: RoutineBuilder) -> Pointer:
    """On the stack."""
    forget(block := code.stack_array(I64, BLOCK_WORDS))
    return block


def forget(block: Pointer) -> None:
    block[ADDRESS] = block[BYTES] = 0


def release(block: Pointer) -> None:
    block.code.call_void("free", contents(block))
    forget(block)


def swap(first: Pointer, second: Pointer) -> None:
    for word in range(BLOCK_WORDS):
        first[word], second[word] = second[word], first[word]


def reserve(code: FallibleBuilder, block: Pointer, size: Index) -> Pointer:
    """At least `size` bytes, whose contents are arbitrary."""
    code.attempt(_reserve(code.target), block, size)
    return contents(block)


def zeroed(code: FallibleBuilder, block: Pointer, size: Index) -> Pointer:
    clear(memory := reserve(code, block, size), size)
    return memory


def clear(memory: Pointer, size: Index) -> None:
    memory.code.call_void("memset", memory, "i32 0", size)


def move(destination: Pointer, source: Pointer, size: Index) -> None:
    destination.code.call_void("memmove", destination, source, size)


@functools.cache
def _reserve(target: Target) -> Routine:
    code = FallibleBuilder(target)
    block, size = code.pointer_parameter(I64), maximum(code.integer_parameter(), 1)
    held = block[BYTES]
    with code.if_(
        (held >= size)
        & ((held <= tuning.ALWAYS_KEPT_BYTES) | (held // tuning.MAX_SPARE_FACTOR <= size))
    ):
        code.ret(int(Status.OK))
    # A system that overcommits would grant any size, and end the process when it is used.
    pages, page = (
        code.call("sysconf", f"i32 {n}", returns=I64) for n in (_SC_PHYS_PAGES, _SC_PAGESIZE)
    )
    code.fail_if(
        (pages > 0) & (size > pages * page),
        Status.OUT_OF_MEMORY,
        *("these sizes need ", size, " bytes of memory, but the machine has ", pages * page),
    )
    release(block)
    is_huge, place = size >= HUGE_PAGE, code.stack_array(I64, 1)
    alignment = select(is_huge, HUGE_PAGE, 2 * ALIGNMENT)
    code.fail_if(
        code.call("posix_memalign", place, alignment, size, returns=I32).ne(0),
        Status.OUT_OF_MEMORY,
        *("the system cannot provide ", size, " bytes of memory"),
    )
    block[ADDRESS], block[BYTES] = place[0], size
    with code.if_(is_huge):
        code.call("madvise", contents(block), size, f"i32 {_MADV_HUGEPAGE}", returns=I32)
    return code.succeed("reserve")
