"""Make, copy, reset and destroy contexts. These are generated last, when the layout is whole."""

from collections.abc import Iterable, Iterator

from emery.base.dtypes import I32, I64, U8
from emery.base.host import MAX_THREADS
from emery.codegen.constants import constant_words
from emery.codegen.expr import Expr, intrinsic, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Argument, Routine, RoutineBuilder
from emery.export.library import allocation
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import Context, ContextCode, Layout, Shared, has_workers
from emery.export.library.records import Status
from emery.runtime.thread_pool_code import pool_words, start_routine, stop_routine

_CPU_SET_WORDS = 128


def create(layout: Layout, check_cpu: Routine, load: Routine) -> Routine:
    """create(error, where to put the context, the weights or their path, their size, threads)"""
    code = FallibleBuilder(layout.target)
    result, weights = code.pointer_parameter(I64), code.pointer_parameter(U8)
    size, threads = code.integer_parameter(), code.integer_parameter()
    _clear_result(code, result)
    code.fail_if(weights.address.eq(0), Status.BAD_ARGUMENT, "the weights are null")
    limits = f"threads must be from 0 to {MAX_THREADS}, not ", threads
    code.fail_if(~threads.in_range(MAX_THREADS + 1), Status.BAD_ARGUMENT, *limits)
    code.attempt(check_cpu)
    _make(code, layout, result, _set_up(layout, load), weights, size, threads)
    return code.succeed("create")


def fork(layout: Layout) -> Routine:
    """fork(error, context, where to put the copy)"""
    code = ContextCode(layout)
    _clear_result(code, result := code.pointer_parameter(I64))
    _make(code, layout, result, _copy(layout), code.context)
    return code.succeed("fork")


def reset(layout: Layout) -> Routine:
    """reset(error, context)"""
    code = ContextCode(layout)
    code.context[Context.HAS_BEGUN] = code.context[Context.HAS_ENDED] = 0
    for place in _each(code, layout.kept_blocks):
        allocation.release(code.context + place)
    return code.succeed("reset")


def destroy(layout: Layout) -> Routine:
    """destroy(context), which may be null or half made."""
    code = RoutineBuilder(layout.target)
    context = code.pointer_parameter(I64)
    with code.if_(context.address.eq(0)):
        code.ret()
    for place in _each(code, layout.blocks):
        allocation.release(context + place)
    shared = code.pointer(context[Context.SHARED], I64)
    code.call_void("free", context)
    with (
        code.if_(shared.address.ne(0)),
        code.if_((shared + Shared.CONTEXTS).fetch_add(-1).eq(1)),
    ):
        with code.if_(has_workers(shared)):
            code.call_void(stop_routine(code.target), allocation.contents(shared + Shared.POOL))
        allocation.release(shared + Shared.POOL)
        allocation.release(shared + Shared.OWN_WEIGHTS)
        code.call_void("free", shared)
    return code.finish("destroy")


def _clear_result(code: FallibleBuilder, result: Pointer) -> None:
    code.fail_if(result.address.eq(0), Status.BAD_ARGUMENT, "the place for the context is null")
    result[0] = 0


def _zeroed_words(code: FallibleBuilder, count: int) -> Pointer:
    return allocation.zeroed(code, allocation.new_block(code), count * I64.itemsize).to(I64)


def _make(
    code: FallibleBuilder, layout: Layout, result: Pointer, fill: Routine, *arguments: Argument
) -> None:
    context = _zeroed_words(code, layout.words)
    status = code.status_of(fill, context, *arguments)
    with code.if_(status.ne(Status.OK)):
        code.call_void(destroy(layout), context)
        code.ret(status)
    result[0] = context.address


def _set_up(layout: Layout, load: Routine) -> Routine:
    code = ContextCode(layout)
    weights, size = code.pointer_parameter(U8), code.integer_parameter()
    threads, shared = code.variable(code.integer_parameter()), _zeroed_words(code, Shared.WORDS)
    code.context[Context.SHARED], shared[Shared.CONTEXTS] = shared.address, 1
    code.attempt(load, shared, weights, size)
    with code.if_(threads.value.eq(0)):
        threads.value = minimum(maximum(_allowed_cpus(code), 1), MAX_THREADS)
    shared[Shared.THREADS] = threads.value
    with code.if_(threads.value > 1):
        pool = allocation.zeroed(
            code, shared + Shared.POOL, pool_words(threads.value) * I64.itemsize
        )
        code.call_void(start_routine(code.target), pool, threads.value)
        shared[Shared.PROCESS] = code.call("getpid", returns=I32).to(I64)
    return code.succeed("set_up")


def _allowed_cpus(code: RoutineBuilder) -> Expr:
    allowed, count = code.stack_array(I64, _CPU_SET_WORDS), code.variable(0)
    allocation.clear(allowed, size := _CPU_SET_WORDS * I64.itemsize)
    code.call("sched_getaffinity", "i32 0", size, allowed, returns=I32)
    for word in code.loop(_CPU_SET_WORDS):
        count.value += intrinsic("ctpop", allowed[word])
    return count.value


def _copy(layout: Layout) -> Routine:
    code = ContextCode(layout)
    context, original = code.context, code.pointer_parameter(I64)
    allocation.move(context, original, Context.MUTEX * I64.itemsize)
    rest = layout.words - Context.WORDS
    allocation.move(context + Context.WORDS, original + Context.WORDS, rest * I64.itemsize)
    (code.shared + Shared.CONTEXTS).fetch_add(1)
    for place in _each(code, layout.blocks):
        allocation.forget(context + place)
    for place in _each(code, layout.kept_blocks):
        size = (original + place)[allocation.BYTES]
        with code.if_(size > 0):
            memory = allocation.reserve(code, context + place, size)
            allocation.move(memory, allocation.contents(original + place), size)
    return code.succeed("copy")


def _each(code: RoutineBuilder, places: Iterable[int]) -> Iterator[Expr]:
    listed = sorted(places)
    for position in code.loop(len(listed)):
        yield code.address_of(constant_words(listed))[position]
