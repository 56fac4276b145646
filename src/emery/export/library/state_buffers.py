"""Make room on the tapes of caches and of streams. What they hold is only moved, never changed."""

import functools

from emery.base import dim, tuning
from emery.base.dim import Shape
from emery.base.dtypes import I64
from emery.codegen.expr import Expr, Index, maximum, minimum
from emery.codegen.pointer import Pointer
from emery.codegen.routine import Routine
from emery.codegen.target import Target
from emery.export.library import allocation
from emery.export.library.errors import FallibleBuilder
from emery.export.library.layout import ContextCode
from emery.export.library.records import Status
from emery.export.library.sizes import Symbols, evaluate
from emery.passes.attention.kv_cache import KVCache


def with_room(
    code: ContextCode,
    block: Pointer,
    room: Pointer,
    cache: KVCache,
    past: Shape,
    itemsize: int,
    symbols: Symbols,
) -> Expr:
    """Let a cache take this call's positions, and return its capacity, which `room` keeps."""
    axis, frame = cache.axis, dim.product(past[cache.axis + 1 :]) * itemsize
    rows = dim.product(past[:axis])
    most = (
        rows * frame * (2 * cache.length + tuning.MIN_KV_CACHE_CAPACITY)
    )  # Only so that it is checked.
    *sizes, _ = evaluate(code, symbols, [rows, frame, past[axis], cache.length, most])
    code.attempt(_grow(code.target), block, room, *sizes)
    return room[0]


def frames_from(
    code: FallibleBuilder, block: Pointer, start: Pointer, frame: Index, held: Index, needed: Index
) -> Pointer:
    """A stream's `needed` frames, the first of which are `held`. `start` keeps where they are."""
    code.attempt(_slide(code.target), block, start, frame, held, needed)
    return allocation.contents(block) + start[0] * frame


@functools.cache
def _grow(target: Target) -> Routine:
    code = FallibleBuilder(target)
    block, room = code.pointer_parameter(I64), code.pointer_parameter(I64)
    rows, frame, filled, needed = (code.integer_parameter() for _ in range(4))
    capacity = code.variable(tuning.MIN_KV_CACHE_CAPACITY)
    with code.while_true() as doubling:
        doubling.break_if(capacity.value > needed)
        capacity.value *= 2
    with code.if_(capacity.value.ne(room[0])):
        larger, old = allocation.new_block(code), allocation.contents(block)
        new = allocation.zeroed(code, larger, rows * capacity.value * frame)
        with code.if_(filled * frame > 0):
            for row in code.loop(rows):
                place, source = new + row * capacity.value * frame, old + row * room[0] * frame
                allocation.move(place, source, filled * frame)
        allocation.swap(block, larger)
        allocation.release(larger)
        room[0] = capacity.value
    return code.succeed("grow")


@functools.cache
def _slide(target: Target) -> Routine:
    code = FallibleBuilder(target)
    block, start = code.pointer_parameter(I64), code.pointer_parameter(I64)
    frame, held, needed = (code.integer_parameter() for _ in range(3))
    length = block[allocation.BYTES] // maximum(frame, 1)
    is_modest = length <= needed * tuning.MAX_HISTORY_CAPACITY_FACTOR + tuning.ALWAYS_KEPT_FRAMES
    with code.if_(frame.eq(0) | (is_modest & (start[0] + needed <= length))):
        code.ret(int(Status.OK))
    history = allocation.contents(block) + start[0] * frame
    kept = minimum(held, maximum(length - start[0], 0)) * frame
    is_reused = is_modest & (needed <= start[0]) & (start[0] <= length)
    with code.if_(is_reused):
        allocation.move(allocation.contents(block), history, kept)
    with code.if_(~is_reused):
        other = allocation.new_block(code)
        allocation.move(
            allocation.zeroed(code, other, needed * frame * tuning.HISTORY_CAPACITY_FACTOR),
            history,
            kept,
        )
        allocation.swap(block, other)
        allocation.release(other)
    start[0] = 0
    return code.succeed("slide")
