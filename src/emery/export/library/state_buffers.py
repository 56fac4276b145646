"""Generate code that grows KV caches and slides streams' history buffers.

Their contents are only moved, never changed, so a call that fails later loses nothing.
"""

import functools

from emery.base import dim, tuning
from emery.base.dim import Shape
from emery.base.dtypes import I64
from emery.base.target import Target
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.export.library import allocation
from emery.export.library.c_structs import Status
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextBuilder
from emery.export.library.sizes import Symbols, evaluate
from emery.passes.attention.kv_cache import KVCache


def state_allocation(code: ContextBuilder, name: str) -> Pointer:
    """The context's allocation for the value of a state input."""
    return code.allocation(("state", name), is_persistent=True)


def reserve_kv_cache(
    code: ContextBuilder,
    buffer: Pointer,
    stored_capacity: Pointer,
    cache: KVCache,
    past_shape: Shape,
    itemsize: int,
    symbols: Symbols,
) -> Expr:
    """Emit code that sizes a KV cache for this call, and return its capacity.

    `stored_capacity` points to the context's word that keeps it between calls.
    """
    # The cache is seen as [rows, positions, bytes].
    rows, filled = dim.product(past_shape[: cache.axis]), past_shape[cache.axis]
    position_bytes = dim.product(past_shape[cache.axis + 1 :]) * itemsize
    # This is evaluated only to check that the new size cannot overflow.
    max_bytes = rows * position_bytes * (2 * cache.length + tuning.MIN_KV_CACHE_CAPACITY)
    *sizes, _ = evaluate(code, symbols, [rows, position_bytes, filled, cache.length, max_bytes])
    code.call_checked(_grow_routine(code.target), buffer, stored_capacity, *sizes)
    return stored_capacity[0]


def reserve_history(
    code: FallibleBuilder,
    buffer: Pointer,
    start: Pointer,
    frame_bytes: Index,
    held: Index,
    needed: Index,
) -> Pointer:
    """Emit code that returns a window of `needed` frames, starting with the `held` past ones.

    `start` points to the context's word that keeps the window's position between calls.
    """
    code.call_checked(_slide_routine(code.target), buffer, start, frame_bytes, held, needed)
    return allocation.contents(buffer) + start[0] * frame_bytes


@functools.cache
def _grow_routine(target: Target) -> Routine:
    """Generate the routine that moves a KV cache's rows to a buffer of the capacity it needs."""
    code = FallibleBuilder(target)
    buffer, stored_capacity = code.pointer_parameter(I64), code.pointer_parameter(I64)
    rows, position_bytes, filled, needed = (code.integer_parameter() for _ in range(4))
    capacity = code.variable(tuning.MIN_KV_CACHE_CAPACITY)
    with code.while_true() as doubling:
        doubling.break_if(capacity.value > needed)
        capacity.value *= 2
    with code.if_(capacity.value.ne(stored_capacity[0])):
        replacement, old = allocation.on_stack(code), allocation.contents(buffer)
        new = allocation.reserve_zeroed(code, replacement, rows * capacity.value * position_bytes)
        with code.if_(filled * position_bytes > 0):
            for row in code.loop(rows):
                destination = new + row * capacity.value * position_bytes
                source = old + row * stored_capacity[0] * position_bytes
                allocation.move(destination, source, filled * position_bytes)
        allocation.swap(buffer, replacement)
        allocation.release(replacement)
        stored_capacity[0] = capacity.value
    return code.finish_ok("grow")


@functools.cache
def _slide_routine(target: Target) -> Routine:
    """Generate the routine that moves the past frames to the start if the window does not fit."""
    code = FallibleBuilder(target)
    buffer, start = code.pointer_parameter(I64), code.pointer_parameter(I64)
    frame_bytes, held, needed = (code.integer_parameter() for _ in range(3))
    capacity = buffer[allocation.BYTES] // maximum(frame_bytes, 1)
    is_small_enough = (
        capacity <= needed * tuning.MAX_HISTORY_CAPACITY_FACTOR + tuning.ALWAYS_KEPT_FRAMES
    )
    with code.if_(frame_bytes.eq(0) | (is_small_enough & (start[0] + needed <= capacity))):
        code.ret(int(Status.OK))
    history = allocation.contents(buffer) + start[0] * frame_bytes
    history_bytes = minimum(held, maximum(capacity - start[0], 0)) * frame_bytes
    is_reused = is_small_enough & (needed <= start[0]) & (start[0] <= capacity)
    with code.if_(is_reused):
        allocation.move(allocation.contents(buffer), history, history_bytes)
    with code.if_(~is_reused):
        replacement = allocation.on_stack(code)
        size = needed * frame_bytes * tuning.HISTORY_CAPACITY_FACTOR
        allocation.move(allocation.reserve_zeroed(code, replacement, size), history, history_bytes)
        allocation.swap(buffer, replacement)
        allocation.release(replacement)
    start[0] = 0
    return code.finish_ok("slide")
